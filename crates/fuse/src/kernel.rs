//! What the kernel has cached under our leases, and how it is taken away.
//!
//! Names are cached there only briefly, after a listing, and are waited out. Attributes can be
//! invalidated without blocking. Pages are cached for mmap, exec and `page_cache`, and invalidating
//! those blocks on any page whose READ is unanswered; so the ranges of those READs are left out.

mod names;
mod refills;

use std::collections::hash_map::Entry;
use std::io;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::sync::atomic::AtomicUsize;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use fuser::Version;
use parking_lot::{Mutex, MutexGuard};
use plait_client::{Above, Described, Hold};
use plait_host::Sharded;
use plait_proto::{Ino, Name};
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use self::refills::Refills;
use crate::blocking::Blocking;
use crate::convert::Numbering;
use crate::in_flight::{Counted, InFlight};
use crate::notices::Notices;
use crate::residents::Residents;
use crate::shown::{MARGIN, Shown};
use crate::size::Route;
use crate::syscall::is_behind;

/// From these versions on, the kernel discards such a reply if an invalidation has overtaken it.
const ORDERS_GETATTR: Version = Version(7, 32);
pub(crate) const ORDERS_LOOKUP: Version = Version(7, 42);
/// How soon to look again whether a reply has arrived.
const LOOK_AGAIN: Duration = Duration::from_millis(1);
/// How long a page may stay locked for a request that we have not read yet, or have just answered.
const UNSEEN_REQUEST_PATIENCE: Duration = Duration::from_millis(10);
/// More ranges than this are remembered as one that covers them all.
const MAX_RANGES: usize = 32;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Recipients {
    #[default]
    Nobody,
    Thread(u32),
    Unknown,
}

/// Exists while the inode has a lease, or a READ that waits for one.
#[derive(Default)]
struct Cached {
    /// The kernel may have attributes that have not expired.
    attrs: bool,
    /// When it was last given some in a reply that may be what makes its inode, and for which
    /// thread. An invalidation that comes before that finds nothing, and so does not stop them.
    newborn: Option<(Instant, u32)>,
    /// Who was given attributes to keep in a reply that may not have arrived yet.
    awaited_by: Recipients,
    names: Option<Box<Shown>>,
    /// Most inodes are only ever looked up.
    paging: Option<Box<Paging>>,
}

/// The pages of a file that the kernel has, or waits for.
#[derive(Default)]
struct Paging {
    pages: RangeSet<u64>,
    /// Counts additions to `pages`.
    fills: u64,
    /// `None` until a write has come through the page cache under this lease.
    refills: Option<Refills>,
    parked: Vec<Range<u64>>,
}

impl Paging {
    fn is_unused(&self) -> bool {
        self.pages.is_empty() && self.parked.is_empty() && self.refills.is_none()
    }
}

pub(crate) struct Kernel {
    numbering: Numbering,
    runtime: Handle,
    notices: OnceLock<Notices>,
    shards: Sharded<FxHashMap<Ino, Cached>>,
    /// How many notices are dropping pages of each inode. One can outlast its lease.
    dropping: Sharded<FxHashMap<Ino, u32>>,
    /// The requests that write pages back.
    writebacks: InFlight,
    probes: AtomicUsize,
    pub residents: Residents,
    /// Rung when a READ starts to wait.
    parking: Notify,
    pub abi: OnceLock<Version>,
}

fn page_bytes() -> u64 {
    rustix::param::page_size() as u64
}

fn pages_touched(range: Range<u64>) -> Range<u64> {
    range.start / page_bytes() * page_bytes()..range.end.next_multiple_of(page_bytes())
}

/// The pages that a cached write has unlocked before its request, and the one that it may not have:
/// `fuse_fill_write_pages` keeps only a last page that it covers in part.
fn split_at_lockable_page(written: Range<u64>) -> (Range<u64>, Range<u64>) {
    let pages = pages_touched(written.clone());
    let last = pages.end.saturating_sub(page_bytes()).max(pages.start);
    let split = if written.start <= last && written.end == pages.end { pages.end } else { last };
    (pages.start..split, split..pages.end)
}

