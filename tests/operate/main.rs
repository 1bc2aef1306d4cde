//! Running a shared filesystem: quotas, find, du, purge, pools, moving data and jobs.

mod jobs;
mod locking;
mod moving;
mod namespaces;
mod purging;
mod quotas;
mod trees;

use plait_harness::{Builder, Cluster, Cmd, NOBODY, require_root};

const MIB: u64 = 1 << 20;

fn cluster() -> Builder {
    Cluster::builder(env!("CARGO_BIN_EXE_plait")).mounts(2)
}

/// A cluster whose top directory is open to all. `None` without root, which other users need.
fn shared(builder: Builder) -> Option<Cluster> {
    let cluster = require_root().then(|| builder.start())?;
    root(&cluster, "chmod 1777 .").ok();
    Some(cluster)
}

/// A script that starts in the first mount. The second is `$OTHER`.
fn root(cluster: &Cluster, text: &str) -> Cmd {
    let path =
        format!("{}:/usr/sbin:/usr/bin:/sbin:/bin", cluster.binary().parent().unwrap().display());
    let command =
        Cmd::shell(text).dir(cluster.mount(0)).env("PATH", path).env_remove("SLURM_JOB_ID");
    let command = command.env("SCRATCH", cluster.scratch()).env("OTHER", cluster.mount(1));
    command.env("PLAIT_CONFIG", cluster.config()).env("LC_ALL", "C.UTF-8")
}

fn nobody(cluster: &Cluster, text: &str) -> Cmd {
    root(cluster, text).user(NOBODY)
}

/// Runs `line` on a terminal of 80 columns.
fn on_terminal(cluster: &Cluster, line: &str) -> Cmd {
    root(cluster, r#"script -qec "stty cols 80 rows 24; $1" /dev/null"#)
        .arg(line)
        .env("TERM", "xterm")
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "expected {part:?} in:\n{text}");
    }
}

/// Runs a command that must fail, with `cause` in its error.
#[track_caller]
fn refused(command: Cmd, cause: &str) {
    assert_has(&command.fails(), &[cause]);
}

#[track_caller]
fn assert_clean(cluster: &Cluster) {
    cluster.plait(["fsck", "-q", "--patience=50s"]).ok();
}
