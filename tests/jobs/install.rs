//! The ways in that the README gives.

use std::fs;
use std::path::Path;

use plait_harness::{Cluster, Cmd, mounts_under, repository, require, require_tool};

use crate::{MIB, cluster, noise};

/// Installs the last commit, not the working tree.
#[test]
fn from_git() {
    if !require(repository().join(".git").exists(), "a git checkout") {
        return;
    }
    let elsewhere = plait_harness::scratch();
    // The dependencies that were built for the tests serve here too, but the binary goes
    // elsewhere: other tests are running the one in this directory.
    let built = Path::new(env!("CARGO_TARGET_TMPDIR")).parent().unwrap();
    // Cargo would take another commit's crates there for fresh. A setting that follows the commit,
    // on the crate that all the others use, makes it build this one's.
    let commit = Cmd::new("git").args(["rev-parse", "HEAD"]).dir(repository()).ok();
    let units = 256 + u32::from_str_radix(&commit[..7], 16).unwrap();
    Cmd::new(env!("CARGO"))
        .args(["install", "--locked", "--git", &format!("file://{}", repository().display())])
        .args(["plait", "--root", ".", "--target-dir", "target", "--debug"])
        .args(["--config", &format!("profile.dev.package.plait-proto.codegen-units={units}")])
        .env("CARGO_BUILD_BUILD_DIR", built)
        .env("CARGO_PROFILE_DEV_OPT_LEVEL", "0")
        .dir(&elsewhere)
        .timeout(1200)
        .ok();

    let installed = elsewhere.path().join("bin/plait");
    let cluster = Cluster::builder(&installed).prepare();
    let plait = |command| Cmd::new(&installed).arg(command).arg(cluster.dir()).dir("/").ok();
    let (file, data) = (cluster.mount(0).join("file"), noise(9 * MIB));
    plait("up");
    fs::write(&file, &data).unwrap();
    plait("down");
    assert!(mounts_under(cluster.dir()).is_empty() && !file.exists());
    plait("up");
    assert!(fs::read(&file).unwrap() == data);
}

#[test]
fn quickstart_runs_the_job_and_says_how_to_stop() {
    if !(require_tool("mpicc") && require_tool("mpirun") && require_tool("fusermount3")) {
        return;
    }
    let cluster = cluster().prepare();
    let quickstart = || {
        let script = Cmd::new(repository().join("deploy/quickstart")).dir(cluster.scratch());
        script.arg("../cluster").env("PLAIT", cluster.binary()).timeout(120).ok()
    };
    let [first, again] = [quickstart(), quickstart()];
    assert!(first.contains("4 ranks verified") && again.contains("4 ranks verified"));
    assert!(first.contains(&format!("mounted at {}", cluster.mount(0).display())), "{first}");
    for hint in ["See the job's file:", "See the targets:", "Stop the cluster:"] {
        Cmd::shell(first.lines().find_map(|line| line.strip_prefix(hint)).expect(hint)).ok();
    }
    assert!(mounts_under(cluster.dir()).is_empty() && cluster.try_pid("mds").is_none());
}
