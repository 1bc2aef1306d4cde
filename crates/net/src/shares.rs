//! Divides a connection's allowance of bulk bytes among the targets of its server.
//!
//! A target may take no more than it leaves. So one whose disk hangs ends up with half of what was
//! free, and the others go on with the rest.

use std::sync::Arc;

use parking_lot::Mutex;
use plait_proto::TargetId;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::limits::MAX_BULK_BYTES;

#[derive(Default)]
pub(crate) struct Shares {
    usage: Mutex<Usage>,
    freed: Notify,
}

#[derive(Default)]
struct Usage {
    total_bytes: usize,
    targets: FxHashMap<TargetId, TargetUsage>,
}

#[derive(Default)]
struct TargetUsage {
    bytes: usize,
    /// Each call that waits has a clone. Only the one that holds the lock looks for room.
    queue: Arc<tokio::sync::Mutex<()>>,
}

/// The bytes of one call, which are free again when this is dropped.
pub(crate) struct Share {
    shares: Arc<Shares>,
    target: TargetId,
    bytes: usize,
}

impl Usage {
    fn take(&mut self, target: TargetId, bytes: usize) -> bool {
        let own = &mut self.targets.entry(target).or_default().bytes;
        let fits = *own + bytes + self.total_bytes <= MAX_BULK_BYTES;
        if fits {
            *own += bytes;
            self.total_bytes += bytes;
        }
        fits
    }
}

impl Shares {
    /// The calls to one target get their room in the order that they asked.
    pub(crate) async fn take(self: &Arc<Self>, target: TargetId, bytes: usize) -> Share {
        let queue = {
            let mut usage = self.usage.lock();
            let is_first = Arc::strong_count(&usage.targets.entry(target).or_default().queue) == 1;
            (!(is_first && usage.take(target, bytes))).then(|| usage.targets[&target].queue.clone())
        };
        if let Some(queue) = queue {
            Box::pin(self.wait(&queue, target, bytes)).await;
        }
        Share { shares: self.clone(), target, bytes }
    }

    async fn wait(&self, queue: &tokio::sync::Mutex<()>, target: TargetId, bytes: usize) {
        let _first = queue.lock().await;
        loop {
            let freed = self.freed.notified();
            if self.usage.lock().take(target, bytes) {
                return;
            }
            freed.await;
        }
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut usage = self.shares.usage.lock();
        usage.total_bytes -= self.bytes;
        usage.targets.entry(self.target).or_default().bytes -= self.bytes;
        drop(usage);
        self.shares.freed.notify_waiters();
    }
}
