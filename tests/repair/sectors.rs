//! A block that the disk cannot read fails the requests that need it, and is given up only if a
//! compaction, a start or a check needs it too.

use std::ops::Range;

use plait_harness::{Cmd, repository, require_tool};

use crate::blocks::{cluster, repair_lost_root};
use crate::engine::{damage_block, flush, locate, store};
use crate::*;

const FOR_GOOD: u64 = 1 << 60;

/// A cluster that is down, and whose daemons will load `bad_sector.c`.
fn on_a_failing_disk() -> Option<Cluster> {
    let mut cluster = require_tool("cc").then(|| cluster().oss(1).prepare())?;
    let [library, sector] = ["bad_sector.so", "sector"].map(|name| cluster.scratch().join(name));
    let source = repository().join("tests/repair/bad_sector.c");
    Cmd::new("cc").args(["-shared", "-fPIC", "-o"]).arg(&library).arg(source).ok();
    fs::write(&sector, [0; 32]).unwrap();
    let [library, sector] = [&library, &sector].map(|path| path.to_str().unwrap());
    cluster.replan(|plan| plan.env("LD_PRELOAD", library).env("BAD_SECTOR", sector));
    Some(cluster)
}

/// The next `failures` reads of this byte fail.
fn fail_reads(cluster: &Cluster, (file, byte): (&Path, usize), failures: u64) {
    fail_range(cluster, (file, byte..byte + 1), failures);
}

fn fail_range(cluster: &Cluster, (file, bytes): (&Path, Range<usize>), failures: u64) {
    let sector = fs::File::options().write(true).open(cluster.scratch().join("sector")).unwrap();
    let fields = [ino(file), bytes.start as u64, bytes.end as u64, failures].map(u64::to_ne_bytes);
    sector.write_all_at(fields.as_flattened(), 0).unwrap();
}

fn data(file: u64) -> Vec<u8> {
    noise(file, 20 * KIB)
}

/// Leaves the cluster up, with this many numbered files in a table file and in no cache.
fn with_files(count: u64) -> Option<Cluster> {
    let cluster = on_a_failing_disk()?;
    cluster.up();
    (0..count).for_each(|n| fs::write(cluster.mount(0).join(n.to_string()), data(n)).unwrap());
    cluster.down();
    flush(&cluster);
    cluster.up();
    Some(cluster)
}

#[test]
fn a_bad_sector_costs_only_its_file_and_only_while_it_is_bad() {
    for is_at_start_of_block in [true, false] {
        let Some(cluster) = with_files(3) else { return };
        let (top, mds) = (cluster.mount(0), cluster.pid("mds"));
        let (table, inside) = locate(&cluster, "blobs", &data(0)[..16]);
        let sector = (&*table, if is_at_start_of_block { 0 } else { inside });
        fail_reads(&cluster, sector, FOR_GOOD);
        assert_eio(fs::read(top.join("0")));
        assert_holds(&top.join("2"), &data(2));
        fs::write(top.join("new"), "new").unwrap();
        assert_eq!(problems(&cluster), ["damaged"]);

        fail_reads(&cluster, sector, 0);
        assert_holds(&top.join("0"), &data(0));
        fsck(&cluster, &[], CLEAN);
        assert!(problems(&cluster).is_empty());
        assert_eq!(cluster.pid("mds"), mds);
        assert!(!store(&cluster).join("damaged").exists());
    }
}

