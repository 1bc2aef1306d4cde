//! `plait cp`: copies trees in parallel, and goes on where an earlier run stopped.
//!
//! A file is written under another name, and gets its own when it is whole. So one that has the
//! size and the mtime of its source is done.

mod attributes;
mod data;
pub(crate) mod draft;
mod file;
mod journal;
mod large;
mod tree;
mod xattrs;

use std::collections::HashSet;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};
use serde::Serialize;

use crate::crawl::meter::Meter;
use crate::crawl::{self, Effort};
use crate::mount::table::Table;
use crate::output::{self, shown};
use crate::units::human;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Files and directories
    #[arg(required = true, value_name = "SRC")]
    sources: Vec<PathBuf>,
    /// The copy. If it ends in a slash, or there are several sources, the directory for the copies
    #[arg(value_name = "DST")]
    destination: PathBuf,
    /// Read each copy back and compare it, also one that an earlier run made
    #[arg(long)]
    verify: bool,
    #[command(flatten)]
    effort: Effort,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// It always does what these make cp do
    #[arg(short = 'a', short_aliases = ['r', 'R', 'p'], hide = true, action = clap::ArgAction::Count)]
    archive: u8,
}

/// What all threads share.
struct Run {
    verify: bool,
    is_root: bool,
    mounts: Table,
    meter: Meter,
    copied_bytes: AtomicU64,
    /// Files that were there already.
    kept_files: AtomicU64,
    xattr_warnings: xattrs::Warnings,
}

impl Run {
    fn is_on_plait(&self, fd: &OwnedFd) -> bool {
        self.mounts.holding(fd).is_ok_and(|mount| mount.is_some())
    }
}

#[derive(Serialize)]
struct Report {
    files: u64,
    bytes: u64,
    kept_files: u64,
    copied_bytes: u64,
    complete: bool,
}

/// Whether a directory exists does not change where a directory goes, or a second run would put
/// it inside the first one's copy.
fn place(source: &Path, args: &Args) -> Result<PathBuf> {
    let to = &args.destination;
    let says_into = to.as_os_str().as_bytes().ends_with(b"/") || to.file_name().is_none();
    let says_into = says_into || to.as_os_str().as_bytes().ends_with(b"/.");
    let is_tree = std::fs::symlink_metadata(source)?.is_dir();
    if !says_into && args.sources.len() == 1 && (is_tree || !to.is_dir()) {
        return Ok(if is_tree && to.is_dir() { to.join(".") } else { to.clone() });
    }
    if let Err(error) = std::fs::create_dir(to) {
        ensure!(to.exists(), "cannot make {}: {error}", shown(to));
    }
    ensure!(to.is_dir(), "{} is not a directory", shown(to));
    let is_contents = source.as_os_str().as_bytes().ends_with(b"/.");
    Ok(to.join(source.file_name().filter(|_| !is_contents).unwrap_or(".".as_ref())))
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let run = Run {
        xattr_warnings: Default::default(),
        verify: args.verify,
        is_root: rustix::process::geteuid().is_root(),
        mounts: Table::read()?,
        meter: Meter::new("copying".into(), 0, args.effort.quiet),
        copied_bytes: AtomicU64::new(0),
        kept_files: AtomicU64::new(0),
    };
    let (mut places, mut tops) = (HashSet::new(), Vec::new());
    let find = |send: &dyn Fn(_)| {
        let mut originals = tree::Originals::new();
        for source in &args.sources {
            let copied = place(source, args).and_then(|to| {
                ensure!(places.insert(to.clone()), "another source goes to the same place");
                tree::copy(&run, (source, &to), &mut originals, send)
            });
            tops.extend(run.meter.check(source, copied));
        }
    };
    crawl::in_parallel(args.effort.threads, tree::Job::work, find)?;
    tops.dedup_by(|a, b| a.device == b.device);
    for top in tops {
        run.meter.check(&args.destination, top.sync());
    }
    let outcome = run.meter.finish();
    let report = Report {
        files: run.meter.files(),
        bytes: run.meter.bytes(),
        kept_files: run.kept_files.load(Relaxed),
        copied_bytes: run.copied_bytes.load(Relaxed),
        complete: outcome.is_ok(),
    };
    if args.json {
        output::print_json(&report)?;
    } else if !args.effort.quiet && (outcome.is_ok() || report.files > 0) {
        let Report { files, kept_files, .. } = report;
        let (bytes, copied) = (human(report.bytes), human(report.copied_bytes));
        let how = if args.verify { " and verified" } else { "" };
        output::note(format!(
            "copied{how} {files} files of {bytes}; {kept_files} were there already, and {copied} was written"
        ));
    }
    outcome
}
