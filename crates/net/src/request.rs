//! The callee's side of a call.

use std::fmt;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use plait_proto::{Bulk, Call, FsError, FsResult, MAX_PAYLOAD_BYTES, codec};
use serde::Serialize;

use crate::buffer::Pool;
use crate::connection::End;
use crate::frame::{self, Charge, Header, Kind, Remote};
use crate::limits::{
    MAX_BULK_BYTES, MAX_CALL_BYTES, MAX_CALLS, MAX_DAMAGED_PAYLOADS, SMALL_PAYLOAD_BYTES,
};
use crate::link::Mover;
use crate::meter::Arrival;
use crate::outbox::Part;
use crate::{Buffer, Connection, NetError};

pub trait Service: Send + Sync + 'static {
    /// Called in arrival order on the connection's task, so it must not block: reply on the spot,
    /// or hand the request on.
    fn handle(self: Arc<Self>, request: Request);

    /// Called once, after the last `handle`.
    fn closed(&self, _connection: &Connection) {}
}

/// What the peer's unanswered requests take of its allowances.
#[derive(Default)]
pub(crate) struct Unanswered {
    calls: AtomicUsize,
    call_bytes: AtomicUsize,
    bulk_bytes: AtomicUsize,
}

impl Unanswered {
    /// `false` if the peer should have waited.
    fn add(&self, charge: Charge) -> bool {
        let fits = |total: &AtomicUsize, more: u32, limit| {
            more == 0 || total.fetch_add(more as usize, Relaxed) + more as usize <= limit
        };
        fits(&self.calls, 1, MAX_CALLS)
            && fits(&self.call_bytes, charge.call_bytes, MAX_CALL_BYTES)
            && fits(&self.bulk_bytes, charge.bulk_bytes, MAX_BULK_BYTES)
    }

    fn remove(&self, charge: Charge) {
        self.calls.fetch_sub(1, Relaxed);
        self.call_bytes.fetch_sub(charge.call_bytes as usize, Relaxed);
        self.bulk_bytes.fetch_sub(charge.bulk_bytes as usize, Relaxed);
    }
}

/// A call that awaits its answer. If it is dropped without one, the caller gets `Busy`.
///
/// Answering never blocks, and works from any thread, outside the runtime too.
pub struct Request {
    connection: Connection,
    header: Header,
    message: Vec<u8>,
    /// Not yet checked. `None` while it is still in the dialler's memory.
    payload: Option<Bytes>,
    answered: bool,
    arrival: Option<Arrival>,
}

