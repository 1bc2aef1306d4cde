//! Disks that run out of room: a target's, and that of the MDS.

use std::fs::{self, File};
use std::io::Write;
use std::path::Path;

use plait_harness::{Cluster, Signal, eventually};
use rustix::fs::OFlags;
use rustix::io::{Errno, Result};

use crate::descriptor::{Descriptor, synced, write_file};
use crate::disk::{Disk, mount_tmpfs};
use crate::{KIB, MIB, assert_holds, both, can_make_disks, cluster, df, errno, laid_out, noise};

const TARGET_MEBIBYTES: usize = 16;
const CHUNK: usize = 256 * KIB;
const ON_TARGET_0: &str = "-c 1 -i 0";

fn with_small_disk(server: &str, mebibytes: usize) -> (Cluster, Disk) {
    let cluster = cluster().prepare();
    let disk = Disk::new(&cluster, server, mebibytes);
    cluster.up();
    (cluster, disk)
}

fn truncate(path: &Path, size: usize) {
    File::options().write(true).open(path).unwrap().set_len(size as u64).unwrap();
}

/// Overfills the target through `put`, whose success is a promise that the chunk is stored.
fn overfill(flags: OFlags, shared: bool, put: fn(&mut Descriptor, usize, &[u8]) -> Result<()>) {
    if !can_make_disks() {
        return;
    }
    let (cluster, disk) = with_small_disk("oss0", TARGET_MEBIBYTES);
    let room = disk.available_bytes();
    let [here, there] = laid_out(&cluster, "file", ON_TARGET_0);
    let data = noise(TARGET_MEBIBYTES * MIB);
    let mut file = Descriptor::open(&here, OFlags::RDWR | flags).unwrap();
    let sharer = shared.then(|| synced(&there, &data[..1]));
    let failure = (0..).step_by(CHUNK).zip(data.chunks(CHUNK)).find_map(|(offset, chunk)| {
        put(&mut file, offset, chunk).err().map(|error| (offset, error))
    });
    let (stored, error) = failure.expect("more was accepted than the disk holds");
    assert_eq!(error, Errno::NOSPC);
    assert!(stored + MIB > room, "only {stored} bytes were accepted of {room}");
    drop((file, sharer));
    assert!(Descriptor::new(&there).read(0, stored).unwrap() == data[..stored]);

    fs::remove_file(&there).unwrap();
    eventually("the space is free", 20, || disk.available_bytes() + CHUNK > room);
    let [here, there] = laid_out(&cluster, "next", ON_TARGET_0);
    synced(&here, &data[..room / 2]);
    assert_holds(&there, &data[..room / 2]);
}

#[test]
fn a_full_target_fails_buffered_writes_by_fsync() {
    overfill(OFlags::empty(), false, |file, at, data| file.write(at, data).and(file.fsync()));
}

#[test]
fn a_full_target_fails_direct_writes_at_once() {
    overfill(OFlags::DIRECT, false, Descriptor::write);
}

#[test]
fn a_full_target_fails_shared_writes_at_once() {
    overfill(OFlags::empty(), true, Descriptor::write);
}

#[test]
fn a_full_target_fails_mapped_writes_by_fsync() {
    overfill(OFlags::empty(), false, |file, at, data| file.store(at, data).and(file.fsync()));
}

#[test]
fn a_full_target_fails_the_close_and_keeps_a_small_file_whole() {
    if !can_make_disks() {
        return;
    }
    let (cluster, disk) = with_small_disk("oss0", TARGET_MEBIBYTES);
    let names = ["written", "mapped", "reserved", "small"];
    let [written, mapped, reserved, small] = names.map(|n| laid_out(&cluster, n, ON_TARGET_0));
    let data = noise(300 * KIB);
    disk.fill();

    assert_eq!(write_file(&written[0], &data), Err(Errno::NOSPC));
    assert!(data.starts_with(&fs::read(&written[1]).unwrap()), "the size is not what landed");
    let mut file = Descriptor::new(&mapped[0]);
    assert_eq!(file.store(0, &data).and(file.close()), Err(Errno::NOSPC));
    assert_eq!(Descriptor::new(&reserved[0]).allocate(0, MIB), Err(Errno::NOSPC));

    let (head, tail) = data.split_at(50 * KIB);
    let mut file = synced(&small[0], head);
    assert_eq!(file.write(head.len(), tail).and(file.close()), Err(Errno::NOSPC));
    small.iter().for_each(|path| assert_holds(path, head));
    disk.unfill();
    let mut file = Descriptor::new(&small[1]);
    file.write(head.len(), tail).and(file.fsync()).unwrap();
    assert_holds(&small[0], &data);
}

/// Whether all of a batch of new files keep off the first target.
fn new_files_avoid_target_0(cluster: &Cluster) -> bool {
    let paths = [(); 8].map(|()| cluster.mount(1).join(fastrand::u64(..).to_string()));
    paths.iter().for_each(|path| fs::write(path, "").unwrap());
    let layouts = cluster.plait(["getstripe", "--json"]).args(paths).json();
    let components = layouts.as_array().unwrap().iter().flat_map(|l| l["components"].as_array());
    components.flatten().all(|part| part["targets"] == serde_json::json!([1]))
}

