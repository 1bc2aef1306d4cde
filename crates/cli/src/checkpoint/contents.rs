//! What is in a checkpoint's directory: syncing it, comparing it with its record, and removing it.

use std::ffi::{OsStr, OsString};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};

use anyhow::{Context, Result, anyhow, ensure};
use plait_proto::FsError;
use plait_proto::control::Request;
use rustix::fs::{self, AtFlags, FileType, OFlags};
use rustix::io::Errno;

use super::record::{Record, Shape};
use crate::control::{self, os_error};
use crate::copy::draft::is_draft;
use crate::crawl::descent::Descent;
use crate::crawl::{self, Entry, Facts, Visitor, open_at};
use crate::mount::table::Table;
use crate::output::shown;

/// Syncs wait for disks, and those that reach the MDS together share one.
const SYNC_THREADS: u16 = 32;

/// The state of each directory is its path from the top; `None` for the one above that.
type Found = Entry<Option<PathBuf>>;

struct Lister<'a> {
    device: u64,
    items: Vec<(PathBuf, Shape)>,
    each: &'a dyn Fn(Found),
    failure: Option<anyhow::Error>,
}

impl Lister<'_> {
    fn note(&mut self, entry: &Found) -> Result<PathBuf> {
        ensure!(entry.facts.identity().0 == self.device, "another filesystem is mounted there");
        ensure!(!is_draft(&entry.name), "it is a part of a `plait cp` that was not finished");
        let path = entry.dir.state.as_ref().map(|dir| dir.join(&entry.name));
        self.items.extend(path.clone().map(|path| (path, Shape::of(&entry.facts))));
        if matches!(entry.facts.kind(), FileType::RegularFile | FileType::Directory) {
            (self.each)(Entry {
                dir: entry.dir.clone(),
                name: entry.name.clone(),
                facts: entry.facts,
            });
        }
        Ok(path.unwrap_or_default())
    }
}

impl Visitor for Lister<'_> {
    type State = Option<PathBuf>;

    fn enter(&mut self, entry: &Found, _: &OwnedFd) -> Result<Self::State> {
        self.note(entry).map(Some)
    }

    fn visit(&mut self, entry: Found) -> Result<()> {
        self.note(&entry).map(drop)
    }

    fn failed(&mut self, path: &Path, error: anyhow::Error) -> bool {
        self.failure = Some(error.context(shown(path)));
        false
    }
}

fn list(dir: &Path, each: &dyn Fn(Found)) -> Result<Record> {
    let top = Entry::top(dir, None)?;
    ensure!(top.facts.kind() == FileType::Directory, "it is not a directory");
    let (name, (device, ino)) = (top.name.clone(), top.facts.identity());
    let mut lister = Lister { device, items: Vec::new(), each, failure: None };
    crawl::crawl(top, &mut lister);
    lister.items.sort_unstable();
    lister.failure.map_or(Ok(Record { name, ino, items: lister.items }), Err)
}

fn sync_one(entry: &Found, on_plait: bool) -> Result<()> {
    let file = entry.open(OFlags::RDONLY)?;
    if !on_plait {
        return fs::fsync(file).map_err(os_error);
    }
    // An `fsync` fails once for a loss, and a second commit would publish what the first refused.
    control::ask(file, &Request::Vouch).map(drop).map_err(|error| match error.downcast_ref() {
        Some(FsError::ChangesLost) => {
            anyhow!("{error}; write the checkpoint again, to a new directory")
        }
        _ => error,
    })
}

/// Makes all of `dir` durable, whichever nodes wrote it, and returns what that was.
pub(super) fn sync(dir: &Path) -> Result<Record> {
    let on_plait = control::Located::new(dir, &Table::read()?).is_ok();
    let (failure, mut synced) = (Mutex::new(None), Err(anyhow!("it was not listed")));
    let work = |entry: Found| {
        if let Err(error) = sync_one(&entry, on_plait).with_context(|| shown(entry.path())) {
            failure.lock().unwrap_or_else(PoisonError::into_inner).get_or_insert(error);
        }
    };
    crawl::in_parallel(SYNC_THREADS, work, |send| synced = list(dir, send))?;
    let synced = synced?;
    failure.into_inner().unwrap_or_else(PoisonError::into_inner).map_or(Ok(()), Err)?;
    let has_files = synced.items.iter().any(|(_, shape)| matches!(shape, Shape::File { .. }));
    ensure!(has_files, "it has no files");
    let unchanged = list(dir, &drop)? == synced;
    ensure!(
        unchanged,
        "it is still being written; commit it after every writer has closed its files"
    );
    Ok(synced)
}

