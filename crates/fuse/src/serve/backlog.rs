//! Bounds the memory of the writes that have come from the kernel and are not yet answered.
//!
//! The kernel sends all of a program's asynchronous writes at once. It cannot be slowed down for
//! one file: not reading from it, or a low `max_background`, would stop every file of the mount.
//! So what does not fit waits in a local file, and is read back in the order of its arrival.
//!
//! Writes that are stuck keep their memory. The others may take half of what those leave.

use std::collections::BTreeMap;
use std::pin::{Pin, pin};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use bytes::Bytes;
use fuser::RequestId;
use plait_client::unless_cancelled;
use plait_host::Sharded;
use plait_proto::{FsError, FsResult, Ino};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};

use super::spill::{Spill, Spilled};

/// A smaller limit would send a few ordinary writers through the local file.
const LEAST_LIMIT_BYTES: u64 = 64 << 20;
/// What a write costs beside its data: its task, and its places in the queues.
const OVERHEAD_BYTES: u64 = 8 << 10;
/// A write that has been in memory for this long counts as stuck.
const STUCK_AFTER: Duration = Duration::from_secs(1);
/// How often a write that waits for room looks whether its targets are still stalled.
const RECHECK: Duration = Duration::from_millis(250);

/// One file's writes.
#[derive(Default)]
struct Queue {
    in_memory: usize,
    stuck: usize,
    /// The latest that was let in. An earlier one must follow at once: it may be waited for.
    latest: u64,
    waiting: BTreeMap<u64, Arc<Notify>>,
}

pub(crate) struct Backlog {
    limit_bytes: u64,
    moving_bytes: AtomicU64,
    stuck_bytes: AtomicU64,
    files: Sharded<FxHashMap<Ino, Queue>>,
    freed: Notify,
    spill: Spill,
}

/// How soon a write is likely to end.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Pace {
    Usual,
    /// A target of its is stalled, or its job has a cap.
    Slow,
}

enum Data {
    InMemory(Bytes),
    Spilled(Spilled),
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    Waiting,
    Moving,
    Stuck,
}

/// A write, from its arrival to its end.
pub(crate) struct QueuedWrite {
    backlog: Arc<Backlog>,
    ino: Ino,
    id: u64,
    cost_bytes: u64,
    stage: Stage,
    data: Option<Data>,
}

impl Backlog {
    /// Call it before mounting: it opens a local file.
    pub(crate) fn new(data_cache_bytes: u64) -> Arc<Self> {
        let (moving_bytes, stuck_bytes, files, freed) = Default::default();
        let (limit_bytes, spill) = (data_cache_bytes.max(LEAST_LIMIT_BYTES), Spill::open());
        Arc::new(Self { limit_bytes, moving_bytes, stuck_bytes, files, freed, spill })
    }

    /// Takes a write's data out of the kernel's buffer. It may block on the local disk.
    pub(crate) fn push(
        self: &Arc<Self>,
        ino: Ino,
        id: RequestId,
        data: &[u8],
        pace: Pace,
    ) -> QueuedWrite {
        let (backlog, cost_bytes) = (self.clone(), data.len() as u64 + OVERHEAD_BYTES);
        let mut write =
            QueuedWrite { backlog, ino, id: id.0, cost_bytes, stage: Stage::Waiting, data: None };
        let spilled = if write.try_enter(pace).is_ok() { None } else { self.spill.put(data) };
        let in_memory = || Data::InMemory(Bytes::copy_from_slice(data));
        write.data = Some(spilled.map_or_else(in_memory, Data::Spilled));
        write
    }

    fn take_room(&self, queue: &Queue, cost_bytes: u64, pace: Pace) -> bool {
        let stuck = self.stuck_bytes.load(SeqCst);
        let fits = |moving: u64| match (pace, queue.stuck) {
            (Pace::Usual, 0) => {
                moving == 0 || moving + cost_bytes <= self.limit_bytes.saturating_sub(stuck) / 2
            }
            _ => moving + stuck + cost_bytes <= self.limit_bytes / 4,
        };
        let take = |moving| fits(moving).then_some(moving + cost_bytes);
        self.moving_bytes.fetch_update(SeqCst, SeqCst, take).is_ok()
    }
}

