//! Whether a target still has all the writes that were acknowledged, and whether the MDS knows
//! that it may not. Until it does, no sync succeeds. Also whether its disk answers.

use std::io;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU64};

use plait_disk::Mark;
use plait_proto::cluster::DiskId;
use plait_proto::{FsError, FsResult};
use tokio::sync::{Mutex, Notify};

use crate::disk::{Pool, Volume};

pub(crate) struct Health {
    volume: Arc<dyn Volume>,
    /// Counts the times that writes to unknown objects may have been lost.
    losses: AtomicU64,
    reported: AtomicU64,
    pub(crate) news: Notify,
    /// What the last server left.
    inherited: Mark,
    /// A sync has failed, which the next server could not otherwise know.
    troubled: AtomicBool,
    /// Counts the times that a file was closed before it was synced. The kernel may forget the
    /// failed writeback of such a file, or have told a process that is dead.
    unwatched: AtomicU64,
    /// How many of those a sync of the whole volume has covered. Held through that sync.
    audited: Arc<Mutex<u64>>,
    stalled: AtomicBool,
    /// These two are only for monitoring.
    pub(crate) disk_errors: AtomicU64,
    pub(crate) failed_syncs: AtomicU64,
}

/// Whether a target may have lost a write that the kernel has reported only to another. While a
/// server runs, each target hears of every failure on its filesystem. The next server's do not.
fn shares_trouble((mark, disk): (Mark, Option<DiskId>), all: &[(Mark, Option<DiskId>)]) -> bool {
    mark != Mark::Clean && disk.is_some() && all.contains(&(Mark::Troubled, disk))
}

impl Health {
    pub(crate) fn read(volume: Arc<dyn Volume>) -> io::Result<Self> {
        let mark = volume.mark()?;
        let lost = mark.means_loss(volume.cache());
        if lost {
            let path = volume.path().display();
            tracing::warn!(
                "{path}: it has lost power or failed a write; unsynced data may be gone"
            );
        }
        Ok(Self {
            losses: AtomicU64::new(lost.into()),
            reported: AtomicU64::new(0),
            news: Notify::new(),
            inherited: mark,
            troubled: AtomicBool::new(false),
            unwatched: AtomicU64::new((mark != Mark::Clean).into()),
            audited: Arc::default(),
            stalled: AtomicBool::new(false),
            disk_errors: AtomicU64::new(0),
            failed_syncs: AtomicU64::new(0),
            volume,
        })
    }

    /// Before the first report, for all the targets of a server with their filesystems.
    pub(crate) fn share_trouble(targets: &[(&Self, Option<DiskId>)]) {
        let left = Vec::from_iter(targets.iter().map(|(health, disk)| (health.inherited, *disk)));
        for ((health, _), own) in targets.iter().zip(&left) {
            if shares_trouble(*own, &left) && !health.has_had_losses() {
                let path = health.volume.path().display();
                tracing::warn!("{path}: its filesystem failed a write; unsynced data may be gone");
                health.losses.fetch_add(1, SeqCst);
            }
        }
    }

    /// After the first report, and before the first write.
    pub(crate) fn begin(&self) -> io::Result<()> {
        self.volume.set_mark(Mark::Serving(self.volume.cache()))
    }

    /// After the last write.
    pub(crate) fn end(&self) -> io::Result<()> {
        self.volume.sync_all().inspect_err(|_| self.sync_failed())?;
        self.volume.set_mark(if self.troubled.load(SeqCst) { Mark::Troubled } else { Mark::Clean })
    }

    /// What to give [`Self::reported`] once the MDS has been told, if it must be.
    pub(crate) fn unreported(&self) -> Option<u64> {
        Some(self.losses.load(SeqCst)).filter(|losses| *losses > self.reported.load(SeqCst))
    }

    pub(crate) fn reported(&self, losses: u64) {
        self.reported.fetch_max(losses, SeqCst);
    }

    pub(crate) fn check(&self) -> FsResult<()> {
        self.unreported().map_or(Ok(()), |_| Err(FsError::Busy))
    }

    /// Whether writes that were acknowledged may have been lost, before this run or during it.
    pub(crate) fn has_had_losses(&self) -> bool {
        self.losses.load(SeqCst) > 0
    }

    pub(crate) fn is_stalled(&self) -> bool {
        self.stalled.load(SeqCst)
    }

    pub(crate) fn set_stalled(&self, stalled: bool) {
        let path = self.volume.path().display();
        match (self.stalled.swap(stalled, SeqCst), stalled) {
            (false, true) => {
                tracing::error!("{path}: its disk does not answer, so its files wait; see `dmesg`");
            }
            (true, false) => tracing::info!("{path}: its disk answers again"),
            _ => {}
        }
    }

    /// May block.
    pub(crate) fn sync_failed(&self) {
        self.failed_syncs.fetch_add(1, SeqCst);
        // If the disk cannot take even this, the next server's audit finds the failure.
        if !self.troubled.swap(true, SeqCst) {
            drop(self.volume.set_mark(Mark::Troubled));
        }
    }

    pub(crate) fn closed_unsynced(&self) {
        self.unwatched.fetch_add(1, SeqCst);
    }

    /// Looks for failures that the sync of a file which was not always open could miss.
    pub(crate) async fn audit(self: &Arc<Self>, threads: &Pool) -> FsResult<()> {
        let wanted = self.unwatched.load(SeqCst);
        let mut audited = self.audited.clone().lock_owned().await;
        if *audited >= wanted {
            return Ok(());
        }
        let health = self.clone();
        let audit = move || {
            let covered = health.unwatched.load(SeqCst);
            if let Err(error) = health.volume.sync_all() {
                let path = health.volume.path().display();
                tracing::error!("{path}: a write has failed, so recent data may be lost: {error}");
                health.losses.fetch_add(1, SeqCst);
                health.news.notify_one();
                health.sync_failed();
            }
            *audited = covered;
        };
        threads.run(audit).await.ok_or(FsError::Busy)
    }
}

#[cfg(test)]
mod tests {
    use plait_disk::CacheId;

    use super::*;

    #[test]
    fn trouble_counts_for_the_targets_that_were_left_unsynced_on_the_same_filesystem() {
        let serving = Mark::Serving(CacheId { boot: None, mount: None });
        let all = [(serving, 0), (Mark::Troubled, 0), (Mark::Clean, 0), (serving, 1)]
            .map(|(mark, device)| (mark, Some(DiskId { boot: [1; 16], device })));
        assert_eq!(all.map(|own| shares_trouble(own, &all)), [true, true, false, false]);
    }
}
