//! The size that each reply with attributes gives the kernel.

use std::sync::Arc;

use plait_client::Described;
use plait_proto::{Attr, FsResult, Ino};

use super::bounds::Bounds;
use super::table::{File, Watch};
use super::{FAR, Sizes};
use crate::caller::Caller;

/// How attributes reach the kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Route {
    /// `stat` shows them, even if the kernel does not keep them.
    Getattr { thread: u32 },
    /// They come with a name, from a thread's lookup or listing.
    Lookup { thread: u32 },
    /// They answer the lookup of a [probe](super::probe).
    Probe,
    /// As `Probe`, but they must clear no page. See [`identity`](super::identity).
    IdentityProbe,
    /// They come with a name that was just made, and nothing can overtake them.
    Create,
    /// They answer a change under the inode's lock, and nothing can overtake them.
    Setattr,
    /// As `Setattr`, with a new name.
    Link,
}

/// What a reply tells the kernel of a file's size.
pub(crate) struct Shown {
    pub size: u64,
    /// Whether the kernel may keep the attributes.
    pub is_lasting: bool,
}

/// A reply with another size than the kernel's makes it clear the last page past that size, once it
/// gets that page's lock. By then the page may have been filled from a longer file.
fn could_clear_data(file: &File, attr: &Attr) -> bool {
    file.bounds.as_ref().is_some_and(|own| own.now() != (attr.size..=attr.size))
}

/// Whether the kernel must be kept from taking the attributes of an open file.
fn must_be_dropped(file: &File, attr: &Attr, route: Route) -> bool {
    let Some(watch) = &file.watch else { return false };
    // The reply would change the size in the writer's place.
    let lags = watch.lags;
    match route {
        Route::Getattr { .. } => {
            !watch.shows_real_size() || lags || (watch.is_paged && could_clear_data(file, attr))
        }
        Route::Lookup { .. } => watch.shows_real_size() && (lags || could_clear_data(file, attr)),
        Route::IdentityProbe => {
            let would_change =
                |own: &Bounds| own.floor() != own.ceiling() || attr.size < own.floor();
            lags || (watch.is_paged && file.bounds.as_ref().is_none_or(would_change))
        }
        _ => false,
    }
}

impl Sizes {
    /// Comes before every reply with a file's attributes, once the kernel's lookups are counted.
    pub(crate) fn show(&self, attr: &Attr, route: Route) -> Shown {
        let (ino, mut size) = (attr.ino, attr.shown_size());
        if attr.file().is_none() {
            return Shown { size, is_lasting: true };
        }
        let is_new = !matches!(route, Route::Getattr { .. }) && self.kernel.residents.is_new(ino);
        let mut shard = self.files.lock(ino.0);
        let file = shard.entry(ino).or_default();
        let mut is_lasting = true;
        if let (Some(watch), Route::Lookup { thread }) = (&mut file.watch, route) {
            watch.has_returned(thread);
        }
        if must_be_dropped(file, attr, route) {
            drop(shard);
            self.kernel.overtake_replies(ino);
            return Shown { size, is_lasting: false };
        }
        file.watch.iter_mut().for_each(|watch| watch.offered(attr));
        match (file.watch.as_deref_mut(), route) {
            (Some(watch), _) if !watch.shows_real_size() => (size, is_lasting) = (FAR, false),
            (Some(watch), Route::Create) => size = size.max(watch.announced()),
            // A greater size may count a write whose pages have yet to be dropped.
            (_, Route::Probe | Route::IdentityProbe) => {
                size = size.min(file.bounds.as_ref().map_or(size, Bounds::ceiling))
            }
            _ => {}
        }
        match (&mut file.bounds, route) {
            (_, Route::Setattr | Route::Link) => {
                file.bounds = Some(Bounds::exactly(size));
                file.write_failed = false;
            }
            (Some(bounds), _) => bounds.offered(size),
            (None, _) if is_new => file.bounds = Some(Bounds::exactly(size)),
            (None, _) => file.bounds = Some(Bounds::unknown()),
        }
        Shown { size, is_lasting }
    }

