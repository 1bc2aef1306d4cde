//! Client sessions: their connections, their last changes, and when they must end.

use std::collections::BTreeMap;
use std::time::Duration;

use parking_lot::{Mutex, MutexGuard};
use plait_host::{Bug, Instant};
use plait_net::{Connection, ConnectionId};
use plait_proto::mds::Seat;
use plait_proto::oss::Pass;
use plait_proto::{Epoch, FsError, FsResult, Ino, SessionId, Stamp, Tag};
use rustc_hash::FxHashMap;

use crate::records::{Member, Outcome, Slot};
use crate::tables::{Tables, Txn};

/// Their ids must fit one message to the object servers.
const MAX_SESSIONS: usize = 100_000;
const MAX_SEAT_BYTES: usize = 8192;

pub(crate) struct Session {
    pub seat: Seat,
    pub connection: Option<Connection>,
    pub bare_grants: bool,
    activity: Mutex<Activity>,
}

/// What a session's requests change.
pub(crate) struct Activity {
    pub heard: Instant,
    /// Recalls that may be unanswered, each with when it last made progress or had an excuse.
    pub recalls: FxHashMap<Ino, Instant>,
    /// It is to be evicted, as soon as it cannot be trusting its caches.
    pub doomed: bool,
    /// The number of its latest change.
    pub kept: Stamp,
    /// The last change on each slot. Failures changed nothing, so they are not on disk.
    outcomes: FxHashMap<u16, (u64, FsResult<Outcome>)>,
    /// The slots on which a thread is trying a change right now.
    trying: Vec<u16>,
}

/// What to do about a change.
pub(crate) enum Turn {
    /// Try it, and then [`Activity::end_change`].
    Try,
    Repeat(FsResult<Outcome>),
    /// Another thread has the slot, perhaps for a copy of this change.
    Taken,
}

impl Session {
    fn new(seat: Seat, heard: Instant) -> Self {
        let (recalls, kept, outcomes, trying) = Default::default();
        let activity = Activity { heard, recalls, doomed: false, kept, outcomes, trying };
        Self { seat, connection: None, bare_grants: false, activity: Mutex::new(activity) }
    }

    pub(crate) fn activity(&self) -> MutexGuard<'_, Activity> {
        self.activity.lock()
    }
}

impl Activity {
    pub(crate) fn begin_change(&mut self, tag: Tag) -> Turn {
        match self.outcome(tag).filter(|_| !plait_host::is_planted(Bug::NoDuplicateCheck)) {
            Some(outcome) => Turn::Repeat(outcome),
            None if self.trying.contains(&tag.slot) => Turn::Taken,
            None => {
                self.trying.push(tag.slot);
                Turn::Try
            }
        }
    }

    /// Without a result, the change is yet to be made.
    pub(crate) fn end_change(&mut self, tag: Tag, result: Option<FsResult<Outcome>>) {
        self.trying.retain(|slot| *slot != tag.slot);
        if let Some(result) = result {
            self.remember(tag, result);
        }
    }

    /// What came of the change `tag`, if it has been tried.
    fn outcome(&self, tag: Tag) -> Option<FsResult<Outcome>> {
        match self.outcomes.get(&tag.slot) {
            _ if tag.slot >= Tag::MDS_SLOTS => Some(Err(FsError::BadMessage)),
            Some((last, result)) if *last == tag.sequence => Some(result.clone()),
            Some((last, _)) if *last > tag.sequence => Some(Err(FsError::Superseded)),
            _ => None,
        }
    }

    fn remember(&mut self, tag: Tag, result: FsResult<Outcome>) {
        self.kept = result.as_ref().map_or(self.kept, |outcome| outcome.number.max(self.kept));
        self.outcomes.insert(tag.slot, (tag.sequence, result));
    }
}

pub(crate) struct Sessions {
    /// The session under which this run of the MDS uses objects, and the current epoch.
    pub pass: Pass,
    pub all: BTreeMap<SessionId, Session>,
    /// In this run of the MDS.
    pub evictions: u64,
    by_connection: FxHashMap<ConnectionId, SessionId>,
    /// Sessions from before the restart that have yet to say what they hold.
    awaited: rustc_hash::FxHashSet<SessionId>,
}

