//! The life of a mount's daemon: connect, mount, serve, unmount, flush.
//!
//! Nothing here may open a file in the mount. A thread that waits for its own process to answer
//! would keep that process from ever ending.

use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail};
use plait_cache::Cache;
use plait_client::Client;
use plait_fuse::Mount;
use plait_net::Network;
use tokio::runtime::Handle;
use tokio::sync::oneshot;
use tokio::time::{Instant, timeout, timeout_at};

use super::table::{self, Entry};
use super::{Plan, remount};
use crate::daemon::{self, Daemon};
use crate::metrics::{self, Exporter};
use crate::output::{describe, shown};

/// After an unmount the kernel ends the connection at once, unless a copy of the mount lives on
/// in a bind mount or another namespace.
const LAST_REQUESTS: Duration = Duration::from_secs(1);
/// For ending a session that has nothing to flush.
const FAREWELL: Duration = Duration::from_secs(2);

pub(super) async fn serve(plan: Plan, mut daemon: Daemon) -> Result<()> {
    let seat = plan.seat();
    let Plan { point, mds, options, config, key, .. } = plan;
    let exporter = Exporter::start(options.metrics, "mount").await?;
    let mut net = config.net(options.transport, &options.source_addresses);
    net.rdma_memory_bytes = options.rdma_memory_bytes.or(net.rdma_memory_bytes);
    let cache = options.cache();
    let settings =
        plait_client::Config { mds, fs: config.filesystem, seat, tuning: options.tuning };
    let client = tokio::select! {
        connected = Client::connect(settings, Network::new(net)?, key) => connected?,
        () = daemon.stop_requested() => return daemon.finish(),
    };
    let cache = cache.map(|config| Cache::start(config, &client)).transpose()?;

    let ((tell_mounted, mounted), (tell_ended, mut ended)) =
        (oneshot::channel(), oneshot::channel());
    let (served, runtime, at) = (client.clone(), Handle::current(), point.clone());
    let below = cache.clone();
    std::thread::Builder::new().name("mount".into()).spawn(move || {
        match Mount::start(served, below, runtime, &at, &options.kernel) {
            Ok(mount) => {
                let _ = tell_mounted.send(Ok(()));
                let _ = tell_ended.send(mount.wait());
            }
            Err(error) => drop(tell_mounted.send(Err(error))),
        }
    })?;
    let started = tokio::select! {
        mounted = mounted => mounted?.map_err(anyhow::Error::from),
        () = daemon.stop_requested() => Err(anyhow!("stopped by a signal before it was mounted")),
    };
    let entry = table::plait_at(&point)?;
    if let Err(error) = started {
        // Or the MDS would wait for this client after its next restart.
        let _ = timeout(FAREWELL, client.shutdown()).await;
        return Err(error);
    }
    if let Some(entry) = entry.clone() {
        let client = client.clone();
        std::thread::Builder::new().name("remounts".into()).spawn(move || {
            if let Err(error) = remount::follow_atime(&entry, &client) {
                tracing::warn!("atime will not follow a remount: {}", describe(&error));
            }
        })?;
    }
    metrics::mount::publish(&exporter, client.clone(), cache.clone(), point.clone());
    tracing::info!("mounted on {}", shown(&point));
    daemon::announce_ready();

    let outcome = tokio::select! {
        outcome = &mut ended => Some(outcome?),
        () = daemon.stop_requested() => None,
    };
    daemon.mark_stopping();
    // The next mount may want the port while this one still flushes.
    drop(exporter);
    let deadline = Instant::now() + options.stop_timeout;
    // Also after an aborted connection, which leaves a dead mount behind.
    let unmounting = tokio::task::spawn_blocking(move || entry.as_ref().map_or(Ok(false), unmount));
    match timeout_at(deadline, unmounting).await {
        Ok(Ok(Ok(false))) if outcome.is_none() => drop(timeout(LAST_REQUESTS, ended).await),
        Ok(Ok(Ok(false))) => {}
        Ok(Ok(Ok(true))) => tracing::warn!("the mount was busy; its open files will now fail"),
        Ok(Ok(Err(error))) => tracing::warn!("{}", describe(&error)),
        _ => tracing::warn!("the unmount did not finish"),
    }
    match timeout_at(deadline.max(Instant::now() + FAREWELL), client.shutdown()).await {
        Ok(flushed) => flushed.context("some written data could not be flushed, and is lost")?,
        Err(_) => bail!(
            "the servers did not answer within stop_timeout ({}), so data that was not flushed \
             is lost; check them with `plait status`",
            humantime::format_duration(options.stop_timeout)
        ),
    }
    if let Some(cache) = cache {
        cache.drain().await;
    }
    outcome.transpose().context("the connection to the kernel failed")?;
    daemon.finish()
}

/// Returns whether the mount was busy.
fn unmount(entry: &Entry) -> Result<bool> {
    entry.unmount(false).map(|()| false).or_else(|_| entry.unmount(true).map(|()| true))
}
