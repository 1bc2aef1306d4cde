//! The administrator's commands in a user namespace, whose root is the filesystem's `nobody`.

use plait_harness::{Cluster, Cmd, eventually, require};

use crate::{cluster, nobody, refused, root, shared};

/// A cluster whose config and admin key `nobody` can read.
fn administered_by_nobody() -> Option<Cluster> {
    let cluster = shared(cluster().oss(1))?;
    let share = r#"cp "${PLAIT_CONFIG%/*}"/{plait.toml,*.key} $SCRATCH
        sed -i "s|${PLAIT_CONFIG%/*}/\([a-z]*\.key\)|$SCRATCH/\1|" $SCRATCH/plait.toml
        chown nobody $SCRATCH/*"#;
    root(&cluster, share).ok();
    let works = nobody(&cluster, "unshare -Ur true").output().status.success();
    require(works, "user namespaces").then_some(cluster)
}

fn inside(cluster: &Cluster, line: &str) -> Cmd {
    let command = nobody(cluster, r#"unshare -Ur bash -ec "$1""#).arg(line);
    command.env("PLAIT_CONFIG", cluster.scratch().join("plait.toml"))
}

#[test]
fn setquota_limits_the_user_that_the_namespace_means() {
    let Some(cluster) = administered_by_nobody() else { return };
    let limit = |whose: &str| {
        let quota = root(&cluster, &format!("plait quota {whose} --json")).json();
        quota[0]["files"]["hard_limit"].clone()
    };
    refused(inside(&cluster, "plait setquota -u 1234 -I 5"), "no user 1234");
    inside(&cluster, "plait setquota -u root -I 77 .; cd /; plait setquota -g 0 -I 88").ok();
    inside(&cluster, "plait setquota -p 9 -I 99").ok();
    assert_eq!(["-u 1234", "-u 65534", "-g 65534", "-p 9"].map(limit), [0, 77, 88, 99]);
}

#[test]
fn jobs_shows_users_as_the_namespace_does() {
    let Some(cluster) = administered_by_nobody() else { return };
    nobody(&cluster, "SLURM_JOB_ID=1 touch inside").ok();
    root(&cluster, "SLURM_JOB_ID=2 touch outside").ok();
    let users = |command: Cmd| {
        let all = command.json();
        let jobs = all["jobs"].as_array().unwrap();
        ["1", "2"].map(|name| jobs.iter().find(|job| job["job"] == name)?["uid"].as_u64())
    };
    let outside = || users(root(&cluster, "plait jobs --json"));
    eventually("both jobs are reported", 20, || outside() == [Some(65534), Some(0)]);
    assert_eq!(users(inside(&cluster, "plait jobs --json")), [Some(0), Some(65534)]);
    assert_eq!(users(inside(&cluster, "plait jobs --json .")), [Some(0), None]);
    assert_eq!(inside(&cluster, "plait jobs --json .").json()["users"][0]["user"], "root");
}
