//! Pages that the cache above writes back, whole, though only some of their bytes have changed.
//!
//! The other bytes may be out of date in two ways. A write here may have gone past the page, which
//! is dropped only afterwards. And before Linux 6.16 a page counts as clean once its write is
//! queued, so that write can reach us after the page was revoked and another node has written to it.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use plait_proto::{FsError, FsResult, SessionId};
use rangemap::{RangeMap, RangeSet};

use crate::extents::Extents;
use crate::hold::Want;
use crate::node::{Node, Phase, State};
use crate::{Client, File, Hold, Position};

/// Far longer than a request stays in the kernel's queue.
const KEEP_REVOKED: Duration = Duration::from_secs(2);
/// With more ranges than this to remember, the pages are revoked instead.
const MAX_BYPASSED: usize = 1 << 14;

/// What is known of the pages of a file that have not been filled afresh since.
#[derive(Default)]
pub(crate) struct Pages {
    /// Bytes that were written here, past the cache above.
    bypassed: RangeSet<u64>,
    /// Where zeros may be the work of the cache above, and not of a store.
    distrusted: RangeSet<u64>,
    /// What the file held when its pages were revoked.
    revoked: Extents,
    /// Under which session they were filled. A late write must not get past its eviction.
    sessions: RangeMap<u64, SessionId>,
    /// The pages were revoked since the timer last looked.
    recent: bool,
}

impl Pages {
    fn refill(&mut self, range: Range<u64>) {
        self.revoked.remove(range.clone());
        self.sessions.remove(range.clone());
        self.distrusted.remove(range.clone());
        self.bypassed.remove(range);
    }

    /// Makes these the pages that were revoked last, under `session`, when the file held `data`.
    fn retire(&mut self, session: SessionId, data: Extents, earlier: Option<Box<Self>>) {
        (self.revoked, self.recent) = (data, true);
        self.sessions.insert(0..u64::MAX, session);
        if let Some(earlier) = earlier {
            // What has not been filled since is still what a late write is based on.
            self.revoked.cover_with(earlier.revoked);
            self.bypassed.extend(earlier.bypassed);
            self.distrusted.extend(earlier.distrusted);
            self.sessions.extend(earlier.sessions);
        }
    }

    fn outlived(&self, range: &Range<u64>, session: SessionId) -> bool {
        self.sessions.overlapping(range).any(|(_, filled)| *filled != session)
    }

    /// The parts of `data` that someone may have stored to.
    fn stores(&mut self, offset: u64, data: &Bytes) -> RangeSet<u64> {
        let range = offset..offset + data.len() as u64;
        let mut stores: RangeSet<u64> = self.bypassed.gaps(&range).collect();
        for part in self.distrusted.overlapping(&range) {
            let mut at = part.start.max(range.start);
            let bytes = &data[(at - offset) as usize..(part.end.min(range.end) - offset) as usize];
            for run in bytes.chunk_by(|a, b| (*a == 0) == (*b == 0)) {
                if run[0] == 0 {
                    stores.remove(at..at + run.len() as u64);
                }
                at += run.len() as u64;
            }
        }
        for (start, old) in self.revoked.known(range) {
            let new = data.slice((start - offset) as usize..).slice(..old.len());
            let same: Vec<_> = old.iter().zip(&new).map(|(old, new)| old == new).collect();
            let mut at = start;
            for run in same.chunk_by(PartialEq::eq) {
                let run_range = at..at + run.len() as u64;
                at = run_range.end;
                if run[0] {
                    stores.remove(run_range);
                }
            }
            // The page may have a second write behind this one.
            self.revoked.write(start, new);
        }
        stores
    }
}

impl State {
    /// Notes a change that the cache above has no part in. Says whether its pages should go.
    pub(crate) fn bypass(&mut self, range: Range<u64>) -> bool {
        if range.is_empty() {
            return false;
        }
        // Pages of an earlier lease need it too: their late writes would undo this one.
        for pages in [&mut self.pages, &mut self.old_pages].into_iter().flatten() {
            pages.bypassed.insert(range.clone());
        }
        self.pages.as_ref().is_some_and(|pages| pages.bypassed.len() > MAX_BYPASSED)
    }
}

impl Hold {
    /// What was just written to `range` has turned out to be in the pages above too.
    pub fn cached_above(&self, range: Range<u64>) {
        let state = &mut *self.node.state.lock();
        for pages in [&mut state.pages, &mut state.old_pages].into_iter().flatten() {
            pages.bypassed.remove(range.clone());
        }
    }

    /// Whether a write has gone past the pages of `range` since they were last filled.
    pub fn has_bypassed(&self, range: &Range<u64>) -> bool {
        self.node.state.lock().pages.as_ref().is_some_and(|pages| pages.bypassed.overlaps(range))
    }

    pub fn is_exclusive(&self) -> bool {
        self.lease == plait_proto::Lease::Exclusive
    }

    /// The cache above may clear these bytes, which it is being given, without any store.
    pub fn distrust_zeros(&self, range: Range<u64>) {
        self.node.state.lock().pages.get_or_insert_default().distrusted.insert(range);
    }

