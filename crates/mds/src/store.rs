//! Byte keys and atomic batches, on an engine: fjall, or the simulation's.

mod audit;
mod ballast;
mod journal;
mod loss;
mod lsm;
mod mending;
mod quarantine;
mod rescue;
mod sst;
#[cfg(test)]
mod tests;
mod witness;

use std::io;
use std::ops::{Bound, Deref};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use plait_disk::{Disk, FORMAT_VERSION, Mark};

pub(crate) use self::loss::Loss;
use self::lsm::Lsm;
use self::mending::Mending;
pub(crate) use self::witness::decode_count;

const DATABASE: &str = "db";
const NEW_CACHE_BYTES: u64 = 1 << 20;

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
    #[error(
        "the metadata store cannot be served: {} {cause}; check its disk, and restore it",
        file.display()
    )]
    Unsound { file: PathBuf, cause: String },
    #[error("a read of the metadata store met a damaged block; check its disk, and try again")]
    BadBlock,
    /// The next read may succeed, so this is no evidence against any record.
    #[error(
        "the disk cannot read {what} of the metadata store: {cause}; check it, and run `plait fsck`"
    )]
    Unreadable { what: String, cause: io::Error },
    #[error("the metadata store failed, and takes no more changes; check its disk")]
    Halted,
    #[error(
        "the metadata store has halted, and the disk cannot read {what}: {cause}; if a restart \
         does not help, copy the store to a sound disk with zeros for what cannot be read, as \
         `ddrescue` does, and run `plait fsck`"
    )]
    Stuck { what: String, cause: io::Error },
    #[error(
        "the metadata store has halted again after {0} reopenings; check its disk and the errors \
         above, and copy the store to a sound disk if they recur"
    )]
    KeepsHalting(u32),
    #[error(
        "the disk of the metadata store has lost changes that were not synced yet; check it, and \
         start the MDS again"
    )]
    LostWrites,
    /// Why it could not be opened anew. Whatever the cause is, the store is past use.
    #[error("{0}")]
    GivenUp(Arc<StoreError>),
    #[error("the record {0} is damaged; check the disk, and run `plait fsck`")]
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

impl StoreError {
    /// Whether it is about some records only, so that the store can go on being used.
    pub(crate) fn is_damage(&self) -> bool {
        matches!(self, Self::Damaged(_) | Self::TooNew(..) | Self::BadBlock)
    }

    /// For an error of a call that has only read `what`. Unlike a failed write, such a call leaves
    /// the store as it was.
    fn reading(self, what: impl std::fmt::Display) -> Self {
        match self {
            Self::Io(cause) => Self::Unreadable { what: what.to_string(), cause },
            other => other,
        }
    }
}

pub type StoreResult<T> = Result<T, StoreError>;

fn unsound(file: &Path, cause: impl Into<String>) -> StoreError {
    StoreError::Unsound { file: file.to_owned(), cause: cause.into() }
}

/// How the last server of a store ended, which decides what the end of its journal may look like.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum LastRun {
    /// It stopped, or its machine did. Only what it had synced is sure to be there.
    Ended,
    /// All that it had written is in the kernel's cache, if not on disk.
    Killed,
    /// Its disk failed a write.
    Failed,
}

/// Kept apart so that records which are rewritten all the time do not churn the others.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Table {
    Inodes,
    Names,
    Blobs,
    Queues,
    Server,
}

impl Table {
    pub const COUNT: usize = 5;
    const ALL: [Self; Self::COUNT] =
        [Self::Inodes, Self::Names, Self::Blobs, Self::Queues, Self::Server];

    fn name(self) -> &'static str {
        ["inodes", "names", "blobs", "queues", "server"][self as usize]
    }

    /// fjall numbers its keyspaces from 1, as they are made.
    fn keyspace(self) -> u64 {
        self as u64 + 1
    }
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

    /// Whether it has opened without some batches that the last server had begun to sync.
    fn lacks_writes(&self) -> bool {
        false
    }

    /// The bytes that it has taken in, and will write to its disk once more.
    fn unflushed_bytes(&self) -> u64 {
        0
    }

    /// Gives the disk back what deleted records take, as far as there is room to do so.
    fn shrink(&self) -> StoreResult<()> {
        Ok(())
    }

    /// Reads all that is on disk, and turns damaged blocks into lost records. That voids snapshots.
    fn scrub(&self) -> StoreResult<()> {
        Ok(())
    }

    /// Until this call, a read that the disk fails leads to a scrub, or no start could succeed.
    fn begin_serving(&self) {}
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
        let lsm = Lsm::create(dir, NEW_CACHE_BYTES)?;
        Ok(Self::on(Box::new(Mending::new(lsm, Some((dir, NEW_CACHE_BYTES))))))
    }

    /// A store that is refused is left as it was.
    pub(crate) fn open(dir: &Path, cache_bytes: u64, last_run: LastRun) -> StoreResult<Self> {
        let lsm = Lsm::open(dir, cache_bytes, last_run)?;
        Ok(Self::on(Box::new(Mending::new(lsm, Some((dir, cache_bytes))))))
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

    pub(crate) fn lacks_writes(&self) -> bool {
        self.engine.lacks_writes()
    }

    pub(crate) fn unflushed_bytes(&self) -> u64 {
        self.engine.unflushed_bytes()
    }

    pub(crate) fn shrink(&self) -> StoreResult<()> {
        self.engine.shrink()
    }

    pub(crate) fn scrub(&self) -> StoreResult<()> {
        self.engine.scrub()
    }

    pub(crate) fn begin_serving(&self) {
        self.engine.begin_serving();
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
