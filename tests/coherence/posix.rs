//! The rest of POSIX and Linux, across two mounts.

mod clocks;

use std::fs::{self, File, FileTimes, OpenOptions};
use std::io::ErrorKind;
use std::os::unix::fs::symlink;
use std::time::{Duration, SystemTime};

use plait_harness::{Cmd, NOBODY, eventually, require, require_root, require_tool};

use crate::{
    NARROW_STRIPES, cluster, deadline, has_linux, maps_without_page_cache, script, set_layout,
    source, start_with_mds_setting,
};

fn check(options: &str, name: &str) {
    script(&cluster().options(options).start(), name, &[]);
}

/// Every file counts as open on a crowd of nodes, so that an idle one stops watching its size.
fn check_in_a_crowd(name: &str, cases: &[&str]) {
    script(&start_with_mds_setting(cluster(), "exact_size_nodes = 1"), name, cases);
}

#[test]
fn permissions() {
    if require_root() {
        check("", "permissions");
    }
}

#[test]
fn permissions_with_page_cache() {
    if require_root() {
        check("page_cache", "permissions");
    }
}

#[test]
fn revocations() {
    if require_root() {
        check("", "revocations");
    }
}

#[test]
fn callers() {
    if require_root() {
        script(&cluster().mounts(3).start(), "callers", &[]);
    }
}

/// The kernel names no process to such a daemon, so it learns nothing from `/proc`.
#[test]
fn callers_of_a_daemon_in_another_pid_namespace() {
    if !(require_root() && require_tool("unshare")) {
        return;
    }
    let cluster = cluster().mounts(1).start();
    let (hidden, other) = (cluster.mount(1), cluster.mount(0));
    fs::create_dir(&hidden).unwrap();
    fs::write(other.join("mark"), "").unwrap();
    let daemon = Cmd::new("unshare").args(["--pid", "--kill-child"]).arg(cluster.binary());
    let daemon = daemon.args(["mount", "--foreground", "--config"]).arg(cluster.config());
    let daemon = daemon.arg(&hidden).timeout(deadline()).spawn();
    eventually("the mount", 60, || hidden.join("mark").exists());
    let run = |script: &str, cases: &[&str]| {
        let command = Cmd::new("python3").arg("-B").arg(source(script));
        command.args([&hidden, &other]).args(cases).timeout(deadline()).ok();
    };
    run("scripts/permissions.py", &[]);
    let cases =
        ["former-owner-changes-nothing", "groups-count-after-another-node-changes-the-mode"];
    run("scripts/callers.py", &cases);
    Cmd::new("umount").arg(&hidden).ok();
    daemon.wait().ok();
}

#[test]
fn running_programs() {
    check("", "running");
}

#[test]
fn metadata() {
    check("", "metadata");
}

#[test]
fn listings() {
    let skip = ["--skip", "stats-in-a-listing-stay-in-the-kernel"];
    let all = require(has_linux(6, 14), "Linux 6.14");
    script(&cluster().start(), "listings", if all { &[] } else { &skip });
}

#[test]
fn contents() {
    check("", "contents");
}

#[test]
fn contents_in_narrow_stripes() {
    let cluster = cluster().oss(4).start();
    set_layout(&cluster, &cluster.mount(0), NARROW_STRIPES);
    script(&cluster, "contents", &[]);
}

#[test]
fn contents_with_page_cache() {
    check("page_cache", "contents");
}

#[test]
fn sizes() {
    check("", "sizes");
}

#[test]
fn sizes_in_a_crowd() {
    check_in_a_crowd("sizes", &[]);
    check_in_a_crowd("locks", &["locks-count-from-the-real-end"]);
}

#[test]
fn sizes_without_a_request() {
    check("", "exact");
}

#[test]
fn overlapping_calls_in_a_crowd() {
    check_in_a_crowd("overlaps", &[]);
}

#[test]
fn overlapping_calls() {
    check("", "overlaps");
}

#[test]
fn overlapping_calls_with_page_cache() {
    check("page_cache", "overlaps");
}

#[test]
fn sizes_with_page_cache() {
    check("page_cache", "sizes");
}

#[test]
fn modes() {
    if require(maps_without_page_cache(), "Linux 6.6") {
        check("", "modes");
    }
}

#[test]
fn modes_with_page_cache() {
    check("page_cache", "modes");
}

#[test]
fn tails() {
    if require(maps_without_page_cache(), "Linux 6.6") {
        check("", "tails");
    }
}

#[test]
fn tails_in_a_crowd() {
    if require(maps_without_page_cache(), "Linux 6.6") {
        check_in_a_crowd("tails", &[]);
    }
}

#[test]
fn tails_with_page_cache() {
    check("page_cache", "tails");
}

#[test]
fn mapping() {
    if require(maps_without_page_cache(), "Linux 6.6") {
        check("", "mapping");
    }
}

#[test]
fn mapping_with_page_cache() {
    check("page_cache", "mapping");
}

#[test]
fn locks() {
    // With more threads a late release overtakes the next lock more often.
    check("threads=8", "locks");
}

#[test]
fn limits() {
    check("", "limits");
}

#[test]
fn read_only_mount_follows_and_changes_nothing() {
    let mut cluster = cluster().mounts(1).start();
    cluster.replan(|plan| plan.mounts(2).options("ro"));
    cluster.up();
    let (writable, file) = (cluster.mount(0).join("f"), cluster.mount(1).join("f"));
    for text in ["first", "second"] {
        fs::write(&writable, text).unwrap();
        assert_eq!(fs::read_to_string(&file).unwrap(), text);
    }
    let long_ago = SystemTime::UNIX_EPOCH + Duration::from_secs(1000);
    let times = FileTimes::new().set_accessed(long_ago);
    File::open(&writable).unwrap().set_times(times).unwrap();
    let other = cluster.mount(1).join("g");
    for attempt in [
        OpenOptions::new().write(true).open(&file).map(drop),
        File::open(&file).unwrap().set_times(times),
        fs::write(&other, ""),
        fs::create_dir(&other),
        symlink("f", &other),
        fs::rename(&file, &other),
        fs::remove_file(&file),
    ] {
        assert_eq!(attempt.unwrap_err().kind(), ErrorKind::ReadOnlyFilesystem);
    }
    // The kernel lets an ioctl through, so the mount has to refuse it.
    cluster.plait(["setstripe", "-c", "1"]).arg(cluster.mount(1)).fails();
    assert_eq!(fs::read(&file).unwrap(), b"second");
    // Whatever the mount still had to report, it has by the time it stops.
    cluster.down();
    cluster.up();
    assert_eq!(fs::metadata(&writable).unwrap().accessed().unwrap(), long_ago);
}

#[test]
fn setuid_and_devices_work_only_if_asked_for() {
    if !require_root() {
        return;
    }
    let mut cluster = cluster().mounts(1).start();
    cluster.replan(|plan| plan.mounts(2).options("suid,dev"));
    cluster.up();
    let make = "cp /usr/bin/id id; chown 1 id; chmod 4755 id; mknod null c 1 3";
    Cmd::shell(make).dir(cluster.mount(0)).ok();
    let user = |mount| Cmd::new(cluster.mount(mount).join("id")).arg("-u").user(NOBODY).ok();
    assert_eq!([user(0), user(1)], ["65534\n", "1\n"]);
    let open = |mount| File::open(cluster.mount(mount).join("null"));
    assert_eq!(open(0).unwrap_err().kind(), ErrorKind::PermissionDenied);
    open(1).unwrap();
}
