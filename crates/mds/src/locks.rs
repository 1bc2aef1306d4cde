//! `fcntl` and `flock` locks across clients: holders, waiters and deadlocks. No I/O and no clock.

use std::time::Duration;

use plait_host::Instant;
use plait_proto::lock::{Family, Held, Lock, Owner, WaitId};
use plait_proto::{FsError, FsResult, Ino, SessionId};
use rustc_hash::{FxHashMap, FxHashSet};

/// Ranges held and requests waiting, for one session.
const MAX_LOCKS_PER_SESSION: usize = 1 << 20;
/// How long the kernel may take, after `close` has returned, to tell a busy mount of the release.
const CLOSING_GRACE: Duration = Duration::from_millis(250);

type FileKey = (Ino, Family);
type Who = (SessionId, Owner);
pub(crate) type WaitKey = (SessionId, WaitId);

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Done,
    /// It will come out of [`Locks::take_finished`].
    Waiting,
    /// The flocks in the way are probably being released: ask again in a moment.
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
}

#[derive(Default)]
pub(crate) struct Locks {
    files: FxHashMap<FileKey, File>,
    waiting: FxHashMap<Who, Vec<(WaitId, Lock)>>,
    load: FxHashMap<SessionId, usize>,
    finished: Vec<(WaitKey, FsResult<()>)>,
}

impl Locks {
    pub(crate) fn take_finished(&mut self) -> Vec<(WaitKey, FsResult<()>)> {
        std::mem::take(&mut self.finished)
    }

    pub(crate) fn test(&self, session: SessionId, lock: &Lock) -> Option<Lock> {
        let file = self.files.get(&(lock.ino, lock.family))?;
        let conflicts = file.blockers((session, lock.owner), lock).filter_map(|(who, holder)| {
            let (first, last, mode) = holder.held.conflict(lock)?;
            // A pid means nothing on another node.
            let pid = if who.0 == session { holder.pid } else { 0 };
            Some(Lock { first, last, mode: Some(mode), pid, owner: Owner(0), ..*lock })
        });
        conflicts.min_by_key(|found| found.first)
    }

    pub(crate) fn set(
        &mut self,
        session: SessionId,
        lock: &Lock,
        wait: Option<WaitId>,
        now: Instant,
    ) -> FsResult<Verdict> {
        let (who, key) = ((session, lock.owner), (lock.ino, lock.family));
        if lock.first > lock.last {
            return Err(FsError::Invalid);
        }
        if lock.mode.is_some() && self.load.get(&session) >= Some(&MAX_LOCKS_PER_SESSION) {
            return Err(FsError::TooManyLocks);
        }
        if self.is_free(who, lock) {
            self.reclaim(session, lock);
            self.serve_waiters(key);
            return Ok(Verdict::Done);
        }
        if lock.family == Family::Flock {
            // As on Linux, an upgrade lets go first, or two of them would wait for each other.
            self.reclaim(session, &Lock { mode: None, ..*lock });
            self.serve_waiters(key);
        }
        let Some(id) = wait else {
            let mut blockers = self.files.get(&key).into_iter().flat_map(|f| f.blockers(who, lock));
            let closing = blockers.all(|(_, holder)| holder.closing_until > Some(now));
            return if closing { Ok(Verdict::Closing) } else { Err(FsError::WouldBlock) };
        };
        if lock.family == Family::Fcntl && self.would_deadlock(who, lock) {
            return Err(FsError::Deadlock);
        }
        self.files.entry(key).or_default().waiters.push(((session, id), *lock));
        self.waiting.entry(who).or_default().push((id, *lock));
        *self.load.entry(session).or_default() += 1;
        Ok(Verdict::Waiting)
    }

    fn is_free(&self, who: Who, lock: &Lock) -> bool {
        let file = self.files.get(&(lock.ino, lock.family));
        file.is_none_or(|file| file.blockers(who, lock).next().is_none())
    }

