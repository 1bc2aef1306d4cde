//! Filesystems that an earlier Plait wrote must keep opening, whole.
//!
//! Each is an archive in `stored/`, beside a listing of what its mount showed. With
//! `PLAIT_TEST_GOLDEN=add` the current format gets one if it has none; `replace` makes it anew.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use plait_disk::FORMAT_VERSION;
use plait_harness::{Cluster, Cmd, repository, require_root, require_tool, setting};
use plait_proto::codec::checksum;

use crate::{MIB, assert_holds, cluster, files_under, noise, script, script_path};

const STORES: [&str; 3] = ["mds", "oss0", "oss1"];
const BACKUP: &str = "backup";

fn stored(version: u32, extension: &str) -> PathBuf {
    repository().join(format!("tests/storage/stored/format-{version}.{extension}"))
}

fn listing(cluster: &Cluster) -> String {
    script("listing.py").arg(cluster.binary()).dir(cluster.mount(0)).ok()
}

fn store_a_filesystem() {
    let cluster = cluster().mounts(1).start();
    let populate = Cmd::new(script_path("populate")).env("PLAIT_CONFIG", cluster.config());
    populate.arg(cluster.binary()).dir(cluster.mount(0)).ok();
    // An MDS with work left would dial the object servers at the addresses that they have now.
    cluster.settle();
    fs::write(stored(FORMAT_VERSION, "txt"), listing(&cluster)).unwrap();
    cluster.plait(["backup"]).arg(cluster.dir().join(BACKUP)).ok();
    cluster.down();
    let pack = ["--sparse", "--numeric-owner", "--exclude=ballast", "-czf"];
    Cmd::new("tar")
        .args(pack)
        .arg(stored(FORMAT_VERSION, "tar.gz"))
        .args(STORES)
        .arg(BACKUP)
        .dir(cluster.dir())
        .ok();
}

/// A stopped cluster with its own keys and ports, and the stored filesystem.
fn unpacked(version: u32) -> Cluster {
    let cluster = cluster().mounts(1).start();
    cluster.down();
    STORES.iter().for_each(|store| fs::remove_dir_all(cluster.dir().join(store)).unwrap());
    Cmd::new("tar").arg("-xzf").arg(stored(version, "tar.gz")).dir(cluster.dir()).ok();
    Cmd::new("sed").args(["-i", "/^filesystem =/d"]).arg(cluster.config()).ok();
    cluster
}

#[track_caller]
fn assert_listed(cluster: &Cluster, golden: &str) {
    let found = listing(cluster);
    found.lines().zip(golden.lines()).for_each(|(found, golden)| assert_eq!(found, golden));
    assert_eq!(found.len(), golden.len());
}

#[test]
fn stored_filesystems_open_whole() {
    if !(require_root() && require_tool("python3")) {
        return;
    }
    match setting("PLAIT_TEST_GOLDEN", String::new()).as_str() {
        "add" if !stored(FORMAT_VERSION, "txt").exists() => store_a_filesystem(),
        "replace" => store_a_filesystem(),
        _ => {}
    }
    for version in 1..FORMAT_VERSION {
        let golden = fs::read_to_string(stored(version, "txt")).expect("each format is stored");
        let cluster = unpacked(version);
        cluster.up();
        assert_listed(&cluster, &golden);
        cluster.plait(["fsck"]).ok();

        // What is new takes no id, and so no object, of what is old.
        let (new, data) = (cluster.mount(0).join("spare/new"), noise(5 * MIB));
        fs::write(&new, &data).unwrap();
        assert!(!golden.contains(&format!(" ino={} ", fs::metadata(&new).unwrap().ino())));
        cluster.down();
        cluster.up();
        assert_holds(&new, &data);
        assert_listed(&cluster, &golden);

        cluster.down();
        let store = cluster.dir().join("mds");
        fs::remove_dir_all(&store).unwrap();
        cluster.plait(["restore"]).arg(cluster.dir().join(BACKUP)).arg(store).ok();
        // This starts only the servers. A repair would add lost+found to the listing.
        cluster.up_command().fails();
        cluster.plait(["fsck", "--admit-mounts"]).ok();
        cluster.up();
        assert_listed(&cluster, &golden);
    }
}

fn set_format(store: &Path, version: u32) {
    let mut label = fs::read(store.join("plait-label")).unwrap();
    label[8..12].copy_from_slice(&version.to_le_bytes());
    let (body, sum) = label.split_last_chunk_mut().unwrap();
    *sum = checksum([body]).to_le_bytes();
    fs::write(store.join("plait-label"), label).unwrap();
}

#[test]
fn a_newer_format_is_refused_and_left_alone() {
    let cluster = cluster().oss(1).mounts(1).start();
    let (file, data) = (cluster.mount(0).join("file"), noise(MIB));
    fs::write(&file, &data).unwrap();
    cluster.down();
    for (command, store) in [("mds", "mds"), ("oss", "oss0")] {
        let (dir, newer) = (cluster.dir().join(store), FORMAT_VERSION + 1);
        set_format(&dir, newer);
        let changes = || {
            let time = |file: PathBuf| (fs::metadata(&file).unwrap().modified().unwrap(), file);
            Vec::from_iter(files_under(&dir).into_iter().map(time))
        };
        let before = changes();
        let refusal = cluster.plait([command]).arg(&dir).fails();
        let expected = format!(
            "{}: its format is version {newer}, and this plait knows up to {FORMAT_VERSION}; \
             upgrade plait",
            dir.display()
        );
        assert!(refusal.contains(&expected), "{refusal}");
        assert_eq!(changes(), before);
        set_format(&dir, FORMAT_VERSION);
    }
    cluster.up();
    assert_holds(&file, &data);
}
