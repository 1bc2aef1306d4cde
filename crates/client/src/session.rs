//! The session with the MDS: calls that outlast connections, heartbeats, reclaim and eviction.

use std::net::SocketAddr;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::time::Duration;

use bytes::Bytes;
use plait_host::{Instant, Watch};
use plait_net::limits::{HEARTBEAT_PATIENCE, MAX_CALLS};
use plait_net::{CallError, Connection, JobKey, Key, Network, Slots};
use plait_proto::change::{Changed, Op};
use plait_proto::clock::GetClock;
use plait_proto::cluster::{GetStatus, GetTargets, Wire};
use plait_proto::jobs::Counts;
use plait_proto::mds::{self, Attach, Change, Heartbeat, MAX_BATCH, Pulse, Reclaim, Seat, SetLock};
use plait_proto::{Call, Epoch, FsError, FsId, FsResult, SessionId, Tag};
use tokio::sync::{Notify, Semaphore};
use tokio::time::{sleep, timeout};

use crate::Client;
use crate::callbacks::Callbacks;
use crate::cancel::{cancelled, is_cancelled, permit, shielded, unless_cancelled};

pub(crate) const LONGEST_HEARTBEAT: Duration = Duration::from_secs(1);
/// After an MDS that answers has refused us.
const ATTACH_PAUSE: Duration = Duration::from_millis(100);
const BUSY_PAUSE: Duration = Duration::from_millis(10);
pub(crate) const DISTRUST_TICK: Duration = Duration::from_millis(100);
/// Slots below this are for changes made under a lease. A recall waits for those, so they must
/// never wait behind changes that wait for a recall.
const LEASED_SLOTS: u16 = 512;
/// Calls that may wait at the MDS for other clients or for targets. The rest of the connection's
/// room is for what ends such waits: heartbeats, returned leases, and changes under a lease.
const MAX_WAITING_CALLS: usize = (Tag::MDS_SLOTS - LEASED_SLOTS) as usize;
const _: () = assert!(Tag::MDS_SLOTS as usize + 1024 <= MAX_CALLS);
/// Changes with a large xattr, which could otherwise take all of the connection's bytes.
const MAX_LARGE_CHANGES: usize = 256;
const LARGE_XATTR_BYTES: usize = 1 << 10;

/// Whether the MDS may keep the call waiting for as long as a target or another client is away.
fn may_wait<C: Call>() -> bool {
    use mds::{Acquire, GetAttr, Lookup, ReadInline};
    [Lookup::OP, GetAttr::OP, ReadInline::OP, Acquire::OP, SetLock::OP].contains(&C::OP)
}

/// Whether the call may fail for a caller that has gone. Those that give something back may not.
fn may_cancel<C: Call>() -> bool {
    use mds::{Acquire, GetAttr, GetXattr, List, ListNames, ListXattrs, Lookup, ReadInline};
    let inodes = [Lookup::OP, GetAttr::OP, ReadInline::OP, GetXattr::OP, ListXattrs::OP];
    let others = [List::OP, ListNames::OP, mds::TestLock::OP, GetTargets::OP, GetStatus::OP];
    let changes = [Acquire::OP, Change::OP, mds::Sync::OP];
    inodes.contains(&C::OP) || others.contains(&C::OP) || changes.contains(&C::OP)
}

/// Counts the times that the MDS forgot this client's leases and locks. What a reply of an
/// earlier era grants was not reclaimed, and is worth nothing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Era(u64);

/// Under what a reply was given.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Origin {
    pub session: SessionId,
    pub era: Era,
}

pub(crate) struct Answer<R> {
    pub reply: R,
    pub payload: Bytes,
    pub origin: Origin,
}

#[derive(Clone)]
enum Link {
    Away,
    Up { connection: Connection, origin: Origin, term: Duration },
    Ended,
}

pub(crate) struct Dialler {
    pub net: Network,
    pub key: Key,
    pub addresses: Vec<String>,
    pub callbacks: Arc<Callbacks>,
}

impl Dialler {
    async fn dial(&self, fs: FsId, except: Option<SocketAddr>) -> Connection {
        let callbacks = Some(self.callbacks.clone() as _);
        self.net.reconnect(&self.addresses, except, (fs, &self.key), callbacks).await
    }
}

pub(crate) struct Session {
    seat: Seat,
    link: Watch<Link>,
    /// 0 before the first attach and after an eviction.
    id: AtomicU64,
    era: AtomicU64,
    epoch: AtomicU64,
    started: Instant,
    /// Nanoseconds from `started` until which the MDS cannot have evicted us, with a margin.
    safe_until: AtomicU64,
    /// `safe_until` while connected, and otherwise 0.
    trusted_until: AtomicU64,
    /// Rung when `safe_until` moves back, as an MDS with a shorter term makes it.
    shortened: Notify,
    pub lease_budget: AtomicU64,
    leased_slots: Slots,
    other_slots: Slots,
    waiting_calls: Semaphore,
    large_changes: Semaphore,
}

