//! One run, from a seed to a verdict.

use std::cell::RefCell;
use std::sync::{Arc, Once};
use std::time::Duration;

use plait_harness::patience;
use plait_host::{Bug, Instant};
use plait_proto::FsError;
use plait_proto::admin::Totals;
use tokio::time::{sleep, timeout};

use crate::cluster::{Cluster, Crash};
use crate::faults::{OUTAGE_MILLIS, Saboteur};
use crate::history::Mishap;
use crate::machine::{Ending, Host, Process};
use crate::nodes::Node;
use crate::users::Site;
use crate::world::{Counts, World};
use crate::{audit, checks, trace};

/// Once faults have stopped, all work must be done in this many terms and [`RECOVERY`]. Two are for
/// the last fault to end, one for evictions, and the rest for users' own pauses.
const RECOVERY_TERMS: u32 = 10;
const RECOVERY: Duration = Duration::from_secs(30);

pub(crate) struct Outcome {
    pub failure: Option<String>,
    /// Of every event and packet, and the time of each.
    pub digest: u64,
    pub counts: Counts,
    pub simulated: Duration,
}

thread_local!(static PANIC: RefCell<Option<String>> = const { RefCell::new(None) });

/// On a thread of its own, which a deadlock would block for good.
pub(crate) fn run(seed: u64, bug: Option<Bug>) -> Outcome {
    let (sender, outcome) = std::sync::mpsc::channel();
    std::thread::spawn(move || sender.send(run_here(seed, bug)));
    outcome.recv_timeout(patience(120)).unwrap_or_else(|why| panic!("seed {seed}: {why}"))
}

fn run_here(seed: u64, bug: Option<Bug>) -> Outcome {
    // The runtime would swallow a task's panic.
    static HOOK: Once = Once::new();
    HOOK.call_once(|| {
        let usual = std::panic::take_hook();
        std::panic::set_hook(Box::new(move |panic| {
            PANIC.set(Some(panic.to_string()));
            usual(panic);
        }));
    });
    let mut builder = tokio::runtime::Builder::new_current_thread();
    builder.enable_time().start_paused(true).build().unwrap().block_on(async {
        let _tracing = trace::begin();
        let world = Arc::new(World::new(seed, bug));
        let played = tokio::spawn(play(world.clone())).await;
        let (digest, simulated) = (world.digest(), world.elapsed());
        let failure = PANIC.take().or(world.failure()).or_else(|| played.unwrap().err());
        Outcome { failure, digest, counts: world.counts(), simulated }
    })
}

async fn within<T>(
    limit: Duration,
    what: &str,
    work: impl Future<Output = T>,
) -> Result<T, String> {
    timeout(limit, work).await.map_err(|_| format!("no progress: {what}"))
}

async fn play(world: Arc<World>) -> Result<(), String> {
    let start = async { Site::prepare(&Cluster::start(&world).await).await };
    let site = within(RECOVERY, "the start", start).await?;
    let cluster = &site.cluster;
    let node = |number| Node::start(&site, Host(100 + number as u8));
    let nodes: Vec<_> = (0..world.between(2..4)).map(node).collect();
    let end = Instant::now() + world.millis(5_000..15_000) + cluster.term;
    if world.percent(30) {
        let (cluster, wait) = (cluster.clone(), world.millis(..5_000));
        tokio::spawn(async move { (sleep(wait).await, audit::fsck(&cluster, wait).await) });
    }
    Saboteur { cluster, nodes: &nodes }.run(end).await;

    world.note("faults stop");
    // The users go on through what is left of the outages.
    if cluster.spared.is_some() {
        within(RECOVERY + Duration::from_millis(OUTAGE_MILLIS.end), "an outage", cluster.calm())
            .await?;
    }
    site.closing.replace(true);
    let limit = RECOVERY + cluster.term * RECOVERY_TERMS + world.trouble_left();
    let mut mounts = Vec::new();
    for node in &nodes {
        mounts.push(within(limit, "a user", node.idle.wait_for(Clone::clone)).await?);
    }
    within(limit, "the faults' end", cluster.calm()).await?;
    // Long enough for all who were cut off to find their servers again.
    sleep(Duration::from_secs(5)).await;
    let (mut errors, mut hidden) = (cluster.history.lock().errors.len(), cluster.hidden_failures());
    for mount in &mounts {
        let probe = || within(limit, "new work", mount.process.run(Site::probe(mount.clone())));
        while probe().await? != Some(true) {
            // A target that learns late of a failed write cannot tell whose it was, so that fault
            // reaches the files that are being written then.
            let (history, still_hidden) = (cluster.history.lock(), cluster.hidden_failures());
            let is_loss =
                history.errors[errors..].iter().all(|it| it.error == FsError::ChangesLost);
            if !is_loss || still_hidden >= hidden {
                return Err(format!("{:?} cannot use a new file", mount.id));
            }
            (errors, hidden) = (history.errors.len(), hidden - 1);
        }
        let survey = mount.process.run(site.clone().survey(mount.clone()));
        within(limit, "an old mount's survey", survey).await?;
        mount.look_at_session();
        within(limit, "an unmount", mount.unmount()).await?;
    }

    // What `fsync` has promised must hold however the run went.
    if world.percent(50) {
        let downtime = Duration::from_millis(1);
        for server in &cluster.servers {
            cluster.crash(server, Crash { ending: Ending::PowerLoss, downtime, failover: None });
        }
    }
    let last_look = async {
        let mount = site.mount(Process::new(&world, Host(2))).await.unwrap();
        mount.process.run(site.clone().survey(mount.clone())).await;
        mount.unmount().await;
    };
    within(limit, "a new mount's survey", last_look).await?;
    // Until then the files that a dead client was writing count as in use.
    sleep(cluster.term).await;
    let totals = within(limit, "fsck", audit::fsck(cluster, RECOVERY)).await?;
    let history = cluster.history.lock();
    if let Some(refusal) = history.errors.get(errors) {
        return Err(format!("an error after the faults: {refusal:?}"));
    }
    checks::check(&history)?;
    // Between a target's loss and the news of it, an edition that is about to end has other bytes.
    let objects_changed = history.has(Mishap::OssLoss) || history.has(Mishap::FailedWrite);
    if let Some(edition) = cluster.cache.contradicted.lock().first().filter(|_| !objects_changed) {
        return Err(format!("{edition:?} had two contents"));
    }
    // A file whose sync has failed never settles.
    let settled = |totals: &Totals| totals.files_in_use == 0 || history.has(Mishap::FailedWrite);
    match totals {
        Some(totals) if totals.unchecked.is_empty() && settled(&totals) => Ok(()),
        totals => Err(format!("fsck could not check everything: {totals:?}")),
    }
}
