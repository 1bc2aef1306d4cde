//! The buffers for SENDs: those posted to a shared receive queue, and those sent from.

#![allow(unsafe_code)]

use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Waker};
use std::{io, slice};

use parking_lot::Mutex;

use super::budget::refusal;
use super::credits::MIN_WINDOW;
use super::verbs::{Access, Domain, ReceiveQueue, Region, Span};
use crate::NetError;
use crate::buffer::Block;

/// The largest SEND, and part of the protocol: a 4 KiB payload with its header and message.
pub(super) const SLOT_BYTES: usize = 4608;
/// Slots registered at a time.
pub(super) const REGION_SLOTS: usize = 64;
/// Posted beyond all credits. One stands in for the buffer being read, whose credit may go back
/// before it does. The rest are for drivers that swallow the one a dying queue pair was filling.
const SPARE_SLOTS: usize = 8;

/// Numbered slots, in regions that are registered as they are needed and then never move.
struct Slab {
    regions: Box<[OnceLock<Region>]>,
    domain: Arc<Domain>,
}

impl Slab {
    fn new(domain: &Arc<Domain>, slots: usize) -> Self {
        let regions = (0..slots / REGION_SLOTS).map(|_| OnceLock::new()).collect();
        Self { regions, domain: domain.clone() }
    }

    fn capacity(&self) -> usize {
        self.regions.len() * REGION_SLOTS
    }

    /// Adds to the `slots` that there are, and returns the numbers of the new ones.
    fn grow(&self, slots: &mut usize) -> Result<std::ops::Range<usize>, NetError> {
        let place = self.regions.get(*slots / REGION_SLOTS).ok_or(NetError::RdmaFull)?;
        let region = Region::new(&self.domain, REGION_SLOTS * SLOT_BYTES, Access::LocalWrite)?;
        assert!(place.set(region).is_ok(), "a region is registered once");
        *slots += REGION_SLOTS;
        Ok(*slots - REGION_SLOTS..*slots)
    }

    fn locate(&self, slot: usize) -> (*mut u8, Span) {
        let region = self.regions[slot / REGION_SLOTS].get().expect("the slot was handed out");
        let start = region.mapping().at(slot % REGION_SLOTS * SLOT_BYTES).as_ptr();
        (start, Span { address: start as u64, bytes: SLOT_BYTES as u32, key: region.keys().local })
    }
}

/// A shared receive queue that always holds a buffer for every credit drawn from it.
pub(super) struct Receives {
    /// Declared first, so it is destroyed before its buffers.
    pub(super) queue: ReceiveQueue,
    slab: Slab,
    counts: Mutex<Counts>,
}

#[derive(Default)]
struct Counts {
    slots: usize,
    reserved: usize,
}

impl Receives {
    pub(super) fn new(domain: &Arc<Domain>, slots: usize) -> Result<Self, NetError> {
        let queue = ReceiveQueue::new(domain, slots)
            .map_err(|cause| refusal("creating a receive queue", slots * 32, &cause))?;
        Ok(Self { queue, slab: Slab::new(domain, slots), counts: Mutex::default() })
    }

    /// Sets aside the window of a new connection.
    pub(super) fn admit(&self) -> Result<(), NetError> {
        self.reserve(MIN_WINDOW, self.slab.capacity())
    }

    /// Sets aside more for a busy one, but leaves half of all for connections yet to come.
    pub(super) fn widen(&self, slots: u16) -> bool {
        self.reserve(slots, self.slab.capacity() / 2).is_ok()
    }

    pub(super) fn release(&self, slots: u16) {
        self.counts.lock().reserved -= usize::from(slots);
    }

    fn reserve(&self, slots: u16, ceiling: usize) -> Result<(), NetError> {
        let mut counts = self.counts.lock();
        let reserved = counts.reserved + usize::from(slots);
        if reserved + SPARE_SLOTS > ceiling {
            return Err(NetError::RdmaFull);
        }
        while counts.slots < reserved + SPARE_SLOTS {
            for slot in self.slab.grow(&mut counts.slots)? {
                // SAFETY: the slot is new, and outlives the queue.
                unsafe { self.queue.post(slot as u64, self.slab.locate(slot).1) }.map_err(
                    |cause| NetError::System {
                        action: "posting a receive",
                        cause: cause.to_string(),
                    },
                )?;
            }
        }
        counts.reserved = reserved;
        Ok(())
    }

    /// Shows what arrived in a slot, and then posts the slot again.
    ///
    /// # Safety
    /// `slot` must be the id of a completion of this queue, and be passed only once for it.
    pub(super) unsafe fn recycle(
        &self,
        slot: u64,
        bytes: usize,
        look: impl FnOnce(&[u8]),
    ) -> io::Result<()> {
        let (start, span) = self.slab.locate(slot as usize);
        // SAFETY: between its completion and the post, the slot is ours alone.
        unsafe {
            look(slice::from_raw_parts(start, bytes.min(SLOT_BYTES)));
            self.queue.post(slot, span)
        }
    }
}

/// Slots to send from, shared by many connections.
pub(super) struct Sends {
    slab: Slab,
    state: Mutex<SendState>,
}

#[derive(Default)]
struct SendState {
    slots: usize,
    free: Vec<usize>,
    cannot_grow: bool,
    waiting: Vec<Waker>,
}

impl Sends {
    pub(super) fn new(domain: &Arc<Domain>, slots: usize) -> Result<Arc<Self>, NetError> {
        let (slab, mut state) = (Slab::new(domain, slots), SendState::default());
        state.free.extend(slab.grow(&mut state.slots)?);
        Ok(Arc::new(Self { slab, state: Mutex::new(state) }))
    }

    pub(super) fn take(self: &Arc<Self>) -> Option<SendSlot> {
        let state = &mut *self.state.lock();
        if state.free.is_empty() && !state.cannot_grow {
            match self.slab.grow(&mut state.slots) {
                Ok(slots) => state.free.extend(slots),
                Err(_) => state.cannot_grow = true,
            }
        }
        Some(SendSlot { slot: state.free.pop()?, sends: self.clone(), filled: 0 })
    }

    /// Ready when `take` is worth a try.
    pub(super) fn poll_free(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        if !state.free.is_empty() || !state.cannot_grow {
            return Poll::Ready(());
        }
        state.waiting.push(cx.waker().clone());
        Poll::Pending
    }
}

pub(super) struct SendSlot {
    sends: Arc<Sends>,
    slot: usize,
    filled: usize,
}

impl SendSlot {
    /// Returns how many of the bytes fitted.
    pub(super) fn append(&mut self, bytes: &[u8]) -> usize {
        let count = bytes.len().min(SLOT_BYTES - self.filled);
        let (start, _) = self.sends.slab.locate(self.slot);
        // SAFETY: the range lies within the slot, which is ours alone and not yet posted.
        unsafe { start.add(self.filled).copy_from_nonoverlapping(bytes.as_ptr(), count) };
        self.filled += count;
        count
    }

    pub(super) fn is_full(&self) -> bool {
        self.filled == SLOT_BYTES
    }

    pub(super) fn span(&self) -> Span {
        Span { bytes: self.filled as u32, ..self.sends.slab.locate(self.slot).1 }
    }
}

impl Drop for SendSlot {
    fn drop(&mut self) {
        let mut state = self.sends.state.lock();
        state.free.push(self.slot);
        let waiting = std::mem::take(&mut state.waiting);
        drop(state);
        waiting.into_iter().for_each(Waker::wake);
    }
}
