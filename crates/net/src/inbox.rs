//! Reads frames from a link, and hands each to the service or to the call that it answers.

use std::cell::Cell;
use std::future::poll_fn;
use std::io;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::task::{Context, Poll};

use bytes::{BufMut, Bytes};
use plait_proto::{Bulk, FsError};
use tokio::io::{AsyncRead, AsyncReadExt};

use crate::connection::End;
use crate::frame::{HEADER_BYTES, Header, Kind};
use crate::limits::SMALL_PAYLOAD_BYTES;
use crate::{Connection, NetError, Request, Service};

/// One read takes in this much: dozens of small frames.
const READ_AHEAD_BYTES: usize = 16 << 10;
/// Frames handled before the replies gathered so far are written, so the first does not wait long.
const MAX_GATHERED_FRAMES: u32 = 32;
/// The callers of this many replies of one read may go on in this task, which costs less than
/// waking another thread. More are a sign of enough work for several.
const MAX_REPLIES_ON_THE_SPOT: u32 = 4;

thread_local! {
    /// A connection that waits has no buffer, so a crowd of them shares one that is warm.
    static SPARE: Cell<Vec<u8>> = const { Cell::new(Vec::new()) };
}

pub(crate) async fn run(
    connection: Connection,
    reader: Box<dyn AsyncRead + Send + Unpin>,
    service: Option<Arc<dyn Service>>,
) {
    let ahead = Vec::new();
    let mut inbox =
        Inbox { connection, service, reader, ahead, consumed: 0, gathered: None, replies: 0 };
    while !inbox.connection.is_closed() {
        if let Err(reason) = inbox.receive().await {
            inbox.connection.shared.end(reason);
        }
    }
}

struct Inbox {
    connection: Connection,
    service: Option<Arc<dyn Service>>,
    reader: Box<dyn AsyncRead + Send + Unpin>,
    ahead: Vec<u8>,
    consumed: usize,
    /// While this task holds the outbox, the frames that it has handled since it took it.
    gathered: Option<u32>,
    /// Since the last read.
    replies: u32,
}

impl Inbox {
    async fn receive(&mut self) -> Result<(), NetError> {
        let peer = self.connection.peer();
        let broken = |cause| NetError::Protocol { peer, cause };
        let mut raw = [0; HEADER_BYTES];
        self.read(&mut &mut raw[..]).await?;
        let header = Header::decode(&raw).map_err(broken)?;
        let message = self.read_vec(header.message_bytes).await?;
        if !Header::is_intact(&raw, &message) {
            return Err(broken("a message does not match its checksum"));
        }
        let in_band_bytes = if header.has_payload_in_band() { header.payload_bytes } else { 0 };
        match header.kind {
            Kind::Ping => {}
            Kind::Cancel => drop(self.connection.shared.cancellable.lock().remove(&header.id)),
            Kind::Reply => {
                let payload = self.read_vec(in_band_bytes).await?;
                self.replies += 1;
                // Where requests come too, they must not wait for that.
                let on_the_spot = self.service.is_none() && self.replies <= MAX_REPLIES_ON_THE_SPOT;
                let shared = &self.connection.shared;
                shared.answer(&header, message, payload, on_the_spot).map_err(broken)?;
            }
            Kind::Request => {
                let payload = self.read_request_payload(header.bulk, in_band_bytes).await?;
                let request = Request::admit(&self.connection, header, message, payload);
                self.dispatch(request.map_err(broken)?);
                let shared = &self.connection.shared;
                if matches!(shared.end, End::Server(_)) && shared.outbox.is_heavy() {
                    let shared = shared.clone();
                    self.pause(shared.outbox.lightened()).await?;
                }
            }
        }
        match &mut self.gathered {
            Some(MAX_GATHERED_FRAMES) => self.write_gathered()?,
            Some(frames) => *frames += 1,
            None => {}
        }
        Ok(())
    }

    fn dispatch(&mut self, request: Request) {
        // With more frames at hand, replies made on the spot can share one write.
        if self.gathered.is_none() && self.consumed < self.ahead.len() {
            self.gathered = self.connection.shared.outbox.hold().then_some(0);
        }
        match &self.service {
            Some(service) => service.clone().handle(request),
            None => {
                let op = request.op();
                request.fail(FsError::UnknownOperation(op));
            }
        }
    }

    fn write_gathered(&mut self) -> Result<(), NetError> {
        let shared = &self.connection.shared;
        match self.gathered.take() {
            Some(_) => shared.outbox.release(&*shared.link).map_err(|cause| self.lost(&cause)),
            None => Ok(()),
        }
    }

    /// Stops reading until `until` is done, which must need nothing more from this connection.
    async fn pause<T>(&mut self, until: impl Future<Output = T>) -> Result<T, NetError> {
        self.write_gathered()?;
        let signs = &self.connection.shared.signs;
        signs.paused.store(true, Relaxed);
        let output = until.await;
        signs.paused.store(false, Relaxed);
        Ok(output)
    }

    async fn read_request_payload(&mut self, bulk: Bulk, bytes: u32) -> Result<Bytes, NetError> {
        match &self.connection.shared.end {
            End::Server(pools) if bulk == Bulk::Request && bytes as usize > SMALL_PAYLOAD_BYTES => {
                let pool = pools.requests.clone();
                let mut buffer = self.pause(pool.take(bytes as usize)).await??;
                self.read(&mut &mut buffer[..]).await?;
                Ok(Bytes::from_owner(buffer))
            }
            _ => Ok(self.read_vec(bytes).await?.into()),
        }
    }

    async fn read_vec(&mut self, bytes: u32) -> Result<Vec<u8>, NetError> {
        let mut vec = Vec::with_capacity(bytes as usize);
        self.read(&mut (&mut vec).limit(bytes as usize)).await?;
        Ok(vec)
    }

    /// Fills `out`. The long part of a large one is read straight into it.
    async fn read(&mut self, out: &mut (impl BufMut + Send)) -> Result<(), NetError> {
        loop {
            let at_hand = &self.ahead[self.consumed..];
            let bytes = at_hand.len().min(out.remaining_mut());
            out.put_slice(&at_hand[..bytes]);
            self.consumed += bytes;
            if !out.has_remaining_mut() {
                return Ok(());
            }
            self.write_gathered()?;
            self.ahead.clear();
            (self.consumed, self.replies) = (0, 0);
            let read = match out.remaining_mut() {
                READ_AHEAD_BYTES.. => self.reader.read_buf(out).await,
                _ => poll_fn(|cx| self.poll_ahead(cx)).await,
            };
            match read {
                Ok(0) => return Err(self.lost(&io::ErrorKind::UnexpectedEof.into())),
                Ok(_) => self.connection.shared.signs.heard.store(true, Relaxed),
                Err(cause) => return Err(self.lost(&cause)),
            }
        }
    }

    fn poll_ahead(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<usize>> {
        if self.ahead.capacity() == 0 {
            self.ahead = SPARE.take();
            self.ahead.reserve_exact(READ_AHEAD_BYTES);
        }
        let read = pin!(self.reader.read_buf(&mut self.ahead)).poll(cx);
        if read.is_pending() {
            SPARE.set(std::mem::take(&mut self.ahead));
        }
        read
    }

    fn lost(&self, cause: &io::Error) -> NetError {
        NetError::lost(self.connection.peer(), cause)
    }
}
