//! The bytes of a backup, as docs/repair.md lays them out. Nothing here knows the store.
//!
//! After the preamble come frames: a length, an [`Item`], and a checksum that also covers the
//! checksum before it, so that no frame can be dropped, repeated or moved.

use std::io::{self, Read};

use plait_proto::admin::Part;
use plait_proto::change::{MAX_XATTR_NAME_BYTES, MAX_XATTR_VALUE_BYTES};
use plait_proto::cluster::{MAX_TARGETS, Space};
use plait_proto::codec::{self, CodecError, MAX_MESSAGE_BYTES};
use plait_proto::{
    Attr, FsId, INLINE_BYTES, Ino, Kind, MAX_FILE_BYTES, Name, Stamp, TargetId, TargetUuid,
    Timestamp,
};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use serde_bytes::ByteBuf;

use crate::schema::{self, Stored};
use crate::settings::Setting;

const MAGIC: &[u8; 8] = b"PLAITBAK";
/// Version 2 has added [`Item::Lost`].
pub const VERSION: u32 = 2;

#[derive(Debug, thiserror::Error)]
pub enum FormatError {
    #[error("it is not a backup made by `plait backup`; if it is compressed, unpack it first")]
    NotBackup,
    #[error("its format is version {0}, and this plait knows up to {VERSION}; upgrade plait")]
    TooNew(u32),
    #[error("it is cut short after {0} bytes; use a whole copy, or another backup")]
    Truncated(u64),
    #[error("it is damaged at byte {at}: {cause}; use another copy, or another backup")]
    Damaged { at: u64, cause: &'static str },
    #[error("cannot read it: {0}")]
    Io(#[from] io::Error),
}

/// What a backup is of.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Head {
    pub fs: FsId,
    pub taken: Timestamp,
    /// No id of its kind had reached these.
    pub next_ino: u64,
    pub next_session: u64,
    pub next_stamp: u64,
}

/// How far an inode could be trusted about its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Condition {
    Settled,
    Measured,
    Writing,
    /// The size had shrunk, and the objects had yet to be cut.
    Shrinking,
}

/// A backup has these kinds in this order.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Head(Head),
    Target {
        id: TargetId,
        uuid: TargetUuid,
        host: String,
        addresses: Vec<String>,
        space: Space,
        tenure: Stamp,
    },
    Inode {
        attr: Attr,
        condition: Condition,
        suspect: bool,
    },
    Name {
        dir: Ino,
        name: Name,
        ino: Ino,
        kind: Kind,
    },
    Data {
        ino: Ino,
        bytes: ByteBuf,
    },
    Xattr {
        ino: Ino,
        name: ByteBuf,
        value: ByteBuf,
    },
    End,
    /// These come before the end.
    Setting(Setting),
    /// Comes among the items of its kind, in place of those that the store could not read.
    Lost {
        ino: Ino,
        part: Part,
    },
}

impl Serialize for Item {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        schema::backup::Item::of(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Item {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let stored = schema::backup::Item::deserialize(deserializer)?;
        stored.live().ok_or_else(|| de::Error::custom("a name, a layout or an ACL is invalid"))
    }
}

impl Item {
    fn rank(&self) -> u8 {
        match self {
            Self::Head(_) => 0,
            Self::Target { .. } => 1,
            Self::Inode { .. } | Self::Lost { part: Part::Inode, .. } => 2,
            Self::Name { .. } | Self::Lost { part: Part::Names, .. } => 3,
            Self::Data { .. } | Self::Lost { part: Part::Data, .. } => 4,
            Self::Xattr { .. } | Self::Lost { part: Part::Xattrs, .. } => 5,
            Self::Setting(_) => 6,
            Self::End => 7,
        }
    }

