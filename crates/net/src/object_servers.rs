//! Calls to targets, wherever they are served: connections on demand, rails, and resending.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::{Mutex, RwLock};
use plait_proto::{Call, FsError, FsId, FsResult, Tag, TargetId};
use rustc_hash::FxHashMap;
use tokio::sync::Notify;
use tokio::time::Instant;

use crate::stalls::Stalls;
use crate::{CallError, Connection, JobKey, Key, NetError, Network, SlotGuard, Slots, Wire};

const FIRST_BACK_OFF: Duration = Duration::from_millis(2);
/// A server that is back is in use again within this time.
const MAX_BACK_OFF: Duration = Duration::from_millis(250);
/// Damage that repeats this often is not chance, and resending will not cure it.
const CHECKSUM_RESENDS: u32 = 3;
/// How often a dead rail is tried while others carry the traffic.
const RAIL_RETRY: Duration = Duration::from_secs(1);
/// The same while none does: the calls that wait share their tries.
const SERVER_RETRY: Duration = Duration::from_millis(20);

pub trait TargetMap: Send + Sync + 'static {
    /// One address for each rail of the target's server.
    fn addresses(&self, target: TargetId) -> Option<Vec<String>>;

    /// Changes after any address has. Without one, every call asks for the addresses.
    fn version(&self) -> Option<u64> {
        None
    }

    /// The target is unknown or unreachable: refresh the map soon.
    fn doubt(&self, _target: TargetId) {}
}

/// Connections open on first use, one on each rail, and close when this is dropped. The targets of
/// one server share them.
pub struct ObjectServers {
    dialler: Arc<Dialler>,
    map: Arc<dyn TargetMap>,
    servers: RwLock<FxHashMap<TargetId, Route>>,
    /// Each target has its own, so that writes which wait for one hold up none to the others.
    slots: RwLock<FxHashMap<TargetId, Slots>>,
    stalls: Stalls,
}

struct Route {
    server: Arc<Server>,
    /// Of the map that gave it.
    version: Option<u64>,
}

struct Dialler {
    net: Network,
    fs: FsId,
    key: Key,
}

struct Server {
    addresses: Vec<String>,
    rails: Mutex<Vec<Rail>>,
    turn: AtomicUsize,
    dialled: Notify,
    /// Set with `rails` locked.
    abandoned: AtomicBool,
}

#[derive(Default)]
struct Rail {
    dialling: bool,
    /// How and when the last try ended.
    last: Option<(Result<Connection, NetError>, Instant)>,
}

impl ObjectServers {
    pub fn new(net: Network, fs: FsId, key: Key, map: Arc<dyn TargetMap>) -> Self {
        let dialler = Arc::new(Dialler { net, fs, key });
        let (servers, slots, stalls) = Default::default();
        Self { dialler, map, servers, slots, stalls }
    }

    /// The tag for a call that changes an object on `target`.
    pub async fn slot(&self, target: TargetId) -> SlotGuard {
        let known = self.slots.read().get(&target).cloned();
        let new = || Slots::new(0..Tag::SLOTS);
        let slots =
            known.unwrap_or_else(|| self.slots.write().entry(target).or_insert_with(new).clone());
        slots.take().await
    }

    /// Another server has taken the target over. Calls stop waiting for the last one, whose
    /// machine may be too dead to reset a connection.
    pub fn abandon(&self, target: TargetId) {
        let Some(Route { server, .. }) = self.servers.write().remove(&target) else { return };
        let rails = server.rails.lock();
        server.abandoned.store(true, Relaxed);
        rails.iter().filter_map(Rail::live).for_each(Connection::close);
        server.dialled.notify_waiters();
    }

    /// Whether the target's server has been tried, and is connected on no rail.
    pub fn is_cut_off(&self, target: TargetId) -> bool {
        self.servers.read().get(&target).is_some_and(|Route { server, .. }| {
            let rails = server.rails.lock();
            rails.iter().all(|rail| rail.last.is_some() && rail.live().is_none())
        })
    }

    pub fn is_connected(&self, target: TargetId) -> bool {
        let is_live =
            |route: &Route| route.server.rails.lock().iter().any(|it| it.live().is_some());
        self.servers.read().get(&target).is_some_and(is_live)
    }

