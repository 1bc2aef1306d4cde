//! A connection, and the caller's side of a call.

use std::fmt;
use std::net::SocketAddr;
use std::pin::pin;
use std::sync::atomic::AtomicU32;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use bytes::{BufMut, Bytes};
use parking_lot::Mutex;
use plait_proto::{Bulk, Call, FsError, FsId, FsResult, MAX_PAYLOAD_BYTES, TargetId, codec};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, Semaphore, oneshot};

use crate::buffer::Pool;
use crate::frame::{self, Charge, HEADER_BYTES, Header, Kind};
use crate::handshake::Agreement;
use crate::keepalive::{self, Signs};
use crate::limits::{
    LEND_PATIENCE, MAX_BULK_BYTES, MAX_CALL_BYTES, MAX_CALLS, SMALL_PAYLOAD_BYTES,
};
use crate::link::{Link, Stream};
use crate::outbox::{Outbox, Part};
use crate::request::Unanswered;
use crate::shares::{Share, Shares};
use crate::slots::acquire;
use crate::{Buffer, CallError, JobKey, NetError, Role, Service, Wire, inbox};

/// A callee keeps no cancellation for a request that is not waiting, so it is repeated, ever later.
const FIRST_CANCEL_AGAIN: Duration = Duration::from_millis(20);
const LONGEST_CANCEL_AGAIN: Duration = Duration::from_secs(5);

/// Unique in the process.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct ConnectionId(u64);

impl fmt::Display for ConnectionId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

/// Either end may call the other.
///
/// A dialled connection closes when the value that `connect` returned and all its clones are
/// dropped. An accepted one lives until it is closed, or its listener is dropped.
#[derive(Clone)]
pub struct Connection {
    pub(crate) shared: Arc<Shared>,
    _owner: Option<Arc<CloseOnDrop>>,
    /// The id of the request that this handle came with, if any.
    request: Option<u64>,
}

struct CloseOnDrop(Connection);

impl Drop for CloseOnDrop {
    fn drop(&mut self) {
        self.0.close();
    }
}

/// The pools for bulk payloads that travel in-band. There are two, so that a request that holds a
/// buffer of one can always get a buffer of the other.
#[derive(Clone)]
pub(crate) struct HeapPools {
    pub(crate) requests: Arc<Pool>,
    pub(crate) replies: Arc<Pool>,
}

pub(crate) enum End {
    /// Never stops reading, which is why a server may.
    Dialler,
    Server(HeapPools),
}

pub(crate) struct Shared {
    id: ConnectionId,
    agreement: Agreement,
    wire: Wire,
    local: SocketAddr,
    pub(crate) peer: SocketAddr,
    pub(crate) end: End,
    pub(crate) link: Box<dyn Link>,
    pub(crate) outbox: Outbox,
    pub(crate) unanswered: Unanswered,
    pub(crate) damaged_payloads: AtomicU32,
    pub(crate) signs: Signs,
    /// The peer's requests that wait and can be cancelled, which drops their senders.
    pub(crate) cancellable: Mutex<FxHashMap<u64, oneshot::Sender<()>>>,
    calls: Mutex<Calls>,
    shares: Arc<Shares>,
    free_calls: Semaphore,
    free_call_bytes: Semaphore,
    free_bulk_bytes: Semaphore,
    ended: OnceLock<NetError>,
    on_end: Notify,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    /// An entry outlives a dropped future: the peer still holds the request, and may still use
    /// the buffer.
    pending: FxHashMap<u64, Pending>,
}

struct Pending {
    caller: oneshot::Sender<Answer>,
    charge: Charge,
    _share: Option<Share>,
    lent: Option<Buffer>,
    /// The most that the peer may claim to have put in `lent`.
    room_bytes: Option<u32>,
    /// Only such a caller may go on in the reading task. One that reads hands its data to the
    /// kernel, which can block on a page that waits for another reply of this connection.
    writes: bool,
}

struct Answer {
    message: Vec<u8>,
    payload: Vec<u8>,
    /// Holds the payload instead.
    filled: Option<Buffer>,
    checksum: u32,
}

