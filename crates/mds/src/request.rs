//! The loop that runs a request.
//!
//! A request is a plain function of the state. If it cannot finish it changes nothing and says
//! what it waits for; [`Mds::run`] waits with all locks free, then calls it again from the top.
//! So a request that nobody wants any more can end at any of its waits.

use std::cell::OnceCell;
use std::ops::{Deref, DerefMut};
use std::time::Duration;

use plait_host::Instant;
use plait_net::Connection;
use plait_proto::change::Place;
use plait_proto::quota::{Account, Usage};
use plait_proto::{Entry, FsError, FsResult, Ino, Lease, SessionId, Timestamp};
use tokio::sync::oneshot;

use crate::damage::Named;
use crate::leases::{Blocked, Claim, Need};
use crate::objects::Job;
use crate::records::{Inode, Phase};
use crate::shards::OutOfOrder;
use crate::state::{Mds, State};

/// Why a request did not finish.
pub(crate) enum Stop {
    Fail(FsError),
    /// For its turn and for recalls, or at most until the time given.
    Wait(Option<Instant>),
    /// For someone else's job, or for recovery.
    Busy,
    Job(Ino, Job),
    /// For a shard. It starts over at once, with that and the others that it had.
    Shard(OutOfOrder),
}

pub(crate) type Step<T> = Result<T, Stop>;

impl<E: Into<FsError>> From<E> for Stop {
    fn from(error: E) -> Self {
        Self::Fail(error.into())
    }
}

#[derive(Clone, Copy)]
enum Caller<'a> {
    Client(&'a Connection),
    /// The MDS itself, which holds no lease.
    Own {
        alone: bool,
    },
}

/// What a request keeps from one attempt to the next.
#[derive(Default)]
struct Progress {
    claim: Claim,
    began: Option<Instant>,
    new_ino: Option<Ino>,
    /// Of the job that it asked for.
    failure: Option<FsError>,
    woken: Option<oneshot::Receiver<()>>,
    /// Whether the last attempt got as far as the request's function. Until then a change that
    /// was sent again may turn out to have been made, so it cannot be cancelled.
    has_run: bool,
}

/// Drops `wait` if the request that `connection` came with is cancelled, or loses its connection.
pub(crate) async fn unless_abandoned<T>(
    connection: &Connection,
    wait: impl Future<Output = T>,
) -> FsResult<T> {
    tokio::select! {
        biased;
        output = wait => Ok(output),
        // An answer may still get out of a closing connection, and must make its client resend.
        () = connection.abandoned() => {
            Err(if connection.is_closed() { FsError::Evicted } else { FsError::Interrupted })
        }
    }
}

impl Mds {
    /// Runs `op` for the session on `connection`, as often as it takes.
    pub(crate) fn run<T>(
        &self,
        connection: &Connection,
        op: impl FnMut(&mut Context) -> Step<T>,
    ) -> impl Future<Output = FsResult<T>> {
        self.run_as(Caller::Client(connection), op)
    }

    /// Runs `op` alone, and for the MDS itself, which holds no lease.
    pub(crate) async fn run_own<T>(&self, op: impl FnMut(&mut Context) -> Step<T>) -> FsResult<T> {
        self.run_as(Caller::Own { alone: true }, op).await
    }

    /// Runs `op` for the MDS itself, beside other requests.
    pub(crate) fn run_aside<T>(
        &self,
        op: impl FnMut(&mut Context) -> Step<T>,
    ) -> impl Future<Output = FsResult<T>> {
        self.run_as(Caller::Own { alone: false }, op)
    }

    async fn run_as<T>(
        &self,
        caller: Caller<'_>,
        mut op: impl FnMut(&mut Context) -> Step<T>,
    ) -> FsResult<T> {
        let mut progress = Progress::default();
        loop {
            let freed = self.freed.notified();
            let stop = match self.attempt(caller, &mut progress, &mut op) {
                Ok(value) => return Ok(value),
                Err(stop) => stop,
            };
            if let Stop::Fail(error) = stop {
                return Err(error);
            }
            // Boxed, or every request would carry the room that a job needs.
            progress.failure = Box::pin(self.wait(caller, stop, &mut progress, freed)).await.err();
        }
    }

