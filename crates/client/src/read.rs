//! Reading: from the cache under a lease that allows it, and otherwise from the servers.

use std::ops::Range;
use std::pin::pin;
use std::time::Duration;

use bytes::Bytes;
use plait_host::Instant;
use plait_proto::mds::{GetAttr, ReadInline};
use plait_proto::{Attr, FsError, FsResult, INLINE_BYTES, Lease, Stamp};

use crate::cancel::{cancel_when, unless_cancelled};
use crate::data_cache::{is_hole, overlap, zeros};
use crate::hold::Want;
use crate::objects::Striped;
use crate::{Client, File, Hold, Job};

/// Too short for a file to settle and a target to be lost and replaced.
const LENGTHS_HOLD_FOR: Duration = Duration::from_secs(1);

pub(crate) type Pieces = Vec<(u64, Bytes)>;

pub(crate) fn joined(pieces: Pieces) -> Vec<Bytes> {
    pieces.into_iter().map(|(_, bytes)| bytes).collect()
}

/// `range` of a file that is `data` and then zeros.
fn from_inline(data: &Bytes, range: Range<u64>) -> Pieces {
    let clamp = |offset: u64| offset.min(data.len() as u64) as usize;
    let part = data.slice(clamp(range.start)..clamp(range.end));
    let rest = zeros(range.start + part.len() as u64..range.end);
    (!part.is_empty()).then_some((range.start, part)).into_iter().chain(rest).collect()
}

/// What there is of `wanted` in a file of `size` bytes.
fn within(wanted: &Range<u64>, size: u64) -> Range<u64> {
    wanted.start.min(size)..wanted.end.min(size)
}

enum Next {
    Done(Vec<Bytes>),
    Wait,
    /// Fetch the second range, with the first kept from eviction.
    Fetch(Range<u64>, Range<u64>),
    Bypass,
}

impl Client {
    /// Gets the lease for a read. With `mapped`, the bytes may be kept by the cache above.
    pub async fn hold_to_read(&self, file: &File, mapped: bool) -> FsResult<Hold> {
        self.prefer_reading(&file.node);
        let hold = self.hold(&file.node, Want { must_cache: mapped, mapped, ..Want::READ }).await?;
        file.check_locks().map(|()| hold)
    }

    /// The bytes from `offset`, fewer only at the end of the file. `uncached` is `O_DIRECT`.
    pub async fn read(
        &self,
        file: &File,
        hold: &Hold,
        offset: u64,
        length: u32,
        mut uncached: bool,
    ) -> FsResult<Vec<Bytes>> {
        let wanted = offset..offset.saturating_add(length.into());
        if hold.lease == Lease::Direct {
            return Box::pin(self.read_shared(hold, wanted)).await;
        }
        let node = &hold.node;
        let _io = unless_cancelled(pin!(node.locks().io.read())).await?;
        let mut first = true;
        loop {
            let changed = node.changed.notified();
            let (next, range) = {
                let mut state = node.state.lock();
                if state.void && state.lost_writes {
                    return Err(FsError::LeaseLost);
                }
                let size = state.size();
                let range = within(&wanted, size);
                let inline = state.attr.as_ref().and_then(|attr| attr.objects()).is_none();
                let edition = self.start_edition(&mut state);
                let data = state.file_data();
                let next = if range.is_empty() {
                    Next::Done(Vec::new())
                } else if uncached && !data.is_unlanded(&range) {
                    Next::Bypass
                } else if let Some(parts) = data.extents.get(range.clone()) {
                    Next::Done(parts)
                } else {
                    let gaps = data.extents.gaps(range.clone());
                    let mut missing = gaps[0].start..gaps[gaps.len() - 1].end;
                    if data.fetching.iter().any(|fetch| gaps.iter().any(|gap| overlap(fetch, gap)))
                    {
                        Next::Wait
                    } else {
                        if inline && missing.start < INLINE_BYTES {
                            missing = 0..missing.end.max(size.min(INLINE_BYTES));
                        }
                        missing = edition.map_or(missing.clone(), |of| of.blocks(&missing));
                        let guarded = range.start.min(missing.start)..wanted.end.max(missing.end);
                        data.fetching.push(guarded.clone());
                        Next::Fetch(guarded, missing)
                    }
                };
                (next, range)
            };
            if std::mem::take(&mut first) && !uncached && !range.is_empty() {
                self.read_ahead(file, range.clone(), matches!(next, Next::Fetch(..)));
            }
            match next {
                Next::Done(parts) => return Ok(parts),
                Next::Wait => unless_cancelled(pin!(changed)).await?,
                Next::Bypass => {
                    let pieces = self.load(hold, range.clone()).await?;
                    let mut state = node.state.lock();
                    if within(&wanted, state.size()) == range
                        && !state.file_data().is_unlanded(&range)
                    {
                        return Ok(joined(pieces));
                    }
                    // A write came between, and only the cache can put the two in order.
                    uncached = false;
                }
                Next::Fetch(guarded, missing) => {
                    if let Some(parts) = self.fetch(hold, guarded, missing, &wanted).await? {
                        return Ok(parts);
                    }
                }
            }
        }
    }