    /// Whether a store can hold it. Whether it agrees with the other items is for fsck to say.
    fn is_within_limits(&self) -> bool {
        let valid = |ino: &Ino| (Ino::ROOT..=Ino::MAX).contains(ino);
        match self {
            Self::Head(_) | Self::End => true,
            Self::Setting(setting) => setting.is_within_limits(),
            Self::Target { id, .. } => id.0 < MAX_TARGETS,
            Self::Inode { attr, .. } => valid(&attr.ino) && attr.size <= MAX_FILE_BYTES,
            Self::Lost { ino, .. } => valid(ino),
            Self::Name { dir, ino, .. } => valid(dir) && valid(ino),
            Self::Data { ino, bytes } => valid(ino) && bytes.len() as u64 <= INLINE_BYTES,
            Self::Xattr { ino, name, value } => {
                valid(ino)
                    && (1..=MAX_XATTR_NAME_BYTES).contains(&name.len())
                    && value.len() <= MAX_XATTR_VALUE_BYTES
            }
        }
    }
}

/// Turns items into bytes, which the caller takes as it goes.
pub struct Encoder {
    bytes: Vec<u8>,
    sum: [u8; 4],
}

impl Default for Encoder {
    fn default() -> Self {
        let preamble = [&MAGIC[..], &VERSION.to_le_bytes()].concat();
        let sum = codec::checksum([&preamble]).to_le_bytes();
        Self { bytes: [&preamble[..], &sum].concat(), sum }
    }
}

impl Encoder {
    pub fn push(&mut self, item: &Item) -> Result<(), CodecError> {
        let body = codec::encode(item)?;
        let length = (body.len() as u32).to_le_bytes();
        self.sum = codec::checksum([&self.sum[..], &length, &body]).to_le_bytes();
        [&length[..], &body, &self.sum].iter().for_each(|part| self.bytes.extend(*part));
        Ok(())
    }

    pub fn pending_bytes(&self) -> usize {
        self.bytes.len()
    }

    pub fn take(&mut self) -> Vec<u8> {
        std::mem::take(&mut self.bytes)
    }
}

/// The items of a backup that may come from anyone, up to [`Item::End`] or the first error.
/// It holds one frame at a time.
pub struct Decoder<R> {
    input: R,
    head: Head,
    offset: u64,
    sum: [u8; 4],
    rank: u8,
    ended: bool,
}

impl<R: Read> Decoder<R> {
    /// Reads up to the head, which the items then follow.
    pub fn new(mut input: R) -> Result<Self, FormatError> {
        let mut preamble = Vec::new();
        input.by_ref().take(16).read_to_end(&mut preamble)?;
        if preamble.is_empty() || !MAGIC.starts_with(&preamble[..preamble.len().min(8)]) {
            return Err(FormatError::NotBackup);
        }
        let ([_, _, version, sum], []) = preamble.as_chunks::<4>() else {
            return Err(FormatError::Truncated(preamble.len() as u64));
        };
        match (
            codec::checksum([&preamble[..12]]).to_le_bytes() == *sum,
            u32::from_le_bytes(*version),
        ) {
            (true, 1..=VERSION) => {}
            (true, newer @ 1..) => return Err(FormatError::TooNew(newer)),
            _ => return Err(FormatError::Damaged { at: 8, cause: "the version is wrong" }),
        }
        let (mut offset, mut sum) = (16, *sum);
        match read_frame(&mut input, &mut offset, &mut sum)? {
            Item::Head(head) => Ok(Self { input, head, offset, sum, rank: 1, ended: false }),
            _ => Err(FormatError::Damaged { at: 16, cause: "the head is missing" }),
        }
    }

    pub fn head(&self) -> Head {
        self.head
    }

    fn read(&mut self) -> Result<Item, FormatError> {
        let at = self.offset;
        let item = read_frame(&mut self.input, &mut self.offset, &mut self.sum)?;
        if item.rank() < std::mem::replace(&mut self.rank, item.rank()) {
            return Err(FormatError::Damaged { at, cause: "an item is out of order" });
        }
        if item == Item::End && self.input.by_ref().take(1).read_to_end(&mut Vec::new())? > 0 {
            return Err(FormatError::Damaged { at: self.offset, cause: "bytes follow its end" });
        }
        Ok(item)
    }
}

impl<R: Read> Iterator for Decoder<R> {
    type Item = Result<Item, FormatError>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = (!self.ended).then(|| self.read())?;
        self.ended = matches!(item, Ok(Item::End) | Err(_));
        Some(item)
    }
}

