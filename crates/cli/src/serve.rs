//! `plait mds` and `plait oss`: start a server, and run it until a signal or a failure.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, bail};
use plait_net::{DEFAULT_MDS_PORT, DEFAULT_OSS_PORT, Network, Transport};

use crate::config::{self, Config};
use crate::daemon::{self, Daemon, standby};
use crate::metrics::{self, Exporter};
use crate::units::{self, Listen};
use crate::{format, keys};

/// Outlasts a restart of the MDS, yet tells of a wrong address while someone is watching.
const MDS_PATIENCE: Duration = Duration::from_secs(15);

#[derive(clap::Args)]
pub(crate) struct MdsArgs {
    /// The formatted directory [default: `dir` under [mds] in the config]
    dir: Option<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
}

#[derive(clap::Args)]
pub(crate) struct OssArgs {
    /// The formatted targets [default: `targets` under [oss] in the config]
    #[arg(value_name = "DIR")]
    dirs: Vec<PathBuf>,
    #[command(flatten)]
    server: ServerArgs,
    /// What clients should dial, once for each rail [default: the listening addresses]
    #[arg(long, value_name = "HOST[:PORT]", value_delimiter = ',')]
    #[arg(value_parser = config::parse_advertised)]
    advertise: Vec<String>,
    /// How long to keep trying an unreachable MDS at the start [default: 15s]
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    #[arg(conflicts_with = "standby")]
    mds_patience: Option<Duration>,
}

#[derive(clap::Args)]
struct ServerArgs {
    /// An address to serve, once for each rail [default: the config's, else every IPv4 address]
    #[arg(long, value_name = "ADDR[:PORT]", value_delimiter = ',', value_parser = Listen::parse)]
    listen: Vec<Listen>,
    /// auto, tcp or rdma [default: the config's, else auto]
    #[arg(long, value_parser = config::parse_transport)]
    transport: Option<Transport>,
    /// A local address to dial other servers from, once for each rail
    #[arg(long, value_name = "ADDR", value_delimiter = ',', value_parser = config::parse_ip)]
    source_address: Vec<IpAddr>,
    /// Serve Prometheus metrics at this address [default: the config's, else none]
    #[arg(long, value_name = "ADDR:PORT", value_parser = metrics::parse_address)]
    metrics: Option<SocketAddr>,
    /// Wait until the storage is mounted here and no other server uses it, then take over
    #[arg(long)]
    standby: bool,
    /// Go to the background, and return once the server is ready or stands by
    #[arg(long)]
    daemon: bool,
    #[command(flatten)]
    files: daemon::Files,
}

impl ServerArgs {
    fn listen(&self, configured: &[Listen], fallback: SocketAddr) -> Vec<SocketAddr> {
        match if self.listen.is_empty() { configured } else { &self.listen } {
            [] => vec![fallback],
            listen => listen.iter().map(|listen| listen.or_port(fallback.port())).collect(),
        }
    }

    fn network(&self, config: &Config) -> Result<Network> {
        Ok(Network::new(config.net(self.transport, &self.source_address))?)
    }
}

/// The wildcard address of the family that the MDS is dialled by, and the port of the MDS.
fn mds_wildcard(config: &Config) -> SocketAddr {
    let first = config.mds.addresses.first().and_then(|text| units::host_and_port(text).ok());
    let (host, port) = first.unwrap_or_default();
    let ip: IpAddr = if host.contains(':') {
        Ipv6Addr::UNSPECIFIED.into()
    } else {
        Ipv4Addr::UNSPECIFIED.into()
    };
    SocketAddr::new(ip, port.unwrap_or(DEFAULT_MDS_PORT))
}

