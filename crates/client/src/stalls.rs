//! Keeps the calls that wait for a stalled target out of the way of all others.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use plait_host::Instant;
use plait_proto::change::Place;
use plait_proto::oss::{ObjectRef, Pass, Stat};
use plait_proto::{FsError, FsResult, Generation, INLINE_BYTES, ObjectId, Stripe};
use tokio::sync::Semaphore;
use tokio::time::sleep;

use crate::cancel::{cancel_when, is_cancelled, permit, unless_cancelled};
use crate::namespace::Named;
use crate::node::{Node, Phase, State};
use crate::objects::Striped;
use crate::read_ahead::ReadAhead;
use crate::{Client, Described, File};

/// How often a read that waits looks whether it is in the way.
const READ_CHECK: Duration = Duration::from_millis(500);
/// A read gives way to a recall after this long in any case. A disk can hang while its server's
/// page cache answers other reads, and the MDS may be what waits for the target.
const READ_TIMEOUT: Duration = Duration::from_secs(5);
/// How long a lookup waits for a file's exact size.
const LOOKUP_TIMEOUT: Duration = Duration::from_secs(1);
/// The count of stalled dirty bytes visits every dirty file, so it is kept for this long.
const RECOUNT_AFTER: Duration = Duration::from_millis(100);
/// Callers that may be flushing one file at once. Each sends all that is dirty, so more gain nothing.
const MAX_FLUSHERS: usize = 8;

/// `None` if the file has nothing to flush.
fn flushers(node: &Node) -> Option<Arc<Semaphore>> {
    let mut state = node.state.lock();
    state.written?;
    let new = || Arc::new(Semaphore::new(MAX_FLUSHERS));
    Some(state.file_data().flushers.get_or_insert_with(new).clone())
}

/// The stripes that hold `range`, or will. A small file has none.
fn stripes(state: &State, range: Range<u64>) -> impl Iterator<Item = Stripe> {
    let is_small = state.size().max(range.end) <= INLINE_BYTES;
    let file = state.attr.as_ref().and_then(|attr| attr.file());
    let file = file.filter(|file| file.objects.is_some() || !is_small);
    file.into_iter().flat_map(move |file| file.layout.pieces(range.clone())).map(|it| it.stripe)
}

/// The stripes that the file's dirty bytes have yet to reach, with how many each awaits.
fn unlanded(state: &State) -> impl Iterator<Item = (Stripe, u64)> {
    let ranges = state.data.iter().flat_map(|data| data.dirty.iter().chain(data.landing.iter()));
    let file = state.attr.as_ref().and_then(|attr| attr.file());
    let file = file.filter(|file| file.objects.is_some() || state.size() > INLINE_BYTES);
    let pieces = ranges.flat_map(move |range| file.map(|file| file.layout.pieces(range.clone())));
    pieces.flatten().map(|piece| (piece.stripe, piece.file.end - piece.file.start))
}

impl Client {
    /// False only if no target is stalled. It takes no lock.
    pub fn any_stalled(&self) -> bool {
        self.servers.any_stalled()
    }

    /// Whether `range` of the file is on a target that has stopped answering.
    pub fn is_stalled(&self, file: &File, range: Range<u64>) -> bool {
        self.stalls(&file.node, range)
    }

    pub(crate) fn stalls(&self, node: &Node, range: Range<u64>) -> bool {
        self.servers.any_stalled()
            && stripes(&node.state.lock(), range).any(|it| self.servers.is_stalled(it.target))
    }

    /// The dirty bytes that wait for stalled targets. No node may be locked.
    pub(crate) fn stalled_dirty_bytes(&self) -> u64 {
        if !self.servers.any_stalled() {
            return 0;
        }
        let mut count = self.data.stalled.lock();
        count.take_if(|(counted, _)| counted.elapsed() >= RECOUNT_AFTER);
        let recount = || {
            let nodes = Vec::from_iter(self.data.unflushed.lock().values().map(|it| it.0.clone()));
            let of = |node: Arc<Node>| -> u64 {
                let state = node.state.lock();
                let stalled = unlanded(&state).filter(|(it, _)| self.servers.is_stalled(it.target));
                stalled.map(|(_, bytes)| bytes).sum()
            };
            (Instant::now(), nodes.into_iter().map(of).sum())
        };
        count.get_or_insert_with(recount).1
    }

