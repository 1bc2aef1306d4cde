//! Destroying the objects that no inode refers to.
//!
//! Each garbage record is visited once, from a queue. A target that misses that visit falls behind,
//! and catches up in a [sweep](super::sweep) of all records, which asks nothing of the others.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use plait_host::{Instant, Watch};
use plait_proto::oss::{Destroy, MAX_ITEMS};
use plait_proto::storage::Duty;
use plait_proto::{Attr, EOF, FsError, FsResult, Generation, Ino, Layout, ObjectId, TargetId};
use rustc_hash::FxBuildHasher;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::TICK;
use super::sweep::Sweeps;
use crate::quota::{CLOSING, FREEING};
use crate::records::{Garbage, Inode, Mover, Phase, legible};
use crate::state::{Mds, State};
use crate::tables::Txn;

/// Garbage records read and destroyed together.
const ROUND: usize = 1024;
/// With more records than this to visit, they are left to a sweep.
const MAX_QUEUED: usize = 1 << 18;
/// How often targets that are behind, and records that were spared, are looked at again.
const RETRY: Duration = Duration::from_secs(1);
/// How often a writer that waits for room looks whether the unlinked files have gone.
const FREEING_POLL: Duration = Duration::from_millis(20);

pub(super) type Key = (Ino, Generation);

/// The garbage records that have yet to be visited.
#[derive(Default)]
pub(crate) struct GarbageQueue {
    queue: Mutex<Queue>,
    added: Notify,
    /// The records up to this number have been visited, or spared.
    visited: Watch<u64>,
}

#[derive(Default)]
struct Queue {
    /// In the order of their numbers.
    keys: LinkedHashMap<Key, u64, FxBuildHasher>,
    last_number: u64,
    overflowed: bool,
}

impl GarbageQueue {
    fn push(&self, key: Key) {
        let mut queue = self.queue.lock();
        if queue.keys.len() >= MAX_QUEUED {
            queue.overflowed = true;
        } else if !queue.keys.contains_key(&key) {
            queue.last_number += 1;
            let number = queue.last_number;
            queue.keys.insert(key, number);
        }
    }

    fn last_number(&self) -> u64 {
        self.queue.lock().last_number
    }

    /// Takes a round of the keys that are numbered up to `last`, and returns the last one's number.
    fn pop(&self, last: u64) -> Option<(Vec<Key>, u64)> {
        let mut queue = self.queue.lock();
        let due = queue.keys.values().take(ROUND).take_while(|number| **number <= last).count();
        let round = Vec::from_iter((0..due).filter_map(|_| queue.keys.pop_front()));
        let (_, number) = *round.last()?;
        Some((round.into_iter().map(|(key, _)| key).collect(), number))
    }
}

/// The file's layout, without the components and stripes at its end that can have no object.
fn layout_in_use(attr: &Attr, phase: Phase) -> Option<Layout> {
    let (file, objects) = attr.file().zip(attr.objects())?;
    let mut components = file.layout.components().to_vec();
    components.truncate(objects.components.max(1).into());
    // Until a file has settled, a failed write may have left an object that its inode lacks.
    if phase == Phase::Settled {
        let end = attr.size.max(objects.reserved);
        let used =
            attr.stripes().filter(|s| s.length_at(end) > 0 || objects.sizes.contains_key(&s.id));
        let last = used.last().unwrap_or(file.layout.stripe_at(0)).id;
        components.truncate(usize::from(last.component) + 1);
        components.last_mut()?.targets.truncate(usize::from(last.index) + 1);
    }
    components.last_mut()?.end = EOF;
    components.try_into().ok()
}

impl State<'_> {
    /// Makes a generation of objects garbage. It is spared while its file is busy, or has a mover.
    pub(crate) fn list_garbage(&mut self, txn: &mut Txn, key: Key, layout: Arc<Layout>) {
        // The collector reads the record under this lock, and so not before the commit.
        self.shards.of(key.0);
        txn.put(&key, &Garbage(layout));
        self.mds.garbage.push(key);
        self.mds.garbage.added.notify_one();
    }

    /// Makes the objects that a file has now garbage.
    pub(crate) fn abandon_objects(&mut self, txn: &mut Txn, inode: &Inode) -> FsResult<()> {
        let Some(objects) = inode.attr.objects() else { return Ok(()) };
        let layout = layout_in_use(&inode.attr, inode.phase).ok_or(FsError::Corrupt)?;
        self.list_garbage(txn, (inode.attr.ino, objects.generation), layout.into());
        Ok(())
    }

    /// The record, if its objects may be destroyed now. One that is spared goes back in the queue.
    fn ripe_garbage(&mut self, key: Key, txn: &mut Txn) -> Option<Arc<Layout>> {
        self.shards.release();
        // Under the inode's lock, the batch that listed the objects is one that a sync covers.
        let is_busy = self.is_busy(key.0);
        // A damaged record is for fsck to report, and must not hold up the others.
        let Garbage(layout) = self.tables.read(&key).ok()??;
        let mover = self.tables.read::<Mover>(&key);
        // A record that the disk cannot read just now may be that of a move that is under way.
        let is_unknown = matches!(mover, Err(FsError::Disk));
        let mover = mover.ok().flatten();
        if is_busy
            || is_unknown
            || mover.as_ref().is_some_and(|Mover(id)| self.sessions.get(*id).is_ok())
        {
            self.mds.garbage.push(key);
            return None;
        }
        mover.inspect(|_| txn.delete::<Mover>(&key));
        Some(layout)
    }
}

