//! Space that is reserved, freed and counted.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use plait_harness::{Cmd, eventually, require_tool};
use rustix::fs::statvfs;
use rustix::io::Errno;

use crate::descriptor::{Descriptor, synced};
use crate::disk::Disk;
use crate::{KIB, MIB, assert_holds, both, can_make_disks, cluster, df, laid_out, noise, objects};

fn bytes_taken(path: &Path) -> usize {
    fs::metadata(path).unwrap().blocks() as usize * 512
}

#[test]
fn a_shrink_frees_what_was_reserved_past_the_new_end() {
    let cluster = cluster().start();
    let on_targets = || -> usize {
        [0, 1].iter().flat_map(|n| objects(&cluster, *n)).map(|path| bytes_taken(&path)).sum()
    };
    let [here, there] = laid_out(&cluster, "file", "-c 2 -S 1M");
    for reserve in [r#"fallocate -l 40M "$1""#, r#"fallocate -n -l 40M "$1""#] {
        Cmd::shell(reserve).arg(&here).ok();
        assert!(on_targets() >= 40 * MIB);
        File::options().write(true).open(&here).unwrap().set_len(3 * MIB as u64).unwrap();
        for taken in [on_targets(), bytes_taken(&there)] {
            assert!((3 * MIB..4 * MIB).contains(&taken), "{reserve}: {taken} bytes");
        }
        assert_holds(&there, &vec![0; 3 * MIB]);
    }
}

#[test]
fn the_room_of_a_removed_or_emptied_file_is_there_for_the_next_write() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().oss(1).prepare();
    let disk = Disk::new(&cluster, "oss0", 16);
    cluster.up();
    let (source, data) = (cluster.scratch().join("source"), noise(disk.available_bytes() * 3 / 4));
    fs::write(&source, &data).unwrap();
    let work = r#"cd "$2"; put() { dd if="$1" of="$2" bs=1M conv=fsync status=none; }
        put "$1" old; rm old; put "$1" new; put "$1" new; : >new; fallocate -l "$3" open
        exec 3<open; rm open; sleep 3; exec 3<&-; put "$1" last"#;
    Cmd::shell(&format!("set -e; {work}"))
        .arg(&source)
        .arg(cluster.mount(0))
        .arg(data.len().to_string())
        .ok();
}

#[test]
fn fallocate_reserves_room_in_a_small_file() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().oss(1).prepare();
    let [mds, target] =
        [("mds", 64), ("oss0", 16)].map(|(name, size)| Disk::new(&cluster, name, size));
    cluster.up();
    let ([here, there], data) = (both(&cluster, "file"), noise(32 * KIB));
    let mut file = Descriptor::new(&here);
    file.allocate(0, data.len()).unwrap();
    target.fill();
    // Room for the store to go on, and too little for the MDS to take new data.
    let filler = cluster.dir().join("mds/lost+found/filler");
    Descriptor::new(&filler).allocate(0, mds.available_bytes() - 12 * MIB).unwrap();
    eventually("the MDS is full", 20, || {
        File::create(cluster.mount(1).join(fastrand::u64(..).to_string())).is_err()
    });
    file.write(0, &data).and(file.fsync()).unwrap();
    assert_holds(&there, &data);
}

#[test]
fn a_write_past_what_a_target_allows_fails_at_once_and_harms_nothing() {
    if !can_make_disks() {
        return;
    }
    let cluster = cluster().oss(1).prepare();
    let _disk = Disk::new(&cluster, "oss0", 64);
    cluster.up();
    let [here, there] = laid_out(&cluster, "file", "-c 1");
    let (mut file, last_block) = (synced(&here, b"head"), (16 << 40) - 8 * KIB);
    assert_eq!(file.write(17 << 40, b"far"), Err(Errno::FBIG));
    assert_eq!(file.allocate(17 << 40, KIB), Err(Errno::FBIG));
    file.write(last_block, b"near").and(file.close()).unwrap();
    assert_eq!(Descriptor::new(&there).read(last_block, KIB).unwrap(), b"near");
}

#[test]
fn df_counts_a_disk_once_for_all_its_targets() {
    let cluster = cluster().oss(3).start();
    let bytes = |path: &Path| statvfs(path).map(|space| space.f_blocks * space.f_frsize).unwrap();
    assert_eq!(df(&cluster)["summary"]["total_bytes"], bytes(cluster.dir()));
    assert_eq!(bytes(&cluster.mount(0)) >> 20, bytes(cluster.dir()) >> 20);
}

#[test]
fn st_blocks_counts_what_a_writer_has_buffered() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().options("flush_after=60s").start();
    let [here, there] = both(&cluster, "file");
    let mut file = Descriptor::new(&here);
    file.write(0, &noise(500 * KIB)).unwrap();
    for path in [here, there] {
        assert!(bytes_taken(&path) >= 500 * KIB, "{path:?} takes {}", bytes_taken(&path));
    }
}
