//! Going through a tree on any filesystem, with threads that do the work on its files.
//!
//! Everything is reached from an open directory, so no symbolic link is followed below the top,
//! even one that takes a directory's place meanwhile.

pub(crate) mod descent;
pub(crate) mod meter;

use std::ffi::{OsStr, OsString};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use plait_proto::Timestamp;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat};

use crate::control::os_error;

/// Each level keeps a directory open. No path that the kernel takes is deeper.
const MAX_DEPTH: usize = 2048;
const JOBS_PER_THREAD: usize = 8;

#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Effort {
    /// How many threads to use
    #[arg(short = 'j', long, default_value_t = 16, value_name = "N")]
    #[arg(value_parser = clap::value_parser!(u16).range(1..=256))]
    pub(crate) threads: u16,
    /// Show no progress
    #[arg(short, long)]
    pub(crate) quiet: bool,
}

/// Runs `work` on threads for each job that `produce` sends, in the order sent.
pub(crate) fn in_parallel<J: Send>(
    threads: u16,
    work: impl Fn(J) + Sync,
    produce: impl FnOnce(&dyn Fn(J)),
) -> Result<()> {
    let (sender, jobs) = flume::bounded(JOBS_PER_THREAD * usize::from(threads));
    std::thread::scope(|scope| {
        for _ in 0..threads {
            let thread =
                std::thread::Builder::new().spawn_scoped(scope, || jobs.iter().for_each(&work));
            thread.context("cannot start a thread")?;
        }
        produce(&move |job| drop(sender.send(job)));
        Ok(())
    })
}

/// What `lstat` says.
#[derive(Clone, Copy)]
pub(crate) struct Facts(pub(crate) Stat);

#[allow(clippy::useless_conversion, clippy::unnecessary_cast)] // The types differ between architectures.
impl Facts {
    pub(crate) fn of(file: impl AsFd) -> Result<Self> {
        fs::fstat(file).map(Self).map_err(os_error)
    }

    /// `None` if there is no such name.
    pub(crate) fn at(dir: impl AsFd, name: impl AsRef<Path>) -> Result<Option<Self>> {
        match fs::statat(dir, name.as_ref(), AtFlags::SYMLINK_NOFOLLOW) {
            Err(rustix::io::Errno::NOENT) => Ok(None),
            stat => stat.map(|stat| Some(Self(stat))).map_err(os_error),
        }
    }

    pub(crate) fn kind(&self) -> FileType {
        FileType::from_raw_mode(self.0.st_mode)
    }

    pub(crate) fn size(&self) -> u64 {
        self.0.st_size as u64
    }

    pub(crate) fn links(&self) -> u64 {
        self.0.st_nlink.into()
    }

    /// The device and the inode.
    pub(crate) fn identity(&self) -> (u64, u64) {
        (self.0.st_dev.into(), self.0.st_ino.into())
    }

    pub(crate) fn atime(&self) -> Timestamp {
        Timestamp { seconds: self.0.st_atime.into(), nanos: self.0.st_atime_nsec as u32 }
    }

    pub(crate) fn mtime(&self) -> Timestamp {
        Timestamp { seconds: self.0.st_mtime.into(), nanos: self.0.st_mtime_nsec as u32 }
    }

    pub(crate) fn ctime(&self) -> Timestamp {
        Timestamp { seconds: self.0.st_ctime.into(), nanos: self.0.st_ctime_nsec as u32 }
    }
}

/// An open directory, with what the visitor keeps for it. It lives as long as any entry in it.
pub(crate) struct Dir<S> {
    pub(crate) fd: OwnedFd,
    pub(crate) path: PathBuf,
    pub(crate) state: S,
}

pub(crate) struct Entry<S> {
    pub(crate) dir: Arc<Dir<S>>,
    pub(crate) name: OsString,
    pub(crate) facts: Facts,
}

/// A FIFO that has taken a file's place does not make it wait.
pub(crate) fn open_at(dir: impl AsFd, name: impl AsRef<Path>, flags: OFlags) -> Result<OwnedFd> {
    let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    fs::openat(dir, name.as_ref(), flags, Mode::RUSR | Mode::WUSR).map_err(os_error)
}

