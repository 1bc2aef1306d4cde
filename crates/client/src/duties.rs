//! Leases that need looking after: those that are recalled, and those to write that lie idle.

use std::time::Duration;

use parking_lot::Mutex;
use plait_host::Instant;
use plait_proto::mds::MAX_BATCH;
use plait_proto::{Ino, Lease};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Client;
use crate::node::Phase;

/// Longer than the kernel needs to drop the pages of any file.
const REVOKE_PATIENCE: Duration = Duration::from_secs(60);
const SWEEP_EVERY: Duration = Duration::from_millis(2500);
/// A file that was not written for this many sweeps is left to settle, so that no server's power
/// loss can cost it anything. Sooner would cost a program that logs now and then a sync a line.
const IDLE_SWEEPS: u8 = 4;

/// Both are bounded by the nodes in the table.
#[derive(Default)]
pub(crate) struct Duties {
    /// With when the recall came.
    pub recalled: Mutex<FxHashMap<Ino, Instant>>,
    /// Files that may have objects and a lease to write them.
    pub writing: Mutex<FxHashSet<Ino>>,
}

impl Client {
    /// The recalls that are unanswered through no fault of this node.
    pub(crate) fn recalls_under_way(&self) -> Vec<Ino> {
        let recalled = std::mem::take(&mut *self.duties.recalled.lock());
        let mut working = Vec::new();
        for (ino, since) in recalled {
            let Some(node) = self.table.peek(ino) else { continue };
            let state = node.state.lock();
            if !state.recalled {
                continue;
            }
            self.duties.recalled.lock().entry(ino).or_insert(since);
            let mut stripes = state.attr.iter().flat_map(|attr| attr.stripes());
            let cut_off = stripes.any(|stripe| self.servers.is_cut_off(stripe.target));
            let wedged = state.phase == Phase::Revoking
                && (state.holds, state.written) == (0, None)
                && since.elapsed() > REVOKE_PATIENCE;
            working.extend((!cut_off && !wedged).then_some(ino));
        }
        working.truncate(MAX_BATCH);
        working
    }

    pub(crate) async fn keep_retiring(self) {
        loop {
            tokio::time::sleep(SWEEP_EVERY).await;
            let writing = std::mem::take(&mut *self.duties.writing.lock());
            let still: Vec<_> =
                writing.into_iter().filter(|ino| self.retire_if_idle(*ino)).collect();
            self.duties.writing.lock().extend(still);
        }
    }

    /// Says whether the file needs another look.
    fn retire_if_idle(&self, ino: Ino) -> bool {
        let Some(node) = self.table.peek(ino) else { return false };
        let mut state = node.state.lock();
        let Some(lease) = state.lease.filter(|lease| lease.writes()) else { return false };
        state.idle_sweeps = state.idle_sweeps.saturating_add(1);
        let busy = state.phase != Phase::Steady || state.acquiring || state.holds > 0;
        // Pages above us can be dirtied without our knowing.
        if state.idle_sweeps <= IDLE_SWEEPS
            || busy
            || state.written.is_some()
            || state.pages.is_some()
        {
            return true;
        }
        if lease == Lease::Exclusive && !state.lost_writes && !self.above_has_data(ino) {
            state.lease = Some(Lease::Read);
            self.returns.send(state.report(ino), false);
        } else {
            drop(state);
            self.surrender(&node);
        }
        true
    }
}
