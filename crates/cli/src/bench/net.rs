//! `plait bench net`: the transport alone, on one rail of one object server at a time.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use futures_util::future::try_join_all;
use plait_net::Connection;
use plait_proto::MAX_PAYLOAD_BYTES;
use plait_proto::cluster::{GetTargets, TargetInfo, Wire};
use plait_proto::oss::{Sink, Source};
use serde::Serialize;

use super::job::Tally;
use super::progress::{Meter, Progress};
use super::report::{Figures, Measured};
use super::{MAX_CLIENTS, MAX_DEPTH, cluster};
use crate::config::Config;
use crate::output::{self, Reported, describe, row, shown, table};
use crate::{daemon, units};

#[derive(clap::Args)]
pub(super) struct Args {
    /// An object server's host name, or one rail as HOST[:PORT] [default: every server]
    server: Option<String>,
    /// Connections to the rail
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_CLIENTS))]
    clients: u64,
    /// The payload of a request, at most 1M
    #[arg(long, value_name = "SIZE", default_value = "1M")]
    #[arg(value_parser = |text: &str| super::block_size(text, MAX_PAYLOAD_BYTES as u64))]
    bs: u64,
    /// Requests in flight on each connection
    #[arg(long, value_name = "N", default_value_t = 16)]
    #[arg(value_parser = clap::value_parser!(u64).range(1..=MAX_DEPTH))]
    depth: u64,
    /// For each rail and direction
    #[arg(long, value_name = "TIME", default_value = "2s", value_parser = super::runtime)]
    runtime: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Rail {
    host: String,
    address: String,
    #[serde(flatten)]
    found: Option<Rates>,
    error: Option<String>,
}

#[derive(Serialize)]
struct Rates {
    transport: Wire,
    write: Figures,
    read: Figures,
}

#[derive(Serialize)]
struct Report {
    block_bytes: u64,
    depth: u64,
    rails: Vec<Rail>,
}

pub(super) fn run(args: &Args, config: &Config) -> Result<()> {
    let mds = config.mds_addresses("run this where the filesystem's config is")?;
    let key = cluster::key(config)?;
    cluster::check_descriptors(args.clients, 1)?;
    super::check_memory(args.clients * args.depth, args.bs)?;
    let rails = daemon::block_on(async {
        let (net, _) = cluster::as_a_mount(config)?;
        let mds = net.connect(&mds, config.filesystem, &key, None).await;
        let mds = mds.context("cannot reach the MDS")?;
        let mut rails = choose(&mds.call(&GetTargets).await?.targets, args.server.as_deref())?;
        for rail in &mut rails {
            let address = std::slice::from_ref(&rail.address);
            let measuring = async {
                let mut connections = Vec::new();
                for _ in 0..args.clients {
                    connections.push(net.connect(address, Some(mds.fs()), &key, None).await?);
                }
                let data = Some(super::pattern::Aligned::filled(args.bs as usize, fastrand::fill));
                let write = measure(args, &connections, data).await?;
                let read = measure(args, &connections, None).await?;
                connections.iter().for_each(Connection::close);
                anyhow::Ok(Rates { transport: connections[0].wire(), write, read })
            };
            match measuring.await {
                Ok(rates) => rail.found = Some(rates),
                Err(error) => {
                    let error = rail.error.insert(describe(&error));
                    output::note(format!("{}: {error}", shown(&rail.address)));
                }
            }
        }
        Ok(rails)
    })?;
    let report = Report { block_bytes: args.bs, depth: args.depth, rails };
    if args.json { output::print_json(&report) } else { output::print(&report.text()) }?;
    if report.rails.iter().any(|rail| rail.error.is_some()) { Err(Reported.into()) } else { Ok(()) }
}

fn choose(targets: &[TargetInfo], wanted: Option<&str>) -> Result<Vec<Rail>> {
    let mut rails: Vec<Rail> = Vec::new();
    for TargetInfo { host, addresses, .. } in targets {
        for address in addresses {
            let bare = units::host_and_port(address).map(|(bare, _)| bare).unwrap_or_default();
            let matches = |wanted| [host, address, &bare].iter().any(|name| *name == wanted);
            if wanted.is_none_or(matches) && rails.iter().all(|rail| rail.address != *address) {
                let (host, address) = (host.clone(), address.clone());
                rails.push(Rail { host, address, found: None, error: None });
            }
        }
    }
    let name = wanted.map_or(String::new(), |name| format!(" {}", shown(name)));
    ensure!(!rails.is_empty(), "there is no object server{name}; `plait status` lists them");
    Ok(rails)
}

/// Sends `data`, or without it fetches as much.
async fn measure(args: &Args, connections: &[Connection], data: Option<Bytes>) -> Result<Figures> {
    let doing = if data.is_some() { "writing to" } else { "reading from" };
    let progress = Progress::new(Some(format!("{doing} {}", connections[0].peer())), "requests");
    let (start, length, mut lanes) = (Instant::now(), args.bs as u32, Vec::new());
    for connection in connections {
        for _ in 0..args.depth {
            let (connection, data, meter) = (connection.clone(), data.clone(), progress.meter());
            let task = tokio::spawn(lane(connection, (length, data), (start, args.runtime), meter));
            lanes.push(async { task.await? });
        }
    }
    let tallies = progress.show_during(try_join_all(lanes)).await;
    let tallies = tallies.inspect_err(|_| connections.iter().for_each(Connection::close))?;
    Ok(Figures::of(&[Measured::of(&tallies, args.depth)], args.bs))
}

async fn lane(
    connection: Connection,
    (length, data): (u32, Option<Bytes>),
    (start, runtime): (Instant, Duration),
    mut meter: Meter,
) -> Result<Tally> {
    let mut tally = Tally::default();
    while tally.elapsed < runtime {
        let began = Instant::now();
        let answer = match &data {
            Some(data) => connection.call_with(&Sink { length }, std::slice::from_ref(data)).await,
            None => connection.call_with(&Source { length }, &[]).await,
        };
        let fetched = answer?.1.len();
        ensure!(data.is_some() || fetched == length as usize, "the server sent too little");
        let ended = Instant::now();
        tally.latencies.record(ended - began);
        tally.elapsed = ended - start;
        meter.add(1, ended);
    }
    Ok(tally)
}

impl Report {
    fn text(&self) -> String {
        let first = row!["HOST", "RAIL", "TRANSPORT", "DIRECTION", "Gbit/s"];
        let mut rows = vec![[first, Figures::headings()].concat()];
        for Rail { host, address, found, .. } in &self.rails {
            let (host, address) = (shown(host), shown(address));
            let Some(Rates { transport, write, read }) = found else {
                rows.push(row![host, address, "failed"]);
                continue;
            };
            for (direction, figures) in [("write", write), ("read", read)] {
                let gbits = format!("{:.2}", figures.bytes_per_second * 8e-9);
                rows.push(
                    [row![host, address, transport, direction, gbits], figures.cells()].concat(),
                );
            }
        }
        table("<<<<>>>>>>>", &rows)
    }
}
