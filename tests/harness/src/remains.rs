//! Finds and removes what a cluster has on this machine: processes and mounts.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::mount::{UnmountFlags, unmount};
use rustix::process::{Pid, Signal, kill_process};

use crate::{Cmd, poll};

/// Set to the cluster's directory for `plait up`, so that its daemons can be recognised.
pub(crate) const MARK: &str = "PLAIT_TEST_CLUSTER";

/// Whether any thread of the process is left.
pub fn is_running(pid: u32) -> bool {
    fs::read_to_string(format!("/proc/{pid}/status"))
        .is_ok_and(|status| !(status.contains("State:\tZ") && status.contains("Threads:\t1\n")))
}

/// Whether every thread of the process has taken its SIGSTOP.
pub(crate) fn is_stopped(pid: u32) -> bool {
    let runs = |status: String| !status.contains("State:\tT");
    let threads = files_in(Path::new(&format!("/proc/{pid}/task")));
    !threads.iter().any(|thread| fs::read_to_string(thread.join("status")).is_ok_and(runs))
}

/// The pid in a pid file of the cluster in `dir`, if that process is still the cluster's.
pub(crate) fn daemon(dir: &Path, pid_file: &Path) -> Option<u32> {
    let pid = fs::read_to_string(pid_file).ok()?.split_whitespace().next()?.parse().ok()?;
    let dir = dir.as_os_str().as_bytes();
    let mentions_dir = |file| {
        fs::read(format!("/proc/{pid}/{file}"))
            .is_ok_and(|text| text.windows(dir.len()).any(|part| part == dir))
    };
    (mentions_dir("cmdline") || mentions_dir("environ")).then_some(pid)
}

pub(crate) fn files_in(dir: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(dir).into_iter().flatten().flatten();
    let mut files: Vec<_> = entries.map(|entry| entry.path()).collect();
    files.sort();
    files
}

pub(crate) fn daemons(dir: &Path) -> Vec<u32> {
    let files = files_in(&dir.join("run"));
    let pid_files = files.iter().filter(|file| file.extension().is_some_and(|end| end == "pid"));
    pid_files.filter_map(|file| daemon(dir, file)).collect()
}

pub(crate) fn signal(pid: u32, signal: Signal) {
    if let Some(pid) = Pid::from_raw(pid as i32) {
        let _ = kill_process(pid, signal);
    }
}

/// Each mount point at or below `dir`, with the number of its FUSE connection if it has one.
fn mount_table(dir: &Path) -> Vec<(PathBuf, Option<u32>)> {
    let table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let parse = |line: &str| {
        let fields: Vec<_> = line.split(' ').collect();
        let point = PathBuf::from(fields.get(4)?.replace("\\040", " "));
        let minor = fields.get(2)?.strip_prefix("0:").and_then(|minor| minor.parse().ok());
        point.starts_with(dir).then(|| (point, minor.filter(|_| line.contains(" - fuse."))))
    };
    String::from_utf8_lossy(&table).lines().filter_map(parse).collect()
}

/// The mount points at or below `dir`, found without touching them.
pub fn mounts_under(dir: &Path) -> Vec<PathBuf> {
    mount_table(dir).into_iter().map(|(point, _)| point).collect()
}

/// Fails every call that waits in a mount at or below `dir`, and detaches those mounts.
pub fn abort_mounts_under(dir: &Path) {
    for (point, connection) in mount_table(dir).into_iter().rev() {
        if let Some(connection) = connection {
            let _ = fs::write(format!("/sys/fs/fuse/connections/{connection}/abort"), "1");
        }
        // FORCE aborts the connection too, where fusectl is not mounted; it needs root.
        let flags = UnmountFlags::FORCE | UnmountFlags::DETACH | UnmountFlags::NOFOLLOW;
        if unmount(&point, flags).is_err() && crate::tool("fusermount3").is_some() {
            let _ = Cmd::new("fusermount3").arg("-uz").arg(&point).spawn().finish();
        }
    }
}

/// Ends the cluster in `dir`, whatever state it is in.
pub(crate) fn destroy(dir: &Path) {
    let pids = daemons(dir);
    pids.iter().for_each(|&pid| signal(pid, Signal::KILL));
    abort_mounts_under(dir);
    poll(Duration::from_secs(10), || !pids.iter().any(|&pid| is_running(pid)));
}