    /// Waits for as long as the target's server is away, and sends it nothing.
    pub async fn connect(&self, target: TargetId) {
        let connect = async {
            loop {
                if let Some(server) = self.server(target)
                    && server.connection(&self.dialler).await.is_ok_and(|it| !it.is_closed())
                {
                    return;
                }
                self.map.doubt(target);
                self.stalls.pause(target, SERVER_RETRY).await;
            }
        };
        self.stalls.time(target, pin!(connect)).await;
    }

    /// Whether the target has left a call unanswered, and has answered no other, for a second.
    pub fn is_stalled(&self, target: TargetId) -> bool {
        self.stalls.has(target)
    }

    /// False only if no target is stalled. It takes no lock.
    pub fn any_stalled(&self) -> bool {
        self.stalls.any()
    }

    /// Waits for as long as the server is away, and resends until it answers.
    pub async fn call<C: Call>(
        &self,
        target: TargetId,
        call: &C,
        payload: &[Bytes],
    ) -> FsResult<(C::Reply, Bytes)> {
        self.call_for(JobKey::NONE, target, call, payload).await
    }

    /// As [`call`](Self::call), in a job's turn.
    pub async fn call_for<C: Call>(
        &self,
        job: JobKey,
        target: TargetId,
        call: &C,
        payload: &[Bytes],
    ) -> FsResult<(C::Reply, Bytes)> {
        self.stalls.time(target, pin!(self.until_answered(job, target, call, payload))).await
    }

    async fn until_answered<C: Call>(
        &self,
        job: JobKey,
        target: TargetId,
        call: &C,
        payload: &[Bytes],
    ) -> FsResult<(C::Reply, Bytes)> {
        let (mut back_off, mut damaged) = (FIRST_BACK_OFF, 0);
        loop {
            match self.attempt(job, target, call, payload).await {
                Ok(answer) => return Ok(answer),
                Err(CallError::Remote(FsError::BadChecksum)) if damaged < CHECKSUM_RESENDS => {
                    tracing::warn!("data to or from target {target} was damaged; resending");
                    damaged += 1;
                }
                Err(CallError::Remote(FsError::Busy | FsError::UnknownTarget(_))) => {}
                Err(CallError::Remote(error)) => return Err(error),
                Err(CallError::Link(NetError::RdmaFull)) => self.hang_up_on_one(),
                Err(CallError::Link(_)) => {}
            }
            Box::pin(self.stalls.pause(target, back_off)).await;
            back_off = MAX_BACK_OFF.min(back_off * 2);
        }
    }

    /// Makes room for another connection. The one let go closes when its calls have ended.
    fn hang_up_on_one(&self) {
        let servers = self.servers.read();
        let opened = |server: &Server| {
            let rails = server.rails.lock();
            rails
                .iter()
                .filter(|rail| rail.live().is_some())
                .find_map(|rail| Some(rail.last.as_ref()?.1))
        };
        let oldest = servers
            .values()
            .filter_map(|Route { server, .. }| Some((opened(server)?, server)))
            .min_by_key(|(when, _)| *when);
        if let Some((_, server)) = oldest {
            server.rails.lock().iter_mut().for_each(|rail| rail.last = None);
        }
    }

    /// One attempt.
    pub async fn try_call<C: Call>(
        &self,
        target: TargetId,
        call: &C,
    ) -> Result<C::Reply, CallError> {
        Ok(self.attempt(JobKey::NONE, target, call, &[]).await?.0)
    }

    async fn attempt<C: Call>(
        &self,
        job: JobKey,
        target: TargetId,
        call: &C,
        payload: &[Bytes],
    ) -> Result<(C::Reply, Bytes), CallError> {
        let outcome = async {
            let server = self.server(target).ok_or(FsError::UnknownTarget(target))?;
            let connection = server.connection(&self.dialler).await?;
            connection.call_until(job, Some(target), call, payload, std::future::pending()).await
        };
        outcome.await.inspect_err(|error| {
            if let CallError::Link(_) | CallError::Remote(FsError::UnknownTarget(_)) = error {
                self.map.doubt(target);
            }
        })
    }