/// Both servers have these methods, but no trait in common.
macro_rules! serve {
    ($daemon:expr, $what:literal, $role:ident, $standby_for:expr, $start:expr, $metrics:expr) => {{
        let (exporter, publish) = $metrics;
        let starting = async {
            let Some(dirs) = $standby_for else { return anyhow::Ok($start.await?) };
            standby::take_over(dirs, async || $start.await, |error| match error {
                $role::Error::Home(error) => Some(error),
                _ => None,
            })
            .await
        };
        let server = tokio::select! {
            started = starting => started?,
            () = $daemon.stop_requested() => return $daemon.finish(),
        };
        publish(&exporter, &server);
        let addresses = Vec::from_iter(server.addresses().iter().map(ToString::to_string)).join(",");
        tracing::info!(%addresses, concat!("the ", $what, " is ready"));
        daemon::announce_ready();
        let failure = tokio::select! {
            error = server.failed() => Some(error),
            () = $daemon.stop_requested() => None,
        };
        if let Some(error) = failure {
            bail!(anyhow::Error::from(error).context(concat!("the ", $what, " has failed")));
        }
        // A successor may start as soon as the directories are free, and want the same port.
        drop(exporter);
        server.stop().await?;
        $daemon.finish()
    }};
}

pub(crate) fn mds(args: &MdsArgs, config: &Config) -> Result<()> {
    let settings = plait_mds::Config {
        dir: format::mds_dir(args.dir.as_deref(), config)?,
        listen: args.server.listen(&config.mds.listen, mds_wildcard(config)),
        host: daemon::host_name(),
        fs: config.filesystem,
        tuning: config.mds_tuning(),
    };
    let key = keys::load_admin(&config.admin_key())?;
    if args.server.daemon && !daemon::is_detached() {
        return daemon::detach(std::env::args_os().skip(1), &args.server.files, config, "mds");
    }
    daemon::run(&args.server.files, async |mut daemon: Daemon| {
        let net = args.server.network(config)?;
        let standby_for = args.server.standby.then_some(std::slice::from_ref(&settings.dir));
        let start = || plait_mds::Server::start(settings.clone(), net.clone(), key.clone());
        let address = args.server.metrics.or(config.mds.metrics);
        let metrics = (Exporter::for_server(address, "mds").await?, metrics::mds::publish);
        serve!(daemon, "metadata server", plait_mds, standby_for, start(), metrics)
    })
}

pub(crate) fn oss(args: &OssArgs, config: &Config) -> Result<()> {
    let wildcard = SocketAddr::new(mds_wildcard(config).ip(), DEFAULT_OSS_PORT);
    let listen = args.server.listen(&config.oss.listen, wildcard);
    let advertise = if args.advertise.is_empty() { &config.oss.advertise } else { &args.advertise };
    let settings = plait_oss::Config {
        targets: format::target_dirs(&args.dirs, config)?,
        advertise: advertise.clone(),
        listen,
        mds: config.mds_addresses("use the config that the MDS has")?,
        fs: config.filesystem,
        host: daemon::host_name(),
        direct_io: config.oss.direct_io.unwrap_or(true),
        // Nobody is watching when a standby takes over, and the MDS may be failing over too.
        mds_patience: match args.server.standby {
            true => Duration::MAX,
            false => args.mds_patience.or(config.oss.mds_patience).unwrap_or(MDS_PATIENCE),
        },
    };
    let key = keys::load_admin(&config.admin_key())?;
    if args.server.daemon && !daemon::is_detached() {
        return daemon::detach(std::env::args_os().skip(1), &args.server.files, config, "oss");
    }
    daemon::run(&args.server.files, async |mut daemon: Daemon| {
        let net = args.server.network(config)?;
        let standby_for = args.server.standby.then_some(&settings.targets[..]);
        let start = || plait_oss::Server::start(settings.clone(), net.clone(), key.clone());
        let address = args.server.metrics.or(config.oss.metrics);
        let metrics = (Exporter::for_server(address, "oss").await?, metrics::oss::publish);
        serve!(daemon, "object server", plait_oss, standby_for, start(), metrics)
    })
}
