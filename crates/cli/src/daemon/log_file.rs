//! Opens the log again on a signal, once logrotate has renamed it.

use std::path::PathBuf;

use anyhow::Result;
use tokio::signal::unix::{SignalKind, signal};

use super::open_log;
use crate::output::describe;

/// The file that standard error goes to, if it is one that can be rotated.
pub(super) fn path() -> Option<PathBuf> {
    std::fs::read_link("/proc/self/fd/2").ok().filter(|path| path.is_file())
}

fn reopen(log: PathBuf) {
    match open_log(&log).and_then(|file| Ok(rustix::stdio::dup2_stderr(file)?)) {
        Ok(()) => tracing::info!("reopened the log"),
        Err(error) => tracing::warn!("{}", describe(&error)),
    }
}

/// Without a `log`, the signals are ignored.
pub(super) fn reopen_on_signals(log: Option<PathBuf>) -> Result<()> {
    for kind in [SignalKind::hangup(), SignalKind::user_defined1()] {
        let (mut signals, log) = (signal(kind)?, log.clone());
        tokio::spawn(async move {
            while let Some(log) = signals.recv().await.and(log.clone()) {
                drop(tokio::task::spawn_blocking(move || reopen(log)).await);
            }
        });
    }
    Ok(())
}
