//! Objects that are missing, cut, grown or unknown, and targets that are down.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt, PermissionsExt};

use plait_harness::{Cmd, Signal};
use serde_json::json;

use crate::*;

/// No file of these tests has this number.
const NOBODYS: u64 = 0x5000;

#[test]
fn damaged_objects_are_named_and_no_repair_hides_a_loss() {
    let cluster = cluster().mounts(2).start();
    let top = cluster.mount(0);
    fs::create_dir(top.join("dir")).unwrap();
    setstripe(&cluster, "-c 1 -i 0", &top.join("dir"));
    let odd = OsStr::from_bytes(b"a\n\x1b[2J\xff");
    let names = ["whole", "gone", "long", "unreadable"].map(OsStr::new);
    let [whole, gone, long, unreadable] = names.map(|name| top.join("dir").join(name));
    let short = top.join("dir").join(odd);
    let data = noise(1, 300 * KIB);
    [&whole, &gone, &long, &unreadable, &short].iter().for_each(|f| fs::write(f, &data).unwrap());
    fs::hard_link(&gone, top.join("twin")).unwrap();
    cluster.settle();
    let clean = fsck(&cluster, &[], CLEAN).0;
    let counts = ["inodes", "names", "objects", "files_in_use"].map(|count| &clean[count]);
    assert_eq!((json!(counts), &clean["result"]), (json!([7, 7, 5, 0]), &json!("clean")));

    let object = |file: &Path| objects_of(&cluster, 0, ino(file)).remove(0);
    let open = |file: &Path| File::options().write(true).open(object(file)).unwrap();
    let (blocker, stray) = (object(&unreadable), bucket(&cluster, 1, 0).join("notes"));
    let orphan = bucket(&cluster, 1, NOBODYS).join(format!("{NOBODYS:x}-7-0-0"));
    cluster.kill("oss0", Signal::TERM);
    fs::remove_file(object(&gone)).unwrap();
    open(&short).set_len(1000).unwrap();
    open(&long).write_all_at(b"more", data.len() as u64).unwrap();
    fs::remove_file(&blocker).and_then(|()| fs::create_dir(&blocker)).unwrap();
    fs::write(&orphan, noise(2, 2 * MIB + 5)).unwrap();
    fs::write(&stray, "").unwrap();
    cluster.up();

    let lasting = [
        "missing_object /dir/gone /twin",
        r"short_object /dir/a\n\x1b[2J\xff",
        "unreadable_object /dir/unreadable",
        "stray_files",
    ];
    let all = [&lasting[..], &["size /dir/long", "orphan_object"]].concat();
    let report = fsck(&cluster, &[], DAMAGED);
    let cut = report.expect(&all).about("short_object", ino(&short));
    assert_eq!(json!([cut["target"], cut["recorded"], cut["found"]]), json!([0, data.len(), 1000]));
    assert_eq!(cluster.dir().join("oss0").join(cut["object"].as_str().unwrap()), object(&short));
    let text = cluster.plait(["fsck"]).output();
    assert_has(&text.stdout, "/dir/a\\n\\x1b[2J\\xff: objects/00/");
    assert_has(&text.stdout, "damaged: 6 found; run `plait fsck --repair` for 2 of them");
    assert_has(&text.stderr, "reading inodes: 7 of 7");
    assert_eq!(cluster.plait(["fsck", "-q"]).output().stderr, "");
    assert!(orphan.exists() && !top.join("lost+found").exists(), "a report changed something");
    // This also leaves the old size and data in the mount's caches.
    assert_holds(&long, &data);

    let repair = fsck(&cluster, &["--repair"], DAMAGED);
    let saved = repair.expect(&all).saved(&cluster, "orphan_object", NOBODYS);
    assert_eq!(saved, top.join(format!("lost+found/object-{NOBODYS}-7-0-0")));
    assert_holds(&saved, &noise(2, 2 * MIB + 5));
    let message = repair.about("orphan_object", NOBODYS)["message"].as_str().unwrap();
    let (_, now) = message.split_once("; it is now ").unwrap();
    assert_holds(&cluster.dir().join("oss1").join(now), &noise(2, 2 * MIB + 5));
    assert_has(&cluster.log("mds"), &format!("about to rename object-{NOBODYS}-"));
    assert_holds(&long, &[&data[..], b"more"].concat());
    assert_holds(&whole, &data);
    for file in [&gone, &short] {
        // The mount that wrote it still has it cached.
        let file = &cluster.mount(1).join(file.strip_prefix(&top).unwrap());
        assert_eq!(fs::read(file).unwrap_err().raw_os_error(), Some(libc::EIO), "{file:?}");
    }
    fsck(&cluster, &[], DAMAGED).expect(&lasting);

    let advice = cluster.plait(["fsck", "--repair"]).output().stdout;
    assert_has(&advice, "truncate the file to the 1000 bytes that come before the loss");
    let mended = cluster.mount(1).join("dir").join(odd);
    File::options().write(true).open(&mended).unwrap().set_len(1000).unwrap();
    assert_holds(&mended, &data[..1000]);

    fs::remove_dir(blocker).and_then(|()| fs::remove_file(stray)).unwrap();
    let saved_ino = ino(&saved);
    for file in [gone, top.join("twin"), short, unreadable, saved] {
        fs::remove_file(file).unwrap();
    }
    fsck(&cluster, &[], CLEAN);
    eventually("the orphan's room is freed", 30, || objects_of(&cluster, 1, saved_ino).is_empty());
}

