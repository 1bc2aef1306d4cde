//! What every long-running process needs: limits, logs, signals, a pid file and a way to detach.

mod log_file;
mod notify;
pub(crate) mod pid_file;
mod spawn;
pub(crate) mod standby;

use std::path::PathBuf;

use anyhow::{Context, Result, anyhow};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use tokio::signal::unix::{Signal, SignalKind, signal};
use tracing::level_filters::LevelFilter;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

use self::pid_file::PidFile;
pub(crate) use self::spawn::{Starting, announce_failure, detach, is_detached, open_log};
use crate::output::shown;

/// As many as one poll for events can wake. With tokio's 61, the tasks of a crowd of connections
/// overflow into a queue that newer ones keep passing.
const TASKS_BETWEEN_POLLS: u32 = 1024;

#[derive(Clone, Default, clap::Args)]
pub(crate) struct Files {
    /// Append the log to FILE [default: standard error; in the background, a file in log_dir]
    #[arg(long, value_name = "FILE")]
    pub(crate) log: Option<PathBuf>,
    /// Keep the process id in FILE, which is locked while it runs and removed after a clean stop
    #[arg(long, value_name = "FILE")]
    pub(crate) pid_file: Option<PathBuf>,
}

/// Must come first in `main`, before any file is opened or thread started.
pub(crate) fn prepare_process() {
    if is_detached() {
        spawn::leave_parent();
    }
    for resource in [Resource::Nofile, Resource::Memlock] {
        let maximum = getrlimit(resource).maximum;
        // A limit that stays too low is reported by whatever then runs into it.
        let _ = setrlimit(resource, Rlimit { current: maximum, maximum });
    }
    // A server that has lost one task to a broken invariant must not go on serving.
    std::panic::set_hook(Box::new(|panic| {
        let (version, trace) =
            (env!("CARGO_PKG_VERSION"), std::backtrace::Backtrace::force_capture());
        crate::output::note(format!("{panic}\nThis is a bug in plait {version}.\n{trace}"));
        announce_failure(&anyhow!("{panic}; this is a bug, and the log has more"));
        std::process::abort();
    }));
}

/// Logs to standard error, as `$PLAIT_LOG` says: a level, and `MODULE=LEVEL` for exceptions.
pub(crate) fn start_logging(serves: bool) -> Result<()> {
    let ours = if serves { LevelFilter::INFO } else { LevelFilter::ERROR };
    let (mut default, mut exceptions) = (ours, Vec::new());
    let setting = std::env::var_os("PLAIT_LOG").unwrap_or_default();
    for directive in setting.to_string_lossy().split(',').filter(|text| !text.is_empty()) {
        let (module, level) = directive.split_once('=').unwrap_or(("", directive));
        let level: LevelFilter = level.trim().parse().map_err(|_| {
            anyhow!("$PLAIT_LOG has {level:?}; use off, error, warn, info, debug or trace")
        })?;
        match module.trim() {
            "" => default = level,
            module => exceptions.push((module.to_owned(), level)),
        }
    }
    // Libraries narrate every flush and request; they speak up only when named.
    let filter = Targets::new()
        .with_default(default.min(LevelFilter::WARN))
        .with_target("plait", default)
        .with_targets(exceptions);
    let format = tracing_subscriber::fmt::layer().with_writer(|| crate::output::Log);
    let logger =
        tracing_subscriber::registry().with(format.log_internal_errors(false).with_filter(filter));
    logger.try_init().context("cannot start logging")
}

/// Tells whoever started this daemon, a command or a service manager, that it serves.
pub(crate) fn announce_ready() {
    announce_started("serving");
}

fn announce_started(status: &str) {
    spawn::announce_ready();
    notify::ready(status);
}

pub(crate) fn host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

pub(crate) fn runtime() -> Result<tokio::runtime::Runtime> {
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.enable_all().event_interval(TASKS_BETWEEN_POLLS).build().context("cannot start threads")
}

/// Runs `work` on a new runtime, and leaves without waiting for tasks that are stuck.
pub(crate) fn block_on<T>(work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = runtime()?;
    let result = runtime.block_on(work);
    runtime.shutdown_background();
    result
}

/// Runs a daemon. Its paths must be absolute by now: it lets go of the current directory.
pub(crate) fn run(files: &Files, work: impl AsyncFnOnce(Daemon) -> Result<()>) -> Result<()> {
    if let Some(log) = files.log.as_ref().filter(|_| !is_detached()) {
        rustix::stdio::dup2_stderr(open_log(log)?)?;
    }
    let log = log_file::path().filter(|_| files.log.is_some() || is_detached());
    block_on(async {
        log_file::reopen_on_signals(log)?;
        let signals = [signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?];
        let pid_file = files.pid_file.as_deref().map(|path| {
            PidFile::create(path).with_context(|| format!("cannot use {}", shown(path)))
        });
        let daemon = Daemon { signals, pid_file: pid_file.transpose()? };
        std::env::set_current_dir("/")?;
        tracing::info!(
            "plait {} starts as process {}",
            env!("CARGO_PKG_VERSION"),
            std::process::id()
        );
        work(daemon).await
    })
}

pub(crate) struct Daemon {
    signals: [Signal; 2],
    pid_file: Option<PidFile>,
}

impl Daemon {
    /// Waits for SIGTERM or SIGINT. Repeats change nothing: tools often signal twice.
    pub(crate) async fn stop_requested(&mut self) {
        let [terminate, interrupt] = &mut self.signals;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
        self.mark_stopping();
        tracing::info!("stopping on a signal");
    }

    pub(crate) fn mark_stopping(&self) {
        self.pid_file.iter().for_each(PidFile::mark_stopping);
        notify::stopping();
    }

    /// Records that the daemon has stopped cleanly.
    pub(crate) fn finish(&self) -> Result<()> {
        tracing::info!("stopped");
        self.pid_file.iter().try_for_each(PidFile::remove).context("cannot remove the pid file")
    }
}
