//! All that the MDS knows, and one thread's access to it.
//!
//! Locks are taken in this order:
//!
//! 1. The sessions. Every request shares them, so whoever has them alone meets no request.
//! 2. [Shards](crate::shards) of inodes.
//! 3. The targets, the user locks, the boards, or one session's activity.
//! 4. The [ledger](crate::tables::Ledger), under which a batch is written.

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, PoisonError};

use crossbeam_utils::sync::{ShardedLock, ShardedLockReadGuard, ShardedLockWriteGuard};
use parking_lot::Mutex;
use plait_disk::Disk;
use plait_host::{Instant, Sharded};
use plait_net::{Fairness, ObjectServers, Request};
use plait_proto::callback::Recall;
use plait_proto::cluster::Space;
use plait_proto::mds::{MAX_BATCH, SetLock};
use plait_proto::oss::Pass;
use plait_proto::{Call, FsError, FsResult, Ino, LayoutPlan, Lease, SessionId, Stamp};
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;
use tokio::sync::{Notify, oneshot};

use crate::Tuning;
use crate::activity::Boards;
use crate::admin::Turns;
use crate::leases::{Action, Budget, Leases, Ticket};
use crate::locks::{Finished, Locks};
use crate::objects::Polls;
use crate::quota::Charge;
use crate::reclaim::GarbageQueue;
use crate::records::Inode;
use crate::sessions::Sessions;
use crate::shards::{Held, Shards};
use crate::tables::{Tables, Txn};
use crate::targets::Targets;

/// Below this much room, or a quarter of its disk, the MDS takes nothing new. Deleting writes
/// to the store too, and the engine needs room to flush and compact.
const RESERVE_BYTES: u64 = 512 << 20;
/// More than the store writes in one flush.
const FLUSH_BYTES: u64 = 16 << 20;
/// Calls to more clients than this are spread over the threads.
const MAX_INLINE_CALLS: usize = 8;

pub(crate) struct Mds {
    pub tables: Tables,
    pub sessions: ReadMostly<Sessions>,
    pub shards: Shards,
    pub budget: Arc<Budget>,
    pub sleepers: Sharded<FxHashMap<Ticket, oneshot::Sender<()>>>,
    pub locks: Locks<Request>,
    pub targets: ReadMostly<Targets>,
    /// The root's default layout, or every create would need the root's shard.
    pub root_plan: ReadMostly<Option<Arc<LayoutPlan>>>,
    pub room: Room,
    /// See [`ROLLED_BACK`](crate::tables::ROLLED_BACK).
    pub rolled_back: Stamp,
    /// Changes up to this number are on disk.
    pub durable: AtomicU64,
    /// Counts the times that a target has said that it lost writes.
    pub target_losses: AtomicU64,
    pub purges: crate::purge::Purges,
    pub servers: ObjectServers,
    pub announcements: crate::announce::Announcements,
    pub polls: Polls,
    pub turns: Turns,
    pub boards: Mutex<Boards>,
    pub fairness: Arc<Fairness>,
    /// Rung when a job or recovery ends.
    pub freed: Notify,
    pub garbage: GarbageQueue,
    pub runtime: Handle,
    pub tuning: Tuning,
    pub host: String,
    pub addresses: OnceLock<Vec<String>>,
    /// Last, so that the directory stays locked until the store has closed.
    pub disk: Arc<dyn Disk>,
}

/// Readers are spread over several locks, and a writer takes them all. A thread must not read
/// twice at once: a writer may have queued in between.
pub(crate) struct ReadMostly<T>(ShardedLock<T>);

impl<T> ReadMostly<T> {
    pub(crate) fn new(value: T) -> Self {
        Self(ShardedLock::new(value))
    }

    pub(crate) fn read(&self) -> ShardedLockReadGuard<'_, T> {
        self.0.read().unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn write(&self) -> ShardedLockWriteGuard<'_, T> {
        self.0.write().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The MDS's own disk, as last measured.
#[derive(Default)]
pub(crate) struct Room {
    space: Mutex<Space>,
    full: AtomicBool,
}

impl Room {
    /// The store's flushes can lag, and must not take the room that deleting needs.
    pub(crate) fn set(&self, space: Space, unflushed_bytes: u64) {
        *self.space.lock() = space;
        let left = space.available_bytes.saturating_sub(unflushed_bytes);
        let reserve = RESERVE_BYTES.min(space.total_bytes / 4);
        // A flush counts twice while it lasts, and its end must not pass for new room.
        let margin = if self.full.load(Relaxed) { FLUSH_BYTES.min(reserve * 3 / 4) } else { 0 };
        self.full.store(left < reserve + margin, Relaxed);
    }

