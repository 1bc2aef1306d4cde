//! One opening of fjall.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode, Readable, Snapshot};
use lsm_tree::{AbstractTree, SeqNo};
use parking_lot::Mutex;

use super::audit::{Audit, Damaged, audit};
use super::ballast::Ballast;
use super::mending::Mending;
use super::witness::{self, BEGUN_AT, SYNC_COUNT_KEY, WITNESS, decode_count, encode_count};
use super::{
    Batch, DATABASE, KeyRange, LastRun, Loss, Scan, Store, StoreError, StoreResult, Table, Value,
    quarantine,
};

/// A start reads all journals, and the engine keeps one until every table has been flushed past it.
/// At this limit, the least allowed, it flushes the quiet tables as soon as it seals a journal.
const JOURNAL_BYTES: u64 = 64 << 20;
/// A journal is sealed only by a flush, so it can pass its size by this much for each table.
const MEMTABLE_BYTES: u64 = 8 << 20;
/// On any number of cores: with fewer, the first spins for as long as the others are compacting.
const WORKERS: usize = 4;

/// fjall's own limits, on a table's sealed memtables and on the runs in its first level.
const HOLDING_MEMTABLES: usize = 4;
const HOLDING_RUNS: usize = 30;

/// A smaller table is not worth shrinking.
const SHRINK_BYTES: u64 = 1 << 20;
/// A table is shrunk only with this much room to spare.
const SPARE_BYTES: u64 = 128 << 10;
/// What a record takes in a table beyond its key and value, generously.
const RECORD_OVERHEAD_BYTES: u64 = 32;
/// A flush that has failed never ends.
const FLUSH_PATIENCE: Duration = Duration::from_secs(10);

#[derive(Clone)]
pub(super) struct Lsm {
    db: Database,
    tables: Vec<Keyspace>,
    ballast: Arc<Mutex<Ballast>>,
    synced: Arc<Mutex<Synced>>,
    /// See [`Engine::lacks_writes`](super::Engine::lacks_writes).
    pub(super) lacks_writes: bool,
}

/// For each table, the number of the last write that only the journal has on disk.
type Unflushed = [Option<SeqNo>; Table::COUNT];

struct Synced {
    count: u64,
    witness: File,
}

impl From<fjall::Error> for StoreError {
    fn from(error: fjall::Error) -> Self {
        match error {
            fjall::Error::Io(error) => Self::Io(error),
            fjall::Error::Storage(error) => error.into(),
            fjall::Error::Poisoned => Self::Halted,
            other => Self::Io(io::Error::other(other)),
        }
    }
}

impl From<lsm_tree::Error> for StoreError {
    fn from(error: lsm_tree::Error) -> Self {
        match error {
            lsm_tree::Error::Io(error) if is_from_the_disk(&error) => Self::Io(error),
            _ => Self::BadBlock,
        }
    }
}

/// Bytes that end too soon for a parser are damage. But lsm-tree reads a block with one call, which
/// the kernel ends early at a bad sector, and only the message tells that short read apart.
fn is_from_the_disk(error: &io::Error) -> bool {
    error.kind() != io::ErrorKind::UnexpectedEof || error.to_string().starts_with("read_exact(")
}

fn failed_read(error: fjall::Error) -> StoreError {
    StoreError::from(error).reading("a table file")
}

impl Lsm {
    pub(super) fn create(dir: &Path, cache_bytes: u64) -> StoreResult<Self> {
        std::fs::create_dir(dir.join(DATABASE))?;
        Self::start(dir, cache_bytes, Ballast::new(dir)?)
    }

    pub(super) fn open(dir: &Path, cache_bytes: u64, last_run: LastRun) -> StoreResult<Self> {
        Self::recover(dir, cache_bytes, last_run, None, Unflushed::default())
    }

    pub(super) fn has_halted(&self) -> bool {
        self.db.persist(PersistMode::Buffer).is_err()
    }