fn remember(pages: &mut RangeSet<u64>, range: Range<u64>) {
    pages.insert(range);
    if let (Some(first), Some(last), true) = (pages.first(), pages.last(), pages.len() > MAX_RANGES)
    {
        pages.insert(first.start..last.end);
    }
}

/// A READ that holds locked pages, with no data in them, while it waits for a lease or a server.
pub(crate) struct Parked<'a> {
    kernel: &'a Kernel,
    ino: Ino,
    range: Range<u64>,
}

impl Drop for Parked<'_> {
    fn drop(&mut self) {
        let mut shard = self.kernel.shard(self.ino);
        let Some(cached) = shard.get_mut(&self.ino) else { return };
        let Some(paging) = &mut cached.paging else { return };
        let parked = &mut paging.parked;
        parked.iter().position(|other| *other == self.range).map(|at| parked.swap_remove(at));
        if paging.is_unused() && !cached.attrs {
            shard.remove(&self.ino);
        }
    }
}

impl Kernel {
    pub(crate) fn new(numbering: Numbering, runtime: Handle) -> Self {
        Self {
            numbering,
            runtime,
            notices: OnceLock::new(),
            shards: Sharded::default(),
            dropping: Sharded::default(),
            writebacks: InFlight::default(),
            probes: AtomicUsize::new(0),
            residents: Residents::default(),
            parking: Notify::new(),
            abi: OnceLock::new(),
        }
    }

    pub(crate) fn connect(&self, device: OwnedFd) {
        self.notices.get_or_init(|| Notices::new(device));
    }

