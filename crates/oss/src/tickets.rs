//! A bound on how many are at work. Unlike a semaphore it has no queue, and so no lock that every
//! request of a large server would pass through.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use tokio::sync::Notify;

const CLOSED: u64 = 1 << 63;

pub(crate) struct Tickets {
    most: u64,
    /// Those that are out, and [`CLOSED`].
    out: AtomicU64,
    all_back: Notify,
}

pub(crate) struct Ticket(Arc<Tickets>);

impl Tickets {
    pub(crate) fn new(most: u64) -> Arc<Self> {
        Arc::new(Self { most, out: AtomicU64::new(0), all_back: Notify::new() })
    }

    pub(crate) fn take(self: &Arc<Self>) -> Option<Ticket> {
        self.out.fetch_update(SeqCst, SeqCst, |out| (out < self.most).then(|| out + 1)).ok()?;
        Some(Ticket(self.clone()))
    }

    pub(crate) fn out(&self) -> u64 {
        self.out.load(SeqCst) & !CLOSED
    }

    pub(crate) fn any_out(&self) -> bool {
        self.out() > 0
    }

    /// Gives out no more, and waits for the rest to come back.
    pub(crate) async fn close(&self) {
        let all_back = self.all_back.notified();
        if self.out.fetch_or(CLOSED, SeqCst) & !CLOSED > 0 {
            all_back.await;
        }
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if self.0.out.fetch_sub(1, SeqCst) == CLOSED + 1 {
            self.0.all_back.notify_waiters();
        }
    }
}