#[test]
fn fsck_and_backup_go_on_past_a_bad_sector_and_its_file_can_be_removed() {
    let Some(cluster) = with_files(3) else { return };
    let (top, mds) = (cluster.mount(0), cluster.pid("mds"));
    let (table, at) = locate(&cluster, "blobs", &data(1)[10 * KIB..][..16]);
    let old = (ino(&table), fs::read(&table).unwrap());
    fail_reads(&cluster, (&table, at), FOR_GOOD);
    cluster.plait(["backup"]).arg(cluster.scratch().join("backup")).ok();
    fsck(&cluster, &[], DAMAGED).expect(&["damaged_record /1"]);
    assert_eio(fs::read(top.join("1")));
    fs::remove_file(top.join("1")).unwrap();
    [0, 2].into_iter().for_each(|n| assert_holds(&top.join(n.to_string()), &data(n)));
    assert_eq!(cluster.pid("mds"), mds);
    let kept = list(&store(&cluster).join("damaged")).into_iter().find(|file| ino(file) == old.0);
    assert_holds(&kept.expect("the old file is kept"), &old.1);
}

/// The page that has the last record has the start of the file's index too.
#[test]
fn a_bad_sector_in_an_index_costs_only_the_records_beside_it() {
    let Some(cluster) = with_files(300) else { return };
    let (table, at) = locate(&cluster, "blobs", &data(299)[20 * KIB - 16..]);
    fail_range(&cluster, (&table, at..at + 100), FOR_GOOD);
    fsck(&cluster, &[], DAMAGED).expect(&["damaged_record /299"]);
    (0..299).for_each(|n| assert_holds(&cluster.mount(0).join(n.to_string()), &data(n)));
}

#[test]
fn a_bad_sector_is_found_behind_a_damaged_block() {
    let Some(cluster) = with_files(5) else { return };
    damage_block(&cluster, "blobs", &data(0)[..16]);
    let (table, at) = locate(&cluster, "blobs", &data(3)[10 * KIB..][..16]);
    fail_reads(&cluster, (&table, at), FOR_GOOD);
    fsck(&cluster, &[], DAMAGED).expect(&["damaged_record /0", "damaged_record /3"]);
    assert_holds(&cluster.mount(0).join("4"), &data(4));
}

#[test]
fn the_mds_starts_with_a_bad_sector_in_the_top_directorys_inode() {
    let Some(cluster) = on_a_failing_disk() else { return };
    let file = |n: u64| cluster.mount(0).join(n.to_string());
    cluster.up();
    (0..400).for_each(|n| fs::write(file(n), n.to_string()).unwrap());
    cluster.down();
    flush(&cluster);
    let table = list(&store(&cluster).join("db/keyspaces/1/tables")).remove(0);
    fail_reads(&cluster, (&table, 0), FOR_GOOD);
    repair_lost_root(&cluster);
    assert_holds(&file(399), b"399");
}

#[test]
fn a_check_gives_nothing_up_for_an_error_that_passes() {
    let Some(cluster) = with_files(3) else { return };
    let (table, _) = locate(&cluster, "blobs", &data(0)[..16]);
    // The check, the search for bad pages, the copy and its second try each read that byte once.
    for failures in 1..=3 {
        fail_reads(&cluster, (&table, 0), failures);
        fsck(&cluster, &[], CLEAN);
    }
    assert!(!store(&cluster).join("damaged").exists());
}

#[test]
fn a_check_gives_nothing_up_of_a_file_that_is_largely_unreadable_or_lacks_its_trailer() {
    let Some(cluster) = with_files(10) else { return };
    let (table, _) = locate(&cluster, "blobs", &data(0)[..16]);
    let (end, before) = (table.metadata().unwrap().len() as usize, list(&store(&cluster)));
    for bytes in [0..100 * KIB, end - 32..end] {
        fail_range(&cluster, (&table, bytes), FOR_GOOD);
        assert_has(&cluster.plait(["fsck", "--repair"]).fails(), "disk failed");
        assert_has(&cluster.log("mds"), &format!("cannot read the file {}", table.display()));
        assert_eq!(list(&store(&cluster)), before);
    }
    fail_reads(&cluster, (&table, 0), 0);
    fsck(&cluster, &[], CLEAN);
    assert_holds(&cluster.mount(0).join("0"), &data(0));
}

