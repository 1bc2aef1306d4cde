//! Everything that touches a disk or waits for one.

mod direct;
mod file;
mod outstanding;
mod pool;
mod quick;
mod store;

use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};

pub(crate) use outstanding::{Entry, Outstanding};
use plait_disk::Disk;
pub(crate) use plait_host::offload;
use plait_proto::cluster::Backing;
use plait_proto::{ObjectId, Timestamp};
pub(crate) use pool::Pool;
pub(crate) use quick::{Quick, Spare};
pub use store::object_path;
pub(crate) use store::{Store, open_file_limit, parse_object_name, same_directory};

use crate::{Error, Label};

/// Files made together are mostly deleted together, and each directory touched costs a sync.
const INODES_PER_RUN: u64 = 64;

/// Which of a target's 256 buckets holds the object.
pub fn bucket(id: ObjectId) -> u8 {
    (id.ino.0 / INODES_PER_RUN) as u8
}

/// A target's storage: a directory, or the simulation's. Nothing is durable until it is synced.
pub trait Volume: Disk {
    /// For messages.
    fn path(&self) -> &Path;

    /// For messages.
    fn path_of(&self, id: ObjectId) -> PathBuf {
        self.path().join(store::object_path(id))
    }

    fn backing(&self) -> Backing {
        Backing::default()
    }

    /// Durably.
    fn set_label(&self, label: &Label) -> Result<(), Error>;

    fn open_object(&self, id: ObjectId) -> io::Result<Option<Box<dyn ObjectFile>>>;

    fn create_object(&self, id: ObjectId) -> io::Result<Box<dyn ObjectFile>>;

    /// The file of the log of shared writes, which is made if it is missing.
    fn open_write_log(&self) -> io::Result<Box<dyn ObjectFile>>;

    /// Returns whether it existed.
    fn remove_object(&self, id: ObjectId) -> io::Result<bool>;

    /// `to` does not exist. It is durable once both buckets are synced.
    fn rename_object(&self, from: ObjectId, to: ObjectId) -> io::Result<()>;

    /// The objects in a bucket, in no order, and `None` for each thing there that is no object.
    fn list_bucket(&self, bucket: u8) -> io::Result<Listing>;

    /// Makes the names in a bucket, and the absence of others, survive a power loss.
    fn sync_bucket(&self, bucket: u8) -> io::Result<()>;

    /// Syncs everything. Fails, once, if any writeback has failed since it last did so, also one
    /// of a file that has been closed since, or of a process that has been killed.
    fn sync_all(&self) -> io::Result<()>;

    /// Lets another server have the storage.
    fn release(&self);
}

pub type Listing = Box<dyn Iterator<Item = io::Result<Option<ObjectId>>>>;

pub struct FileStat {
    pub length: u64,
    pub blocks: u64,
    pub modified: Timestamp,
}

/// An object's sparse file.
pub trait ObjectFile: Send + Sync {
    fn stat(&self) -> io::Result<FileStat>;

    /// Whether the file has lost its name, so that it will be gone once it is closed.
    fn is_unlinked(&self) -> io::Result<bool> {
        Ok(false)
    }

    /// Fills `buffer`, or fails with `UnexpectedEof`.
    fn read(&self, buffer: &mut [u8], offset: u64) -> io::Result<()>;

    /// Whether all of `buffer` could be filled from the page cache. Never waits for the disk.
    fn read_cached(&self, buffer: &mut [u8], offset: u64) -> bool;

    fn write(&self, data: &[u8], offset: u64) -> io::Result<()>;

    fn set_length(&self, length: u64) -> io::Result<()>;

    /// Where this is refused, the time of the last change on this server's clock stands in.
    fn set_modified(&self, time: Timestamp);

    /// The visible length, if it was noted as less than the whole.
    fn visible_length(&self) -> Option<u64>;

    /// Where this is refused, all is visible the next time that the file is opened.
    fn set_visible_length(&self, length: Option<u64>);

    fn allocate(&self, range: Range<u64>) -> io::Result<()>;

    /// Makes `range` read as zeros, in a file of `length` bytes.
    fn punch(&self, range: Range<u64>, length: u64) -> io::Result<()>;

    /// The first hole, or the first data, at or after `offset`; `None` at or past the end.
    fn seek(&self, offset: u64, hole: bool) -> io::Result<Option<u64>>;

    /// Starts writing out the dirty pages of `range`. They stay cached while they are in flight,
    /// and any error is left for [`ObjectFile::sync`] to find.
    fn start_writeback(&self, range: Range<u64>);

    fn sync(&self) -> io::Result<()>;
}
