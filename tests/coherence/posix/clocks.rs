//! A wrong clock leaves no mark on the times that a file gets afterwards.

use std::fs::{self, File, Metadata, OpenOptions};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use plait_harness::{Cluster, Cmd, eventually, require_tool};
use rustix::process::Signal;

use crate::{cluster, source};

const YEAR: i64 = 365 * 24 * 3600;
/// The MDS keeps the first file's data, and the second has objects.
const FILES: [(&str, usize); 2] = [("small", 100), ("large", 200_000)];

/// Starts `daemon` again, with a clock that is `seconds` ahead.
fn restart(cluster: &Cluster, daemon: &str, seconds: i64) {
    let library = cluster.scratch().join("skew.so");
    if !library.exists() {
        let compile = Cmd::new("cc").args(["-shared", "-fPIC", "-o"]).arg(&library);
        compile.arg(source("posix/skew.c")).arg("-ldl").ok();
    }
    cluster.kill(daemon, Signal::TERM);
    cluster.up_command().env("LD_PRELOAD", library).env("SKEW_SECONDS", seconds.to_string()).ok();
}

fn is_recent(seconds: i64) -> bool {
    let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    now.abs_diff(seconds as u64) < 600
}

fn open(path: &Path) -> File {
    OpenOptions::new().read(true).write(true).open(path).unwrap()
}

#[track_caller]
fn assert_changed_now(path: &Path, before: &Metadata) {
    let found = fs::metadata(path).unwrap();
    assert!(is_recent(found.mtime()) && is_recent(found.ctime()), "{path:?}: {found:?}");
    assert_ne!(found.modified().unwrap(), before.modified().unwrap(), "{path:?}");
}

/// Writes and reads each file through `mount`, alone and while the other mount has it open.
fn use_files(cluster: &Cluster, mount: usize, mut check: impl FnMut(&Path, &Metadata)) {
    for (name, _) in FILES {
        let [here, there] = [mount, 1 - mount].map(|mount| cluster.mount(mount).join(name));
        for sharers in [vec![open(&there)], Vec::new()] {
            let before = fs::metadata(&there).unwrap();
            open(&here).write_all_at(b"x", 0).unwrap();
            check(&there, &before);
            drop(sharers);
        }
        fs::read(here).unwrap();
    }
}

fn assert_times_are_right(cluster: &Cluster, mount: usize) {
    use_files(cluster, mount, assert_changed_now);
    for (name, _) in FILES {
        let path = cluster.mount(1 - mount).join(name);
        eventually("the atime follows the mtime", 30, || {
            let found = fs::metadata(&path).unwrap();
            is_recent(found.atime()) && found.accessed().unwrap() > found.modified().unwrap()
        });
    }
}

fn with_files(test: impl Fn(&Cluster, i64)) {
    if !require_tool("cc") {
        return;
    }
    let cluster = cluster().oss(1).start();
    for (name, bytes) in FILES {
        fs::write(cluster.mount(0).join(name), vec![0; bytes]).unwrap();
    }
    [YEAR, -YEAR].into_iter().for_each(|skew| test(&cluster, skew));
}

#[test]
fn a_client_s_wrong_clock_has_no_effect() {
    with_files(|cluster, skew| {
        restart(cluster, "mnt1", skew);
        assert_times_are_right(cluster, 1);
        assert_times_are_right(cluster, 0);
    });
}

#[test]
fn an_object_server_s_wrong_clock_has_no_effect() {
    with_files(|cluster, skew| {
        restart(cluster, "oss0", skew);
        assert_times_are_right(cluster, 0);
    });
}

#[test]
fn times_are_right_again_once_the_mds_s_clock_is() {
    with_files(|cluster, skew| {
        restart(cluster, "mds", skew);
        for (name, _) in FILES {
            Cmd::new("touch").arg(cluster.mount(0).join(name)).ok();
        }
        use_files(cluster, 0, |_, _| ());
        restart(cluster, "mds", 0);
        assert_times_are_right(cluster, 1);
    });
}
