//! What `--standby` waits for, and that two servers never serve one store.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use plait_harness::{Cmd, Signal, eventually};

use super::site::{DEFAULT_TERM, Site};
use crate::user::User;

/// Many times the pause between a standby's looks.
const WHILE: Duration = Duration::from_secs(1);

#[track_caller]
fn await_log(site: &Site, node: &str, text: &str) {
    eventually(&format!("{node} logs {text:?}"), 60, || site.log(node).contains(text));
}

/// The name, size and times of everything in a server's directory.
fn listing(site: &Site, dir: &str) -> String {
    Cmd::new("find").arg(site.dir().join(dir)).args(["-printf", "%p %s %T@ %C@\n"]).ok()
}

#[test]
fn it_leaves_a_live_or_frozen_server_alone() {
    let Some(site) = Site::start(DEFAULT_TERM, "") else { return };
    let (servers, spares) = (["mds", "oss0"], ["mdsb", "oss0b"]);
    let user = User::on(&site, 0);
    user.does("open f; write f a 500000; fsync f");
    for node in spares {
        assert!(site.server(node).fails().contains("another server is using it"));
        site.server(node).arg("--standby").ok();
        await_log(&site, node, "standing by");
    }
    user.does("write f b 500000; fsync f");

    servers.iter().for_each(|node| site.kill(node, Signal::STOP));
    let before = servers.map(|dir| listing(&site, dir));
    // Longer than it takes the others to give up on a silent server.
    sleep(4 * WHILE);
    assert_eq!(servers.map(|dir| listing(&site, dir)), before);
    assert!(!spares.iter().any(|node| site.is_listening(node)));
    servers.iter().for_each(|node| site.kill(node, Signal::CONT));

    user.does("write f c 500000; close f");
    assert_eq!(User::on(&site, 1).content("f"), "c*500000");
    eventually("the first server has the target", 60, || site.serves("oss0", 0));
    for node in spares {
        site.kill(node, Signal::TERM);
        assert!(!site.log(node).contains("taking over"));
        assert!(!site.dir().join(format!("run/{node}.pid")).exists(), "a clean stop removes it");
    }
}

#[test]
fn it_waits_for_its_disks_and_for_the_mds() {
    let Some(site) = Site::prepare(DEFAULT_TERM) else { return };
    let path = |name: &str| site.dir().join(name);
    // One mount point is empty, and the other is not there yet.
    fs::create_dir(path("disk0")).unwrap();
    site.daemon("oss0b", "oss disk0 disk1 --standby --daemon").ok();
    site.daemon("mdsb", "mds disk2 --standby --daemon").ok();
    await_log(&site, "oss0b", "disk0: it is not mounted");
    assert_eq!(fs::read_dir(path("disk0")).unwrap().count(), 0);

    fs::rename(path("oss0"), path("disk0")).unwrap();
    await_log(&site, "oss0b", "disk1: it is not mounted");
    assert!(!path("disk1").exists());
    fs::File::open(path("disk0")).unwrap().try_lock_shared().expect("it holds no disk meanwhile");

    fs::rename(path("oss1"), path("disk1")).unwrap();
    await_log(&site, "oss0b", "taking over");
    // Past the config's `mds_patience`, and a whole attempt to connect.
    sleep(3 * WHILE);
    fs::rename(path("mds"), path("disk2")).unwrap();
    await_log(&site, "oss0b", "is ready");
    assert!(site.serves("oss0b", 0) && site.serves("oss0b", 1));
}

#[test]
fn of_two_that_list_the_targets_in_opposite_orders_one_takes_them_all() {
    let Some(site) = Site::prepare(DEFAULT_TERM) else { return };
    site.server("mds").ok();
    let nodes = ["oss0", "oss0b", "oss1"];
    let stand_by = |node: &str, n: usize| {
        let targets = ["oss0 oss1", "oss1 oss0"][n % 2];
        site.daemon(node, &format!("oss {targets} --standby --daemon")).ok();
    };
    nodes.iter().enumerate().for_each(|(n, node)| stand_by(node, n));
    for round in 0..5 {
        let mut winner = None;
        eventually("one has both targets", 60, || {
            winner = nodes.into_iter().find(|node| site.is_listening(node));
            winner.is_some_and(|node| site.serves(node, 0) && site.serves(node, 1))
        });
        assert_eq!(nodes.iter().filter(|node| site.is_listening(node)).count(), 1);
        assert!(nodes.iter().all(|node| site.try_pid(node).is_some()), "the others wait on");
        site.kill(winner.unwrap(), Signal::KILL);
        stand_by(winner.unwrap(), round);
    }
}

#[test]
fn a_copy_of_a_target_does_not_displace_its_server() {
    let Some(site) = Site::start(DEFAULT_TERM, "") else { return };
    let user = User::on(&site, 0);
    user.does("open f; write f a 500000; fsync f");
    for copy in ["copy0", "copy1"] {
        Cmd::new("cp").args(["-a", "oss0", copy]).dir(site.dir()).ok();
    }
    user.does("write f b 500000; close f");
    // A standby gives up too: if it waited on, the server's next restart would let it in.
    let rivals = [("oss0b", "oss copy0"), ("mdsb", "oss copy1 --standby")];
    let running = rivals.map(|(node, line)| site.daemon(node, line).spawn());
    for (rival, (node, _)) in running.into_iter().zip(rivals) {
        assert_eq!(rival.wait().status.code(), Some(1));
        assert!(site.log(node).contains("the MDS refused this server's targets"));
    }
    assert!(site.serves("oss0", 0));
    assert_eq!(User::on(&site, 1).content("f"), "b*500000");
}
