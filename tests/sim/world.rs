//! What all parts of one run share: chance, time, and the record of what happened.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::ops::RangeBounds;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use plait_host::{Bug, Instant};
use tokio::sync::Notify;

use crate::machine::Cut;

/// A moment in the order of all events. No two are equal.
pub(crate) type Tick = u64;
/// The end of a call whose process died, which may take effect at any later time.
pub(crate) const NEVER: Tick = u64::MAX;

pub(crate) type Counts = BTreeMap<&'static str, u64>;

pub(crate) struct World {
    pub bug: Option<Bug>,
    pub pace: Pace,
    /// Rung when a user begins a call, so that faults can strike while something is in flight.
    pub activity: Notify,
    rng: Mutex<fastrand::Rng>,
    began: Instant,
    ticks: AtomicU64,
    digest: Mutex<DefaultHasher>,
    counts: Mutex<Counts>,
    failure: Mutex<Option<String>>,
    troubled_until: Mutex<Duration>,
    /// How long in all the traffic between two hosts has been held up.
    silences: Mutex<Vec<(Cut, Duration)>>,
}

/// How sluggish this run's machines are, in percent of operations.
#[derive(Debug)]
pub(crate) struct Pace {
    pub slow_packets: u64,
    pub slow_disks: u64,
    pub overtaken_tasks: u64,
}

impl World {
    pub(crate) fn new(seed: u64, bug: Option<Bug>) -> Self {
        let mut rng = fastrand::Rng::with_seed(seed);
        let mut share = |choices: [u64; 3]| choices[rng.usize(..3)];
        let pace = Pace {
            slow_packets: share([5, 50, 100]),
            slow_disks: share([5, 50, 100]),
            overtaken_tasks: share([0, 5, 30]),
        };
        Self {
            bug,
            pace,
            activity: Notify::new(),
            rng: Mutex::new(rng),
            began: Instant::now(),
            ticks: AtomicU64::new(0),
            digest: Mutex::default(),
            counts: Mutex::default(),
            failure: Mutex::default(),
            troubled_until: Mutex::default(),
            silences: Mutex::default(),
        }
    }

    pub(crate) fn between(&self, range: impl RangeBounds<u64>) -> u64 {
        self.rng.lock().u64(range)
    }

    pub(crate) fn below(&self, limit: usize) -> usize {
        self.rng.lock().usize(..limit)
    }

    pub(crate) fn percent(&self, share: u64) -> bool {
        self.between(..100) < share
    }

    pub(crate) fn pick<T: Clone>(&self, choices: &[T]) -> T {
        choices[self.below(choices.len())].clone()
    }

    pub(crate) fn millis(&self, range: impl RangeBounds<u64>) -> Duration {
        Duration::from_millis(self.between(range))
    }

    /// None, or in `share` percent of cases a few milliseconds, and now and then many.
    pub(crate) fn lag(&self, share: u64) -> Duration {
        match self.percent(share) {
            false => Duration::ZERO,
            true if self.percent(3) => self.millis(5..80),
            true => self.millis(1..4),
        }
    }

    pub(crate) fn elapsed(&self) -> Duration {
        self.began.elapsed()
    }

    /// A fault has begun that lasts for `span`.
    pub(crate) fn trouble(&self, span: Duration) {
        let mut until = self.troubled_until.lock();
        *until = (self.elapsed() + span).max(*until);
    }

    pub(crate) fn silence(&self, cut: Cut, span: Duration) {
        self.trouble(span);
        self.silences.lock().push((cut, span));
    }

    pub(crate) fn total_silence(&self, matters: impl Fn(Cut) -> bool) -> Duration {
        self.silences.lock().iter().filter(|(cut, _)| matters(*cut)).map(|(_, span)| *span).sum()
    }

    pub(crate) fn trouble_left(&self) -> Duration {
        self.troubled_until.lock().saturating_sub(self.elapsed())
    }

    pub(crate) fn is_troubled(&self) -> bool {
        !self.trouble_left().is_zero()
    }

    pub(crate) fn tick(&self) -> Tick {
        self.ticks.fetch_add(1, Relaxed) + 1
    }

    /// Makes `event`, and when it happened, a part of what a replay must repeat.
    pub(crate) fn absorb(&self, event: impl Hash) {
        (self.elapsed(), event).hash(&mut *self.digest.lock());
    }

    pub(crate) fn note(&self, event: impl Display) {
        let event = event.to_string();
        tracing::info!("#{} {event}", self.ticks.load(Relaxed));
        self.absorb(event);
    }

    pub(crate) fn count(&self, what: &'static str) {
        *self.counts.lock().entry(what).or_default() += 1;
    }

    /// The first failure is the run's.
    pub(crate) fn fail(&self, why: impl Display) {
        self.note(format_args!("FAILED: {why}"));
        self.failure.lock().get_or_insert_with(|| why.to_string());
    }

    pub(crate) fn failure(&self) -> Option<String> {
        self.failure.lock().clone()
    }

    pub(crate) fn counts(&self) -> Counts {
        self.counts.lock().clone()
    }

    pub(crate) fn digest(&self) -> u64 {
        self.digest.lock().finish()
    }
}
