//! The servers, each on a pair of machines with shared disks, and restarted whenever it ends.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use plait_net::Key;
use plait_oss::Label;
use plait_proto::{FsId, TargetId, TargetUuid};

use crate::history::{History, Mishap};
use crate::machine::{
    Access, Cut, Drive, Ending, Host, Process, StoreMedium, Tripwire, VolumeMedium, Wires,
};
use crate::users::KernelSizes;
use crate::world::World;

pub(crate) const FS: FsId = FsId([7; 16]);

pub(crate) struct Cluster {
    pub world: Arc<World>,
    pub wires: Arc<Wires>,
    pub history: Mutex<History>,
    pub key: Key,
    pub cache: Arc<crate::machine::Cache>,
    /// Of every mount there has been.
    pub kernel_sizes: Mutex<Vec<Arc<KernelSizes>>>,
    pub term: Duration,
    /// The MDS first.
    pub servers: Vec<Arc<Server>>,
    /// In some runs the only faults are long outages of the other object servers, and then the
    /// files on this target must not notice.
    pub spared: Option<TargetId>,
}

pub(crate) struct Server {
    pub hosts: [Host; 2],
    pub tripwire: Arc<Mutex<Option<Tripwire>>>,
    serving: AtomicBool,
    media: Media,
    run: Mutex<Run>,
}

enum Media {
    Store(StoreMedium),
    Volumes(Vec<VolumeMedium>),
}

#[derive(Default)]
struct Run {
    process: Option<Arc<Process>>,
    /// Which of its hosts starts it next, and after how long.
    side: usize,
    downtime: Duration,
}

/// The end of a server's process.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Crash {
    pub ending: Ending,
    pub downtime: Duration,
    /// Its standby takes over. After a power loss its own machine then stays off for this long.
    pub failover: Option<Duration>,
}

impl Server {
    pub(crate) fn process(&self) -> Option<Arc<Process>> {
        self.run.lock().process.clone()
    }

    fn is_mds(&self) -> bool {
        matches!(self.media, Media::Store(_))
    }
}

impl Cluster {
    pub(crate) async fn start(world: &Arc<World>) -> Arc<Self> {
        let mut targets = 0..;
        let server = |number: u8| {
            let tripwire = Arc::default();
            let volume = |index: u8| {
                let (uuid, wanted) = (TargetUuid([index; 16]), Some(TargetId(index.into())));
                let label = Label { uuid, wanted, fs: None, index: None };
                VolumeMedium::new(Drive::new(&tripwire), label)
            };
            let media = match number {
                0 => Media::Store(StoreMedium::new(Drive::new(&tripwire))),
                _ => Media::Volumes((&mut targets).take(1 + world.below(2)).map(volume).collect()),
            };
            let hosts = [Host(10 + 2 * number), Host(11 + 2 * number)];
            let (serving, run) = Default::default();
            Arc::new(Server { hosts, tripwire, serving, media, run })
        };
        let servers = (0..world.pick(&[3, 3, 4])).map(server).collect();
        let last_target = TargetId((targets.start - 1).into());
        let cluster = Arc::new(Self {
            servers,
            spared: world.percent(20).then_some(last_target),
            world: world.clone(),
            wires: Wires::new(world),
            history: Mutex::default(),
            kernel_sizes: Mutex::default(),
            cache: crate::machine::Cache::new(world),
            key: Key::generate().unwrap(),
            term: Duration::from_secs(world.pick(&[4, 4, 8, 20])),
        });
        if let Media::Store(store) = &cluster.servers[0].media {
            let process = Process::new(world, Host(1));
            let engine =
                store.open(Access { drive: store.drive.clone(), process: process.clone() });
            process.run(async { plait_mds::format_on(FS, engine).unwrap() }).await;
        }
        for server in &cluster.servers {
            tokio::spawn(cluster.clone().supervise(server.clone()));
        }
        cluster.calm().await;
        cluster
    }

    /// Returns once every fault has run its course, and all servers are up.
    pub(crate) async fn calm(&self) {
        while self.world.is_troubled() || !self.servers.iter().all(|s| s.serving.load(Relaxed)) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    }

    pub(crate) fn mds_addresses(&self) -> Vec<String> {
        self.servers[0].hosts.iter().map(|host| host.address().to_string()).collect()
    }

    /// Whether the client, or the MDS, has been silent for a good part of a term. Neither a pause
    /// of a server nor the absence of an object server counts.
    pub(crate) fn may_evict(&self, client: Host) -> bool {
        let matters = |Cut(from, to)| {
            let mds_alone = |host| [Cut(Some(host), None), Cut(None, Some(host))];
            [from, to].contains(&Some(client))
                || self.servers[0].hosts.into_iter().flat_map(mds_alone).any(|c| c == Cut(from, to))
        };
        self.world.total_silence(matters) >= self.term / 2
    }

    pub(crate) fn record(&self, mishap: Mishap) {
        self.history.lock().mishaps.push((self.world.tick(), mishap));
    }