    /// Loads `missing` into the cache, lifts the guard, and returns `wanted` as it is then, unless
    /// the file has grown by bytes that are not here.
    async fn fetch(
        &self,
        hold: &Hold,
        guarded: Range<u64>,
        missing: Range<u64>,
        wanted: &Range<u64>,
    ) -> FsResult<Option<Vec<Bytes>>> {
        let node = &hold.node;
        let loaded = match self.below.get() {
            Some(_) => Box::pin(self.load_through(hold, missing)).await,
            None => self.load(hold, missing).await,
        };
        let result = {
            let mut state = node.state.lock();
            let result = loaded.map(|pieces| {
                self.data.keep(node.ino, &mut state, pieces);
                let range = within(wanted, state.size());
                state.file_data().extents.get(range)
            });
            let fetching = &mut state.file_data().fetching;
            fetching.iter().position(|other| *other == guarded).map(|at| fetching.swap_remove(at));
            self.table.recount(&mut state);
            result
        };
        node.changed.notify_waiters();
        self.trim_data();
        result
    }

    /// What the servers have of `range`, under a lease that tells us the size.
    pub(crate) async fn load(&self, hold: &Hold, range: Range<u64>) -> FsResult<Pieces> {
        loop {
            let (striped, stored) = {
                let mut state = hold.node.state.lock();
                let attr = state.attr.as_ref().ok_or(FsError::LeaseLost)?;
                let (striped, committed) = (Striped::of(attr), attr.size);
                let stored = match striped {
                    Some(_) => committed.max(state.file_data().reach),
                    None => committed.min(INLINE_BYTES),
                };
                (striped, range.start..stored.clamp(range.start, range.end))
            };
            let mut pieces = match striped {
                _ if stored.is_empty() => Vec::new(),
                Some(file) => {
                    let pieces = self.read_objects(self.pass(hold), &file, stored.clone()).await?.0;
                    let is_short = pieces.iter().any(|(_, bytes)| is_hole(bytes));
                    if is_short && Box::pin(self.learn_lengths(hold, &file)).await? {
                        continue;
                    }
                    pieces
                }
                None => match self.read_inline(hold).await? {
                    Some((_, data)) => from_inline(&data, stored.clone()),
                    None => continue,
                },
            };
            pieces.extend(zeros(stored.end..range.end));
            return Ok(pieces);
        }
    }

    /// An object that ends early has a hole there, unless it was synced at a greater length. The
    /// MDS records those without a recall. Says whether it had news.
    pub(crate) async fn learn_lengths(&self, hold: &Hold, file: &Striped) -> FsResult<bool> {
        {
            let mut state = hold.node.state.lock();
            let is_due = |asked: Instant| asked.elapsed() >= LENGTHS_HOLD_FOR;
            if state.lease != Some(Lease::Read) {
                return Ok(false);
            }
            if !state.file_data().lengths_asked.is_none_or(is_due) {
                return Ok(state.attr.as_ref().and_then(Attr::objects) != Some(&file.objects));
            }
        }
        let asked = Instant::now();
        self.read_inline(hold).await?;
        let mut state = hold.node.state.lock();
        state.file_data().lengths_asked = Some(asked);
        Ok(state.attr.as_ref().and_then(Attr::objects) != Some(&file.objects))
    }

    /// The size and the data, unless the file turns out to have objects.
    pub(crate) async fn read_inline(&self, hold: &Hold) -> FsResult<Option<(u64, Bytes)>> {
        let answer = self.ask(&ReadInline(hold.node.ino)).await?;
        self.absorb(&answer.reply, answer.origin, true, |_, _, _| ());
        let attr = answer.reply.attr;
        Ok(attr.objects().is_none().then_some((attr.size, answer.payload)))
    }