impl Connection {
    /// Starts the connection's two tasks. `on_start` runs before the service sees a request.
    pub(crate) fn start(
        stream: Stream,
        agreement: Agreement,
        end: End,
        service: Option<Arc<dyn Service>>,
        on_start: impl FnOnce(&Self),
    ) -> Self {
        let Stream { reader, link, wire, local, peer } = stream;
        let shared = Arc::new(Shared {
            id: ConnectionId(plait_host::serial()),
            agreement,
            wire,
            local,
            peer,
            end,
            link,
            outbox: Outbox::default(),
            unanswered: Unanswered::default(),
            damaged_payloads: AtomicU32::new(0),
            signs: Signs::default(),
            cancellable: Mutex::default(),
            calls: Mutex::default(),
            shares: Arc::default(),
            free_calls: Semaphore::new(MAX_CALLS),
            free_call_bytes: Semaphore::new(MAX_CALL_BYTES),
            free_bulk_bytes: Semaphore::new(MAX_BULK_BYTES),
            ended: OnceLock::new(),
            on_end: Notify::new(),
        });
        let connection = Self { shared, _owner: None, request: None };
        on_start(&connection);
        let reading = plait_host::spawn(inbox::run(connection.clone(), reader, service.clone()));
        plait_host::spawn(Teardown(connection.clone()).run(reading, service));
        let owner = matches!(connection.shared.end, End::Dialler)
            .then(|| Arc::new(CloseOnDrop(connection.clone())));
        Self { _owner: owner, ..connection }
    }

    pub(crate) fn for_request(&self, id: u64) -> Self {
        Self { request: Some(id), ..self.clone() }
    }

    pub fn id(&self) -> ConnectionId {
        self.shared.id
    }

    pub fn fs(&self) -> FsId {
        self.shared.agreement.fs
    }

    /// The role of the dialler's key.
    pub fn role(&self) -> Role {
        self.shared.agreement.role
    }

    pub fn wire(&self) -> Wire {
        self.shared.wire
    }

    pub fn peer(&self) -> SocketAddr {
        self.shared.peer
    }

    pub fn local(&self) -> SocketAddr {
        self.shared.local
    }

    /// Fails the calls in flight. Replies that the link can take at once still go out.
    pub fn close(&self) {
        self.shared.end(NetError::Closed { peer: self.peer() });
    }

    pub fn is_closed(&self) -> bool {
        self.shared.ended.get().is_some()
    }

    /// Why it is closed, if it is.
    pub fn close_reason(&self) -> Option<NetError> {
        self.shared.ended.get().cloned()
    }

    pub async fn closed(&self) {
        let ended = pin!(self.shared.on_end.notified());
        if !self.is_closed() {
            ended.await;
        }
    }

    /// Resolves when nobody wants the answer to the request that this handle came with: its caller
    /// has cancelled it, or the connection has closed. A request may have one such wait at a time.
    pub async fn abandoned(&self) {
        struct Registered<'a>(&'a Shared, u64);
        impl Drop for Registered<'_> {
            fn drop(&mut self) {
                self.0.cancellable.lock().remove(&self.1);
            }
        }
        let Some(id) = self.request else { return self.closed().await };
        let (sender, cancelled) = oneshot::channel();
        self.shared.cancellable.lock().insert(id, sender);
        let _registered = Registered(&self.shared, id);
        tokio::select! {
            biased;
            _ = cancelled => {}
            () = self.closed() => {}
        }
    }

    /// Ends with the reply or with the connection, and has no deadline of its own. The first poll
    /// puts the request on the wire if it can; dropping the future does not take it back.
    pub async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, CallError> {
        Ok(self.call_with(call, &[]).await?.0)
    }

    /// As [`call`](Self::call), with the parts of `payload` joined beside the request. The reply's
    /// payload is plain heap memory of just its size, so a cache may keep it.
    pub async fn call_with<C: Call>(
        &self,
        call: &C,
        payload: &[Bytes],
    ) -> Result<(C::Reply, Bytes), CallError> {
        self.call_for(JobKey::NONE, call, payload).await
    }

    /// As [`call_with`](Self::call_with), in a job's turn.
    pub async fn call_for<C: Call>(
        &self,
        job: JobKey,
        call: &C,
        payload: &[Bytes],
    ) -> Result<(C::Reply, Bytes), CallError> {
        self.call_until(job, None, call, payload, std::future::pending()).await
    }

    /// As [`call_for`](Self::call_for), within the share of the `target` that it is for, if any.
    /// Once `cancel` resolves, the callee is asked to give up. The reply says whether it did.
    pub async fn call_until<C: Call>(
        &self,
        job: JobKey,
        target: Option<TargetId>,
        call: &C,
        payload: &[Bytes],
        cancel: impl Future<Output = ()>,
    ) -> Result<(C::Reply, Bytes), CallError> {
        let (shared, head) = (&self.shared, frame::head(call).map_err(FsError::from)?);
        let (id, answer) = shared.ask((C::OP, job, target), call.bulk(), head, payload).await?;
        let cancelling = async {
            cancel.await;
            Box::pin(shared.keep_cancelling(id)).await
        };
        let answer = tokio::select! {
            biased;
            answer = answer => answer.map_err(|_| {
                self.close_reason().unwrap_or(NetError::Closed { peer: self.peer() })
            })?,
            never = cancelling => match never {},
        };
        let payload = answer.filled.map_or(answer.payload, |filled| filled.to_vec());
        let reply: FsResult<C::Reply> = codec::decode(&answer.message).map_err(FsError::from)?;
        if codec::checksum([&payload]) != answer.checksum {
            return Err(FsError::BadChecksum.into());
        }
        Ok((reply?, payload.into()))
    }
}

