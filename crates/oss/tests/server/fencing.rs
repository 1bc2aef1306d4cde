//! Ended sessions and repeated requests.

use std::time::Duration;

use plait_proto::oss::Alteration::Cut;
use plait_proto::oss::{Destroy, ObjectRef, Write, WriteMode};
use plait_proto::{Epoch, FsError, Tag, TargetId};

use crate::rig::{Rig, object, object_files};

#[tokio::test(flavor = "multi_thread")]
async fn a_late_copy_of_a_write_never_lands_over_newer_data() {
    let rig = Rig::new().await;
    let (dir, server, first) = rig.simple().await;
    let second = rig.session(&server, &rig.key).await;
    let write = first.plan_write(object(1), 0, 3);
    first.call(&write, b"old").await.unwrap();
    second.write(object(1), 0, b"newer").await.unwrap();

    assert_eq!(first.call(&write, b"old").await.unwrap().length, 5);
    assert_eq!(second.read(object(1), 0, 9).await.unwrap(), b"newer");

    let other_slot =
        Write { tag: Tag { slot: 1, ..write.tag }, ..first.plan_write(object(2), 0, 1) };
    assert_eq!(first.call(&other_slot, b"x").await.unwrap().length, 1);
    first.write(object(1), 0, b"n").await.unwrap();
    assert_eq!(first.call(&write, b"old").await, Err(FsError::Superseded));
    assert_eq!(second.read(object(1), 0, 9).await.unwrap(), b"newer");

    let objects = vec![object(1).id, object(2).id];
    second.call(&Destroy { pass: second.pass, target: TargetId(0), objects }, &[]).await.unwrap();
    first.call(&other_slot, b"x").await.unwrap();
    assert!(object_files(&dir).is_empty(), "a repeat brought a destroyed object back");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_late_copy_of_a_write_that_failed_fails_too() {
    let rig = Rig::new().await;
    let (_dir, server, first) = rig.simple().await;
    let write = first.plan_write(ObjectRef { min_length: 2, ..object(1) }, 0, 2);
    assert_eq!(first.call(&write, b"ab").await, Err(FsError::ObjectLost(TargetId(0))));
    rig.session(&server, &rig.key).await.write(object(1), 0, b"xx").await.unwrap();
    assert_eq!(first.call(&write, b"ab").await, Err(FsError::ObjectLost(TargetId(0))));
    assert_eq!(first.read(object(1), 0, 9).await.unwrap(), b"xx");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_newer_epoch_shuts_an_ended_session_out_at_once() {
    let rig = Rig::new().await;
    let (dir, server, ended) = rig.simple().await;
    ended.write(object(1), 0, b"old").await.unwrap();
    ended.end().await;
    let heir = rig.session(&server, &rig.key).await;
    assert!(heir.pass.epoch > ended.pass.epoch);
    heir.write(object(1), 0, b"new").await.unwrap();

    assert_eq!(ended.write(object(1), 0, b"bad").await, Err(FsError::Evicted));
    assert_eq!(ended.alter(object(1), Cut(0)).await, Err(FsError::Evicted));
    assert_eq!(ended.stat(object(1), false).await, Err(FsError::Evicted));
    for length in [3, 1 << 20] {
        assert_eq!(ended.read(object(1), 0, length).await, Err(FsError::Evicted));
    }
    let destroy = Destroy { pass: ended.pass, target: TargetId(0), objects: vec![object(1).id] };
    assert_eq!(ended.call(&destroy, &[]).await, Err(FsError::Evicted));

    server.stop().await.unwrap();
    let server = rig.serve(&[&dir]).await;
    let mut returned = rig.session(&server, &rig.key).await;
    let live = std::mem::replace(&mut returned.pass, ended.pass);
    assert_eq!(returned.write(object(1), 0, b"bad").await, Err(FsError::Evicted));
    returned.pass = live;
    assert_eq!(returned.read(object(1), 0, 9).await.unwrap(), b"new");
}

#[tokio::test(flavor = "multi_thread")]
async fn reports_alone_bring_the_news_of_an_ended_session() {
    let rig = Rig::new().await;
    let (_dir, _server, ended) = rig.simple().await;
    ended.end().await;
    let refused = async {
        while ended.stat(object(1), false).await != Err(FsError::Evicted) {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(30), refused).await.unwrap();
}

#[tokio::test(flavor = "multi_thread")]
async fn without_the_mds_it_serves_what_it_can_vouch_for_and_then_registers_again() {
    let mut rig = Rig::new().await;
    let (_dir, server, mut session) = rig.simple().await;
    session.write(object(1), 0, b"a").await.unwrap();
    rig.stop_mds().await;
    session.write(object(1), 1, b"b").await.unwrap();
    session.pass.epoch = Epoch(u64::MAX);
    assert_eq!(session.write(object(1), 2, b"c").await, Err(FsError::Busy));

    rig.start_mds().await;
    rig.await_targets(|targets| targets[0].wire.is_some()).await;
    let later = rig.session(&server, &rig.key).await;
    assert_eq!(later.read(object(1), 0, 9).await.unwrap(), b"ab");
}

/// The first writer never got its answer, and sends its write again.
#[tokio::test(flavor = "multi_thread")]
async fn the_next_server_does_not_apply_a_shared_write_over_a_later_one() {
    let rig = Rig::new().await;
    let (dir, server, first) = rig.simple().await;
    let second = rig.session(&server, &rig.key).await;
    let shared = |write| Write { mode: WriteMode::Shared, ..write };
    let unanswered = shared(first.plan_write(object(1), 0, 6));
    first.call(&unanswered, b"aaaaaa").await.unwrap();
    second.call(&shared(second.plan_write(object(1), 0, 2)), b"bb").await.unwrap();
    server.stop().await.unwrap();

    let server = rig.serve(&[&dir]).await;
    let third = rig.session(&server, &rig.key).await;
    third.call(&shared(third.plan_write(object(1), 4, 2)), b"cc").await.unwrap();
    third.call(&unanswered, b"aaaaaa").await.unwrap();
    assert_eq!(third.read(object(1), 0, 9).await.unwrap(), b"bbaacc");
}
