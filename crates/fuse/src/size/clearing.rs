//! Keeps the zeros that the kernel puts in a cached page from being written over real data.
//!
//! A cached write past the end, a truncate and a [probe](super::probe) each clear the cached
//! bytes past a size that they took earlier. Another node may have put data there since, and the
//! page may have been filled with it. So before such a fill we make sure that no call is about to
//! clear it, by taking the inode's lock. If that stays taken, the fill goes ahead, because the call
//! may be waiting for this very page. Zeros that come back from there are then left out, and the
//! page is dropped when the call has ended.
//!
//! Other calls keep the lock too, and a store of zeros beside them must count. So we learn as
//! early as we can that nothing is clearing: from the request of the call that has the lock, or
//! from a probe after any fill.

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;
use plait_client::Hold;
use plait_proto::{Ino, MAX_FILE_BYTES};
use tokio::time::timeout;

use super::table::{File, Truncate};
use super::{OVERRIDING_REPLY_TIMEOUT, Sizes, Watching};
use crate::in_flight::Counted;

fn hull(one: Range<u64>, other: &Range<u64>) -> Range<u64> {
    match (one.is_empty(), other.is_empty()) {
        (true, _) => other.clone(),
        (_, true) => one,
        _ => one.start.min(other.start)..one.end.max(other.end),
    }
}

/// The part of `range` that a fill from `offset` covers, unless it has only zeros there.
fn data_within(range: Range<u64>, (offset, parts): (u64, &[Bytes])) -> Option<Range<u64>> {
    let (mut at, mut has_data) = (offset, false);
    for part in parts {
        let within = |edge: u64| edge.saturating_sub(at).min(part.len() as u64) as usize;
        let bytes = part.get(within(range.start)..within(range.end)).unwrap_or_default();
        has_data |= bytes.iter().any(|byte| *byte != 0);
        at += part.len() as u64;
    }
    has_data.then(|| range.start.max(offset)..range.end.min(at))
}

/// What the call that has the inode's lock may clear. A cached write does so before its request.
fn exposed(file: &mut File) -> Option<Range<u64>> {
    let (bounds, watch) = (file.bounds.as_ref()?, file.watch.as_ref()?);
    match watch.truncate {
        Some(truncate) => Some(truncate.clears_from.min(*bounds.recent().start())..MAX_FILE_BYTES),
        None if watch.harmless_locks.any() => None,
        None => Some(*bounds.recent().start()..bounds.ceiling()).filter(|range| {
            watch.has_cached_writer && watch.shows_real_size() && !range.is_empty()
        }),
    }
}

impl Watching {
    /// The file is open for writes, which may go through the kernel's pages.
    pub(crate) fn writes(&self, through_cache: bool) {
        self.sizes.with_watch(self.ino, |watch| {
            watch.has_writer = true;
            watch.has_cached_writer |= through_cache;
        });
    }
}

impl Sizes {
    /// For a request that has the inode's lock and clears nothing. It may wait for a lease that a
    /// fill holds, and so look like a call that waits for the page. Drop this before the reply.
    pub(crate) fn harmless_lock(&self, ino: Ino) -> Option<Counted> {
        self.with_watch(ino, |watch| watch.harmless_locks.begin())
    }

    /// Comes before the reply to a thread's truncate.
    pub(super) fn truncating(&self, ino: Ino, thread: u32, size: u64) {
        self.with(ino, |file| {
            let bounds = file.bounds.as_ref()?;
            let (clears_from, is_unseen) =
                (size.min(*bounds.recent().start()), bounds.ceiling() > size);
            file.watch.as_mut()?.truncate = Some(Truncate { thread, clears_from, is_unseen });
            Some(())
        });
    }

    /// Comes first for a WRITE, whose call has done any clearing by now. The pages in the result
    /// must be dropped before the reply, so that the caller's next stores of zeros count.
    pub(crate) fn cleared_before_write(&self, ino: Ino, through_cache: bool) -> Option<Range<u64>> {
        self.with(ino, |file| {
            if through_cache {
                file.bounds.as_mut()?.unlocking();
            }
            Some(std::mem::take(&mut file.watch.as_mut()?.cleared)).filter(|it| !it.is_empty())
        })
    }

    /// Comes just before the reply that fills pages with `fill`.
    pub(crate) async fn guard_fill(self: &Arc<Self>, ino: Ino, hold: &Hold, fill: (u64, &[Bytes])) {
        let probed = self.with(ino, |file| file.watch.as_ref()?.probe_clears_from());
        if let Some(range) = probed.and_then(|size| data_within(size..MAX_FILE_BYTES, fill)) {
            // The probe's own repair drops the page.
            hold.distrust_zeros(range);
        }
        let at_risk = || data_within(self.with(ino, exposed)?, fill);
        if !hold.is_exclusive() || self.with(ino, exposed).is_none() {
            return;
        }
        if at_risk().is_none() {
            // A probe now spares a later fill from finding the lock taken by some other call.
            return self.correct_later(ino);
        }
        Box::pin(async {
            let _turn = self.waiting_turn(ino).await;
            if at_risk().is_none() {
                return;
            }
            // A file that is known to be stuck needs no further probe.
            if self.with_watch(ino, |watch| watch.cleared.is_empty()) == Some(true) {
                match timeout(OVERRIDING_REPLY_TIMEOUT, self.probes.lock(ino)).await {
                    Ok(Some(_lock)) => return self.no_call_clears(ino),
                    Ok(None) => return,
                    Err(_) => {}
                }
            }
            let Some(range) = at_risk() else { return };
            hold.distrust_zeros(range.clone());
            self.with_watch(ino, |watch| watch.cleared = hull(range, &watch.cleared));
            self.correct_later(ino);
        })
        .await;
    }

    /// A probe has the inode's lock.
    pub(super) fn no_call_clears(&self, ino: Ino) {
        self.with(ino, |file| {
            file.watch.as_mut()?.truncate = None;
            file.bounds.as_mut().map(super::bounds::Bounds::unlocking)
        });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_data_is_at_risk() {
        let parts = [Bytes::from_static(b"ab\0\0"), Bytes::from_static(b"\0\0cd")];
        assert_eq!(data_within(102..106, (100, &parts)), None);
        assert_eq!(data_within(103..200, (100, &parts)), Some(103..108));
        assert_eq!(data_within(0..101, (100, &parts)), Some(100..101));
        assert_eq!(data_within(108..200, (100, &parts)), None);
    }
}