impl fmt::Debug for Connection {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "connection {} to {} over {}", self.id(), self.peer(), self.wire())
    }
}

impl Shared {
    /// Sends a request once there is room for it. Returns its id, and where its answer will come.
    async fn ask(
        &self,
        (op, job, target): (u16, JobKey, Option<TargetId>),
        bulk: Bulk,
        mut head: Vec<u8>,
        payload: &[Bytes],
    ) -> Result<(u64, oneshot::Receiver<Answer>), CallError> {
        let payload_bytes: usize = payload.iter().map(Bytes::len).sum();
        if payload_bytes > MAX_PAYLOAD_BYTES {
            return Err(FsError::BadMessage.into());
        }
        let mut header = Header {
            message_bytes: (head.len() - HEADER_BYTES) as u32,
            payload_bytes: payload_bytes as u32,
            payload_checksum: codec::checksum(payload),
            bulk: match bulk {
                Bulk::Reply(bytes) => Bulk::Reply(bytes.min(MAX_PAYLOAD_BYTES as u32)),
                other => other,
            },
            job,
            ..Header::new(Kind::Request, op, 0)
        };

        // Bytes first: a large call that waits for them must not keep a small one from its place.
        let charge = header.charge();
        let _share = match target.filter(|_| charge.bulk_bytes > 0) {
            Some(target) => Some(self.shares.take(target, charge.bulk_bytes as usize).await),
            None => None,
        };
        let bytes = match charge {
            Charge { call_bytes: 0, bulk_bytes: 0 } => None,
            Charge { call_bytes, bulk_bytes: 0 } => {
                acquire(&self.free_call_bytes, call_bytes).await
            }
            Charge { bulk_bytes, .. } => acquire(&self.free_bulk_bytes, bulk_bytes).await,
        };
        let place = acquire(&self.free_calls, 1).await;
        let lent = self.lend(&header, payload).await;
        header.remote = lent.as_ref().map(Buffer::remote);
        let room_bytes = match header.bulk {
            Bulk::Reply(bytes) if lent.is_some() => Some(bytes),
            _ => None,
        };

        let (caller, answer) = oneshot::channel();
        {
            let mut calls = self.calls.lock();
            // Also covers the permits: the semaphores close only after the connection ends.
            if let Some(reason) = self.ended.get() {
                return Err(reason.clone().into());
            }
            calls.last_id += 1;
            header.id = calls.last_id;
            let writes = header.bulk == Bulk::Request;
            let pending = Pending { caller, charge, _share, lent, room_bytes, writes };
            calls.pending.insert(header.id, pending);
        }
        bytes.into_iter().chain(place).for_each(|permit| permit.forget());
        frame::seal(&mut head, header);
        let in_band = if header.has_payload_in_band() { payload } else { &[] };
        self.send(head, in_band.iter().cloned().map(Part::Shared));
        Ok((header.id, answer))
    }

    async fn keep_cancelling(&self, id: u64) -> std::convert::Infallible {
        let mut pause = FIRST_CANCEL_AGAIN;
        loop {
            self.send(Header::new(Kind::Cancel, 0, id).encode(&[]).to_vec(), []);
            tokio::time::sleep(pause).await;
            pause = LONGEST_CANCEL_AGAIN.min(pause * 2);
        }
    }

