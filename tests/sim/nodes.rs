//! A compute node: it mounts, runs its users, and does both again after a crash.

use std::sync::Arc;

use parking_lot::Mutex;
use plait_host::Watch;
use tokio::time::sleep;

use crate::history::Mishap;
use crate::machine::{Ending, Host, Process};
use crate::users::{Mount, Site};

/// The check of names has a bit for each mount.
const MAX_CRASHES: u32 = 8;

pub(crate) struct Node {
    pub host: Host,
    /// Set once the site has closed and the users have left.
    pub idle: Watch<Option<Mount>>,
    site: Arc<Site>,
    run: Mutex<(Arc<Process>, u32)>,
    mount: Mutex<Option<Mount>>,
}

impl Node {
    pub(crate) fn start(site: &Arc<Site>, host: Host) -> Arc<Self> {
        let run = Mutex::new((Process::new(&site.cluster.world, host), 0));
        let (idle, mount) = Default::default();
        let node = Arc::new(Self { host, idle, site: site.clone(), run, mount });
        tokio::spawn(node.clone().live());
        node
    }

    pub(crate) fn process(&self) -> Arc<Process> {
        self.run.lock().0.clone()
    }

    pub(crate) fn crash(&self, ending: Ending) {
        let (cluster, (process, crashes)) = (&self.site.cluster, &mut *self.run.lock());
        if *crashes < MAX_CRASHES {
            *crashes += 1;
            cluster.world.note(format_args!("{}: {ending:?}", self.host));
            cluster.wires.kill(process, ending == Ending::PowerLoss);
        }
    }

    pub(crate) fn kill_caller(&self) {
        self.mount.lock().iter().for_each(Mount::kill_caller);
    }

    async fn live(self: Arc<Self>) {
        let (site, world) = (&self.site, &self.site.cluster.world);
        loop {
            let process = self.process();
            if let Some(mount) = site.mount(process.clone()).await {
                let user = |_| process.spawn(site.clone().work(mount.clone()));
                let mut users: Vec<_> = (0..world.between(1..3)).map(user).collect();
                if let Some(target) = site.cluster.spared {
                    users.push(process.spawn(site.clone().stand_by(mount.clone(), target)));
                    users.push(process.spawn(site.clone().keep_giving_up(mount.clone())));
                }
                *self.mount.lock() = Some(mount.clone());
                let all_left = async {
                    for user in users {
                        drop(user.await);
                    }
                };
                tokio::select! {
                    biased;
                    () = process.died() => {}
                    () = all_left => return drop(self.idle.replace(Some(mount))),
                }
                mount.look_at_session();
                site.cluster.record(Mishap::Died(mount.id));
                // An object server may have told it of an eviction before the MDS could.
                if site.cluster.may_evict(self.host) {
                    site.cluster.record(Mishap::Evicted(mount.id));
                }
                mount.bury();
            }
            sleep(world.millis(..3000)).await;
            self.run.lock().0 = Process::new(world, self.host);
        }
    }
}
