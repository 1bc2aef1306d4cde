//! Checks fjall's directory before fjall opens it. Only a [`rescue`] changes anything.
//!
//! fjall cuts journals, and deletes tables and whole keyspaces, on the word of files that it does
//! not check. So every reason to refuse a store is found here, while the evidence is whole.

use std::fs;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use lsm_tree::InternalValue;
use xxhash_rust::xxh3::xxh3_128;

use super::journal::{Journals, Syncs};
use super::rescue::rescue;
use super::sst::{Depth, Sst};
use super::witness::{self, SYNC_COUNT_KEY, decode_count};
use super::{DATABASE, LastRun, StoreError, StoreResult, Table, quarantine, unsound};

const VERSION: &[u8] = b"FJL\x03";
/// Has the names and options of the others.
const META_KEYSPACE: u64 = 0;

/// Table files that have damaged blocks, and can be rewritten without them.
pub(super) type Damaged = Vec<(Table, PathBuf)>;

/// What must be done to a store that is fit to open.
pub(super) struct Audit {
    pub journals: Journals,
    pub damaged: Damaged,
}

/// Reads no more of a large table than its indexes and filters, unless something is damaged.
/// `scrubbed` is what a check of all blocks has just found, if there was one.
pub(super) fn audit(
    dir: &Path,
    last_run: LastRun,
    scrubbed: Option<Damaged>,
) -> StoreResult<Audit> {
    let db = dir.join(DATABASE);
    if !db.is_dir() {
        return Err(StoreError::Missing);
    }
    if read(&db.join("version"))? != VERSION {
        return Err(unsound(&db.join("version"), "is damaged"));
    }
    read(&db.join("lock"))?;
    for path in listed_files(&db, META_KEYSPACE)? {
        demand_sound(&Sst::open(path)?)?;
    }
    let mut files = Vec::new();
    for table in Table::ALL {
        files.extend(listed_files(&db, table.keyspace())?.into_iter().map(|path| (table, path)));
    }
    let damaged = match scrubbed {
        // Compaction cannot have got rid of these, but it may have been about to finish.
        Some(damaged) => damaged.into_iter().filter(|file| files.contains(file)).collect(),
        None if scrub(dir, &files, Depth::Guides)?.is_empty() && !quarantine::has_pending(dir)? => {
            Vec::new()
        }
        None => scrub(dir, &files, Depth::Whole)?,
    };
    let stored = newest(&files, Table::Server.keyspace(), SYNC_COUNT_KEY)?;
    let in_tables = stored.and_then(|entry| decode_count(&entry.value)).unwrap_or(0);
    let syncs = Syncs { witnessed: witness::read(dir)?, in_tables };
    let journals = Journals::check(&db, last_run, syncs)?;
    check_first_batch(&journals, &files)?;
    Ok(Audit { journals, damaged })
}

/// Finds the damaged ones among these table files, those with bad sectors included. Fails if the
/// store cannot do without what one has lost.
pub(super) fn scrub(dir: &Path, files: &[(Table, PathBuf)], depth: Depth) -> StoreResult<Damaged> {
    let mut damaged = Vec::new();
    for (table, path) in files {
        let is_sound = check_table_file(dir, *table, path, depth);
        if !is_sound.map_err(|error| error.reading(format_args!("the file {}", path.display())))? {
            damaged.push((*table, path.clone()));
        }
    }
    Ok(damaged)
}

/// Says whether the file is sound.
fn check_table_file(dir: &Path, table: Table, path: &Path, depth: Depth) -> StoreResult<bool> {
    if table == Table::Server {
        // Nothing else says which ids have been used, or what limits have been set.
        return demand_sound(&Sst::open(path.to_owned())?).map(|()| true);
    }
    let check = || Sst::open(path.to_owned())?.is_sound(depth);
    match check() {
        // A check ends at the first damaged block, and a bad sector may follow that.
        Ok(false) | Err(StoreError::Io(_)) => Ok(!rescue(dir, table, path)? && check()?),
        is_sound => is_sound,
    }
}