    pub(crate) fn forgotten(&self, ino: Ino) {
        let mut shard = self.files.lock(ino.0);
        // An open file is in the kernel again, or is about to be.
        let is_closed = shard.get(&ino).is_some_and(|file| file.watch.is_none());
        if is_closed && !self.kernel.residents.has(ino) {
            shard.remove(&ino);
        }
    }

    /// Whether the attributes count a write whose pages the kernel still has as they were before.
    /// If it took their size, it would show the end of the old last page as data.
    pub(crate) fn outruns_pages(&self, attr: &Attr) -> bool {
        attr.file().is_some()
            && self.with_bounds(attr.ino, |bounds| attr.size > bounds.ceiling()) == Some(true)
            && self.kernel.has_pages(attr.ino)
    }

    /// Drops the pages that `found` [outruns](Self::outruns_pages).
    pub(crate) async fn catch_up(&self, mut found: Described) -> Described {
        if self.outruns_pages(&found.attr) {
            let Attr { ino, size, .. } = found.attr;
            let end = self.with_bounds(ino, |bounds| bounds.floor()).unwrap_or(0);
            found.keep = None;
            Box::pin(self.kernel.bypassing(ino, end.min(size)..size)).await;
        }
        found
    }

    pub(super) async fn current(&self, ino: Ino) -> FsResult<Described> {
        Ok(self.catch_up(self.client.getattr(ino).await?).await)
    }

    /// The answer to a GETATTR that names no open file: for `stat`, or for a check of permissions.
    /// A program may map or send all that `stat` has shown, even if the kernel drops the reply.
    pub(crate) async fn describe(self: &Arc<Self>, ino: Ino) -> FsResult<Described> {
        let mut found = self.refresh(ino).await?;
        // A lease that caches shows that the writers have gone.
        let must_watch = |watch: &mut Watch| {
            !watch.shows_real_size() && (found.keep.is_some() || !watch.has_identity(&found.attr))
        };
        if self.with_watch(ino, must_watch) == Some(true) {
            drop(found);
            found = Box::pin(self.make_exact(ino)).await?;
        }
        if !self.kernel.residents.may_lack(&found.attr) {
            return Ok(found);
        }
        drop(found);
        Box::pin(async {
            self.give_identity(ino).await;
            self.refresh(ino).await
        })
        .await
    }

    /// Brings up to date the attributes for a reply that nothing can overtake. Until that has
    /// arrived, announcements wait. `new_size` is that of a truncate.
    pub(crate) async fn overriding(
        self: &Arc<Self>,
        Caller { pid: thread, request, .. }: Caller,
        new_size: Option<u64>,
        attr: Attr,
    ) -> FsResult<Attr> {
        let ino = attr.ino;
        let pin = self.pin(ino);
        if pin.is_some() && self.is_far(ino) {
            self.resume(ino).await?;
        }
        let _turn = self.turn(ino).await;
        self.with(ino, |file| {
            file.overriding.send(thread);
            file.watch.as_deref_mut().map(|watch| watch.overriding(request))
        });
        if pin.is_none() {
            if !self.kernel.residents.is_in_doubt(ino) {
                return Ok(attr);
            }
            // The kernel may have been given a later mode, which this reply must not undo.
            let latest = Box::pin(self.client.getattr(ino)).await;
            return Ok(latest.map_or(attr, |found| found.attr));
        }
        let attr = self.client.getattr(ino).await?.attr;
        self.with_watch(ino, |watch| watch.overriding_size = attr.size);
        if new_size == Some(attr.size) {
            // The kernel must clear what was stored past the old end.
            self.truncating(ino, thread, attr.size);
            return Ok(attr);
        }
        // It clears just the same if the reply lowers its size for another node's truncate.
        if self.with_bounds(ino, |bounds| bounds.ceiling() > attr.size) == Some(true) {
            self.truncating(ino, thread, attr.size);
        }
        // A reply that raised the size itself would clear the cached bytes past the old one. The
        // file's first page may be filled while the reply is on its way.
        if self.with_bounds(ino, |bounds| bounds.floor() < attr.size) == Some(true) {
            self.raise(ino, attr.size).await;
        }
        Ok(attr)
    }
}
