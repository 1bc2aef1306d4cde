//! Calls about a file's extent rather than its bytes: truncate, fallocate, and seeking holes.

use std::ops::Range;
use std::pin::pin;

use plait_proto::change::{Commit, Op};
use plait_proto::oss::{Alter, Alteration, Pass, Seek};
use plait_proto::size::SizeChange;
use plait_proto::{Attr, FsError, FsResult, INLINE_BYTES, Lease, MAX_FILE_BYTES, Stripe};

use crate::allowance::BLOCK_BYTES;
use crate::cancel::unless_cancelled;
use crate::data_cache::zeros;
use crate::hold::Want;
use crate::node::State;
use crate::objects::{Striped, all};
use crate::{Client, File, Hold, Position, Writer};

/// What `fallocate` does to a range.
#[derive(Clone, Copy, Debug)]
pub struct Allocation {
    pub zero: bool,
    pub reserve: bool,
    pub extend: bool,
}

impl State {
    /// Whether a truncate frees anything. One to the same size frees what is reserved past it.
    fn is_cut_by(&self, size: u64, old_size: u64) -> bool {
        let reserved = self.attr.as_ref().and_then(Attr::objects).map_or(0, |o| o.reserved);
        size < old_size || size == old_size && size < reserved
    }
}

impl Client {
    /// Returns what the caller must [announce](Self::announce).
    pub async fn truncate(&self, file: &File, size: u64, drop_setid: bool) -> FsResult<SizeChange> {
        if size > MAX_FILE_BYTES {
            return Err(FsError::FileTooLarge);
        }
        let mut hold =
            self.hold_unprivileged(file, Want::WRITE.blocking_above(), drop_setid).await?;
        if hold.lease == Lease::Direct {
            // Every rank of an MPI job does this, and none should cost the others their leases.
            let old_size = self.shared_size(&hold).await?.0;
            if !hold.node.state.lock().is_cut_by(size, old_size) {
                return self.extend(&hold, size).await.map(|()| SizeChange::Grown(size));
            }
            drop(hold);
            hold = self.hold(&file.node, Want::EXCLUSIVE.blocking_above()).await?;
        }
        let node = &hold.node;
        let _io = unless_cancelled(pin!(node.locks().io.write())).await?;
        file.check()?;
        let is_cut = {
            let state = node.state.lock();
            state.is_cut_by(size, state.size())
        };
        if !is_cut {
            return self.extend(&hold, size).await.map(|()| SizeChange::Grown(size));
        }
        self.flush_unless_cancelled(node).await?;
        file.check()?;
        let time = node.state.lock().write_time();
        let result = self.change(Op::Shrink { ino: node.ino, size, time }, &[]).await;
        {
            let mut state = node.state.lock();
            let data = state.file_data();
            data.extents.remove(size..u64::MAX);
            (data.reach, data.purse) = (data.reach.min(size), None);
            // The MDS may have the new size and still owe the cut. It makes that good before it
            // grants another lease; what calls that have this one wrote meanwhile would be cut too.
            if let Err(error) = &result {
                (state.void, state.lost_writes) = (true, true);
                state.fail(error.clone());
            }
        }
        result.map(|_| SizeChange::Cut).inspect_err(|_| self.surrender(node))
    }

    /// Makes the file at least `size` long, and counts as a write.
    async fn extend(&self, hold: &Hold, size: u64) -> FsResult<()> {
        let node = &hold.node;
        // A small file takes room up to its end, holes included.
        let (striped, old_size) = self.shared_state(hold);
        let grown =
            if striped.is_none() { size.min(INLINE_BYTES).saturating_sub(old_size) } else { 0 };
        let _receipt = self.spend(hold, Some(old_size), grown).await?;
        let time = {
            let mut state = node.state.lock();
            if hold.lease == Lease::Exclusive {
                self.data.flush_later(node);
                let written = state.wrote(size);
                written.landed = written.landed.max(size);
                return Ok(());
            }
            state.write_time()
        };
        // The blocks that `fallocate` has left, so that what it has freed counts at once.
        let blocks =
            std::mem::take(&mut node.state.lock().file_data().blocks).into_iter().collect();
        let commit = Commit { ino: node.ino, size, time, extents: Vec::new(), blocks };
        self.change(Op::Commit(commit), &[]).await.map(drop)
    }

