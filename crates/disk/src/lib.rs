//! A server's directory: formatted once, labelled, and locked while it is served.
//!
//! Internal to Plait; the crate has no stable API.

mod mark;

use std::fs::{self, File, TryLockError};
use std::io::{self, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use plait_proto::cluster::Space;
use plait_proto::codec;
use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::mark::{CacheId, Mark};

/// The format of everything in a server's directory. The MDS upgrades a store of an earlier one.
/// A target has needed no upgrade so far.
pub const FORMAT_VERSION: u32 = 2;

const LABEL: &str = "plait-label";
const NEW_LABEL: &str = "plait-label.new";
const MAX_LABEL_BYTES: u64 = 4096;

/// What a directory is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Metadata,
    Target,
}

impl Purpose {
    fn magic(self) -> &'static [u8; 8] {
        match self {
            Self::Metadata => b"PLAITMDT",
            Self::Target => b"PLAITOST",
        }
    }

    /// A label is the magic, the version, the content, and a checksum of those.
    pub fn decode_label<L: DeserializeOwned>(self, bytes: &[u8]) -> Result<L, Problem> {
        codec::decode(self.split_label(bytes)?.1).map_err(|_| Problem::Damaged)
    }

    /// The format, and the content.
    fn split_label(self, bytes: &[u8]) -> Result<(u32, &[u8]), Problem> {
        let (body, sum) = bytes.split_last_chunk::<4>().ok_or(Problem::Damaged)?;
        let (magic, rest) = body.split_first_chunk::<8>().ok_or(Problem::Damaged)?;
        let (version, content) = rest.split_first_chunk::<4>().ok_or(Problem::Damaged)?;
        if codec::checksum([body]) != u32::from_le_bytes(*sum) {
            return Err(Problem::Damaged);
        }
        if magic != self.magic() {
            return Err(Problem::OtherPurpose(self));
        }
        match u32::from_le_bytes(*version) {
            known @ 1..=FORMAT_VERSION => Ok((known, content)),
            0 => Err(Problem::Damaged),
            newer => Err(Problem::TooNew(newer)),
        }
    }

    fn noun(self) -> &'static str {
        match self {
            Self::Metadata => "metadata store",
            Self::Target => "target",
        }
    }
}

#[derive(Debug, thiserror::Error)]
#[error("{}: {problem}", dir.display())]
pub struct HomeError {
    pub dir: PathBuf,
    pub problem: Problem,
}

#[derive(Debug, thiserror::Error)]
pub enum Problem {
    #[error("it is already formatted; to destroy what it holds, empty the directory yourself")]
    Formatted,
    #[error("it is not empty (it has {0:?}); format only an empty directory")]
    NotEmpty(std::ffi::OsString),
    #[error(
        "it is not a formatted {}; if its disk is not mounted, mount it, and if it is new, \
         run `plait format`", .0.noun()
    )]
    Unformatted(Purpose),
    #[error("it is not a {}; check the paths in the config", .0.noun())]
    OtherPurpose(Purpose),
    #[error("another server is using it; stop that one, or give this one its own directory")]
    InUse,
    #[error(
        "its format is version {0}, and this plait knows up to {FORMAT_VERSION}; upgrade plait"
    )]
    TooNew(u32),
    #[error("its {LABEL} file is damaged; check the disk, and restore the file from a backup")]
    Damaged,
    #[error("{0}; check the directory's permissions and its disk")]
    Io(#[from] io::Error),
}

/// What both servers need of the storage that they have claimed. The simulation has its own.
pub trait Disk: Send + Sync + 'static {
    fn space(&self) -> io::Result<Space>;
    fn cache(&self) -> CacheId;
    fn mark(&self) -> io::Result<Mark>;
    /// Durably.
    fn set_mark(&self, mark: Mark) -> io::Result<()>;
}

/// A directory that this process alone serves, until it is dropped.
#[derive(Debug)]
pub struct Home {
    dir: PathBuf,
    purpose: Purpose,
    /// Locked with `flock`, which the kernel frees however the process ends.
    handle: File,
}

