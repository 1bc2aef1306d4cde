//! Calls that the daemon makes on its own mount.
//!
//! No notice lowers the kernel's size of a file, reads it, or holds the inode's lock; only a system
//! call does. The daemon knows no file's path, so the mount has one directory that no listing
//! shows, with a random name. In it a probe's thread, and nobody else, finds a file by its number.

use std::ffi::OsStr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{Errno, FileAttr, FileType, INodeNo, ReplyLseek, Request, RequestId};
use parking_lot::Mutex;
use plait_proto::rights::Access;
use plait_proto::{Attr, Ino};
use rustc_hash::FxHashMap;
use rustix::fs::{AtFlags, CWD, Mode, OFlags, SeekFrom, Statx, StatxFlags};
use tokio::sync::{OwnedSemaphorePermit, Semaphore, oneshot};

use super::Route;
use crate::blocking::{Blocking, Outcome};

/// No inode has this number.
pub(crate) const DIRECTORY: INodeNo = INodeNo(u64::MAX - 1);
/// The kernel keeps the directory's name, so that a probe need not wait for the root's lock.
pub(crate) const DIRECTORY_LIFETIME: Duration = Duration::from_secs(1 << 30);
/// Each probe takes two threads until it ends.
const MAX_LOOKS: usize = 32;
/// A probe for the inode's lock can wait as long as a write does.
const MAX_LOCKERS: usize = 64;

/// The attributes by which the kernel decides what a caller may do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Identity {
    mode: u16,
    uid: u32,
    gid: u32,
    nlink: u32,
}

impl Identity {
    pub(super) fn of(attr: &Attr) -> Self {
        Self { mode: attr.mode, uid: attr.uid, gid: attr.gid, nlink: attr.nlink }
    }

    fn in_kernel(stat: &Statx) -> Self {
        let mode = stat.stx_mode & 0o7777;
        Self { mode, uid: stat.stx_uid, gid: stat.stx_gid, nlink: stat.stx_nlink }
    }

    pub(super) fn grants(self, access: &Access) -> bool {
        (self.mode, self.uid, self.gid) == (access.mode, access.uid, access.gid)
    }
}

/// While this exists, a probe holds the kernel's lock on the inode, which every write, truncate
/// and `lseek(SEEK_END)` needs.
pub(super) struct InodeLock {
    request: RequestId,
    reply: Option<ReplyLseek>,
    identity: Option<Identity>,
}

impl InodeLock {
    pub(super) fn request(&self) -> RequestId {
        self.request
    }

    /// What the kernel had just before it took the lock.
    pub(super) fn identity(&self) -> Option<Identity> {
        self.identity
    }
}

impl Drop for InodeLock {
    fn drop(&mut self) {
        if let Some(seek) = self.reply.take() {
            seek.error(Errno::ENXIO);
        }
    }
}

/// How a look at the kernel's size has ended.
pub(super) enum Look {
    Saw(u64, Identity),
    /// The kernel has taken the size of the probe's reply, and waits for a locked page. Once that is
    /// free, it clears whatever the page holds past that size.
    Taken(Blocking<Option<Statx>>, u64),
    /// The mount is no longer at its path, or the path is locked.
    Unreachable,
}

struct Probe {
    ino: Ino,
    /// How its lookup is to be answered, unless that is as any other thread's.
    route: Option<Route>,
    /// The size in the reply to its lookup.
    answered: Mutex<Option<u64>>,
    identity: Mutex<Option<Identity>>,
    locked: Mutex<Option<oneshot::Sender<InodeLock>>>,
}

pub(crate) struct Probes {
    directory: PathBuf,
    /// The probes under way, by their threads.
    threads: Arc<Mutex<FxHashMap<u32, Arc<Probe>>>>,
    looks: Arc<Semaphore>,
    lockers: Arc<Semaphore>,
}

/// Gives the calling thread a table of descriptors of its own, with none in it.
///
/// A thread that waits for the daemon cannot be killed until `/dev/fuse` is closed. If it shared
/// that descriptor, a daemon that was killed during a probe would never end.
#[expect(unsafe_code)]
fn drop_descriptors() -> bool {
    // SAFETY: the table is unshared first, so only copies are closed, and the thread uses none of
    // the process's descriptors afterwards.
    unsafe { libc::syscall(libc::SYS_close_range, 0, u32::MAX, libc::CLOSE_RANGE_UNSHARE) == 0 }
}

fn as_the_kernel_has_it(dir: impl std::os::fd::AsFd, path: &Path) -> Option<Statx> {
    let flags = AtFlags::STATX_DONT_SYNC | AtFlags::SYMLINK_NOFOLLOW | AtFlags::EMPTY_PATH;
    rustix::fs::statx(dir, path, flags, StatxFlags::BASIC_STATS).ok()
}

impl Probes {
    /// `mount_point` is absolute.
    pub(super) fn new(mount_point: &Path) -> Self {
        let name = format!(".plait-{:016x}{:016x}", plait_host::random(), plait_host::random());
        Self {
            directory: mount_point.join(name),
            threads: Arc::default(),
            looks: Arc::new(Semaphore::new(MAX_LOOKS)),
            lockers: Arc::new(Semaphore::new(MAX_LOCKERS)),
        }
    }

    pub(crate) fn names_directory(&self, parent: INodeNo, name: &OsStr) -> bool {
        parent == INodeNo::ROOT && self.directory.file_name() == Some(name)
    }

