//! Getting dirty bytes to the servers, and their size and time to the MDS.
//!
//! A failure here is not returned: it is recorded with the node, where every descriptor that was
//! open finds it, and the lease is given up so that the size becomes what landed.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use bytes::Bytes;
use futures_util::future::join_all;
use plait_host::Instant;
use plait_proto::change::{Commit, Op};
use plait_proto::oss::{Pass, WriteMode};
use plait_proto::{FsResult, INLINE_BYTES, MAX_PAYLOAD_BYTES};

use crate::data_cache::overlap;
use crate::node::{Node, State};
use crate::objects::{Parcel, Striped, extents, gather, parcels};
use crate::{Client, Job};

pub(crate) const WHOLE_FILE: Range<u64> = 0..u64::MAX;
const SHORTEST_TICK: Duration = Duration::from_millis(10);
/// A promotion that takes longer most likely waits for its target.
const SLOW_PROMOTION: Duration = Duration::from_millis(500);

/// Dirty bytes on their way to a server.
struct Flight {
    number: u64,
    ranges: Vec<Range<u64>>,
}

fn total(ranges: &[Range<u64>]) -> u64 {
    ranges.iter().map(|range| range.end - range.start).sum()
}

fn end(ranges: &[Range<u64>]) -> u64 {
    ranges.last().map_or(0, |last| last.end)
}

/// The dirty parts of `within` that are not waiting for an earlier write of the same bytes.
fn sendable(state: &State, within: &Range<u64>) -> Vec<Range<u64>> {
    let Some(data) = &state.data else { return Vec::new() };
    let clip = |run: &Range<u64>| run.start.max(within.start)..run.end.min(within.end);
    let free = |run: Range<u64>| data.landing.gaps(&run).collect::<Vec<_>>();
    data.dirty.overlapping(within).map(clip).flat_map(free).collect()
}

impl Client {
    fn take_off(&self, state: &mut State, ranges: Vec<Range<u64>>) -> (Flight, Vec<Bytes>) {
        let data = state.file_data();
        let mut payload = Vec::new();
        for range in &ranges {
            payload.extend(data.extents.get(range.clone()).expect("dirty bytes are never evicted"));
            data.dirty.remove(range.clone());
            data.landing.insert(range.clone());
        }
        let bytes = total(&ranges);
        data.dirty_bytes -= bytes;
        data.landing_bytes += bytes;
        self.data.unsent.fetch_sub(bytes, Relaxed);
        let hull = ranges.first().map_or(0, |first| first.start)..end(&ranges);
        data.reach = data.reach.max(hull.end);
        data.last_flight += 1;
        data.flights.insert(data.last_flight, hull);
        (Flight { number: data.last_flight, ranges }, payload)
    }

    fn land(&self, node: &Arc<Node>, flight: Flight, result: FsResult<()>) {
        let mut state = node.state.lock();
        let has_pages = state.pages.is_some();
        let data = state.file_data();
        let bytes = total(&flight.ranges);
        let hull = data.flights.remove(&flight.number).unwrap_or_default();
        data.landing_bytes -= bytes;
        // A long stream would only push out what is read again.
        let full = bytes == MAX_PAYLOAD_BYTES as u64 && result.is_ok();
        data.streamed += if full { bytes } else { 0 };
        let passing = full && !has_pages && data.streamed > self.data.limit / 8;
        for range in flight.ranges {
            data.landing.remove(range.clone());
            if !(passing && data.evict(&range)) {
                self.data.is_clean(node.ino, range);
            }
        }
        self.data.release(bytes);
        match (&result, &mut state.written) {
            (Ok(()), Some(written)) => written.landed = written.landed.max(hull.end),
            (Ok(()), None) => {}
            (Err(error), _) => {
                tracing::error!(ino = %node.ino, "writes were lost: {error}");
                state.fail(error.clone());
                state.lost_writes = true;
            }
        }
        drop(state);
        node.changed.notify_waiters();
        if result.is_err() {
            self.surrender(node);
        }
    }

    /// Sends what can be sent of `range` now, and waits for that.
    pub(crate) async fn push(&self, node: &Arc<Node>, range: Range<u64>) {
        let writer = node.state.lock().data.as_ref().and_then(|data| data.writer.clone());
        Job::run(writer, self.send_dirty(node, range)).await;
    }

    async fn send_dirty(&self, node: &Arc<Node>, range: Range<u64>) {
        loop {
            let plan = {
                let mut state = node.state.lock();
                let ranges = sendable(&state, &range);
                if ranges.is_empty() || state.void {
                    return;
                }
                let striped = state.attr.as_ref().and_then(Striped::of);
                striped.filter(|file| file.reaches(end(&ranges))).map(|file| {
                    let pass = Pass { session: state.session, epoch: self.session.epoch() };
                    let time = state.written.map(|written| written.time);
                    let load = |parcel: Parcel| {
                        let ranges = parcel.pieces.iter().map(|piece| piece.file.clone()).collect();
                        (self.take_off(&mut state, ranges), parcel)
                    };
                    let flights: Vec<_> =
                        parcels(&file.layout, ranges).into_iter().map(load).collect();
                    (file, pass, time, flights)
                })
            };
            let Some((file, pass, time, flights)) = plan else {
                if self.push_inline(node).await {
                    return;
                }
                continue;
            };
            let file = &file;
            let fly = |((flight, payload), parcel): ((Flight, Vec<Bytes>), Parcel)| async move {
                let written = self
                    .write_parcel(pass, file, (&parcel, payload), time, WriteMode::Exclusive)
                    .await;
                let result = written.map(|stat| {
                    let mut state = node.state.lock();
                    let blocks = state.file_data().blocks.entry(parcel.stripe.id).or_default();
                    // Replies overtake each other, and writes only ever add blocks.
                    *blocks = stat.blocks.max(*blocks);
                });
                self.land(node, flight, result);
            };
            join_all(flights.into_iter().map(fly)).await;
            return self.trim_data();
        }
    }

