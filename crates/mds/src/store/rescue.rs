//! Turns the bad sectors of a table file into zeros, so that their blocks count as damaged.
//!
//! That gives records up, and a read error may pass. So a page counts as bad only if it still cannot
//! be read after the same disk has synced a copy of the rest of the file.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::io::Errno;

use super::ballast::space_of;
use super::quarantine::Replacement;
use super::sst::Sst;
use super::{StoreError, StoreResult, Table};

/// The unit in which the kernel's cache fails a read.
const PAGE_BYTES: u64 = 4096;
/// With more unreadable pages in one file, the fault may be in the path to the disk.
const MAX_BAD_PAGES: usize = 16;
/// What the copies must leave of the disk, for the engine's own writes meanwhile.
const SPARE_BYTES: u64 = 32 << 20;

/// Shows the pages at `offsets` to `keep`, and returns those that could not be read. Fails if they
/// are too many.
fn read_pages(
    file: &File,
    offsets: impl IntoIterator<Item = u64>,
    keep: impl Fn(&[u8], u64) -> io::Result<()>,
) -> io::Result<Vec<u64>> {
    let (length, mut buffer) = (file.metadata()?.len(), [0; PAGE_BYTES as usize]);
    let mut bad = Vec::new();
    for offset in offsets {
        let page = &mut buffer[..length.saturating_sub(offset).min(PAGE_BYTES) as usize];
        match file.read_exact_at(page, offset) {
            Ok(()) => keep(page, offset)?,
            Err(error) if Errno::from_io_error(&error) != Some(Errno::IO) => return Err(error),
            Err(error) if bad.len() == MAX_BAD_PAGES => return Err(error),
            Err(_) => bad.push(offset),
        }
    }
    Ok(bad)
}

/// Puts a readable copy in the place of `path` if that has bad sectors, and says whether it had.
/// Fails and leaves the file alone if the zeros would cost many more records than they cover.
pub(super) fn rescue(dir: &Path, table: Table, path: &Path) -> StoreResult<bool> {
    let file = File::open(path)?;
    let length = file.metadata()?.len();
    let pages = (0..length).step_by(PAGE_BYTES as usize);
    if read_pages(&file, pages.clone(), |_, _| Ok(()))?.is_empty() {
        return Ok(false);
    }
    // The copy is written again in turn, without its damaged blocks.
    if space_of(&file)?.0 < 2 * length + SPARE_BYTES {
        return Err(StoreError::Full);
    }
    let replacement = Replacement::begin(dir)?;
    let copy = File::create(replacement.path())?;
    copy.set_len(length)?;
    let copy_pages = |offsets: Vec<u64>| {
        let bad = read_pages(&file, offsets, |page, offset| copy.write_all_at(page, offset))?;
        copy.sync_all().map(|()| bad)
    };
    let bad = copy_pages(copy_pages(pages.collect())?)?;
    let Some(first) = bad.first() else { return Ok(false) };
    let hidden =
        Sst::open(replacement.path().to_owned()).and_then(|sst| sst.bytes_hidden_by(*first));
    if !hidden.is_ok_and(|bytes| bytes <= MAX_BAD_PAGES as u64 * PAGE_BYTES) {
        return Err(io::Error::from(Errno::IO).into());
    }
    let kept = replacement.finish(table, path, "unreadable")?;
    tracing::error!(
        "the disk cannot read {} of the pages of {}, which are given up; the old file is {}; \
         replace the disk",
        bad.len(),
        path.display(),
        kept.display()
    );
    Ok(true)
}
