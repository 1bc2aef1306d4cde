//! File data in memory: what each file has, what all of them take, and what goes first.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, LazyLock};

use bytes::Bytes;
use parking_lot::Mutex;
use plait_host::Instant;
use plait_proto::{Ino, MAX_PAYLOAD_BYTES, Stamp, StripeId};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, Semaphore};

use crate::allowance::Purse;
use crate::extents::Extents;
use crate::node::{Node, State};
use crate::{Client, Job, Tuning};

/// What a piece takes beyond its bytes: its owner, and its places in the trees.
const PIECE_OVERHEAD_BYTES: u64 = 256;
const QUEUE_ENTRY_BYTES: u64 = 48;

static ZEROS: LazyLock<Bytes> = LazyLock::new(|| vec![0; MAX_PAYLOAD_BYTES].into());

/// Pieces that cover `range` with zeros, and take no memory.
pub(crate) fn zeros(range: Range<u64>) -> impl Iterator<Item = (u64, Bytes)> {
    let piece = move |start| (start, ZEROS.slice(..ZEROS.len().min((range.end - start) as usize)));
    range.clone().step_by(ZEROS.len()).map(piece)
}

pub(crate) fn is_hole(bytes: &Bytes) -> bool {
    bytes.as_ptr() == ZEROS.as_ptr()
}

pub(crate) fn overlap(a: &Range<u64>, b: &Range<u64>) -> bool {
    a.start < b.end && b.start < a.end
}

#[derive(Default)]
pub(crate) struct FileData {
    pub extents: Extents,
    /// Written here and not yet sent.
    pub dirty: RangeSet<u64>,
    pub dirty_bytes: u64,
    /// Sent and not yet acknowledged. Bytes written again meanwhile wait, so that they land last.
    pub landing: RangeSet<u64>,
    pub landing_bytes: u64,
    /// The writes in flight, by number, each with the hull of its bytes.
    pub flights: BTreeMap<u64, Range<u64>>,
    pub last_flight: u64,
    /// The writes that go on although their callers have been let go.
    pub abandoned_writes: u32,
    /// Set once the MDS keeps other nodes from coming before those writes.
    pub abandon: Option<Arc<tokio::sync::OnceCell<()>>>,
    /// The reads in flight. Nothing in these ranges is evicted, or a read that was overtaken by a
    /// write could put old bytes in its place.
    pub fetching: Vec<Range<u64>>,
    /// Under Exclusive, how far we have sent data. Under Direct, a size that the file has reached.
    pub reach: u64,
    /// What objects took after our writes.
    pub blocks: BTreeMap<StripeId, u64>,
    pub was_read: bool,
    /// When a writer last closed a descriptor. That it was the last one is heard a moment later.
    pub closing: Option<Instant>,
    /// When the MDS was last asked how long the objects must be.
    pub lengths_asked: Option<Instant>,
    /// The data version of which `extents` has only what came by way of the cache below.
    pub edition: Stamp,
    /// Bytes that have landed under this lease in parcels of a full MiB.
    pub streamed: u64,
    /// Bounds the callers that are flushing the file.
    pub flushers: Option<Arc<Semaphore>>,
    pub purse: Option<Purse>,
    /// Whose work it is to send the dirty bytes.
    pub writer: Option<Arc<Job>>,
}

impl FileData {
    pub(crate) fn unlanded_bytes(&self) -> u64 {
        self.dirty_bytes + self.landing_bytes
    }

    pub(crate) fn is_unlanded(&self, range: &Range<u64>) -> bool {
        self.dirty.overlaps(range) || self.landing.overlaps(range)
    }

    /// Drops what the servers have of `range`. False if it must be tried again later.
    pub(crate) fn evict(&mut self, range: &Range<u64>) -> bool {
        if self.fetching.iter().any(|fetch| overlap(fetch, range)) {
            return false;
        }
        let clean: Vec<_> = self.dirty.gaps(range).collect();
        for landed in clean.iter().flat_map(|clean| self.landing.gaps(clean)) {
            self.extents.remove(landed);
        }
        true
    }
}

impl State {
    pub(crate) fn file_data(&mut self) -> &mut FileData {
        self.data.get_or_insert_default()
    }
}

/// A buffer that counts towards the cache until its last slice is gone, however it was cut up.
struct Metered {
    bytes: Bytes,
    cost: u64,
    meter: Arc<AtomicU64>,
}

impl AsRef<[u8]> for Metered {
    fn as_ref(&self) -> &[u8] {
        &self.bytes
    }
}

impl Drop for Metered {
    fn drop(&mut self) {
        self.meter.fetch_sub(self.cost, Relaxed);
    }
}

type Ranges = VecDeque<(Ino, Range<u64>)>;

pub(crate) struct DataCache {
    meter: Arc<AtomicU64>,
    /// Ranges that the servers have too, oldest first. Entries count towards the cache, so those
    /// whose bytes went some other way cannot pile up.
    clean: Mutex<Ranges>,
    /// What long streams have left behind and others here may still want, with its total.
    passed: Mutex<(Ranges, u64)>,
    pub limit: u64,
    pub dirty_limit: u64,
    /// Dirty or landing, with what writers have reserved.
    pub unlanded: AtomicU64,
    /// Dirty.
    pub unsent: AtomicU64,
    /// How much of `unlanded` waits for stalled targets, and when that was counted.
    pub stalled: Mutex<Option<(Instant, u64)>>,
    /// Rung when `unlanded` falls.
    pub landed: Notify,
    /// The last writer to want room waited in vain, so the next need not wait.
    pub jammed: AtomicBool,
    /// Files with something to flush, and since when.
    pub unflushed: Mutex<FxHashMap<Ino, (Arc<Node>, Instant)>>,
    /// Rung for each new one.
    pub dirtied: Notify,
    /// Asks for all of those to be sent now.
    pub pressure: Notify,
    /// Readers that are reading ahead, who share the room for that.
    pub streams: Arc<AtomicU64>,
}

