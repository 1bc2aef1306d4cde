//! Keeps the kernel's copy of each open file's size right.
//!
//! The kernel uses that copy without asking: for appends, asynchronous reads, `splice`,
//! `copy_file_range` and page faults. Where it does ask, it drops a reply that anything has
//! overtaken, and goes on with the size that it had. So replies cannot keep the copy right.
//!
//! A node therefore *watches* the files that it has open, as [`plait_proto::size`] describes. When
//! another node writes past the end:
//!
//! 1. The writer announces the size, and its call waits.
//! 2. We *raise* the kernel's size by a notice, which also outranks every reply on its way.
//! 3. The writer's call returns.
//!
//! No notice can *lower* a size. After a cut we make the kernel look the file up, by a [`probe`],
//! until it is seen to have the new size.
//!
//! A node stops watching where that would slow a parallel job, and gives its kernel a size that is
//! [`far`] too great.

mod announcements;
mod bounds;
mod clearing;
mod far;
mod fills;
mod identity;
pub(crate) mod probe;
mod replies;
mod table;
mod writes;

use std::path::Path;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use plait_client::{Client, Described, Hold};
use plait_host::Sharded;
use plait_proto::{FsResult, Ino, MAX_FILE_BYTES};
use rustc_hash::FxHashMap;
use tokio::sync::OwnedMutexGuard;
use tokio::time::timeout;

use self::bounds::Bounds;
use self::far::FAR;
pub(crate) use self::far::size_limit;
pub(crate) use self::fills::FillWait;
use self::probe::{Identity, Look, Probes};
pub(crate) use self::replies::Route;
pub(crate) use self::table::Need;
use self::table::{File, Watch};
pub(crate) use self::writes::Writing;
use crate::blocking::{Blocking, Outcome};
use crate::kernel::Kernel;
use crate::shown::MARGIN;
use crate::syscall::{IfRunning, is_behind};

/// The kernel ignores a probe's reply while one of its own calls is changing the size. That call
/// may wait for whoever waits for the probe, and sets the size itself when it ends.
const LOWERING_TIMEOUT: Duration = Duration::from_secs(1);
/// If the inode's lock is held for this long, it is no longer for a call that we have answered,
/// but for one that may wait for the announcer.
const OVERRIDING_REPLY_TIMEOUT: Duration = Duration::from_millis(50);
const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// How often a lowering is tried while the kernel does not listen.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Tries {
    One,
    Many,
}

pub(crate) struct Sizes {
    client: Client,
    kernel: Arc<Kernel>,
    /// Bounded by the kernel's inode cache.
    files: Sharded<FxHashMap<Ino, File>>,
    pub(crate) probes: Probes,
    /// See [`identity`]. Each of these files is in the kernel's inode cache.
    identity_lockers: Mutex<FxHashMap<Ino, tokio::time::Instant>>,
}

/// Keeps a file watched: for as long as it is open, or while a call needs its exact size.
pub(crate) struct Watching {
    sizes: Arc<Sizes>,
    ino: Ino,
    need: Need,
}

impl Drop for Watching {
    fn drop(&mut self) {
        let mut shard = self.sizes.files.lock(self.ino.0);
        let Some(file) = shard.get_mut(&self.ino) else { return };
        // The kernel may have forgotten the inode while the file was being closed.
        if file.watch.take_if(|watch| watch.close(self.need)).is_some()
            && (file.bounds.is_none() || !self.sizes.kernel.residents.has(self.ino))
        {
            shard.remove(&self.ino);
        }
    }
}

impl Sizes {
    pub(crate) fn new(client: Client, kernel: Arc<Kernel>, mount_point: &Path) -> Arc<Self> {
        let probes = Probes::new(mount_point);
        let (files, identity_lockers) = Default::default();
        let sizes = Arc::new(Self { client, kernel, files, probes, identity_lockers });
        sizes.client.set_size_watcher(Arc::<Self>::downgrade(&sizes));
        sizes
    }

    fn with<T>(&self, ino: Ino, work: impl FnOnce(&mut File) -> Option<T>) -> Option<T> {
        work(self.files.lock(ino.0).get_mut(&ino)?)
    }

    fn with_bounds<T>(&self, ino: Ino, work: impl FnOnce(&mut Bounds) -> T) -> Option<T> {
        self.with(ino, |file| file.bounds.as_mut().map(work))
    }

    fn with_watch<T>(&self, ino: Ino, work: impl FnOnce(&mut Watch) -> T) -> Option<T> {
        self.with(ino, |file| file.watch.as_deref_mut().map(work))
    }