    pub async fn allocate(
        &self,
        file: &File,
        range: Range<u64>,
        how: Allocation,
        drop_setid: bool,
    ) -> FsResult<()> {
        if range.end > MAX_FILE_BYTES {
            return Err(FsError::FileTooLarge);
        }
        let writer = if how.zero { Writer::Append } else { Writer::Plain };
        let hold = self.hold_to_write(file, writer, drop_setid).await?;
        let node = &hold.node;
        let _io = unless_cancelled(pin!(node.locks().io.write())).await?;
        self.flush_unless_cancelled(node).await?;
        file.check()?;
        // Only a target can reserve space, so a small file gets objects too.
        let (striped, size) = self.shared_state(&hold);
        if how.reserve && !striped.as_ref().is_some_and(|file| file.reaches(range.end)) {
            let moved = if striped.is_none() { size.min(INLINE_BYTES) } else { 0 };
            let _receipt = self.spend(&hold, Some(0), moved.next_multiple_of(BLOCK_BYTES)).await?;
            let _turn = node.locks().committing.lock().await;
            self.change(Op::Promote { ino: node.ino, end: range.end }, &[]).await?;
        }
        let (striped, size) = self.shared_state(&hold);
        if let Some(striped) = striped {
            let reserved = if how.reserve { range.end.saturating_sub(range.start) } else { 0 };
            let receipt = self.spend(&hold, Some(range.start), reserved).await?;
            if how.reserve && !how.extend && range.end > size.max(striped.objects.reserved) {
                let _turn = node.locks().committing.lock().await;
                self.change(Op::Reserve { ino: node.ino, end: range.end }, &[]).await?;
            }
            if how.zero {
                let punch = |offset, length| Alteration::Punch { offset, length };
                let punched = self.alter_objects(&hold, &striped, range.clone(), punch).await;
                let mut state = node.state.lock();
                state.file_data().extents.remove(range.clone());
                state.file_data().purse.take_if(|_| !how.reserve);
                state.bypass(range.clone());
                punched?;
            }
            if how.reserve {
                let reserve = |offset, length| Alteration::Allocate { offset, length };
                let reserved = self.alter_objects(&hold, &striped, range.clone(), reserve).await;
                // What was paid for and not reserved must be paid for again.
                reserved.inspect_err(|_| node.state.lock().file_data().purse = None)?;
            }
            // The view counts new blocks only for a file that has been written.
            if hold.lease == Lease::Exclusive {
                self.extend(&hold, 0).await?;
            }
            drop(receipt);
        } else if how.zero {
            let stored = size.min(INLINE_BYTES);
            for (offset, bytes) in zeros(range.start.min(stored)..range.end.min(stored)) {
                self.write_behind(file, &hold, Position::At(offset), bytes, false).await?;
            }
        }
        self.extend(&hold, if how.extend { range.end } else { 0 }).await?;
        if how.zero && self.regime().is_some() {
            // The next call, on any file, may need the room that this has freed.
            self.flush_all(node).await;
        }
        file.check()
    }

    async fn alter_objects(
        &self,
        hold: &Hold,
        file: &Striped,
        range: Range<u64>,
        how: fn(u64, u64) -> Alteration,
    ) -> FsResult<()> {
        let pass = self.pass(hold);
        let alter = |(stripe, span): (Stripe, Range<u64>)| async move {
            let slot = self.servers.slot(stripe.target).await;
            let (object, how) = (file.locate(stripe), how(span.start, span.end - span.start));
            let call = Alter { pass, tag: slot.tag(), object, how, time: None };
            let stat = self.call_object(&object, &call).await?;
            hold.node.state.lock().file_data().blocks.insert(stripe.id, stat.blocks);
            Ok(())
        };
        let calls: Vec<_> = file.layout.spans(range).map(alter).collect();
        all(calls).await.map(drop)
    }

    /// The first hole, or the first data, at or after `offset`.
    pub async fn seek(&self, file: &File, offset: u64, hole: bool) -> FsResult<u64> {
        let hold = self.hold_to_read(file, false).await?;
        let _io = unless_cancelled(pin!(hold.node.locks().io.read())).await?;
        let size = match hold.lease {
            Lease::Direct => self.shared_size(&hold).await?.0,
            _ => hold.node.state.lock().size(),
        };
        if offset >= size {
            return Err(FsError::NoSuchOffset);
        }
        self.flush_unless_cancelled(&hold.node).await?;
        let inline = match self.shared_state(&hold).0 {
            Some(file) if hold.lease != Lease::Direct => {
                self.learn_lengths(&hold, &file).await?;
                None
            }
            // Under Direct this brings the objects and lengths that other nodes have recorded.
            _ => self.read_inline(&hold).await?,
        };
        let found = match (inline, self.shared_state(&hold).0) {
            (Some((_, data)), _) if hole => Some(offset.max(data.len() as u64)),
            (Some((_, data)), _) => Some(offset).filter(|offset| *offset < data.len() as u64),
            (None, file) => {
                let file = file.ok_or(FsError::LeaseLost)?;
                self.seek_objects(self.pass(&hold), &file, offset..size, hole).await?
            }
        };
        found.filter(|found| *found < size).or(hole.then_some(size)).ok_or(FsError::NoSuchOffset)
    }

    pub(crate) async fn seek_objects(
        &self,
        pass: Pass,
        file: &Striped,
        range: Range<u64>,
        hole: bool,
    ) -> FsResult<Option<u64>> {
        let seek = |(stripe, span): (Stripe, Range<u64>)| async move {
            let object = file.locate(stripe);
            let found =
                self.call_object(&object, &Seek { pass, object, offset: span.start, hole }).await?;
            let found = found.or(hole.then_some(span.start));
            Ok(found.filter(|found| span.contains(found)).map(|found| stripe.file_offset(found)))
        };
        let calls: Vec<_> = file.layout.spans(range).map(seek).collect();
        Ok(all(calls).await?.into_iter().flatten().min())
    }
}
