//! `plait status`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use plait_net::{Connection, Network};
use plait_proto::cluster::{GetStatus, Status, Wire};
use plait_proto::control::{Request, Response};
use serde::Serialize;

use super::health::{self, Problem, UNHEALTHY};
use super::{Target, wire_or_dash};
use crate::config::Config;
use crate::control::{self, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::{self, Outcome, describe, row, shown, table};
use crate::units::{self, human};
use crate::{daemon, keys};

const WITHOUT_A_KEY: &str = "ask through a mount, which needs no key: plait status PATH";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Ask through the mount that holds PATH, which needs no config and no key
    path: Option<PathBuf>,
    /// Fail if there is no answer within this time
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "15s")]
    timeout: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    filesystem: String,
    transport: Wire,
    mds: Mds,
    servers: Vec<Server>,
    targets: Vec<Target>,
    clients: Vec<Client>,
    client_count: u64,
    suspects: u64,
    restored: bool,
    healthy: bool,
    problems: Vec<Problem>,
}

#[derive(Serialize)]
struct Mds {
    host: String,
    addresses: Vec<String>,
    recovering: bool,
}

#[derive(Serialize)]
struct Server {
    host: String,
    addresses: Vec<String>,
    up: bool,
    transport: Option<Wire>,
    targets: Vec<u32>,
}

#[derive(Serialize)]
struct Client {
    session: u64,
    host: String,
    mount_point: String,
    address: Option<String>,
    transport: Option<Wire>,
    leases: u64,
}

pub(crate) fn run(args: &Args, config: impl FnOnce() -> Result<Config>) -> Result<()> {
    let limit = humantime::format_duration(args.timeout);
    let status = match &args.path {
        Some(path) => {
            let asked = path.clone();
            let ask = move || control::ask_mount(&asked, &Table::read()?, &Request::Status);
            let answer = control::within(args.timeout, ask).with_context(|| shown(path))?;
            let Some((_, answer)) = answer else {
                bail!(
                    "{}: no answer within {limit}; the mount may be waiting for the MDS; see the \
                     logs of both",
                    shown(path)
                );
            };
            let Response::Status(status) = answer else { bail!(WRONG_ANSWER) };
            status
        }
        None => daemon::block_on(async {
            let ask = async { Ok(connect(&config()?).await?.call(&GetStatus).await?) };
            let answer = tokio::time::timeout(args.timeout, ask).await.ok();
            answer.with_context(|| format!("the MDS gave no answer within {limit}; see its log"))?
        })?,
    };
    let report = Report::from(status);
    if args.json { output::print_json(&report) } else { output::print(&report.text()) }?;
    if report.healthy { Ok(()) } else { Err(Outcome(UNHEALTHY).into()) }
}

/// Dials the MDS with the client key, or on a server that has no other, the admin key.
pub(crate) async fn connect(config: &Config) -> Result<Connection> {
    let addresses = config.mds_addresses(WITHOUT_A_KEY)?;
    let key = keys::load_client(&config.client_key()).or_else(|error| {
        let admin = keys::load_client(&config.admin_key());
        admin.ok().with_context(|| format!("{}; or {WITHOUT_A_KEY}", describe(&error)))
    })?;
    let net = Network::new(config.net(None, &[]))?;
    net.connect(&addresses, config.filesystem, &key, None).await.context("cannot reach the MDS")
}

impl From<Status> for Report {
    fn from(status: Status) -> Self {
        let problems = health::problems(&status);
        let targets: Vec<Target> = status.targets.targets.into_iter().map(Into::into).collect();
        let mut servers: Vec<Server> = Vec::new();
        for Target { index, host, addresses, up, transport, .. } in &targets {
            match servers.iter_mut().find(|s| (&s.addresses, s.up) == (addresses, *up)) {
                Some(server) => server.targets.push(*index),
                None => servers.push(Server {
                    host: host.clone(),
                    addresses: addresses.clone(),
                    up: *up,
                    transport: *transport,
                    targets: vec![*index],
                }),
            }
        }
        let clients = status.clients.into_iter().map(|client| {
            let (address, transport) = client.link.unzip();
            let (host, mount_point, leases) = (client.host, client.mount_point, client.leases);
            Client { session: client.session.0, host, mount_point, address, transport, leases }
        });
        let (host, addresses) = (status.mds_host, status.mds_addresses);
        Self {
            filesystem: status.fs.to_string(),
            transport: status.wire,
            mds: Mds { host, addresses, recovering: status.recovering },
            servers,
            targets,
            clients: clients.collect(),
            client_count: status.client_count,
            suspects: status.suspects,
            restored: status.restored,
            healthy: problems.is_empty(),
            problems,
        }
    }
}

impl Report {
    fn text(&self) -> String {
        let state = |up| if up { "up" } else { "DOWN" };
        let list = |addresses: &[String]| shown(addresses.join(","));
        let Mds { host, addresses, recovering } = &self.mds;
        let mds_state = if *recovering { "recovering" } else { "up" };
        let mut servers = vec![
            row!["SERVER", "HOST", "STATE", "TRANSPORT", "ADDRESSES", "TARGETS"],
            row!["mds", shown(host), mds_state, self.transport, list(addresses)],
        ];
        servers.extend(self.servers.iter().map(|s| {
            let targets = Vec::from_iter(s.targets.iter().map(u32::to_string)).join(",");
            let wire = wire_or_dash(s.transport);
            row!["oss", shown(&s.host), state(s.up), wire, list(&s.addresses), targets]
        }));
        let mut targets = vec![row!["TARGET", "HOST", "STATE", "SIZE", "USED", "AVAILABLE"]];
        targets.extend(self.targets.iter().map(
            |Target { index, host, up, stalled, space, .. }| {
                let state = if *stalled { "STALLED" } else { state(*up) };
                let [size, used, available] =
                    [space.total_bytes, space.used_bytes, space.available_bytes].map(human);
                row![index, shown(host), state, size, used, available]
            },
        ));
        let mut clients =
            vec![row!["CLIENT", "HOST", "TRANSPORT", "ADDRESS", "LEASES", "MOUNT POINT"]];
        clients.extend(self.clients.iter().map(|c| {
            let address = shown(c.address.as_deref().unwrap_or("disconnected"));
            let wire = wire_or_dash(c.transport);
            row![c.session, shown(&c.host), wire, address, c.leases, shown(&c.mount_point)]
        }));
        let more = match self.client_count.saturating_sub(self.clients.len() as u64) {
            0 => String::new(),
            count => format!("and {count} more clients\n"),
        };
        let tables = [("<<<<<<", servers), ("<<<>>>", targets), ("<<<<><", clients)];
        let tables = tables.map(|(align, rows)| table(align, &rows)).join("\n");
        let health = health::text(&self.problems);
        format!("filesystem {}\n{health}\n{tables}{more}", self.filesystem)
    }
}
