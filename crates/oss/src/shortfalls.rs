//! Objects that are shorter than a caller expects: which are lost, and how often that is logged.
//! No I/O and no clock.

use std::time::Duration;

use hashlink::LinkedHashMap;
use plait_host::Instant;
use plait_proto::ObjectId;
use rustc_hash::FxBuildHasher;

/// A move copies a file without a lease, and hears well within this time that it has been cut.
const CUTS_MATTER_FOR: Duration = Duration::from_secs(60);
const MAX_CUTS: usize = 16_384;
/// Every read of a lost object fails, and a program may read in a loop.
const LOG_EVERY: Duration = Duration::from_secs(10);

#[derive(Default)]
pub(crate) struct Shortfalls {
    /// The objects that this server has cut or destroyed lately, with the length that it left.
    cuts: LinkedHashMap<ObjectId, (u64, Instant), FxBuildHasher>,
    logged: Option<Instant>,
    unlogged: u64,
}

impl Shortfalls {
    pub(crate) fn note_cut(&mut self, id: ObjectId, length: u64, now: Instant) {
        self.cuts.insert(id, (length, now));
        if self.cuts.len() > MAX_CUTS {
            self.cuts.pop_front();
        }
    }

    /// Whether the object has only `length` bytes because the MDS has asked for that.
    pub(crate) fn was_cut(&self, id: ObjectId, length: u64, now: Instant) -> bool {
        let cut = self.cuts.get(&id);
        cut.is_some_and(|(left, when)| length >= *left && now < *when + CUTS_MATTER_FOR)
    }

    /// If this loss is to be logged, returns how many since the last line were not.
    pub(crate) fn note_loss(&mut self, now: Instant) -> Option<u64> {
        if self.logged.is_some_and(|when| now < when + LOG_EVERY) {
            self.unlogged += 1;
            return None;
        }
        self.logged = Some(now);
        Some(std::mem::take(&mut self.unlogged))
    }
}