    /// Whether fjall keeps a writer waiting for its workers, which it does even if they have died.
    pub(super) fn is_holding_writers(&self) -> bool {
        self.tables.iter().any(|table| {
            table.sealed_memtable_count() >= HOLDING_MEMTABLES
                || table.tree.l0_run_count() >= HOLDING_RUNS
        })
    }

    /// Leaves a table as it is when its flushes have stopped.
    #[cfg(test)]
    pub(super) fn fall_behind(&self) {
        let tree = &self.table(Table::Server).tree;
        for seqno in 0..HOLDING_MEMTABLES as SeqNo {
            tree.insert("key", "value", seqno);
            tree.rotate_memtable();
        }
    }

    /// Closes fjall and opens it without the blocks that a scrub has found damaged. Fails unless it
    /// then has every write that it had before. Nothing may be written meanwhile.
    pub(super) fn reopen(
        self,
        dir: &Path,
        cache_bytes: u64,
        damaged: Damaged,
    ) -> StoreResult<Self> {
        let unflushed = Table::ALL.map(|table| self.table(table).tree.get_highest_memtable_seqno());
        drop(self);
        // Whatever has halted fjall, a sync of its own may have failed too. The witness would not
        // show that, since it knows only of our syncs.
        Self::recover(dir, cache_bytes, LastRun::Failed, Some(damaged), unflushed)
    }

    /// See [`audit`] for `scrubbed`.
    fn recover(
        dir: &Path,
        cache_bytes: u64,
        last_run: LastRun,
        scrubbed: Option<Damaged>,
        expected: Unflushed,
    ) -> StoreResult<Self> {
        let Audit { journals, damaged } = audit(dir, last_run, scrubbed)?;
        journals.prepare(last_run)?;
        damaged.iter().try_for_each(|(table, file)| quarantine::replace(dir, *table, file))?;
        let lsm = Self::start(dir, cache_bytes, Ballast::new(dir)?)?;
        // A journal loses only its end. This comes before the salvage, whose writes would hide that.
        if lsm
            .tables
            .iter()
            .zip(expected)
            .any(|(table, last)| table.tree.get_highest_seqno() < last)
        {
            return Err(StoreError::LostWrites);
        }
        let (pending, mut losses) = (quarantine::pending(dir)?, Vec::new());
        for (table, file) in &pending {
            losses.extend(Loss::of(*table, file.clone(), lsm.table(*table).clone())?);
        }
        if !losses.is_empty() {
            crate::salvage::salvage(
                &Store::on(Box::new(Mending::new(lsm.clone(), None))),
                &losses,
            )?;
        }
        pending.iter().try_for_each(|(_, file)| quarantine::close(file))?;
        Ok(lsm)
    }

    fn start(dir: &Path, cache_bytes: u64, mut ballast: Ballast) -> StoreResult<Self> {
        ballast.make_room()?;
        let db = Database::builder(dir.join(DATABASE)).cache_size(cache_bytes);
        let db = db.max_journaling_size(JOURNAL_BYTES).worker_threads(WORKERS).open()?;
        let options = || KeyspaceCreateOptions::default().max_memtable_size(MEMTABLE_BYTES);
        let tables = Table::ALL.map(|table| db.keyspace(table.name(), options));
        let tables = tables.into_iter().collect::<Result<Vec<_>, _>>()?;
        let witness =
            File::options().write(true).create(true).truncate(false).open(dir.join(WITNESS))?;
        let stored = tables[Table::Server as usize].get(SYNC_COUNT_KEY)?;
        let count = stored.and_then(|value| decode_count(&value)).unwrap_or(0);
        let lacks_writes = count < witness::read_begun(dir)?;
        let synced = Arc::new(Mutex::new(Synced { count, witness }));
        Ok(Self { db, tables, ballast: Arc::new(Mutex::new(ballast)), synced, lacks_writes })
    }

    fn table(&self, table: Table) -> &Keyspace {
        &self.tables[table as usize]
    }