fn demand_sound(sst: &Sst) -> StoreResult<()> {
    match sst.is_sound(Depth::Whole)? {
        true => Ok(()),
        false => Err(unsound(sst.path(), "has a damaged block")),
    }
}

fn read(path: &Path) -> StoreResult<Vec<u8>> {
    fs::read(path).map_err(|error| match error.kind() {
        io::ErrorKind::NotFound => unsound(path, "is missing"),
        _ => error.into(),
    })
}

/// The table files of a keyspace. `current` has the number of its manifest, and a checksum of that.
fn listed_files(db: &Path, keyspace: u64) -> StoreResult<Vec<PathBuf>> {
    let dir = db.join(format!("keyspaces/{keyspace}"));
    let current = read(&dir.join("current"))?;
    let (id, rest) =
        current.split_first_chunk().ok_or_else(|| unsound(&dir.join("current"), "is damaged"))?;
    let manifest = dir.join(format!("v{}", u64::from_le_bytes(*id)));
    if !rest.starts_with(&xxh3_128(&read(&manifest)?).to_le_bytes()) {
        return Err(unsound(&manifest, "does not match its checksum in `current`"));
    }
    let sections = sfa::Reader::new(&manifest).map_err(lsm_tree::Error::from)?;
    let tables = sections.toc().section(b"tables");
    let mut levels =
        tables.ok_or_else(|| unsound(&manifest, "is damaged"))?.buf_reader(&manifest)?;
    let mut number = |bytes: usize| {
        let mut number = [0; 8];
        levels.read_exact(&mut number[..bytes]).map(|()| u64::from_le_bytes(number))
    };
    let mut files = Vec::new();
    for _level in 0..number(1)? {
        for _run in 0..number(1)? {
            for _table in 0..number(4)? {
                files.push(dir.join(format!("tables/{}", number(8)?)));
                // A checksum of the whole file, its kind, and a sequence number.
                [1, 8, 8, 8].into_iter().try_for_each(|bytes| number(bytes).map(drop))?;
            }
        }
    }
    Ok(files)
}

fn of_keyspace(files: &[(Table, PathBuf)], id: u64) -> impl Iterator<Item = StoreResult<Sst>> {
    let files = files.iter().filter(move |(table, _)| table.keyspace() == id);
    files.map(|(_, path)| Sst::open(path.clone()))
}

fn newest(
    files: &[(Table, PathBuf)],
    keyspace: u64,
    key: &[u8],
) -> StoreResult<Option<InternalValue>> {
    let entries =
        of_keyspace(files, keyspace).filter_map(|sst| sst.and_then(|sst| sst.get(key)).transpose());
    Ok(entries.collect::<StoreResult<Vec<_>>>()?.into_iter().max_by_key(|entry| entry.key.seqno))
}

/// fjall passes over a batch whose number is no higher than those in a keyspace's tables. If the
/// oldest batch could have had a higher one, the tables must show what it wrote.
fn check_first_batch(journals: &Journals, files: &[(Table, PathBuf)]) -> StoreResult<()> {
    let Some((journal, batch)) = journals.first() else { return Ok(()) };
    for id in Table::ALL.map(Table::keyspace) {
        let mut writes =
            batch.writes.iter().filter(|((keyspace, _), _)| *keyspace == id).peekable();
        if writes.peek().is_none() {
            continue;
        }
        let highest = |so_far: Option<u64>, sst: StoreResult<Sst>| {
            sst.map(|sst| so_far.max(Some(sst.highest_seqno())))
        };
        let flushed = of_keyspace(files, id).try_fold(None, highest)?;
        if flushed.is_none_or(|flushed| !(batch.seqno..batch.next_seqno - 1).contains(&flushed)) {
            continue;
        }
        for ((_, key), value) in writes {
            let entry = match newest(files, id, key) {
                // The record counts as lost with its block.
                Err(StoreError::BadBlock) => continue,
                entry => entry?.filter(|entry| !entry.is_tombstone()),
            };
            if entry.as_ref().map(|entry| &*entry.value) != value.as_deref() {
                return Err(unsound(journal, "is damaged at byte 0"));
            }
        }
    }
    Ok(())
}
