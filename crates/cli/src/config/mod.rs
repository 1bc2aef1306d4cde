//! The config file, which can be the same on every node of a cluster.

mod diagnose;
mod values;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, Read};
use std::net::{IpAddr, SocketAddr};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plait_mds::MIN_SESSION_TERM;
use plait_net::{DEFAULT_MDS_PORT, DEFAULT_OSS_PORT, NetConfig, Transport};
use plait_proto::FsId;
use serde::Deserialize;

pub(crate) use self::diagnose::decode;
use self::values::{list, one};
use crate::mount::options::Options;
use crate::output::shown;
use crate::units::{self, Listen};

const DEFAULT_PATH: &str = "/etc/plait/plait.toml";
/// Keeps a wrong path, such as a disk's, from filling memory.
const MAX_FILE_BYTES: u64 = 1 << 20;

/// Every path in it is absolute once it is loaded.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Config {
    #[serde(skip)]
    pub(crate) path: PathBuf,
    #[serde(deserialize_with = "filesystem")]
    pub(crate) filesystem: Option<FsId>,
    admin_key: Option<PathBuf>,
    client_key: Option<PathBuf>,
    pub(crate) log_dir: Option<PathBuf>,
    pub(crate) network: Network,
    pub(crate) mds: Mds,
    pub(crate) oss: Oss,
    pub(crate) mount: Mount,
    pub(crate) up: Option<Up>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [network] section")]
pub(crate) struct Network {
    #[serde(deserialize_with = "transport")]
    pub(crate) transport: Option<Transport>,
    #[serde(deserialize_with = "ips")]
    source_addresses: Vec<IpAddr>,
    #[serde(deserialize_with = "size")]
    rdma_memory: Option<u64>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [mds] section, with `addresses` in it")]
pub(crate) struct Mds {
    #[serde(deserialize_with = "mds_addresses")]
    pub(crate) addresses: Vec<String>,
    pub(crate) dir: Option<PathBuf>,
    #[serde(deserialize_with = "listen")]
    pub(crate) listen: Vec<Listen>,
    #[serde(deserialize_with = "session_term")]
    session_term: Option<Duration>,
    max_leases: Option<std::num::NonZeroU64>,
    exact_size_nodes: Option<u32>,
    #[serde(deserialize_with = "size")]
    cache: Option<u64>,
    #[serde(deserialize_with = "metrics")]
    pub(crate) metrics: Option<SocketAddr>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [oss] section")]
pub(crate) struct Oss {
    #[serde(deserialize_with = "paths")]
    pub(crate) targets: Vec<PathBuf>,
    #[serde(deserialize_with = "listen")]
    pub(crate) listen: Vec<Listen>,
    #[serde(deserialize_with = "advertised")]
    pub(crate) advertise: Vec<String>,
    #[serde(deserialize_with = "duration")]
    pub(crate) mds_patience: Option<Duration>,
    pub(crate) direct_io: Option<bool>,
    #[serde(deserialize_with = "metrics")]
    pub(crate) metrics: Option<SocketAddr>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "a [mount] section")]
pub(crate) struct Mount {
    #[serde(deserialize_with = "mount_options")]
    pub(crate) options: Vec<String>,
}

/// What `plait up` has made, which it records here.
#[derive(Clone, Default, Deserialize)]
#[serde(default, deny_unknown_fields, expecting = "an [up] section")]
pub(crate) struct Up {
    pub(crate) oss_ports: Vec<u16>,
    pub(crate) mounts: u16,
    /// By the name of each daemon. If it is there at all, new daemons get one too.
    pub(crate) metrics_addresses: Option<BTreeMap<String, SocketAddr>>,
}

impl Up {
    /// Every port that it records.
    pub(crate) fn ports(&self) -> impl Iterator<Item = u16> {
        let metrics = self.metrics_addresses.iter().flat_map(BTreeMap::values);
        metrics.map(SocketAddr::port).chain(self.oss_ports.iter().copied())
    }
}

values::readers! {
    filesystem: Option<FsId> = one(|text| Ok(text.parse()?));
    transport: Option<Transport> = one(parse_transport);
    size: Option<u64> = one(units::size);
    duration: Option<Duration> = one(units::duration);
    session_term: Option<Duration> = one(|text| {
        let term = units::duration(text)?;
        ensure!(term >= MIN_SESSION_TERM, "session_term is too short; use 2s or more");
        Ok(term)
    });
    metrics: Option<SocketAddr> = one(crate::metrics::parse_address);
    ips: Vec<IpAddr> = list(parse_ip);
    listen: Vec<Listen> = list(Listen::parse);
    paths: Vec<PathBuf> = list(|text| Ok(text.into()));
    mds_addresses: Vec<String> = list(|text| units::dial_address(text, DEFAULT_MDS_PORT));
    advertised: Vec<String> = list(parse_advertised);
    mount_options: Vec<String> = list(|text| {
        let options = Options::parse(&[text], false)?;
        ensure!(
            options.config.is_none() && options.key.is_none() && options.log.is_none(),
            "config=, key= and log= belong to one mount; here, set client_key and log_dir"
        );
        Ok(text.to_owned())
    });
}

pub(crate) fn parse_transport(text: &str) -> Result<Transport> {
    let transport = text.to_ascii_lowercase().parse().ok();
    transport.with_context(|| format!("{text:?} is not a transport; use auto, tcp or rdma"))
}

pub(crate) fn parse_ip(text: &str) -> Result<IpAddr> {
    let Listen { ip, port } = Listen::parse(text)?;
    ensure!(port.is_none(), "{text:?} has a port; give the IP address alone");
    Ok(ip)
}

/// Left as typed, since a missing port is the one that the server listens on.
pub(crate) fn parse_advertised(text: &str) -> Result<String> {
    units::dial_address(text, DEFAULT_OSS_PORT).map(|_| text.trim().to_owned())
}

impl Config {
    /// The file named, else `$PLAIT_CONFIG`, else the default one, which need not exist.
    pub(crate) fn find(named: Option<&Path>) -> Result<Self> {
        let from_env = std::env::var_os("PLAIT_CONFIG").filter(|path| !path.is_empty());
        match named.or(from_env.as_deref().map(Path::new)) {
            Some(path) => Self::load(path),
            None if Path::new(DEFAULT_PATH).try_exists().unwrap_or(true) => {
                Self::load(DEFAULT_PATH.as_ref())
            }
            None => Ok(Self { path: DEFAULT_PATH.into(), ..Self::default() }),
        }
    }

