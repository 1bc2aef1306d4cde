//! Turns the bad sectors of a table file into zeros, so that their blocks count as damaged.
//!
//! That gives records up, and a read error may pass. So a page counts as bad only if it still cannot
//! be read after the same disk has synced a copy of the rest of the file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::io::Errno;

use super::quarantine::Replacement;
use super::sst::Sst;
use super::{StoreResult, Table};

/// The unit in which the kernel's cache fails a read.
const PAGE_BYTES: u64 = 4096;
/// With more unreadable pages in one file, the fault may be in the path to the disk.
const MAX_BAD_PAGES: usize = 16;

/// Copies the pages at `offsets`, and returns those that could not be read. Fails if they are too many.
fn copy_pages(
    (from, to): (&File, &File),
    offsets: impl Iterator<Item = u64>,
) -> io::Result<Vec<u64>> {
    let (length, mut buffer) = (from.metadata()?.len(), [0; PAGE_BYTES as usize]);
    let mut bad = Vec::new();
    for offset in offsets {
        let page = &mut buffer[..length.saturating_sub(offset).min(PAGE_BYTES) as usize];
        match from.read_exact_at(page, offset) {
            Ok(()) => to.write_all_at(page, offset)?,
            Err(error) if Errno::from_io_error(&error) != Some(Errno::IO) => return Err(error),
            Err(error) if bad.len() == MAX_BAD_PAGES => return Err(error),
            Err(_) => bad.push(offset),
        }
    }
    to.sync_all()?;
    Ok(bad)
}

/// Puts a readable copy in the place of `path`, unless all of the file can be read after all.
/// Fails and leaves the file alone if none of its records could be found in such a copy.
pub(super) fn rescue(dir: &Path, table: Table, path: &Path) -> StoreResult<()> {
    let replacement = Replacement::begin(dir)?;
    let (file, copy) = (File::open(path)?, File::create(replacement.path())?);
    let length = file.metadata()?.len();
    copy.set_len(length)?;
    let suspect = copy_pages((&file, &copy), (0..length).step_by(PAGE_BYTES as usize))?;
    let bad = copy_pages((&file, &copy), suspect.into_iter())?;
    if bad.is_empty() {
        return Ok(());
    }
    Sst::open(replacement.path().to_owned()).map_err(|_| io::Error::from(Errno::IO))?;
    let kept = replacement.finish(table, path, "unreadable")?;
    tracing::error!(
        "the disk cannot read {} of the pages of {}, which are given up; the old file is {}; \
         replace the disk",
        bad.len(),
        path.display(),
        kept.display()
    );
    Ok(())
}
