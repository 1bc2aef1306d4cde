//! What the MDS's disk and a target's have in common: a mark, a page cache that a reboot replaces,
//! and a process that can die in the middle of its work.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use plait_disk::{CacheId, Disk, Mark};
use plait_proto::cluster::Space;

use super::Process;

/// How a process ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ending {
    Killed,
    PowerLoss,
}

/// What a server can do to its disk. Each of these also counts as all before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum DiskWork {
    Write,
    Sync,
    MarkTrouble,
}

/// Ends a server just before one of its changes to the disk.
pub(crate) struct Tripwire {
    pub skip: u64,
    pub counts: DiskWork,
    pub spring: Box<dyn FnOnce() + Send>,
}

pub(crate) struct Drive {
    /// Shared by the drives of one server.
    tripwire: Arc<Mutex<Option<Tripwire>>>,
    state: Mutex<(Mark, u8)>,
    /// A sync of the whole volume has just reported a failure, which the kernel then forgets.
    has_told_once: AtomicBool,
}

impl Drive {
    pub(crate) fn new(tripwire: &Arc<Mutex<Option<Tripwire>>>) -> Arc<Self> {
        let (state, has_told_once) = (Mutex::new((Mark::Clean, 0)), AtomicBool::new(false));
        Arc::new(Self { tripwire: tripwire.clone(), state, has_told_once })
    }

    pub(super) fn told_once(&self) {
        self.has_told_once.store(true, Relaxed);
    }

    pub(super) fn reboot(&self) {
        self.state.lock().1 += 1;
    }
}

/// One process's use of a drive.
#[derive(Clone)]
pub(crate) struct Access {
    pub drive: Arc<Drive>,
    pub process: Arc<Process>,
}

impl Access {
    /// Comes before each change. A process that has just died still runs until it next waits,
    /// but to no effect.
    pub(super) fn change(&self, is_sync: bool) -> io::Result<()> {
        self.begin(if is_sync { DiskWork::Sync } else { DiskWork::Write })
    }

    fn begin(&self, work: DiskWork) -> io::Result<()> {
        let due = |wire: &mut Tripwire| {
            let counts = !self.process.is_dead() && work >= wire.counts;
            let due = counts && wire.skip == 0;
            wire.skip = wire.skip.saturating_sub(counts.into());
            due
        };
        let sprung = self.drive.tripwire.lock().take_if(due);
        sprung.into_iter().for_each(|wire| (wire.spring)());
        if self.process.is_dead() { Err(io::Error::other("the process is dead")) } else { Ok(()) }
    }
}

impl Disk for Access {
    fn space(&self) -> io::Result<Space> {
        let (total_bytes, total_inodes) = (1 << 40, 1 << 30);
        Ok(Space {
            total_bytes,
            used_bytes: 0,
            available_bytes: total_bytes,
            total_inodes,
            free_inodes: total_inodes,
        })
    }

    fn cache(&self) -> CacheId {
        CacheId { boot: Some([self.drive.state.lock().1; 16]), mount: None }
    }

    fn mark(&self) -> io::Result<Mark> {
        Ok(self.drive.state.lock().0)
    }

    fn set_mark(&self, mark: Mark) -> io::Result<()> {
        // `syncfs` leaves no trace of the failure that it reports, so no server could survive a
        // kill between that and its mark.
        if !self.drive.has_told_once.swap(false, Relaxed) || self.process.is_dead() {
            self.begin(if mark == Mark::Troubled {
                DiskWork::MarkTrouble
            } else {
                DiskWork::Sync
            })?;
        }
        self.drive.state.lock().0 = mark;
        Ok(())
    }
}