    fn server(&self, target: TargetId) -> Option<Arc<Server>> {
        let version = self.map.version();
        let is_live = |route: &&Route| !route.server.abandoned.load(Relaxed);
        if let Some(route) = self.servers.read().get(&target).filter(is_live)
            && version.is_some_and(|version| route.version == Some(version))
        {
            return Some(route.server.clone());
        }
        let addresses = self.map.addresses(target).filter(|addresses| !addresses.is_empty())?;
        let is_it = |route: &&Route| is_live(route) && route.server.addresses == addresses;
        let mut servers = self.servers.write();
        let known = servers.get(&target).filter(is_it).or_else(|| servers.values().find(is_it));
        let server = known.map(|route| route.server.clone()).unwrap_or_else(|| {
            let rails = Mutex::new(addresses.iter().map(|_| Rail::default()).collect());
            let (turn, abandoned) = (AtomicUsize::new(0), AtomicBool::new(false));
            Arc::new(Server { addresses, rails, turn, dialled: Notify::new(), abandoned })
        });
        servers.insert(target, Route { server: server.clone(), version });
        Some(server)
    }
}

impl Server {
    /// The next live rail. With none, waits until one is up or each has failed once.
    async fn connection(self: &Arc<Self>, dialler: &Arc<Dialler>) -> Result<Connection, NetError> {
        if let Some(connection) = self.pick(dialler) {
            return Ok(connection);
        }
        let asked = Instant::now();
        loop {
            let dialled = pin!(self.dialled.notified());
            {
                let mut rails = self.rails.lock();
                if self.abandoned.load(Relaxed) {
                    return Err(NetError::NoAddress);
                }
                if let Some(connection) = rails.iter().find_map(Rail::live) {
                    return Ok(connection.clone());
                }
                let is_fresh = |rail: &Rail| rail.was_tried_within(SERVER_RETRY, asked);
                if let (true, Some((outcome, _))) = (rails.iter().all(is_fresh), &rails[0].last) {
                    // A connection that is closed already fails the call with its reason.
                    return outcome.clone();
                }
                for (index, rail) in rails.iter_mut().enumerate().filter(|(_, r)| !is_fresh(r)) {
                    self.dial(index, rail, dialler);
                }
            }
            dialled.await;
        }
    }

    /// Takes the live rails in turn, those with RDMA if there are any, and revives the others.
    fn pick(self: &Arc<Self>, dialler: &Arc<Dialler>) -> Option<Connection> {
        let mut rails = self.rails.lock();
        for (index, rail) in rails.iter_mut().enumerate().filter(|(_, r)| r.live().is_none()) {
            if !rail.was_tried_within(RAIL_RETRY, Instant::now()) {
                self.dial(index, rail, dialler);
            }
        }
        let live = rails.iter().filter_map(Rail::live);
        let has_rdma = live.clone().any(|connection| connection.wire() == Wire::Rdma);
        let mut best = live.filter(|connection| !has_rdma || connection.wire() == Wire::Rdma);
        let turn = self.turn.fetch_add(1, Relaxed).checked_rem(best.clone().count())?;
        best.nth(turn).cloned()
    }

    /// On a task of its own, so that it serves all who wait and outlives any one of them.
    fn dial(self: &Arc<Self>, index: usize, rail: &mut Rail, dialler: &Arc<Dialler>) {
        if std::mem::replace(&mut rail.dialling, true) {
            return;
        }
        let address = [self.addresses[index].clone()];
        let (server, dialler) = (Arc::downgrade(self), dialler.clone());
        plait_host::spawn(async move {
            let outcome = dialler.net.connect(&address, Some(dialler.fs), &dialler.key, None).await;
            if let Some(server) = server.upgrade() {
                let mut rails = server.rails.lock();
                if !server.abandoned.load(Relaxed) {
                    rails[index].record(&address[0], outcome);
                }
                server.dialled.notify_waiters();
            }
        });
    }
}

impl Rail {
    fn live(&self) -> Option<&Connection> {
        self.last.as_ref()?.0.as_ref().ok().filter(|connection| !connection.is_closed())
    }

    fn was_tried_within(&self, span: Duration, of: Instant) -> bool {
        self.last.as_ref().is_some_and(|(_, when)| *when + span >= of)
    }

    fn record(&mut self, address: &str, outcome: Result<Connection, NetError>) {
        let before = self.last.take().and_then(|(outcome, _)| outcome.err());
        match &outcome {
            Ok(_) if before.is_some() => tracing::info!("the object server at {address} is back"),
            Err(error) if before.as_ref() != Some(error) => {
                tracing::warn!("an object server is away: {error}");
            }
            _ => {}
        }
        *self = Self { dialling: false, last: Some((outcome, Instant::now())) };
    }
}
