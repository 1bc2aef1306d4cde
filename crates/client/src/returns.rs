//! What the MDS is told in the background, in batches: leases given back, closes and atimes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use plait_host::{Instant, Watch};
use plait_net::JobKey;
use plait_proto::mds::{MAX_BATCH, Return};
use plait_proto::{Attr, Holding, Ino, Lease, Timestamp, Use};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::Client;
use crate::node::{Node, Phase, State};

/// How long news that nobody waits for gathers company.
const BATCH_DELAY: Duration = Duration::from_millis(5);

/// For this long after a purge's recall, every lease goes back with its last read: a recall makes
/// us give up the file's siblings too, unasked.
const PURGE_ECHO: Duration = Duration::from_secs(30);

/// Bounded by the nodes in the table: nothing new is granted while the MDS is away.
#[derive(Default)]
struct Queue {
    holdings: Vec<Holding>,
    atimes: FxHashMap<Ino, Timestamp>,
    /// Nodes that may hold more than their opens call for.
    review: FxHashMap<Ino, Arc<Node>>,
    /// Counts the times that the queue was taken.
    round: u64,
}

#[derive(Default)]
pub(crate) struct Returns {
    queue: Mutex<Queue>,
    news: Notify,
    urgent: Notify,
    /// The last round that the MDS has acknowledged.
    delivered: Watch<u64>,
    pub purge_seen: Mutex<Option<Instant>>,
}

impl Returns {
    pub(crate) fn send(&self, holding: Holding, urgent: bool) {
        self.queue.lock().holdings.push(holding);
        self.wake(urgent);
    }

    pub(crate) fn accessed(&self, ino: Ino, time: Timestamp) {
        self.queue.lock().atimes.insert(ino, time);
        self.wake(false);
    }

    /// A purge must not miss a read that relatime left out.
    pub(crate) fn last_read(&self, ino: Ino, state: &mut State) {
        let read = std::mem::take(&mut state.last_read);
        let now = state.now();
        let is_news = |attr: &&mut Attr| read > attr.read.credible(now);
        let Some(attr) = state.attr.as_mut().filter(is_news) else { return };
        if self.purge_seen.lock().is_some_and(|seen| seen.elapsed() < PURGE_ECHO) {
            attr.accessed(read, now);
            self.accessed(ino, read);
        }
    }

    pub(crate) fn review(&self, node: Arc<Node>) {
        self.queue.lock().review.insert(node.ino, node);
        self.wake(false);
    }

    fn wake(&self, urgent: bool) {
        if urgent {
            self.urgent.notify_one();
        }
        self.news.notify_one();
    }

    /// Waits until the MDS has all that is queued now.
    pub(crate) async fn drain(&self) {
        let round = self.queue.lock().round + 1;
        self.wake(true);
        self.delivered.wait_for(|delivered| (*delivered >= round).then_some(())).await;
    }
}

impl Client {
    /// Gives up what the node's opens no longer call for.
    pub(crate) fn review(&self, node: &Arc<Node>) {
        let mut state = node.state.lock();
        let open = state.open();
        let dead = open == Use::Closed && state.attr.as_ref().is_some_and(|attr| attr.nlink == 0);
        let done_writing = state.lease == Some(Lease::Exclusive) && open != Use::Writing;
        let unsettled =
            state.acquiring || (done_writing && (state.holds > 0 || state.written.is_some()));
        match state.lease {
            // The report that ends the surrender will be up to date, unless it has been made.
            _ if state.phase != Phase::Steady || unsettled => self.returns.review(node.clone()),
            Some(lease)
                if dead
                    || state.lost_writes
                    || (lease == Lease::Direct && open < state.reported) =>
            {
                drop(state);
                self.surrender(node);
            }
            _ if done_writing => {
                state.lease = Some(Lease::Read);
                self.returns.send(state.report(node.ino), false);
            }
            _ if open < state.reported => self.returns.send(state.report(node.ino), false),
            _ => {}
        }
    }

    pub(crate) async fn keep_returning(self) {
        let returns = &self.returns;
        loop {
            returns.news.notified().await;
            drop(tokio::time::timeout(BATCH_DELAY, returns.urgent.notified()).await);
            let review = std::mem::take(&mut returns.queue.lock().review);
            for node in review.into_values() {
                self.review(&node);
            }
            let (holdings, atimes, round) = {
                let queue = &mut *returns.queue.lock();
                queue.round += 1;
                let atimes: Vec<_> = std::mem::take(&mut queue.atimes).into_iter().collect();
                (std::mem::take(&mut queue.holdings), atimes, queue.round)
            };
            // Atimes go first: whoever gets a lease that we return may set the time itself.
            let (mut atimes, mut holdings) = (&atimes[..], &holdings[..]);
            while !atimes.is_empty() || !holdings.is_empty() {
                let mut batch = Return::default();
                batch
                    .atimes
                    .extend(atimes.split_off(..atimes.len().min(MAX_BATCH)).unwrap_or_default());
                if atimes.is_empty() {
                    batch.holdings.extend(
                        holdings.split_off(..holdings.len().min(MAX_BATCH)).unwrap_or_default(),
                    );
                }
                self.counters.mds_background_requests.fetch_add(1, Relaxed);
                if let Err(error) = self.session.send(JobKey::NONE, &batch, &[], true).await {
                    tracing::warn!("cannot return leases: {error}");
                }
            }
            returns.delivered.replace(round);
        }
    }
}
