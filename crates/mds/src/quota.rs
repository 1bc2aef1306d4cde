//! Quotas: setting them, refusing what would pass them, and the allowances of writers.

mod book;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::future::join_all;
use futures_util::{StreamExt, TryStreamExt, stream};
use plait_host::Instant;
use plait_net::Connection;
use plait_proto::callback::{Disallow, NewRegime};
use plait_proto::mds::MAX_BATCH;
use plait_proto::quota::{
    Account, Allow, Allowance, Limit, Limits, MAX_TAGGED, NewLimit, Ownership, SetProject,
    SetQuota, Usage,
};
use plait_proto::{Attr, FsError, FsResult, INLINE_BYTES, Ino, Lease, SessionId, Stamp, Timestamp};
use rustc_hash::FxHashMap;
use tokio::time::{sleep, timeout, timeout_at};

pub(crate) use self::book::{Book, Charge, Recharge};
use crate::leases::Need;
use crate::objects::PollKind;
use crate::records::{Inode, Phase};
use crate::request::{Context, Step, Stop};
use crate::settings::Setting;
use crate::state::{Mds, State};
use crate::tables::{Ledger, Tables, Txn};

/// How long a writer near its limit waits for room that others were promised and may not need.
const SQUEEZE: Duration = Duration::from_secs(3);
/// And for unlinked files to be deleted, which takes a second, or two with a recall.
pub(crate) const FREEING: Duration = Duration::from_secs(5);
/// The last close of an unlinked file is heard of within this time after `close` has returned.
pub(crate) const CLOSING: Duration = Duration::from_millis(100);
const RETRY: Duration = Duration::from_millis(10);
const SWEEP_EVERY: Duration = Duration::from_secs(1);
/// A client that takes longer over the news of a limit has it from its next heartbeat.
const NEWS_PATIENCE: Duration = Duration::from_secs(2);
/// Files whose recalls, or polls, are under way together.
const AT_ONCE: usize = 32;

fn wall_clock() -> Timestamp {
    plait_host::wall_clock().into()
}

fn revised(limit: Limit, NewLimit { soft, hard, grace }: NewLimit) -> FsResult<Limit> {
    let (soft, hard) = (soft.unwrap_or(limit.soft), hard.unwrap_or(limit.hard));
    if hard > 0 && soft > hard {
        return Err(FsError::SoftAboveHard);
    }
    let over_since = limit.over_since.filter(|_| soft == limit.soft);
    Ok(Limit { soft, hard, grace: grace.or(limit.grace), over_since })
}

impl Ledger {
    /// Whether a request that has waited this long may yet get the room of an unlinked file.
    fn may_free(&self, accounts: &[Account], waited: Duration) -> bool {
        self.book.is_freeing(accounts) && waited < FREEING
            || !self.orphans.is_empty() && waited < CLOSING
    }
}

impl Tables {
    pub(crate) fn begin_regime(&self, book: &mut Book, since: Stamp) {
        book.begin_regime(since);
        *self.regime.lock() = book.regime;
    }

    fn set_quota(&self, SetQuota { account, bytes, files }: SetQuota) -> FsResult<()> {
        let book = &mut self.ledger.lock().book;
        let old = book.limits(account);
        let new = Limits { bytes: revised(old.bytes, bytes)?, files: revised(old.files, files)? };
        if account.id == 0 && (new.bytes.is_set() || new.files.is_set()) {
            return Err(FsError::Invalid);
        }
        let (since, mut txn) = (self.stamp()?, Txn::default());
        Setting::Limits(account, new).store(&mut txn);
        self.write(txn)?;
        book.set_limits(account, new, wall_clock());
        self.begin_regime(book, since);
        self.has_limits.store(book.has_limits(), Relaxed);
        Ok(())
    }

    /// Stores which graces have begun or ended, and voids allowances when one has run out.
    fn review_graces(&self) -> FsResult<()> {
        let (book, mut txn) = (&mut self.ledger.lock().book, Txn::default());
        book.prune();
        if book.has_new_lapses(wall_clock()) {
            self.begin_regime(book, self.stamp()?);
        }
        for account in book.take_unsaved() {
            Setting::Limits(account, book.limits(account)).store(&mut txn);
        }
        self.write(txn)
    }
}

