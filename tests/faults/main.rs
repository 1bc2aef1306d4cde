//! Killed servers, standbys, frozen clients and bad networks, with real processes.
//!
//! Files that stay open through a fault are held by other processes, [`load::Load`] and
//! [`user::User`]. Starting any command closes this process's descriptors in the child, and such
//! a close could wait for the very server that is to start.

mod load;
mod networked;
mod rails;
mod restarts;
mod user;

use std::fs;
use std::path::Path;

use plait_harness::{Builder, Cluster, Cmd, repository, setting};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn cluster() -> Builder {
    Cluster::builder(env!("CARGO_BIN_EXE_plait"))
        .mounts(2)
        .deadline(setting("PLAIT_TEST_DEADLINE", 300))
}

/// Makes the keys, the config and the directories `mds`, `oss0` and `oss1`, and starts nothing.
fn provide(config: &str) -> Cluster {
    let cluster = cluster().prepare();
    for dir in ["run", "log", "mnt0", "mnt1"] {
        fs::create_dir_all(cluster.dir().join(dir)).unwrap();
    }
    fs::write(cluster.config(), config).unwrap();
    for line in ["keygen", "format mds mds", "format oss oss0 oss1 --index 0"] {
        cluster.plait(line.split(' ')).dir(cluster.dir()).ok();
    }
    cluster
}

/// Makes `plait` the cluster's daemon `name`, which the harness can signal and will clean up.
fn as_daemon(cluster: &Cluster, name: &str, plait: Cmd) -> Cmd {
    let file = |kind: &str, suffix: &str| cluster.dir().join(format!("{kind}/{name}.{suffix}"));
    plait.arg("--pid-file").arg(file("run", "pid")).arg("--log").arg(file("log", "log"))
}

fn python(script: &str) -> Cmd {
    // In the guest, a version manager's wrapper and site packages would cost many seconds.
    let system = Some("/usr/bin/python3").filter(|path| Path::new(path).exists());
    Cmd::new(system.unwrap_or("python3"))
        .arg("-IS")
        .arg(repository().join("tests/faults").join(script))
}

/// Makes every large file need every object server.
fn stripe_widely(cluster: &Cluster, dir: &Path) {
    cluster.plait(["setstripe", "-c", "-1", "-S", "64K"]).arg(dir).ok();
}

/// The sessions of both mounts. An eviction shows as a new one.
fn sessions(cluster: &Cluster) -> [u64; 2] {
    [0, 1].map(|mount| cluster.stats(mount).get("session"))
}
