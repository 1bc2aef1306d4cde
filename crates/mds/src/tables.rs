//! Typed access to the store: ids, transactions, and the lists that follow from them.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use crossbeam_utils::CachePadded;
use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use plait_host::{Instant, Watch};
use plait_proto::change::Place;
use plait_proto::quota::{Account, Ownership, Regime, Usage};
use plait_proto::{Cookie, FsError, FsId, FsResult, Ino, SessionId, Stamp};
use rustc_hash::FxBuildHasher;
use tokio::sync::Notify;

use crate::quota::{Book, Charge, Recharge};
use crate::records::{self, Count, Counter, Dirent, Inode, Orphan, Record, Suspect, Unsettled};
use crate::series::{Allotment, Ids, Series};
use crate::settings::Setting;
use crate::store::{Batch, Store, StoreError, StoreResult};

pub(crate) const FILES: Counter = Counter(0);
/// The first stamp of the last run that began without changes of the run before.
pub(crate) const ROLLED_BACK: Counter = Counter(4);

/// Turns the store's errors into replies, and stops the server when the store is past use.
#[derive(Default)]
pub(crate) struct Alarm {
    pub cause: Watch<Option<String>>,
    /// For requests, which must not all take the lock of `cause`.
    raised: AtomicBool,
    /// Whether a request has been refused a block since the last check. No record counts that.
    pub met_bad_block: AtomicBool,
}

impl Alarm {
    pub(crate) fn is_raised(&self) -> bool {
        self.raised.load(SeqCst)
    }

    pub(crate) fn check<T>(&self, result: StoreResult<T>) -> FsResult<T> {
        result.map_err(|error| {
            if let StoreError::Full = error {
                return FsError::NoSpace;
            }
            tracing::error!("{error}");
            if matches!(error, StoreError::BadBlock | StoreError::Unreadable { .. }) {
                self.met_bad_block.store(true, SeqCst);
            }
            // `Corrupt` would let the caller give the record up, and it may be sound.
            if let StoreError::Unreadable { .. } = error {
                return FsError::Disk;
            }
            if error.is_damage() {
                return FsError::Corrupt;
            }
            self.raised.store(true, SeqCst);
            self.cause.update(|cause| _ = cause.get_or_insert(error.to_string()));
            FsError::Disk
        })
    }
}

/// Inodes in the order that they joined, each with the time when it did.
pub(crate) type Backlog = LinkedHashMap<Ino, Instant, FxBuildHasher>;

/// Is locked while a batch is written, so it agrees with the store.
pub(crate) struct Ledger {
    pub orphans: Backlog,
    pub unsettled: Backlog,
    pub suspects: Backlog,
    pub book: Book,
}

pub(crate) struct Tables {
    pub fs: FsId,
    pub store: Arc<Store>,
    pub alarm: Alarm,
    pub ledger: CachePadded<Mutex<Ledger>>,
    /// Whether the book has any, for requests that need not take its lock otherwise.
    pub has_limits: AtomicBool,
    /// As in the book, for heartbeats, which must not wait for a batch.
    pub regime: Mutex<Regime>,
    /// Rung when the book has new receivers.
    pub transferred: Notify,
    /// Changes only under the ledger's lock.
    files: CachePadded<AtomicU64>,
    inodes: Ids,
    sessions: Ids,
    stamps: Ids,
}

/// One atomic change, gathered in memory. Dropping it changes nothing.
#[derive(Default)]
pub(crate) struct Txn {
    batch: Batch,
    inodes: Vec<Inode>,
    deleted: Vec<Ino>,
    made: Vec<Ino>,
    /// What the inodes that it changes or deletes counted for.
    pub charged: Vec<(Ino, Charge)>,
    /// Room that was there when it was asked for. A change on another thread may have taken it.
    pub admitted: Vec<(Account, Usage)>,
    failure: Option<StoreError>,
}

impl Txn {
    pub(crate) fn put<R: Record>(&mut self, key: &R::Key, record: &R) {
        if let Err(error) = records::put(&mut self.batch, key, record) {
            self.failure = Some(error);
        }
    }

    pub(crate) fn delete<R: Record>(&mut self, key: &R::Key) {
        records::delete::<R>(&mut self.batch, key);
    }

    pub(crate) fn update(&mut self, inode: Inode) {
        self.forget(inode.attr.ino);
        self.inodes.push(inode);
    }

    /// The inode as this would leave it, if this changes it.
    pub(crate) fn updated(&self, ino: Ino) -> Option<Inode> {
        self.inodes.iter().find(|inode| inode.attr.ino == ino).cloned()
    }

    pub(crate) fn is_empty(&self) -> bool {
        let Self { batch, inodes, deleted, failure, .. } = self;
        batch.is_empty() && inodes.is_empty() && deleted.is_empty() && failure.is_none()
    }

    pub(crate) fn add(&mut self, inode: Inode) {
        self.made.push(inode.attr.ino);
        self.update(inode);
    }

    pub(crate) fn delete_inode(&mut self, ino: Ino) {
        self.forget(ino);
        self.deleted.push(ino);
    }

