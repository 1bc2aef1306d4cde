//! The filesystem as a library: leases, caches and striped I/O. It knows nothing of FUSE.
//!
//! Nothing here checks permissions; that is the caller's job. Futures must be run to their end:
//! to give up on a call, cancel its [`Cancellation`] and let it finish in a task.
//!
//! Internal to Plait; the crate has no stable API.

mod abandoned;
mod allowance;
mod announce;
mod attrs;
mod below;
mod callbacks;
mod cancel;
mod data_cache;
mod duties;
mod existence;
mod extents;
mod file;
mod flush;
mod hold;
mod jobs;
mod layouts;
mod listing;
mod locks;
mod losses;
mod migration;
mod names;
mod namespace;
mod node;
mod objects;
mod pages;
mod read;
mod read_ahead;
mod resize;
mod returns;
mod session;
mod siblings;
mod stalls;
mod surrender;
mod sync;
mod table;
mod targets;
mod walk;
mod write;

use std::ops::Deref;
use std::pin::Pin;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use plait_net::{CallError, Key, NetError, Network, ObjectServers};
use plait_proto::control::Stats;
use plait_proto::mds::{Detach, Heartbeat, Seat};
use plait_proto::{FsError, FsId, FsResult, Ino, Lease};
use tokio::runtime::Handle;
use tokio::task::JoinSet;

pub use crate::announce::{Announced, SizeWatcher};
pub use crate::attrs::Described;
pub use crate::below::{BLOCK_BYTES, Below, Edition};
pub use crate::cancel::{Cancellation, is_cancelled, unless_cancelled};
pub use crate::file::File;
pub use crate::hold::{Hold, Lent};
pub use crate::jobs::Job;
pub use crate::listing::{Dir, DirEntry, Entries};
pub use crate::migration::Migration;
pub use crate::resize::Allocation;
pub use crate::walk::Walker;
pub use crate::write::{Position, Writer};

#[derive(Clone, Debug)]
pub struct Config {
    pub mds: Vec<String>,
    /// If given, an MDS of another filesystem is refused.
    pub fs: Option<FsId>,
    pub seat: Seat,
    pub tuning: Tuning,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Tuning {
    /// File data, dirty included.
    pub data_cache_bytes: u64,
    /// Attributes, ACLs, names and their absence.
    pub meta_cache_bytes: u64,
    /// Writes that the servers do not have yet; at most half of the data cache is used so.
    pub dirty_bytes: u64,
    /// For one reader.
    pub read_ahead_bytes: u64,
    pub flush_after: Duration,
    /// Whether reads advance atime, by the rules of relatime.
    pub atime: bool,
    pub read_only: bool,
    /// A small file's data comes when it is read, not with its lease: a cache below may have it.
    pub bare_grants: bool,
}

impl Default for Tuning {
    fn default() -> Self {
        Self {
            data_cache_bytes: 256 << 20,
            meta_cache_bytes: 128 << 20,
            dirty_bytes: 64 << 20,
            read_ahead_bytes: 16 << 20,
            flush_after: Duration::from_secs(1),
            atime: true,
            read_only: false,
            bare_grants: false,
        }
    }
}

#[derive(Debug, thiserror::Error)]
pub enum ConnectError {
    #[error(transparent)]
    Net(#[from] NetError),
    #[error("the MDS refused this client: {0}")]
    Refused(#[from] FsError),
}

impl From<CallError> for ConnectError {
    fn from(error: CallError) -> Self {
        match error {
            CallError::Remote(error) => error.into(),
            CallError::Link(error) => error.into(),
        }
    }
}

/// A cache above the client, such as the kernel's, that is filled under a [`Hold`].
pub trait Above: Send + Sync + 'static {
    /// The attributes have changed in a way that it cannot know of. Must not block.
    fn attr_changed(&self, ino: Ino);
    /// As `attr_changed`, for a name that it has itself asked us to make or remove.
    fn name_changed(&self, dir: Ino);
    /// Drops all that it has of the inode. It may write dirty data back meanwhile, by
    /// [`Client::write_back`].
    fn revoke(self: Arc<Self>, ino: Ino) -> Pin<Box<dyn Future<Output = ()> + Send>>;
    /// Drops the data that no call is filling, while calls with holds are still under way.
    fn drop_settled_data(self: Arc<Self>, ino: Ino) -> Pin<Box<dyn Future<Output = ()> + Send>>;
    fn has_data(&self, ino: Ino) -> bool;
}

#[derive(Default)]
struct Counters {
    mds_requests: AtomicU64,
    mds_background_requests: AtomicU64,
    oss_requests: AtomicU64,
    oss_read_bytes: AtomicU64,
    oss_written_bytes: AtomicU64,
    recalls: AtomicU64,
}

/// One session with a filesystem. Clones share it.
#[derive(Clone)]
pub struct Client(Arc<Shared>);

#[doc(hidden)]
pub struct Shared {
    fs: FsId,
    tuning: Tuning,
    runtime: Handle,
    session: session::Session,
    targets: Arc<targets::Directory>,
    servers: ObjectServers,
    duties: duties::Duties,
    unsynced: losses::Unsynced,
    /// A lost write that no sync of the whole mount has reported.
    unreported: Mutex<Option<FsError>>,
    table: table::Table,
    data: data_cache::DataCache,
    returns: returns::Returns,
    locks: locks::Mirror,
    jobs: jobs::Jobs,
    /// The latest [`Regime`](plait_proto::quota::Regime): its stamp, then a bit for its limits.
    regime: AtomicU64,
    moves: migration::Moves,
    above: OnceLock<Arc<dyn Above>>,
    announcements: announce::Announcements,
    size_watcher: OnceLock<std::sync::Weak<dyn SizeWatcher>>,
    below: OnceLock<Arc<dyn Below>>,
    /// Set by `shutdown`, after which nothing may be buffered.
    closing: AtomicBool,
    /// Whether reads advance atime. It begins as the tuning says, and a remount can change it.
    notes_reads: AtomicBool,
    counters: Counters,
    tasks: Mutex<JoinSet<()>>,
}

impl Deref for Client {
    type Target = Shared;

