//! Devices that fail writes, and objects that are no longer whole.

use std::fs::{self, File};
use std::path::Path;

use plait_harness::{Cluster, Cmd, Signal, eventually, require_tool};
use rustix::fs::{SeekFrom, seek};
use rustix::io::Errno;

use crate::descriptor::{Descriptor, synced, write_file};
use crate::disk::Disk;
use crate::{
    KIB, MIB, assert_holds, both, can_make_disks, cluster, errno, laid_out, noise, objects, status,
};

/// A loop device passes on why its image cannot be written.
#[track_caller]
fn assert_failed(result: Result<(), Errno>) {
    assert!(matches!(result, Err(Errno::IO | Errno::NOSPC)), "{result:?}");
}

/// The kernel reports a failed writeback once, and then calls the pages clean.
#[test]
fn a_failed_sync_of_an_object_stays_failed() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().oss(1).prepare();
    let disk = Disk::new(&cluster, "oss0", 32);
    cluster.up();
    let ([here, there], data) = (both(&cluster, "file"), noise(2 * MIB));
    synced(&cluster.mount(0).join("bystander"), &data);
    let mut file = synced(&here, &data[..MIB]);

    disk.fail_writes();
    file.write(MIB, &data[MIB..]).unwrap();
    assert_failed(file.fsync());
    assert_failed(file.fsync());
    disk.heal();
    assert_failed(file.fsync());
    assert_failed(Descriptor::new(&there).fsync());
    Descriptor::new(&cluster.mount(1).join("bystander")).fsync().unwrap();

    // The next server gets no error from its kernel. As on Linux, one newcomer is told.
    cluster.kill("oss0", Signal::KILL);
    cluster.up();
    assert_failed(Descriptor::new(&there).fsync());
    assert_failed(file.fsync());
    assert!(status(&cluster)["suspects"].as_u64() > Some(0));
    drop(file);

    // Written anew, the file has nothing left to have lost.
    write_file(&there, &data).unwrap();
    Descriptor::new(&there).fsync().unwrap();
    cluster.kill("oss0", Signal::KILL);
    disk.power_cycle();
    cluster.up();
    assert_holds(&here, &data);
    assert_holds(&cluster.mount(1).join("bystander"), &data);
}

/// The server that took the writes never learns that they failed.
#[test]
fn a_writeback_that_fails_between_two_servers_is_reported() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().oss(1).options("max_dirty=0").prepare();
    let disk = Disk::new(&cluster, "oss0", 32);
    cluster.up();
    let mut file = synced(&cluster.mount(0).join("file"), &noise(MIB));
    disk.fail_writes();
    file.write(MIB, &noise(MIB)).unwrap();
    cluster.kill("oss0", Signal::KILL);
    Cmd::new("sync").arg("-f").arg(cluster.dir().join("oss0")).fails();
    disk.heal();
    cluster.up();
    assert_failed(file.fsync());
    assert_failed(file.fsync());
}

/// After a restart the journal reads back whole from the page cache, though the disk lacks part
/// of it. So whatever `fsync` says from then on is checked by a power cut.
#[test]
fn a_failed_sync_of_the_mds_never_becomes_a_promise() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().oss(1).prepare();
    let disk = Disk::new(&cluster, "mds", 64);
    cluster.up();
    let data = noise(60 * KIB);
    let [before, during, after] = ["before", "during", "after"].map(|name| both(&cluster, name));
    synced(&before[0], &data);
    let mut file = synced(&during[0], b"x");

    disk.fail_writes();
    let first_mds = cluster.try_pid("mds");
    let first_try = std::thread::scope(|scope| {
        let syncing = scope.spawn(|| {
            // The disk takes writes to blocks that ext4 had set aside before it began to fail.
            for _ in 0..64 {
                file.write(0, &data).and(file.fsync())?;
                if cluster.try_pid("mds") != first_mds {
                    break;
                }
            }
            std::io::Result::Ok(())
        });
        eventually("the MDS stops", 20, || cluster.try_pid("mds").is_none());
        disk.heal();
        cluster.up();
        syncing.join().unwrap()
    });
    let promised = first_try.or(file.fsync()).is_ok();
    drop(file);
    synced(&after[0], &data);

    cluster.kill("mds", Signal::KILL);
    disk.power_cycle();
    cluster.up();
    assert_holds(&before[1], &data);
    assert_holds(&after[1], &data);
    if promised {
        assert_holds(&during[1], &data);
    }
}

