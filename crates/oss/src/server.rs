//! Starting and stopping.

use std::net::SocketAddr;
use std::path::PathBuf;
use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use plait_net::{CallError, Key, Listener, Network, Role};
use plait_proto::{FsError, FsId, TargetId};
use tokio::sync::Mutex;
use tokio::task::JoinSet;
use tokio::time::Instant;

use crate::fence::Fence;
use crate::health::Health;
use crate::label::{self, Label, Member};
use crate::link::{Closing, Gauge, Link, RETRY_PAUSE};
use crate::service::Objects;
use crate::target::Target;
use crate::{Error, Probe, Volume, address, disk, watchdog};

/// Beyond this, more descriptors save next to nothing, and pin the kernel's inodes.
const MAX_OPEN_OBJECTS: u64 = 65_536;
/// The MDS may not have noticed yet that the last server of these targets is dead.
const PREDECESSOR_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Clone, Debug)]
pub struct Config {
    pub targets: Vec<PathBuf>,
    pub listen: Vec<SocketAddr>,
    /// `HOST` or `HOST:PORT` for each rail, as clients should dial it. Empty: as `listen`.
    pub advertise: Vec<String>,
    pub mds: Vec<String>,
    /// Refuses an MDS or a target of any other filesystem.
    pub fs: Option<FsId>,
    pub host: String,
    /// How long [`Server::start`] keeps trying an unreachable MDS before it fails.
    pub mds_patience: Duration,
    /// Lets long streams go past the page cache.
    pub direct_io: bool,
}

/// A running object server. Dropped without [`Server::stop`], it stops serving and syncs nothing.
pub struct Server {
    listener: Listener,
    targets: Vec<Arc<Target>>,
    registered: Arc<AtomicBool>,
    /// The tasks of the link and of the watchdog, which end when this is dropped.
    link: Mutex<JoinSet<Error>>,
}

impl Server {
    /// Returns once the targets are registered and served.
    pub async fn start(config: Config, net: Network, key: Key) -> Result<Self, Error> {
        config.check(&key)?;
        let (dirs, direct_io) = (config.targets.clone(), config.direct_io);
        let members = disk::offload(move || label::open_all(&dirs, direct_io)).await??;
        // The other half is for connections.
        let open_files = (disk::open_file_limit() / 2).min(MAX_OPEN_OBJECTS) as usize;
        Self::serve(members, open_files, config, net, key).await
    }

    /// As [`start`](Self::start), with other storage than the config's directories.
    pub async fn start_on(
        volumes: Vec<(Arc<dyn Volume>, Label)>,
        open_files: usize,
        config: Config,
        net: Network,
        key: Key,
    ) -> Result<Self, Error> {
        let members = volumes.into_iter().map(|(volume, label)| Member::new(volume, label));
        Self::serve(members.collect::<Result<_, _>>()?, open_files, config, net, key).await
    }

    async fn serve(
        mut members: Vec<Member>,
        open_files: usize,
        config: Config,
        net: Network,
        key: Key,
    ) -> Result<Self, Error> {
        Health::share_trouble(&Vec::from_iter(
            members.iter().map(|m| (&*m.health, m.backing.disk)),
        ));
        let fence = Arc::new(Fence::new());
        let (fairness, targets) = Default::default();
        let objects = Arc::new(Objects { fence: fence.clone(), fairness, targets });
        let patience =
            Patience { since: Instant::now(), first_refused: OnceLock::new(), config: &config };

        let fs = match config.fs.or(members.iter().find_map(|member| member.label.fs)) {
            Some(fs) => fs,
            None => learn_filesystem(&patience, &net, &key, &objects).await?,
        };
        label::check_filesystem(&members, fs)?;
        let listener =
            net.listen(&config.listen, fs, &key, objects.clone()).await.map_err(Error::Listen)?;
        let mut link = Link {
            net,
            key,
            mds: config.mds.clone(),
            fs,
            host: config.host.clone(),
            listening: listener.addresses().to_vec(),
            advertise: config.advertise.clone(),
            fence,
            gauges: members.iter().map(Gauge::new).collect(),
            tenure: None,
            registered: Arc::default(),
        };
        let (mds, ids) = join(&patience, &mut link, &mut members).await?;
        let mut logs = Vec::new();
        for member in &members {
            let (path, member) = (member.store.path(), member.clone());
            // The log first: once the mark is set, the next server would trust what it holds.
            let begin = move || (member.open_write_log(), member.health.begin());
            let (log, begun) = disk::offload(begin).await?;
            begun.map_err(Error::at(path))?;
            logs.push(log);
        }

        let spare = disk::Spare::new();
        let serve = |((member, &id), log): ((&Member, &TargetId), _)| {
            tracing::info!("serving target {id} from {}", member.store.path().display());
            Arc::new(Target::new(id, member, log, ids.len(), open_files, spare.clone()))
        };
        let targets: Vec<_> = members.iter().zip(&ids).zip(logs).map(serve).collect();
        objects.targets.get_or_init(|| ids.iter().copied().zip(targets.clone()).collect());
        let (mut task, registered) = (JoinSet::new(), link.registered.clone());
        task.spawn(plait_host::own(link.keep(mds, members, ids)));
        let watching = watchdog::keep_watch(targets.clone());
        task.spawn(plait_host::own(async { match watching.await {} }));
        Ok(Self { listener, targets, registered, link: Mutex::new(task) })
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        self.listener.addresses()
    }

