//! The reads and writes that wait for a target's disk.
//!
//! They hold what all targets of a server share: its buffers, and their connections' allowance of
//! bytes. So when the disk hangs they are shed: answered with `Busy`, to be sent again. One that is
//! in the kernel goes on, as it does when its connection breaks, and its tag makes it count once.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use plait_net::Request;
use plait_net::limits::HEAP_POOL_BYTES;
use plait_proto::{FsError, FsResult, MAX_PAYLOAD_BYTES};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::disk::{Entry, Outstanding};

/// The limit on disk threads is bound enough for the memory of transfers up to this size.
const SMALL_BYTES: usize = 64 << 10;

/// The request, until it is answered, and its buffer, until a disk thread takes it.
type Held<B> = Option<(Request, Option<B>)>;

/// Either the reads or the writes of one target, with buffers of type `B`.
pub(crate) struct Transfers<B> {
    outstanding: Outstanding<Held<B>>,
    shedding: AtomicBool,
    /// The target's share of the server's buffers, for disk threads, which cannot give theirs back.
    bytes: Arc<Semaphore>,
}

pub(crate) struct Transfer<B> {
    entry: Entry<Held<B>>,
    _bytes: Option<OwnedSemaphorePermit>,
}

impl<B> Transfers<B> {
    /// For one of this many targets.
    pub(crate) fn new(targets: usize) -> Self {
        let bytes = Arc::new(Semaphore::new((HEAP_POOL_BYTES / targets).max(MAX_PAYLOAD_BYTES)));
        Self { outstanding: Outstanding::new(), shedding: AtomicBool::new(false), bytes }
    }

    /// Comes before a request takes a buffer.
    pub(crate) fn check(&self) -> FsResult<()> {
        if self.shedding.load(SeqCst) { Err(FsError::Busy) } else { Ok(()) }
    }

    pub(crate) fn add(&self, request: Request, buffer: B) -> Transfer<B> {
        Transfer { entry: self.outstanding.add(Some((request, Some(buffer)))), _bytes: None }
    }

    /// Waits until the transfer may take its buffer, of `length` bytes, to a disk thread.
    pub(crate) async fn await_turn(&self, transfer: &mut Transfer<B>, length: usize) {
        if length > SMALL_BYTES {
            // A pool hands its memory out in powers of two.
            let permits = length.next_power_of_two() as u32;
            transfer._bytes = self.bytes.clone().acquire_many_owned(permits).await.ok();
        }
    }

    /// Sheds for as long as one transfer has been the oldest for `patience` ticks, and returns for
    /// how many it has.
    pub(crate) fn tick(&self, patience: u32) -> u32 {
        let ticks = self.outstanding.tick();
        self.shedding.store(ticks >= patience, SeqCst);
        if ticks >= patience {
            drop(self.outstanding.take_all());
        }
        ticks
    }
}

impl<B> Transfer<B> {
    /// `None` if the transfer has been shed, and is not to begin.
    pub(crate) fn take_buffer(&self) -> Option<B> {
        self.entry.with(|held| held.as_mut()?.1.take())
    }

    /// Returns the request to answer, unless it has been shed.
    pub(crate) fn finish(self) -> Option<Request> {
        self.entry.with(Option::take).map(|(request, _)| request)
    }
}
