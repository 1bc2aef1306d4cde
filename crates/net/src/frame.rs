//! The layout of a frame: a header, a message, and a payload unless that travels by RDMA.

use bytes::{Buf, BufMut};
use plait_proto::codec::{self, MAX_MESSAGE_BYTES};
use plait_proto::{Bulk, MAX_PAYLOAD_BYTES};

use crate::JobKey;
use crate::limits::SMALL_CALL_BYTES;

pub const HEADER_BYTES: usize = 48;
/// The header ends in the checksum of the rest of it and of the message.
const CHECKED_BYTES: usize = HEADER_BYTES - 4;

const BULK_REQUEST: u8 = 1;
const BULK_REPLY: u8 = 2;
const BY_RDMA: u8 = 4;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Request = 1,
    Reply = 2,
    Ping = 3,
    /// Asks the callee to give up the request with this id, if that is waiting and safely can.
    Cancel = 4,
}

/// Where a dialler's buffer is, for the server's adapter.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Remote {
    pub address: u64,
    pub key: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Header {
    pub kind: Kind,
    pub op: u16,
    /// Chosen by the caller, and repeated in the reply.
    pub id: u64,
    pub message_bytes: u32,
    pub payload_bytes: u32,
    pub payload_checksum: u32,
    /// Always `None` outside a request.
    pub bulk: Bulk,
    /// In a request, the buffer lent for its bulk payload. In a reply, that the payload is there.
    pub remote: Option<Remote>,
    pub job: JobKey,
}

/// What a request takes, until it is answered, of its connection's two allowances of bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Charge {
    pub(crate) call_bytes: u32,
    pub(crate) bulk_bytes: u32,
}

impl Header {
    pub fn new(kind: Kind, op: u16, id: u64) -> Self {
        let (bulk, remote, job) = (Bulk::None, None, JobKey::NONE);
        let (message_bytes, payload_bytes, payload_checksum) = (0, 0, 0);
        Self { kind, op, id, message_bytes, payload_bytes, payload_checksum, bulk, remote, job }
    }

    /// The header that goes before `message`.
    pub fn encode(&self, message: &[u8]) -> [u8; HEADER_BYTES] {
        let (flags, reply_bytes) = match self.bulk {
            Bulk::None => (0, 0),
            Bulk::Request => (BULK_REQUEST, 0),
            Bulk::Reply(bytes) => (BULK_REPLY, bytes),
        };
        let remote = self.remote.unwrap_or_default();
        let mut bytes = [0; HEADER_BYTES];
        let (checked, mut checksum) = bytes.split_at_mut(CHECKED_BYTES);
        let mut out = &mut *checked;
        out.put_u8(self.kind as u8);
        out.put_u8(flags | if self.remote.is_some() { BY_RDMA } else { 0 });
        out.put_u16_le(self.op);
        out.put_u32_le(self.message_bytes);
        out.put_u64_le(self.id);
        out.put_u32_le(self.payload_bytes);
        out.put_u32_le(self.payload_checksum);
        out.put_u64_le(remote.address);
        out.put_u32_le(remote.key);
        out.put_u32_le(reply_bytes);
        out.put_u32_le(self.job.0);
        checksum.put_u32_le(codec::checksum([checked, message]));
        bytes
    }

    /// Checks all that can be checked before the message is read, its size first of all.
    pub fn decode(bytes: &[u8; HEADER_BYTES]) -> Result<Self, &'static str> {
        let mut bytes = &bytes[..];
        let kind = match bytes.get_u8() {
            1 => Kind::Request,
            2 => Kind::Reply,
            3 => Kind::Ping,
            4 => Kind::Cancel,
            _ => return Err("a frame is of no known kind"),
        };
        let (flags, op) = (bytes.get_u8(), bytes.get_u16_le());
        let (message_bytes, id) = (bytes.get_u32_le(), bytes.get_u64_le());
        let (payload_bytes, payload_checksum) = (bytes.get_u32_le(), bytes.get_u32_le());
        let place = Remote { address: bytes.get_u64_le(), key: bytes.get_u32_le() };
        let (reply_bytes, job) = (bytes.get_u32_le(), JobKey(bytes.get_u32_le()));
        if message_bytes as usize > MAX_MESSAGE_BYTES
            || payload_bytes.max(reply_bytes) as usize > MAX_PAYLOAD_BYTES
        {
            return Err("a frame is too large");
        }
        let remote = (flags & BY_RDMA != 0).then_some(place);
        let bulk = match (kind, flags & !BY_RDMA, reply_bytes) {
            _ if remote.unwrap_or_default() != place => None,
            (Kind::Request, BULK_REQUEST, 0) => Some(Bulk::Request),
            (Kind::Request, BULK_REPLY, _) => Some(Bulk::Reply(reply_bytes)),
            (Kind::Request, 0, 0) if remote.is_none() => Some(Bulk::None),
            (Kind::Reply, 0, 0) => Some(Bulk::None),
            (Kind::Ping | Kind::Cancel, 0, 0)
                if remote.is_none() && message_bytes | payload_bytes == 0 =>
            {
                Some(Bulk::None)
            }
            _ => None,
        };
        let bulk = bulk.ok_or("a frame's fields contradict each other")?;
        Ok(Self { kind, op, id, message_bytes, payload_bytes, payload_checksum, bulk, remote, job })
    }

    /// Whether a header and its message are as they were sent.
    pub fn is_intact(bytes: &[u8; HEADER_BYTES], message: &[u8]) -> bool {
        let (checked, mut checksum) = bytes.split_at(CHECKED_BYTES);
        codec::checksum([checked, message]) == checksum.get_u32_le()
    }

    /// Whether the payload follows the message.
    pub fn has_payload_in_band(&self) -> bool {
        self.remote.is_none() || matches!(self.bulk, Bulk::Reply(_))
    }

    pub(crate) fn charge(&self) -> Charge {
        let bytes = self.message_bytes + self.payload_bytes;
        match self.bulk {
            Bulk::None if bytes as usize <= SMALL_CALL_BYTES => Charge::default(),
            Bulk::None => Charge { call_bytes: bytes, bulk_bytes: 0 },
            Bulk::Request => Charge { call_bytes: 0, bulk_bytes: bytes },
            Bulk::Reply(reply_bytes) => Charge { call_bytes: 0, bulk_bytes: bytes + reply_bytes },
        }
    }
}

/// Room for a header, and then `value` encoded.
pub(crate) fn head<T: serde::Serialize>(value: &T) -> Result<Vec<u8>, codec::CodecError> {
    let mut head = Vec::with_capacity(256);
    head.resize(HEADER_BYTES, 0);
    codec::encode_into(value, &mut head)?;
    Ok(head)
}

/// Fills in the room that [`head`] left.
pub(crate) fn seal(head: &mut [u8], header: Header) {
    let (room, message) = head.split_at_mut(HEADER_BYTES);
    let header = Header { message_bytes: message.len() as u32, ..header };
    room.copy_from_slice(&header.encode(message));
}