impl DataCache {
    pub(crate) fn new(tuning: &Tuning) -> Self {
        Self {
            meter: Arc::default(),
            clean: Mutex::default(),
            passed: Mutex::default(),
            limit: tuning.data_cache_bytes,
            dirty_limit: tuning.dirty_bytes.min(tuning.data_cache_bytes / 2),
            unlanded: AtomicU64::new(0),
            unsent: AtomicU64::new(0),
            stalled: Mutex::default(),
            landed: Notify::new(),
            jammed: AtomicBool::new(false),
            unflushed: Mutex::default(),
            dirtied: Notify::new(),
            pressure: Notify::new(),
            streams: Arc::default(),
        }
    }

    pub(crate) fn bytes(&self) -> u64 {
        self.meter.load(Relaxed)
    }

    pub(crate) fn metered(&self, bytes: Bytes) -> Bytes {
        let shared = is_hole(&bytes);
        let cost = PIECE_OVERHEAD_BYTES + if shared { 0 } else { bytes.len() as u64 };
        self.meter.fetch_add(cost, Relaxed);
        Bytes::from_owner(Metered { bytes, cost, meter: self.meter.clone() })
    }

    /// Lets `range` be evicted when its turn comes.
    pub(crate) fn is_clean(&self, ino: Ino, range: Range<u64>) {
        self.meter.fetch_add(QUEUE_ENTRY_BYTES, Relaxed);
        self.clean.lock().push_back((ino, range));
    }

    /// Caches consecutive pieces that came from a server, under anything newer.
    pub(crate) fn keep(
        &self,
        ino: Ino,
        state: &mut State,
        pieces: impl IntoIterator<Item = (u64, Bytes)>,
    ) {
        let mut hull = None::<Range<u64>>;
        for (offset, bytes) in pieces {
            hull.get_or_insert(offset..offset).end = offset + bytes.len() as u64;
            state.file_data().extents.fill(offset, &self.metered(bytes));
        }
        if let Some(hull) = hull.filter(|hull| !hull.is_empty()) {
            self.is_clean(ino, hull);
        }
    }

    pub(crate) fn flush_later(&self, node: &Arc<Node>) {
        let now = Instant::now();
        self.unflushed.lock().entry(node.ino).or_insert_with(|| (node.clone(), now));
        self.dirtied.notify_one();
    }

    pub(crate) fn release(&self, bytes: u64) {
        if bytes > 0 {
            self.unlanded.fetch_sub(bytes, Relaxed);
            self.landed.notify_waiters();
        }
    }

    /// Accounts for dirty bytes that will never be sent.
    pub(crate) fn discard(&self, data: &FileData) {
        self.unsent.fetch_sub(data.dirty_bytes, Relaxed);
        self.release(data.dirty_bytes);
    }
}

impl Client {
    /// Drops what a reader of a file too large to keep is done with, so that it pushes nothing else
    /// out and its buffers are used again while they are warm. If the file has other readers here,
    /// they get a while to come by. No node may be locked.
    pub(crate) fn drop_behind(&self, node: &Node, range: Range<u64>) {
        let mut state = node.state.lock();
        // What the cache below has is cheap to get again.
        let share = if self.edition_in(&state).is_some() { 32 } else { 2 };
        if state.size() <= self.data.limit / share {
            return;
        }
        if state.readers + state.writers == 1 {
            state.file_data().evict(&range);
            return;
        }
        drop(state);
        let cost = |range: &Range<u64>| range.end - range.start + PIECE_OVERHEAD_BYTES;
        let mut new = Some(range);
        loop {
            let (ino, range) = {
                let (passed, bytes) = &mut *self.data.passed.lock();
                *bytes += new.as_ref().map_or(0, cost);
                passed.extend(new.take().map(|range| (node.ino, range)));
                let Some(oldest) = passed.pop_front_if(|_| *bytes > self.data.limit / 8) else {
                    return;
                };
                *bytes -= cost(&oldest.1);
                oldest
            };
            if let Some(node) = self.table.peek(ino) {
                node.state.lock().data.as_mut().map(|data| data.evict(&range));
            }
        }
    }

    /// Evicts until the cache is within its limit, or nothing more can go. No node may be locked.
    pub(crate) fn trim_data(&self) {
        let mut busy = Vec::new();
        while self.data.bytes() > self.data.limit {
            let Some((ino, range)) = self.data.clean.lock().pop_front() else { break };
            self.data.meter.fetch_sub(QUEUE_ENTRY_BYTES, Relaxed);
            let Some(node) = self.table.peek(ino) else { continue };
            if node.state.lock().data.as_mut().is_some_and(|data| !data.evict(&range)) {
                busy.push((ino, range));
            }
        }
        for (ino, range) in busy {
            self.data.is_clean(ino, range);
        }
    }
}
