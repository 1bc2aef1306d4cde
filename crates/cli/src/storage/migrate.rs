//! `plait migrate`. The mount does the copying, so users need no key.

use std::ffi::OsStr;
use std::io::{self, BufRead, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ArgMatches;
use plait_proto::control::{Request, Response};
use plait_proto::search::{Detail, Test};
use plait_proto::storage::Destination;
use plait_proto::walk::MAX_PATH_BYTES;
use plait_proto::{FsError, Kind};
use rustix::fs::{FileType, OFlags};

use super::progress::Progress;
use super::{Manner, OVERTAKEN};
use crate::control::{self, Located, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::{self, Reports};
use crate::stripe::flags::{self, Flags};
use crate::stripe::inherit::Inherited;
use crate::tree::expression::Expression;
use crate::tree::{Tree, search};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Files, or directories with all the files below them
    #[arg(required_unless_present = "null", value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    layout: Flags,
    /// Read the paths from standard input, each ended by a NUL
    #[arg(short = '0', long)]
    null: bool,
    #[command(flatten)]
    manner: Manner,
}

struct Run<'a> {
    typed: Vec<(char, &'a str)>,
    manner: Manner,
    mounts: Table,
    progress: Progress,
    reports: Reports,
}

pub(crate) fn run(args: &Args, matches: &ArgMatches) -> Result<()> {
    let typed = args.layout.typed(matches)?;
    if !typed.is_empty() {
        // A mistake in the flags is reported once, and not for each file.
        flags::plan(&typed, Inherited::default())?;
    }
    let (manner, mounts) = (args.manner, Table::read()?);
    let progress = Progress::new("migrating".into(), 0, manner);
    let mut run = Run { typed, manner, mounts, progress, reports: Reports::new(false) };
    args.paths.iter().try_for_each(|path| run.take(path))?;
    while let Some(path) = args.null.then(read_path).transpose()?.flatten() {
        run.take(Path::new(OsStr::from_bytes(&path)))?;
    }
    let summary = run.progress.finish();
    if !manner.quiet {
        output::note(summary);
    }
    run.reports.finish()
}

fn read_path() -> Result<Option<Vec<u8>>> {
    let (mut path, mut input) = (Vec::new(), io::stdin().lock().take(MAX_PATH_BYTES as u64));
    if input.read_until(0, &mut path).context("cannot read the list of paths")? == 0 {
        return Ok(None);
    }
    ensure!(path.pop() == Some(0), "each path must end with a NUL; use `plait find -print0`");
    Ok(Some(path))
}

impl Run<'_> {
    fn take(&mut self, path: &Path) -> Result<()> {
        let done = Located::new(path, &self.mounts).and_then(|found| match found.stat()?.0 {
            FileType::Directory => self.tree(path, &found),
            _ => self.file(&found),
        });
        self.progress.aside(|| self.reports.conclude(path, done))
    }

    fn tree(&mut self, top: &Path, found: &Located) -> Result<()> {
        found.check_writable()?;
        let mut descent = found.descent()?;
        let files = [Test::Kind(vec![Kind::File]), Test::Report].map(Expression::Test);
        let top = top.join("");
        let mut tree =
            Tree::open(&top, search(&top, &Expression::All(files.into()), Detail::Paths))?;
        while let Some(finds) = tree.page()? {
            for path in finds.iter().map(|find| Path::new(OsStr::from_bytes(&find.path))) {
                let found = Located::below(&mut descent, path.strip_prefix(&top)?, &self.mounts);
                let done = found.and_then(|found| self.file(&found));
                self.progress.aside(|| self.reports.conclude(path, done))?;
            }
        }
        tree.finish()
    }

    fn file(&self, found: &Located) -> Result<()> {
        let (kind, stat) = found.stat()?;
        ensure!(kind == FileType::RegularFile, "only files have data to move");
        found.check_writable()?;
        let file = found.open(OFlags::NOATIME).or_else(|_| found.open(OFlags::RDONLY))?;
        let to = match self.typed[..] {
            [] => Destination::Afresh { pool: None },
            [('p', pool)] if flags::pool(pool).is_some() => {
                Destination::Afresh { pool: flags::pool(pool) }
            }
            ref typed => {
                let inherited = Inherited::of(&file, Some(stat.st_size as u64))?;
                Destination::Plan(flags::plan(typed, inherited)?)
            }
        };
        for block in self.manner.tries() {
            let Err(error) = self.copy(&file, &to, *block) else {
                self.progress.moved_one();
                return Ok(());
            };
            match error.downcast_ref() {
                Some(&OVERTAKEN) => {}
                Some(FsError::AccessDenied) => {
                    return Err(anyhow!("{error}; you must own it, or be allowed to write it"));
                }
                _ => return Err(error),
            }
        }
        Err(OVERTAKEN.into())
    }

    fn copy(&self, file: &OwnedFd, to: &Destination, block: bool) -> Result<()> {
        let (mut request, mut known) = (Request::Move { to: to.clone(), block }, None);
        loop {
            let (before, whole) = known.unwrap_or((0, 0));
            let (copied, total, ended) = match control::ask(file, &request)? {
                Response::Moving { copied, total } => (copied, total, false),
                Response::Done => (whole, whole, true),
                _ => bail!(WRONG_ANSWER),
            };
            if known.replace((copied, total)).is_none() {
                self.progress.expect(total);
            }
            let rest = self.progress.copied(copied.saturating_sub(before));
            std::thread::sleep(if block && !ended { Duration::ZERO } else { rest });
            if ended {
                return Ok(());
            }
            request = Request::MoveOn(self.progress.step_bytes(block));
        }
    }
}
