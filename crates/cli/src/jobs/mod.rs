//! Who is using the filesystem: `plait jobs`, `plait top` and `plait limit`.

pub(crate) mod limit;
pub(crate) mod list;
mod screen;
pub(crate) mod top;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use plait_proto::control::{Request, Response};
use plait_proto::jobs::{Activity, Cap, Counts, GetActivity, Row};

use crate::admin::Admin;
use crate::config::Config;
use crate::control::{self, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::{row, shown};
use crate::units::human;
use crate::{daemon, people};

/// Whom to ask.
enum Source {
    Mount(PathBuf),
    Mds(Box<Config>),
}

impl Source {
    fn choose(path: Option<&Path>, config: impl FnOnce() -> Result<Config>) -> Result<Self> {
        match path.is_none().then(config) {
            Some(Ok(config)) if Admin::is_possible(&config) => Ok(Self::Mds(config.into())),
            _ => control::or_a_mount(path, &Table::read()?).map(Self::Mount),
        }
    }

    /// Users are as `ls` shows them here. A job keeps its name, which `plait limit` takes.
    fn fetch(&self) -> Result<Activity> {
        let mut activity = self.fetch_stored()?;
        let ids = match self {
            Self::Mount(path) => people::id_maps(Some(path), None)?,
            Self::Mds(config) => people::id_maps(None, config.filesystem)?,
        };
        let of_jobs = activity.jobs.iter_mut().map(|row| &mut row.of.1);
        for uid in of_jobs.chain(activity.users.iter_mut().map(|row| &mut row.of)) {
            *uid = ids.users.shown(*uid);
        }
        Ok(activity)
    }

    fn fetch_stored(&self) -> Result<Activity> {
        match self {
            Self::Mds(config) => daemon::block_on(async {
                let admin = Admin::connect(Ok(Config::clone(config)), None).await?;
                Ok(admin.call(&GetActivity { only_user: None }).await?)
            }),
            Self::Mount(path) => {
                let answer = control::ask_mount(path, &Table::read()?, &Request::Activity);
                match answer.with_context(|| shown(path))?.1 {
                    Response::Activity(activity) => Ok(activity),
                    _ => bail!(WRONG_ANSWER),
                }
            }
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum By {
    Job,
    User,
    Client,
    Target,
}

/// A row of any kind, with text that is safe to print.
struct Line {
    name: String,
    /// Of a job.
    user: String,
    cap: Option<Cap>,
    rate: Counts,
    total: Counts,
}

fn cap_of(activity: &Activity, job: &str) -> Option<Cap> {
    activity.caps.iter().find(|(capped, _)| capped == job).map(|(_, cap)| *cap)
}

fn lines(activity: &Activity, by: By) -> Vec<Line> {
    fn plain<K>(row: &Row<K>, name: String) -> Line {
        Line { name: shown(name), user: String::new(), cap: None, rate: row.rate, total: row.total }
    }
    match by {
        By::Job => Vec::from_iter(activity.jobs.iter().map(|row| {
            let (job, uid) = &row.of;
            Line {
                user: shown(people::user_name(*uid)),
                cap: cap_of(activity, job),
                ..plain(row, job.clone())
            }
        })),
        By::User => {
            activity.users.iter().map(|row| plain(row, people::user_name(row.of))).collect()
        }
        By::Client => activity.clients.iter().map(|row| plain(row, row.of.clone())).collect(),
        By::Target => Vec::from_iter(activity.targets.iter().map(|row| {
            plain(row, row.of.map_or("MDS".into(), |target| format!("OST{:04}", target.0)))
        })),
    }
}

fn mean_microseconds(counts: &Counts) -> Option<u64> {
    counts.microseconds.checked_div(counts.operations())
}

/// Like `12.3k`, in powers of 1000.
fn short(count: u64) -> String {
    match count {
        0..10_000 => count.to_string(),
        10_000..1_000_000 => format!("{:.1}k", count as f64 / 1e3),
        1_000_000..1_000_000_000 => format!("{:.1}M", count as f64 / 1e6),
        _ => format!("{:.1}G", count as f64 / 1e9),
    }
}

fn cap_text(Cap { bytes, operations }: Cap) -> String {
    let parts = [
        (bytes > 0).then(|| human(bytes) + "/s"),
        (operations > 0).then(|| short(operations) + " ops/s"),
    ];
    Vec::from_iter(parts.into_iter().flatten()).join(", ")
}

/// Operations, those on metadata, bytes read, bytes written, and the mean latency.
fn figures(counts: &Counts) -> Vec<String> {
    let latency = match mean_microseconds(counts) {
        None => "-".into(),
        Some(micros @ ..1000) => format!("{micros}us"),
        Some(micros @ ..1_000_000) => format!("{:.1}ms", micros as f64 / 1e3),
        Some(micros) => format!("{:.1}s", micros as f64 / 1e6),
    };
    let Counts { metadata, read_bytes, written_bytes, .. } = *counts;
    row![
        short(counts.operations()),
        short(metadata),
        human(read_bytes),
        human(written_bytes),
        latency
    ]
}
