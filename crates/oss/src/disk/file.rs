//! An object's sparse file.

use std::fs::File;
use std::io::{self, IoSliceMut};
use std::num::NonZeroU64;
use std::ops::Range;
use std::os::unix::fs::{FileExt, MetadataExt};

use plait_proto::Timestamp;
use rustix::fs::{Advice, FallocateFlags, SeekFrom};
use rustix::io::{Errno, ReadWriteFlags};

static ZEROS: [u8; 64 << 10] = [0; 64 << 10];

pub(crate) struct ObjectFile(File);

pub(crate) struct FileStat {
    pub(crate) length: u64,
    pub(crate) blocks: u64,
    pub(crate) modified: Timestamp,
}

impl ObjectFile {
    pub(super) fn new(file: File) -> Self {
        Self(file)
    }

    pub(crate) fn stat(&self) -> io::Result<FileStat> {
        let meta = self.0.metadata()?;
        let modified = Timestamp { seconds: meta.mtime(), nanos: meta.mtime_nsec() as u32 };
        Ok(FileStat { length: meta.len(), blocks: meta.blocks(), modified })
    }

    /// Fills `buffer`, or fails with `UnexpectedEof`.
    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        self.0.read_exact_at(buffer, offset)
    }

    /// Whether all of `buffer` could be filled from the page cache. Never waits for the disk.
    pub(crate) fn read_cached(&self, buffer: &mut [u8], offset: u64) -> bool {
        let wanted = buffer.len();
        let buffers = &mut [IoSliceMut::new(buffer)];
        rustix::io::preadv2(&self.0, buffers, offset, ReadWriteFlags::NOWAIT) == Ok(wanted)
    }

    pub(crate) fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        self.0.write_all_at(data, offset)
    }

    pub(crate) fn set_length(&self, length: u64) -> io::Result<()> {
        self.0.set_len(length)
    }

    /// Where this is refused, the time of the last change on this server's clock stands in.
    pub(crate) fn set_modified(&self, time: Timestamp) {
        let _ = self.0.set_modified(time.into());
    }

    pub(crate) fn allocate(&self, range: Range<u64>) -> io::Result<()> {
        Ok(self.fallocate(FallocateFlags::empty(), range)?)
    }

    /// Makes `range` read as zeros, in a file of `length` bytes.
    pub(crate) fn punch(&self, range: Range<u64>, length: u64) -> io::Result<()> {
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

    /// The first hole, or the first data, at or after `offset`; `None` at or past the end.
    pub(crate) fn seek(&self, offset: u64, hole: bool) -> io::Result<Option<u64>> {
        let from = if hole { SeekFrom::Hole(offset) } else { SeekFrom::Data(offset) };
        match rustix::fs::seek(&self.0, from) {
            Err(Errno::NXIO) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    /// Starts writing out the dirty pages of `range`. They stay cached while they are in flight,
    /// and any error is left for [`ObjectFile::sync`] to find.
    pub(crate) fn start_writeback(&self, range: Range<u64>) {
        if let Some(length) = NonZeroU64::new(range.end.saturating_sub(range.start)) {
            let _ = rustix::fs::fadvise(&self.0, range.start, Some(length), Advice::DontNeed);
        }
    }

    /// Not `fdatasync`: the mtime holds the time that the last writer gave.
    pub(crate) fn sync(&self) -> io::Result<()> {
        self.0.sync_all()
    }
}
