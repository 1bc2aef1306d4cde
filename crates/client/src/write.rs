//! Writing: into the cache under Exclusive, and straight to the servers under Direct.

use std::ops::Range;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use plait_proto::change::{Commit, Op, SetAttr};
use plait_proto::oss::WriteMode;
use plait_proto::{FsError, FsResult, INLINE_BYTES, Lease, MAX_FILE_BYTES, MAX_PAYLOAD_BYTES};

use crate::cancel::{is_cancelled, unless_cancelled};
use crate::hold::Want;
use crate::node::Node;
use crate::objects::{Parcel, all, extents, parcels};
use crate::{Client, File, Hold};

/// A writer that finds no room for this long sends its own bytes: the room may be taken by bytes
/// for a server that is away.
const ROOM_PATIENCE: Duration = Duration::from_secs(1);
const CHUNK_BYTES: u64 = MAX_PAYLOAD_BYTES as u64;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Position {
    At(u64),
    End,
}

/// Where a write comes from, which decides the lease that it needs.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Writer {
    Plain,
    /// Only the Exclusive holder knows where the end is.
    Append,
    /// It passes through the cache above, and stays there.
    ThroughCache,
}

fn span(offset: u64, data: &Bytes) -> FsResult<Range<u64>> {
    let end = offset.checked_add(data.len() as u64).filter(|end| *end <= MAX_FILE_BYTES);
    Ok(offset..end.ok_or(FsError::FileTooLarge)?)
}

impl Client {
    /// Gets the lease for a write, and first takes away what a write must: capabilities, and with
    /// `drop_setid` the setuid and setgid bits.
    pub async fn hold_to_write(
        &self,
        file: &File,
        writer: Writer,
        drop_setid: bool,
    ) -> FsResult<Hold> {
        let want = match writer {
            Writer::Plain => Want::WRITE,
            Writer::Append => Want::EXCLUSIVE,
            Writer::ThroughCache => Want::EXCLUSIVE.blocking_above(),
        };
        self.hold_unprivileged(file, want, drop_setid).await
    }

    pub(crate) async fn hold_unprivileged(
        &self,
        file: &File,
        want: Want,
        drop_setid: bool,
    ) -> FsResult<Hold> {
        if !file.writable {
            return Err(FsError::BadHandle);
        }
        loop {
            file.check()?;
            let hold = self.hold(&file.node, want).await?;
            // The wait may have ended in an eviction, and the loss of the writer's locks.
            file.check()?;
            let privileged = file.node.state.lock().attr.as_ref().is_some_and(|attr| {
                attr.has_capability || (drop_setid && attr.mode != attr.unprivileged_mode())
            });
            if !privileged {
                return Ok(hold);
            }
            drop(hold);
            let set = SetAttr {
                ino: file.ino(),
                drop_setid,
                drop_capability: true,
                ..SetAttr::default()
            };
            Box::pin(self.setattr(set)).await?;
        }
    }

    /// Writes all of `data`, and returns where. With `uncached`, the servers have it by then.
    pub async fn write(
        &self,
        file: &File,
        hold: &Hold,
        position: Position,
        data: Bytes,
        uncached: bool,
    ) -> FsResult<u64> {
        let write = async {
            match (hold.lease, position) {
                (Lease::Exclusive, _) => {
                    let _io = unless_cancelled(pin!(hold.node.locks().io.read())).await?;
                    self.write_behind(file, hold, position, data, uncached).await
                }
                (Lease::Direct, Position::At(offset)) => {
                    Box::pin(self.write_shared(hold, offset, data)).await.map(|()| offset)
                }
                _ => Err(FsError::LeaseLost),
            }
        };
        self.after_abandoned_writes(hold, pin!(write)).await
    }

    /// How many bytes may be dirty after a write of `range`. However many wait for stalled targets,
    /// half of the usual room is left for the others.
    fn dirty_room(&self, node: &Node, range: Range<u64>) -> u64 {
        let (usual, stalled) = (self.data.dirty_limit, self.stalled_dirty_bytes());
        if stalled == 0 || self.stalls(node, range) {
            usual
        } else {
            usual.max(stalled + usual / 2)
        }
    }

    /// Reserves room for the dirty bytes of `range`, or says that there is none to be had.
    async fn reserve(&self, node: &Node, range: Range<u64>) -> bool {
        let (cache, bytes) = (&self.data, range.end - range.start);
        if bytes > cache.dirty_limit {
            return false;
        }
        let deadline = tokio::time::Instant::now() + ROOM_PATIENCE;
        loop {
            let landed = cache.landed.notified();
            // Tiny writes fill the cache with their bookkeeping long before they fill the limit.
            let crammed = cache.bytes() > cache.limit + cache.dirty_limit / 8;
            let room = self.dirty_room(node, range.clone());
            let take = |held: u64| {
                (held + bytes <= room && !(crammed && held > 0)).then_some(held + bytes)
            };
            if cache.unlanded.fetch_update(Relaxed, Relaxed, take).is_ok() {
                cache.jammed.store(false, Relaxed);
                return true;
            }
            if crammed || cache.unsent.load(Relaxed) > cache.dirty_limit / 4 {
                cache.pressure.notify_one();
            }
            if cache.jammed.load(Relaxed) || self.stalls(node, range.clone()) {
                return false;
            }
            if tokio::time::timeout_at(deadline, landed).await.is_err() {
                cache.jammed.store(true, Relaxed);
                return false;
            }
        }
    }

