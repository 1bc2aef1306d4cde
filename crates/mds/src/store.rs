//! Byte keys and atomic batches, on an engine: fjall, or the simulation's.

mod ballast;
mod lsm;

use std::io;
use std::ops::{Bound, Deref};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use plait_disk::{Disk, FORMAT_VERSION, Mark};

use self::lsm::{DATABASE, Lsm};
pub(crate) use self::lsm::{decode_count, rewrite_journals};

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("the disk of the metadata store is full; free some room on it")]
    Full,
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
    #[error(
        "the metadata store has format {0}, and this plait knows up to {FORMAT_VERSION}; upgrade plait"
    )]
    NewerFormat(u64),
    #[error("the metadata store has run out of ids")]
    Exhausted,
}

pub type StoreResult<T> = Result<T, StoreError>;

/// Kept apart so that records which are rewritten all the time do not churn the others.
#[derive(Clone, Copy, Debug)]
pub enum Table {
    Inodes,
    Names,
    Blobs,
    Queues,
    Server,
}

impl Table {
    pub const COUNT: usize = 5;
}

pub struct Value(fjall::Slice);

impl From<&[u8]> for Value {
    fn from(bytes: &[u8]) -> Self {
        Self(bytes.into())
    }
}

impl Deref for Value {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.0
    }
}

/// Puts and, where the value is `None`, deletes. No key may appear twice.
pub type Batch = Vec<(Table, Vec<u8>, Option<Vec<u8>>)>;

pub type KeyRange = (Bound<Vec<u8>>, Bound<Vec<u8>>);
pub type Scan = Box<dyn Iterator<Item = StoreResult<(Value, Value)>> + Send>;

pub trait Engine: Send + Sync + 'static {
    fn get(&self, table: Table, key: &[u8]) -> StoreResult<Option<Value>>;

    /// In order, as they were at the call.
    fn scan(&self, table: Table, range: KeyRange) -> Scan;

    /// Once this returns, the batch survives the death of the process. A power loss takes away
    /// only whole batches, and only the latest.
    fn write(&self, batch: Batch) -> StoreResult<()>;

    /// Makes every batch written so far survive a power loss.
    fn sync(&self) -> StoreResult<()>;

    /// All tables as they are now, for reading.
    fn snapshot(&self) -> Box<dyn Engine>;

    /// Gives the disk back what deleted records take, as far as there is room to do so.
    fn shrink(&self) -> StoreResult<()> {
        Ok(())
    }
}

pub(crate) struct Store {
    engine: Box<dyn Engine>,
    written: AtomicU64,
    /// How many of the batches written are on disk.
    durable: AtomicU64,
    /// Held through a sync.
    sync_failed: Mutex<bool>,
    /// Is marked as soon as a sync fails: the kernel says so once, and the next start must know.
    pub disk: Option<Arc<dyn Disk>>,
}

impl Store {
    pub(crate) fn create(dir: &Path) -> StoreResult<Self> {
        std::fs::create_dir(dir.join(DATABASE))?;
        Self::open(dir, 1 << 20)
    }

    pub(crate) fn open(dir: &Path, cache_bytes: u64) -> StoreResult<Self> {
        Ok(Self::on(Box::new(Lsm::open(dir, cache_bytes)?)))
    }

    pub(crate) fn on(engine: Box<dyn Engine>) -> Self {
        // What a killed server left in the page cache is not on disk yet.
        let (written, durable) = (AtomicU64::new(1), AtomicU64::new(0));
        Self { engine, written, durable, sync_failed: Mutex::new(false), disk: None }
    }

    /// The store as it is now, for reading.
    pub(crate) fn snapshot(&self) -> Self {
        Self::on(self.engine.snapshot())
    }

    pub(crate) fn get(&self, table: Table, key: &[u8]) -> StoreResult<Option<Value>> {
        self.engine.get(table, key)
    }

    /// The keys with `prefix`, from `from` on, in order.
    pub(crate) fn scan(&self, table: Table, prefix: &[u8], from: &[u8]) -> Scan {
        let end = prefix.iter().rposition(|byte| *byte < u8::MAX).map_or(Bound::Unbounded, |at| {
            Bound::Excluded([&prefix[..at], &[prefix[at] + 1]].concat())
        });
        self.engine.scan(table, (Bound::Included(from.max(prefix).to_vec()), end))
    }

    /// Once this returns, the batch survives the death of the process, but not yet a power loss.
    pub(crate) fn write(&self, batch: Batch) -> StoreResult<()> {
        if !batch.is_empty() {
            self.engine.write(batch)?;
            self.written.fetch_add(1, Ordering::SeqCst);
        }
        Ok(())
    }

    pub(crate) fn shrink(&self) -> StoreResult<()> {
        self.engine.shrink()
    }

    /// Stands for all that has been written so far.
    pub(crate) fn position(&self) -> u64 {
        self.written.load(Ordering::SeqCst)
    }

    pub(crate) fn is_durable(&self, position: u64) -> bool {
        self.durable.load(Ordering::SeqCst) >= position
    }

    /// Makes every batch written so far survive a power loss. Callers share syncs. A failure is
    /// for good: the kernel calls the pages clean, so a retry would succeed without them.
    pub(crate) fn sync(&self) -> StoreResult<()> {
        let wanted = self.position();
        let mut failed = self.sync_failed.lock();
        if self.is_durable(wanted) {
            return Ok(());
        }
        if *failed {
            return Err(io::Error::other("an earlier sync failed").into());
        }
        let batches = self.position();
        self.engine.sync().inspect_err(|_| {
            *failed = true;
            drop(self.disk.as_ref().map(|disk| disk.set_mark(Mark::Troubled)));
        })?;
        self.durable.store(batches, Ordering::SeqCst);
        Ok(())
    }
}