    fn shard(&self, ino: Ino) -> MutexGuard<'_, FxHashMap<Ino, Cached>> {
        self.shards.lock(ino.0)
    }

    fn with_paging<T>(&self, ino: Ino, work: impl FnOnce(&mut Paging) -> T) -> Option<T> {
        self.shard(ino).get_mut(&ino)?.paging.as_deref_mut().map(work)
    }

    /// As [`with_paging`](Self::with_paging), for work that may be the first on the file's pages.
    fn note_paging<T>(&self, ino: Ino, work: impl FnOnce(&mut Paging) -> T) -> T {
        work(self.shard(ino).entry(ino).or_default().paging.get_or_insert_default())
    }

    /// How long the kernel may keep these attributes. The reply must be sent before `described`
    /// is dropped.
    pub(crate) fn attr_lifetime(&self, described: &Described, route: Route) -> Duration {
        let is_ordered = match route {
            Route::Getattr { .. } => self.abi.get() >= Some(&ORDERS_GETATTR),
            Route::Lookup { .. } => self.abi.get() >= Some(&ORDERS_LOOKUP),
            Route::Probe | Route::IdentityProbe | Route::Create | Route::Setattr | Route::Link => {
                false
            }
        };
        let Some((lifetime, _)) = described.keep.as_ref().filter(|_| is_ordered) else {
            return Duration::ZERO;
        };
        let mut shard = self.shard(described.attr.ino);
        let cached = shard.entry(described.attr.ino).or_default();
        cached.attrs = true;
        if let Route::Lookup { thread } | Route::Getattr { thread } = route {
            let only = Recipients::Thread(thread);
            let is_only = thread != 0 && [Recipients::Nobody, only].contains(&cached.awaited_by);
            cached.awaited_by = if is_only { only } else { Recipients::Unknown };
        }
        if let Route::Lookup { thread } = route {
            cached.newborn = Some((Instant::now(), thread));
        }
        *lifetime
    }

    /// The thread has made another request, so it has taken in its earlier replies about `dir`.
    pub(crate) fn heard_from(&self, thread: u32, dir: Ino) {
        let mut shard = self.shard(dir);
        let own = shard.get_mut(&dir).filter(|it| it.awaited_by == Recipients::Thread(thread));
        own.into_iter().for_each(|cached| cached.awaited_by = Recipients::Nobody);
    }

    /// The kernel keeps an ACL whatever the attributes' lifetime, so a recall must drop it. The
    /// hold must last until the reply has been sent.
    pub(crate) fn showing_acl(&self, ino: Ino, _: &Hold) {
        self.shard(ino).entry(ino).or_default().attrs = true;
    }

    pub(crate) fn park(&self, ino: Ino, range: Range<u64>) -> Parked<'_> {
        let range = pages_touched(range);
        self.note_paging(ino, |paging| paging.parked.push(range.clone()));
        self.parking.notify_waiters();
        Parked { kernel: self, ino, range }
    }

    /// Notes pages that the kernel is getting. The hold keeps them from being missed by a recall.
    fn caching(&self, ino: Ino, range: Range<u64>, hold: &Hold) {
        if range.is_empty() {
            return;
        }
        hold.filling_above(pages_touched(range.clone()));
        self.note_paging(ino, |Paging { pages, fills, .. }| {
            remember(pages, pages_touched(range));
            *fills += 1;
        });
    }

    /// Comes before the read for a READ that fills pages.
    pub(crate) fn filling(&self, ino: Ino, range: Range<u64>, hold: &Hold) {
        self.caching(ino, range.clone(), hold);
        let is_dropping = self.dropping.lock(ino.0).contains_key(&ino);
        if !range.is_empty() {
            self.with_refills(ino, |refills| refills.filling(pages_touched(range), is_dropping));
        }
    }

    fn with_refills<T>(&self, ino: Ino, work: impl FnOnce(&mut Refills) -> T) -> Option<T> {
        self.with_paging(ino, |paging| paging.refills.as_mut().map(work))?
    }

    /// Notes a write that came through the page cache, which keeps the pages that it covers whole.
    ///
    /// Says whether it is the first under this lease. That one may have been copied into a page
    /// which was then revoked and filled again without it, so it must be treated as bypassing.
    pub(crate) fn writing_through(&self, ino: Ino, range: Range<u64>, hold: &Hold) -> bool {
        let first = self.note_paging(ino, |Paging { refills, .. }| {
            let first = refills.is_none();
            refills.get_or_insert_default();
            first
        });
        let whole =
            range.start.next_multiple_of(page_bytes())..range.end / page_bytes() * page_bytes();
        self.caching(ino, whole, hold);
        first
    }

    /// Whether a page may have been [filled again](refills) without a cached write that has now
    /// landed under `hold`.
    pub(crate) fn may_lack(&self, ino: Ino, written: Range<u64>, _: &Hold) -> bool {
        self.with_refills(ino, |refills| refills.overlap(&written)) != Some(false)
    }

    /// Keep the result until the pages have been written back.
    pub(crate) fn writing_back(&self) -> Counted {
        self.writebacks.begin()
    }

    /// Drops the pages that [may lack](Self::may_lack) a write.
    pub(crate) async fn drop_refilled(self: &Arc<Self>, ino: Ino, written: Range<u64>) {
        let (unlocked, last) = split_at_lockable_page(written);
        tokio::join!(self.bypassing(ino, unlocked), self.drop_unless_own(ino, last));
    }

    /// Drops a write's last page. If that is locked with no request to explain it, the write itself
    /// has it. It is then not stale, and goes after the reply.
    async fn drop_unless_own(self: &Arc<Self>, ino: Ino, page: Range<u64>) {
        let Some(page) = self.cached_pages(ino, page).pop() else { return };
        let explained = Arc::new(Mutex::new(Instant::now()));
        let (kernel, began, range) = (self.clone(), explained.clone(), page.clone());
        let notice = Blocking::start(move |watched| {
            *began.lock() = Instant::now();
            watched.this_thread();
            kernel.drop_range(ino, range);
        });
        let is_unexplained = || {
            let overlaps = |read: &Range<u64>| read.start < page.end && page.start < read.end;
            let is_read = self.with_paging(ino, |it| it.parked.iter().any(overlaps)) == Some(true);
            if is_read || self.writebacks.any() {
                *explained.lock() = Instant::now();
            }
            explained.lock().elapsed() > UNSEEN_REQUEST_PATIENCE
        };
        notice.until_blocked(is_unexplained).await;
    }

    /// No cached write is between its copy and its landing, and no page lacks an earlier one.
    pub(crate) fn between_writes(&self, ino: Ino) {
        self.with_refills(ino, std::mem::take);
    }

    /// False if the kernel has no such inode or name, or is gone.
    fn tell(&self, ino: Ino, notice: impl FnOnce(&Notices) -> io::Result<()>) -> bool {
        let told = self.notices.get().map(notice);
        if let Some(Err(error)) = &told
            && error.kind() != io::ErrorKind::NotFound
        {
            tracing::debug!(%ino, "cannot invalidate: {error}");
        }
        matches!(told, Some(Ok(())))
    }

    fn notify(&self, ino: Ino, offset: i64, length: i64) -> bool {
        self.residents.disturb(ino);
        self.tell(ino, |notices| notices.inode(self.numbering.node(ino), offset, length))
    }

    /// Writes the dirty pages of a range back and drops them all. It blocks on a locked one.
    fn drop_range(&self, ino: Ino, range: Range<u64>) -> bool {
        *self.dropping.lock(ino.0).entry(ino).or_default() += 1;
        let fills = self.with_paging(ino, |paging| paging.fills).unwrap_or(0);
        let [start, end] = [range.start, range.end].map(|at| at.min(i64::MAX as u64) as i64);
        let has_inode = self.notify(ino, start, end - start);
        self.with_paging(ino, |Paging { refills, fills: now, .. }| {
            refills.as_mut().map(|refills| refills.dropped(pages_touched(range), fills == *now))
        });
        if let Entry::Occupied(mut notices) = self.dropping.lock(ino.0).entry(ino) {
            *notices.get_mut() -= 1;
            if *notices.get() == 0 {
                notices.remove();
            }
        }
        has_inode
    }

    /// Makes the kernel drop the attributes of the replies that are on their way.
    pub(crate) fn overtake_replies(&self, ino: Ino) -> bool {
        self.notify(ino, -1, 0)
    }

    /// See [`Notices::raise_size`]. Says whether the kernel has the inode.
    pub(crate) fn raise_size(&self, ino: Ino, size: u64) -> bool {
        let covers = |paging: &mut Paging| paging.parked.iter().any(|it| it.contains(&(size - 1)));
        let is_being_filled = self.with_paging(ino, covers) == Some(true);
        // A size that is high enough already does not outrank a reply with a lower one.
        let is_raised = self.overtake_replies(ino)
            && self.tell(ino, |notices| notices.raise_size(self.numbering.node(ino), size));
        // The notice leaves an empty page. A read would wait for it while it holds on to the pages
        // before it, and then use those, however old they have become. A page that is being filled
        // must stay, since a `read` into a mapping may pin it next.
        is_raised && (is_being_filled || self.drop_range(ino, size - 1..size))
    }

    pub(crate) fn has_pages(&self, ino: Ino) -> bool {
        self.with_paging(ino, |paging| paging.pages.is_empty()) == Some(false)
    }

    /// Blocks while the directory is locked.
    pub(crate) fn drop_name(&self, dir: Ino, name: &Name) {
        self.tell(dir, |notices| notices.name(self.numbering.node(dir), name.as_bytes(), false));
    }

    /// An inode that is missing, and not forgotten, may be in a reply that has yet to arrive.
    async fn drop_attrs(&self, ino: Ino, newborn: Option<(Instant, u32)>) {
        let mut pause = LOOK_AGAIN;
        while !self.notify(ino, -1, 0) && self.residents.has(ino) {
            let Some((sent, thread)) = newborn else { return };
            if sent.elapsed() >= MARGIN && !is_behind(thread).await {
                self.notify(ino, -1, 0);
                return;
            }
            tokio::time::sleep(pause).await;
            pause = (pause * 2).min(MARGIN / 8);
        }
    }

    /// [Drops](Self::drop_range) these ranges, on a thread that can block.
    fn invalidate(
        self: &Arc<Self>,
        ino: Ino,
        ranges: Vec<Range<u64>>,
    ) -> tokio::task::JoinHandle<()> {
        let kernel = self.clone();
        self.runtime.spawn_blocking(move || {
            for range in ranges {
                kernel.drop_range(ino, range);
            }
        })
    }

    /// The pages of `range` that the kernel may have.
    fn cached_pages(&self, ino: Ino, range: Range<u64>) -> Vec<Range<u64>> {
        let range = pages_touched(range);
        let clip = |pages: &Range<u64>| pages.start.max(range.start)..pages.end.min(range.end);
        let cached = |paging: &mut Paging| paging.pages.overlapping(&range).map(clip).collect();
        if range.is_empty() {
            Vec::new()
        } else {
            self.with_paging(ino, cached).unwrap_or_default()
        }
    }

    /// Drops the pages that a write which bypasses them overlaps. The caller must have no hold.
    pub(crate) async fn bypassing(self: &Arc<Self>, ino: Ino, range: Range<u64>) {
        let ranges = self.cached_pages(ino, range);
        if !ranges.is_empty() {
            drop(self.invalidate(ino, ranges).await);
        }
    }

    async fn drop_pages(self: &Arc<Self>, ino: Ino) {
        while let Some(fills) = self.drop_unparked(ino).await {
            self.with_paging(ino, |paging| (paging.fills == fills).then(|| paging.pages.clear()));
        }
    }

    /// Says how many fills that has covered, unless there were no pages.
    async fn drop_unparked(self: &Arc<Self>, ino: Ino) -> Option<u64> {
        loop {
            let mut parking = self.parking.notified();
            let unparked = |paging: &mut Paging| {
                let mut pages = Some(&paging.pages).filter(|pages| !pages.is_empty())?.clone();
                paging.parked.iter().for_each(|range| pages.remove(range.clone()));
                Some((pages.into_iter().collect(), paging.fills, paging.parked.clone()))
            };
            let (ranges, fills, parked) = self.with_paging(ino, unparked)??;
            let another_parks = async {
                loop {
                    parking.await;
                    parking = self.parking.notified();
                    if self.with_paging(ino, |paging| paging.parked != parked) == Some(true) {
                        break;
                    }
                }
            };
            // A call that is left behind ends when its READ is answered, and does no harm.
            tokio::select! {
                _ = self.invalidate(ino, ranges) => return Some(fills),
                () = another_parks => {}
            }
        }
    }
}

