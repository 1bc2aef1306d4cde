//! What goes wrong. Each run draws a few kinds, so that the mild ones are also met alone, when
//! nothing may fail.

use std::sync::Arc;
use std::time::Duration;

use plait_host::Instant;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, Crash, Server};
use crate::machine::{Cut, DiskWork, Ending, Host, Tamper, Trap, Tripwire};
use crate::nodes::Node;

/// Longer than any timeout of the servers or the clients, but for the longest term.
pub(crate) const OUTAGE_MILLIS: std::ops::Range<u64> = 15_000..45_000;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Fault {
    KillServer,
    Reset,
    Duplicate,
    KillClient,
    KillCaller,
    HungDisk,
    LongOutage,
    PauseServer,
    Delay,
    Partition,
    FreezeClient,
    PowerLoss,
    Blackout,
    FailedWrite,
}

impl Fault {
    /// No user may notice these.
    pub(crate) const MILD: [Self; 5] =
        [Self::KillServer, Self::Reset, Self::Duplicate, Self::KillClient, Self::KillCaller];
    /// Only those who need the server may notice these, and only as a wait.
    pub(crate) const OUTAGES: [Self; 2] = [Self::HungDisk, Self::LongOutage];
    pub(crate) const HARSH: [Self; 7] = [
        Self::PauseServer,
        Self::Delay,
        Self::Partition,
        Self::FreezeClient,
        Self::PowerLoss,
        Self::Blackout,
        Self::FailedWrite,
    ];

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::KillServer => "killed servers",
            Self::Reset => "resets",
            Self::Duplicate => "duplicates",
            Self::KillClient => "killed clients",
            Self::KillCaller => "killed callers",
            Self::HungDisk => "hung disks",
            Self::LongOutage => "long outages",
            Self::PauseServer => "paused servers",
            Self::Delay => "delays",
            Self::Partition => "partitions",
            Self::FreezeClient => "frozen clients",
            Self::PowerLoss => "power losses",
            Self::Blackout => "blackouts",
            Self::FailedWrite => "failed writes",
        }
    }
}

pub(crate) struct Saboteur<'a> {
    pub cluster: &'a Arc<Cluster>,
    pub nodes: &'a [Arc<Node>],
}