    /// The table files, and what keeps compaction from deleting them.
    pub(super) fn files(&self) -> (Vec<(Table, PathBuf)>, Vec<lsm_tree::Table>) {
        let mut files = Vec::new();
        for table in Table::ALL {
            let version = self.table(table).tree.current_version();
            files.extend(
                version.iter_tables().map(|file| ((table, file.path.to_path_buf()), file.clone())),
            );
        }
        files.into_iter().unzip()
    }

    pub(super) fn view(&self) -> Snapshot {
        self.db.snapshot()
    }

    pub(super) fn get_in(
        &self,
        view: &Snapshot,
        table: Table,
        key: &[u8],
    ) -> StoreResult<Option<Value>> {
        Ok(view.get(self.table(table), key).map_err(failed_read)?.map(Value))
    }

    pub(super) fn scan_in(&self, view: &Snapshot, table: Table, range: KeyRange) -> Scan {
        pairs(view.range(self.table(table), range))
    }

    /// If fjall has halted, nothing of the batch is written.
    pub(super) fn append(&self, batch: &Batch) -> StoreResult<()> {
        self.ballast.lock().make_room()?;
        let mut writes = self.db.batch().durability(Some(PersistMode::Buffer));
        for (table, key, value) in batch {
            match value {
                Some(value) => writes.insert(self.table(*table), &key[..], &value[..]),
                None => writes.remove(self.table(*table), &key[..]),
            }
        }
        Ok(writes.commit()?)
    }

    pub(super) fn get(&self, table: Table, key: &[u8]) -> StoreResult<Option<Value>> {
        Ok(self.table(table).get(key).map_err(failed_read)?.map(Value))
    }

    pub(super) fn scan(&self, table: Table, range: KeyRange) -> Scan {
        // The table's own `range` would show later batches too.
        self.scan_in(&self.view(), table, range)
    }

    pub(super) fn sync(&self) -> StoreResult<()> {
        let mut synced = self.synced.lock();
        let count = encode_count(synced.count + 1);
        self.table(Table::Server).insert(SYNC_COUNT_KEY, &count)?;
        synced.witness.write_all_at(&count, BEGUN_AT)?;
        self.db.persist(PersistMode::SyncData)?;
        // The engine's own thread syncs the same descriptor, and may just have been the one told of
        // a failure. Any call now fails if so.
        self.db.persist(PersistMode::Buffer)?;
        synced.count += 1;
        Ok(synced.witness.write_all_at(&count, 0)?)
    }

    pub(super) fn unflushed_bytes(&self) -> u64 {
        self.db.write_buffer_size()
    }

    /// The engine drops deleted records only as new ones push them down, and a full disk gets no
    /// new ones. It can only rewrite a table whole, so what is left of one must fit beside it.
    pub(super) fn shrink(&self) -> StoreResult<()> {
        let available = || StoreResult::Ok(self.ballast.lock().measure()?.0);
        for table in &self.tables {
            // A flush frees room, since a memtable is counted as more than it takes on the disk.
            // But a flush that does not fit halts the engine.
            let unflushed = table.tree.active_memtable().size();
            let is_large = table.disk_space() > SHRINK_BYTES || unflushed > SPARE_BYTES;
            if !is_large || unflushed + SPARE_BYTES > available()? {
                continue;
            }
            flush(table)?;
            let room = available()? / 2;
            if table.disk_space() > SHRINK_BYTES
                && room > SPARE_BYTES
                && fits(table, room - SPARE_BYTES)?
            {
                table.major_compact()?;
                // The old files go at the next flush of anything.
                let server = self.table(Table::Server);
                server.insert(SYNC_COUNT_KEY, encode_count(self.synced.lock().count))?;
                flush(server)?;
            }
        }
        Ok(())
    }
}

