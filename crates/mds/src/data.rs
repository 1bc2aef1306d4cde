//! Leases on files, and the changes that their holders make to data and size.

use futures_util::future::join_all;
use plait_net::Connection;
use plait_proto::callback::{Accessed, Recall};
use plait_proto::change::Commit;
use plait_proto::mds::{Abandon, Acquire, Acquired, Return};
use plait_proto::{
    Entry, FsError, FsResult, Holding, INLINE_BYTES, Ino, Lease, MAX_FILE_BYTES, SessionId,
    StripeId, Timestamp, Use,
};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::leases::Need;
use crate::objects::Job;
use crate::records::{Inode, Phase, Suspicion};
use crate::request::{Context, Step, Stop, unless_abandoned};
use crate::shards::ROUND;
use crate::state::{Mds, State};
use crate::tables::Txn;

impl State<'_> {
    pub(crate) fn new_data_version(&self, inode: &mut Inode) -> FsResult<()> {
        inode.attr.file_mut().ok_or(FsError::Invalid)?.data_version = self.tables.stamp()?;
        Ok(())
    }

    /// Never waits, and never fails on a full disk: this is what everything else waits for.
    pub(crate) fn take_back(&mut self, session: SessionId, call: &Return) {
        let mut news = FxHashMap::<SessionId, Vec<_>>::default();
        for round in call.atimes.chunks(ROUND) {
            self.shards.hold(round.iter().map(|(ino, _)| *ino));
            let (mut txn, mut accessed) = (Txn::default(), Vec::new());
            for &(ino, time) in round {
                let Some(mut inode) = txn.updated(ino).or_else(|| self.inode(ino).ok()) else {
                    continue;
                };
                if inode.attr.accessed(time, plait_host::wall_clock().into()) {
                    txn.update(inode);
                    accessed.push((ino, time));
                }
            }
            if self.commit(txn).is_ok() {
                for (ino, time) in accessed {
                    for other in self.leases(ino).lessees(ino).filter(|other| *other != session) {
                        news.entry(other).or_default().push((ino, time));
                    }
                }
            }
        }
        for round in call.holdings.chunks(ROUND) {
            self.shards.hold(round.iter().map(|holding| holding.ino));
            let mut txn = Txn::default();
            for holding in round {
                let given_up = self.leases(holding.ino).give_back(session, holding);
                self.expect_deletion(holding.ino);
                if given_up == Some(Lease::Exclusive) && !holding.lost_writes {
                    // The holder has committed the size, so the objects need not be asked.
                    // After a loss they must: some of those that it wrote may be gone.
                    let inode = self.inode(holding.ino).ok();
                    let inode = inode.filter(|inode| inode.suspicion == Suspicion::None);
                    if let Some(inode) = inode.filter(|inode| inode.phase == Phase::Writing) {
                        txn.update(Inode { phase: Phase::Measured, ..inode });
                    }
                }
            }
            drop(self.commit(txn));
        }
        self.shards.release();
        self.tell(news, Accessed);
    }
}

