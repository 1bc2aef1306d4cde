//! The number of the last sync, which is kept both in the engine and in a file beside it. An engine
//! that is behind the file has lost synced changes.
//!
//! The file also has the number of the last sync that began. If that sync failed, its server may
//! have been killed before it could say so, and the kernel tells no other.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use plait_proto::codec::checksum;

pub(super) const WITNESS: &str = "synced";
pub(super) const SYNC_COUNT_KEY: &[u8] = b"\0syncs";
pub(super) const COUNT_BYTES: usize = 13;
pub(super) const BEGUN_AT: u64 = COUNT_BYTES as u64;

/// The file is not synced itself, so a power loss may leave it torn. It then says 0.
pub(super) fn read(dir: &Path) -> io::Result<u64> {
    read_at(dir, 0)
}

pub(super) fn read_begun(dir: &Path) -> io::Result<u64> {
    read_at(dir, BEGUN_AT)
}

fn read_at(dir: &Path, offset: u64) -> io::Result<u64> {
    let mut bytes = [0; COUNT_BYTES];
    match File::open(dir.join(WITNESS)).and_then(|file| file.read_at(&mut bytes, offset)) {
        Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error),
        _ => Ok(decode_count(&bytes).unwrap_or(0)),
    }
}

/// A version, the count and a checksum.
pub(super) fn encode_count(count: u64) -> Vec<u8> {
    let body = [&[1][..], &count.to_le_bytes()].concat();
    [&body[..], &checksum([&body]).to_le_bytes()].concat()
}

pub(crate) fn decode_count(bytes: &[u8]) -> Option<u64> {
    let count = u64::from_le_bytes(*bytes.get(1..)?.first_chunk()?);
    (encode_count(count) == bytes).then_some(count)
}
