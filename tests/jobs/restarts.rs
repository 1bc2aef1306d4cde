//! Daemons that are killed, and brought back by `plait up`.
//!
//! Files that stay open through a kill are held by other processes. Starting `plait up` closes
//! this one's descriptors in the child, and such a close could wait for the very server to start.

use std::fs::{self, File, TryLockError};
use std::io::{ErrorKind, Write};

use plait_harness::{Cluster, Cmd, Running, Signal, eventually, repository, require_tool};

use crate::{MIB, cluster, noise, setstripe};

/// Starts a role of `workload.py` on a mount. It runs until [`finish`].
fn start(cluster: &Cluster, role: &str, mount: usize) -> Running {
    let script = Cmd::new("python3").arg(repository().join("tests/jobs/workload.py"));
    let script = script.args([role, &mount.to_string()]).arg(cluster.mount(mount));
    script.arg(cluster.scratch().join("finish")).spawn()
}

/// The number of rounds that it has completed.
fn rounds(worker: &Running) -> usize {
    assert!(!worker.has_ended(), "a worker failed: {}", worker.stderr());
    worker.stdout().len()
}

fn finish<const N: usize>(cluster: &Cluster, workers: [Running; N]) -> [usize; N] {
    fs::write(cluster.scratch().join("finish"), "").unwrap();
    workers.map(|worker| worker.wait().ok().len())
}

fn await_progress(workers: &[Running]) {
    for (worker, before) in workers.iter().zip(Vec::from_iter(workers.iter().map(rounds))) {
        eventually("a worker goes on", 60, || rounds(worker) >= before + 3);
    }
}

/// Kills each group of servers in turn, while both mounts are busy.
fn work_through_kills(groups: &[&[&str]]) {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    setstripe(&cluster, "-c -1 -S 64K", &cluster.mount(0));
    let roles = ["append", "names", "data", "count"];
    let workers: [_; 8] = std::array::from_fn(|n| start(&cluster, roles[n / 2], n % 2));
    await_progress(&workers);
    for group in groups {
        group.iter().for_each(|name| cluster.kill(name, Signal::KILL));
        cluster.up();
        await_progress(&workers);
    }
    let [appended @ .., named0, named1, _, _, counted0, counted1] = finish(&cluster, workers);

    cluster.down();
    cluster.up();
    let read = |name| fs::read_to_string(cluster.mount(1).join(name)).unwrap();
    let mut next = [0, 0];
    for record in read("log").lines() {
        let (writer, round) = record.trim_end().split_once(' ').expect("a whole record");
        let expected = &mut next[writer.parse::<usize>().unwrap()];
        assert_eq!(round, expected.to_string(), "an append of {writer} is lost or doubled");
        *expected += 1;
    }
    assert_eq!(next, appended);
    let names = fs::read_dir(cluster.mount(0).join("names")).unwrap().count();
    assert_eq!(names, named0 + named1);
    assert_eq!(read("counter"), (counted0 + counted1).to_string());
}

#[test]
fn work_goes_on_when_the_mds_is_killed() {
    work_through_kills(&[&["mds"][..]; 5]);
}

#[test]
fn work_goes_on_when_object_servers_are_killed() {
    work_through_kills(&[&["oss0"], &["oss1"], &["oss0", "oss1"], &["oss1"], &["oss0"]]);
}

#[test]
fn work_goes_on_when_all_servers_are_killed_at_once() {
    work_through_kills(&[&["mds", "oss0", "oss1"][..]; 3]);
}

fn is_locked(cluster: &Cluster, mount: usize) -> [bool; 2] {
    let file = File::options().write(true).open(cluster.mount(mount).join("locked")).unwrap();
    let fcntl = rustix::fs::fcntl_lock(&file, rustix::fs::FlockOperation::NonBlockingLockExclusive);
    let flock = file.try_lock();
    assert!(matches!(fcntl, Ok(()) | Err(rustix::io::Errno::AGAIN)), "{fcntl:?}");
    assert!(matches!(flock, Ok(()) | Err(TryLockError::WouldBlock)), "{flock:?}");
    // Not left to the close, which a child that another test is starting could put off.
    file.unlock().unwrap();
    [fcntl.is_err(), flock.is_err()]
}

#[test]
fn locks_and_open_files_outlive_the_servers() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    let holder = [start(&cluster, "hold", 0)];
    await_progress(&holder);
    fs::remove_file(cluster.mount(1).join("held")).unwrap();
    for name in ["mds", "oss0", "oss1", "mds"] {
        cluster.kill(name, Signal::KILL);
        cluster.up();
        assert_eq!(is_locked(&cluster, 1), [true; 2], "after a kill of {name}");
        await_progress(&holder);
    }
    finish(&cluster, holder);
    eventually("the locks are free", 10, || is_locked(&cluster, 1) == [false; 2]);
}

#[test]
fn a_killed_mount_comes_back_with_what_was_closed() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    let holder = [start(&cluster, "hold", 0)];
    await_progress(&holder);
    let files = [("small", noise(100)), ("large", noise(9 * MIB))];
    for (name, data) in &files {
        File::create(cluster.mount(0).join(name)).unwrap().write_all(data).unwrap();
    }
    let other = cluster.pid("mnt1");
    cluster.kill("mnt0", Signal::KILL);
    let error = File::create(cluster.mount(0).join("late")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotConnected);

    cluster.up();
    assert_eq!(cluster.pid("mnt1"), other);
    for (mount, (name, data)) in (0..2).flat_map(|mount| files.iter().map(move |f| (mount, f))) {
        assert!(fs::read(cluster.mount(mount).join(name)).unwrap() == *data, "{name}");
    }
    assert_eq!(is_locked(&cluster, 1), [false; 2], "the dead mount's locks");
}
