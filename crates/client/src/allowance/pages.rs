//! Room for what a mapping stores.
//!
//! The kernel does not say when a page is stored to, and a page that cannot be written back is
//! dropped, perhaps with nobody left to tell. So a hole is paid for when its page is filled, where
//! a refusal is a `SIGBUS`, as on a local filesystem. What was only read is given back when the
//! pages are revoked.

use std::ops::Range;

use bytes::Bytes;
use plait_proto::{FsError, FsResult, Lease, Stamp};
use rangemap::RangeSet;

use super::{BLOCK_BYTES, Purse, total, whole_blocks};
use crate::node::State;
use crate::{Client, Hold};

/// With more ranges than this paid for, the pages are revoked.
const MAX_MAPPED_RANGES: usize = 1 << 16;

/// The blocks of `range` that have only zeros in `parts`, which begin where it does.
fn zero_blocks(range: &Range<u64>, parts: &[Bytes]) -> RangeSet<u64> {
    let mut blocks = RangeSet::from_iter([whole_blocks(range, BLOCK_BYTES)]);
    let mut at = range.start;
    for mut part in parts.iter().map(Bytes::as_ref) {
        while !part.is_empty() {
            let block = whole_blocks(&(at..at + 1), BLOCK_BYTES);
            let (inside, rest) = part.split_at(part.len().min((block.end - at) as usize));
            if inside.iter().any(|byte| *byte != 0) {
                blocks.remove(block);
            }
            (at, part) = (at + inside.len() as u64, rest);
        }
    }
    blocks
}

impl Purse {
    fn unpaid_of(&self, blocks: &RangeSet<u64>) -> Vec<Range<u64>> {
        blocks.iter().flat_map(|range| self.unpaid(range.clone())).collect()
    }

    fn prepay(&mut self, blocks: &RangeSet<u64>, regime: Stamp) -> Result<(), u64> {
        let unpaid = self.unpaid_of(blocks);
        self.take(total(&unpaid), regime).map(|()| self.mapped.extend(unpaid))
    }
}

impl Client {
    /// Comes before the cache above is given `parts`, from `offset`. Fails if they could not be
    /// written back, and `may_store` says that the reader has the file mapped for that.
    /// `LeaseLost` means that the read is worth another try.
    pub async fn reserve_pages<F: Future<Output = bool>>(
        &self,
        hold: &Hold,
        (offset, parts): (u64, &[Bytes]),
        may_store: impl Fn() -> F,
    ) -> FsResult<()> {
        let length = parts.iter().map(|part| part.len() as u64).sum();
        if hold.lease != Lease::Exclusive || length == 0 {
            return Ok(());
        }
        let mut reserved = self.check_lengths(hold, Some(offset), length);
        if let Some(regime) = self.regime().filter(|_| reserved.is_ok()) {
            let pages = (offset..offset + length, parts);
            reserved = Box::pin(self.prepay(hold, regime, pages, &may_store)).await;
        }
        let Err(error) = reserved else { return Ok(()) };
        if !may_store().await {
            return Ok(());
        }
        if error == FsError::QuotaExceeded && !hold.node.state.lock().purse().mapped.is_empty() {
            self.surrender(&hold.node);
            return Err(FsError::LeaseLost);
        }
        Err(error)
    }

    async fn prepay<F: Future<Output = bool>>(
        &self,
        hold: &Hold,
        regime: Stamp,
        (range, parts): (Range<u64>, &[Bytes]),
        may_store: &impl Fn() -> F,
    ) -> FsResult<()> {
        let node = &hold.node;
        if node.state.lock().purse().is_unlimited(regime) {
            return Ok(());
        }
        let holes = zero_blocks(&range, parts);
        if node.state.lock().purse().unpaid_of(&holes).is_empty() {
            return Ok(());
        }
        // Most accounts have no limit, which is cheaper to find out than who has a mapping.
        if node.state.lock().purse().left.regime < regime {
            let _alone = node.locks().spending.write().await;
            if self.renew(node, 0).await? > 0 {
                return Ok(());
            }
        }
        let has_mapper = !node.state.lock().purse().mapped.is_empty();
        if has_mapper || may_store().await {
            let pay = |state: &mut State, regime| state.purse().prepay(&holes, regime);
            self.spend_limited(hold, Some(range.start), pay).await?;
        }
        if node.state.lock().purse().mapped.len() > MAX_MAPPED_RANGES {
            self.surrender(node);
        }
        Ok(())
    }
}