    pub(crate) fn space(&self) -> Space {
        *self.space.lock()
    }

    pub(crate) fn check(&self) -> FsResult<()> {
        if self.full.load(Relaxed) { Err(FsError::NoSpace) } else { Ok(()) }
    }
}

pub(crate) enum Gate<'a> {
    Shared(ShardedLockReadGuard<'a, Sessions>),
    Alone(ShardedLockWriteGuard<'a, Sessions>),
}

impl Deref for Gate<'_> {
    type Target = Sessions;

    fn deref(&self) -> &Sessions {
        match self {
            Self::Shared(sessions) => sessions,
            Self::Alone(sessions) => sessions,
        }
    }
}

/// While this lives no session begins or ends, and the inodes that it has touched stay locked.
/// Dropping it carries out what the leases asked for meanwhile.
pub(crate) struct State<'a> {
    pub mds: &'a Mds,
    pub tables: &'a Tables,
    pub shards: Held<'a>,
    pub sessions: Gate<'a>,
}

/// The state, with no request under way.
pub(crate) struct Alone<'a>(pub State<'a>);

impl Alone<'_> {
    pub(crate) fn sessions_mut(&mut self) -> &mut Sessions {
        match &mut self.0.sessions {
            Gate::Alone(sessions) => sessions,
            Gate::Shared(_) => unreachable!("`Mds::alone` shares nothing"),
        }
    }
}

impl<'a> Deref for Alone<'a> {
    type Target = State<'a>;

    fn deref(&self) -> &State<'a> {
        &self.0
    }
}

impl DerefMut for Alone<'_> {
    fn deref_mut(&mut self) -> &mut Self::Target {
        &mut self.0
    }
}

impl Mds {
    fn enter<'a>(&'a self, sessions: Gate<'a>) -> State<'a> {
        let shards = Held::none(&self.shards, matches!(sessions, Gate::Alone(_)));
        State { mds: self, tables: &self.tables, shards, sessions }
    }

    pub(crate) fn state(&self) -> State<'_> {
        self.enter(Gate::Shared(self.sessions.read()))
    }

    /// Waits for the requests under way, and holds up all others.
    pub(crate) fn alone(&self) -> Alone<'_> {
        Alone(self.enter(Gate::Alone(self.sessions.write())))
    }

    pub(crate) fn pass(&self) -> Pass {
        self.sessions.read().pass
    }

    pub(crate) async fn sync(&self) -> FsResult<()> {
        let Tables { store, alarm, .. } = &self.tables;
        if store.is_durable(store.position()) {
            return Ok(());
        }
        let store = store.clone();
        let synced = plait_host::offload(move || store.sync()).await;
        alarm.check(synced.map_err(|_| FsError::Busy)?)
    }
}

