//! The objects of a target that are in memory. There is never more than one state for an object.

use std::hash::BuildHasher;
use std::sync::Arc;

use hashlink::LinkedHashMap;
use parking_lot::{Mutex, MutexGuard};
use plait_proto::{FsError, FsResult, ObjectId};
use rustc_hash::FxBuildHasher;
use tokio::sync::RwLock;

use crate::object::Object;

const MAX_SHARDS: usize = 64;
const MIN_OBJECTS_PER_SHARD: usize = 64;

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
    pub(crate) fn get(&self, id: ObjectId) -> FsResult<(Handle, Option<Handle>)> {
        let mut shard = self.shard(id);
        if let Some(object) = shard.objects.to_back(&id) {
            return Ok((object.clone(), None));
        }
        let evicted = match shard.objects.len() < self.shard_capacity {
            true => None,
            false => Some(shard.evict().ok_or(FsError::Busy)?),
        };
        let object = Arc::new(RwLock::new(Object::new(id)));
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
    fn evict(&mut self) -> Option<Handle> {
        // Handles are cloned only under the shard's lock, or from another handle, so an object
        // that is unused now stays unused.
        let id = *self.objects.iter().find(|(_, object)| Arc::strong_count(object) == 1)?.0;
        self.objects.remove(&id)
    }
}

#[cfg(test)]
mod tests {
    use plait_proto::oss::Extent;
    use plait_proto::oss::WriteMode::{Hidden, Shared};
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
        let get = |ino| cache.get(id(ino)).map(|(object, _)| object);
        let held = get(1).unwrap();
        (2..50).for_each(|ino| drop(get(ino).unwrap()));
        assert!(Arc::ptr_eq(&held, &get(1).unwrap()));
        let _guard = get(2).unwrap().try_read_owned().unwrap();
        assert_eq!(get(3).err(), Some(FsError::Busy));
    }

    #[test]
    fn a_hidden_length_outlives_its_descriptor() {
        let dir = tempfile::tempdir().unwrap();
        crate::format(dir.path(), None).unwrap();
        let (store, _) = Store::open(dir.path(), false).unwrap();
        let cache = Cache::new(1);
        let load = |ino| {
            let object = cache.get(id(ino)).unwrap().0.try_write_owned().unwrap();
            object.load(&store).unwrap();
            object
        };
        for (offset, mode, lengths) in
            [(0, Shared, (2, 2)), (10, Hidden, (2, 12)), (12, Shared, (14, 14))]
        {
            let extents = &[Extent { offset, length: 2 }];
            load(1).edit(&store, &Edit::Write { extents, data: b"ab", mode }, None).unwrap();
            drop(load(2));
            let stat = load(1).stat().unwrap();
            assert_eq!((stat.visible_length, stat.length), lengths);
        }
    }
}
