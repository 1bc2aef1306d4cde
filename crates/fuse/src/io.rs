//! The requests on file data, and what each means for the kernel's pages.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use fuser::{FallocateFlags, FileHandle, FopenFlags, RequestId, WriteFlags};
use futures_util::FutureExt;
use plait_client::{Above, Allocation, Client, File, Hold, Position, Writer};
use plait_proto::{FsError, FsResult, Ino, MAX_FILE_BYTES, MAX_PAYLOAD_BYTES, Use};

use crate::Fs;
use crate::caller::Caller;
use crate::handles::{Open, Target};

/// The kernel's own flag on an open for `execve`.
const OPEN_FOR_EXEC: i32 = 0x20;
/// One `copy_file_range` does no more than this, so that it can be interrupted.
const MAX_COPY_BYTES: u64 = 64 << 20;

/// A page that a write has locked cannot be dropped until the write is answered. Such a page is
/// not stale, and it goes afterwards.
const LOCKED_PAGE_PATIENCE: Duration = Duration::from_millis(200);
const WHOLE_FILE: Range<u64> = 0..MAX_FILE_BYTES;

/// How a file is being opened.
#[derive(Clone, Copy)]
pub(crate) struct Opening {
    pub flags: i32,
    pub drop_setid: bool,
}

impl Opening {
    fn has(self, flag: i32) -> bool {
        self.flags & flag != 0
    }

    pub(crate) fn reads(self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_WRONLY
    }

    fn writes(self) -> bool {
        self.flags & libc::O_ACCMODE != libc::O_RDONLY
    }

    pub(crate) fn changes(self) -> bool {
        self.writes() || self.has(libc::O_TRUNC)
    }

    pub(crate) fn is_exclusive(self) -> bool {
        self.has(libc::O_EXCL)
    }

    pub(crate) fn without_truncation(self) -> Self {
        Self { flags: self.flags & !libc::O_TRUNC, ..self }
    }

    pub(crate) fn usage(self) -> Use {
        if self.writes() { Use::Writing } else { Use::Reading }
    }
}

/// A file that is closed again unless the kernel is given it.
pub(crate) struct Opened {
    client: Client,
    file: Option<File>,
    cached: bool,
}

impl Opened {
    pub(crate) fn hand_over(mut self, fs: &Fs) -> (FileHandle, FopenFlags) {
        let handle =
            self.file.take().map(|file| fs.handles.insert(Target::File(file), self.cached));
        let direct = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES;
        let flags = if self.cached { FopenFlags::empty() } else { direct };
        (handle.unwrap_or(FileHandle(u64::MAX)), flags | FopenFlags::FOPEN_KEEP_CACHE)
    }
}

impl Drop for Opened {
    fn drop(&mut self) {
        if let Some(file) = self.file.take() {
            let client = self.client.clone();
            self.client.start(async move { client.close(&file).await });
        }
    }
}

/// Pages that a request may have had locked, and that must go once it has been answered.
type Stale = Option<(Ino, Range<u64>)>;

pub(crate) struct Read {
    pub parts: Vec<Bytes>,
    /// A READ that fills pages must be answered before this is dropped.
    pub hold: Hold,
    pub stale: Stale,
}

pub(crate) struct WriteRequest {
    pub id: RequestId,
    pub offset: u64,
    pub data: Bytes,
    pub kind: WriteFlags,
    pub flags: i32,
}

impl Fs {
    /// Before Linux 5.11 the kernel does not say whether the caller may keep setuid bits.
    pub(crate) fn drops_setid(&self, caller: Caller, flagged: bool) -> bool {
        flagged || (self.kernel_flags_setid.get() != Some(&true) && caller.uid != 0)
    }

