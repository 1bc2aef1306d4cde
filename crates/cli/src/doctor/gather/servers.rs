//! Dials each address that the config gives for the MDS, and then each that the MDS gives.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use plait_net::{CallError, Connection, Key, NetConfig, NetError, Network};
use plait_proto::clock::GetClock;
use plait_proto::cluster::{GetStatus, Status, Wire};
use plait_proto::{FsId, Timestamp};
use tokio::time::{Instant, timeout_at};

use crate::config::Config;

/// Fewer than the connections that RDMA has room for with the least memory.
const AT_ONCE: usize = 12;
/// Outlasts a failed try on each wire, so that the transport can say what went wrong.
const PATH_LIMIT: Duration = Duration::from_secs(10);
/// The quickest one counts, so that a hiccup is not taken for skew.
const CLOCK_READINGS: usize = 5;

pub(crate) enum Servers {
    /// No config says where they are.
    Unnamed,
    NoKey,
    NoNetwork(NetError),
    Tried {
        /// With what the MDS there says of the cluster.
        mds: Vec<(Path, Option<Status>)>,
        oss: Vec<Oss>,
    },
}

pub(crate) struct Oss {
    pub(crate) host: String,
    /// As the MDS sees it.
    pub(crate) is_up: bool,
    pub(crate) rails: Vec<Path>,
}

pub(crate) struct Path {
    pub(crate) address: String,
    pub(crate) outcome: Result<Reached, Miss>,
}

pub(crate) struct Reached {
    pub(crate) wire: Wire,
    pub(crate) is_loopback: bool,
    /// `None` from a server that is too old to tell the time.
    pub(crate) clock: Reading,
}

#[derive(Clone, Copy)]
pub(crate) struct Reading {
    /// By our clock.
    pub(crate) asked: Timestamp,
    pub(crate) round_trip: Duration,
    pub(crate) answer: Timestamp,
}

pub(crate) enum Miss {
    Failed(CallError),
    Silent,
    /// The time for all servers ran out first.
    OutOfTime,
}

struct Dialler {
    net: Network,
    key: Key,
    fs: Option<FsId>,
    deadline: Instant,
}

pub(super) async fn survey(config: &Config, net: NetConfig, key: Key, limit: Duration) -> Servers {
    let net = match Network::new(net) {
        Ok(net) => net,
        Err(error) => return Servers::NoNetwork(error),
    };
    let start = Instant::now();
    // Half, or a dead standby could leave no time for the object servers.
    let mut dialler = Dialler { net, key, fs: config.filesystem, deadline: start + limit / 2 };
    let ask = async |mds: &Connection| mds.call(&GetStatus).await;
    let mds = dialler.try_all(&config.mds.addresses, ask).await;
    let Some(status) = mds.iter().find_map(|(_, status)| status.as_ref()) else {
        return Servers::Tried { mds, oss: Vec::new() };
    };

    (dialler.fs, dialler.deadline) = (Some(status.fs), start + limit);
    // Those that are up come first: the others may use up the time.
    let servers = BTreeMap::from_iter(status.targets.targets.iter().map(|target| {
        ((target.wire.is_none(), &target.host, &target.addresses), target.addresses.len())
    }));
    let addresses = Vec::from_iter(servers.keys().flat_map(|(.., rails)| rails.iter().cloned()));
    let tried = dialler.try_all(&addresses, async |_| Ok(())).await;
    let mut paths = tried.into_iter().map(|(path, _)| path);
    let oss = Vec::from_iter(servers.into_iter().map(|((is_down, host, _), rails)| Oss {
        host: host.clone(),
        is_up: !is_down,
        rails: paths.by_ref().take(rails).collect(),
    }));
    Servers::Tried { mds, oss }
}

impl Dialler {
    /// The results are in the order of `addresses`.
    async fn try_all<T>(
        &self,
        addresses: &[String],
        ask: impl AsyncFn(&Connection) -> Result<T, CallError>,
    ) -> Vec<(Path, Option<T>)> {
        let tries = addresses.iter().enumerate().map(async |(place, address)| {
            let (outcome, answer) = match self.try_one(address, &ask).await {
                Ok((reached, answer)) => (Ok(reached), Some(answer)),
                Err(miss) => (Err(miss), None),
            };
            (place, (Path { address: address.clone(), outcome }, answer))
        });
        // Unordered, so that a dead server holds up one place and not those behind it.
        let done: BTreeMap<_, _> = stream::iter(tries).buffer_unordered(AT_ONCE).collect().await;
        done.into_values().collect()
    }

    async fn try_one<T>(
        &self,
        address: &str,
        ask: &impl AsyncFn(&Connection) -> Result<T, CallError>,
    ) -> Result<(Reached, T), Miss> {
        let now = Instant::now();
        if now >= self.deadline {
            return Err(Miss::OutOfTime);
        }
        let visit = async {
            let server = self.net.connect(&[address.to_owned()], self.fs, &self.key, None).await?;
            let server = Closing(server);
            let (wire, is_loopback) = (server.0.wire(), server.0.peer().ip().is_loopback());
            let clock = read_clock(&server.0).await?;
            Ok((Reached { wire, is_loopback, clock }, ask(&server.0).await?))
        };
        match timeout_at(self.deadline.min(now + PATH_LIMIT), visit).await {
            Ok(visited) => visited.map_err(Miss::Failed),
            Err(_) if now + PATH_LIMIT > self.deadline => Err(Miss::OutOfTime),
            Err(_) => Err(Miss::Silent),
        }
    }
}

/// Frees a connection's buffers for the next one, also when its time runs out.
struct Closing(Connection);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.close();
    }
}

async fn read_clock(server: &Connection) -> Result<Reading, CallError> {
    let read = async || {
        // In this order, a pause between the two counts as round trip and not as skew.
        let (start, asked) = (Instant::now(), SystemTime::now().into());
        let answer = server.call(&GetClock).await?;
        Ok::<_, CallError>(Reading { asked, round_trip: start.elapsed(), answer })
    };
    let mut best = read().await?;
    for _ in 1..CLOCK_READINGS {
        best = std::cmp::min_by_key(best, read().await?, |reading| reading.round_trip);
    }
    Ok(best)
}
