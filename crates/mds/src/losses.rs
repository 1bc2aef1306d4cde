//! Changes that a server acknowledged and then lost, for want of a sync before its power or its
//! disk failed: which inodes may have had some, and who is told.

use std::sync::atomic::Ordering::SeqCst;

use plait_net::Connection;
use plait_proto::callback::Lost;
use plait_proto::mds::{LossTold, MAX_BATCH, Reconcile, Sync, Synced};
use plait_proto::{
    Attr, FsError, FsResult, Ino, MAX_FILE_BYTES, SessionId, Stamp, Stripe, TargetId,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::records::{Count, Inode, Phase, Suspicion};
use crate::request::{Context, Step};
use crate::shards::ROUND;
use crate::state::{Mds, State};
use crate::tables::{ROLLED_BACK, Tables, Txn};
use crate::targets::list;

impl Tables {
    /// This run lacks the last changes of the one before, or may.
    pub(crate) fn note_rollback(&self) -> FsResult<()> {
        tracing::warn!(
            "the MDS was not stopped cleanly and its page cache is gone, so its last changes may \
             be lost; `plait fsck` lists the files that clients know to be affected"
        );
        let mut txn = Txn::default();
        txn.put(&ROLLED_BACK, &Count(self.stamp()?.0));
        self.commit(txn)?;
        self.alarm.check(self.store.sync())
    }
}

impl State<'_> {
    pub(crate) fn loss_told(&mut self, LossTold(ino, lost): LossTold) -> FsResult<()> {
        let inode = self.inode(ino)?;
        if inode.suspicion != Suspicion::Untold || inode.attr.lost > lost {
            return Ok(());
        }
        self.update(Inode { suspicion: Suspicion::Told, ..inode })
    }

    /// Marks the inodes, and makes their users hear of it and drop what they have cached.
    pub(crate) fn suspect(&mut self, inodes: Vec<Inode>) -> FsResult<Stamp> {
        let (lost, mut txn) = (self.tables.stamp()?, Txn::default());
        let losses: Vec<_> = inodes.iter().map(|inode| (inode.attr.ino, lost)).collect();
        for mut inode in inodes {
            (inode.attr.lost, inode.suspicion) = (lost, Suspicion::Untold);
            txn.update(inode);
        }
        self.commit(txn)?;
        self.announce_losses(losses);
        Ok(lost)
    }

    pub(crate) fn announce_losses(&mut self, losses: Vec<(Ino, Stamp)>) {
        let mut news = FxHashMap::<SessionId, Vec<_>>::default();
        for (ino, lost) in losses {
            let leases = self.leases(ino);
            leases.holders(ino).for_each(|user| news.entry(user).or_default().push((ino, lost)));
            leases.recall_all(ino);
        }
        self.tell(news, Lost);
    }
}

impl Context<'_> {
    /// Records the lengths of an `fsync`, so that the loss of such an object reads as an error.
    fn synced(&mut self, call: &Sync) -> Step<Synced> {
        let mut inode = self.inode(call.ino)?;
        let unchanged = inode.attr.file().is_some_and(|file| file.data_version == call.version);
        // A lost object must not take the end of the file with it. A measured size is right already.
        let mut news = unchanged && inode.phase == Phase::Writing && call.size > inode.attr.size;
        if news {
            inode.attr.size = call.size.min(MAX_FILE_BYTES);
        }
        let lengths: FxHashMap<_, _> = call.lengths.iter().copied().collect();
        // A shrink may have been under way, so no length counts beyond the size.
        let lengths: Vec<_> = (inode.attr.stripes())
            .filter_map(|s| Some((s.id, s.length_at(inode.attr.size).min(*lengths.get(&s.id)?))))
            .filter(|(_, length)| unchanged && *length > 0)
            .collect();
        for (stripe, length) in lengths {
            let Some(objects) = inode.attr.objects_mut() else { break };
            let known = &mut objects.sizes.entry(stripe).or_default().durable_bytes;
            news |= length > *known;
            *known = length.max(*known);
        }
        if news {
            self.update(inode.clone())?;
        }
        let untold = inode.suspicion == Suspicion::Untold;
        Ok(Synced {
            untold,
            suspect: inode.suspicion != Suspicion::None,
            entry: self.entry(inode)?,
        })
    }
}

