//! The life of an endpoint: set-up, service as a link, and the order of its destruction.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use plait_proto::MAX_PAYLOAD_BYTES;
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::oneshot;
use tokio::task::coop;
use tokio::time::timeout;

use super::cm::{Channel, Event, Id, Offer};
use super::device::Device;
use super::endpoint::Endpoint;
use super::queue_pair::Work;
use crate::frame::Remote;
use crate::link::{Link, Mover, Pools, Stream};
use crate::{Buffer, NetError, Wire};

/// How long the last words on a closed link, such as a refusal, have to get out.
const LINGER: Duration = Duration::from_secs(1);
/// How long to wait for the adapter to say that it has let go of the shared receive queue.
/// Hardware says so at once, and Soft-RoCE in older kernels never does.
const LAST_RECEIVE_PATIENCE: Duration = Duration::from_millis(250);

/// Connects a resolved id, or with the dialler's `offer` accepts one. Dropping the future at any
/// point ends the attempt.
pub(super) async fn open(
    device: Arc<Device>,
    id: Id,
    offer: Option<Offer>,
) -> Result<Stream, NetError> {
    let (local, peer, channel) = (id.local(), id.peer(), id.channel().clone());
    let lost = |cause| NetError::lost(peer, &cause);
    if device.adapter.context.max_message_bytes(id.port()).map_err(lost)? < MAX_PAYLOAD_BYTES {
        let cause = format!("{} cannot move 1 MiB at once", device.adapter.name);
        return Err(NetError::NoRdmaDevice { cause });
    }
    let reads = offer.map_or(device.max_reads, |offer| offer.reads.min(device.max_reads));
    let endpoint = Endpoint::new(device, id)?;
    let started = endpoint.with_queue_pair(|qp| qp.id().establish(offer.is_some(), reads));
    started.transpose().map_err(lost)?;
    tokio::spawn(supervise(endpoint.clone(), channel));
    let link = RdmaLink(endpoint.clone());
    poll_fn(|cx| link.poll_writable(cx)).await;
    if let Some(cause) = endpoint.ended() {
        return Err(NetError::Lost { peer, cause });
    }
    let (reader, link) = (Box::new(Reader(endpoint)), Box::new(link));
    Ok(Stream { reader, link, wire: Wire::Rdma, local, peer })
}

async fn supervise(endpoint: Arc<Endpoint>, channel: Arc<Channel>) {
    let peer_leaves = async {
        loop {
            match channel.event().await {
                Event::Established => endpoint.on_established(),
                Event::Ended(cause) => break cause,
                Event::Progress | Event::NoNeighbour | Event::Request { .. } => {}
            }
        }
    };
    let ends_here = async {
        while endpoint.ended().is_none() {
            endpoint.changed.notified().await;
        }
        let all_sent = async {
            while endpoint.with_queue_pair(|queue_pair| queue_pair.is_idle()) == Some(false) {
                endpoint.changed.notified().await;
            }
        };
        let _ = timeout(LINGER, all_sent).await;
    };
    tokio::select! {
        cause = peer_leaves => {
            // Its last words may be waiting in the completion queue.
            endpoint.shard.drain();
            endpoint.fail(&cause);
        }
        () = ends_here => {}
    }

    // Destroying a queue pair discards its completions, and with them the receive buffers that
    // they name. So fail it, wait for the last of them, and take them all first.
    endpoint.with_queue_pair(|queue_pair| queue_pair.disconnect());
    let _ = timeout(LAST_RECEIVE_PATIENCE, endpoint.last_receive.notified()).await;
    endpoint.shard.drain();
    endpoint.destroy();
}

struct RdmaLink(Arc<Endpoint>);

impl Link for RdmaLink {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.try_write(parts)
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.0.poll_writable(cx)
    }

    fn close(&self, lent: Vec<Buffer>) {
        self.0.close(lent);
    }

    fn mover(&self) -> Option<&dyn Mover> {
        Some(self)
    }
}

impl Mover for RdmaLink {
    fn pools(&self) -> &Pools {
        &self.0.device.pools
    }

    fn fetch(&self, from: Remote, into: Buffer) -> oneshot::Receiver<Buffer> {
        let (done, fetched) = oneshot::channel();
        self.0.transfer(Work::Fetch(from, into, done));
        fetched
    }

    fn deliver(&self, from: Buffer, to: Remote) {
        self.0.transfer(Work::Deliver(to, from));
    }
}

impl Drop for RdmaLink {
    fn drop(&mut self) {
        self.0.close(Vec::new());
    }
}

struct Reader(Arc<Endpoint>);

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        // Like a socket, a link that is never dry must let other tasks run.
        let budget = ready!(coop::poll_proceed(cx));
        let read = ready!(self.0.poll_read(cx, out));
        budget.made_progress();
        Poll::Ready(read)
    }
}
