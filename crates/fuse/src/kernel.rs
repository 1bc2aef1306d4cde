//! What the kernel has cached under our leases, and how it is taken away.
//!
//! Names are never cached there: invalidating one blocks on its directory's lock, which a call that
//! waits for the very same recall may hold. Attributes are, and can be invalidated without
//! blocking. Pages are, for mmap, exec and `page_cache`, and invalidating those blocks on any page
//! whose READ is unanswered; so the ranges of those READs are left out.

use std::ops::Range;
use std::pin::Pin;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use fuser::{Notifier, Version};
use parking_lot::{Mutex, MutexGuard};
use plait_client::{Above, Described, Hold};
use plait_proto::Ino;
use rangemap::RangeSet;
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::Notify;

use crate::convert::Numbering;

/// From these versions on, the kernel discards such a reply if an invalidation has overtaken it.
const ORDERS_GETATTR: Version = Version(7, 32);
const ORDERS_LOOKUP: Version = Version(7, 42);
const SHARDS: usize = 64;
/// More ranges than this are remembered as one that covers them all.
const MAX_RANGES: usize = 32;

/// Exists while the inode has a lease, or a READ that waits for one.
#[derive(Default)]
struct Cached {
    /// The kernel may have attributes that have not expired.
    attrs: bool,
    last_size: Option<u64>,
    /// The kernel has asked for the attributes, and has not forgotten the inode since.
    resident: bool,
    pages: RangeSet<u64>,
    /// Counts additions to `pages`.
    fills: u64,
    /// A write has come through the page cache under this lease.
    written_through: bool,
    parked: Vec<Range<u64>>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum AttrReply {
    Getattr,
    Lookup,
}

pub(crate) struct Kernel {
    numbering: Numbering,
    runtime: Handle,
    notifier: OnceLock<Notifier>,
    shards: [Mutex<FxHashMap<Ino, Cached>>; SHARDS],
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
        let parked = &mut cached.parked;
        parked.iter().position(|other| *other == self.range).map(|at| parked.swap_remove(at));
        if parked.is_empty() && cached.pages.is_empty() && cached.last_size.is_none() {
            shard.remove(&self.ino);
        }
    }
}

impl Kernel {
    pub(crate) fn new(numbering: Numbering, runtime: Handle) -> Self {
        Self {
            numbering,
            runtime,
            notifier: OnceLock::new(),
            shards: std::array::from_fn(|_| Mutex::default()),
            parking: Notify::new(),
            abi: OnceLock::new(),
        }
    }

    pub(crate) fn connect(&self, notifier: Notifier) {
        self.notifier.get_or_init(|| notifier);
    }

