//! A target's filesystem, in memory. After a power loss each sector has any content that it had
//! since the last sync, each file any length that it had, and each unsynced name may be undone.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use plait_disk::{CacheId, Disk, Mark};
use plait_oss::{FileStat, Label, Listing, ObjectFile, Volume, bucket};
use plait_proto::cluster::Space;
use plait_proto::{ObjectId, Timestamp};

use super::{Access, Drive};
use crate::world::World;

const SECTOR_BYTES: usize = 1024;

type Sector = Option<Arc<[u8; SECTOR_BYTES]>>;

#[derive(Clone, Copy, Default)]
struct Inode {
    length: u64,
    modified: Timestamp,
    visible: Option<u64>,
}

#[derive(Default)]
struct File {
    inode: Inode,
    sectors: BTreeMap<u64, Sector>,
    /// What these were before each change since the last sync, oldest first.
    past_inodes: Vec<Inode>,
    past_sectors: BTreeMap<u64, Vec<Sector>>,
    failure_unreported: bool,
    descriptors: u32,
}

type Entry = Option<Arc<Mutex<File>>>;

struct Content {
    label: Label,
    names: BTreeMap<ObjectId, Entry>,
    past_names: BTreeMap<ObjectId, Vec<Entry>>,
    write_log: Arc<Mutex<File>>,
    failure_unreported: bool,
}

/// Puts `now` back to any of its past values, or leaves it. Says which.
fn tear<T: Clone>(world: &World, now: &mut T, past: &[T]) -> bool {
    past.get(world.below(past.len() + 1)).map(|old| *now = old.clone()).is_some()
}

impl File {
    fn alter(&mut self, change: impl FnOnce(&mut Inode)) {
        self.past_inodes.push(self.inode);
        change(&mut self.inode);
    }

    fn fill(&mut self, range: Range<u64>, data: Option<&[u8]>) {
        for (number, within, at) in sectors(range) {
            let sector = self.sectors.entry(number).or_default();
            if sector.is_none() && data.is_none() {
                continue;
            }
            self.past_sectors.entry(number).or_default().push(sector.clone());
            let bytes = Arc::make_mut(sector.get_or_insert_with(|| Arc::new([0; SECTOR_BYTES])));
            match data {
                Some(data) => bytes[within.clone()].copy_from_slice(&data[at..at + within.len()]),
                None if within.len() == SECTOR_BYTES => *sector = None,
                None => bytes[within].fill(0),
            }
        }
    }

    fn sync(&mut self) {
        (self.past_inodes, self.past_sectors) = Default::default();
    }

    fn tear_data(&mut self, world: &World) -> bool {
        let mut torn = false;
        for (number, past) in std::mem::take(&mut self.past_sectors) {
            torn |= tear(world, self.sectors.entry(number).or_default(), &past);
        }
        torn
    }

    /// Nothing lies past the end of a file.
    fn trim(&mut self) {
        self.sectors.split_off(&self.inode.length.div_ceil(SECTOR_BYTES as u64));
    }
}

/// Each sector of `range`: its number, the part of it, and where that is in the range.
fn sectors(range: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>, usize)> {
    let size = SECTOR_BYTES as u64;
    (range.start / size..range.end.div_ceil(size)).filter_map(move |number| {
        let (base, start) = (number * size, range.start.max(number * size));
        let within = (start - base) as usize..(range.end.min(base + size) - base) as usize;
        (!within.is_empty()).then(|| (number, within, (start - range.start) as usize))
    })
}

#[derive(Clone)]
pub(crate) struct VolumeMedium {
    pub drive: Arc<Drive>,
    content: Arc<Mutex<Content>>,
}

impl VolumeMedium {
    pub(crate) fn new(drive: Arc<Drive>, label: Label) -> Self {
        let (names, past_names, write_log, failure_unreported) = Default::default();
        let content = Content { label, names, past_names, write_log, failure_unreported };
        Self { drive, content: Arc::new(Mutex::new(content)) }
    }

