//! Who may change objects: no evicted session, and no request twice.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use plait_host::{Bug, Watch};
use plait_proto::cluster::Roster;
use plait_proto::{Epoch, FsError, FsResult, SessionId, Tag, TargetId};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::full::Rounds;

const SHARDS: usize = 64;
/// Several times the clients that a roster can list. It admits ids that it has not seen yet, so
/// without a bound a peer could invent them.
const MAX_SESSIONS_PER_SHARD: usize = 8192;
/// A request holds its payload while it waits for a roster. After this, its caller may retry.
const ROSTER_PATIENCE: Duration = Duration::from_secs(1);

pub(crate) struct Fence {
    shards: Box<[Mutex<Sessions>]>,
    /// Of the roster that every shard has.
    epoch: AtomicU64,
    installed: Watch<()>,
    /// The newest epoch that anyone has named since the last fetch began.
    wanted: AtomicU64,
    behind: Notify,
    pub(crate) free_space: Rounds,
}

#[derive(Default)]
struct Sessions {
    roster: Arc<Roster>,
    slots: FxHashMap<SessionId, FxHashMap<(TargetId, u16), Latest>>,
}

impl Sessions {
    fn admit(&self, session: SessionId) -> FsResult<()> {
        let admitted = self.roster.admits(session) || plait_host::is_planted(Bug::NoFencing);
        if admitted { Ok(()) } else { Err(FsError::Evicted) }
    }

    /// The record of a request, unless a later one has its slot.
    fn latest(
        &mut self,
        session: SessionId,
        (target, tag): (TargetId, Tag),
    ) -> Option<&mut Latest> {
        let latest = self.slots.get_mut(&session)?.get_mut(&(target, tag.slot));
        latest.filter(|latest| latest.sequence == tag.sequence)
    }
}

/// The newest request seen on a slot.
struct Latest {
    sequence: u64,
    /// Once it is final. The caller has acted on a failure too, so a late copy must not succeed.
    outcome: Option<FsResult<()>>,
    /// If it has found the disk full, the round of `free_space` that it waits for.
    awaited_round: Option<u64>,
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Apply,
    AlreadyApplied,
}

impl Fence {
    pub(crate) fn new() -> Self {
        Self {
            shards: (0..SHARDS).map(|_| Mutex::default()).collect(),
            epoch: AtomicU64::new(0),
            installed: Watch::new(()),
            wanted: AtomicU64::new(0),
            behind: Notify::new(),
            free_space: Rounds::default(),
        }
    }

