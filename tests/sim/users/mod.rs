//! Clients, and the programs that run on them.

mod descriptor;
mod files;
mod names;
mod outages;
mod rights;
mod sizes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use plait_client::{Cancellation, Client, Config, Tuning};
use plait_host::Watch;
use plait_proto::change::{Make, New, Place};
use plait_proto::cluster::GetStatus;
use plait_proto::mds::Seat;
use plait_proto::rights::Caller;
use plait_proto::{
    ComponentPlan, EOF, FsError, FsResult, Ino, LayoutPlan, Name, SessionId, Spread,
};
use tokio::time::sleep;

pub(crate) use self::sizes::KernelSizes;
use crate::cluster::{Cluster, FS};
use crate::history::{FileId, Mishap, MountId, Refusal};
use crate::machine::{Host, Process};
use crate::world::{Tick, World};

const STRIPE_BYTES: u64 = 64 << 10;

/// What is made, and synced, before any fault.
pub(crate) struct Site {
    pub cluster: Arc<Cluster>,
    dirs: [Ino; 2],
    /// A file and a directory whose owners keep changing.
    owned: [Ino; 2],
    /// Written anywhere by anyone, appended to, and used under a lock.
    shared: FileId,
    log: FileId,
    locked: FileId,
    /// How often each kind of work is chosen in this run.
    mix: Vec<Work>,
    mounts: AtomicUsize,
    users: AtomicUsize,
    /// Users finish what they are doing, and leave.
    pub closing: Watch<bool>,
}

#[derive(Clone, Copy, Debug)]
enum Work {
    Shared,
    Log,
    Locked,
    Checkpoint,
    Scratch,
    Review,
    Names,
    Rights,
}

#[derive(Clone)]
pub(crate) struct Mount {
    pub process: Arc<Process>,
    pub id: MountId,
    client: Client,
    cluster: Arc<Cluster>,
    session: Arc<Mutex<SessionId>>,
    sizes: Arc<KernelSizes>,
    /// Of the program that has this clone.
    killed: Cancellation,
    /// The program that each user is running.
    programs: Arc<Mutex<BTreeMap<usize, Cancellation>>>,
}

fn place(dir: Ino, name: &str) -> Place {
    Place { dir, name: Name::new(name.as_bytes()).unwrap() }
}

fn make(place: Place, what: New, uid: u32) -> Make {
    let caller = Caller { uid, ..Caller::root() };
    Make { dir: place.dir, name: Some(place.name), what, mode: 0o755, umask: 0, caller }
}

impl Mount {
    /// `None` if the process dies first.
    async fn start(cluster: &Arc<Cluster>, id: MountId, process: Arc<Process>) -> Option<Self> {
        let (world, host) = (cluster.world.clone(), process.host.to_string());
        let has_cache = world.percent(50);
        let config = Config {
            mds: cluster.mds_addresses(),
            fs: Some(FS),
            seat: Seat { host, mount_point: "/scratch".into(), scope: String::new() },
            tuning: Tuning {
                data_cache_bytes: world.pick(&[96 << 10, 8 << 20]),
                meta_cache_bytes: world.pick(&[16 << 10, 8 << 20]),
                dirty_bytes: world.pick(&[16 << 10, 4 << 20]),
                read_ahead_bytes: 128 << 10,
                flush_after: Duration::from_millis(world.pick(&[50, 1000, 5000])),
                bare_grants: has_cache,
                ..Tuning::default()
            },
        };
        let (net, key) = (cluster.wires.network(&process), cluster.key.client());
        let connect = async move {
            loop {
                match Client::connect(config.clone(), net.clone(), key.clone()).await {
                    Ok(client) => break client,
                    Err(_) => sleep(Duration::from_millis(300)).await,
                }
            }
        };
        let client = process.run(connect).await?;
        if has_cache {
            client.set_below(cluster.cache.clone());
        }
        let session = Arc::new(Mutex::new(client.stats().session));
        let sizes = KernelSizes::new(&process);
        client.set_size_watcher(Arc::<KernelSizes>::downgrade(&sizes));
        cluster.kernel_sizes.lock().push(sizes.clone());
        let (killed, programs) = Default::default();
        Some(Self {
            process,
            id,
            client,
            cluster: cluster.clone(),
            session,
            sizes,
            killed,
            programs,
        })
    }

    fn world(&self) -> &World {
        &self.cluster.world
    }

    /// Records an eviction that the client has learned of since the last look.
    pub(crate) fn look_at_session(&self) {
        let now = self.client.stats().session;
        if std::mem::replace(&mut *self.session.lock(), now) != now {
            self.world().count("evictions");
            self.cluster.record(Mishap::Evicted(self.id));
            if !self.cluster.may_evict(self.process.host) {
                self.world().fail(format_args!("{:?} was evicted without cause", self.id));
            }
        }
    }

    /// For a mount that has died: waits until it is fenced, and tells the history.
    pub(crate) fn bury(self) {
        let (cluster, session) = (self.cluster.clone(), self.client.stats().session);
        let observer = Process::new(&cluster.world, Host(4));
        let net = cluster.wires.network(&observer);
        observer.spawn(async move {
            let (addresses, key) = (cluster.mds_addresses(), &cluster.key);
            let has_ended = || async {
                let mds = net.connect(&addresses, Some(FS), key, None).await.ok()?;
                let status = mds.call(&GetStatus).await.ok()?;
                status.clients.iter().all(|client| client.session != session).then_some(())
            };
            while has_ended().await.is_none() {
                sleep(Duration::from_secs(1)).await;
            }
            // Those who share a file with it learn of the new epoch from a heartbeat.
            sleep(cluster.term).await;
            cluster.history.lock().bury(self.id, cluster.world.tick());
        });
    }

