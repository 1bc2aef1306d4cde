//! Typed access to the store: an inode cache, ids that are never reused, and transactions.

use std::sync::Arc;

use hashlink::{LinkedHashMap, LruCache};
use plait_host::{Instant, Watch};
use plait_proto::change::Place;
use plait_proto::{FsError, FsId, FsResult, Ino, SessionId, Stamp};
use rustc_hash::FxBuildHasher;

use crate::records::{
    self, Count, Counter, Dirent, Inode, Orphan, Phase, Record, Suspect, Suspicion, Unsettled,
};
use crate::store::{Batch, Store, StoreError, StoreResult};

pub(crate) const FILES: Counter = Counter(0);
/// The first stamp of the last run that began without changes of the run before.
pub(crate) const ROLLED_BACK: Counter = Counter(4);

/// Ids come from ranges that are synced before use, so a power loss cannot bring one back.
#[derive(Clone, Copy)]
pub(crate) enum Series {
    Inodes = 1,
    Sessions = 2,
    Stamps = 3,
}

impl Series {
    /// Long enough that the sync is rare, short enough that restarts waste little.
    fn step(self) -> u64 {
        match self {
            Self::Inodes => 1 << 16,
            Self::Sessions => 1 << 10,
            Self::Stamps => 1 << 28,
        }
    }
}

/// Turns the store's errors into replies, and stops the server when the store is past use.
#[derive(Clone)]
pub(crate) struct Alarm(pub Arc<Watch<Option<String>>>);

impl Alarm {
    pub(crate) fn check<T>(&self, result: StoreResult<T>) -> FsResult<T> {
        result.map_err(|error| {
            if let StoreError::Full = error {
                return FsError::NoSpace;
            }
            tracing::error!("{error}");
            if let StoreError::Damaged(_) | StoreError::TooNew(..) = error {
                return FsError::Corrupt;
            }
            self.0.update(|cause| _ = cause.get_or_insert(error.to_string()));
            FsError::Disk
        })
    }
}

/// Inodes in the order that they joined, each with the time when it did.
pub(crate) type Backlog = LinkedHashMap<Ino, Instant, FxBuildHasher>;

pub(crate) struct Tables {
    pub fs: FsId,
    pub store: Arc<Store>,
    pub alarm: Alarm,
    pub files: u64,
    pub orphans: Backlog,
    pub unsettled: Backlog,
    pub suspects: Backlog,
    cache: LruCache<Ino, Inode, FxBuildHasher>,
    ids: [std::ops::Range<u64>; 4],
}

/// One atomic change, gathered in memory. Dropping it changes nothing.
#[derive(Default)]
pub(crate) struct Txn {
    batch: Batch,
    inodes: Vec<Inode>,
    deleted: Vec<Ino>,
    made: u64,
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
        self.inodes.retain(|earlier| earlier.attr.ino != inode.attr.ino);
        self.inodes.push(inode);
    }

    /// The inode as this would leave it, if this changes it.
    pub(crate) fn updated(&self, ino: Ino) -> Option<Inode> {
        self.inodes.iter().find(|inode| inode.attr.ino == ino).cloned()
    }

    pub(crate) fn add(&mut self, inode: Inode) {
        self.made += 1;
        self.update(inode);
    }

    pub(crate) fn delete_inode(&mut self, ino: Ino) {
        self.deleted.push(ino);
    }
}

impl Tables {
    pub(crate) fn open(fs: FsId, store: Store, cached_inodes: usize) -> StoreResult<Self> {
        let now = Instant::now();
        let count = |counter| Ok::<_, StoreError>(store.read(&counter)?.map(|Count(n)| n));
        let unused = |series: Series| {
            count(Counter(series as u8)).map(|end| end.unwrap_or(1)).map(|end| end..end)
        };
        Ok(Self {
            fs,
            alarm: Alarm(Arc::default()),
            files: count(FILES)?.unwrap_or(0),
            orphans: (store.all::<Orphan>().map(|item| Ok((item?.0, now))))
                .collect::<StoreResult<_>>()?,
            unsettled: (store.all::<Unsettled>().map(|item| Ok((item?.0, now))))
                .collect::<StoreResult<_>>()?,
            suspects: (store.all::<Suspect>().map(|item| Ok((item?.0, now))))
                .collect::<StoreResult<_>>()?,
            cache: LruCache::with_hasher(cached_inodes.max(1), FxBuildHasher),
            ids: [
                0..0,
                unused(Series::Inodes)?,
                unused(Series::Sessions)?,
                unused(Series::Stamps)?,
            ],
            store: Arc::new(store),
        })
    }

    fn next(&mut self, series: Series) -> FsResult<u64> {
        let range = &mut self.ids[series as usize];
        if range.is_empty() {
            let reserve = || {
                let end = range.end.checked_add(series.step()).ok_or(StoreError::Exhausted)?;
                let mut batch = Batch::new();
                records::put(&mut batch, &Counter(series as u8), &Count(end))?;
                self.store.write(batch)?;
                self.store.sync().map(|()| end)
            };
            range.end = self.alarm.check(reserve())?;
        }
        range.start += 1;
        Ok(range.start - 1)
    }

