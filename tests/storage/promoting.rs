//! The MDS loses power while it moves a small file's data to an object.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::Instant;

use plait_harness::{Cmd, Signal, patience};

use crate::descriptor::synced;
use crate::disk::Disk;
use crate::{KIB, assert_holds, can_make_disks, cluster, noise};

/// The MDS syncs ten times a second, so a cut can come too late to lose anything.
const CUTS: usize = 8;

#[test]
fn a_promotion_that_loses_power_leaves_no_orphan() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().oss(1).mounts(1).options("max_dirty=0").prepare();
    let (disk, data) = (Disk::new(&cluster, "mds", 64), noise(9 * KIB));
    cluster.up();
    for cut in 0..CUTS {
        let path = cluster.mount(0).join(cut.to_string());
        synced(&path, &data).close().unwrap();
        let ino = path.metadata().unwrap().ino();
        let bucket = cluster.dir().join(format!("oss0/objects/{:02x}", ino / 64 % 256));
        let has_object = || {
            let mut names = fs::read_dir(&bucket).into_iter().flatten().flatten();
            names.any(|name| name.file_name().to_string_lossy().starts_with(&format!("{ino:x}-")))
        };
        let writer =
            Cmd::shell(r#"echo | dd of="$1" bs=1M seek=1 conv=notrunc"#).arg(&path).spawn();
        // A pause between two looks would outlast the promotion.
        let deadline = Instant::now() + patience(30);
        while !has_object() {
            assert!(Instant::now() < deadline, "no object was made");
        }
        cluster.kill("mds", Signal::KILL);
        disk.power_cycle();
        cluster.up();
        // The write fails if the cut has undone a change that it relied on.
        writer.wait();
        Cmd::new("truncate").args(["-s", &data.len().to_string()]).arg(&path).ok();
        assert_holds(&path, &data);
    }
    cluster.settle();
    let report = cluster.plait(["fsck", "--json"]).output().stdout;
    assert!(report.contains("findings") && !report.contains("orphan"), "{report}");
}