    /// The size now of a file under Direct, and a version that changes when it is extended by
    /// anything but a write to its objects.
    pub(crate) async fn shared_size(&self, hold: &Hold) -> FsResult<(u64, Option<Stamp>)> {
        let attr = self.ask(&GetAttr(hold.node.ino)).await?.reply.attr;
        let mut state = hold.node.state.lock();
        let reach = &mut state.file_data().reach;
        *reach = attr.size.max(*reach);
        Ok((*reach, attr.file().map(|file| file.data_version)))
    }

    /// Where a file under Direct has its objects, and a size that it is known to have reached.
    pub(crate) fn shared_state(&self, hold: &Hold) -> (Option<Striped>, u64) {
        let mut state = hold.node.state.lock();
        (state.attr.as_ref().and_then(Striped::of), state.size().max(state.file_data().reach))
    }

    async fn read_shared(&self, hold: &Hold, wanted: Range<u64>) -> FsResult<Vec<Bytes>> {
        let (file, known) = loop {
            if let (Some(file), known) = self.shared_state(hold) {
                break (file, known);
            }
            if let Some((size, data)) = self.read_inline(hold).await? {
                return Ok(joined(from_inline(&data, within(&wanted, size))));
            }
        };
        // The size first: read before it, a hole could be bytes that were on their way.
        let (mut size, mut version) =
            if wanted.end > known { self.shared_size(hold).await? } else { (known, None) };
        while (wanted.start + 1..wanted.end).contains(&size) {
            // The bytes and the end of the file must be of one moment. The last object gives both
            // at once, if the file has not grown in any other way meanwhile.
            let unit_end =
                file.layout.pieces(size..wanted.end).next().map_or(size, |piece| piece.file.end);
            let (pieces, found_end) =
                self.read_shared_objects(hold, &file, wanted.start..unit_end).await?;
            let (later, later_version) = self.shared_size(hold).await?;
            if later == size || (later < unit_end && later_version == version) {
                let end = found_end.clamp(size, later);
                let kept =
                    |(at, bytes): (u64, Bytes)| bytes.slice(..bytes.len().min((end - at) as usize));
                return Ok(pieces.into_iter().filter(|(at, _)| *at < end).map(kept).collect());
            }
            (size, version) = (later, later_version);
        }
        Ok(joined(self.read_shared_objects(hold, &file, within(&wanted, size)).await?.0))
    }

    fn read_ahead(&self, file: &File, read: Range<u64>, missed: bool) {
        let (advice, behind) = {
            let mut ahead = file.ahead.lock();
            if missed {
                ahead.missed();
            }
            // With a cache below, a wrong guess is cheap or fills that.
            if self.below.get().is_some() {
                ahead.presume_stream(&read);
            }
            let advice = ahead.advise(read, self.tuning.read_ahead_bytes, self.data.limit / 4);
            (advice, ahead.take_behind())
        };
        // A page that is written back late is compared with what was cached of it.
        if let Some(behind) = behind.filter(|_| file.node.state.lock().pages.is_none()) {
            self.drop_behind(&file.node, behind);
        }
        for range in advice.into_iter().filter(|range| !self.is_stalled(file, range.clone())) {
            let (client, node) = (self.clone(), file.node.clone());
            self.start(Job::run(self.jobs.current(), async move {
                let Some(hold) = Hold::take_steady(&node, &mut node.state.lock()) else { return };
                let Ok(_io) = node.locks().io.try_read() else { return };
                let missing = {
                    let mut state = node.state.lock();
                    let striped = state.attr.as_ref().is_some_and(|attr| attr.objects().is_some());
                    let mut range = range.start..range.end.min(state.size());
                    let edition = client.edition_in(&state).filter(|_| !range.is_empty());
                    let data = state.file_data();
                    if let Some(edition) = edition {
                        // The read before may be fetching the first of these blocks.
                        range = edition.blocks(&range);
                        let shared = data.fetching.iter().find(|f| f.contains(&range.start));
                        range.start = shared.map_or(range.start, |f| f.end.min(range.end));
                    }
                    let gaps = data.extents.gaps(range).into_iter();
                    let hull = gaps.reduce(|first, last| first.start..last.end).filter(|_| striped);
                    let hull = hull.map(|hull| edition.map_or(hull.clone(), |of| of.blocks(&hull)));
                    let free =
                        |hull: &Range<u64>| !data.fetching.iter().any(|other| overlap(other, hull));
                    let Some(missing) = hull.filter(free) else { return };
                    data.fetching.push(missing.clone());
                    missing
                };
                // If it fails, so will the read that needs it.
                let fetch = pin!(client.fetch(&hold, missing.clone(), missing.clone(), &(0..0)));
                drop(cancel_when(client.not_worth_waiting(&node, missing), fetch).await);
            }));
        }
    }
}
