//! Directories that another node has moved, while this kernel remembers them at their old place.
//!
//! The kernel moves its entry when a lookup finds the directory elsewhere, but needs the rename
//! lock for that. So a lookup made by, or during, a rename would fail with `ESTALE`. Dropping the
//! old entry first avoids that, unless something here is using it.

mod overtaken;

use std::sync::Arc;
use std::time::Duration;

use hashlink::LruCache;
use parking_lot::Mutex;
use plait_proto::Ino;
use plait_proto::change::{Place, Rename, RenameMode};
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use self::overtaken::LastLookups;
use crate::Fs;

/// About 20 MiB.
const MAX_REMEMBERED: usize = 1 << 16;
/// Dropping an entry needs its parent's lock, which the rename itself may hold. It then fails
/// once, lets go, and is tried again by the kernel.
const PATIENCE: Duration = Duration::from_millis(100);
/// Each takes a thread for as long as a directory stays locked.
const MAX_DROPPING: usize = 16;

struct Places {
    of: LruCache<Ino, Place>,
    at: FxHashMap<Place, Ino>,
}

impl Places {
    fn vacate(&mut self, place: &Place) -> Option<Ino> {
        self.at.remove(place).inspect(|ino| drop(self.of.remove(ino)))
    }

    fn forget(&mut self, ino: Ino) -> Option<Place> {
        self.of.remove(&ino).inspect(|place| _ = self.at.remove(place))
    }

    /// Returns where it was before.
    fn put(&mut self, ino: Ino, place: &Place) -> Option<Place> {
        if self.of.get(&ino) == Some(place) {
            return None;
        }
        let old = self.forget(ino);
        self.vacate(place);
        if self.of.len() >= MAX_REMEMBERED {
            self.of.remove_lru().map(|(_, oldest)| self.at.remove(&oldest));
        }
        self.of.insert(ino, place.clone());
        self.at.insert(place.clone(), ino);
        old
    }
}

/// Where the kernel was last told that each directory is.
pub(crate) struct Moves {
    places: Mutex<Places>,
    dropping: watch::Sender<usize>,
    pub last_lookups: LastLookups,
}

impl Moves {
    pub(crate) fn new() -> Self {
        let places = Places { of: LruCache::new_unbounded(), at: FxHashMap::default() };
        Self {
            places: Mutex::new(places),
            dropping: watch::Sender::new(0),
            last_lookups: LastLookups::new(),
        }
    }

    /// The directory that the kernel believes to be at `place`.
    pub(crate) fn directory_at(&self, place: &Place) -> Option<Ino> {
        self.places.lock().at.get(place).copied()
    }

    pub(crate) fn forgotten(&self, ino: Ino) {
        self.places.lock().forget(ino);
    }

    pub(crate) fn renamed(&self, Rename { from, to, mode, .. }: &Rename) {
        let mut places = self.places.lock();
        let (moved, displaced) = (places.vacate(from), places.vacate(to));
        moved.map(|ino| places.put(ino, to));
        displaced.filter(|_| *mode == RenameMode::Exchange).map(|ino| places.put(ino, from));
    }
}

impl Fs {
    /// Called before the kernel is told that the directory `ino` is at `place`.
    pub(crate) async fn showing_directory(self: &Arc<Self>, ino: Ino, place: &Place) {
        let dropping = &self.moves.dropping;
        // The kernel forgets the inode along with its old entry, which must not erase the new place.
        self.kernel.residents.give(ino);
        let old = self.moves.places.lock().put(ino, place);
        if let Some(old) =
            old.filter(|old| old.dir != place.dir && *dropping.borrow() < MAX_DROPPING)
        {
            dropping.send_modify(|count| *count += 1);
            let fs = self.clone();
            tokio::task::spawn_blocking(move || {
                fs.kernel.drop_name(old.dir, &old.name);
                fs.moves.dropping.send_modify(|count| *count -= 1);
            });
        }
        if *dropping.borrow() > 0 {
            drop(
                tokio::time::timeout(PATIENCE, dropping.subscribe().wait_for(|count| *count == 0))
                    .await,
            );
        }
        self.kernel.residents.forget(ino, 1);
    }
}