impl State<'_> {
    pub(crate) fn inode(&mut self, ino: Ino) -> FsResult<Inode> {
        let cache = &mut self.shards.of(ino).cache;
        if let Some(inode) = cache.get(&ino) {
            return Ok(inode.clone());
        }
        let inode: Inode = self.tables.read(&ino)?.ok_or(FsError::Stale)?;
        cache.insert(ino, inode.clone());
        Ok(inode)
    }

    pub(crate) fn directory(&mut self, ino: Ino) -> FsResult<Inode> {
        Some(self.inode(ino)?).filter(|dir| dir.attr.dir().is_some()).ok_or(FsError::NotDirectory)
    }

    pub(crate) fn file(&mut self, ino: Ino) -> FsResult<Inode> {
        let inode = self.inode(ino)?;
        match (inode.attr.file(), inode.attr.dir()) {
            (Some(_), _) => Ok(inode),
            (_, Some(_)) => Err(FsError::IsDirectory),
            _ => Err(FsError::Invalid),
        }
    }

    pub(crate) fn leases(&mut self, ino: Ino) -> &mut Leases {
        &mut self.shards.of(ino).leases
    }

    /// The kind of the leases that are out on `ino`.
    pub(crate) fn lease_kind(&mut self, ino: Ino) -> Option<Lease> {
        self.leases(ino).kind(ino)
    }

    pub(crate) fn is_busy(&mut self, ino: Ino) -> bool {
        self.shards.of(ino).busy.contains(&ino)
    }

    pub(crate) fn commit(&mut self, txn: Txn) -> FsResult<()> {
        if txn.is_empty() { Ok(()) } else { self.commit_with(txn, |_| Ok(())) }
    }

    /// See [`Tables::append`].
    pub(crate) fn commit_with<T>(
        &mut self,
        mut txn: Txn,
        finish: impl FnOnce(&mut Txn) -> FsResult<T>,
    ) -> FsResult<T> {
        for ino in txn.existing() {
            let cached = self.shards.of(ino).cache.peek(&ino).map(|inode| Charge::of(&inode.attr));
            let stored = || self.inode(ino).map(|inode| Charge::of(&inode.attr));
            match cached.map_or_else(stored, Ok) {
                Ok(charge) => txn.charged.push((ino, charge)),
                Err(error) => self.tables.unlink_stand_in(&mut txn, ino, error)?,
            }
        }
        let [added, removed] = txn.names();
        let (result, inodes, deleted) = self.tables.append(txn, finish)?;
        added.into_iter().for_each(|(dir, cookie)| self.shards.of(dir).churn.added(dir, cookie));
        for (dir, cookie) in removed {
            self.shards.of(dir).churn.removed(dir, cookie);
        }
        for ino in deleted {
            self.shards.of(ino).cache.remove(&ino);
        }
        for inode in inodes {
            let ino = inode.attr.ino;
            if let Some(root) = inode.attr.dir().filter(|_| ino == Ino::ROOT) {
                let known = self.mds.root_plan.read().clone();
                if root.default_layout != known {
                    self.mds.root_plan.write().clone_from(&root.default_layout);
                }
            }
            self.shards.of(ino).cache.insert(ino, inode);
        }
        Ok(result)
    }

    pub(crate) fn update(&mut self, inode: Inode) -> FsResult<()> {
        let mut txn = Txn::default();
        txn.update(inode);
        self.commit(txn)
    }

    /// Calls clients without waiting. If that fails the client must reconnect, which repeats its
    /// recalls.
    pub(crate) fn tell<T: Clone, C: Call>(
        &self,
        news: FxHashMap<SessionId, Vec<T>>,
        call: impl Fn(Vec<T>) -> C,
    ) {
        let inline = news.len() <= MAX_INLINE_CALLS;
        for (session, items) in news {
            let Some(connection) = self.sessions.connection(session) else { continue };
            for batch in items.chunks(MAX_BATCH) {
                let (connection, call) = (connection.clone(), call(batch.to_vec()));
                let calling = async move {
                    if connection.call(&call).await.is_err() {
                        connection.close();
                    }
                };
                match inline {
                    true => plait_host::start(&self.mds.runtime, calling),
                    false => drop(self.mds.runtime.spawn(plait_host::own(calling))),
                }
            }
        }
    }

    pub(crate) fn answer_waits(&self, finished: Finished<Request>) {
        for (request, result) in finished {
            request.reply::<SetLock>(result.map(|()| self.sessions.pass.epoch));
        }
    }
}

impl Drop for State<'_> {
    fn drop(&mut self) {
        self.shards.release();
        if self.shards.actions.is_empty() {
            return;
        }
        let mut recalls = FxHashMap::<SessionId, Vec<_>>::default();
        for action in self.shards.actions.drain(..) {
            match action {
                Action::Recall(session, ino, stamp) => {
                    recalls.entry(session).or_default().push((ino, stamp));
                }
                Action::Wake(ticket) => drop(self.mds.sleepers.lock(ticket.0).remove(&ticket)),
            }
        }
        for (session, grants) in &recalls {
            if let Ok(session) = self.sessions.get(*session) {
                let now = Instant::now();
                session.activity().recalls.extend(grants.iter().map(|(ino, _)| (*ino, now)));
            }
        }
        let purging = self.mds.purges.are_under_way();
        self.tell(recalls, |grants| Recall { grants, purging });
    }
}