/// Why a write was not let in.
enum Refusal {
    /// This is rung when it has become the first of its file.
    NotFirst(Arc<Notify>),
    NoRoom,
}

impl Queue {
    fn wake_first(&self) {
        self.waiting.first_key_value().inspect(|(_, first)| first.notify_one());
    }
}

impl QueuedWrite {
    fn try_enter(&mut self, pace: Pace) -> Result<(), Refusal> {
        let mut files = self.backlog.files.lock(self.ino.0);
        let queue = files.entry(self.ino).or_default();
        let is_first = queue.waiting.first_key_value().is_none_or(|(first, _)| *first >= self.id);
        if self.id < queue.latest {
            self.backlog.moving_bytes.fetch_add(self.cost_bytes, SeqCst);
        } else if !is_first || !self.backlog.take_room(queue, self.cost_bytes, pace) {
            let turn = queue.waiting.entry(self.id).or_default();
            return Err(if is_first { Refusal::NoRoom } else { Refusal::NotFirst(turn.clone()) });
        }
        queue.waiting.remove(&self.id);
        queue.wake_first();
        (queue.in_memory, queue.latest) = (queue.in_memory + 1, queue.latest.max(self.id));
        self.stage = Stage::Moving;
        Ok(())
    }

    async fn enter(&mut self, pace: impl Fn() -> Pace) {
        let backlog = self.backlog.clone();
        loop {
            let freed = backlog.freed.notified();
            match self.try_enter(pace()) {
                Ok(()) => return,
                Err(Refusal::NotFirst(turn)) => turn.notified().await,
                Err(Refusal::NoRoom) => drop(timeout(RECHECK, freed).await),
            }
        }
    }

    pub(crate) fn length(&self) -> usize {
        (self.cost_bytes - OVERHEAD_BYTES) as usize
    }

    /// The data, once there is room for it.
    pub(crate) async fn data(&mut self, pace: impl Fn() -> Pace) -> FsResult<Bytes> {
        if self.stage == Stage::Waiting {
            unless_cancelled(pin!(self.enter(pace))).await?;
        }
        match self.data.take().ok_or(FsError::Invalid)? {
            Data::InMemory(data) => Ok(data),
            Data::Spilled(spilled) => {
                plait_host::offload(move || spilled.read()).await.unwrap_or(Err(FsError::Disk))
            }
        }
    }

    /// Runs the work that has the data, and then frees its room.
    pub(crate) async fn finish<F: Future>(mut self, mut work: Pin<&mut F>) -> F::Output {
        tokio::select! {
            biased;
            output = &mut work => return output,
            () = async { sleep(STUCK_AFTER).await } => {}
        }
        self.backlog.files.lock(self.ino.0).entry(self.ino).or_default().stuck += 1;
        self.backlog.stuck_bytes.fetch_add(self.cost_bytes, SeqCst);
        self.backlog.moving_bytes.fetch_sub(self.cost_bytes, SeqCst);
        self.stage = Stage::Stuck;
        self.backlog.freed.notify_waiters();
        work.await
    }
}

impl Drop for QueuedWrite {
    fn drop(&mut self) {
        let mut files = self.backlog.files.lock(self.ino.0);
        let queue = files.entry(self.ino).or_default();
        let total = match self.stage {
            Stage::Waiting => None,
            Stage::Moving => Some(&self.backlog.moving_bytes),
            Stage::Stuck => Some(&self.backlog.stuck_bytes),
        };
        total.map(|total| total.fetch_sub(self.cost_bytes, SeqCst));
        queue.in_memory -= usize::from(self.stage != Stage::Waiting);
        queue.stuck -= usize::from(self.stage == Stage::Stuck);
        if queue.waiting.remove(&self.id).is_some() {
            queue.wake_first();
        }
        if queue.in_memory == 0 && queue.waiting.is_empty() {
            files.remove(&self.ino);
        }
        drop(files);
        self.backlog.freed.notify_waiters();
    }
}