impl Session {
    pub(crate) fn new(seat: Seat) -> Self {
        Self {
            seat,
            link: Watch::new(Link::Away),
            id: AtomicU64::new(0),
            era: AtomicU64::new(0),
            epoch: AtomicU64::new(0),
            started: Instant::now(),
            safe_until: AtomicU64::new(0),
            trusted_until: AtomicU64::new(0),
            shortened: Notify::new(),
            lease_budget: AtomicU64::new(u64::MAX),
            leased_slots: Slots::new(0..LEASED_SLOTS),
            other_slots: Slots::new(LEASED_SLOTS..Tag::MDS_SLOTS),
            waiting_calls: Semaphore::new(MAX_WAITING_CALLS),
            large_changes: Semaphore::new(MAX_LARGE_CHANGES),
        }
    }

    pub(crate) fn era(&self) -> Era {
        Era(self.era.load(SeqCst))
    }

    pub(crate) fn epoch(&self) -> Epoch {
        Epoch(self.epoch.load(SeqCst))
    }

    pub(crate) fn saw_epoch(&self, epoch: Epoch) {
        self.epoch.fetch_max(epoch.0, SeqCst);
    }

    fn left(&self, until: &AtomicU64) -> Option<Duration> {
        Duration::from_nanos(until.load(SeqCst)).checked_sub(self.started.elapsed())
    }

    /// How much longer leases can be relied on without hearing from the MDS.
    pub(crate) fn trust(&self) -> Option<Duration> {
        self.left(&self.trusted_until)
    }

    /// Whether the MDS cannot have evicted us yet.
    pub(crate) fn is_safe(&self) -> bool {
        self.left(&self.safe_until).is_some()
    }

    pub(crate) async fn trusted(&self) -> FsResult<()> {
        let settled = |link: &Link| match link {
            Link::Ended => Some(Err(FsError::Evicted)),
            _ => self.trust().map(|_| Ok(())),
        };
        self.link.wait_for(settled).await
    }

    async fn connection(&self) -> FsResult<(Connection, Origin)> {
        let usable = |link: &Link| match link {
            Link::Up { connection, .. } if connection.is_closed() => None,
            Link::Up { connection, origin, .. } => Some(Ok((connection.clone(), *origin))),
            Link::Away => None,
            Link::Ended => Some(Err(FsError::Evicted)),
        };
        self.link.wait_for(usable).await
    }

    /// Sends `call` until it is answered. One that is not `repeatable` fails if the session ends
    /// first, since the MDS no longer knows whether it ran. Once it has been sent, only the MDS can
    /// say that it is cancelled.
    pub(crate) async fn send<C: Call>(
        &self,
        job: JobKey,
        call: &C,
        payload: &[Bytes],
        repeatable: bool,
    ) -> FsResult<Answer<C::Reply>> {
        let mut first = None;
        loop {
            let connecting = pin!(self.connection());
            let (connection, origin) = match first {
                None if may_cancel::<C>() && is_cancelled() => return Err(FsError::Interrupted),
                None if may_cancel::<C>() => unless_cancelled(connecting).await??,
                _ => connecting.await?,
            };
            if *first.get_or_insert(origin.session) != origin.session && !repeatable {
                return Err(FsError::Evicted);
            }
            let cancel = async {
                if may_cancel::<C>() { cancelled().await } else { std::future::pending().await }
            };
            match connection.call_until(job, None, call, payload, cancel).await {
                Ok((reply, payload)) => return Ok(Answer { reply, payload, origin }),
                Err(CallError::Remote(FsError::Busy)) => sleep(BUSY_PAUSE).await,
                // Only the next attach can tell an eviction from a connection that was replaced.
                Err(CallError::Link(_) | CallError::Remote(FsError::Evicted)) => connection.close(),
                Err(CallError::Remote(error)) => return Err(error),
            }
        }
    }

    /// Whether many changes under a lease are waiting, most likely for a target.
    pub(crate) fn is_short_of_slots(&self) -> bool {
        self.leased_slots.free() < usize::from(LEASED_SLOTS / 2)
    }

    pub(crate) fn describe(&self) -> (SessionId, Option<Wire>) {
        let wire = self.link.read(|link| match link {
            Link::Up { connection, .. } => Some(connection.wire()),
            _ => None,
        });
        (SessionId(self.id.load(SeqCst)), wire)
    }

