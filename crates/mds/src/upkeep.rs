//! What the MDS does unasked: sync, evict, and keep placement current.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::sleep;

use crate::state::Mds;

/// Changes that nobody synced are on disk within about this long.
const SYNC_EVERY: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(100);
/// A tick this late means that we were not running, and so could hear nobody.
const STALL: Duration = Duration::from_millis(500);

pub(crate) async fn keep_syncing(mds: Arc<Mds>) {
    while mds.sync().await.is_ok() {
        sleep(SYNC_EVERY).await;
    }
}

pub(crate) async fn keep_watch(mds: Arc<Mds>) {
    let mut last = Instant::now();
    loop {
        sleep(TICK).await;
        let measured = mds.clone();
        let space = tokio::task::spawn_blocking(move || measured.home.space()).await;
        let mut state = mds.lock();
        let now = Instant::now();
        if now > last + STALL {
            for session in state.sessions.all.values_mut() {
                session.heard = now.min(session.heard + (now - last));
            }
        }
        last = now;
        if let Ok(Ok(space)) = space {
            state.space = space;
        }
        state.targets.survey(now);
        state.leases.forget_contention(now);
        mds.polls.prune();
        let silent = state.sessions.silent(mds.tuning.session_term, now);
        if mds.evict(&mut state, &silent).is_err() {
            return;
        }
    }
}
