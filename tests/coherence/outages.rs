//! Leases and caches while a daemon is frozen, killed or restarted.

use plait_harness::require_root;

use crate::{cluster, script, start_with_mds_setting};

#[test]
fn object_servers_stall() {
    let cases = ["two-flushers-wait-for-the-last-write", "stuck-file-does-not-block-its-directory"];
    script(&cluster().start(), "outages", &cases);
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
