//! What becomes of files that are done with: settling the written, and deleting the unlinked.

mod garbage;
mod sweep;

use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use plait_host::Instant;
use plait_proto::{Attr, FsError, FsResult, Ino, Lease, Stamp};
use rustc_hash::FxHashSet;
use tokio::sync::Semaphore;
use tokio::time::sleep;

pub(crate) use self::garbage::{GarbageQueue, keep_destroying};
use crate::objects::{Job, Stats};
use crate::records::{Inode, Phase, Suspicion};
use crate::shards::ROUND;
use crate::state::{Mds, State};
use crate::tables::{Backlog, Txn};

const TICK: Duration = Duration::from_millis(100);
/// An unlinked file stays this long, because a lookup may have just found it.
const ORPHAN_GRACE: Duration = Duration::from_secs(1);
/// A file is settled when it has been left alone this long, so that its objects are not synced
/// over and over while it is reopened.
const SETTLE_AFTER: Duration = Duration::from_secs(2);
const MAX_SETTLING: usize = 16;
const STRANDED_POLL: Duration = Duration::from_millis(500);

/// Takes inodes that have waited `age` from the front of `backlog`, and puts them at its back.
fn due(backlog: &mut Backlog, age: Duration, most: usize) -> Vec<Ino> {
    let now = Instant::now();
    let old = backlog.iter().take_while(|(_, since)| now >= **since + age);
    let inos: Vec<_> = old.take(most).map(|(ino, _)| *ino).collect();
    for ino in &inos {
        backlog.insert(*ino, now);
    }
    inos
}

impl State<'_> {
    /// Deletes an inode that has no name and no user, with all that it has.
    pub(crate) fn discard(&mut self, txn: &mut Txn, attr: &Attr) -> FsResult<()> {
        let ino = attr.ino;
        match (attr.file(), attr.objects()) {
            (Some(_), Some(_)) => {
                let inode = self.inode(ino)?;
                self.abandon_objects(txn, &inode)?;
            }
            (Some(_), None) if attr.size > 0 => {
                self.tables.set_inline(txn, ino, attr.size, Vec::new())?;
            }
            _ => {}
        }
        if attr.xattr_bytes > 0 {
            self.tables.delete_xattrs(txn, ino)?;
        }
        self.shards.of(ino).blocked.remove(&ino);
        txn.delete_inode(ino);
        Ok(())
    }

    /// Deletes some orphans that nobody has open. Says whether more may be due.
    fn delete_orphans(&mut self) -> FsResult<bool> {
        if self.sessions.recovering() {
            return Ok(false);
        }
        let inos = due(&mut self.tables.ledger.lock().orphans, ORPHAN_GRACE, ROUND);
        self.shards.hold(inos.iter().copied());
        let mut txn = Txn::default();
        for &ino in &inos {
            if self.leases(ino).in_use(ino) || self.is_busy(ino) {
                self.leases(ino).recall_idle(ino);
                if self.leases(ino).is_open(ino) {
                    // Its last close then finds it in the cache.
                    drop(self.inode(ino));
                    self.tables.ledger.lock().book.stop_expecting(ino);
                }
                continue;
            }
            let Ok(Inode { attr, .. }) = self.inode(ino) else { continue };
            if attr.nlink > 0 {
                // It was given a name before we had its shard.
                continue;
            }
            self.discard(&mut txn, &attr)?;
        }
        self.commit(txn)?;
        Ok(inos.len() == ROUND)
    }

    /// The file, if nobody may write it and all its targets are there to be asked.
    pub(crate) fn at_rest(&mut self, ino: Ino) -> Option<Inode> {
        let inode = self.file(ino).ok()?;
        let now = Instant::now();
        let reachable = self.mds.targets.read().serve(&inode.attr, now);
        let taken = self.sessions.recovering()
            || self.is_busy(ino)
            || self.lease_kind(ino).is_some_and(Lease::writes);
        (reachable && !taken && inode.attr.nlink > 0).then_some(inode)
    }
}

pub(crate) async fn keep_deleting(mds: Arc<Mds>) {
    loop {
        let more = mds.state().delete_orphans().unwrap_or_default();
        if more { tokio::task::yield_now().await } else { sleep(TICK).await }
    }
}

