//! A process's access to the network: which wires it has, and listening on them.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use parking_lot::Mutex;
use plait_proto::FsId;
use rustc_hash::FxHashSet;

use crate::buffer::Pool;
use crate::connection::HeapPools;
use crate::dial::Source;
use crate::limits::HEAP_POOL_BYTES;
use crate::link::Sockets;
use crate::listener::Bound;
use crate::rdma::Rdma;
use crate::{Key, Listener, NetConfig, NetError, Role, Service, Transport, tcp};

/// Tries at a port that is free on both wires, when any will do.
const PORT_TRIES: usize = 8;

/// Clones share devices and memory.
#[derive(Clone)]
pub struct Network(pub(crate) Arc<Shared>);

pub(crate) struct Shared {
    pub(crate) transport: Transport,
    pub(crate) sources: Vec<Source>,
    pub(crate) tcp: Box<dyn Sockets>,
    pub(crate) rdma: Option<Rdma>,
    /// Servers of which the log already says why they are reached by TCP.
    pub(crate) explained: Mutex<FxHashSet<IpAddr>>,
    pools: HeapPools,
}

impl Network {
    /// Call it inside a tokio runtime. Where RDMA cannot work, `rdma` fails and `auto` logs why.
    pub fn new(config: NetConfig) -> Result<Self, NetError> {
        Self::over(Box::new(tcp::Tcp), config)
    }

    /// As [`new`](Self::new), with something else for TCP.
    pub fn over(tcp: Box<dyn Sockets>, config: NetConfig) -> Result<Self, NetError> {
        let sources = Source::find(&config.source_addresses)?;
        let rdma = match config.transport {
            Transport::Tcp => None,
            Transport::Rdma => Some(Rdma::new(config.rdma_memory_bytes)?),
            Transport::Auto => match Rdma::new(config.rdma_memory_bytes) {
                Ok(rdma) => Some(rdma),
                Err(NetError::RdmaNotBuilt) => {
                    tracing::info!("using TCP: this program was built without RDMA");
                    None
                }
                Err(NetError::NoRdmaDevice { cause }) => {
                    tracing::info!("using TCP, for want of an RDMA device: {cause}");
                    None
                }
                Err(error @ NetError::RdmaMemory { .. }) => return Err(error),
                Err(error) => {
                    tracing::warn!("using TCP: {error}");
                    None
                }
            },
        };
        let pools = HeapPools {
            requests: Pool::heap(HEAP_POOL_BYTES),
            replies: Pool::heap(HEAP_POOL_BYTES),
        };
        let (transport, explained) = (config.transport, Mutex::default());
        Ok(Self(Arc::new(Shared { transport, sources, tcp, rdma, explained, pools })))
    }

    /// Serves holders of `key`, the admin key, and of its client key.
    pub async fn listen(
        &self,
        addrs: &[SocketAddr],
        fs: FsId,
        key: &Key,
        service: Arc<dyn Service>,
    ) -> Result<Listener, NetError> {
        if key.role() != Role::Admin {
            return Err(NetError::NotAdminKey);
        }
        if addrs.is_empty() {
            return Err(NetError::NoAddress);
        }
        let mut bound = Vec::new();
        for &address in addrs {
            bound.push(self.bind(address).await?);
        }
        Ok(Listener::start(bound, fs, key.clone(), service, self.0.pools.clone()))
    }

    async fn bind(&self, address: SocketAddr) -> Result<Bound, NetError> {
        let Some(rdma) = self.rdma_for(address.ip()) else {
            return Ok(Bound { tcp: Some(self.0.tcp.listen(address)?), rdma: None });
        };
        if self.0.transport == Transport::Rdma {
            return Ok(Bound { tcp: None, rdma: Some(rdma.listen(address).await?) });
        }
        let mut tries = if address.port() == 0 { PORT_TRIES } else { 1 };
        loop {
            tries -= 1;
            let tcp = self.0.tcp.listen(address)?;
            let rdma = match rdma.listen(tcp.address()).await {
                Ok(acceptor) => Some(acceptor),
                Err(NetError::PortInUse { .. }) if tries > 0 => continue,
                // Diallers would reach whoever has the port.
                Err(error @ NetError::PortInUse { .. }) => return Err(error),
                Err(error) => {
                    tracing::info!("{} serves TCP only: {error}", tcp.address());
                    None
                }
            };
            return Ok(Bound { tcp: Some(tcp), rdma });
        }
    }

    /// RDMA, if it is to be tried at this address.
    pub(crate) fn rdma_for(&self, ip: IpAddr) -> Option<&Rdma> {
        let rdma = self.0.rdma.as_ref()?;
        if self.0.transport == Transport::Auto && ip.is_loopback() {
            if self.0.explained.lock().insert(ip) {
                tracing::info!("using TCP at {ip}: a loopback address belongs to no RDMA device");
            }
            return None;
        }
        Some(rdma)
    }
}

impl std::fmt::Debug for Network {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Network").field("transport", &self.0.transport).finish_non_exhaustive()
    }
}
