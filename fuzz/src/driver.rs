//! Joins a group of checks to libFuzzer, and sees to it that each parser gets its share.

use std::cell::RefCell;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::Group;

/// Inputs kept for each parser.
const RECENT_INPUTS: usize = 512;
const REPORT_EVERY: Duration = Duration::from_secs(5);

#[macro_export]
macro_rules! target {
    ($group:ident) => {
        use libfuzzer_sys::{fuzz_mutator, fuzz_target, fuzzer_mutate};
        use $crate::{driver, $group};

        fuzz_target!(init: driver::write_seeds(&$group), |input: &[u8]| driver::run(&$group, input));
        fuzz_mutator!(|room: &mut [u8], length: usize, most: usize, seed: u32| {
            let length = driver::pick(&$group, room, length, most, seed);
            fuzzer_mutate(room, length, most)
        });
    };
}

#[derive(Default)]
struct Share {
    runs: u64,
    recent: Vec<Vec<u8>>,
}

thread_local! {
    static SHARES: RefCell<Vec<Share>> = RefCell::default();
    static REPORTED: RefCell<Instant> = RefCell::new(Instant::now());
}

/// Into the directory `$PLAIT_FUZZ_SEEDS`, which should be one of libFuzzer's corpora.
pub fn write_seeds(group: &Group) {
    SHARES.set(group.parsers.iter().map(|_| Share::default()).collect());
    let Some(dir) = std::env::var_os("PLAIT_FUZZ_SEEDS") else { return };
    for (number, seed) in group.seeds().enumerate() {
        std::fs::write(Path::new(&dir).join(format!("seed-{number}")), seed).expect("a corpus");
    }
}

pub fn run(group: &Group, input: &[u8]) {
    group.check(input);
    SHARES.with_borrow_mut(|shares| {
        shares[group.choose(input)].runs += 1;
        if REPORTED.with_borrow(Instant::elapsed) > REPORT_EVERY {
            REPORTED.set(Instant::now());
            let runs = group.parsers.iter().zip(&*shares);
            let runs = runs.map(|(parser, share)| format!(" {}={}", parser.name, share.runs));
            eprintln!("runs:{}", String::from_iter(runs));
        }
    });
}

/// libFuzzer favours the parser with the most branches. Here half of its choices give way to an
/// earlier choice for a parser drawn evenly. Returns the length of the input in `room`.
pub fn pick(group: &Group, room: &mut [u8], length: usize, most: usize, seed: u32) -> usize {
    let mut random = fastrand::Rng::with_seed(seed.into());
    SHARES.with_borrow_mut(|shares| {
        let recent = &mut shares[group.choose(&room[..length])].recent;
        if recent.len() == RECENT_INPUTS {
            recent.swap_remove(random.usize(..RECENT_INPUTS));
        }
        recent.push(room[..length].to_vec());
        let other = random.choice(&*shares).and_then(|share| random.choice(&share.recent));
        let Some(other) = other.filter(|other| other.len() <= most && random.bool()) else {
            return length;
        };
        room[..other.len()].copy_from_slice(other);
        other.len()
    })
}
