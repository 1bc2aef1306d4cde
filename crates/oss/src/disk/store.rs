//! A target's directory: its label, its log of shared writes, and
//! `objects/BUCKET/INO-GENERATION-COMPONENT-STRIPE` in hex.

use std::fs::{self, File};
use std::io::{self, Seek, SeekFrom};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::{Mutex, RwLock};
use plait_disk::{CacheId, Disk, Home, Mark, Purpose};
use plait_proto::cluster::{Backing, DiskId, Space};
use plait_proto::{Generation, Ino, MAX_FILE_BYTES, ObjectId, StripeId};
use rustix::fs::{AtFlags, Dir, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::direct::{Direct, Pace};
use super::file::SparseFile;
use super::{Listing, ObjectFile, Volume, bucket};
use crate::Error;
use crate::label::Label;

const OBJECTS: &str = "objects";
const WRITE_LOG: &str = "plait-writes";

pub(crate) struct Store {
    path: PathBuf,
    /// `None` once closed.
    home: RwLock<Option<Home>>,
    cache: CacheId,
    /// Objects are reached through this, so whatever is mounted over the path later is left alone.
    objects: File,
    /// `None` if everything goes through the page cache.
    pace: Option<Arc<Mutex<Pace>>>,
}

impl Store {
    pub(crate) fn format(dir: &Path, label: &Label) -> Result<(), Error> {
        let home = Home::create(dir, Purpose::Target)?;
        let objects = dir.join(OBJECTS);
        let populate = || {
            fs::create_dir(&objects)?;
            (0..=u8::MAX).try_for_each(|n| fs::create_dir(objects.join(bucket_name(n))))?;
            File::open(&objects)?.sync_all()?;
            File::open(dir)?.sync_all()
        };
        if let Err(error) = populate() {
            // Best effort: a directory that is blank again can be formatted again.
            let _ = fs::remove_dir_all(&objects);
            return Err(Error::at(objects)(error));
        }
        home.set_mark(Mark::Clean).map_err(Error::at(dir))?;
        Ok(home.set_label(label)?)
    }

    pub(crate) fn open(dir: &Path, direct_io: bool) -> Result<(Self, Label), Error> {
        let (home, label) = Home::open(dir, Purpose::Target)?;
        let path = dir.join(OBJECTS);
        let objects = File::open(&path).map_err(Error::at(&path))?;
        // Without its bucket, an object would pass for one that was never written.
        for bucket in (0..=u8::MAX).map(|n| path.join(bucket_name(n))) {
            fs::read_dir(&bucket).map_err(Error::at(&bucket))?;
        }
        let (path, cache, pace) = (dir.to_owned(), home.cache(), direct_io.then(Arc::default));
        Ok((Self { path, cache, home: RwLock::new(Some(home)), objects, pace }, label))
    }

    fn open_with(&self, id: ObjectId, flags: OFlags) -> Result<Box<dyn ObjectFile>, Errno> {
        let name = object_name(id);
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let open = |flags| rustix::fs::openat(&self.objects, &name, flags, Mode::RUSR | Mode::WUSR);
        match open(flags | OFlags::NOATIME) {
            // Only a file's owner may ask for that.
            Err(Errno::PERM) => open(flags),
            other => other,
        }
        .map(|fd| Box::new(SparseFile(fd.into(), self.pace.clone().map(Direct::new))) as _)
    }

    fn open_bucket(&self, bucket: u8) -> Result<OwnedFd, Errno> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        rustix::fs::openat(&self.objects, bucket_name(bucket), flags, Mode::empty())
    }

    fn at_home<T>(&self, work: impl FnOnce(&Home) -> io::Result<T>) -> io::Result<T> {
        work(self.home.read().as_ref().ok_or_else(|| io::Error::other("the target is closed"))?)
    }
}

impl Disk for Store {
    fn space(&self) -> io::Result<Space> {
        self.at_home(Home::space)
    }

    fn cache(&self) -> CacheId {
        self.cache
    }

    fn mark(&self) -> io::Result<Mark> {
        self.at_home(Home::mark)
    }

    fn set_mark(&self, mark: Mark) -> io::Result<()> {
        self.at_home(|home| home.set_mark(mark))
    }
}

impl Volume for Store {
    fn path(&self) -> &Path {
        &self.path
    }

    fn backing(&self) -> Backing {
        let device = self.objects.metadata().ok().map(|meta| meta.dev());
        let disk = self.cache.boot.zip(device).map(|(boot, device)| DiskId { boot, device });
        Backing { disk, max_object_bytes: max_file_bytes(&self.path) }
    }