impl Saboteur<'_> {
    /// Strikes until `end`, and then springs no more traps.
    pub(crate) async fn run(&self, end: Instant) {
        let world = &self.cluster.world;
        let harshness = world.pick(&[0, 15, 30, 60]);
        let mild = Fault::MILD.into_iter().filter(|_| world.percent(50));
        let harsh = Fault::HARSH.into_iter().filter(|_| world.percent(harshness));
        let outages = Fault::OUTAGES.into_iter().filter(|_| world.percent(10));
        let mut kinds: Vec<_> = mild.chain(harsh).chain(outages).collect();
        kinds.extend(kinds.is_empty().then_some(Fault::KillServer));
        if self.cluster.spared.is_some() {
            kinds = [Fault::OUTAGES, [Fault::KillCaller, Fault::Reset]].concat();
        }
        let longest_calm = world.pick(&[1000, 3000, 8000]);
        world.note(format_args!("{kinds:?}, {:?}, a term of {:?}", world.pace, self.cluster.term));
        while Instant::now() < end {
            sleep(world.millis(..longest_calm)).await;
            drop(timeout(Duration::from_secs(1), world.activity.notified()).await);
            sleep(world.lag(70)).await;
            let fault = world.pick(&kinds);
            world.count(fault.name());
            self.strike(fault);
        }
        self.cluster.disarm();
    }

    /// Short, or around the term, where the races with eviction are.
    fn span(&self) -> Duration {
        let (world, term) = (&self.cluster.world, self.cluster.term.as_millis() as u64);
        match world.between(..3) {
            0 => world.millis(1..1000),
            1 => world.millis(term / 2..term * 5 / 4),
            _ => world.millis(term..term * 2),
        }
    }

    fn strike(&self, fault: Fault) {
        let Cluster { world, wires, servers, .. } = &**self.cluster;
        let server = if world.percent(30) { servers[0].clone() } else { world.pick(servers) };
        let node = world.pick(self.nodes);
        let oss =
            world.pick(&servers[1..servers.len() - usize::from(self.cluster.spared.is_some())]);
        let trap = |tamper, by_dialler| {
            wires.set(Trap { tamper, least_bytes: world.pick(&[0, 58, 58, 1024]), by_dialler });
        };
        match fault {
            Fault::KillServer => self.crash(server, Ending::Killed),
            Fault::PowerLoss => self.crash(server, Ending::PowerLoss),
            Fault::Reset => trap(Tamper::Reset, world.percent(30)),
            Fault::Duplicate => {
                trap(Tamper::Duplicate(world.millis(..3000) / world.pick(&[1, 300])), true)
            }
            Fault::Delay => trap(Tamper::Delay(self.span()), world.percent(50)),
            Fault::KillClient => node.crash(world.pick(&[Ending::Killed, Ending::PowerLoss])),
            Fault::KillCaller => node.kill_caller(),
            Fault::HungDisk => {
                oss.process().iter().for_each(|p| p.hang_disks(world.millis(OUTAGE_MILLIS)));
            }
            // A server that is down already would stay so for a second outage.
            Fault::LongOutage if oss.process().is_none() => {}
            Fault::LongOutage => {
                let downtime = world.millis(OUTAGE_MILLIS);
                world.trouble(downtime);
                self.cluster
                    .crash(&oss, Crash { ending: Ending::Killed, downtime, failover: None });
            }
            Fault::PauseServer => server.process().iter().for_each(|p| p.pause(self.span())),
            Fault::FreezeClient if world.percent(60) => {
                let tamper = Tamper::Strand(self.span().max(self.span()));
                wires.set(Trap {
                    tamper,
                    least_bytes: world.pick(&[58, 1024, 1024]),
                    by_dialler: true,
                });
            }
            Fault::FreezeClient => node.process().pause(self.span()),
            Fault::Partition => self.partition(node.host, &server),
            Fault::FailedWrite => {
                self.cluster.fail_writeback(&server);
                if world.percent(30) {
                    let spring = self.crasher(&server, Ending::Killed);
                    let wire = Tripwire { skip: 0, counts: DiskWork::MarkTrouble, spring };
                    *server.tripwire.lock() = Some(wire);
                }
            }
            Fault::Blackout => {
                for server in servers {
                    let downtime = world.millis(1..3000);
                    let crash = Crash { ending: Ending::PowerLoss, downtime, failover: None };
                    self.cluster.crash(server, crash);
                }
                for node in self.nodes.iter().filter(|_| world.percent(50)) {
                    node.crash(Ending::PowerLoss);
                }
            }
        }
    }

    fn crasher(&self, server: &Arc<Server>, ending: Ending) -> Box<dyn FnOnce() + Send> {
        let world = &self.cluster.world;
        let downtime = if world.percent(15) { self.span() } else { world.millis(1..500) };
        let failover = world.percent(25).then(|| self.span());
        let (cluster, victim) = (self.cluster.clone(), Arc::downgrade(server));
        Box::new(move || {
            cluster.crash(&victim.upgrade().unwrap(), Crash { ending, downtime, failover });
        })
    }

    fn crash(&self, server: Arc<Server>, ending: Ending) {
        let (world, spring) = (&self.cluster.world, self.crasher(&server, ending));
        if world.percent(40) {
            return spring();
        }
        let (counts, most) = world.pick(&[(DiskWork::Sync, 3), (DiskWork::Write, 8)]);
        let skip = world.between(..most);
        *server.tripwire.lock() = Some(Tripwire { skip, counts, spring });
    }

    fn partition(&self, client: Host, server: &Server) {
        let Cluster { world, wires, servers, .. } = &**self.cluster;
        let of = |server: &Server| Some(server.process().map_or(server.hosts[0], |p| p.host));
        let (client, mds, server) = (Some(client), of(&servers[0]), of(server));
        let (one, other) = world.pick(&[
            (client, None),
            (client, mds),
            (client, server),
            (server, None),
            (server, mds),
        ]);
        let both = [Cut(one, other), Cut(other, one)];
        wires.cut(world.pick(&[&both[..], &both[..], &both[..1], &both[1..]]), self.span());
    }
}