    async fn turn(&self, ino: Ino) -> Option<OwnedMutexGuard<()>> {
        Some(self.with_watch(ino, |watch| watch.turn())?.lock_owned().await)
    }

    async fn waiting_turn(&self, ino: Ino) -> Option<OwnedMutexGuard<()>> {
        Some(self.with_watch(ino, |watch| watch.waiting_turn.clone())?.lock_owned().await)
    }

    /// Comes before the client opens the file, so that no announcement is missed.
    pub(crate) fn watch(self: &Arc<Self>, ino: Ino, need: Need) -> Watching {
        let mut shard = self.files.lock(ino.0);
        let file = shard.entry(ino).or_default();
        if file.watch.is_none() {
            file.bounds.iter_mut().for_each(Bounds::unlocking);
        }
        file.watch.get_or_insert_default().open(need);
        Watching { sizes: self.clone(), ino, need }
    }

    /// As [`watch`](Self::watch), for a call that needs the exact size of a file which is open.
    fn pin(self: &Arc<Self>, ino: Ino) -> Option<Watching> {
        self.with_watch(ino, |watch| watch.open(Need::Exact))?;
        Some(Watching { sizes: self.clone(), ino, need: Need::Exact })
    }

    /// Gives the kernel the size that an open needs, before its reply.
    pub(crate) async fn opened(self: &Arc<Self>, open: &Watching) -> FsResult<()> {
        if open.need == Need::AtLeast && self.is_far(open.ino) {
            return Ok(());
        }
        self.make_exact(open.ino).await.map(drop)
    }

    /// As [`opened`](Self::opened), for a request whose reply sets the size itself.
    pub(crate) async fn created(self: &Arc<Self>, open: &Watching) -> FsResult<()> {
        let _pin = self.pin(open.ino);
        self.resume(open.ino).await
    }

    /// Makes sure that announcements come, and that replies show the real size. The file is pinned.
    async fn resume(&self, ino: Ino) -> FsResult<()> {
        self.client.watch_size(ino).await?;
        if self.is_far(ino) {
            let _turn = self.turn(ino).await;
            self.with_watch(ino, Watch::resume);
        }
        Ok(())
    }

    /// Gives the kernel the real size of an open file, and returns the attributes that have it.
    pub(crate) async fn make_exact(self: &Arc<Self>, ino: Ino) -> FsResult<Described> {
        let Some(_pin) = self.pin(ino) else { return self.client.getattr(ino).await };
        if self.is_far(ino) {
            let hold = Box::pin(self.client.hold_size(ino)).await?;
            Box::pin(self.lower_under(ino, &hold, Tries::Many)).await;
        }
        self.resume(ino).await?;
        self.refresh(ino).await
    }

    /// As [`make_exact`](Self::make_exact), but only if the file is being watched. It needs no lease.
    async fn refresh(self: &Arc<Self>, ino: Ino) -> FsResult<Described> {
        let state = |file: &mut File| {
            let watch = file.watch.as_ref().filter(|watch| watch.shows_real_size())?;
            Some((file.bounds.clone()?, watch.lags, watch.cuts()))
        };
        let before = self.with(ino, state);
        let mut found = self.current(ino).await?;
        let Some((bounds, lags, cuts)) = before else { return Ok(found) };
        let size = found.attr.size;
        if bounds.floor() >= size && bounds.ceiling() <= size && !lags {
            return Ok(found);
        }
        // Its hold could be what the call that has a page locked is waiting for.
        found.keep = None;
        Box::pin(async {
            if let Some(thread) = self.with_watch(ino, |watch| watch.extender).filter(|_| lags) {
                self.end_lag_of(ino, thread, IfRunning::Suspect).await;
            }
            if bounds.ceiling() > size {
                self.lower(ino, size, Tries::Many).await;
            }
            self.raise_if_low(ino, |now| (now == cuts).then_some(size)).await;
        })
        .await;
        Ok(found)
    }

    /// Raises the kernel to the size that `wanted` gives, for the count of cuts by then.
    async fn raise_if_low(self: &Arc<Self>, ino: Ino, wanted: impl FnOnce(u32) -> Option<u64>) {
        let is_overridable = !self.await_overriding(ino).await;
        let _turn = self.turn(ino).await;
        let is_low =
            |size: &u64| self.with(ino, |file| Some(file.may_be_below(*size))) == Some(true);
        let size = self.with_watch(ino, |watch| watch.cuts()).and_then(wanted).filter(is_low);
        if let Some(size) = size {
            self.raise_unless_cut(ino, size).await;
        }
        if is_overridable {
            self.may_be_overridden(ino);
        }
    }

