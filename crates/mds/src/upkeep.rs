//! What the MDS does unasked: sync, evict, and keep placement current.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plait_proto::FsResult;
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
        if mds.evict(&mut state, now).is_err() {
            return;
        }
    }
}

impl Mds {
    fn evict(&self, state: &mut crate::state::State, now: Instant) -> FsResult<()> {
        let due = state.sessions.due(self.tuning.session_term, now);
        for id in &due {
            let seat = &state.sessions.get(*id)?.seat;
            tracing::warn!(session = %id, host = ?seat.host, mount = ?seat.mount_point, "evicted");
            if let Some(connection) = state.end_session(*id)? {
                connection.close();
            }
        }
        if !due.is_empty() {
            // Before anyone gets their leases: a power loss must not bring them back to claim them.
            self.alarm.check(self.store.sync())?;
            self.freed.notify_waiters();
        }
        Ok(())
    }
}