    pub(crate) fn load(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?, &std::path::absolute(path)?)
    }

    pub(crate) fn parse(text: &str, path: &Path) -> Result<Self> {
        let mut config: Self = match toml::from_str(text) {
            Ok(config) => config,
            Err(error) => bail!("{}, {}", shown(path), diagnose::explain(text, &error)),
        };
        config.path = path.to_owned();
        let base = path.parent().unwrap_or(path);
        let Self { admin_key, client_key, log_dir, mds, oss, .. } = &mut config;
        let single = [admin_key, client_key, log_dir, &mut mds.dir];
        for relative in single.into_iter().flatten().chain(&mut oss.targets) {
            *relative = base.join(&*relative);
        }
        Ok(config)
    }

    pub(crate) fn admin_key(&self) -> PathBuf {
        self.admin_key.clone().unwrap_or_else(|| self.path.with_file_name(crate::keys::ADMIN))
    }

    pub(crate) fn client_key(&self) -> PathBuf {
        self.client_key.clone().unwrap_or_else(|| self.path.with_file_name(crate::keys::CLIENT))
    }

    /// The error for a setting that a command needs, and that `otherwise` could also supply.
    pub(crate) fn lacks(&self, key: &str, otherwise: &str) -> anyhow::Error {
        let path = shown(&self.path);
        if self.path.exists() {
            anyhow::anyhow!("{path} has no {key}; add it, or {otherwise}")
        } else {
            anyhow::anyhow!(
                "there is no {path} to give {key}; name a config with --config or \
                 $PLAIT_CONFIG, or {otherwise}"
            )
        }
    }

    pub(crate) fn mds_addresses(&self, otherwise: &str) -> Result<Vec<String>> {
        ensure!(!self.mds.addresses.is_empty(), self.lacks("`addresses` under [mds]", otherwise));
        Ok(self.mds.addresses.clone())
    }

    /// The network settings, with those of one node or mount in place of the file's.
    pub(crate) fn net(&self, transport: Option<Transport>, sources: &[IpAddr]) -> NetConfig {
        let sources = if sources.is_empty() { &self.network.source_addresses } else { sources };
        NetConfig {
            transport: transport.or(self.network.transport).unwrap_or_default(),
            source_addresses: sources.to_vec(),
            rdma_memory_bytes: self.network.rdma_memory,
        }
    }