impl Request {
    /// Fails with how the request breaks the protocol.
    pub(crate) fn admit(
        connection: &Connection,
        header: Header,
        message: Vec<u8>,
        payload: Bytes,
    ) -> Result<Self, &'static str> {
        let shared = &connection.shared;
        let may_lend = matches!(shared.end, End::Server(_)) && shared.link.mover().is_some();
        if header.remote.is_some() && !may_lend {
            return Err("only a dialler over RDMA may lend memory");
        }
        if !shared.unanswered.add(header.charge()) {
            return Err("too many requests are unanswered");
        }
        let payload = header.has_payload_in_band().then_some(payload);
        let (connection, arrival) = (connection.for_request(header.id), Arrival::of(header.op));
        Ok(Self { connection, header, message, payload, answered: false, arrival })
    }

    pub fn op(&self) -> u16 {
        self.header.op
    }

    /// Whose it is, and the bytes that it brings or wants.
    pub(crate) fn load(&self) -> (crate::JobKey, u32) {
        let wanted = if let Bulk::Reply(bytes) = self.header.bulk { bytes } else { 0 };
        (self.header.job, self.header.payload_bytes + wanted)
    }

    pub fn connection(&self) -> &Connection {
        &self.connection
    }

    /// Fails with `AdminOnly` unless the caller holds the key that the call declares.
    pub fn decode<C: Call>(&self) -> FsResult<C> {
        if self.op() != C::OP {
            return Err(FsError::BadMessage);
        }
        // A call that comes to the dialler is from a server, and only the admin key can serve.
        if matches!(self.connection.shared.end, End::Server(_)) && self.connection.role() < C::KEY {
            return Err(FsError::AdminOnly);
        }
        Ok(codec::decode(&self.message)?)
    }

    /// The payload, checked against its checksum. `Busy` if the connection ends first.
    ///
    /// That of a bulk call occupies a pool for as long as the request or the bytes live. This and
    /// [`buffer`](Self::buffer) may wait for other requests to end, so hold no lock meanwhile.
    pub async fn payload(&mut self) -> FsResult<Bytes> {
        let payload = match (&self.payload, self.lent()) {
            (Some(payload), _) => payload.clone(),
            (None, Some((mover, remote))) => {
                let len = self.header.payload_bytes as usize;
                let buffer = self.take(&mover.pools().staging, len).await?;
                Bytes::from_owner(mover.fetch(remote, buffer).await.map_err(|_| FsError::Busy)?)
            }
            (None, None) => unreachable!("`admit` checked that the link can fetch"),
        };
        if codec::checksum([&payload]) != self.header.payload_checksum {
            let (shared, peer) = (&self.connection.shared, self.connection.peer());
            tracing::warn!("a payload from {peer} does not match its checksum");
            if shared.damaged_payloads.fetch_add(1, Relaxed) + 1 >= MAX_DAMAGED_PAYLOADS {
                shared.end(NetError::Protocol { peer, cause: "too many payloads are damaged" });
            }
            return Err(FsError::BadChecksum);
        }
        self.payload = Some(payload.clone());
        Ok(payload)
    }

    /// Room for the reply's payload, from which it can be sent without a copy.
    pub async fn buffer(&self, len: usize) -> FsResult<Buffer> {
        if len > MAX_PAYLOAD_BYTES {
            return Err(FsError::BadMessage);
        }
        let pooled = len > SMALL_PAYLOAD_BYTES && matches!(self.header.bulk, Bulk::Reply(_));
        match (&self.connection.shared.end, self.lent()) {
            (_, Some((mover, _))) if pooled => self.take(&mover.pools().staging, len).await,
            (End::Server(pools), _) if pooled => self.take(&pools.replies, len).await,
            _ => Ok(Buffer::plain(vec![0; len])),
        }
    }

    pub fn reply<C: Call>(mut self, result: FsResult<C::Reply>) {
        self.answer(&result, None);
    }

    pub fn reply_with<C: Call>(mut self, reply: &C::Reply, payload: Bytes) {
        self.answer(&Ok(reply), Some(Part::Shared(payload)));
    }

    pub fn reply_buffer<C: Call>(mut self, reply: &C::Reply, payload: Buffer) {
        self.answer(&Ok(reply), Some(Part::Buffer(payload)));
    }

    pub fn fail(mut self, error: FsError) {
        self.answer::<()>(&Err(error), None);
    }

    fn lent(&self) -> Option<(&dyn Mover, Remote)> {
        let remote = self.header.remote?;
        Some((self.connection.shared.link.mover()?, remote))
    }

    async fn take(&self, pool: &Arc<Pool>, len: usize) -> FsResult<Buffer> {
        tokio::select! {
            biased;
            taken = pool.take(len) => taken.map_err(|error| {
                tracing::error!("no memory for a request from {}: {error}", self.connection.peer());
                FsError::Busy
            }),
            () = self.connection.closed() => Err(FsError::Busy),
        }
    }

    fn answer<T: Serialize>(&mut self, result: &FsResult<T>, payload: Option<Part>) {
        let bytes = payload.as_ref().map_or(&[][..], Part::bytes);
        let room = match self.header.bulk {
            Bulk::Reply(room) => room as usize,
            Bulk::None | Bulk::Request => MAX_PAYLOAD_BYTES,
        };
        match frame::head(result) {
            Ok(head) if bytes.len() <= room => {
                self.count(result.as_ref().err(), bytes.len());
                self.send(head, payload);
            }
            _ => {
                tracing::error!("the reply to operation {} is too large, or malformed", self.op());
                self.count(Some(&FsError::BadMessage), 0);
                let refusal = frame::head(&FsResult::<()>::Err(FsError::BadMessage));
                self.send(refusal.expect("an error can be encoded"), None);
            }
        }
    }

    fn count(&mut self, error: Option<&FsError>, sent_bytes: usize) {
        if let Some(arrival) = self.arrival.take() {
            arrival.answered(error, self.header.payload_bytes, sent_bytes);
        }
    }

    fn send(&mut self, mut head: Vec<u8>, mut payload: Option<Part>) {
        self.answered = true;
        let bytes = payload.as_ref().map_or(&[][..], Part::bytes);
        let mut header = Header {
            payload_bytes: bytes.len() as u32,
            payload_checksum: codec::checksum([bytes]),
            ..Header::new(Kind::Reply, self.op(), self.header.id)
        };
        if let (Bulk::Reply(_), Some((mover, remote))) = (self.header.bulk, self.lent()) {
            let staging = &mover.pools().staging;
            payload = match payload {
                Some(Part::Buffer(buffer))
                    if !buffer.is_empty()
                        && buffer.pool().is_some_and(|pool| Arc::ptr_eq(pool, staging)) =>
                {
                    mover.deliver(buffer, remote);
                    header.remote = Some(Remote::default());
                    None
                }
                other => other,
            };
        }
        frame::seal(&mut head, header);
        // Before the reply leaves: it lets the caller send the next request.
        let shared = &self.connection.shared;
        shared.unanswered.remove(self.header.charge());
        shared.send(head, payload);
    }
}

impl Drop for Request {
    fn drop(&mut self) {
        if !self.answered {
            self.answer::<()>(&Err(FsError::Busy), None);
        }
    }
}

impl fmt::Debug for Request {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "operation {} on {:?}", self.op(), self.connection)
    }
}
