//! The objects of removed files are destroyed once, and only where they can be.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use plait_harness::{Signal, eventually};

use crate::{KIB, MIB, cluster, laid_out, metric, noise, objects, up_with_metrics};

const DESTROYS: &str = r#"plait_oss_requests_total{op="destroy"}"#;

#[test]
fn garbage_on_an_absent_server_costs_the_others_nothing() {
    let cluster = cluster().prepare();
    let oss1 = up_with_metrics(&cluster)["oss1"].take();
    let [path, _] = laid_out(&cluster, "file", "-c 2 -S 1M");
    fs::write(&path, noise(2 * MIB)).unwrap();
    cluster.settle();
    cluster.kill("oss0", Signal::KILL);
    fs::remove_file(path).unwrap();
    eventually("the healthy target is emptied", 30, || metric(&oss1, DESTROYS) > 0);
    assert!(objects(&cluster, 1).is_empty());
    // Long enough for several of the collector's retries.
    sleep(Duration::from_secs(5));

    cluster.up();
    eventually("the other catches up", 30, || objects(&cluster, 0).is_empty());
    assert_eq!(metric(&oss1, DESTROYS), 1);
}

#[test]
fn garbage_from_before_a_restart_is_destroyed() {
    let cluster = cluster().start();
    let [path, _] = laid_out(&cluster, "file", "-c 2 -S 1M");
    fs::write(&path, noise(2 * MIB)).unwrap();
    cluster.kill("oss0", Signal::KILL);
    fs::remove_file(path).unwrap();
    eventually("the healthy target is emptied", 30, || objects(&cluster, 1).is_empty());
    cluster.kill("mds", Signal::KILL);
    cluster.up();
    eventually("the other catches up", 30, || objects(&cluster, 0).is_empty());
}

#[test]
fn targets_that_a_file_never_reached_are_not_asked() {
    let cluster = cluster().prepare();
    let servers = up_with_metrics(&cluster);
    let [wide, _] = laid_out(&cluster, "wide", "-o 0,1 -S 1M");
    let [growing, _] = laid_out(&cluster, "growing", "-E 1M -o 0 -E eof -o 0,1");
    fs::write(&wide, noise(100 * KIB)).unwrap();
    cluster.settle();
    fs::write(&growing, noise(100 * KIB)).unwrap();
    [wide, growing].iter().for_each(|path| fs::remove_file(path).unwrap());
    eventually("the objects are destroyed", 30, || objects(&cluster, 0).is_empty());
    assert_eq!(metric(&servers["oss1"], DESTROYS), 0);
}