pub(crate) async fn keep_destroying(mds: Arc<Mds>) {
    let mut sweeps = Sweeps::new(mds.targets.read().ids(), Instant::now());
    loop {
        let last = mds.garbage.last_number();
        while let Some((keys, number)) = mds.garbage.pop(last) {
            if mds.destroy_garbage(&keys, &mut sweeps, Visit::First).await.is_err() {
                // The store is full, or has failed.
                keys.into_iter().for_each(|key| mds.garbage.push(key));
            }
            mds.garbage.visited.replace(number);
        }
        if std::mem::take(&mut mds.garbage.queue.lock().overflowed) {
            sweeps = Sweeps::new(mds.targets.read().ids(), Instant::now());
        }
        let from = sweeps.next(Instant::now(), |target| mds.takes_destroys(target));
        if let Some(from) = from
            && let Ok(next) = mds.sweep_round(from, &mut sweeps).await
        {
            sweeps.advance(next, Instant::now());
            continue;
        }
        sleep(TICK).await;
        drop(timeout(RETRY, mds.garbage.added.notified()).await);
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Visit {
    /// For all of a record's targets.
    First,
    /// For those in the sweep.
    Again,
}

impl Mds {
    /// See [`FreeSpace`](plait_proto::cluster::FreeSpace).
    pub(crate) async fn free_space(&self) -> FsResult<()> {
        let (began, has_orphans) = (Instant::now(), !self.tables.ledger.lock().orphans.is_empty());
        if has_orphans {
            sleep(CLOSING).await;
        }
        let mut dying = Vec::from_iter(self.tables.ledger.lock().book.dying());
        while let Some(&ino) = dying.last().filter(|_| began.elapsed() < FREEING) {
            let is_dying = self.tables.ledger.lock().book.is_dying(ino);
            if is_dying { sleep(FREEING_POLL).await } else { _ = dying.pop() }
        }
        let last = self.garbage.last_number();
        self.garbage.added.notify_one();
        self.garbage.visited.wait_for(|visited| (*visited >= last).then_some(())).await;
        Ok(())
    }

    fn takes_destroys(&self, target: TargetId) -> bool {
        let targets = self.targets.read();
        targets.answers(target, Instant::now()) || targets.duty(target) == Duty::Removed
    }

    /// Visits a round of records from the key `from` on, and says where the next begins.
    async fn sweep_round(&self, from: Key, sweeps: &mut Sweeps) -> FsResult<Option<Key>> {
        let store = self.tables.store.clone();
        let scan = move || {
            let records = store.range::<Garbage, _, _>(&(), &from);
            records.filter_map(|item| legible(item).transpose()).take(ROUND).collect()
        };
        let found = plait_host::offload(scan).await.map_err(|_| FsError::Busy)?;
        let records: Vec<(Key, Garbage)> = self.tables.alarm.check(found)?;
        let next = records.last().map(|((ino, Generation(last)), _)| (*ino, Generation(last + 1)));
        let mut keys = Vec::from_iter(records.into_iter().map(|(key, _)| key));
        keys.retain(|key| !self.garbage.queue.lock().keys.contains_key(key));
        self.destroy_garbage(&keys, sweeps, Visit::Again).await.map(|()| next)
    }

    async fn destroy_garbage(
        &self,
        keys: &[Key],
        sweeps: &mut Sweeps,
        visit: Visit,
    ) -> FsResult<()> {
        let (mut txn, mut garbage) = (Txn::default(), Vec::new());
        {
            let mut state = self.state();
            garbage.extend(
                keys.iter().filter_map(|key| Some((*key, state.ripe_garbage(*key, &mut txn)?))),
            );
        }
        if garbage.is_empty() {
            return Ok(());
        }
        // Or a power loss could bring back a file whose objects are gone.
        self.sync().await?;

        let (mut by_target, mut left) = (BTreeMap::<TargetId, Vec<_>>::new(), BTreeSet::new());
        for ((ino, generation), layout) in &garbage {
            for stripe in layout.stripes() {
                if visit == Visit::First || sweeps.includes(stripe.target) {
                    let object = ObjectId { ino: *ino, generation: *generation, stripe: stripe.id };
                    by_target.entry(stripe.target).or_default().push(object);
                } else if sweeps.is_behind(stripe.target) {
                    left.insert(stripe.target);
                }
            }
        }
        let destroys = by_target.iter().map(|(target, objects)| self.destroy_on(*target, objects));
        for (target, destroyed) in by_target.keys().zip(join_all(destroys).await) {
            if destroyed.is_err() {
                sweeps.missed(*target, Instant::now());
                left.insert(*target);
            }
        }
        for (key, layout) in &garbage {
            if !layout.stripes().any(|stripe| left.contains(&stripe.target)) {
                txn.delete::<Garbage>(key);
            }
        }
        if txn.is_empty() { Ok(()) } else { self.tables.commit(txn) }
    }

    /// Gives up as soon as the target does not answer, so that the others need not wait for it.
    async fn destroy_on(&self, target: TargetId, objects: &[ObjectId]) -> FsResult<()> {
        if self.targets.read().duty(target) == Duty::Removed {
            return Ok(());
        }
        let away = async {
            while self.targets.read().answers(target, Instant::now()) {
                sleep(TICK).await;
            }
        };
        let destroy = async {
            for batch in objects.chunks(MAX_ITEMS) {
                let call = Destroy { pass: self.pass(), target, objects: batch.to_vec() };
                self.servers.try_call(target, &call).await.map_err(|_| FsError::Busy)?;
            }
            Ok(())
        };
        tokio::select! {
            biased;
            () = away => Err(FsError::TargetAway(target)),
            destroyed = destroy => destroyed,
        }
    }
}
