//! Renames that another node overtakes with the same move.
//!
//! The kernel looks up a rename's two names in turn. If the file moves from one to the other in
//! between, the kernel finds it twice and reports success without asking us, so two nodes would
//! both believe that they had claimed it. The second lookup is therefore refused.

use std::fs::File;
use std::os::unix::fs::FileExt;

use parking_lot::{Mutex, MutexGuard};
use plait_proto::change::Place;
use plait_proto::{Attr, FsError, FsResult, Ino, Name};
use rustix::fs::{AtFlags, CWD, StatxFlags, statx};

use crate::Fs;
use crate::caller::Caller;
use crate::syscall::{LOCKED_READ_TIMEOUT, Syscall};

/// Threads share these by their numbers. Two that collide only lose this protection.
const SLOTS: usize = 4096;

#[derive(Default)]
struct Found {
    dir: Ino,
    name: Vec<u8>,
    ino: Option<Ino>,
}

/// The last two names that a thread looked up. The kernel can ask for one name twice running.
#[derive(Default)]
struct Slot {
    thread: u32,
    earlier: Found,
    last: Found,
}

pub(crate) struct LastLookups(Box<[Mutex<Slot>]>);

impl LastLookups {
    pub(super) fn new() -> Self {
        Self((0..SLOTS).map(|_| Mutex::default()).collect())
    }

    fn slot(&self, thread: u32) -> MutexGuard<'_, Slot> {
        self.0[thread as usize % SLOTS].lock()
    }

    /// The thread's call is past its lookups.
    pub(crate) fn clear(&self, thread: u32) {
        let mut slot = self.slot(thread);
        (slot.earlier.ino, slot.last.ino) = (None, None);
    }

    /// Returns the name before this one, if the thread found the same inode there.
    fn record(&self, thread: u32, place: &Place, ino: Option<Ino>) -> Option<Place> {
        let Slot { thread: user, earlier, last } = &mut *self.slot(thread);
        if std::mem::replace(user, thread) != thread {
            (earlier.ino, last.ino) = (None, None);
        }
        if (last.dir, &last.name[..]) != (place.dir, place.name.as_bytes()) {
            std::mem::swap(earlier, last);
            last.dir = place.dir;
            place.name.as_bytes().clone_into(&mut last.name);
        }
        last.ino = ino;
        ino.filter(|_| thread != 0 && earlier.ino == ino)?;
        Some(Place { dir: earlier.dir, name: Name::new(&earlier.name[..]).ok()? })
    }
}

/// The components of the path at `address` in a process, without those that are `.`.
fn path_at(memory: &File, address: u64) -> Option<Vec<Vec<u8>>> {
    let mut bytes = vec![0; libc::PATH_MAX as usize];
    let length = memory.read_at(&mut bytes, address).ok()?;
    let path = bytes[..length].split(|byte| *byte == 0).next()?;
    let parts = path.split(|byte| *byte == b'/').filter(|part| !matches!(part, [] | [b'.']));
    Some(parts.map(<[u8]>::to_vec).collect())
}

/// The number of the directory from which a process's relative path starts. It asks no daemon.
fn start_of_path(pid: u32, descriptor: i32) -> Option<u64> {
    let link = match descriptor {
        libc::AT_FDCWD => format!("/proc/{pid}/cwd"),
        _ => format!("/proc/{pid}/fd/{descriptor}"),
    };
    Some(statx(CWD, link, AtFlags::STATX_DONT_SYNC, StatxFlags::INO).ok()?.stx_ino)
}

impl Fs {
    /// The flags of the rename that the thread is in, if that is from `from` to `to`.
    async fn renames(&self, thread: Caller, from: &Place, to: &Place) -> Option<u32> {
        let call = Syscall::of_lookup(thread).await?.rename()?;
        let (from_dir, from, to) =
            (self.numbering.node(from.dir).0, from.name.clone(), to.name.clone());
        let look = tokio::task::spawn_blocking(move || {
            let memory = File::open(format!("/proc/{}/mem", thread.pid)).ok()?;
            let (mut old, mut new) = (path_at(&memory, call.from)?, path_at(&memory, call.to)?);
            let has_names = old.pop()? == from.as_bytes() && new.pop()? == to.as_bytes();
            // Otherwise this may be the first lookup of a rename that moves the file on.
            let is_second = from != to
                || old.iter().any(|part| part != b"..")
                || (old.is_empty() && start_of_path(thread.pid, call.from_dir)? == from_dir);
            (has_names && is_second).then_some(call.flags)
        });
        tokio::time::timeout(LOCKED_READ_TIMEOUT, look).await.ok()?.ok()?
    }

    /// Follows each lookup.
    pub(crate) async fn refuse_if_overtaken(
        &self,
        thread: Caller,
        place: &Place,
        found: Option<&Attr>,
    ) -> FsResult<()> {
        let from = self.moves.last_lookups.record(thread.pid, place, found.map(|attr| attr.ino));
        let Some((from, found)) = from.zip(found) else { return Ok(()) };
        Box::pin(self.check_second_name(thread, from, place, found)).await
    }

    async fn check_second_name(
        &self,
        thread: Caller,
        from: Place,
        to: &Place,
        found: &Attr,
    ) -> FsResult<()> {
        let Some(flags) = self.renames(thread, &from, to).await else { return Ok(()) };
        let is_same = |other: plait_client::Described| other.attr.ino == found.ino;
        let has_links = found.dir().is_none() && found.nlink > 1;
        if has_links && self.client.lookup(from).await.is_ok_and(is_same) {
            return Ok(());
        }
        // Without a target the kernel sends the rename on, and the MDS decides. An exchange needs
        // its target, so the kernel is made to start over.
        Err(if flags & libc::RENAME_EXCHANGE == 0 { FsError::NotFound } else { FsError::Stale })
    }
}