    /// Sends a small file's dirty bytes to the MDS. False if the file now has objects for them.
    async fn push_inline(&self, node: &Arc<Node>) -> bool {
        let _turn = node.locks().committing.lock().await;
        let (small, end) = {
            let state = node.state.lock();
            let end = end(&sendable(&state, &WHOLE_FILE));
            match state.attr.as_ref().and_then(Striped::of) {
                Some(file) if file.reaches(end) => return false,
                _ if state.void || end == 0 => return true,
                striped => (striped.is_none() && state.size() <= INLINE_BYTES, end),
            }
        };
        if small {
            self.commit(node, true).await;
            return true;
        }
        let promote = Op::Promote { ino: node.ino, end };
        // Only a call of our own shows us that the target is stalled.
        let probe = async {
            tokio::time::sleep(SLOW_PROMOTION).await;
            self.await_targets_of(&promote).await;
            std::future::pending().await
        };
        let promoted = tokio::select! {
            biased;
            promoted = self.change(promote.clone(), &[]) => promoted,
            never = probe => never,
        };
        let Err(error) = promoted else { return false };
        let (flight, _) = {
            let mut state = node.state.lock();
            let ranges = sendable(&state, &WHOLE_FILE);
            self.take_off(&mut state, ranges)
        };
        self.land(node, flight, Err(error));
        true
    }

    /// Tells the MDS what has landed, and `with_data` gives it the dirty bytes that it can keep.
    /// The caller has `committing`.
    async fn commit(&self, node: &Arc<Node>, with_data: bool) {
        let (written, commit, flight, payload) = {
            let mut state = node.state.lock();
            let Some(written) = state.written.filter(|_| !state.void) else { return };
            let ranges = if with_data { sendable(&state, &(0..INLINE_BYTES)) } else { Vec::new() };
            let size = written.landed.max(end(&ranges));
            let extents =
                extents(ranges.iter().map(|range| (range.start, range.end - range.start)));
            let blocks =
                state.file_data().blocks.iter().map(|(id, blocks)| (*id, *blocks)).collect();
            let (flight, payload) = self.take_off(&mut state, ranges);
            (
                written,
                Commit { ino: node.ino, size, time: written.time, extents, blocks },
                flight,
                payload,
            )
        };
        let size = commit.size;
        let result = self.change(Op::Commit(commit), &gather(payload)).await.map(drop);
        let committed = result.is_ok();
        self.land(node, flight, result);
        let mut state = node.state.lock();
        let settled =
            state.written.is_some_and(|now| now.time == written.time && now.landed <= size)
                && state.data.as_ref().is_none_or(|data| data.unlanded_bytes() == 0);
        if committed && settled && !state.lost_writes {
            state.written = None;
            state.file_data().blocks.clear();
            state.file_data().writer = None;
            self.data.unflushed.lock().remove(&node.ino);
        }
    }

    /// Returns once all that was written to `range` before the call has landed, or been lost.
    pub(crate) async fn flush_range(&self, node: &Arc<Node>, range: Range<u64>) {
        // Bytes that had to wait for a flight in the first round cannot be held up in the second.
        for _ in 0..2 {
            self.push(node, range.clone()).await;
            let Some(last) = node.state.lock().data.as_ref().map(|data| data.last_flight) else {
                return;
            };
            let mut owed = false;
            node.wait_until(|state| {
                let Some(data) = &state.data else { return true };
                // Another caller may have sent them by now, in a later flight.
                owed = data.is_unlanded(&range);
                // The data was dropped and made anew if its count has gone down.
                data.last_flight < last
                    || !data.flights.range(..=last).any(|(_, hull)| overlap(hull, &range))
            })
            .await;
            if !owed {
                return;
            }
        }
    }

    /// Flushes the data, then the size and time.
    pub(crate) async fn flush_all(&self, node: &Arc<Node>) {
        if node.state.lock().written.is_none() {
            return;
        }
        Box::pin(async {
            self.flush_range(node, WHOLE_FILE).await;
            let _turn = node.locks().committing.lock().await;
            self.commit(node, false).await;
        })
        .await;
    }

    /// Flushes files that have been dirty for `flush_after`, and sends everything under pressure.
    pub(crate) async fn keep_flushing(self) {
        let tick = (self.tuning.flush_after / 4).max(SHORTEST_TICK);
        loop {
            while self.data.unflushed.lock().is_empty() {
                self.data.dirtied.notified().await;
            }
            let pressed = tokio::time::timeout(tick, self.data.pressure.notified()).await.is_ok();
            let now = Instant::now();
            let mut due = Vec::new();
            for (node, since) in self.data.unflushed.lock().values_mut() {
                let old = now.duration_since(*since) >= self.tuning.flush_after;
                if old {
                    *since = now;
                }
                due.extend((old || pressed).then(|| (node.clone(), old)));
            }
            for (node, old) in due {
                // One at a time, so that they do not pile up while a server is away.
                let whole = old && !std::mem::replace(&mut node.state.lock().timed_flush, true);
                let client = self.clone();
                self.start(async move {
                    if whole {
                        client.flush_all(&node).await;
                        node.state.lock().timed_flush = false;
                    } else if node.locks().committing.try_lock().is_ok() {
                        client.push(&node, WHOLE_FILE).await;
                    }
                });
            }
        }
    }
}
