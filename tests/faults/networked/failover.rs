//! A standby takes over at another address while both mounts work, and later hands back.

use plait_disk::{CacheId, Mark};
use plait_harness::Signal;

use super::site::{DEFAULT_TERM, Site};
use crate::load::Load;
use crate::sessions;
use crate::user::User;

#[derive(Clone, Copy)]
enum End {
    Killed,
    Silent,
    /// Silent, and the standby cannot tell that it has the same page cache.
    PowerCut,
    Stopped,
}

/// Makes a server's directory look as if another machine were serving it.
fn move_to_another_machine(site: &Site, node: &str) {
    let mark = Mark::Serving(CacheId { boot: Some([7; 16]), mount: None });
    let file = site.dir().join(node.trim_end_matches('b')).join("plait-state");
    assert!(file.exists());
    std::fs::write(file, mark.encode()).unwrap();
}

fn end_server(site: &Site, node: &str, end: End) {
    if matches!(end, End::PowerCut | End::Stopped) {
        move_to_another_machine(site, node);
    }
    match end {
        End::Killed => site.kill(node, Signal::KILL),
        End::Silent | End::PowerCut => site.kill_silently(node),
        End::Stopped => site.kill(node, Signal::TERM),
    }
}

/// Ends the servers on one side of these pairs of nodes, then those on the other, and so on.
fn take_turns(pairs: &[[&str; 2]], ends: &[End]) {
    let Some(site) = Site::start(DEFAULT_TERM, "") else { return };
    let before = sessions(&site);
    let load = Load::start(&site);
    for (turn, end) in ends.iter().enumerate() {
        let sides = || pairs.iter().map(|pair| (pair[turn % 2], pair[1 - turn % 2]));
        for (_, next) in sides() {
            site.server(next).arg("--standby").ok();
        }
        load.await_progress();
        for (last, next) in sides() {
            assert!(!site.is_listening(next));
            end_server(&site, last, *end);
        }
        load.await_progress();
        for (_, next) in sides() {
            assert!(site.is_listening(next) && (next.starts_with("mds") || site.serves(next, 0)));
        }
        site.network.heal();
    }
    load.finish().check();
    assert_eq!(sessions(&site), before);
    site.fsck();
}

const MDS: [&str; 2] = ["mds", "mdsb"];
const OSS: [&str; 2] = ["oss0", "oss0b"];

#[test]
fn of_the_mds() {
    take_turns(&[MDS], &[End::Silent, End::PowerCut, End::Killed, End::Stopped]);
}

#[test]
fn of_an_object_server() {
    take_turns(&[OSS], &[End::Silent, End::Killed, End::Stopped]);
}

#[test]
fn of_both_at_once() {
    take_turns(&[MDS, OSS], &[End::Silent, End::Killed]);
}

#[test]
fn of_an_object_server_after_a_power_cut_fails_the_fsync_of_what_was_not_synced() {
    let Some(site) = Site::start(DEFAULT_TERM, "") else { return };
    let [writer, other] = [0, 1].map(|mount| User::on(&site, mount));
    writer.does("open synced; write synced s 500000; fsync synced; close synced");
    writer.does("open unsynced O_DIRECT; write unsynced u 500000");
    site.server("oss0b").arg("--standby").ok();
    end_server(&site, "oss0", End::PowerCut);

    assert_eq!(writer.ask("fsync unsynced"), "EIO");
    assert_eq!(other.content("synced"), "s*500000");
    writer.does("open new; write new n 500000; fsync new; close new");
    assert_eq!(other.content("new"), "n*500000");
    let report = site.plait_on(None, "fsck").output();
    assert!(report.status.code() == Some(4) && report.stdout.contains("/unsynced"), "{report}");
}
