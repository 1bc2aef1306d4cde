//! Collects facts, each within a time limit, and draws no conclusion.

pub(super) mod files;
pub(super) mod machine;
mod mounts;
pub(super) mod rdma;
pub(super) mod servers;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;
use plait_net::{NetConfig, Transport};

use self::files::{Keys, Storage};
use self::machine::Machine;
use self::rdma::Rdma;
use self::servers::Servers;
use crate::config::Config;
use crate::control::Health;
use crate::mount::options::Options;
use crate::output::describe;

/// A disk that takes longer to show a directory or a key is hung.
const DISK_LIMIT: Duration = Duration::from_secs(5);

pub(super) enum Setup {
    /// There is no file at the default path.
    Absent(PathBuf),
    Broken(String),
    WithoutMds(PathBuf),
    Complete(PathBuf),
}

pub(super) struct Facts {
    pub(super) setup: Setup,
    pub(super) transport: Transport,
    pub(super) machine: Machine,
    pub(super) rdma: Rdma,
    /// `None` if the config is broken; an error if their disk is hung.
    pub(super) keys: Option<Result<Keys, Hung>>,
    /// The configured directories that are on this node.
    pub(super) storage: Vec<(PathBuf, Result<Storage, Hung>)>,
    pub(super) servers: Servers,
    pub(super) mounts: Vec<(PathBuf, Health)>,
}

pub(super) struct Hung;

pub(super) async fn all(config: Result<Config>, network_limit: Duration) -> Facts {
    let setup = match &config {
        Err(error) => Setup::Broken(describe(error)),
        Ok(config) if !config.mds.addresses.is_empty() => Setup::Complete(config.path.clone()),
        Ok(config) if config.path.exists() => Setup::WithoutMds(config.path.clone()),
        Ok(config) => Setup::Absent(config.path.clone()),
    };
    let config = config.ok();
    let net = config.as_ref().map(network_of_a_mount).unwrap_or_default();
    let (keys, storage) = match &config {
        Some(config) => {
            let paths = (config.admin_key(), config.client_key());
            let keys = on_disk(move || Keys::read(paths.0, paths.1));
            let (keys, storage) = tokio::join!(keys, storage(config));
            (Some(keys), storage)
        }
        None => (None, Vec::new()),
    };
    let key = keys.as_ref().and_then(|keys| keys.as_ref().ok()?.for_dialling());
    let servers = async {
        match (&config, key) {
            (Some(config), _) if config.mds.addresses.is_empty() => Servers::Unnamed,
            (Some(config), Some(key)) => {
                servers::survey(config, net.clone(), key, network_limit).await
            }
            (Some(_), None) => Servers::NoKey,
            (None, _) => Servers::Unnamed,
        }
    };
    let mds = config.as_ref().map_or(&[][..], |config| &config.mds.addresses);
    let (servers, mounts) = tokio::join!(servers, mounts::probe(mds));
    let (machine, rdma) = (Machine::read(), Rdma::read(net.rdma_memory_bytes));
    Facts { setup, transport: net.transport, machine, rdma, keys, storage, servers, mounts }
}

fn network_of_a_mount(config: &Config) -> NetConfig {
    // The config would not have loaded with options that do not parse.
    let Ok(options) = Options::parse(&config.mount.options, false) else {
        return config.net(None, &[]);
    };
    let net = config.net(options.transport, &options.source_addresses);
    NetConfig { rdma_memory_bytes: options.rdma_memory_bytes.or(net.rdma_memory_bytes), ..net }
}

async fn storage(config: &Config) -> Vec<(PathBuf, Result<Storage, Hung>)> {
    let looks = config.mds.dir.iter().chain(&config.oss.targets).map(async |dir| {
        let path = dir.clone();
        Some((dir.clone(), on_disk(move || Storage::read(&path)).await.transpose()?))
    });
    futures_util::future::join_all(looks).await.into_iter().flatten().collect()
}

/// Runs `look` on a thread that is left behind if it hangs.
async fn on_disk<T: Send + 'static>(look: impl FnOnce() -> T + Send + 'static) -> Result<T, Hung> {
    let looked = tokio::time::timeout(DISK_LIMIT, tokio::task::spawn_blocking(look)).await;
    looked.ok().and_then(Result::ok).ok_or(Hung)
}
