//! One target's disk hangs, and nothing else waits for it, even on the same server.

use std::fs;

use plait_harness::{Cluster, Cmd, Running, Signal, eventually, require_tool};
use serde_json::json;

use crate::descriptor::synced;
use crate::disk::Disk;
use crate::{
    KIB, MIB, assert_holds, can_make_disks, cluster, laid_out, metric, noise, objects, script,
    status, up_with_metrics,
};

/// Far above what a busy machine needs, and far below the wait for the disk.
const AT_ONCE_SECONDS: u64 = 25;
/// Together they have more in flight than a connection allows.
const WRITERS: usize = 40;

/// Starts one server for the targets 1 and 2.
fn serve_two_targets(cluster: &Cluster) -> Running {
    let dirs = ["oss1", "oss2"].map(|name| cluster.dir().join(name));
    cluster.plait(["format", "oss", "--index", "1"]).args(&dirs).ok();
    let mds = status(cluster)["mds"]["addresses"][0].take();
    let (host, _) = mds.as_str().unwrap().rsplit_once(':').unwrap();
    let server = cluster
        .plait(["oss", "--listen", &format!("{host}:0")])
        .args(["--metrics", &format!("{host}:0")])
        .args(&dirs)
        .spawn();
    eventually("the targets are up", 30, || status(cluster)["targets"][2]["up"] == true);
    server
}

fn directory_on(cluster: &Cluster, target: usize) -> [std::path::PathBuf; 2] {
    fs::create_dir(cluster.mount(0).join(target.to_string())).unwrap();
    laid_out(cluster, &target.to_string(), &format!("-c 1 -i {target}"))
}

#[test]
fn a_hung_disk_leaves_its_servers_other_target_alone_and_is_named() {
    if !can_make_disks() || !require_tool("fsfreeze") {
        return;
    }
    let cluster = cluster().oss(1).deadline(200).prepare();
    let mds = up_with_metrics(&cluster)["mds"].take();
    let disk = Disk::new(&cluster, "oss1", 2 * WRITERS);
    let server = serve_two_targets(&cluster);
    let [hung, healthy] = [1, 2].map(|target| directory_on(&cluster, target));
    let (source, data) = (cluster.scratch().join("source"), noise(MIB));
    fs::write(&source, &data).unwrap();
    synced(&hung[0].join("doomed"), &data).close().unwrap();

    let frozen = disk.freeze();
    fs::remove_file(hung[0].join("doomed")).unwrap();
    let copy = || Cmd::shell(r#"dd if="$1" of="$2" bs=1M conv=fsync status=none"#).arg(&source);
    let start = |n: usize| copy().arg(hung[0].join(n.to_string())).timeout(150).spawn();
    let writers = Vec::from_iter((0..WRITERS).map(start));
    eventually("the target is named", 30, || status(&cluster)["targets"][1]["stalled"] == true);
    let report = status(&cluster);
    assert_eq!(
        (&report["healthy"], &report["targets"][2]["stalled"]),
        (&json!(false), &json!(false))
    );
    assert!(report["problems"].as_array().unwrap().iter().any(|p| p["kind"] == "target_stalled"));
    assert!(cluster.plait(["status"]).report().contains("STALLED"));
    assert_eq!(metric(&mds, r#"plait_target_stalled{target="1""#), 1);

    // Writing, reading and garbage collection all go on beside it.
    copy().arg(healthy[0].join("file")).timeout(AT_ONCE_SECONDS).ok();
    assert_holds(&healthy[1].join("file"), &data);
    fs::remove_file(healthy[0].join("file")).unwrap();
    eventually("its object is destroyed", AT_ONCE_SECONDS, || objects(&cluster, 2).is_empty());
    assert!(writers.iter().all(|writer| !writer.has_ended()));

    drop(frozen);
    writers.into_iter().for_each(|writer| _ = writer.wait().ok());
    (0..WRITERS).for_each(|n| assert_holds(&hung[1].join(n.to_string()), &data));
    eventually("it has caught up", 30, || objects(&cluster, 1).len() == WRITERS);
    eventually("it answers again", 30, || status(&cluster)["targets"][1]["stalled"] == false);
    server.signal(Signal::TERM);
    server.wait().ok();
}

#[test]
fn changes_that_wait_for_a_hung_disk_leave_their_slots_to_others() {
    if !can_make_disks() || !require_tool("fsfreeze") {
        return;
    }
    let cluster = cluster().deadline(200).prepare();
    let disk = Disk::new(&cluster, "oss0", 48);
    cluster.up();
    let [hung, healthy] = [0, 1].map(|target| directory_on(&cluster, target));
    let crowd = script("crowd.py").arg(&hung[0]).arg("700").timeout(180).spawn();
    eventually("the files are made", 90, || crowd.stdout().contains("ready"));
    let frozen = disk.freeze();
    crowd.signal(Signal::USR1);
    eventually("the writes wait", 60, || crowd.stdout().contains("writing"));

    let work = r#"for n in {1..5}; do head -c 200K /dev/zero >"$1"; truncate -s 100K "$1"; sleep 0.5; done"#;
    Cmd::shell(work).arg(healthy[0].join("file")).timeout(AT_ONCE_SECONDS).ok();
    assert_holds(&healthy[1].join("file"), &[0; 100 * KIB]);

    // These wait for the first mount, which cannot flush.
    let chmods = r#"for n in {0..599}; do chmod 600 "$1/$n" & done; echo started; wait"#;
    let chmods = Cmd::shell(chmods).arg(&hung[1]).timeout(180).spawn();
    eventually("the changes wait", 60, || chmods.stdout().contains("started"));
    let work = r#"for n in {1..5}; do mkdir "$1/$n"; sleep 0.5; done"#;
    Cmd::shell(work).arg(&healthy[1]).timeout(AT_ONCE_SECONDS).ok();
    assert!(!crowd.has_ended(), "{}", crowd.stderr());
    drop(frozen);
    chmods.wait().ok();
    crowd.wait().ok();
    assert!(fs::read(hung[1].join("0")).unwrap().starts_with(b"small"));
}
