//! A mount's memory stays near its configured caches, whatever passes through it.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::path::Path;

use plait_harness::{Cluster, setting};

use crate::cluster;

const MIB: usize = 1 << 20;
/// What a mount may use beside its caches.
const ALLOWANCE_MIB: usize = 200;
const FILES_PER_DIRECTORY: usize = 1000;

fn stream(from: &Path, to: &Path, mebibytes: usize) {
    let (mut block, mut back) = (vec![0; MIB], vec![0; MIB]);
    fastrand::fill(&mut block);
    let mut file = File::create(from).unwrap();
    for n in 0..mebibytes {
        block[..8].copy_from_slice(&n.to_le_bytes());
        file.write_all(&block).unwrap();
    }
    drop(file);
    let mut file = File::open(to).unwrap();
    for n in 0..mebibytes {
        block[..8].copy_from_slice(&n.to_le_bytes());
        file.read_exact(&mut back).unwrap();
        assert!(back == block, "mebibyte {n} differs");
    }
}

/// The number of files below `dir`, and their bytes.
fn walk(dir: &Path) -> (usize, u64) {
    fs::read_dir(dir).unwrap().map(Result::unwrap).fold((0, 0), |(files, bytes), entry| {
        let meta = entry.metadata().unwrap();
        let found = if meta.is_dir() { walk(&entry.path()) } else { (1, meta.len()) };
        (files + found.0, bytes + found.1)
    })
}

fn check_peaks(cluster: &Cluster, limit_mib: usize, after: &str) {
    for mount in ["mnt0", "mnt1"] {
        let status = fs::read_to_string(format!("/proc/{}/status", cluster.pid(mount))).unwrap();
        let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
        let peak_mib = peak.trim_end_matches("kB").trim().parse::<usize>().unwrap() / 1024;
        println!("{mount} peaked at {peak_mib} MiB of {limit_mib} after {after}");
        assert!(peak_mib <= limit_mib, "{mount} used too much memory");
    }
}

#[test]
fn streaming_and_walking() {
    let data_mib = setting("PLAIT_TEST_DATA_CACHE_MIB", 32);
    let meta_mib = setting("PLAIT_TEST_META_CACHE_MIB", 4);
    let cluster = cluster().options(&format!("data_cache={data_mib}M,meta_cache={meta_mib}M"));
    let (cluster, limit_mib) = (cluster.start(), data_mib + meta_mib + ALLOWANCE_MIB);
    let (a, b) = (cluster.mount(0), cluster.mount(1));

    let mebibytes = setting("PLAIT_TEST_STREAM_MIB", 768);
    stream(&a.join("stream"), &b.join("stream"), mebibytes);
    check_peaks(&cluster, limit_mib, &format!("streaming {mebibytes} MiB"));

    let files = setting("PLAIT_TEST_FILES", 15_000);
    for n in 0..files {
        let dir = a.join(format!("tree/{}", n / FILES_PER_DIRECTORY));
        if n % FILES_PER_DIRECTORY == 0 {
            fs::create_dir_all(&dir).unwrap();
        }
        fs::write(dir.join(format!("a-file-with-number-{n}")), "x").unwrap();
    }
    for mount in [&b, &a] {
        assert_eq!(walk(&mount.join("tree")), (files, files as u64));
    }
    check_peaks(&cluster, limit_mib, &format!("walking {files} files"));
}
