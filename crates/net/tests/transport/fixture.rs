//! A server with a few calls made for testing, on the wire that this machine tests.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use plait_net::{
    CallError, Connection, Key, Listener, NetConfig, Network, Request, Service, Transport, Wire,
};
use plait_proto::{Bulk, Call, FsError, FsId, FsResult};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use tokio::sync::{Mutex, mpsc};

pub(crate) const FS: FsId = FsId([7; 16]);
pub(crate) const MIB: usize = 1 << 20;
/// Held by a test that uses the second rail, since one of them cuts it.
pub(crate) static SECOND_RAIL: Mutex<()> = Mutex::const_new(());

/// Runs a test, and fails it if it hangs.
pub(crate) fn run(test: impl Future<Output = ()>) {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    let runtime = builder.worker_threads(2).enable_all().build().unwrap();
    let limited = async { tokio::time::timeout(Duration::from_secs(150), test).await };
    runtime.block_on(limited).expect("the test hung");
}

fn guest_addresses(variable: &str) -> Option<Vec<IpAddr>> {
    Some(std::env::var(variable).ok()?.split(' ').map(|ip| ip.parse().unwrap()).collect())
}

pub(crate) fn wire() -> Wire {
    guest_addresses("RDMA_VM_ADDRS").map_or(Wire::Tcp, |_| Wire::Rdma)
}

/// A server's address on each of two rails, with any port.
pub(crate) fn rails() -> Vec<SocketAddr> {
    let loopback = || [1, 2].map(|host| Ipv4Addr::new(127, 0, 0, host).into()).to_vec();
    let ips = guest_addresses("RDMA_VM_ADDRS").unwrap_or_else(loopback);
    ips.into_iter().map(|ip| SocketAddr::new(ip, 0)).collect()
}

pub(crate) fn config() -> NetConfig {
    NetConfig {
        transport: if wire() == Wire::Rdma { Transport::Rdma } else { Transport::Tcp },
        // From the far end of each rail, so that packets cross the link.
        source_addresses: guest_addresses("RDMA_VM_PEER_ADDRS").unwrap_or_default(),
        rdma_memory_bytes: Some(64 << 20),
    }
}

pub(crate) fn network() -> Network {
    Network::new(config()).unwrap()
}

/// Bytes that differ by position and by seed.
pub(crate) fn pattern(seed: u64, len: usize) -> Bytes {
    let mut bytes = Vec::with_capacity(len + 8);
    for word in 0..len.div_ceil(8) as u64 {
        bytes.extend((seed << 32 | word).wrapping_mul(0x9e37_79b9_7f4a_7c15).to_be_bytes());
    }
    bytes.truncate(len);
    bytes.into()
}

macro_rules! call {
    ($op:literal: $call:ident => $reply:ty, $bulk:expr) => {
        impl Call for $call {
            const KEY: plait_proto::Role = plait_proto::Role::Client;
            const OP: u16 = $op;
            const NAME: &'static str = stringify!($call);
            type Reply = $reply;

            fn bulk(&self) -> Bulk {
                let bulk: fn(&Self) -> Bulk = $bulk;
                bulk(self)
            }
        }
    };
}

/// Returns its message and its payload.
#[derive(Serialize, Deserialize)]
pub(crate) struct Echo(pub(crate) ByteBuf);
call!(1: Echo => ByteBuf, |_| Bulk::None);

/// Says whether its payload is the pattern of this seed and length.
#[derive(Serialize, Deserialize)]
pub(crate) struct Put(pub(crate) u64, pub(crate) usize);
call!(2: Put => bool, |_| Bulk::Request);

/// Returns the pattern of `seed`, `len` bytes long, where `room` were asked for.
#[derive(Serialize, Deserialize)]
pub(crate) struct Get {
    pub(crate) seed: u64,
    pub(crate) len: usize,
    pub(crate) room: usize,
}
call!(3: Get => (), |get| Bulk::Reply(get.room as u32));

/// Goes to the test, which answers it when it likes.
#[derive(Serialize, Deserialize)]
pub(crate) struct Park(pub(crate) u64, pub(crate) Shape);
call!(4: Park => u64, |park| match park.1 {
    Shape::Plain => Bulk::None,
    Shape::Put => Bulk::Request,
    Shape::Get => Bulk::Reply(MIB as u32),
});

#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) enum Shape {
    Plain,
    Put,
    Get,
}

/// Returns a message of this many bytes, on the spot.
#[derive(Serialize, Deserialize)]
pub(crate) struct Inflate(pub(crate) usize);
call!(5: Inflate => ByteBuf, |_| Bulk::None);

pub(crate) struct TestService {
    parked: mpsc::UnboundedSender<Request>,
    closed: mpsc::UnboundedSender<Connection>,
    /// For each request, its operation and the address that it came to.
    pub(crate) seen: parking_lot::Mutex<Vec<(u16, SocketAddr)>>,
}

impl Service for TestService {
    fn handle(self: Arc<Self>, request: Request) {
        self.seen.lock().push((request.op(), request.connection().local()));
        match request.op() {
            Park::OP => drop(self.parked.send(request)),
            Inflate::OP => {
                let reply = request.decode().map(|Inflate(len)| ByteBuf::from(vec![0; len]));
                request.reply::<Inflate>(reply);
            }
            _ => drop(tokio::spawn(serve(request))),
        }
    }