    fn set_label(&self, label: &Label) -> Result<(), Error> {
        Ok(self.at_home(|home| Ok(home.set_label(label))).map_err(Error::at(&self.path))??)
    }

    fn open_object(&self, id: ObjectId) -> io::Result<Option<Box<dyn ObjectFile>>> {
        let opened = match self.open_with(id, OFlags::RDWR) {
            // A filesystem that went read-only after an error can still give its data back.
            Err(Errno::ROFS) => self.open_with(id, OFlags::RDONLY),
            other => other,
        };
        match opened {
            Err(Errno::NOENT) => Ok(None),
            other => Ok(Some(other?)),
        }
    }

    fn create_object(&self, id: ObjectId) -> io::Result<Box<dyn ObjectFile>> {
        Ok(self.open_with(id, OFlags::RDWR | OFlags::CREATE)?)
    }

    fn open_write_log(&self) -> io::Result<Box<dyn ObjectFile>> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let fd = rustix::fs::open(self.path.join(WRITE_LOG), flags, Mode::RUSR | Mode::WUSR)?;
        Ok(Box::new(SparseFile(fd.into(), None)))
    }

    fn remove_object(&self, id: ObjectId) -> io::Result<bool> {
        match rustix::fs::unlinkat(&self.objects, object_name(id), AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(false),
            other => Ok(other.map(|()| true)?),
        }
    }

    fn rename_object(&self, from: ObjectId, to: ObjectId) -> io::Result<()> {
        Ok(rustix::fs::renameat(&self.objects, object_name(from), &self.objects, object_name(to))?)
    }

    fn list_bucket(&self, number: u8) -> io::Result<Listing> {
        Ok(Box::new(Dir::new(self.open_bucket(number)?)?.filter_map(move |entry| match entry {
            Ok(entry) if [c".", c".."].contains(&entry.file_name()) => None,
            Ok(entry) => Some(Ok(parse_object_name(number, entry.file_name().to_bytes()))),
            Err(errno) => Some(Err(errno.into())),
        })))
    }

    fn sync_bucket(&self, bucket: u8) -> io::Result<()> {
        Ok(rustix::fs::fsync(self.open_bucket(bucket)?)?)
    }

    fn sync_all(&self) -> io::Result<()> {
        Ok(rustix::fs::syncfs(&self.objects)?)
    }

    fn release(&self) {
        self.home.write().take();
    }
}

/// Linux has no call for this, but refuses to seek past it in any regular file, such as the label.
fn max_file_bytes(dir: &Path) -> Option<u64> {
    let mut entries = fs::read_dir(dir).ok()?.flatten();
    let regular = entries.find(|entry| entry.file_type().is_ok_and(|kind| kind.is_file()))?;
    let mut file = File::open(regular.path()).ok()?;
    let raise =
        |known: u64, bit: u32| file.seek(SeekFrom::Start(known | 1 << bit)).unwrap_or(known);
    Some((0..=MAX_FILE_BYTES.ilog2()).rev().fold(0, raise)).filter(|bytes| *bytes > 0)
}

fn bucket_name(bucket: u8) -> String {
    format!("{bucket:02x}")
}

fn object_name(id: ObjectId) -> String {
    let ObjectId { ino, generation, stripe } = id;
    let (bucket, component, index) = (bucket(id), stripe.component, stripe.index);
    format!("{bucket:02x}/{:x}-{:x}-{component:x}-{index:x}", ino.0, generation.0)
}

/// Below the target's directory.
pub fn object_path(id: ObjectId) -> PathBuf {
    Path::new(OBJECTS).join(object_name(id))
}

/// The object that a file in a bucket holds, if it has just the name that the object would have.
pub(crate) fn parse_object_name(bucket: u8, name: &[u8]) -> Option<ObjectId> {
    let name = str::from_utf8(name).ok()?;
    let mut numbers = name.split('-').map(|digits| u64::from_str_radix(digits, 16).ok());
    let mut next = || numbers.next().flatten();
    let (ino, generation) = (Ino(next()?), Generation(next()?));
    let stripe = StripeId { component: next()?.try_into().ok()?, index: next()?.try_into().ok()? };
    let id = ObjectId { ino, generation, stripe };
    (object_name(id) == format!("{}/{name}", bucket_name(bucket))).then_some(id)
}

pub(crate) fn same_directory(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).map(|meta| (meta.dev(), meta.ino())).ok();
    identity(a).is_some_and(|found| identity(b) == Some(found))
}

/// How many descriptors this process may have open.
pub(crate) fn open_file_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
