//! Pid files that cannot lie.
//!
//! A daemon holds an fcntl lock on its pid file: a write lock while it serves, a read lock while
//! it stops. The kernel names the holder and drops the lock when it dies, so a stale, copied or
//! edited file never gets a stranger signalled.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail};
use rustix::fs::{FlockOperation, Mode, OFlags, fcntl_lock};
use rustix::io::Errno;
use rustix::process::{Flock, FlockType, Pid, Signal, fcntl_getlk, kill_process};

use crate::output::shown;

/// Only a parent can wait for a process on every kernel that we support; others must look.
const LOOK_EVERY: Duration = Duration::from_millis(2);
/// How long a killed process may take to give back its memory, ports and locks.
pub(crate) const DYING: Duration = Duration::from_secs(10);

pub(crate) struct PidFile {
    /// Never closed: the lock must last as long as the process.
    file: ManuallyDrop<File>,
    path: PathBuf,
}

impl PidFile {
    pub(crate) fn create(path: &Path) -> Result<Self> {
        let mut options = File::options();
        options.read(true).write(true).create(true).mode(0o644);
        let mut file = options.custom_flags(OFlags::NOFOLLOW.bits() as i32).open(path)?;
        match fcntl_lock(&file, FlockOperation::NonBlockingLockExclusive) {
            Err(Errno::AGAIN | Errno::ACCESS) => {
                bail!("a running daemon holds it; stop that one, or name another --pid-file")
            }
            other => other?,
        }
        file.set_len(0)?;
        file.write_all(format!("{}\n", std::process::id()).as_bytes())?;
        Ok(Self { file: ManuallyDrop::new(file), path: std::path::absolute(path)? })
    }

    pub(crate) fn mark_stopping(&self) {
        // Downgrading our own lock conflicts with nobody.
        let _ = fcntl_lock(&*self.file, FlockOperation::NonBlockingLockShared);
    }

    pub(crate) fn remove(&self) -> io::Result<()> {
        remove(&self.path)
    }
}

pub(crate) fn remove(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(()),
        other => other,
    }
}

pub(crate) fn parse(text: &[u8]) -> Option<Pid> {
    let number = str::from_utf8(text).ok()?.trim().parse().ok();
    number.filter(|pid| *pid > 0).and_then(Pid::from_raw)
}

/// The daemon behind a pid file.
pub(crate) struct Process {
    pid: Pid,
    /// Its directory in /proc, which never comes to mean another process with the same id.
    proc_dir: OwnedFd,
    stopping: bool,
}

impl Process {
    pub(crate) fn find(pid_file: &Path) -> Result<Option<Self>> {
        Self::holder(pid_file).with_context(|| format!("cannot check {}", shown(pid_file)))
    }

    fn holder(pid_file: &Path) -> Result<Option<Self>> {
        let flags = OFlags::NOFOLLOW | OFlags::NONBLOCK | OFlags::CLOEXEC;
        let file = match rustix::fs::open(pid_file, flags, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            other => File::from(other?),
        };
        let lock = fcntl_getlk(&file, &Flock::from(FlockType::WriteLock))?;
        let mut text = Vec::new();
        (&file).take(32).read_to_end(&mut text)?;
        let named = parse(&text);
        match lock {
            Some(Flock { typ: FlockType::WriteLock, pid, .. }) => {
                let pid = pid.context("its daemon runs in another container; run this there")?;
                Ok(Self::open(pid, false))
            }
            // Anyone who can read the file can take a read lock, so the text must agree.
            Some(Flock { pid: Some(pid), .. }) if Some(pid) == named => Ok(Self::open(pid, true)),
            _ => {
                // A dying process drops this lock a moment before its ports and its directory.
                let dying = named.and_then(|pid| Self::open(pid, true)).filter(Self::is_doomed);
                dying.map(|process| process.wait(Instant::now() + DYING));
                Ok(None)
            }
        }
    }

    fn open(pid: Pid, stopping: bool) -> Option<Self> {
        let flags = OFlags::DIRECTORY | OFlags::CLOEXEC;
        let proc_dir = rustix::fs::open(format!("/proc/{pid}"), flags, Mode::empty()).ok()?;
        Some(Self { pid, proc_dir, stopping })
    }

    fn status(&self, field: &str) -> Option<String> {
        let fd = rustix::fs::openat(&self.proc_dir, "status", OFlags::CLOEXEC, Mode::empty());
        let text = io::read_to_string(File::from(fd.ok()?)).ok()?;
        let value = text.lines().find_map(|line| line.strip_prefix(field)?.strip_prefix(':'));
        value.map(|value| value.trim().to_owned())
    }

    fn is_zombie(&self) -> bool {
        self.status("State").is_none_or(|state| state.starts_with(['Z', 'X']))
    }

    fn has_pending(&self, signal: Signal) -> bool {
        let pending = self.status("ShdPnd").and_then(|mask| u64::from_str_radix(&mask, 16).ok());
        pending.is_some_and(|mask| mask >> (signal.as_raw() - 1) & 1 == 1)
    }

    pub(crate) fn is_doomed(&self) -> bool {
        self.is_zombie() || self.has_pending(Signal::KILL)
    }

    /// False as soon as `kill` has returned, though the process may take a while to notice.
    pub(crate) fn is_serving(&self) -> bool {
        let told_to_stop = [Signal::TERM, Signal::INT].map(|signal| self.has_pending(signal));
        !(self.stopping || self.is_doomed() || told_to_stop.contains(&true))
    }

    /// The main thread is a zombie while the others are still closing files.
    fn is_gone(&self) -> bool {
        self.is_zombie() && self.status("Threads").is_none_or(|count| count == "1" || count == "0")
    }

    pub(crate) fn signal(&self, signal: Signal) -> Result<()> {
        match if self.is_gone() { Ok(()) } else { kill_process(self.pid, signal) } {
            Ok(()) | Err(Errno::SRCH) => Ok(()),
            Err(error) => bail!(
                "cannot signal process {}: {error}; run this as the user who started it",
                self.pid
            ),
        }
    }

    /// Whether it has ended by the deadline.
    pub(crate) fn wait(&self, deadline: Instant) -> bool {
        while !self.is_gone() {
            if Instant::now() >= deadline {
                return false;
            }
            std::thread::sleep(LOOK_EVERY);
        }
        true
    }
}
