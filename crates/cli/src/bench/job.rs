//! What one client does: make its files, run the workload on them, check them and remove them.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use plait_proto::INLINE_BYTES;

use super::access::{Cache, Dir, File, Mode};
use super::histogram::{Histogram, Recorder};
use super::pattern::{Aligned, Pattern};
use super::plan::{Plan, Workload};
use super::progress::Meter;
use crate::halt::Halt;

/// Files are laid out and read back in pieces of about this size.
const PIECE_BYTES: u64 = 1 << 20;

/// What one lane did. A client has `depth` lanes, each with one operation in flight.
#[derive(Default)]
pub(super) struct Tally {
    pub(super) latencies: Histogram,
    pub(super) writes: u64,
    /// From the common start to its end.
    pub(super) elapsed: Duration,
}

/// What the measured operations are on.
pub(super) enum Subject {
    File(File),
    Dir(Dir),
}

pub(super) struct Job {
    plan: Plan,
    /// Of its file, or of the directory of its files.
    name: String,
    /// Among the clients of all ranks.
    pub(super) client: u64,
    halt: Halt,
    seed: u64,
    /// What is written when nothing will be checked.
    filler: Bytes,
    /// The next block or file for a lane to take.
    next: AtomicU64,
    /// The blocks or files below this may exist.
    made: AtomicU64,
    running_lanes: AtomicU64,
    /// How often each block has been overwritten, with `--verify`.
    versions: Mutex<HashMap<u64, u64>>,
}

impl Job {
    pub(super) fn new(plan: Plan, round: usize, client: u64, halt: Halt, filler: Bytes) -> Self {
        let name = match plan.workload {
            Workload::Shared => format!("{round}.shared"),
            _ => format!("{round}.{client}"),
        };
        Self {
            plan,
            name,
            client,
            halt,
            seed: fastrand::u64(..),
            filler,
            next: AtomicU64::new(0),
            made: AtomicU64::new(0),
            running_lanes: AtomicU64::new(plan.depth),
            versions: Mutex::default(),
        }
    }

    fn owns_name(&self) -> bool {
        self.plan.workload != Workload::Shared || self.client == 0
    }

    /// Lets the lanes of the next phase start from the first block or file.
    pub(super) fn rewind(&self) {
        self.next.store(0, Relaxed);
    }

    /// Whoever takes a number finishes it or fails the run, so `made` has no gaps.
    fn take(&self, end: u64) -> Option<u64> {
        self.next.fetch_update(Relaxed, Relaxed, |next| (next < end).then(|| next + 1)).ok()
    }

    fn take_new(&self) -> Option<u64> {
        self.take(self.plan.share).inspect(|n| _ = self.made.fetch_max(n + 1, Relaxed))
    }

    fn take_made(&self) -> Option<u64> {
        self.take(self.made.load(Relaxed))
    }

    fn versions(&self) -> MutexGuard<'_, HashMap<u64, u64>> {
        self.versions.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn pattern(&self, n: u64) -> Pattern {
        Pattern::new(self.seed, self.client, n, self.versions().get(&n).copied().unwrap_or(0))
    }

    fn contents(&self, blocks: Range<u64>) -> Bytes {
        let block_bytes = self.plan.block_bytes as usize;
        Aligned::filled((blocks.end - blocks.start) as usize * block_bytes, |bytes| {
            let pieces = bytes.chunks_mut(block_bytes).zip(blocks);
            pieces.for_each(|(block, n)| self.pattern(n).fill(block));
        })
    }

    fn block(&self, n: u64) -> Bytes {
        let checked = self.plan.verify && self.plan.workload.moves_data();
        if checked { self.contents(n..n + 1) } else { self.filler.clone() }
    }

