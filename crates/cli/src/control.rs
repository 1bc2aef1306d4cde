//! Asking a mount by ioctl, which needs no key.

use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use plait_proto::FsError;
use plait_proto::control::{self, BUFFER_BYTES, IOCTL, Request, Response, Stats};
use rustix::fs::{FileType, Mode, OFlags, Stat};
use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater};

use crate::crawl::descent::Descent;
use crate::crawl::open_at;
use crate::mount::table::Table;

pub(crate) const WRONG_ANSWER: &str =
    "the mount's answer makes no sense; use the version of plait that mounted it";

#[derive(Debug, thiserror::Error)]
#[error("the mount's daemon has ended; mount it again, with `plait up` or `plait mount`")]
struct DeadMount;

#[derive(Debug, thiserror::Error)]
#[error("it is not on a Plait filesystem; `plait df` lists those that are mounted")]
pub(crate) struct NotPlait;

pub(crate) fn os_error(errno: Errno) -> anyhow::Error {
    match errno {
        Errno::NOTCONN | Errno::CONNABORTED => DeadMount.into(),
        errno => std::io::Error::from(errno).into(),
    }
}

/// Something on a Plait mount, found but not opened: a FIFO or a device has felt nothing.
pub(crate) struct Located {
    handle: OwnedFd,
    pub(crate) mount_point: PathBuf,
    is_writable: bool,
}

impl Located {
    pub(crate) fn new(path: &Path, mounts: &Table) -> Result<Self> {
        Self::with(path, OFlags::empty(), mounts)
    }

    /// A symbolic link is not followed.
    pub(crate) fn itself(path: &Path, mounts: &Table) -> Result<Self> {
        Self::with(path, OFlags::NOFOLLOW, mounts)
    }

    fn with(path: &Path, flags: OFlags, mounts: &Table) -> Result<Self> {
        let handle = rustix::fs::open(path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        Self::of(handle.map_err(os_error)?, mounts)
    }

    /// `path` is relative to the top of `descent`. No symbolic link is followed.
    pub(crate) fn below(descent: &mut Descent, path: &Path, mounts: &Table) -> Result<Self> {
        let (dir, name) = descent.reach(path)?;
        Self::of(open_at(dir, name, OFlags::PATH)?, mounts)
    }

    fn of(handle: OwnedFd, mounts: &Table) -> Result<Self> {
        let mount = mounts.holding(&handle)?.ok_or(NotPlait)?;
        Ok(Self { mount_point: mount.point.clone(), is_writable: mount.is_writable(), handle })
    }

    /// For reaching what is below this directory.
    pub(crate) fn descent(&self) -> Result<Descent> {
        Ok(Descent::new(self.handle.try_clone()?))
    }

    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.is_writable { Ok(()) } else { Err(FsError::ReadOnly.into()) }
    }

    pub(crate) fn stat(&self) -> Result<(FileType, Stat)> {
        let stat = rustix::fs::fstat(&self.handle).map_err(os_error)?;
        Ok((FileType::from_raw_mode(stat.st_mode), stat))
    }

    /// Opens the very file that was found, with the kernel's check of its permissions.
    pub(crate) fn open(&self, flags: OFlags) -> Result<OwnedFd> {
        let link = format!("/proc/self/fd/{}", self.handle.as_raw_fd());
        rustix::fs::open(link, flags | OFlags::CLOEXEC, Mode::empty()).map_err(os_error)
    }
}

/// The path given, else the working directory if that is on Plait, else the only Plait mount.
pub(crate) fn or_a_mount(path: Option<&Path>, mounts: &Table) -> Result<PathBuf> {
    let here =
        Some(Path::new(".")).filter(|here| path.is_none() && Located::new(here, mounts).is_ok());
    match (path.or(here), &Vec::from_iter(mounts.plait_mounts())[..]) {
        (Some(path), _) => Ok(path.to_owned()),
        (None, [only]) => Ok(only.point.clone()),
        (None, []) => bail!("no Plait filesystem is mounted; see `plait mount --help`"),
        (None, _) => bail!("Plait is mounted in several places; name one"),
    }
}

/// Asks the mount that holds `path` about itself or the cluster. Returns the mount point too.
pub(crate) fn ask_mount(
    path: &Path,
    mounts: &Table,
    request: &Request,
) -> Result<(PathBuf, Response)> {
    let found = Located::new(path, mounts)?;
    // A directory, because opening a file would disturb those who write it.
    let dir = found.open(OFlags::DIRECTORY).or_else(|first_error| {
        let parent = path.canonicalize().ok().and_then(|path| Some(path.parent()?.to_owned()));
        let others = [Some(found.mount_point.clone()), parent].into_iter().flatten();
        others
            .filter_map(|other| Located::new(&other, mounts).ok())
            .filter(|other| other.mount_point == found.mount_point)
            .find_map(|other| other.open(OFlags::DIRECTORY).ok())
            .ok_or(first_error)
    })?;
    Ok((found.mount_point, ask(dir, request)?))
}

/// `file` must be a file or a directory on a Plait mount.
pub(crate) fn ask(file: impl AsFd, request: &Request) -> Result<Response> {
    control::exchange(request, |buffer| {
        // SAFETY: the opcode declares a buffer of BUFFER_BYTES that is read and written, so FUSE
        // copies no more than that either way; and any bytes are a valid array of bytes.
        #[allow(unsafe_code)]
        let result = unsafe {
            let call = Updater::<{ IOCTL as Opcode }, [u8; BUFFER_BYTES]>::new(buffer);
            rustix::ioctl::ioctl(&file, call)
        };
        result.map_err(|errno| match errno {
            Errno::NOTTY | Errno::NOSYS | Errno::OPNOTSUPP => anyhow!(WRONG_ANSWER),
            errno => os_error(errno),
        })
    })
}

pub(crate) fn stats(path: &Path) -> Result<Stats> {
    match ask_mount(path, &Table::read()?, &Request::Stats)?.1 {
        Response::Stats(stats) => Ok(stats),
        _ => bail!(WRONG_ANSWER),
    }
}

pub(crate) enum Health {
    /// It answers, with its counters unless the caller may not read its top directory.
    Alive(Option<Stats>),
    /// Its daemon has ended, or its connection was aborted.
    Dead,
    Failing(anyhow::Error),
}

/// Runs `work` on a thread that is left behind if a mount keeps it waiting.
pub(crate) fn within<T: Send + 'static>(
    limit: Duration,
    work: impl FnOnce() -> Result<T> + Send + 'static,
) -> Result<Option<T>> {
    let (send, receive) = mpsc::channel();
    let thread = std::thread::Builder::new().spawn(move || drop(send.send(work())));
    thread.context("cannot start a thread")?;
    receive.recv_timeout(limit).ok().transpose()
}

/// Tries the mount on `point`, even if it is wedged.
pub(crate) fn probe(point: &Path, limit: Duration) -> Health {
    let point = point.to_owned();
    let attempt = move || {
        // No cache answers this, so it shows that the daemon and the MDS are there.
        rustix::fs::statvfs(&point).map_err(os_error)?;
        anyhow::Ok(stats(&point).ok())
    };
    match within(limit, attempt).and_then(|answer| answer.context("the mount does not answer")) {
        Ok(stats) => Health::Alive(stats),
        Err(error) if error.is::<DeadMount>() => Health::Dead,
        Err(error) => Health::Failing(error),
    }
}
