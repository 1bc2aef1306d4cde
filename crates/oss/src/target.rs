//! A target while it is served: its objects, its threads, and what is durable on it.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
use plait_host::Instant;
use plait_net::Buffer;
use plait_net::limits::MAX_CALLS;
use plait_proto::oss::ObjectRef;
use plait_proto::{FsError, FsResult, ObjectId, TargetId};
use rustc_hash::FxHashMap;

use crate::Error;
use crate::cache::{Cache, Handle};
use crate::disk::{self, Pool, Quick, Spare, Volume};
use crate::health::Health;
use crate::label::Member;
use crate::object::{Object, Open};
use crate::shortfalls::Shortfalls;
use crate::tickets::{Ticket, Tickets};
use crate::transfers::Transfers;
use crate::write_log::WriteLog;

/// Requests that a target works on or queues; more get `Busy`. It bounds the disk threads' queues.
const MAX_REQUESTS: usize = 2048;
const MAX_REQUESTS_WHILE_STALLED: u64 = 32;
/// A disk that has lost the writes of this many objects is not believed again.
const MAX_FAILED_OBJECTS: usize = 65_536;

pub(crate) struct Target {
    pub(crate) id: TargetId,
    pub(crate) store: Arc<dyn Volume>,
    pub(crate) health: Arc<Health>,
    pub(crate) io: Arc<Pool>,
    pub(crate) quick: Quick,
    /// Apart from `io`, so that reads and writes do not queue behind a crowd of slow syncs.
    pub(crate) syncs: Pool,
    pub(crate) reads: Transfers<Buffer>,
    pub(crate) writes: Transfers<Bytes>,
    pub(crate) write_log: Option<WriteLog>,
    shortfalls: Mutex<Shortfalls>,
    cache: Cache,
    requests: Arc<Tickets>,
    buckets: Box<[Bucket]>,
    /// Failed syncs. The kernel reports one once and calls the pages clean, so another try would
    /// succeed without the data.
    failed: Mutex<FxHashMap<ObjectId, FsError>>,
}

/// How durable the names in one subdirectory are.
struct Bucket {
    /// Counts names made and removed, from 1: the last server may not have synced its own.
    changes: AtomicU64,
    /// The changes that are durable, or how a sync failed, for good. Held through a sync.
    synced: Arc<tokio::sync::Mutex<FsResult<u64>>>,
}

impl Target {
    /// It gets an equal share of what a server with this many `targets` has.
    pub(crate) fn new(
        id: TargetId,
        member: &Member,
        write_log: Option<WriteLog>,
        targets: usize,
        open_files: usize,
        spare: Spare,
    ) -> Self {
        let bucket = |_| Bucket {
            changes: AtomicU64::new(1),
            synced: Arc::new(tokio::sync::Mutex::new(Ok(0))),
        };
        let io = Arc::new(Pool::new("plait-disk"));
        Self {
            id,
            store: member.store.clone(),
            health: member.health.clone(),
            quick: Quick::new(spare, io.clone()),
            io,
            syncs: Pool::new("plait-sync"),
            reads: Transfers::new(targets),
            writes: Transfers::new(targets),
            write_log,
            shortfalls: Mutex::default(),
            cache: Cache::new(open_files / targets),
            requests: Tickets::new(MAX_REQUESTS.min(MAX_CALLS / targets) as u64),
            buckets: (0..=u8::MAX).map(bucket).collect(),
            failed: Mutex::default(),
        }
    }

    /// To be held until a request has no more to do with the disk.
    pub(crate) fn admit(&self) -> FsResult<Ticket> {
        self.requests.take().ok_or(FsError::Busy)
    }

    /// As [`admit`](Self::admit), for a call that moves no data, and so is never shed. Callers give
    /// such calls up and make new ones, which would pile up on a stalled disk.
    pub(crate) fn admit_query(&self) -> FsResult<Ticket> {
        if self.health.is_stalled() && self.requests.out() >= MAX_REQUESTS_WHILE_STALLED {
            return Err(FsError::Busy);
        }
        self.admit()
    }

    /// Admits no more requests, waits for those it has, and syncs.
    pub(crate) async fn close(&self) -> Result<(), Error> {
        self.requests.close().await;
        let (store, health) = (self.store.clone(), self.health.clone());
        let close = move || {
            let ended = health.end();
            store.release();
            ended.map_err(Error::at(store.path()))
        };
        disk::offload(close).await?
    }

    pub(crate) fn object(&self, id: ObjectId) -> FsResult<Handle> {
        let (object, evicted) = self.cache.get(id)?;
        if let Some(evicted) = evicted {
            if !evicted.try_read().is_ok_and(|object| !object.is_dirty()) {
                self.health.closed_unsynced();
            }
            self.io.spawn(move || drop(evicted));
        }
        Ok(object)
    }

