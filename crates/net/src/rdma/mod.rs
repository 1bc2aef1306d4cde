//! The link over RDMA verbs: reliable connections made by rdma_cm.
//!
//! - `verbs`, `cm` and `queue_pair` own the C objects, and `slab` the buffers for SENDs.
//! - A [`Device`] has registered memory and a few [`shard::Shard`]s, each with a completion queue,
//!   a shared receive queue and a task that polls them.
//! - An [`endpoint::Endpoint`] turns one queue pair into a stream of bytes, under `credits`.
//! - `session` takes an endpoint from set-up to the destruction of its queue pair.

mod budget;
mod cm;
mod credits;
mod device;
mod endpoint;
mod events;
mod queue_pair;
mod session;
mod shard;
mod slab;
mod verbs;

use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::{Instant, sleep};

use self::budget::Side;
use self::cm::{Channel, Event, Id};
use self::device::Device;
use crate::link::{Acceptor, Incoming, Stream};
use crate::{NetError, Wire};

/// The connections of a listener that has just gone keep its port until their queue pairs are
/// destroyed. This is longer than that takes.
const REBIND_PATIENCE: Duration = Duration::from_secs(2);
const REBIND_INTERVAL: Duration = Duration::from_millis(20);

#[derive(Clone)]
pub(crate) struct Rdma {
    device_bytes: usize,
    /// Set up on first use.
    devices: Arc<Mutex<Vec<Arc<Device>>>>,
}

impl Rdma {
    pub(crate) fn new(memory_bytes: Option<u64>) -> Result<Self, NetError> {
        let missing = |cause: String| NetError::NoRdmaDevice { cause };
        let devices = match verbs::count_devices() {
            Ok(0) => return Err(missing("this machine has none".to_owned())),
            Ok(devices) => devices,
            Err(cause) => return Err(missing(format!("the kernel lists none ({cause})"))),
        };
        Channel::new().map_err(|cause| missing(format!("cannot open rdma_cm ({cause})")))?;
        let device_bytes = budget::per_device(memory_bytes, budget::memlock_limit(), devices)?;
        Ok(Self { device_bytes, devices: Arc::default() })
    }

    pub(crate) async fn dial(
        &self,
        peer: SocketAddr,
        source: Option<IpAddr>,
    ) -> Result<Stream, NetError> {
        let unreachable = |cause: String| {
            let hint = match peer.ip().is_loopback() {
                true => " (a loopback address seldom works with RDMA: use the adapter's)",
                false => "",
            };
            NetError::Unreachable { peer, wire: Wire::Rdma, cause: cause + hint }
        };
        let id = Id::resolve(peer, source).await.map_err(|cause| unreachable(cause.to_string()))?;
        let device = self.device(&id, Side::Dialler)?;
        session::open(device, id, None).await.map_err(|error| match error {
            NetError::Lost { cause, .. } => unreachable(cause),
            other => other,
        })
    }

    pub(crate) async fn listen(&self, address: SocketAddr) -> Result<Box<dyn Acceptor>, NetError> {
        let deadline = Instant::now() + REBIND_PATIENCE;
        loop {
            match Id::listen(address) {
                Ok(id) => return Ok(Box::new(RdmaAcceptor { rdma: self.clone(), id })),
                Err(cause)
                    if cause.kind() == io::ErrorKind::AddrInUse && Instant::now() < deadline =>
                {
                    sleep(REBIND_INTERVAL).await;
                }
                Err(cause) => return Err(NetError::listen(address, Wire::Rdma, &cause)),
            }
        }
    }

    fn device(&self, id: &Id, side: Side) -> Result<Arc<Device>, NetError> {
        let adapter = events::Adapter::of(id)?;
        let mut devices = self.devices.lock();
        if let Some(device) = devices.iter().find(|device| device.is(&adapter, side)) {
            return Ok(device.clone());
        }
        let device = Arc::new(Device::new(adapter, side, self.device_bytes)?);
        devices.push(device.clone());
        Ok(device)
    }
}

struct RdmaAcceptor {
    rdma: Rdma,
    id: Id,
}

impl Acceptor for RdmaAcceptor {
    fn address(&self) -> SocketAddr {
        self.id.local()
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Incoming>> {
        loop {
            match ready!(self.id.channel().poll_event(cx))? {
                Event::Request { mut id, offer } => {
                    let rdma = self.rdma.clone();
                    id.move_to_own_channel()?;
                    return Poll::Ready(Ok(Box::pin(async move {
                        if !offer.is_plait {
                            return Err(NetError::NotPlait { peer: id.peer() });
                        }
                        session::open(rdma.device(&id, Side::Server)?, id, Some(offer)).await
                    })));
                }
                Event::Ended(cause) => tracing::error!(
                    "{} may no longer accept RDMA connections: {cause}; restart this server once \
                     the device is back",
                    self.address()
                ),
                Event::Progress | Event::NoNeighbour | Event::Established => {}
            }
        }
    }
}
