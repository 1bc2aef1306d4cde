//! What the store holds: each kind of record, its key, and its version.
//!
//! A key is a letter and big-endian numbers. A value is a version byte and the record in its
//! [stored form](crate::schema).

use plait_proto::cluster::Space;
use plait_proto::mds::Seat;
use plait_proto::quota::{Ownership, Usage};
use plait_proto::{
    Attr, Cookie, Generation, Ino, Kind, Layout, Name, SessionId, Stamp, TargetId, TargetUuid,
    Timestamp, codec,
};
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::schema::{Stored, inodes, server};
use crate::settings::Setting;
use crate::store::{Batch, Scan, Store, StoreError, StoreResult, Table};

/// The value of a record that was in a damaged block. No record has the version 0.
pub(crate) const LOST: &[u8] = &[0];

pub(crate) trait Record: Sized {
    const TABLE: Table;
    const LETTER: u8;
    const VERSION: u8 = 1;
    type Key: Key;
    type Stored: Stored<Self> + Serialize + DeserializeOwned;
}

pub(crate) trait Key: Sized {
    fn write(&self, out: &mut Vec<u8>);
    fn read(bytes: &mut &[u8]) -> Option<Self>;
}

macro_rules! number_keys {
    ($($id:ident($number:ty)),*) => {$(
        impl Key for $id {
            fn write(&self, out: &mut Vec<u8>) {
                out.extend(self.0.to_be_bytes());
            }

            fn read(bytes: &mut &[u8]) -> Option<Self> {
                let (number, rest) = bytes.split_first_chunk()?;
                *bytes = rest;
                Some(Self(<$number>::from_be_bytes(*number)))
            }
        }
    )*};
}

pub(crate) struct Slot(pub u16);
pub(crate) struct Counter(pub u8);
#[derive(Clone, Copy)]
pub(crate) struct Piece(pub u8);
number_keys!(Ino(u64), Cookie(u64), Generation(u64), SessionId(u64), TargetId(u32));
number_keys!(Slot(u16), Counter(u8), Piece(u8));

impl Key for () {
    fn write(&self, _: &mut Vec<u8>) {}

    fn read(_: &mut &[u8]) -> Option<Self> {
        Some(())
    }
}

impl Key for Vec<u8> {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend(self);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        Some(std::mem::take(bytes).to_vec())
    }
}

impl Key for Ownership {
    fn write(&self, out: &mut Vec<u8>) {
        out.extend([self.uid, self.gid, self.project].map(u32::to_be_bytes).as_flattened());
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        let mut id = || Some(u32::from_be_bytes(bytes.split_off(..4)?.try_into().ok()?));
        Some(Self { uid: id()?, gid: id()?, project: id()? })
    }
}

impl<A: Key, B: Key> Key for (A, B) {
    fn write(&self, out: &mut Vec<u8>) {
        self.0.write(out);
        self.1.write(out);
    }

    fn read(bytes: &mut &[u8]) -> Option<Self> {
        Some((A::read(bytes)?, B::read(bytes)?))
    }
}

macro_rules! records {
    ($($record:ident: $table:ident, $letter:literal, $key:ty, $stored:ty;)*) => {
        $(impl Record for $record {
            const TABLE: Table = Table::$table;
            const LETTER: u8 = $letter;
            type Key = $key;
            type Stored = $stored;
        })*

        /// For each kind of record, its letter and [`respell`].
        pub(crate) const KINDS: &[(u8, Respell)] = &[$(($letter, respell::<$record>)),*];
    };
}

records! {
    Inode: Inodes, b'i', Ino, inodes::Inode;
    Dirent: Names, b'n', (Ino, Cookie), inodes::Dirent;
    InlineData: Blobs, b'd', Ino, ByteBuf;
    Patch: Blobs, b'e', (Ino, Piece), ByteBuf;
    Xattr: Blobs, b'x', (Ino, Vec<u8>), ByteBuf;
    Orphan: Queues, b'o', Ino, ();
    Unsettled: Queues, b'u', Ino, ();
    Suspect: Queues, b'l', Ino, ();
    Garbage: Queues, b'g', (Ino, Generation), inodes::Layout;
    Mover: Queues, b'm', (Ino, Generation), u64;
    Misdated: Queues, b'f', Ino, server::Misdated;
    Count: Server, b'c', Counter, u64;
    Member: Server, b's', SessionId, server::Seat;
    Outcome: Server, b'r', (SessionId, Slot), server::Outcome;
    Target: Server, b't', TargetId, server::Target;
    Usage: Server, b'q', Ownership, server::Usage;
    Setting: Server, b'p', Vec<u8>, server::Setting;
}