    /// After a failure here, one more attempt takes the request out of the queues.
    async fn wait(
        &self,
        caller: Caller<'_>,
        stop: Stop,
        progress: &mut Progress,
        freed: impl Future<Output = ()>,
    ) -> FsResult<()> {
        let (woken, measuring) = match stop {
            Stop::Job(ino, Job::Measure) => (None, Some(ino)),
            // These change objects, so they run to their end. A file has one job at a time.
            Stop::Job(ino, job) => return self.perform(ino, job).await,
            _ => (progress.woken.take(), None),
        };
        let wait = async {
            match (stop, woken) {
                (Stop::Job(ino, job), _) => return self.perform(ino, job).await,
                (Stop::Wait(Some(until)), Some(woken)) => {
                    drop(tokio::time::timeout_at(until, woken).await);
                }
                (_, Some(woken)) => drop(woken.await),
                _ => freed.await,
            }
            Ok(())
        };
        let waited = match caller {
            Caller::Client(connection) if progress.has_run => {
                unless_abandoned(connection, wait).await
            }
            Caller::Client(connection) => tokio::select! {
                biased;
                waited = wait => Ok(waited),
                () = connection.closed() => Err(FsError::Evicted),
            },
            Caller::Own { .. } => Ok(wait.await),
        };
        let ticket = progress.claim.ticket;
        self.sleepers.lock(ticket.0).remove(&ticket);
        if let Some(ino) = measuring.filter(|_| waited.is_err()) {
            self.state().shards.of(ino).busy.remove(&ino);
            self.freed.notify_waiters();
        }
        waited?
    }

    fn attempt<T>(
        &self,
        caller: Caller<'_>,
        progress: &mut Progress,
        op: &mut impl FnMut(&mut Context) -> Step<T>,
    ) -> Step<T> {
        let alone = matches!(caller, Caller::Own { alone: true });
        let mut state = if alone { self.alone().0 } else { self.state() };
        state.shards.hold(progress.claim.queued());
        let own = state.sessions.pass.session;
        let session = match caller {
            Caller::Client(connection) => state.sessions.of(connection),
            Caller::Own { .. } => Ok(own),
        };
        let session = progress.failure.take().map_or(session, Err);
        let (now, time) = (Instant::now(), OnceCell::new());
        progress.began.get_or_insert(now);
        progress.has_run = !state.sessions.recovering();
        let mut cx = Context { state, progress, session: own, now, time, admitted: Vec::new() };
        let step = match session {
            Err(error) => Err(Stop::Fail(error)),
            // The next run may not remember what this one does now.
            Ok(_) if self.tables.alarm.is_raised() => Err(Stop::Fail(FsError::Busy)),
            Ok(_) if cx.sessions.recovering() => Err(Stop::Busy),
            // Each round holds one more shard, so this ends.
            Ok(session) => loop {
                (cx.session, cx.time) = (session, OnceCell::new());
                match op(&mut cx) {
                    Err(Stop::Shard(missed)) => cx.shards.retake(missed),
                    step => break step,
                }
            },
        };
        let Context { mut state, progress, .. } = cx;
        match &step {
            Ok(_) | Err(Stop::Fail(_)) => progress.claim.leave(&mut state.shards),
            Err(_) => progress.claim.wait(&mut state.shards),
        }
        // Under the shards' locks, or a wake could be missed, and a job be done twice.
        match step {
            Err(Stop::Wait(_)) => {
                let ((wake, woken), ticket) = (oneshot::channel(), progress.claim.ticket);
                self.sleepers.lock(ticket.0).insert(ticket, wake);
                progress.woken = Some(woken);
            }
            Err(Stop::Job(ino, _)) => _ = state.shards.of(ino).busy.insert(ino),
            _ => {}
        }
        step
    }
}

/// What one attempt at a request works with.
pub(crate) struct Context<'a> {
    state: State<'a>,
    progress: &'a mut Progress,
    pub session: SessionId,
    pub now: Instant,
    time: OnceCell<Timestamp>,
    /// What has passed the check of quotas.
    pub admitted: Vec<(Account, Usage)>,
}

impl<'a> Deref for Context<'a> {
    type Target = State<'a>;

    fn deref(&self) -> &State<'a> {
        &self.state
    }
}

impl DerefMut for Context<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.state
    }
}

