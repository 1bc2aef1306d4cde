//! Hands out the tags that make a resent request take effect once.

use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use plait_proto::Tag;
use tokio::sync::Semaphore;

/// A range of a session's slots. Clones share them.
#[derive(Clone, Debug)]
pub struct Slots(Arc<Shared>);

#[derive(Debug)]
struct Shared {
    available: Semaphore,
    state: Mutex<State>,
}

#[derive(Debug)]
struct State {
    /// A stack, so that a quiet session uses few slots and servers remember little.
    free: Vec<u16>,
    sequence: u64,
}

/// A slot in use, freed on drop.
#[derive(Debug)]
pub struct SlotGuard {
    shared: Arc<Shared>,
    tag: Tag,
}

impl Slots {
    pub fn new(range: Range<u16>) -> Self {
        let available = Semaphore::new(range.len());
        let state = Mutex::new(State { free: range.rev().collect(), sequence: 0 });
        Self(Arc::new(Shared { available, state }))
    }

    pub fn free(&self) -> usize {
        self.0.available.available_permits()
    }

    /// Waits for a free slot, first come first served. Sequences start at 1.
    pub async fn take(&self) -> SlotGuard {
        acquire(&self.0.available, 1).await.expect("the semaphore is never closed").forget();
        let mut state = self.0.state.lock();
        state.sequence += 1;
        let slot = state.free.pop().expect("each permit stands for a free slot");
        SlotGuard { shared: self.0.clone(), tag: Tag { slot, sequence: state.sequence } }
    }
}

impl SlotGuard {
    pub fn tag(&self) -> Tag {
        self.tag
    }
}

impl Drop for SlotGuard {
    fn drop(&mut self) {
        self.shared.state.lock().free.push(self.tag.slot);
        self.shared.available.add_permits(1);
    }
}

/// `None` once the semaphore is closed. Unlike a plain `acquire_many`, this never yields to the
/// scheduler while permits are free, so a call's first poll gets as far as the wire.
pub(crate) async fn acquire(
    semaphore: &Semaphore,
    permits: u32,
) -> Option<tokio::sync::SemaphorePermit<'_>> {
    match semaphore.try_acquire_many(permits) {
        Ok(permit) => Some(permit),
        Err(_) => semaphore.acquire_many(permits).await.ok(),
    }
}
