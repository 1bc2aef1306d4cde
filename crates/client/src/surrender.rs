//! Giving a lease back: drain, empty the cache above, flush, forget, and only then say so.

use std::sync::Arc;
use std::time::Duration;

use plait_proto::{FsError, Stamp, Use};

use crate::Client;
use crate::names::Names;
use crate::node::{Node, Phase, State};
use crate::session::DISTRUST_TICK;

/// How long a recall waits for the grant that it has overtaken. Giving up costs only a retry.
const GRANT_PATIENCE: Duration = Duration::from_millis(100);

impl Client {
    pub(crate) fn recalled(&self, node: Arc<Node>, grant: Stamp) {
        let (client, era) = (self.clone(), self.session.era());
        self.start(async move {
            let arrived = node.wait_until(|state| grant <= state.grant || !state.acquiring);
            drop(tokio::time::timeout(GRANT_PATIENCE, arrived).await);
            {
                let mut state = node.state.lock();
                // A restarted MDS knows only the grants that we reclaimed.
                if grant < state.grant || (grant > state.grant && era != client.session.era()) {
                    return;
                }
                state.grant = grant;
                state.recalled = true;
                client.duties.recalled.lock().insert(node.ino, plait_host::Instant::now());
                #[cfg(feature = "sabotage")]
                if client.ignore_recall(&node, &mut state) {
                    return;
                }
            }
            client.count_recall(&node);
            client.surrender(&node);
        });
    }

    /// Answers the recall of a Read lease, and goes on using the lease.
    #[cfg(feature = "sabotage")]
    fn ignore_recall(&self, node: &Node, state: &mut State) -> bool {
        static CHOSEN: std::sync::LazyLock<String> =
            std::sync::LazyLock::new(|| std::env::var("PLAIT_SABOTAGE").unwrap_or_default());
        let is_file = state.attr.as_ref().is_some_and(|attr| attr.file().is_some());
        let chosen = *CHOSEN == "drop-recall" || (*CHOSEN == "drop-file-recall" && is_file);
        let ignore = chosen && state.lease == Some(plait_proto::Lease::Read);
        if ignore {
            self.returns.send(plait_proto::Holding { lease: None, ..state.report(node.ino) }, true);
        }
        ignore
    }

    /// Starts to give back whatever lease the node has, unless that is under way.
    pub(crate) fn surrender(&self, node: &Arc<Node>) {
        {
            let mut state = node.state.lock();
            if state.phase != Phase::Steady {
                return;
            }
            state.phase = Phase::Leaving;
        }
        let (client, node) = (self.clone(), node.clone());
        self.start(async move { client.leave(&node).await });
    }

    async fn leave(&self, node: &Arc<Node>) {
        loop {
            self.revoke_above(node).await;
            self.flush_all(node).await;
            let lost_writes = {
                // Nothing that the timer began may outlive the lease.
                let _turn = node.locks().committing.lock().await;
                let mut state = node.state.lock();
                self.returns.last_read(node.ino, &mut state);
                self.forget(node, &mut state);
                let holding = state.report(node.ino);
                // Queued under the lock, so that reports on one inode keep their order.
                self.returns.send(holding, std::mem::take(&mut state.recalled));
                if !holding.lost_writes {
                    state.phase = Phase::Steady;
                }
                holding.lost_writes
            };
            if !lost_writes {
                break;
            }
            // A new lease must not overtake the news that the size is in doubt.
            self.returns.drain().await;
        }
        node.changed.notify_waiters();
    }

    /// Returns with no hold left, and nothing cached above.
    async fn revoke_above(&self, node: &Node) {
        let released = || node.wait_until(|state| state.holds == 0);
        let Some(above) = self.above.get() else { return released().await };
        // A call that is cut off keeps its hold, and an eviction does not wait for that.
        let distrust = async {
            loop {
                tokio::time::sleep(DISTRUST_TICK).await;
                if !self.session.is_safe() {
                    above.clone().drop_settled_data(node.ino).await;
                }
            }
        };
        tokio::select! {
            biased;
            () = released() => {}
            () = distrust => {}
        }
        loop {
            node.state.lock().phase = Phase::Revoking;
            node.changed.notify_waiters();
            above.clone().revoke(node.ino).await;
            node.state.lock().phase = Phase::Leaving;
            released().await;
            if !above.has_data(node.ino) {
                return;
            }
        }
    }

    fn forget(&self, node: &Arc<Node>, state: &mut State) {
        if state.written.take().is_some() {
            self.data.unflushed.lock().remove(&node.ino);
            if !std::mem::replace(&mut state.lost_writes, true) {
                state.fail(FsError::Evicted);
            }
        }
        let data = state.data.take().inspect(|data| self.data.discard(data));
        self.retire_pages(node, state, data.map(|data| data.extents).unwrap_or_default());
        state.names = Names::default();
        state.floor = state.floor.max(state.grant);
        (state.lease, state.void) = (None, false);
        self.table.recount(state);
    }

    /// The session was evicted: others may have changed anything, and nothing can be flushed.
    pub(crate) fn void_leases(&self) {
        for node in self.table.all() {
            let mut state = node.state.lock();
            state.reported = Use::Closed;
            if state.lease.is_some() {
                state.void = true;
                drop(state);
                self.surrender(&node);
            }
        }
        if let Some(watcher) = self.size_watcher() {
            watcher.evicted();
        }
    }
}
