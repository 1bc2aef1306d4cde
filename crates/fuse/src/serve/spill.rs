//! A local file without a name, for the data of writes that wait for room in memory.

use std::fs::File;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::sync::{Arc, Once};

use bytes::Bytes;
use parking_lot::Mutex;
use plait_proto::{FsError, FsResult, MAX_PAYLOAD_BYTES};
use rustix::fs::{FallocateFlags, fallocate};

/// The first that works is taken. `$TMPDIR` is not among them, since it often lies on Plait.
const DIRECTORIES: [&str; 2] = ["/var/tmp", "/tmp"];
/// Each write gets a sparse slot that the largest would fit.
const SLOT_BYTES: u64 = MAX_PAYLOAD_BYTES as u64;

pub(super) struct Spill(std::io::Result<Arc<SpillFile>>);

struct SpillFile {
    file: File,
    /// How many slots there are, and the free ones. The kernel's queue bounds both.
    slots: Mutex<(u64, Vec<u64>)>,
}

/// One write's data, whose space is freed when this is dropped.
pub(super) struct Spilled {
    spill: Arc<SpillFile>,
    offset: u64,
    length: usize,
}

impl Spill {
    pub(super) fn open() -> Self {
        let open = |dir| {
            let flags = libc::O_TMPFILE | libc::O_EXCL;
            File::options().read(true).write(true).mode(0o600).custom_flags(flags).open(dir)
        };
        let [first, second] = DIRECTORIES;
        let file = open(first).or_else(|_| open(second));
        Self(file.map(|file| Arc::new(SpillFile { file, slots: Mutex::default() })))
    }

    /// `None` if the data has to stay in memory, which is better than failing the write.
    pub(super) fn put(&self, data: &[u8]) -> Option<Spilled> {
        let complain = |error: &std::io::Error| {
            static ONCE: Once = Once::new();
            ONCE.call_once(|| {
                tracing::warn!("queued writes stay in memory: {error}; make room in /var/tmp");
            });
        };
        let spill = self.0.as_ref().inspect_err(|error| complain(error)).ok()?.clone();
        let slot = {
            let (count, free) = &mut *spill.slots.lock();
            free.pop().unwrap_or_else(|| std::mem::replace(count, *count + 1))
        };
        let spilled = Spilled { spill, offset: slot * SLOT_BYTES, length: data.len() };
        spilled.spill.file.write_all_at(data, spilled.offset).inspect_err(complain).ok()?;
        Some(spilled)
    }
}

impl Spilled {
    pub(super) fn read(self) -> FsResult<Bytes> {
        let mut data = vec![0; self.length];
        self.spill.file.read_exact_at(&mut data, self.offset).map_err(|error| {
            tracing::error!("cannot read a queued write back from the local disk: {error}");
            FsError::Disk
        })?;
        Ok(data.into())
    }
}

impl Drop for Spilled {
    fn drop(&mut self) {
        // On a filesystem without holes, the space is used again by the next write.
        let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        _ = fallocate(&self.spill.file, punch, self.offset, SLOT_BYTES);
        self.spill.slots.lock().1.push(self.offset / SLOT_BYTES);
    }
}
