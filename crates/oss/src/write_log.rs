//! A log of the latest writes to shared files, for the server that follows a killed one.
//!
//! That server is sent the writes that went unanswered, and cannot tell which were applied. Applying
//! one again is harmless, unless another has overwritten it since. The log says which bytes those are.
//!
//! It is a ring of records in a file, and each is written before its write is applied. It is never
//! synced: it lasts as long as the page cache does, like the writes that it is about.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use plait_proto::oss::Extent;
use plait_proto::{ObjectId, SessionId, Tag, codec};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::disk::{ObjectFile, Volume};

/// A checksum, and then a [`Record`] with its padding. A record lies within one page.
const RECORD_BYTES: usize = 64;
/// Seconds of the busiest target's writes, in 16 MiB.
const RING_RECORDS: u64 = 1 << 18;
const RECORDS_PER_READ: u64 = 1024;

/// The inode, generation, component and stripe.
type StoredId = (u64, u64, u8, u16);

#[derive(Serialize, Deserialize)]
struct Record {
    number: u64,
    session: u64,
    slot: u16,
    sequence: u64,
    object: StoredId,
    offset: u64,
    length: u32,
    padding: [u8; 3],
}

fn stored(ObjectId { ino, generation, stripe }: ObjectId) -> StoredId {
    (ino.0, generation.0, stripe.component, stripe.index)
}

impl Record {
    fn encode(&self) -> io::Result<Vec<u8>> {
        let body = codec::encode(self).map_err(io::Error::other)?;
        Ok([&codec::checksum([&body]).to_le_bytes()[..], &body].concat())
    }

    fn decode(bytes: &[u8]) -> Option<Self> {
        let (sum, body) = bytes.split_first_chunk()?;
        let record = codec::decode::<Self>(body).ok().filter(|record| record.number > 0);
        record.filter(|_| codec::checksum([body]) == u32::from_le_bytes(*sum))
    }
}

pub(crate) struct WriteLog {
    file: Box<dyn ObjectFile>,
    /// Of the newest record. They start at 1.
    last_number: AtomicU64,
    /// For each slot that an earlier server had a write on: its sequence, and its record's number.
    inherited: FxHashMap<(u64, u16), (u64, u64)>,
}

fn place(number: u64) -> u64 {
    number % RING_RECORDS * RECORD_BYTES as u64
}

/// Calls `visit` for the intact records in the places of `numbers`, which are one ring at most.
fn scan(
    file: &dyn ObjectFile,
    numbers: Range<u64>,
    mut visit: impl FnMut(Record),
) -> io::Result<()> {
    let (length, mut next, mut bytes) = (file.stat()?.length, numbers.start, Vec::new());
    while next < numbers.end {
        let end = numbers.end.min((next + 1).next_multiple_of(RECORDS_PER_READ));
        let wanted = (end - next) * RECORD_BYTES as u64;
        bytes.resize(wanted.min(length.saturating_sub(place(next))) as usize, 0);
        file.read(&mut bytes, place(next))?;
        bytes.chunks_exact(RECORD_BYTES).filter_map(Record::decode).for_each(&mut visit);
        next = end;
    }
    Ok(())
}

impl WriteLog {
    /// Goes on with the log of the last server. May block.
    pub(crate) fn open(volume: &dyn Volume) -> io::Result<Self> {
        let file = volume.open_write_log()?;
        let (mut inherited, mut last_number) = (FxHashMap::default(), 0);
        scan(&*file, 0..RING_RECORDS, |Record { number, session, slot, sequence, .. }| {
            let latest: &mut (u64, u64) = inherited.entry((session, slot)).or_default();
            *latest = (sequence, number).max(*latest);
            last_number = number.max(last_number);
        })?;
        Ok(Self { file, last_number: last_number.into(), inherited })
    }

    /// For a target that may have lost writes, and records of them. May block.
    pub(crate) fn open_empty(volume: &dyn Volume) -> io::Result<Self> {
        volume.open_write_log()?.set_length(0)?;
        Self::open(volume)
    }

    /// Logs a write that is about to be applied, under its object's lock. Returns its number.
    pub(crate) fn append(
        &self,
        (session, tag): (SessionId, Tag),
        object: ObjectId,
        Extent { offset, length }: Extent,
    ) -> io::Result<u64> {
        let number = self.last_number.fetch_add(1, SeqCst) + 1;
        let (session, Tag { slot, sequence }, object) = (session.0, tag, stored(object));
        let record =
            Record { number, session, slot, sequence, object, offset, length, padding: [0; 3] };
        self.file.write(&record.encode()?, place(number)).map(|()| number)
    }

    /// The write has failed, so it does not count as having overwritten anything.
    pub(crate) fn retract(&self, number: u64) {
        // A disk that fails this too has lost writes, and says so.
        drop(self.file.write(&[0; RECORD_BYTES], place(number)));
    }

    /// If an earlier server had this write in hand, the bytes of its object that have been written
    /// since. Otherwise none. The caller has the object's lock.
    pub(crate) fn overwritten(
        &self,
        (session, tag): (SessionId, Tag),
        object: ObjectId,
    ) -> io::Result<RangeSet<u64>> {
        let mut ranges = RangeSet::new();
        let known = self.inherited.get(&(session.0, tag.slot));
        let Some(&(_, own)) = known.filter(|(sequence, _)| *sequence == tag.sequence) else {
            return Ok(ranges);
        };
        let end = self.last_number.load(SeqCst) + 1;
        scan(&*self.file, (own + 1).max(end.saturating_sub(RING_RECORDS))..end, |later| {
            if later.number > own && later.object == stored(object) && later.length > 0 {
                ranges.insert(later.offset..later.offset.saturating_add(later.length.into()));
            }
        })?;
        Ok(ranges)
    }
}

#[cfg(test)]
mod tests {
    use plait_proto::{Generation, Ino, StripeId};

    use super::*;
    use crate::disk::Store;

    #[test]
    fn the_next_server_finds_what_was_overwritten_also_where_the_ring_wraps() {
        let dir = tempfile::tempdir().unwrap();
        crate::format(dir.path(), None).unwrap();
        let (store, _) = Store::open(dir.path(), false).unwrap();
        let stripe = StripeId { component: 0, index: 0 };
        let [object, other] =
            [1, 2].map(|n| ObjectId { ino: Ino(n), generation: Generation(1), stripe });
        let writer = |session| (SessionId(session), Tag { slot: 0, sequence: 7 });
        let at = |offset| Extent { offset, length: 10 };

        let log = WriteLog::open(&store).unwrap();
        log.last_number.store(RING_RECORDS - 3, SeqCst);
        for (session, id) in [(1, object), (2, object), (3, other), (4, object)] {
            log.append(writer(session), id, at(session * 100)).unwrap();
        }
        log.retract(log.append(writer(5), object, at(500)).unwrap());
        assert!(log.overwritten(writer(2), object).unwrap().is_empty(), "this server knows it");

        let log = WriteLog::open(&store).unwrap();
        log.append(writer(6), object, at(600)).unwrap();
        assert_eq!(
            Vec::from_iter(log.overwritten(writer(2), object).unwrap()),
            [400..410, 600..610]
        );
        assert!(WriteLog::open_empty(&store).unwrap().inherited.is_empty());
    }
}
