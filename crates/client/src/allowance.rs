//! Quotas on bytes: before a write may grow a file, the MDS has promised it the room.

mod pages;

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use plait_proto::mds::GetAttr;
use plait_proto::quota::{Allow, Allowance, Ownership, Regime};
use plait_proto::{Attr, FsError, FsResult, Generation, INLINE_BYTES, Ino, MAX_FILE_BYTES, Stamp};
use rangemap::RangeSet;
use tokio::sync::RwLockReadGuard;

use crate::node::{Node, Phase, State};
use crate::objects::Striped;
use crate::{Client, Hold};

/// Targets give space in blocks of this size, at least.
pub(crate) const BLOCK_BYTES: u64 = 4096;
/// The MDS counts a small file in blocks of this size.
const SMALL_BLOCK_BYTES: u64 = 512;
/// A longer range that is paid for is not given up for a write elsewhere.
const WORTH_KEEPING_BYTES: u64 = 1 << 20;

/// What is left of an allowance.
pub(crate) struct Purse {
    /// It holds for this lease and these accounts.
    terms: Option<(Stamp, Ownership)>,
    left: Allowance,
    /// Bytes that take no more room if they are written again.
    paid: Range<u64>,
    /// That of the objects which `paid` is about. Holes take room in the MDS, and none in objects.
    generation: Option<Generation>,
    /// Holes that a mapping may store to, and that have been paid for in advance.
    mapped: RangeSet<u64>,
}

/// While a write has this, what it paid is not yet to be seen in the file.
pub(crate) type Receipt<'a> = Option<RwLockReadGuard<'a, ()>>;

fn total<'a>(ranges: impl IntoIterator<Item = &'a Range<u64>>) -> u64 {
    ranges.into_iter().map(|range| range.end - range.start).sum()
}

fn whole_blocks(range: &Range<u64>, block: u64) -> Range<u64> {
    range.start / block * block..range.end.next_multiple_of(block)
}

impl Purse {
    /// The parts of `range` that have not been paid for.
    fn unpaid(&self, range: Range<u64>) -> impl Iterator<Item = Range<u64>> {
        let Range { start, end } = range;
        let sides = [start..end.min(self.paid.start), start.max(self.paid.end)..end];
        let sides = sides.into_iter().filter(|side| !side.is_empty());
        sides.flat_map(|side| Vec::from_iter(self.mapped.gaps(&side)))
    }

    /// Fails with the cost if that is more than is left.
    fn take(&mut self, cost: u64, regime: Stamp) -> Result<(), u64> {
        if cost > 0 && (self.left.regime < regime || self.left.bytes < cost) {
            return Err(cost);
        }
        self.left.bytes -= if self.left.bytes == Allowance::UNLIMITED { 0 } else { cost };
        Ok(())
    }

    fn is_unlimited(&self, regime: Stamp) -> bool {
        self.left.regime >= regime && self.left.bytes == Allowance::UNLIMITED
    }

    /// Fails with the cost if that is more than is left.
    fn pay(&mut self, range: Range<u64>, surcharge: u64, regime: Stamp) -> Result<(), u64> {
        let is_small = self.generation.is_none() && range.end <= INLINE_BYTES;
        let block = if is_small { SMALL_BLOCK_BYTES } else { BLOCK_BYTES };
        let (Range { start, end }, paid) = (whole_blocks(&range, block), self.paid.clone());
        self.take(surcharge + total(&Vec::from_iter(self.unpaid(start..end))), regime)?;
        if start < end {
            self.mapped.remove(start..end);
        }
        if start <= paid.end && paid.start <= end {
            self.paid = start.min(paid.start)..end.max(paid.end);
        } else if paid.end - paid.start < WORTH_KEEPING_BYTES {
            self.paid = start..end;
        }
        Ok(())
    }
}

/// How far a file is known to have no hole that it would have to pay for.
fn dense(attr: &Attr) -> u64 {
    let end = attr.size.max(attr.objects().map_or(0, |objects| objects.reserved));
    match attr.objects() {
        _ if attr.data_bytes() < end => 0,
        Some(_) => end.next_multiple_of(BLOCK_BYTES),
        None => end.next_multiple_of(SMALL_BLOCK_BYTES),
    }
}

impl State {
    fn terms(&self) -> Option<(Stamp, Ownership)> {
        Some((self.grant, Ownership::of(self.attr.as_ref()?)))
    }

