//! Filesystems that an earlier Plait wrote must keep opening, whole.
//!
//! Each is an archive in `stored/`, beside a listing of what its mount showed: one that was stopped,
//! and one whose servers were killed. With `PLAIT_TEST_GOLDEN=add` the format that the binary under
//! test writes gets those that it lacks; `replace` makes them anew.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::os::unix::process::ExitStatusExt;
use std::path::{Path, PathBuf};

use plait_disk::FORMAT_VERSION;
use plait_harness::{Cluster, Cmd, repository, require_root, require_tool, setting};
use plait_proto::codec::checksum;
use rustix::process::Signal;

use crate::{MIB, assert_holds, cluster, files_under, noise, script, script_path};

const STORES: [&str; 3] = ["mds", "oss0", "oss1"];
const BACKUP: &str = "backup";
const UPGRADING: &str = "upgrading the metadata store from format 1 to 2";

#[derive(Clone, Copy, PartialEq)]
enum Ending {
    Stopped,
    Killed,
}

fn stored(version: u32, ending: Ending, extension: &str) -> PathBuf {
    let ending = if ending == Ending::Killed { "-killed" } else { "" };
    repository().join(format!("tests/storage/stored/format-{version}{ending}.{extension}"))
}

fn listing(cluster: &Cluster) -> String {
    script("listing.py").arg(cluster.binary()).dir(cluster.mount(0)).ok()
}

fn format_of(cluster: &Cluster) -> u32 {
    let label = fs::read(cluster.dir().join("mds/plait-label")).unwrap();
    u32::from_le_bytes(label[8..12].try_into().unwrap())
}

fn store_a_filesystem(ending: Ending, golden: &str) {
    let cluster = cluster().mounts(1).start();
    let stored = |extension| stored(format_of(&cluster), ending, extension);
    if golden == "add" && stored("txt").exists() {
        return;
    }
    let populate = Cmd::new(script_path("populate")).env("PLAIT_CONFIG", cluster.config());
    populate.arg(cluster.binary()).dir(cluster.mount(0)).ok();
    // An MDS with work left would dial the object servers at the addresses that they have now.
    cluster.settle();
    fs::write(stored("txt"), listing(&cluster)).unwrap();
    cluster.plait(["backup"]).arg(cluster.dir().join(BACKUP)).ok();
    match ending {
        Ending::Stopped => cluster.down(),
        Ending::Killed => {
            // It keeps a session, its replies, and a file that is open and has no name.
            let orphan = cluster.mount(0).join("spare/orphan");
            let _open = fs::File::create(&orphan).unwrap();
            fs::remove_file(orphan).unwrap();
            STORES.into_iter().chain(["mnt0"]).for_each(|name| cluster.kill(name, Signal::KILL));
        }
    }
    let pack = ["--sparse", "--numeric-owner", "--exclude=ballast", "-czf"];
    Cmd::new("tar")
        .args(pack)
        .arg(stored("tar.gz"))
        .args(STORES)
        .arg(BACKUP)
        .dir(cluster.dir())
        .ok();
}

/// A stopped cluster with its own keys and ports, and the stored filesystem.
fn unpacked(version: u32, ending: Ending) -> Cluster {
    let cluster = cluster().mounts(1).start();
    cluster.down();
    STORES.iter().for_each(|store| fs::remove_dir_all(cluster.dir().join(store)).unwrap());
    Cmd::new("tar").arg("-xzf").arg(stored(version, ending, "tar.gz")).dir(cluster.dir()).ok();
    // The stored session does not come back.
    let edits = ["-e", "/^filesystem =/d", "-e", r"/^\[mds\]/a session_term = '4s'"];
    Cmd::new("sed").arg("-i").args(edits).arg(cluster.config()).ok();
    cluster
}

#[track_caller]
fn assert_listed(cluster: &Cluster, golden: &str) {
    let found = listing(cluster);
    found.lines().zip(golden.lines()).for_each(|(found, golden)| assert_eq!(found, golden));
    assert_eq!(found.len(), golden.len());
}

fn golden(version: u32, ending: Ending) -> String {
    let shown = fs::read_to_string(stored(version, ending, "txt")).expect("each format is stored");
    // Format 1 did not count xattrs. Two files of the project have some, of 118 blocks and of one.
    let used = |bytes: u64| format!("'used': {bytes},");
    shown.replace(&used(701_440), &used(701_440 + 119 * 512))
}

fn assert_open_whole(ending: Ending) {
    if !(require_root() && require_tool("python3")) {
        return;
    }
    if let golden @ ("add" | "replace") = setting("PLAIT_TEST_GOLDEN", String::new()).as_str() {
        return store_a_filesystem(ending, golden);
    }
    for version in 1..=FORMAT_VERSION {
        let (golden, cluster) = (golden(version, ending), unpacked(version, ending));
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
        assert_eq!(cluster.log("mds").matches(UPGRADING).count(), usize::from(version == 1));
        assert_eq!(format_of(&cluster), FORMAT_VERSION);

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

#[test]
fn stored_filesystems_open_whole() {
    assert_open_whole(Ending::Stopped);
}

#[test]
fn stored_filesystems_open_whole_after_a_kill() {
    assert_open_whole(Ending::Killed);
}

#[test]
fn an_upgrade_that_is_killed_resumes() {
    if !(require_root() && require_tool("python3") && require_tool("strace")) {
        return;
    }
    // Before the new label, before the new totals, before their count, and before its sync.
    let journal = "mds/db/0.jnl";
    for (ending, calls, file, nth) in [
        (Ending::Stopped, "/^rename", "mds/plait-label.new", 1),
        (Ending::Stopped, "write", journal, 1),
        (Ending::Killed, "write", journal, 2),
        (Ending::Stopped, "fdatasync", journal, 1),
    ] {
        let cluster = unpacked(1, ending);
        let strace = Cmd::new("strace").args(["-f", "-o", "/dev/null", "-P"]);
        let strace = strace.arg(cluster.dir().join(file)).env("PLAIT_CONFIG", cluster.config());
        let strace = strace.arg(format!("--inject={calls}:signal=KILL:when={nth}"));
        let killed =
            strace.arg(cluster.binary()).arg("mds").arg(cluster.dir().join("mds")).output();
        assert_eq!(killed.status.signal(), Some(Signal::KILL.as_raw()), "{killed}");
        assert_eq!(killed.stderr.contains(UPGRADING), file == journal, "{killed}");
        assert!(!killed.stderr.contains("has format 2"), "{killed}");
        cluster.up();
        assert_listed(&cluster, &golden(1, ending));
        cluster.plait(["fsck"]).ok();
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