impl Context<'_> {
    /// Passes if the accounts can take this much more. Call it before joining any queue.
    pub(crate) fn check_quota(&mut self, accounts: &[Account], more: Usage) -> Step<()> {
        if !self.tables.has_limits.load(Relaxed) {
            return Ok(());
        }
        let tables = self.tables;
        let mut ledger = tables.ledger.lock();
        if ledger.book.admits(accounts, more, wall_clock()) {
            self.admitted.extend(accounts.iter().map(|account| (*account, more)));
            return Ok(());
        }
        let is_promised = ledger.book.could_admit(accounts, more, wall_clock());
        if is_promised {
            let short = |account: &&Account| !ledger.book.admits(&[**account], more, wall_clock());
            let short = Vec::from_iter(accounts.iter().filter(short));
            ledger.book.contested.extend(short);
            tables.transferred.notify_one();
        }
        let hopeful = is_promised && self.age() < FREEING || ledger.may_free(accounts, self.age());
        drop(ledger);
        self.admit([])?;
        Err(if hopeful {
            Stop::Wait(Some(self.now + RETRY))
        } else {
            FsError::QuotaExceeded.into()
        })
    }

    /// Passes if the xattrs, ACLs and symlinks that `txn` adds to these inodes fit their quotas.
    pub(crate) fn check_metadata_quota(&mut self, txn: &Txn, inos: &[Ino]) -> Step<()> {
        if !self.tables.has_limits.load(Relaxed) {
            return Ok(());
        }
        for Inode { attr, .. } in inos.iter().filter_map(|ino| txn.updated(*ino)) {
            let after = attr.metadata_bytes();
            if after == 0 {
                continue;
            }
            let before = self.inode(attr.ino).map_or(0, |inode| inode.attr.metadata_bytes());
            if after > before {
                let more = Usage { bytes: after - before, files: 0 };
                self.check_quota(&Ownership::of(&attr).accounts(), more)?;
            }
        }
        Ok(())
    }

    /// Passes if `account` can take the inode over.
    pub(crate) fn check_transfer(&mut self, inode: &Inode, account: Account) -> Step<()> {
        let ino = inode.attr.ino;
        let is_limited = || self.tables.ledger.lock().book.limits(account).bytes.is_set();
        // An Exclusive holder has flushed, or will when it is recalled. Others tell us nothing.
        if inode.phase == Phase::Writing
            && is_limited()
            && self.lease_kind(ino) != Some(Lease::Exclusive)
        {
            self.admit([(ino, Need::Stillness)])?;
            self.measured_file(ino)?;
        }
        self.check_quota(&[account], Usage { bytes: inode.attr.bytes(), files: 1 })
    }

    /// For a file that was just made: enough that a small one never has to ask.
    pub(crate) fn first_allowance(&self, attr: &Attr) -> Allowance {
        if !self.tables.has_limits.load(Relaxed) {
            return Allowance::default();
        }
        let book = &mut self.tables.ledger.lock().book;
        book.allow((self.session, attr), 0, (0, INLINE_BYTES), self.time())
    }

    fn tag(&mut self, ino: Ino, project: u32) -> Step<bool> {
        let mut inode = match self.inode(ino) {
            Ok(inode) if inode.attr.project != project => inode,
            Ok(_) | Err(FsError::Stale) => return Ok(false),
            Err(error) => return Err(error.into()),
        };
        self.admit_change([ino])?;
        inode.attr.project = project;
        Ok(self.update(inode).map(|()| true)?)
    }
}