    /// Lowers the kernel's size to the one that a lease vouches for. A probe that waits for a page
    /// will clear whatever lies past that size, so the lease is kept until the probe has ended.
    async fn lower_under(self: &Arc<Self>, ino: Ino, hold: &Hold, tries: Tries) -> bool {
        let (_pin, lent) = (self.pin(ino), hold.again().map(Hold::lend));
        let turn = self.turn(ino).await;
        // A lease that caches has made us a watcher.
        self.with_watch(ino, Watch::resume);
        drop(turn);
        let has_listened = self.lower(ino, hold.size(), tries).await;
        if let Some(probe) = self.with(ino, |file| file.watch.as_mut()?.blocked_probe.take()) {
            plait_host::spawn(async move {
                drop(timeout(LOWERING_TIMEOUT, probe).await);
                drop(lent);
            });
        }
        has_listened
    }

    /// Makes the kernel's size at least `size`. The caller has the turn.
    async fn raise(self: &Arc<Self>, ino: Ino, size: u64) {
        let began = tokio::time::Instant::now();
        while size > 0 && self.with_bounds(ino, |bounds| bounds.raising(size)).is_some() {
            let kernel = self.kernel.clone();
            let notice = Blocking::start(move |watched| {
                watched.this_thread();
                kernel.raise_size(ino, size)
            });
            let is_missing =
                matches!(notice.until_blocked(|| true).await, Outcome::Returned(false));
            if !is_missing {
                self.with(ino, |file| {
                    let bounds = file.bounds.as_mut()?;
                    if let Some(watch) = file.watch.as_mut().filter(|_| size >= bounds.floor()) {
                        watch.lags = false;
                    }
                    bounds.raised(size);
                    Some(())
                });
            }
            // The reply that makes the kernel's inode may be on its way.
            if !is_missing || began.elapsed() > MARGIN {
                return;
            }
            tokio::time::sleep(LOOK_AGAIN).await;
        }
    }

    /// As [`raise`](Self::raise), for a size that the file had a moment ago. If it has been cut
    /// since, the kernel may have pages that end earlier, and we then have a lease that says so.
    async fn raise_unless_cut(self: &Arc<Self>, ino: Ino, size: u64) {
        // From here on, a reply that fills pages waits for the turn.
        self.with_bounds(ino, |bounds| bounds.raising(size));
        let known = self.client.cached(ino).map(|found| found.attr.size);
        self.raise(ino, known.map_or(size, |known| known.min(size))).await;
    }

    /// Makes the kernel's size no greater than the real one, which was `size` a moment ago.
    /// False if the kernel did not listen to the only try.
    async fn lower(self: &Arc<Self>, ino: Ino, size: u64, tries: Tries) -> bool {
        let mut lowering = None;
        let lower = async {
            let mut turn = self.turn(ino).await;
            // Another call may have done it meanwhile.
            if self.with_bounds(ino, |bounds| bounds.ceiling()) <= Some(size) {
                return true;
            }
            lowering = self.with_watch(ino, Watch::lowering).flatten();
            while !self.is_far(ino) && self.try_to_lower(ino).await == Ok(false) {
                if tries == Tries::One {
                    return false;
                }
                // Calls that follow each other closely leave no gap for a try, so we queue with them.
                if self.with_watch(ino, |watch| watch.has_task) == Some(false) {
                    self.correct_later(ino);
                }
                // A truncate here keeps the kernel from listening, and needs a turn to end.
                drop(turn);
                turn = self.turn(ino).await;
            }
            true
        };
        let is_refused = timeout(LOWERING_TIMEOUT, lower).await == Ok(false);
        if lowering.take().is_some() {
            self.correct_later(ino);
        }
        !is_refused
    }

    /// Says whether the kernel has listened. The caller has the turn.
    async fn try_to_lower(&self, ino: Ino) -> FsResult<bool> {
        self.with_bounds(ino, Bounds::lowering);
        // If the file cannot be reached, replies are all that we have.
        let seen = self.look(ino, Route::Probe).await.map_or(0, |(size, _)| size);
        let size = self.client.getattr(ino).await?.attr.size;
        if seen > size {
            return Ok(false);
        }
        self.with_bounds(ino, |bounds| bounds.lowered(size));
        Ok(true)
    }