    /// The program ends its call if it can, and closes its file.
    pub(crate) fn kill_caller(&self) {
        let programs = Vec::from_iter(self.programs.lock().values().cloned());
        if !programs.is_empty() {
            self.world().note(format_args!("a program of {:?} is killed", self.id));
            self.world().pick(&programs).cancel();
        }
    }

    /// Marks the start of a call.
    fn begin(&self) -> Tick {
        self.look_at_session();
        self.world().activity.notify_waiters();
        self.world().count("calls");
        self.world().tick()
    }

    /// Records an error for the checks to explain.
    fn vet<T>(&self, since: Tick, result: FsResult<T>) -> Option<T> {
        let record = |error: FsError| {
            if error == FsError::Interrupted && self.killed.is_cancelled() {
                return self.world().count("cancelled calls");
            }
            self.world().note(format_args!("{:?} gets {error:?}", self.id));
            self.world().count("errors");
            let refusal = Refusal { mount: self.id, span: since..self.world().tick(), error };
            self.cluster.history.lock().errors.push(refusal);
        };
        result.map_err(record).ok()
    }

    pub(crate) async fn unmount(&self) {
        let client = self.client.clone();
        self.process.run(async move { drop(client.shutdown().await) }).await;
        self.cluster.wires.kill(&self.process, false);
    }
}

impl Site {
    pub(crate) async fn prepare(cluster: &Arc<Cluster>) -> Arc<Self> {
        let world = &cluster.world;
        let mount = Mount::start(cluster, MountId(0), Process::new(world, Host(1))).await.unwrap();
        let names = ["shared", "log", "locked"];
        let [shared, log, locked] = names.map(|name| cluster.history.lock().add_file(Some(name)));
        cluster.history.lock().files.iter_mut().for_each(|file| file.made = true);
        let part = |(end, count)| ComponentPlan {
            end,
            stripe_bytes: STRIPE_BYTES,
            spread: Spread::Count { count: Some(count), first: None },
            pool: None,
        };
        let parts = world.pick(&[&[(EOF, 1)][..], &[(EOF, 3)], &[(2 * STRIPE_BYTES, 1), (EOF, 2)]]);
        let plan = LayoutPlan { components: parts.iter().copied().map(part).collect() };
        let client = mount.client.clone();
        let prepare = async move {
            client.set_layout(Caller::root(), Ino::ROOT, Some(plan)).await?;
            let new = |name, what| client.make(make(place(Ino::ROOT, name), what, 0));
            for name in names {
                new(name, New::File(plait_proto::Use::Closed)).await?;
            }
            let dirs = [new("a", New::Directory).await?.ino, new("b", New::Directory).await?.ino];
            let file = new("owned-file", New::File(plait_proto::Use::Closed)).await?.ino;
            let owned = [file, new("owned-dir", New::Directory).await?.ino];
            client.sync_directory(Ino::ROOT).await.map(|()| (dirs, owned))
        };
        let (dirs, owned) = mount.process.run(prepare).await.unwrap().unwrap();
        mount.unmount().await;

        use Work::*;
        let share = |work| vec![work; world.pick(&[0, 1, 1, 4])];
        let kinds = [Shared, Log, Locked, Checkpoint, Scratch, Review, Names, Rights];
        let mix = kinds.into_iter().flat_map(share).chain([Shared]).collect();
        let (cluster, mounts, users, closing) =
            (cluster.clone(), 1.into(), 0.into(), Watch::default());
        Arc::new(Self { cluster, dirs, owned, shared, log, locked, mix, mounts, users, closing })
    }

    pub(crate) async fn mount(&self, process: Arc<Process>) -> Option<Mount> {
        Mount::start(&self.cluster, MountId(self.mounts.fetch_add(1, Relaxed)), process).await
    }

    /// One user's programs, one after another, until the site closes.
    pub(crate) async fn work(self: Arc<Self>, mount: Mount) {
        let (world, user) = (&self.cluster.world, self.users.fetch_add(1, Relaxed));
        let longest_rest = world.pick(&[300, 1500, 4000]);
        while !self.closing.read(|closing| *closing) {
            let mount = Mount { killed: Cancellation::default(), ..mount.clone() };
            mount.programs.lock().insert(user, mount.killed.clone());
            let program = async {
                match world.pick(&self.mix) {
                    Work::Shared => mount.scribble(self.shared).await,
                    Work::Log => mount.append(self.log).await,
                    Work::Locked => mount.take_turn(self.locked).await,
                    Work::Checkpoint => mount.checkpoint().await,
                    Work::Scratch => mount.use_unlinked().await,
                    Work::Review => mount.review().await,
                    Work::Names => mount.juggle(user, self.dirs).await,
                    Work::Rights => mount.race_for_rights(self.owned).await,
                }
            };
            mount.killed.scope(program).await;
            let rest = if world.percent(40) { world.lag(50) } else { world.millis(..longest_rest) };
            sleep(rest).await;
        }
    }

    /// Looks at everything, for the checks to judge.
    pub(crate) async fn survey(self: Arc<Self>, mount: Mount) {
        mount.list_all(self.users.fetch_add(1, Relaxed), self.dirs).await;
        let files = self.cluster.history.lock().files.len();
        for file in (0..files).map(FileId) {
            mount.read_whole(file).await;
        }
    }

    /// Whether a new file can be made, written across all its stripes, synced and read back.
    pub(crate) async fn probe(mount: Mount) -> bool {
        mount.probe().await.is_some()
    }
}