#[derive(Clone, Debug)]
pub(crate) struct Inode {
    pub attr: Attr,
    pub phase: Phase,
    /// The size has shrunk, and objects may still reach past it.
    pub must_cut: bool,
    pub suspicion: Suspicion,
    /// Made by `O_TMPFILE`, and never linked since.
    pub awaits_name: bool,
}

impl Inode {
    /// Whether it belongs among the [`Orphan`]s, the [`Unsettled`] and the [`Suspect`]s.
    pub(crate) fn lists(&self) -> [bool; 3] {
        [self.attr.nlink == 0, self.phase != Phase::Settled, self.suspicion != Suspicion::None]
    }
}

/// Whether a server may have lost changes to an inode, and who knows.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Suspicion {
    None,
    /// The next `fsync` fails.
    Untold,
    Told,
}

/// How far a file's inode can be trusted about its objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Phase {
    /// The objects are synced and their lengths recorded, or there are none.
    Settled,
    /// The size and times are right.
    Measured,
    /// A lease to write is out, or was, and the objects may be ahead.
    Writing,
}

pub(crate) struct Dirent {
    pub name: Name,
    pub ino: Ino,
    /// So that a listing of names needs no inode.
    pub kind: Kind,
}

/// A [`Dirent`] where it lies, for those who read millions.
pub(crate) struct DirentView<'a> {
    pub name: &'a [u8],
    pub ino: Ino,
    pub kind: Kind,
}

impl<'a> DirentView<'a> {
    /// `None` if the record cannot be decoded.
    pub(crate) fn of(key: &[u8], value: &'a [u8]) -> Option<(Cookie, Self)> {
        let inodes::BorrowedDirent { name, ino, kind } =
            codec::decode(value.strip_prefix(&[Dirent::VERSION])?).ok()?;
        Name::check(name).ok()?;
        let view = Self { name, ino: Ino(ino), kind: kind.live()? };
        Some((decode_key::<Dirent>(key).ok()?.1, view))
    }
}

/// See [`inline`](crate::inline).
pub(crate) struct InlineData(pub Vec<u8>);

/// What one piece of a small file has now, whatever its [`InlineData`] says.
pub(crate) struct Patch(pub Vec<u8>);

pub(crate) struct Xattr(pub Vec<u8>);

/// An inode without a name, to be deleted once nobody has it open.
pub(crate) struct Orphan;

/// An inode whose phase is not `Settled`.
pub(crate) struct Unsettled;

/// An inode under suspicion.
pub(crate) struct Suspect;

/// A generation of objects that no inode refers to.
pub(crate) struct Garbage(pub std::sync::Arc<Layout>);

/// Who is copying a file to this garbage, which is spared while that session lasts.
pub(crate) struct Mover(pub SessionId);

/// A file whose last use was `dated` in the future when a purge `found` it.
pub(crate) struct Misdated {
    pub dated: Timestamp,
    pub found: Timestamp,
}

pub(crate) struct Count(pub u64);

/// A session that has not ended.
pub(crate) struct Member(pub Seat);

/// The last change made on a slot, and the inodes that its reply describes.
#[derive(Clone)]
pub(crate) struct Outcome {
    pub sequence: u64,
    pub number: Stamp,
    pub inos: Vec<Ino>,
}

#[derive(Clone)]
pub(crate) struct Target {
    pub uuid: TargetUuid,
    pub host: String,
    pub addresses: Vec<String>,
    pub space: Space,
    /// The run of a server that has it.
    pub tenure: Stamp,
}

pub(crate) fn key_of<R: Record>(key: &impl Key) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(24);
    bytes.push(R::LETTER);
    key.write(&mut bytes);
    bytes
}

pub(crate) fn damaged(key: &[u8]) -> StoreError {
    StoreError::Damaged(key.escape_ascii().to_string())
}

pub(crate) fn decode<R: Record>(key: &[u8], value: &[u8]) -> StoreResult<R> {
    match value.split_first() {
        Some((&version, _)) if version > R::VERSION => {
            Err(StoreError::TooNew(key.escape_ascii().to_string(), version))
        }
        Some((&version, body)) if version == R::VERSION => {
            codec::decode(body).ok().and_then(R::Stored::live).ok_or_else(|| damaged(key))
        }
        _ => Err(damaged(key)),
    }
}