    fn shard(&self, ino: Ino) -> MutexGuard<'_, FxHashMap<Ino, Cached>> {
        self.shards[ino.0 as usize % SHARDS].lock()
    }

    /// How long the kernel may keep these attributes. The reply must be sent before `described`
    /// is dropped.
    ///
    /// The kernel discards a reply that an invalidation has overtaken, yet carries on with the
    /// size that it had. So a new size is never cached at its first showing.
    pub(crate) fn attr_lifetime(&self, described: &Described, reply: AttrReply) -> Duration {
        let (ino, size) = (described.attr.ino, described.attr.size);
        let mut shard = self.shard(ino);
        let Some((lifetime, _)) = described.keep else {
            shard.entry(ino).and_modify(|cached| cached.last_size = Some(u64::MAX));
            return Duration::ZERO;
        };
        let cached = shard.entry(ino).or_default();
        let steady = cached.last_size.replace(size) == Some(size);
        cached.resident |= reply == AttrReply::Getattr;
        let safe = match reply {
            AttrReply::Getattr => self.abi.get() >= Some(&ORDERS_GETATTR),
            AttrReply::Lookup => cached.resident && self.abi.get() >= Some(&ORDERS_LOOKUP),
        };
        cached.attrs |= steady && safe;
        if steady && safe { lifetime } else { Duration::ZERO }
    }

    pub(crate) fn forgotten(&self, ino: Ino) {
        self.shard(ino).entry(ino).and_modify(|cached| cached.resident = false);
    }

    pub(crate) fn park(&self, ino: Ino, range: Range<u64>) -> Parked<'_> {
        let range = pages_touched(range);
        self.shard(ino).entry(ino).or_default().parked.push(range.clone());
        self.parking.notify_waiters();
        Parked { kernel: self, ino, range }
    }

    /// Notes pages that are about to be filled. The hold keeps them from being missed by a recall.
    pub(crate) fn filling(&self, ino: Ino, range: Range<u64>, hold: &Hold) {
        if range.is_empty() {
            return;
        }
        hold.filling_above(pages_touched(range.clone()));
        let mut shard = self.shard(ino);
        let Cached { pages, fills, .. } = shard.entry(ino).or_default();
        pages.insert(pages_touched(range));
        *fills += 1;
        if let (Some(first), Some(last), true) =
            (pages.first(), pages.last(), pages.len() > MAX_RANGES)
        {
            pages.insert(first.start..last.end);
        }
    }

    /// Notes a write that came through the page cache, which keeps the pages that it covers whole.
    ///
    /// Says whether it is the first under this lease. That one may have been copied into a page
    /// which was then revoked and filled again without it, so it must be treated as bypassing.
    pub(crate) fn writing_through(&self, ino: Ino, range: Range<u64>, hold: &Hold) -> bool {
        let first =
            !std::mem::replace(&mut self.shard(ino).entry(ino).or_default().written_through, true);
        let whole =
            range.start.next_multiple_of(page_bytes())..range.end / page_bytes() * page_bytes();
        self.filling(ino, whole, hold);
        first
    }

    fn notify(&self, ino: Ino, offset: i64, length: i64) {
        let result =
            self.notifier.get().map(|n| n.inval_inode(self.numbering.node(ino), offset, length));
        if let Some(Err(error)) = result {
            tracing::debug!(%ino, "cannot invalidate: {error}");
        }
    }

    /// Blocks while the directory is locked.
    pub(crate) fn drop_name(&self, dir: Ino, name: &std::ffi::OsStr) {
        if let Some(Err(error)) =
            self.notifier.get().map(|n| n.inval_entry(self.numbering.node(dir), name))
        {
            tracing::debug!(%dir, "cannot invalidate a name: {error}");
        }
    }

    /// Writes the dirty pages of these ranges back and drops them all, on a thread that can block.
    fn invalidate(
        self: &Arc<Self>,
        ino: Ino,
        ranges: Vec<Range<u64>>,
    ) -> tokio::task::JoinHandle<()> {
        let kernel = self.clone();
        self.runtime.spawn_blocking(move || {
            for range in ranges {
                let [start, end] =
                    [range.start, range.end].map(|at| at.min(i64::MAX as u64) as i64);
                kernel.notify(ino, start, end - start);
            }
        })
    }

    /// Drops the pages that a write which bypasses them overlaps. The caller must have no hold.
    pub(crate) async fn bypassing(self: &Arc<Self>, ino: Ino, range: Range<u64>) {
        let range = pages_touched(range);
        let clip = |pages: &Range<u64>| pages.start.max(range.start)..pages.end.min(range.end);
        let cached =
            |cached: &Cached| cached.pages.overlapping(&range).map(clip).collect::<Vec<_>>();
        let ranges = self.shard(ino).get(&ino).filter(|_| !range.is_empty()).map(cached);
        if let Some(ranges) = ranges.filter(|ranges| !ranges.is_empty()) {
            drop(self.invalidate(ino, ranges).await);
        }
    }

    async fn drop_pages(self: &Arc<Self>, ino: Ino) {
        while let Some(fills) = self.drop_unparked(ino).await {
            if let Some(cached) =
                self.shard(ino).get_mut(&ino).filter(|cached| cached.fills == fills)
            {
                cached.pages.clear();
            }
        }
    }

    /// Says how many fills that has covered, unless there were no pages.
    async fn drop_unparked(self: &Arc<Self>, ino: Ino) -> Option<u64> {
        loop {
            let mut parking = self.parking.notified();
            let (ranges, fills, parked) = {
                let shard = self.shard(ino);
                let cached = shard.get(&ino).filter(|cached| !cached.pages.is_empty())?;
                let mut pages = cached.pages.clone();
                cached.parked.iter().for_each(|range| pages.remove(range.clone()));
                (pages.into_iter().collect(), cached.fills, cached.parked.clone())
            };
            let another_parks = async {
                loop {
                    parking.await;
                    parking = self.parking.notified();
                    if self.shard(ino).get(&ino).is_some_and(|cached| cached.parked != parked) {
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
        self.notify(ino, -1, 0);
    }

    fn revoke(self: Arc<Self>, ino: Ino) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move {
            self.drop_pages(ino).await;
            let had_attrs = {
                let mut shard = self.shard(ino);
                let Some(Cached { attrs, pages, fills, parked, .. }) = shard.remove(&ino) else {
                    return;
                };
                if !pages.is_empty() || !parked.is_empty() {
                    shard.insert(ino, Cached { pages, fills, parked, ..Cached::default() });
                }
                attrs
            };
            if had_attrs {
                self.attr_changed(ino);
            }
        })
    }

    fn drop_settled_data(self: Arc<Self>, ino: Ino) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(async move { _ = self.drop_unparked(ino).await })
    }

    fn has_data(&self, ino: Ino) -> bool {
        self.shard(ino).get(&ino).is_some_and(|cached| !cached.pages.is_empty())
    }
}
