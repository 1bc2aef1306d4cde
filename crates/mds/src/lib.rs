//! The metadata server: names, inodes, small files, leases, user locks, sessions and targets.
//!
//! Internal to Plait; the crate has no stable API.

mod activity;
mod admin;
mod announce;
mod attrs;
pub mod backup;
mod changes;
mod churn;
mod damage;
mod data;
mod deferral;
mod fsck;
#[doc(hidden)]
pub mod fuzzing;
mod gauges;
mod inline;
mod leases;
mod locks;
mod losses;
mod members;
mod moves;
mod namespace;
mod objects;
mod placement;
mod pools;
mod purge;
mod queries;
mod quota;
mod reclaim;
mod records;
mod request;
mod salvage;
mod schema;
mod series;
mod service;
mod sessions;
mod settings;
mod shards;
mod state;
mod store;
mod tables;
mod targets;
mod upgrade;
mod upkeep;
mod walk;

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use plait_disk::{Disk, FORMAT_VERSION, Home, HomeError, Mark, Purpose};
use plait_host::Instant;
use plait_net::{Key, Listener, NetError, Network, ObjectServers};
use plait_proto::{Body, DirBody, FsError, FsId, Ino, Stamp, Timestamp};
use serde::{Deserialize, Serialize};
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::task::JoinSet;

pub use crate::admin::Admin;
pub use crate::gauges::{Clients, Gauges, Probe};
use crate::leases::Budget;
use crate::records::{Count, Inode};
use crate::sessions::Sessions;
use crate::shards::Shards;
use crate::state::{Mds, ReadMostly, Room};
pub use crate::store::{Batch, Engine, KeyRange, Scan, StoreError, StoreResult, Table, Value};
use crate::store::{LastRun, Store};
use crate::tables::{ROLLED_BACK, Tables, Txn};
use crate::targets::Targets;

/// Shorter, and a client could not renew its session in time.
pub const MIN_SESSION_TERM: Duration = Duration::from_secs(2);
const MAX_SESSION_TERM: Duration = Duration::from_secs(24 * 3600);
/// What an inode takes in the cache, roughly.
const CACHED_INODE_BYTES: u64 = 640;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error(transparent)]
    Net(#[from] NetError),
    #[error("the metadata store is unusable: {0}")]
    Unusable(#[from] FsError),
    #[error("{0}")]
    Failed(String),
    #[error("{} holds filesystem {found}, not {wanted}; check the config", dir.display())]
    OtherFilesystem { dir: PathBuf, found: FsId, wanted: FsId },
    #[error("session_term is {0:?}; make it between 2 seconds and a day")]
    SessionTerm(Duration),
}

#[derive(Clone, Debug)]
pub struct Config {
    pub dir: PathBuf,
    pub listen: Vec<SocketAddr>,
    pub host: String,
    /// If given, a store of another filesystem is refused.
    pub fs: Option<FsId>,
    pub tuning: Tuning,
}

#[derive(Clone, Debug)]
pub struct Tuning {
    /// A client that is silent for this long is evicted.
    pub session_term: Duration,
    /// Leases of all clients together.
    pub max_leases: u64,
    /// A file that is open on more clients than this has a [crowd](plait_proto::size::Openers).
    pub exact_size_nodes: u32,
    /// For inodes and the store's blocks, half each.
    pub cache_bytes: u64,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            session_term: Duration::from_secs(20),
            max_leases: 4_000_000,
            exact_size_nodes: 16,
            cache_bytes: 256 << 20,
        }
    }
}

#[derive(Serialize, Deserialize)]
struct Label {
    fs: FsId,
}

/// Makes a new filesystem in an empty directory. Its root belongs to whoever runs this.
pub fn format(dir: &Path) -> Result<FsId, Error> {
    let home = Home::create(dir, Purpose::Metadata)?;
    let mut fs = FsId([0; 16]);
    getrandom::fill(&mut fs.0).map_err(|error| Error::Failed(error.to_string()))?;
    make_root(fs, Store::create(dir)?)?;
    home.set_mark(Mark::Clean).map_err(StoreError::from)?;
    home.set_label(&Label { fs })?;
    Ok(fs)
}

/// As [`format`], on another engine.
pub fn format_on(fs: FsId, engine: Box<dyn Engine>) -> Result<(), Error> {
    make_root(fs, Store::on(engine))
}

