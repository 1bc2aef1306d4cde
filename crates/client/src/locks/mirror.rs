//! The locks that this mount holds, and the order of each owner's requests. No I/O.
//!
//! The kernel names an owner by an address, and gives that address to another process or open
//! file before we have finished with the last. Two rules keep the two apart. Requests of one owner
//! that overlap reach the MDS in the order in which they came. And the release of an open file
//! frees only the ranges that were last locked through that file.

use std::ops::RangeInclusive;
use std::sync::Arc;

use parking_lot::Mutex;
use plait_net::limits::MAX_CALLS;
use plait_proto::lock::{Family, Lock, MAX_RANGES, Mode, Owner, Scope, WaitId};
use plait_proto::{FsError, FsResult, Ino};
use rangemap::{RangeInclusiveMap, RangeInclusiveSet};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use super::shares::Shares;
use crate::file::FileId;

/// Overdrawn by half, these pools still leave the MDS room for the requests in flight, and the
/// connection room for the calls that end the waits.
const RANGE_POOL: usize = MAX_RANGES / 2;
const WAIT_POOL: usize = MAX_CALLS / 2;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Patience {
    /// The MDS answers without waiting for another owner.
    Prompt,
    Waits,
}

/// The open file and the user that a request comes from.
#[derive(Clone, Copy)]
pub(super) struct Source {
    pub file: FileId,
    pub uid: u32,
}

struct Queued {
    id: WaitId,
    bytes: RangeInclusive<u64>,
    file: FileId,
    patience: Patience,
}

impl Queued {
    /// Waits do not exclude each other, since either may be the first that can be granted.
    fn excludes(&self, other: &Self) -> bool {
        self.bytes.start() <= other.bytes.end()
            && other.bytes.start() <= self.bytes.end()
            && [self.patience, other.patience].contains(&Patience::Prompt)
    }
}

/// One owner's locks on one file.
#[derive(Default)]
struct Holder {
    /// Each range with the open file that it was last locked through.
    ranges: RangeInclusiveMap<u64, (Mode, FileId)>,
    /// The user whose share the ranges count against.
    uid: u32,
    pid: u32,
    scope: Scope,
    /// The open files through which the owner has asked for locks.
    files: Vec<FileId>,
    /// The requests under way, oldest first.
    queue: Vec<Queued>,
    queue_changed: Arc<Notify>,
}

struct Table {
    files: FxHashMap<Ino, FxHashMap<(Family, Owner), Holder>>,
    ranges: Shares,
    waits: Shares,
    next_id: u64,
}

impl Table {
    fn holder(&mut self, lock: &Lock) -> &mut Holder {
        self.files.entry(lock.ino).or_default().entry((lock.family, lock.owner)).or_default()
    }

    fn apply(&mut self, lock: &Lock, source: Source) {
        let holder = self.holder(lock);
        let (old_uid, before) = (holder.uid, holder.ranges.len());
        match lock.mode {
            Some(mode) => {
                holder.ranges.insert(lock.first..=lock.last, (mode, source.file));
                (holder.uid, holder.pid) = (source.uid, lock.pid);
            }
            None => holder.ranges.remove(lock.first..=lock.last),
        }
        let (uid, after) = (holder.uid, holder.ranges.len());
        self.ranges.give_back(old_uid, before);
        self.ranges.take(uid, after);
    }
}

pub(crate) struct Mirror(Mutex<Table>);

impl Default for Mirror {
    fn default() -> Self {
        Self::new(RANGE_POOL, WAIT_POOL)
    }
}

fn unlock_all(ino: Ino, (family, owner): (Family, Owner), scope: Scope) -> Lock {
    Lock { ino, family, owner, scope, pid: 0, first: 0, last: u64::MAX, mode: None }
}

impl Mirror {
    fn new(range_pool: usize, wait_pool: usize) -> Self {
        let (ranges, waits) = (Shares::new(range_pool), Shares::new(wait_pool));
        Self(Mutex::new(Table { files: FxHashMap::default(), ranges, waits, next_id: 0 }))
    }

