//! `plait setstripe`.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use clap::ArgMatches;
use plait_proto::control::Request;
use plait_proto::{FsError, LayoutPlan};
use rustix::fs::{FileType, OFlags};

use super::{NO_LAYOUT, flags};
use crate::args::NO_POOLS;
use crate::control::{self, Located};
use crate::mount::table::Table;
use crate::output::Reports;

#[derive(clap::Args)]
#[command(allow_negative_numbers = true)]
pub(crate) struct Args {
    /// New or empty files, or directories
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// How many targets: -1 for all, 0 for the default
    #[arg(short = 'c', long = "stripe-count", value_name = "N")]
    count: Vec<String>,
    /// Bytes on one target before the next: a multiple of 64K; a bare number under 4096 is KiB
    #[arg(short = 'S', long = "stripe-size", value_name = "SIZE")]
    size: Vec<String>,
    /// The first target, or -1 for any
    #[arg(short = 'i', long = "stripe-index", value_name = "INDEX")]
    index: Vec<String>,
    /// The targets, in order, like 1,2-4
    #[arg(short = 'o', long = "ost", alias = "ost-list", value_name = "LIST")]
    targets: Vec<String>,
    /// Begin a component that ends at this offset (-1 or eof for the last); its flags follow it
    #[arg(short = 'E', long = "component-end", value_name = "END")]
    end: Vec<String>,
    /// Drop a directory's default layout
    #[arg(short, long, conflicts_with_all = ["count", "size", "index", "targets", "end"])]
    delete: bool,
    #[arg(short, long, hide = true)]
    pool: Vec<String>,
    #[arg(short = 'L', long, hide = true)]
    layout: Vec<String>,
}

pub(crate) fn run(args: &Args, matches: &ArgMatches) -> Result<()> {
    ensure!(args.pool.is_empty(), NO_POOLS);
    if let Some(kind) = args.layout.iter().find(|kind| *kind != "raid0") {
        bail!(
            "-L {kind} is not supported; leave it out: files up to 64 KiB stay on the MDS anyway"
        );
    }
    let groups = [
        ('c', "count", &args.count),
        ('S', "size", &args.size),
        ('i', "index", &args.index),
        ('o', "targets", &args.targets),
        ('E', "end", &args.end),
    ];
    let mut typed = std::collections::BTreeMap::new();
    for (flag, id, values) in groups {
        let positions = matches.indices_of(id).into_iter().flatten();
        typed.extend(positions.zip(values.iter().map(|value| (flag, value.as_str()))));
    }
    let plan = (!args.delete).then(|| flags::plan(&Vec::from_iter(typed.into_values())));
    let plan = plan.transpose()?;
    let mounts = Table::read()?;
    let mut reports = Reports::new(false);
    for path in &args.paths {
        reports.check(path, set(path, plan.as_ref(), &mounts));
    }
    reports.finish()
}

fn set(path: &Path, plan: Option<&LayoutPlan>, mounts: &Table) -> Result<()> {
    let request = Request::SetLayout(plan.cloned());
    if plan.is_some() && path.symlink_metadata().is_err_and(|e| e.kind() == ErrorKind::NotFound) {
        return create(path, &request, mounts);
    }
    let found = Located::new(path, mounts)?;
    let file = match found.stat()?.0 {
        FileType::Directory => found.open(OFlags::DIRECTORY)?,
        FileType::RegularFile if plan.is_none() => {
            bail!("-d is for directories; a file keeps its layout")
        }
        FileType::RegularFile => {
            found.open(OFlags::WRONLY).context("cannot open it for writing")?
        }
        _ => bail!(NO_LAYOUT),
    };
    control::ask(file, &request).map(drop).map_err(|error| match error.downcast_ref() {
        Some(FsError::NotPermitted | FsError::AccessDenied) => {
            anyhow!("{error}; only a directory's owner or root may set its layout")
        }
        _ => error,
    })
}

fn create(path: &Path, request: &Request, mounts: &Table) -> Result<()> {
    let parent = path.parent().filter(|parent| !parent.as_os_str().is_empty());
    Located::new(parent.unwrap_or(Path::new(".")), mounts)?;
    let file = File::create_new(path).context("cannot create it")?;
    let on_plait = mounts.holding(&file)?.ok_or(control::NotPlait);
    let result = on_plait.map_err(Into::into).and_then(|_| control::ask(&file, request));
    result.map(drop).inspect_err(|_| {
        // Only if it is still the empty file that we made.
        if let (Ok(ours), Ok(there)) = (file.metadata(), path.symlink_metadata())
            && (there.dev(), there.ino(), there.len()) == (ours.dev(), ours.ino(), 0)
        {
            let _ = fs::remove_file(path);
        }
    })
}
