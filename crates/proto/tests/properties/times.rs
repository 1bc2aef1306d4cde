//! Timestamps, also before 1970 and at the ends of their range.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use plait_proto::Timestamp;
use proptest::prelude::*;

const NANOS: u32 = 1_000_000_000;

fn times() -> impl Strategy<Value = Timestamp> {
    let seconds = prop_oneof![-2..2_i64, any::<i64>(), Just(i64::MIN), Just(i64::MAX - 1)];
    let nanos = prop_oneof![Just(0), Just(NANOS - 1), 0..NANOS];
    (seconds, nanos).prop_map(|(seconds, nanos)| Timestamp { seconds, nanos })
}

fn in_nanos(time: Timestamp) -> i128 {
    i128::from(time.seconds) * i128::from(NANOS) + i128::from(time.nanos)
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn system_time_keeps_the_value_and_the_order(a in times(), b in times()) {
        prop_assert_eq!(Timestamp::from(SystemTime::from(a)), a);
        prop_assert_eq!(a.cmp(&b), SystemTime::from(a).cmp(&b.into()));
    }

    #[test]
    fn after_moves_a_time_no_further_than_it_must(time in times(), floor in times()) {
        let moved = time.after(floor);
        prop_assert!(moved.nanos < NANOS);
        prop_assert_eq!(in_nanos(moved), in_nanos(time).max(in_nanos(floor) + 1));
    }

    #[test]
    fn a_peer_s_impossible_nanoseconds_stay_within_their_second(seconds: i64, nanos in NANOS..) {
        let wild = Timestamp { seconds, nanos };
        let last = Timestamp { seconds, nanos: NANOS - 1 };
        prop_assert_eq!(Timestamp::from(SystemTime::from(wild)), last);
        prop_assert!(seconds == i64::MAX || Timestamp::default().after(wild) > wild);
    }
}

#[test]
fn nanoseconds_count_forwards_before_1970() {
    let time = Timestamp::from(UNIX_EPOCH - Duration::from_nanos(1));
    assert_eq!(time, Timestamp { seconds: -1, nanos: NANOS - 1 });
}
