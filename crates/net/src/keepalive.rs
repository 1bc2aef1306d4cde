//! Notices a peer that is gone, and shows the peer that this end is not.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::NetError;
use crate::connection::{End, Shared};
use crate::frame::{Header, Kind};
use crate::limits::{KEEPALIVE_TICK, SILENT_TICKS};

/// What the reading task reports.
#[derive(Default)]
pub(crate) struct Signs {
    /// Bytes have come since the last tick.
    pub(crate) heard: AtomicBool,
    /// This end has stopped reading, so silence says nothing of the peer.
    pub(crate) paused: AtomicBool,
}

/// Returns once the peer is given up. It counts ticks, not time, so that a process that was itself
/// stopped for a while does not blame its peers.
pub(crate) async fn watch(shared: &Shared) -> NetError {
    let mut silent_ticks = 0;
    while silent_ticks < SILENT_TICKS {
        tokio::time::sleep(KEEPALIVE_TICK).await;
        let heard = shared.signs.heard.swap(false, Relaxed) || shared.signs.paused.load(Relaxed);
        let (wrote, busy) = (shared.outbox.take_progress(), shared.outbox.is_busy());
        // A dialler always reads. One that does not would keep a server's buffers for ever.
        let stuck = busy && !wrote && matches!(shared.end, End::Server(_));
        silent_ticks = if heard && !stuck { 0 } else { silent_ticks + 1 };
        if !wrote && !busy {
            shared.send(Header::new(Kind::Ping, 0, 0).encode(&[]).to_vec(), []);
        }
    }
    NetError::Silent { peer: shared.peer }
}
