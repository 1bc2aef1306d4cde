//! The requests on file data, and what each means for the kernel's pages.

use std::ops::Range;
use std::time::Duration;

use bytes::Bytes;
use fuser::{FallocateFlags, FileHandle, FopenFlags, WriteFlags};
use plait_client::{Above, Allocation, Client, File, Hold, Position, Writer};
use plait_proto::{FsError, FsResult, Ino, MAX_FILE_BYTES, MAX_PAYLOAD_BYTES, Use};

use crate::caller::Caller;
use crate::handles::{Open, Target};
use crate::size::{FillWait, Need, Watching, Writing, size_limit};
use crate::syscall::Syscall;
use crate::{Fs, mappings};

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
    pub thread: u32,
    pub drop_setid: bool,
    /// The request is a create or a truncate, whose reply gives the kernel the file's size.
    pub sets_size: bool,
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
        match self.writes() {
            true => Use::Writing,
            false if self.has(OPEN_FOR_EXEC) => Use::Running,
            false => Use::Reading,
        }
    }
}

/// A file that is closed again unless the kernel is given it.
pub(crate) struct Opened {
    client: Client,
    file: Option<File>,
    cached: bool,
    watching: Option<Watching>,
}

impl Opened {
    pub(crate) fn hand_over(mut self, fs: &Fs) -> (FileHandle, FopenFlags) {
        let (cached, watching) = (self.cached, self.watching.take());
        let handle =
            self.file.take().map(|file| fs.handles.insert(Target::File(file), cached, watching));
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

pub(crate) struct Read {
    pub parts: Vec<Bytes>,
    /// A READ that fills pages must be answered before this is dropped.
    pub hold: Hold,
}

pub(crate) struct WriteRequest {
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
        // An append lands where the kernel does not expect it, so it must leave no page there.
        let cached =
            how.has(OPEN_FOR_EXEC) || (self.page_cache && how.reads() && !how.has(libc::O_APPEND));
        let is_exact =
            cached || how.has(libc::O_APPEND) || !how.writes() || size_limit(how.thread).is_some();
        let watching = self.sizes.watch(ino, if is_exact { Need::Exact } else { Need::AtLeast });
        if how.writes() {
            watching.writes(cached);
        }
        let file = self.client.open_for(ino, how.usage()).await?;
        if cached && !how.has(libc::O_NOATIME) {
            // Its reads may never reach us.
            self.client.touch(&file);
            self.kernel.attr_changed(ino);
        }
        let client = self.client.clone();
        let mut opened = Opened { client, file: Some(file), cached, watching: None };
        match how.sets_size {
            true => self.sizes.created(&watching).await?,
            false => self.sizes.opened(&watching).await?,
        }
        opened.watching = Some(watching);
        if how.has(libc::O_TRUNC) {
            // Only a create that found the name taken gets here, and the kernel drops no page for it.
            self.kernel.bypassing(ino, WHOLE_FILE).await;
            Box::pin(self.truncate(ino, opened.file.as_ref(), 0, how.drop_setid)).await?;
            self.kernel.bypassing(ino, WHOLE_FILE).await;
        }
        Ok(opened)
    }

    /// The truncate of a SETATTR. One by name opens the file, which must stay open until the
    /// reply's size is known.
    pub(crate) async fn truncate_as(
        &self,
        caller: Caller,
        (ino, open): (Ino, Option<&Open>),
        size: u64,
        drop_setid: bool,
    ) -> FsResult<Option<Opened>> {
        self.sizes.check_size_limit(caller.pid, ino, size).await?;
        // A truncate by name needs what an open for writing does.
        let how = Opening {
            flags: libc::O_WRONLY,
            thread: caller.pid,
            drop_setid: false,
            sets_size: true,
        };
        let opened = match open {
            Some(_) => None,
            None => Some(self.open_as(caller, ino, how).await?),
        };
        if open.is_none() || self.sizes.admit_truncate(caller, ino, size).await? {
            self.truncate(ino, open.and_then(|open| open.file().ok()), size, drop_setid).await?;
        }
        if self.drops_setid(caller, drop_setid) {
            self.clear_setgid(caller, self.client.last_attr(ino)).await?;
        }
        Ok(opened)
    }

    async fn truncate(
        &self,
        ino: Ino,
        file: Option<&File>,
        size: u64,
        drop_setid: bool,
    ) -> FsResult<()> {
        let truncate = async |file| {
            let change = self.client.truncate(file, size, drop_setid).await?;
            self.sizes.announce_truncate(ino, change).await
        };
        if let Some(file) = file.filter(|file| file.is_writable()) {
            return truncate(file).await;
        }
        let file = self.client.open(ino, true).await?;
        let result = truncate(&file).await;
        let flushed = self.client.flush(&file, None).await;
        self.client.close(&file).await;
        result.and(flushed)
    }

    /// `filler` is the thread for which the read fills the kernel's pages, if it does.
    pub(crate) async fn read(
        &self,
        open: &Open,
        span: (u64, u32),
        flags: i32,
        filler: Option<Caller>,
    ) -> FsResult<Read> {
        let (file, range) = (open.file()?, span.0..span.0 + u64::from(span.1));
        let attempt = || self.try_read(open, span, flags, filler);
        match self.client.giving_way(file, range.clone(), attempt).await {
            // An eviction overtook it, or it gave up its lease to find room for its pages. Unless
            // that cost it a lock, a reader has lost nothing.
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
        filler: Option<Caller>,
    ) -> FsResult<Read> {
        let file = open.file()?;
        let take_hold = async || {
            let hold = self.client.hold_to_read(file, filler.is_some()).await?;
            if flags & libc::O_NOATIME == 0 {
                self.client.touch(file);
            }
            FsResult::Ok(hold)
        };
        let Some(filler) = filler else {
            let (hold, uncached) = (take_hold().await?, flags & libc::O_DIRECT != 0);
            let parts = self.client.read(file, &hold, offset, length, uncached).await?;
            return Ok(Read { parts, hold });
        };
        let (ino, mut wait, mut is_hopeful) = (file.ino(), FillWait::default(), true);
        let _parked = self.kernel.park(ino, offset..offset + u64::from(length));
        self.sizes.paging(ino, filler).await;
        loop {
            let hold = take_hold().await?;
            if self.sizes.filling(ino, &hold).await || !is_hopeful {
                let parts = self.fill(file, &hold, (offset, length), filler.pid).await?;
                if !is_hopeful || !self.sizes.may_be_high(ino, &hold) {
                    return Ok(Read { parts, hold });
                }
            }
            drop(hold);
            is_hopeful = Box::pin(self.sizes.await_listening(ino, &mut wait)).await;
        }
    }

    /// Reads what the kernel will keep in its pages.
    async fn fill(
        &self,
        file: &File,
        hold: &Hold,
        (offset, length): (u64, u32),
        thread: u32,
    ) -> FsResult<Vec<Bytes>> {
        let (ino, range) = (file.ino(), offset..offset + u64::from(length));
        loop {
            self.kernel.filling(ino, range.clone(), hold);
            let parts = self.client.read(file, hold, offset, length, false).await?;
            // The pages may show that write, and a store to its bytes would still be left out. Its
            // call waits for these pages, so each writer can cause one more round at most.
            if hold.has_bypassed(&range) {
                continue;
            }
            let may_store = || mappings::may_store(thread, self.numbering.node(ino));
            self.client.reserve_pages(hold, (offset, &parts), may_store).await?;
            if self.sizes.cover_fill(ino, hold, (offset, &parts)).await {
                self.sizes.guard_fill(ino, hold, (offset, &parts)).await;
                return Ok(parts);
            }
        }
    }

    /// Returns the length, and what must be told of its success just before the reply.
    pub(crate) async fn write(
        &self,
        caller: Caller,
        open: &Open,
        request: WriteRequest,
    ) -> FsResult<(u32, Option<Writing>)> {
        let WriteRequest { offset, data, kind, flags } = request;
        let (file, length) = (open.file()?, data.len() as u32);
        let (ino, span) = (file.ino(), |start: u64| start..start + u64::from(length));
        if kind.contains(WriteFlags::FUSE_WRITE_CACHE) {
            let _writeback = self.kernel.writing_back();
            self.client.write_back(file, offset, data).await?;
            self.kernel.attr_changed(ino);
            return Ok((length, None));
        }
        let uncached = flags & libc::O_DIRECT != 0;
        let through_cache = open.cached && !uncached;
        let drop_setid =
            self.drops_setid(caller, kind.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID));
        let hold_for = |writer| {
            let writer = if through_cache { Writer::ThroughCache } else { writer };
            self.client.hold_to_write(file, writer, drop_setid)
        };
        let mut writing = self.sizes.writing(ino, caller);
        // A direct write may be asynchronous, and then has no lock unless it extends the file.
        let has_lock = through_cache || writing.is_past_the_end(span(offset).end);
        let _lock = has_lock.then(|| self.sizes.harmless_lock(ino));
        let cleared = self.sizes.cleared_before_write(ino, through_cache);
        if let Some(cleared) = cleared.clone() {
            let dropped = Box::pin(self.kernel.bypassing(ino, cleared));
            drop(tokio::time::timeout(LOCKED_PAGE_PATIENCE, dropped).await);
        }
        // The lease for a plain write comes first, since under some it cannot matter.
        let plain = match flags & libc::O_APPEND {
            0 => Some(hold_for(Writer::Plain).await?),
            _ => None,
        };
        let append = self.is_append(caller, open, (offset, flags), &writing).await;
        let piece = append.then(|| open.appends.enter(span(offset), caller.request));
        let plain = plain.filter(|_| !append);
        let hold = match (&piece, plain) {
            (None, Some(hold)) => hold,
            (None, None) => hold_for(Writer::Plain).await?,
            (Some(piece), _) => loop {
                if writing.is_past_the_end(offset) {
                    Box::pin(piece.predecessor()).await;
                }
                piece.turn().await;
                // An earlier piece may come while this one waits for the lease.
                let hold = hold_for(Writer::Append).await?;
                if piece.begin()? {
                    break hold;
                }
            },
        };
        // The kernel puts an append in its pages where it believes the end to be, and a page that
        // was just dropped may have been filled again without this write.
        let may_be_stale = append || cleared.is_some();
        let bypasses =
            !through_cache || self.kernel.writing_through(ino, span(offset), &hold) || may_be_stale;
        // Another node may have appended since the kernel chose the offset.
        let position = if append { Position::End } else { Position::At(offset) };
        let at = self.client.write(file, &hold, position, data, uncached).await?;
        let is_refilled = !bypasses && self.kernel.may_lack(ino, span(at), &hold);
        if !bypasses && !is_refilled {
            hold.cached_above(span(at));
        }
        drop((hold, piece));
        if !through_cache {
            self.kernel.bypassing(ino, span(at)).await;
        } else if bypasses {
            let dropped = self.kernel.bypassing(ino, offset.min(at)..span(offset.max(at)).end);
            drop(tokio::time::timeout(LOCKED_PAGE_PATIENCE, dropped).await);
        } else if is_refilled {
            let dropped = Box::pin(self.kernel.drop_refilled(ino, span(at)));
            drop(tokio::time::timeout(LOCKED_PAGE_PATIENCE, dropped).await);
        }
        if through_cache {
            self.kernel.between_writes(ino);
        }
        if !through_cache && !append {
            writing.landed_directly(span(at).end).await;
        }
        writing.reached(span(at).end, span(offset).end).await?;
        if !through_cache && flags & libc::O_DSYNC != 0 {
            Box::pin(self.client.fsync(file)).await?;
        }
        Ok((length, Some(writing)))
    }

    /// A request has its file's `O_APPEND`, but not the flags of `pwritev2` that overrule it. They
    /// are fetched when they could make a difference.
    async fn is_append(
        &self,
        caller: Caller,
        open: &Open,
        (offset, flags): (u64, i32),
        writing: &Writing,
    ) -> bool {
        let (by_default, follows) = (flags & libc::O_APPEND != 0, open.appends.follows(offset));
        let is_in_doubt = match by_default {
            _ if writing.is_far(offset) => return true,
            true => !writing.is_the_end(offset),
            false if follows => true,
            false => writing.may_be_the_end(offset) && writing.may_be_overtaken(offset),
        };
        if !is_in_doubt {
            return by_default;
        }
        let call = Box::pin(Syscall::of(caller)).await;
        let appends = call.and_then(|call| call.appends()).unwrap_or(by_default);
        if appends {
            writing.appended();
        }
        appends
    }

    pub(crate) async fn allocate(
        &self,
        caller: Caller,
        open: &Open,
        range: Range<u64>,
        mode: i32,
    ) -> FsResult<Writing> {
        let flags = FallocateFlags::from_bits(mode).ok_or(FsError::Unsupported)?;
        let punch = flags.contains(FallocateFlags::FALLOC_FL_PUNCH_HOLE);
        let how = Allocation {
            zero: punch || flags.contains(FallocateFlags::FALLOC_FL_ZERO_RANGE),
            reserve: !punch,
            extend: !flags.contains(FallocateFlags::FALLOC_FL_KEEP_SIZE),
        };
        let file = open.file()?;
        let mut writing = self.sizes.writing(file.ino(), caller);
        let drop_setid = self.lacks_fsetid(caller, file).await?;
        self.client.allocate(file, range.clone(), how, drop_setid).await?;
        if how.zero {
            self.kernel.bypassing(file.ino(), range.clone()).await;
        }
        if how.extend {
            writing.allocated(range.end).await?;
        }
        Ok(writing)
    }

    /// Copies without the two trips through the kernel that each piece would otherwise take.
    pub(crate) async fn copy(
        &self,
        caller: Caller,
        (from, from_offset): (&Open, u64),
        (to, to_offset): (&Open, u64),
        length: u64,
    ) -> FsResult<(u32, Writing)> {
        let (target, mut length) = (to.file()?, length.min(MAX_COPY_BYTES));
        if from.file()?.ino() == target.ino() {
            // The kernel's size may be far, and the copy must not go on into its own output.
            let size = self.client.getattr(target.ino()).await?.attr.size;
            length = length.min(size.saturating_sub(from_offset));
        }
        let mut writing = self.sizes.writing(target.ino(), caller);
        let drop_setid = self.lacks_fsetid(caller, target).await?;
        let mut copied = 0;
        while copied < length {
            let step = async {
                let wanted = (length - copied).min(MAX_PAYLOAD_BYTES as u64) as u32;
                // Never two holds at once: each could be what the other's recall waits for.
                let data = Bytes::from(
                    self.read(from, (from_offset + copied, wanted), 0, None).await?.parts.concat(),
                );
                let (at, bytes) = (to_offset + copied, data.len() as u64);
                if bytes > 0 {
                    let hold = self.client.hold_to_write(target, Writer::Plain, drop_setid).await?;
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
        if copied > 0 {
            writing.reached(to_offset + copied, to_offset + copied).await?;
        }
        Ok((copied as u32, writing))
    }
}