    pub(crate) fn crash(&self, server: &Server, crash: Crash) {
        let mut run = server.run.lock();
        let (host, lost_power) = (server.hosts[run.side], crash.ending == Ending::PowerLoss);
        self.world.note(format_args!("{host}: {crash:?}"));
        if let Some(process) = run.process.take() {
            self.wires.kill(&process, lost_power);
        }
        server.serving.store(false, Relaxed);
        run.downtime = crash.downtime;
        run.side ^= usize::from(crash.failover.is_some());
        if lost_power {
            match &server.media {
                Media::Store(store) => store.lose_power(&self.world),
                Media::Volumes(all) => all.iter().for_each(|volume| volume.lose_power(&self.world)),
            }
            self.record(if server.is_mds() { Mishap::MdsLoss } else { Mishap::OssLoss });
            let dark = crash.failover.unwrap_or(crash.downtime);
            self.wires.cut(&[Cut(Some(host), None), Cut(None, Some(host))], dark);
        }
    }

    /// The volumes with a failed write that no sync of the whole has reported yet.
    pub(crate) fn hidden_failures(&self) -> usize {
        let hidden = |server: &Arc<Server>| match &server.media {
            Media::Store(_) => 0,
            Media::Volumes(volumes) => volumes.iter().filter(|v| v.hides_a_failure()).count(),
        };
        self.servers.iter().map(hidden).sum()
    }

    pub(crate) fn fail_writeback(&self, server: &Server) {
        self.world.note(format_args!("{}: a write fails", server.hosts[0]));
        match &server.media {
            Media::Store(store) => store.fail_next_sync(true),
            Media::Volumes(volumes) => {
                self.world.pick(volumes).fail_writeback(&self.world);
                self.record(Mishap::OssLoss);
            }
        }
        self.record(Mishap::FailedWrite);
    }

    /// Takes back the faults that have yet to happen.
    pub(crate) fn disarm(&self) {
        self.wires.disarm();
        for server in &self.servers {
            server.tripwire.lock().take();
            if let Media::Store(store) = &server.media {
                store.fail_next_sync(false);
            }
        }
    }

    /// Does what a service manager would.
    async fn supervise(self: Arc<Self>, server: Arc<Server>) {
        loop {
            let process = Process::new(&self.world, server.hosts[server.run.lock().side]);
            self.world.note(format_args!("{} starts", process.host));
            server.run.lock().process = Some(process.clone());
            let serving = self.clone().serve(server.clone(), process.clone());
            if let Some(cause) = process.run(serving).await.filter(|_| !process.is_dead()) {
                self.world.note(format_args!("{} gives up: {cause}", process.host));
                if server.is_mds() && self.history.lock().has(Mishap::FailedWrite) {
                    self.record(Mishap::MdsLoss);
                } else if server.serving.load(Relaxed) || server.is_mds() {
                    self.world.fail(format_args!("{} gave up: {cause}", process.host));
                }
                let downtime = Duration::from_millis(500);
                self.crash(&server, Crash { ending: Ending::Killed, downtime, failover: None });
            }
            // Its machine can lose power while it is down.
            let more = || Some(std::mem::take(&mut server.run.lock().downtime));
            while let Some(downtime) = more().filter(|downtime| !downtime.is_zero()) {
                tokio::time::sleep(downtime).await;
            }
        }
    }

    /// Returns why the server stopped.
    async fn serve(self: Arc<Self>, server: Arc<Server>, process: Arc<Process>) -> String {
        let (world, net, key) = (&self.world, self.wires.network(&process), self.key.clone());
        let (listen, host) = (vec![process.host.address()], process.host.to_string());
        let access = |drive: &Arc<Drive>| Access { drive: drive.clone(), process: process.clone() };
        let started = || server.serving.store(!process.is_dead(), Relaxed);
        match &server.media {
            Media::Store(store) => {
                let tuning = plait_mds::Tuning {
                    session_term: self.term,
                    max_leases: world.pick(&[24, 1_000_000]),
                    cache_bytes: world.pick(&[8 << 10, 1 << 20]),
                    ..Default::default()
                };
                let config =
                    plait_mds::Config { dir: "mds".into(), listen, host, fs: None, tuning };
                if store.has_hole() {
                    self.record(Mishap::MdsLoss);
                }
                let disk = access(&store.drive);
                let storage = (FS, store.open(disk.clone()), Box::new(disk) as _);
                match plait_mds::Server::start_on(storage, config, net, key).await {
                    Ok(mds) => (started(), mds.failed().await.to_string()).1,
                    Err(error) => error.to_string(),
                }
            }
            Media::Volumes(volumes) => {
                let config = plait_oss::Config {
                    targets: Vec::new(),
                    listen,
                    advertise: Vec::new(),
                    mds: self.mds_addresses(),
                    fs: Some(FS),
                    host,
                    mds_patience: Duration::from_secs(3600),
                    direct_io: false,
                };
                let volumes = volumes.iter().map(|v| v.open(access(&v.drive))).collect();
                let open_files = world.pick(&[4, 1024]);
                match plait_oss::Server::start_on(volumes, open_files, config, net, key).await {
                    Ok(oss) => (started(), oss.failed().await.to_string()).1,
                    Err(error) => error.to_string(),
                }
            }
        }
    }
}