impl State<'_> {
    /// The room of an unlinked file is worth waiting for again once nobody has it open.
    pub(crate) fn expect_deletion(&mut self, ino: Ino) {
        let shard = self.shards.of(ino);
        let orphan = shard.cache.peek(&ino).filter(|inode| inode.attr.nlink == 0);
        let owner = orphan.map(|inode| Ownership::of(&inode.attr));
        if let Some(owner) = owner.filter(|_| !shard.leases.is_open(ino)) {
            self.tables.ledger.lock().book.expect(ino, owner, 0);
        }
    }

    fn writers(&mut self, ino: Ino) -> Vec<SessionId> {
        let written = self.lease_kind(ino).is_some_and(Lease::writes);
        self.leases(ino).lessees(ino).filter(|_| written).collect()
    }

    /// Ends the allowances for a file that has come to rest. Says whether it has.
    fn retire_allowances(&mut self, ino: Ino) -> bool {
        self.shards.release();
        let rests = self.writers(ino).is_empty()
            && !self.inode(ino).is_ok_and(|inode| inode.phase == Phase::Writing);
        if rests {
            self.tables.ledger.lock().book.stopped_growing(ino);
        }
        rests
    }
}

impl Mds {
    pub(crate) async fn set_quota(&self, call: SetQuota) -> FsResult<()> {
        self.tables.set_quota(call)?;
        self.sync().await?;
        self.announce_regime().await;
        Ok(())
    }

    async fn announce_regime(&self) {
        let news = NewRegime(self.tables.ledger.lock().book.regime);
        let clients: Vec<_> =
            self.sessions.read().all.values().filter_map(|s| s.connection.clone()).collect();
        let told = Vec::from_iter(clients.iter().map(|client| client.call(&news)));
        drop(timeout(NEWS_PATIENCE, join_all(told)).await);
    }

    pub(crate) async fn set_project(&self, call: SetProject) -> FsResult<u64> {
        if call.inos.len() > MAX_TAGGED {
            return Err(FsError::BadMessage);
        }
        let project = call.project;
        let tags = call.inos.into_iter().map(|ino| self.run_aside(move |cx| cx.tag(ino, project)));
        // A request that is dropped would keep its place in the queues.
        let tagged: Vec<_> = stream::iter(Vec::from_iter(tags)).buffered(AT_ONCE).collect().await;
        let tagged: Vec<bool> = stream::iter(tagged).try_collect().await?;
        self.sync().await.map(|()| tagged.into_iter().map(u64::from).sum())
    }

    /// What a file takes by what its objects say, for [`Book::latest_held`].
    async fn polled_bytes(&self, attr: &Attr) -> FsResult<(Option<u64>, u64)> {
        let before = self.tables.ledger.lock().book.held(attr.ino);
        let blocks =
            self.poll(attr, PollKind::Plain).await?.into_iter().map(|(_, stat)| stat.blocks);
        let data_bytes = blocks.fold(0, u64::saturating_add).saturating_mul(512);
        Ok((before, data_bytes.saturating_add(attr.metadata_bytes())))
    }

    /// Waits for no recall, so a client may ask while it has a lease that is being recalled.
    pub(crate) async fn allow(&self, connection: &Connection, call: Allow) -> FsResult<Allowance> {
        let (Allow { ino, held, wanted }, mut polled) = (call, None);
        let written = |cx: &mut Context| match cx.own_lease(ino) {
            Some(lease) if lease.writes() => Ok((lease, cx.file(ino)?.attr)),
            _ => Err(Stop::Fail(FsError::LeaseLost)),
        };
        let (lease, attr) = self.run(connection, written).await?;
        let owner = Ownership::of(&attr);
        if lease == Lease::Direct && self.tables.ledger.lock().book.limits_bytes(owner) {
            polled = Some(self.polled_bytes(&attr).await?);
        }
        let began = Instant::now();
        loop {
            let ask = |cx: &mut Context| {
                let (attr, time) = (written(cx)?.1, cx.time());
                let mut ledger = self.tables.ledger.lock();
                let book = &mut ledger.book;
                let held = polled.map_or(held, |polled| book.latest_held(ino, polled));
                let most = if wanted == 0 { 0 } else { u64::MAX };
                let allowance = book.allow((cx.session, &attr), held, (wanted, most), time);
                let short = book.short(Ownership::of(&attr), wanted, time);
                let freeing = ledger.may_free(&short, cx.now - began);
                Ok((allowance, freeing, short, attr))
            };
            let (allowance, freeing, short, attr) = self.run(connection, ask).await?;
            if allowance.bytes >= wanted {
                return Ok(allowance);
            }
            let found = began.elapsed() <= SQUEEZE && self.squeeze(&short, began + SQUEEZE).await;
            if !found && !freeing {
                return Ok(allowance);
            }
            sleep(RETRY).await;
            if lease == Lease::Direct {
                polled = Some(self.polled_bytes(&attr).await?);
            }
        }
    }