    pub(crate) async fn open(&self, ino: Ino, how: Opening) -> FsResult<Opened> {
        let file = self.client.open(ino, how.writes()).await?;
        // An append lands where the kernel does not expect it, so it must leave no page there.
        let cached =
            how.has(OPEN_FOR_EXEC) || (self.page_cache && how.reads() && !how.has(libc::O_APPEND));
        if cached && !how.has(libc::O_NOATIME) {
            // Its reads may never reach us.
            self.client.touch(&file);
            self.kernel.attr_changed(ino);
        }
        let opened = Opened { client: self.client.clone(), file: Some(file), cached };
        if how.has(libc::O_TRUNC) {
            // Only a create that found the name taken gets here, and the kernel drops no page for it.
            self.kernel.bypassing(ino, WHOLE_FILE).await;
            Box::pin(self.truncate(ino, opened.file.as_ref(), 0, how.drop_setid)).await?;
            self.kernel.bypassing(ino, WHOLE_FILE).await;
        }
        Ok(opened)
    }

    pub(crate) async fn truncate(
        &self,
        ino: Ino,
        file: Option<&File>,
        size: u64,
        drop_setid: bool,
    ) -> FsResult<()> {
        if let Some(file) = file.filter(|file| file.is_writable()) {
            return self.client.truncate(file, size, drop_setid).await;
        }
        let file = self.client.open(ino, true).await?;
        let result = self.client.truncate(&file, size, drop_setid).await;
        let flushed = self.client.flush(&file, None).await;
        self.client.close(&file).await;
        result.and(flushed)
    }

    pub(crate) async fn read(
        &self,
        open: &Open,
        span: (u64, u32),
        flags: i32,
        fills_pages: bool,
    ) -> FsResult<Read> {
        let (file, range) = (open.file()?, span.0..span.0 + u64::from(span.1));
        let attempt = || self.try_read(open, span, flags, fills_pages);
        match self.client.giving_way(file, range.clone(), attempt).await {
            // An eviction overtook it. Unless that cost it a lock, a reader has lost nothing.
            Err(FsError::Evicted | FsError::LeaseLost) => {
                Box::pin(self.client.giving_way(file, range, attempt)).await
            }
            result => result,
        }
    }

    async fn try_read(
        &self,
        open: &Open,
        (offset, length): (u64, u32),
        flags: i32,
        fills_pages: bool,
    ) -> FsResult<Read> {
        let file = open.file()?;
        let range = offset..offset + u64::from(length);
        let _parked = fills_pages.then(|| self.kernel.park(file.ino(), range.clone()));
        let mut holding = pin!(self.client.hold_to_read(file, fills_pages));
        let (hold, waited) = match holding.as_mut().now_or_never() {
            Some(hold) => (hold?, false),
            None => (holding.await?, true),
        };
        let mut stale = None;
        if fills_pages {
            self.kernel.filling(file.ino(), range.clone(), &hold);
            // The kernel learns of a shrink from a short read, but not from one that a recall has
            // overtaken. Those pages would show zeros under the old size until they are read again.
            stale = (waited && hold.size() < range.end)
                .then(|| (file.ino(), offset.max(hold.size())..range.end));
        }
        if flags & libc::O_NOATIME == 0 {
            self.client.touch(file);
        }
        let uncached = flags & libc::O_DIRECT != 0 && !fills_pages;
        Ok(Read {
            parts: self.client.read(file, &hold, offset, length, uncached).await?,
            hold,
            stale,
        })
    }

