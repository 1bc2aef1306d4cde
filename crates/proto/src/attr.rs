//! Inodes, as the MDS describes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::acl::Acl;
use crate::oss::{ObjectRef, ObjectStat};
use crate::{
    ComponentPlan, Generation, Ino, Layout, LayoutPlan, ObjectId, Spread, Stamp, Stripe, StripeId,
    Timestamp,
};

/// Data up to this offset can live in the MDS. It fits the first stripe unit of any layout.
pub const INLINE_BYTES: u64 = 64 << 10;
pub const MAX_SYMLINK_BYTES: usize = 4095;
const DIRECTORY_BYTES: u64 = 4096;

pub const SETUID: u16 = 0o4000;
pub const SETGID: u16 = 0o2000;
pub const STICKY: u16 = 0o1000;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Kind {
    File,
    Directory,
    Symlink,
    Fifo,
    Socket,
    CharDevice,
    BlockDevice,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attr {
    pub ino: Ino,
    /// The permission bits, with setuid, setgid and sticky.
    pub mode: u16,
    pub nlink: u32,
    pub uid: u32,
    pub gid: u32,
    /// Inherited from the directory.
    pub project: u32,
    pub size: u64,
    pub atime: Timestamp,
    pub mtime: Timestamp,
    pub ctime: Timestamp,
    pub btime: Timestamp,
    /// Reads up to this time are accounted for in `atime`, or outranked by `utime`.
    pub read: Timestamp,
    pub acl: Option<Acl>,
    /// What the extended attributes take, names included and ACLs not; 0 if there are none.
    pub xattr_bytes: u32,
    /// Whether `security.capability` is among them, which a write must remove.
    pub has_capability: bool,
    /// When a server was last found to have lost changes to it that were not synced; 0 if never.
    pub lost: Stamp,
    pub body: Body,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Body {
    File(FileBody),
    Directory(DirBody),
    Symlink(#[serde(with = "serde_bytes")] Vec<u8>),
    Special(Special),
}

/// Inodes that the kernel serves by itself. Devices carry their number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Special {
    Fifo,
    Socket,
    CharDevice(u32),
    BlockDevice(u32),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct DirBody {
    pub parent: Ino,
    pub entries: u64,
    pub default_layout: Option<Arc<LayoutPlan>>,
    pub default_acl: Option<Acl>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileBody {
    pub layout: Arc<Layout>,
    /// `None` while the data lives in the MDS.
    pub objects: Option<Arc<Objects>>,
    /// Changes before the data can. Under Read leases, one version and one [`Attr::lost`] always
    /// mean the same bytes, which caches on disk rely on.
    pub data_version: Stamp,
    /// Writes up to this time are accounted for in the file's times, or outranked by `utime`.
    /// Later writes bear later times, unless this one is not [credible](Timestamp::credible).
    pub written: Timestamp,
    /// What the Exclusive holder has yet to send, in its own description of the file. Never stored.
    pub buffered_bytes: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Objects {
    pub generation: Generation,
    /// How many of the layout's components may have objects. Raised, durably, before a write
    /// reaches another, so that a file depends on no target beyond its reach.
    pub components: u8,
    /// Room past the end of the file may have been reserved, up to this offset.
    pub reserved: u64,
    /// The objects known to exist.
    pub sizes: BTreeMap<StripeId, ObjectSize>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectSize {
    /// The object was synced at this length. Found shorter, it is lost, not sparse.
    pub durable_bytes: u64,
    /// In units of 512 bytes.
    pub blocks: u64,
}

impl Objects {
    pub fn new(generation: Generation) -> Self {
        Self { generation, components: 1, reserved: 0, sizes: BTreeMap::new() }
    }

    pub fn locate(&self, ino: Ino, stripe: Stripe) -> ObjectRef {
        let size = self.sizes.get(&stripe.id).copied().unwrap_or_default();
        ObjectRef {
            target: stripe.target,
            id: ObjectId { ino, generation: self.generation, stripe: stripe.id },
            min_length: size.durable_bytes,
            must_exist: size.blocks > 0,
        }
    }

    /// A missing object keeps its record, which is what tells it from a hole.
    pub fn observe(&mut self, stripe: StripeId, stat: &ObjectStat) {
        if stat.exists {
            self.sizes.entry(stripe).or_default().blocks = stat.blocks;
        }
    }

    pub fn set_blocks(&mut self, stripe: StripeId, blocks: u64) {
        if blocks > 0 || self.sizes.contains_key(&stripe) {
            self.sizes.entry(stripe).or_default().blocks = blocks;
        }
    }
}

impl Attr {
    pub fn kind(&self) -> Kind {
        match self.body {
            Body::File(_) => Kind::File,
            Body::Directory(_) => Kind::Directory,
            Body::Symlink(_) => Kind::Symlink,
            Body::Special(Special::Fifo) => Kind::Fifo,
            Body::Special(Special::Socket) => Kind::Socket,
            Body::Special(Special::CharDevice(_)) => Kind::CharDevice,
            Body::Special(Special::BlockDevice(_)) => Kind::BlockDevice,
        }
    }

    pub fn file(&self) -> Option<&FileBody> {
        if let Body::File(file) = &self.body { Some(file) } else { None }
    }

    pub fn file_mut(&mut self) -> Option<&mut FileBody> {
        if let Body::File(file) = &mut self.body { Some(file) } else { None }
    }

    pub fn dir(&self) -> Option<&DirBody> {
        if let Body::Directory(dir) = &self.body { Some(dir) } else { None }
    }

    pub fn dir_mut(&mut self) -> Option<&mut DirBody> {
        if let Body::Directory(dir) = &mut self.body { Some(dir) } else { None }
    }

    pub fn objects(&self) -> Option<&Arc<Objects>> {
        self.file()?.objects.as_ref()
    }

    pub fn objects_mut(&mut self) -> Option<&mut Objects> {
        self.file_mut()?.objects.as_mut().map(Arc::make_mut)
    }

    /// The stripes that may have objects.
    pub fn stripes(&self) -> impl Iterator<Item = Stripe> {
        let components = self.objects().map_or(0, |objects| objects.components);
        let all = self.file().into_iter().flat_map(|file| file.layout.stripes());
        all.take_while(move |stripe| stripe.id.component < components)
    }

    /// Whether the bytes below `end` may be written to objects.
    pub fn has_objects_for(&self, end: u64) -> bool {
        let both = self.file().zip(self.objects());
        both.is_some_and(|(file, objects)| file.layout.components_for(end) <= objects.components)
    }

    /// The space that a file's data takes on the servers. In the MDS, its holes take space too.
    pub fn data_bytes(&self) -> u64 {
        let blocks = match self.file().map(|file| &file.objects) {
            Some(Some(objects)) => {
                objects.sizes.values().fold(0, |n, s| s.blocks.saturating_add(n))
            }
            Some(None) => self.size.min(INLINE_BYTES).div_ceil(512),
            None => 0,
        };
        blocks.saturating_mul(512)
    }

    /// The space that a writer's buffered bytes may add to that.
    fn buffered_bytes(&self) -> u64 {
        let large = self.file().filter(|file| file.objects.is_some() || self.size > INLINE_BYTES);
        large.map_or(0, |file| file.buffered_bytes.div_ceil(512).saturating_mul(512))
    }

    /// The space that xattrs, ACLs and a symlink's target take. A short ACL fits the inode.
    pub fn metadata_bytes(&self) -> u64 {
        let (target_bytes, default_acl) = match &self.body {
            Body::Symlink(target) => (target.len(), None),
            Body::Directory(dir) => (0, dir.default_acl.as_ref()),
            Body::File(_) | Body::Special(_) => (0, None),
        };
        let acl_bytes: usize = self.acl.iter().chain(default_acl).map(Acl::weight).sum();
        let bytes = u64::from(self.xattr_bytes) + target_bytes as u64;
        (bytes.div_ceil(512) + acl_bytes as u64 / 512) * 512
    }

    /// All the space taken, which is what quotas count.
    pub fn bytes(&self) -> u64 {
        self.data_bytes()
            .saturating_add(self.buffered_bytes())
            .saturating_add(self.metadata_bytes())
    }

    /// All the space taken, in units of 512 bytes.
    pub fn blocks(&self) -> u64 {
        self.bytes() / 512
    }

    /// The size that `stat` gives.
    pub fn shown_size(&self) -> u64 {
        if self.dir().is_some() { DIRECTORY_BYTES } else { self.size }
    }

    /// The mode after a write or a chown by someone without privilege. Setgid on a file that its
    /// group cannot execute grants nothing, and stays.
    pub fn unprivileged_mode(&self) -> u16 {
        self.mode & !(SETUID | if self.mode & 0o010 != 0 { SETGID } else { 0 })
    }

    /// Accounts for writes that reach up to `size`, the last of them made at `time`.
    pub fn wrote(&mut self, size: u64, time: Timestamp, now: Timestamp) {
        self.size = self.size.max(size);
        let time = if time.is_credible(now) { time } else { now };
        if let Some(file) = self.file_mut().filter(|file| time > file.written.credible(now)) {
            file.written = time;
            self.mtime = time;
            self.ctime = self.ctime.credible(now).max(time);
        }
    }

    /// Accounts for a read made at `time`, and says whether that was news.
    pub fn accessed(&mut self, time: Timestamp, now: Timestamp) -> bool {
        let news = time.credible(now) > self.read.credible(now);
        if news {
            (self.atime, self.read) = (time, time);
        }
        news
    }

    /// At least what this takes, in memory or encoded.
    pub fn weight(&self) -> usize {
        let acl = |acl: &Option<Acl>| acl.as_ref().map_or(0, Acl::weight);
        let component = |targets: usize, pool: &Option<String>| {
            96 + 4 * targets + pool.as_ref().map_or(0, String::len)
        };
        let body = match &self.body {
            Body::File(file) => {
                let parts = file.layout.components().iter();
                parts.map(|part| component(part.targets.len(), &part.pool)).sum::<usize>()
                    + file.objects.as_ref().map_or(0, |objects| 320 + 24 * objects.sizes.len())
            }
            Body::Directory(dir) => {
                let parts = dir.default_layout.iter().flat_map(|plan| &plan.components);
                let listed = |part: &ComponentPlan| match &part.spread {
                    Spread::Count { .. } => component(0, &part.pool),
                    Spread::Targets(targets) => component(targets.len(), &part.pool),
                };
                parts.map(listed).sum::<usize>() + acl(&dir.default_acl)
            }
            Body::Symlink(target) => target.len(),
            Body::Special(_) => 0,
        };
        size_of::<Self>() + acl(&self.acl) + body
    }

    /// Accounts for what an object server says of one object, with `length` taken from `stat`.
    pub fn absorb(&mut self, stripe: Stripe, length: u64, stat: &ObjectStat, now: Timestamp) {
        self.wrote(stripe.file_size(length), stat.written.credible(now), now);
        if let Some(objects) = self.objects_mut() {
            objects.observe(stripe.id, stat);
        }
    }
}