/// Whether the records that are not deleted take no more than `bytes`.
fn fits(table: &Keyspace, mut bytes: u64) -> StoreResult<bool> {
    for item in pairs(table.iter()) {
        let (key, value) = item?;
        match bytes.checked_sub((key.len() + value.len()) as u64 + RECORD_OVERHEAD_BYTES) {
            Some(left) => bytes = left,
            None => return Ok(false),
        }
    }
    Ok(true)
}

fn flush(table: &Keyspace) -> StoreResult<()> {
    table.rotate_memtable()?;
    let deadline = Instant::now() + FLUSH_PATIENCE;
    while table.sealed_memtable_count() > 0 && Instant::now() < deadline {
        std::thread::sleep(Duration::from_millis(10));
    }
    Ok(())
}

fn pairs(items: fjall::Iter) -> Scan {
    Box::new(items.map(|item| {
        let (key, value) = item.into_inner().map_err(failed_read)?;
        Ok((Value(key), Value(value)))
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_store_that_lost_synced_changes_is_refused() {
        let (dir, older) = (tempfile::tempdir().unwrap(), tempfile::tempdir().unwrap());
        for (dir, syncs) in [(&dir, 3), (&older, 2)] {
            let store = Store::create(dir.path()).unwrap();
            for n in 0..syncs {
                store.write(vec![(Table::Names, vec![n], Some(vec![n]))]).unwrap();
                store.sync().unwrap();
            }
        }
        let store = Store::open(dir.path(), 1 << 20, LastRun::Ended).unwrap();
        assert_eq!(store.get(Table::Names, &[2]).unwrap().as_deref(), Some(&[2][..]));
        std::fs::copy(dir.path().join(WITNESS), older.path().join(WITNESS)).unwrap();
        let refused = Store::open(older.path(), 1 << 20, LastRun::Ended).err().unwrap();
        assert!(matches!(refused, StoreError::RolledBack { known: 3, found: 2 }), "{refused}");
    }

    #[test]
    fn a_quiet_table_keeps_no_old_journal_for_a_start_to_read() {
        let dir = tempfile::tempdir().unwrap();
        let lsm = Lsm::create(dir.path(), 1 << 20).unwrap();
        lsm.append(&vec![(Table::Queues, vec![0], Some(vec![0]))]).unwrap();
        // Too short for the journal to compress.
        let value = vec![0; 4000];
        for n in 0..(JOURNAL_BYTES + 2 * MEMTABLE_BYTES) / 4000 {
            lsm.append(&vec![(Table::Blobs, n.to_be_bytes().into(), Some(value.clone()))]).unwrap();
        }
        let deadline = std::time::Instant::now() + std::time::Duration::from_secs(60);
        while dir.path().join(DATABASE).join("0.jnl").exists() {
            assert!(std::time::Instant::now() < deadline, "the first journal is still there");
            std::thread::sleep(std::time::Duration::from_millis(10));
        }
        assert_eq!(lsm.db.journal_count(), 1);
    }

    #[test]
    fn a_shrink_leaves_little_unflushed() {
        let dir = tempfile::tempdir().unwrap();
        let lsm = Lsm::create(dir.path(), 1 << 20).unwrap();
        for n in 0..20_000_u32 {
            lsm.append(&vec![(Table::Names, n.to_be_bytes().into(), None)]).unwrap();
        }
        assert!(lsm.unflushed_bytes() > SPARE_BYTES);
        lsm.shrink().unwrap();
        assert!(lsm.table(Table::Names).tree.active_memtable().is_empty());
    }

    #[test]
    fn a_scan_ends_with_its_prefix() {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::create(dir.path()).unwrap();
        let keys = [vec![1, 254, 9], vec![1, 255, 0], vec![1, 255, 255], vec![2, 0, 0]];
        store
            .write(keys.iter().map(|key| (Table::Names, key.clone(), Some(vec![]))).collect())
            .unwrap();
        let found = store.scan(Table::Names, &[1, 255], &[]).map(|item| item.unwrap().0.to_vec());
        assert_eq!(found.collect::<Vec<_>>(), keys[1..3]);
    }
}
