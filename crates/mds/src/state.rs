//! All that the MDS knows, under one lock, and the loop that runs a request against it.
//!
//! A request is a plain function of the state. If it cannot finish it changes nothing and says
//! what it waits for; [`Mds::run`] waits with the lock free, then calls it again from the top.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use parking_lot::{Mutex, MutexGuard};
use plait_disk::Disk;
use plait_host::Instant;
use plait_net::{Connection, ObjectServers, Request};
use plait_proto::callback::Recall;
use plait_proto::cluster::Space;
use plait_proto::mds::{MAX_BATCH, SetLock};
use plait_proto::oss::Pass;
use plait_proto::{
    Call, Entry, Epoch, FileBody, FsError, FsResult, Ino, Lease, SessionId, Stamp, Timestamp,
};
use rustc_hash::{FxHashMap, FxHashSet};
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use crate::Tuning;
use crate::admin::Turns;
use crate::leases::{Action, Blocked, Claim, Leases, Need, Ticket};
use crate::locks::{Locks, WaitKey};
use crate::objects::{Job, Polls};
use crate::records::{Count, Inode, Phase};
use crate::sessions::Sessions;
use crate::store::Store;
use crate::tables::{Alarm, ROLLED_BACK, Tables};
use crate::targets::Targets;

/// Below this much room, or a quarter of its disk, the MDS takes nothing new. Deleting writes
/// to the store too, and the engine needs room to flush and compact.
const RESERVE_BYTES: u64 = 512 << 20;

pub(crate) struct Mds {
    pub state: Mutex<State>,
    pub store: Arc<Store>,
    pub alarm: Alarm,
    pub servers: ObjectServers,
    pub polls: Polls,
    pub turns: Turns,
    /// Rung when a job or recovery ends.
    pub freed: Notify,
    /// Rung when there are objects to destroy.
    pub littered: Notify,
    pub runtime: Handle,
    pub tuning: Tuning,
    pub host: String,
    pub addresses: std::sync::OnceLock<Vec<String>>,
    /// Last, so that the directory stays locked until the store has closed.
    pub disk: Arc<dyn Disk>,
}

pub(crate) struct State {
    pub tables: Tables,
    pub leases: Leases,
    pub locks: Locks,
    pub sessions: Sessions,
    pub targets: Targets,
    /// The session under which this run of the MDS uses objects, and the current epoch.
    pub pass: Pass,
    /// Files with a job under way. Nothing else may touch their data or lease them.
    pub busy: FxHashSet<Ino>,
    /// Files whose promotion is not on disk yet, as they were before it. Replies show them so, or
    /// a client could write to objects that a power loss then disowns.
    pub unpublished: FxHashMap<Ino, FileBody>,
    /// See [`ROLLED_BACK`].
    pub rolled_back: Stamp,
    /// Changes up to this number are on disk.
    pub durable: Stamp,
    /// Where in the store a file last entered the phase `Writing`.
    pub last_unsettling: u64,
    /// Counts Exclusive leases asked for and granted, under any of which a file may have shrunk.
    pub exclusive_grants: u64,
    /// Counts the times that a target has said that it lost writes.
    pub target_losses: u64,
    pub space: Space,
    pub lock_waits: FxHashMap<WaitKey, Request>,
    sleepers: FxHashMap<Ticket, oneshot::Sender<()>>,
}

/// Why a request did not finish.
pub(crate) enum Stop {
    Fail(FsError),
    /// For its turn and for recalls, or at most until the time given.
    Wait(Option<Instant>),
    /// For someone else's job, or for recovery.
    Busy,
    Job(Ino, Job),
}

pub(crate) type Step<T> = Result<T, Stop>;

impl<E: Into<FsError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Fail(error.into())
    }
}

impl State {
    pub(crate) fn load(mut tables: Tables, tuning: &Tuning, space: Space) -> FsResult<Self> {
        let now = Instant::now();
        let first_stamp = tables.stamp()?;
        Ok(Self {
            leases: Leases::new(tuning.max_leases),
            locks: Locks::default(),
            sessions: Sessions::load(&tables, now)?,
            targets: Targets::load(&mut tables, now)?,
            // A new session and epoch fence whatever the last run still has in flight.
            pass: Pass { session: tables.new_session()?, epoch: Epoch(first_stamp.0) },
            busy: FxHashSet::default(),
            unpublished: FxHashMap::default(),
            rolled_back: Stamp(tables.read(&ROLLED_BACK)?.map_or(0, |Count(stamp)| stamp)),
            durable: Stamp::default(),
            last_unsettling: tables.store.position(),
            exclusive_grants: 0,
            target_losses: 0,
            space,
            lock_waits: FxHashMap::default(),
            sleepers: FxHashMap::default(),
            tables,
        })
    }

