//! The time that a client gives to its reads and writes: its own, unless the MDS's clock disagrees.

use std::sync::atomic::AtomicI64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, SystemTime};

use plait_host::Instant;
use plait_proto::Timestamp;

/// A clock that is this close to the MDS's is used as it is, so that a file's times agree to the
/// nanosecond with what programs on the node measure.
const TOLERANCE: Duration = Duration::from_secs(1);

/// Bounds on the MDS's time, kept against the monotonic clock so that setting the wall clock
/// between two heartbeats does not move them.
pub(crate) struct Clock {
    started: Instant,
    /// The MDS's time at `started`, at least and at most, in nanoseconds since 1970.
    earliest: AtomicI64,
    latest: AtomicI64,
}

impl Default for Clock {
    fn default() -> Self {
        Self { started: Instant::now(), earliest: i64::MIN.into(), latest: i64::MAX.into() }
    }
}

fn nanos(span: Duration) -> i64 {
    i64::try_from(span.as_nanos()).unwrap_or(i64::MAX)
}

fn since_1970(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).map_or(0, nanos)
}

impl Clock {
    /// The MDS's clock showed `time` at some moment since `sent`.
    pub(crate) fn compare(&self, time: Timestamp, sent: Instant) {
        let at_start = |moment: Instant| since_1970(time.into()) - nanos(moment - self.started);
        self.earliest.store(at_start(Instant::now()), Relaxed);
        self.latest.store(at_start(sent), Relaxed);
    }

    pub(crate) fn now(&self) -> Timestamp {
        let (own, elapsed) = (plait_host::wall_clock(), nanos(self.started.elapsed()));
        let [earliest, latest] =
            [&self.earliest, &self.latest].map(|bound| bound.load(Relaxed).saturating_add(elapsed));
        let slack = nanos(TOLERANCE);
        let agreed = earliest.saturating_sub(slack)..=latest.saturating_add(slack);
        if agreed.contains(&since_1970(own)) {
            return own.into();
        }
        (SystemTime::UNIX_EPOCH + Duration::from_nanos(earliest.try_into().unwrap_or(0))).into()
    }
}
