//! Targets on filesystems that are full, failing or simple. These mount, and so need root.

use std::fs;
use std::path::{Path, PathBuf};

use plait_harness::{Cmd, require_root, require_tool};
use plait_proto::oss::Alteration::{Allocate, Cut, Punch};
use plait_proto::oss::Destroy;
use plait_proto::{FsError, TargetId};

use crate::rig::{Rig, object};

const MIB: usize = 1 << 20;

struct Mounted(PathBuf);

impl Mounted {
    fn new(point: PathBuf, kind: &str, options: &str, source: &Path) -> Self {
        fs::create_dir(&point).unwrap();
        Cmd::new("mount").args(["-t", kind, "-o", options]).args([source, &point]).ok();
        Self(point)
    }
}

impl Drop for Mounted {
    fn drop(&mut self) {
        plait_harness::abort_mounts_under(&self.0);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_full_target_says_so_and_recovers() {
    if !require_root() {
        return;
    }
    let rig = Rig::new().await;
    let _disk = Mounted::new(rig.temp.path().join("target"), "tmpfs", "size=4m", "none".as_ref());
    let (_dir, _server, session) = rig.simple().await;
    let data = vec![1; MIB];
    for n in 0..3 {
        session.write(object(1), n * MIB as u64, &data).await.unwrap();
    }
    // It is to be sent again until the MDS has had the chance to free some room.
    let write = session.plan_write(object(2), 0, MIB);
    let mut answer = session.call(&write, &data).await;
    assert_eq!(answer, Err(FsError::Busy));
    for _ in 0..100_000 {
        answer = session.call(&write, &data).await;
        if answer != Err(FsError::Busy) {
            break;
        }
    }
    assert_eq!(answer, Err(FsError::NoSpace));
    assert_eq!(session.stat(object(2), false).await.unwrap().visible_length, 0);
    rig.await_targets(|targets| targets[0].space.available_bytes == 0).await;

    let destroy = Destroy { pass: session.pass, target: TargetId(0), objects: vec![object(1).id] };
    session.call(&destroy, &[]).await.unwrap();
    assert_eq!(session.write(object(2), 0, &data).await.unwrap().visible_length, MIB as u64);
}

#[tokio::test(flavor = "multi_thread")]
async fn where_holes_cannot_be_punched_zeros_are_written() {
    if !require_root() {
        return;
    }
    let rig = Rig::new().await;
    let _disk = Mounted::new(rig.temp.path().join("target"), "ramfs", "rw", "none".as_ref());
    let (_dir, _server, session) = rig.simple().await;
    let mut expected = vec![1; MIB];
    session.write(object(1), 0, &expected).await.unwrap();
    for (start, end) in [(3, 200_001), (MIB - 5, 9 * MIB)] {
        let (offset, length) = (start as u64, (end - start) as u64);
        let stat = session.alter(object(1), Punch { offset, length }).await.unwrap();
        assert_eq!(stat.length, MIB as u64);
        expected[start..end.min(MIB)].fill(0);
    }
    assert!(session.read(object(1), 0, MIB as u32).await.unwrap() == expected);
    let reserve = Allocate { offset: 0, length: 1 };
    assert_eq!(session.alter(object(1), reserve).await, Err(FsError::Unsupported));
}

/// The disk is a sparse image on a full tmpfs, so writes are accepted and their writeback fails.
#[tokio::test(flavor = "multi_thread")]
async fn a_failed_sync_is_never_retried_into_a_success() {
    if !require_root() || !require_tool("mkfs.ext4") {
        return;
    }
    let rig = Rig::new().await;
    let below = Mounted::new(rig.temp.path().join("below"), "tmpfs", "size=32m", "none".as_ref());
    let (image, ballast) = (below.0.join("image"), below.0.join("ballast"));
    fs::File::create(&image).unwrap().set_len(64 * MIB as u64).unwrap();
    Cmd::new("mkfs.ext4").args(["-q", "-b", "4096", "-O", "^has_journal"]).arg(&image).ok();
    let _disk =
        Mounted::new(rig.temp.path().join("target"), "ext4", "loop,errors=continue", &image);
    let (_dir, server, session) = rig.simple().await;
    let failed_syncs = || server.probe().read().targets[0].failed_syncs;
    session.write(object(1), 0, b"durable").await.unwrap();
    session.stat(object(1), true).await.unwrap();
    assert_eq!(failed_syncs(), 0);

    fs::write(&ballast, vec![1; 32 * MIB]).unwrap_err();
    for n in 1..3 {
        session.write(object(1), n * MIB as u64, &vec![1; MIB]).await.unwrap();
    }
    let error = session.stat(object(1), true).await.unwrap_err();
    assert!(failed_syncs() > 0);
    fs::remove_file(ballast).unwrap();
    session.write(object(1), 0, b"more").await.unwrap();
    assert_eq!(session.stat(object(1), true).await, Err(error.clone()));
    assert_eq!(session.alter(object(1), Cut(5)).await.unwrap().length, 5);
    assert_eq!(session.stat(object(1), true).await, Err(error));

    session.write(object(2), 0, b"another object").await.unwrap();
    session.stat(object(2), true).await.unwrap();
    session.alter(object(1), Cut(0)).await.unwrap();
    session.stat(object(1), true).await.unwrap();
}
