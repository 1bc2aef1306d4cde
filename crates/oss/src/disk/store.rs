//! A target's directory: its label, and `objects/BUCKET/INO-GENERATION-COMPONENT-STRIPE` in hex.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use parking_lot::RwLock;
use plait_disk::{Home, Purpose};
use plait_proto::ObjectId;
use plait_proto::cluster::Space;
use rustix::fs::{AtFlags, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use super::ObjectFile;
use crate::Error;
use crate::label::Label;

const OBJECTS: &str = "objects";

/// Files made together are mostly deleted together, and each directory touched costs a sync.
const INODES_PER_RUN: u64 = 64;

pub(crate) struct Store {
    path: PathBuf,
    /// `None` once closed.
    home: RwLock<Option<Home>>,
    /// Objects are reached through this, so whatever is mounted over the path later is left alone.
    objects: File,
}

impl Store {
    /// Which of the 256 subdirectories holds the object.
    pub(crate) fn bucket(id: ObjectId) -> u8 {
        (id.ino.0 / INODES_PER_RUN) as u8
    }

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
        Ok(home.set_label(label)?)
    }

    pub(crate) fn open(dir: &Path) -> Result<(Self, Label), Error> {
        let (home, label) = Home::open(dir, Purpose::Target)?;
        let path = dir.join(OBJECTS);
        let objects = File::open(&path).map_err(Error::at(&path))?;
        // Without its bucket, an object would pass for one that was never written.
        for bucket in (0..=u8::MAX).map(|n| path.join(bucket_name(n))) {
            fs::read_dir(&bucket).map_err(Error::at(&bucket))?;
        }
        Ok((Self { path: dir.to_owned(), home: RwLock::new(Some(home)), objects }, label))
    }

    pub(crate) fn path(&self) -> &Path {
        &self.path
    }

    /// For messages.
    pub(crate) fn path_of(&self, id: ObjectId) -> PathBuf {
        self.path.join(OBJECTS).join(object_name(id))
    }

    pub(crate) fn set_label(&self, label: &Label) -> Result<(), Error> {
        let home = self.home.read();
        Ok(home.as_ref().ok_or_else(closed).map_err(Error::at(&self.path))?.set_label(label)?)
    }

    pub(crate) fn space(&self) -> io::Result<Space> {
        self.home.read().as_ref().ok_or_else(closed)?.space()
    }

    /// Syncs all that was written, and lets another server have the directory.
    pub(crate) fn close(&self) -> Result<(), Error> {
        let synced = rustix::fs::syncfs(&self.objects);
        self.home.write().take();
        synced.map_err(|errno| Error::at(&self.path)(errno.into()))
    }

    pub(crate) fn open_object(&self, id: ObjectId) -> io::Result<Option<ObjectFile>> {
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

    pub(crate) fn create_object(&self, id: ObjectId) -> io::Result<ObjectFile> {
        Ok(self.open_with(id, OFlags::RDWR | OFlags::CREATE)?)
    }

    fn open_with(&self, id: ObjectId, flags: OFlags) -> Result<ObjectFile, Errno> {
        let name = object_name(id);
        let flags = flags | OFlags::CLOEXEC | OFlags::NOFOLLOW;
        let open = |flags| rustix::fs::openat(&self.objects, &name, flags, Mode::RUSR | Mode::WUSR);
        match open(flags | OFlags::NOATIME) {
            // Only a file's owner may ask for that.
            Err(Errno::PERM) => open(flags),
            other => other,
        }
        .map(|fd| ObjectFile::new(fd.into()))
    }

    /// Returns whether it existed.
    pub(crate) fn remove_object(&self, id: ObjectId) -> io::Result<bool> {
        match rustix::fs::unlinkat(&self.objects, object_name(id), AtFlags::empty()) {
            Err(Errno::NOENT) => Ok(false),
            other => Ok(other.map(|()| true)?),
        }
    }

    /// Makes the names in a bucket, and the absence of others, survive a power loss.
    pub(crate) fn sync_bucket(&self, bucket: u8) -> io::Result<()> {
        let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let dir = rustix::fs::openat(&self.objects, bucket_name(bucket), flags, Mode::empty())?;
        Ok(rustix::fs::fsync(dir)?)
    }
}

fn bucket_name(bucket: u8) -> String {
    format!("{bucket:02x}")
}

fn object_name(id: ObjectId) -> String {
    let ObjectId { ino, generation, stripe } = id;
    let (bucket, component, index) = (Store::bucket(id), stripe.component, stripe.index);
    format!("{bucket:02x}/{:x}-{:x}-{component:x}-{index:x}", ino.0, generation.0)
}

fn closed() -> io::Error {
    io::Error::other("the target is closed")
}

pub(crate) fn same_directory(a: &Path, b: &Path) -> bool {
    let identity = |path: &Path| fs::metadata(path).map(|meta| (meta.dev(), meta.ino())).ok();
    identity(a).is_some_and(|found| identity(b) == Some(found))
}

/// How many descriptors this process may have open.
pub(crate) fn open_file_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}
