//! A peer that spells its own bytes, for the servers of a test's cluster.

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpStream};
use std::time::Instant;

use plait_harness::{Cluster, patience};
use plait_proto::{Call, FsId, FsResult, codec};

use crate::spelling::{Frame, REPLY, hello_to, proof, secret_in};
use crate::status;

pub(crate) const NAMES_FILESYSTEM: u32 = 1;
pub(crate) const HOLDS_ADMIN_KEY: u32 = 2;
/// Twice the silence that a server puts up with.
const WAIT_SECONDS: u64 = 30;

pub(crate) struct Server {
    pub(crate) name: &'static str,
    address: SocketAddr,
    fs: FsId,
    client_secret: [u8; 32],
}

/// The MDS and the first object server.
pub(crate) fn servers(cluster: &Cluster) -> [Server; 2] {
    let status = status(cluster);
    [("mds", &status["mds"]), ("oss0", &status["targets"][0])].map(|(name, server)| Server {
        name,
        address: server["addresses"][0].as_str().unwrap().parse().unwrap(),
        fs: status["filesystem"].as_str().unwrap().parse().unwrap(),
        client_secret: secret_in(&cluster.dir().join("client.key")),
    })
}

impl Server {
    pub(crate) fn dial(&self) -> Peer {
        assert!(self.address.ip().is_loopback());
        let socket = TcpStream::connect(self.address).unwrap();
        socket.set_read_timeout(Some(patience(WAIT_SECONDS))).unwrap();
        socket.set_write_timeout(Some(patience(WAIT_SECONDS))).unwrap();
        socket.set_nodelay(true).unwrap();
        Peer(socket)
    }

    pub(crate) fn hello(&self, flags: u32) -> Vec<u8> {
        hello_to(self.fs, [2, 2], flags)
    }

    /// Claims these flags, and proves that it holds the client key. The verdict is yet to be read.
    pub(crate) fn prove(&self, flags: u32) -> Peer {
        let (mut peer, ours) = (self.dial(), self.hello(flags));
        peer.send(&ours);
        let theirs = peer.read(64);
        peer.send(&proof(&self.client_secret, "plait dialler", [&ours, &theirs]));
        peer
    }

    /// Past the handshake, with the client key.
    pub(crate) fn greet(&self) -> Peer {
        let mut peer = self.prove(NAMES_FILESYSTEM);
        assert_eq!(peer.read(33)[0], 0);
        peer
    }
}

pub(crate) struct Peer(TcpStream);

fn is_hang_up(error: &std::io::Error) -> bool {
    matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset)
}

impl Peer {
    /// Returns false if the server has hung up.
    pub(crate) fn send(&mut self, bytes: &[u8]) -> bool {
        self.0.write_all(bytes).inspect_err(|error| assert!(is_hang_up(error), "{error}")).is_ok()
    }

    pub(crate) fn stop_sending(&self) {
        // It fails if the server has hung up already.
        let _ = self.0.shutdown(Shutdown::Write);
    }

    fn read(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.0.read_exact(&mut bytes).unwrap();
        bytes
    }

    /// Sends the frame, and skips all that comes before its reply.
    pub(crate) fn exchange<C: Call>(&mut self, request: Frame) -> FsResult<(C::Reply, Vec<u8>)> {
        assert!(self.send(&request.bytes()));
        loop {
            let frame = Frame::announced(&self.read(48));
            let [message, payload] =
                [frame.message, frame.payload].map(|room| self.read(room.len()));
            if (frame.kind, frame.id) == (REPLY, request.id) {
                return codec::decode::<FsResult<_>>(&message)
                    .unwrap()
                    .map(|reply| (reply, payload));
            }
        }
    }

    pub(crate) fn call<C: Call>(&mut self, call: &C) -> FsResult<C::Reply> {
        self.exchange::<C>(Frame::request(call)).map(|(reply, _)| reply)
    }

    /// Waits for the server to hang up, and returns what it said before.
    #[track_caller]
    pub(crate) fn until_closed(mut self, seconds: u64) -> Vec<u8> {
        let (mut said, mut part) = (Vec::new(), [0; 4096]);
        let deadline = Instant::now() + patience(seconds);
        loop {
            match self.0.read(&mut part) {
                Ok(0) => return said,
                Err(error) if is_hang_up(&error) => return said,
                Ok(length) if Instant::now() < deadline => said.extend(&part[..length]),
                other => panic!("the server does not hang up: {other:?}"),
            }
        }
    }
}
