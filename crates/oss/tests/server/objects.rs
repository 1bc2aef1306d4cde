//! What the calls do to objects.

use std::fs;

use plait_proto::mds::Heartbeat;
use plait_proto::oss::Alteration::{Allocate, Cut, Punch};
use plait_proto::oss::{Destroy, Extent, MAX_ITEMS, ObjectRef, ObjectStat, Write, WriteMode};
use plait_proto::{
    Call, FsError, MAX_FILE_BYTES, MAX_PAYLOAD_BYTES, StripeId, Tag, TargetId, Timestamp,
};

use crate::rig::{Rig, object, object_files};

const MIB: u64 = 1 << 20;

#[tokio::test(flavor = "multi_thread")]
async fn a_missing_object_is_empty_and_looking_does_not_make_it() {
    let rig = Rig::new().await;
    let (dir, _server, session) = rig.simple().await;
    let missing = object(5);
    for _cold_then_cached in 0..2 {
        assert_eq!(session.read(missing, 0, 4096).await, Ok(vec![]));
    }
    assert_eq!(session.stat(missing, true).await, Ok(ObjectStat::default()));
    assert_eq!(session.seek(missing, 9, true).await, Some(9));
    assert_eq!(session.seek(missing, 0, false).await, None);
    for how in [Cut(10), Punch { offset: 0, length: 10 }] {
        assert_eq!(session.alter(missing, how).await, Ok(ObjectStat::default()));
    }
    assert!(object_files(&dir).is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn the_name_of_an_object_on_disk_is_fixed() {
    let rig = Rig::new().await;
    let (dir, _server, session) = rig.simple().await;
    let mut named = object(0x12345);
    named.id.stripe = StripeId { component: 2, index: 31 };
    session.write(named, 0, b"data").await.unwrap();
    assert_eq!(fs::read(dir.join("objects/8d/12345-1-2-1f")).unwrap(), b"data");
}

#[tokio::test(flavor = "multi_thread")]
async fn random_calls_agree_with_a_model_and_survive_a_restart() {
    let rig = Rig::new().await;
    let (dir, server, session) = rig.simple().await;
    let seed = plait_harness::setting("PLAIT_TEST_SEED", fastrand::u64(..));
    println!("PLAIT_TEST_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    let mut models = vec![(Vec::<u8>::new(), 0); 3];
    for _ in 0..1500 {
        let which = random.usize(..models.len());
        let (target, (bytes, visible)) = (object(which as u64), &mut models[which]);
        let (start, most) = (random.usize(..300_000), random.choice([100, 200_000]).unwrap());
        let end = start + random.usize(1..most);
        let (offset, length) = (start as u64, (end - start) as u64);
        let inside = start.min(bytes.len())..end.min(bytes.len());
        let stat = match random.u8(..20) {
            0..8 => {
                let mut data = vec![0; end - start];
                random.fill(&mut data);
                let hidden = random.bool();
                bytes.resize(bytes.len().max(end), 0);
                bytes[start..end].copy_from_slice(&data);
                *visible = if hidden { *visible } else { end.max(*visible) };
                let mode = if hidden { WriteMode::Hidden } else { WriteMode::Shared };
                let write = Write { mode, ..session.plan_write(target, offset, data.len()) };
                session.call(&write, &data).await
            }
            8 => {
                let takes_space = session.stat(target, false).await.unwrap().blocks > 0;
                bytes.resize(if takes_space { start } else { start.min(bytes.len()) }, 0);
                *visible = start.min(*visible);
                session.alter(target, Cut(offset)).await
            }
            9 => {
                bytes[inside].fill(0);
                session.alter(target, Punch { offset, length }).await
            }
            10 => session.alter(target, Allocate { offset, length }).await,
            _ => {
                let found = session.read(target, offset, length as u32).await.unwrap();
                assert!(found == bytes[inside], "read of {start}..{end}");
                session.stat(target, false).await
            }
        };
        let stat = stat.unwrap();
        assert_eq!((stat.length, stat.visible_length), (bytes.len() as u64, *visible as u64));
    }
    server.stop().await.unwrap();
    let server = rig.serve(&[&dir]).await;
    let session = rig.session(&server, &rig.key).await;
    for (which, (bytes, visible)) in models.iter().enumerate() {
        let target = object(which as u64);
        assert!(session.read(target, 0, MIB as u32).await.unwrap() == *bytes);
        assert_eq!(session.stat(target, false).await.unwrap().visible_length, *visible as u64);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn written_is_the_latest_time_given_also_after_a_restart() {
    let rig = Rig::new().await;
    let (dir, server, session) = rig.simple().await;
    let at = |seconds| Timestamp { seconds, nanos: 5 };
    let zero = Timestamp::default();
    for (time, expected) in
        [(None, zero), (Some(at(9)), at(9)), (Some(at(8)), at(9)), (None, at(9))]
    {
        let write = Write { time, ..session.plan_write(object(1), 0, 2) };
        assert_eq!(session.call(&write, b"xy").await.unwrap().written, expected);
        // Already on disk, where a server that is killed now, or evicts the object, finds it.
        let mtime = fs::metadata(&object_files(&dir)[0]).unwrap().modified().unwrap();
        assert_eq!(expected, mtime.into());
    }
    for how in [Allocate { offset: 0, length: MIB }, Cut(1)] {
        assert_eq!(session.alter(object(1), how).await.unwrap().written, at(9));
    }
    server.stop().await.unwrap();
    let server = rig.serve(&[&dir]).await;
    let stat = rig.session(&server, &rig.key).await.stat(object(1), false).await.unwrap();
    assert_eq!(stat.written, at(9));
}

#[tokio::test(flavor = "multi_thread")]
async fn holes_take_no_space_and_can_be_found() {
    let rig = Rig::new().await;
    let (_dir, _server, session) = rig.simple().await;
    let (sparse, data) = (object(1), vec![7; MIB as usize]);
    let stat = session.write(sparse, 100 * MIB, &data).await.unwrap();
    assert!((MIB..2 * MIB).contains(&(stat.blocks * 512)), "{stat:?}");
    assert_eq!(session.seek(sparse, 5, true).await, Some(5));
    assert_eq!(session.seek(sparse, 5, false).await, Some(100 * MIB));
    assert_eq!(session.seek(sparse, 100 * MIB, true).await, Some(101 * MIB));
    assert_eq!(session.seek(sparse, u64::MAX, true).await, Some(u64::MAX));
    assert_eq!(session.seek(sparse, 101 * MIB, false).await, None);
    let stat = session.alter(sparse, Punch { offset: 0, length: MAX_FILE_BYTES }).await.unwrap();
    assert!(stat.length == 101 * MIB && stat.blocks * 512 < MIB, "{stat:?}");
    let stat = session.alter(object(2), Allocate { offset: 0, length: MIB }).await.unwrap();
    assert!(stat.length == 0 && stat.blocks * 512 >= MIB, "{stat:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cut_does_not_turn_a_loss_into_zeros() {
    let rig = Rig::new().await;
    let (_dir, _server, session) = rig.simple().await;
    session.write(object(1), 0, b"0123456789").await.unwrap();
    let short = ObjectRef { min_length: 20, ..object(1) };
    assert_eq!(session.alter(short, Cut(20)).await.unwrap().length, 10);
    assert_eq!(session.read(short, 0, 20).await, Err(FsError::ObjectLost(TargetId(0))));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_short_object_is_lost_and_not_a_hole() {
    let rig = Rig::new().await;
    let (dir, _server, session) = rig.simple().await;
    let lost = FsError::ObjectLost(TargetId(0));
    session.write(object(1), 0, b"0123456789").await.unwrap();
    for ino in [1, 2] {
        let short = ObjectRef { min_length: 11, ..object(ino) };
        assert_eq!(session.read(short, 0, 4).await, Err(lost.clone()));
        assert_eq!(session.write(short, 20, b"x").await, Err(lost.clone()));
        assert_eq!(
            session.alter(short, Allocate { offset: 0, length: 20 }).await,
            Err(lost.clone())
        );
        assert!(session.stat(short, true).await.is_ok());
        assert!(session.alter(short, Cut(8)).await.is_ok());
    }
    let [file] = &object_files(&dir)[..] else { panic!("a lost object was made anew") };
    fs::write(file, "0123").unwrap();
    assert_eq!(session.read(ObjectRef { min_length: 8, ..object(1) }, 0, 8).await, Err(lost));
}

/// As a move finds them, which reads without a lease.
#[tokio::test(flavor = "multi_thread")]
async fn what_the_mds_has_cut_or_destroyed_is_not_lost() {
    let rig = Rig::new().await;
    let (_dir, _server, session) = rig.simple().await;
    for ino in [1, 2] {
        session.write(object(ino), 0, b"0123456789").await.unwrap();
    }
    session.alter(object(1), Cut(4)).await.unwrap();
    let destroy = Destroy { pass: session.pass, target: TargetId(0), objects: vec![object(2).id] };
    session.call(&destroy, &[]).await.unwrap();
    for ino in [1, 2] {
        let outdated = ObjectRef { min_length: 10, ..object(ino) };
        assert_eq!(session.read(outdated, 0, 4).await, Err(FsError::Superseded));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn only_the_admin_key_cuts_and_destroys() {
    let rig = Rig::new().await;
    let (dir, server, admin) = rig.simple().await;
    let client = rig.session(&server, &rig.key.client()).await;
    for ino in [1, 2, 1000] {
        client.write(object(ino), 0, b"data").await.unwrap();
    }
    let objects = [1, 1000, 77].map(|ino| object(ino).id).to_vec();
    let destroy = Destroy { pass: admin.pass, target: TargetId(0), objects };
    assert_eq!(client.alter(object(1), Cut(0)).await, Err(FsError::AdminOnly));
    assert_eq!(client.call(&destroy, &[]).await, Err(FsError::AdminOnly));
    assert_eq!(client.read(object(1), 0, 9).await.unwrap(), b"data");
    for _first_then_resent in 0..2 {
        assert_eq!(admin.call(&destroy, &[]).await, Ok(()));
    }
    assert_eq!(client.read(object(1), 0, 9).await.unwrap(), b"");
    assert_eq!(object_files(&dir).len(), 1);
}

#[tokio::test(flavor = "multi_thread")]
async fn malformed_calls_are_refused_and_change_nothing() {
    let rig = Rig::new().await;
    let (dir, _server, session) = rig.simple().await;
    let (one, bad, large) = (object(1), FsError::BadMessage, FsError::FileTooLarge);
    let plan = |offset, length| session.plan_write(one, offset, length);
    let extents = |count, length| vec![Extent { offset: 0, length }; count];
    let elsewhere = ObjectRef { target: TargetId(9), ..one };
    for (write, error) in [
        (plan(0, 3), &bad),
        (plan(0, 5), &bad),
        (Write { extents: extents(MAX_ITEMS + 1, 0), ..plan(0, 0) }, &bad),
        // The lengths add up to 4 in 32 bits.
        (Write { extents: extents(2, (1 << 31) + 2), ..plan(0, 0) }, &bad),
        (Write { tag: Tag { slot: Tag::SLOTS, sequence: 1 }, ..plan(0, 4) }, &bad),
        (plan(MAX_FILE_BYTES - 3, 4), &large),
        (plan(u64::MAX - 1, 4), &large),
        (Write { object: elsewhere, ..plan(0, 4) }, &FsError::UnknownTarget(TargetId(9))),
    ] {
        assert_eq!(session.call(&write, b"data").await.as_ref(), Err(error), "{write:?}");
    }
    let (offset, length) = (u64::MAX, 2);
    for how in [Allocate { offset, length }, Punch { offset, length }] {
        assert_eq!(session.alter(one, how).await.as_ref(), Err(&large));
    }
    let objects = vec![one.id; MAX_ITEMS + 1];
    let destroy = Destroy { pass: session.pass, target: TargetId(0), objects };
    assert_eq!(session.call(&destroy, &[]).await.as_ref(), Err(&bad));
    assert_eq!(session.read(one, 0, MAX_PAYLOAD_BYTES as u32 + 1).await, Err(bad));
    assert_eq!(
        session.call(&Heartbeat::default(), &[]).await,
        Err(FsError::UnknownOperation(Heartbeat::OP))
    );
    assert!(object_files(&dir).is_empty());

    let scattered = [(6, 1), (99, 0), (1, 3)].map(|(offset, length)| Extent { offset, length });
    session.call(&Write { extents: scattered.into(), ..plan(0, 0) }, b"data").await.unwrap();
    assert_eq!(session.read(one, 0, 200).await.unwrap(), b"\0ata\0\0d");
    assert_eq!(session.read(one, u64::MAX, 200).await.unwrap(), b"");
}

#[tokio::test(flavor = "multi_thread")]
async fn calls_on_one_object_are_atomic() {
    let rig = Rig::new().await;
    let (_dir, server, _) = rig.simple().await;
    let mut tasks = tokio::task::JoinSet::new();
    for fill in 1..=6 {
        let session = rig.session(&server, &rig.key).await;
        tasks.spawn(async move {
            for round in 0..60 {
                session.write(object(1), 0, &vec![fill; MIB as usize]).await.unwrap();
                let length = if round % 2 == 0 { MIB as u32 } else { 64 << 10 };
                let found = session.read(object(1), 0, length).await.unwrap();
                assert!(found.len() == length as usize && found.iter().all(|b| *b == found[0]));
                assert_eq!(session.stat(object(1), round % 20 == 0).await.unwrap().length, MIB);
            }
        });
    }
    tasks.join_all().await;
}
