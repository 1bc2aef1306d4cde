//! A full disk may hold files that have just been removed: the MDS destroys their objects a moment
//! later. So a change is told that there is no room only if it finds none after the MDS has done so.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tokio::sync::Notify;

/// Numbers the server's calls of [`FreeSpace`](plait_proto::cluster::FreeSpace), from 1.
#[derive(Default)]
pub(crate) struct Rounds {
    wanted: AtomicU64,
    begun: AtomicU64,
    done: AtomicU64,
    asked: Notify,
}

impl Rounds {
    /// Asks for a round that has yet to begin, and returns its number.
    pub(crate) fn ask(&self) -> u64 {
        let round = self.begun.load(SeqCst) + 1;
        self.wanted.fetch_max(round, SeqCst);
        self.asked.notify_one();
        round
    }

    /// The number of the last round that has ended.
    pub(crate) fn done(&self) -> u64 {
        self.done.load(SeqCst)
    }

    /// Waits until a round is wanted, and runs it.
    pub(crate) async fn run_next<E>(
        &self,
        round: impl Future<Output = Result<(), E>>,
    ) -> Result<(), E> {
        while self.wanted.load(SeqCst) <= self.done() {
            self.asked.notified().await;
        }
        let number = self.begun.fetch_add(1, SeqCst) + 1;
        round.await.map(|()| self.done.store(number, SeqCst))
    }
}
