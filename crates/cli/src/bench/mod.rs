//! `plait bench`: its flags, and the way from them to a report.

mod access;
mod cluster;
mod histogram;
mod job;
mod launch;
mod net;
mod pattern;
mod plan;
mod plot;
mod progress;
mod report;
mod round;
mod team;

use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};

use self::cluster::Cluster;
pub(crate) use self::cluster::as_a_mount;
use self::launch::Launch;
use self::plan::{Plan, Workload};
use self::report::{Point, Report};
use self::round::{Round, Route};
use self::team::Team;
use crate::config::Config;
use crate::halt::Halt;
use crate::output::{self, shown};
use crate::units::{self, human};

/// In one process; a server takes no more connections.
const MAX_CLIENTS: u64 = 65_536;
const MAX_DEPTH: u64 = 1024;
/// Linux's default limit on mappings leaves room for little more.
const MAX_THREADS: u64 = 10_000;
/// Larger ones are split into requests of 1 MiB all the same.
const MAX_BLOCK_BYTES: u64 = 1 << 30;
/// What an operation in flight takes besides its data, roughly.
const LANE_BYTES: u64 = 16 << 10;

#[derive(clap::Args)]
#[command(args_conflicts_with_subcommands = true, subcommand_negates_reqs = true)]
#[command(disable_help_subcommand = true)]
pub(crate) struct Args {
    #[command(subcommand)]
    other: Option<Other>,
    /// What to measure
    #[arg(required = true)]
    workload: Option<Workload>,
    /// A directory, in which the run makes and removes its own files
    #[arg(required = true)]
    path: Option<PathBuf>,
    #[command(flatten)]
    flags: Flags,
}

#[derive(clap::Subcommand)]
enum Other {
    /// Measure the transport alone against the object servers, rail by rail
    #[command(after_help = "Examples:
  plait bench net
  plait bench net oss1 --bs 64k --depth 128")]
    Net(net::Args),
}

#[derive(clap::Args)]
struct Flags {
    /// Clients in each process. A list such as 1,16,256 is a sweep
    #[arg(long, value_name = "N", default_value = "1", value_delimiter = ',')]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_CLIENTS))]
    clients: Vec<u64>,
    /// The size of one read or write [default: 1M for read, write and shared, else 4k]
    #[arg(long, value_name = "SIZE")]
    #[arg(value_parser = |text: &str| block_size(text, MAX_BLOCK_BYTES))]
    bs: Option<u64>,
    /// Operations in flight for each client
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_DEPTH))]
    depth: u64,
    /// The data of all clients together
    #[arg(long, value_name = "SIZE", default_value = "1G", value_parser = units::size)]
    size: u64,
    /// For create, stat and smallfile: the files of all clients together [default: as many as
    /// --runtime allows]
    #[arg(long, value_name = "N")]
    files: Option<u64>,
    /// When to stop [default: 10s; no limit for read, write and shared, or with --files]
    #[arg(long, value_name = "TIME", value_parser = runtime)]
    runtime: Option<Duration>,
    /// Check all that is read, and afterwards read back all that was written
    #[arg(long)]
    verify: bool,
    /// Leave the files in place after a run that succeeds
    #[arg(long)]
    keep: bool,
    /// Use system calls: for any user and on any filesystem, with no config and no key
    #[arg(long)]
    posix: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Draw throughput and latency against the number of clients
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
}

fn block_size(text: &str, most: u64) -> Result<u64> {
    let bytes = units::size(text)?;
    ensure!((1..=most).contains(&bytes), "use a size from 1 to {}", human(most));
    Ok(bytes)
}

fn runtime(text: &str) -> Result<Duration> {
    let time = units::duration(text)?;
    ensure!(!time.is_zero(), "use a time above zero");
    Ok(time)
}

fn check_memory(lanes: u64, block_bytes: u64) -> Result<()> {
    let machine = rustix::system::sysinfo();
    let needed = lanes * (block_bytes + LANE_BYTES);
    ensure!(
        u128::from(needed) <= u128::from(machine.totalram) * u128::from(machine.mem_unit) / 2,
        "the operations in flight would take {}, over half of this machine's memory; lower \
         --clients, --depth or --bs",
        human(needed)
    );
    Ok(())
}