    /// Loads the object, and refuses one that has lost data.
    pub(crate) fn load(&self, object: &Object, wanted: &ObjectRef) -> FsResult<()> {
        object.load(&*self.store).map_err(self.blame(wanted.id))?;
        let (length, known) = (object.length(), wanted.min_length);
        if self.is_whole(object, wanted) {
            Ok(())
        } else if self.shortfalls.lock().was_cut(wanted.id, length, Instant::now()) {
            Err(FsError::Superseded)
        } else if object.is_missing() {
            Err(self.lost(wanted.id, "it is missing"))
        } else {
            Err(self.lost(wanted.id, &format!("it has {length} bytes, and had {known}")))
        }
    }

    /// Whether the object, as far as it has been loaded, is all that the caller knows it to be.
    pub(crate) fn is_whole(&self, object: &Object, wanted: &ObjectRef) -> bool {
        // After a loss the file is suspect, and its users hear of that from the MDS.
        let vanished = wanted.must_exist && object.is_missing() && !self.health.has_had_losses();
        object.length() >= wanted.min_length && !vanished
    }

    fn lost(&self, id: ObjectId, how: &str) -> FsError {
        let unlogged = self.shortfalls.lock().note_loss(Instant::now());
        if let Some(unlogged) = unlogged {
            let path = self.store.path_of(id);
            tracing::error!(unlogged, "{}: {how}; `plait fsck` names its file", path.display());
        }
        FsError::ObjectLost(self.id)
    }

    /// Notes that the MDS has had the object cut to `length`, or destroyed.
    pub(crate) fn note_cut(&self, id: ObjectId, length: u64) {
        self.shortfalls.lock().note_cut(id, length, Instant::now());
    }

    /// Fails if the object lives on only in its descriptor, or has less than this server has put in
    /// it. The caller has its lock, and may block.
    pub(crate) fn check_untouched(&self, id: ObjectId, object: &Object) -> FsResult<()> {
        let Some(open) = object.open() else { return Ok(()) };
        if open.file.is_unlinked().map_err(self.blame(id))? {
            return Err(self.lost(id, "it was deleted while it was open"));
        }
        if open.file.stat().map_err(self.blame(id))?.length < object.length() {
            return Err(self.lost(id, "it was cut short while it was open"));
        }
        Ok(())
    }

    /// Turns a disk's error into the caller's, and logs what the caller cannot be told.
    pub(crate) fn blame(&self, id: ObjectId) -> impl FnOnce(io::Error) -> FsError {
        move |error| match error.kind() {
            io::ErrorKind::StorageFull => FsError::NoSpace,
            io::ErrorKind::QuotaExceeded => FsError::QuotaExceeded,
            io::ErrorKind::FileTooLarge => FsError::FileTooLarge,
            io::ErrorKind::Unsupported => FsError::Unsupported,
            io::ErrorKind::UnexpectedEof => self.lost(id, "it was cut short while it was open"),
            _ => {
                tracing::error!("{}: {error}", self.store.path_of(id).display());
                if is_out_of_descriptors(&error) {
                    return FsError::Busy;
                }
                self.health.disk_errors.fetch_add(1, Ordering::Relaxed);
                FsError::Disk
            }
        }
    }

    /// Makes the changes that have finished durable, and the object's name with them. The caller
    /// keeps the object's handle, so that nobody syncs the file through another descriptor.
    pub(crate) async fn sync(self: &Arc<Self>, id: ObjectId, open: Arc<Open>) -> FsResult<()> {
        let wanted = open.changes.load(Ordering::Acquire);
        let mut synced = open.synced.clone().lock_owned().await;
        if *synced >= wanted {
            return Ok(());
        }
        let (target, inherited) = (self.clone(), open.inherited);
        let sync_data = move || {
            let changes = open.changes.load(Ordering::Acquire);
            let result = open.file.sync().map_err(|error| target.remember_failure(id, error));
            (synced, result.map(|()| changes))
        };
        let changes;
        (synced, changes) = self.syncs.run(sync_data).await.ok_or(FsError::Busy)?;
        let changes = changes?;
        if *synced == 0 {
            // It may be new. Counted only now, so that objects nobody syncs cost others nothing.
            self.bucket(id).changes.fetch_add(1, Ordering::AcqRel);
            self.sync_names(id).await?;
        }
        if *synced == 0 && inherited {
            self.health.audit(&self.syncs).await?;
        }
        *synced = changes;
        Ok(())
    }

