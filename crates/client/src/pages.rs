//! Pages that the cache above writes back, whole, though only some of their bytes have changed.
//!
//! Before Linux 6.16 a page counts as clean once its write is queued, so that write can reach us
//! after the page was revoked, and after another node has written other bytes of it. For a moment
//! we therefore keep what the revoked pages held, and take from a late one only what differs.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use plait_proto::FsResult;
use rangemap::RangeSet;

use crate::extents::Extents;
use crate::hold::Want;
use crate::node::{Node, Phase, State};
use crate::{Client, File, Hold, Position};

/// Far longer than a request stays in the kernel's queue.
const KEEP_REVOKED: Duration = Duration::from_secs(2);

pub(crate) struct Revoked {
    pages: Extents,
    renewed: bool,
}

impl Revoked {
    /// The runs of `data` that differ from what its pages held, or that we know nothing of.
    fn changed_by(&mut self, offset: u64, data: &Bytes) -> Vec<Range<usize>> {
        let mut changed = RangeSet::new();
        changed.extend((!data.is_empty()).then_some(0..data.len()));
        for (start, old) in self.pages.known(offset..offset + data.len() as u64) {
            let at = (start - offset) as usize;
            let new = data.slice(at..at + old.len());
            let same: Vec<_> = old.iter().zip(&new).map(|(old, new)| old == new).collect();
            same.chunk_by(PartialEq::eq).fold(at, |at, run| {
                if run[0] {
                    changed.remove(at..at + run.len());
                }
                at + run.len()
            });
            // The page may have a second write behind this one.
            self.pages.write(start, new);
        }
        changed.into_iter().collect()
    }
}

impl Hold {
    /// The cache above is getting these bytes afresh, so no older write of them is on its way.
    pub fn filling_above(&self, range: Range<u64>) {
        if let Some(revoked) = &mut self.node.state.lock().revoked {
            revoked.pages.remove(range);
        }
    }
}

impl Client {
    /// Writes pages back. This may be what a revocation is waiting for, so it does not wait for one.
    pub async fn write_back(&self, file: &File, offset: u64, mut data: Bytes) -> FsResult<()> {
        let hold = self
            .hold(&file.node, Want { patience: Some(Duration::ZERO), ..Want::EXCLUSIVE })
            .await?;
        let runs = {
            let mut state = file.node.state.lock();
            // A store to a page never extends a file, though the kernel's size may be stale.
            data.truncate(state.size().saturating_sub(offset).try_into().unwrap_or(usize::MAX));
            match state.revoked.as_deref_mut() {
                Some(revoked) => revoked.changed_by(offset, &self.data.metered(data.clone())),
                None => std::iter::once(0..data.len()).collect(),
            }
        };
        for run in runs {
            // A slice would count towards the cache as less than the buffer that it keeps alive.
            let bytes = if run.len() == data.len() {
                data.clone()
            } else {
                Bytes::copy_from_slice(&data[run.clone()])
            };
            self.write(file, &hold, Position::At(offset + run.start as u64), bytes, false).await?;
        }
        Ok(())
    }

    /// Keeps the data of a lease whose pages have just been revoked.
    pub(crate) fn keep_revoked(&self, node: &Arc<Node>, state: &mut State, mut pages: Extents) {
        if let Some(earlier) = &mut state.revoked {
            // What has not been filled since is still what a late write is based on.
            pages.cover_with(std::mem::take(&mut earlier.pages));
        } else {
            let node = node.clone();
            self.runtime.spawn(async move {
                loop {
                    tokio::time::sleep(KEEP_REVOKED).await;
                    let mut state = node.state.lock();
                    let waiting = state.acquiring || state.phase != Phase::Steady;
                    let done = |revoked: &mut Box<Revoked>| {
                        !std::mem::take(&mut revoked.renewed) && !waiting
                    };
                    if state.revoked.take_if(done).is_some() {
                        return;
                    }
                }
            });
        }
        state.revoked = Some(Box::new(Revoked { pages, renewed: true }));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_late_page_brings_only_what_it_changed() {
        let mut revoked = Revoked { pages: Extents::default(), renewed: true };
        revoked.pages.write(100, "abcdef".into());
        assert_eq!(revoked.changed_by(100, &"aXYdef??".into()), [1..3, 6..8]);
        assert_eq!(revoked.changed_by(100, &"abYdef??".into()), [1..2, 6..8]);
    }
}
