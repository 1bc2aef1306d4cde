//! What must hold of this crate's parsers for any input. `fuzz/` calls these; a breach panics.

use std::io::{self, IoSlice};
use std::net::{Ipv4Addr, SocketAddr};
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use parking_lot::Mutex;
use plait_proto::{FsError, FsId, codec};
use tokio::io::{AsyncRead, ReadBuf};

use crate::buffer::Pool;
use crate::connection::{End, HeapPools};
use crate::frame::{HEADER_BYTES, Header, Kind};
use crate::handshake::{self, Agreement, Terms};
use crate::limits::{HEAP_POOL_BYTES, MAX_DAMAGED_PAYLOADS};
use crate::link::{Link, Stream};
use crate::{Buffer, Connection, Key, NetError, Request, Role, Service, Wire};

pub const FS: FsId = FsId([7; 16]);

pub fn key_file(text: &str) {
    let Ok(key) = Key::parse(text, "key".as_ref()) else { return };
    let words = |text: &str| Vec::from_iter(text.split_whitespace().map(str::to_lowercase));
    let (given, saved) = (words(text.trim_start_matches('\u{feff}')), words(&key.line()));
    assert_eq!(given[2..], saved[2..]);
    assert_eq!(Key::parse(&key.line(), "key".as_ref()).unwrap().line(), key.line());
}

/// What the code under test has sent.
type Sent = Arc<Mutex<Vec<u8>>>;

impl Link for Sent {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        parts.iter().for_each(|part| self.lock().extend_from_slice(part));
        Ok(parts.iter().map(|part| part.len()).sum())
    }

    fn poll_writable(&self, _: &mut Context<'_>) -> Poll<()> {
        Poll::Ready(())
    }

    fn close(&self, _: Vec<Buffer>) {}
}

/// A peer that says what its function makes of all that it has heard, `step` bytes at a time.
struct Script<F> {
    speech: F,
    heard: Sent,
    said: usize,
    step: usize,
}

impl<F: Fn(&[u8]) -> Arc<[u8]> + Unpin> AsyncRead for Script<F> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        _: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let speech = (self.speech)(&self.heard.lock());
        let rest = &speech[self.said..];
        let bytes = rest.len().min(self.step).min(out.remaining());
        out.put_slice(&rest[..bytes]);
        self.said += bytes;
        Poll::Ready(Ok(()))
    }
}

fn stream(
    step: usize,
    speech: impl Fn(&[u8]) -> Arc<[u8]> + Send + Unpin + 'static,
) -> (Stream, Sent) {
    let (sent, peer) = (Sent::default(), SocketAddr::from((Ipv4Addr::LOCALHOST, 1)));
    let reader = Box::new(Script { speech, heard: sent.clone(), said: 0, step });
    (Stream { reader, link: Box::new(sent.clone()), wire: Wire::Tcp, local: peer, peer }, sent)
}

fn at_once<T>(work: impl Future<Output = T>) -> T {
    match pin!(work).poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(output) => output,
        Poll::Pending => panic!("it waits, though all that it needs is there"),
    }
}

fn admin_key() -> Key {
    Key::parse(&format!("plait-key 1 admin {}", "5".repeat(64)), "key".as_ref()).unwrap()
}

/// Whether docs/transport.md lets a peer of [`FS`] go on after this hello.
fn is_agreeable(hello: &[u8]) -> bool {
    let number = |at: usize| u16::from_le_bytes([hello[at], hello[at + 1]]);
    hello.len() >= 64
        && hello.starts_with(b"PLAITRPC")
        && (number(8)..=number(10)).contains(&2)
        && (hello[12] & 1 == 0 || hello[16..32] == FS.0)
}

/// A dialler says `speech`. If it holds a key, a true proof follows its hello.
pub fn greeted_by_dialler(holds: Option<Role>, speech: &[u8]) {
    let key = admin_key();
    let held = holds.map(|role| if role == Role::Admin { key.clone() } else { key.client() });
    let said: Arc<[u8]> = speech.into();
    let (mut stream, sent) =
        stream(61, move |heard| match (&held, said.get(..64), heard.get(..64)) {
            (Some(key), Some(ours), Some(theirs)) => {
                [ours, key.sign(&[b"plait dialler", ours, theirs]).as_bytes()].concat().into()
            }
            _ => said.clone(),
        });
    let terms = Terms { fs: FS, admin_key: &key, offers_rdma: false, full: false };
    let role = at_once(handshake::accept(&mut stream, terms)).ok().map(|agreed| agreed.role);
    let claims = |role: &Role| (speech[12] & 2 != 0) == (*role == Role::Admin);
    assert_eq!(role, holds.filter(|_| is_agreeable(speech)).filter(claims));
    // A stranger gets nothing that was made with the key.
    assert!(role.is_some() || sent.lock().len() <= 65);
}