    pub(crate) fn open(&self, access: Access) -> (Arc<dyn Volume>, Label) {
        (Arc::new(Mounted(self.content.clone(), access)), self.content.lock().label)
    }

    pub(crate) fn lose_power(&self, world: &World) {
        let mut content = self.content.lock();
        let mut torn = false;
        for (id, past) in std::mem::take(&mut content.past_names) {
            torn |= tear(world, content.names.entry(id).or_default(), &past);
        }
        for file in content.names.values().flatten() {
            let file = &mut *file.lock();
            torn |= file.tear_data(world) | tear(world, &mut file.inode, &file.past_inodes);
            file.trim();
            file.sync();
            file.failure_unreported = false;
        }
        if torn {
            world.count("power losses that tore objects");
        }
        content.failure_unreported = false;
        self.drive.reboot();
    }

    /// Loses some dirty sectors of one file. As on Linux, the next sync of the volume says so,
    /// and so does that of the file, unless it is closed and forgotten.
    pub(crate) fn fail_writeback(&self, world: &World) {
        let mut content = self.content.lock();
        let files = content.names.values().flatten();
        let dirty: Vec<_> = files.filter(|f| !f.lock().past_sectors.is_empty()).cloned().collect();
        if !dirty.is_empty() {
            let file = world.pick(&dirty);
            let mut file = file.lock();
            file.tear_data(world);
            file.trim();
            file.failure_unreported = file.descriptors > 0;
            content.failure_unreported = true;
            world.count("failed writes to a target");
        }
    }

    pub(crate) fn hides_a_failure(&self) -> bool {
        self.content.lock().failure_unreported
    }
}

fn report(unreported: &mut bool) -> io::Result<()> {
    if std::mem::take(unreported) { Err(io::Error::other("a write failed")) } else { Ok(()) }
}

struct Mounted(Arc<Mutex<Content>>, Access);

impl Mounted {
    fn descriptor(&self, file: Arc<Mutex<File>>) -> Box<dyn ObjectFile> {
        file.lock().descriptors += 1;
        Box::new(Descriptor(file, self.1.clone()))
    }

    fn set_name(&self, id: ObjectId, entry: Entry) -> io::Result<Entry> {
        self.1.change(false)?;
        let mut content = self.0.lock();
        let old = content.names.insert(id, entry).flatten();
        content.past_names.entry(id).or_default().push(old.clone());
        Ok(old)
    }
}

impl Disk for Mounted {
    fn space(&self) -> io::Result<Space> {
        self.1.space()
    }

    fn cache(&self) -> CacheId {
        self.1.cache()
    }

    fn mark(&self) -> io::Result<Mark> {
        self.1.mark()
    }

    fn set_mark(&self, mark: Mark) -> io::Result<()> {
        self.1.set_mark(mark)
    }
}

impl Volume for Mounted {
    fn path(&self) -> &Path {
        Path::new("target")
    }

    fn set_label(&self, label: &Label) -> Result<(), plait_oss::Error> {
        if self.1.change(true).is_ok() {
            self.0.lock().label = *label;
        }
        Ok(())
    }

    fn open_object(&self, id: ObjectId) -> io::Result<Option<Box<dyn ObjectFile>>> {
        Ok(self.0.lock().names.get(&id).cloned().flatten().map(|file| self.descriptor(file)))
    }

    fn open_write_log(&self) -> io::Result<Box<dyn ObjectFile>> {
        Ok(self.descriptor(self.0.lock().write_log.clone()))
    }

    fn create_object(&self, id: ObjectId) -> io::Result<Box<dyn ObjectFile>> {
        let file = Arc::<Mutex<File>>::default();
        match self.set_name(id, Some(file.clone()))? {
            None => Ok(self.descriptor(file)),
            Some(_) => panic!("{id:?} was made twice"),
        }
    }

    fn remove_object(&self, id: ObjectId) -> io::Result<bool> {
        Ok(self.set_name(id, None)?.is_some())
    }

