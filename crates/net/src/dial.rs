//! From a list of names to one connection: which address, from where, and over which wire.

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::FuturesUnordered;
use if_addrs::IfAddr;
use plait_proto::FsId;
use tokio::time::{sleep, timeout};

use crate::connection::End;
use crate::handshake::{self, Agreement};
use crate::limits::CONNECT_DEADLINE;
use crate::link::Stream;
use crate::{Connection, DEFAULT_MDS_PORT, Key, NetError, Network, Service, Transport, Wire};

/// An address's lead over the next one: far more than a live server needs, and little to lose on
/// a dead one.
const HEAD_START: Duration = Duration::from_millis(500);

const FIRST_REDIAL: Duration = Duration::from_millis(5);
/// A server that is back is in use again within this time.
const LONGEST_REDIAL: Duration = Duration::from_millis(250);

/// A local address to dial from, and its subnet.
pub(crate) struct Source(IfAddr);

impl Source {
    pub(crate) fn find(addresses: &[IpAddr]) -> Result<Vec<Self>, NetError> {
        let find = |&address: &IpAddr| {
            let failed = |cause| NetError::SourceAddress { address, cause };
            let interfaces = if_addrs::get_if_addrs().map_err(|cause| failed(cause.to_string()))?;
            let interface = interfaces.into_iter().find(|interface| interface.ip() == address);
            let missing = || failed("no interface of this machine has that address".to_owned());
            Ok(Self(interface.ok_or_else(missing)?.addr))
        };
        addresses.iter().map(find).collect()
    }

    fn reaches(&self, peer: IpAddr) -> bool {
        match (&self.0, peer) {
            (IfAddr::V4(own), IpAddr::V4(peer)) => own.ip & own.netmask == peer & own.netmask,
            (IfAddr::V6(own), IpAddr::V6(peer)) => own.ip & own.netmask == peer & own.netmask,
            _ => false,
        }
    }
}

impl Network {
    /// Tries each `HOST:PORT`, or `HOST` with the MDS's port, once, and returns the first that
    /// works. Without `fs`, any filesystem that knows the key will do.
    pub async fn connect(
        &self,
        addrs: &[String],
        fs: Option<FsId>,
        key: &Key,
        callbacks: Option<Arc<dyn Service>>,
    ) -> Result<Connection, NetError> {
        let mut attempts = Vec::new();
        for name in addrs {
            attempts.push(self.greet_name(name, None, fs, key));
        }
        let (stream, agreement) = first_success(attempts).await?;
        Ok(Connection::start(stream, agreement, End::Dialler, callbacks, |_| {}))
    }

    /// Tries until a server answers, other than the one at `except`. Each address has its own
    /// tries, so that one whose machine is dead does not delay the finding of its standby.
    pub async fn reconnect(
        &self,
        addrs: &[String],
        except: Option<SocketAddr>,
        (fs, key): (FsId, &Key),
        callbacks: Option<Arc<dyn Service>>,
    ) -> Connection {
        let mut tries = FuturesUnordered::new();
        for (place, name) in (0..).zip(addrs) {
            tries.push(async move {
                // Enough to prefer the earlier of two that work.
                sleep(FIRST_REDIAL * 10 * place).await;
                let (mut pause, mut complaint) = (FIRST_REDIAL, None);
                loop {
                    match self.greet_name(name, except, Some(fs), key).await {
                        Ok(greeted) => return greeted,
                        Err(NetError::NoAddress) => {}
                        Err(error) if complaint.as_ref() == Some(&error) => {}
                        Err(error) => tracing::warn!("{}", complaint.insert(error)),
                    }
                    sleep(pause).await;
                    pause = LONGEST_REDIAL.min(pause * 2);
                }
            });
        }
        let Some((stream, agreement)) = tries.next().await else {
            return std::future::pending().await;
        };
        Connection::start(stream, agreement, End::Dialler, callbacks, |_| {})
    }

    /// A bare link, on which nothing has been said yet.
    pub async fn dial(&self, peer: SocketAddr, wire: Wire) -> Result<Stream, NetError> {
        let source = self.0.sources.iter().find(|source| source.reaches(peer.ip()));
        let source = source.map(|source| source.0.ip());
        let unreachable = |cause: &str| NetError::Unreachable { peer, wire, cause: cause.into() };
        let dialling = async {
            match (wire, &self.0.rdma) {
                (Wire::Tcp, _) if self.0.transport != Transport::Rdma => {
                    self.0.tcp.dial(peer, source).await
                }
                (Wire::Rdma, Some(rdma)) => rdma.dial(peer, source).await,
                _ => Err(unreachable("this process does not use that transport")),
            }
        };
        timeout(CONNECT_DEADLINE, dialling).await.map_err(|_| unreachable("no answer"))?
    }