impl Home {
    /// Checks that `dir` could be formatted, and changes nothing.
    pub fn check_blank(dir: &Path) -> Result<(), HomeError> {
        within(dir, || match fs::read_dir(dir) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
            Ok(_) if dir.join(LABEL).exists() => Err(Problem::Formatted),
            entries => entries?.try_for_each(|entry| match entry?.file_name() {
                name if name == "lost+found" => Ok(()),
                name => Err(Problem::NotEmpty(name)),
            }),
        })
    }

    /// Claims a blank directory. It counts as formatted once [`Home::set_label`] has returned.
    pub fn create(dir: &Path, purpose: Purpose) -> Result<Self, HomeError> {
        Self::check_blank(dir)?;
        within(dir, || Ok(fs::create_dir_all(dir)?))?;
        let home = within(dir, || Self::lock(dir, purpose))?;
        Self::check_blank(dir)?;
        within(dir, || {
            // It holds every user's data, whatever the modes of their files.
            home.handle.set_permissions(fs::Permissions::from_mode(0o700))?;
            Ok(File::open(dir.join(".."))?.sync_all()?)
        })?;
        Ok(home)
    }

    /// Locks a formatted directory and reads its label.
    pub fn open<L: DeserializeOwned>(dir: &Path, purpose: Purpose) -> Result<(Self, L), HomeError> {
        within(dir, || {
            let missing = |problem| match problem {
                Problem::Io(e) if e.kind() == io::ErrorKind::NotFound => {
                    Problem::Unformatted(purpose)
                }
                other => other,
            };
            let home = Self::lock(dir, purpose).map_err(missing)?;
            let label = purpose.decode_label(&home.read_label().map_err(missing)?)?;
            Ok((home, label))
        })
    }

    fn lock(dir: &Path, purpose: Purpose) -> Result<Self, Problem> {
        let handle = File::open(dir)?;
        match handle.try_lock() {
            Ok(()) => Ok(Self { dir: dir.to_owned(), purpose, handle }),
            Err(TryLockError::WouldBlock) => Err(Problem::InUse),
            Err(TryLockError::Error(error)) => Err(error.into()),
        }
    }

    fn read_label(&self) -> Result<Vec<u8>, Problem> {
        let mut bytes = Vec::new();
        let file = File::open(self.dir.join(LABEL))?;
        io::Read::read_to_end(&mut io::Read::take(file, MAX_LABEL_BYTES), &mut bytes)?;
        Ok(bytes)
    }

    /// The format that the label names. [`Home::set_label`] makes it the present one.
    pub fn format(&self) -> Result<u32, HomeError> {
        within(&self.dir, || Ok(self.purpose.split_label(&self.read_label()?)?.0))
    }

    /// Replaces the label, atomically and durably.
    pub fn set_label<L: Serialize>(&self, label: &L) -> Result<(), HomeError> {
        within(&self.dir, || {
            let mut bytes = [&self.purpose.magic()[..], &FORMAT_VERSION.to_le_bytes()].concat();
            codec::encode_into(label, &mut bytes).map_err(io::Error::other)?;
            bytes.extend(codec::checksum([&bytes]).to_le_bytes());
            let mut file = File::create(self.dir.join(NEW_LABEL))?;
            file.write_all(&bytes)?;
            file.sync_all()?;
            fs::rename(self.dir.join(NEW_LABEL), self.dir.join(LABEL))?;
            Ok(self.handle.sync_all()?)
        })
    }

    pub fn path(&self) -> &Path {
        &self.dir
    }
}

impl Disk for Home {
    fn cache(&self) -> CacheId {
        CacheId::of(&self.handle)
    }

    fn mark(&self) -> io::Result<Mark> {
        Mark::read(&self.dir)
    }

    fn set_mark(&self, mark: Mark) -> io::Result<()> {
        mark.write(&self.dir)
    }

    fn space(&self) -> io::Result<Space> {
        let stat = rustix::fs::fstatvfs(&self.handle)?;
        let bytes = |blocks: u64| blocks.saturating_mul(stat.f_frsize);
        Ok(Space {
            total_bytes: bytes(stat.f_blocks),
            used_bytes: bytes(stat.f_blocks.saturating_sub(stat.f_bfree)),
            available_bytes: bytes(stat.f_bavail),
            total_inodes: stat.f_files,
            free_inodes: stat.f_favail,
        })
    }
}

impl Drop for Home {
    fn drop(&mut self) {
        // Closing is not enough while a child that another thread forked has yet to exec.
        drop(self.handle.unlock());
    }
}

fn within<T>(dir: &Path, work: impl FnOnce() -> Result<T, Problem>) -> Result<T, HomeError> {
    work().map_err(|problem| HomeError { dir: dir.to_owned(), problem })
}
