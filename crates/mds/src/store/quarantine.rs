//! Where a table file goes when a copy without its damaged blocks has taken its place.
//!
//! Until the records have been [salvaged](crate::salvage) its name ends in `.pending`, so that a
//! crash in between is followed by another attempt. After that it is only evidence.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::sst::Sst;
use super::{StoreResult, Table};

const QUARANTINE: &str = "damaged";
const PENDING: &str = "pending";
const COPY: &str = "table-copy";

/// A new version of a table file. It is deleted unless it takes that file's place.
pub(super) struct Replacement(PathBuf);

impl Replacement {
    /// Only one may exist at a time.
    pub(super) fn begin(dir: &Path) -> io::Result<Self> {
        let copy = dir.join(COPY);
        unless(io::ErrorKind::NotFound, fs::remove_file(&copy))?;
        Ok(Self(copy))
    }

    /// Where the caller writes and syncs it.
    pub(super) fn path(&self) -> &Path {
        &self.0
    }

    /// Takes the place of `file`, and returns the name, with `suffix`, under which that is kept.
    pub(super) fn finish(self, table: Table, file: &Path, suffix: &str) -> io::Result<PathBuf> {
        let quarantine = self.0.with_file_name(QUARANTINE);
        fs::create_dir_all(&quarantine)?;
        sync_name(&quarantine)?;
        // The inode's number tells the file from its copy, should that be damaged in turn.
        let (id, inode) = (file.file_name().unwrap_or_default().display(), file.metadata()?.ino());
        let kept = quarantine.join(format!("{}-{id}-{inode}.{suffix}", table.name()));
        unless(io::ErrorKind::AlreadyExists, fs::hard_link(file, &kept))?;
        sync_name(&kept)?;
        fs::rename(&self.0, file)?;
        sync_name(file).map(|()| kept)
    }
}

impl Drop for Replacement {
    fn drop(&mut self) {
        drop(fs::remove_file(&self.0));
    }
}

/// The engine must be closed.
pub(super) fn replace(dir: &Path, table: Table, file: &Path) -> StoreResult<()> {
    let replacement = Replacement::begin(dir)?;
    Sst::open(file.to_owned())?.copy_sound_entries(replacement.path())?;
    replacement.finish(table, file, PENDING)?;
    tracing::error!(
        "{} had damaged blocks, and was written again without them; the old file is in {}; check \
         the disk, and run `plait fsck`",
        file.display(),
        dir.join(QUARANTINE).display()
    );
    Ok(())
}

fn sync_name(path: &Path) -> io::Result<()> {
    File::open(path.parent().unwrap_or(path))?.sync_all()
}

fn unless(harmless: io::ErrorKind, result: io::Result<()>) -> io::Result<()> {
    result.or_else(|error| if error.kind() == harmless { Ok(()) } else { Err(error) })
}

pub(super) fn pending(dir: &Path) -> io::Result<Vec<(Table, PathBuf)>> {
    let entries = match fs::read_dir(dir.join(QUARANTINE)) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries?,
    };
    let mut files = Vec::new();
    for entry in entries {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().into_owned();
        let table = Table::ALL.into_iter().find(|table| name.starts_with(table.name()));
        files.extend(table.filter(|_| name.ends_with(PENDING)).map(|table| (table, entry.path())));
    }
    Ok(files)
}

pub(super) fn has_pending(dir: &Path) -> io::Result<bool> {
    Ok(!pending(dir)?.is_empty())
}

/// What the salvage wrote must be on disk.
pub(super) fn close(pending: &Path) -> io::Result<()> {
    fs::rename(pending, pending.with_extension(""))?;
    sync_name(pending)
}
