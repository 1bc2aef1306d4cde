//! A cache below the client's memory, which outlasts leases and the process.
//!
//! It is given only bytes that came from a server while one Read lease lasted, under the name of
//! their [`Edition`]. So it needs no invalidation: a change makes another edition.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::BoxFuture;
use plait_host::Instant;
use plait_proto::{FsId, FsResult, Ino, Lease, Stamp, Use};

use crate::node::{Node, Phase, State};
use crate::read::{Pieces, joined};
use crate::{Client, File, Hold};

/// What the cache below is given and asked for starts on a multiple of this, and ends on one or at
/// the end of the file.
pub const BLOCK_BYTES: u64 = 16 << 10;
/// How long the kernel may take, after `close` has returned, to say that it was the last.
const CLOSING_GRACE: Duration = Duration::from_millis(250);

/// One content of one file, for all time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Edition {
    pub fs: FsId,
    pub ino: Ino,
    pub version: Stamp,
    /// A server that loses unsynced writes changes the data, and only this.
    pub lost: Stamp,
    pub size: u64,
}

impl Edition {
    /// The whole blocks that hold `range`.
    pub fn blocks(&self, range: &Range<u64>) -> Range<u64> {
        let end = range.end.min(self.size).next_multiple_of(BLOCK_BYTES).min(self.size);
        (range.start / BLOCK_BYTES * BLOCK_BYTES).min(end)..end
    }
}

/// Neither call can fail, and neither may take long: a recall waits for them.
pub trait Below: Send + Sync + 'static {
    /// What it has of `range`: whole blocks, by their offsets, in order.
    fn get(&self, of: Edition, range: Range<u64>) -> BoxFuture<'_, Vec<(u64, Bytes)>>;
    fn put(&self, of: Edition, offset: u64, parts: Vec<Bytes>) -> BoxFuture<'_, ()>;
}

impl Client {
    /// There can be one, and it comes before any other call.
    pub fn set_below(&self, below: Arc<dyn Below>) {
        self.below.get_or_init(|| below);
    }

    pub(crate) fn edition_in(&self, state: &State) -> Option<Edition> {
        self.below.get()?;
        let attr = state.leased_attr().filter(|_| state.lease == Some(Lease::Read))?;
        let version = attr.file()?.data_version;
        Some(Edition { fs: self.fs, ino: attr.ino, version, lost: attr.lost, size: attr.size })
    }

    /// A reader who follows the last writer at once would keep its lease from becoming Read.
    pub(crate) fn prefer_reading(&self, node: &Arc<Node>) {
        let is_due = |state: &State| state.lease == Some(Lease::Exclusive) && state.writers == 0;
        if self.below.get().is_some() && is_due(&node.state.lock()) {
            self.review(node);
        }
    }

    /// Drops what the file's writer left in memory, or reads would never bring it to the cache below.
    pub(crate) fn start_edition(&self, state: &mut State) -> Option<Edition> {
        let edition = self.edition_in(state)?;
        // A page that is written back late is compared with what was cached of it.
        let has_pages = state.pages.is_some();
        let data = state.file_data();
        if data.edition != edition.version && (has_pages || data.evict(&(0..u64::MAX))) {
            data.edition = edition.version;
        }
        Some(edition)
    }

    /// Whether what the servers have sent so far can only be of `edition`. Only a silent client is
    /// evicted, or one that owes a recall.
    fn is_still(&self, hold: &Hold, edition: Edition) -> bool {
        let state = hold.node.state.lock();
        self.edition_in(&state) == Some(edition)
            && state.phase == Phase::Steady
            && self.session.trust().is_some()
    }

    /// As [`Client::load`], by way of the cache below.
    pub(crate) async fn load_through(&self, hold: &Hold, range: Range<u64>) -> FsResult<Pieces> {
        let edition = self.edition_in(&hold.node.state.lock());
        let edition = edition.filter(|edition| edition.blocks(&range) == range);
        let Some((below, edition)) = self.below.get().zip(edition) else {
            return self.load(hold, range).await;
        };
        let mut pieces = below.get(edition, range.clone()).await;
        // One fetch for all the gaps: pieces from the start and from the end of the range are kept.
        let (mut gap, mut before) = (range, 0);
        while let Some((_, bytes)) = pieces.get(before).filter(|(at, _)| *at == gap.start) {
            (gap.start, before) = (gap.start + bytes.len() as u64, before + 1);
        }
        let mut after = pieces.len();
        while after > before && pieces[after - 1].0 + pieces[after - 1].1.len() as u64 == gap.end {
            (gap.end, after) = (pieces[after - 1].0, after - 1);
        }
        if !gap.is_empty() {
            let loaded = self.load(hold, gap.clone()).await?;
            if self.is_still(hold, edition) {
                below.put(edition, gap.start, joined(loaded.clone())).await;
            }
            pieces.splice(before..after, loaded);
        }
        Ok(pieces)
    }

    pub(crate) fn note_closing(&self, node: &Node) {
        if self.below.get().is_some() {
            node.state.lock().data.iter_mut().for_each(|data| data.closing = Some(Instant::now()));
        }
    }

    /// What the file holds now; `None` while anyone has it open for writing.
    pub async fn edition(&self, file: &File) -> FsResult<Option<Edition>> {
        let closing = file.node.state.lock().data.as_ref().and_then(|data| data.closing);
        if let Some(left) = closing.and_then(|at| CLOSING_GRACE.checked_sub(at.elapsed())) {
            let closed = file.node.wait_until(|state| state.writers == 0);
            drop(tokio::time::timeout(left, closed).await);
        }
        for _ in 0..2 {
            let hold = self.hold_to_read(file, false).await?;
            let state = hold.node.state.lock();
            if hold.lease == Lease::Read || state.open() == Use::Writing {
                return Ok(self.edition_in(&state));
            }
            drop(state);
            drop(hold);
            // A lease to write outlasts its writers by a moment.
            self.surrender(&file.node);
        }
        Ok(None)
    }

    /// `range` from the servers, past every cache; `None` if the file is no longer `edition`.
    pub async fn read_edition(
        &self,
        file: &File,
        edition: Edition,
        range: Range<u64>,
    ) -> FsResult<Option<Vec<Bytes>>> {
        let hold = self.hold_to_read(file, false).await?;
        let _io = hold.node.locks().io.read().await;
        if self.edition_in(&hold.node.state.lock()) != Some(edition) {
            return Ok(None);
        }
        let pieces = self.load(&hold, range).await?;
        Ok(self.is_still(&hold, edition).then(|| joined(pieces)))
    }
}
