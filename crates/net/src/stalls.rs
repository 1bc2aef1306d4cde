//! Which targets have stopped answering, because their server is away or their disk hangs.

use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::RwLock;
use plait_proto::TargetId;
use rustc_hash::FxHashMap;
use tokio::time::{Instant, sleep};

/// A call is late after this long. Its target is stalled if it then answers no call for as long
/// again, which tells it from one that is only busy.
const LATE_AFTER: Duration = Duration::from_millis(500);
/// All the calls to a stalled target together are resent this often.
const RESEND_EVERY: Duration = Duration::from_millis(100);

/// A target that has a late call, and has answered none since.
struct Silence {
    since: Instant,
    resending: Arc<tokio::sync::Mutex<()>>,
}

#[derive(Default)]
pub(crate) struct Stalls {
    silences: RwLock<FxHashMap<TargetId, Silence>>,
    /// The length of the map, so that calls need no lock while all is well.
    silent: AtomicUsize,
}

impl Stalls {
    /// Runs a call to `target`. A target stays stalled until it answers, even if no call is left.
    pub(crate) async fn time<F: Future>(
        &self,
        target: TargetId,
        mut call: Pin<&mut F>,
    ) -> F::Output {
        let answer = loop {
            tokio::select! {
                biased;
                answer = &mut call => break answer,
                () = sleep(LATE_AFTER) => {}
            }
            let mut silences = self.silences.write();
            silences
                .entry(target)
                .or_insert_with(|| Silence { since: Instant::now(), resending: Arc::default() });
            self.silent.store(silences.len(), Relaxed);
        };
        if self.any() && self.silences.read().contains_key(&target) {
            let mut silences = self.silences.write();
            silences.remove(&target);
            self.silent.store(silences.len(), Relaxed);
        }
        answer
    }

    /// Waits before a call is resent: for `back_off`, or for its turn if the target is stalled.
    pub(crate) async fn pause(&self, target: TargetId, back_off: Duration) {
        let resending = self.silences.read().get(&target).map(|silence| silence.resending.clone());
        let Some(resending) = resending.filter(|_| self.has(target)) else {
            return sleep(back_off).await;
        };
        let _turn = resending.lock().await;
        if self.has(target) {
            sleep(RESEND_EVERY).await;
        }
    }

    /// False only if no target is stalled.
    pub(crate) fn any(&self) -> bool {
        self.silent.load(Relaxed) > 0
    }

    pub(crate) fn has(&self, target: TargetId) -> bool {
        let is_long = |silence: &Silence| silence.since.elapsed() >= LATE_AFTER;
        self.any() && self.silences.read().get(&target).is_some_and(is_long)
    }
}
