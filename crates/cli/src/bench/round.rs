//! One point of a sweep: the clients of this process go through each phase together.

use std::sync::Arc;
use std::time::{Instant, SystemTime};

use anyhow::{Context, Result};
use futures_util::future::join_all;
use futures_util::{StreamExt, stream};
use plait_proto::Ino;
use plait_proto::control::Stats;
use tokio::runtime::Handle;
use tokio::sync::{oneshot, watch};

use super::access::Dir;
use super::cluster::Cluster;
use super::job::{Job, Subject, Tally};
use super::pattern::Aligned;
use super::plan::{Plan, Workload};
use super::progress::{Meter, Progress};
use super::report::{Measured, Requests};
use super::team::Team;
use crate::halt::Halt;

/// Well below the handshakes that a server takes at once.
const CONNECTING_AT_ONCE: usize = 32;
/// Keeps a few clients from taking longer to remove their files than they took to make them.
const REMOVERS: u64 = 16;

pub(super) enum Route {
    Library(Box<Cluster>),
    Posix { has_direct_io: bool },
}

pub(super) struct Round<'a> {
    runtime: Handle,
    plan: Plan,
    route: &'a Route,
    team: &'a Team,
    halt: &'a Halt,
    jobs: Vec<Arc<Job>>,
    /// Each client's view of the run's directory.
    tops: Vec<Dir>,
}

/// What a task is given.
struct Lane {
    job: Arc<Job>,
    top: Dir,
    /// Of the client within this process, and of the lane within the client.
    local: usize,
    number: u64,
    meter: Meter,
}

impl<'a> Round<'a> {
    /// What all ranks measured, for rank 0. Call it inside a runtime, but not from a task.
    pub(super) fn run(
        number: usize,
        plan: Plan,
        route: &'a Route,
        team: &'a Team,
        halt: &'a Halt,
    ) -> Result<Vec<Measured>> {
        let filler = Aligned::filled(plan.block_bytes as usize, fastrand::fill);
        let first = team.rank() * plan.local_clients;
        let job = |client| Arc::new(Job::new(plan, number, client, halt.clone(), filler.clone()));
        let jobs = (first..first + plan.local_clients).map(job).collect();
        let runtime = Handle::current();
        let mut round = Self { runtime, plan, route, team, halt, jobs, tops: Vec::new() };
        let measured = round.phases().inspect_err(|error| halt.fail(error));
        let lanes = (REMOVERS / plan.local_clients).max(1);
        let remove =
            |lane: Lane| async move { lane.job.remove(&lane.top, lane.number, lane.meter).await };
        let removed = match plan.keep && measured.is_ok() {
            true => Ok(Vec::new()),
            false => round.phase("removing", "files", lanes, remove),
        };
        round.disconnect();
        let measured = measured?;
        removed?;
        team.meet()?;
        Ok(measured)
    }

    fn phases(&mut self) -> Result<Vec<Measured>> {
        let Plan { workload, depth, verify, .. } = self.plan;
        let unit = if workload.counts_files() { "files" } else { "blocks" };
        self.connect()?;
        self.phase("preparing", unit, 1, |lane| async move {
            lane.job.lay_out(&lane.top, lane.meter).await
        })?;
        if workload == Workload::Stat {
            self.phase("making files", unit, depth, |lane| async move {
                lane.job.populate(&lane.top, lane.meter).await
            })?;
            self.connect()?;
        }
        self.team.meet()?;
        let measured = self.team.gather(&self.measure()?)?;
        if verify && !workload.only_reads() {
            self.connect()?;
            self.phase("verifying", unit, 1, |lane| async move {
                lane.job.verify(&lane.top, lane.meter).await
            })?;
            self.team.meet()?;
        }
        Ok(measured)
    }

    /// Replaces the clients by new ones, which have nothing cached.
    fn connect(&mut self) -> Result<()> {
        self.disconnect();
        let path = self.team.dir();
        let cluster = match self.route {
            &Route::Posix { has_direct_io } => {
                self.tops = vec![Dir::Posix { path: path.into(), has_direct_io }; self.jobs.len()];
                return Ok(());
            }
            Route::Library(cluster) => cluster,
        };
        // A mount renumbers only its own top directory.
        let ino = Ino(self.team.ino()?);
        let progress = self.progress("connecting", "clients");
        let connect = async |job: &Arc<Job>| {
            let connected = cluster.connect(job.client, self.plan.local_clients).await;
            progress.meter().add(1, Instant::now());
            connected.inspect_err(|error| self.halt.fail(error)).ok()
        };
        let wanted = self.jobs.iter().take_while(|_| !self.halt.is_set());
        let connecting = stream::iter(wanted).map(connect).buffered(CONNECTING_AT_ONCE);
        let clients: Vec<_> = self.runtime.block_on(progress.show_during(connecting.collect()));
        self.tops = clients.into_iter().flatten().map(|client| Dir::Library(client, ino)).collect();
        self.halt.check()
    }

