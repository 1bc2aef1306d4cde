//! `fcntl` and `flock` locks across clients: holders, waiters and deadlocks. No I/O and no clock.
//!
//! Files are sharded. Deadlocks span files, so all waits are under one lock, which comes before a
//! shard's. Only a call that must wait, or that finds waiters on its file, takes it.

mod calls;

use std::time::Duration;

use parking_lot::Mutex;
use plait_host::{Instant, Sharded};
use plait_proto::lock::{Family, Held, Lock, MAX_RANGES, Mode, Owner, Scope, WaitId};
use plait_proto::mds::{LockClosing, SetLock};
use plait_proto::{FsError, FsResult, Ino, SessionId};
use rustc_hash::{FxHashMap, FxHashSet};

/// How long the kernel may take, after `close` has returned, to tell a busy mount of the release.
const CLOSING_GRACE: Duration = Duration::from_millis(250);

type FileKey = (Ino, Family);
type Who = (SessionId, Owner);
type WaitKey = (SessionId, WaitId);
/// Callers whose waits have ended, and how.
pub(crate) type Finished<T> = Vec<(T, FsResult<()>)>;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Done,
    /// The caller was taken, and will be among the [`Finished`] of a later call.
    Waiting,
    /// The locks in the way are probably being released: ask again in a moment.
    Closing,
}

#[derive(Default)]
struct Holder {
    held: Held,
    pid: u32,
    closing_until: Option<Instant>,
}

#[derive(Default)]
struct File {
    holders: FxHashMap<Who, Holder>,
    waiters: Vec<(WaitKey, Lock)>,
}

impl File {
    fn blockers(&self, who: Who, lock: &Lock) -> impl Iterator<Item = (&Who, &Holder)> {
        let others = self.holders.iter().filter(move |(other, _)| **other != who);
        others.filter(move |(_, holder)| holder.held.conflict(lock).is_some())
    }

    fn is_free(&self, who: Who, lock: &Lock) -> bool {
        self.blockers(who, lock).next().is_none()
    }

    fn is_closing(&self, who: Who, lock: &Lock, now: Instant) -> bool {
        let mut blockers = self.blockers(who, lock).peekable();
        blockers.peek().is_some() && blockers.all(|(_, holder)| holder.closing_until > Some(now))
    }
}

/// Whether a wait for `lock` keeps its owner from unlocking anything, and so can be in a deadlock.
fn stops_owner(lock: &Lock) -> bool {
    lock.family == Family::Fcntl && lock.scope != Scope::OpenFile
}

struct Waits<T> {
    by_owner: FxHashMap<Who, Vec<(WaitId, Lock)>>,
    callers: FxHashMap<WaitKey, T>,
    finished: Finished<T>,
}

/// `T` stands for a caller that waits.
pub(crate) struct Locks<T> {
    waits: Mutex<Waits<T>>,
    files: Sharded<FxHashMap<FileKey, File>>,
    load: Sharded<FxHashMap<SessionId, usize>>,
}

impl<T> Locks<T> {
    pub(crate) fn new() -> Self {
        let (by_owner, callers, finished, files, load) = Default::default();
        Self { waits: Mutex::new(Waits { by_owner, callers, finished }), files, load }
    }

    /// Whether `lock` is blocked, but only by locks that are probably being released.
    fn is_closing(&self, session: SessionId, lock: &Lock, now: Instant) -> bool {
        let files = self.files.lock(lock.ino.0);
        let file = files.get(&(lock.ino, lock.family));
        file.is_some_and(|file| file.is_closing((session, lock.owner), lock, now))
    }

