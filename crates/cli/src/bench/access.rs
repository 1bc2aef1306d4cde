//! The two ways to the files: a client of the library, or system calls.

use std::borrow::Cow;
use std::fs::{self, OpenOptions};
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use plait_client::{Client, Position, Writer};
use plait_proto::change::{Make, New, Place, Remove};
use plait_proto::control::Stats;
use plait_proto::rights::Caller;
use plait_proto::{FsError, Ino, Name, Use};
use rustix::fs::OFlags;
use rustix::process::{getegid, geteuid};

use super::pattern::Aligned;

/// One client's view of one directory. The calls of `Posix` block, and need a thread each.
#[derive(Clone)]
pub(super) enum Dir {
    Library(Client, Ino),
    Posix { path: PathBuf, has_direct_io: bool },
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    Read,
    Write,
    Create,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Cache {
    Use,
    Bypass,
}

pub(super) enum File {
    Library { client: Client, file: plait_client::File, uncached: bool },
    Posix(fs::File),
}

pub(super) enum Read<'a> {
    Parts(Vec<Bytes>),
    Whole(&'a [u8]),
}

impl Read<'_> {
    pub(super) fn joined(&self) -> Cow<'_, [u8]> {
        match self {
            Self::Parts(parts) => parts.concat().into(),
            Self::Whole(bytes) => (*bytes).into(),
        }
    }
}

fn place(dir: Ino, name: &str) -> Result<Place> {
    Ok(Place { dir, name: Name::new(name.as_bytes())? })
}

fn caller() -> Caller {
    Caller::new(geteuid().as_raw(), getegid().as_raw())
}

async fn make(client: &Client, dir: Ino, name: &str, what: New) -> Result<Ino> {
    let mode = if what == New::Directory { 0o700 } else { 0o600 };
    let name = Some(place(dir, name)?.name);
    Ok(client.make(Make { dir, name, what, mode, umask: 0, caller: caller() }).await?.ino)
}

fn open(path: &Path, mode: Mode, direct: bool) -> io::Result<fs::File> {
    let flags = if direct { OFlags::DIRECT } else { OFlags::empty() };
    let mut options = OpenOptions::new();
    options.read(true).write(mode != Mode::Read).create_new(mode == Mode::Create);
    options.mode(0o600).custom_flags(flags.bits() as i32).open(path)
}

/// Whether a new file at `path` takes `O_DIRECT` in blocks of this size.
pub(super) fn takes_direct_io(path: &Path, block_bytes: usize) -> Result<bool> {
    let block = Aligned::filled(block_bytes, |_| ());
    let tried = open(path, Mode::Create, true).and_then(|file| file.write_all_at(&block, 0));
    let _ = fs::remove_file(path);
    match tried {
        Err(error) if error.kind() == io::ErrorKind::InvalidInput => Ok(false),
        tried => tried.map(|()| true).context("cannot write a file"),
    }
}

impl Dir {
    pub(super) fn stats(&self) -> Option<Stats> {
        match self {
            Self::Library(client, _) => Some(client.stats()),
            Self::Posix { .. } => None,
        }
    }

    pub(super) async fn make_dir(&self, name: &str) -> Result<()> {
        match self {
            Self::Library(client, dir) => make(client, *dir, name, New::Directory).await.map(drop),
            Self::Posix { path, .. } => Ok(fs::create_dir(path.join(name))?),
        }
    }

    pub(super) async fn enter(&self, name: &str) -> Result<Self> {
        Ok(match self {
            Self::Library(client, dir) => {
                Self::Library(client.clone(), client.lookup(place(*dir, name)?).await?.attr.ino)
            }
            Self::Posix { path, has_direct_io } => {
                Self::Posix { path: path.join(name), has_direct_io: *has_direct_io }
            }
        })
    }

    pub(super) async fn open(&self, name: &str, mode: Mode, cache: Cache) -> Result<File> {
        let uncached = cache == Cache::Bypass;
        Ok(match self {
            Self::Library(client, dir) => {
                client.pace().await;
                let ino = match mode {
                    Mode::Create => make(client, *dir, name, New::File(Use::Writing)).await?,
                    _ => client.lookup(place(*dir, name)?).await?.attr.ino,
                };
                let file = client.open(ino, mode != Mode::Read).await?;
                File::Library { client: client.clone(), file, uncached }
            }
            Self::Posix { path, has_direct_io } => {
                File::Posix(open(&path.join(name), mode, uncached && *has_direct_io)?)
            }
        })
    }

    pub(super) async fn size_of(&self, name: &str) -> Result<u64> {
        Ok(match self {
            Self::Library(client, dir) => {
                client.pace().await;
                client.lookup(place(*dir, name)?).await?.attr.size
            }
            Self::Posix { path, .. } => fs::symlink_metadata(path.join(name))?.len(),
        })
    }

    /// Removes a file, if it is there.
    pub(super) async fn remove(&self, name: &str) -> Result<()> {
        match self {
            Self::Library(client, dir) => {
                let remove =
                    Remove { place: place(*dir, name)?, directory: false, caller: caller() };
                match client.remove(remove).await {
                    Err(FsError::NotFound) => Ok(()),
                    removed => Ok(removed?),
                }
            }
            Self::Posix { path, .. } => match fs::remove_file(path.join(name)) {
                Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
                removed => Ok(removed?),
            },
        }
    }

    /// Ends the client's session.
    pub(super) async fn disconnect(&self) -> Result<()> {
        match self {
            Self::Library(client, _) => Ok(client.shutdown().await?),
            Self::Posix { .. } => Ok(()),
        }
    }
}

impl File {
    /// Reads all of `length` bytes. A system call needs `memory` for them.
    pub(super) async fn read<'a>(
        &self,
        (offset, length): (u64, u64),
        memory: &'a mut Aligned,
    ) -> Result<Read<'a>> {
        match self {
            Self::Library { client, file, uncached } => {
                client.pace().await;
                let hold = client.hold_to_read(file, false).await?;
                let parts = client.read(file, &hold, offset, length as u32, *uncached).await?;
                let got: usize = parts.iter().map(Bytes::len).sum();
                ensure!(got as u64 == length, "the file is shorter than what was written to it");
                Ok(Read::Parts(parts))
            }
            Self::Posix(file) => {
                let buffer = memory.first(length as usize);
                file.read_exact_at(buffer, offset)?;
                Ok(Read::Whole(buffer))
            }
        }
    }

    pub(super) async fn write(&self, offset: u64, data: Bytes) -> Result<()> {
        match self {
            Self::Library { client, file, uncached } => {
                client.pace().await;
                let hold = client.hold_to_write(file, Writer::Plain, false).await?;
                client.write(file, &hold, Position::At(offset), data, *uncached).await?;
                Ok(())
            }
            Self::Posix(file) => Ok(file.write_all_at(&data, offset)?),
        }
    }

    pub(super) async fn sync(&self) -> Result<()> {
        match self {
            Self::Library { client, file, .. } => Ok(client.fsync(file).await?),
            Self::Posix(file) => Ok(file.sync_all()?),
        }
    }

    pub(super) async fn close(self) -> Result<()> {
        match self {
            Self::Library { client, file, .. } => {
                let flushed = client.flush(&file, None).await;
                client.close(&file).await;
                Ok(flushed?)
            }
            Self::Posix(file) => Ok(nix::unistd::close(file)?),
        }
    }
}