fn restart_oss1(cluster: &Cluster) {
    cluster.kill("oss1", Signal::KILL);
    cluster.up();
}

/// Harms the second of a file's two objects. `at_rest`: only after its writer has long gone.
fn lose_an_object(harm: fn(&Path), at_rest: bool) {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().options("data_cache=0").start();
    let ([here, there], data) = (laid_out(&cluster, "file", "-o 0,1 -S 1M"), noise(2 * MIB));
    let mut writer = Some(synced(&here, &data));
    if at_rest {
        writer.take().unwrap().close().unwrap();
        cluster.down();
        cluster.up();
    }
    let [object] = &objects(&cluster, 1)[..] else { panic!("one object was expected") };
    harm(object);
    // The server may have it open still.
    let read = errno(fs::read(&there));
    assert!(read == Err(Errno::IO) || read.as_ref() == Ok(&data), "it reads as a hole");

    restart_oss1(&cluster);
    let mut reader = Descriptor::new(&there);
    for reader in writer.iter_mut().chain([&mut reader]) {
        assert_eq!(reader.read(2 * MIB - KIB, KIB), Err(Errno::IO));
    }
    drop((writer, reader));
    for path in [&here, &there] {
        assert_eq!(fs::metadata(path).unwrap().len(), data.len() as u64);
        assert_eq!(errno(fs::read(path)).map(drop), Err(Errno::IO));
    }
    assert!(Descriptor::new(&here).read(0, MIB).unwrap() == data[..MIB]);
    // A write past the loss must not turn it into a hole.
    let mut file = Descriptor::new(&here);
    assert_eq!(file.write(3 * MIB, b"more").and(file.close()), Err(Errno::IO));
    assert_eq!(Descriptor::new(&there).read(2 * MIB - KIB, KIB), Err(Errno::IO));

    write_file(&there, &data).unwrap();
    assert_holds(&here, &data);
}

fn remove(object: &Path) {
    fs::remove_file(object).unwrap();
}

fn shorten(object: &Path) {
    File::options().write(true).open(object).unwrap().set_len(MIB as u64 / 2).unwrap();
}

#[test]
fn an_object_that_is_removed_at_rest_reads_as_eio() {
    lose_an_object(remove, true);
}

#[test]
fn an_object_that_is_shortened_at_rest_reads_as_eio() {
    lose_an_object(shorten, true);
}

#[test]
fn an_object_that_is_removed_right_after_fsync_reads_as_eio() {
    lose_an_object(remove, false);
}

#[test]
fn an_object_that_is_shortened_right_after_fsync_reads_as_eio() {
    lose_an_object(shorten, false);
}

/// `cp` and `tar` would leave such a hole out, and succeed.
#[test]
fn a_seek_takes_no_lost_data_for_a_hole() {
    if !require_tool("python3") {
        return;
    }
    for harm in [remove, shorten] {
        let cluster = cluster().options("data_cache=0").start();
        let paths = laid_out(&cluster, "file", "-o 0,1 -S 1M");
        let mut writers = paths.each_ref().map(|path| Descriptor::new(path));
        let reader = File::open(&paths[1]).unwrap();
        for (turn, piece) in noise(2 * MIB).chunks(32 * KIB).enumerate() {
            writers[turn % 2].write(turn * 32 * KIB, piece).unwrap();
        }
        writers[0].fsync().unwrap();
        cluster.kill("oss1", Signal::KILL);
        objects(&cluster, 1).iter().for_each(|object| harm(object));
        cluster.up();
        for to in [SeekFrom::Data, SeekFrom::Hole] {
            assert_eq!(seek(&reader, to((2 * MIB - KIB) as u64)), Err(Errno::IO));
        }
    }
}

