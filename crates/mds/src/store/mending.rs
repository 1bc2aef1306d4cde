//! The engine of a real store: fjall, opened anew whenever it has met a damaged block.
//!
//! fjall cannot read past such a block, and takes no more writes once a compaction has met one. So
//! the call that finds out has the damaged files [replaced](super::quarantine), and is then made
//! again. Other calls wait meanwhile.
//!
//! A block that the disk cannot read is never replaced, because it may be sound.

use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use parking_lot::Mutex;

use super::audit::scrub;
use super::lsm::Lsm;
use super::sst::Depth;
use super::{Batch, Engine, KeyRange, LastRun, Scan, StoreError, StoreResult, Table, Value};
use crate::state::ReadMostly;

#[derive(Clone)]
pub(super) struct Mending(Arc<Shared>);

struct Shared {
    /// The directory and the bytes of cache to open it with; `None` if it must stay as it is.
    again: Option<(PathBuf, u64)>,
    /// `None` if it could not be opened again.
    lsm: ReadMostly<Option<Lsm>>,
    /// Rises when fjall is closed, which voids its snapshots and scans.
    opening: AtomicU64,
    /// Held through a scrub, and says whether the last one failed.
    scrub_failed: Mutex<bool>,
}

/// Why the table files are checked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// A call has met a damaged block. Any number of further calls may meet it too.
    BadBlock,
    /// fjall has halted, or an administrator has asked.
    Demand,
}

impl Mending {
    pub(super) fn new(lsm: Lsm, again: Option<(&Path, u64)>) -> Self {
        let again = again.map(|(dir, cache_bytes)| (dir.to_owned(), cache_bytes));
        let lsm = ReadMostly::new(Some(lsm));
        Self(Arc::new(Shared { again, lsm, opening: 0.into(), scrub_failed: Mutex::new(false) }))
    }

    fn opening(&self) -> u64 {
        self.0.opening.load(SeqCst)
    }

    /// Also says which opening has answered.
    fn once<T>(&self, call: impl FnOnce(&Lsm) -> StoreResult<T>) -> (u64, StoreResult<T>) {
        let lsm = self.0.lsm.read();
        (self.opening(), lsm.as_ref().ok_or(StoreError::Halted).and_then(call))
    }

    fn call<T>(&self, call: impl Fn(&Lsm) -> StoreResult<T>) -> StoreResult<T> {
        match self.once(&call) {
            (opening, Err(error)) if self.recovers(opening, &error) => self.once(&call).1,
            (_, result) => result,
        }
    }

    /// Whether a call that has failed like this is worth making again.
    fn recovers(&self, opening: u64, error: &StoreError) -> bool {
        let occasion = match error {
            StoreError::BadBlock => Occasion::BadBlock,
            StoreError::Halted => Occasion::Demand,
            _ => return false,
        };
        drop(self.mend(opening, occasion).inspect_err(|error| tracing::error!("{error}")));
        self.opening() != opening
    }

    /// Checks every block, and replaces the files that have damaged ones.
    fn mend(&self, opening: u64, occasion: Occasion) -> StoreResult<()> {
        let mut scrub_failed = self.0.scrub_failed.lock();
        if *scrub_failed && occasion == Occasion::BadBlock {
            // The scrub would read the whole store, only to fail in the same way.
            return Ok(());
        }
        let again = self.0.again.as_ref().filter(|_| self.opening() == opening);
        let Some((dir, cache_bytes)) = again else { return Ok(()) };
        let (files, pinned) = self.once(|lsm| Ok(lsm.files())).1?;
        let damaged = scrub(&files, Depth::Whole);
        drop(pinned);
        *scrub_failed = damaged.is_err();
        let damaged = damaged?;
        if damaged.is_empty() {
            return Ok(());
        }
        let mut lsm = self.0.lsm.write();
        self.0.opening.fetch_add(1, SeqCst);
        *lsm = None;
        // Whatever has halted fjall, a sync of its own may have failed too.
        *lsm = Some(Lsm::open(dir, *cache_bytes, LastRun::Failed, Some(damaged))?);
        Ok(())
    }

    fn view(&self) -> View {
        let (opening, snapshot) = self.once(|lsm| Ok(lsm.view()));
        View { engine: self.clone(), opening, snapshot: snapshot.ok() }
    }
}

impl Engine for Mending {
    fn get(&self, table: Table, key: &[u8]) -> StoreResult<Option<Value>> {
        self.call(|lsm| lsm.get(table, key))
    }

