//! All the inodes that the client knows, kept within `meta_cache` and the MDS's lease budget.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use plait_host::Sharded;
use plait_proto::{Entry, Ino, Lease, Stamp, Use};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::Client;
use crate::layouts::Layouts;
use crate::names::Names;
use crate::node::{Accepted, Clock, Node, Phase, State};
use crate::session::Origin;

/// Nodes that one call looks at, so that it is not held up when few can be evicted.
const TRIM_STEPS: usize = 128;
const TRIM_TICK: Duration = Duration::from_millis(200);

#[derive(Default)]
struct Nodes {
    by_ino: FxHashMap<Ino, Arc<Node>>,
    /// The highest stamp that an evicted node had seen. A grant below it may have been overtaken
    /// by something that we no longer remember.
    floor: Stamp,
}

#[derive(Default)]
pub(crate) struct Table {
    nodes: Sharded<Nodes>,
    /// Each node once, in the order that the evictor will visit them.
    queue: Mutex<VecDeque<Ino>>,
    layouts: Layouts,
    pub clock: Arc<Clock>,
    pub bytes: AtomicU64,
    pub leases: AtomicU64,
    overfull: Notify,
}

impl Table {
    pub(crate) fn peek(&self, ino: Ino) -> Option<Arc<Node>> {
        self.nodes.lock(ino.0).by_ino.get(&ino).cloned()
    }

    pub(crate) fn find(&self, ino: Ino) -> Option<Arc<Node>> {
        self.peek(ino).inspect(|node| node.used.store(true, Relaxed))
    }

    pub(crate) fn get(&self, ino: Ino) -> Arc<Node> {
        self.find(ino).unwrap_or_else(|| {
            let Nodes { by_ino, floor } = &mut *self.nodes.lock(ino.0);
            let node = by_ino.entry(ino).or_insert_with(|| {
                let node = Node::new(ino, *floor, self.clock.clone());
                self.recount(&mut node.state.lock());
                self.queue.lock().push_back(ino);
                Arc::new(node)
            });
            node.clone()
        })
    }

    pub(crate) fn all(&self) -> Vec<Arc<Node>> {
        let mut all = Vec::new();
        self.nodes.each().for_each(|nodes| all.extend(nodes.by_ino.values().cloned()));
        all
    }

    /// Brings the totals up to date after a change to `state`.
    pub(crate) fn recount(&self, state: &mut State) {
        let new = (state.weight(), state.lease.is_some());
        let old = std::mem::replace(&mut state.counted, new);
        if new != old {
            self.bytes.fetch_add(new.0.wrapping_sub(old.0), Relaxed);
            self.leases.fetch_add(u64::from(new.1).wrapping_sub(u64::from(old.1)), Relaxed);
        }
    }

    /// Forgets the node, unless someone is using it or the MDS still has it on record.
    fn remove(&self, ino: Ino) -> bool {
        let Nodes { by_ino, floor } = &mut *self.nodes.lock(ino.0);
        let Some(node) = by_ino.get(&ino) else { return true };
        // Only the table has it, and its shard is locked, so this lock is free.
        if Arc::strong_count(node) > 1 {
            return false;
        }
        let state = node.state.lock();
        if state.lease.is_some() || state.reported != Use::Closed || state.owes_error {
            return false;
        }
        *floor = (*floor).max(state.floor).max(state.grant).max(state.attr_stamp);
        self.bytes.fetch_sub(state.counted.0, Relaxed);
        drop(state);
        by_ino.remove(&ino);
        true
    }
}

impl Client {
    /// Takes in what a reply says of an inode, and lets `then` do more under the same lock. Only
    /// `faithful` entries, straight from the MDS's record, are worth keeping without a grant.
    pub(crate) fn absorb<T>(
        &self,
        entry: &Entry,
        origin: Origin,
        faithful: bool,
        then: impl FnOnce(&Arc<Node>, &mut State, bool) -> T,
    ) -> T {
        let node = self.table.get(entry.attr.ino);
        let mut state = node.state.lock();
        if faithful || entry.grant.is_some() {
            state.learn(entry, &self.table.layouts);
        }
        // Read under the node's lock: a reclaim raises the era first, then visits every node.
        let current = origin.era == self.session.era();
        let accepted = if current { state.accept(entry, origin.session) } else { Accepted::No };
        let result = then(&node, &mut state, accepted == Accepted::Yes);
        if state.names.bytes() > self.tuning.meta_cache_bytes / 2 {
            state.names = Names::default();
        }
        self.table.recount(&mut state);
        if state.lease.is_some_and(Lease::writes) && entry.attr.objects().is_some() {
            self.duties.writing.lock().insert(node.ino);
        }
        let dead = entry.attr.nlink == 0 && state.lease.is_some();
        drop(state);
        if accepted == Accepted::MustReturn {
            self.surrender(&node);
        } else if dead {
            self.returns.review(node);
        }
        if !self.trim(TRIM_STEPS) {
            self.trim_soon();
        }
        result
    }

    fn is_within_limits(&self) -> bool {
        // The last part is room for what arrives before the next call.
        let room = self.tuning.meta_cache_bytes - self.tuning.meta_cache_bytes / 16;
        self.table.bytes.load(Relaxed) <= room
            && self.table.leases.load(Relaxed) <= self.session.lease_budget.load(Relaxed)
    }

    pub(crate) fn trim_soon(&self) {
        if !self.is_within_limits() {
            self.table.overfull.notify_one();
        }
    }

    /// Evicts nodes that have not been used lately. Says whether the table is within its limits.
    fn trim(&self, steps: usize) -> bool {
        for _ in 0..steps {
            if self.is_within_limits() {
                return true;
            }
            let Some(ino) = self.table.queue.lock().pop_front() else { return true };
            let Some(node) = self.table.peek(ino) else { continue };
            let (idle, leased) = {
                let state = node.state.lock();
                let quiet = state.phase == Phase::Steady && state.holds == 0 && !state.acquiring;
                (quiet && state.open() == Use::Closed, state.lease.is_some())
            };
            let evict = !node.used.swap(false, Relaxed) && idle;
            if evict {
                self.keep_failure(&node);
            }
            if evict && leased {
                self.surrender(&node);
            }
            drop(node);
            if !(evict && self.table.remove(ino)) {
                self.table.queue.lock().push_back(ino);
            }
        }
        false
    }

    /// Catches up after a burst, and follows the MDS when it lowers the budget.
    pub(crate) async fn keep_trimming(self) {
        loop {
            self.table.overfull.notified().await;
            tokio::time::sleep(TRIM_TICK).await;
            let rounds = 2 * self.table.queue.lock().len().div_ceil(TRIM_STEPS);
            for _ in 0..rounds {
                if self.trim(TRIM_STEPS) {
                    break;
                }
                tokio::task::yield_now().await;
            }
            self.trim_soon();
        }
    }
}