    fn deref(&self) -> &Shared {
        &self.0
    }
}

impl Client {
    /// Makes one attempt. Once it has succeeded, the client reconnects by itself.
    pub async fn connect(config: Config, net: Network, key: Key) -> Result<Self, ConnectError> {
        let callbacks = Arc::new(callbacks::Callbacks::default());
        let connection = net.connect(&config.mds, config.fs, &key, Some(callbacks.clone())).await?;
        let fs = connection.fs();
        let targets = Arc::new(targets::Directory::default());
        let client = Self(Arc::new(Shared {
            fs,
            runtime: Handle::current(),
            session: session::Session::new(config.seat),
            servers: ObjectServers::new(net.clone(), fs, key.clone(), targets.clone()),
            targets,
            duties: duties::Duties::default(),
            unsynced: losses::Unsynced::default(),
            unreported: Mutex::default(),
            table: table::Table::default(),
            data: data_cache::DataCache::new(&config.tuning),
            returns: returns::Returns::default(),
            locks: locks::Mirror::default(),
            jobs: jobs::Jobs::default(),
            regime: AtomicU64::new(0),
            moves: migration::Moves::default(),
            above: OnceLock::new(),
            announcements: announce::Announcements::new(),
            size_watcher: OnceLock::new(),
            below: OnceLock::new(),
            closing: AtomicBool::new(false),
            notes_reads: AtomicBool::new(config.tuning.atime && !config.tuning.read_only),
            counters: Counters::default(),
            tasks: Mutex::default(),
            tuning: config.tuning,
        }));
        callbacks.bind(&client);
        client.attach(&connection).await?;
        client.learn_targets(&connection.call(&plait_proto::cluster::GetTargets).await?);

        let dialler = session::Dialler { net, key, addresses: config.mds, callbacks };
        let mut tasks = client.tasks.lock();
        tasks.spawn(plait_host::own(client.clone().keep_session(dialler)));
        tasks.spawn(plait_host::own(client.clone().keep_distrusting()));
        tasks.spawn(plait_host::own(client.clone().keep_targets()));
        tasks.spawn(plait_host::own(client.clone().keep_returning()));
        tasks.spawn(plait_host::own(client.clone().keep_flushing()));
        tasks.spawn(plait_host::own(client.clone().keep_trimming()));
        tasks.spawn(plait_host::own(client.clone().keep_retiring()));
        drop(tasks);
        Ok(client)
    }

    pub fn set_atime(&self, is_on: bool) {
        self.notes_reads.store(is_on, SeqCst);
    }

    /// Flushes and ends the session. It waits while servers are away.
    pub async fn shutdown(&self) -> FsResult<()> {
        self.closing.store(true, SeqCst);
        let mut result = Ok(());
        for node in self.table.all() {
            let (writes, failures) = {
                let state = node.state.lock();
                (state.lease.is_some_and(Lease::writes), state.failures)
            };
            if writes {
                self.surrender(&node);
                node.wait_until(|state| state.phase == node::Phase::Steady).await;
                result = result.and(node.state.lock().failure_since(failures));
            }
        }
        self.returns.drain().await;
        self.tasks.lock().abort_all();
        if let Some(connection) = self.session.end() {
            let work = self.jobs.report();
            if !work.is_empty() {
                let span = session::LONGEST_HEARTBEAT;
                drop(connection.call(&Heartbeat { working: Vec::new(), work, span }).await);
            }
            // If this is lost, the MDS ends the session after a term.
            drop(connection.call(&Detach).await);
            connection.close();
        }
        result
    }

    pub fn fs(&self) -> FsId {
        self.fs
    }

    pub fn tuning(&self) -> &Tuning {
        &self.tuning
    }

    /// Registers the cache above. There can be one, and it comes before any other call.
    pub fn set_above(&self, above: Arc<dyn Above>) {
        self.above.get_or_init(|| above);
    }

    pub fn stats(&self) -> Stats {
        let (session, wire) = self.session.describe();
        Stats {
            session,
            wire,
            mds_requests: self.counters.mds_requests.load(Relaxed),
            mds_background_requests: self.counters.mds_background_requests.load(Relaxed),
            oss_requests: self.counters.oss_requests.load(Relaxed),
            oss_read_bytes: self.counters.oss_read_bytes.load(Relaxed),
            oss_written_bytes: self.counters.oss_written_bytes.load(Relaxed),
            recalls: self.counters.recalls.load(Relaxed),
            leases: self.table.leases.load(Relaxed),
            meta_cache_bytes: self.table.bytes.load(Relaxed),
            data_cache_bytes: self.data.bytes(),
            dirty_bytes: self.data.unlanded.load(Relaxed),
        }
    }

    /// Runs `work` on this thread until it first waits. A cache hit costs no hop between threads,
    /// and a miss has sent its request by the time this returns. It outlives the current call.
    pub fn start(&self, work: impl Future<Output = ()> + Send + 'static) {
        plait_host::start(&self.runtime, cancel::shielded(work));
    }

    fn check_writable(&self) -> FsResult<()> {
        if self.tuning.read_only { Err(FsError::ReadOnly) } else { Ok(()) }
    }

    fn attr_changed(&self, ino: Ino) {
        self.above.get().inspect(|above| above.attr_changed(ino));
    }

    fn above_has_data(&self, ino: Ino) -> bool {
        self.above.get().is_some_and(|above| above.has_data(ino))
    }
}