fn make_root(fs: FsId, store: Store) -> Result<(), Error> {
    let tables = Tables::open(fs, store)?;
    let ino = tables.new_ino()?;
    let body = DirBody { parent: ino, entries: 0, default_layout: None, default_acl: None };
    let owner = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
    let mut txn = Txn::default();
    txn.add(namespace::new_inode(
        ino,
        Body::Directory(body),
        0o755,
        owner,
        Timestamp::from(plait_host::wall_clock()),
    ));
    txn.put(&upgrade::FORMAT, &Count(FORMAT_VERSION.into()));
    tables.commit(txn)?;
    Ok(tables.store.sync()?)
}

/// A running MDS.
pub struct Server {
    mds: Arc<Mds>,
    addresses: Vec<SocketAddr>,
    listener: Option<Listener>,
    upkeep: JoinSet<()>,
}

/// A filesystem's store, and the disk that it is on.
struct Storage(FsId, Store, Box<dyn Disk>);

fn open(config: &Config) -> Result<Storage, Error> {
    let (home, Label { fs }) = Home::open(&config.dir, Purpose::Metadata)?;
    if let Some(wanted) = config.fs.filter(|wanted| *wanted != fs) {
        return Err(Error::OtherFilesystem { dir: config.dir.clone(), found: fs, wanted });
    }
    let last_run = match home.mark().map_err(StoreError::from)? {
        Mark::Troubled => LastRun::Failed,
        mark @ Mark::Serving(_) if !mark.means_loss(home.cache()) => LastRun::Killed,
        _ => LastRun::Ended,
    };
    let store = Store::open(&config.dir, config.tuning.cache_bytes / 2, last_run);
    let store = noting_trouble(&home, store.map_err(Error::from))?;
    if home.format()? < FORMAT_VERSION {
        home.set_label(&Label { fs })?;
    }
    noting_trouble(&home, upgrade::upgrade(&store).map_err(Error::from))?;
    Ok(Storage(fs, store, Box::new(home)))
}

/// The kernel reports a failed write once, perhaps to this start, and the next must know of it.
fn noting_trouble<T>(disk: &dyn Disk, result: Result<T, Error>) -> Result<T, Error> {
    if let Err(
        Error::Store(StoreError::Io(_) | StoreError::Halted | StoreError::GivenUp(_))
        | Error::Unusable(FsError::Disk),
    ) = result
    {
        drop(disk.set_mark(Mark::Troubled));
    }
    result
}

fn load(
    Storage(fs, mut store, disk): Storage,
    Config { tuning, host, .. }: Config,
    (net, key): (Network, Key),
    runtime: Handle,
) -> Result<Mds, Error> {
    let disk: Arc<dyn Disk> = disk.into();
    store.disk = Some(disk.clone());
    // The first sync would take the evidence away.
    if store.lacks_writes() {
        disk.set_mark(Mark::Troubled).map_err(StoreError::from)?;
    }
    backup::raise_ids_at_first_start(&store)?;
    let tables = Tables::open(fs, store)?;
    // A root that has been lost is for fsck to make again.
    let root = records::legible(tables.store.read::<Inode>(&Ino::ROOT))?.flatten();
    let root_plan = root.and_then(|root| root.attr.dir()?.default_layout.clone());
    let room = Room::default();
    room.set(disk.space().map_err(StoreError::from)?, tables.store.unflushed_bytes());
    let now = Instant::now();
    let sessions = noting_trouble(&*disk, Sessions::load(&tables, now).map_err(Error::from))?;
    let targets = noting_trouble(&*disk, Targets::load(&tables, now).map_err(Error::from))?;
    if disk.mark().map_err(StoreError::from)?.means_loss(disk.cache()) {
        noting_trouble(&*disk, tables.note_rollback().map_err(Error::from))?;
    }
    let rolled_back = noting_trouble(&*disk, tables.read(&ROLLED_BACK).map_err(Error::from))?;
    let boards = noting_trouble(&*disk, activity::Boards::load(&tables).map_err(Error::from))?;
    // The last run's allowances are on no record.
    tables.begin_regime(&mut tables.ledger.lock().book, targets.version);
    disk.set_mark(Mark::Serving(disk.cache())).map_err(StoreError::from)?;
    tables.store.begin_serving();
    let budget = Arc::new(Budget::new(tuning.max_leases));
    let cached_inodes = (tuning.cache_bytes / 2 / CACHED_INODE_BYTES) as usize;
    Ok(Mds {
        shards: Shards::new(cached_inodes, &budget, tables.store.position()),
        servers: ObjectServers::new(net, fs, key, targets.addresses.clone()),
        sessions: ReadMostly::new(sessions),
        targets: ReadMostly::new(targets),
        root_plan: ReadMostly::new(root_plan),
        rolled_back: Stamp(rolled_back.map_or(0, |Count(stamp)| stamp)),
        locks: locks::Locks::new(),
        sleepers: Default::default(),
        durable: Default::default(),
        target_losses: Default::default(),
        purges: Default::default(),
        announcements: announce::Announcements::default(),
        polls: objects::Polls::default(),
        turns: admin::Turns::default(),
        boards: boards.into(),
        fairness: Arc::default(),
        freed: Notify::new(),
        garbage: Default::default(),
        addresses: std::sync::OnceLock::new(),
        tables,
        budget,
        room,
        runtime,
        tuning,
        host,
        disk,
    })
}

