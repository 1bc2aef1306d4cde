//! One owner's lock ranges against a table with a cell for each byte.

use plait_proto::Ino;
use plait_proto::lock::{Family, Held, Lock, Mode, Owner, Scope};
use proptest::collection::vec;
use proptest::prelude::*;

const CELLS: u64 = 24;

/// The first cell, the last (which may be before it), and the mode.
fn requests() -> impl Strategy<Value = (u64, u64, Option<Mode>)> {
    let modes = prop_oneof![Just(None), Just(Some(Mode::Shared)), Just(Some(Mode::Exclusive))];
    (0..CELLS, 0..CELLS, modes)
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn ranges_split_merge_and_conflict_byte_by_byte(
        base in prop_oneof![Just(0), Just(i64::MAX as u64 - 9), Just(u64::MAX - (CELLS - 1))],
        steps in vec((requests(), requests()), 1..30),
    ) {
        let lock = |(first, last, mode)| Lock {
            ino: Ino(1),
            family: Family::Fcntl,
            owner: Owner(1),
            scope: Scope::Process,
            pid: 1,
            first: base + first,
            last: base + last,
            mode,
        };
        let mut held = Held::default();
        let mut cells = [None; CELLS as usize];
        for (step @ (first, last, mode), probe) in steps {
            held.apply(&lock(step));
            (first..=last).for_each(|cell| cells[cell as usize] = mode);

            let mut runs = Vec::new();
            let mut start = 0;
            for run in cells.chunk_by(|a, b| a == b) {
                let end = start + run.len() as u64;
                runs.extend(run[0].map(|mode| (base + start, base + (end - 1), mode)));
                start = end;
            }
            prop_assert_eq!(&held.iter().collect::<Vec<_>>(), &runs);
            prop_assert_eq!((held.len(), held.is_empty()), (runs.len(), runs.is_empty()));

            let clash = (probe.0..=probe.1).find(|&cell| match (cells[cell as usize], probe.2) {
                (Some(held), Some(wanted)) => [held, wanted].contains(&Mode::Exclusive),
                _ => false,
            });
            let run_at = |cell| runs.iter().copied().find(|run| run.1 >= base + cell);
            prop_assert_eq!(held.conflict(&lock(probe)), clash.and_then(run_at));
        }
    }
}
