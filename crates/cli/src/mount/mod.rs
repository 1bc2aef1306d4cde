//! `plait mount`: from arguments to a mount that is served.

pub(crate) mod helper;
pub(crate) mod options;
mod remount;
mod session;
pub(crate) mod table;

use std::ffi::{OsStr, OsString};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use plait_proto::mds::Seat;

use self::options::{Options, Source};
use crate::config::Config;
use crate::control::{self, Health};
use crate::output::shown;
use crate::{daemon, keys};

/// A dead mount fails at once; one that takes longer has a daemon.
const DEAD_WITHIN: Duration = Duration::from_secs(2);
/// Keeps the name of a mount's log within what filesystems allow.
const MAX_LOG_NAME_CHARS: usize = 200;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// An existing directory. Before it, what to mount [default: the config's MDS, and /]
    #[arg(required = true, num_args = 1..=2, value_name = "MOUNT_POINT")]
    places: Vec<OsString>,
    /// Comma-separated: ro, noatime, page_cache, cache_dir=DIR, cache_size=SIZE, data_cache=SIZE,
    /// meta_cache=SIZE, max_dirty=SIZE, read_ahead=SIZE, flush_after=TIME, transport=NAME,
    /// source_address=IP, key=FILE, metrics=ADDR:PORT and more, which the manual lists
    #[arg(short = 'o', long = "options", value_name = "MOUNT_OPTIONS")]
    options: Vec<String>,
    /// Ignore unknown mount options
    #[arg(short, long)]
    sloppy: bool,
    /// Stay in the foreground until the filesystem is unmounted
    #[arg(long)]
    foreground: bool,
    #[command(flatten)]
    files: daemon::Files,
}

pub(crate) fn run(args: &Args, config: Option<&Path>) -> Result<()> {
    let mut plan = Plan::new(args, config)?;
    if !args.foreground && !daemon::is_detached() {
        return plan.detach(std::env::args_os().skip(1));
    }
    clear_dead_mount(&plan.point)?;
    let files = std::mem::take(&mut plan.files);
    daemon::run(&files, async |daemon| session::serve(plan, daemon).await)
}

/// A mount whose arguments, config and key have been checked.
struct Plan {
    point: PathBuf,
    mds: Vec<String>,
    options: Options,
    config: Config,
    key: plait_net::Key,
    files: daemon::Files,
}

impl Plan {
    fn new(args: &Args, named_config: Option<&Path>) -> Result<Self> {
        let (typed, point) = match &args.places[..] {
            [source, point] => (Some(source.to_str().context("the source is not UTF-8")?), point),
            [point] => (None, point),
            _ => bail!("give a mount point, after at most one source"),
        };
        let own = Options::parse(&args.options, args.sloppy)?;
        ensure!(!own.remount, "to change a mount, run `mount -o remount`");
        let config = Config::find(own.config.as_deref().or(named_config))?;
        let written = [&config.mount.options[..], &args.options].concat();
        let mut options = Options::parse(&written, args.sloppy)?;
        options.kernel.written = written;
        if !own.source_addresses.is_empty() {
            options.source_addresses = own.source_addresses;
        }
        let Source { mut mds, subdir } = Source::parse(typed.unwrap_or(":/"))?;
        if mds.is_empty() {
            mds = config.mds_addresses("name the MDS: plait mount HOST:/ MOUNT_POINT")?;
        }
        let kernel = &mut options.kernel;
        kernel.subdir = subdir.iter().chain(&kernel.subdir).collect();
        // `mount -a` knows what is mounted by comparing this with the text in fstab.
        kernel.source = typed.map_or_else(
            || format!("{}:/{}", mds.join(","), kernel.subdir.display()),
            str::to_owned,
        );
        let key = keys::load_client(&options.key.clone().unwrap_or_else(|| config.client_key()))?;
        let mut files = args.files.clone();
        files.log = files.log.or(options.log.take());
        let point = mount_point(point.as_ref())?;
        match &options.cache_dir {
            Some(dir) => ensure!(
                !dir.starts_with(&point),
                "cache_dir is inside the mount; give it a directory on a local disk"
            ),
            None => ensure!(own.cache_size.is_none(), "cache_size needs cache_dir=DIR as well"),
        }
        options.tuning.bare_grants = options.cache_dir.is_some();
        Ok(Self { point, mds, options, config, key, files })
    }

    fn detach(&self, args: impl IntoIterator<Item: AsRef<OsStr>>) -> Result<()> {
        let plain = |c: char| if c.is_ascii_alphanumeric() || "._".contains(c) { c } else { '-' };
        let point = self.point.to_string_lossy();
        let name: String = point.chars().map(plain).take(MAX_LOG_NAME_CHARS).collect();
        daemon::detach(args, &self.files, &self.config, &format!("mount{name}"))
    }

    fn seat(&self) -> Seat {
        let machine = std::fs::read_to_string("/etc/machine-id").unwrap_or_default();
        let [mnt, net] = ["mnt", "net"].map(|kind| {
            std::fs::metadata(format!("/proc/self/ns/{kind}")).map_or(0, |file| file.ino())
        });
        // Escaped only where a lossy form could give two mount points one seat.
        let mount_point = self.point.to_str().map_or_else(|| shown(&self.point), str::to_owned);
        Seat {
            host: daemon::host_name(),
            mount_point,
            scope: format!("{}/{mnt}/{net}", machine.trim()),
        }
    }
}

/// The canonical path, found without entering a Plait mount that is already there.
fn mount_point(typed: &Path) -> Result<PathBuf> {
    let path = std::path::absolute(typed)?;
    let outside = || Some(path.parent()?.canonicalize().ok()?.join(path.file_name()?));
    if let Some(entry) = outside().map(|point| table::plait_at(&point)).transpose()?.flatten() {
        return Ok(entry.point);
    }
    let point = path.canonicalize().map_err(|error| {
        anyhow!("cannot mount on {}: {error}; make that directory first", shown(typed))
    })?;
    let is_file = point.metadata().is_ok_and(|found| !found.is_dir());
    ensure!(!is_file, "cannot mount on {}: it is not a directory", shown(typed));
    Ok(point)
}

fn clear_dead_mount(point: &Path) -> Result<()> {
    while let Some(entry) = table::plait_at(point)? {
        ensure!(
            matches!(control::probe(point, DEAD_WITHIN), Health::Dead),
            "Plait is already mounted on {}; unmount it first",
            shown(point)
        );
        tracing::info!("removing the dead mount on {}", shown(point));
        entry.destroy()?;
    }
    Ok(())
}