/// While nodes share a file, only its objects know its size.
#[test]
fn a_shared_file_keeps_the_size_of_its_fsync_when_an_object_is_lost() {
    if !require_tool("python3") {
        return;
    }
    for harm in [remove, shorten] {
        let cluster = cluster().options("data_cache=0").start();
        let (paths, data) = (laid_out(&cluster, "file", "-o 0,1 -S 1M"), noise(2 * MIB));
        let mut writers = paths.each_ref().map(|path| Descriptor::new(path));
        for (turn, piece) in data.chunks(32 * KIB).enumerate() {
            writers[turn % 2].write(turn * 32 * KIB, piece).unwrap();
        }
        writers[0].fsync().unwrap();
        cluster.kill("oss1", Signal::KILL);
        objects(&cluster, 1).iter().for_each(|object| harm(object));
        cluster.up();
        let check = || {
            for path in &paths {
                assert_eq!(fs::metadata(path).unwrap().len(), data.len() as u64);
                assert_eq!(errno(fs::read(path)).map(drop), Err(Errno::IO));
            }
        };
        check();
        drop(writers);
        cluster.settle();
        check();
    }
}

#[test]
fn fsync_fails_for_an_object_that_was_removed_behind_its_running_server() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().oss(1).start();
    let mut file = synced(&cluster.mount(0).join("file"), &noise(MIB));
    objects(&cluster, 0).iter().for_each(|object| remove(object));
    assert_eq!(file.write(0, b"more").and(file.fsync()), Err(Errno::IO));
}

#[test]
fn fsync_fails_for_an_object_that_was_cut_back_to_its_last_sync() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().oss(1).start();
    let mut file = synced(&cluster.mount(0).join("file"), &noise(MIB / 2));
    file.write(MIB / 2, &noise(32 * KIB)).unwrap();
    // The reader makes the writer send its data.
    assert_eq!(fs::read(cluster.mount(1).join("file")).unwrap().len(), MIB / 2 + 32 * KIB);
    objects(&cluster, 0).iter().for_each(|object| shorten(object));
    assert_eq!(file.fsync(), Err(Errno::IO));
}

#[test]
fn fsync_fails_for_an_object_that_was_removed_between_two_servers() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    let [path, _] = laid_out(&cluster, "file", "-o 1");
    let mut file = synced(&path, &noise(MIB));
    objects(&cluster, 1).iter().for_each(|object| remove(object));
    restart_oss1(&cluster);
    assert_eq!(file.fsync(), Err(Errno::IO));
}

#[test]
fn an_object_that_is_removed_before_any_sync_reads_as_eio() {
    let cluster = cluster().options("data_cache=0").start();
    let [here, there] = laid_out(&cluster, "file", "-o 0,1 -S 1M");
    fs::write(&here, noise(2 * MIB)).unwrap();
    cluster.kill("oss1", Signal::KILL);
    objects(&cluster, 1).iter().for_each(|object| remove(object));
    cluster.up();
    for _before_then_after_settling in 0..2 {
        for _ in 0..20 {
            assert_eq!(errno(fs::read(&there)).map(drop), Err(Errno::IO));
        }
        cluster.settle();
    }
    assert!(cluster.plait(["fsck", "--json"]).output().stdout.contains("missing_object"));
    let lines = cluster.log("oss1").matches("ERROR").count();
    assert!((1..10).contains(&lines), "{lines} errors were logged for 40 reads");
    for (name, text) in cluster.logs() {
        assert!(!text.contains("TargetId("), "{name} has a debug form: {text}");
    }
}
