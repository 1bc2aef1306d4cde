//! A damaged block of the store costs the files that it held, and nothing else.

use std::io::Result;

use plait_harness::Cmd;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::editing::{replace_store, up_unchecked};
use crate::engine::{damage_block, flush, store};
use crate::*;

/// If the MDS ends, this process's own calls wait for it, and only the watchdog frees them.
pub(crate) fn cluster() -> Builder {
    crate::cluster().deadline(60)
}

fn names(dir: &Path) -> Result<usize> {
    fs::read_dir(dir)?.try_fold(0, |count, entry| entry.map(|_| count + 1))
}

/// Each generation goes to table files of its own. Leaves the cluster down.
fn write_generations(cluster: &Cluster, write: impl Fn(&Path, u64)) {
    for generation in 0..2 {
        cluster.up();
        write(&cluster.mount(0), generation);
        cluster.down();
        flush(cluster);
    }
}

#[test]
fn lost_data_is_never_replaced_by_older_data_and_can_be_removed() {
    let cluster = cluster().oss(1).prepare();
    let data = |file: u64, generation| noise(file * 2 + generation, 20 * KIB);
    write_generations(&cluster, |top, generation| {
        (0..3).for_each(|n| fs::write(top.join(n.to_string()), data(n, generation)).unwrap());
    });
    damage_block(&cluster, "blobs", &data(1, 1)[..16]);
    cluster.up();
    let (top, mds) = (cluster.mount(0), cluster.pid("mds"));
    let assert_one_is_lost = || {
        assert_has(&Cmd::new("ls").arg("-l").arg(&top).ok(), "20480");
        assert_eio(fs::read(top.join("1")));
        [0, 2].iter().for_each(|n| assert_holds(&top.join(n.to_string()), &data(*n, 1)));
        assert_eq!(problems(&cluster), ["damaged"]);
    };
    assert_one_is_lost();
    fsck(&cluster, &["--repair"], DAMAGED).expect(&["damaged_record /1"]);
    let backup = cluster.scratch().join("backup");
    assert_has(&cluster.plait(["backup"]).arg(&backup).output().stderr, "has as lost: 1");
    assert_eq!(cluster.pid("mds"), mds);
    assert_eq!(list(&store(&cluster).join("damaged")).len(), 1);

    cluster.down();
    replace_store(&cluster, &backup);
    up_unchecked(&cluster);
    assert_one_is_lost();
    fs::remove_file(top.join("1")).unwrap();
    eventually("its record goes", 30, || cluster.plait(["fsck"]).output().status.success());
    assert!(problems(&cluster).is_empty());
}

#[test]
fn lost_inodes_are_listed_give_eio_and_can_be_removed() {
    let cluster = cluster().oss(1).prepare();
    let path = |n: usize| cluster.mount(0).join(format!("dir/{n}"));
    write_generations(&cluster, |top, generation| {
        fs::create_dir_all(top.join("dir")).unwrap();
        (0..60).for_each(|n| fs::write(path(n), vec![7; n + generation as usize]).unwrap());
        std::os::unix::fs::chown(path(30), None, None).unwrap();
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(0x1122_3344_5566);
        fs::File::open(path(30)).unwrap().set_modified(time).unwrap();
    });
    damage_block(&cluster, "inodes", &0x1122_3344_5566_u64.to_le_bytes());
    cluster.up();
    let dir = cluster.mount(0).join("dir");
    assert_eq!(names(&dir).unwrap(), 60);
    let (sound, lost): (Vec<_>, Vec<_>) = (0..60).partition(|n| path(*n).metadata().is_ok());
    assert!(lost.contains(&30) && lost.len() < 20, "{lost:?}");
    sound.iter().for_each(|n| assert_holds(&path(*n), &vec![7; n + 1]));
    for n in &lost {
        assert_eio(path(*n).metadata());
        assert_eio(fs::read(path(*n)));
    }
    let findings = Vec::from_iter(lost.iter().map(|n| format!("damaged_record /dir/{n}")));
    fsck(&cluster, &[], DAMAGED).expect(&findings);

    assert_eio(fs::rename(path(30), dir.join("other")));
    Cmd::new("rm").arg("-f").arg(path(30)).ok();
    assert_eq!(names(&dir).unwrap(), 59);
    let repair = fsck(&cluster, &["--repair"], REPAIRED);
    let saved = repair.findings().iter().filter(|finding| finding["kind"] == "stray_data");
    assert_eq!(saved.count(), lost.len() - 1);
    assert_eq!(names(&dir).unwrap(), sound.len());
    fsck(&cluster, &[], CLEAN);
    assert!(problems(&cluster).is_empty());
}

