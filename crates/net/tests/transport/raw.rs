//! A peer written from docs/transport.md alone, so it pins the wire format and can break its rules.

use plait_net::Key;
use plait_net::link::Stream;
use plait_proto::codec::checksum;
use tokio::io::AsyncReadExt;

use crate::fixture::{FS, Server, wire};

pub(crate) const REQUEST: u8 = 1;
pub(crate) const REPLY: u8 = 2;
pub(crate) const PING: u8 = 3;

pub(crate) struct Raw(pub(crate) Stream);

pub(crate) fn hello(versions: [u16; 2], flags: u32) -> Vec<u8> {
    let [oldest, newest] = versions.map(u16::to_le_bytes);
    [&b"PLAITRPC"[..], &oldest, &newest, &flags.to_le_bytes(), &FS.0, &[9; 32]].concat()
}

pub(crate) fn secret(key: &Key) -> [u8; 32] {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("key");
    key.save(&path).unwrap();
    let text = std::fs::read_to_string(path).unwrap();
    blake3::Hash::from_hex(text.split_whitespace().nth(3).unwrap()).unwrap().into()
}

pub(crate) fn proof(secret: &[u8; 32], label: &str, hellos: [&[u8]; 2]) -> [u8; 32] {
    blake3::keyed_hash(secret, &[label.as_bytes(), hellos[0], hellos[1]].concat()).into()
}

#[derive(Clone, Default)]
pub(crate) struct Frame {
    pub(crate) kind: u8,
    pub(crate) flags: u8,
    pub(crate) op: u16,
    pub(crate) id: u64,
    pub(crate) message: Vec<u8>,
    pub(crate) payload: Vec<u8>,
    /// In place of the true length and checksum of the payload.
    pub(crate) claim: Option<(u32, u32)>,
    pub(crate) reply_bytes: u32,
}

impl Frame {
    pub(crate) fn request<C: plait_proto::Call>(call: &C) -> Self {
        let message = plait_proto::codec::encode(call).unwrap();
        Self { kind: REQUEST, op: C::OP, id: 1, message, ..Self::default() }
    }

    pub(crate) fn bytes(&self) -> Vec<u8> {
        let truth = (self.payload.len() as u32, checksum([&self.payload]));
        let (payload_bytes, payload_checksum) = self.claim.unwrap_or(truth);
        let header = [
            &[self.kind, self.flags][..],
            &self.op.to_le_bytes(),
            &(self.message.len() as u32).to_le_bytes(),
            &self.id.to_le_bytes(),
            &payload_bytes.to_le_bytes(),
            &payload_checksum.to_le_bytes(),
            &[0; 12],
            &self.reply_bytes.to_le_bytes(),
        ]
        .concat();
        let sum = checksum([&header, &self.message]).to_le_bytes();
        [&header[..], &sum, &self.message, &self.payload].concat()
    }
}

impl Raw {
    pub(crate) async fn dial(server: &Server) -> Self {
        Self(server.net.dial(server.address(), wire()).await.unwrap())
    }

    /// Past the handshake, with a client key derived here.
    pub(crate) async fn greet(server: &Server) -> Self {
        let mut raw = Self::dial(server).await;
        let secret = blake3::derive_key("plait 1 client key", &secret(&server.key));
        let ours = hello([1, 9], 1);
        raw.send(&ours).await;
        let theirs = raw.read(64).await;
        raw.send(&proof(&secret, "plait dialler", [&ours, &theirs])).await;
        assert_eq!(raw.read(1).await, [0]);
        assert_eq!(raw.read(32).await, proof(&secret, "plait server", [&ours, &theirs]));
        raw
    }

    /// The other end may hang up half-way, so this cannot fail.
    pub(crate) async fn send(&mut self, bytes: &[u8]) {
        let _ = self.0.write_all(bytes).await;
    }

    pub(crate) async fn read(&mut self, len: usize) -> Vec<u8> {
        let mut bytes = vec![0; len];
        self.0.reader.read_exact(&mut bytes).await.unwrap();
        bytes
    }

    /// The next frame but for pings.
    pub(crate) async fn frame(&mut self) -> Frame {
        loop {
            let header = self.read(44).await;
            let number = |at: usize| u32::from_le_bytes(header[at..at + 4].try_into().unwrap());
            let frame = Frame {
                kind: header[0],
                op: u16::from_le_bytes([header[2], header[3]]),
                id: u64::from_le_bytes(header[8..16].try_into().unwrap()),
                message: self.read(number(4) as usize).await,
                payload: self.read(number(16) as usize).await,
                ..Frame::default()
            };
            if frame.kind != PING {
                return frame;
            }
        }
    }

    /// Returns what came before the other end hung up.
    pub(crate) async fn until_closed(mut self) -> Vec<u8> {
        let mut bytes = Vec::new();
        while let Ok(1..) = self.0.reader.read_buf(&mut bytes).await {}
        bytes
    }
}