    fn range_of_write(&self, offset: Option<u64>, length: u64) -> Range<u64> {
        let start = offset.unwrap_or(self.size()).min(MAX_FILE_BYTES);
        start..start.saturating_add(length).min(MAX_FILE_BYTES)
    }

    /// Pays for writing `range`, or fails with the cost. A small file takes room up to its end,
    /// and whole blocks once it is promoted.
    fn pay(&mut self, mut range: Range<u64>, regime: Stamp) -> Result<(), u64> {
        let (size, mut surcharge) = (self.size(), 0);
        if self.attr.as_ref().is_some_and(|attr| attr.objects().is_none()) && size <= INLINE_BYTES {
            if range.end <= INLINE_BYTES {
                range.start = range.start.min(size);
            } else if range.start >= size.next_multiple_of(BLOCK_BYTES) {
                surcharge =
                    size.next_multiple_of(BLOCK_BYTES) - size.next_multiple_of(SMALL_BLOCK_BYTES);
            }
        }
        self.purse().pay(range, surcharge, regime)
    }

    /// The room that the file takes, with all that has been written here, or may be by a mapping.
    fn held(&self) -> u64 {
        let Some(mut attr) = self.view().or_else(|| self.attr.clone()) else { return 0 };
        if let Some((file, data)) = attr.file_mut().zip(self.data.as_ref()) {
            let mapped = data.purse.iter().flat_map(|purse| purse.mapped.iter());
            let unlanded = data.dirty.iter().chain(data.landing.iter()).chain(mapped);
            let blocks =
                RangeSet::from_iter(unlanded.map(|range| whole_blocks(range, BLOCK_BYTES)));
            file.buffered_bytes = total(blocks.iter());
        }
        attr.bytes()
    }

    fn purse(&mut self) -> &mut Purse {
        let terms = self.terms();
        let kept = self.file_data().purse.take().filter(|purse| purse.terms == terms);
        let generation = self.attr.as_ref().and_then(Attr::objects).map(|o| o.generation);
        let purse = match kept {
            Some(purse) if purse.generation == generation => purse,
            Some(purse) => Purse { paid: 0..0, generation, ..purse },
            None => {
                // Not the view with our own writes: it counts bytes that replace others twice.
                let stored = self.attr.as_ref().filter(|attr| attr.size == self.size());
                let paid = 0..stored.map_or(0, dense);
                Purse {
                    terms,
                    left: Allowance::default(),
                    paid,
                    generation,
                    mapped: RangeSet::new(),
                }
            }
        };
        self.file_data().purse.insert(purse)
    }

    /// Takes the allowance that came with a new file.
    pub(crate) fn endow(&mut self, allowance: Allowance) {
        if allowance.bytes > 0 {
            self.purse().left = allowance;
        }
    }
}

impl Client {
    pub(crate) fn learn_regime(&self, Regime { since, has_limits }: Regime) {
        self.regime.fetch_max(since.0 << 1 | u64::from(has_limits), Relaxed);
    }

    /// `None` while nobody has a limit on bytes.
    pub(crate) fn regime(&self) -> Option<Stamp> {
        Some(self.regime.load(Relaxed)).filter(|word| word & 1 == 1).map(|word| Stamp(word >> 1))
    }

