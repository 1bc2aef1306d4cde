//! The engine of a real store: fjall, opened anew whenever it has met a damaged block or halted.
//!
//! fjall cannot read past such a block, and takes no more writes once a compaction has met one. So
//! the call that finds out has the damaged files [replaced](super::quarantine), and is then made
//! again. Other calls wait meanwhile.
//!
//! A block that the disk cannot read may be sound, so a read that meets one only fails. A compaction
//! halts fjall there too, and the scrub that follows [decides](super::rescue) whether it is lost.

use std::ops::Bound;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::audit::scrub;
use super::lsm::Lsm;
use super::sst::Depth;
use super::{Batch, Engine, KeyRange, Scan, StoreError, StoreResult, Table, Value};
use crate::state::ReadMostly;

/// How many halts in a row are got over without a known cause. Each stops all changes for a scrub, so
/// a disk that keeps causing them is better left.
const MAX_HALTS: u32 = 3;
/// A halt that comes this long after the last begins a new row.
const HALT_MEMORY: Duration = Duration::from_secs(3600);

#[derive(Clone)]
pub(super) struct Mending(Arc<Shared>);

struct Shared {
    /// The directory and the bytes of cache to open it with; `None` if it must stay as it is.
    again: Option<(PathBuf, u64)>,
    /// `None` if it could not be opened again.
    lsm: ReadMostly<Option<Lsm>>,
    /// Rises when fjall is closed, which voids its snapshots and scans.
    opening: AtomicU64,
    /// Held through a scrub.
    history: Mutex<History>,
    /// A write or a sync has failed, and may have taken effect in part.
    write_failed: AtomicBool,
    /// See [`Engine::begin_serving`].
    is_serving: AtomicBool,
    /// Why fjall stays halted or closed. Every call that it refuses gives this reason, because any
    /// of them may be the one that stops the server.
    given_up: OnceLock<Arc<StoreError>>,
}

#[derive(Default)]
struct History {
    scrub_failed: bool,
    /// The halts in a row that no damage explains, and when the last was.
    halts: u32,
    last_halt: Option<Instant>,
}

impl History {
    fn count_halt(&mut self, now: Instant) -> StoreResult<()> {
        let is_in_a_row = self.last_halt.replace(now).is_some_and(|last| now - last < HALT_MEMORY);
        self.halts = if is_in_a_row { self.halts + 1 } else { 1 };
        if self.halts > MAX_HALTS { Err(StoreError::KeepsHalting(MAX_HALTS)) } else { Ok(()) }
    }
}

/// Why the table files are checked.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Occasion {
    /// A call has met a damaged block. Any number of further calls may meet it too.
    BadBlock,
    /// fjall takes no more writes.
    Halt,
    /// An administrator has asked.
    Demand,
}

impl Mending {
    pub(super) fn new(lsm: Lsm, again: Option<(&Path, u64)>) -> Self {
        let again = again.map(|(dir, cache_bytes)| (dir.to_owned(), cache_bytes));
        let lsm = ReadMostly::new(Some(lsm));
        let (opening, history, write_failed, is_serving, given_up) = Default::default();
        Self(Arc::new(Shared { again, lsm, opening, history, write_failed, is_serving, given_up }))
    }

    fn opening(&self) -> u64 {
        self.0.opening.load(SeqCst)
    }

    /// Also says which opening has answered.
    fn once<T>(&self, call: impl FnOnce(&Lsm) -> StoreResult<T>) -> (u64, StoreResult<T>) {
        let lsm = self.0.lsm.read();
        let result = lsm.as_ref().ok_or(StoreError::Halted).and_then(call);
        (self.opening(), result.map_err(|error| self.explain(error)))
    }

    fn explain(&self, error: StoreError) -> StoreError {
        match (error, self.0.given_up.get()) {
            (StoreError::Halted, Some(cause)) => StoreError::GivenUp(cause.clone()),
            (error, _) => error,
        }
    }

    fn give_up(&self, cause: StoreError) -> StoreError {
        StoreError::GivenUp(self.0.given_up.get_or_init(|| cause.into()).clone())
    }

    fn call<T>(&self, call: impl Fn(&Lsm) -> StoreResult<T>) -> StoreResult<T> {
        // An opening compacts at once, so it can halt before the call has been made again.
        for _ in 0..=MAX_HALTS {
            match self.once(&call) {
                (opening, Err(error)) if self.recovers(opening, &error) => {}
                (_, result) => return result.map_err(|error| self.explain(error)),
            }
        }
        self.once(&call).1
    }

    /// As [`call`](Self::call), for one that writes to the journal.
    fn change(&self, change: impl Fn(&Lsm) -> StoreResult<()>) -> StoreResult<()> {
        self.call(|lsm| {
            let result = change(lsm);
            if let Err(StoreError::Io(_)) = result {
                self.0.write_failed.store(true, SeqCst);
            }
            result
        })
    }

