//! What the MDS does unasked: sync, evict, free room, and keep placement current.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use plait_host::Instant;
use plait_net::Connection;
use plait_proto::{Ino, SessionId};
use tokio::time::sleep;

use crate::records::Inode;
use crate::sessions::Activity;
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
        let latest = mds.tables.last_stamp();
        if mds.sync().await.is_err() {
            return;
        }
        mds.durable.store(latest.0, SeqCst);
        if mds.tables.ids_running_out().next().is_some() {
            let mds = mds.clone();
            let extend = move || {
                let tables = &mds.tables;
                tables
                    .ids_running_out()
                    .try_for_each(|ids| tables.alarm.check(ids.extend(&tables.store)))
            };
            // On a full disk it is tried again; any other failure stops the server.
            drop(plait_host::offload(extend).await);
        }
        sleep(SYNC_EVERY).await;
    }
}

/// While the disk is full, turns what users delete into room, in a tenth of the time at most.
pub(crate) async fn keep_shrinking(mds: Arc<Mds>) {
    let mut shrunk_at = None;
    loop {
        let (began, position) = (Instant::now(), mds.tables.store.position());
        let full = mds.room.check().is_err();
        if full && shrunk_at.replace(position) != Some(position) {
            let store = mds.tables.store.clone();
            if let Ok(Err(error)) = plait_host::offload(move || store.shrink()).await {
                tracing::warn!("cannot free the room of deleted files: {error}");
            }
        }
        sleep(SHRINK_EVERY.max(began.elapsed() * 9)).await;
    }
}

impl State<'_> {
    /// Hangs up on clients that answer heartbeats, yet get nowhere with a recall although its
    /// servers are up. They still trust their caches, so they are evicted only when they try to
    /// come back, or have been silent for a term.
    fn doom_the_stuck(&mut self, patience: Duration, now: Instant) {
        let mut recalls = Vec::<(SessionId, Ino)>::new();
        for (id, session) in &self.sessions.all {
            recalls.extend(session.activity().recalls.keys().map(|ino| (*id, *ino)));
        }
        for (id, ino) in recalls {
            self.shards.release();
            let recalled = self.leases(ino).is_recalled(id, ino);
            let Ok(session) = self.sessions.get(id) else { continue };
            if !recalled {
                session.activity().recalls.remove(&ino);
            } else if session.activity().recalls.get(&ino).is_some_and(|t| now > *t + RECALL_GRACE)
            {
                self.doom_if_stuck(id, ino, patience, now);
            }
        }
    }

    fn doom_if_stuck(&mut self, id: SessionId, ino: Ino, patience: Duration, now: Instant) {
        let inode = self.inode(ino);
        let absent = |inode: Inode| self.mds.targets.read().absent(&inode.attr, now);
        let excused = !inode.is_ok_and(|inode| absent(inode).is_none());
        let Ok(session) = self.sessions.get(id) else { return };
        let Activity { recalls, heard, doomed, .. } = &mut *session.activity();
        let Some(since) = recalls.get_mut(&ino) else { return };
        if excused {
            *since = now;
        }
        if *heard > *since + patience && !std::mem::replace(doomed, true) {
            tracing::warn!(session = %id, %ino, "a recall makes no progress");
            session.connection.iter().for_each(Connection::close);
        }
    }

    /// Returns the time. What has passed since `last` is not held against clients if we stalled.
    fn excuse_stall(&self, last: &mut Instant) -> Instant {
        let now = Instant::now();
        if now > *last + STALL {
            for session in self.sessions.all.values() {
                let mut activity = session.activity();
                activity.heard = now.min(activity.heard + (now - *last));
                activity.recalls.values_mut().for_each(|since| *since = now);
            }
        }
        *last = now;
        now
    }
}

pub(crate) async fn keep_watch(mds: Arc<Mds>) {
    let (term, mut last) = (mds.tuning.session_term, Instant::now());
    loop {
        sleep(TICK).await;
        let measured = mds.clone();
        let measure = move || (measured.tables.store.unflushed_bytes(), measured.disk.space());
        if let Ok((unflushed_bytes, Ok(space))) = plait_host::offload(measure).await {
            mds.room.set(space, unflushed_bytes);
        }
        mds.targets.write().survey(Instant::now());
        mds.polls.prune();
        mds.boards.lock().prune(Instant::now());
        let mut state = mds.state();
        let now = state.excuse_stall(&mut last);
        state.doom_the_stuck(term.max(RECALL_PATIENCE), now);
        let overdue = !state.sessions.silent(term / 2, now).is_empty();
        drop(state);
        if overdue {
            // Its heartbeats may be behind a request that our disk holds up. Waiting for all
            // requests, well before the term is over, makes that a stall of ours.
            let mut state = mds.alone();
            let silent = state.sessions.silent(term, state.excuse_stall(&mut last));
            // On a full disk it is tried again; any other failure stops the server.
            drop(state.evict(&silent));
        }
    }
}
