//! Whether this node's Plait mounts answer.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::time::Duration;

use futures_util::future::join_all;

use crate::control::{self, Health};
use crate::mount::options::Source;
use crate::mount::table::{Entry, Table};

/// A mount that takes longer to report its free space is hung.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);

/// Each cluster of `plait up` has loopback addresses of its own, and a config of its own to be
/// checked with. Any other address may be another name for the config's MDS.
fn is_of_another_cluster(entry: &Entry, mds: &[String]) -> bool {
    let is_other = |address: &String| {
        !mds.contains(address) && address.parse().is_ok_and(|it: SocketAddr| it.ip().is_loopback())
    };
    let source = Source::parse(&entry.source).map(|source| source.mds).unwrap_or_default();
    !mds.is_empty() && !source.is_empty() && source.iter().all(is_other)
}

/// `mds` has the addresses in the config.
pub(super) async fn probe(mds: &[String]) -> Vec<(PathBuf, Health)> {
    let Ok(table) = Table::read() else { return Vec::new() };
    let ours = table.plait_mounts().filter(|entry| !is_of_another_cluster(entry, mds));
    let probes = ours.map(async |entry| {
        let point = entry.point.clone();
        let health = tokio::task::spawn_blocking(move || control::probe(&point, ANSWER_WITHIN));
        (entry.point.clone(), health.await.unwrap_or_else(|error| Health::Failing(error.into())))
    });
    join_all(probes).await
}
