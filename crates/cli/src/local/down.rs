//! `plait down`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use rustix::process::Signal;

use super::{Cluster, Launch, Part, STOP_TIMEOUT, servers};
use crate::config::Config;
use crate::mount::table::Table;
use crate::output::{self, shown};
use crate::units;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory that was given to `plait up`
    dir: PathBuf,
    /// How long each daemon may take to stop before it is killed [default: 60s]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    timeout: Option<Duration>,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let cluster = Cluster::lock(&args.dir)?;
    let timeout = args.timeout.unwrap_or(STOP_TIMEOUT);
    let parts = present(&cluster)?;
    ensure!(
        !parts.is_empty() || cluster.config().exists(),
        "there is no cluster in {}; name the directory that was given to `plait up`",
        shown(&args.dir)
    );
    let mut may_flush = false;
    for &part in &parts {
        if let Some(process) = cluster.process(part)? {
            process.signal(Signal::CONT)?;
            may_flush |= matches!(part, Part::Mount(_)) && !process.is_doomed();
        }
    }
    if may_flush && let Err(error) = revive_servers(&cluster, timeout) {
        output::complain(&error.context("the mounts may be unable to flush"));
    }
    let faults = cluster.stop_all(&present(&cluster)?, timeout);
    faults.iter().for_each(output::complain);
    ensure!(faults.is_empty(), output::Reported);
    Ok(())
}

/// The parts with a pid file or a mount. Not from the config: a typo must not prevent a stop.
fn present(cluster: &Cluster) -> Result<Vec<Part>> {
    let pid_files = std::fs::read_dir(cluster.dir.join("run")).into_iter().flatten().flatten();
    let pid_files = pid_files
        .filter_map(|file| Some(file.file_name().to_str()?.strip_suffix(".pid")?.to_owned()));
    let table = Table::read()?;
    let mounted = table.plait_mounts().filter_map(|entry| {
        Some(entry.point.strip_prefix(&cluster.dir).ok()?.to_str()?.to_owned())
    });
    let names: std::collections::BTreeSet<_> = pid_files.chain(mounted).collect();
    let part = |name: &String| {
        let n = name.get(3..)?.parse().unwrap_or(0);
        [Part::Mds, Part::Oss(n), Part::Mount(n)].into_iter().find(|part| part.to_string() == *name)
    };
    Ok(names.iter().filter_map(part).collect())
}

/// A mount can flush, and end its session, only if the servers are there.
fn revive_servers(cluster: &Cluster, timeout: Duration) -> Result<()> {
    let config = Config::load(&cluster.config())?;
    let launch = Launch { timeout, ..Launch::recorded(&config)? };
    for part in servers(&config.up.unwrap_or_default()) {
        if !cluster.is_serving(part)? {
            output::note(format!("starting {part} again, so that the mounts can flush"));
            cluster.start(part, &launch).unwrap_or_else(|error| output::complain(&error));
        }
    }
    Ok(())
}
