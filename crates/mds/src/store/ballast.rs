//! Room that the MDS keeps for itself, in case another program fills its disk. The engine cannot
//! go on after a failed write, and deleting files takes writes too.

use std::fs::File;
use std::io;
use std::path::Path;
use std::time::{Duration, Instant};

use rustix::fs::FallocateFlags;

use super::{StoreError, StoreResult};

const BALLAST: &str = "ballast";
/// Enough for the engine to flush its memory and go on. At most a fortieth of the disk, which is
/// within the room that the MDS gives to no new file.
const BALLAST_BYTES: u64 = 256 << 20;
/// With less than this, or than a quarter of the ballast, a write is refused: the flush that it may
/// set off must fit.
const LEAST_BYTES: u64 = 256 << 10;
/// Too short for anything to fill a disk that had room.
const LOOK_EVERY: Duration = Duration::from_millis(1);

pub(super) struct Ballast {
    file: File,
    held: bool,
    had_room: Option<Instant>,
}

/// The available and the total bytes of a file's disk.
pub(super) fn space_of(file: &File) -> io::Result<(u64, u64)> {
    let stat = rustix::fs::fstatvfs(file)?;
    let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
    // A filesystem without a size shows none available.
    let available = if stat.f_blocks == 0 { u64::MAX } else { bytes(stat.f_bavail) };
    Ok((available, bytes(stat.f_blocks)))
}

impl Ballast {
    pub(super) fn new(dir: &Path) -> io::Result<Self> {
        let file =
            File::options().write(true).create(true).truncate(false).open(dir.join(BALLAST))?;
        Ok(Self { held: file.metadata()?.len() > 0, file, had_room: None })
    }

    /// The bytes available, and how large the ballast should be.
    pub(super) fn measure(&self) -> io::Result<(u64, u64)> {
        let (available, total) = space_of(&self.file)?;
        Ok((available, BALLAST_BYTES.min(total / 40)))
    }

    /// Comes before each write. The ballast goes no sooner, or whatever is filling the disk would
    /// take that too.
    pub(super) fn make_room(&mut self) -> StoreResult<()> {
        if self.had_room.is_some_and(|when| when.elapsed() < LOOK_EVERY) {
            return Ok(());
        }
        let (mut available, size) = self.measure()?;
        if self.held && available < (size / 2).max(LEAST_BYTES) {
            tracing::error!(
                "the disk of the MDS is full, and its ballast is used up; free some room"
            );
            self.file.set_len(0)?;
            self.file.sync_all()?;
            self.held = false;
            available = self.measure()?.0;
        } else if !self.held && available / 4 > size {
            // Where room cannot be reserved, there is no ballast.
            let _ = rustix::fs::fallocate(&self.file, FallocateFlags::empty(), 0, size);
            self.held = true;
        }
        self.had_room = (available > size).then(Instant::now);
        if available < (size / 4).max(LEAST_BYTES) { Err(StoreError::Full) } else { Ok(()) }
    }
}
