//! Reaches paths below one directory from the open directories on the way to the last path.
//!
//! In the order of a walk each path then costs a lookup or two, however deep it lies, and may be
//! longer than the kernel would take in one piece.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::path::Path;

use anyhow::Result;
use rustix::fs::OFlags;

use super::open_at;

/// Only this many of the innermost directories stay open.
const MAX_OPEN: usize = 256;

pub(crate) struct Descent {
    top: OwnedFd,
    levels: Vec<(OsString, Option<OwnedFd>)>,
}

impl Descent {
    pub(crate) fn new(top: OwnedFd) -> Self {
        Self { top, levels: Vec::new() }
    }

    fn innermost(&self) -> &OwnedFd {
        self.levels.last().and_then(|(_, dir)| dir.as_ref()).unwrap_or(&self.top)
    }

    /// The directory that has `path`, for the `*at` calls only, and the name in it. No symbolic
    /// link is followed.
    pub(crate) fn reach<'p>(&mut self, path: &'p Path) -> Result<(&OwnedFd, &'p OsStr)> {
        let above = path.parent().unwrap_or(path);
        let shared = self.levels.iter().zip(above).take_while(|((open, _), name)| open == name);
        self.levels.truncate(shared.count());
        if matches!(self.levels.last(), Some((_, None))) {
            self.levels.clear();
        }
        for name in above.iter().skip(self.levels.len()) {
            let dir = open_at(self.innermost(), name, OFlags::PATH | OFlags::DIRECTORY)?;
            if let Some(outer) = self.levels.len().checked_sub(MAX_OPEN) {
                self.levels[outer].1 = None;
            }
            self.levels.push((name.into(), Some(dir)));
        }
        Ok((self.innermost(), path.file_name().unwrap_or(OsStr::new("."))))
    }
}