    pub(crate) async fn write(
        &self,
        caller: Caller,
        open: &Open,
        request: WriteRequest,
    ) -> FsResult<u32> {
        let WriteRequest { id, offset, data, kind, flags } = request;
        let (file, length) = (open.file()?, data.len() as u32);
        let (ino, span) = (file.ino(), |start: u64| start..start + u64::from(length));
        if kind.contains(WriteFlags::FUSE_WRITE_CACHE) {
            self.client.write_back(file, offset, data).await?;
            self.kernel.attr_changed(ino);
            return Ok(length);
        }
        let (append, uncached) = (flags & libc::O_APPEND != 0, flags & libc::O_DIRECT != 0);
        let through_cache = open.cached && !uncached;
        let writer = match (through_cache, append) {
            (true, _) => Writer::ThroughCache,
            (_, true) => Writer::Append,
            _ => Writer::Plain,
        };
        let drop_setid =
            self.drops_setid(caller, kind.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID));
        let mut patient = true;
        let (turn, mut hold) = loop {
            let turn = if append { Some(open.appends.turn(offset, id).await?) } else { None };
            let hold = self.client.hold_to_write(file, writer, drop_setid).await?;
            let early = turn.as_ref().is_some_and(|turn| !turn.follows && offset > hold.size());
            if !(early && std::mem::take(&mut patient)) {
                break (turn, hold);
            }
            drop((turn, hold));
            Box::pin(open.appends.predecessor(offset)).await;
        };
        // The kernel puts an append in its pages where it believes the end to be.
        let bypasses =
            !through_cache || self.kernel.writing_through(ino, span(offset), &hold) || append;
        if !bypasses {
            hold.mark_cached_above();
        }
        // The kernel's idea of the end is stale if another node has appended.
        let position = if append { Position::End } else { Position::At(offset) };
        let at = self.client.write(file, &hold, position, data, uncached).await?;
        drop(hold);
        if let Some(turn) = turn {
            open.appends.placed(&turn, span(offset), id);
        }
        if !through_cache {
            self.kernel.bypassing(ino, span(at)).await;
            if flags & libc::O_DSYNC != 0 {
                Box::pin(self.client.fsync(file)).await?;
            }
        } else if bypasses {
            let dropped = self.kernel.bypassing(ino, offset.min(at)..span(offset.max(at)).end);
            drop(tokio::time::timeout(LOCKED_PAGE_PATIENCE, dropped).await);
        }
        Ok(length)
    }

    pub(crate) fn drop_stale(&self, stale: Stale) {
        if let Some((ino, range)) = stale {
            let kernel = Arc::clone(&self.kernel);
            self.client.start(async move { kernel.bypassing(ino, range).await });
        }
    }

    pub(crate) async fn allocate(
        &self,
        caller: Caller,
        open: &Open,
        range: Range<u64>,
        mode: i32,
    ) -> FsResult<()> {
        let flags = FallocateFlags::from_bits(mode).ok_or(FsError::Unsupported)?;
        let punch = flags.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE);
        let how = Allocation {
            zero: punch || flags.contains(FallocateFlags::FALLOC_FL_ZERO_RANGE),
            reserve: !punch,
            extend: !flags.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE),
        };
        let file = open.file()?;
        self.client.allocate(file, range.clone(), how, caller.uid != 0).await?;
        if how.zero {
            self.kernel.bypassing(file.ino(), range).await;
        }
        Ok(())
    }

    /// Copies without the two trips through the kernel that each piece would otherwise take.
    pub(crate) async fn copy(
        &self,
        caller: Caller,
        (from, from_offset): (&Open, u64),
        (to, to_offset): (&Open, u64),
        length: u64,
    ) -> FsResult<u32> {
        let (target, length) = (to.file()?, length.min(MAX_COPY_BYTES));
        let mut copied = 0;
        while copied < length {
            let step = async {
                let wanted = (length - copied).min(MAX_PAYLOAD_BYTES as u64) as u32;
                // Never two holds at once: each could be what the other's recall waits for.
                let data = Bytes::from(
                    self.read(from, (from_offset + copied, wanted), 0, false).await?.parts.concat(),
                );
                let (at, bytes) = (to_offset + copied, data.len() as u64);
                if bytes > 0 {
                    let hold =
                        self.client.hold_to_write(target, Writer::Plain, caller.uid != 0).await?;
                    self.client.write(target, &hold, Position::At(at), data, false).await?;
                }
                self.kernel.bypassing(target.ino(), at..at + bytes).await;
                Ok(bytes)
            };
            match step.await {
                Ok(0) => break,
                Ok(bytes) => copied += bytes,
                Err(error) if copied == 0 => return Err(error),
                Err(_) => break,
            }
        }
        Ok(copied as u32)
    }
}