    async fn greet_name(
        &self,
        name: &str,
        except: Option<SocketAddr>,
        fs: Option<FsId>,
        key: &Key,
    ) -> Result<(Stream, Agreement), NetError> {
        let mut attempts = Vec::new();
        for peer in resolve(name).await?.into_iter().filter(|peer| Some(*peer) != except) {
            attempts.push(self.greet_on_best_wire(peer, fs, key));
        }
        first_success(attempts).await
    }

    async fn greet_on_best_wire(
        &self,
        peer: SocketAddr,
        fs: Option<FsId>,
        key: &Key,
    ) -> Result<(Stream, Agreement), NetError> {
        if self.rdma_for(peer.ip()).is_none() {
            return self.greet(peer, Wire::Tcp, fs, key).await;
        }
        let mut why_not = match self.greet(peer, Wire::Rdma, fs, key).await {
            Err(error) if self.0.transport == Transport::Auto && !error.is_permanent() => error,
            outcome => return outcome,
        };
        let (stream, agreement) = match self.greet(peer, Wire::Tcp, fs, key).await {
            Ok(greeted) => greeted,
            // The server may listen for RDMA alone, so both reasons matter.
            Err(NetError::Unreachable { peer, wire, cause }) => {
                let cause = match why_not {
                    NetError::Unreachable { cause: rdma, .. } => {
                        format!("{cause}; over rdma: {rdma}")
                    }
                    other => format!("{cause}; over rdma: {other}"),
                };
                return Err(NetError::Unreachable { peer, wire, cause });
            }
            Err(error) => return Err(error),
        };
        if agreement.offers_rdma {
            // The server may have started between the two tries, and TCP would be for good.
            match self.greet(peer, Wire::Rdma, fs, key).await {
                Ok(greeted) => return Ok(greeted),
                Err(error) => why_not = error,
            }
        }
        if self.0.explained.lock().insert(peer.ip()) {
            match agreement.offers_rdma {
                true => tracing::warn!("using TCP to {peer}: {why_not}"),
                false => tracing::info!("using TCP to {peer}: it does not listen for RDMA"),
            }
        }
        Ok((stream, agreement))
    }

    async fn greet(
        &self,
        peer: SocketAddr,
        wire: Wire,
        fs: Option<FsId>,
        key: &Key,
    ) -> Result<(Stream, Agreement), NetError> {
        let mut stream = self.dial(peer, wire).await?;
        let greeting = timeout(CONNECT_DEADLINE, handshake::dial(&mut stream, fs, key)).await;
        let cause = "it accepts connections but does not answer";
        let stalled = |_| NetError::Unreachable { peer, wire, cause: cause.into() };
        Ok((stream, greeting.map_err(stalled)??))
    }
}

async fn resolve(name: &str) -> Result<Vec<SocketAddr>, NetError> {
    let failed = |cause| NetError::Resolve { address: name.to_owned(), cause };
    let bare = name.strip_prefix('[').and_then(|name| name.strip_suffix(']')).unwrap_or(name);
    let full = match bare.parse() {
        Ok(ip) => SocketAddr::new(ip, DEFAULT_MDS_PORT).to_string(),
        Err(_) if name.contains(':') => name.to_owned(),
        Err(_) => format!("{name}:{DEFAULT_MDS_PORT}"),
    };
    match timeout(CONNECT_DEADLINE, tokio::net::lookup_host(full)).await {
        Ok(found) => Ok(found.map_err(|cause| failed(cause.to_string()))?.collect()),
        Err(_) => Err(failed("the name server does not answer".to_owned())),
    }
}

/// Starts each attempt when the one before has failed or had its head start. Of the errors, a
/// permanent one says most, and else the first.
async fn first_success<T>(
    attempts: Vec<impl Future<Output = Result<T, NetError>>>,
) -> Result<T, NetError> {
    let (mut waiting, mut running) = (attempts.into_iter(), FuturesUnordered::new());
    let mut failure: Option<NetError> = None;
    loop {
        running.extend(waiting.next());
        match timeout(HEAD_START, running.next()).await {
            Ok(Some(Ok(success))) => return Ok(success),
            Ok(Some(Err(error))) if error.is_permanent() => failure = Some(error),
            Ok(Some(Err(error))) => drop(failure.get_or_insert(error)),
            Ok(None) => return Err(failure.unwrap_or(NetError::NoAddress)),
            Err(_) => {}
        }
    }
}