    /// What the kernel has after a probe, unless that is blocked or cannot reach the file.
    async fn look(&self, ino: Ino, route: Route) -> Option<(u64, Identity)> {
        match self.probes.look(ino, route).await {
            Look::Saw(size, identity) => Some((size, identity)),
            Look::Unreachable => None,
            Look::Taken(probe, shown) => {
                // The page may be filled from a longer file before the probe clears it.
                let blocked = self.with_watch(ino, |watch| watch.probe_blocked(shown));
                let kernel = self.kernel.clone();
                let repair = plait_host::spawn(async move {
                    probe.end().await;
                    drop(blocked);
                    kernel.bypassing(ino, 0..MAX_FILE_BYTES).await;
                });
                self.with_watch(ino, |watch| watch.blocked_probe = Some(repair));
                None
            }
        }
    }

    /// Runs `work` in the background with the inode's lock, unless such a task is under way.
    fn start_locked<F: Future<Output = ()> + Send>(
        self: &Arc<Self>,
        ino: Ino,
        work: impl FnOnce(Arc<Self>, probe::InodeLock) -> F + Send + 'static,
    ) {
        if self.with_watch(ino, |watch| std::mem::replace(&mut watch.has_task, true)) != Some(false)
        {
            return;
        }
        let (sizes, open) = (self.clone(), self.watch(ino, Need::AtLeast));
        self.client.start(async move {
            let lock = sizes.probes.lock(ino).await;
            let is_locked = lock.is_some();
            let request = lock.as_ref().map(probe::InodeLock::request);
            sizes.with_watch(ino, |watch| watch.probe_locked(request));
            match lock {
                Some(lock) => {
                    sizes.inode_locked(ino);
                    work(sizes.clone(), lock).await;
                }
                None => _ = sizes.with_watch(ino, Watch::stay),
            }
            let has_more = |watch: &mut Watch| {
                watch.has_task = false;
                std::mem::take(&mut watch.needs_correction)
            };
            if sizes.with_watch(ino, has_more) == Some(true) && is_locked {
                sizes.correct_later(ino);
            }
            drop(open);
        });
    }

    /// Makes the size exact between two of the kernel's calls, each of which would undo it.
    fn correct_later(self: &Arc<Self>, ino: Ino) {
        self.with_watch(ino, |watch| watch.needs_correction = true);
        self.start_locked(ino, async move |sizes, lock| {
            let cleared = sizes.with_watch(ino, |watch| {
                watch.needs_correction = false;
                // A lowering may have ended since the lock was taken, and asked for this very task.
                watch.probe_locked(Some(lock.request()));
                std::mem::take(&mut watch.cleared)
            });
            sizes.no_call_clears(ino);
            let mut correction = pin!(async {
                drop(sizes.make_exact(ino).await);
                // Without the lock, this could drop a page that a cached write has yet to send.
                sizes.kernel.bypassing(ino, cleared.unwrap_or_default()).await;
            });
            // No signal ends a wait for the inode's lock, so it must not be held through an outage.
            if timeout(LOWERING_TIMEOUT, &mut correction).await.is_ok() {
                sizes.with_bounds(ino, Bounds::unlocking);
                drop(lock);
            } else {
                drop(lock);
                correction.await;
            }
        });
    }

    /// Comes before a change to the kernel's size. A reply that undid the change would clear the
    /// pages past its own size. False if such a reply may still be on its way.
    async fn await_overriding(&self, ino: Ino) -> bool {
        let on_its_way =
            || self.with(ino, |file| Some(file.overriding).filter(|it| it.is_on_its_way()));
        if on_its_way().is_none() {
            return true;
        }
        let _turn = self.waiting_turn(ino).await;
        let Some(sent) = on_its_way() else { return true };
        let lock = timeout(OVERRIDING_REPLY_TIMEOUT, self.probes.lock(ino)).await;
        let has_arrived = matches!(lock, Ok(Some(_)));
        drop(lock);
        if !has_arrived {
            // The reply is sent as its turn ends. Its thread then has it once it has run.
            drop(self.turn(ino).await);
            is_behind(sent.thread()).await;
        }
        self.with(ino, |file| Some(file).map(|file| file.overriding.arrive(sent)));
        has_arrived
    }

    /// A change to the kernel's size has not waited for the reply that may undo it.
    fn may_be_overridden(self: &Arc<Self>, ino: Ino) {
        self.with(ino, |file| {
            let size = file.watch.as_ref()?.overriding_size;
            file.bounds.as_mut().map(|bounds| bounds.offered(size))
        });
        self.correct_later(ino);
    }

    /// Comes first for a request that has the inode's lock and is no write.
    pub(crate) fn inode_locked(&self, ino: Ino) {
        self.kernel.between_writes(ino);
        self.with(ino, File::writes_ended);
    }
}
