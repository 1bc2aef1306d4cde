//! What the MDS's disk and a target's have in common: a mark, a page cache that a reboot replaces,
//! and a process that can die in the middle of its work.

use std::io;
use std::sync::Arc;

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

/// Ends a server just before one of its changes to the disk.
pub(crate) struct Tripwire {
    pub skip: u64,
    pub syncs_only: bool,
    pub spring: Box<dyn FnOnce() + Send>,
}

pub(crate) struct Drive {
    /// Shared by the drives of one server.
    tripwire: Arc<Mutex<Option<Tripwire>>>,
    state: Mutex<(Mark, u8)>,
}

impl Drive {
    pub(crate) fn new(tripwire: &Arc<Mutex<Option<Tripwire>>>) -> Arc<Self> {
        Arc::new(Self { tripwire: tripwire.clone(), state: Mutex::new((Mark::Clean, 0)) })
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
        let due = |wire: &mut Tripwire| {
            let counts = !self.process.is_dead() && (is_sync || !wire.syncs_only);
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
        // A server that dies between learning of a failed write and noting it is beyond help.
        if mark != Mark::Troubled || self.process.is_dead() {
            self.change(true)?;
        }
        self.drive.state.lock().0 = mark;
        Ok(())
    }
}