impl Mds {
    /// Waits for recovery, in which clients say what was lost.
    pub(crate) async fn sync_inode(&self, connection: &Connection, call: Sync) -> FsResult<Synced> {
        let synced = self.run(connection, |cx| cx.synced(&call)).await?;
        self.sync().await?;
        self.check_objects(&synced.entry.attr, &call).await.map(|()| synced)
    }

    /// Fails an `fsync` that has found an object shorter than it is known to have been.
    async fn check_objects(&self, attr: &Attr, call: &Sync) -> FsResult<()> {
        let Some(objects) = attr.objects() else { return Ok(()) };
        let lengths: FxHashMap<_, _> = call.lengths.iter().copied().collect();
        let is_short = |stripe: Stripe| {
            let known = objects.locate(attr.ino, stripe);
            let least = known.min_length.max(known.must_exist.into());
            lengths.get(&stripe.id).is_some_and(|length| *length < least)
        };
        if !attr.stripes().any(is_short) {
            return Ok(());
        }
        // The client's figures may only be older than ours, so the objects are asked again.
        let stats = Box::pin(self.stat_objects(attr)).await?;
        let now = self.state().file(attr.ino)?.attr;
        let Some(objects) = now.objects().filter(|now| *now == objects) else { return Ok(()) };
        let is_lost = |(stripe, stat): &&(Stripe, _)| {
            let mut known = objects.locate(attr.ino, *stripe);
            // What went with a target's own loss is reported once, through `Synced`.
            known.must_exist &= now.lost == Stamp::default();
            known.is_lost(stat)
        };
        stats
            .iter()
            .find(is_lost)
            .map_or(Ok(()), |(stripe, _)| Err(FsError::ObjectLost(stripe.target)))
    }

    /// Only an unsettled file can have had writes that were not synced. The caller syncs.
    pub(crate) async fn suspect_files_on(&self, targets: &[TargetId]) -> FsResult<()> {
        self.target_losses.fetch_add(1, SeqCst);
        let unsettled = Vec::from_iter(self.tables.ledger.lock().unsettled.keys().copied());
        let mut count = 0;
        for round in unsettled.chunks(ROUND) {
            tokio::task::yield_now().await;
            let mut state = self.state();
            state.shards.hold(round.iter().copied());
            let mut exposed = Vec::new();
            for ino in round {
                match state.inode(*ino) {
                    Ok(inode) if inode.attr.stripes().any(|s| targets.contains(&s.target)) => {
                        // What its objects hold now is measured before anyone gets a lease.
                        exposed.push(Inode { phase: Phase::Writing, ..inode });
                    }
                    Ok(_) | Err(FsError::Stale | FsError::Corrupt) => {}
                    Err(error) => return Err(error),
                }
            }
            count += exposed.len();
            state.suspect(exposed)?;
        }
        tracing::warn!(
            targets = %list(targets),
            "unsynced writes may be lost from {count} files; `plait fsck` lists them"
        );
        Ok(())
    }

    pub(crate) async fn reconcile(
        &self,
        connection: &Connection,
        call: Reconcile,
    ) -> FsResult<Vec<(Ino, Option<Stamp>)>> {
        if call.changed.len() + call.versions.len() > MAX_BATCH {
            return Err(FsError::BadMessage);
        }
        let mut worse = Vec::new();
        {
            let mut state = self.alone();
            let session = state.sessions.of(connection)?;
            state.heartbeat(session)?;
            let changed = call.changed.iter().map(|ino| (*ino, None));
            let seen = call.versions.iter().map(|(ino, version)| (*ino, Some(*version)));
            let (mut behind, mut found) = (Vec::new(), FxHashSet::default());
            for (ino, seen) in changed.chain(seen) {
                let inode = match state.inode(ino) {
                    Ok(inode) => inode,
                    // The inode may be there, and its other users must be told of the loss too.
                    Err(FsError::Disk) => return Err(FsError::Busy),
                    Err(_) => {
                        worse.push((ino, None));
                        continue;
                    }
                };
                let stored = inode.attr.file().map(|file| file.data_version);
                if (seen.is_none() || stored < seen) && found.insert(ino) {
                    behind.push(inode);
                }
            }
            for round in behind.chunks(ROUND) {
                let lost = state.suspect(round.to_vec())?;
                worse.extend(round.iter().map(|inode| (inode.attr.ino, Some(lost))));
            }
        }
        self.sync().await.map(|()| worse)
    }
}
