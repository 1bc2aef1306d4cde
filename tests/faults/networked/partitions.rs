//! Partitions, resets and loss while both mounts work. Nothing is restarted or mounted again.

use std::thread::sleep;
use std::time::Duration;

use plait_harness::setting;

use super::site::{DEFAULT_TERM, SHORT_TERM, Site};
use crate::load::Load;
use crate::sessions;

/// Enough for a client to look for another MDS.
const SHORT_OUTAGE: Duration = Duration::from_millis(2500);

/// Past the term. At 20 s, it is also past the time after which a silent connection is closed.
fn long_outage() -> Duration {
    Duration::from_secs(setting("PLAIT_TEST_OUTAGE_SECONDS", SHORT_TERM.as_secs() + 2))
}

/// Both ways, and then each way alone.
fn cuts<'a>(a: &'a str, b: &'a str) -> [Vec<(&'a str, &'a str)>; 3] {
    [vec![(a, b), (b, a)], vec![(a, b)], vec![(b, a)]]
}

fn partition(site: &Site, cut: &[(&str, &str)], outage: Duration) {
    println!("blocking {cut:?} for {outage:?}");
    cut.iter().for_each(|(from, to)| site.network.block(from, to));
    sleep(outage);
    assert!(site.network.hits() > 0);
    site.network.heal();
}

/// Runs `faults` under load. Nobody may be evicted, or see an error.
fn unnoticed(term: Duration, faults: impl FnOnce(&Site, &Load)) {
    let Some(site) = Site::start(term, "") else { return };
    let before = sessions(&site);
    let load = Load::start(&site);
    faults(&site, &load);
    load.finish().check();
    assert_eq!(sessions(&site), before);
    site.fsck();
}

fn unnoticed_partitions(a: &str, b: &str, term: Duration, outage: Duration) {
    unnoticed(term, |site, load| {
        for cut in cuts(a, b) {
            partition(site, &cut, outage);
            load.await_progress();
        }
    });
}

/// The first mount loses `server` for so long that it may be evicted. The other sees no error.
fn costly_partitions(server: &str) -> Option<usize> {
    let site = Site::start(SHORT_TERM, "")?;
    let mut evictions = 0;
    for cut in cuts("mnt0", server) {
        // Starting it shows that the mount has come back.
        let mut load = Load::start(&site);
        let before = sessions(&site);
        load.expose(0);
        partition(&site, &cut, long_outage());
        load.await_progress();
        load.finish().check();
        let after = sessions(&site);
        assert_eq!(after[1], before[1]);
        evictions += usize::from(after[0] != before[0]);
    }
    Load::start(&site).finish().check();
    site.fsck();
    Some(evictions)
}

#[test]
fn long_between_a_client_and_the_mds() {
    assert!(matches!(costly_partitions("mds"), None | Some(3)));
}

#[test]
fn long_between_a_client_and_an_object_server() {
    costly_partitions("oss0");
}

#[test]
fn long_between_the_servers() {
    unnoticed_partitions("oss0", "mds", SHORT_TERM, long_outage());
}

#[test]
fn short_between_a_client_and_the_mds() {
    unnoticed_partitions("mnt0", "mds", DEFAULT_TERM, SHORT_OUTAGE);
}

#[test]
fn short_between_a_client_and_an_object_server() {
    unnoticed_partitions("mnt0", "oss0", DEFAULT_TERM, SHORT_OUTAGE);
}

/// The work must go on while one packet in `odds` meets `fate`, on every link.
fn at_random(odds: u32, fate: &str) {
    unnoticed(DEFAULT_TERM, |site, load| {
        site.network.rule(&format!("meta l4proto tcp numgen random mod {odds} == 0"), fate);
        while site.network.hits() < setting("PLAIT_TEST_BAD_PACKETS", 100) {
            load.await_progress();
        }
        site.network.heal();
    });
}

#[test]
fn resets() {
    at_random(200, "reject with tcp reset");
}

#[test]
fn loss() {
    at_random(50, "drop");
}