    fn rename_object(&self, from: ObjectId, to: ObjectId) -> io::Result<()> {
        self.set_name(to, self.set_name(from, None)?).map(drop)
    }

    fn list_bucket(&self, number: u8) -> io::Result<Listing> {
        let content = self.0.lock();
        let found = content.names.iter().filter(|(id, f)| f.is_some() && bucket(**id) == number);
        Ok(Box::new(found.map(|(id, _)| Ok(Some(*id))).collect::<Vec<_>>().into_iter()))
    }

    fn sync_bucket(&self, number: u8) -> io::Result<()> {
        self.1.change(true).map(|()| self.0.lock().past_names.retain(|id, _| bucket(*id) != number))
    }

    fn sync_all(&self) -> io::Result<()> {
        self.1.change(true)?;
        let mut content = self.0.lock();
        content.past_names.clear();
        content.names.values().flatten().for_each(|file| file.lock().sync());
        report(&mut content.failure_unreported).inspect_err(|_| self.1.drive.told_once())
    }

    fn release(&self) {}
}

struct Descriptor(Arc<Mutex<File>>, Access);

impl Descriptor {
    fn change(&self, change: impl FnOnce(&mut File)) -> io::Result<()> {
        self.1.change(false).map(|()| change(&mut self.0.lock()))
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut file = self.0.lock();
        file.descriptors -= 1;
        file.failure_unreported &= file.descriptors > 0;
    }
}

impl ObjectFile for Descriptor {
    fn stat(&self) -> io::Result<FileStat> {
        let file = self.0.lock();
        let blocks = (file.sectors.values().flatten().count() * SECTOR_BYTES / 512) as u64;
        Ok(FileStat { length: file.inode.length, blocks, modified: file.inode.modified })
    }

    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        let (file, range) = (self.0.lock(), offset..offset + buffer.len() as u64);
        if !range.is_empty() && range.end > file.inode.length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        for (number, within, at) in sectors(range) {
            let part = &mut buffer[at..at + within.len()];
            match file.sectors.get(&number) {
                Some(Some(bytes)) => part.copy_from_slice(&bytes[within]),
                _ => part.fill(0),
            }
        }
        Ok(())
    }

    /// Every other sector is cached, so that both ways to read get their turn.
    fn read_cached(&self, buffer: &mut [u8], offset: u64) -> bool {
        (offset / SECTOR_BYTES as u64).is_multiple_of(2) && self.read(buffer, offset).is_ok()
    }

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()> {
        let end = offset + data.len() as u64;
        self.change(|file| {
            file.fill(offset..end, Some(data));
            file.alter(|inode| inode.length = inode.length.max(end));
        })
    }

    fn set_length(&self, length: u64) -> io::Result<()> {
        self.change(|file| {
            file.fill(length..file.inode.length.max(length), None);
            file.alter(|inode| inode.length = length);
        })
    }

    fn set_modified(&self, time: Timestamp) {
        drop(self.change(|file| file.alter(|inode| inode.modified = time)));
    }

    fn visible_length(&self) -> Option<u64> {
        self.0.lock().inode.visible
    }

    fn set_visible_length(&self, length: Option<u64>) {
        drop(self.change(|file| file.alter(|inode| inode.visible = length)));
    }

    fn allocate(&self, _: Range<u64>) -> io::Result<()> {
        self.change(|_| {})
    }

    fn punch(&self, range: Range<u64>, _length: u64) -> io::Result<()> {
        self.change(|file| file.fill(range, None))
    }

    /// A filesystem may call everything data.
    fn seek(&self, offset: u64, hole: bool) -> io::Result<Option<u64>> {
        let length = self.0.lock().inode.length;
        Ok((offset < length).then_some(if hole { length } else { offset }))
    }

    fn start_writeback(&self, _: Range<u64>) {}

    fn sync(&self) -> io::Result<()> {
        self.1.change(true)?;
        let mut file = self.0.lock();
        file.sync();
        report(&mut file.failure_unreported)
    }
}
