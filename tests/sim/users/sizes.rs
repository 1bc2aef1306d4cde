//! What a kernel would know of the log's size. Once an append has returned, every other node that
//! has the log open must know of it.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::sync::Arc;

use parking_lot::Mutex;
use plait_client::SizeWatcher;
use plait_proto::size::{Interest, Openers, SizeChange};
use plait_proto::{FsResult, Ino};

use super::Mount;
use crate::machine::Process;
use crate::world::Tick;

pub(crate) struct KernelSizes {
    process: Arc<Process>,
    /// The greatest that each file is known to have had.
    sizes: Mutex<BTreeMap<Ino, u64>>,
    /// Since when each descriptor of the log has been watching.
    watching: Mutex<BTreeMap<usize, Tick>>,
}

impl KernelSizes {
    pub(super) fn new(process: &Arc<Process>) -> Arc<Self> {
        let (sizes, watching) = Default::default();
        Arc::new(Self { process: process.clone(), sizes, watching })
    }

    fn raise(&self, ino: Ino, size: u64) -> u64 {
        *self.sizes.lock().entry(ino).and_modify(|known| *known = size.max(*known)).or_insert(size)
    }

    pub(super) fn closing(&self, fd: usize) {
        self.watching.lock().remove(&fd);
    }
}

impl SizeWatcher for KernelSizes {
    fn resized(
        self: Arc<Self>,
        ino: Ino,
        change: SizeChange,
        _: Openers,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        if let SizeChange::Grown(size) = change {
            self.raise(ino, size);
        }
        Box::pin(async {})
    }

    fn interest(&self, _: Ino) -> Interest {
        Interest::Watching
    }

    fn evicted(self: Arc<Self>) {}
}

impl Mount {
    /// Does what the daemon does between opening a file and answering the kernel.
    pub(super) async fn watch_size(&self, ino: Ino, fd: usize) -> FsResult<()> {
        self.client.watch_size(ino).await?;
        self.sizes.raise(ino, self.client.getattr(ino).await?.attr.size);
        self.sizes.watching.lock().insert(fd, self.world().tick());
        Ok(())
    }

    /// An append that began at `start` has ended at `end`, and has been announced.
    pub(super) fn check_sizes(&self, ino: Ino, start: Tick, end: u64) {
        let cluster = &self.cluster;
        self.sizes.raise(ino, end);
        if cluster.history.lock().loss_after(0).is_some() {
            return;
        }
        for other in cluster.kernel_sizes.lock().iter().filter(|it| !Arc::ptr_eq(it, &self.sizes)) {
            let is_watching = other.watching.lock().values().any(|since| *since < start);
            if is_watching && !other.process.is_dead() && !cluster.may_evict(other.process.host) {
                self.world().count("appends that another node watched");
                if other.raise(ino, 0) < end {
                    self.world().fail(format_args!("{} missed the size {end}", other.process.host));
                }
            }
        }
    }
}
