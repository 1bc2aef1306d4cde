//! Leases and caches while a daemon is frozen, killed or restarted.

use plait_harness::require_root;

use crate::{cluster, script, start_with_mds_setting};

#[test]
fn object_servers_stall() {
    let cases = ["two-flushers-wait-for-the-last-write", "stuck-file-does-not-block-its-directory"];
    script(&cluster().start(), "outages", &cases);
}

#[test]
fn waiting_processes_can_be_killed() {
    for plan in [cluster(), cluster().options("page_cache")] {
        script(&plan.start(), "stalls", &["any-signals-end-a-waiting-process"]);
    }
}

#[test]
fn waiting_readers_hold_no_lease() {
    for plan in [cluster(), cluster().options("page_cache")] {
        script(&plan.start(), "stalls", &["waiting-reader-gives-way-to-a-removal"]);
    }
}

#[test]
fn killed_writers_hold_no_lease() {
    script(&cluster().start(), "stalls", &["killed-direct-writer-holds-no-lease"]);
}

#[test]
fn killed_writers_undo_no_later_write() {
    let cases = [
        "killed-write-overtakes-no-later-one",
        "killed-write-overtakes-none-from-another-node",
        "killed-write-ends-before-its-lock",
        "killed-write-that-waited-for-the-mds-is-not-sent",
    ];
    script(&cluster().start(), "stalls", &cases);
}

#[test]
fn killed_copies_undo_no_later_write() {
    script(
        &cluster().options("max_dirty=8M").start(),
        "stalls",
        &["killed-copy-overtakes-no-later-write"],
    );
}

#[test]
fn waiting_syncs_cost_no_store() {
    let cluster = cluster().options("page_cache").start();
    script(&cluster, "stalls", &["zeros-stored-beside-a-waiting-fsync-are-kept"]);
}

#[test]
fn slow_polls_give_real_sizes() {
    script(&cluster().start(), "stalls", &["stat-gives-no-size-between-an-extension-and-a-write"]);
}

#[test]
fn a_locked_file_takes_one_probe() {
    script(&cluster().start(), "stalls", &["stats-of-a-locked-file-share-one-probe"]);
}

#[test]
fn waiting_lookups_hold_no_directory() {
    script(&cluster().start(), "stalls", &["waiting-stat-leaves-its-directory-alone"]);
}

#[test]
fn waiting_changes_hold_up_no_other() {
    let case = "waiting-changes-stop-no-other-and-die-with-their-processes";
    script(&cluster().start(), "stalls", &[case]);
}

#[test]
fn stalled_writes_leave_room() {
    let cluster = cluster().options("max_dirty=8M,flush_after=1h").start();
    script(&cluster, "stalls", &["stalled-writes-leave-room-for-others"]);
}

#[test]
fn queued_writes_take_bounded_memory() {
    let cluster = cluster().options("data_cache=64M").start();
    script(&cluster, "stalls", &["queued-writes-stay-within-the-cache"]);
}

#[test]
fn mtime_tells_of_writes_alone() {
    let cases = ["restart-leaves-mtime-alone", "dead-writer-still-moves-mtime"];
    script(&cluster().start(), "outages", &cases);
}

#[test]
fn detached_mount() {
    if require_root() {
        script(&cluster().start(), "outages", &["detached-mount-keeps-its-session"]);
    }
}

#[test]
fn frozen_client() {
    let plan = cluster().options("flush_after=1h");
    let cluster = start_with_mds_setting(plan, "session_term = \"2s\"");
    script(&cluster, "outages", &["frozen-client-is-evicted-and-fenced"]);
}
