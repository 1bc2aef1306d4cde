//! `fcntl` and `flock` locks. The MDS decides; the client mirrors what it holds, so that it can
//! reclaim them, and so that closing a file without locks costs nothing.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use plait_proto::lock::{Family, Held, Lock, Mode, Owner, WaitId};
use plait_proto::mds::{CancelLock, FlockClosing, SetLock, TestLock};
use plait_proto::{FsError, FsResult, Ino};
use rustc_hash::FxHashMap;

use crate::file::FileId;
use crate::{Client, File};

/// A cancellation can overtake the request that it cancels, so it is repeated.
const CANCEL_AGAIN: Duration = Duration::from_millis(20);

#[derive(Default)]
struct Mine {
    held: Held,
    pid: u32,
    /// The open files that the locks were taken through.
    via: Vec<FileId>,
}

type Owners = FxHashMap<(Family, Owner), Mine>;

#[derive(Default)]
pub(crate) struct Mirror {
    files: Mutex<FxHashMap<Ino, Owners>>,
    next_wait: AtomicU64,
}

fn unlock_all(ino: Ino, (family, owner): (Family, Owner)) -> Lock {
    Lock { ino, family, owner, pid: 0, first: 0, last: u64::MAX, mode: None }
}

impl Mirror {
    pub(crate) fn all(&self) -> Vec<Lock> {
        let mut locks = Vec::new();
        for (ino, owners) in self.files.lock().iter() {
            for (who, mine) in owners {
                let base = Lock { pid: mine.pid, ..unlock_all(*ino, *who) };
                locks.extend(mine.held.iter().map(|(first, last, mode)| Lock {
                    first,
                    last,
                    mode: Some(mode),
                    ..base
                }));
            }
        }
        locks
    }

    /// Applies `lock` if `valid` says so, which it is asked with the mirror locked.
    fn apply(&self, lock: &Lock, via: FileId, valid: impl FnOnce(&Held) -> bool) -> bool {
        let mut files = self.files.lock();
        let owners = files.entry(lock.ino).or_default();
        let mine = owners.entry((lock.family, lock.owner)).or_default();
        let valid = valid(&mine.held);
        if valid {
            mine.held.apply(lock);
            if lock.mode.is_some() {
                mine.pid = lock.pid;
                mine.via.extend((!mine.via.contains(&via)).then_some(via));
            }
        }
        if mine.held.is_empty() {
            owners.remove(&(lock.family, lock.owner));
        }
        if owners.is_empty() {
            files.remove(&lock.ino);
        }
        valid
    }

    fn owners(
        &self,
        ino: Ino,
        chosen: impl Fn(Family, Owner, &Mine) -> bool,
    ) -> Vec<(Family, Owner)> {
        let files = self.files.lock();
        let owners = files.get(&ino).into_iter().flatten();
        owners
            .filter(|((family, owner), mine)| chosen(*family, *owner, mine))
            .map(|(who, _)| *who)
            .collect()
    }
}

impl Client {
    pub async fn test_lock(&self, lock: Lock) -> FsResult<Option<Lock>> {
        Ok(self.ask(&TestLock(lock)).await?.reply)
    }

    async fn unlock(&self, file: &File, lock: Lock) -> FsResult<()> {
        // First, so that a reclaim cannot bring it back.
        if self.locks.apply(&lock, file.id, |held| !held.is_empty()) {
            self.ask(&SetLock { lock, wait: None }).await?;
        }
        Ok(())
    }

    /// Takes or frees a lock. Given `interrupt`, it waits for the lock until that resolves.
    pub async fn set_lock(
        &self,
        file: &File,
        lock: Lock,
        interrupt: Option<impl Future<Output = ()>>,
    ) -> FsResult<()> {
        // The kernel's owner for a flock is an address, which it reuses before we hear of the close.
        let owner = if lock.family == Family::Flock { Owner(file.id.0) } else { lock.owner };
        let lock = Lock { owner, ..lock };
        if lock.mode.is_none() {
            return self.unlock(file, lock).await;
        }
        if (lock.family, lock.mode) == (Family::Flock, Some(Mode::Exclusive)) {
            // An upgrade loses the shared lock even if it fails.
            let shared = |held: &Held| held.iter().any(|(_, _, mode)| mode == Mode::Shared);
            self.locks.apply(&Lock { mode: None, ..lock }, file.id, shared);
        }
        let wait = interrupt.as_ref().map(|_| WaitId(self.locks.next_wait.fetch_add(1, Relaxed)));
        let take = async {
            loop {
                let answer = self.ask(&SetLock { lock, wait }).await?;
                self.session.saw_epoch(answer.reply);
                // The grant may have lain here, unread, until after an eviction.
                self.session.trusted().await?;
                if self.locks.apply(&lock, file.id, |_| answer.origin.era == self.session.era()) {
                    return Ok::<_, FsError>(());
                }
            }
        };
        let cancel = async {
            let Some((interrupt, wait)) = interrupt.zip(wait) else {
                return std::future::pending().await;
            };
            interrupt.await;
            while self.ask(&CancelLock(wait)).await.is_ok() {
                tokio::time::sleep(CANCEL_AGAIN).await;
            }
        };
        tokio::select! {
            biased;
            taken = take => taken?,
            () = cancel => return Err(FsError::Evicted),
        }
        // The process was killed while it waited, and nobody is left to unlock.
        if file.closed.load(Relaxed) { self.file_closed(file).await } else { Ok(()) }
    }

    pub(crate) async fn descriptor_closed(
        &self,
        file: &File,
        closer: Option<Owner>,
    ) -> FsResult<()> {
        let ino = file.ino();
        let concerned = |family, owner, mine: &Mine| match family {
            Family::Fcntl => Some(owner) == closer,
            Family::Flock => mine.via.contains(&file.id),
        };
        for who in self.locks.owners(ino, concerned) {
            match who {
                (Family::Fcntl, _) => self.unlock(file, unlock_all(ino, who)).await?,
                (Family::Flock, owner) => self.ask(&FlockClosing { ino, owner }).await.map(drop)?,
            }
        }
        Ok(())
    }

    /// Frees the locks that belong to the open file itself: flocks and OFD locks.
    pub(crate) async fn file_closed(&self, file: &File) -> FsResult<()> {
        if let Some(owners) = self.locks.files.lock().get_mut(&file.ino()) {
            owners.values_mut().for_each(|mine| mine.via.retain(|id| *id != file.id));
        }
        for who in self.locks.owners(file.ino(), |_, _, mine| mine.via.is_empty()) {
            self.unlock(file, unlock_all(file.ino(), who)).await?;
        }
        Ok(())
    }

    /// After an eviction others may hold these locks, so their holders must not go on.
    pub(crate) fn void_locks(&self) {
        let lost = std::mem::take(&mut *self.locks.files.lock());
        for node in lost.into_keys().filter_map(|ino| self.table.peek(ino)) {
            let mut state = node.state.lock();
            state.lost_locks = state.lost_locks.wrapping_add(1);
            state.fail(FsError::Evicted);
        }
    }
}
