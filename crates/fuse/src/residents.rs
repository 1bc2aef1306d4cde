//! Which inodes the kernel has, or is about to get: its own count of lookups, kept on our side.

use std::collections::hash_map::Entry;

use plait_host::Sharded;
use plait_proto::Ino;
use rustc_hash::FxHashMap;

/// Bounded by the kernel's inode cache, which takes forty times as much for each.
#[derive(Default)]
pub(crate) struct Residents(Sharded<FxHashMap<Ino, u64>>);

impl Residents {
    /// Comes before every reply that names an inode to the kernel.
    pub(crate) fn give(&self, ino: Ino) {
        *self.0.lock(ino.0).entry(ino).or_default() += 1;
    }

    /// Says whether that was the last of it.
    pub(crate) fn forget(&self, ino: Ino, lookups: u64) -> bool {
        let mut shard = self.0.lock(ino.0);
        let Entry::Occupied(mut count) = shard.entry(ino) else { return true };
        *count.get_mut() = count.get().saturating_sub(lookups);
        let gone = *count.get() == 0;
        if gone {
            count.remove();
        }
        gone
    }

    /// Whether the only reply that names the inode is the one that is about to be sent.
    pub(crate) fn is_new(&self, ino: Ino) -> bool {
        self.0.lock(ino.0).get(&ino) == Some(&1)
    }

    pub(crate) fn has(&self, ino: Ino) -> bool {
        self.0.lock(ino.0).contains_key(&ino)
    }
}