impl Context<'_> {
    fn acquire(&mut self, call: &Acquire) -> Step<(Acquired, Vec<u8>)> {
        let Acquire { ino, open, opening, write, must_cache, watch } = *call;
        let session = self.session;
        self.file(ino)?;
        self.leases(ino).check_opening(session, ino, opening)?;
        let held = self.own_lease(ino);
        let lease = match self.leases(ino).choose(session, ino, write, open) {
            // A request that crossed the grant of a better lease keeps it.
            _ if held == Some(Lease::Exclusive) && open == Use::Writing => Lease::Exclusive,
            Lease::Direct if must_cache && write => Lease::Exclusive,
            Lease::Direct if must_cache => Lease::Read,
            lease => lease,
        };
        if lease.writes() {
            self.await_mover(ino)?;
        }
        // Writers that announce no sizes learn of a new watcher from their next grants.
        let unheard = self.leases(ino).would_miss_sizes(session, ino, watch);
        self.admit([(ino, if unheard { Need::Stillness } else { Need::Grant(lease) })])?;
        let mut inode = self.measured_file(ino)?;
        // A holder that asks again has made its lease Read already, and the news is on its way.
        let was_readable = inode.phase != Phase::Writing || held == Some(Lease::Exclusive);
        if lease.writes() && inode.attr.objects().is_some() && was_readable {
            inode.phase = Phase::Writing;
            self.new_data_version(&mut inode)?;
            self.update(inode.clone())?;
            self.shards.of(ino).last_unsettling = self.tables.store.position();
        }
        self.shards.of(ino).exclusive_grants += u64::from(lease == Lease::Exclusive);
        let bare = lease == Lease::Direct || lease == Lease::Read && self.wants_bare_grants();
        let data = if bare { Vec::new() } else { self.tables.inline_data(&inode.attr)? };
        let (stamp, grant) = (self.tables.stamp()?, Some(lease));
        let waited = self.has_waited().then_some(self.now);
        self.leases(ino).grant(
            session,
            Holding { ino, stamp, lease: grant, open, lost_writes: false, abandoned_writes: false },
            waited,
        );
        if watch {
            self.leases(ino).start_watching(session, ino);
        }
        let audience = self.leases(ino).audience(session, ino);
        let exact = lease == Lease::Read;
        let entry = Entry { attr: inode.attr, stamp, grant, exact };
        let other_writers = self.leases(ino).has_other_writers(session, ino);
        Ok((Acquired { entry, epoch: self.sessions.pass.epoch, audience, other_writers }, data))
    }

    fn writable_file(&mut self, ino: Ino) -> Step<Inode> {
        if !self.own_lease(ino).is_some_and(Lease::writes) {
            return Err(FsError::LeaseLost.into());
        }
        self.idle_file(ino)
    }

    pub(crate) fn commit_writes(
        &mut self,
        txn: &mut Txn,
        commit: &Commit,
        payload: &[u8],
    ) -> Step<()> {
        let mut inode = self.writable_file(commit.ino)?;
        let direct = self.lease_kind(commit.ino) == Some(Lease::Direct);
        if inode.attr.objects().is_some() && !commit.extents.is_empty() {
            return Err(FsError::Promoted.into());
        }
        if commit.size > MAX_FILE_BYTES {
            return Err(FsError::FileTooLarge.into());
        }
        if !commit.extents.is_empty() {
            self.mds.room.check()?;
            let (mut writes, mut rest) = (Vec::new(), payload);
            for extent in &commit.extents {
                let split = rest.split_at_checked(extent.length as usize);
                let fits = extent.end() <= INLINE_BYTES.min(commit.size);
                let (bytes, after) = split.filter(|_| fits).ok_or(FsError::BadMessage)?;
                writes.push((extent.offset as usize, bytes));
                rest = after;
            }
            self.tables.write_inline(txn, &inode.attr, &writes)?;
        }
        let file = inode.attr.file().ok_or(FsError::Invalid)?;
        let layout = file.layout.clone();
        // Under Direct the file's last time may be another node's, whose clock may be ahead.
        let floor = file.written.credible(self.time());
        let time = if direct { commit.time.after(floor) } else { commit.time };
        inode.attr.wrote(commit.size, time, self.time());
        if let Some(objects) = inode.attr.objects_mut() {
            for (stripe, blocks) in &commit.blocks {
                let part = layout.components().get(usize::from(stripe.component));
                if part.is_some_and(|part| usize::from(stripe.index) < part.targets.len()) {
                    objects.set_blocks(*stripe, *blocks);
                }
            }
        }
        self.new_data_version(&mut inode)?;
        txn.update(inode);
        Ok(())
    }

    /// The data version stays, since the objects show all that this says of the size.
    pub(crate) fn record_objects(
        &mut self,
        txn: &mut Txn,
        ino: Ino,
        end: u64,
        stripes: &[StripeId],
    ) -> Step<()> {
        let mut inode = self.writable_file(ino)?;
        inode.attr.size = inode.attr.size.max(end.min(MAX_FILE_BYTES));
        let named = FxHashSet::from_iter(stripes);
        let made = Vec::from_iter(inode.attr.stripes().filter(|stripe| named.contains(&stripe.id)));
        let objects = inode.attr.objects_mut().ok_or(FsError::Invalid)?;
        for stripe in made {
            // The real count comes when the file is measured.
            let blocks = &mut objects.sizes.entry(stripe.id).or_default().blocks;
            *blocks = (*blocks).max(1);
        }
        txn.update(inode);
        Ok(())
    }

    pub(crate) fn shrink(
        &mut self,
        txn: &mut Txn,
        ino: Ino,
        size: u64,
        time: Timestamp,
    ) -> Step<()> {
        let mut inode = self.writable_file(ino)?;
        if self.lease_kind(ino) != Some(Lease::Exclusive) || size > MAX_FILE_BYTES {
            return Err(FsError::LeaseLost.into());
        }
        let mut data = self.tables.inline_data(&inode.attr)?;
        if size == 0 {
            self.abandon_objects(txn, &inode)?;
        }
        let file = inode.attr.file_mut().ok_or(FsError::Invalid)?;
        let layout = file.layout.clone();
        if file.objects.take_if(|_| size == 0).is_some() {
            // The file starts afresh, and waits for no object server.
            inode.phase = Phase::Settled;
        } else if let Some(objects) = inode.attr.objects_mut() {
            for stripe in layout.stripes() {
                if let Some(known) = objects.sizes.get_mut(&stripe.id) {
                    known.durable_bytes = known.durable_bytes.min(stripe.length_at(size));
                }
            }
            objects.reserved = objects.reserved.min(size);
            inode.must_cut = true;
        } else if size == 0 || size < data.len() as u64 {
            data.truncate(size as usize);
            self.tables.set_inline(txn, ino, inode.attr.size, data)?;
        }
        if size == 0 {
            inode.suspicion = Suspicion::None;
        }
        inode.attr.size = size;
        inode.attr.wrote(size, time, self.time());
        self.new_data_version(&mut inode)?;
        txn.update(inode);
        Ok(())
    }

    pub(crate) fn reserve(&mut self, txn: &mut Txn, ino: Ino, end: u64) -> Step<()> {
        let mut inode = self.writable_file(ino)?;
        let objects = inode.attr.objects_mut().ok_or(FsError::Invalid)?;
        objects.reserved = objects.reserved.max(end.min(MAX_FILE_BYTES));
        txn.update(inode);
        Ok(())
    }

    pub(crate) fn promote(&mut self, ino: Ino, end: u64) -> Step<()> {
        match self.writable_file(ino)?.attr.has_objects_for(end) {
            true => Ok(()),
            false => Err(Stop::Job(ino, Job::Promote(end))),
        }
    }
}

