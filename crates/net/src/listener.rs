//! Accepts links, bounds what strangers can hold, and owns the connections that result.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::net::SocketAddr;
use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use parking_lot::Mutex;
use plait_proto::FsId;
use rustc_hash::FxHashMap;
use tokio::task::{AbortHandle, JoinSet};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use crate::connection::{End, HeapPools};
use crate::handshake::{self, Terms};
use crate::limits::{CONNECT_DEADLINE, HANDSHAKE_GRACE, MAX_CONNECTIONS, MAX_HANDSHAKES};
use crate::link::{Acceptor, Incoming};
use crate::{Connection, ConnectionId, Key, NetError, Request, Service};

/// After a failed accept, mostly for want of file descriptors, which takes a while to pass.
const ACCEPT_BACK_OFF: Duration = Duration::from_millis(100);
/// Anyone can cause a refusal, so they must not fill the log.
const COMPLAINT_INTERVAL: Duration = Duration::from_secs(1);

/// Dropping it frees its ports and closes its connections.
pub struct Listener {
    addresses: Vec<SocketAddr>,
    doors: Vec<Arc<Door>>,
    host: Arc<Host>,
    _accepting: JoinSet<()>,
}

/// One address, on each wire that is listened on.
pub(crate) struct Bound {
    pub(crate) tcp: Option<Box<dyn Acceptor>>,
    pub(crate) rdma: Option<Box<dyn Acceptor>>,
}

struct Door {
    /// Taken on drop: the task that polls it stops only some time later.
    acceptor: Mutex<Option<Box<dyn Acceptor>>>,
    offers_rdma: bool,
}

struct Host {
    fs: FsId,
    key: Key,
    service: Arc<dyn Service>,
    pools: HeapPools,
    /// `None` once the listener is dropped.
    connections: Mutex<Option<FxHashMap<ConnectionId, Connection>>>,
    last_complaint: Mutex<Option<Instant>>,
}

impl Listener {
    pub(crate) fn start(
        bound: Vec<Bound>,
        fs: FsId,
        key: Key,
        service: Arc<dyn Service>,
        pools: HeapPools,
    ) -> Self {
        let connections = Mutex::new(Some(FxHashMap::default()));
        let last_complaint = Mutex::new(None);
        let host = Arc::new(Host { fs, key, service, pools, connections, last_complaint });
        let (mut addresses, mut doors, mut accepting) = (Vec::new(), Vec::new(), JoinSet::new());
        for Bound { tcp, rdma } in bound {
            addresses.extend(tcp.as_ref().or(rdma.as_ref()).map(|acceptor| acceptor.address()));
            let offers_rdma = rdma.is_some();
            for acceptor in tcp.into_iter().chain(rdma) {
                let door = Arc::new(Door { acceptor: Mutex::new(Some(acceptor)), offers_rdma });
                accepting.spawn(plait_host::own(host.clone().accept(door.clone())));
                doors.push(door);
            }
        }
        Self { addresses, doors, host, _accepting: accepting }
    }

    /// In the order given to `listen`, with port 0 resolved.
    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }
}

impl std::fmt::Debug for Listener {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "listener on {:?}", self.addresses)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        for door in &self.doors {
            door.acceptor.lock().take();
        }
        let connections = self.host.connections.lock().take();
        connections.unwrap_or_default().values().for_each(Connection::close);
    }
}

impl Host {
    async fn accept(self: Arc<Self>, door: Arc<Door>) {
        let mut handshakes = JoinSet::new();
        let mut by_age = VecDeque::<(Instant, AbortHandle)>::new();
        loop {
            let accepted = poll_fn(|cx| match &mut *door.acceptor.lock() {
                Some(acceptor) => acceptor.poll_accept(cx),
                None => Poll::Pending,
            });
            let incoming = match accepted.await {
                Ok(incoming) => incoming,
                Err(cause) => {
                    self.complain(format_args!("cannot accept: {cause}; check `ulimit -n`"));
                    sleep(ACCEPT_BACK_OFF).await;
                    continue;
                }
            };
            while handshakes.try_join_next().is_some() {}
            by_age.retain(|(_, handshake)| !handshake.is_finished());
            if handshakes.len() >= MAX_HANDSHAKES
                && let Some((started, oldest)) = by_age.front()
                && timeout_at(*started + HANDSHAKE_GRACE, handshakes.join_next()).await.is_err()
            {
                oldest.abort();
                handshakes.join_next().await;
            }
            let greeting = self.clone().greet(incoming, door.offers_rdma);
            by_age.push_back((Instant::now(), handshakes.spawn(plait_host::own(greeting))));
        }
    }

    async fn greet(self: Arc<Self>, incoming: Incoming, offers_rdma: bool) {
        let greeting = async {
            let mut stream = incoming.await?;
            let full = self.connections.lock().as_ref().is_some_and(|c| c.len() >= MAX_CONNECTIONS);
            let terms = Terms { fs: self.fs, admin_key: &self.key, offers_rdma, full };
            let agreement = handshake::accept(&mut stream, terms).await?;
            Ok((stream, agreement))
        };
        match timeout(CONNECT_DEADLINE, greeting).await {
            Ok(Ok((stream, agreement))) => {
                let end = End::Server(self.pools.clone());
                Connection::start(stream, agreement, end, Some(self.clone()), |connection| {
                    match &mut *self.connections.lock() {
                        Some(all) => drop(all.insert(connection.id(), connection.clone())),
                        None => connection.close(),
                    }
                });
            }
            Ok(Err(error @ NetError::Lost { .. })) => tracing::debug!("no handshake: {error}"),
            Ok(Err(error)) => self.complain(format_args!("refused a connection: {error}")),
            Err(_) => self.complain(format_args!("dropped a connection whose handshake stalled")),
        }
    }

    fn complain(&self, complaint: std::fmt::Arguments<'_>) {
        let mut last = self.last_complaint.lock();
        if last.is_none_or(|last| last.elapsed() >= COMPLAINT_INTERVAL) {
            *last = Some(Instant::now());
            tracing::warn!("{complaint}");
        }
    }
}

impl Service for Host {
    fn handle(self: Arc<Self>, request: Request) {
        self.service.clone().handle(request);
    }

    fn closed(&self, connection: &Connection) {
        if let Some(all) = &mut *self.connections.lock() {
            all.remove(&connection.id());
        }
        self.service.closed(connection);
    }
}