    pub(crate) fn mds_tuning(&self) -> plait_mds::Tuning {
        let mut tuning = plait_mds::Tuning::default();
        tuning.session_term = self.mds.session_term.unwrap_or(tuning.session_term);
        tuning.max_leases = self.mds.max_leases.map_or(tuning.max_leases, Into::into);
        tuning.exact_size_nodes = self.mds.exact_size_nodes.unwrap_or(tuning.exact_size_nodes);
        tuning.cache_bytes = self.mds.cache.unwrap_or(tuning.cache_bytes);
        tuning
    }
}

/// A config's text, however an editor saved it.
pub(crate) fn read_text(path: &Path) -> Result<String> {
    let mut bytes = Vec::new();
    let read = File::open(path).and_then(|file| file.take(MAX_FILE_BYTES).read_to_end(&mut bytes));
    read.and_then(|length| match length as u64 {
        MAX_FILE_BYTES => Err(io::ErrorKind::FileTooLarge.into()),
        _ => Ok(()),
    })
    .map_err(|error| {
        anyhow::anyhow!(
            "cannot read the config {}: {error}; check --config and $PLAIT_CONFIG",
            shown(path)
        )
    })?;
    decode(&bytes).map_err(|problem| anyhow::anyhow!("{}, {problem}", shown(path)))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(text: &str) -> Result<Config> {
        Config::parse(text, Path::new("/etc/site/plait.toml"))
    }

    #[test]
    fn values_and_paths() {
        let config = parse(
            "admin_key = 'keys/a'\n[network]\nrdma_memory = '4 MiB'\ntransport = 'TCP'\n\
             [mds]\naddresses = 'one'\nsession_term = 5\ncache = 1024\n\
             [oss]\ntargets = ['/abs', 'rel']\n",
        )
        .unwrap();
        assert_eq!(config.admin_key(), Path::new("/etc/site/keys/a"));
        assert_eq!(config.client_key(), Path::new("/etc/site/client.key"));
        assert_eq!(config.oss.targets, [Path::new("/abs"), Path::new("/etc/site/rel")]);
        assert_eq!(config.mds.addresses, ["one:7940"]);
        assert_eq!(config.net(None, &[]).rdma_memory_bytes, Some(4 << 20));
        assert_eq!(config.net(None, &[]).transport, Transport::Tcp);
        assert_eq!(config.mds_tuning().session_term, Duration::from_secs(5));
        assert_eq!(config.mds_tuning().cache_bytes, 1024);
    }

    #[test]
    fn mistakes_name_the_line_and_the_cure() {
        let cases = [
            ("\n[mds]\nadresses = []", "line 3", "did you mean `addresses`"),
            ("[netwrok]", "line 1", "did you mean `network`"),
            ("transport = 'tcp'", "line 1", "belongs under [network]"),
            ("[mds]\nadmin_key = 'k'", "line 2", "above the first section"),
            ("[mds]\nzzz = 1", "line 2", "session_term"),
            ("[mds]\ncache = 4M", "line 2", "in quotes"),
            ("[mds]\ncache = '4X'", "line 2", "is not a size"),
            ("[mds]\nsession_term = '1s'", "line 2", "2s or more"),
            ("[mount]\noptions = 'data_cach=1G'", "line 2", "data_cache"),
            ("log_dir\u{a0}= 'log'", "line 1", "invisible"),
            ("[oss]\nmetrics = 7951", "line 2", "an IP address with a port"),
            ("mds = 'host'", "line 1", "[mds] section"),
        ];
        for (text, line, cure) in cases {
            let error = parse(text).err().expect(text).to_string();
            assert!(error.contains(line) && error.contains(cure), "{text}: {error}");
        }
    }

    #[test]
    fn the_example_config_is_valid_with_every_setting_on() {
        let example = include_str!("../../../../deploy/plait.toml");
        parse(example).unwrap();
        let is_setting = |line: &&str| line.split(' ').nth(1) == Some("=");
        let uncomment = |line: &'static str| line.strip_prefix("# ").filter(is_setting);
        let lines: Vec<_> = example.lines().map(|line| uncomment(line).unwrap_or(line)).collect();
        let tuning = parse(&lines.join("\n")).unwrap().mds_tuning();
        let default = plait_mds::Tuning::default();
        assert_eq!(
            (tuning.session_term, tuning.max_leases, tuning.exact_size_nodes, tuning.cache_bytes),
            (
                default.session_term,
                default.max_leases,
                default.exact_size_nodes,
                default.cache_bytes
            )
        );
    }
}