    pub fn probe(&self) -> Probe {
        Probe { targets: self.targets.clone(), registered: self.registered.clone() }
    }

    /// Resolves, once, if the server may no longer serve its targets.
    pub async fn failed(&self) -> Error {
        let ended = self.link.lock().await.join_next().await;
        match ended {
            Some(ended) => ended.unwrap_or_else(Error::from),
            None => std::future::pending().await,
        }
    }

    /// Finishes the requests in hand, syncs the targets and unlocks them.
    pub async fn stop(self) -> Result<(), Error> {
        drop(self.listener);
        self.link.into_inner().shutdown().await;
        let close = |target: Arc<Target>| async move { target.close().await };
        let closing: JoinSet<_> = self.targets.into_iter().map(close).collect();
        closing.join_all().await.into_iter().collect()
    }
}

impl Config {
    fn check(&self, key: &Key) -> Result<(), Error> {
        match self {
            _ if self.targets.is_empty() => Err(Error::NoTargets),
            _ if self.listen.is_empty() => Err(Error::NoListenAddress),
            _ if self.mds.is_empty() => Err(Error::NoMdsAddress),
            _ if key.role() != Role::Admin => Err(Error::ClientKey),
            _ => address::check(&self.advertise),
        }
    }
}

/// Decides which failures of a start are worth another try.
struct Patience<'a> {
    since: Instant,
    /// How long after that the MDS first said that another server has a target.
    first_refused: OnceLock<Duration>,
    config: &'a Config,
}

impl Patience<'_> {
    /// Pauses before another try, or gives up.
    async fn bear(&self, error: CallError) -> Result<(), Error> {
        let limit = match &error {
            CallError::Link(cause) if !cause.is_permanent() => self.config.mds_patience,
            CallError::Remote(FsError::Busy) => self.config.mds_patience,
            CallError::Remote(FsError::TargetServedElsewhere(_)) => {
                let first = *self.first_refused.get_or_init(|| self.since.elapsed());
                first + PREDECESSOR_PATIENCE
            }
            _ => Duration::ZERO,
        };
        if self.since.elapsed() < limit {
            tokio::time::sleep(RETRY_PAUSE).await;
            return Ok(());
        }
        Err(match error {
            CallError::Link(cause) => {
                Error::Unreachable { addresses: self.config.mds.join(", "), cause }
            }
            CallError::Remote(refusal) => Error::Refused(refusal),
        })
    }
}

/// Asks the MDS which filesystem it serves, which changes nothing there.
async fn learn_filesystem(
    patience: &Patience<'_>,
    net: &Network,
    key: &Key,
    objects: &Arc<Objects>,
) -> Result<FsId, Error> {
    let config = patience.config;
    // The real listener needs the id, but a port in use is not worth a wait for the MDS.
    let probe = net.listen(&config.listen, FsId([0; 16]), key, objects.clone()).await;
    drop(probe.map_err(Error::Listen)?);
    loop {
        match net.connect(&config.mds, None, key, None).await {
            Ok(mds) => return Ok(Closing(mds).0.fs()),
            Err(error) => patience.bear(CallError::Link(error)).await?,
        }
    }
}

/// Registers the targets, and leaves their labels with the filesystem and their indexes.
async fn join(
    patience: &Patience<'_>,
    link: &mut Link,
    members: &mut [Member],
) -> Result<(Closing, Vec<TargetId>), Error> {
    let before: Vec<Label> = members.iter().map(|member| member.label).collect();
    let mut maybe_registered = false;
    let (mds, ids) = match register(patience, link, members, &mut maybe_registered).await {
        Ok(joined) => joined,
        Err(error) => {
            if !maybe_registered && let Err(undo) = label::relabel(members, before).await {
                tracing::warn!("a target stays bound to filesystem {}: {undo}", link.fs);
            }
            return Err(error);
        }
    };
    let fits = |(member, id): (&Member, &TargetId)| {
        member.label.offered_index().is_none_or(|offered| offered == *id)
    };
    if ids.len() != members.len() || !members.iter().zip(&ids).all(fits) {
        return Err(Error::WrongIndexes);
    }
    let indexed = |(member, &id): (&Member, _)| Label { index: Some(id), ..member.label };
    let labels = members.iter().zip(&ids).map(indexed).collect();
    label::relabel(members, labels).await?;
    Ok((mds, ids))
}

async fn register(
    patience: &Patience<'_>,
    link: &mut Link,
    members: &mut [Member],
    maybe_registered: &mut bool,
) -> Result<(Closing, Vec<TargetId>), Error> {
    loop {
        let reached = async {
            let mds = Closing(link.connect().await.map_err(CallError::Link)?);
            link.fetch_roster(&mds.0).await.map(|()| mds)
        };
        let error = match reached.await {
            Ok(mds) => {
                let bound =
                    members.iter().map(|m| Label { fs: Some(link.fs), ..m.label }).collect();
                label::relabel(members, bound).await?;
                let error = match link.register(&mds.0, members).await {
                    Ok(ids) => return Ok((mds, ids)),
                    Err(error) => error,
                };
                *maybe_registered |= matches!(
                    error,
                    CallError::Link(_) | CallError::Remote(FsError::Busy | FsError::Disk)
                );
                error
            }
            Err(error) => error,
        };
        patience.bear(error).await?;
    }
}