#[test]
fn a_target_that_is_down_leaves_the_check_incomplete() {
    let cluster = cluster().start();
    let [near, far, removed] = ["near", "far", "removed"].map(|name| cluster.mount(0).join(name));
    for (file, flags) in [(&near, "-o 0"), (&far, "-o 1"), (&removed, "-o 1")] {
        setstripe(&cluster, flags, file);
        fs::write(file, noise(1, MIB)).unwrap();
    }
    cluster.settle();
    cluster.kill("oss1", Signal::TERM);
    fs::remove_file(removed).unwrap();
    let quiet = cluster.plait(["fsck", "--patience=0", "--repair"]).output();
    assert_eq!(quiet.status.code(), Some(INCOMPLETE), "{quiet}");
    assert_has(
        &quiet.stdout,
        "target 1 is down or failing, and was not checked\nincomplete: 0 found",
    );

    fs::remove_file(&objects_of(&cluster, 0, ino(&near))[0]).unwrap();
    let check = fsck(&cluster, &["--patience=0"], INCOMPLETE);
    check.expect(&["missing_object /near"]);
    assert_eq!(check.0["unchecked_targets"], json!([1]));

    let patient = cluster.plait(["fsck", "--patience=50s"]).spawn();
    eventually("the check waits", 30, || patient.stderr().contains("waiting"));
    cluster.up();
    assert_has(&patient.wait().stdout, "damaged: 1 found");
}

#[test]
fn suspects_are_listed_until_a_repair_finds_them_at_rest() {
    let cluster = cluster().start();
    setstripe(&cluster, "-o 0", &cluster.mount(0));
    let script = "exec 3> written 4> unlinked; rm unlinked
        head -c 1M /dev/urandom >&4; head -c 1M /dev/urandom >&3; echo ready
        until [[ -e $1 ]]; do printf x >&3 || :; sleep 0.05; done";
    let finish = cluster.scratch().join("finish");
    let writer = Cmd::shell(script).arg(&finish).dir(cluster.mount(0)).spawn();
    eventually("the files are written", 30, || writer.stdout().contains("ready"));
    let busy = fsck(&cluster, &["--repair"], CLEAN).0;
    assert_eq!(json!([busy["objects"], busy["files_in_use"]]), json!([2, 1]));

    // Without its mark, a target takes itself to have lost power.
    cluster.kill("oss0", Signal::KILL);
    fs::remove_file(cluster.dir().join("oss0/plait-state")).unwrap();
    cluster.up();
    fs::write(finish, "").unwrap();
    writer.wait();
    cluster.settle();
    fsck(&cluster, &[], DAMAGED).expect(&["suspect /written"]);
    fsck(&cluster, &["--repair"], REPAIRED).expect(&["suspect /written"]);
    fsck(&cluster, &[], CLEAN);
}

