//! Where the targets are, and what the MDS says of the cluster.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use parking_lot::{Mutex, RwLock};
use plait_host::Instant;
use plait_net::{JobKey, TargetMap};
use plait_proto::change::Op;
use plait_proto::cluster::{GetStatus, GetTargets, Status, Targets};
use plait_proto::mds::Pulse;
use plait_proto::oss::{Pass, Stat};
use plait_proto::{Attr, FsError, FsResult, Generation, INLINE_BYTES, Objects, Stamp, TargetId};
use rustc_hash::FxHashMap;
use std::ops::Range;
use tokio::sync::Notify;

use crate::Client;

/// Keeps thousands of clients that wait for one server from swamping the MDS.
const REFRESH_PAUSE: Duration = Duration::from_millis(500);
/// How long a change waits before it is sent again, when the MDS finds its target away.
const RETRY_PAUSE: Duration = Duration::from_millis(250);
/// With more changes than this waiting for one target, each pause is that much longer.
const RETRIES_PER_PAUSE: u32 = 64;

#[derive(Default)]
pub(crate) struct Directory {
    /// Each with its tenure.
    addresses: RwLock<FxHashMap<TargetId, (Stamp, Vec<String>)>>,
    /// See [`Pulse::crowded`].
    crowded: RwLock<Vec<TargetId>>,
    /// The longest object that each target's filesystem allows, and the least of those.
    max_object_bytes: RwLock<FxHashMap<TargetId, u64>>,
    least_max_bytes: AtomicU64,
    /// For each target that the MDS has found away, when the last change that waits is to retry.
    retries: Mutex<FxHashMap<TargetId, Instant>>,
    /// The MDS's.
    version: AtomicU64,
    /// Counts the times that `addresses` was replaced.
    lists: AtomicU64,
    doubted: Notify,
}

impl Directory {
    pub(crate) fn expect(&self, pulse: Pulse) {
        if ![0, pulse.targets_version.0].contains(&self.version.load(Relaxed)) {
            self.doubted.notify_one();
        }
        *self.crowded.write() = pulse.crowded;
    }

    pub(crate) fn any_crowded(&self) -> bool {
        !self.crowded.read().is_empty()
    }

    /// Whether a write that ends here may pass what a target's filesystem allows.
    pub(crate) fn may_be_too_large(&self, end: u64) -> bool {
        end > self.least_max_bytes.load(Relaxed)
    }

    /// Refuses a write that would make an object longer than its target's filesystem allows.
    pub(crate) fn check_lengths(&self, attr: &Attr, range: Range<u64>) -> FsResult<()> {
        let limits = self.max_object_bytes.read();
        let mut spans = attr.file().into_iter().flat_map(|file| file.layout.spans(range.clone()));
        let fits = spans
            .all(|(stripe, span)| limits.get(&stripe.target).is_none_or(|max| span.end <= *max));
        if fits { Ok(()) } else { Err(FsError::FileTooLarge) }
    }

    /// Waits until a change for a target that is away may be sent again. They take turns, so that
    /// the MDS gets no more of them however many wait.
    pub(crate) async fn await_retry(&self, target: TargetId) {
        let earliest = Instant::now() + RETRY_PAUSE;
        let turn = {
            let mut retries = self.retries.lock();
            let last = retries.entry(target).or_insert(earliest);
            *last = earliest.max(*last + RETRY_PAUSE / RETRIES_PER_PAUSE);
            *last
        };
        tokio::time::sleep_until(turn).await;
    }

    /// Whether a write of `range` would go to a target that is nearly full.
    pub(crate) fn is_crowded(&self, attr: &Attr, range: Range<u64>) -> bool {
        let crowded = self.crowded.read();
        let small = attr.objects().is_none() && attr.size.max(range.end) <= INLINE_BYTES;
        attr.file().filter(|_| !small).is_some_and(|file| {
            file.layout
                .pieces(range)
                .any(|piece| crowded.binary_search(&piece.stripe.target).is_ok())
        })
    }
}

impl TargetMap for Directory {
    fn addresses(&self, target: TargetId) -> Option<Vec<String>> {
        self.addresses.read().get(&target).map(|(_, addresses)| addresses.clone())
    }

    fn version(&self) -> Option<u64> {
        Some(self.lists.load(SeqCst))
    }

    fn doubt(&self, _: TargetId) {
        self.doubted.notify_one();
    }
}

impl Client {
    pub(crate) fn learn_targets(&self, targets: &Targets) {
        let known =
            targets.targets.iter().map(|info| (info.id, (info.tenure, info.addresses.clone())));
        let before = std::mem::replace(&mut *self.targets.addresses.write(), known.collect());
        {
            // An MDS that has restarted knows no limit until the target has registered again.
            let mut limits = self.targets.max_object_bytes.write();
            let all = targets.targets.iter();
            limits.extend(all.filter_map(|info| Some((info.id, info.backing.max_object_bytes?))));
            let least = limits.values().copied().min();
            self.targets.least_max_bytes.store(least.unwrap_or(u64::MAX), Relaxed);
        }
        self.targets.lists.fetch_add(1, SeqCst);
        self.targets.version.store(targets.version.0, Relaxed);
        for info in &targets.targets {
            if before.get(&info.id).is_some_and(|(tenure, _)| *tenure != info.tenure) {
                self.servers.abandon(info.id);
            }
        }
    }

    /// Returns once the target that the MDS needs for a promotion has answered, in any way.
    pub(crate) async fn await_targets_of(&self, op: &Op) {
        let Op::Promote { ino, .. } = *op else { return };
        let attr = self.table.peek(ino).and_then(|node| node.state.lock().attr.clone());
        let small = attr.as_ref().and_then(Attr::file).filter(|file| file.objects.is_none());
        let Some(file) = small else { return };
        let pass = Pass { session: self.session.describe().0, epoch: self.session.epoch() };
        let object = Objects::new(Generation::default()).locate(ino, file.layout.stripe_at(0));
        drop(self.call_object(&object, &Stat { pass, object, sync: false }).await);
    }

    pub async fn list_targets(&self) -> FsResult<Targets> {
        Ok(self.ask(&GetTargets).await?.reply)
    }

    pub async fn status(&self) -> FsResult<Status> {
        Ok(self.ask(&GetStatus).await?.reply)
    }

    pub(crate) async fn keep_targets(self) {
        loop {
            self.targets.doubted.notified().await;
            if let Ok(answer) = self.session.send(JobKey::NONE, &GetTargets, &[], true).await {
                self.learn_targets(&answer.reply);
            }
            tokio::time::sleep(REFRESH_PAUSE).await;
        }
    }
}