#[test]
fn a_bad_sector_is_given_up_once_it_has_been_overwritten() {
    let Some(cluster) = with_files(3) else { return };
    cluster.down();
    let (table, at) = locate(&cluster, "blobs", &data(1)[KIB..][..16]);
    fs::File::options()
        .write(true)
        .open(table)
        .unwrap()
        .write_all_at(&[0; 4096], at as u64)
        .unwrap();
    cluster.up();
    fsck(&cluster, &[], DAMAGED).expect(&["damaged_record /1"]);
    assert_holds(&cluster.mount(0).join("2"), &data(2));
}

#[test]
fn a_passing_read_error_does_not_let_a_removal_take_the_other_links() {
    const ROUNDS: u64 = 12;
    let Some(cluster) = on_a_failing_disk() else { return };
    // Each round has its own file, because a removal that succeeds takes the inode into memory.
    let links =
        |round| ["kept", "removed"].map(|name| cluster.mount(0).join(format!("{name}{round}")));
    let mark = |round| 0x1122_3344_5500 + round;
    cluster.up();
    // These keep the other inodes out of the block that has the root's.
    (0..100).for_each(|n| fs::write(cluster.mount(0).join(n.to_string()), "").unwrap());
    for round in 1..=ROUNDS {
        let [kept, removed] = links(round);
        fs::write(&kept, "kept").and_then(|()| fs::hard_link(&kept, removed)).unwrap();
        let time = std::time::UNIX_EPOCH + std::time::Duration::from_secs(mark(round));
        fs::File::open(kept).unwrap().set_modified(time).unwrap();
    }
    cluster.down();
    flush(&cluster);
    let mut refusals = 0;
    for failures in 1..=ROUNDS {
        cluster.up();
        let [kept, removed] = links(failures);
        let (table, at) = locate(&cluster, "inodes", &mark(failures).to_le_bytes());
        fail_reads(&cluster, (&table, at), failures);
        let is_refused = u64::from(fs::remove_file(removed).is_err());
        fail_reads(&cluster, (&table, at), 0);
        let found = kept.metadata().map(|file| (file.len(), file.nlink()));
        assert_eq!(found.ok(), Some((4, 1 + is_refused)), "after {failures} failed reads");
        refusals += is_refused;
        fsck(&cluster, &[], CLEAN);
        cluster.down();
    }
    assert!(refusals > 0, "no removal has met the error");
}

/// Overwrites the file 2 until a compaction has failed to read the first of three files.
fn compact_past_read_errors(failures: u64) -> Option<Cluster> {
    let cluster = with_files(3)?;
    let (top, mds) = (cluster.mount(0), cluster.pid("mds"));
    let (table, _) = locate(&cluster, "blobs", &data(0)[..16]);
    fail_reads(&cluster, (&table, 0), failures);
    let mut last = 2;
    while !cluster.log("mds").contains("has been opened anew") {
        assert!(last < 20_000, "no compaction has come");
        for _ in 0..100 {
            last += 1;
            fs::write(top.join("2"), data(last)).unwrap();
        }
    }
    fs::File::open(top.join("2")).unwrap().sync_all().unwrap();
    assert_eq!(cluster.pid("mds"), mds);
    cluster.down();
    cluster.up();
    assert_holds(&top.join("1"), &data(1));
    assert_holds(&top.join("2"), &data(last));
    Some(cluster)
}

#[test]
fn the_mds_outlasts_a_compaction_that_meets_a_passing_read_error() {
    let Some(cluster) = compact_past_read_errors(1) else { return };
    fsck(&cluster, &[], CLEAN);
    assert_holds(&cluster.mount(0).join("0"), &data(0));
}

#[test]
fn the_mds_outlasts_a_compaction_that_meets_a_bad_sector() {
    let Some(cluster) = compact_past_read_errors(FOR_GOOD) else { return };
    assert_eio(fs::read(cluster.mount(0).join("0")));
    fsck(&cluster, &[], DAMAGED).expect(&["damaged_record /0"]);
}
