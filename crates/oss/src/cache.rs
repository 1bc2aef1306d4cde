//! The objects of a target that are in memory. There is never more than one state for an object.

use std::hash::BuildHasher;
use std::sync::Arc;
use std::time::Duration;

use hashlink::LinkedHashMap;
use parking_lot::{Mutex, MutexGuard};
use plait_proto::{FsError, FsResult, ObjectId};
use rustc_hash::FxBuildHasher;
use tokio::sync::RwLock;
use tokio::time::Instant;

use crate::object::{Memo, Object};

const MAX_SHARDS: usize = 64;
const MIN_OBJECTS_PER_SHARD: usize = 64;
/// How long a hidden length stays hidden at least: longer than its writer can be silent and not
/// be evicted, with the default term.
const HIDDEN_LIFE: Duration = Duration::from_secs(30);
/// About 100 bytes each. A shard takes 500 new objects a second before this holds it back.
const MAX_MEMOS_PER_SHARD: usize = 16_384;

/// Whoever holds one, or a guard of its lock, keeps the object in the cache.
pub(crate) type Handle = Arc<RwLock<Object>>;

pub(crate) struct Cache {
    shards: Box<[Mutex<Shard>]>,
    shard_capacity: usize,
}

#[derive(Default)]
struct Shard {
    /// Least recently used first.
    objects: LinkedHashMap<ObjectId, Handle, FxBuildHasher>,
    /// What must outlive the descriptor of an object with a hidden length. Oldest first.
    memos: LinkedHashMap<ObjectId, Memo, FxBuildHasher>,
}

impl Cache {
    /// Holds at most `capacity` objects, each with one descriptor.
    pub(crate) fn new(capacity: usize) -> Self {
        let shards = (capacity / MIN_OBJECTS_PER_SHARD).clamp(1, MAX_SHARDS);
        Self {
            shards: (0..shards).map(|_| Mutex::default()).collect(),
            shard_capacity: (capacity / shards).max(1),
        }
    }

    fn shard(&self, id: ObjectId) -> MutexGuard<'_, Shard> {
        // The maps use the lowest and highest bits of the same hash.
        self.shards[(FxBuildHasher.hash_one(id) >> 32) as usize % self.shards.len()].lock()
    }

    /// The object, and the one that made room for it, which the caller closes where it may block.
    /// Fails with `Busy` if all that could make room are in use.
    pub(crate) fn get(
        &self,
        id: ObjectId,
        now: impl FnOnce() -> Instant,
    ) -> FsResult<(Handle, Option<Handle>)> {
        let mut shard = self.shard(id);
        if let Some(object) = shard.objects.to_back(&id) {
            return Ok((object.clone(), None));
        }
        let evicted = match shard.objects.len() < self.shard_capacity {
            true => None,
            false => Some(shard.evict(now()).ok_or(FsError::Busy)?),
        };
        let object = Arc::new(RwLock::new(Object::new(id, shard.memos.remove(&id))));
        shard.objects.insert(id, object.clone());
        Ok((object, evicted))
    }

    /// Drops the state of a destroyed object, unless someone is using it.
    pub(crate) fn forget(&self, id: ObjectId) {
        let mut shard = self.shard(id);
        let gone = |object: &Handle| {
            Arc::strong_count(object) == 1 && object.try_read().is_ok_and(|o| o.is_missing())
        };
        if shard.objects.get(&id).is_some_and(gone) {
            shard.objects.remove(&id);
        }
    }
}

impl Shard {
    fn evict(&mut self, now: Instant) -> Option<Handle> {
        let young = |memo: &Memo| now.saturating_duration_since(memo.hidden_at) < HIDDEN_LIFE;
        while self.memos.front().is_some_and(|(_, memo)| !young(memo)) {
            self.memos.pop_front();
        }
        let room_for_memo = self.memos.len() < MAX_MEMOS_PER_SHARD;
        // Handles are cloned only under the shard's lock, or from another handle, so an object
        // that is unused now stays unused.
        let mut unused = self.objects.iter().filter(|(_, object)| Arc::strong_count(object) == 1);
        let (id, memo) = unused.find_map(|(id, object)| {
            let memo = object.try_read().ok()?.memo().filter(young);
            (memo.is_none() || room_for_memo).then_some((*id, memo))
        })?;
        self.memos.extend(memo.map(|memo| (id, memo)));
        self.objects.remove(&id)
    }
}

#[cfg(test)]
mod tests {
    use plait_proto::oss::Extent;
    use plait_proto::{Generation, Ino, StripeId};

    use super::*;
    use crate::disk::Store;
    use crate::object::Edit;

    fn id(ino: u64) -> ObjectId {
        let stripe = StripeId { component: 0, index: 0 };
        ObjectId { ino: Ino(ino), generation: Generation(1), stripe }
    }

    #[test]
    fn an_object_in_use_keeps_its_one_state() {
        let cache = Cache::new(2);
        let get = |ino| cache.get(id(ino), Instant::now).map(|(object, _)| object);
        let held = get(1).unwrap();
        (2..50).for_each(|ino| drop(get(ino).unwrap()));
        assert!(Arc::ptr_eq(&held, &get(1).unwrap()));
        let _guard = get(2).unwrap().try_read_owned().unwrap();
        assert_eq!(get(3).err(), Some(FsError::Busy));
    }

    #[test]
    fn a_hidden_length_outlives_its_descriptor_for_a_while() {
        let dir = tempfile::tempdir().unwrap();
        crate::format(dir.path(), None).unwrap();
        let (store, _) = Store::open(dir.path()).unwrap();
        let cache = Cache::new(1);
        let load = |ino, now| {
            let object = cache.get(id(ino), || now).unwrap().0.try_write_owned().unwrap();
            object.load(&store).unwrap();
            object
        };
        let start = Instant::now();
        for (offset, hidden) in [(0, false), (10, true)] {
            let extents = &[Extent { offset, length: 2 }];
            load(1, start)
                .edit(&store, &Edit::Write { extents, data: b"ab", hidden }, None)
                .unwrap();
        }
        let lengths_at = |now| {
            drop(load(2, now));
            let stat = load(1, now).stat().unwrap();
            (stat.visible_length, stat.length)
        };
        assert_eq!(lengths_at(start), (2, 12));
        assert_eq!(lengths_at(start + HIDDEN_LIFE / 2), (2, 12));
        assert_eq!(lengths_at(Instant::now() + HIDDEN_LIFE), (12, 12));
    }
}