impl Sessions {
    pub(crate) fn load(tables: &Tables, now: Instant) -> FsResult<Self> {
        let mut all = BTreeMap::new();
        for item in tables.store.all::<Member>() {
            let (id, Member(seat)) = tables.alarm.check(item)?;
            all.insert(id, Session::new(seat, now));
        }
        for item in tables.store.all::<Outcome>() {
            let ((id, Slot(slot)), outcome) = tables.alarm.check(item)?;
            if let Some(session) = all.get_mut(&id) {
                session.activity().remember(Tag { slot, sequence: outcome.sequence }, Ok(outcome));
            }
        }
        let awaited = all.keys().copied().collect();
        // A new session and epoch fence whatever the last run still has in flight.
        let pass = Pass { session: tables.new_session()?, epoch: Epoch(tables.stamp()?.0) };
        Ok(Self { pass, all, evictions: 0, by_connection: FxHashMap::default(), awaited })
    }

    /// Until this is false, nobody knows which leases and locks are out.
    pub(crate) fn recovering(&self) -> bool {
        !self.awaited.is_empty()
    }

    pub(crate) fn is_awaited(&self, id: SessionId) -> bool {
        self.awaited.contains(&id)
    }

    pub(crate) fn reclaimed(&mut self, id: SessionId) {
        self.awaited.remove(&id);
    }

    /// A request that arrived on a connection which has since been replaced has no session, so it
    /// cannot run after its resent copy.
    pub(crate) fn of(&self, connection: &Connection) -> FsResult<SessionId> {
        self.by_connection.get(&connection.id()).copied().ok_or(FsError::Evicted)
    }

    pub(crate) fn get(&self, id: SessionId) -> FsResult<&Session> {
        self.all.get(&id).ok_or(FsError::Evicted)
    }

    pub(crate) fn connection(&self, id: SessionId) -> Option<&Connection> {
        self.all.get(&id)?.connection.as_ref()
    }

    pub(crate) fn begin(
        &mut self,
        tables: &Tables,
        seat: Seat,
        now: Instant,
    ) -> FsResult<SessionId> {
        if seat.host.len() + seat.mount_point.len() + seat.scope.len() > MAX_SEAT_BYTES {
            return Err(FsError::Invalid);
        }
        if self.all.len() >= MAX_SESSIONS {
            return Err(FsError::Busy);
        }
        let id = tables.new_session()?;
        let mut txn = Txn::default();
        txn.put(&id, &Member(seat.clone()));
        tables.commit(txn)?;
        self.all.insert(id, Session::new(seat, now));
        Ok(id)
    }

    pub(crate) fn connect(
        &mut self,
        id: SessionId,
        connection: &Connection,
        bare_grants: bool,
        now: Instant,
    ) -> FsResult<()> {
        let session = self.all.get_mut(&id).ok_or(FsError::Evicted)?;
        session.bare_grants = bare_grants;
        session.activity().heard = now;
        if let Some(old) = session.connection.replace(connection.clone()) {
            self.by_connection.remove(&old.id());
            old.close();
        }
        self.by_connection.insert(connection.id(), id);
        Ok(())
    }

    pub(crate) fn disconnect(&mut self, connection: &Connection) -> Option<SessionId> {
        let id = self.by_connection.remove(&connection.id())?;
        self.all.get_mut(&id)?.connection = None;
        Some(id)
    }

    /// The new epoch fences the session from the objects. The caller frees what it held.
    pub(crate) fn end(&mut self, tables: &Tables, id: SessionId) -> FsResult<Option<Connection>> {
        let epoch = Epoch(tables.stamp()?.0);
        let mut txn = Txn::default();
        txn.delete::<Member>(&id);
        for slot in self.get(id)?.activity().outcomes.keys() {
            txn.delete::<Outcome>(&(id, Slot(*slot)));
        }
        tables.commit(txn)?;
        let session = self.all.remove(&id).ok_or(FsError::Evicted)?;
        if let Some(connection) = &session.connection {
            self.by_connection.remove(&connection.id());
        }
        self.awaited.remove(&id);
        self.pass.epoch = epoch;
        Ok(session.connection)
    }

    pub(crate) fn silent(&self, term: Duration, now: Instant) -> Vec<SessionId> {
        self.all
            .iter()
            .filter(|(_, session)| now > session.activity().heard + term)
            .map(|(id, _)| *id)
            .collect()
    }

    /// The sessions that a new one in `seat` succeeds. One that is still connected is no
    /// predecessor: it serves what was open when its mount was detached.
    pub(crate) fn predecessors(&self, seat: &Seat) -> Vec<SessionId> {
        let gone =
            |session: &Session| session.connection.as_ref().is_none_or(Connection::is_closed);
        self.all
            .iter()
            .filter(|(_, session)| session.seat == *seat && gone(session))
            .map(|(id, _)| *id)
            .collect()
    }
}
