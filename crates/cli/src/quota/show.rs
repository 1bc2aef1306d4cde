//! `plait quota`.

use std::path::Path;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, anyhow, bail};
use plait_proto::control::{Request, Response};
use plait_proto::quota::{Account, Class, GetQuotas, Limit, MAX_QUOTAS, Quota};
use plait_proto::{FsError, Timestamp};
use rustix::process::{getegid, geteuid, getgroups};
use serde::Serialize;

use super::{Chosen, Subject};
use crate::control::{self, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::{self, row, shown, table};
use crate::{people, units};

#[derive(clap::Args)]
#[command(disable_help_flag = true)]
pub(crate) struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Show all that have files or limits; needs root
    #[arg(short, long)]
    all: bool,
    /// Show sizes like 1.5G, in powers of 1024
    #[arg(short, long)]
    human_readable: bool,
    /// Show the grace of each, not what is left of it
    #[arg(short, long)]
    times: bool,
    /// Leave out the headings
    #[arg(short, long)]
    quiet: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Print help
    #[arg(long, action = clap::ArgAction::Help)]
    help: Option<bool>,
}

#[derive(Serialize)]
struct Report {
    #[serde(rename = "type")]
    class: Class,
    id: u32,
    name: String,
    bytes: Standing,
    files: Standing,
}

/// A limit of 0 is none.
#[derive(Serialize)]
struct Standing {
    used: u64,
    soft_limit: u64,
    hard_limit: u64,
    exceeded: bool,
    grace_seconds: u64,
    /// While the soft limit is exceeded.
    grace_left_seconds: Option<u64>,
}

impl Standing {
    fn new(used: u64, limit: Limit) -> Self {
        let now = Timestamp::from(SystemTime::now());
        let left = |end: Timestamp| end.seconds.saturating_sub(now.seconds).try_into().unwrap_or(0);
        Self {
            used,
            soft_limit: limit.soft,
            hard_limit: limit.hard,
            exceeded: (limit.soft > 0 && used > limit.soft)
                || (limit.hard > 0 && used >= limit.hard),
            grace_seconds: limit.grace.unwrap_or_default().as_secs(),
            grace_left_seconds: limit.deadline().map(left),
        }
    }

    fn cells(&self, times: bool, show: impl Fn(u64) -> String) -> Vec<String> {
        let grace = match if times { Some(self.grace_seconds) } else { self.grace_left_seconds } {
            None => "-".into(),
            Some(0) if !times => "expired".into(),
            Some(seconds) => units::brief(Duration::from_secs(seconds)),
        };
        let used = show(self.used) + if self.exceeded { "*" } else { "" };
        row![used, show(self.soft_limit), show(self.hard_limit), grace]
    }
}

fn fetch(path: &Path, mounts: &Table, mut call: GetQuotas) -> Result<Vec<Quota>> {
    let mut all = Vec::new();
    loop {
        let answer = control::ask_mount(path, mounts, &Request::Quotas(call));
        let answer = answer.map_err(|error| match error.downcast_ref() {
            Some(FsError::NotPermitted) => anyhow!(
                "{error}; only root sees more than its own user and groups, and the project of the path"
            ),
            _ => error,
        });
        let Response::Quotas(page) = answer?.1 else { bail!(WRONG_ANSWER) };
        let next = page.get(MAX_QUOTAS - 1).and_then(|last| last.account.id.checked_add(1));
        all.extend(page);
        match next {
            Some(next) => call.first = next,
            None => return Ok(all),
        }
    }
}

/// The caller's user or groups, or the path's project.
fn own(class: Class, path: &Path, mounts: &Table) -> Result<Vec<u32>> {
    Ok(match class {
        Class::User => vec![geteuid().as_raw()],
        Class::Group => {
            let others = getgroups()?.into_iter().filter(|group| *group != getegid());
            std::iter::once(getegid()).chain(others).map(|group| group.as_raw()).collect()
        }
        Class::Project => match control::ask_mount(path, mounts, &Request::Identify)?.1 {
            Response::Identity { project, .. } => vec![project],
            _ => bail!(WRONG_ANSWER),
        },
    })
}

fn gather(args: &Args, chosen: &Chosen, path: &Path, mounts: &Table) -> Result<Vec<Quota>> {
    let ids = people::id_maps_at(path, mounts)?;
    let mut quotas = Vec::new();
    let classes = [Class::User, Class::Group, Class::Project].into_iter();
    for class in classes.filter(|class| chosen.class.is_none_or(|only| only == *class)) {
        let map = ids.of(class);
        let only = |id| map.outward(id).map(|id| (id, id));
        let ranges = match chosen.id {
            Some(id) => vec![people::stored_id(&ids, class, id).map(|id| (id, id))?],
            None if args.all => vec![(0, u32::MAX)],
            None => own(class, path, mounts)?.into_iter().filter_map(only).collect(),
        };
        for (first, last) in ranges {
            let fetched = fetch(path, mounts, GetQuotas { class, first, last })?.into_iter();
            quotas.extend(fetched.filter_map(|quota| {
                let account = Account { class, id: map.inward(quota.account.id)? };
                Some(Quota { account, ..quota })
            }));
        }
    }
    let no_project = Account { class: Class::Project, id: 0 };
    quotas.retain(|quota| quota.account != no_project || chosen.class.is_some());
    Ok(quotas)
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let (chosen, mounts) = (args.subject.resolve()?, Table::read()?);
    let path = control::or_a_mount(chosen.path.as_deref(), &mounts)?;
    let quotas = gather(args, &chosen, &path, &mounts).with_context(|| shown(&path))?;
    let report = |Quota { account, used, limits }| Report {
        class: account.class,
        id: account.id,
        name: people::name(account),
        bytes: Standing::new(used.bytes, limits.bytes),
        files: Standing::new(used.files, limits.files),
    };
    let reports = Vec::from_iter(quotas.into_iter().map(report));
    if args.json {
        return output::print_json(&reports);
    }
    let space =
        |n: u64| if args.human_readable { units::human(n) } else { n.div_ceil(1024).to_string() };
    let used = if args.human_readable { "used" } else { "kbytes" };
    let heading =
        row!["type", "name", used, "quota", "limit", "grace", "files", "quota", "limit", "grace"];
    let line = |Report { class, name, bytes, files, .. }: &Report| {
        let files = files.cells(args.times, |n| n.to_string());
        [row![class, shown(name)], bytes.cells(args.times, space), files].concat()
    };
    let rows = Some(heading).filter(|_| !args.quiet).into_iter().chain(reports.iter().map(line));
    output::print(&table("<<>>>>>>>>", &Vec::from_iter(rows)))
}