    /// The new epoch fences the session from the objects. The caller frees what it held.
    pub(crate) fn end_session(&mut self, id: SessionId) -> FsResult<Option<Connection>> {
        let epoch = Epoch(self.tables.stamp()?.0);
        let session = self.sessions.end(&mut self.tables, id)?;
        self.pass.epoch = epoch;
        Ok(session.connection)
    }

    pub(crate) fn free_holdings(&mut self, id: SessionId) {
        self.locks.end_session(id);
        self.leases.end_session(id);
    }

    pub(crate) fn check_room(&self) -> FsResult<()> {
        let reserve = RESERVE_BYTES.min(self.space.total_bytes / 4);
        if self.space.available_bytes < reserve { Err(FsError::NoSpace) } else { Ok(()) }
    }
}

/// The locked state. Dropping it carries out what the state machines asked for meanwhile.
pub(crate) struct Locked<'a> {
    mds: &'a Mds,
    state: MutexGuard<'a, State>,
}

impl Deref for Locked<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        &self.state
    }
}

impl DerefMut for Locked<'_> {
    fn deref_mut(&mut self) -> &mut State {
        &mut self.state
    }
}

impl Drop for Locked<'_> {
    fn drop(&mut self) {
        let state = &mut *self.state;
        let mut recalls = FxHashMap::<SessionId, Vec<_>>::default();
        for action in state.leases.take_actions() {
            match action {
                Action::Recall(session, ino, stamp) => {
                    recalls.entry(session).or_default().push((ino, stamp));
                }
                Action::Wake(ticket) => drop(state.sleepers.remove(&ticket)),
            }
        }
        for (session, grants) in recalls {
            if let Ok(session) = state.sessions.get(session) {
                let now = Instant::now();
                session.recalls.extend(grants.iter().map(|(ino, _)| (*ino, now)));
            }
            for batch in grants.chunks(MAX_BATCH) {
                self.mds.tell(state, session, Recall(batch.to_vec()));
            }
        }
        for (wait, result) in state.locks.take_finished() {
            if let Some(request) = state.lock_waits.remove(&wait) {
                request.reply::<SetLock>(result.map(|()| state.pass.epoch));
            }
        }
    }
}

impl Mds {
    pub(crate) fn lock(&self) -> Locked<'_> {
        Locked { mds: self, state: self.state.lock() }
    }

    /// Calls a client without waiting. If that fails the client must reconnect, which repeats
    /// its recalls.
    pub(crate) fn tell<C: Call>(&self, state: &State, session: SessionId, call: C) {
        if let Some(connection) = state.sessions.connection(session).cloned() {
            self.runtime.spawn(plait_host::own(async move {
                if connection.call(&call).await.is_err() {
                    connection.close();
                }
            }));
        }
    }

    pub(crate) async fn sync(&self) -> FsResult<()> {
        if self.store.is_durable(self.store.position()) {
            return Ok(());
        }
        let store = self.store.clone();
        let synced = plait_host::offload(move || store.sync()).await;
        self.alarm.check(synced.map_err(|_| FsError::Busy)?)
    }

    /// Runs `op` for the session on `connection`, as often as it takes.
    pub(crate) async fn run<T>(
        &self,
        connection: &Connection,
        op: impl FnMut(&mut Context) -> Step<T>,
    ) -> FsResult<T> {
        self.run_as(|state| state.sessions.of(connection), op).await
    }

    /// Runs `op` for the MDS itself, which holds no lease.
    pub(crate) async fn run_own<T>(&self, op: impl FnMut(&mut Context) -> Step<T>) -> FsResult<T> {
        self.run_as(|state| Ok(state.pass.session), op).await
    }

    async fn run_as<T>(
        &self,
        session: impl Fn(&State) -> FsResult<SessionId>,
        mut op: impl FnMut(&mut Context) -> Step<T>,
    ) -> FsResult<T> {
        let mut claim = None;
        let mut failure = None;
        loop {
            let freed = self.freed.notified();
            let (stop, woken) = {
                let mut state = self.lock();
                let claim = claim.get_or_insert_with(|| state.leases.claim());
                state.sleepers.remove(&claim.ticket);
                let step = match failure.take().map_or_else(|| session(&state), Err) {
                    Err(error) => Err(Stop::Fail(error)),
                    // The next run may not remember what this one does now.
                    Ok(_) if self.alarm.0.read(Option::is_some) => Err(Stop::Fail(FsError::Busy)),
                    Ok(_) if state.sessions.recovering() => Err(Stop::Busy),
                    Ok(session) => {
                        let (now, time) =
                            (Instant::now(), Timestamp::from(plait_host::wall_clock()));
                        op(&mut Context { state: &mut state, claim, session, now, time })
                    }
                };
                let stop = match step {
                    Ok(value) => break leave(&mut state, claim, Ok(value)),
                    Err(Stop::Fail(error)) => break leave(&mut state, claim, Err(error)),
                    Err(stop) => stop,
                };
                state.leases.wait(claim);
                let (wake, woken) = oneshot::channel();
                state.sleepers.insert(claim.ticket, wake);
                if let Stop::Job(ino, _) = stop {
                    state.busy.insert(ino);
                }
                (stop, woken)
            };
            match stop {
                Stop::Wait(Some(until)) => drop(tokio::time::timeout_at(until, woken).await),
                Stop::Wait(None) => drop(woken.await),
                Stop::Job(ino, job) => failure = self.perform(ino, job).await.err(),
                Stop::Busy | Stop::Fail(_) => freed.await,
            }
        }
    }
}