    fn disconnect(&mut self) {
        let tops = std::mem::take(&mut self.tops);
        for ended in self.runtime.block_on(join_all(tops.iter().map(Dir::disconnect))) {
            let _ = ended.inspect_err(|error| self.halt.fail(error));
        }
    }

    fn measure(&self) -> Result<Measured> {
        let depth = self.plan.depth;
        let subjects = self.phase("opening", "files", 1, |lane| async move {
            lane.job.open(&lane.top).await.map(Arc::new)
        })?;
        let progress = self.progress("measuring", "operations");
        let (go, gate) = watch::channel(None);
        let lanes = self.start(&progress, depth, |lane| {
            let (subject, mut gate) = (subjects[lane.local].clone(), gate.clone());
            async move {
                let start = gate.wait_for(Option::is_some).await.ok().and_then(|start| *start);
                let Some(start) = start else { return Ok(Tally::default()) };
                lane.job.run(&subject, lane.number, start, lane.meter).await
            }
        });
        let met = self.team.meet();
        let before: Vec<_> = self.tops.iter().filter_map(Dir::stats).collect();
        let started = SystemTime::now();
        if met.is_ok() {
            go.send_replace(Some(Instant::now()));
        }
        drop(go);
        let tallies = self.finish(&progress, lanes);
        let after: Vec<_> = self.tops.iter().filter_map(Dir::stats).collect();
        let close = async |subject| match Arc::into_inner(subject) {
            Some(Subject::File(file)) => file.close().await,
            _ => Ok(()),
        };
        let closed = self.runtime.block_on(join_all(subjects.into_iter().map(close)));
        let tallies = met.and(tallies)?;
        closed.into_iter().collect::<Result<()>>().context("cannot close a file")?;

        let change = |of: fn(&Stats, &Stats) -> u64| -> u64 {
            before.iter().zip(&after).map(|(before, after)| of(before, after)).sum()
        };
        let mut measured = Measured::of(&tallies, depth);
        measured.started = Some(started);
        measured.evictions = change(|before, after| (before.session != after.session).into());
        measured.requests = Requests {
            mds: change(|before, after| after.mds_requests - before.mds_requests),
            mds_background: change(|before, after| {
                after.mds_background_requests - before.mds_background_requests
            }),
            oss: change(|before, after| after.oss_requests - before.oss_requests),
        };
        measured.transport = before.first().and_then(|stats| stats.wire);
        Ok(measured)
    }

    fn progress(&self, doing: &str, unit: &'static str) -> Progress {
        let Plan { workload, clients, .. } = self.plan;
        let whose = if self.team.ranks() > 1 { " on rank 0" } else { "" };
        let label = format!("{} x {clients}: {doing}{whose}", workload.name());
        Progress::new((self.team.rank() == 0).then_some(label), unit)
    }

    /// Runs `work` on `lanes` lanes of each client, to the end of them all.
    fn phase<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        doing: &str,
        unit: &'static str,
        lanes: u64,
        work: impl Fn(Lane) -> F,
    ) -> Result<Vec<T>> {
        let progress = self.progress(doing, unit);
        self.finish(&progress, self.start(&progress, lanes, work))
    }

    fn start<T: Send + 'static, F: Future<Output = Result<T>> + Send + 'static>(
        &self,
        progress: &Progress,
        lanes: u64,
        work: impl Fn(Lane) -> F,
    ) -> Vec<oneshot::Receiver<T>> {
        let mut started = Vec::new();
        for (local, (job, top)) in self.jobs.iter().zip(&self.tops).enumerate() {
            job.rewind();
            for number in 0..lanes {
                let meter = progress.meter();
                let work = work(Lane { job: job.clone(), top: top.clone(), local, number, meter });
                let (halt, client) = (self.halt.clone(), job.client);
                let (tell, told) = oneshot::channel();
                started.push(told);
                self.spawn(async move {
                    match work.await {
                        Ok(outcome) => drop(tell.send(outcome)),
                        Err(error) => halt.fail(&error.context(format!("client {client}"))),
                    }
                });
            }
        }
        started
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        if matches!(self.route, Route::Library(_)) {
            return drop(self.runtime.spawn(task));
        }
        let runtime = self.runtime.clone();
        let spawned = std::thread::Builder::new().spawn(move || runtime.block_on(task));
        if let Err(error) = spawned.context("cannot start a thread; lower --clients or --depth") {
            self.halt.fail(&error);
        }
    }

    fn finish<T>(&self, progress: &Progress, lanes: Vec<oneshot::Receiver<T>>) -> Result<Vec<T>> {
        let outcomes = self.runtime.block_on(progress.show_during(join_all(lanes)));
        // A lane that sent nothing has failed, and said so.
        self.halt.check().map(|()| outcomes.into_iter().flatten().collect())
    }
}
