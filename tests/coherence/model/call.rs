//! The calls that the model test makes, and how to make one in a directory tree.

use std::collections::HashSet;
use std::fs::{self, File, FileTimes, Metadata, Permissions};
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt, chown, symlink};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use rustix::fs::{self as sys, CWD, FallocateFlags, Mode, OFlags, RenameFlags, XattrFlags};

/// Descriptors open at once.
pub(super) const SLOTS: usize = 8;
/// Times that a call sets are before this, in 2001; times from the clock are after.
pub(super) const SET_TIMES_END: Duration = Duration::from_secs(1_000_000_000);

#[derive(Clone, Debug)]
pub(super) enum Call {
    Path(PathBuf, PathCall),
    Slot(usize, SlotCall),
}

#[derive(Clone, Debug)]
pub(super) enum PathCall {
    Open { slot: usize, flags: OFlags },
    Put(Bytes),
    Get,
    Stat,
    List,
    MakeDirectory,
    RemoveDirectory,
    Unlink,
    Link(PathBuf),
    Symlink(PathBuf),
    ReadLink,
    Rename(PathBuf, RenameFlags),
    Chmod(u32),
    Chown(u32),
    SetTime(Duration),
    SetXattr(&'static str, Bytes, XattrFlags),
    RemoveXattr(&'static str),
    Xattrs,
}

#[derive(Clone, Debug)]
pub(super) enum SlotCall {
    Close,
    Read { offset: u64, length: usize },
    Write { offset: u64, bytes: Bytes },
    Truncate(u64),
    Allocate { offset: u64, length: u64, flags: FallocateFlags },
    Fstat,
    SeekEnd,
    Sync,
}

/// Stands for random bytes, so that a call prints briefly.
#[derive(Clone, Copy, Debug)]
pub(super) struct Bytes {
    pub(super) length: usize,
    pub(super) seed: u64,
}

impl Bytes {
    fn expand(self) -> Vec<u8> {
        let mut bytes = vec![0; self.length];
        fastrand::Rng::with_seed(self.seed).fill(&mut bytes);
        bytes
    }
}

#[derive(Debug, PartialEq)]
pub(super) enum Outcome {
    Done,
    Failed(Option<i32>),
    Number(u64),
    Data(Vec<u8>),
    Lines(Vec<String>),
    Stat(Stat),
}

/// The attributes on which two filesystems must agree.
#[derive(Debug, PartialEq)]
pub(super) struct Stat {
    mode: String,
    owners: (u32, u32),
    links: u64,
    size: Option<u64>,
    /// `None` if it comes from the clock.
    set_mtime: Option<(i64, i64)>,
}

/// One side of the comparison: the open descriptors.
#[derive(Default)]
pub(super) struct Side {
    slots: [Option<File>; SLOTS],
    /// Files on which filesystems may differ about whether the last call moved the mtime.
    vague_mtimes: HashSet<u64>,
}

impl Side {
    pub(super) fn is_open(&self, slot: usize) -> bool {
        self.slots[slot].is_some()
    }

    /// Whether a descriptor is open, by this kernel's account, in a directory below `root`.
    pub(super) fn pins_directory_in(&self, root: &Path) -> bool {
        self.slots.iter().flatten().any(|file| {
            let path = fs::read_link(format!("/proc/self/fd/{}", file.as_raw_fd())).unwrap();
            path.strip_prefix(root).is_ok_and(|below| below.components().count() > 1)
        })
    }

    pub(super) fn close_all(&mut self) {
        self.slots = Default::default();
    }

    pub(super) fn apply(&mut self, root: &Path, call: &Call) -> Outcome {
        let result = match call {
            Call::Path(path, call) => self.on_path(root, &root.join(path), call),
            Call::Slot(slot, call) => self.on_slot(*slot, call),
        };
        result.unwrap_or_else(|error| Outcome::Failed(error.raw_os_error()))
    }

    fn on_path(&mut self, root: &Path, path: &Path, call: &PathCall) -> io::Result<Outcome> {
        match call {
            PathCall::Open { slot, flags } => {
                let file =
                    File::from(sys::open(path, *flags | OFlags::CLOEXEC, Mode::from(0o664))?);
                // Nothing keeps a removed directory for a descriptor on another node.
                self.slots[*slot] = file.metadata()?.is_file().then_some(file);
            }
            PathCall::Put(bytes) => fs::write(path, bytes.expand())?,
            PathCall::Get => return Ok(Outcome::Data(fs::read(path)?)),
            PathCall::Stat => return Ok(self.stat(&fs::symlink_metadata(path)?)),
            PathCall::List => {
                let line = |entry: io::Result<fs::DirEntry>| {
                    let entry = entry?;
                    let kind = entry.file_type()?;
                    Ok(format!("{:?} {} {}", entry.file_name(), kind.is_dir(), kind.is_symlink()))
                };
                return sorted(fs::read_dir(path)?.map(line));
            }
            PathCall::MakeDirectory => fs::create_dir(path)?,
            PathCall::RemoveDirectory => fs::remove_dir(path)?,
            PathCall::Unlink => fs::remove_file(path)?,
            PathCall::Link(to) => fs::hard_link(path, root.join(to))?,
            PathCall::Symlink(target) => symlink(target, path)?,
            PathCall::ReadLink => return sorted([Ok(fs::read_link(path)?.display().to_string())]),
            PathCall::Rename(to, flags) => {
                sys::renameat_with(CWD, path, CWD, root.join(to), *flags)?
            }
            PathCall::Chmod(mode) => fs::set_permissions(path, Permissions::from_mode(*mode))?,
            PathCall::Chown(id) => chown(path, Some(*id), Some(id + 1))?,
            PathCall::SetTime(time) => {
                let file = File::open(path)?;
                file.set_times(FileTimes::new().set_modified(SystemTime::UNIX_EPOCH + *time))?;
                self.vague_mtimes.remove(&file.metadata()?.ino());
            }
            PathCall::SetXattr(name, value, flags) => {
                sys::lsetxattr(path, *name, &value.expand(), *flags)?;
            }
            PathCall::RemoveXattr(name) => sys::lremovexattr(path, *name)?,
            PathCall::Xattrs => {
                let mut names = [0; 1024];
                let length = sys::llistxattr(path, &mut names)?;
                let names = names[..length].split(|&byte| byte == 0);
                return sorted(names.filter(|name| name.starts_with(b"user.")).map(|name| {
                    let mut value = [0; 1024];
                    let length = sys::lgetxattr(path, name, &mut value)?;
                    Ok(format!("{} {}", name.escape_ascii(), value[..length].escape_ascii()))
                }));
            }
        }
        Ok(Outcome::Done)
    }

    fn on_slot(&mut self, slot: usize, call: &SlotCall) -> io::Result<Outcome> {
        let file = self.slots[slot].as_ref().expect("calls are chosen for open slots");
        match *call {
            SlotCall::Close => self.slots[slot] = None,
            SlotCall::Read { offset, length } => {
                let mut data = vec![0; length];
                let length = file.read_at(&mut data, offset)?;
                data.truncate(length);
                return Ok(Outcome::Data(data));
            }
            SlotCall::Write { offset, bytes } => {
                return Ok(Outcome::Number(file.write_at(&bytes.expand(), offset)? as u64));
            }
            SlotCall::Truncate(size) => file.set_len(size)?,
            SlotCall::Allocate { offset, length, flags } => {
                sys::fallocate(file, flags, offset, length)?;
                self.vague_mtimes.insert(file.metadata()?.ino());
            }
            SlotCall::Fstat => return Ok(self.stat(&file.metadata()?)),
            SlotCall::SeekEnd => {
                return Ok(Outcome::Number(sys::seek(file, sys::SeekFrom::End(0))?));
            }
            SlotCall::Sync => file.sync_data()?,
        }
        Ok(Outcome::Done)
    }

    fn stat(&self, meta: &Metadata) -> Outcome {
        let is_set = meta.mtime() < SET_TIMES_END.as_secs() as i64;
        let is_sure = is_set && !self.vague_mtimes.contains(&meta.ino());
        Outcome::Stat(Stat {
            mode: format!("{:o}", meta.mode()),
            owners: (meta.uid(), meta.gid()),
            links: meta.nlink(),
            size: (!meta.is_dir()).then_some(meta.len()),
            set_mtime: is_sure.then_some((meta.mtime(), meta.mtime_nsec())),
        })
    }
}

fn sorted(lines: impl IntoIterator<Item = io::Result<String>>) -> io::Result<Outcome> {
    let mut lines = lines.into_iter().collect::<io::Result<Vec<_>>>()?;
    lines.sort();
    Ok(Outcome::Lines(lines))
}