    /// Leaves the inode as it is.
    pub(crate) fn forget(&mut self, ino: Ino) {
        self.inodes.retain(|earlier| earlier.attr.ino != ino);
    }

    /// The names that it sets, and those that it deletes.
    pub(crate) fn names(&self) -> [Vec<(Ino, Cookie)>; 2] {
        let mut names = [Vec::new(), Vec::new()];
        for (_, key, value) in self.batch.iter().filter(|(table, ..)| *table == Dirent::TABLE) {
            names[usize::from(value.is_none())].extend(records::decode_key::<Dirent>(key));
        }
        names
    }

    /// The inodes that it changes or deletes, and does not make.
    pub(crate) fn existing(&self) -> Vec<Ino> {
        let changed = self.inodes.iter().map(|inode| inode.attr.ino);
        changed.filter(|ino| !self.made.contains(ino)).chain(self.deleted.clone()).collect()
    }

    fn recharges(&self) -> Vec<Recharge> {
        let changed =
            self.inodes.iter().map(|Inode { attr, .. }| (attr.ino, Some(Charge::of(attr))));
        let before =
            |ino| self.charged.iter().find(|(other, _)| *other == ino).map(|found| found.1);
        let all = changed.chain(self.deleted.iter().map(|ino| (*ino, None)));
        let all = all.map(|(ino, after)| (ino, before(ino), after));
        all.filter(|(_, before, after)| before != after).collect()
    }

    fn set_total(&mut self, owner: &Ownership, usage: &Usage) {
        if *usage == Usage::default() {
            self.delete::<Usage>(owner)
        } else {
            self.put(owner, usage)
        }
    }
}

fn backlog<R: Record<Key = Ino>>(store: &Store) -> StoreResult<Backlog> {
    let now = Instant::now();
    store.all::<R>().map(|item| Ok((item?.0, now))).collect()
}

fn book(store: &Store) -> StoreResult<Book> {
    let mut book = Book::default();
    for item in store.all::<Usage>() {
        // A damaged total is for fsck to count again.
        if let Some((owner, usage)) = records::legible(item)? {
            book.set_total(owner, usage, Default::default());
        }
    }
    for setting in Setting::all(store)? {
        if let Setting::Limits(account, limits) = setting {
            book.load_limits(account, limits);
        }
    }
    Ok(book)
}

impl Tables {
    pub(crate) fn open(fs: FsId, store: Store) -> StoreResult<Self> {
        let ledger = Ledger {
            book: book(&store)?,
            orphans: backlog::<Orphan>(&store)?,
            unsettled: backlog::<Unsettled>(&store)?,
            suspects: backlog::<Suspect>(&store)?,
        };
        Ok(Self {
            fs,
            alarm: Alarm::default(),
            has_limits: ledger.book.has_limits().into(),
            regime: Mutex::default(),
            transferred: Notify::new(),
            ledger: Mutex::new(ledger).into(),
            files: AtomicU64::new(store.read(&FILES)?.map_or(0, |Count(files)| files)).into(),
            inodes: Ids::load(Series::Inodes, &store)?,
            sessions: Ids::load(Series::Sessions, &store)?,
            stamps: Ids::load(Series::Stamps, &store)?,
            store: Arc::new(store),
        })
    }

    fn next(&self, ids: &Ids) -> FsResult<u64> {
        self.alarm.check(ids.take(&self.store))
    }

    pub(crate) fn new_ino(&self) -> FsResult<Ino> {
        self.new_ino_from(&mut Allotment::default())
    }

    pub(crate) fn new_ino_from(&self, allotment: &mut Allotment) -> FsResult<Ino> {
        if allotment.left.is_empty() {
            let more = self.inodes.take_up_to(&self.store, allotment.next_size());
            allotment.left = self.alarm.check(more)?;
        }
        allotment.used += 1;
        allotment.left.next().map(Ino).filter(|ino| *ino <= Ino::MAX).ok_or(FsError::NoSpace)
    }

    pub(crate) fn new_session(&self) -> FsResult<SessionId> {
        self.next(&self.sessions).map(SessionId)
    }

    /// No session has had this id or a higher one.
    pub(crate) fn session_horizon(&self) -> SessionId {
        SessionId(self.sessions.horizon())
    }

    /// Every change up to this number has been written, and none so far has a higher one.
    pub(crate) fn last_stamp(&self) -> Stamp {
        let _between_batches = self.ledger.lock();
        Stamp(self.stamps.horizon() - 1)
    }

    /// Also the source of epochs and generations, which only need to rise.
    pub(crate) fn stamp(&self) -> FsResult<Stamp> {
        self.next(&self.stamps).map(Stamp)
    }

    pub(crate) fn ids_running_out(&self) -> impl Iterator<Item = &Ids> {
        [&self.inodes, &self.sessions, &self.stamps].into_iter().filter(|ids| ids.is_running_out())
    }

    pub(crate) fn files(&self) -> u64 {
        self.files.load(SeqCst)
    }

