//! Which keys the damaged blocks of a table file may have held.

use std::ops::RangeInclusive;
use std::path::PathBuf;

use fjall::Keyspace;
use lsm_tree::{AbstractTree, SeqNo, Slice};

use super::sst::Sst;
use super::{StoreError, StoreResult, Table};

pub(crate) struct Loss {
    table: Table,
    gaps: Vec<RangeInclusive<Slice>>,
    /// The damaged file, whose filter still knows most of the keys that it did not have.
    old: Sst,
    /// The table as it is now, without the damaged blocks.
    now: Keyspace,
}

impl Loss {
    /// `None` if only an index or a filter was damaged.
    pub(super) fn of(table: Table, damaged: PathBuf, now: Keyspace) -> StoreResult<Option<Self>> {
        let old = Sst::open(damaged)?;
        let gaps = old.survey(|_| Ok(()))?;
        Ok((!gaps.is_empty()).then_some(Self { table, gaps, old, now }))
    }

    pub(crate) fn table(&self) -> Table {
        self.table
    }

    /// The first and the last key that each run of damaged blocks may have held.
    pub(crate) fn gaps(&self) -> impl Iterator<Item = (&[u8], &[u8])> {
        self.gaps.iter().map(|gap| (&**gap.start(), &**gap.end()))
    }

    /// Whether a key that begins with `prefix` may have been there.
    pub(crate) fn touches(&self, prefix: &[u8]) -> bool {
        let reaches = |first: &[u8]| first <= prefix || first.starts_with(prefix);
        self.gaps().any(|(first, last)| reaches(first) && prefix <= last)
    }

    /// Whether the last change to `key` may be lost, so that what the table says of it is stale.
    pub(crate) fn covers(&self, key: &[u8]) -> StoreResult<bool> {
        if !self.gaps().any(|(first, last)| (first..=last).contains(&key)) {
            return Ok(false);
        }
        let entry = self.now.tree.get_internal_entry(key, SeqNo::MAX)?;
        if entry.is_some_and(|entry| entry.key.seqno > self.old.highest_seqno()) {
            return Ok(false);
        }
        match self.old.get(key) {
            Err(StoreError::BadBlock) => Ok(true),
            found => found.map(|_| false),
        }
    }
}