    pub(crate) fn new_ino(&mut self) -> FsResult<Ino> {
        Some(Ino(self.next(Series::Inodes)?)).filter(|ino| *ino <= Ino::MAX).ok_or(FsError::NoSpace)
    }

    pub(crate) fn new_session(&mut self) -> FsResult<SessionId> {
        self.next(Series::Sessions).map(SessionId)
    }

    /// No session has had this id or a higher one.
    pub(crate) fn session_horizon(&self) -> SessionId {
        SessionId(self.ids[Series::Sessions as usize].start)
    }

    /// No change so far has a higher number.
    pub(crate) fn last_stamp(&self) -> Stamp {
        Stamp(self.ids[Series::Stamps as usize].start - 1)
    }

    /// Also the source of epochs and generations, which only need to rise.
    pub(crate) fn stamp(&mut self) -> FsResult<Stamp> {
        self.next(Series::Stamps).map(Stamp)
    }

    pub(crate) fn read<R: Record>(&self, key: &R::Key) -> FsResult<Option<R>> {
        self.alarm.check(self.store.read(key))
    }

    pub(crate) fn inode(&mut self, ino: Ino) -> FsResult<Inode> {
        if let Some(inode) = self.cache.get(&ino) {
            return Ok(inode.clone());
        }
        let inode: Inode = self.read(&ino)?.ok_or(FsError::Stale)?;
        self.cache.insert(ino, inode.clone());
        Ok(inode)
    }

    pub(crate) fn directory(&mut self, ino: Ino) -> FsResult<Inode> {
        Some(self.inode(ino)?).filter(|dir| dir.attr.dir().is_some()).ok_or(FsError::NotDirectory)
    }

    pub(crate) fn file(&mut self, ino: Ino) -> FsResult<Inode> {
        let inode = self.inode(ino)?;
        match (inode.attr.file(), inode.attr.dir()) {
            (Some(_), _) => Ok(inode),
            (_, Some(_)) => Err(FsError::IsDirectory),
            _ => Err(FsError::Invalid),
        }
    }

    /// The entry that has this name's cookie, which in theory may be another name's.
    pub(crate) fn dirent(&self, place: &Place) -> FsResult<Option<Dirent>> {
        self.read(&(place.dir, place.name.cookie(self.fs)))
    }

    pub(crate) fn child(&mut self, place: &Place) -> FsResult<Option<Inode>> {
        let dirent = self.dirent(place)?.filter(|dirent| dirent.name == place.name);
        dirent.map(|dirent| self.inode(dirent.ino)).transpose()
    }

    /// Writes `txn`, and with it the lists that follow from it: orphans, unsettled and suspects.
    pub(crate) fn commit(&mut self, mut txn: Txn) -> FsResult<()> {
        let (inodes, deleted) = (std::mem::take(&mut txn.inodes), std::mem::take(&mut txn.deleted));
        let states = || {
            let live = inodes.iter().map(|Inode { attr, phase, suspicion, .. }| {
                (
                    attr.ino,
                    [attr.nlink == 0, *phase != Phase::Settled, *suspicion != Suspicion::None],
                )
            });
            live.chain(deleted.iter().map(|ino| (*ino, [false; 3])))
        };
        inodes.iter().for_each(|inode| txn.put(&inode.attr.ino, inode));
        deleted.iter().for_each(|ino| txn.delete::<Inode>(ino));
        for (ino, [orphan, unsettled, suspect]) in states() {
            mark(&mut txn, &self.orphans, ino, orphan, Orphan);
            mark(&mut txn, &self.unsettled, ino, unsettled, Unsettled);
            mark(&mut txn, &self.suspects, ino, suspect, Suspect);
        }
        let files = (self.files + txn.made).saturating_sub(deleted.len() as u64);
        if files != self.files {
            txn.put(&FILES, &Count(files));
        }
        self.alarm.check(txn.failure.map_or_else(|| self.store.write(txn.batch), Err))?;

        let now = Instant::now();
        for (ino, lists) in states() {
            let backlogs = [&mut self.orphans, &mut self.unsettled, &mut self.suspects];
            for (backlog, listed) in backlogs.into_iter().zip(lists) {
                match listed {
                    true => backlog.insert(ino, now),
                    false => backlog.remove(&ino),
                };
            }
        }
        self.files = files;
        for ino in &deleted {
            self.cache.remove(ino);
        }
        for inode in inodes {
            self.cache.insert(inode.attr.ino, inode);
        }
        Ok(())
    }

    pub(crate) fn update(&mut self, inode: Inode) -> FsResult<()> {
        let mut txn = Txn::default();
        txn.update(inode);
        self.commit(txn)
    }
}

fn mark<R: Record<Key = Ino>>(txn: &mut Txn, backlog: &Backlog, ino: Ino, listed: bool, record: R) {
    match (backlog.contains_key(&ino), listed) {
        (false, true) => txn.put(&ino, &record),
        (true, false) => txn.delete::<R>(&ino),
        _ => {}
    }
}