    /// The registered buffer for a call, if its payload is to move by RDMA.
    async fn lend(&self, header: &Header, payload: &[Bytes]) -> Option<Buffer> {
        let (End::Dialler, Some(mover)) = (&self.end, self.link.mover()) else { return None };
        let (pool, len) = match header.bulk {
            Bulk::None => return None,
            Bulk::Request => (&mover.pools().readable, header.payload_bytes as usize),
            Bulk::Reply(bytes) => (&mover.pools().writable, bytes as usize),
        };
        if len <= SMALL_PAYLOAD_BYTES || self.ended.get().is_some() {
            return None;
        }
        // Boxed, to keep a timer and a queue entry out of every small call's future.
        let taking = Box::pin(tokio::time::timeout(LEND_PATIENCE, pool.take(len)));
        let mut buffer = match taking.await.ok()? {
            Ok(buffer) => buffer,
            Err(error) => {
                static ONCE: std::sync::Once = std::sync::Once::new();
                ONCE.call_once(|| tracing::warn!("file data takes a slower path: {error}"));
                return None;
            }
        };
        if header.bulk == Bulk::Request {
            let mut room = &mut buffer[..];
            payload.iter().for_each(|part| room.put_slice(part));
        }
        Some(buffer)
    }

    /// Hands a reply to its caller, or says how it breaks the protocol.
    pub(crate) fn answer(
        &self,
        header: &Header,
        message: Vec<u8>,
        payload: Vec<u8>,
        on_the_spot: bool,
    ) -> Result<(), &'static str> {
        let mut calls = self.calls.lock();
        let room_bytes = calls.pending.get(&header.id).ok_or("a reply answers no call")?.room_bytes;
        if header.remote.is_some() && room_bytes.is_none_or(|room| header.payload_bytes > room) {
            return Err("a reply claims memory that was not lent");
        }
        let Pending { caller, charge, _share: share, lent, writes, .. } =
            calls.pending.remove(&header.id).expect("found");
        drop((calls, share));
        self.free_calls.add_permits(1);
        self.free_call_bytes.add_permits(charge.call_bytes as usize);
        self.free_bulk_bytes.add_permits(charge.bulk_bytes as usize);
        let mut filled = lent.filter(|_| header.remote.is_some());
        if let Some(filled) = &mut filled {
            filled.truncate(header.payload_bytes as usize);
        }
        let answer = Answer { message, payload, filled, checksum: header.payload_checksum };
        let wake = || drop(caller.send(answer));
        if on_the_spot && writes {
            plait_host::resume_here(wake)
        } else {
            wake()
        }
        Ok(())
    }

    pub(crate) fn send(&self, head: Vec<u8>, payload: impl IntoIterator<Item = Part>) {
        if let Err(cause) = self.outbox.send(&*self.link, head, payload) {
            self.end(NetError::lost(self.peer, &cause));
        }
    }

    /// Marks the connection closed. Its task does the rest.
    pub(crate) fn end(&self, reason: NetError) {
        if self.ended.set(reason).is_ok() {
            self.on_end.notify_waiters();
        }
    }
}

/// Releases what a connection holds when dropped, so also if the runtime stops first.
struct Teardown(Connection);

impl Teardown {
    /// Writes the backlog and keeps watch until the connection ends.
    async fn run(
        self,
        mut reading: tokio::task::JoinHandle<()>,
        service: Option<Arc<dyn Service>>,
    ) {
        let connection = self.0.clone();
        let shared = &*connection.shared;
        tokio::select! {
            biased;
            () = connection.closed() => {}
            // Without an end to the connection, this is a panic in the service.
            _ = &mut reading => {}
            reason = keepalive::watch(shared) => shared.end(reason),
            cause = shared.outbox.write_backlog(&*shared.link) => {
                shared.end(NetError::lost(shared.peer, &cause));
            }
        }
        connection.close();
        reading.abort();
        // A caller may be stuck in the reading task, and the others must not wait for that.
        let last = Some(self).filter(|_| service.is_some());
        if !reading.is_finished() {
            let _ = reading.await;
        }
        drop(last);
        match connection.close_reason() {
            Some(reason @ (NetError::Protocol { .. } | NetError::Silent { .. })) => {
                tracing::warn!("closed a connection: {reason}");
            }
            reason => tracing::debug!("{connection:?} ended: {reason:?}"),
        }
        if let Some(service) = service {
            service.closed(&connection);
        }
    }
}

impl Drop for Teardown {
    fn drop(&mut self) {
        self.0.close();
        let shared = &*self.0.shared;
        shared.outbox.close(&*shared.link);
        for semaphore in [&shared.free_calls, &shared.free_call_bytes, &shared.free_bulk_bytes] {
            semaphore.close();
        }
        let pending = std::mem::take(&mut shared.calls.lock().pending);
        shared.link.close(pending.into_values().filter_map(|call| call.lent).collect());
    }
}
