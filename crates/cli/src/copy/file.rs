//! Copies anything but a directory or a large file.

use std::ffi::OsStr;
use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, bail, ensure};
use plait_proto::INLINE_BYTES;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};

use super::draft::{Claim, Draft};
use super::tree::{Original, Source, Target, name_of_copy};
use super::{Run, attributes, data};
use crate::control::os_error;
use crate::crawl::{Facts, open_at};

pub(super) const DIFFERS: &str = "its copy reads back with other bytes";

pub(super) struct Item<'a> {
    pub source: Source<'a>,
    /// Its other names wait for this.
    original: Option<Arc<Original<'a>>>,
}

impl<'a> Item<'a> {
    pub(super) fn new(source: Source<'a>, original: Option<Arc<Original<'a>>>) -> Self {
        Self { source, original }
    }

    pub(super) fn target(&self) -> &Target<'a> {
        &self.source.dir.state
    }

    pub(super) fn run(&self) -> &'a Run {
        self.target().run
    }

    pub(super) fn size(&self) -> u64 {
        let facts = &self.source.facts;
        if facts.kind() == FileType::RegularFile { facts.size() } else { 0 }
    }

    pub(super) fn draft(&self) -> Draft<'_> {
        Draft::of(&self.target().fd, self.name())
    }

    pub(super) fn name(&self) -> &OsStr {
        name_of_copy(&self.source)
    }

    /// What has the copy's name, if that may be replaced.
    pub(super) fn existing(&self) -> Result<Option<Facts>> {
        let Some(there) = Facts::at(&self.target().fd, self.name())? else { return Ok(None) };
        let (kind, source) = (self.source.facts.kind(), &self.source);
        match there.kind() {
            FileType::Directory => bail!("a directory has its name there"),
            FileType::RegularFile if kind == FileType::Symlink => {
                let end = fs::statat(&source.dir.fd, &source.name, AtFlags::empty()).map(Facts);
                let is_its_end = end.is_ok_and(|end| end.identity() == there.identity());
                ensure!(!is_its_end, "it is a link to the file that it would replace");
            }
            FileType::RegularFile | FileType::Symlink => {}
            other => ensure!(other == kind, "a device, FIFO or socket has its name there"),
        }
        Ok(Some(there))
    }

    pub(super) fn keep(&self) {
        self.run().kept_files.fetch_add(1, Relaxed);
    }

    /// Called once for every item.
    pub(super) fn conclude(&self, result: Result<()>) {
        let meter = &self.run().meter;
        let done = meter.check(&self.source.path(), result);
        done.inspect(|()| meter.count_file());
        if let Some(original) = &self.original {
            let copy = done.and_then(|()| self.existing().ok()?);
            original.copy.get_or_init(|| copy.map(|copy| copy.identity()));
        }
    }

    /// The copy, if it looks finished.
    pub(super) fn finished(&self) -> Result<Option<Facts>> {
        let facts = &self.source.facts;
        let same = |there: &Facts| {
            (there.kind(), there.size(), there.mtime())
                == (facts.kind(), facts.size(), facts.mtime())
        };
        Ok(self.existing()?.filter(same))
    }

    pub(super) fn open_copy(&self) -> Result<OwnedFd> {
        open_at(&self.target().fd, name_of_copy(&self.source), OFlags::RDONLY)
    }

    /// For a file whose data is there. Comparing has moved its atime.
    pub(super) fn refresh(&self, there: &Facts) -> Result<()> {
        let (run, facts) = (self.run(), &self.source.facts);
        if run.verify || attributes::differ(run, facts, there) || facts.ctime() > there.ctime() {
            attributes::copy(run, (&self.source.open(OFlags::RDONLY)?, facts), &self.open_copy()?)?;
        }
        self.keep();
        Ok(())
    }

    pub(super) fn check_unchanged(&self, source: &OwnedFd) -> Result<()> {
        let (then, now) = (&self.source.facts, Facts::of(source)?);
        let same = (then.size(), then.mtime()) == (now.size(), now.mtime());
        ensure!(same, "it changed while it was copied; run this again");
        Ok(())
    }

    pub(super) fn copy(&self) -> Result<()> {
        let (run, facts, dir) = (self.run(), &self.source.facts, &self.target().fd);
        if facts.kind() == FileType::RegularFile {
            return self.copy_regular();
        }
        let read = |dir, name| fs::readlinkat(dir, name, Vec::new()).map_err(os_error);
        let is_link = facts.kind() == FileType::Symlink;
        let path = is_link.then(|| read(&self.source.dir.fd, &*self.source.name)).transpose()?;
        let is_alike = |there: &Facts| {
            there.0.st_rdev == facts.0.st_rdev && !attributes::differ(run, facts, there)
        };
        if self.finished()?.as_ref().is_some_and(is_alike) && read(dir, self.name()).ok() == path {
            self.keep();
            return Ok(());
        }
        let (source, draft) = (self.source.open(OFlags::PATH)?, Draft::unique(dir));
        let made = match &path {
            Some(path) => fs::symlinkat(path, dir, &draft.name),
            None => fs::mknodat(dir, &draft.name, facts.kind(), Mode::empty(), facts.0.st_rdev),
        };
        made.map_err(os_error)?;
        let identity = attributes::copy_unopened(run, (&source, facts), (dir, &draft.name));
        identity
            .and_then(|made| draft.publish(made, self.name()))
            .inspect_err(|_| drop(draft.remove()))
    }

    /// `None` if another run has made the copy since it was found to be missing.
    pub(super) fn claim(&self, was_missing: bool) -> Result<Option<Claim>> {
        let claim = self.draft().claim()?;
        if was_missing && self.finished()?.is_some() {
            return self.draft().remove().map(|()| None);
        }
        Ok(Some(claim))
    }

    fn copy_regular(&self) -> Result<()> {
        let (run, whole, finished) = (self.run(), 0..self.size(), self.finished()?);
        if let Some(there) = finished
            && (!run.verify || self.matches(&self.open_copy()?, &whole)?)
        {
            run.meter.advance(self.size());
            return self.refresh(&there);
        }
        let source = self.source.open(OFlags::RDONLY)?;
        let Some(claim) = self.claim(finished.is_none())? else { return self.copy_regular() };
        let copy = self.draft().start(claim)?;
        let fill = || {
            if data::copy(run, (&source, &self.source.facts), &copy, whole.clone())? < whole.end {
                fs::ftruncate(&copy, whole.end).map_err(os_error)?;
            }
            // The MDS has the smallest files, and is synced at the end. So is any other filesystem.
            if self.target().on_plait && whole.end > INLINE_BYTES {
                fs::fsync(&copy).map_err(os_error)?;
            }
            ensure!(!run.verify || self.matches(&copy, &whole)?, DIFFERS);
            self.complete(&source, &copy)
        };
        fill().inspect_err(|_| self.draft().abandon(&copy))
    }

    pub(super) fn matches(&self, copy: &OwnedFd, range: &Range<u64>) -> Result<bool> {
        data::matches(
            &self.source.open(OFlags::RDONLY)?,
            (copy, self.target().on_plait),
            range.clone(),
        )
    }

    pub(super) fn complete(&self, source: &OwnedFd, copy: &OwnedFd) -> Result<()> {
        self.check_unchanged(source)?;
        attributes::copy(self.run(), (source, &self.source.facts), copy)?;
        data::flush(copy)?;
        self.draft().publish(Facts::of(copy)?.identity(), self.name())
    }
}
