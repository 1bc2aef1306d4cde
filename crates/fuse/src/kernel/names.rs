//! Waiting until the kernel has no name of a directory cached; `shown` says when that is.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use fuser::FileHandle;
use plait_proto::{Ino, Name};
use tokio::task::JoinHandle;

use super::{Kernel, LOOK_AGAIN};
use crate::shown::{Batch, Shown};
use crate::syscall::is_behind;

/// Each takes a thread for as long as a directory stays locked.
const MAX_PROBES: usize = 16;

impl Kernel {
    fn with_shown<T>(&self, dir: Ino, work: impl FnOnce(&mut Shown) -> T) -> Option<T> {
        Some(work(self.shard(dir).get_mut(&dir)?.names.as_mut()?))
    }

    /// The caller has a hold on the directory until it has sent the reply.
    pub(crate) fn showing_names(&self, dir: Ino, batch: Batch) {
        self.shard(dir).entry(dir).or_default().names.get_or_insert_default().in_flight.push(batch);
    }

    /// The handle is used again, or closed, so its last reply has arrived.
    pub(crate) fn handle_returned(&self, dir: Ino, handle: FileHandle) {
        self.with_shown(dir, |shown| shown.arrived(|sent| sent.handle == handle, Instant::now()));
    }

    /// A request has come that holds the directory's lock alone, so no listing holds it.
    pub(crate) fn directory_locked(&self, dir: Ino) {
        self.with_shown(dir, |shown| shown.arrived(|_| true, Instant::now()));
    }

    pub(crate) async fn outlast_names(self: &Arc<Self>, dir: Ino) {
        let mut probe = None::<JoinHandle<()>>;
        loop {
            let now = Instant::now();
            for thread in self.with_shown(dir, |shown| shown.overdue(now)).unwrap_or_default() {
                if !is_behind(thread).await {
                    let own = |batch: &Batch| batch.thread == thread && batch.is_overdue(now);
                    self.with_shown(dir, |shown| shown.arrived(own, Instant::now()));
                }
            }
            let now = Instant::now();
            let look = |shown: &mut Shown| {
                (shown.in_flight.last().map(|batch| batch.witness.clone()), shown.left(now))
            };
            match self.with_shown(dir, look) {
                None | Some((None, Duration::ZERO)) => return,
                Some((None, left)) => tokio::time::sleep(left).await,
                Some((Some(witness), _)) => {
                    // Some kernels look for the name first, and miss one that is yet to arrive.
                    if probe.as_ref().is_none_or(JoinHandle::is_finished) {
                        probe = self.probe(dir, witness, now);
                    }
                    tokio::time::sleep(LOOK_AGAIN).await;
                }
            }
        }
    }

    /// For a reader that has paused. Expiring a name takes the directory's lock alone, so the
    /// replies that were sent before it have arrived by its end. Nobody waits for it.
    fn probe(self: &Arc<Self>, dir: Ino, witness: Name, began: Instant) -> Option<JoinHandle<()>> {
        let take = |probes| (probes < MAX_PROBES).then_some(probes + 1);
        self.probes.fetch_update(Relaxed, Relaxed, take).ok()?;
        let kernel = self.clone();
        Some(self.runtime.spawn_blocking(move || {
            let node = kernel.numbering.node(dir);
            if kernel.tell(dir, |notices| notices.name(node, witness.as_bytes(), true)) {
                let earlier = |batch: &Batch| batch.sent <= began;
                kernel.with_shown(dir, |shown| shown.arrived(earlier, Instant::now()));
            }
            kernel.probes.fetch_sub(1, Relaxed);
        }))
    }
}
