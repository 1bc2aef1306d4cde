//! One of fjall's sorted table files, read without fjall: checked, and rewritten without its
//! damaged blocks.

use std::fs::File;
use std::io::{self, BufRead};
use std::ops::RangeInclusive;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use lsm_tree::table::filter::standard_bloom;
use lsm_tree::table::{Block, Writer};
use lsm_tree::{Cache, Checksum, CompressionType, InternalValue, SeqNo, Slice, ValueType};
use xxhash_rust::xxh3::xxh3_128;

use super::{StoreError, StoreResult, unsound};

/// A magic, two versions, and the checksum, the place and the length of the list of sections.
const TRAILER_BYTES: u64 = 38;
const MAX_CONTENTS_BYTES: u64 = 4096;
/// The sections that are made of blocks and lead to the records.
const GUIDES: [&[u8]; 5] = [b"tli", b"index", b"filter_tli", b"filter", b"meta"];
const INDEXES: [&[u8]; 2] = [b"tli", b"index"];
const RECORDS: &[u8] = b"data";
const CACHE_BYTES: u64 = 1 << 20;

/// How much of a file a check reads.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Depth {
    /// Indexes and filters, which are a small part of it.
    Guides,
    Whole,
}

pub(super) struct Sst {
    table: lsm_tree::Table,
    sections: sfa::Reader,
}

/// Tells what damage causes, which is `None`, from a failure of the disk.
fn intact<T>(read: lsm_tree::Result<T>) -> StoreResult<Option<T>> {
    match read.map_err(StoreError::from) {
        Err(StoreError::BadBlock) => Ok(None),
        other => other.map(Some),
    }
}

/// The list of sections is checked here first, because its reader allocates what a damaged count
/// asks for.
fn has_sound_contents(file: &File) -> io::Result<bool> {
    let Some(end) = file.metadata()?.len().checked_sub(TRAILER_BYTES) else { return Ok(false) };
    let (mut checksum, mut start) = ([0; 16], [0; 8]);
    file.read_exact_at(&mut checksum, end + 6)?;
    file.read_exact_at(&mut start, end + 22)?;
    let length = end.checked_sub(u64::from_le_bytes(start));
    let Some(length) = length.filter(|length| *length <= MAX_CONTENTS_BYTES) else {
        return Ok(false);
    };
    let mut contents = vec![0; length as usize];
    file.read_exact_at(&mut contents, end - length)?;
    Ok(xxh3_128(&contents).to_le_bytes() == checksum)
}

impl Sst {
    /// Fails if the file is too damaged for any of its records to be found.
    pub(super) fn open(path: PathBuf) -> StoreResult<Self> {
        let file = match File::open(&path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => {
                return Err(unsound(&path, "is missing"));
            }
            file => file?,
        };
        let damaged = || unsound(&path, "has a damaged trailer or index");
        if !has_sound_contents(&file)? {
            return Err(damaged());
        }
        let sections = intact(sfa::Reader::new(&path).map_err(Into::into))?.ok_or_else(damaged)?;
        let (cache, unchecked) = (Cache::with_capacity_bytes(CACHE_BYTES), Checksum::from_raw(0));
        let table = lsm_tree::Table::recover(
            path.clone(),
            unchecked,
            0,
            0,
            Arc::new(cache),
            None,
            false,
            false,
        );
        Ok(Self { table: intact(table)?.ok_or_else(damaged)?, sections })
    }

    pub(super) fn path(&self) -> &Path {
        &self.table.path
    }

    pub(super) fn highest_seqno(&self) -> SeqNo {
        self.table.get_highest_seqno()
    }

    pub(super) fn is_sound(&self, depth: Depth) -> StoreResult<bool> {
        Ok(self.are_sound(&GUIDES)? && (depth == Depth::Guides || self.has_all_records()?))
    }