    /// Pays for writing `length` bytes at `offset`, or else at the end, if they can be stored there.
    pub(crate) async fn spend<'a>(
        &self,
        hold: &'a Hold,
        offset: Option<u64>,
        length: u64,
    ) -> FsResult<Receipt<'a>> {
        self.check_lengths(hold, offset, length)?;
        let Some(regime) = self.regime().filter(|_| length > 0) else { return Ok(None) };
        if hold.node.state.lock().purse().is_unlimited(regime) {
            return Ok(None);
        }
        let pay =
            |state: &mut State, regime| state.pay(state.range_of_write(offset, length), regime);
        Box::pin(self.spend_limited(hold, offset, pay)).await
    }

    fn check_lengths(&self, hold: &Hold, offset: Option<u64>, length: u64) -> FsResult<()> {
        if offset
            .is_some_and(|offset| !self.targets.may_be_too_large(offset.saturating_add(length)))
        {
            return Ok(());
        }
        let state = hold.node.state.lock();
        let range = state.range_of_write(offset, length);
        let attr = state.attr.as_ref().filter(|_| self.targets.may_be_too_large(range.end));
        attr.map_or(Ok(()), |attr| self.targets.check_lengths(attr, range))
    }

    /// Asks for allowances until `pay` succeeds, for bytes at `offset`, or else at the end.
    async fn spend_limited<'a>(
        &self,
        hold: &'a Hold,
        offset: Option<u64>,
        pay: impl Fn(&mut State, Stamp) -> Result<(), u64>,
    ) -> FsResult<Receipt<'a>> {
        let node = &hold.node;
        let pay = || self.regime().map_or(Ok(()), |regime| pay(&mut node.state.lock(), regime));
        let receipt = node.locks().spending.read().await;
        if pay().is_ok() {
            return Ok(Some(receipt));
        }
        drop(receipt);
        let alone = node.locks().spending.write().await;
        let mut is_exact = false;
        while let Err(cost) = pay() {
            if self.renew(node, cost).await? < cost {
                if std::mem::replace(&mut is_exact, true) {
                    return Err(FsError::QuotaExceeded);
                }
                // Dirty bytes count in full, though some may replace others.
                self.flush_all(node).await;
                let start = node.state.lock().range_of_write(offset, 0).start;
                let stored = self.stored_from(hold, start / BLOCK_BYTES * BLOCK_BYTES).await?;
                node.state.lock().purse().paid = stored;
            }
        }
        Ok(Some(alone.downgrade()))
    }

    /// Bytes around `start` that take room already, as the servers have them now.
    async fn stored_from(&self, hold: &Hold, start: u64) -> FsResult<Range<u64>> {
        let own = hold.node.state.lock().view();
        let attr = match own {
            Some(attr) => attr,
            None => self.ask(&GetAttr(hold.node.ino)).await?.reply.attr,
        };
        let (dense, size) = (dense(&attr), attr.size);
        Ok(match Striped::of(&attr) {
            None => 0..size.min(INLINE_BYTES).next_multiple_of(SMALL_BLOCK_BYTES),
            Some(_) if dense > 0 || start >= size => 0..dense,
            Some(file) => {
                let reach = file.reach().min(size);
                let hole = self.seek_objects(self.pass(hold), &file, start..reach, true).await?;
                start..hole.unwrap_or(reach).max(start).next_multiple_of(BLOCK_BYTES)
            }
        })
    }

    /// The caller has a hold, and `spending` to itself.
    async fn renew(&self, node: &Node, wanted: u64) -> FsResult<u64> {
        let (terms, held) = {
            let mut state = node.state.lock();
            state.purse().left = Allowance::default();
            (state.terms(), state.held())
        };
        let allowance = self.ask(&Allow { ino: node.ino, held, wanted }).await?.reply;
        let mut state = node.state.lock();
        if state.terms() == terms {
            state.purse().left = allowance;
        }
        Ok(allowance.bytes)
    }

    /// Gives an allowance back, unless it is in use this moment.
    pub(crate) async fn disallow(&self, ino: Ino) {
        let Some(node) = self.table.peek(ino) else { return };
        let Some(hold) = Hold::take_steady(&node, &mut node.state.lock()) else { return };
        let Some(alone) = node.locks().spending.try_write().ok().filter(|_| hold.lease.writes())
        else {
            return;
        };
        if node.state.lock().purse().mapped.is_empty() {
            self.flush_all(&node).await;
            return drop(self.renew(&node, 0).await);
        }
        // Only revoking the pages shows which of them a mapping has stored to.
        drop((alone, hold));
        self.surrender(&node);
        node.wait_until(|state| state.phase == Phase::Steady).await;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_blocks_that_may_be_new_are_paid_for() {
        let left = Allowance { regime: Stamp(5), bytes: 8192 };
        let mut purse = Purse {
            terms: None,
            left,
            paid: 0..4096,
            generation: Some(Generation(1)),
            mapped: RangeSet::new(),
        };
        assert_eq!(purse.pay(100..4000, 0, Stamp(6)), Ok(()));
        assert_eq!(purse.pay(4000..4100, 0, Stamp(6)), Err(4096), "the allowance is void");
        assert_eq!(purse.pay(4000..4100, 0, Stamp(5)), Ok(()));
        assert_eq!(purse.pay(4100..8192, 0, Stamp(5)), Ok(()));
        assert_eq!(purse.pay(20_000..21_000, 0, Stamp(5)), Err(8192));
        assert_eq!(purse.left.bytes, 4096);
    }
}