    /// Whether a call that has failed like this is worth making again.
    fn recovers(&self, opening: u64, error: &StoreError) -> bool {
        let occasion = match error {
            StoreError::BadBlock => Occasion::BadBlock,
            StoreError::Unreadable { .. } if !self.0.is_serving.load(SeqCst) => Occasion::BadBlock,
            StoreError::Halted => Occasion::Halt,
            _ => return false,
        };
        drop(self.mend(opening, occasion).inspect_err(|error| tracing::error!("{error}")));
        self.opening() != opening
    }

    /// Checks every block, replaces the files that have damaged ones, and ends a halt.
    fn mend(&self, opening: u64, occasion: Occasion) -> StoreResult<()> {
        let mut history = self.0.history.lock();
        if history.scrub_failed && occasion == Occasion::BadBlock {
            // The scrub would read the whole store, only to fail in the same way.
            return Ok(());
        }
        let again = self.0.again.as_ref().filter(|_| self.opening() == opening);
        let Some((dir, cache_bytes)) = again else { return Ok(()) };
        if self.0.given_up.get().is_some() || self.0.write_failed.load(SeqCst) {
            return Err(self.explain(StoreError::Halted));
        }
        let (files, pinned) = self.once(|lsm| Ok(lsm.files())).1?;
        let damaged = scrub(dir, &files, Depth::Whole);
        drop(pinned);
        history.scrub_failed = damaged.is_err();
        let damaged = damaged.map_err(|error| match (occasion, error) {
            // The next opening would halt at the same block, and without compactions it stalls.
            (Occasion::Halt, StoreError::Unreadable { what, cause }) => {
                self.give_up(StoreError::Stuck { what, cause })
            }
            (Occasion::Halt, error) => self.give_up(error),
            (_, error) => error,
        })?;
        if damaged.is_empty() {
            if occasion != Occasion::Halt {
                return Ok(());
            }
            history.count_halt(Instant::now()).map_err(|error| self.give_up(error))?;
        }
        let has_halted = |lsm: &Lsm| occasion == Occasion::Halt || lsm.has_halted();
        if self.once(|lsm| Ok(lsm.is_holding_writers() && has_halted(lsm))).1? {
            // That writer would keep the lock below from us for ever.
            return Err(self.give_up(StoreError::Halted));
        }
        let mut lsm = self.0.lsm.write();
        // The write that has halted fjall may have ended only now.
        let old = lsm.take_if(|_| !self.0.write_failed.load(SeqCst)).ok_or(StoreError::Halted)?;
        self.0.opening.fetch_add(1, SeqCst);
        *lsm = Some(old.reopen(dir, *cache_bytes, damaged).map_err(|error| self.give_up(error))?);
        tracing::warn!("the metadata store has been opened anew after an error; check its disk");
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
        self.change(|lsm| lsm.append(&batch))
    }

    fn sync(&self) -> StoreResult<()> {
        self.change(Lsm::sync)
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

    fn begin_serving(&self) {
        self.0.is_serving.store(true, SeqCst);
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

#[cfg(test)]
mod tests {
    use super::*;

    fn engine(dir: &Path) -> Mending {
        Mending::new(Lsm::create(dir, 1 << 20).unwrap(), Some((dir, 1 << 20)))
    }

    #[test]
    fn a_store_that_keeps_halting_is_given_up() {
        let dir = tempfile::tempdir().unwrap();
        let engine = engine(dir.path());
        let error = engine.change(|_| Err(StoreError::Halted)).unwrap_err();
        assert_eq!(error.to_string(), StoreError::KeepsHalting(MAX_HALTS).to_string());
        assert_eq!(engine.opening(), u64::from(MAX_HALTS));
    }

    #[test]
    fn a_halt_that_may_have_caught_a_writer_is_for_good() {
        let dir = tempfile::tempdir().unwrap();
        let engine = engine(dir.path());
        engine.0.lsm.read().iter().for_each(Lsm::fall_behind);
        assert!(matches!(engine.mend(0, Occasion::Halt), Err(StoreError::GivenUp(_))));
        assert_eq!(engine.opening(), 0);
    }

    #[test]
    fn halts_that_are_far_apart_do_not_add_up() {
        let (mut history, start) = (History::default(), Instant::now());
        (0..2 * MAX_HALTS).for_each(|n| history.count_halt(start + HALT_MEMORY * n).unwrap());
    }

    #[test]
    fn a_halt_after_a_failed_write_is_for_good() {
        let dir = tempfile::tempdir().unwrap();
        let engine = engine(dir.path());
        engine.change(|_| Err(std::io::Error::other("a write failed").into())).unwrap_err();
        assert!(matches!(engine.change(|_| Err(StoreError::Halted)), Err(StoreError::Halted)));
        assert_eq!(engine.opening(), 0);
    }
}
