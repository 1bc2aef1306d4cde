//! Where the targets are, and what the MDS says of the cluster.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::RwLock;
use plait_net::TargetMap;
use plait_proto::cluster::{GetStatus, GetTargets, Status, Targets};
use plait_proto::{FsResult, Stamp, TargetId};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::Client;

/// Keeps thousands of clients that wait for one server from swamping the MDS.
const REFRESH_PAUSE: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(crate) struct Directory {
    addresses: RwLock<FxHashMap<TargetId, Vec<String>>>,
    version: AtomicU64,
    doubted: Notify,
}

impl Directory {
    pub(crate) fn update(&self, targets: &Targets) {
        let known = targets.targets.iter().map(|target| (target.id, target.addresses.clone()));
        *self.addresses.write() = known.collect();
        self.version.store(targets.version.0, Relaxed);
    }

    pub(crate) fn expect(&self, version: Stamp) {
        if ![0, version.0].contains(&self.version.load(Relaxed)) {
            self.doubted.notify_one();
        }
    }
}

impl TargetMap for Directory {
    fn addresses(&self, target: TargetId) -> Option<Vec<String>> {
        self.addresses.read().get(&target).cloned()
    }

    fn doubt(&self, _: TargetId) {
        self.doubted.notify_one();
    }
}

impl Client {
    pub async fn list_targets(&self) -> FsResult<Targets> {
        Ok(self.ask(&GetTargets).await?.reply)
    }

    pub async fn status(&self) -> FsResult<Status> {
        Ok(self.ask(&GetStatus).await?.reply)
    }

    pub(crate) async fn keep_targets(self) {
        loop {
            self.targets.doubted.notified().await;
            if let Ok(answer) = self.session.send(&GetTargets, &[], true).await {
                self.targets.update(&answer.reply);
            }
            tokio::time::sleep(REFRESH_PAUSE).await;
        }
    }
}