    /// Asked after a sync, which has by then waited for any other that could fail.
    pub(crate) fn check_not_failed(&self, id: ObjectId) -> FsResult<()> {
        self.health.check()?;
        let failed = self.failed.lock();
        match failed.get(&id) {
            Some(error) => Err(error.clone()),
            None if failed.len() >= MAX_FAILED_OBJECTS => Err(FsError::Disk),
            None => Ok(()),
        }
    }

    fn remember_failure(&self, id: ObjectId, error: io::Error) -> FsError {
        let path = self.store.path_of(id);
        tracing::error!("{}: a sync failed, so recent writes may be lost: {error}", path.display());
        self.health.sync_failed();
        let error = self.blame(id)(error);
        let mut failed = self.failed.lock();
        if failed.len() < MAX_FAILED_OBJECTS {
            failed.insert(id, error.clone());
        }
        error
    }

    /// For an object that has no data left to have lost.
    pub(crate) fn forgive(&self, id: ObjectId) {
        let mut failed = self.failed.lock();
        if failed.len() < MAX_FAILED_OBJECTS {
            failed.remove(&id);
        }
    }

    fn bucket(&self, id: ObjectId) -> &Bucket {
        &self.buckets[usize::from(disk::bucket(id))]
    }

    /// Makes the changes counted so far in the directory of `id` durable.
    async fn sync_names(self: &Arc<Self>, id: ObjectId) -> FsResult<()> {
        let wanted = self.bucket(id).changes.load(Ordering::Acquire);
        let mut synced = self.bucket(id).synced.clone().lock_owned().await;
        if synced.clone()? >= wanted {
            return Ok(());
        }
        let target = self.clone();
        let sync = move || {
            let changes = target.bucket(id).changes.load(Ordering::Acquire);
            match target.store.sync_bucket(disk::bucket(id)).map_err(target.blame(id)) {
                // The directory could not be opened, so no failure was used up.
                Err(FsError::Busy) => return Err(FsError::Busy),
                result => {
                    *synced = result.map(|()| changes).inspect_err(|_| target.health.sync_failed())
                }
            }
            synced.clone().map(drop)
        };
        self.syncs.run(sync).await.ok_or(FsError::Busy)?
    }

    /// Deletes the objects, durably. `allowed` is asked under the lock of each.
    pub(crate) async fn destroy(
        self: &Arc<Self>,
        ids: &[ObjectId],
        allowed: impl Fn() -> FsResult<()>,
    ) -> FsResult<()> {
        for &id in ids {
            let mut object = self.object(id)?.write_owned().await;
            allowed()?;
            let target = self.clone();
            let destroy = move || {
                let existed = object.destroy(&*target.store).map_err(target.blame(id))?;
                if existed {
                    target.bucket(id).changes.fetch_add(1, Ordering::AcqRel);
                    target.note_cut(id, 0);
                }
                FsResult::Ok(())
            };
            self.io.run(destroy).await.ok_or(FsError::Busy)??;
            self.forgive(id);
            self.cache.forget(id);
        }
        let buckets: BTreeMap<_, _> = ids.iter().map(|&id| (disk::bucket(id), id)).collect();
        for id in buckets.into_values() {
            self.sync_names(id).await?;
        }
        Ok(())
    }

    /// Gives an object another id, durably. `allowed` is asked under the locks of both.
    pub(crate) async fn rename(
        self: &Arc<Self>,
        (from, to): (ObjectId, ObjectId),
        allowed: impl Fn() -> FsResult<()>,
    ) -> FsResult<()> {
        // In order, so that two of these cannot wait for each other.
        let mut low = self.object(from.min(to))?.write_owned().await;
        let mut high = self.object(from.max(to))?.write_owned().await;
        allowed()?;
        let target = self.clone();
        let rename = move || {
            let exists = |id| target.store.open_object(id).map_err(target.blame(id));
            match (exists(from)?, exists(to)?) {
                (Some(_), None) => target.store.rename_object(from, to).map_err(target.blame(from)),
                (None, Some(_)) => Ok(()),
                (Some(_), Some(_)) => Err(FsError::Exists),
                (None, None) => Err(FsError::NotFound),
            }?;
            if low.is_dirty() || high.is_dirty() {
                target.health.closed_unsynced();
            }
            (*low, *high) = (Object::new(from.min(to)), Object::new(from.max(to)));
            FsResult::Ok(())
        };
        self.io.run(rename).await.ok_or(FsError::Busy)??;
        for id in [to, from] {
            self.bucket(id).changes.fetch_add(1, Ordering::AcqRel);
            self.sync_names(id).await?;
        }
        Ok(())
    }
}

pub(crate) fn is_out_of_descriptors(error: &io::Error) -> bool {
    use rustix::io::Errno;
    matches!(Errno::from_io_error(error), Some(Errno::MFILE | Errno::NFILE))
}
