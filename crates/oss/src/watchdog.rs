//! Notices the targets whose disks have stopped answering.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use crate::target::Target;

const TICK: Duration = Duration::from_millis(250);
/// With one read or write stuck for this many ticks, the others are shed.
const SHED_TICKS: u32 = 6;
/// With any call stuck for this many, the MDS is told. That is before it would evict a client that
/// cannot flush.
const STALL_TICKS: u32 = 20;
/// The same for a sync, which may rightly have much to write.
const SYNC_STALL_TICKS: u32 = 40;

pub(crate) async fn keep_watch(targets: Vec<Arc<Target>>) -> Infallible {
    loop {
        tokio::time::sleep(TICK).await;
        for target in &targets {
            let transfers = target.reads.tick(SHED_TICKS).max(target.writes.tick(SHED_TICKS));
            let (calls, syncs) = (target.io.tick(), target.syncs.tick());
            let stalled = transfers.max(calls) >= STALL_TICKS || syncs >= SYNC_STALL_TICKS;
            target.health.set_stalled(stalled);
        }
    }
}
