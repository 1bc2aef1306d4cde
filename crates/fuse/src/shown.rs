//! When the names that listings gave the kernel will have expired there. No I/O and no clock.
//!
//! A name cannot be taken back: that needs its directory's lock, which a call that waits for the
//! very same recall may hold. So names get a short lifetime, and a recall waits it out. The kernel
//! counts that from when the listing thread takes the reply in, which we must first be sure of.

use std::sync::LazyLock;
use std::time::{Duration, Instant};

use fuser::FileHandle;
use plait_proto::Name;

/// A thread that has been answered has taken its reply in by then, unless it is seen to be
/// [behind](crate::syscall::is_behind).
pub(crate) const MARGIN: Duration = Duration::from_secs(2);
/// Long enough for a program to `stat` what it has just listed.
const LONGEST: Duration = Duration::from_millis(100);
const SHORTEST: Duration = Duration::from_millis(5);
/// Keeps waiting to a small part of the time between a directory's changes.
const AGES_PER_LIFETIME: u32 = 20;

/// The kernel rounds a lifetime up to a tick, expires it a tick later, and may count a tick late.
static TICKS: LazyLock<Duration> = LazyLock::new(|| {
    let tick = rustix::time::clock_getres(rustix::time::ClockId::MonotonicCoarse);
    3 * Duration::try_from(tick).unwrap_or(Duration::from_millis(10))
});

/// For the names of a directory that has not changed for `age`, under a lease that lasts `lease`.
/// The `first` of a listing come before any sign that its reader uses them.
pub(crate) fn lifetime(age: Duration, lease: Duration, first: bool) -> Duration {
    let longest = if first { SHORTEST } else { LONGEST };
    let lifetime = (age / AGES_PER_LIFETIME).min(longest).min(lease.saturating_sub(*TICKS));
    if lifetime < SHORTEST { Duration::ZERO } else { lifetime }
}

/// A reply that the kernel may not have taken in yet. It holds the directory's lock until it has.
pub(crate) struct Batch {
    pub handle: FileHandle,
    pub thread: u32,
    /// One of its names.
    pub witness: Name,
    pub sent: Instant,
    pub lifetime: Duration,
}

impl Batch {
    pub(crate) fn is_overdue(&self, now: Instant) -> bool {
        now >= self.sent + MARGIN
    }
}

#[derive(Default)]
pub(crate) struct Shown {
    /// At most one for each open handle.
    pub in_flight: Vec<Batch>,
    expiry: Option<Instant>,
}

impl Shown {
    /// The `chosen` batches have been taken in by `now`.
    pub(crate) fn arrived(&mut self, chosen: impl Fn(&Batch) -> bool, now: Instant) {
        for batch in self.in_flight.extract_if(.., |batch| chosen(batch)) {
            self.expiry = self.expiry.max(Some(now + batch.lifetime + *TICKS));
        }
    }

    /// The threads whose replies have been on their way for the [`MARGIN`].
    pub(crate) fn overdue(&self, now: Instant) -> Vec<u32> {
        let overdue = self.in_flight.iter().filter(|batch| batch.is_overdue(now));
        overdue.map(|batch| batch.thread).collect()
    }

    /// How long the names of the batches that have arrived are still cached.
    pub(crate) fn left(&self, now: Instant) -> Duration {
        self.expiry.map_or(Duration::ZERO, |expiry| expiry.saturating_duration_since(now))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MS: Duration = Duration::from_millis(1);

    #[test]
    fn a_directory_that_changes_often_gets_no_lifetime() {
        assert_eq!(lifetime(50 * MS, 9000 * MS, false), Duration::ZERO);
        assert_eq!(lifetime(1000 * MS, 9000 * MS, false), 50 * MS);
        assert_eq!(lifetime(9000 * MS, 9000 * MS, false), LONGEST);
        assert_eq!(lifetime(9000 * MS, 9000 * MS, true), SHORTEST);
        assert_eq!(lifetime(9000 * MS, 20 * MS + *TICKS, false), 20 * MS);
    }

    #[test]
    fn a_lifetime_counts_from_when_the_reply_is_known_to_have_arrived() {
        let (sent, witness) = (Instant::now(), Name::new(&b"a"[..]).unwrap());
        let batch = |n| Batch {
            handle: FileHandle(n),
            thread: n as u32,
            witness: witness.clone(),
            sent,
            lifetime: LONGEST,
        };
        let mut shown = Shown { in_flight: vec![batch(1), batch(2)], expiry: None };
        let later = sent + 500 * MS;
        shown.arrived(|batch| batch.handle.0 == 1, later);
        assert_eq!((shown.in_flight.len(), shown.left(later)), (1, LONGEST + *TICKS));
        assert_eq!((shown.overdue(later), shown.overdue(sent + MARGIN)), (vec![], vec![2]));
    }
}