    pub(crate) fn end(&self) -> Option<Connection> {
        self.trusted_until.store(0, SeqCst);
        match self.link.replace(Link::Ended) {
            Link::Up { connection, .. } => Some(connection),
            _ => None,
        }
    }

    /// The MDS heard from us at `sent` or later.
    fn renew(&self, sent: Instant, term: Duration) {
        let until = (sent - self.started).saturating_add(term - term / 4);
        let nanos = u64::try_from(until.as_nanos()).unwrap_or(u64::MAX);
        if self.safe_until.swap(nanos, SeqCst) > nanos {
            self.shortened.notify_one();
        }
        self.trusted_until.store(nanos, SeqCst);
    }
}

/// Watches a connection that has no heartbeats yet. An MDS that lost power would otherwise be
/// found out too late for its successor, which evicts a client after a term.
async fn close_when_silent(connection: &Connection, term: Duration) {
    loop {
        sleep(term / 8).await;
        if timeout(term / 2, connection.call(&GetClock)).await.is_err() {
            return connection.close();
        }
    }
}

impl Client {
    /// [`Session::send`], for the current job.
    pub(crate) async fn request<C: Call>(
        &self,
        call: &C,
        payload: &[Bytes],
        repeatable: bool,
    ) -> FsResult<Answer<C::Reply>> {
        let mut errand = self.jobs.errand();
        let answer = self.session.send(errand.key(), call, payload, repeatable).await;
        if C::OP == SetLock::OP {
            errand.restart();
        }
        let read_bytes = answer.as_ref().map_or(0, |answer| answer.payload.len() as u64);
        let written_bytes = payload.iter().map(|part| part.len() as u64).sum();
        errand.done(None, Counts { metadata: 1, read_bytes, written_bytes, ..Counts::default() });
        answer
    }

    /// Asks the MDS something that can safely be asked twice.
    pub(crate) async fn ask<C: Call>(&self, call: &C) -> FsResult<Answer<C::Reply>> {
        self.counters.mds_requests.fetch_add(1, Relaxed);
        let room = &self.session.waiting_calls;
        let _permit = match (may_wait::<C>(), may_cancel::<C>()) {
            (true, true) => permit(room).await?,
            (true, false) => shielded(permit(room)).await?,
            (false, _) => None,
        };
        self.request(call, &[], true).await
    }

    pub(crate) async fn send_change(&self, op: Op, payload: &[Bytes]) -> FsResult<Answer<Changed>> {
        self.check_writable()?;
        self.counters.mds_requests.fetch_add(1, Relaxed);
        let mut change = Change { tag: Tag { slot: 0, sequence: 0 }, op };
        loop {
            // A change that waits for one target leaves its slot to the other files.
            let target = match self.try_change(&mut change, payload).await {
                Err(FsError::TargetAway(target)) => target,
                answer => return answer,
            };
            let pause = pin!(self.targets.await_retry(target));
            if change.op.is_under_lease() { pause.await } else { unless_cancelled(pause).await? }
        }
    }

    /// Sends the change under a new tag.
    async fn try_change(
        &self,
        change: &mut Change,
        payload: &[Bytes],
    ) -> FsResult<Answer<Changed>> {
        let (session, is_under_lease) = (&self.session, change.op.is_under_lease());
        let is_large = |value: &Vec<u8>| value.len() > LARGE_XATTR_BYTES;
        let _large = match &change.op {
            Op::SetXattr(set) if set.value.as_ref().is_some_and(is_large) => {
                permit(&session.large_changes).await?
            }
            _ => None,
        };
        let (_permit, slots) = match is_under_lease {
            true => (None, &session.leased_slots),
            false => (permit(&session.waiting_calls).await?, &session.other_slots),
        };
        let slot = slots.take().await;
        change.tag = slot.tag();
        let request = pin!(self.request(&*change, payload, false));
        // What is done under a lease carries the writes of others, or has begun to change objects.
        let answer = if is_under_lease { shielded(request).await } else { request.await }?;
        shielded(pin!(self.note_change(&answer.reply))).await?;
        Ok(answer)
    }

    fn take_pulse(&self, mut pulse: Pulse, sent: Instant) {
        self.table.clock.compare(pulse.time, sent);
        self.learn_regime(pulse.regime);
        self.jobs.set_caps(std::mem::take(&mut pulse.caps));
        self.session.saw_epoch(pulse.epoch);
        self.session.lease_budget.store(pulse.lease_budget, Relaxed);
        self.trim_soon();
        self.unsynced.forget_up_to(pulse.durable);
        self.targets.expect(pulse);
    }

