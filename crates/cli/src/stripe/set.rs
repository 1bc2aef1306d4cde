//! `plait setstripe`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail};
use clap::ArgMatches;
use plait_proto::control::Request;
use plait_proto::{FsError, LayoutPlan};
use rustix::fs::{FileType, OFlags};

use super::NO_LAYOUT;
use super::flags::{self, Flags};
use super::inherit::Inherited;
use crate::control::{self, Located};
use crate::mount::table::Table;
use crate::output::Reports;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// New or empty files, or directories
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    layout: Flags,
    /// Drop a directory's default layout
    #[arg(short, long, conflicts_with_all = ["count", "size", "index", "targets", "pool", "end"])]
    delete: bool,
}

pub(crate) fn run(args: &Args, matches: &ArgMatches) -> Result<()> {
    let typed = args.layout.typed(matches)?;
    let typed = (!args.delete).then_some(&typed[..]);
    // A mistake in the flags is reported once, and before any file is made.
    typed.map(|typed| flags::plan(typed, Inherited::default())).transpose()?;
    let mounts = Table::read()?;
    let mut reports = Reports::new(false);
    for path in &args.paths {
        reports.check(path, set(path, typed, &mounts));
    }
    reports.finish()
}

/// The flags, or `None` to drop a default.
type Typed<'a> = Option<&'a [(char, &'a str)]>;

fn apply(file: impl AsFd, typed: Typed) -> Result<()> {
    let plan = typed.map(|typed| {
        let mut inherited = Inherited::of(&file, None)?;
        // Nobody has chosen the built-in shape, so it gives way to any flag but a pool.
        if inherited.is_built_in() {
            let plain = || Inherited::default().shape().clone();
            let shape = if flags::are_defaults(typed) { LayoutPlan::default() } else { plain() };
            inherited = inherited.with_shape(shape);
        }
        flags::plan(typed, inherited)
    });
    control::ask(&file, &Request::SetLayout(plan.transpose()?)).map(drop)
}

fn set(path: &Path, typed: Typed, mounts: &Table) -> Result<()> {
    if typed.is_some() && path.symlink_metadata().is_err_and(|e| e.kind() == ErrorKind::NotFound) {
        return create(path, typed, mounts);
    }
    let found = Located::new(path, mounts)?;
    found.check_writable()?;
    let file = match found.stat()?.0 {
        FileType::Directory => found.open(OFlags::DIRECTORY)?,
        FileType::RegularFile if typed.is_none() => {
            bail!("-d is for directories; a file keeps its layout")
        }
        FileType::RegularFile => {
            found.open(OFlags::WRONLY).context("cannot open it for writing")?
        }
        _ => bail!(NO_LAYOUT),
    };
    apply(file, typed).map_err(|error| match error.downcast_ref() {
        Some(FsError::NotPermitted | FsError::AccessDenied) => {
            anyhow!("{error}; only a directory's owner or root may set its layout")
        }
        _ => error,
    })
}

fn create(path: &Path, typed: Typed, mounts: &Table) -> Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    Located::new(parent.unwrap_or(Path::new(".")), mounts)?;
    let file = File::create_new(path).context("cannot create it")?;
    let on_plait = mounts.holding(&file)?.ok_or(control::NotPlait);
    let result = on_plait.map_err(Into::into).and_then(|_| apply(&file, typed));
    result.inspect_err(|_| {
        // Only if it is still the empty file that we made.
        if let (Ok(ours), Ok(there)) = (file.metadata(), path.symlink_metadata())
            && (there.dev(), there.ino(), there.len()) == (ours.dev(), ours.ino(), 0)
        {
            let _ = fs::remove_file(path);
        }
    })
}
