//! The cookies of directories that have lost many more names than they have.
//!
//! A deleted name stays in the store as a tombstone until a compaction drops it, and a scan steps
//! over each. A directory that is used as a queue would cost more to list with every item. So its
//! cookies are kept here, and its names are read one by one.

use std::collections::BTreeSet;
use std::ops::Bound;

use hashlink::LruCache;
use plait_proto::{Cookie, Ino};
use rustc_hash::FxBuildHasher;

/// Directories that one shard keeps count for.
const DIRECTORIES: usize = 16;
/// Cookies that one shard keeps. A larger directory has few tombstones for each of its names,
/// because compaction comes before they can outnumber them by much.
const COOKIES: usize = 8192;
/// Reading a name by its key costs about as much as stepping over this many tombstones.
const TOMBSTONES_PER_READ: u64 = 4;
/// So few tombstones cost less than the rest of a listing.
const FEW: u64 = 64;

#[derive(Default)]
struct Directory {
    removed: u64,
    cookies: Option<BTreeSet<Cookie>>,
}

/// Covers the directories of one shard, and hears of every change to their names.
pub(crate) struct Churn(LruCache<Ino, Directory, FxBuildHasher>);

impl Default for Churn {
    fn default() -> Self {
        Self(LruCache::with_hasher(DIRECTORIES, FxBuildHasher))
    }
}

impl Churn {
    pub(crate) fn added(&mut self, dir: Ino, cookie: Cookie) {
        if let Some(cookies) = self.0.peek_mut(&dir).and_then(|dir| dir.cookies.as_mut()) {
            cookies.insert(cookie);
            self.trim();
        }
    }

    pub(crate) fn removed(&mut self, dir: Ino, cookie: Cookie) {
        match self.0.get_mut(&dir) {
            Some(dir) => {
                dir.removed += 1;
                dir.cookies.iter_mut().for_each(|cookies| _ = cookies.remove(&cookie));
            }
            None => drop(self.0.insert(dir, Directory { removed: 1, cookies: None })),
        }
    }

    /// Whether the directory's cookies are not here, and should be.
    pub(crate) fn wants(&self, dir: Ino, entries: u64) -> bool {
        let is_worth = |dir: &Directory| dir.removed > FEW + TOMBSTONES_PER_READ * entries;
        entries <= COOKIES as u64
            && self.0.peek(&dir).is_some_and(|dir| dir.cookies.is_none() && is_worth(dir))
    }

    pub(crate) fn keep(&mut self, dir: Ino, cookies: BTreeSet<Cookie>) {
        if let Some(dir) = self.0.get_mut(&dir) {
            dir.cookies = Some(cookies);
            self.trim();
        }
    }

    /// `None` if the directory must be scanned.
    pub(crate) fn after(
        &mut self,
        dir: Ino,
        after: Cookie,
    ) -> Option<impl Iterator<Item = Cookie>> {
        let cookies = self.0.get(&dir)?.cookies.as_ref()?;
        Some(cookies.range((Bound::Excluded(after), Bound::Unbounded)).copied())
    }

    fn trim(&mut self) {
        let kept = |dir: &Directory| dir.cookies.as_ref().map_or(0, BTreeSet::len);
        while self.0.iter().map(|(_, dir)| kept(dir)).sum::<usize>() > COOKIES {
            self.0.remove_lru();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const DIR: Ino = Ino(7);

    fn listed(churn: &mut Churn, after: u64) -> Option<Vec<u64>> {
        Some(churn.after(DIR, Cookie(after))?.map(|cookie| cookie.0).collect())
    }

    #[test]
    fn cookies_are_kept_only_after_many_removals_and_follow_each_change() {
        let mut churn = Churn::default();
        (0..100).for_each(|n| churn.removed(DIR, Cookie(n)));
        assert!(churn.wants(DIR, 2) && !churn.wants(DIR, 50) && !churn.wants(Ino(8), 2));
        churn.keep(DIR, [Cookie(5), Cookie(9)].into());
        churn.added(DIR, Cookie(7));
        churn.removed(DIR, Cookie(9));
        assert_eq!([listed(&mut churn, 0), listed(&mut churn, 5)], [vec![5, 7], vec![7]].map(Some));
        (0..=COOKIES as u64).for_each(|n| churn.added(DIR, Cookie(n)));
        assert_eq!(listed(&mut churn, 0), None);
    }
}