    /// Returns once the stripe's server is connected, or if its target is stalled, once that has
    /// answered in any way. Unlike the write that needs the target, this wait can be cancelled.
    async fn await_target(&self, node: &Node, stripe: Stripe) -> FsResult<()> {
        if !self.servers.is_stalled(stripe.target) {
            return unless_cancelled(pin!(self.servers.connect(stripe.target))).await;
        }
        let (file, session) = {
            let state = node.state.lock();
            (state.attr.as_ref().and_then(Striped::of), state.session)
        };
        let id = ObjectId { ino: node.ino, generation: Generation::default(), stripe: stripe.id };
        let unmade = ObjectRef { target: stripe.target, id, min_length: 0, must_exist: false };
        let object = file.map_or(unmade, |file| file.locate(stripe));
        let pass = Pass { session, epoch: self.session.epoch() };
        let probe = Stat { pass, object, sync: false };
        unless_cancelled(pin!(self.servers.call(object.target, &probe, &[]))).await.map(drop)
    }

    /// Comes before a write that waits for its servers. Once sent, a write keeps its memory and its
    /// lease until it is answered, even if its process is killed.
    pub(crate) async fn await_targets(&self, node: &Node, range: Range<u64>) -> FsResult<()> {
        let is_away = |stripe: &Stripe| {
            self.servers.is_stalled(stripe.target) || !self.servers.is_connected(stripe.target)
        };
        let away = Vec::from_iter(stripes(&node.state.lock(), range).filter(is_away));
        for stripe in away {
            Box::pin(self.await_target(node, stripe)).await?;
        }
        Ok(())
    }

    /// As [`flush_all`](Self::flush_all). A flush that has begun runs to its end, so only a few
    /// callers may be in one, and the others wait where they can be cancelled.
    pub(crate) async fn flush_unless_cancelled(&self, node: &Arc<Node>) -> FsResult<()> {
        let Some(flushers) = flushers(node) else { return Ok(()) };
        let _permit = permit(&flushers).await?;
        self.flush_all(node).await;
        if is_cancelled() { Err(FsError::Interrupted) } else { Ok(()) }
    }

    /// The flush at the end of an open, which nobody waits for. If many are under way, it is left
    /// to the last writer.
    pub(crate) async fn flush_at_close(&self, node: &Arc<Node>) {
        let Some(flushers) = flushers(node) else { return };
        let permit = flushers.try_acquire();
        if permit.is_ok() || node.state.lock().writers == 1 {
            self.flush_all(node).await;
        }
    }

    /// As [`lookup`](Self::lookup), for a caller that has the directory locked. If the file is not
    /// open here and its exact size and times are slow to come, it gets earlier ones, not to keep.
    pub async fn lookup_promptly(&self, place: &Place) -> FsResult<Described> {
        let lookup = async {
            let attr = match self.find_name(place.clone()).await? {
                Named::Exact(described) => return Ok(described),
                Named::Inexact(attr) => attr,
            };
            match Box::pin(self.getattr(attr.ino)).await {
                Err(FsError::Interrupted) if self.opens(attr.ino) == 0 => {
                    Ok(Described { attr, keep: None })
                }
                described => described,
            }
        };
        let late = async { sleep(LOOKUP_TIMEOUT).await };
        match cancel_when(late, pin!(lookup)).await {
            Err(FsError::Interrupted) => Box::pin(self.lookup(place.clone())).await,
            found => found,
        }
    }

    /// Runs `read`, which takes a hold and changes nothing, until it ends by itself. While it waits
    /// for a stalled target it is started over whenever its lease is wanted back.
    pub async fn giving_way<T, F: Future<Output = FsResult<T>>>(
        &self,
        file: &File,
        range: Range<u64>,
        read: impl Fn() -> F,
    ) -> FsResult<T> {
        loop {
            let in_the_way = async { Box::pin(self.in_the_way(file, &range)).await };
            match cancel_when(in_the_way, pin!(read())).await {
                Err(FsError::Interrupted) if !is_cancelled() => {}
                result => return result,
            }
        }
    }

    async fn in_the_way(&self, file: &File, range: &Range<u64>) {
        let began = Instant::now();
        loop {
            sleep(READ_CHECK).await;
            let is_stalled = self.is_stalled(file, range.clone());
            if is_stalled {
                // The other readers get this one's share of the room for reading ahead.
                *file.ahead.lock() = ReadAhead::new(self.data.streams.clone());
            }
            let is_recalled = file.node.state.lock().phase != Phase::Steady;
            if is_recalled && (is_stalled || began.elapsed() >= READ_TIMEOUT) {
                return;
            }
        }
    }

    /// Resolves when reading `range` ahead has come to cost more than it can save.
    pub(crate) async fn not_worth_waiting(&self, node: &Node, range: Range<u64>) {
        loop {
            sleep(READ_CHECK).await;
            if self.stalls(node, range.clone()) || node.state.lock().phase != Phase::Steady {
                return;
            }
        }
    }
}
