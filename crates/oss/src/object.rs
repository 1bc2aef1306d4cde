//! What each call does to one object. The caller holds its lock, and may block.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock};

use plait_proto::oss::{Alteration, Extent, ObjectStat, WriteMode};
use plait_proto::{ObjectId, Timestamp};
use rangemap::RangeSet;

use crate::disk::{ObjectFile, Volume};

/// Smaller writes are no stream, and the kernel does better to gather them.
const STREAM_WRITE_BYTES: usize = 16 << 10;
/// Enough for the disk to write efficiently, and little for a final sync to wait for.
const WRITEBACK_BYTES: u64 = 4 << 20;

pub(crate) struct Object {
    id: ObjectId,
    /// Unset until the disk has been asked; then `None` if the object is missing.
    body: OnceLock<Option<Body>>,
}

struct Body {
    open: Arc<Open>,
    length: u64,
    visible_length: u64,
    written: Timestamp,
    /// The visible length that the file has a note of, so that a killed server reveals nothing.
    noted: Option<u64>,
    stream: Option<Stream>,
}

/// The part of an object that a sync needs, so that it can run without the object's lock.
pub(crate) struct Open {
    pub(crate) file: Box<dyn ObjectFile>,
    /// It existed before this descriptor.
    pub(crate) inherited: bool,
    /// Counts finished changes, from 1: whoever had the file open before may not have synced it.
    pub(crate) changes: AtomicU64,
    /// The changes that are durable. Held through a sync, since the kernel reports a failure to
    /// only one of two that overlap.
    pub(crate) synced: Arc<tokio::sync::Mutex<u64>>,
}

/// Large writes whose writeback has not been started.
struct Stream {
    range: Range<u64>,
    bytes: u64,
}

/// A change to an object's bytes or length.
pub(crate) enum Edit<'a> {
    Write { extents: &'a [Extent], data: &'a [u8], mode: WriteMode },
    Alter(Alteration),
}

impl Object {
    pub(crate) fn new(id: ObjectId) -> Self {
        Self { id, body: OnceLock::new() }
    }

    /// Whether it was changed through its descriptor, and not synced since.
    pub(crate) fn is_dirty(&self) -> bool {
        self.open().is_some_and(|open| {
            let changes = open.changes.load(Ordering::Acquire);
            changes > 1 && !open.synced.try_lock().is_ok_and(|synced| *synced >= changes)
        })
    }

    pub(crate) fn is_missing(&self) -> bool {
        matches!(self.body.get(), Some(None))
    }

    /// Comes before any of the calls below. Readers may race to it; the first one wins.
    pub(crate) fn load(&self, store: &dyn Volume) -> io::Result<()> {
        if self.body.get().is_none() {
            let body = store.open_object(self.id)?.map(Body::load);
            let _ = self.body.set(body.transpose()?);
        }
        Ok(())
    }

    fn body(&self) -> Option<&Body> {
        self.body.get()?.as_ref()
    }

    fn body_mut(&mut self) -> Option<&mut Body> {
        self.body.get_mut()?.as_mut()
    }

    pub(crate) fn open(&self) -> Option<&Arc<Open>> {
        self.body().map(|body| &body.open)
    }

    pub(crate) fn length(&self) -> u64 {
        self.body().map_or(0, |body| body.length)
    }

    pub(crate) fn stat(&self) -> io::Result<ObjectStat> {
        let Some(body) = self.body() else { return Ok(ObjectStat::default()) };
        let stat = body.open.file.stat()?;
        Ok(ObjectStat {
            length: stat.length,
            visible_length: body.visible_length.min(stat.length),
            blocks: stat.blocks,
            written: body.written,
            exists: true,
        })
    }