fn leave<T>(state: &mut State, claim: &mut Claim, result: T) -> T {
    state.leases.leave(claim);
    result
}

/// What one attempt at a request works with.
pub(crate) struct Context<'a> {
    state: &'a mut State,
    claim: &'a mut Claim,
    pub session: SessionId,
    pub now: Instant,
    pub time: Timestamp,
}

impl Deref for Context<'_> {
    type Target = State;

    fn deref(&self) -> &State {
        self.state
    }
}

impl DerefMut for Context<'_> {
    fn deref_mut(&mut self) -> &mut State {
        self.state
    }
}

impl Context<'_> {
    /// Passes only when it is this request's turn and no lease stands in its way.
    pub(crate) fn admit(&mut self, needs: impl IntoIterator<Item = (Ino, Need)>) -> Step<()> {
        let admitted = self.state.leases.admit(self.claim, self.session, needs, self.now);
        admitted.map_err(|Blocked(until)| Stop::Wait(until))
    }

    pub(crate) fn admit_change(&mut self, inos: impl IntoIterator<Item = Ino>) -> Step<()> {
        self.admit(inos.into_iter().map(|ino| (ino, Need::Change)))
    }

    pub(crate) fn has_waited(&self) -> bool {
        self.claim.has_waited()
    }

    /// A file whose data may be touched now: no job has it, and its last shrink is complete.
    pub(crate) fn idle_file(&mut self, ino: Ino) -> Step<Inode> {
        let inode = self.tables.file(ino)?;
        match (self.busy.contains(&ino), inode.must_cut) {
            (true, _) => Err(Stop::Busy),
            (_, true) => Err(Stop::Job(ino, Job::Cut)),
            _ => Ok(inode),
        }
    }

    /// An idle file whose size and times are right, unless a lease to write it is out.
    pub(crate) fn measured_file(&mut self, ino: Ino) -> Step<Inode> {
        let inode = self.idle_file(ino)?;
        if inode.phase == Phase::Writing && !self.leases.kind(ino).is_some_and(Lease::writes) {
            return Err(Stop::Job(ino, Job::Measure));
        }
        Ok(inode)
    }

    /// Describes `inode` for the reply, with a Read lease if one can be had for free. The request
    /// is done with the queues by now.
    pub(crate) fn entry(&mut self, mut inode: Inode) -> FsResult<Entry> {
        let Self { state, claim, session, now, .. } = self;
        state.leases.leave(claim);
        let ino = inode.attr.ino;
        let stamp = state.tables.stamp()?;
        let exact =
            inode.phase != Phase::Writing && state.leases.kind(ino) != Some(Lease::Exclusive);
        let granted = exact
            && inode.attr.nlink > 0
            && !state.busy.contains(&ino)
            && state.leases.offer(*session, ino, stamp, *now);
        if let Some((file, before)) = inode.attr.file_mut().zip(state.unpublished.get(&ino)) {
            (file.objects, file.data_version) = (before.objects.clone(), before.data_version);
        }
        Ok(Entry { attr: inode.attr, stamp, grant: granted.then_some(Lease::Read), exact })
    }
}