/// Tells a record that cannot be decoded, which is `None`, from a store that cannot be read.
pub(crate) fn legible<T>(read: StoreResult<T>) -> StoreResult<Option<T>> {
    match read {
        Err(StoreError::Damaged(_) | StoreError::TooNew(..)) => Ok(None),
        other => other.map(Some),
    }
}

pub(crate) fn decode_key<R: Record>(key: &[u8]) -> StoreResult<R::Key> {
    key.get(1..).and_then(|mut numbers| R::Key::read(&mut numbers)).ok_or_else(|| damaged(key))
}

fn decode_pair<R: Record>(key: &[u8], value: &[u8]) -> StoreResult<(R::Key, R)> {
    Ok((decode_key::<R>(key)?, decode(key, value)?))
}

type Respell = fn(&[u8], &[u8]) -> StoreResult<Batch>;

/// Reads a record and puts it again.
fn respell<R: Record>(key: &[u8], value: &[u8]) -> StoreResult<Batch> {
    let ((key, record), mut batch) = (decode_pair::<R>(key, value)?, Batch::new());
    put(&mut batch, &key, &record).map(|()| batch)
}

pub(crate) fn put<R: Record>(batch: &mut Batch, key: &R::Key, record: &R) -> StoreResult<()> {
    let key = key_of::<R>(key);
    let mut value = Vec::with_capacity(320);
    value.push(R::VERSION);
    codec::encode_into(&R::Stored::of(record), &mut value).map_err(|_| damaged(&key))?;
    batch.push((R::TABLE, key, Some(value)));
    Ok(())
}

/// The entry of a batch that marks a record as [`LOST`].
pub(crate) fn lost<R: Record>(key: &R::Key) -> (Table, Vec<u8>, Option<Vec<u8>>) {
    (R::TABLE, key_of::<R>(key), Some(LOST.to_vec()))
}

pub(crate) fn delete<R: Record>(batch: &mut Batch, key: &R::Key) {
    batch.push((R::TABLE, key_of::<R>(key), None));
}

impl Store {
    pub(crate) fn read<R: Record>(&self, key: &R::Key) -> StoreResult<Option<R>> {
        let key = key_of::<R>(key);
        self.get(R::TABLE, &key)?.map(|value| decode(&key, &value)).transpose()
    }

    pub(crate) fn is_lost<R: Record>(&self, key: &R::Key) -> StoreResult<bool> {
        Ok(self.get(R::TABLE, &key_of::<R>(key))?.as_deref() == Some(LOST))
    }

    /// The records whose keys begin with `prefix`, from the key `from` on.
    pub(crate) fn range<R: Record, P: Key, F: Key>(
        &self,
        prefix: &P,
        from: &F,
    ) -> impl Iterator<Item = StoreResult<(R::Key, R)>> + use<R, P, F> {
        self.undecoded::<R, P, F>(prefix, from).map(|item| {
            let (key, value) = item?;
            decode_pair(&key, &value)
        })
    }

    /// As [`range`](Self::range).
    pub(crate) fn undecoded<R: Record, P: Key, F: Key>(&self, prefix: &P, from: &F) -> Scan {
        self.scan(R::TABLE, &key_of::<R>(prefix), &key_of::<R>(from))
    }

    /// The keys that begin with `prefix`, whether or not their records can be decoded.
    pub(crate) fn keys<R: Record, P: Key>(
        &self,
        prefix: &P,
    ) -> impl Iterator<Item = StoreResult<R::Key>> + use<R, P> {
        self.scan(R::TABLE, &key_of::<R>(prefix), &[]).map(|item| decode_key::<R>(&item?.0))
    }

    pub(crate) fn all<R: Record>(&self) -> impl Iterator<Item = StoreResult<(R::Key, R)>> + use<R> {
        self.range(&(), &())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_record_carries_its_version_and_a_newer_one_is_refused() {
        let mut batch = Batch::new();
        put(&mut batch, &Counter(2), &Count(7)).unwrap();
        let (_, key, Some(mut value)) = batch.remove(0) else { panic!("not a put") };
        assert_eq!((&key[..], &value[..]), (&b"c\x02"[..], &[1, 7, 0, 0, 0, 0, 0, 0, 0][..]));
        assert!(matches!(decode(&key, &value), Ok(Count(7))));
        assert!(matches!(decode::<Count>(&key, &value[..5]), Err(StoreError::Damaged(_))));
        value[0] = 2;
        assert!(matches!(decode::<Count>(&key, &value), Err(StoreError::TooNew(_, 2))));
    }
}
