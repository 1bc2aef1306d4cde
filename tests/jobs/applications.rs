//! MPI-IO and fio on two mounts: over RDMA in the guest, and over TCP elsewhere.

use std::fs;

use plait_harness::{Cluster, Cmd, rdma_address, repository, require_tool};

use crate::{MIB, cluster, setstripe, wire};

/// The emulated guest is a hundred times slower.
fn scaled(on_host: usize, in_guest: usize) -> usize {
    if rdma_address().is_some() { in_guest } else { on_host }
}

#[test]
fn an_mpi_job_shares_one_file() {
    if !(require_tool("mpicc") && require_tool("mpirun")) {
        return;
    }
    let cluster = wire::across_a_link(cluster()).start();
    let records = scaled(100, 10);
    let file_bytes = (3 * 4 * records * 47_008) as u64;
    // The first has the default layout, which starts in the MDS and widens.
    for (implementation, layout) in [("ompio", None), ("romio", Some("-c -1 -S 64K"))] {
        let dirs = [0, 1].map(|mount| cluster.mount(mount).join(implementation));
        fs::create_dir(&dirs[0]).unwrap();
        layout.inspect(|flags| setstripe(&cluster, flags, &dirs[0]));
        wire::watch(&cluster, file_bytes, || {
            let job = Cmd::new(repository().join("examples/run-shared-file")).args(&dirs);
            let report = job.args([&records.to_string(), implementation]).timeout(120).ok();
            assert_eq!(report.matches("4 ranks verified").count(), 3, "{report}");
        });
        assert_eq!(dirs[1].join("shared_file.dat").metadata().unwrap().len(), file_bytes);
    }
}

/// Two jobs at once, one on each mount, write and verify. Then each verifies the other's part.
fn fio(cluster: &Cluster, name: &str, options: &str, bytes: usize, shared: bool) {
    let run = |step: &str, swap: usize| {
        let mut fio = Cmd::new("fio").dir(cluster.scratch()).timeout(120);
        fio = fio.args(options.split(' ')).args([step, &format!("--size={bytes}")]);
        fio = fio.args(["--output-format=json", "--verify=crc32c", "--verify_fatal=1", "--thread"]);
        // With a file that it thinks too short, fio would start by replacing it.
        fio = fio.args(["--fallocate=none", "--create_on_open=1", "--end_fsync=1"]);
        for job in 0..2 {
            let (file, offset) = if shared { (0, job * bytes) } else { (job, 0) };
            let path = cluster.mount(job ^ swap).join(format!("{name}{file}"));
            fio = fio.arg(format!("--name={job}")).arg("--filename").arg(path);
            fio = fio.arg(format!("--offset={offset}"));
        }
        let report = fio.json();
        for job in [0, 1].map(|job| &report["jobs"][job]) {
            assert!(job["error"] == 0 && job["read"]["io_bytes"] == bytes, "{name}: {job}");
        }
    };
    wire::watch(cluster, 2 * bytes as u64, || {
        run("--do_verify=1", 0);
        run("--verify_only", 1);
    });
}

#[test]
fn fio_verifies_random_and_sequential_io() {
    if !require_tool("fio") {
        return;
    }
    let cluster = wire::across_a_link(cluster()).start();
    let (small, large) = (scaled(16, 1) * MIB, scaled(128, 8) * MIB);
    fio(&cluster, "sequential", "--rw=write --bs=1M", large, false);
    setstripe(&cluster, "-c -1 -S 256K", &cluster.mount(0));
    fio(&cluster, "random", "--rw=randwrite --bs=4k", small, false);
    fio(&cluster, "shared-random", "--rw=randwrite --bs=4k --direct=1", small, true);
    fio(&cluster, "shared-sequential", "--rw=write --bs=1M", large / 2, true);
}