    /// Checks blocks that were read from the `first` on.
    fn check(&self, first: u64, bytes: &[u8]) -> Result<()> {
        for (block, n) in bytes.chunks(self.plan.block_bytes as usize).zip(first..) {
            let Some(at) = self.pattern(n).mismatch(block) else { continue };
            let (name, offset) = match self.plan.workload.counts_files() {
                true => (format!("{}/{n}", self.name), 0),
                false => (self.name.clone(), self.plan.offset(self.client, n)),
            };
            bail!("wrong data at byte {} of the file {name}", offset + at as u64);
        }
        Ok(())
    }

    /// Runs of neighbouring blocks that cover the first `count`.
    fn pieces(&self, count: u64) -> impl Iterator<Item = Range<u64>> + use<> {
        let apart = self.plan.workload == Workload::Shared;
        let step = if apart { 1 } else { (PIECE_BYTES / self.plan.block_bytes).max(1) };
        (0..count).step_by(step as usize).map(move |start| start..count.min(start + step))
    }

    /// Makes its file or its directory, and writes what is to be read or overwritten.
    pub(super) async fn lay_out(&self, top: &Dir, mut meter: Meter) -> Result<()> {
        let Plan { workload, share, block_bytes, .. } = self.plan;
        if workload.counts_files() {
            return top.make_dir(&self.name).await;
        }
        if !self.owns_name() {
            return Ok(());
        }
        // Past the cache, so that `read` finds nothing there.
        let file = top.open(&self.name, Mode::Create, Cache::Bypass).await?;
        if workload.is_random() || workload == Workload::Read {
            // A small file would stay in the MDS, and no request would reach an object server.
            let least = if workload.is_random() { INLINE_BYTES / block_bytes + 1 } else { 0 };
            for piece in self.pieces(share.max(least)).take_while(|_| !self.halt.is_set()) {
                file.write(piece.start * block_bytes, self.contents(piece.clone())).await?;
                meter.add(piece.end - piece.start, Instant::now());
            }
            file.sync().await?;
            self.made.store(share, Relaxed);
        }
        file.close().await
    }

    /// One lane's part in making the files for `stat`.
    pub(super) async fn populate(&self, top: &Dir, mut meter: Meter) -> Result<()> {
        let (dir, start) = (top.enter(&self.name).await?, Instant::now());
        while let Some(n) = self.take_new() {
            self.make_file(&dir, n, Bytes::new()).await?;
            meter.add(1, Instant::now());
            if self.is_over(start.elapsed()) {
                break;
            }
        }
        Ok(())
    }

    pub(super) async fn open(&self, top: &Dir) -> Result<Subject> {
        let workload = self.plan.workload;
        if workload.counts_files() {
            return Ok(Subject::Dir(top.enter(&self.name).await?));
        }
        let mode = if workload.only_reads() { Mode::Read } else { Mode::Write };
        let cache = if workload.is_random() { Cache::Bypass } else { Cache::Use };
        Ok(Subject::File(top.open(&self.name, mode, cache).await?))
    }

    fn is_over(&self, elapsed: Duration) -> bool {
        self.halt.is_set() || self.plan.runtime.is_some_and(|runtime| elapsed >= runtime)
    }

    async fn make_file(&self, dir: &Dir, n: u64, data: Bytes) -> Result<()> {
        let file = dir.open(&n.to_string(), Mode::Create, Cache::Use).await?;
        if !data.is_empty() {
            file.write(0, data).await?;
        }
        file.close().await
    }

    async fn check_size(&self, dir: &Dir, n: u64) -> Result<()> {
        let name = || format!("the file {}/{n}", self.name);
        let size = dir.size_of(&n.to_string()).await.with_context(name)?;
        ensure!(size == self.plan.block_bytes, "wrong size of {}: {size} bytes", name());
        Ok(())
    }

    /// The block or file of a lane's next operation, and what to write if it writes.
    fn choose(&self, lane: u64, random: &mut fastrand::Rng) -> Option<(u64, Option<Bytes>)> {
        let workload = self.plan.workload;
        let writes = !workload.only_reads() && (workload != Workload::Randrw || random.bool());
        let n = match (workload.is_random(), writes) {
            (true, _) => self.plan.pick(lane, random),
            (false, true) => self.take_new()?,
            (false, false) => self.take_made()?,
        };
        if writes && workload.is_random() && self.plan.verify {
            *self.versions().entry(n).or_default() += 1;
        }
        Some((n, writes.then(|| self.block(n))))
    }

