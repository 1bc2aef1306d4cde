//! How far each server's clock is from this node's.

use plait_proto::Timestamp;

use crate::doctor::finding::{Check, Finding, Level};
use crate::doctor::gather::servers::{Path, Reading, Servers};
use crate::output::shown;

const CLOCK: Check = Check("clock");

/// Far more than NTP leaves, and enough to confuse `make`.
const MAX_SKEW_SECONDS: f64 = 1.0;

/// How far the server is ahead in seconds, and by how much that may be wrong.
fn skew(Reading { asked, round_trip, answer }: Reading) -> (f64, f64) {
    let seconds = |time: Timestamp| time.seconds as f64 + f64::from(time.nanos) / 1e9;
    let one_way = round_trip.as_secs_f64() / 2.0;
    (seconds(answer) - seconds(asked) - one_way, one_way)
}

pub(super) fn all(servers: &Servers) -> Vec<Finding> {
    let Servers::Tried { mds, oss } = servers else { return Vec::new() };
    let read = |path: &Path| Some((shown(&path.address), path.outcome.as_ref().ok()?.clock));
    let mds = mds.iter().find_map(|(path, _)| read(path));
    let oss = oss.iter().filter_map(|server| server.rails.iter().find_map(read));
    compare(mds.into_iter().chain(oss))
}

/// One finding for each clock that is wrong, and one for all the others.
fn compare(clocks: impl Iterator<Item = (String, Reading)>) -> Vec<Finding> {
    let (mut findings, mut close) = (Vec::new(), Vec::new());
    for (server, reading) in clocks {
        match skew(reading) {
            (ahead, doubt) if ahead.abs() - doubt > MAX_SKEW_SECONDS => {
                let side = if ahead > 0.0 { "ahead of" } else { "behind" };
                findings.push(CLOCK.found(
                    Level::Warning,
                    format!("the server at {server} is {:.1} s {side} this node", ahead.abs()),
                    "files get their times from both, so run chrony or another NTP client on each",
                ));
            }
            (ahead, doubt) => close.push(ahead.abs() + doubt),
        }
    }
    if let Some(most) = close.iter().copied().reduce(f64::max) {
        let (millis, count) = ((most * 1e3).ceil(), close.len());
        findings.push(CLOCK.ok(format!("servers within {millis} ms of this node: {count}")));
    }
    findings
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::super::expect;
    use super::*;

    fn judge(answer: i64, round_trip_millis: u64) -> Finding {
        let [asked, answer] = [1000, answer].map(|seconds| Timestamp { seconds, nanos: 0 });
        let round_trip = Duration::from_millis(round_trip_millis);
        compare([("a".into(), Reading { asked, round_trip, answer })].into_iter()).remove(0)
    }

    #[test]
    fn only_what_the_round_trip_cannot_explain_is_skew() {
        expect(&judge(1003, 0), Level::Warning, "3.0 s ahead of");
        expect(&judge(998, 0), Level::Warning, "2.0 s behind");
        expect(&judge(1003, 3000), Level::Ok, "within 3000 ms");
        expect(&judge(1000, 2), Level::Ok, "within 2 ms");
        expect(&judge(i64::MIN, 0), Level::Warning, "behind");
    }
}