    fn closed(&self, connection: &Connection) {
        let _ = self.closed.send(connection.clone());
    }
}

async fn serve(mut request: Request) {
    match (request.op(), request.payload().await) {
        (_, Err(error)) => request.fail(error),
        (Echo::OP, Ok(payload)) => match request.decode() {
            Ok(Echo(message)) => request.reply_with::<Echo>(&message, payload),
            Err(error) => request.fail(error),
        },
        (Put::OP, Ok(payload)) => {
            let matches = request.decode().map(|Put(seed, len)| payload == pattern(seed, len));
            request.reply::<Put>(matches);
        }
        (Get::OP, Ok(_)) => {
            let Get { seed, len, room } = request.decode().unwrap();
            match request.buffer(room.max(len)).await {
                Ok(mut buffer) => {
                    buffer.truncate(len);
                    buffer.copy_from_slice(&pattern(seed, len));
                    request.reply_buffer::<Get>(&(), buffer);
                }
                Err(error) => request.fail(error),
            }
        }
        (op, Ok(_)) => request.fail(FsError::UnknownOperation(op)),
    }
}

/// A service, and what it passes to the test.
pub(crate) struct Desk {
    pub(crate) service: Arc<TestService>,
    parked: Mutex<mpsc::UnboundedReceiver<Request>>,
    closed: Mutex<mpsc::UnboundedReceiver<Connection>>,
}

impl Desk {
    pub(crate) fn new() -> Self {
        let (parked, closed) = (mpsc::unbounded_channel(), mpsc::unbounded_channel());
        let service = TestService { parked: parked.0, closed: closed.0, seen: Default::default() };
        Self { service: service.into(), parked: parked.1.into(), closed: closed.1.into() }
    }

    pub(crate) async fn parked(&self) -> Request {
        self.parked.lock().await.recv().await.unwrap()
    }

    pub(crate) async fn closed(&self) -> Connection {
        self.closed.lock().await.recv().await.unwrap()
    }
}

pub(crate) struct Server {
    pub(crate) net: Network,
    pub(crate) key: Key,
    pub(crate) desk: Desk,
    pub(crate) listener: Listener,
}

impl Server {
    pub(crate) async fn start() -> Self {
        Self::on(network(), &rails()[..1], Key::generate().unwrap()).await
    }

    pub(crate) async fn on(net: Network, addresses: &[SocketAddr], key: Key) -> Self {
        let desk = Desk::new();
        let listener = net.listen(addresses, FS, &key, desk.service.clone()).await.unwrap();
        Self { net, key, desk, listener }
    }

    pub(crate) fn address(&self) -> SocketAddr {
        self.listener.addresses()[0]
    }

    pub(crate) fn names(&self) -> Vec<String> {
        self.listener.addresses().iter().map(SocketAddr::to_string).collect()
    }

    pub(crate) async fn dial(&self) -> Connection {
        self.net.connect(&self.names(), Some(FS), &self.key, None).await.unwrap()
    }

    /// Both ends of a new connection, and the desk that takes the dialler's callbacks.
    pub(crate) async fn pair(&self) -> (Connection, Connection, Desk) {
        let desk = Desk::new();
        let callbacks = Some(desk.service.clone() as _);
        let dialled = self.net.connect(&self.names(), None, &self.key, callbacks).await.unwrap();
        let _reply = park(&dialled, 0);
        let accepted = self.desk.parked().await.connection().clone();
        (dialled, accepted, desk)
    }
}

pub(crate) fn park(
    connection: &Connection,
    number: u64,
) -> tokio::task::JoinHandle<Result<u64, CallError>> {
    let connection = connection.clone();
    tokio::spawn(async move { connection.call(&Park(number, Shape::Plain)).await })
}

/// Answers a [`Park`] with its number.
pub(crate) fn release(request: Request) {
    let number: FsResult<u64> = request.decode().map(|Park(number, _)| number);
    request.reply::<Park>(number);
}

pub(crate) async fn echo(connection: &Connection, seed: u64, message: usize, payload: usize) {
    let (message, payload) = (pattern(seed, message), pattern(seed + 1, payload));
    let call = Echo(message.to_vec().into());
    let (reply, back) = connection.call_with(&call, std::slice::from_ref(&payload)).await.unwrap();
    assert!(reply[..] == message && back == payload, "echo {seed} came back changed");
}

pub(crate) async fn put(connection: &Connection, seed: u64, len: usize) {
    let payload = pattern(seed, len);
    let parts = [payload.slice(..len / 3), Bytes::new(), payload.slice(len / 3..)];
    let (intact, _) = connection.call_with(&Put(seed, len), &parts).await.unwrap();
    assert!(intact, "put {seed} of {len} bytes arrived changed");
}

pub(crate) async fn get(connection: &Connection, seed: u64, len: usize) {
    let ((), payload) = connection.call_with(&Get { seed, len, room: len }, &[]).await.unwrap();
    assert!(payload == pattern(seed, len), "get {seed} of {len} bytes arrived changed");
}

/// Runs `count` tasks at once, and fails if any does.
pub(crate) async fn at_once<F: Future<Output = ()> + Send + 'static>(
    count: u64,
    task: impl Fn(u64) -> F,
) {
    (0..count).map(task).collect::<tokio::task::JoinSet<()>>().join_all().await;
}