    /// Without a mode it finds the owner's own lock, as `F_OFD_GETLK` does with `F_UNLCK`.
    fn test(&self, session: SessionId, lock: &Lock) -> Option<Lock> {
        let files = self.files.lock(lock.ino.0);
        let holders = files.get(&(lock.ino, lock.family))?.holders.iter();
        let holders =
            holders.filter(|(who, _)| (**who == (session, lock.owner)) == lock.mode.is_none());
        let probe = Lock { mode: lock.mode.or(Some(Mode::Exclusive)), ..*lock };
        let conflicts = holders.filter_map(|(who, holder)| {
            let (first, last, mode) = holder.held.conflict(&probe)?;
            // A pid means nothing on another node.
            let pid = if who.0 == session { holder.pid } else { 0 };
            Some(Lock { first, last, mode: Some(mode), pid, owner: Owner(0), ..*lock })
        });
        conflicts.min_by_key(|found| found.first)
    }

    pub(crate) fn set(
        &self,
        session: SessionId,
        SetLock { lock, wait }: &SetLock,
        caller: &mut Option<T>,
        now: Instant,
        finished: &mut Finished<T>,
    ) -> FsResult<Verdict> {
        let (who, key) = ((session, lock.owner), (lock.ino, lock.family));
        if lock.first > lock.last {
            return Err(FsError::Invalid);
        }
        // A client shares less than this among its users. An unlock can split a range in two.
        let may_grow = lock.mode.is_some() || (lock.first > 0 && lock.last < u64::MAX);
        if may_grow && self.load.lock(session.0).get(&session) >= Some(&MAX_RANGES) {
            return Err(FsError::TooManyLocks);
        }
        let (mut waits, mut files) = (None, self.files.lock(lock.ino.0));
        let contended =
            |file: &File| !file.waiters.is_empty() || (wait.is_some() && !file.is_free(who, lock));
        if files.get(&key).is_some_and(contended) {
            drop(files);
            let waits = waits.insert(self.waits.lock());
            if wait.is_some_and(|id| waits.callers.contains_key(&(session, id))) {
                return Err(FsError::BadMessage);
            }
            files = self.files.lock(lock.ino.0);
        }
        let file = files.entry(key).or_default();
        let free = file.is_free(who, lock);
        if free {
            self.apply(file, session, lock);
        } else if lock.family == Family::Flock {
            // As on Linux, an upgrade lets go first, or two of them would wait for each other.
            self.apply(file, session, &Lock { mode: None, ..*lock });
        }
        if let Some(waits) = &mut waits {
            self.serve_waiters(waits, file);
            finished.append(&mut waits.finished);
        }
        if free {
            if file.holders.is_empty() {
                files.remove(&key);
            }
            return Ok(Verdict::Done);
        }
        let Some((id, mut waits)) = wait.zip(waits) else {
            let closing = file.is_closing(who, lock, now);
            return if closing { Ok(Verdict::Closing) } else { Err(FsError::WouldBlock) };
        };
        // With a waiter the file stays as it is, like every other that the search can come to.
        file.waiters.push(((session, id), *lock));
        drop(files);
        if stops_owner(lock) && self.would_deadlock(&waits, who, lock) {
            self.files.lock(lock.ino.0).get_mut(&key).map(|file| file.waiters.pop());
            return Err(FsError::Deadlock);
        }
        waits.by_owner.entry(who).or_default().push((id, *lock));
        waits.callers.extend(caller.take().map(|caller| ((session, id), caller)));
        self.charge(session, 1);
        Ok(Verdict::Waiting)
    }

    fn would_deadlock(&self, waits: &Waits<T>, start: Who, lock: &Lock) -> bool {
        let mut seen = FxHashSet::default();
        let mut requests = vec![(start, *lock)];
        while let Some((who, lock)) = requests.pop() {
            let files = self.files.lock(lock.ino.0);
            let Some(file) = files.get(&(lock.ino, Family::Fcntl)) else { continue };
            for (blocker, _) in file.blockers(who, &lock) {
                if *blocker == start {
                    return true;
                }
                if seen.insert(*blocker) {
                    let waits = waits.by_owner.get(blocker).into_iter().flatten();
                    let waits = waits.filter(|(_, lock)| stops_owner(lock));
                    requests.extend(waits.map(|(_, lock)| (*blocker, *lock)));
                }
            }
        }
        false
    }

