//! Reading directories, a page at a time. A page brings its entries' attributes into the cache.

use std::sync::Arc;

use parking_lot::Mutex;
use plait_proto::mds::{List, Listing};
use plait_proto::{Cookie, FsError, FsResult, Ino, Kind, Name};

use crate::Client;
use crate::names::Listed;

const PAGE_ENTRIES: usize = 1024;
/// A cached page is fetched again if more than this many of its inodes, and more than an eighth,
/// have no lease: one request now is cheaper than one for each `stat` that follows.
const UNLEASED_TOLERATED: usize = 8;

pub struct DirEntry<'a> {
    pub cookie: Cookie,
    pub name: &'a [u8],
    pub ino: Ino,
    pub kind: Kind,
}

struct Page {
    after: Cookie,
    entries: Vec<Listed<Name>>,
    complete: bool,
}

impl Page {
    fn covers(&self, after: Cookie) -> bool {
        let more = self.entries.last().is_some_and(|last| after < last.0);
        self.after <= after && (self.complete || more)
    }
}

/// An open directory. As POSIX allows, it may miss changes made since it was opened or rewound.
pub struct Dir {
    ino: Ino,
    page: Mutex<Option<Arc<Page>>>,
}

impl Dir {
    pub fn new(ino: Ino) -> Self {
        Self { ino, page: Mutex::new(None) }
    }
}

/// Some of a directory's entries; none only at its end.
pub struct Entries {
    page: Arc<Page>,
    after: Cookie,
    /// The inodes of `.` and `..`.
    dots: [Ino; 2],
}

impl Entries {
    pub fn entries(&self) -> impl Iterator<Item = DirEntry<'_>> {
        let dots = [(Cookie::DOT, &b"."[..]), (Cookie::DOT_DOT, b"..")].into_iter().zip(self.dots);
        let dots =
            dots.map(|((cookie, name), ino)| DirEntry { cookie, name, ino, kind: Kind::Directory });
        let all = &self.page.entries;
        let names = all[all.partition_point(|entry| entry.0 <= self.after)..].iter();
        let names = names.map(|&(cookie, ref name, ino, kind)| DirEntry {
            cookie,
            name: name.as_bytes(),
            ino,
            kind,
        });
        dots.filter(|dot| dot.cookie > self.after).chain(names)
    }
}

impl Client {
    pub async fn readdir(&self, dir: &Dir, after: Cookie) -> FsResult<Entries> {
        // A kept page never covers the start, so a rewind sees the directory afresh.
        let kept = dir.page.lock().clone().filter(|page| page.covers(after));
        let names_after = after.max(Cookie::DOT_DOT);
        let page = match kept.or_else(|| self.cached_page(dir.ino, names_after).map(Arc::new)) {
            Some(page) => page,
            None => Arc::new(self.fetch_page(dir.ino, names_after).await?),
        };
        *dir.page.lock() = Some(page.clone());
        let mut dots = [dir.ino; 2];
        if after < Cookie::DOT_DOT {
            dots[1] = self.identity(dir.ino).await?.dir().ok_or(FsError::NotDirectory)?.parent;
            if let Some(node) = self.table.find(dir.ino) {
                self.accessed(dir.ino, &mut node.state.lock());
            }
        }
        Ok(Entries { page, after, dots })
    }

    fn cached_page(&self, ino: Ino, after: Cookie) -> Option<Page> {
        self.session.trust()?;
        let node = self.table.find(ino)?;
        let page = {
            let state = node.state.lock();
            state.live_lease().filter(|_| state.changing.is_empty())?;
            let (mut names, listed_to_end) = state.names.list(after)?;
            let owned =
                |(cookie, name, ino, kind): (_, &Name, _, _)| (cookie, name.clone(), ino, kind);
            let entries = names.by_ref().take(PAGE_ENTRIES).map(owned).collect();
            Page { after, entries, complete: listed_to_end && names.next().is_none() }
        };
        let leased =
            |ino| self.table.peek(ino).is_some_and(|node| node.state.lock().lease.is_some());
        let unleased = page.entries.iter().filter(|entry| !leased(entry.2)).count();
        let warm = unleased <= UNLEASED_TOLERATED.max(page.entries.len() / 8);
        (warm && page.covers(after)).then_some(page)
    }

    async fn fetch_page(&self, dir: Ino, after: Cookie) -> FsResult<Page> {
        let answer = self.ask(&List { dir, after }).await?;
        let Listing { dir, children, complete } = answer.reply;
        let mut entries = Vec::with_capacity(children.len());
        for (name, child) in children {
            self.absorb(&child, answer.origin, false, |_, _, _| ());
            entries.push((name.cookie(self.fs), name, child.attr.ino, child.attr.kind()));
        }
        self.absorb(&dir, answer.origin, false, |_, state, _| {
            if state.names_hold(dir.stamp) {
                for (cookie, name, ino, kind) in &entries {
                    state.names.set(*cookie, name, Some((*ino, *kind)));
                }
                let last = entries.last().map_or(after, |last| last.0);
                state.names.mark_listed(after, if complete { Cookie::END } else { last });
            }
        });
        Ok(Page { after, entries, complete })
    }
}