    /// Carries the session over to `connection`, or starts a new one if it has ended.
    pub(crate) async fn attach(&self, connection: &Connection) -> Result<(), CallError> {
        let session = &self.session;
        let sent = Instant::now();
        let attached = loop {
            let resume = Some(SessionId(session.id.load(SeqCst))).filter(|id| id.0 != 0);
            let (seat, bare_grants) = (session.seat.clone(), self.tuning.bare_grants);
            match connection.call(&Attach { resume, seat, bare_grants }).await {
                Err(CallError::Remote(FsError::Evicted)) if resume.is_some() => {
                    tracing::error!(
                        "the MDS evicted this client; unflushed writes and locks are lost"
                    );
                    session.era.fetch_add(1, SeqCst);
                    session.id.store(0, SeqCst);
                    self.void_leases();
                    self.void_locks();
                }
                result => break result?,
            }
        };
        session.id.store(attached.session.0, SeqCst);
        if attached.must_reclaim {
            session.era.fetch_add(1, SeqCst);
        }
        self.reconcile(connection, &attached).await?;
        self.take_pulse(attached.pulse, sent);
        if attached.must_reclaim {
            self.reclaim(connection, attached.session).await?;
        }
        let origin = Origin { session: attached.session, era: session.era() };
        session.renew(sent, attached.term);
        session.link.replace(Link::Up {
            connection: connection.clone(),
            origin,
            term: attached.term,
        });
        Ok(())
    }

    async fn reclaim(&self, connection: &Connection, id: SessionId) -> Result<(), CallError> {
        let nodes = self.table.all();
        let holdings: Vec<_> =
            nodes.iter().filter_map(|node| node.state.lock().claim(node.ino, id)).collect();
        for batch in holdings.chunks(MAX_BATCH) {
            connection.call(&Reclaim { holdings: batch.to_vec(), ..Reclaim::default() }).await?;
        }
        for batch in self.locks.all().chunks(MAX_BATCH) {
            connection.call(&Reclaim { locks: batch.to_vec(), ..Reclaim::default() }).await?;
        }
        connection.call(&Reclaim { last: true, ..Reclaim::default() }).await
    }

    /// Until the connection is of no more use. Returns another, if that is why.
    async fn heartbeats(
        &self,
        connection: &Connection,
        term: Duration,
        dialler: &Dialler,
    ) -> Option<Connection> {
        let mut last = Instant::now();
        while timeout(LONGEST_HEARTBEAT.min(term / 8), connection.closed()).await.is_err() {
            let sent = Instant::now();
            let span = sent - std::mem::replace(&mut last, sent);
            let beat =
                Heartbeat { working: self.recalls_under_way(), work: self.jobs.report(), span };
            let elsewhere = async {
                sleep(HEARTBEAT_PATIENCE).await;
                dialler.dial(self.fs, Some(connection.peer())).await
            };
            let pulse = tokio::select! {
                biased;
                pulse = timeout(term / 2, connection.call(&beat)) => pulse.ok()?.ok()?,
                other = elsewhere => return Some(other),
            };
            self.take_pulse(pulse, sent);
            self.session.renew(sent, term);
            self.session.link.update(|_| {});
        }
        None
    }

    pub(crate) async fn keep_session(self, dialler: Dialler) {
        while let Link::Up { connection, term, .. } = self.session.link.read(Link::clone) {
            let mut next = self.heartbeats(&connection, term, &dialler).await;
            // Once we are gone from our seat, a successor can have us evicted at any moment.
            self.session.trusted_until.store(0, SeqCst);
            self.session.link.replace(Link::Away);
            connection.close();
            tracing::warn!("lost the MDS; calls wait until it is back");

            let mut complaint = None;
            loop {
                let connection = match next.take() {
                    Some(connection) => connection,
                    None => dialler.dial(self.fs, None).await,
                };
                let mut attach = std::pin::pin!(self.attach(&connection));
                let attached = tokio::select! {
                    biased;
                    attached = &mut attach => attached,
                    () = close_when_silent(&connection, term) => attach.await,
                };
                let Err(error) = attached else { break };
                connection.close();
                if complaint.as_ref() != Some(&error) {
                    tracing::warn!("cannot attach to the MDS: {}", complaint.insert(error));
                }
                sleep(ATTACH_PAUSE).await;
            }
            tracing::info!("the MDS is back");
        }
    }

    /// Pages above us are read without asking, so they must go before we could be evicted.
    pub(crate) async fn keep_distrusting(self) {
        let mut was_safe = true;
        loop {
            let left = self.session.left(&self.session.safe_until).filter(|left| !left.is_zero());
            drop(timeout(left.unwrap_or(DISTRUST_TICK), self.session.shortened.notified()).await);
            let safe = self.session.is_safe();
            if std::mem::replace(&mut was_safe, safe) && !safe {
                for node in self.table.all().iter().filter(|node| self.above_has_data(node.ino)) {
                    self.surrender(node);
                }
            }
        }
    }
}