    pub(crate) fn directory_attr() -> FileAttr {
        let never = SystemTime::UNIX_EPOCH;
        FileAttr {
            ino: DIRECTORY,
            kind: FileType::Directory,
            perm: 0o100,
            uid: rustix::process::geteuid().as_raw(),
            gid: rustix::process::getegid().as_raw(),
            nlink: 2,
            size: 0,
            blocks: 0,
            atime: never,
            mtime: never,
            ctime: never,
            crtime: never,
            rdev: 0,
            blksize: 0,
            flags: 0,
        }
    }

    fn of_thread(&self, thread: u32) -> Option<Arc<Probe>> {
        // Every open asks, and there is hardly ever a probe.
        if self.looks.available_permits() + self.lockers.available_permits()
            == MAX_LOOKS + MAX_LOCKERS
        {
            return None;
        }
        self.threads.lock().get(&thread).cloned()
    }

    /// The file that a thread is after, if it is a probe's.
    pub(crate) fn target(&self, thread: u32) -> Option<Ino> {
        self.of_thread(thread).map(|probe| probe.ino)
    }

    /// Whether the thread is a probe's that only wants the inode's lock, and no new size.
    pub(crate) fn wants_lock(&self, thread: u32) -> bool {
        self.of_thread(thread).is_some_and(|probe| probe.locked.lock().is_some())
    }

    /// How to answer the lookup of a probe's thread.
    pub(crate) fn route(&self, thread: u32) -> Route {
        self.of_thread(thread).and_then(|probe| probe.route).unwrap_or(Route::Lookup { thread })
    }

    /// The thread's lookup has had its reply.
    pub(crate) fn answered(&self, thread: u32, size: u64) {
        self.of_thread(thread).inspect(|probe| *probe.answered.lock() = Some(size));
    }

    /// Takes the request if it is a probe's, for which the kernel now holds the inode's lock.
    pub(crate) fn seeking(&self, request: &Request, reply: ReplyLseek) -> Option<ReplyLseek> {
        let Some(probe) = self.of_thread(request.pid()) else { return Some(reply) };
        let identity = *probe.identity.lock();
        let lock = InodeLock { request: request.request_id(), reply: Some(reply), identity };
        if let Some(waiter) = probe.locked.lock().take() {
            drop(waiter.send(lock));
        }
        None
    }

    fn start<T: Send + 'static>(
        &self,
        probe: &Arc<Probe>,
        permit: OwnedSemaphorePermit,
        call: impl FnOnce(&Probe, &Path) -> Option<T> + Send + 'static,
    ) -> Blocking<Option<T>> {
        let (probe, threads, directory) =
            (probe.clone(), self.threads.clone(), self.directory.clone());
        Blocking::start(move |watched| {
            let _permit = permit;
            let run = || {
                let thread = watched.this_thread();
                threads.lock().insert(thread, probe.clone());
                // A name of its own, since lookups of one name wait for each other.
                let path = directory.join(format!("{}-{thread}", probe.ino));
                let result = drop_descriptors().then(|| call(&probe, &path));
                watched.has_returned();
                threads.lock().remove(&thread);
                result?
            };
            std::thread::scope(|scope| {
                std::thread::Builder::new().spawn_scoped(scope, run).ok()?.join().ok()?
            })
        })
    }

    /// Makes the kernel look the file up, and says what size it has afterwards.
    pub(super) async fn look(&self, ino: Ino, route: Route) -> Look {
        let Ok(permit) = self.looks.clone().acquire_owned().await else { return Look::Unreachable };
        let probe = Probe::new(ino, Some(route), None);
        let call = self.start(&probe, permit, |_, path| as_the_kernel_has_it(CWD, path));
        match call.until_blocked(|| probe.answered.lock().is_some()).await {
            Outcome::Returned(Some(stat)) => Look::Saw(stat.stx_size, Identity::in_kernel(&stat)),
            Outcome::Blocked(call) => Look::Taken(call, probe.answered.lock().unwrap_or(0)),
            Outcome::Returned(None) | Outcome::Unknown => Look::Unreachable,
        }
    }

    /// Waits for the inode's lock. `None` if the file cannot be reached.
    pub(super) async fn lock(&self, ino: Ino) -> Option<InodeLock> {
        let permit = self.lockers.clone().acquire_owned().await.ok()?;
        let (sender, locked) = oneshot::channel();
        let probe = Probe::new(ino, None, Some(sender));
        let call = self.start(&probe, permit, |probe, path| {
            let flags = OFlags::RDONLY | OFlags::NONBLOCK | OFlags::NOFOLLOW | OFlags::NOCTTY;
            let file = rustix::fs::open(path, flags, Mode::empty()).ok()?;
            let stat = as_the_kernel_has_it(&file, Path::new(""));
            *probe.identity.lock() = stat.as_ref().map(Identity::in_kernel);
            rustix::fs::seek(&file, SeekFrom::Data(0)).ok()
        });
        tokio::select! {
            biased;
            lock = locked => lock.ok(),
            _ = call.end() => None,
        }
    }
}

impl Probe {
    fn new(
        ino: Ino,
        route: Option<Route>,
        locked: Option<oneshot::Sender<InodeLock>>,
    ) -> Arc<Self> {
        let (answered, identity) = Default::default();
        Arc::new(Self { ino, route, answered, identity, locked: Mutex::new(locked) })
    }
}
