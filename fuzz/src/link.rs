//! The bytes on a connection: the handshake, frames, and the notes beside RDMA SENDs.

use plait_net::frame::{HEADER_BYTES, Header, Kind, Remote};
use plait_net::{Role, fuzzing};
use plait_proto::codec::{MAX_MESSAGE_BYTES, checksum};
use plait_proto::{Bulk, MAX_PAYLOAD_BYTES};

use crate::Parser;
use crate::credits::{Credits, MAX_WINDOW, MIN_WINDOW, Note};

/// Bounds the work that one input makes.
const MAX_STREAM_BYTES: usize = 3 << 20;

pub(crate) const PARSERS: &[Parser] = &[
    Parser { name: "header", check: header, seeds: || frames().map(Vec::from).into() },
    Parser {
        name: "raw-stream",
        check: |bytes| fuzzing::served(bytes.len() % 100 + 1, bytes),
        seeds: || vec![sealed(frames().as_flattened())],
    },
    Parser {
        name: "sealed-stream",
        check: |bytes| {
            let stream = sealed(bytes);
            fuzzing::served(stream.len() / (bytes.len() % HEADER_BYTES + 1) + 1, &stream);
        },
        seeds: || {
            let large = Header { message_bytes: 70_000, payload_bytes: 90_000, ..request() };
            let damaged = Header { payload_checksum: 1, ..request() }.encode(&[]);
            vec![frames().concat(), large.encode(&[]).into(), damaged.repeat(20)]
        },
    },
    Parser {
        name: "dialler's-hello",
        check: |input| {
            let [choice, speech @ ..] = input else { return };
            let roles = [None, Some(Role::Client), Some(Role::Admin)];
            fuzzing::greeted_by_dialler(roles[usize::from(choice % 3)], speech);
        },
        seeds: hellos,
    },
    Parser {
        name: "server's-hello",
        check: |input| {
            let [choice, speech @ ..] = input else { return };
            fuzzing::greeted_by_server(choice % 3 > 0, speech);
        },
        seeds: hellos,
    },
    Parser { name: "credit-notes", check: credit_notes, seeds: || vec![[1, 0, 1, 15].repeat(20)] },
];

fn hellos() -> Vec<Vec<u8>> {
    let hello = |(choice, flags): (u8, u8)| {
        [&[choice], &b"PLAITRPC"[..], &[2, 0, 2, 0, flags, 0, 0, 0], &fuzzing::FS.0, &[0; 65]]
            .concat()
    };
    [(0, 1), (1, 0), (1, 3), (2, 3)].map(hello).into()
}

fn request() -> Header {
    Header { message_bytes: 9, ..Header::new(Kind::Request, 400, 1) }
}

fn frames() -> [[u8; HEADER_BYTES]; 6] {
    let headers = [
        Header { payload_bytes: 20, ..request() },
        Header::new(Kind::Ping, 0, 0),
        Header { bulk: Bulk::Request, payload_bytes: 30, ..request() },
        Header { bulk: Bulk::Reply(9000), ..request() },
        Header { bulk: Bulk::Request, remote: Some(Remote { address: 1, key: 2 }), ..request() },
        Header::new(Kind::Reply, 400, 1),
    ];
    headers.map(|header| header.encode(&[]))
}

/// A header is within the limits, and has one spelling.
fn header(bytes: &[u8]) {
    let Some(raw) = bytes.first_chunk() else { return };
    let Ok(header) = Header::decode(raw) else { return };
    let asked = if let Bulk::Reply(asked) = header.bulk { asked } else { 0 };
    assert!(header.message_bytes as usize <= MAX_MESSAGE_BYTES);
    assert!(header.payload_bytes.max(asked) as usize <= MAX_PAYLOAD_BYTES);
    let (again, message) = (header.encode(&bytes[HEADER_BYTES..]), &bytes[HEADER_BYTES..]);
    assert_eq!(again[..HEADER_BYTES - 4], raw[..HEADER_BYTES - 4]);
    assert!(Header::is_intact(&again, message));
    assert_eq!(Header::is_intact(raw, message), again == *raw);
}

/// Takes `headers` for just that, and gives each its message, payload and checksums. A header's
/// own payload checksum is the damage to do.
fn sealed(headers: &[u8]) -> Vec<u8> {
    let mut stream = Vec::new();
    for raw in headers.as_chunks().0 {
        let Some(mut header) = Header::decode(raw).ok().filter(|_| stream.len() < MAX_STREAM_BYTES)
        else {
            return [&stream[..], raw].concat();
        };
        let message = vec![header.op as u8; header.message_bytes as usize];
        let payload = vec![header.id as u8; header.payload_bytes as usize];
        header.payload_checksum ^= checksum([&payload]);
        for part in [&header.encode(&message)[..], &message, &payload] {
            stream.extend_from_slice(part);
        }
    }
    stream
}

/// No run of notes makes a count wrap, or takes more buffers than a connection may have. The byte
/// that a note does not use says what else happens.
fn credit_notes(notes: &[u8]) {
    let mut credits = Credits::new();
    for note in notes.as_chunks::<4>().0 {
        let [has_data, widens, reads, sends, quiet] =
            [1, 2, 4, 8, 16].map(|bit| note[3] & bit != 0);
        let Some(wanted) = credits.receive(Note::from_bytes(*note), has_data) else { return };
        credits.widen(if widens { wanted } else { 0 });
        if reads {
            credits.read_all_but(0);
        }
        if sends && credits.may_send_data() {
            credits.spend_on_data(quiet);
        } else if credits.must_send_note() {
            credits.spend();
        }
        assert!((MIN_WINDOW..=MAX_WINDOW).contains(&credits.window()));
    }
}