pub(super) enum Condition {
    Complete,
    /// Its directory is gone.
    Absent,
    /// This, in it, is missing or has changed.
    Changed(PathBuf),
}

/// Its directory may have been renamed. Where inode numbers are used again, one that only has its
/// number is told from it by its contents.
pub(super) fn present_name(parent: &OwnedFd, record: &Record) -> Result<OsString> {
    if Facts::at(parent, &record.name)?.is_none_or(|there| there.identity().1 != record.ino) {
        for entry in fs::Dir::read_from(parent).map_err(os_error)? {
            let entry = entry.map_err(os_error)?;
            if entry.ino() == record.ino {
                let name = OsStr::from_bytes(entry.file_name().to_bytes()).to_owned();
                let renamed = Record { name, ino: record.ino, items: record.items.clone() };
                if matches!(condition(parent, &renamed)?, Condition::Complete) {
                    return Ok(renamed.name);
                }
            }
        }
    }
    Ok(record.name.clone())
}

/// So that one which is write-protected is not removed in part.
pub(super) fn check_removable(parent: &OwnedFd, record: &Record) -> Result<()> {
    let dirs = record.items.iter().filter(|(_, shape)| *shape == Shape::Directory);
    let mut descent = Descent::new(parent.try_clone()?);
    for path in dirs.map(|(path, _)| path.as_path()).chain([Path::new("")]) {
        let path = Path::new(&record.name).join(path);
        let (dir, name) = descent.reach(&path)?;
        fs::accessat(dir, name, fs::Access::WRITE_OK, AtFlags::EACCESS).map_err(os_error)?;
    }
    Ok(())
}

/// What has been added since does not matter.
pub(super) fn condition(parent: &OwnedFd, record: &Record) -> Result<Condition> {
    if Facts::at(parent, &record.name)?.is_none_or(|top| top.kind() != FileType::Directory) {
        return Ok(Condition::Absent);
    }
    // Directories come first, so no link that has taken the place of one is followed.
    let mut descent = Descent::new(open_at(parent, &record.name, OFlags::PATH)?);
    for (path, shape) in &record.items {
        let found = descent.reach(path).and_then(|(dir, name)| Facts::at(dir, name));
        if found.with_context(|| shown(path))?.map(|facts| Shape::of(&facts)) != Some(*shape) {
            return Ok(Condition::Changed(path.clone()));
        }
    }
    Ok(Condition::Complete)
}

/// Whether a directory could not be opened because it has gone, or something else has its name.
fn is_no_directory(error: &anyhow::Error) -> bool {
    let kind = error.downcast_ref().map(io::Error::kind);
    matches!(kind, Some(ErrorKind::NotFound | ErrorKind::NotADirectory))
}

/// Removes what was published and has not changed since. Says whether that was all there was.
pub(super) fn remove(parent: &OwnedFd, record: &Record) -> Result<bool> {
    let top = match open_at(parent, &record.name, OFlags::DIRECTORY | OFlags::PATH) {
        Err(error) if is_no_directory(&error) => return Ok(true),
        top => top?,
    };
    let device = Facts::of(parent)?.identity().0;
    if Facts::of(&top)?.identity().0 != device {
        return Ok(true);
    }
    if Facts::of(&top)?.identity().1 != record.ino {
        return Ok(false);
    }
    let unlink = |dir: &OwnedFd, name, flags| match fs::unlinkat(dir, name, flags) {
        Ok(()) | Err(Errno::NOENT) => Ok(true),
        Err(Errno::NOTEMPTY | Errno::EXIST) => Ok(false),
        Err(errno) => Err(os_error(errno)),
    };
    let mut descent = Descent::new(top);
    for (path, shape) in record.items.iter().rev() {
        let (dir, name) = match descent.reach(path) {
            Err(error) if is_no_directory(&error) => continue,
            reached => reached?,
        };
        let is_own = Facts::of(dir)?.identity().0 == device;
        if is_own && Facts::at(dir, name)?.is_some_and(|facts| Shape::of(&facts) == *shape) {
            let flags =
                if *shape == Shape::Directory { AtFlags::REMOVEDIR } else { AtFlags::empty() };
            unlink(dir, name, flags).with_context(|| shown(path))?;
        }
    }
    unlink(parent, &record.name, AtFlags::REMOVEDIR)
}