    fn would_deadlock(&self, start: Who, lock: &Lock) -> bool {
        let mut seen = FxHashSet::default();
        let mut requests = vec![(start, *lock)];
        while let Some((who, lock)) = requests.pop() {
            let Some(file) = self.files.get(&(lock.ino, Family::Fcntl)) else { continue };
            for (blocker, _) in file.blockers(who, &lock) {
                if *blocker == start {
                    return true;
                }
                if seen.insert(*blocker) {
                    let waits = self.waiting.get(blocker).into_iter().flatten();
                    let waits = waits.filter(|(_, lock)| lock.family == Family::Fcntl);
                    requests.extend(waits.map(|(_, lock)| (*blocker, *lock)));
                }
            }
        }
        false
    }

    /// Applies `lock` without looking for conflicts, as for one held before a restart.
    pub(crate) fn reclaim(&mut self, session: SessionId, lock: &Lock) {
        let who = (session, lock.owner);
        let holders = &mut self.files.entry((lock.ino, lock.family)).or_default().holders;
        let holder = holders.entry(who).or_default();
        let load = self.load.entry(session).or_default();
        *load -= holder.held.len();
        holder.held.apply(lock);
        *load += holder.held.len();
        holder.closing_until = None;
        if lock.mode.is_some() {
            holder.pid = lock.pid;
        }
        if holder.held.is_empty() {
            holders.remove(&who);
        }
    }

    /// Grants what can be granted, oldest first. A grant can be a downgrade that frees others.
    fn serve_waiters(&mut self, key: FileKey) {
        while let Some(file) = self.files.get(&key) {
            let mut waiters = file.waiters.iter();
            let ready =
                waiters.find(|((session, _), lock)| self.is_free((*session, lock.owner), lock));
            let Some(&(wait, lock)) = ready else {
                if file.holders.is_empty() {
                    self.files.remove(&key);
                }
                return;
            };
            self.finish(wait, &lock, Ok(()));
            self.reclaim(wait.0, &lock);
        }
    }

    fn finish(&mut self, wait: WaitKey, lock: &Lock, result: FsResult<()>) {
        let who = (wait.0, lock.owner);
        if let Some(file) = self.files.get_mut(&(lock.ino, lock.family)) {
            file.waiters.retain(|(other, _)| *other != wait);
        }
        if let Some(waits) = self.waiting.get_mut(&who) {
            waits.retain(|(id, _)| *id != wait.1);
            if waits.is_empty() {
                self.waiting.remove(&who);
            }
        }
        self.load.entry(wait.0).and_modify(|load| *load = load.saturating_sub(1));
        self.finished.push((wait, result));
    }

    /// Ends one wait of a session, or all of them, with `error`.
    pub(crate) fn cancel(&mut self, session: SessionId, only: Option<WaitId>, error: &FsError) {
        let waits = self.waiting.iter().filter(|(who, _)| who.0 == session).flat_map(|(_, w)| w);
        let chosen: Vec<_> =
            waits.filter(|(id, _)| only.is_none_or(|only| only == *id)).copied().collect();
        for (id, lock) in chosen {
            self.finish((session, id), &lock, Err(error.clone()));
        }
    }

    pub(crate) fn closing(&mut self, session: SessionId, ino: Ino, owner: Owner, now: Instant) {
        let file = self.files.get_mut(&(ino, Family::Flock));
        if let Some(holder) = file.and_then(|file| file.holders.get_mut(&(session, owner))) {
            holder.closing_until = Some(now + CLOSING_GRACE);
        }
    }

    pub(crate) fn end_session(&mut self, session: SessionId) {
        self.cancel(session, None, &FsError::Evicted);
        if self.load.remove(&session).unwrap_or(0) == 0 {
            return;
        }
        for key in self.files.keys().copied().collect::<Vec<_>>() {
            self.files.entry(key).or_default().holders.retain(|who, _| who.0 != session);
            self.serve_waiters(key);
        }
    }
}

#[cfg(test)]
mod tests;
