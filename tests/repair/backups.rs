//! Backups of a filesystem in use, and life after a restore.

use std::fs::File;
use std::os::unix::fs::{FileExt, symlink};

use plait_harness::{Cmd, Signal};
use plait_mds::backup::Condition;
use rustix::fs::{XattrFlags, getxattr, setxattr};

use crate::busy::beside;
use crate::editing::{edit, replace_store, up_servers, up_unchecked};
use crate::*;

fn content(round: u64) -> Vec<u8> {
    noise(round, [50, 60 * KIB, 100 * KIB][round as usize % 3])
}

/// Names, kinds, modes, owners, links, sizes, times and inode numbers.
fn describe(dir: &Path) -> String {
    let script = r"find . -printf '%p %y %m %U %G %n %s %T@ %C@ %i %l\n' | sort";
    Cmd::shell(script).dir(dir).ok()
}

fn sessions(cluster: &Cluster) -> Vec<u64> {
    let status = cluster.status();
    status["clients"].as_array().unwrap().iter().map(|c| c["session"].as_u64().unwrap()).collect()
}

fn generation(object: &Path) -> u64 {
    let name = object.file_name().unwrap().to_str().unwrap();
    u64::from_str_radix(name.split('-').nth(1).unwrap(), 16).unwrap()
}

#[test]
fn a_backup_under_load_is_of_one_moment_and_newer_data_is_found() {
    let cluster = cluster().mounts(2).start();
    let (top, backup) = (cluster.mount(0), cluster.scratch().join("backup"));
    let old = top.join("old");
    fs::create_dir_all(old.join("sub")).unwrap();
    setstripe(&cluster, "-c 2 -S 64K", &old.join("sub"));
    // Several pages of the backup.
    (0..90).for_each(|n| fs::write(old.join(format!("sub/{n}")), content(n)).unwrap());
    symlink("sub/1", old.join("symlink")).unwrap();
    fs::hard_link(old.join("sub/2"), old.join("link")).unwrap();
    setxattr(old.join("link"), "user.colour", b"red", XattrFlags::empty()).unwrap();
    let before = describe(&old);

    // Each mount makes its files in order, so a moment has the first so many of them.
    let name = |mount: usize, round: u64| cluster.mount(mount).join(format!("{mount}-{round}"));
    let work = |mount, round| {
        let draft = cluster.mount(mount).join(format!("draft{mount}"));
        fs::write(&draft, content(round))
            .and_then(|()| fs::rename(draft, name(mount, round)))
            .unwrap();
    };
    let certain = beside(&cluster, work, |rounds| {
        eventually("the workload starts", 60, || rounds() > 20);
        let certain = rounds();
        let made = cluster.plait(["backup", "--json"]).arg(&backup).json();
        assert!(made["inodes"].as_u64().unwrap() > 90 + 2 * certain, "{made}");
        let then = rounds();
        eventually("the workload goes on", 60, || rounds() > then + 10);
        certain
    });
    assert_eq!(backup.metadata().unwrap().mode() & 0o777, 0o600);
    let (newer, striped) = (top.join("newer"), top.join("striped"));
    setstripe(&cluster, "-o 0", &newer);
    setstripe(&cluster, "-c 2 -S 64K", &striped);
    [&newer, &striped].iter().for_each(|file| fs::write(file, noise(7, MIB)).unwrap());
    let (newer_ino, striped_ino, old_sessions) = (ino(&newer), ino(&striped), sessions(&cluster));
    let old_generation = generation(&objects_of(&cluster, 0, newer_ino)[0]);

    // The object servers and the mounts stay as they are.
    cluster.kill("mds", Signal::KILL);
    replace_store(&cluster, &backup);
    up_servers(&cluster);
    let refusal = "mounts are refused until `plait fsck --repair`";
    eventually("the mounts are refused", 60, || cluster.log("mnt0").contains(refusal));
    assert_has(&cluster.plait(["status"]).report(), refusal);
    assert_has(&cluster.plait(["mount"]).arg(cluster.scratch()).fails(), refusal);
    assert!(sessions(&cluster).is_empty());
    let repair = fsck(&cluster, &["--repair"], REPAIRED);
    eventually("the mounts come back", 60, || sessions(&cluster).len() == 2);
    assert!(!newer.exists());
    assert_eq!(describe(&old), before);
    (0..90).for_each(|n| assert_holds(&old.join(format!("sub/{n}")), &content(n)));
    let mut colour = [0; 3];
    getxattr(old.join("sub/2"), "user.colour", &mut colour).unwrap();
    assert_eq!(&colour, b"red");
    for mount in 0..2 {
        let prefix = format!("/{mount}-");
        let count = list(&top).iter().filter(|f| f.to_str().unwrap().contains(&prefix)).count();
        assert!(count as u64 >= certain);
        (0..count as u64).for_each(|round| assert_holds(&name(mount, round), &content(round)));
    }

    let fresh = cluster.mount(1).join("fresh");
    setstripe(&cluster, "-o 0", &fresh);
    fs::write(&fresh, noise(8, MIB)).unwrap();
    let fresh_ino = ino(&fresh);
    assert!(fresh_ino > striped_ino);
    assert!(generation(&objects_of(&cluster, 0, fresh_ino)[0]) > old_generation);
    assert!(sessions(&cluster).iter().min() > old_sessions.iter().max());

    for finding in repair.findings() {
        assert!(finding["kind"] == "orphan_object" || finding["kind"] == "suspect", "{finding}");
    }
    assert_holds(&repair.saved(&cluster, "orphan_object", newer_ino), &noise(7, MIB));
    let first = repair.saved(&cluster, "orphan_object", striped_ino).display().to_string();
    let stripes = [0, 1].map(|n| fs::read(format!("{}{n}", &first[..first.len() - 1])).unwrap());
    let units = stripes[0].chunks(64 * KIB).zip(stripes[1].chunks(64 * KIB));
    assert!(units.flat_map(|(a, b)| [a, b].concat()).eq(noise(7, MIB)));
    fsck(&cluster, &[], CLEAN);

    // The same backup once more: what the first restore issued is not issued again.
    cluster.down();
    replace_store(&cluster, &backup);
    up_unchecked(&cluster);
    File::create(&fresh).unwrap();
    assert!(ino(&fresh) > fresh_ino);
    let repair = fsck(&cluster, &["--repair"], REPAIRED);
    assert_holds(&repair.saved(&cluster, "orphan_object", fresh_ino), &noise(8, MIB));
}