    /// Returns how much of `buffer` was filled. `UnexpectedEof` means that the file was cut
    /// behind the server's back.
    pub(crate) fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        let Some(body) = self.body() else { return Ok(0) };
        let part = body.within(buffer, offset);
        body.open.file.read(part, offset).map(|()| part.len())
    }

    /// Like [`Object::read`], but needs no `load` and never blocks; `None` if it would have to.
    pub(crate) fn read_cached(&self, buffer: &mut [u8], offset: u64) -> Option<usize> {
        let Some(body) = self.body.get()? else { return Some(0) };
        let part = body.within(buffer, offset);
        (part.is_empty() || body.open.file.read_cached(part, offset)).then_some(part.len())
    }

    /// Whether the object is open, and the pages that a write fills only in part are cached or new.
    pub(crate) fn needs_no_read(&self, extents: &[Extent]) -> bool {
        let (Some(body), [extent]) = (self.body(), extents) else { return false };
        let page_bytes = rustix::param::page_size() as u64;
        [extent.offset, extent.end()].into_iter().all(|edge| {
            let page = edge - edge % page_bytes;
            page == edge || page >= body.length || body.open.file.read_cached(&mut [0], page)
        })
    }

    pub(crate) fn seek(&self, offset: u64, hole: bool) -> io::Result<Option<u64>> {
        let found = match self.body() {
            Some(body) if offset < body.length => body.open.file.seek(offset, hole)?,
            _ => None,
        };
        Ok(found.or(hole.then_some(offset)))
    }

    /// What the object holds at `offset`, if that is `data` but for the parts that were
    /// `overwritten`. Then `data` can count as written before those, whether or not it was.
    pub(crate) fn holds_beneath(
        &self,
        data: &[u8],
        offset: u64,
        overwritten: &RangeSet<u64>,
    ) -> io::Result<Option<Vec<u8>>> {
        let range = offset..offset + data.len() as u64;
        if range.is_empty() || !overwritten.overlaps(&range) || range.end > self.length() {
            return Ok(None);
        }
        let mut stored = vec![0; data.len()];
        self.read(&mut stored, offset)?;
        let within = |gap: Range<u64>| (gap.start - offset) as usize..(gap.end - offset) as usize;
        let is_same =
            overwritten.gaps(&range).map(within).all(|gap| stored[gap.clone()] == data[gap]);
        Ok(is_same.then_some(stored))
    }

    /// Applies `edit`, whose offsets are valid. After a failure, any part of it may have landed.
    pub(crate) fn edit(
        &mut self,
        store: &dyn Volume,
        edit: &Edit<'_>,
        time: Option<Timestamp>,
    ) -> io::Result<ObjectStat> {
        let creates = !matches!(edit, Edit::Alter(Alteration::Cut(_) | Alteration::Punch { .. }));
        if creates && self.is_missing() {
            self.body = OnceLock::from(Some(Body::new(store.create_object(self.id)?, false)));
        }
        let Some(body) = self.body_mut() else { return Ok(ObjectStat::default()) };
        let edited = match *edit {
            Edit::Write { extents, data, mode } => body.write(extents, data, mode),
            Edit::Alter(how) => body.alter(how),
        };
        body.open.changes.fetch_add(1, Ordering::AcqRel);
        if let Some(time) = time {
            body.written = body.written.credible(time).max(time);
        }
        // At once, not at eviction: the next state of the object may be loaded before the last
        // is closed, and a killed server evicts nothing.
        body.open.file.set_modified(body.written);
        let stat = self.stat()?;
        if let Some(body) = self.body_mut() {
            (body.length, body.visible_length) = (stat.length, stat.visible_length);
            body.note(Some(stat.visible_length).filter(|visible| *visible < stat.length));
        }
        edited.map(|()| stat)
    }

    /// What a stream of writes has left dirty, once it is worth sending to the disk.
    pub(crate) fn take_writeback(&mut self) -> Option<(Arc<Open>, Range<u64>)> {
        let body = self.body_mut()?;
        let stream = body.stream.as_mut()?;
        let Range { start, end } = stream.range;
        (stream.bytes.min(end - start) >= WRITEBACK_BYTES).then(|| {
            *stream = Stream { range: end..end, bytes: 0 };
            (body.open.clone(), start..end)
        })
    }

    /// Needs no `load`. Returns whether there was anything to destroy.
    pub(crate) fn destroy(&mut self, store: &dyn Volume) -> io::Result<bool> {
        let existed = store.remove_object(self.id)?;
        self.body = OnceLock::from(None);
        Ok(existed)
    }
}

impl Body {
    fn new(file: Box<dyn ObjectFile>, inherited: bool) -> Self {
        let (changes, synced) = (AtomicU64::new(1), Arc::default());
        Self {
            open: Arc::new(Open { file, inherited, changes, synced }),
            length: 0,
            visible_length: 0,
            written: Timestamp::default(),
            noted: None,
            stream: None,
        }
    }

    fn load(file: Box<dyn ObjectFile>) -> io::Result<Self> {
        let (stat, noted) = (file.stat()?, file.visible_length());
        Ok(Self {
            length: stat.length,
            visible_length: noted.map_or(stat.length, |noted| noted.min(stat.length)),
            written: stat.modified,
            noted,
            ..Self::new(file, true)
        })
    }

    fn note(&mut self, visible_length: Option<u64>) {
        if std::mem::replace(&mut self.noted, visible_length) != visible_length {
            self.open.file.set_visible_length(visible_length);
        }
    }

    /// The part of a buffer for `offset` that lies before the object's end.
    fn within<'a>(&self, buffer: &'a mut [u8], offset: u64) -> &'a mut [u8] {
        let length = self.length.saturating_sub(offset).min(buffer.len() as u64);
        &mut buffer[..length as usize]
    }

    fn write(&mut self, extents: &[Extent], mut data: &[u8], mode: WriteMode) -> io::Result<()> {
        let hidden = mode == WriteMode::Hidden;
        let end = extents.iter().filter(|e| e.length > 0).map(Extent::end).max().unwrap_or(0);
        if hidden && end > self.visible_length {
            self.note(Some(self.visible_length));
        }
        for extent in extents {
            let part =
                data.split_off(..extent.length as usize).ok_or(io::ErrorKind::InvalidInput)?;
            self.open.file.write(part, extent.offset)?;
            if part.len() >= STREAM_WRITE_BYTES {
                let start = extent.offset;
                let stream = self.stream.get_or_insert(Stream { range: start..start, bytes: 0 });
                stream.range.end = stream.range.end.max(extent.end());
                stream.bytes += part.len() as u64;
            }
        }
        if !hidden {
            self.visible_length = self.visible_length.max(end);
        }
        Ok(())
    }

    fn alter(&mut self, how: Alteration) -> io::Result<()> {
        let file = &self.open.file;
        match how {
            Alteration::Cut(length) => {
                self.stream = None;
                // Only a truncate that does not extend a file frees what is reserved past its end.
                // The space below `length` is to stay reserved, so the end goes there first.
                if length > self.length {
                    if file.stat()?.blocks == 0 {
                        return Ok(());
                    }
                    match file.set_length(length) {
                        Err(error) if error.kind() == io::ErrorKind::FileTooLarge => return Ok(()),
                        extended => extended?,
                    }
                }
                file.set_length(length)
            }
            Alteration::Allocate { offset, length } => file.allocate(offset..offset + length),
            Alteration::Punch { offset, length } => {
                file.punch(offset..offset + length, self.length)
            }
        }
    }
}
