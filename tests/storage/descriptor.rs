//! A file that is open in a process of its own.
//!
//! In this process, each command that any test starts would close a copy of the descriptor. That
//! flushes the file at random moments, and can wait for the very server that is being started.

use std::io::{BufRead, BufReader, Read, Write};
use std::path::Path;
use std::process::{Child, ChildStdout, Command, Stdio};

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

/// A call that hangs is ended by the cluster's watchdog.
pub(crate) struct Descriptor {
    holder: Child,
    answers: BufReader<ChildStdout>,
}

impl Descriptor {
    /// For reading and writing, and made if it is missing.
    #[track_caller]
    pub(crate) fn new(path: &Path) -> Self {
        Self::open(path, OFlags::RDWR | OFlags::CREATE).unwrap()
    }

    pub(crate) fn open(path: &Path, flags: OFlags) -> Result<Self> {
        let mut command = Command::new("python3");
        command.arg("-IS").arg(crate::script_path("descriptor.py"));
        command.arg(path).arg(flags.bits().to_string());
        let mut holder = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let answers = BufReader::new(holder.stdout.take().unwrap());
        let mut descriptor = Self { holder, answers };
        descriptor.answer().map(|_| descriptor)
    }

    fn answer(&mut self) -> Result<usize> {
        let mut line = String::new();
        self.answers.read_line(&mut line).unwrap();
        let number: i32 = line.trim().parse().expect("the holder of the descriptor has died");
        usize::try_from(number).map_err(|_| Errno::from_raw_os_error(-number))
    }

    fn ask(&mut self, verb: &str, offset: usize, length: usize, data: &[u8]) -> Result<usize> {
        let request = [format!("{verb} {offset} {length}\n").as_bytes(), data].concat();
        self.holder.stdin.as_ref().unwrap().write_all(&request).unwrap();
        self.answer()
    }

    pub(crate) fn read(&mut self, offset: usize, length: usize) -> Result<Vec<u8>> {
        let mut data = vec![0; self.ask("read", offset, length, &[])?];
        self.answers.read_exact(&mut data).unwrap();
        Ok(data)
    }

    /// Writes all of `data`.
    pub(crate) fn write(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        match self.ask("write", offset, data.len(), data)? {
            written if written == data.len() => Ok(()),
            written => self.write(offset + written, &data[written..]),
        }
    }

    /// Extends the file, and writes through a shared mapping.
    pub(crate) fn store(&mut self, offset: usize, data: &[u8]) -> Result<()> {
        self.ask("truncate", offset + data.len(), 0, &[])?;
        self.ask("store", offset, data.len(), data).map(drop)
    }

    pub(crate) fn allocate(&mut self, offset: usize, length: usize) -> Result<()> {
        self.ask("allocate", offset, length, &[]).map(drop)
    }

    pub(crate) fn fsync(&mut self) -> Result<()> {
        self.ask("fsync", 0, 0, &[]).map(drop)
    }

    pub(crate) fn close(mut self) -> Result<()> {
        self.ask("close", 0, 0, &[]).map(drop)
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let _ = self.holder.kill();
        // After a failure it may be stuck in the mount, until the cluster is dropped.
        if !std::thread::panicking() {
            self.holder.wait().unwrap();
        }
    }
}

/// Writes a whole file, and returns the first error of `open`, `write` and `close`.
pub(crate) fn write_file(path: &Path, data: &[u8]) -> Result<()> {
    let mut file = Descriptor::open(path, OFlags::WRONLY | OFlags::CREATE | OFlags::TRUNC)?;
    file.write(0, data).and(file.close())
}

/// Writes a whole file, syncs it, and leaves it open.
#[track_caller]
pub(crate) fn synced(path: &Path, data: &[u8]) -> Descriptor {
    let mut file = Descriptor::new(path);
    file.write(0, data).and_then(|()| file.fsync()).unwrap();
    file
}
