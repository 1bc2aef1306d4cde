//! Reads fjall's journals before fjall does.
//!
//! fjall takes bad framing anywhere for a torn end, and cuts the journal off there. Its checksum
//! also leaves out a batch's sequence number, which decides whether the batch is applied.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;
use xxhash_rust::xxh3::xxh3_64;

use super::witness::{COUNT_BYTES, SYNC_COUNT_KEY, decode_count};
use super::{LastRun, StoreError, StoreResult, Table, unsound};

const START: u8 = 1;
const ITEM: u8 = 2;
const END: u8 = 3;
const MAGIC: &[u8; 4] = b"FJL\x03";
/// The tag, a checksum and the magic.
const END_BYTES: usize = 13;
/// fjall seals a journal only when it has passed this length.
const SEALED_BYTES: usize = 64_000_000;
/// No store writes this many batches, and fjall panics at twice as many.
const MAX_SEQNO: u64 = 1 << 62;

/// The id of a keyspace, and a key in it.
pub(super) type Address = (u64, Vec<u8>);

struct Item<'a> {
    keyspace: u64,
    key: &'a [u8],
    /// As it is in the journal; `None` for a deletion.
    value: Option<&'a [u8]>,
    /// The length of the value, if it is compressed.
    unpacked_bytes: Option<usize>,
}

enum Flaw {
    /// The bytes end before the batch does.
    Short,
    Malformed,
}

struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    fn take(&mut self, length: usize) -> Result<&'a [u8], Flaw> {
        self.0.split_off(..length).ok_or(Flaw::Short)
    }

    fn array<const N: usize>(&mut self) -> Result<[u8; N], Flaw> {
        self.take(N)?.try_into().map_err(|_| Flaw::Short)
    }

    fn expect(&mut self, wanted: &[u8]) -> Result<(), Flaw> {
        if self.take(wanted.len())? == wanted { Ok(()) } else { Err(Flaw::Malformed) }
    }

    fn item(&mut self) -> Result<Item<'a>, Flaw> {
        self.expect(&[ITEM])?;
        let [deleted, compressed] = self.array()?;
        let keyspace = u64::from_le_bytes(self.array()?);
        let key_bytes = u16::from_le_bytes(self.array()?);
        let value_bytes = u32::from_le_bytes(self.array()?) as usize;
        let stored_bytes = u32::from_le_bytes(self.array()?) as usize;
        let (key, value) = (self.take(key_bytes.into())?, self.take(stored_bytes)?);
        let unpacked_bytes = (compressed != 0).then_some(value_bytes);
        Ok(Item { keyspace, key, value: (deleted == 0).then_some(value), unpacked_bytes })
    }

    /// Fills `items`, and returns the batch's sequence number.
    fn batch(&mut self, items: &mut Vec<Item<'a>>) -> Result<u64, Flaw> {
        self.expect(&[START])?;
        let count = u32::from_le_bytes(self.array()?);
        let seqno = u64::from_le_bytes(self.array()?);
        let body = self.0;
        items.clear();
        for _ in 0..count {
            items.push(self.item()?);
        }
        let checksum = xxh3_64(&body[..body.len() - self.0.len()]);
        self.expect(&[END])?;
        self.expect(&checksum.to_le_bytes())?;
        self.expect(MAGIC).map(|()| seqno)
    }
}

/// The oldest batch. Any other has a batch before it that its sequence number must exceed.
pub(super) struct FirstBatch {
    pub seqno: u64,
    /// That of the batch after it.
    pub next_seqno: u64,
    /// What it wrote and no later batch has overwritten; `None` for a deletion.
    pub writes: HashMap<Address, Option<Vec<u8>>>,
}

/// What the journals hold, once they are known to be sound.
#[derive(Default)]
pub(super) struct Journals {
    paths: Vec<PathBuf>,
    /// Where the newest must be cut, because a crash has left part of a batch there.
    torn_at: Option<u64>,
    first: Option<FirstBatch>,
    last_seqno: Option<u64>,
    last_sync: Option<u64>,
}

/// The numbers of the last syncs that other files know of.
#[derive(Clone, Copy)]
pub(super) struct Syncs {
    pub witnessed: u64,
    pub in_tables: u64,
}

impl Journals {
    /// Changes nothing.
    pub(super) fn check(db: &Path, last_run: LastRun, syncs: Syncs) -> StoreResult<Self> {
        let (paths, mut journals) = (list(db)?, Self::default());
        let (active, sealed) = paths.split_last().ok_or_else(|| unsound(db, "has no journal"))?;
        for path in sealed {
            let bytes = read_written(&File::open(path)?)?;
            let (sound, flaw) = journals.read(path, &bytes, syncs)?;
            if flaw.is_some() || sound <= SEALED_BYTES {
                return Err(damaged_at(path, sound));
            }
        }
        let bytes = read_written(&File::open(active)?)?;
        let (sound, flaw) = journals.read(active, &bytes, syncs)?;
        let (known, found) = (syncs.witnessed, journals.last_sync.unwrap_or(syncs.in_tables));
        if let Some(flaw) = flaw {
            let tail = &bytes[sound..];
            // A sync begins only when the one before it has ended.
            let was_synced = sync_counts(tail).any(|count| count == known || count == found + 2);
            if was_synced || (last_run == LastRun::Killed && !is_unfinished(tail, flaw)) {
                return Err(damaged_at(active, sound));
            }
            journals.torn_at = Some(sound as u64);
        }
        if found < known {
            return Err(StoreError::RolledBack { known, found });
        }
        Ok(Self { paths, ..journals })
    }

