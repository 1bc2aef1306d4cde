//! Formatting, joining a filesystem, and every start that must be refused.

use std::fs;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use plait_harness::Cmd;
use plait_net::Key;
use plait_oss::{Config, Error, Server};
use plait_proto::cluster::MAX_TARGETS;
use plait_proto::oss::ObjectRef;
use plait_proto::{FsId, TargetId};

use crate::rig::{Rig, any_port, object, object_files};

/// Insists that the start fails with `words`, and leaves labels and the MDS as they were.
async fn refused(rig: &Rig, config: Config, words: &str) {
    let dirs = config.targets.clone();
    let labels = || dirs.iter().map(|d| fs::read(d.join("plait-label")).ok()).collect::<Vec<_>>();
    let known = async || match rig.mds {
        Some(_) => rig.targets().await.into_iter().map(|t| (t.id, t.addresses)).collect(),
        None => Vec::new(),
    };
    let before = (labels(), known().await);
    let error = rig.start(config).await.err().expect("the start is refused").to_string();
    assert!(error.contains(words), "{words:?} is not in {error:?}");
    assert_eq!((labels(), known().await), before, "{error}");
}

#[tokio::test(flavor = "multi_thread")]
async fn targets_keep_their_indexes_and_their_objects_in_any_order() {
    let rig = Rig::new().await;
    let (a, b, c) = (rig.format("a", None), rig.format("b", Some(7)), rig.format("c", None));
    let server = rig.serve(&[&a, &b, &c]).await;
    let targets = rig.targets().await;
    assert_eq!(targets.iter().map(|target| target.id.0).collect::<Vec<_>>(), [0, 1, 7]);
    assert!(targets.iter().all(|target| target.space.total_bytes > 0));
    let on = |index| ObjectRef { target: TargetId(index), ..object(1) };
    let session = rig.session(&server, &rig.key).await;
    for index in [0, 1, 7] {
        session.write(on(index), 0, &[index as u8]).await.unwrap();
    }
    assert_eq!(fs::read(&object_files(&b)[0]).unwrap(), [7]);
    server.stop().await.unwrap();
    rig.await_targets(|targets| targets.iter().all(|target| target.wire.is_none())).await;

    let server = rig.serve(&[&c, &b, &a]).await;
    let session = rig.session(&server, &rig.key).await;
    for index in [0, 1, 7] {
        assert_eq!(session.read(on(index), 0, 9).await.unwrap(), [index as u8]);
    }
    assert_eq!(rig.targets().await[0].addresses, [server.addresses()[0].to_string()]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_crash_before_the_index_was_stored_costs_no_index() {
    let rig = Rig::new().await;
    let (first, second) = (rig.format("first", None), rig.format("second", None));
    let unindexed = fs::read(second.join("plait-label")).unwrap();
    rig.serve(&[&first, &second]).await.stop().await.unwrap();
    let indexed = fs::read(second.join("plait-label")).unwrap();
    fs::write(second.join("plait-label"), unindexed).unwrap();
    let _server = rig.serve(&[&second]).await;
    assert_eq!(fs::read(second.join("plait-label")).unwrap(), indexed);
    assert_eq!(rig.targets().await.len(), 2);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_wildcard_listener_advertises_the_address_that_reaches_the_mds() {
    let rig = Rig::new().await;
    let listen = vec!["0.0.0.0:0".parse().unwrap()];
    let config = Config { listen, ..rig.config(&[&rig.format("a", None)]) };
    let server = rig.start(config).await.unwrap();
    let port = server.addresses()[0].port();
    assert_eq!(rig.targets().await[0].addresses, [format!("127.0.0.1:{port}")]);
}

#[tokio::test(flavor = "multi_thread")]
async fn directories_that_are_no_target_or_not_ours_to_serve_are_refused() {
    let rig = Rig::new().await;
    let path = |name| rig.temp.path().join(name);
    let (good, busy) = (rig.format("good", None), rig.format("busy", None));
    let _running = rig.serve(&[&busy]).await;
    fs::create_dir(path("empty")).unwrap();
    std::os::unix::fs::symlink(&good, path("alias")).unwrap();
    Cmd::new("cp").arg("-a").args([&good, &path("copy")]).ok();
    Cmd::new("cp").arg("-a").args([&busy, &path("rival")]).ok();
    fs::remove_dir(rig.format("maimed", None).join("objects/7f")).unwrap();
    plait_mds::format(&path("metadata")).unwrap();
    rig.format("taken", Some(0));
    for (name, words) in [
        ("empty", "if its disk is not mounted"),
        ("absent", "not a formatted target"),
        ("metadata", "it is not a target"),
        ("alias", "given twice"),
        ("copy", "copies of one target"),
        ("busy", "another server is using it"),
        ("rival", "already serves target 0"),
        ("maimed", "objects/7f"),
        ("taken", "choose a free index"),
    ] {
        refused(&rig, rig.config(&[&good, &path(name)]), words).await;
    }
    assert_eq!(fs::read_dir(path("empty")).unwrap().count(), 0);
    let twins = ["twin0", "twin1"].map(|name| rig.format(name, Some(5)));
    refused(&rig, rig.config(&[&twins[0], &twins[1]]), "both have index 5").await;
    rig.serve(&[&good]).await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_target_of_another_filesystem_is_refused() {
    let ours = Rig::new().await;
    let theirs = Rig::with_key(ours.key.clone()).await;
    let (own, foreign) = (ours.format("own", None), theirs.format("foreign", None));
    theirs.serve(&[&foreign]).await.stop().await.unwrap();
    refused(&ours, ours.config(&[&own, &foreign]), "filesystem").await;
    let named = |dir: &Path, fs| Config { fs: Some(fs), ..ours.config(&[dir]) };
    refused(&ours, named(&foreign, ours.fs), "belongs to another filesystem").await;
    refused(&ours, named(&own, FsId([1; 16])), "filesystem").await;
    ours.serve(&[&own]).await.stop().await.unwrap();
    refused(&ours, ours.config(&[&own, &foreign]), "belongs to another filesystem").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn local_mistakes_are_found_without_waiting_for_the_mds() {
    let mut rig = Rig::new().await;
    let dir = rig.format("a", None);
    let occupant = TcpListener::bind(any_port()).unwrap();
    let patient = Config { mds_patience: Duration::from_secs(3600), ..rig.config(&[&dir]) };
    let crowded = Config { listen: vec![occupant.local_addr().unwrap()], ..patient.clone() };
    refused(&rig, crowded.clone(), "in use").await;
    for key in [rig.key.client(), Key::generate().unwrap()] {
        let error = Server::start(patient.clone(), rig.net.clone(), key).await.err().unwrap();
        assert!(error.to_string().contains("key"), "{error}");
    }
    rig.stop_mds().await;
    refused(&rig, crowded, "in use").await;
    refused(&rig, Config { targets: vec![], ..patient.clone() }, "no target").await;
    refused(&rig, Config { advertise: vec!["a:b".into()], ..patient }, "HOST:PORT").await;
    refused(&rig, rig.config(&[&dir]), "cannot join the MDS").await;
}

#[tokio::test(flavor = "multi_thread")]
async fn a_server_may_start_before_the_mds() {
    let mut rig = Rig::new().await;
    rig.stop_mds().await;
    let config = rig.config(&[&rig.format("a", None)]);
    let config = Config { mds_patience: Duration::from_secs(60), ..config };
    let mut early = tokio::spawn(Server::start(config, rig.net.clone(), rig.key.clone()));
    assert!(tokio::time::timeout(Duration::from_millis(500), &mut early).await.is_err());
    rig.start_mds().await;
    let _server = early.await.unwrap().unwrap();
    assert!(rig.targets().await[0].wire.is_some());
}

#[test]
fn format_refuses_data_and_impossible_indexes() {
    let temp = plait_harness::scratch();
    let dir = temp.path().join("target");
    let too_large = plait_oss::format(&dir, Some(TargetId(MAX_TARGETS)));
    assert!(matches!(too_large, Err(Error::IndexTooLarge(_))) && !dir.exists());
    plait_oss::format(&dir, None).unwrap();
    let label = fs::read(dir.join("plait-label")).unwrap();
    assert!(plait_oss::format(&dir, None).unwrap_err().to_string().contains("already formatted"));
    assert!(plait_oss::format(temp.path(), None).unwrap_err().to_string().contains("not empty"));
    assert_eq!(fs::read(dir.join("plait-label")).unwrap(), label);
}