    /// Takes back what was promised against these accounts. Says whether there was any.
    async fn squeeze(&self, accounts: &[Account], deadline: Instant) -> bool {
        let (mut holders, mut left) = (FxHashMap::<SessionId, Vec<Ino>>::default(), Vec::new());
        let mut found = false;
        let calls = {
            let mut state = self.state();
            let inos = self.tables.ledger.lock().book.growing(Some(accounts));
            for ino in inos {
                if state.retire_allowances(ino) {
                    found = true;
                    continue;
                }
                let writers = state.writers(ino);
                let grantees = Vec::from_iter(self.tables.ledger.lock().book.grantees(ino));
                found |= !grantees.is_empty();
                if grantees.iter().any(|session| !writers.contains(session)) {
                    left.extend(state.file(ino).map(|inode| (inode.attr, writers.clone())));
                }
                for session in grantees.into_iter().filter(|session| writers.contains(session)) {
                    holders.entry(session).or_default().push(ino);
                }
            }
            let call = |(session, mut inos): (SessionId, Vec<Ino>)| {
                let connection = state.sessions.connection(session)?.clone();
                inos.truncate(MAX_BATCH);
                Some(async move { connection.call(&Disallow(inos)).await })
            };
            Vec::from_iter(holders.into_iter().filter_map(call))
        };
        let measures = left.into_iter().map(|(attr, writers)| self.count_departed(attr, writers));
        let measures = stream::iter(Vec::from_iter(measures)).buffer_unordered(AT_ONCE).count();
        drop(timeout_at(deadline, async { tokio::join!(join_all(calls), measures) }).await);
        found
    }

    /// Only the objects know how much of its allowance a writer had used when it left.
    async fn count_departed(&self, attr: Attr, mut writers: Vec<SessionId>) {
        let Ok(polled) = self.polled_bytes(&attr).await else { return };
        let mut state = self.state();
        writers.extend(state.writers(attr.ino));
        // The objects lack what an Exclusive holder has not sent.
        let polled = Some(polled).filter(|_| state.lease_kind(attr.ino) != Some(Lease::Exclusive));
        let book = &mut self.tables.ledger.lock().book;
        book.measured(attr.ino, polled.map(|polled| book.latest_held(attr.ino, polled)), &writers);
    }
}

pub(crate) async fn keep_books(mds: Arc<Mds>) {
    loop {
        sleep(SWEEP_EVERY).await;
        let inos = mds.tables.ledger.lock().book.growing(None);
        for round in inos.chunks(MAX_BATCH) {
            {
                let mut state = mds.state();
                round.iter().for_each(|ino| _ = state.retire_allowances(*ino));
            }
            tokio::task::yield_now().await;
        }
        // On a full disk a grace begins again after a restart; any other failure stops the server.
        drop(mds.tables.review_graces());
    }
}

/// A file that comes to an account, or an xattr, can need room that its writers were promised.
pub(crate) async fn keep_promises(mds: Arc<Mds>) {
    loop {
        mds.tables.transferred.notified().await;
        let voided = {
            let (tables, book) = (&mds.tables, &mut mds.tables.ledger.lock().book);
            let since = book.is_overdrawn(wall_clock()).then(|| tables.stamp().ok()).flatten();
            since.map(|since| tables.begin_regime(book, since))
        };
        if voided.is_some() {
            mds.announce_regime().await;
        }
        let contested = std::mem::take(&mut mds.tables.ledger.lock().book.contested);
        if !contested.is_empty() {
            mds.squeeze(&Vec::from_iter(contested), Instant::now() + SQUEEZE).await;
        }
        sleep(RETRY).await;
    }
}