impl Above for Kernel {
    fn attr_changed(&self, ino: Ino) {
        let newborn = self.shard(ino).get(&ino).and_then(|cached| cached.newborn);
        // The kernel now discards the attributes of every reply that was on its way.
        if self.notify(ino, -1, 0)
            && newborn.is_some()
            && let Some(cached) = self.shard(ino).get_mut(&ino)
        {
            cached.newborn.take_if(|given| Some(*given) == newborn);
        }
    }

    /// The kernel expires the directory's times by itself, but would take a reply that is on its way.
    /// A notice would expire its mode too, and so cost the next call a GETATTR.
    fn name_changed(&self, dir: Ino) {
        let take = |cached: &mut Cached| std::mem::take(&mut cached.awaited_by);
        let awaited_by = self.shard(dir).get_mut(&dir).map(take);
        if awaited_by.is_some_and(|it| it != Recipients::Nobody) {
            self.attr_changed(dir);
        }
    }

    fn revoke(self: Arc<Self>, ino: Ino) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            self.drop_pages(ino).await;
            self.outlast_names(ino).await;
            let (had_attrs, newborn) = {
                let mut shard = self.shard(ino);
                let Some(Cached { attrs, newborn, mut paging, .. }) = shard.remove(&ino) else {
                    return;
                };
                paging.iter_mut().for_each(|paging| paging.refills = None);
                if paging.as_ref().is_some_and(|paging| !paging.is_unused()) {
                    shard.insert(ino, Cached { paging, ..Cached::default() });
                }
                (attrs, newborn)
            };
            if had_attrs {
                self.drop_attrs(ino, newborn).await;
            }
        })
    }

    fn drop_settled_data(self: Arc<Self>, ino: Ino) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move { _ = self.drop_unparked(ino).await })
    }

    fn has_data(&self, ino: Ino) -> bool {
        self.has_pages(ino)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_write_can_keep_only_a_last_page_that_it_covers_in_part() {
        let page = page_bytes();
        assert_eq!(split_at_lockable_page(1..2 * page), (0..2 * page, 2 * page..2 * page));
        assert_eq!(split_at_lockable_page(0..page + 1), (0..page, page..2 * page));
        assert_eq!(split_at_lockable_page(1..page), (0..0, 0..page));
    }
}
