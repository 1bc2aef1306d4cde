//! What ordinary users can and cannot do.

use plait_harness::{NOBODY, require_root, require_tool};

use crate::node::Node;
use crate::{assert_has, cluster, refused, script};

#[test]
fn an_ordinary_user_runs_a_cluster() {
    if !require_root() || !require_tool("fusermount3") {
        return;
    }
    let node = Node::boot("laptop").install();
    node.root("install -d -o nobody work; : >/etc/fuse.conf").ok();
    let run = |line: &str| node.nobody(&format!("cd work; {line}"));
    run("plait up c --mounts 2; head -c 5M /dev/urandom | tee copy >c/mnt0/f; cmp copy c/mnt1/f")
        .ok();
    run("kill -KILL $(<c/run/mnt0.pid); plait up c; cmp copy c/mnt0/f; plait df c/mnt0").ok();
    refused(run("plait up c --mounts 3 -o allow_other"), &["user_allow_other"]);
    // One mount is busy, and one dead.
    run("exec 3<c/mnt0/f; kill -KILL $(<c/run/mnt1.pid); plait down c").ok();
    run("! grep fuse.plait /proc/mounts").ok();
    run("plait up c; cmp copy c/mnt2/f; plait down c").ok();
}

#[test]
fn path_commands_need_no_key_and_respect_permissions() {
    if !require_root() {
        return;
    }
    let cluster = cluster().start();
    let prepare = "cd mnt0; install -d -o nobody mine; install -d -m 1777 shared
                   install -d -m 700 private; touch empty private/file; install -m 600 /dev/null secret";
    script(&cluster, prepare).ok();
    let run = |line: &str| script(&cluster, &format!("cd mnt0; {line}")).user(NOBODY);
    refused(run("cat ../client.key"), &["Permission denied"]);
    refused(run("plait status"), &["Permission denied", "plait status PATH"]);
    assert_has(
        &run("plait status .; plait df secret; plait stats private").ok(),
        &["oss", "OST0001"],
    );
    let own = "plait setstripe -c 2 mine shared/file; touch mine/f; plait setstripe -d mine
               plait getstripe -c mine/f shared/file empty; stat -c %U shared/file";
    assert_eq!(run(own).ok(), "2\n2\n1\nnobody\n");

    let layouts = || script(&cluster, "plait getstripe -r mnt0").ok();
    let before = layouts();
    for path in ["new", "empty", "secret", "private/file", "private/new"] {
        refused(run(&format!("plait setstripe -c 2 {path}")), &["Permission denied"]);
    }
    for flags in ["-c 2 .", "-c 2 shared", "-d shared"] {
        refused(run(&format!("plait setstripe {flags}")), &["owner"]);
    }
    for path in ["secret", "private", "private/file"] {
        refused(run(&format!("plait getstripe {path}")), &["Permission denied"]);
    }
    let walk = run("plait getstripe -r .").output();
    assert_eq!(walk.status.code(), Some(1));
    assert!(walk.stdout.contains("shared/file") && !walk.stdout.contains("private"), "{walk}");
    refused(run("plait down .."), &["the user who started it"]);
    assert_eq!(layouts(), before);
}
