//! Byte keys and atomic batches. The only module that knows the storage engine.

use std::fs::File;
use std::io;
use std::ops::{Bound, Deref};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};

use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};
use parking_lot::Mutex;
use plait_proto::codec::checksum;

const DATABASE: &str = "db";
/// Holds the number of the last sync, outside the engine: one whose journal is damaged can open
/// without complaint, minus everything after the damage.
const WITNESS: &str = "synced";
const SYNC_COUNT_KEY: &[u8] = b"\0syncs";

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the metadata store failed: {0}; check its disk")]
    Engine(#[from] fjall::Error),
    #[error("the metadata store failed: {0}; check its disk")]
    Io(#[from] io::Error),
    #[error("the metadata store has lost its `{DATABASE}` directory; restore it")]
    Missing,
    #[error(
        "the metadata store has lost synced changes: it reached sync {known} and now ends at \
         {found}; check its disk, and restore it"
    )]
    RolledBack { known: u64, found: u64 },
    #[error("the record {0} is damaged; check the disk, and restore the metadata store")]
    Damaged(String),
    #[error("the record {0} has version {1}, which is newer than this plait; upgrade plait")]
    TooNew(String, u8),
    #[error("the metadata store has run out of ids")]
    Exhausted,
}

pub(crate) type StoreResult<T> = Result<T, StoreError>;

/// Kept apart so that records which are rewritten all the time do not churn the others.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Table {
    Inodes,
    Names,
    Blobs,
    Queues,
    Server,
}

const TABLES: [&str; 5] = ["inodes", "names", "blobs", "queues", "server"];

pub(crate) struct Value(fjall::Slice);

impl Deref for Value {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Puts and, where the value is `None`, deletes. No key may appear twice.
pub(crate) type Batch = Vec<(Table, Vec<u8>, Option<Vec<u8>>)>;

pub(crate) struct Store {
    db: Database,
    tables: Vec<Keyspace>,
    written: AtomicU64,
    /// How many of the batches written are on disk.
    durable: AtomicU64,
    synced: Mutex<Synced>,
}

struct Synced {
    count: u64,
    witness: File,
}

impl Store {
    pub(crate) fn create(dir: &Path) -> StoreResult<Self> {
        std::fs::create_dir(dir.join(DATABASE))?;
        Self::open(dir, 1 << 20)
    }

    pub(crate) fn open(dir: &Path, cache_bytes: u64) -> StoreResult<Self> {
        if !dir.join(DATABASE).is_dir() {
            return Err(StoreError::Missing);
        }
        let db = Database::builder(dir.join(DATABASE)).cache_size(cache_bytes).open()?;
        let tables = TABLES.map(|name| db.keyspace(name, KeyspaceCreateOptions::default));
        let tables = tables.into_iter().collect::<Result<Vec<_>, _>>()?;

        let mut options = File::options();
        let witness = options.read(true).write(true).create(true).open(dir.join(WITNESS))?;
        let mut bytes = [0; 13];
        let length = witness.read_at(&mut bytes, 0)?;
        // The witness is not synced itself, so a power loss may leave it torn.
        let known = decode_count(&bytes[..length]).unwrap_or(0);
        let stored = tables[Table::Server as usize].get(SYNC_COUNT_KEY)?;
        let found = stored.and_then(|value| decode_count(&value)).unwrap_or(0);
        if found < known {
            return Err(StoreError::RolledBack { known, found });
        }
        let synced = Mutex::new(Synced { count: found, witness });
        // What a killed server left in the page cache is not on disk yet.
        Ok(Self { db, tables, written: AtomicU64::new(1), durable: AtomicU64::new(0), synced })
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> StoreResult<Option<Value>> {
        Ok(self.tables[table as usize].get(key)?.map(Value))
    }

    /// The keys with `prefix`, from `from` on, in order.
    pub(crate) fn scan(
        &self,
        table: Table,
        prefix: &[u8],
        from: &[u8],
    ) -> impl Iterator<Item = StoreResult<(Value, Value)>> + use<> {
        let end = prefix.iter().rposition(|byte| *byte < u8::MAX).map_or(Bound::Unbounded, |at| {
            Bound::Excluded([&prefix[..at], &[prefix[at] + 1]].concat())
        });
        let range = (Bound::Included(from.max(prefix).to_vec()), end);
        self.tables[table as usize].range(range).map(|item| {
            let (key, value) = item.into_inner()?;
            Ok((Value(key), Value(value)))
        })
    }

    /// Once this returns, the batch survives the death of the process, but not yet a power loss.
    pub(crate) fn write(&self, batch: Batch) -> StoreResult<()> {
        if batch.is_empty() {
            return Ok(());
        }
        let mut writes = self.db.batch().durability(Some(PersistMode::Buffer));
        for (table, key, value) in batch {
            match value {
                Some(value) => writes.insert(&self.tables[table as usize], key, value),
                None => writes.remove(&self.tables[table as usize], key),
            }
        }
        writes.commit()?;
        self.written.fetch_add(1, Ordering::SeqCst);
        Ok(())
    }

    /// Stands for all that has been written so far.
    pub(crate) fn position(&self) -> u64 {
        self.written.load(Ordering::SeqCst)
    }

    pub(crate) fn is_durable(&self, position: u64) -> bool {
        self.durable.load(Ordering::SeqCst) >= position
    }

    /// Makes every batch written so far survive a power loss. Callers share syncs. After a
    /// failure the engine refuses all writes, so a retry cannot turn into a success.
    pub(crate) fn sync(&self) -> StoreResult<()> {
        let wanted = self.position();
        let mut synced = self.synced.lock();
        if self.is_durable(wanted) {
            return Ok(());
        }
        let batches = self.position();
        let count = encode_count(synced.count + 1);
        self.tables[Table::Server as usize].insert(SYNC_COUNT_KEY, &count)?;
        self.db.persist(PersistMode::SyncData)?;
        self.durable.store(batches, Ordering::SeqCst);
        synced.count += 1;
        Ok(synced.witness.write_all_at(&count, 0)?)
    }
}

/// A version, the count and a checksum.
fn encode_count(count: u64) -> Vec<u8> {
    let body = [&[1][..], &count.to_le_bytes()].concat();
    [&body[..], &checksum([&body]).to_le_bytes()].concat()
}

fn decode_count(bytes: &[u8]) -> Option<u64> {
    let count = u64::from_le_bytes(*bytes.get(1..)?.first_chunk()?);
    (encode_count(count) == bytes).then_some(count)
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
        let store = Store::open(dir.path(), 1 << 20).unwrap();
        assert_eq!(store.get(Table::Names, &[2]).unwrap().as_deref(), Some(&[2][..]));
        std::fs::copy(dir.path().join(WITNESS), older.path().join(WITNESS)).unwrap();
        let refused = Store::open(older.path(), 1 << 20).err().unwrap();
        assert!(matches!(refused, StoreError::RolledBack { known: 3, found: 2 }), "{refused}");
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