#[test]
fn files_that_changed_after_the_backup_are_reported() {
    let cluster = cluster().oss(1).start();
    let (top, backup) = (cluster.mount(0), cluster.scratch().join("backup"));
    setstripe(&cluster, "-E 1M -c 1 -E -1 -c 1", &top);
    let [grown, replaced, removed] = ["grown", "replaced", "removed"].map(|name| top.join(name));
    let data = noise(1, 2 * MIB);
    [&grown, &replaced, &removed].iter().for_each(|f| fs::write(f, &data[..100 * KIB]).unwrap());
    let [replaced_ino, removed_ino] = [ino(&replaced), ino(&removed)];
    cluster.settle();
    let script = r#""$1" backup - | cat > "$2""#;
    Cmd::shell(script)
        .arg(cluster.binary())
        .arg(&backup)
        .env("PLAIT_CONFIG", cluster.config())
        .ok();

    File::options().write(true).open(&grown).unwrap().write_all_at(&data, 0).unwrap();
    fs::write(&replaced, noise(2, MIB)).unwrap();
    fs::remove_file(&removed).unwrap();
    let left = || [replaced_ino, removed_ino].map(|ino| objects_of(&cluster, 0, ino).len());
    eventually("the old objects are destroyed", 30, || left() == [1, 0]);
    cluster.down();
    replace_store(&cluster, &backup);
    up_servers(&cluster);

    let lasting = ["missing_object /replaced", "missing_object /removed"];
    let mended = ["size /grown", "unrecorded_object /grown", "orphan_object /replaced"];
    let all = [&lasting[..], &mended].concat();
    assert_eq!(fsck(&cluster, &[], DAMAGED).expect(&all).0["restored"], true);
    let repair = fsck(&cluster, &["--repair"], DAMAGED);
    cluster.up();
    assert_holds(&grown, &data);
    assert_holds(
        &repair.expect(&all).saved(&cluster, "orphan_object", replaced_ino),
        &noise(2, MIB),
    );
    fsck(&cluster, &[], DAMAGED).expect(&lasting);

    // A user who is let in early cuts the file, and no repair undoes that.
    cluster.down();
    replace_store(&cluster, &backup);
    up_unchecked(&cluster);
    File::options().write(true).open(&grown).unwrap().set_len(1000).unwrap();
    let late = fsck(&cluster, &["--repair"], DAMAGED);
    assert_eq!(late.about("unrecorded_object", ino(&grown))["remedy"], "unmendable");
    assert_holds(&grown, &data[..1000]);
}

#[test]
fn work_that_was_pending_at_the_backup_destroys_nothing() {
    let cluster = cluster().oss(1).start();
    let [shrinking, unlinked] = ["shrinking", "unlinked"].map(|name| cluster.mount(0).join(name));
    let data = noise(1, MIB);
    [&shrinking, &unlinked].iter().for_each(|file| fs::write(file, &data).unwrap());
    let [shrinking_ino, unlinked_ino] = [ino(&shrinking), ino(&unlinked)];
    cluster.settle();
    // As if the one had grown again after the backup, and the other had got its first name.
    edit(&cluster, |items| {
        items.drop_names(unlinked_ino);
        items.attr(1).dir_mut().unwrap().entries -= 1;
        items.attr(unlinked_ino).nlink = 0;
        items.attr(shrinking_ino).size = 1000;
        items.set_condition(shrinking_ino, Condition::Shrinking);
    });
    up_servers(&cluster);
    let repair = fsck(&cluster, &["--repair"], REPAIRED);
    assert_has(&cluster.log("mds"), "about to treat this: it may have lost changes");
    cluster.up();
    repair.expect(&["suspect /shrinking", "size /shrinking", "orphan_object"]);
    assert_holds(&shrinking, &data);
    assert_holds(&repair.saved(&cluster, "orphan_object", unlinked_ino), &data);
    fsck(&cluster, &[], CLEAN);
}

#[test]
fn an_object_server_refuses_a_restore_whose_ids_went_backwards() {
    let cluster = cluster().oss(1).start();
    let file = cluster.mount(0).join("file");
    fs::write(&file, noise(1, MIB)).unwrap();
    cluster.settle();
    let backup = cluster.scratch().join("backup");
    cluster.plait(["backup"]).arg(&backup).ok();
    // As after a restore with a clock that was decades ahead.
    edit(&cluster, |items| items.head().next_stamp = u64::MAX / 8 * 7);
    up_unchecked(&cluster);

    cluster.kill("mnt0", Signal::TERM);
    cluster.kill("mds", Signal::TERM);
    replace_store(&cluster, &backup);
    let starting = cluster.up_command().spawn();
    eventually("the refusal", 30, || cluster.log("oss0").contains("restored with a wrong clock"));
    assert_eq!(fsck(&cluster, &["--patience=0"], INCOMPLETE).0["unchecked_targets"][0], 0);
    drop(starting);
    cluster.kill("oss0", Signal::TERM);
    up_unchecked(&cluster);
    assert_holds(&file, &noise(1, MIB));
}
