//! A network that behaves like TCP: ordered streams that can be slow, cut off or reset.
//!
//! A stream never repeats itself. Duplicates come as they do in life: a dialler gives a connection
//! up and sends again on a new one, and what it sent on the old one arrives later still.

use std::collections::{BTreeMap, VecDeque};
use std::fmt;
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::pin::Pin;
use std::sync::{Arc, Weak};
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use bytes::{Buf, Bytes};
use parking_lot::Mutex;
use plait_host::{Instant, Watch};
use plait_net::frame::{HEADER_BYTES, Header};
use plait_net::link::{Acceptor, Incoming, Link, Sockets, Stream};
use plait_net::{Buffer, NetConfig, NetError, Network, Transport, Wire};
use tokio::io::{AsyncRead, ReadBuf};
use tokio::sync::{Notify, mpsc};
use tokio::time::{sleep, sleep_until};

use super::Process;
use crate::world::World;

const DIALLER: usize = 0;
const SYN_RETRY: Duration = Duration::from_secs(1);

/// A machine, by the last byte of its address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Host(pub u8);

impl Host {
    pub(crate) fn address(self) -> SocketAddr {
        SocketAddr::from(([192, 0, 2, self.0], 7940))
    }

    fn at(address: SocketAddr) -> Self {
        Self(if let IpAddr::V4(ip) = address.ip() { ip.octets()[3] } else { 0 })
    }
}

impl fmt::Display for Host {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "host{}", self.0)
    }
}

/// Holds up all packets from one host to another. `None` is any.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Cut(pub Option<Host>, pub Option<Host>);

/// What happens to a connection as something is written to it.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Tamper {
    /// It is lost, and both ends are reset.
    Reset,
    /// The writer is reset, and what it wrote arrives this much later.
    Duplicate(Duration),
    Delay(Duration),
    /// As `Delay`, and the writer freezes for as long.
    Strand(Duration),
}

/// Springs at the next write of this size or more.
#[derive(Debug)]
pub(crate) struct Trap {
    pub tamper: Tamper,
    pub least_bytes: usize,
    /// Otherwise it is the listener's write.
    pub by_dialler: bool,
}

pub(crate) struct Wires {
    world: Arc<World>,
    /// Bytes that a writer may be ahead of the reader.
    window: usize,
    cuts: Watch<Vec<Cut>>,
    traps: Mutex<Vec<Trap>>,
    listeners: Mutex<BTreeMap<SocketAddr, Listening>>,
    connections: Mutex<Vec<Weak<Connection>>>,
}

struct Listening(Arc<Process>, mpsc::UnboundedSender<Stream>);

struct Connection {
    wires: Arc<Wires>,
    owners: [Arc<Process>; 2],
    ends: Mutex<[End; 2]>,
    posted: Notify,
}

#[derive(Default)]
struct End {
    status: Status,
    outgoing: VecDeque<(Instant, Packet)>,
    /// Written here, and not yet read there.
    ahead: usize,
    unread: VecDeque<Bytes>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

#[derive(Clone, Copy, Default, PartialEq)]
enum Status {
    #[default]
    Open,
    PeerClosed,
    Gone,
}

enum Packet {
    Data(Bytes),
    Close,
    Reset,
}

impl End {
    fn wake(&mut self) {
        [self.reader.take(), self.writer.take()].into_iter().flatten().for_each(Waker::wake);
    }

    fn vanish(&mut self) {
        self.status = Status::Gone;
        self.unread.clear();
        self.wake();
    }
}

impl Wires {
    pub(crate) fn new(world: &Arc<World>) -> Arc<Self> {
        let (cuts, traps, listeners, connections) = Default::default();
        let (world, window) = (world.clone(), world.pick(&[5000, 70_000, 4 << 20]));
        Arc::new(Self { world, window, cuts, traps, listeners, connections })
    }

    pub(crate) fn network(self: &Arc<Self>, process: &Arc<Process>) -> Network {
        let config = NetConfig { transport: Transport::Tcp, ..NetConfig::default() };
        Network::over(Box::new(Card(self.clone(), process.clone())), config).unwrap()
    }

    pub(crate) fn cut(self: &Arc<Self>, cuts: &[Cut], span: Duration) {
        self.world.note(format_args!("{cuts:?} for {span:?}"));
        cuts.iter().for_each(|cut| self.world.silence(*cut, span));
        self.cuts.update(|all| all.extend(cuts));
        let (wires, cuts) = (self.clone(), cuts.to_vec());
        tokio::spawn(async move {
            sleep(span).await;
            for cut in cuts {
                wires.cuts.update(|all| all.remove(all.iter().position(|c| *c == cut).unwrap()));
            }
        });
    }

    pub(crate) fn set(&self, trap: Trap) {
        self.traps.lock().push(trap);
    }

