//! Decides whether concurrent calls could have taken effect one at a time, each at some moment
//! between its start and its end. This is Wing and Gong's search, never visiting a point twice.

use std::collections::HashSet;
use std::fmt::Debug;
use std::hash::Hash;
use std::ops::Range;

/// A call together with its result.
pub(super) trait Step: Debug {
    type State: Clone + Debug + Eq + Hash;

    /// The states that may follow; none, if the result is impossible in `state`.
    fn after(&self, state: &Self::State) -> Vec<Self::State>;
}

/// `start` and `end` are ticks of one counter. A call that never ended has `u64::MAX` for its end,
/// and need not take effect.
pub(super) struct Event<S> {
    pub(super) start: u64,
    pub(super) end: u64,
    pub(super) step: S,
}

impl<S> Event<S> {
    pub(super) fn overlaps(&self, span: &Range<u64>) -> bool {
        span.start < self.end && self.start < span.end
    }
}

/// How much is shown of what led to the point that no order gets past.
const CONTEXT_TICKS: u64 = 48;

/// `history` has each thread's events, in order.
pub(super) fn check<S: Step>(history: &[Vec<Event<S>>], initial: S::State) -> Result<(), String> {
    let first = (vec![0; history.len()], initial);
    let (mut furthest, mut stack, mut seen) = (first.clone(), vec![first], HashSet::new());
    while let Some((done, state)) = stack.pop() {
        let next = || history.iter().zip(&done).map(|(events, &n)| events.get(n)).enumerate();
        let ends = next().filter_map(|(_, event)| Some(event?.end));
        let Some(first_end) = ends.filter(|end| *end != u64::MAX).min() else {
            return Ok(());
        };
        for (thread, event) in next() {
            // A call cannot go before one that ended before it started.
            let candidate = event.filter(|event| event.start < first_end);
            for state in candidate.map_or(Vec::new(), |event| event.step.after(&state)) {
                let mut point = (done.clone(), state);
                point.0[thread] += 1;
                if seen.insert(point.clone()) {
                    stack.push(point);
                }
            }
        }
        if done.iter().sum::<usize>() > furthest.0.iter().sum() {
            furthest = (done, state);
        }
    }
    Err(explain(history, &furthest.0, &furthest.1))
}

fn explain<S: Step>(history: &[Vec<Event<S>>], done: &[usize], state: &S::State) -> String {
    let next = history.iter().zip(done).filter_map(|(events, &n)| events.get(n));
    let stuck = next.map(|event| event.end).min().unwrap_or(0);
    let shown = stuck.saturating_sub(CONTEXT_TICKS)..stuck + CONTEXT_TICKS / 4;
    let mut lines = Vec::new();
    for (thread, (events, &done)) in history.iter().zip(done).enumerate() {
        for (n, event) in events.iter().enumerate().filter(|(_, event)| event.overlaps(&shown)) {
            let (Event { start, end, step }, mark) = (event, if n < done { "placed" } else { "" });
            lines
                .push((start, format!("\n{mark:6} {start:4}..{end:<4} thread {thread}: {step:?}")));
        }
    }
    lines.sort();
    let lines: String = lines.into_iter().map(|(_, line)| line).collect();
    format!("no order gets past the state {state:?}{lines}")
}

mod tests {
    use super::*;

    #[derive(Clone, Copy, Debug)]
    enum Register {
        Set(u8),
        Got(u8),
    }
    use Register::{Got, Set};

    impl Step for Register {
        type State = u8;

        fn after(&self, state: &u8) -> Vec<u8> {
            match *self {
                Set(value) => vec![value],
                Got(value) => Vec::from_iter((value == *state).then_some(value)),
            }
        }
    }

    fn accepts(threads: &[&[(u64, u64, Register)]]) -> bool {
        let event = |&(start, end, step)| Event { start, end, step };
        let history: Vec<_> = threads.iter().map(|t| t.iter().map(event).collect()).collect();
        check(&history, 0).is_ok()
    }

    #[test]
    fn overlapping_calls_go_in_either_order() {
        assert!(accepts(&[&[(1, 9, Set(1))], &[(2, 3, Got(0)), (4, 5, Got(1))]]));
        for last in [1, 2] {
            assert!(accepts(&[&[(1, 4, Set(1))], &[(2, 3, Set(2)), (5, 6, Got(last))]]));
        }
    }

    #[test]
    fn a_call_that_never_ended_takes_effect_once_at_most() {
        let unending: &[_] = &[(1, u64::MAX, Set(1))];
        assert!(accepts(&[unending, &[(2, 3, Got(0))]]));
        assert!(accepts(&[unending, &[(2, 3, Got(0)), (4, 5, Got(1))]]));
        assert!(!accepts(&[unending, &[(2, 3, Got(1)), (4, 5, Set(2)), (6, 7, Got(1))]]));
    }

    #[test]
    fn stale_early_and_wavering_reads_are_rejected() {
        assert!(!accepts(&[&[(1, 2, Set(1))], &[(3, 4, Got(0))]]));
        assert!(!accepts(&[&[(3, 4, Set(1))], &[(1, 2, Got(1))]]));
        assert!(!accepts(&[&[(1, 9, Set(1))], &[(2, 3, Got(1))], &[(4, 5, Got(0))]]));
    }
}