    fn shard(&self, session: SessionId) -> MutexGuard<'_, Sessions> {
        self.shards[session.0 as usize % SHARDS].lock()
    }

    fn knows(&self, epoch: Epoch) -> bool {
        epoch.0 <= self.epoch.load(Ordering::Acquire)
    }

    pub(crate) fn is_past(&self, epoch: Epoch) -> bool {
        epoch.0 < self.epoch.load(Ordering::Acquire)
    }

    /// Takes a roster from the MDS. An older one would let evicted sessions back in.
    pub(crate) fn install(&self, roster: Roster) {
        let current = self.epoch.load(Ordering::Acquire);
        if roster.epoch.0 < current {
            tracing::warn!("ignoring a roster of epoch {}, after one of {current}", roster.epoch);
            return;
        }
        let roster = Arc::new(roster);
        for shard in &self.shards {
            let mut shard = shard.lock();
            shard.slots.retain(|session, _| roster.admits(*session));
            shard.roster = roster.clone();
        }
        self.epoch.store(roster.epoch.0, Ordering::Release);
        self.installed.replace(());
    }

    /// Asks for a new roster if `epoch` is newer than ours.
    pub(crate) fn heard_of(&self, epoch: Epoch) {
        if !self.knows(epoch) {
            self.wanted.fetch_max(epoch.0, Ordering::AcqRel);
            self.behind.notify_one();
        }
    }

    /// Resolves when a roster must be fetched. One fetch then serves all who asked.
    pub(crate) async fn outdated(&self) {
        while self.knows(Epoch(self.wanted.swap(0, Ordering::AcqRel))) {
            self.behind.notified().await;
        }
    }

    /// Waits for a roster that is no older than `epoch`.
    pub(crate) async fn catch_up(&self, epoch: Epoch) -> FsResult<()> {
        if self.knows(epoch) {
            return Ok(());
        }
        self.heard_of(epoch);
        let caught_up = self.installed.wait_for(|()| self.knows(epoch).then_some(()));
        tokio::time::timeout(ROSTER_PATIENCE, caught_up).await.map_err(|_| FsError::Busy)
    }

    pub(crate) fn admit(&self, session: SessionId) -> FsResult<()> {
        self.shard(session).admit(session)
    }

    /// Judges a change. The caller holds the object's lock until [`Fence::finish`], which keeps
    /// two copies of one request apart.
    pub(crate) fn begin(
        &self,
        session: SessionId,
        (target, tag): (TargetId, Tag),
    ) -> FsResult<Verdict> {
        if tag.slot >= Tag::SLOTS {
            return Err(FsError::BadMessage);
        }
        let mut shard = self.shard(session);
        shard.admit(session)?;
        if shard.slots.len() >= MAX_SESSIONS_PER_SHARD && !shard.slots.contains_key(&session) {
            return Err(FsError::Busy);
        }
        let slots = shard.slots.entry(session).or_default();
        match slots.get(&(target, tag.slot)) {
            Some(latest) if tag.sequence < latest.sequence => Err(FsError::Superseded),
            Some(Latest { sequence, outcome: Some(outcome), .. }) if *sequence == tag.sequence => {
                outcome.clone().map(|()| Verdict::AlreadyApplied)
            }
            Some(Latest { sequence, awaited_round, .. }) if *sequence == tag.sequence => {
                let waits = awaited_round.is_some_and(|round| round > self.free_space.done());
                if waits { Err(FsError::Busy) } else { Ok(Verdict::Apply) }
            }
            _ => {
                let latest = Latest { sequence: tag.sequence, outcome: None, awaited_round: None };
                slots.insert((target, tag.slot), latest);
                Ok(Verdict::Apply)
            }
        }
    }

    /// The error for a request that has found the disk full. The first time it is to try again.
    pub(crate) fn found_full(&self, session: SessionId, request: (TargetId, Tag)) -> FsError {
        match self.shard(session).latest(session, request) {
            Some(Latest { awaited_round: round @ None, .. }) => {
                *round = Some(self.free_space.ask());
                FsError::Busy
            }
            _ => FsError::NoSpace,
        }
    }

    /// Records what repeats of the request get. After `Busy`, they are tried afresh.
    pub(crate) fn finish<T>(
        &self,
        session: SessionId,
        request: (TargetId, Tag),
        result: &FsResult<T>,
    ) {
        if let Some(latest) = self.shard(session).latest(session, request) {
            latest.outcome = match result {
                Ok(_) => Some(Ok(())),
                Err(FsError::Busy) => None,
                Err(error) => Some(Err(error.clone())),
            };
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const ONE: SessionId = SessionId(1);

    fn tag(sequence: u64) -> (TargetId, Tag) {
        (TargetId(0), Tag { slot: 0, sequence })
    }

    #[test]
    fn an_abandoned_request_that_ends_late_does_not_pass_for_its_successor() {
        let fence = Fence::new();
        assert_eq!(fence.begin(ONE, tag(1)), Ok(Verdict::Apply));
        assert_eq!(fence.begin(ONE, tag(2)), Ok(Verdict::Apply));
        fence.finish(ONE, tag(1), &Ok(()));
        assert_eq!(fence.begin(ONE, tag(2)), Ok(Verdict::Apply));
        assert_eq!(fence.begin(ONE, tag(1)), Err(FsError::Superseded));
    }

    #[test]
    fn only_a_busy_request_is_tried_again() {
        let fence = Fence::new();
        for error in [FsError::Busy, FsError::NoSpace] {
            assert_eq!(fence.begin(ONE, tag(1)), Ok(Verdict::Apply));
            fence.finish::<()>(ONE, tag(1), &Err(error));
        }
        assert_eq!(fence.begin(ONE, tag(1)), Err(FsError::NoSpace));
    }

    #[tokio::test]
    async fn a_disk_is_full_only_after_the_mds_has_freed_what_it_can() {
        let fence = Fence::new();
        assert_eq!(fence.begin(ONE, tag(1)), Ok(Verdict::Apply));
        assert_eq!(fence.found_full(ONE, tag(1)), FsError::Busy);
        assert_eq!(fence.begin(ONE, tag(1)), Err(FsError::Busy));
        fence.free_space.run_next(async { FsResult::Ok(()) }).await.unwrap();
        assert_eq!(fence.begin(ONE, tag(1)), Ok(Verdict::Apply));
        assert_eq!(fence.found_full(ONE, tag(1)), FsError::NoSpace);
    }

    #[test]
    fn an_ended_session_is_forgotten_and_stays_out() {
        let fence = Fence::new();
        fence.begin(ONE, tag(1)).unwrap();
        fence.install(Roster { epoch: Epoch(2), live: vec![], horizon: SessionId(2) });
        fence.finish(ONE, tag(1), &Ok(()));
        assert!(fence.shard(ONE).slots.is_empty());
        fence.install(Roster { epoch: Epoch(1), live: vec![ONE], horizon: SessionId(2) });
        assert_eq!(fence.admit(ONE), Err(FsError::Evicted));
    }

    #[test]
    fn invented_sessions_are_bounded() {
        let fence = Fence::new();
        let session = |n: usize| SessionId((n * SHARDS) as u64);
        for n in 0..MAX_SESSIONS_PER_SHARD {
            fence.begin(session(n), tag(1)).unwrap();
        }
        assert_eq!(fence.begin(session(MAX_SESSIONS_PER_SHARD), tag(1)), Err(FsError::Busy));
        assert_eq!(fence.begin(session(0), tag(2)), Ok(Verdict::Apply));
    }
}