pub(crate) async fn keep_settling(mds: Arc<Mds>) {
    let room = Arc::new(Semaphore::new(MAX_SETTLING));
    let mut tasks = tokio::task::JoinSet::new();
    // A file comes up again while it waits for a slow disk, and must not take a second permit.
    let mut under_way = FxHashSet::default();
    while let Ok(permit) = room.clone().acquire_owned().await {
        while let Some(ended) = tasks.try_join_next() {
            ended.iter().for_each(|ino| _ = under_way.remove(ino));
        }
        let next = due(&mut mds.tables.ledger.lock().unsettled, SETTLE_AFTER, 1).pop();
        let Some(ino) = next else {
            sleep(TICK).await;
            continue;
        };
        if !under_way.insert(ino) {
            continue;
        }
        let mds = mds.clone();
        tasks.spawn(plait_host::own(async move {
            let mut settling = pin!(mds.settle(ino));
            let settled = tokio::select! {
                biased;
                settled = &mut settling => settled,
                // Files that wait for a server must not keep all others from settling.
                () = mds.stranded(ino) => {
                    drop(permit);
                    settling.await
                }
            };
            if let Err(error) = settled {
                tracing::warn!(%ino, "cannot settle the file: {error}");
            }
            ino
        }));
    }
}

/// Records the lengths at which the objects were synced. Says whether any has lost data.
fn record_lengths(attr: &mut Attr, stats: &Stats) -> bool {
    let (ino, size, is_trusted) = (attr.ino, attr.size, attr.lost == Stamp::default());
    let Some(objects) = attr.objects_mut() else { return false };
    let mut is_lost = false;
    for (stripe, stat) in stats {
        let expected = objects.locate(ino, *stripe);
        objects.observe(stripe.id, stat);
        let Some(known) = objects.sizes.get_mut(&stripe.id) else { continue };
        if stat.exists {
            known.durable_bytes = known.durable_bytes.max(stat.length);
        } else if expected.must_exist && expected.min_length == 0 && is_trusted {
            // How long it was is not known, so all that it could have held counts as lost.
            (known.durable_bytes, is_lost) = (stripe.length_at(size), true);
        }
    }
    is_lost
}

impl Mds {
    /// Resolves when a target of the file is down or stalled.
    async fn stranded(&self, ino: Ino) {
        loop {
            sleep(STRANDED_POLL).await;
            // The file may have been removed, or emptied, since its sync began.
            let file = self.state().file(ino);
            let serve = |file: Inode| self.targets.read().serve(&file.attr, Instant::now());
            if !file.is_ok_and(|file| file.phase != Phase::Settled && serve(file)) {
                return;
            }
        }
    }

    async fn settle(&self, ino: Ino) -> FsResult<()> {
        let before = loop {
            let job = {
                let mut state = self.state();
                let job = match state.at_rest(ino) {
                    Some(Inode { must_cut: true, .. }) => Job::Cut,
                    Some(Inode { phase: Phase::Writing, .. }) => Job::Measure,
                    Some(Inode { phase: Phase::Measured, attr, .. }) => break attr,
                    _ => return Ok(()),
                };
                state.shards.of(ino).busy.insert(ino);
                job
            };
            self.perform(ino, job).await?;
        };
        // The file is not busy: a sync can take long, and a new writer simply voids the answer.
        let (stats, was_deleted) = match self.sync_objects(&before).await {
            // No later sync would do better. With its length on record, the object reads as lost
            // once its server has closed it.
            Err(FsError::ObjectLost(_)) => (self.stat_objects(&before).await, true),
            stats => (stats, false),
        };
        let mut state = self.state();
        let version = |attr: &Attr| attr.file().map(|file| file.data_version);
        let unchanged = |inode: &Inode| {
            inode.phase == Phase::Measured && version(&inode.attr) == version(&before)
        };
        let Some(mut inode) = state.at_rest(ino).filter(unchanged) else { return Ok(()) };
        let stats = match stats {
            Err(error) if inode.suspicion == Suspicion::None => {
                return state.suspect(vec![inode]).and(Err(error));
            }
            stats => stats?,
        };
        inode.phase = Phase::Settled;
        if record_lengths(&mut inode.attr, &stats) || was_deleted {
            tracing::error!(%ino, "an object of the file has been deleted; see `plait fsck`");
            return state.suspect(vec![inode]).map(drop);
        }
        state.update(inode)
    }
}