pub(crate) fn run(args: &Args, config: impl FnOnce() -> Result<Config>) -> Result<()> {
    match (&args.other, args.workload, &args.path) {
        (Some(Other::Net(args)), ..) => net::run(args, &config()?),
        (None, Some(workload), Some(path)) => {
            let runtime = crate::daemon::runtime()?;
            let inside = runtime.enter();
            let result = run_workload(workload, path, &args.flags, config);
            drop(inside);
            runtime.shutdown_background();
            result
        }
        _ => bail!("give a workload and a directory"),
    }
}

fn run_workload(
    workload: Workload,
    path: &Path,
    flags: &Flags,
    config: impl FnOnce() -> Result<Config>,
) -> Result<()> {
    let launch = Launch::find(|name| std::env::var(name).ok())?;
    let plan = |clients: &u64| Plan::new(workload, flags, *clients, launch.ranks);
    let plans = flags.clients.iter().map(plan).collect::<Result<Vec<_>>>()?;
    let most = plans.iter().max_by_key(|plan| plan.clients).context("give --clients a number")?;
    let lanes = most.local_clients * most.depth;
    check_memory(lanes, most.block_bytes)?;
    ensure!(
        !flags.posix || lanes <= MAX_THREADS,
        "--posix takes a thread for each operation in flight, and at most {MAX_THREADS}; lower \
         --clients or --depth"
    );
    let is_dir = path.metadata().with_context(|| shown(path))?.is_dir();
    ensure!(is_dir, "{} is not a directory", shown(path));
    let cluster = (!flags.posix).then(|| Cluster::holding(path, config())).transpose()?;
    let descriptors = cluster.as_ref().map_or(most.depth, |c| c.connections_per_client);
    cluster::check_descriptors(most.local_clients, descriptors)?;
    let plot = flags.plot.as_deref().filter(|_| launch.rank == 0);
    if let Some(plot) = plot {
        // Now, and not after a long run.
        let is_svg = plot.extension().is_none_or(|kind| kind.eq_ignore_ascii_case("svg"));
        ensure!(
            is_svg,
            "--plot draws SVG only; name the file {}",
            shown(plot.with_extension("svg"))
        );
        let has_place = std::path::absolute(plot)?.parent().is_some_and(Path::is_dir);
        ensure!(has_place && !plot.is_dir(), "--plot {} names no file in a directory", shown(plot));
    }

    let halt = Halt::on_signals("remove the plait-bench.* that is left")?;
    let rank = launch.rank;
    let settings = format!("{plans:?} {}", flags.posix);
    let report = Team::run(path, launch, &halt, (&settings, flags.keep), |team| {
        let route = match cluster {
            Some(cluster) => Route::Library(Box::new(cluster)),
            None => posix_route(team, most)?,
        };
        let mut sweep = Vec::new();
        for (number, plan) in plans.iter().enumerate() {
            let measured = Round::run(number, *plan, &route, team, &halt)?;
            if let Some(seconds) = report::late_start(&measured) {
                output::note(format!(
                    "the ranks started up to {seconds:.1} s apart, so the total is too high, \
                     unless it is their clocks that differ"
                ));
            }
            sweep.push(Point::of(plan, flags.posix, &measured));
        }
        Ok(Report {
            workload,
            posix: flags.posix,
            direct: workload.is_random() && !matches!(route, Route::Posix { has_direct_io: false }),
            ranks: team.ranks(),
            block_bytes: most.block_bytes,
            depth: flags.depth,
            verified: flags.verify,
            last: sweep[sweep.len() - 1].clone(),
            sweep,
        })
    })?;
    if rank != 0 {
        return Ok(());
    }
    let printed =
        if flags.json { output::print_json(&report) } else { output::print(&report.text()) };
    if let Some(plot) = plot {
        let written = std::fs::write(plot, plot::svg(&report));
        written.with_context(|| format!("cannot write {}", shown(plot)))?;
    }
    printed
}

fn posix_route(team: &Team, plan: &Plan) -> Result<Route> {
    let Plan { workload, block_bytes, verify, .. } = *plan;
    let probe = team.dir().join(format!("probe.{}", team.rank()));
    let has_direct_io = block_bytes > 0 && access::takes_direct_io(&probe, block_bytes as usize)?;
    let wants_it = block_bytes > 0 && (verify || workload.is_random() || workload.only_reads());
    if team.rank() == 0 && wants_it && !has_direct_io {
        output::note("this filesystem refuses O_DIRECT with this --bs, so its cache will answer");
    }
    if team.rank() == 0 && workload == Workload::Stat {
        output::note("this node makes the files, so with --posix its cache may answer for them");
    }
    Ok(Route::Posix { has_direct_io })
}