impl Mds {
    pub(crate) async fn abandon(
        &self,
        connection: &Connection,
        Abandon(ino): Abandon,
    ) -> FsResult<()> {
        let drain = |cx: &mut Context| {
            let session = cx.session;
            let grants = cx.leases(ino).drain(session, ino).into_iter();
            // A holder that is not connected starts no call, and gets its recall when it is back.
            let reach = |(holder, grant)| Some((cx.sessions.connection(holder)?.clone(), grant));
            Ok(Vec::from_iter(grants.filter_map(reach)))
        };
        // The recall is sent a second time for the sake of its answer.
        let confirm = async |(holder, grant): (Connection, _)| {
            drop(holder.call(&Recall { grants: vec![(ino, grant)], purging: false }).await);
        };
        let holders = self.run(connection, drain).await?;
        unless_abandoned(connection, join_all(holders.into_iter().map(confirm))).await.map(drop)
    }

    pub(crate) async fn acquire(
        &self,
        connection: &Connection,
        call: Acquire,
    ) -> FsResult<(Acquired, Vec<u8>)> {
        let grant =
            |cx: &mut Context| Ok((cx.acquire(&call)?, cx.shards.of(call.ino).last_unsettling));
        let ((acquired, data), position) = self.run(connection, grant).await?;
        let Entry { attr, grant, .. } = &acquired.entry;
        // A power loss must not leave an inode that claims to know objects which have moved on.
        if grant.is_some_and(Lease::writes)
            && attr.objects().is_some()
            && !self.tables.store.is_durable(position)
        {
            self.sync().await?;
        }
        Ok((acquired, data))
    }
}