/// The directory that has `path`, for use with the `*at` calls only, and the name in it.
pub(crate) fn split(path: &Path) -> Result<(OwnedFd, &Path, &OsStr)> {
    let names_a_directory =
        [&b"/"[..], b"/."].iter().any(|end| path.as_os_str().as_bytes().ends_with(end));
    let (dir, name) = match path.parent().zip(path.file_name()).filter(|_| !names_a_directory) {
        Some(parts) => parts,
        None => (path, OsStr::new(".")),
    };
    let place = if dir.as_os_str().is_empty() && name != "." { Path::new(".") } else { dir };
    let fd = fs::open(place, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty());
    Ok((fd.map_err(os_error)?, dir, name))
}

impl<S> Entry<S> {
    /// `state` is for the directory above. A symbolic link is itself, unless a slash follows it.
    pub(crate) fn top(path: &Path, state: S) -> Result<Self> {
        let (fd, dir, name) = split(path)?;
        let facts = Facts::at(&fd, name)?.ok_or_else(|| os_error(rustix::io::Errno::NOENT))?;
        Ok(Self { dir: Arc::new(Dir { fd, path: dir.into(), state }), name: name.into(), facts })
    }

    pub(crate) fn path(&self) -> PathBuf {
        if self.name == "." { self.dir.path.clone() } else { self.dir.path.join(&self.name) }
    }

    pub(crate) fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        let file = open_at(&self.dir.fd, &self.name, flags)?;
        ensure!(Facts::of(&file)?.identity() == self.facts.identity(), "it was replaced meanwhile");
        Ok(file)
    }
}

pub(crate) trait Visitor {
    type State;

    /// For a directory, before what is in it.
    fn enter(&mut self, entry: &Entry<Self::State>, fd: &OwnedFd) -> Result<Self::State>;
    /// For all else.
    fn visit(&mut self, entry: Entry<Self::State>) -> Result<()>;
    /// Says whether to go on.
    fn failed(&mut self, path: &Path, error: anyhow::Error) -> bool;

    fn is_done(&self) -> bool {
        false
    }
}

/// Depth first. A name that vanishes meanwhile is passed over.
pub(crate) fn crawl<V: Visitor>(top: Entry<V::State>, visitor: &mut V) {
    let (mut open, mut next) = (Vec::<(Arc<Dir<V::State>>, fs::Dir)>::new(), Some(top));
    while !visitor.is_done() {
        let (path, step) = match (next.take(), open.last_mut()) {
            (Some(entry), _) if entry.facts.kind() != FileType::Directory => {
                (entry.path(), visitor.visit(entry))
            }
            (Some(entry), _) => {
                let entered = descend(&entry, open.len(), visitor);
                (entry.path(), entered.map(|level| open.push(level)))
            }
            (None, None) => return,
            (None, Some((dir, names))) => match names.next() {
                Some(Ok(found)) => {
                    let name = OsStr::from_bytes(found.file_name().to_bytes());
                    if name == "." || name == ".." {
                        continue;
                    }
                    let entry = |facts| Entry { dir: dir.clone(), name: name.into(), facts };
                    (dir.path.join(name), Facts::at(&dir.fd, name).map(|f| next = f.map(entry)))
                }
                end => {
                    let path = dir.path.clone();
                    open.pop();
                    (path, end.transpose().map(drop).map_err(os_error))
                }
            },
        };
        if step.is_err_and(|error| !visitor.failed(&path, error)) {
            return;
        }
    }
}

fn descend<V: Visitor>(
    entry: &Entry<V::State>,
    depth: usize,
    visitor: &mut V,
) -> Result<(Arc<Dir<V::State>>, fs::Dir)> {
    ensure!(depth < MAX_DEPTH, "it lies more than {MAX_DEPTH} directories deep");
    let fd = entry.open(OFlags::DIRECTORY)?;
    let names = fs::Dir::new(fd.try_clone()?).map_err(os_error)?;
    let state = visitor.enter(entry, &fd)?;
    Ok((Arc::new(Dir { fd, path: entry.path(), state }), names))
}