    pub(crate) fn recount_files(&self, correct: impl FnOnce(u64) -> u64) -> FsResult<()> {
        let _between_batches = self.ledger.lock();
        let (files, mut txn) = (correct(self.files()), Txn::default());
        txn.put(&FILES, &Count(files));
        self.write(txn).map(|()| self.files.store(files, SeqCst))
    }

    pub(crate) fn recount_usage(
        &self,
        owner: Ownership,
        correct: impl FnOnce(Usage) -> Usage,
    ) -> FsResult<()> {
        let book = &mut self.ledger.lock().book;
        let (usage, mut txn) = (correct(book.total(owner)), Txn::default());
        txn.set_total(&owner, &usage);
        self.write(txn).map(|()| book.set_total(owner, usage, plait_host::wall_clock().into()))
    }

    /// The store between two batches, and its count of files.
    pub(crate) fn snapshot(&self) -> (Arc<Store>, u64) {
        let _between_batches = self.ledger.lock();
        (Arc::new(self.store.snapshot()), self.files())
    }

    pub(crate) fn read<R: Record>(&self, key: &R::Key) -> FsResult<Option<R>> {
        self.alarm.check(self.store.read(key))
    }

    /// The entry that has this name's cookie, which in theory may be another name's.
    pub(crate) fn dirent(&self, place: &Place) -> FsResult<Option<Dirent>> {
        match self.read(&(place.dir, place.name.cookie(self.fs)))? {
            None => self.check_names(place.dir).map(|()| None),
            found => Ok(found),
        }
    }

    /// For one that changes no inode, under the ledger's lock.
    pub(crate) fn write(&self, txn: Txn) -> FsResult<()> {
        self.alarm.check(txn.failure.map_or_else(|| self.store.write(txn.batch), Err))
    }

    /// For a transaction that changes no inode which could be cached.
    pub(crate) fn commit(&self, txn: Txn) -> FsResult<()> {
        self.append(txn, |_| Ok(())).map(drop)
    }

    /// Writes `txn`, and what follows from it: usage, orphans, unsettled files and suspects.
    /// Returns the inodes that it changed and those that it deleted.
    ///
    /// No batch comes between `finish` and this one, so the stamps that it takes are in the order
    /// of the journal. Every other change waits for it.
    pub(crate) fn append<T>(
        &self,
        mut txn: Txn,
        finish: impl FnOnce(&mut Txn) -> FsResult<T>,
    ) -> FsResult<(T, Vec<Inode>, Vec<Ino>)> {
        let recharges = txn.recharges();
        let (inodes, deleted) = (std::mem::take(&mut txn.inodes), std::mem::take(&mut txn.deleted));
        let states = || {
            let live = inodes.iter().map(|inode| (inode.attr.ino, inode.lists()));
            live.chain(deleted.iter().map(|ino| (*ino, [false; 3])))
        };
        // With room for the count of files, a total, an outcome, and an entry on a list.
        txn.batch.reserve(inodes.len() + deleted.len() + 4);
        inodes.iter().for_each(|inode| txn.put(&inode.attr.ino, inode));
        deleted.iter().for_each(|ino| txn.delete::<Inode>(ino));

        let mut ledger = self.ledger.lock();
        let Ledger { orphans, unsettled, suspects, book } = &mut *ledger;
        let fits =
            |&(account, more): &_| book.admits(&[account], more, plait_host::wall_clock().into());
        if !txn.admitted.iter().all(fits) {
            return Err(FsError::QuotaExceeded);
        }
        let totals = book.totals_after(&recharges);
        totals.iter().for_each(|(owner, usage)| txn.set_total(owner, usage));
        for (ino, lists) in states() {
            mark(&mut txn, orphans, ino, lists[0], Orphan);
            mark(&mut txn, unsettled, ino, lists[1], Unsettled);
            mark(&mut txn, suspects, ino, lists[2], Suspect);
        }
        let files = (self.files() + txn.made.len() as u64).saturating_sub(deleted.len() as u64);
        if files != self.files() {
            txn.put(&FILES, &Count(files));
        }
        let result = finish(&mut txn)?;
        self.write(txn)?;
        self.files.store(files, SeqCst);
        // Only now: an orphan's grace must not have been spent waiting for the disk.
        let now = Instant::now();
        recharges.into_iter().for_each(|change| book.recharged(change));
        for (owner, usage) in totals {
            book.set_total(owner, usage, plait_host::wall_clock().into());
        }
        if !book.receivers.is_empty() {
            self.transferred.notify_one();
        }
        for (ino, lists) in states() {
            for (backlog, listed) in [&mut *orphans, unsettled, suspects].into_iter().zip(lists) {
                match listed {
                    true => backlog.insert(ino, now),
                    false => backlog.remove(&ino),
                };
            }
        }
        drop(ledger);
        Ok((result, inodes, deleted))
    }
}

fn mark<R: Record<Key = Ino>>(txn: &mut Txn, backlog: &Backlog, ino: Ino, listed: bool, record: R) {
    match (backlog.contains_key(&ino), listed) {
        (false, true) => txn.put(&ino, &record),
        (true, false) => txn.delete::<R>(&ino),
        _ => {}
    }
}