    pub(crate) fn all(&self) -> Vec<Lock> {
        let mut locks = Vec::new();
        for (ino, holders) in &self.0.lock().files {
            for (who, holder) in holders {
                let base = Lock { pid: holder.pid, ..unlock_all(*ino, *who, holder.scope) };
                locks.extend(holder.ranges.iter().map(|(bytes, (mode, _))| Lock {
                    first: *bytes.start(),
                    last: *bytes.end(),
                    mode: Some(*mode),
                    ..base
                }));
            }
        }
        locks
    }

    /// Forgets every lock, and returns the files that had any.
    pub(super) fn clear(&self) -> Vec<Ino> {
        let Table { files, ranges, .. } = &mut *self.0.lock();
        let mut lost = Vec::new();
        for (ino, holders) in files {
            lost.extend(holders.values().any(|holder| !holder.ranges.is_empty()).then_some(*ino));
            for holder in holders.values_mut() {
                ranges.give_back(holder.uid, std::mem::take(&mut holder.ranges).len());
            }
        }
        lost
    }

    /// The scope that the owner of `lock` had when it last asked through `file`.
    pub(super) fn scope(&self, lock: &Lock, file: FileId) -> Option<Scope> {
        let table = self.0.lock();
        let holder = table.files.get(&lock.ino)?.get(&(lock.family, lock.owner))?;
        holder.files.contains(&file).then_some(holder.scope)
    }

    /// Puts a request behind the owner's earlier ones.
    pub(super) fn enqueue(&self, lock: Lock, source: Source, patience: Patience) -> Turn<'_> {
        let mut table = self.0.lock();
        table.next_id += 1;
        let (id, file) = (WaitId(table.next_id), source.file);
        table.waits.take(source.uid, (patience == Patience::Waits).into());
        let holder = table.holder(&lock);
        if lock.mode.is_some() {
            holder.scope = lock.scope;
            holder.files.extend((!holder.files.contains(&file)).then_some(file));
        }
        holder.queue.push(Queued { id, bytes: lock.first..=lock.last, file, patience });
        let queue_changed = holder.queue_changed.clone();
        drop(table);
        queue_changed.notify_waiters();
        Turn { mirror: self, id, lock, source, patience, queue_changed }
    }

    /// An unlock of all bytes for each owner on `ino` that is `chosen`.
    fn owners(&self, ino: Ino, chosen: impl Fn((Family, Owner), &Holder) -> bool) -> Vec<Lock> {
        let table = self.0.lock();
        let holders = table.files.get(&ino).into_iter().flatten();
        let holders = holders.filter(|(who, holder)| chosen(**who, holder));
        holders.map(|(who, holder)| unlock_all(ino, *who, holder.scope)).collect()
    }

    pub(super) fn process(&self, ino: Ino, owner: Owner) -> Option<Lock> {
        let table = self.0.lock();
        let who = (Family::Fcntl, owner);
        table.files.get(&ino)?.get(&who).map(|holder| unlock_all(ino, who, holder.scope))
    }

    /// The owners that have asked for locks through `file`.
    pub(super) fn users_of(&self, ino: Ino, file: FileId) -> Vec<Lock> {
        self.owners(ino, |_, holder| holder.files.contains(&file))
    }

    /// The owners whose locks end with the last descriptor of `file`.
    pub(super) fn ending_with(&self, ino: Ino, file: FileId) -> Vec<Lock> {
        self.owners(ino, |_, holder| {
            holder.scope != Scope::Process
                && !holder.ranges.is_empty()
                && holder.files.contains(&file)
        })
    }
}

/// A request's place in its owner's queue, which it leaves when this is dropped.
pub(crate) struct Turn<'a> {
    mirror: &'a Mirror,
    id: WaitId,
    lock: Lock,
    source: Source,
    patience: Patience,
    queue_changed: Arc<Notify>,
}

