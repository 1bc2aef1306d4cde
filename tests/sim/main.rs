//! A deterministic simulation: the real MDS, object servers and clients on one thread, with a fake
//! network, disks and clock, under faults drawn from a seed. docs/testing.md says how to use it.

mod audit;
mod checks;
mod cluster;
mod faults;
mod history;
mod machine;
mod nodes;
mod run;
mod trace;
mod users;
mod world;

use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use plait_harness::setting;
use plait_host::Bug;

use crate::faults::Fault;
use crate::run::{Outcome, run};
use crate::world::Counts;

const QUICK_SEEDS: u64 = 200;
/// A planted bug that takes more seeds than this shows that the simulation has gone blunt.
const SEEDS_TO_FIND_A_BUG: u64 = 500;

/// Runs the seeds on all cores.
fn run_all(seeds: Range<u64>) -> Vec<(u64, Outcome)> {
    let (next, outcomes) = (AtomicU64::new(seeds.start), Mutex::new(Vec::new()));
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(|| {
                while let seed = next.fetch_add(1, Relaxed)
                    && seeds.contains(&seed)
                {
                    let outcome = run(seed, None);
                    outcome.failure.iter().for_each(|why| println!("seed {seed}: {why}"));
                    outcomes.lock().push((seed, outcome));
                }
            });
        }
    });
    outcomes.into_inner()
}

#[test]
fn promises_hold_under_faults() {
    let (first, runs) = (setting("PLAIT_TEST_SEED", 0), setting("PLAIT_TEST_RUNS", QUICK_SEEDS));
    let (mut counts, mut simulated, mut failed) = (Counts::new(), Duration::ZERO, Vec::new());
    for (seed, outcome) in run_all(first..first + runs) {
        outcome.counts.iter().for_each(|(what, n)| *counts.entry(what).or_default() += n);
        simulated += outcome.simulated;
        failed.extend(outcome.failure.map(|_| seed));
    }
    println!("{runs} seeds, {} simulated seconds: {counts:#?}", simulated.as_secs());
    failed.sort_unstable();
    assert!(failed.is_empty(), "replay with PLAIT_TEST_RUNS=1 and PLAIT_TEST_SEED in {failed:?}");
    let effects = [
        "appends that another node watched",
        "cancelled calls",
        "changes refused to a former owner",
        "evictions",
        "files used during an outage",
        "hits in a cache on disk",
        "failed writes to a target",
        "power losses that rolled the store back",
        "power losses that tore objects",
    ];
    let faults = Fault::MILD.into_iter().chain(Fault::OUTAGES).chain(Fault::HARSH);
    for what in faults.map(Fault::name).chain(effects) {
        assert!(runs < QUICK_SEEDS || counts.contains_key(what), "there were no {what}");
    }
}

#[test]
fn a_seed_replays_exactly() {
    let first: Vec<_> = run_all(0..20).into_iter().map(|(seed, o)| (seed, o.digest)).collect();
    for (seed, digest) in &first {
        assert_eq!(run(*seed, None).digest, *digest, "seed {seed}");
        assert_eq!(first.iter().filter(|(_, other)| other == digest).count(), 1);
    }
}

/// The seed that finds it must pass without it, or it has found something else.
fn finds(bug: Bug) {
    let (first, began) = (setting("PLAIT_TEST_SEED", 0), Instant::now());
    let fails = |seed| Some((seed, run(seed, Some(bug)).failure?));
    let (seed, why) = (first..first + SEEDS_TO_FIND_A_BUG).find_map(fails).expect("not found");
    println!(
        "{bug:?}: found by seed {} of the set, in {:.1?}: {why}",
        seed - first + 1,
        began.elapsed()
    );
    assert_eq!(run(seed, None).failure, None);
}

#[test]
fn finds_a_missing_fence() {
    finds(Bug::NoFencing);
}

#[test]
fn finds_a_reply_before_the_sync() {
    finds(Bug::ReplyBeforeSync);
}

#[test]
fn finds_a_missing_duplicate_check() {
    finds(Bug::NoDuplicateCheck);
}
