//! Tells a purge that a directory on the way to its files has been renamed, so that it need not
//! keep that way locked.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::Mutex;
use plait_proto::Ino;
use rustc_hash::{FxHashMap, FxHashSet};

#[derive(Default)]
struct Entered {
    parents: FxHashMap<Ino, Ino>,
    renamed: FxHashSet<Ino>,
}

/// The directories that one purge has gone through.
#[derive(Default)]
pub(super) struct Watch(Mutex<Entered>);

impl Watch {
    pub(super) fn entered(&self, dir: Ino, parent: Ino) {
        self.0.lock().parents.insert(dir, parent);
    }

    /// Whether `dir`, or one above it, has been renamed since it was entered.
    pub(super) fn has_moved(&self, dir: Ino) -> bool {
        let Entered { parents, renamed } = &*self.0.lock();
        let above = std::iter::successors(Some(dir), |dir| parents.get(dir).copied());
        !renamed.is_empty() && above.take(parents.len()).any(|dir| renamed.contains(&dir))
    }
}

/// The purges under way.
#[derive(Default)]
pub(crate) struct Purges {
    watches: Mutex<Vec<Arc<Watch>>>,
    /// The length of `watches`, so that a rename takes no lock while there are none.
    count: AtomicUsize,
    /// See [`misdated`](super::misdated).
    pub(super) next_to_prune: Mutex<Ino>,
}

impl Purges {
    pub(crate) fn are_under_way(&self) -> bool {
        self.count.load(SeqCst) > 0
    }

    /// The caller holds the locks of `inos` until their rename is in the store.
    pub(crate) fn renaming(&self, inos: &[Ino]) {
        if !self.are_under_way() {
            return;
        }
        for watch in self.watches.lock().iter() {
            let Entered { parents, renamed } = &mut *watch.0.lock();
            renamed.extend(inos.iter().filter(|ino| parents.contains_key(ino)));
        }
    }

    pub(super) fn begin(&self) -> Purging<'_> {
        let watch = Arc::<Watch>::default();
        self.watches.lock().push(watch.clone());
        self.count.fetch_add(1, SeqCst);
        Purging { purges: self, watch }
    }
}

/// A purge, which ends when this is dropped.
pub(super) struct Purging<'a> {
    purges: &'a Purges,
    watch: Arc<Watch>,
}

impl Purging<'_> {
    pub(super) fn watch(&self) -> &Watch {
        &self.watch
    }
}

impl Drop for Purging<'_> {
    fn drop(&mut self) {
        self.purges.count.fetch_sub(1, SeqCst);
        self.purges.watches.lock().retain(|watch| !Arc::ptr_eq(watch, &self.watch));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_rename_moves_all_below_it_and_nothing_else() {
        let purges = Purges::default();
        let purging = purges.begin();
        for (dir, parent) in [(2, 1), (3, 2), (4, 3), (5, 1)] {
            purging.watch().entered(Ino(dir), Ino(parent));
        }
        purges.renaming(&[Ino(2), Ino(9)]);
        let moved = [1, 2, 4, 5].map(|dir| purging.watch().has_moved(Ino(dir)));
        assert_eq!(moved, [false, true, true, false]);
        drop(purging);
        assert!(!purges.are_under_way() && purges.watches.lock().is_empty());
    }
}
