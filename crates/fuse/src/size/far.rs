//! Lets a node stop watching a file, so that the ranks of a parallel job do not wait for each other.
//!
//! Its kernel then gets the size [`FAR`]. Every read reaches the daemon, which knows the real end,
//! and `stat` shows a reply that the kernel is made to drop. Whatever needs the real size makes the
//! node watch again, and so does the end of the writing.

use std::sync::Arc;
use std::time::Duration;

use plait_proto::{FsError, FsResult, Ino, MAX_FILE_BYTES};
use tokio::time::{sleep, timeout};

use super::bounds::Bounds;
use super::table::{File, Watch};
use super::{LOWERING_TIMEOUT, Sizes};

/// A size that no target can hold, with room past it for one call's append. Its low 32 bits make
/// `FIONREAD` negative, which programs take for "unknown".
pub(super) const FAR: u64 = MAX_FILE_BYTES - (1 << 32);
/// The offsets that are taken to have been counted from [`FAR`].
const NEAR_FAR: std::ops::Range<u64> = FAR - (1 << 48)..FAR + (1 << 31);
/// A node that has not written the file for this long watches it again.
const PAUSE: Duration = Duration::from_millis(50);
/// In a crowd it waits until the file has kept its size for this long, since each new watcher has
/// every writer recalled.
const CROWD_PAUSE: Duration = Duration::from_secs(1);

/// The thread's `ulimit -f`, if it has one. The kernel then kills it for an append at the size [`FAR`].
#[expect(unsafe_code)]
pub(crate) fn size_limit(thread: u32) -> Option<u64> {
    let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
    // SAFETY: no new limit is given, and the old one is written to a value that outlives the call.
    // A call that fails leaves it as it is.
    unsafe {
        libc::prlimit(thread.cast_signed(), libc::RLIMIT_FSIZE, std::ptr::null(), &mut limit)
    };
    (thread != 0 && limit.rlim_cur != libc::RLIM_INFINITY).then_some(limit.rlim_cur)
}

impl Sizes {
    pub(super) fn is_far(&self, ino: Ino) -> bool {
        self.with_watch(ino, |watch| !watch.shows_real_size()) == Some(true)
    }

    /// The offset that a program meant, where the kernel may have counted `SEEK_END` from [`FAR`].
    pub(crate) async fn real_offset(&self, ino: Ino, offset: u64) -> FsResult<u64> {
        if !NEAR_FAR.contains(&offset) || self.with_watch(ino, |w| w.was_far()) != Some(true) {
            return Ok(offset);
        }
        let size = Box::pin(self.client.getattr(ino)).await?.attr.size;
        (offset + size).checked_sub(FAR).ok_or(FsError::Invalid)
    }

    /// The kernel applies `ulimit -f` only to a truncate past its own size, which may be [`FAR`].
    pub(crate) async fn check_size_limit(&self, thread: u32, ino: Ino, size: u64) -> FsResult<()> {
        let is_unchecked = self.with_watch(ino, |watch| watch.was_far()) == Some(true)
            && size_limit(thread).is_some_and(|limit| size > limit);
        if is_unchecked && size > Box::pin(self.client.getattr(ino)).await?.attr.size {
            return Err(FsError::FileTooLarge);
        }
        Ok(())
    }

    /// Gives the kernel the size [`FAR`]. The inode's lock keeps out an `lseek` that has been told
    /// the real size and has yet to use it.
    pub(super) fn stop_watching(self: &Arc<Self>, ino: Ino) {
        if self.with_watch(ino, |watch| watch.last_writer).and_then(size_limit).is_some() {
            self.with_watch(ino, Watch::stay);
            return;
        }
        self.start_locked(ino, async move |sizes, lock| {
            let _turn = sizes.turn(ino).await;
            let leave =
                |watch: &mut Watch| watch.should_leave().then(|| watch.leaving(lock.identity()));
            if sizes.with_watch(ino, leave).flatten().is_some() {
                sizes.raise(ino, FAR).await;
                sizes.with_bounds(ino, Bounds::unlocking);
                sizes.with_watch(ino, Watch::left);
                plait_host::spawn(sizes.clone().resume_when_quiet(ino));
            }
        });
    }

    /// Watches the file again once the writing has paused.
    async fn resume_when_quiet(self: Arc<Self>, ino: Ino) {
        let start = self.with_watch(ino, |watch| (watch.departures(), watch.is_crowded()));
        let Some((departure, is_crowded)) = start else { return };
        let mut last_size = None;
        loop {
            sleep(if is_crowded { CROWD_PAUSE } else { PAUSE }).await;
            let look = |watch: &mut Watch| {
                let is_far = !watch.shows_real_size() && watch.departures() == departure;
                is_far.then(|| watch.take_written())
            };
            let size = match self.with_watch(ino, look).flatten() {
                None => return,
                Some(true) => None,
                Some(false) if !is_crowded => break,
                Some(false) => self.client.getattr(ino).await.ok().map(|found| found.attr.size),
            };
            if size.is_some() && std::mem::replace(&mut last_size, size) == size {
                break;
            }
        }
        self.correct_later(ino);
    }

    /// Comes before a change whose reply would otherwise lower the size from [`FAR`].
    pub(crate) async fn leave_far(self: &Arc<Self>, ino: Ino) -> FsResult<()> {
        if self.is_far(ino) { Box::pin(self.make_exact(ino)).await.map(drop) } else { Ok(()) }
    }

    /// Follows an `fsync` or a lock, after which a program expects to find what others have done.
    /// The call has succeeded, so it does not wait long for a writer that may be dead.
    pub(crate) async fn synchronized(self: &Arc<Self>, ino: Ino) {
        let must_resume = |file: &mut File| {
            let watch = file.watch.as_mut().filter(|watch| !watch.is_crowded())?;
            watch.stay();
            // Another call may have resumed, and still be lowering the size.
            Some(!watch.shows_real_size() || file.bounds.as_ref()?.ceiling() >= FAR)
        };
        if self.with(ino, must_resume) == Some(true) {
            let sizes = self.clone();
            let resumed = plait_host::spawn(async move { drop(sizes.make_exact(ino).await) });
            drop(timeout(LOWERING_TIMEOUT, resumed).await);
        }
    }
}
