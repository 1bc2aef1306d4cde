//! An object's sparse file.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use plait_proto::Timestamp;
use rustix::fs::{Advice, FallocateFlags, SeekFrom, XattrFlags};
use rustix::io::{Errno, ReadWriteFlags};

use super::direct::Direct;
use super::{FileStat, ObjectFile};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

/// The kernel caches a write in one folio of its size, and ext4 walks all the blocks of that at
/// every small write to it.
const FOLIO_BYTES: usize = 128 << 10;

const VISIBLE_XATTR: &str = "user.plait.visible";

pub(super) struct SparseFile(pub(super) File, pub(super) Option<Direct>);

impl ObjectFile for SparseFile {
    fn stat(&self) -> io::Result<FileStat> {
        let meta = self.0.metadata()?;
        let modified = Timestamp { seconds: meta.mtime(), nanos: meta.mtime_nsec() as u32 };
        Ok(FileStat { length: meta.len(), blocks: meta.blocks(), modified })
    }

    fn is_unlinked(&self) -> io::Result<bool> {
        Ok(self.0.metadata()?.nlink() == 0)
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let direct = self.1.as_ref().and_then(|direct| direct.read(&self.0, buffer, offset));
        direct.unwrap_or_else(|| self.0.read_exact_at(buffer, offset))
    }

    fn read_cached(&self, buffer: &mut [u8], offset: u64) -> bool {
        let wanted = buffer.len();
        let buffers = &mut [IoSliceMut::new(buffer)];
        rustix::io::preadv2(&self.0, buffers, offset, ReadWriteFlags::NOWAIT) == Ok(wanted)
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        let direct = self.1.as_ref().and_then(|direct| direct.write(&self.0, data, offset));
        direct.unwrap_or_else(|| {
            let mut parts = data.chunks(FOLIO_BYTES).zip((offset..).step_by(FOLIO_BYTES));
            parts.try_for_each(|(part, at)| self.0.write_all_at(part, at))
        })
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.0.set_len(length)
    }

    fn set_modified(&self, time: Timestamp) {
        let _ = self.0.set_modified(time.into());
    }

    fn visible_length(&self) -> Option<u64> {
        let mut value = [0; 8];
        let found = rustix::fs::fgetxattr(&self.0, VISIBLE_XATTR, &mut value[..]);
        (found == Ok(8)).then_some(u64::from_le_bytes(value))
    }

    fn set_visible_length(&self, length: Option<u64>) {
        let set = |length: u64| {
            rustix::fs::fsetxattr(
                &self.0,
                VISIBLE_XATTR,
                &length.to_le_bytes(),
                XattrFlags::empty(),
            )
        };
        // An older value must not stay: the file would seem to have shrunk.
        if length.is_none_or(|length| set(length).is_err()) {
            let _ = rustix::fs::fremovexattr(&self.0, VISIBLE_XATTR);
        }
    }

    fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        Ok(self.fallocate(FallocateFlags::empty(), range)?)
    }

    fn punch(&self, range: Range<u64>, length: u64) -> io::Result<()> {
        let within = range.start..range.end.min(length);
        let punched = match self.fallocate(FallocateFlags::PUNCH_HOLE, range) {
            // The range reaches past what this filesystem can address.
            Err(Errno::FBIG) => self.fallocate(FallocateFlags::PUNCH_HOLE, within.clone()),
            other => other,
        };
        match punched {
            Err(Errno::OPNOTSUPP) => self.write_zeros(within),
            other => Ok(other?),
        }
    }

    fn seek(&self, offset: u64, hole: bool) -> io::Result<Option<u64>> {
        let from = if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) };
        match rustix::fs::seek(&self.0, from) {
            Err(Errno::NXIO) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn start_writeback(&self, range: Range<u64>) {
        if let Some(length) = NonZeroU64::new(range.end.saturating_sub(range.start)) {
            let _ = rustix::fs::fadvise(&self.0, range.start, Some(length), Advice::DontNeed);
        }
    }

    /// Not `fdatasync`: the mtime holds the time that the last writer gave.
    fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}

impl SparseFile {
    fn fallocate(&self, how: FallocateFlags, range: Range<u64>) -> Result<(), Errno> {
        if range.is_empty() {
            return Ok(());
        }
        let (how, length) = (how | FallocateFlags::KEEP_SIZE, range.end - range.start);
        rustix::io::retry_on_intr(|| rustix::fs::fallocate(&self.0, how, range.start, length))
    }

    /// Skips the holes, where the filesystem can find them, so as to take no more space.
    fn write_zeros(&self, range: Range<u64>) -> io::Result<()> {
        let mut next = range.start;
        while let Some(start) = self.seek(next, false)?.filter(|start| *start < range.end) {
            let hole = self.seek(start, true)?.unwrap_or(range.end);
            next = hole.clamp(start + 1, range.end.min(start + ZEROS.len() as u64));
            self.write(&ZEROS[..(next - start) as usize], start)?;
        }
        Ok(())
    }
}
