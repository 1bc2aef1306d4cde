//! File times, to the nanosecond.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

const NANOS_PER_SECOND: u32 = 1_000_000_000;
/// No right clock is further ahead of another than this. Clients keep much closer to the MDS.
const MAX_CLOCK_LEAD: Duration = Duration::from_secs(5);

/// A time since 1970, or before it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Timestamp {
    pub seconds: i64,
    pub nanos: u32,
}

impl Timestamp {
    pub const MIN: Self = Self { seconds: i64::MIN, nanos: 0 };
    pub const MAX: Self = Self { seconds: i64::MAX, nanos: NANOS_PER_SECOND - 1 };

    /// This time, unless a slow clock puts it at or before `floor`; then just after `floor`.
    pub fn after(self, floor: Self) -> Self {
        let next = match floor.nanos.saturating_add(1) {
            nanos @ ..NANOS_PER_SECOND => Self { nanos, ..floor },
            _ => Self { seconds: floor.seconds.saturating_add(1), nanos: 0 },
        };
        self.max(next)
    }

    /// Whether a right clock can have shown this time by `now`.
    pub fn is_credible(self, now: Self) -> bool {
        self <= now.plus(MAX_CLOCK_LEAD)
    }

    /// This time, or 1970 if it is not credible. Times that only move forwards would otherwise
    /// stay wherever a wrong clock once put them.
    pub fn credible(self, now: Self) -> Self {
        if self.is_credible(now) { self } else { Self::default() }
    }

    /// To the second below.
    pub fn plus(self, span: Duration) -> Self {
        Self { seconds: self.seconds.saturating_add_unsigned(span.as_secs()), ..self }
    }

    pub fn minus(self, span: Duration) -> Self {
        let borrow = span.subsec_nanos() > self.nanos;
        let seconds = self.seconds.saturating_sub_unsigned(span.as_secs());
        let nanos = self.nanos + if borrow { NANOS_PER_SECOND } else { 0 } - span.subsec_nanos();
        Self { seconds: seconds.saturating_sub(borrow.into()), nanos }
    }
}

impl From<SystemTime> for Timestamp {
    fn from(time: SystemTime) -> Self {
        let nanos = match time.duration_since(UNIX_EPOCH) {
            Ok(since) => since.as_nanos() as i128,
            Err(before) => -(before.duration().as_nanos() as i128),
        };
        let unit = i128::from(NANOS_PER_SECOND);
        Self { seconds: nanos.div_euclid(unit) as i64, nanos: nanos.rem_euclid(unit) as u32 }
    }
}

impl From<Timestamp> for SystemTime {
    fn from(time: Timestamp) -> Self {
        let seconds = Duration::from_secs(time.seconds.unsigned_abs());
        let nanos = Duration::from_nanos(time.nanos.min(NANOS_PER_SECOND - 1).into());
        match time.seconds {
            0.. => UNIX_EPOCH.checked_add(seconds),
            _ => UNIX_EPOCH.checked_sub(seconds),
        }
        .and_then(|whole| whole.checked_add(nanos))
        .unwrap_or(UNIX_EPOCH)
    }
}