    /// The cache above is getting these bytes afresh, so no older write of them is on its way.
    pub fn filling_above(&self, range: Range<u64>) {
        let state = &mut *self.node.state.lock();
        state.pages.get_or_insert_default().refill(range.clone());
        if let Some(old) = &mut state.old_pages {
            old.refill(range);
        }
    }
}

impl Client {
    /// Writes pages back. This may be what a revocation is waiting for, so it does not wait for one.
    pub async fn write_back(&self, file: &File, offset: u64, data: Bytes) -> FsResult<()> {
        // The cache above drops the pages all the same, and reports that only once.
        let written = self.write_pages(file, offset, data).await;
        written.inspect_err(|error| file.node.state.lock().fail(error.clone()))
    }

    async fn write_pages(&self, file: &File, offset: u64, mut data: Bytes) -> FsResult<()> {
        let want = Want { patience: Some(Duration::ZERO), ..Want::EXCLUSIVE };
        let mut hold = self.hold(&file.node, want).await?;
        file.check_locks()?;
        hold.through_cache = true;
        // No write may come between the choice of bytes and their writing.
        let _io = file.node.locks().io.write().await;
        let stores = {
            let state = &mut *file.node.state.lock();
            let pages = offset..offset + data.len() as u64;
            if state.old_pages.as_ref().is_some_and(|old| old.outlived(&pages, hold.session)) {
                return Err(FsError::Evicted);
            }
            // A store to a page never extends a file, though the kernel's size may be stale.
            data.truncate(state.size().saturating_sub(offset).try_into().unwrap_or(usize::MAX));
            let whole = offset..offset + data.len() as u64;
            let mut stores: RangeSet<u64> =
                Some(whole).filter(|whole| !whole.is_empty()).into_iter().collect();
            for pages in [&mut state.pages, &mut state.old_pages].into_iter().flatten() {
                stores = &stores & &pages.stores(offset, &self.data.metered(data.clone()));
            }
            stores
        };
        for Range { start, end } in stores {
            // A slice would count towards the cache as less than the buffer that it keeps alive.
            let part = &data[(start - offset) as usize..(end - offset) as usize];
            let bytes =
                if part.len() == data.len() { data.clone() } else { Bytes::copy_from_slice(part) };
            self.write_behind(file, &hold, Position::At(start), bytes, false).await?;
        }
        Ok(())
    }

    /// The pages have just been revoked, when the file held `data`.
    pub(crate) fn retire_pages(&self, node: &Arc<Node>, state: &mut State, data: Extents) {
        let Some(mut pages) = state.pages.take().filter(|_| state.writers > 0) else { return };
        let earlier = state.old_pages.take();
        if earlier.is_none() {
            self.runtime.spawn(plait_host::own(self.clone().expire_old_pages(node.clone())));
        }
        pages.retire(state.session, data, earlier);
        state.old_pages = Some(pages);
    }

    async fn expire_old_pages(self, node: Arc<Node>) {
        loop {
            tokio::time::sleep(KEEP_REVOKED).await;
            let mut state = node.state.lock();
            let waiting = state.acquiring || state.phase != Phase::Steady;
            // A late write waits for the session, and needs a moment once that is back.
            let away = self.session.trust().is_none();
            let done = |pages: &mut Box<Pages>| {
                !std::mem::replace(&mut pages.recent, away) && !away && !waiting
            };
            if state.old_pages.take_if(done).is_some() {
                return;
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn stores(pages: &mut Pages, data: &'static str) -> Vec<Range<u64>> {
        pages.stores(100, &data.into()).into_iter().collect()
    }

    #[test]
    fn a_late_page_brings_only_what_it_changed() {
        let mut pages = Pages::default();
        pages.revoked.write(100, "abcdef".into());
        assert_eq!(stores(&mut pages, "aXYdef??"), [101..103, 106..108]);
        assert_eq!(stores(&mut pages, "abYdef??"), [101..102, 106..108]);
    }

    #[test]
    fn a_page_belongs_to_the_session_that_last_filled_it() {
        let [first, second] = [SessionId(1), SessionId(2)];
        let (mut old, mut new) = (Pages::default(), Pages::default());
        old.retire(first, Extents::default(), None);
        assert!(!old.outlived(&(0..20), first) && old.outlived(&(0..20), second));
        old.refill(0..10);
        new.retire(second, Extents::default(), Some(old.into()));
        assert!(!new.outlived(&(0..10), second) && new.outlived(&(0..20), second));
    }

    #[test]
    fn zeros_that_the_cache_above_may_have_made_are_no_stores() {
        let mut pages = Pages::default();
        pages.distrusted.insert(103..200);
        assert_eq!(stores(&mut pages, "a\0b\0\0c\0\0"), [100..103, 105..106]);
        pages.refill(100..200);
        assert_eq!(stores(&mut pages, "a\0b\0\0c\0\0").pop(), Some(100..108));
    }

    #[test]
    fn a_page_does_not_undo_a_write_that_went_past_it() {
        let mut pages = Pages::default();
        pages.bypassed.extend([102..104, 106..107]);
        assert_eq!(stores(&mut pages, "abcdefgh"), [100..102, 104..106, 107..108]);
        pages.refill(100..105);
        assert_eq!(stores(&mut pages, "abcdefgh"), [100..106, 107..108]);
    }
}