    /// How many bytes of records cannot be found past damage at `offset`, for want of an index.
    pub(super) fn bytes_hidden_by(&self, offset: u64) -> StoreResult<u64> {
        let end = self.sections.toc().section(RECORDS).map_or(0, |part| part.pos() + part.len());
        Ok(if self.are_sound(&INDEXES)? { 0 } else { end.saturating_sub(offset) })
    }

    pub(super) fn has_all_records(&self) -> StoreResult<bool> {
        self.are_sound(&[RECORDS])
    }

    fn are_sound(&self, sections: &[&[u8]]) -> StoreResult<bool> {
        for section in sections.iter().filter_map(|name| self.sections.toc().section(name)) {
            let mut blocks = section.buf_reader(self.path())?;
            while !blocks.fill_buf()?.is_empty() {
                // The checksum is of the bytes as they are stored.
                if intact(Block::from_reader(&mut blocks, CompressionType::None))?.is_none() {
                    return Ok(false);
                }
            }
        }
        Ok(true)
    }

    /// The newest entry for `key`. Fails with `BadBlock` if a damaged block may have had one.
    pub(super) fn get(&self, key: &[u8]) -> StoreResult<Option<InternalValue>> {
        Ok(self.table.get(key, SeqNo::MAX, standard_bloom::Builder::get_hash(key))?)
    }

    /// Shows the entries that can be read to `keep`, and returns the keys around the others.
    pub(super) fn survey(
        &self,
        mut keep: impl FnMut(InternalValue) -> lsm_tree::Result<()>,
    ) -> StoreResult<Vec<RangeInclusive<Slice>>> {
        let about = &self.table.metadata;
        // Up to the first damaged block this needs no index, which may be damaged too.
        let (mut scanned, mut left) = (None, about.item_count);
        for entry in intact(self.table.scan())?.into_iter().flatten() {
            let Some(entry) = intact(entry)? else { break };
            (scanned, left) = (Some(entry.key.clone()), left.saturating_sub(1));
            keep(entry)?;
        }
        if left == 0 {
            return Ok(Vec::new());
        }
        let (mut gaps, mut last) = (Vec::new(), scanned.as_ref().map(|key| key.user_key.clone()));
        // A key's newest entry comes first, so a gap begins just past the last key that was read.
        let past = |key: Option<Slice>| {
            key.map_or_else(|| about.key_range.min().clone(), |key| [&*key, &[0]].concat().into())
        };
        let (mut in_gap, mut blocks) = (true, about.data_block_count + about.index_block_count);
        for entry in self.table.iter() {
            let Some(entry) = intact(entry)? else {
                in_gap = true;
                // A damaged index may give its error over and over.
                let Some(fewer) = blocks.checked_sub(1) else { break };
                blocks = fewer;
                continue;
            };
            if scanned.as_ref().is_some_and(|scanned| entry.key <= *scanned) {
                continue;
            }
            let before = last.replace(entry.key.user_key.clone());
            if std::mem::take(&mut in_gap) {
                gaps.push(past(before)..=entry.key.user_key.clone());
            }
            keep(entry)?;
        }
        gaps.extend(in_gap.then(|| past(last)..=about.key_range.max().clone()));
        Ok(gaps)
    }

    /// Writes what can be read to a new file that can take this one's place, and syncs it.
    pub(super) fn copy_sound_entries(&self, to: &Path) -> StoreResult<()> {
        let about = &self.table.metadata;
        let writer = Writer::new(to.to_owned(), about.id, 0)?;
        let mut writer = writer.use_data_block_compression(about.data_block_compression);
        let mut entries = 0;
        self.survey(|entry| {
            entries += 1;
            writer.write(entry)
        })?;
        if entries == 0 {
            // A table cannot be empty. This key is among the lost ones.
            let key = about.key_range.min().clone();
            writer.write(InternalValue::from_components(key, [], 0, ValueType::Tombstone))?;
        }
        Ok(writer.finish().map(drop)?)
    }
}