#[test]
fn what_is_found_stays_private() {
    let cluster = cluster().start();
    let squatted = cluster.mount(0).join("lost+found");
    fs::create_dir(&squatted).unwrap();
    fs::set_permissions(&squatted, fs::Permissions::from_mode(0o755)).unwrap();
    // More than one call's worth, and one name twice.
    for (target, index) in (0..60).map(|index| (0, index)).chain([(1, 0)]) {
        let file = bucket(&cluster, target, NOBODYS).join(format!("{NOBODYS:x}-7-0-{index:x}"));
        fs::write(file, format!("{target} {index}")).unwrap();
    }
    let repair = fsck(&cluster, &["--repair"], REPAIRED);
    repair.expect(&["orphan_object"; 61]);
    let found = cluster.mount(0).join("lost+found.1");
    assert_eq!((list(&squatted).len(), list(&found).len()), (0, 61));
    assert_eq!(found.metadata().unwrap().mode() & 0o777, 0o700);
    for finding in repair.findings() {
        let digits = finding["object"].as_str().unwrap().rsplit('-').next().unwrap();
        let text = format!("{} {}", finding["target"], u8::from_str_radix(digits, 16).unwrap());
        let saved = cluster.mount(0).join(&finding["saved_as"].as_str().unwrap()[1..]);
        assert_holds(&saved, text.as_bytes());
    }
    cluster.kill("mds", Signal::KILL);
    cluster.up();
    assert_eq!(fsck(&cluster, &[], CLEAN).0["objects"], 61);
}

#[test]
fn a_repair_that_is_cut_off_loses_nothing() {
    let cluster = cluster().oss(1).start();
    let inos = NOBODYS..NOBODYS + 600;
    for ino in inos.clone() {
        fs::write(bucket(&cluster, 0, ino).join(format!("{ino:x}-7-0-0")), ino.to_string())
            .unwrap();
    }
    for victim in ["mds", "oss0"] {
        let repair = cluster.plait(["fsck", "--repair"]).spawn();
        eventually("the repair begins", 30, || !repair.stdout().is_empty() || repair.has_ended());
        cluster.kill(victim, Signal::KILL);
        cluster.up();
        eprintln!("after a kill of {victim}: {}", repair.wait().status);
    }
    cluster.plait(["fsck", "--repair"]).output();
    fsck(&cluster, &[], CLEAN);
    let saved = list(&cluster.mount(0).join("lost+found")).into_iter();
    let mut found = Vec::from_iter(saved.filter_map(|file| {
        let text = fs::read_to_string(&file).unwrap();
        assert_has(file.to_str().unwrap(), &format!("/object-{text}"));
        text.parse::<u64>().ok()
    }));
    found.sort_unstable();
    assert!(found.into_iter().eq(inos));
}

/// As docs/runbook.md has it.
#[test]
fn a_lost_target_is_replaced_by_an_empty_one() {
    let cluster = cluster().start();
    let [lost, kept, new] = ["lost", "kept", "new"].map(|name| cluster.mount(0).join(name));
    let data = noise(1, 300 * KIB);
    let write = |path: &Path, flags| {
        setstripe(&cluster, flags, path);
        fs::write(path, &data).unwrap();
    };
    write(&lost, "-c 1 -i 0");
    write(&kept, "-c 1 -i 1");
    cluster.settle();
    cluster.down();

    let target = cluster.dir().join("oss0");
    let label = fs::read(target.join("plait-label")).unwrap();
    fs::remove_dir_all(&target).unwrap();
    cluster.plait(["format", "oss"]).arg(&target).ok();
    fs::write(target.join("plait-label"), label).unwrap();
    fs::remove_file(target.join("plait-state")).unwrap();
    cluster.up();

    fsck(&cluster, &[], DAMAGED).expect(&["missing_object /lost"]);
    assert_eq!(fs::read(&lost).unwrap_err().raw_os_error(), Some(libc::EIO));
    fs::remove_file(&lost).unwrap();
    write(&new, "-c 1 -i 0");
    [kept, new].iter().for_each(|path| assert_holds(path, &data));
    cluster.settle();
    fsck(&cluster, &[], CLEAN);
}

#[test]
fn a_missing_object_is_unhealthy_and_gets_advice_that_helps() {
    let cluster = cluster().oss(1).start();
    let file = cluster.mount(0).join("file");
    fs::write(&file, noise(1, MIB)).unwrap();
    cluster.settle();
    fs::remove_file(&objects_of(&cluster, 0, ino(&file))[0]).unwrap();
    let text = cluster.plait(["fsck"]).output().stdout;
    assert_has(&text, "put the object back, or remove the file");
    assert!(!text.contains("--repair"), "{text}");
    cluster.down();
    cluster.up();
    assert_eq!(problems(&cluster), ["damaged"]);
    fs::remove_file(file).unwrap();
    fsck(&cluster, &[], CLEAN);
    assert!(problems(&cluster).is_empty());
}