impl Server {
    pub async fn start(config: Config, net: Network, key: Key) -> Result<Self, Error> {
        Self::start_with(open, config, net, key).await
    }

    /// As [`start`](Self::start), with other storage than the config's directory.
    pub async fn start_on(
        (fs, engine, disk): (FsId, Box<dyn Engine>, Box<dyn Disk>),
        config: Config,
        net: Network,
        key: Key,
    ) -> Result<Self, Error> {
        Self::start_with(move |_| Ok(Storage(fs, Store::on(engine), disk)), config, net, key).await
    }

    async fn start_with(
        open: impl FnOnce(&Config) -> Result<Storage, Error> + Send + 'static,
        config: Config,
        net: Network,
        key: Key,
    ) -> Result<Self, Error> {
        if !(MIN_SESSION_TERM..=MAX_SESSION_TERM).contains(&config.tuning.session_term) {
            return Err(Error::SessionTerm(config.tuning.session_term));
        }
        let (listen, peers) = (config.listen.clone(), (net.clone(), key.clone()));
        let runtime = Handle::current();
        let loading = move || load(open(&config)?, config, peers, runtime).map(Arc::new);
        let loaded = plait_host::offload(loading).await;
        let mds = loaded.map_err(|error| Error::Failed(error.to_string()))??;
        let listener = net.listen(&listen, mds.tables.fs, &key, mds.clone()).await?;
        mds.addresses.get_or_init(|| listener.addresses().iter().map(|a| a.to_string()).collect());
        let mut upkeep = JoinSet::new();
        upkeep.spawn(plait_host::own(upkeep::keep_syncing(mds.clone())));
        upkeep.spawn(plait_host::own(upkeep::keep_shrinking(mds.clone())));
        upkeep.spawn(plait_host::own(upkeep::keep_watch(mds.clone())));
        upkeep.spawn(plait_host::own(reclaim::keep_deleting(mds.clone())));
        upkeep.spawn(plait_host::own(reclaim::keep_settling(mds.clone())));
        upkeep.spawn(plait_host::own(reclaim::keep_destroying(mds.clone())));
        upkeep.spawn(plait_host::own(quota::keep_books(mds.clone())));
        upkeep.spawn(plait_host::own(quota::keep_promises(mds.clone())));
        Ok(Self { mds, addresses: listener.addresses().to_vec(), listener: Some(listener), upkeep })
    }

    pub fn fs(&self) -> FsId {
        self.mds.tables.fs
    }

    pub fn addresses(&self) -> &[SocketAddr] {
        &self.addresses
    }

    /// Resolves if the store fails, after which the server must stop.
    pub async fn failed(&self) -> Error {
        let cause = self.mds.tables.alarm.cause.wait_for(Clone::clone).await;
        // The next start must not take what it finds for all that was acknowledged.
        drop(self.set_mark(Mark::Troubled).await);
        Error::Failed(cause)
    }

    async fn set_mark(&self, mark: Mark) -> Result<(), Error> {
        let mds = self.mds.clone();
        let marked = plait_host::offload(move || mds.disk.set_mark(mark)).await;
        Ok(marked.map_err(|error| Error::Failed(error.to_string()))?.map_err(StoreError::from)?)
    }

    /// Stops serving and syncs. Sessions go on when the server is started again.
    pub async fn stop(mut self) -> Result<(), Error> {
        self.listener = None;
        self.upkeep.shutdown().await;
        let synced = self.mds.sync().await;
        let marked = self.set_mark(if synced.is_ok() { Mark::Clean } else { Mark::Troubled }).await;
        synced.map_err(Error::from).and(marked)
    }
}
