//! Calls that a disk has yet to finish, and whether they are getting anywhere.

use std::sync::Arc;

use hashlink::LinkedHashMap;
use parking_lot::Mutex;
use rustc_hash::FxBuildHasher;

use super::pool::Lanes;

/// Its callers bound it: each entry belongs to a request that a target admitted.
pub(crate) struct Outstanding<T>(Lanes<Mutex<Lane<T>>>);

struct Lane<T> {
    /// Oldest first.
    entries: LinkedHashMap<u64, T, FxBuildHasher>,
    last_number: u64,
    /// The entry that was the oldest at the last tick, and at how many ticks before that.
    oldest: Option<(u64, u32)>,
}

impl<T> Default for Lane<T> {
    fn default() -> Self {
        Self { entries: LinkedHashMap::default(), last_number: 0, oldest: None }
    }
}

/// Stands for one call, until it is dropped.
pub(crate) struct Entry<T> {
    lane: Arc<Mutex<Lane<T>>>,
    number: u64,
}

impl<T> Outstanding<T> {
    pub(crate) fn new() -> Self {
        Self(Lanes::new())
    }

    pub(crate) fn add(&self, value: T) -> Entry<T> {
        let lane = self.0.mine().clone();
        let mut locked = lane.lock();
        locked.last_number += 1;
        let number = locked.last_number;
        locked.entries.insert(number, value);
        drop(locked);
        Entry { lane, number }
    }

    /// Returns for how many ticks one call has stayed the oldest. A long queue that moves gives 0.
    /// Ticks, unlike seconds, do not pass while the whole server is stopped.
    pub(crate) fn tick(&self) -> u32 {
        let age = |lane: &Arc<Mutex<Lane<T>>>| {
            let mut lane = lane.lock();
            let before = lane.oldest;
            lane.oldest = lane.entries.front().map(|(number, _)| match before {
                Some((same, ticks)) if same == *number => (same, ticks.saturating_add(1)),
                _ => (*number, 0),
            });
            lane.oldest.map_or(0, |(_, ticks)| ticks)
        };
        self.0.all().map(age).max().unwrap_or(0)
    }

    /// Takes the value out of every entry. The entries stay.
    pub(crate) fn take_all(&self) -> Vec<T>
    where
        T: Default,
    {
        let mut values = Vec::new();
        for lane in self.0.all() {
            values.extend(lane.lock().entries.values_mut().map(std::mem::take));
        }
        values
    }
}

impl<T> Entry<T> {
    pub(crate) fn with<R>(&self, look: impl FnOnce(&mut T) -> Option<R>) -> Option<R> {
        look(self.lane.lock().entries.get_mut(&self.number)?)
    }
}

impl<T> Drop for Entry<T> {
    fn drop(&mut self) {
        // Dropping a value may answer a request, which is not done under the lane's lock.
        let value = self.lane.lock().entries.remove(&self.number);
        drop(value);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_call_that_stays_the_oldest_ages() {
        let calls = Outstanding::new();
        let (first, second) = (calls.add(1), calls.add(2));
        assert_eq!([calls.tick(), calls.tick()], [0, 1]);
        drop(calls.add(3));
        assert_eq!(calls.tick(), 2, "calls that overtake it do not help it");
        drop(first);
        assert_eq!([calls.tick(), calls.tick()], [0, 1]);
        assert_eq!((calls.take_all(), calls.tick()), (vec![2], 2));
        drop(second);
        assert_eq!([calls.tick(), calls.tick()], [0, 0]);
    }
}