impl Turn<'_> {
    pub(super) fn wait_id(&self) -> Option<WaitId> {
        (self.patience == Patience::Waits).then_some(self.id)
    }

    /// Whether an earlier request, and whether a later one, cannot run beside this one.
    fn rivals(&self) -> (bool, bool) {
        let mut table = self.mirror.0.lock();
        let queue = &table.holder(&self.lock).queue;
        let Some(at) = queue.iter().position(|queued| queued.id == self.id) else {
            return (false, false);
        };
        let any = |others: &[Queued]| others.iter().any(|other| other.excludes(&queue[at]));
        (any(&queue[..at]), any(&queue[at + 1..]))
    }

    async fn until(&self, holds: impl Fn((bool, bool)) -> bool) {
        loop {
            let changed = self.queue_changed.notified();
            if holds(self.rivals()) {
                return;
            }
            changed.await;
        }
    }

    /// Resolves when the request may be sent.
    pub(super) async fn come(&self) {
        self.until(|(earlier, _)| !earlier).await;
    }

    /// Resolves when a later request needs this one out of its way.
    pub(super) async fn wanted(&self) {
        self.until(|(_, later)| later).await;
    }

    /// Refuses a request that could take its user past their share. An unlock can, if it splits a
    /// range in two.
    pub(super) fn check_share(&self) -> FsResult<()> {
        let (mut table, Lock { first, last, mode, .. }) = (self.mirror.0.lock(), self.lock);
        let holder = table.holder(&self.lock);
        let around = holder.ranges.get_key_value(&first).map(|(bytes, _)| bytes.clone());
        let (uid, may_grow) = match mode {
            Some(_) => (self.source.uid, around != Some(first..=last)),
            None => (holder.uid, around.is_some_and(|it| *it.start() < first && last < *it.end())),
        };
        let has_room = (!may_grow || table.ranges.has_room(uid))
            && (self.patience == Patience::Prompt || table.waits.has_room(uid));
        if has_room { Ok(()) } else { Err(FsError::TooManyLocks) }
    }

    /// Records the lock if it `is_valid`, which is asked with the mirror locked.
    pub(super) fn granted(&self, is_valid: impl FnOnce() -> bool) -> bool {
        let mut table = self.mirror.0.lock();
        let is_valid = is_valid();
        if is_valid {
            table.apply(&self.lock, self.source);
        }
        is_valid
    }

    /// Forgets a shared flock, which an upgrade loses even if it fails.
    pub(super) fn begin_upgrade(&self) {
        let mut table = self.mirror.0.lock();
        if matches!(table.holder(&self.lock).ranges.get(&0), Some((Mode::Shared, _))) {
            table.apply(&Lock { mode: None, ..self.lock }, self.source);
        }
    }

    /// Forgets what is held of the request's bytes. Returns the unlock for the MDS, if it needs one.
    pub(super) fn unlock(&self) -> Option<Lock> {
        let mut table = self.mirror.0.lock();
        let held = table.holder(&self.lock).ranges.overlaps(&(self.lock.first..=self.lock.last));
        table.apply(&self.lock, self.source);
        held.then_some(self.lock)
    }

    /// As [`Self::unlock`], for a process that has closed a descriptor.
    pub(super) fn close(&self) -> Option<Lock> {
        let unlock = self.unlock();
        let mut table = self.mirror.0.lock();
        let Holder { files, queue, .. } = table.holder(&self.lock);
        files.retain(|file| queue.iter().any(|other| other.id != self.id && other.file == *file));
        unlock
    }

    /// Forgets the ranges that were last locked through the request's file, which has been
    /// released. Returns the unlocks for the MDS.
    pub(super) fn release(&self) -> Vec<Lock> {
        let (mut table, released) = (self.mirror.0.lock(), self.source.file);
        let Holder { ranges, files, .. } = table.holder(&self.lock);
        files.retain(|file| *file != released);
        let kept = ranges.iter().filter(|(_, (_, file))| *file != released);
        let kept = RangeInclusiveSet::from_iter(kept.map(|(bytes, _)| bytes.clone()));
        let freed = kept.gaps(&(0..=u64::MAX)).filter(|gap| ranges.overlaps(gap));
        let unlocks = Vec::from_iter(freed.map(|gap| Lock {
            first: *gap.start(),
            last: *gap.end(),
            ..self.lock
        }));
        unlocks.iter().for_each(|unlock| table.apply(unlock, self.source));
        unlocks
    }
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        let (mut table, Lock { ino, family, owner, .. }) = (self.mirror.0.lock(), self.lock);
        table.waits.give_back(self.source.uid, (self.patience == Patience::Waits).into());
        let holder = table.holder(&self.lock);
        holder.queue.retain(|queued| queued.id != self.id);
        if holder.queue.is_empty() && holder.ranges.is_empty() && holder.files.is_empty() {
            let holders = table.files.entry(ino).or_default();
            holders.remove(&(family, owner));
            if holders.is_empty() {
                table.files.remove(&ino);
            }
        }
        drop(table);
        self.queue_changed.notify_waiters();
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    const OLD: Source = Source { file: FileId(1), uid: 1000 };
    const NEW: Source = Source { file: FileId(2), uid: 1000 };

    fn unlock(first: u64, last: u64) -> Lock {
        Lock { first, last, ..unlock_all(Ino(7), (Family::Fcntl, Owner(1)), Scope::Unknown) }
    }

    fn write(first: u64, last: u64) -> Lock {
        Lock { mode: Some(Mode::Exclusive), ..unlock(first, last) }
    }

    fn set(mirror: &Mirror, lock: Lock, source: Source) -> FsResult<()> {
        let turn = mirror.enqueue(lock, source, Patience::Prompt);
        turn.check_share().map(|()| assert!(turn.granted(|| true)))
    }

    fn has_come(turn: &Turn) -> bool {
        turn.come().now_or_never().is_some()
    }

    #[test]
    fn a_late_release_spares_what_the_next_file_at_that_address_has_locked() {
        let mirror = &Mirror::default();
        set(mirror, write(0, 99), OLD).unwrap();
        let in_flight = mirror.enqueue(write(40, 59), NEW, Patience::Prompt);
        let release = mirror.enqueue(unlock(0, u64::MAX), OLD, Patience::Prompt);
        assert!(has_come(&in_flight) && !has_come(&release));
        assert!(in_flight.granted(|| true));
        drop(in_flight);
        assert!(has_come(&release));
        assert_eq!(release.release(), [unlock(0, 39), unlock(60, u64::MAX)]);
        drop(release);
        assert_eq!(mirror.all(), [write(40, 59)]);
        let release = mirror.enqueue(unlock(0, u64::MAX), NEW, Patience::Prompt).release();
        assert_eq!(release, [unlock(0, u64::MAX)]);
        assert!(mirror.0.lock().files.is_empty());
    }

    #[test]
    fn a_wait_gives_way_only_to_a_prompt_request_for_its_bytes() {
        let mirror = &Mirror::default();
        let wait = mirror.enqueue(write(0, 9), OLD, Patience::Waits);
        let other_wait = mirror.enqueue(write(5, 5), OLD, Patience::Waits);
        let elsewhere = mirror.enqueue(write(10, 19), OLD, Patience::Prompt);
        assert!(has_come(&other_wait) && has_come(&elsewhere));
        assert!(wait.wanted().now_or_never().is_none());
        let overlapping = mirror.enqueue(unlock(9, 9), OLD, Patience::Prompt);
        assert!(wait.wanted().now_or_never().is_some() && !has_come(&overlapping));
        drop(wait);
        assert!(has_come(&overlapping));
    }

    #[test]
    fn users_who_take_all_the_ranges_that_they_can_leave_some_for_the_next() {
        let mirror = &Mirror::new(1024, 1024);
        let fill = |uid: u32| {
            let lock = |n: u64| Lock { owner: Owner(uid.into()), ..write(4 * n, 4 * n + 2) };
            (0..).take_while(|n| set(mirror, lock(*n), Source { uid, ..OLD }).is_ok()).count()
        };
        assert_eq!([1, 2, 3, 4, 5, 6].map(fill), [512, 256, 128, 64, 64, 64]);
        assert_eq!(set(mirror, unlock(1, 1), OLD), Err(FsError::TooManyLocks), "a split");
        assert_eq!(set(mirror, unlock(0, u64::MAX), OLD), Ok(()));
        assert_eq!(mirror.clear(), [Ino(7)]);
        assert_eq!(fill(1), 512);
    }

    #[test]
    fn one_user_cannot_take_every_wait() {
        let mirror = &Mirror::new(1024, 1024);
        let wait = |uid| mirror.enqueue(write(0, 0), Source { uid, ..OLD }, Patience::Waits);
        let waits = Vec::from_iter((0..512).map(|_| wait(1)));
        assert_eq!(wait(1).check_share(), Err(FsError::TooManyLocks));
        assert_eq!(wait(2).check_share(), Ok(()));
        drop(waits);
        assert_eq!(wait(1).check_share(), Ok(()));
    }
}
