//! Locks whose holders are killed, or take all that they can.

use plait_harness::{Running, eventually, repository, require_tool};

use crate::{cluster, nobody, root, shared};

#[test]
fn the_late_close_of_a_killed_holder_spares_the_next_process() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().oss(1).options("flush_after=1h").start();
    let script = root(&cluster, r#"head -c 1M /dev/zero >f; python3 -B "$1" f $OTHER/f $2"#);
    let script = script.arg(repository().join("tests/operate/killed_holder.py"));
    script.arg(cluster.pid("oss0").to_string()).ok();
}

#[test]
fn a_user_who_has_run_out_of_locks_leaves_some_for_others() {
    let Some(cluster) = shared(cluster().oss(1)) else { return };
    if !require_tool("python3") {
        return;
    }
    let hog = |file| {
        let script = nobody(&cluster, r#"exec python3 -c "$1" "$2""#);
        script.args([include_str!("lock_hog.py"), file]).interactive().spawn()
    };
    let hogs = ["a", "b", "c", "d"].map(hog);
    let is_done = |hog: &Running| hog.stdout().ends_with('\n') || hog.has_ended();
    eventually("the user is refused a lock", 280, || hogs.iter().all(is_done));
    let count = |hog: &Running| {
        hog.stdout().trim().parse::<u64>().unwrap_or_else(|_| panic!("{}", hog.stderr()))
    };
    assert!(hogs.iter().map(count).sum::<u64>() >= 1 << 20);
    root(&cluster, "flock -n other true").ok();
}