    pub(crate) fn disarm(&self) {
        self.traps.lock().clear();
    }

    /// Kills a process. Its kernel goes on sending what it wrote, and then says that it has closed,
    /// unless that is dead too.
    pub(crate) fn kill(&self, process: &Arc<Process>, with_kernel: bool) {
        process.kill();
        self.listeners.lock().retain(|_, listening| !Arc::ptr_eq(&listening.0, process));
        let connections: Vec<_> =
            self.connections.lock().iter().filter_map(Weak::upgrade).collect();
        for connection in connections {
            let Some(side) = connection.owners.iter().position(|o| Arc::ptr_eq(o, process)) else {
                continue;
            };
            if with_kernel {
                let end = &mut connection.ends.lock()[side];
                end.outgoing.truncate(self.world.below(end.outgoing.len() + 1));
                end.vanish();
            }
            connection.close(side);
        }
    }

    fn is_open(cuts: &[Cut], from: Host, to: Host) -> bool {
        let matches = |end: Option<Host>, host| end.is_none_or(|end| end == host);
        !cuts.iter().any(|cut| matches(cut.0, from) && matches(cut.1, to))
    }

    fn lag(&self) -> Duration {
        self.world.lag(self.world.pace.slow_packets)
    }

    async fn dial(self: Arc<Self>, owner: Arc<Process>, peer: SocketAddr) -> Option<Stream> {
        let (here, there) = (owner.host, Host::at(peer));
        while !self.cuts.read(|c| Self::is_open(c, here, there) && Self::is_open(c, there, here)) {
            sleep(SYN_RETRY).await;
        }
        sleep(self.lag()).await;
        let listeners = self.listeners.lock();
        let Listening(server, backlog) = listeners.get(&peer).filter(|_| !owner.is_dead())?;
        let connection = Arc::new(Connection {
            wires: self.clone(),
            owners: [owner, server.clone()],
            ends: Mutex::default(),
            posted: Notify::new(),
        });
        let mut connections = self.connections.lock();
        connections.retain(|connection| connection.strong_count() > 0);
        connections.push(Arc::downgrade(&connection));
        let [near, far] = [(0, here, there), (1, there, here)].map(|(side, local, peer)| {
            tokio::spawn(connection.clone().carry(side));
            Stream {
                reader: Box::new(Reader(connection.clone(), side)),
                link: Box::new(Writer(connection.clone(), side)),
                wire: Wire::Tcp,
                local: local.address(),
                peer: peer.address(),
            }
        });
        backlog.send(far).ok().map(|()| near)
    }
}

impl Connection {
    fn post(&self, end: &mut End, packet: Packet, delay: Duration) {
        end.outgoing.push_back((Instant::now() + delay + self.wires.lag(), packet));
        self.posted.notify_waiters();
    }

    fn close(&self, side: usize) {
        let end = &mut self.ends.lock()[side];
        if end.status != Status::Gone {
            end.vanish();
            self.post(end, Packet::Close, Duration::ZERO);
        }
        self.posted.notify_waiters();
    }

    /// Moves packets from one end to the other, until both are gone.
    async fn carry(self: Arc<Self>, side: usize) {
        let (wires, from, to) = (&self.wires, self.owners[side].host, self.owners[1 - side].host);
        loop {
            let posted = self.posted.notified();
            let due = {
                let ends = self.ends.lock();
                if ends.iter().all(|end| end.status == Status::Gone) {
                    return;
                }
                ends[side].outgoing.front().map(|(due, _)| *due)
            };
            match due {
                None => posted.await,
                Some(due) if due > Instant::now() => sleep_until(due).await,
                Some(_) if wires.cuts.read(|c| Wires::is_open(c, from, to)) => self.deliver(side),
                Some(_) => {
                    wires.cuts.wait_for(|c| Wires::is_open(c, from, to).then_some(())).await;
                    // Until the next retransmission.
                    sleep(wires.world.millis(..300)).await;
                }
            }
        }
    }

    fn deliver(&self, side: usize) {
        let mut ends = self.ends.lock();
        let Some((_, packet)) = ends[side].outgoing.pop_front() else { return };
        let receiver = &mut ends[1 - side];
        match (packet, receiver.status) {
            (Packet::Data(_), Status::Gone) => self.post(receiver, Packet::Reset, Duration::ZERO),
            (_, Status::Gone) => {}
            (Packet::Data(bytes), _) => receiver.unread.push_back(bytes),
            (Packet::Close, _) => receiver.status = Status::PeerClosed,
            (Packet::Reset, _) => {
                receiver.outgoing.clear();
                receiver.vanish();
                self.posted.notify_waiters();
            }
        }
        receiver.reader.take().into_iter().for_each(Waker::wake);
    }

