//! What the store does for a request grows with the request, not with the past or with the file.

use crate::editing::{replace_store, up_unchecked};
use crate::engine::edit_tables;
use crate::*;

fn of_mds(cluster: &Cluster, file: &str) -> String {
    fs::read_to_string(format!("/proc/{}/{file}", cluster.pid("mds"))).unwrap()
}

fn bytes_written(cluster: &Cluster) -> usize {
    let io = of_mds(cluster, "io");
    io.lines().find_map(|line| line.strip_prefix("wchar: ")).unwrap().parse().unwrap()
}

fn cpu_ticks(cluster: &Cluster) -> u64 {
    let stat = of_mds(cluster, "stat");
    let fields = stat.rsplit(") ").next().unwrap().split(' ');
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().unwrap()).sum()
}

#[test]
fn a_queue_costs_no_more_after_many_items() {
    let cluster = cluster().oss(1).mounts(2).start();
    let queues = ["new", "used"];
    queues.iter().for_each(|queue| fs::create_dir(cluster.mount(0).join(queue)).unwrap());
    let used = ino(&cluster.mount(0).join("used"));
    cluster.down();
    edit_tables(&cluster, |table| {
        let names = table("names");
        let key = |n: u64| [&b"n"[..], &used.to_be_bytes(), &(n << 40).to_be_bytes()].concat();
        (1..50_000).for_each(|n| names.remove(key(n)).unwrap());
    });
    cluster.up();
    let pass = |queue, items: std::ops::Range<u32>| {
        let before = cpu_ticks(&cluster);
        for item in items.map(|item| item.to_string()) {
            fs::create_dir(cluster.mount(0).join(queue).join(&item)).unwrap();
            let there = cluster.mount(1).join(queue);
            assert_eq!(list(&there), [there.join(&item)]);
            fs::remove_dir(there.join(item)).unwrap();
        }
        cpu_ticks(&cluster) - before
    };
    let [new, used] = queues.map(|queue| (pass(queue, 0..100), pass(queue, 100..400)).1);
    assert!(used <= 3 * new + 10, "{used} ticks, and {new} in a new directory");
}

#[test]
fn a_small_write_does_not_rewrite_a_small_file() {
    let cluster = cluster().oss(1).mounts(2).start();
    let [here, there] = [0, 1].map(|mount| cluster.mount(mount).join("file"));
    let (mut data, mut random) = (noise(1, 60_000), fastrand::Rng::with_seed(2));
    fs::write(&here, &data).unwrap();
    // With a reader elsewhere, each write goes to the MDS.
    let files = (fs::File::open(&there).unwrap(), fs::File::options().write(true).open(&here));
    let (file, before) = (files.1.as_ref().unwrap(), bytes_written(&cluster));
    let write = |data: &mut Vec<u8>, at: usize, bytes: Vec<u8>| {
        file.write_all_at(&bytes, at as u64).unwrap();
        data.resize(data.len().max(at + bytes.len()), 0);
        data[at..at + bytes.len()].copy_from_slice(&bytes);
    };
    (0..100).for_each(|n| write(&mut data, n * 600, noise(n as u64, 8)));
    let each = (bytes_written(&cluster) - before) / 100;
    assert!(each < 12 * KIB, "{each} bytes for each write");

    for round in 0..300 {
        let at = random.usize(..64 * KIB);
        if round % 5 == 0 {
            file.set_len(at as u64).unwrap();
            data.resize(at, 0);
        } else {
            let length = random.usize(1..=1 << random.clone().u8(..16)).min(64 * KIB - at);
            write(&mut data, at, noise(round, length));
        }
        assert_holds(&there, &data);
    }
    write(&mut data, 0, noise(3, 60_000));
    write(&mut data, 30_000, noise(4, 8));
    drop(files);
    let backup = cluster.scratch().join("backup");
    cluster.plait(["backup"]).arg(&backup).ok();
    fs::File::options().write(true).open(&here).unwrap().write_all_at(b"!", MIB as u64).unwrap();
    assert!(fs::read(&there).unwrap().starts_with(&data), "the move to objects lost a patch");
    cluster.down();
    replace_store(&cluster, &backup);
    up_unchecked(&cluster);
    assert_holds(&there, &data);
}

#[test]
fn purging_a_deep_tree_costs_about_what_making_it_did() {
    use rustix::fs::{Mode, OFlags, mkdirat, openat};

    let cluster = cluster().start();
    let (top, before) = (cluster.mount(0).join("d"), cpu_ticks(&cluster));
    let mut dir = rustix::fs::open(cluster.mount(0), OFlags::PATH, Mode::empty()).unwrap();
    // The MDS logs each path, and with longer names that would outweigh the cost of the depth.
    for _ in 0..4000 {
        mkdirat(&dir, "d", Mode::RWXU).unwrap();
        dir = openat(&dir, "d", OFlags::PATH, Mode::empty()).unwrap();
    }
    for n in 0..1500 {
        openat(&dir, n.to_string(), OFlags::CREATE, Mode::RWXU).unwrap();
    }
    let made = cpu_ticks(&cluster);
    let purge = cluster.plait(["purge", "--older-than", "0s", "--delete", "--json"]).arg(top);
    assert_eq!(purge.json()["files"], 1500);
    let (making, purging) = (made - before, cpu_ticks(&cluster) - made);
    println!("the MDS took {making} ticks to make it, and {purging} to purge it");
    assert!(purging <= 5 * making);
}
