//! `keygen`, `format`, `mds` and `oss`, by hand.

use std::fs;

use plait_harness::{Signal, eventually, is_running, scratch};

use crate::{Leftovers, assert_has, cluster, plait, refused, script};

#[test]
fn keys_are_private_and_never_overwritten() {
    let dir = scratch();
    let keys = dir.path().join("keys");
    let keygen = r#"umask 0; "$1" keygen "$2" >/dev/null; stat -c %a "$2"/{admin,client}.key"#;
    let keygen = plait_harness::Cmd::shell(keygen).arg(plait_harness::binary(crate::BUILT));
    assert_eq!(keygen.arg(&keys).ok(), "600\n600\n");
    let read = || ["admin.key", "client.key"].map(|name| fs::read(keys.join(name)).unwrap());
    let before = read();
    refused(plait(["keygen"]).arg(&keys), &["never overwritten"]);
    fs::remove_file(keys.join("client.key")).unwrap();
    plait(["keygen"]).arg(&keys).ok();
    assert_eq!(read(), before);
}

#[test]
fn one_more_oss_joins_a_cluster_from_up() {
    let cluster = cluster().start();
    let _leftovers = Leftovers(cluster.scratch());
    let join = r#"cd "$SCRATCH"; plait format oss a b --index 7
                  plait oss a b --daemon --pid-file "$SCRATCH/oss.pid""#;
    script(&cluster, join).ok();
    let status = cluster.status();
    assert_eq!(status["servers"][2]["targets"], serde_json::json!([7, 8]));
    let write = r#"plait setstripe -o 7-8 mnt0/f; head -c 4M /dev/urandom >mnt0/f
                   for target in a b; do test "$(du -sk "$SCRATCH/$target" | cut -f1)" -ge 2048; done"#;
    script(&cluster, write).ok();
    assert_has(&fs::read_to_string(cluster.dir().join("log/oss.log")).unwrap(), &["is ready"]);

    let pid = script(&cluster, r#"cat "$SCRATCH/oss.pid"; kill "$(<"$SCRATCH/oss.pid")""#).ok();
    eventually("the server stops", 60, || !is_running(pid.trim().parse().unwrap()));
    assert!(!cluster.scratch().join("oss.pid").exists());
}

#[test]
fn a_signal_stops_every_daemon_cleanly() {
    let cluster = cluster().oss(1).start();
    cluster.down();
    for (round, signal) in [Signal::TERM, Signal::INT].into_iter().enumerate() {
        let start = |line: &str, ready: &str| {
            let daemon = script(&cluster, &format!("ulimit -Sn 100; exec plait {line}")).spawn();
            eventually(ready, 60, || daemon.stderr().contains(ready) || daemon.has_ended());
            let limits = fs::read_to_string(format!("/proc/{}/limits", daemon.pid())).unwrap();
            let files = limits.lines().find(|line| line.starts_with("Max open files")).unwrap();
            let words: Vec<_> = files.split_whitespace().collect();
            assert_eq!(words[3], words[4], "the soft limit was not raised");
            daemon
        };
        let mds = start("mds", "is ready");
        let oss = start("oss oss0", "is ready");
        let mount = start("mount --foreground mnt0", "mounted on");
        script(&cluster, &format!("head -c 1M /dev/zero >mnt0/{round}; cmp mnt0/0 mnt0/{round}"))
            .ok();
        for daemon in [mount, oss, mds] {
            daemon.signal(signal);
            daemon.wait().ok();
        }
        assert!(plait_harness::mounts_under(cluster.dir()).is_empty());
    }

    let waiting = script(&cluster, "exec plait oss oss0 --mds-patience 1h").spawn();
    eventually("the start", 60, || waiting.stderr().contains("starts as process"));
    waiting.signal(Signal::TERM);
    waiting.wait().ok();
}

#[test]
fn the_log_level_comes_from_the_environment() {
    let cluster = cluster().oss(1).env("PLAIT_LOG", "error").start();
    assert!(cluster.logs().iter().all(|(_, log)| log.is_empty()), "{:?}", cluster.logs());
    refused(cluster.plait(["status"]).env("PLAIT_LOG", "loud"), &["PLAIT_LOG", "debug"]);
}

#[test]
fn every_command_has_help_with_an_example() {
    let help = plait(["--help"]).ok();
    let listed = help.split("Commands:\n").nth(1).unwrap().lines().take_while(|l| !l.is_empty());
    let names = listed.filter_map(|line| line.strip_prefix("  ")?.split(' ').next());
    let names: Vec<_> = names.filter(|name| !["", "help"].contains(name)).collect();
    assert!(names.len() >= 12, "{names:?}");
    let manual = fs::read_to_string(plait_harness::repository().join("docs/commands.md")).unwrap();
    for name in names.into_iter().chain(["format mds", "format oss"]) {
        let help = plait(name.split(' ')).arg("--help").ok();
        assert_has(help.split("\nExample").nth(1).expect(name), &[&format!("plait {name} ")]);
        assert_has(&manual, &[&format!("\nplait {name} ")]);
    }
    assert_eq!(plait(["frobnicate"]).output().status.code(), Some(2));
}

#[test]
fn every_daemon_opens_its_log_again_on_a_hangup() {
    let cluster = cluster().oss(1).start();
    for name in ["mds", "oss0", "mnt0"] {
        let (log, pid) = (cluster.dir().join(format!("log/{name}.log")), cluster.pid(name));
        for signal in ["HUP", "USR1"] {
            script(&cluster, &format!("mv log/{name}.log $SCRATCH; kill -{signal} {pid}")).ok();
            let is_new = || fs::read_to_string(&log).is_ok_and(|text| text.contains("reopened"));
            eventually("the new log, or the end", 60, || is_new() || !is_running(pid));
            assert!(is_running(pid), "{name} has ended");
        }
    }
    script(&cluster, "head -c 1M /dev/zero >mnt0/f").ok();
}
