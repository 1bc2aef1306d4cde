//! Passes a writer's new size on to the clients that watch the file.
//!
//! A file has one round of calls for growth under way at a time, and one for cuts. Announcements that
//! arrive meanwhile share the next round, so many writers cost a watcher no more than one does.
//!
//! Growth never waits for a cut: a kernel takes no lower size until its own calls have ended, and
//! those may be what announces the growth.

use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use plait_host::Sharded;
use plait_net::{CallError, Connection};
use plait_proto::size::{Announce, Audience, Interest, Openers, Resized, SizeChange};
use plait_proto::{FsError, FsResult, Ino, SessionId};
use rustc_hash::FxHashMap;

use crate::request::unless_abandoned;
use crate::state::Mds;

/// How soon a watcher that is not connected is looked for again. It comes back or is evicted.
const REDIAL: Duration = Duration::from_millis(20);

/// The files with an announcement under way.
#[derive(Default)]
pub(crate) struct Announcements(Sharded<FxHashMap<Ino, Arc<Lanes>>>);

#[derive(Default)]
struct Lanes {
    growth: Rounds,
    cuts: Rounds,
}

#[derive(Default)]
struct Rounds {
    pending: Mutex<Pending>,
    /// Held for a round. It has the number of announcements that finished rounds have covered.
    covered: tokio::sync::Mutex<u64>,
}

/// The announcements that no finished round has covered.
#[derive(Default)]
struct Pending {
    /// Counts all announcements, so that each has a number.
    count: u64,
    /// What the next round says, and to whom it need not: a lone announcer knows its own change.
    next: Option<(SizeChange, Option<SessionId>)>,
}

impl Pending {
    fn add(&mut self, change: SizeChange, from: Option<SessionId>) -> u64 {
        self.next = Some(self.next.map_or((change, from), |(earlier, only)| {
            (earlier.max(change), only.filter(|_| only == from))
        }));
        self.count += 1;
        self.count
    }
}

/// One announcement's share of its file's rounds. The last to go removes them.
struct Share<'a> {
    all: &'a Announcements,
    ino: Ino,
    lanes: Option<Arc<Lanes>>,
}

impl Drop for Share<'_> {
    fn drop(&mut self) {
        let mut shard = self.all.0.lock(self.ino.0);
        if self.lanes.take().is_some_and(|lanes| Arc::strong_count(&lanes) == 2) {
            shard.remove(&self.ino);
        }
    }
}

/// A round that has begun. If its request is dropped, the next round says the same again.
struct Round<'a> {
    rounds: &'a Rounds,
    unfinished: Option<SizeChange>,
}

impl Drop for Round<'_> {
    fn drop(&mut self) {
        if let Some(change) = self.unfinished {
            self.rounds.pending.lock().add(change, None);
        }
    }
}

impl Mds {
    pub(crate) async fn announce(
        &self,
        connection: &Connection,
        Announce { ino, change }: Announce,
    ) -> FsResult<Audience> {
        // This waits out a recovery, during which not all watchers are known.
        let writer = self.run(connection, |cx| Ok(cx.session)).await?;
        let lanes = self.announcements.0.lock(ino.0).entry(ino).or_default().clone();
        let share = Share { all: &self.announcements, ino, lanes: Some(lanes) };
        if let Some(lanes) = &share.lanes {
            unless_abandoned(connection, self.pass_on(ino, lanes, change, writer)).await?;
        }
        self.run(connection, |cx| Ok(cx.leases(ino).audience(writer, ino))).await
    }

    async fn pass_on(&self, ino: Ino, lanes: &Lanes, change: SizeChange, writer: SessionId) {
        let add = |rounds: &Rounds| rounds.pending.lock().add(change, Some(writer));
        let growths = || lanes.growth.pending.lock().count;
        if change != SizeChange::Cut {
            return self.cover(ino, &lanes.growth, add(&lanes.growth)).await;
        }
        // A size from before the cut must not arrive after it.
        let earlier = growths();
        self.cover(ino, &lanes.growth, earlier).await;
        self.cover(ino, &lanes.cuts, add(&lanes.cuts)).await;
        // The round has waited for the writes that were under way, and their sizes may be such ones.
        let later = growths();
        if later != earlier {
            self.cover(ino, &lanes.growth, later).await;
            self.cover(ino, &lanes.cuts, add(&lanes.cuts)).await;
        }
    }

    /// Returns once a round has covered the announcement with this number.
    async fn cover(&self, ino: Ino, rounds: &Rounds, number: u64) {
        let mut covered = rounds.covered.lock().await;
        if *covered < number {
            *covered = self.run_round(ino, rounds).await;
        }
    }

    /// Returns the number of announcements that the round has covered.
    async fn run_round(&self, ino: Ino, rounds: &Rounds) -> u64 {
        let (count, next) = {
            let mut pending = rounds.pending.lock();
            (pending.count, pending.next.take())
        };
        let Some((change, announcer)) = next else { return count };
        let mut round = Round { rounds, unfinished: Some(change) };
        let watchers = Vec::from_iter(self.state().leases(ino).watchers(ino));
        let others = watchers.into_iter().filter(|watcher| Some(*watcher) != announcer);
        join_all(others.map(|watcher| self.tell_watcher(watcher, ino, change))).await;
        round.unfinished = None;
        count
    }

    /// Returns once the watcher has answered, has closed the file, or has been evicted.
    async fn tell_watcher(&self, watcher: SessionId, ino: Ino, change: SizeChange) {
        loop {
            let (grant, holders, connection) = {
                let mut state = self.state();
                let Some(grant) = state.leases(ino).watched_under(watcher, ino) else { return };
                (
                    grant,
                    state.leases(ino).holder_count(ino),
                    state.sessions.connection(watcher).cloned(),
                )
            };
            let is_crowd = holders > self.tuning.exact_size_nodes as usize;
            let openers = if is_crowd { Openers::Crowd } else { Openers::Few };
            if let Some(connection) = connection {
                match connection.call(&Resized { ino, change, grant, openers }).await {
                    Ok(Interest::Watching) => return,
                    Ok(Interest::Stopped) => {
                        return self.state().leases(ino).stop_watching(watcher, ino, grant);
                    }
                    Err(CallError::Remote(FsError::Busy) | CallError::Link(_)) => {}
                    // A client that refuses the call must not hold up the writer for ever.
                    Err(CallError::Remote(_)) => return,
                }
            }
            tokio::time::sleep(REDIAL).await;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_round_covers_every_change_and_spares_only_a_lone_announcer() {
        let [a, b] = [Some(SessionId(1)), Some(SessionId(2))];
        let mut pending = Pending::default();
        pending.add(SizeChange::Grown(9), a);
        pending.add(SizeChange::Grown(5), a);
        assert_eq!(pending.next, Some((SizeChange::Grown(9), a)));
        pending.add(SizeChange::Grown(30), b);
        assert_eq!(pending.add(SizeChange::Grown(20), a), 4);
        assert_eq!(pending.next, Some((SizeChange::Grown(30), None)));
    }
}