impl Context<'_> {
    /// The time of a change. It is first asked for with the inodes locked, so theirs never go back.
    pub(crate) fn time(&self) -> Timestamp {
        *self.time.get_or_init(|| plait_host::wall_clock().into())
    }

    /// Since the first attempt.
    pub(crate) fn age(&self) -> Duration {
        self.now - self.progress.began.unwrap_or(self.now)
    }

    /// A request for several inodes reaches each of them before it changes anything.
    pub(crate) fn reach(&mut self, ino: Ino) -> Step<()> {
        self.shards.reach(ino).map_err(Stop::Shard)
    }

    /// The directory must have been reached.
    pub(crate) fn child(&mut self, place: &Place) -> Step<Option<Inode>> {
        Ok(self.named(place)?.map(Named::into_inode))
    }

    /// The number of the one inode that this request makes: the same at each attempt.
    pub(crate) fn reach_new(&mut self, dir: Ino) -> Step<Ino> {
        let state = &mut self.state;
        let allot = || state.tables.new_ino_from(state.shards.of(dir).allotment(dir));
        let ino = self.progress.new_ino.map_or_else(allot, Ok)?;
        self.progress.new_ino = Some(ino);
        self.reach(ino).map(|()| ino)
    }

    /// Passes only when it is this request's turn and no lease stands in its way.
    pub(crate) fn admit(&mut self, needs: impl IntoIterator<Item = (Ino, Need)>) -> Step<()> {
        let Self { state, progress, session, now, .. } = self;
        let admitted = progress.claim.admit(&mut state.shards, *session, needs, *now);
        admitted.map_err(|Blocked(until)| Stop::Wait(until))
    }

    pub(crate) fn admit_change(&mut self, inos: impl IntoIterator<Item = Ino>) -> Step<()> {
        self.admit(inos.into_iter().map(|ino| (ino, Need::Change)))
    }

    pub(crate) fn has_waited(&self) -> bool {
        self.progress.claim.queued().next().is_some()
    }

    /// The inodes in whose queues the request has a place, or gets one if it waits.
    pub(crate) fn wanted(&self) -> impl Iterator<Item = Ino> {
        self.progress.claim.wanted()
    }

    pub(crate) fn wants_bare_grants(&self) -> bool {
        self.sessions.get(self.session).is_ok_and(|session| session.bare_grants)
    }

    /// The lease that the caller has.
    pub(crate) fn own_lease(&mut self, ino: Ino) -> Option<Lease> {
        self.state.leases(ino).lease_of(self.session, ino)
    }

    /// A file whose data may be touched now: no job has it, and its last shrink is complete.
    pub(crate) fn idle_file(&mut self, ino: Ino) -> Step<Inode> {
        let inode = self.file(ino)?;
        match (self.is_busy(ino), inode.must_cut) {
            (true, _) => Err(Stop::Busy),
            (_, true) => Err(Stop::Job(ino, Job::Cut)),
            _ => Ok(inode),
        }
    }

    /// An idle file whose size and times are right, unless a lease to write it is out.
    pub(crate) fn measured_file(&mut self, ino: Ino) -> Step<Inode> {
        let inode = self.idle_file(ino)?;
        if inode.phase == Phase::Writing && !self.lease_kind(ino).is_some_and(Lease::writes) {
            return Err(Stop::Job(ino, Job::Measure));
        }
        Ok(inode)
    }

    /// Describes `inode` for the reply, with a Read lease if one can be had for free. The request
    /// is done with the queues by now.
    pub(crate) fn entry(&mut self, mut inode: Inode) -> FsResult<Entry> {
        let Self { state, progress, session, now, .. } = self;
        progress.claim.leave(&mut state.shards);
        let ino = inode.attr.ino;
        let shard = state.shards.of(ino);
        // Under the inode's lock, so that of two entries the newer has the higher stamp.
        let stamp = state.tables.stamp()?;
        let exact =
            inode.phase != Phase::Writing && shard.leases.kind(ino) != Some(Lease::Exclusive);
        let granted = exact
            && inode.attr.nlink > 0
            && !shard.busy.contains(&ino)
            && shard.leases.offer(*session, ino, stamp, *now);
        if let Some((file, before)) = inode.attr.file_mut().zip(shard.unpublished.get(&ino)) {
            (file.objects, file.data_version) = (before.objects.clone(), before.data_version);
        }
        Ok(Entry { attr: inode.attr, stamp, grant: granted.then_some(Lease::Read), exact })
    }
}