#[test]
fn lost_names_are_not_called_absent_and_removed_ones_stay_so() {
    let cluster = cluster().oss(1).prepare();
    write_generations(&cluster, |top, generation| match generation {
        0 => {
            ["dir", "other"].iter().for_each(|dir| fs::create_dir(top.join(dir)).unwrap());
            let files = ["dir/old", "dir/removed", "other/file"];
            files.iter().for_each(|file| fs::write(top.join(file), file).unwrap());
        }
        _ => {
            fs::remove_file(top.join("dir/removed")).unwrap();
            fs::write(top.join("dir/lost-name"), "new").unwrap();
        }
    });
    damage_block(&cluster, "names", b"lost-name");
    cluster.up();
    let top = cluster.mount(0);
    assert_eio(names(&top.join("dir")));
    ["dir/lost-name", "dir/removed"].iter().for_each(|name| assert_eio(top.join(name).metadata()));
    assert_holds(&top.join("dir/old"), b"dir/old");
    assert_eq!(names(&top.join("other")).unwrap(), 1);

    let repair = fsck(&cluster, &["--repair"], REPAIRED);
    repair.expect(&["damaged_record /dir", "entry_count /dir", "unreachable"]);
    assert_eq!(list(&top.join("dir")), [top.join("dir/old")]);
    assert_holds(&list(&top.join("lost+found"))[0], b"new");
    fsck(&cluster, &[], CLEAN);
}

#[test]
fn a_lost_xattr_is_not_called_absent() {
    let cluster = cluster().oss(1).prepare();
    write_generations(&cluster, |top, generation| {
        fs::File::create(top.join("file")).unwrap();
        let (name, value) = (format!("user.{generation}"), noise(generation, 99));
        setxattr(top.join("file"), name, &value, XattrFlags::empty()).unwrap();
    });
    damage_block(&cluster, "blobs", &noise(1, 99));
    cluster.up();
    let get = |name| getxattr(cluster.mount(0).join("file"), name, &mut [0; 99]);
    assert_eq!([get("user.0"), get("user.1")], [Ok(99), Err(rustix::io::Errno::IO)]);
    fsck(&cluster, &[], DAMAGED).expect(&["damaged_record /file"]);
}

/// Leaves the cluster up.
pub(crate) fn repair_lost_root(cluster: &Cluster) {
    assert_has(&cluster.up_command().fails(), "a stored record is damaged");
    let start = |(command, dir)| cluster.plait([command]).arg(cluster.dir().join(dir)).spawn();
    let servers = [("mds", "mds"), ("oss", "oss0")].map(start);
    eventually("the servers start", 30, || servers.iter().all(|s| s.stderr().contains("is ready")));
    fsck(cluster, &["--repair"], REPAIRED).about("missing_directory", 1);
    for server in servers.into_iter().rev() {
        server.signal(rustix::process::Signal::TERM);
        server.wait().ok();
    }
    cluster.up();
}

#[test]
fn a_lost_root_is_made_again() {
    let cluster = cluster().oss(1).start();
    fs::create_dir(cluster.mount(0).join("dir")).unwrap();
    cluster.down();
    flush(&cluster);
    cluster.up();
    fs::write(cluster.mount(0).join("dir/file"), "kept").unwrap();
    cluster.down();
    damage_block(&cluster, "inodes", b"i\0\0\0\0\0\0\0\x01");
    repair_lost_root(&cluster);
    assert_holds(&cluster.mount(0).join("dir/file"), b"kept");
}

#[test]
fn damage_that_a_start_would_refuse_leaves_time_for_a_backup() {
    let cluster = cluster().oss(1).prepare();
    write_generations(&cluster, |top, _| fs::write(top.join("file"), "kept").unwrap());
    cluster.up();
    damage_block(&cluster, "server", b"syncs");
    fsck(&cluster, &["--repair"], DAMAGED).expect(&["damaged_store"]);
    assert_eq!(problems(&cluster), ["damaged"]);
    let backup = cluster.scratch().join("backup");
    cluster.plait(["backup"]).arg(&backup).ok();
    cluster.down();
    assert_has(
        &cluster.up_command().fails(),
        "has a damaged block; check its disk, and restore it",
    );
    replace_store(&cluster, &backup);
    up_unchecked(&cluster);
    assert_holds(&cluster.mount(0).join("file"), b"kept");
}