fn read_frame(
    input: &mut impl Read,
    offset: &mut u64,
    sum: &mut [u8; 4],
) -> Result<Item, FormatError> {
    let at = *offset;
    let damaged = |cause| FormatError::Damaged { at, cause };
    let mut take = |wanted: usize| {
        let mut bytes = Vec::with_capacity(wanted);
        *offset += input.by_ref().take(wanted as u64).read_to_end(&mut bytes)? as u64;
        if bytes.len() == wanted { Ok(bytes) } else { Err(FormatError::Truncated(*offset)) }
    };
    let length = take(4)?;
    let body_bytes = length.iter().rfold(0, |number, byte| number << 8 | usize::from(*byte));
    if body_bytes > MAX_MESSAGE_BYTES {
        return Err(damaged("an item is too long"));
    }
    let rest = take(body_bytes + 4)?;
    let (body, stored) = rest.split_at(body_bytes);
    *sum = codec::checksum([&sum[..], &length, body]).to_le_bytes();
    if stored != sum {
        return Err(damaged("a checksum is wrong"));
    }
    let item: Item = codec::decode(body).map_err(|_| damaged("an item is malformed"))?;
    if item.is_within_limits() { Ok(item) } else { Err(damaged("an item is over a limit")) }
}

#[cfg(test)]
mod tests {
    use super::*;

    const HEAD: Head = Head {
        fs: FsId([0xf5; 16]),
        taken: Timestamp { seconds: 1, nanos: 2 },
        next_ino: 4,
        next_session: 5,
        next_stamp: 6,
    };

    fn encode(items: &[Item]) -> Vec<u8> {
        let mut encoder = Encoder::default();
        items.iter().for_each(|item| encoder.push(item).unwrap());
        encoder.take()
    }

    fn decode(bytes: &[u8]) -> Result<Vec<Item>, FormatError> {
        Decoder::new(bytes)?.collect()
    }

    fn data(ino: u64, length: usize) -> Item {
        Item::Data { ino: Ino(ino), bytes: vec![7; length].into() }
    }

    #[test]
    fn every_cut_and_every_flipped_bit_is_refused() {
        let items = [Item::Head(HEAD), data(2, 9), data(3, 0), Item::End];
        let bytes = encode(&items);
        assert_eq!(decode(&bytes).unwrap(), items[1..]);
        for length in 1..bytes.len() {
            let refused = decode(&bytes[..length]);
            assert!(matches!(refused, Err(FormatError::Truncated(at)) if at == length as u64));
        }
        for bit in 0..bytes.len() * 8 {
            let mut bytes = bytes.clone();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(!matches!(decode(&bytes), Ok(_) | Err(FormatError::TooNew(_))), "bit {bit}");
        }
        assert!(decode(&[&bytes[..], &[0]].concat()).is_err());
    }

    #[test]
    fn a_frame_cannot_be_left_out() {
        let bytes = encode(&[Item::Head(HEAD), data(2, 9), data(3, 9), Item::End]);
        let start = encode(&[Item::Head(HEAD)]).len();
        let end = encode(&[Item::Head(HEAD), data(2, 9)]).len();
        let refused = decode(&[&bytes[..start], &bytes[end..]].concat());
        assert!(matches!(refused, Err(FormatError::Damaged { at, .. }) if at == start as u64));
    }

    #[test]
    fn items_keep_their_order_and_limits() {
        let head = || Item::Head(HEAD);
        for items in [
            [data(2, 1), head(), Item::End],
            [head(), head(), Item::End],
            [head(), data(0, 1), Item::End],
            [head(), data(2, INLINE_BYTES as usize + 1), Item::End],
        ] {
            assert!(matches!(decode(&encode(&items)), Err(FormatError::Damaged { .. })));
        }
    }
}
