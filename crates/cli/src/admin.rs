//! An administrator's connection to the MDS, for the commands that need the admin key.

use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plait_net::{CallError, Connection, Key, Network};
use plait_proto::control::{Request, Response};
use plait_proto::{Call, FsError, FsId};

use crate::config::Config;
use crate::control::{self, WRONG_ANSWER};
use crate::keys;
use crate::mount::table::Table;
use crate::output::{self, shown};

const BUSY_PAUSE: Duration = Duration::from_millis(100);

pub(crate) struct Admin {
    pub(crate) addresses: Vec<String>,
    pub(crate) key: Key,
    pub(crate) fs: FsId,
    net: Network,
    connection: tokio::sync::Mutex<Connection>,
    connections: AtomicU64,
}

pub(crate) fn filesystem_of(path: &Path) -> Result<FsId> {
    match control::ask_mount(path, &Table::read()?, &Request::Identify)?.1 {
        Response::Identity { fs, .. } => Ok(fs),
        _ => bail!(WRONG_ANSWER),
    }
}

impl Admin {
    pub(crate) fn is_possible(config: &Config) -> bool {
        keys::load_admin(&config.admin_key()).is_ok()
    }

    /// With `path`, the config must be that of the filesystem which holds it.
    pub(crate) async fn connect(config: Result<Config>, path: Option<&Path>) -> Result<Self> {
        let mounted =
            path.map(|path| filesystem_of(path).with_context(|| shown(path))).transpose()?;
        let refusal = "this is for administrators, and needs the admin key";
        let config = config.context(refusal)?;
        let key = keys::load_admin(&config.admin_key()).context(refusal)?;
        let addresses = config.mds_addresses("use the config that the MDS has")?;
        let net = Network::new(config.net(None, &[]))?;
        let connection = net.connect(&addresses, config.filesystem, &key, None).await;
        let connection = connection.context("cannot reach the MDS")?;
        let fs = connection.fs();
        ensure!(
            mounted.is_none_or(|mounted| mounted == fs),
            "{} is for another filesystem than that path's; name the right config with --config",
            shown(&config.path)
        );
        Ok(Self { addresses, key, fs, net, connection: connection.into(), connections: 1.into() })
    }

    /// A call during which this rises may have run twice.
    pub(crate) fn connections(&self) -> u64 {
        self.connections.load(Relaxed)
    }

    /// Waits out a restart of the MDS, so the call must be safe to repeat.
    pub(crate) async fn call<C: Call>(&self, call: &C) -> Result<C::Reply, FsError> {
        loop {
            let connection = {
                let mut connection = self.connection.lock().await;
                if connection.is_closed() {
                    output::note("lost the MDS; waiting until it is back");
                    self.connections.fetch_add(1, Relaxed);
                    let filesystem = (self.fs, &self.key);
                    *connection = self.net.reconnect(&self.addresses, None, filesystem, None).await;
                }
                connection.clone()
            };
            match connection.call(call).await {
                Err(CallError::Link(_)) => connection.close(),
                Err(CallError::Remote(FsError::Busy)) => tokio::time::sleep(BUSY_PAUSE).await,
                Err(CallError::Remote(error)) => return Err(error),
                Ok(reply) => return Ok(reply),
            }
        }
    }
}
