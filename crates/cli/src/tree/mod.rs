//! The commands that have the MDS go through a tree: `find`, `du` and `purge`.

pub(crate) mod du;
mod exclusions;
pub(crate) mod expression;
pub(crate) mod find;
mod predicates;
pub(crate) mod purge;

use std::ffi::OsStr;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use anyhow::{Result, anyhow, bail};
use plait_proto::control::{Request, Response};
use plait_proto::search::{Detail, Search};
use plait_proto::walk::{Find, Finding};
use plait_proto::{FsError, Name};
use rustix::fs::{FileType, OFlags};

use self::expression::Expression;
use crate::control::{self, Located, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::{self, Reported, shown};

pub(crate) fn search(top: &Path, expression: &Expression, detail: Detail) -> Search {
    let (top_path, program) = (top.as_os_str().as_bytes().to_vec().into(), expression.compile());
    Search { top_path, program, min_depth: 0, max_depth: u16::MAX, detail, ids: Default::default() }
}

/// One walk, with the caller's permissions. It follows no symbolic link.
pub(crate) struct Tree {
    dir: OwnedFd,
    next: Option<Request>,
    failed: bool,
}

impl Tree {
    pub(crate) fn open(path: &Path, search: Search) -> Result<Self> {
        let mounts = Table::read()?;
        let top = Located::itself(path, &mounts)?;
        let opened = (top.stat()?.0 == FileType::Directory).then(|| top.open(OFlags::DIRECTORY));
        let (dir, name) = match (opened, path.file_name().zip(path.parent())) {
            (Some(Ok(dir)), _) => (dir, None),
            (Some(Err(error)), None) => return Err(error),
            (None, None) => return Err(FsError::NotDirectory.into()),
            (opened, Some((name, parent))) => {
                let parent = if parent.as_os_str().is_empty() { Path::new(".") } else { parent };
                let dir = Located::new(parent, &mounts).and_then(|dir| dir.open(OFlags::DIRECTORY));
                let dir = dir.map_err(|error| opened.and_then(Result::err).unwrap_or(error))?;
                (dir, Some(Name::new(name.as_bytes())?))
            }
        };
        Ok(Self { dir, next: Some(Request::Walk { name, search }), failed: false })
    }

    /// The next finds. It complains of the failures among them, and leaves those out.
    pub(crate) fn page(&mut self) -> Result<Option<Vec<Find>>> {
        let mut finds = Vec::new();
        let visit = |path: &[u8], depth, what| finds.push(Find { path: path.into(), depth, what });
        Ok(self.visit_page(visit)?.then_some(finds))
    }

    /// As [`page`](Self::page), without a copy of each path. Says whether there was one.
    pub(crate) fn visit_page(
        &mut self,
        mut visit: impl FnMut(&[u8], u16, Finding),
    ) -> Result<bool> {
        let Some(request) = self.next.take() else { return Ok(false) };
        let answer =
            control::ask(&self.dir, &request).map_err(|error| match error.downcast_ref() {
                Some(FsError::BadMessage) => anyhow!("the expression is too long; split it"),
                _ => error,
            });
        let Response::Walked { finds, more } = answer? else { bail!(WRONG_ANSWER) };
        self.next = more.then_some(Request::WalkOn);
        finds.for_each(|path, depth, what| {
            let Finding::Failed(error) = &what else { return visit(path, depth, what) };
            output::note(format!("{}: {error}", shown(OsStr::from_bytes(path))));
            self.failed = true;
        })?;
        Ok(true)
    }

    pub(crate) fn finish(self) -> Result<()> {
        if self.failed { Err(Reported.into()) } else { Ok(()) }
    }
}