/// A server says `speech`. If it holds the key, a true proof follows its hello and its verdict.
pub fn greeted_by_server(holds_key: bool, speech: &[u8]) {
    let said: Arc<[u8]> = speech.into();
    let (mut stream, _) = stream(61, move |heard| match said.get(..65) {
        Some(ours) if holds_key => {
            let proof = admin_key().sign(&[b"plait server", &heard[..64], &ours[..64]]);
            [ours, proof.as_bytes()].concat().into()
        }
        _ => said.clone(),
    });
    let agreed = at_once(handshake::dial(&mut stream, Some(FS), &admin_key()));
    let deserved = holds_key && is_agreeable(speech) && speech.get(64) == Some(&0);
    assert_eq!(agreed.ok().map(|agreed| agreed.fs), deserved.then_some(FS));
}

/// Refuses each request with the length of its payload, or with why it has none.
struct Measurer;

impl Service for Measurer {
    fn handle(self: Arc<Self>, mut request: Request) {
        let payload = at_once(request.payload());
        request.fail(payload.map_or_else(|e| e, |p| FsError::UnknownOperation(p.len() as u16)));
    }
}

/// The frames at the start of `bytes` that are whole and intact, with their messages and payloads.
fn frames(mut bytes: &[u8]) -> impl Iterator<Item = (Header, &[u8], &[u8])> {
    std::iter::from_fn(move || {
        let (raw, rest) = bytes.split_first_chunk::<HEADER_BYTES>()?;
        let header = Header::decode(raw).ok()?;
        let (message, rest) = rest.split_at_checked(header.message_bytes as usize)?;
        let (payload, rest) = rest.split_at_checked(header.payload_bytes as usize)?;
        bytes = rest;
        Header::is_intact(raw, message).then_some((header, message, payload))
    })
}

/// A server reads `bytes`, `step` at a time. It must answer the requests before the first fault,
/// in order, and nothing after it.
pub fn served(step: usize, bytes: &[u8]) {
    thread_local! {
        static RUNTIME: tokio::runtime::Runtime =
            tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        static POOL: Arc<Pool> = Pool::heap(HEAP_POOL_BYTES);
    }
    let said: Arc<[u8]> = bytes.into();
    let (stream, sent) = stream(step, move |_| said.clone());
    let pools = POOL.with(|pool| HeapPools { requests: pool.clone(), replies: pool.clone() });
    let serve = async {
        let agreement = Agreement { fs: FS, role: Role::Client, offers_rdma: false };
        let service: Arc<dyn Service> = Arc::new(Measurer);
        let connection =
            Connection::start(stream, agreement, End::Server(pools), Some(service), |_| {});
        connection.closed().await;
        // Its task writes the last replies.
        tokio::task::yield_now().await;
        connection.close_reason()
    };
    let reason = RUNTIME.with(|runtime| runtime.block_on(serve));
    assert!(matches!(reason, Some(NetError::Lost { .. } | NetError::Protocol { .. })));

    let (mut expected, mut damaged) = (Vec::new(), 0);
    let allowed = |header: &Header| header.kind != Kind::Reply && header.remote.is_none();
    for (header, _, payload) in frames(bytes).take_while(|(header, ..)| allowed(header)) {
        if header.kind == Kind::Request && damaged < MAX_DAMAGED_PAYLOADS {
            let intact = codec::checksum([payload]) == header.payload_checksum;
            damaged += u32::from(!intact);
            let length = FsError::UnknownOperation(payload.len() as u16);
            expected.push((header.id, if intact { length } else { FsError::BadChecksum }));
        }
    }
    let sent = sent.lock();
    let replies = frames(&sent).filter(|(header, ..)| header.kind == Kind::Reply);
    let refusal = |message| codec::decode::<Result<(), FsError>>(message).unwrap().unwrap_err();
    let replies = replies.map(|(header, message, _)| (header.id, refusal(message)));
    assert_eq!(Vec::from_iter(replies), expected);
}
