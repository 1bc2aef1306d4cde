//! What the MDS does unasked: sync, evict, free room, and keep placement current.

use std::sync::Arc;
use std::time::Duration;

use plait_host::Instant;
use plait_net::Connection;
use tokio::time::sleep;

use crate::state::{Mds, State};

/// Changes that nobody synced are on disk within about this long.
const SYNC_EVERY: Duration = Duration::from_millis(100);
const TICK: Duration = Duration::from_millis(100);
/// A tick this late means that we were not running, and so could hear nobody.
const STALL: Duration = Duration::from_millis(500);
/// A recall may go without progress for a term, and for this long in any case: a client needs
/// some seconds to find a server that is back.
const RECALL_PATIENCE: Duration = Duration::from_secs(8);
/// Younger recalls are not worth a look at their files.
const RECALL_GRACE: Duration = Duration::from_secs(1);
const SHRINK_EVERY: Duration = Duration::from_secs(1);

pub(crate) async fn keep_syncing(mds: Arc<Mds>) {
    loop {
        let latest = mds.lock().tables.last_stamp();
        if mds.sync().await.is_err() {
            return;
        }
        mds.lock().durable = latest;
        sleep(SYNC_EVERY).await;
    }
}

/// While the disk is full, turns what users delete into room, in a tenth of the time at most.
pub(crate) async fn keep_shrinking(mds: Arc<Mds>) {
    let mut shrunk_at = None;
    loop {
        let (began, position) = (Instant::now(), mds.store.position());
        let full = mds.lock().check_room().is_err();
        if full && shrunk_at.replace(position) != Some(position) {
            let store = mds.store.clone();
            if let Ok(Err(error)) = plait_host::offload(move || store.shrink()).await {
                tracing::warn!("cannot free the room of deleted files: {error}");
            }
        }
        sleep(SHRINK_EVERY.max(began.elapsed() * 9)).await;
    }
}

impl State {
    /// Hangs up on clients that answer heartbeats, yet get nowhere with a recall although its
    /// servers are up. They still trust their caches, so they are evicted only when they try to
    /// come back, or have been silent for a term.
    fn doom_the_stuck(&mut self, patience: Duration, now: Instant) {
        let Self { sessions, leases, tables, targets, .. } = self;
        for (id, session) in &mut sessions.all {
            session.recalls.retain(|ino, _| leases.is_recalled(*id, *ino));
            let old = session.recalls.iter_mut().filter(|(_, since)| now > **since + RECALL_GRACE);
            for (ino, since) in old {
                if !tables.inode(*ino).is_ok_and(|inode| targets.serve(&inode.attr, now)) {
                    *since = now;
                }
                if session.heard > *since + patience
                    && !std::mem::replace(&mut session.doomed, true)
                {
                    tracing::warn!(session = %id, %ino, "a recall makes no progress");
                    session.connection.iter().for_each(Connection::close);
                }
            }
        }
    }
}

pub(crate) async fn keep_watch(mds: Arc<Mds>) {
    let mut last = Instant::now();
    loop {
        sleep(TICK).await;
        let measured = mds.clone();
        let space = plait_host::offload(move || measured.disk.space()).await;
        let mut state = mds.lock();
        let now = Instant::now();
        if now > last + STALL {
            for session in state.sessions.all.values_mut() {
                session.heard = now.min(session.heard + (now - last));
                session.recalls.values_mut().for_each(|since| *since = now);
            }
        }
        last = now;
        if let Ok(Ok(space)) = space {
            state.space = space;
        }
        state.targets.survey(now);
        state.leases.forget_contention(now);
        mds.polls.prune();
        state.doom_the_stuck(mds.tuning.session_term.max(RECALL_PATIENCE), now);
        let silent = state.sessions.silent(mds.tuning.session_term, now);
        // On a full disk it is tried again; any other failure stops the server.
        drop(mds.evict(&mut state, &silent));
    }
}