    /// The caller has the node's `io` lock.
    pub(crate) async fn write_behind(
        &self,
        file: &File,
        hold: &Hold,
        position: Position,
        data: Bytes,
        uncached: bool,
    ) -> FsResult<u64> {
        let (node, cache, length) = (&hold.node, &self.data, data.len() as u64);
        let offset = if let Position::At(offset) = position { Some(offset) } else { None };
        let receipt = self.spend(hold, offset, length).await?;
        // Near a full target the writer hears of it from this call, not from a later one.
        let likely = span(offset.unwrap_or_else(|| hold.size()), &data)?;
        let crowded = self.targets.any_crowded() && {
            let state = node.state.lock();
            state.attr.as_ref().is_some_and(|attr| self.targets.is_crowded(attr, likely.clone()))
        };
        let behind = !uncached && !crowded && self.reserve(node, likely.clone()).await;
        if !behind {
            self.await_targets(node, likely).await?;
            cache.unlanded.fetch_add(length, Relaxed);
        }
        let (range, full, overgrown) = {
            let mut state = node.state.lock();
            let offset = offset.unwrap_or(state.size());
            let range = span(offset, &data).inspect_err(|_| cache.release(length))?;
            if range.is_empty() {
                return Ok(offset);
            }
            if state.written.is_none() {
                cache.flush_later(node);
            }
            state.wrote(range.end);
            let overgrown = !hold.through_cache && state.bypass(range.clone());
            let file = state.file_data();
            file.writer = self.jobs.current().or(file.writer.take());
            let fresh: u64 = file.dirty.gaps(&range).map(|gap| gap.end - gap.start).sum();
            file.extents.write(offset, cache.metered(data));
            file.dirty.insert(range.clone());
            file.dirty_bytes += fresh;
            cache.release(length - fresh);
            if cache.unsent.fetch_add(fresh, Relaxed) + fresh > cache.dirty_limit / 2 && behind {
                cache.pressure.notify_one();
            }
            // The chunks that this write has completed need not wait for more.
            let chunks = offset / CHUNK_BYTES * CHUNK_BYTES..range.end / CHUNK_BYTES * CHUNK_BYTES;
            let run = file.dirty.get(&offset).map_or(offset, |run| run.start);
            (range, chunks.start.max(run.next_multiple_of(CHUNK_BYTES))..chunks.end, overgrown)
        };
        drop(receipt);
        if overgrown {
            self.surrender(node);
        }
        self.trim_data();
        if !behind {
            Box::pin(self.flush_range(node, range.clone())).await;
            if uncached {
                node.state.lock().file_data().evict(&range);
            }
            file.check()?;
        } else if !full.is_empty() {
            let (client, node) = (self.clone(), node.clone());
            self.runtime.spawn(plait_host::own(async move { client.push(&node, full).await }));
        }
        Ok(range.start)
    }

    async fn write_shared(&self, hold: &Hold, offset: u64, data: Bytes) -> FsResult<()> {
        let (ino, range) = (hold.node.ino, span(offset, &data)?);
        let _receipt = self.spend(hold, Some(offset), data.len() as u64).await?;
        self.await_targets(&hold.node, range.clone()).await?;
        let time = {
            let mut state = hold.node.state.lock();
            state.bypass(range.clone());
            state.write_time()
        };
        let (file, known) = loop {
            if let (Some(file), known) = self.shared_state(hold)
                && file.reaches(range.end)
            {
                break (file, known);
            }
            // The writes to one file that wait for its promotion must not take every slot.
            let _turn = match self.session.is_short_of_slots() {
                true => Some(unless_cancelled(pin!(hold.node.locks().committing.lock())).await?),
                false => None,
            };
            if range.end <= INLINE_BYTES {
                let extents = extents([(offset, data.len() as u64)]);
                let commit = Commit { ino, size: range.end, time, extents, blocks: Vec::new() };
                match self.change(Op::Commit(commit), std::slice::from_ref(&data)).await {
                    Err(FsError::Promoted) => {}
                    result => return result.map(drop),
                }
            }
            self.change(Op::Promote { ino, end: range.end }, &[]).await?;
        };
        let file = self.learn_existence(hold, &file, range.clone()).await?.unwrap_or(file);
        // If it was the MDS that kept us, it has not kept other nodes from writing since the death.
        if is_cancelled() {
            return Err(FsError::Interrupted);
        }
        let pass = self.pass(hold);
        let send = async |range: Range<u64>, mode: WriteMode| {
            let write = async |parcel: &Parcel| {
                let part = |file: &Range<u64>| {
                    data.slice((file.start - offset) as usize..(file.end - offset) as usize)
                };
                let payload = parcel.pieces.iter().map(|piece| part(&piece.file)).collect();
                self.write_parcel(pass, &file, (parcel, payload), Some(time), mode).await
            };
            let parcels = parcels(&file.layout, [range]);
            let mut writes = Vec::with_capacity(parcels.len());
            for parcel in &parcels {
                writes.push(write(parcel));
            }
            all(writes).await
        };
        // Readers learn the size from the objects, so the end must land after all that it reveals.
        let last =
            file.layout.pieces(range.clone()).last().map_or(offset, |piece| piece.file.start);
        let last = last.max(range.end.saturating_sub(CHUNK_BYTES));
        if last > known.max(offset) {
            send(offset..last, WriteMode::Hidden).await?;
            send(last..range.end, WriteMode::Shared).await?;
        } else {
            send(range.clone(), WriteMode::Shared).await?;
        }
        {
            let mut state = hold.node.state.lock();
            let reach = &mut state.file_data().reach;
            *reach = range.end.max(*reach);
        }
        self.record_existence(hold, &file, range).await
    }
}
