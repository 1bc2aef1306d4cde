//! `plait df`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use plait_proto::LayoutError;
use plait_proto::cluster::Space;
use plait_proto::control::{Request, Response};
use serde::Serialize;

use super::Target;
use crate::control::{self, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::{Reports, row, shown, table};
use crate::units::human;

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    /// Paths in the mounts to show [default: every Plait mount that you may read]
    #[arg(value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Show sizes like 1.5G, in powers of 1024
    #[arg(short, long)]
    human_readable: bool,
    /// Show inodes, not space
    #[arg(short, long)]
    inodes: bool,
    /// Show only the targets of this pool
    #[arg(short, long)]
    pool: Option<String>,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

#[derive(Serialize)]
struct Report {
    #[serde(serialize_with = "lossy")]
    mount_point: PathBuf,
    mds: Space,
    targets: Vec<Target>,
    summary: Space,
}

fn lossy<S: serde::Serializer>(path: &Path, to: S) -> Result<S::Ok, S::Error> {
    to.serialize_str(&path.to_string_lossy())
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let mounts = Table::read()?;
    let mut paths = args.paths.clone();
    if paths.is_empty() {
        paths.extend(mounts.plait_mounts().map(|entry| entry.point.clone()));
        ensure!(!paths.is_empty(), "no Plait filesystem is mounted; see `plait mount --help`");
    }
    let mut reports = Reports::new(args.json);
    for path in &paths {
        let report = Report::fetch(path, args.pool.as_ref(), &mounts);
        let cause = report.as_ref().err().and_then(|error| error.downcast_ref::<std::io::Error>());
        let private = cause.is_some_and(|e| e.kind() == std::io::ErrorKind::PermissionDenied);
        if private && args.paths.is_empty() {
            continue;
        }
        if let Some(report) = reports.check(path, report) {
            reports.add(&report, |report| report.text(args))?;
        }
    }
    reports.finish()
}

impl Report {
    fn fetch(path: &Path, pool: Option<&String>, mounts: &Table) -> Result<Self> {
        let (mount_point, answer) = control::ask_mount(path, mounts, &Request::Targets)?;
        let Response::Targets(mut answer) = answer else { bail!(WRONG_ANSWER) };
        if let Some(name) = pool {
            let pool = answer.pools.iter().find(|pool| pool.name == *name);
            let pool = pool.ok_or_else(|| LayoutError::UnknownPool(name.clone()))?;
            answer.targets.retain(|target| pool.targets.contains(&target.id));
        }
        let all = std::mem::take(&mut answer.targets);
        answer.targets.extend(all.iter().filter(|target| target.wire.is_some()).cloned());
        let (summary, targets) = (answer.space(), all.into_iter().map(Into::into).collect());
        Ok(Self { mount_point, mds: answer.mds, targets, summary })
    }

    fn text(&self, args: &Args) -> String {
        let point = shown(&self.mount_point);
        let line = |name: &str, space: &Space, place: &str| {
            let (figures, unit) = if args.inodes {
                let used = space.total_inodes.saturating_sub(space.free_inodes);
                ([space.total_inodes, used, space.free_inodes], 1)
            } else {
                ([space.total_bytes, space.used_bytes, space.available_bytes], 1024)
            };
            let [_, used, free] = figures.map(u128::from);
            let percent = format!("{}%", (used * 100).div_ceil((used + free).max(1)));
            let show = |n: u64| if args.human_readable { human(n) } else { (n / unit).to_string() };
            let [total, used, free] = figures.map(show);
            row![name, total, used, free, percent, format!("{point}{place}")]
        };
        let mut rows = vec![match (args.inodes, args.human_readable) {
            (true, _) => row!["TARGET", "Inodes", "IUsed", "IFree", "IUse%", "Mounted on"],
            (_, true) => row!["TARGET", "Size", "Used", "Available", "Use%", "Mounted on"],
            _ => row!["TARGET", "1K-blocks", "Used", "Available", "Use%", "Mounted on"],
        }];
        rows.push(line("MDT0000", &self.mds, "[MDT:0]"));
        rows.extend(self.targets.iter().map(
            |Target { index, up, stalled, draining, space, .. }| {
                let mark = [(!up, " inactive"), (*stalled, " stalled"), (*draining, " draining")];
                let mark =
                    String::from_iter(mark.into_iter().filter_map(|(is, word)| is.then_some(word)));
                line(&format!("OST{index:04}"), space, &format!("[OST:{index}]{mark}"))
            },
        ));
        rows.extend([Vec::new(), line("filesystem_summary:", &self.summary, ""), Vec::new()]);
        table("<>>>><", &rows)
    }
}
