//! What the MDS keeps in memory about inodes, split by inode number, and the order of its locks.
//!
//! A thread waits for a shard only if it holds none that comes later, so no two wait for each other.

use std::sync::Arc;

use crossbeam_utils::CachePadded;
use hashlink::LruCache;
use parking_lot::{Mutex, MutexGuard};
use plait_proto::{FileBody, Ino};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use crate::churn::Churn;
use crate::leases::{Action, Budget, Leases, LeasesOf};
use crate::moves::Block;
use crate::records::Inode;
use crate::series::Allotment;

/// Several for each core of a large server, since a change holds two or more.
const SHARDS: usize = 512;
/// Directories that can be filled at once, and keep their files' numbers together.
const ALLOTMENTS: usize = 1 << 16;
/// Inodes that background work holds at once and changes in one batch.
pub(crate) const ROUND: usize = 64;

/// An inode's lock also covers its records in the store, and a directory's covers its names.
pub(crate) struct Shard {
    pub cache: LruCache<Ino, Inode, FxBuildHasher>,
    pub leases: Leases,
    /// Files with a job under way. Nothing else may touch their data or lease them.
    pub busy: FxHashSet<Ino>,
    /// Files whose promotion is not on disk yet, as they were before it. Replies show them so, or
    /// a client could write to objects that a power loss then disowns.
    pub unpublished: FxHashMap<Ino, FileBody>,
    /// Files whose writers wait for a move.
    pub blocked: FxHashMap<Ino, Block>,
    /// Where in the store a file last entered the phase `Writing`.
    pub last_unsettling: u64,
    /// Counts Exclusive leases asked for and granted, under any of which a file may have shrunk.
    pub exclusive_grants: u64,
    pub churn: Churn,
    allotments: LruCache<Ino, Allotment, FxBuildHasher>,
}

impl Shard {
    pub(crate) fn allotment(&mut self, dir: Ino) -> &mut Allotment {
        if !self.allotments.contains_key(&dir) {
            self.allotments.insert(dir, Allotment::default());
        }
        self.allotments.get_mut(&dir).expect("it is there now")
    }
}

pub(crate) struct Shards(Box<[CachePadded<Mutex<Shard>>]>);

impl Shards {
    pub(crate) fn new(cached_inodes: usize, budget: &Arc<Budget>, position: u64) -> Self {
        let shard = || Shard {
            cache: LruCache::with_hasher((cached_inodes / SHARDS).max(1), FxBuildHasher),
            leases: Leases::new(budget.clone()),
            busy: FxHashSet::default(),
            unpublished: FxHashMap::default(),
            blocked: FxHashMap::default(),
            last_unsettling: position,
            exclusive_grants: 0,
            churn: Churn::default(),
            allotments: LruCache::with_hasher(ALLOTMENTS / SHARDS, FxBuildHasher),
        };
        Self((0..SHARDS).map(|_| Mutex::new(shard()).into()).collect())
    }
}

fn index(ino: Ino) -> usize {
    // The directories of a regular tree are numbered in steps, which this spreads.
    (ino.0.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - SHARDS.ilog2())) as usize
}

/// The inode's shard is taken, and waiting for it could close a circle.
pub(crate) struct OutOfOrder(Ino);

/// The shards that one thread has locked.
pub(crate) struct Held<'a> {
    all: &'a Shards,
    /// Sorted.
    guards: Vec<(usize, MutexGuard<'a, Shard>)>,
    /// No other thread can have a shard, so any order will do.
    alone: bool,
    /// What the leases of the shards released so far have asked for.
    pub actions: Vec<Action>,
}

impl<'a> Held<'a> {
    pub(crate) fn none(all: &'a Shards, alone: bool) -> Self {
        Self { all, guards: Vec::new(), alone, actions: Vec::new() }
    }

    fn find(&self, index: usize) -> Result<usize, usize> {
        self.guards.binary_search_by_key(&index, |(held, _)| *held)
    }

    /// Locks it if it is the first. Any other must have been [reached](Self::reach) or
    /// [held](Self::hold).
    pub(crate) fn of(&mut self, ino: Ino) -> &mut Shard {
        let index = index(ino);
        let at = self.find(index).unwrap_or_else(|at| {
            debug_assert!(self.alone || self.guards.is_empty(), "inode {ino} was not reached");
            self.guards.insert(at, (index, self.all.0[index].lock()));
            at
        });
        &mut self.guards[at].1
    }

    /// Adds a shard to those held.
    pub(crate) fn reach(&mut self, ino: Ino) -> Result<(), OutOfOrder> {
        let index = index(ino);
        let Err(at) = self.find(index) else { return Ok(()) };
        let shard = &self.all.0[index];
        let guard = match self.alone || at == self.guards.len() {
            true => Some(shard.lock()),
            // The simulation has one thread, and would never see a request start over.
            false if plait_host::is_simulated() => None,
            false => shard.try_lock(),
        };
        self.guards.insert(at, (index, guard.ok_or(OutOfOrder(ino))?));
        Ok(())
    }

    /// Lets go of all, then takes them again with the one that was missed.
    pub(crate) fn retake(&mut self, OutOfOrder(ino): OutOfOrder) {
        self.take(self.guards.iter().map(|(held, _)| *held).chain([index(ino)]).collect());
    }

    /// Lets go of all, then takes those of `inos`.
    pub(crate) fn hold(&mut self, inos: impl IntoIterator<Item = Ino>) {
        self.take(inos.into_iter().map(index).collect());
    }

    fn take(&mut self, mut indexes: Vec<usize>) {
        self.release();
        indexes.sort_unstable();
        indexes.dedup();
        let all = self.all;
        self.guards.extend(indexes.into_iter().map(|index| (index, all.0[index].lock())));
    }

    pub(crate) fn release(&mut self) {
        while let Some((_, mut shard)) = self.guards.pop() {
            self.actions.extend(shard.leases.take_actions());
        }
    }
}

impl LeasesOf for Held<'_> {
    fn leases(&mut self, ino: Ino) -> &mut Leases {
        &mut self.of(ino).leases
    }
}
