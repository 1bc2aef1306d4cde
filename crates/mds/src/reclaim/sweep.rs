//! Which targets may still have objects of garbage that has been visited, and how far they have
//! caught up. No I/O and no clock.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use plait_host::Instant;
use plait_proto::{Generation, Ino, TargetId};

use super::garbage::Key;

/// A target that answers, and fails to destroy, is tried after a pause that doubles between these.
const SHORTEST_PAUSE: Duration = Duration::from_millis(500);
const LONGEST_PAUSE: Duration = Duration::from_secs(60);
const FIRST_KEY: Key = (Ino(0), Generation(0));

pub(super) struct Sweeps {
    behind: BTreeMap<TargetId, Retry>,
    current: Option<Sweep>,
}

struct Retry {
    at: Instant,
    pause: Duration,
}

/// One pass over all garbage records.
struct Sweep {
    from: Key,
    targets: BTreeSet<TargetId>,
    /// The targets that have missed something since it began.
    missed: BTreeSet<TargetId>,
}

impl Sweeps {
    /// Nothing is known of what these targets have destroyed.
    pub(super) fn new(targets: impl Iterator<Item = TargetId>, now: Instant) -> Self {
        let behind = targets.map(|id| (id, Retry { at: now, pause: SHORTEST_PAUSE })).collect();
        Self { behind, current: None }
    }

    pub(super) fn is_behind(&self, target: TargetId) -> bool {
        self.behind.contains_key(&target)
    }

    pub(super) fn includes(&self, target: TargetId) -> bool {
        self.current.as_ref().is_some_and(|sweep| sweep.targets.contains(&target))
    }

    /// The target has been left with objects of a record that was visited.
    pub(super) fn missed(&mut self, target: TargetId, now: Instant) {
        self.behind.entry(target).or_insert(Retry { at: now, pause: SHORTEST_PAUSE });
        self.current.iter_mut().for_each(|sweep| _ = sweep.missed.insert(target));
    }

    /// Where the sweep goes on, if there is one, or one is due. It is for targets that answer.
    pub(super) fn next(&mut self, now: Instant, answers: impl Fn(TargetId) -> bool) -> Option<Key> {
        let mut sweep = self.current.take().unwrap_or_else(|| {
            let due = self.behind.iter().filter(|(_, retry)| retry.at <= now).map(|(id, _)| *id);
            Sweep { from: FIRST_KEY, targets: due.collect(), missed: BTreeSet::new() }
        });
        sweep.targets.retain(|target| answers(*target));
        self.current = Some(sweep).filter(|sweep| !sweep.targets.is_empty());
        self.current.as_ref().map(|sweep| sweep.from)
    }

    /// The sweep has visited all records before `next`, or without that, all.
    pub(super) fn advance(&mut self, next: Option<Key>, now: Instant) {
        let Some(sweep) = self.current.take() else { return };
        if let Some(from) = next {
            self.current = Some(Sweep { from, ..sweep });
            return;
        }
        for target in &sweep.targets {
            match self.behind.get_mut(target).filter(|_| sweep.missed.contains(target)) {
                Some(Retry { at, pause }) => {
                    (*at, *pause) = (now + *pause, LONGEST_PAUSE.min(*pause * 2));
                }
                None => _ = self.behind.remove(target),
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const BOTH: [TargetId; 2] = [TargetId(0), TargetId(1)];

    #[test]
    fn a_target_is_swept_once_and_only_when_it_answers() {
        let (now, [up, down]) = (Instant::now(), BOTH);
        let mut sweeps = Sweeps::new(BOTH.into_iter(), now);
        assert_eq!(sweeps.next(now, |target| target == up), Some(FIRST_KEY));
        sweeps.advance(None, now);
        assert_eq!(sweeps.next(now + LONGEST_PAUSE, |target| target == up), None);
        assert_eq!(sweeps.next(now, |_| true), Some(FIRST_KEY));
        assert_eq!([sweeps.includes(up), sweeps.includes(down)], [false, true]);
    }

    #[test]
    fn a_target_that_fails_or_leaves_during_a_sweep_stays_behind() {
        let (now, [failing, leaving]) = (Instant::now(), BOTH);
        let (mut sweeps, middle) = (Sweeps::new(BOTH.into_iter(), now), (Ino(5), Generation(0)));
        sweeps.next(now, |_| true);
        sweeps.missed(failing, now);
        sweeps.advance(Some(middle), now);
        assert_eq!(sweeps.next(now, |target| target != leaving), Some(middle));
        sweeps.advance(None, now);
        assert!(sweeps.is_behind(failing) && sweeps.is_behind(leaving));
        assert_eq!(sweeps.next(now, |target| target == failing), None);
        assert_eq!(sweeps.next(now + SHORTEST_PAUSE, |target| target == failing), Some(FIRST_KEY));
    }
}
