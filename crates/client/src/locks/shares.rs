//! Divides something that a mount has only so much of among its users.

use rustc_hash::FxHashMap;

/// What a user can have however much the others hold, until the pool is overdrawn by half.
const ASSURED: usize = 64;

/// A user may hold as much as is still free. So one user gets half of the pool, and the next
/// half of the rest.
pub(super) struct Shares {
    pool: usize,
    total: usize,
    by_user: FxHashMap<u32, usize>,
}

impl Shares {
    pub(super) fn new(pool: usize) -> Self {
        Self { pool, total: 0, by_user: FxHashMap::default() }
    }

    pub(super) fn has_room(&self, uid: u32) -> bool {
        let own = self.by_user.get(&uid).copied().unwrap_or(0);
        own + self.total < self.pool || (own < ASSURED && self.total < self.pool + self.pool / 2)
    }

    pub(super) fn take(&mut self, uid: u32, count: usize) {
        if count > 0 {
            *self.by_user.entry(uid).or_default() += count;
            self.total += count;
        }
    }

    pub(super) fn give_back(&mut self, uid: u32, count: usize) {
        let Some(own) = self.by_user.get_mut(&uid) else { return };
        *own -= count;
        self.total -= count;
        if *own == 0 {
            self.by_user.remove(&uid);
        }
    }
}