    fn charge(&self, session: SessionId, change: isize) {
        let mut all = self.load.lock(session.0);
        let load = all.entry(session).or_default();
        *load = load.saturating_add_signed(change);
    }

    /// Restores a lock that was held before a restart. Nobody waits yet.
    pub(crate) fn reclaim(&self, session: SessionId, lock: &Lock) {
        let mut files = self.files.lock(lock.ino.0);
        self.apply(files.entry((lock.ino, lock.family)).or_default(), session, lock);
    }

    /// Does not look for conflicts.
    fn apply(&self, file: &mut File, session: SessionId, lock: &Lock) {
        let who = (session, lock.owner);
        let holder = file.holders.entry(who).or_default();
        let before = holder.held.len();
        holder.held.apply(lock);
        self.charge(session, holder.held.len() as isize - before as isize);
        holder.closing_until = None;
        if lock.mode.is_some() {
            holder.pid = if lock.scope == Scope::OpenFile { 0 } else { lock.pid };
        }
        if holder.held.is_empty() {
            file.holders.remove(&who);
        }
    }

    /// Grants what can be granted, oldest first. A grant can be a downgrade that frees others.
    fn serve_waiters(&self, waits: &mut Waits<T>, file: &mut File) {
        while let Some(&(wait, lock)) =
            file.waiters.iter().find(|(wait, lock)| file.is_free((wait.0, lock.owner), lock))
        {
            self.finish(waits, file, (wait, lock), Ok(()));
            self.apply(file, wait.0, &lock);
        }
    }

    fn finish(
        &self,
        waits: &mut Waits<T>,
        file: &mut File,
        (wait, lock): (WaitKey, Lock),
        result: FsResult<()>,
    ) {
        let who = (wait.0, lock.owner);
        file.waiters.retain(|(other, _)| *other != wait);
        if let Some(own) = waits.by_owner.get_mut(&who) {
            own.retain(|(id, _)| *id != wait.1);
            if own.is_empty() {
                waits.by_owner.remove(&who);
            }
        }
        self.charge(wait.0, -1);
        waits.finished.extend(waits.callers.remove(&wait).map(|caller| (caller, result)));
    }

    /// Ends one wait of a session, or all of them, with `error`.
    pub(crate) fn cancel(
        &self,
        session: SessionId,
        only: Option<WaitId>,
        error: &FsError,
    ) -> Finished<T> {
        let mut waits = self.waits.lock();
        let own = waits.by_owner.iter().filter(|(who, _)| who.0 == session).flat_map(|(_, w)| w);
        let chosen: Vec<_> =
            own.filter(|(id, _)| only.is_none_or(|only| only == *id)).copied().collect();
        for (id, lock) in chosen {
            if let Some(file) = self.files.lock(lock.ino.0).get_mut(&(lock.ino, lock.family)) {
                self.finish(&mut waits, file, ((session, id), lock), Err(error.clone()));
            }
        }
        std::mem::take(&mut waits.finished)
    }

    pub(crate) fn closing(&self, session: SessionId, call: &LockClosing, now: Instant) {
        let &LockClosing { ino, family, owner } = call;
        let mut files = self.files.lock(ino.0);
        let file = files.get_mut(&(ino, family));
        if let Some(holder) = file.and_then(|file| file.holders.get_mut(&(session, owner))) {
            holder.closing_until = Some(now + CLOSING_GRACE);
        }
    }

    pub(crate) fn end_session(&self, session: SessionId) -> Finished<T> {
        let mut finished = self.cancel(session, None, &FsError::Evicted);
        if self.load.lock(session.0).remove(&session).unwrap_or(0) == 0 {
            return finished;
        }
        let mut waits = self.waits.lock();
        for mut files in self.files.each() {
            files.retain(|_, file| {
                file.holders.retain(|who, _| who.0 != session);
                self.serve_waiters(&mut waits, file);
                !file.holders.is_empty()
            });
        }
        finished.append(&mut waits.finished);
        finished
    }
}

#[cfg(test)]
mod tests;