#[test]
fn a_target_without_inodes_is_full_too() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().prepare();
    mount_tmpfs(&cluster.dir().join("oss0"), "size=64m,nr_inodes=270");
    cluster.up();
    fs::create_dir(cluster.mount(0).join("dir")).unwrap();
    let [here, there] = laid_out(&cluster, "dir", ON_TARGET_0);
    let data = noise(100 * KIB);
    let failure =
        (0..20).find_map(|n| Some((n, write_file(&here.join(n.to_string()), &data).err()?)));
    let (stored, error) = failure.expect("more objects were made than there are inodes");
    assert!(stored > 0 && error == Errno::NOSPC, "{error} after {stored} files");
    (0..stored).for_each(|n| assert_holds(&there.join(n.to_string()), &data));
    eventually("new files avoid it", 20, || new_files_avoid_target_0(&cluster));

    fs::remove_dir_all(&there).unwrap();
    let free = || df(&cluster)["targets"][0]["free_inodes"].as_u64().unwrap();
    eventually("the inodes are free", 20, || free() >= stored);
    write_file(&laid_out(&cluster, "next", ON_TARGET_0)[0], &data).unwrap();
}

#[test]
fn a_full_target_is_avoided_restarts_and_gives_its_space_back() {
    if !can_make_disks() {
        return;
    }
    let (cluster, disk) = with_small_disk("oss0", TARGET_MEBIBYTES);
    let data = noise(2 * MIB);
    let names = ["kept", "halved", "emptied", "removed"];
    let [kept, halved, emptied, removed] = names.map(|name| {
        let [here, there] = laid_out(&cluster, name, ON_TARGET_0);
        synced(&here, &data);
        there
    });
    assert!(!new_files_avoid_target_0(&cluster));
    disk.fill();
    eventually("new files avoid it", 20, || new_files_avoid_target_0(&cluster));
    synced(&cluster.mount(0).join("elsewhere"), &noise(2 * TARGET_MEBIBYTES * MIB));

    for signal in [Signal::TERM, Signal::KILL] {
        cluster.kill("oss0", signal);
        disk.fill();
        cluster.up();
    }
    let frees = |what: &str, change: &dyn Fn()| {
        disk.fill();
        change();
        eventually(&format!("{what} frees space"), 20, || disk.available_bytes() >= MIB - CHUNK);
    };
    frees("shrinking", &|| truncate(&halved, MIB));
    frees("emptying", &|| truncate(&emptied, 0));
    frees("removing", &|| fs::remove_file(&removed).unwrap());
    assert_holds(&halved, &data[..MIB]);
    assert_holds(&kept, &data);
}

const MDS_MEBIBYTES: usize = 64;

/// Removing and truncating work, also after restarts, and free the objects.
fn clean_up_on_a_full_mds(cluster: &Cluster, large: &[u8]) {
    let [here, there] = both(cluster, "large");
    assert_eq!(errno(fs::create_dir(cluster.mount(1).join("more"))), Err(Errno::NOSPC));
    for (signal, size) in [(Signal::KILL, MIB), (Signal::TERM, 0)] {
        truncate(&here, size);
        assert_holds(&there, &large[..size]);
        cluster.kill("mds", signal);
        cluster.up();
    }
    fs::remove_file(here).unwrap();
    fs::remove_dir_all(cluster.mount(1).join("small")).unwrap();
    File::open(cluster.mount(1)).unwrap().sync_all().unwrap();
    eventually("the objects go", 20, || (0..2).all(|n| crate::objects(cluster, n).is_empty()));
}

fn await_room_on_the_mds(cluster: &Cluster) {
    let ([here, there], data) = (both(cluster, "again"), noise(60 * KIB));
    eventually("the MDS has room", 30, || write_file(&here, &data).is_ok());
    assert_holds(&there, &data);
}

#[test]
fn an_mds_that_its_users_have_filled_lets_them_delete() {
    if !can_make_disks() {
        return;
    }
    let (cluster, _disk) = with_small_disk("mds", MDS_MEBIBYTES);
    let (large, data) = (noise(2 * MIB), noise(60 * KIB));
    synced(&cluster.mount(0).join("large"), &large);
    let [here, there] = both(&cluster, "small");
    fs::create_dir(&here).unwrap();
    let put = |n: usize| -> std::io::Result<()> {
        let mut file = File::create(here.join(n.to_string()))?;
        file.write_all(&data).and_then(|()| file.sync_data())
    };
    let (stored, error) = (0..).find_map(|n| Some((n, errno(put(n)).err()?))).unwrap();
    assert_eq!(error, Errno::NOSPC);
    assert!(stored * data.len() > MDS_MEBIBYTES * MIB / 4, "only {stored} files fit");
    (0..stored).for_each(|n| assert_holds(&there.join(n.to_string()), &data));

    clean_up_on_a_full_mds(&cluster, &large);
    await_room_on_the_mds(&cluster);
}

#[test]
fn an_mds_whose_disk_another_program_has_filled_goes_on() {
    if !can_make_disks() {
        return;
    }
    let (cluster, disk) = with_small_disk("mds", MDS_MEBIBYTES);
    let (large, pid) = (noise(2 * MIB), cluster.pid("mds"));
    synced(&cluster.mount(0).join("large"), &large);
    let small = cluster.mount(0).join("small");
    fs::create_dir(&small).unwrap();
    (0..500).for_each(|n| fs::write(small.join(n.to_string()), "small").unwrap());

    disk.fill();
    // At once, before the MDS can have looked at its disk, and enough to need new blocks.
    (0..250).for_each(|n| fs::remove_file(small.join(n.to_string())).unwrap());
    assert_eq!(cluster.try_pid("mds"), Some(pid));
    let probe = || errno(fs::create_dir(small.join(format!("probe{}", fastrand::u64(..)))));
    eventually("the MDS takes nothing new", 10, || probe() == Err(Errno::NOSPC));
    clean_up_on_a_full_mds(&cluster, &large);
    disk.unfill();
    await_room_on_the_mds(&cluster);
}