    fn scan(&self, table: Table, range: KeyRange) -> Scan {
        let (opening, items) = self.once(|lsm| Ok(lsm.scan(table, range.clone())));
        Box::new(Cursor::new(self, opening, items, Some((table, range))))
    }

    fn write(&self, batch: Batch) -> StoreResult<()> {
        self.call(|lsm| lsm.append(&batch))
    }

    fn sync(&self) -> StoreResult<()> {
        self.call(Lsm::sync)
    }

    fn snapshot(&self) -> Box<dyn Engine> {
        Box::new(self.view())
    }

    fn shrink(&self) -> StoreResult<()> {
        self.call(Lsm::shrink)
    }

    fn unflushed_bytes(&self) -> u64 {
        self.once(|lsm| Ok(lsm.unflushed_bytes())).1.unwrap_or(0)
    }

    fn lacks_writes(&self) -> bool {
        self.once(|lsm| Ok(lsm.lacks_writes)).1.unwrap_or(true)
    }

    fn scrub(&self) -> StoreResult<()> {
        self.mend(self.opening(), Occasion::Demand)
    }
}

/// A snapshot. Its calls fail once fjall has been opened anew.
#[derive(Clone)]
struct View {
    engine: Mending,
    opening: u64,
    snapshot: Option<fjall::Snapshot>,
}

impl View {
    fn call<T>(
        &self,
        call: impl FnOnce(&Lsm, &fjall::Snapshot) -> StoreResult<T>,
    ) -> StoreResult<T> {
        let (_, result) = self.engine.once(|lsm| {
            let current = self.snapshot.as_ref().filter(|_| self.engine.opening() == self.opening);
            call(lsm, current.ok_or(StoreError::BadBlock)?)
        });
        result.inspect_err(|error| _ = self.engine.recovers(self.opening, error))
    }
}

impl Engine for View {
    fn get(&self, table: Table, key: &[u8]) -> StoreResult<Option<Value>> {
        self.call(|lsm, snapshot| lsm.get_in(snapshot, table, key))
    }

    fn scan(&self, table: Table, range: KeyRange) -> Scan {
        let items = self.call(|lsm, snapshot| Ok(lsm.scan_in(snapshot, table, range)));
        Box::new(Cursor::new(&self.engine, self.opening, items, None))
    }

    fn write(&self, _: Batch) -> StoreResult<()> {
        Err(std::io::Error::from(std::io::ErrorKind::ReadOnlyFilesystem).into())
    }

    fn sync(&self) -> StoreResult<()> {
        Ok(())
    }

    fn snapshot(&self) -> Box<dyn Engine> {
        Box::new(self.clone())
    }
}

/// A scan that ends with its first error.
struct Cursor {
    engine: Mending,
    opening: u64,
    items: Option<Scan>,
    /// What was asked for, unless that was of a snapshot. It goes on in the next opening.
    wanted: Option<(Table, KeyRange)>,
    last: Option<Value>,
}

impl Cursor {
    fn new(
        engine: &Mending,
        opening: u64,
        items: StoreResult<Scan>,
        wanted: Option<(Table, KeyRange)>,
    ) -> Self {
        let items = items.unwrap_or_else(|error| Box::new(std::iter::once(Err(error))));
        Self { engine: engine.clone(), opening, items: Some(items), wanted, last: None }
    }

    fn is_void(&self) -> bool {
        self.engine.opening() != self.opening
    }

    fn close(&mut self) {
        let items = self.items.take();
        if self.is_void() {
            // Dropping it deletes the files that its opening was done with, and the next opening
            // may have given their names to new ones.
            std::mem::forget(items);
        }
    }
}

impl Iterator for Cursor {
    type Item = StoreResult<(Value, Value)>;

    fn next(&mut self) -> Option<Self::Item> {
        let error = match self.items.as_mut()?.next() {
            _ if self.is_void() => StoreError::BadBlock,
            Some(Err(error)) => error,
            Some(Ok((key, value))) => {
                self.last = Some(Value(key.0.clone()));
                return Some(Ok((key, value)));
            }
            None => return None,
        };
        self.close();
        let recovered = self.engine.recovers(self.opening, &error);
        let Some((table, (from, to))) = self.wanted.take().filter(|_| recovered) else {
            return Some(Err(error));
        };
        let from = self.last.take().map_or(from, |key| Bound::Excluded(key.to_vec()));
        let (opening, items) = self.engine.once(|lsm| Ok(lsm.scan(table, (from, to))));
        *self = Self::new(&self.engine, opening, items, None);
        self.next()
    }
}

impl Drop for Cursor {
    fn drop(&mut self) {
        self.close();
    }
}
