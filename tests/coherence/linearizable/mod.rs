//! Threads on three mounts race on one file or a few names, and their history must be one that a
//! single disk could have produced. Calls stay within one stripe unit and one FUSE request.

mod checker;
mod data;
mod names;

use std::fs::{self, File};
use std::path::Path;
use std::sync::Barrier;
use std::sync::atomic::{AtomicU64, Ordering};
use std::thread;

use fastrand::Rng;
use plait_harness::{Builder, Cluster, setting};

use self::checker::Event;
use crate::{cluster, sabotaged, seeds};

const MOUNTS: usize = 3;
/// Thread `n` uses mount `n % MOUNTS`.
const THREADS: usize = 2 * MOUNTS;
const CALLS_PER_THREAD: usize = 40;
/// In a small file; where it is about to be promoted; in the first object; in a later component.
const BASES: [u64; 4] = [0, (64 << 10) - 20, 100 << 10, (5 << 20) + 100];

#[derive(Default)]
struct Clock(AtomicU64);

impl Clock {
    fn time<S>(&self, call: impl FnOnce() -> S) -> Event<S> {
        let start = self.0.fetch_add(1, Ordering::SeqCst);
        let step = call();
        Event { start, end: self.0.fetch_add(1, Ordering::SeqCst), step }
    }
}

/// Runs `act` on every thread at once, with its number and its mount.
fn race<S: Send>(
    cluster: &Cluster,
    rng: &mut Rng,
    act: impl Fn(usize, &Path, Rng, &Clock) -> Vec<Event<S>> + Sync,
) -> Vec<Vec<Event<S>>> {
    let (clock, barrier) = (Clock::default(), Barrier::new(THREADS));
    thread::scope(|scope| {
        let start = |n| {
            let (mount, rng) = (cluster.mount(n % MOUNTS), rng.fork());
            let (act, clock, barrier) = (&act, &clock, &barrier);
            scope.spawn(move || {
                barrier.wait();
                act(n, &mount, rng, clock)
            })
        };
        let threads: Vec<_> = (0..THREADS).map(start).collect();
        threads.into_iter().map(|thread| thread.join().unwrap()).collect()
    })
}

fn data_round(cluster: &Cluster, name: &str, rng: &mut Rng) -> Result<(), String> {
    let round = data::Round {
        base: rng.choice(BASES).unwrap(),
        close_percent: rng.choice([0, 20, 100, 100]).unwrap(),
        change_percent: rng.choice([10, 30, 60]).unwrap(),
    };
    File::create(cluster.mount(0).join(name)).unwrap().set_len(round.base).unwrap();
    let mut history =
        race(cluster, rng, |_, mount, rng, clock| round.act(mount.join(name), rng, clock));
    data::excuse_kernel_races(&mut history);
    checker::check(&history, Default::default()).map_err(|why| format!("{round:?}: {why}"))
}

fn names_round(cluster: &Cluster, name: &str, rng: &mut Rng) -> Result<(), String> {
    for file in names::NAMES {
        fs::create_dir_all(cluster.mount(0).join(name).join(file).parent().unwrap()).unwrap();
    }
    let history =
        race(cluster, rng, |n, mount, rng, clock| names::act(&mount.join(name), n, rng, clock));
    checker::check(&history, Default::default())
}

type Round = fn(&Cluster, &str, &mut Rng) -> Result<(), String>;

/// Returns the first history that is not linearizable.
fn violation(plan: Builder, round: Round) -> Option<String> {
    let cluster = plan.mounts(MOUNTS).start();
    let rounds = setting("PLAIT_TEST_ROUNDS", 60);
    seeds().find_map(|seed| {
        let mut rng = Rng::with_seed(seed);
        (0..rounds).find_map(|n| {
            let why = round(&cluster, &format!("{seed}-{n}"), &mut rng).err()?;
            Some(format!("seed {seed}, round {n}: {why}"))
        })
    })
}

#[test]
fn file_contents() {
    if let Some(why) = violation(cluster(), data_round) {
        panic!("{why}");
    }
}

#[test]
fn renames() {
    if let Some(why) = violation(cluster(), names_round) {
        panic!("{why}");
    }
}

#[test]
fn catches_a_dropped_recall_of_a_file() {
    // With stale directories too, a mount might not even find the file.
    let plan = cluster().env("PLAIT_SABOTAGE", "drop-file-recall");
    println!("{}", violation(plan, data_round).expect("a stale read"));
}

#[test]
fn catches_a_dropped_recall_of_a_directory() {
    println!("{}", violation(sabotaged(), names_round).expect("a stale name"));
}