    /// One lane of the measurement.
    pub(super) async fn run(
        &self,
        subject: &Subject,
        lane: u64,
        start: Instant,
        mut meter: Meter,
    ) -> Result<Tally> {
        let (mut latencies, mut writes, mut memory) = (Recorder::new(), 0, Aligned::default());
        let mut random = fastrand::Rng::new();
        while let Some((n, data)) = self.choose(lane, &mut random) {
            writes += u64::from(data.is_some());
            let (offset, mut read) = (|| self.plan.offset(self.client, n), None);
            let began = Instant::now();
            match (subject, data) {
                (Subject::File(file), Some(data)) => file.write(offset(), data).await?,
                (Subject::File(file), None) => {
                    read = Some(file.read((offset(), self.plan.block_bytes), &mut memory).await?);
                }
                (Subject::Dir(dir), Some(data)) => self.make_file(dir, n, data).await?,
                (Subject::Dir(dir), None) => self.check_size(dir, n).await?,
            }
            let ended = Instant::now();
            latencies.record(ended - began);
            meter.add(1, ended);
            if let Some(read) = read.filter(|_| self.plan.verify) {
                self.check(n, &read.joined())?;
            }
            if self.is_over(ended - start) {
                break;
            }
            // An operation that a cache answers never waits, and would keep its thread.
            tokio::task::coop::consume_budget().await;
        }
        let is_last = self.running_lanes.fetch_sub(1, Relaxed) == 1;
        if let (Workload::Write | Workload::Shared, Subject::File(file)) =
            (self.plan.workload, subject)
            && is_last
            && !self.halt.is_set()
        {
            file.sync().await?;
        }
        Ok(Tally { elapsed: start.elapsed(), latencies: latencies.finish(), writes })
    }

    /// Reads back all that it wrote, past any cache.
    pub(super) async fn verify(&self, top: &Dir, mut meter: Meter) -> Result<()> {
        let (block_bytes, mut memory) = (self.plan.block_bytes, Aligned::default());
        let made = self.made.load(Relaxed);
        if self.plan.workload.counts_files() {
            let dir = top.enter(&self.name).await?;
            for n in (0..made).take_while(|_| !self.halt.is_set()) {
                self.check_size(&dir, n).await?;
                if block_bytes > 0 {
                    let file = dir.open(&n.to_string(), Mode::Read, Cache::Bypass).await?;
                    let read = file.read((0, block_bytes), &mut memory).await?;
                    file.close().await?;
                    self.check(n, &read.joined())?;
                }
                meter.add(1, Instant::now());
            }
            return Ok(());
        }
        let file = top.open(&self.name, Mode::Read, Cache::Bypass).await?;
        for Range { start, end } in self.pieces(made).take_while(|_| !self.halt.is_set()) {
            let span = (self.plan.offset(self.client, start), (end - start) * block_bytes);
            self.check(start, &file.read(span, &mut memory).await?.joined())?;
            meter.add(end - start, Instant::now());
        }
        file.close().await
    }

    /// One lane's part in removing its files. Its directory goes with that of the run.
    pub(super) async fn remove(&self, top: &Dir, lane: u64, mut meter: Meter) -> Result<()> {
        if !self.plan.workload.counts_files() {
            if lane == 0 && self.owns_name() {
                top.remove(&self.name).await?;
                meter.add(1, Instant::now());
            }
        } else if self.made.load(Relaxed) > 0 {
            let dir = top.enter(&self.name).await?;
            while let Some(n) = self.take_made() {
                dir.remove(&n.to_string()).await?;
                meter.add(1, Instant::now());
            }
        }
        Ok(())
    }
}