    fn write(&self, side: usize, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let (wires, end) = (&self.wires, &mut self.ends.lock()[side]);
        if end.status == Status::Gone {
            return Err(io::ErrorKind::BrokenPipe.into());
        }
        let (room, mut bytes) = (wires.window - end.ahead, Vec::new());
        if room == 0 {
            return Err(io::ErrorKind::WouldBlock.into());
        }
        for part in parts {
            bytes.extend_from_slice(&part[..part.len().min(room - bytes.len())]);
        }
        let (length, owner, peer) = (bytes.len(), &self.owners[side], self.owners[1 - side].host);
        wires.world.absorb((owner.host, peer, length));
        if let Some(Ok(header)) = bytes.first_chunk::<HEADER_BYTES>().map(Header::decode) {
            tracing::debug!("to {peer}: {:?} {} of op {}", header.kind, header.id, header.op);
        }
        let tamper = {
            let mut traps = wires.traps.lock();
            let fits = |t: &Trap| length >= t.least_bytes && t.by_dialler == (side == DIALLER);
            traps.iter().position(fits).map(|at| traps.remove(at).tamper)
        };
        let mut delay = Duration::ZERO;
        if let Some(tamper) = tamper {
            wires.world.note(format_args!("{tamper:?} of {length} B, {} to {peer}", owner.host));
            match tamper {
                Tamper::Reset => end.outgoing.clear(),
                Tamper::Duplicate(span) => delay = span,
                Tamper::Delay(span) => {
                    wires.world.silence(Cut(Some(owner.host), Some(peer)), span);
                    delay = span;
                }
                Tamper::Strand(span) => {
                    owner.pause(span);
                    delay = span;
                }
            }
        }
        wires.world.trouble(delay);
        end.ahead += length;
        if !matches!(tamper, Some(Tamper::Reset)) {
            self.post(end, Packet::Data(bytes.into()), delay);
        }
        if let Some(tamper @ (Tamper::Reset | Tamper::Duplicate(_))) = tamper {
            let last = if let Tamper::Reset = tamper { Packet::Reset } else { Packet::Close };
            self.post(end, last, Duration::ZERO);
            end.vanish();
        }
        Ok(length)
    }
}

struct Reader(Arc<Connection>, usize);

impl AsyncRead for Reader {
    fn poll_read(
        self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let mut ends = self.0.ends.lock();
        let [end, peer] = ends.get_disjoint_mut([self.1, 1 - self.1]).unwrap();
        let Some(bytes) = end.unread.front_mut() else {
            end.reader = Some(cx.waker().clone());
            return match end.status {
                Status::Open => Poll::Pending,
                Status::PeerClosed => Poll::Ready(Ok(())),
                Status::Gone => Poll::Ready(Err(io::ErrorKind::ConnectionReset.into())),
            };
        };
        let length = bytes.len().min(buffer.remaining());
        buffer.put_slice(&bytes[..length]);
        bytes.advance(length);
        end.unread.pop_front_if(|bytes| bytes.is_empty());
        peer.ahead -= length;
        peer.writer.take().into_iter().for_each(Waker::wake);
        Poll::Ready(Ok(()))
    }
}

struct Writer(Arc<Connection>, usize);

impl Link for Writer {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        self.0.write(self.1, parts)
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let end = &mut self.0.ends.lock()[self.1];
        end.writer = Some(cx.waker().clone());
        let blocked = end.ahead == self.0.wires.window && end.status != Status::Gone;
        if blocked { Poll::Pending } else { Poll::Ready(()) }
    }

    fn close(&self, _lent: Vec<Buffer>) {
        self.0.close(self.1);
    }
}

impl Drop for Writer {
    fn drop(&mut self) {
        self.0.close(self.1);
    }
}

/// One process's way onto the network.
struct Card(Arc<Wires>, Arc<Process>);

impl Sockets for Card {
    fn dial(&self, peer: SocketAddr, _source: Option<IpAddr>) -> Incoming {
        let dialling = self.0.clone().dial(self.1.clone(), peer);
        let refused = NetError::Unreachable { peer, wire: Wire::Tcp, cause: "refused".into() };
        Box::pin(async { dialling.await.ok_or(refused) })
    }

    fn listen(&self, address: SocketAddr) -> Result<Box<dyn Acceptor>, NetError> {
        let (backlog, accepted) = mpsc::unbounded_channel();
        if !self.1.is_dead() {
            self.0.listeners.lock().insert(address, Listening(self.1.clone(), backlog));
        }
        Ok(Box::new(Backlog(address, accepted)))
    }
}

struct Backlog(SocketAddr, mpsc::UnboundedReceiver<Stream>);

impl Acceptor for Backlog {
    fn address(&self) -> SocketAddr {
        self.0
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Incoming>> {
        match self.1.poll_recv(cx) {
            Poll::Ready(Some(stream)) => Poll::Ready(Ok(Box::pin(async { Ok(stream) }))),
            _ => Poll::Pending,
        }
    }
}