    /// Returns how many bytes are whole batches, and what is wrong with the rest, if there is any.
    fn read(
        &mut self,
        path: &Path,
        bytes: &[u8],
        syncs: Syncs,
    ) -> StoreResult<(usize, Option<Flaw>)> {
        let (mut reader, mut items) = (Reader(bytes), Vec::new());
        while !reader.0.is_empty() {
            let at = bytes.len() - reader.0.len();
            match reader.batch(&mut items) {
                Ok(seqno) => self.add(seqno, &items, syncs).ok_or_else(|| damaged_at(path, at))?,
                Err(flaw) => return Ok((at, Some(flaw))),
            }
        }
        Ok((bytes.len(), None))
    }

    /// `None` if the batch cannot follow those before it.
    fn add(&mut self, seqno: u64, items: &[Item], syncs: Syncs) -> Option<()> {
        if seqno > MAX_SEQNO || self.last_seqno.replace(seqno) >= Some(seqno) {
            return None;
        }
        if let [Item { keyspace, key: SYNC_COUNT_KEY, value: Some(value), .. }] = items
            && *keyspace == Table::Server.keyspace()
        {
            let count = decode_count(value)?;
            let before = self.last_sync.replace(count).unwrap_or(0).max(syncs.in_tables);
            if count > before + 1 {
                return None;
            }
        }
        let address = |item: &Item| (item.keyspace, item.key.to_vec());
        let Some(first) = &mut self.first else {
            let write = |item: &Item| {
                let value = match (item.value, item.unpacked_bytes) {
                    (Some(packed), Some(bytes)) => Some(lz4_flex::decompress(packed, bytes).ok()?),
                    (value, _) => value.map(Vec::from),
                };
                Some((address(item), value))
            };
            let writes = items.iter().map(write).collect::<Option<_>>()?;
            self.first = Some(FirstBatch { seqno, next_seqno: u64::MAX, writes });
            return Some(());
        };
        first.next_seqno = first.next_seqno.min(seqno);
        // Without a gap in the numbers, the first batch's is certain.
        if first.next_seqno == first.seqno + 1 {
            first.writes.clear();
        }
        if !first.writes.is_empty() {
            items.iter().for_each(|item| drop(first.writes.remove(&address(item))));
        }
        Some(())
    }

    /// The oldest batch, and its journal.
    pub(super) fn first(&self) -> Option<(&Path, &FirstBatch)> {
        self.paths.first().map(PathBuf::as_path).zip(self.first.as_ref())
    }

    /// Readies the journals for fjall.
    pub(super) fn prepare(&self, last_run: LastRun) -> io::Result<()> {
        let open = |path| File::options().read(true).write(true).open(path);
        if let Some((active, length)) = self.paths.last().zip(self.torn_at) {
            tracing::warn!("dropping the unfinished end of {}, from {length}", active.display());
            open(active)?.set_len(length)?;
        }
        // After a failed sync the kernel calls the pages clean. The engine would read them, and
        // append to a journal that on disk has a hole.
        let suspects = match last_run {
            LastRun::Ended => 0,
            // It may have been killed in the very sync that failed.
            LastRun::Killed => 1,
            LastRun::Failed => self.paths.len(),
        };
        for path in self.paths.iter().rev().take(suspects) {
            let journal = open(path)?;
            journal.write_all_at(&read_written(&journal)?, 0)?;
            journal.sync_data()?;
        }
        Ok(())
    }
}

fn damaged_at(path: &Path, offset: usize) -> StoreError {
    unsound(path, format!("is damaged at byte {offset}"))
}

/// Whether these bytes can be all that a killed process had written of a batch.
fn is_unfinished(tail: &[u8], flaw: Flaw) -> bool {
    let has_end =
        tail.last_chunk::<END_BYTES>().is_some_and(|end| end[0] == END && end.ends_with(MAGIC));
    !has_end && (matches!(flaw, Flaw::Short) || tail[0] != START)
}

/// The numbers of the syncs that are recorded anywhere in bytes without framing.
fn sync_counts(bytes: &[u8]) -> impl Iterator<Item = u64> {
    let records = bytes.windows(SYNC_COUNT_KEY.len() + COUNT_BYTES);
    records.filter_map(|record| decode_count(record.strip_prefix(SYNC_COUNT_KEY)?))
}

/// Oldest first.
fn list(db: &Path) -> io::Result<Vec<PathBuf>> {
    let mut journals = Vec::new();
    for entry in fs::read_dir(db)? {
        let entry = entry?;
        let id = |name: &str| name.strip_suffix(".jnl")?.parse::<u64>().ok();
        journals.extend(entry.file_name().to_str().and_then(id).map(|id| (id, entry.path())));
    }
    journals.sort();
    Ok(journals.into_iter().map(|(_, path)| path).collect())
}

/// A journal without the zeros at its end, which are room that has not been used.
fn read_written(journal: &File) -> io::Result<Vec<u8>> {
    let mut end = 0;
    loop {
        match seek(journal, SeekFrom::Data(end)) {
            Ok(data) => end = seek(journal, SeekFrom::Hole(data))?,
            Err(Errno::NXIO) => break,
            Err(error) => return Err(error.into()),
        }
    }
    let mut bytes = vec![0; end as usize];
    journal.read_exact_at(&mut bytes, 0)?;
    for zeros in [&[0; 4096][..], &[0]] {
        while bytes.ends_with(zeros) {
            bytes.truncate(bytes.len() - zeros.len());
        }
    }
    Ok(bytes)
}
