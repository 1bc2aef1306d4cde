//! `plait status`.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use plait_net::{Connection, Network};
use plait_proto::cluster::{GetStatus, Status, Wire};
use plait_proto::control::{Request, Response};
use serde::Serialize;

use super::{Target, wire_or_dash};
use crate::config::Config;
use crate::control::{self, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::{self, describe, row, shown, table};
use crate::units::human;
use crate::{daemon, keys};

/// The MDS answers from memory; one that takes longer is stuck.
const ANSWER_TIMEOUT: Duration = Duration::from_secs(15);
const WITHOUT_A_KEY: &str = "ask through a mount, which needs no key: plait status PATH";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Ask through the mount that holds PATH, which needs no config and no key
    path: Option<PathBuf>,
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
    let status = match &args.path {
        Some(path) => {
            let answer = control::ask_mount(path, &Table::read()?, &Request::Status);
            let (_, Response::Status(status)) = answer.with_context(|| shown(path))? else {
                bail!(WRONG_ANSWER);
            };
            status
        }
        None => daemon::block_on(async {
            let mds = connect(&config()?).await?;
            let answer = tokio::time::timeout(ANSWER_TIMEOUT, mds.call(&GetStatus)).await;
            Ok(answer
                .ok()
                .context("the MDS accepts connections but does not answer; see its log")??)
        })?,
    };
    let report = Report::from(status);
    if args.json { output::print_json(&report) } else { output::print(&report.text()) }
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
        targets.extend(self.targets.iter().map(|Target { index, host, up, space, .. }| {
            let [size, used, available] =
                [space.total_bytes, space.used_bytes, space.available_bytes].map(human);
            row![index, shown(host), state(*up), size, used, available]
        }));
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
        let suspects = match self.suspects {
            0 => String::new(),
            count => format!(
                "suspect files: {count}; a server may have lost changes to them; see `plait fsck`\n"
            ),
        };
        let restored = match self.restored {
            true => format!("{}\n", plait_proto::FsError::Restored),
            false => String::new(),
        };
        format!("filesystem {}\n{restored}{suspects}\n{tables}{more}", self.filesystem)
    }
}
