//! `plait bench`: what it does and reports, and never how fast.

use std::fs;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::path::{Path, PathBuf};

use plait_harness::{
    Cluster, Cmd, NOBODY, Running, Signal, eventually, require_root, require_tool, scratch, setting,
};
use serde_json::{Value, json};

use crate::{assert_has, cluster, noise, plait, refused};

const WORKLOADS: [&str; 9] =
    ["read", "write", "randread", "randwrite", "randrw", "shared", "create", "stat", "smallfile"];

fn bench(cluster: &Cluster, words: &str) -> Cmd {
    cluster.plait(["bench"]).args(words.split(' ')).arg(cluster.mount(0))
}

fn posix(dir: &Path, words: &str) -> Cmd {
    plait(["bench", "--posix"]).args(words.split(' ')).arg(dir)
}

fn entries(dir: &Path) -> Vec<PathBuf> {
    fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()).collect()
}

#[track_caller]
fn number(report: &Value, pointer: &str) -> f64 {
    report.pointer(pointer).and_then(Value::as_f64).unwrap_or_else(|| panic!("{pointer}: {report}"))
}

#[track_caller]
fn assert_consistent(figures: &Value) {
    let get = |pointer: &str| number(figures, pointer);
    let counts = figures["histogram"].as_array().unwrap().iter().map(|row| number(row, "/count"));
    assert_eq!(counts.sum::<f64>(), get("/operations"), "{figures}");
    assert!((get("/iops") * get("/seconds") / get("/operations") - 1.0).abs() < 1e-6, "{figures}");
    let latencies = ["p50", "p99", "p999", "max"].map(|name| get(&format!("/latency_us/{name}")));
    assert!(latencies[0] > 0.0 && latencies.is_sorted(), "{figures}");
    let spread = ["min", "max"].map(|name| get(&format!("/client_iops/{name}")));
    assert!(spread[0] > 0.0 && spread.is_sorted(), "{figures}");
}

/// No file and no session outlives a run.
#[track_caller]
fn assert_tidy(cluster: &Cluster) {
    assert_eq!(entries(&cluster.mount(0)), [] as [PathBuf; 0]);
    let status = cluster.status();
    assert_eq!(status["client_count"], cluster.mounts().len(), "{status}");
}

/// Returns once it measures, with the directory that it has made in `parent`.
#[track_caller]
fn measuring(command: Cmd, parent: &Path) -> (Running, PathBuf) {
    let running = command.spawn();
    eventually("it measures", 60, || running.has_ended() || running.stderr().contains("measuring"));
    let dir = entries(parent).pop().unwrap_or_else(|| panic!("{}", running.stderr()));
    (running, dir)
}

/// Runs each workload with 2 clients, and checks the work that it reports.
fn each_workload(command: impl Fn(&str) -> Cmd) -> [Value; 9] {
    WORKLOADS.map(|workload| {
        let random = workload.starts_with("rand");
        let end = if random { "--runtime 200ms" } else { "--files 20" };
        let flags = "--clients 2 --depth 3 --size 1M --bs 16k --verify --json";
        let report = command(&format!("{workload} {flags} {end}")).json();
        assert_consistent(&report);
        let said = json!([report["workload"], report["clients"], report["verified"]]);
        assert_eq!(said, json!([workload, 2, true]));
        let [operations, bytes, reads, writes] =
            ["/operations", "/bytes", "/reads", "/writes"].map(|name| number(&report, name));
        let expected = match workload {
            "read" => [64.0, 1_048_576.0, 64.0],
            "write" | "shared" => [64.0, 1_048_576.0, 0.0],
            "create" => [20.0, 0.0, 0.0],
            "stat" => [20.0, 0.0, 20.0],
            "smallfile" => [20.0, 327_680.0, 0.0],
            "randread" => [reads, reads * 16_384.0, operations],
            "randwrite" => [writes, writes * 16_384.0, 0.0],
            _ => [reads + writes, operations * 16_384.0, reads],
        };
        assert_eq!([operations, bytes, reads], expected, "{report}");
        assert!(!random || number(&report, "/seconds") >= 0.2, "{report}");
        report
    })
}

#[test]
fn every_workload_reaches_the_servers() {
    let cluster = cluster().start();
    let reports = each_workload(|words| bench(&cluster, words));
    for (workload, report) in WORKLOADS.into_iter().zip(reports) {
        let [mds, oss, operations] =
            ["/requests/mds", "/requests/oss", "/operations"].map(|name| number(&report, name));
        match workload {
            "read" | "write" | "shared" => assert!(oss > 0.0, "{report}"),
            "create" | "stat" | "smallfile" => assert!(mds >= operations, "{report}"),
            _ => assert!(oss >= operations, "{report}"),
        }
    }
    assert_tidy(&cluster);
}

#[test]
fn posix_works_on_any_filesystem_and_leaves_other_files_alone() {
    let dir = scratch();
    let mine = dir.path().join("plait-bench.mine");
    fs::write(&mine, "mine").unwrap();
    each_workload(|words| posix(dir.path(), words));
    // A block size that O_DIRECT refuses on most disks.
    let text = posix(dir.path(), "randrw --bs 1001 --size 1M --runtime 50ms --verify").ok();
    assert_has(&text, &["IOPS", "MiB/s", "p50", "p99.9", "slowest", "#"]);
    assert_eq!(entries(dir.path()), [mine]);
    let kept = scratch();
    posix(kept.path(), "create --files 5 --keep").ok();
    assert_eq!(entries(&entries(kept.path())[0].join("0.0")).len(), 5);
}

#[test]
fn a_user_without_the_key_is_sent_to_posix() {
    if !require_root() {
        return;
    }
    let cluster = cluster().start();
    fs::set_permissions(cluster.mount(0), fs::Permissions::from_mode(0o1777)).unwrap();
    let as_user = |words| bench(&cluster, words).user(NOBODY);
    refused(as_user("randrw"), &["--posix"]);
    let before = cluster.stats(0).get("oss_requests");
    let report = as_user("randrw --posix --size 1M --runtime 200ms --verify --json").json();
    let sent = cluster.stats(0).get("oss_requests") - before;
    assert!(sent as f64 >= number(&report, "/operations"), "{sent} requests for {report}");
    assert_tidy(&cluster);
}

#[test]
fn a_sweep_up_to_many_clients_is_plotted() {
    let (cluster, many) = (cluster().start(), setting("PLAIT_TEST_BENCH_CLIENTS", 200u64));
    let plot = cluster.scratch().join("curve.svg");
    // The many have files so small that they would stay in the MDS.
    let size = many * 8192;
    let words =
        format!("randread --clients 1,{many} --size {size} --runtime 300ms --verify --json");
    let report = bench(&cluster, &words).arg("--plot").arg(&plot).timeout(200).json();
    for (point, clients) in [("/sweep/0", 1), ("/sweep/1", many), ("", many)] {
        let point = report.pointer(point).unwrap();
        assert_consistent(point);
        assert_eq!(json!([point["clients"], point["evictions"]]), json!([clients, 0]));
        assert_eq!(point["requests"]["oss"], point["operations"]);
    }
    let svg = fs::read_to_string(plot).unwrap();
    assert_has(&svg, &["<svg ", "randread", &format!(">{many}<"), "</svg>"]);
    assert!(svg.matches("<circle").count() == 8 && !svg.contains("NaN"), "{svg}");
    assert_tidy(&cluster);
}

#[test]
fn verify_finds_one_wrong_byte_and_a_block_out_of_place() {
    let cluster = cluster().start();
    let open = |path: PathBuf| fs::File::options().read(true).write(true).open(path).unwrap();
    let fails = |running: Running, complaint: &str| {
        let output = running.wait();
        assert_eq!((output.status.code(), &*output.stdout), (Some(1), ""), "{output}");
        assert_has(&output.stderr, &[complaint]);
        assert_tidy(&cluster);
    };
    for route in ["", " --posix"] {
        let words = format!("randread --size 128k --runtime 50s --verify{route}");
        let (running, dir) = measuring(bench(&cluster, &words), &cluster.mount(0));
        let (file, mut block) = (open(dir.join("0.0")), [0; 4096]);
        file.read_exact_at(&mut block, 4096).unwrap();
        let complaint = if route.is_empty() {
            file.write_all_at(&[!block[904]], 5000).unwrap();
            "wrong data at byte 5000 of"
        } else {
            file.write_all_at(&block, 8192).unwrap();
            "wrong data at byte 819"
        };
        drop(file);
        fails(running, complaint);
    }

    // Only the reading back at the end can find this.
    let command = bench(&cluster, "smallfile --runtime 3s --verify");
    let (running, dir) = measuring(command, &cluster.mount(0));
    eventually("the first file is done", 60, || dir.join("0.0/1").exists());
    open(dir.join("0.0/0")).write_all_at(&noise(64), 0).unwrap();
    fails(running, "of the file 0.0/0");
}

#[test]
fn a_signal_leaves_nothing_behind() {
    let cluster = cluster().start();
    for (words, signal, code) in [
        ("create --clients 3 --depth 2 --runtime 1h", Signal::INT, 130),
        ("smallfile --keep --runtime 1h", Signal::HUP, 129),
        ("randwrite --posix --clients 2 --size 1M --runtime 1h", Signal::TERM, 143),
    ] {
        let (running, _) = measuring(bench(&cluster, words), &cluster.mount(0));
        running.signal(signal);
        let output = running.wait();
        assert_eq!((output.status.code(), &*output.stdout), (Some(code), ""), "{output}");
        assert_tidy(&cluster);
    }
}

#[test]
fn a_directory_that_takes_the_name_of_the_runs_is_left_alone() {
    let cluster = cluster().start();
    let command = bench(&cluster, "randread --size 1M --runtime 1h");
    let (running, dir) = measuring(command, &cluster.mount(0));
    let moved = cluster.mount(0).join("moved");
    std::fs::rename(&dir, &moved).unwrap();
    std::fs::create_dir_all(dir.join("theirs")).unwrap();
    running.signal(Signal::TERM);
    let output = running.wait();
    assert!(dir.join("theirs").exists() && entries(&moved).is_empty(), "{output}");
}

#[test]
fn mpirun_gives_one_report() {
    if !require_tool("mpirun") {
        return;
    }
    let cluster = cluster().oss(setting("PLAIT_TEST_BENCH_OSS", 2)).start();
    let report = Cmd::new("mpirun")
        .args(["--allow-run-as-root", "--oversubscribe", "-n", "4", "--bind-to", "none"])
        .args(["--mca", "oob_tcp_if_include", "lo"])
        .arg(cluster.binary())
        .args("bench randrw --verify --clients 2 --size 8M --runtime 500ms --json".split(' '))
        .arg(cluster.mount(0))
        .env("PLAIT_CONFIG", cluster.config())
        .env("TMPDIR", cluster.scratch())
        .json();
    assert_consistent(&report);
    assert_eq!(
        json!([report["ranks"], report["clients"], report["verified"]]),
        json!([4, 8, true])
    );
    assert!(number(&report, "/reads") > 0.0 && number(&report, "/writes") > 0.0, "{report}");
    assert_tidy(&cluster);
}

#[test]
fn ranks_on_two_mounts_succeed_and_fail_together() {
    let cluster = cluster().mounts(2).start();
    let task = |rank: usize, words: &str| {
        let command = cluster.plait(["bench"]).args(words.split(' ')).arg(cluster.mount(rank));
        let command = command.env("SLURM_JOB_ID", "7").env("SLURM_STEP_ID", "0");
        command.env("SLURM_STEP_NUM_TASKS", "2").env("SLURM_PROCID", rank.to_string()).spawn()
    };
    // A job of the same id was killed while it waited for its ranks.
    let words = "shared --clients 1,2 --size 1M --bs 4k --verify --json";
    let (killed, top) = (task(0, words), cluster.mount(0));
    eventually("rank 0 waits", 60, || top.join("plait-bench.job-7-0-2").exists());
    drop(killed);
    let stale = entries(&top).into_iter().find(|path| path.is_dir()).unwrap();
    let second = task(1, words);
    eventually("rank 1 is misled", 60, || stale.join("ranks/alive.1").exists());
    let report: Value = serde_json::from_str(&task(0, words).wait().ok()).unwrap();
    assert_eq!(second.wait().ok(), "");
    assert_eq!(json!([report["clients"], report["bytes"]]), json!([4, 1 << 20]));
    fs::remove_dir_all(stale).unwrap();
    assert_tidy(&cluster);

    for rank in [task(0, "create"), task(1, "stat")] {
        assert_has(&rank.wait().stderr, &["different flags"]);
    }
    assert_tidy(&cluster);

    let [first, second] = [0, 1].map(|rank| task(rank, "randread --size 1M --runtime 1h"));
    eventually("they measure", 60, || first.stderr().contains("measuring"));
    second.signal(Signal::INT);
    assert_has(&first.wait().stderr, &["rank 1: stopped by a signal"]);
    assert_eq!(second.wait().status.code(), Some(130));
    assert_tidy(&cluster);
}

#[test]
fn net_measures_each_rail_and_names_a_dead_one() {
    let cluster = cluster().start();
    let net =
        |words: &str| cluster.plait(["bench", "net", "--runtime", "100ms"]).args(words.split(' '));
    let (report, status) = (net("--json").json(), cluster.status());
    assert_eq!(report["rails"].as_array().unwrap().len(), 2);
    for n in 0..2 {
        let (rail, server) = (&report["rails"][n], &status["servers"][n]);
        assert_eq!(rail["address"], server["addresses"][0]);
        assert_eq!(rail["transport"], server["transport"]);
        for figures in [&rail["write"], &rail["read"]] {
            assert_consistent(figures);
            assert_eq!(number(figures, "/bytes"), number(figures, "/operations") * 1_048_576.0);
        }
    }
    let [first, second] = [0, 1].map(|n| report["rails"][n]["address"].as_str().unwrap());
    let text = net(&format!("{second} --bs 1 --clients 3")).ok();
    assert!(text.matches(second).count() == 2 && !text.contains(first), "{text}");
    refused(net("elsewhere"), &["no object server elsewhere"]);

    cluster.kill("oss0", Signal::KILL);
    let output = net("--bs 4k").output();
    assert_eq!(output.status.code(), Some(1), "{output}");
    assert_has(&output.stdout, &["failed", "Gbit/s", "write", "read"]);
}

#[test]
fn mistakes_are_refused_before_anything_is_made() {
    let dir = scratch();
    for (words, complaint) in [
        ("randred", "randread"),
        ("read --clients 1,0", "--clients"),
        ("read --bs 0", "--bs"),
        ("read --runtime 0", "above zero"),
        ("randrw --size 64k --clients 4 --depth 8", "too small"),
        ("create --clients 4 --files 3", "too few"),
        ("smallfile --files 1000000", "--size"),
        ("read --clients 1000 --depth 1000 --bs 1G --size 1P", "memory"),
        ("read --plot /no/such/place.svg", "--plot"),
        ("read --plot curve.png", "curve.svg"),
    ] {
        refused(posix(dir.path(), words), &[complaint]);
    }
    refused(posix(&dir.path().join("absent"), "read"), &["absent", "No such file"]);
    refused(plait(["bench", "read"]).arg(dir.path()), &["not on a Plait mount", "--posix"]);
    refused(plait(["bench", "net", "--bs", "2M"]), &["1.0M"]);
    let limited = Cmd::shell(r#"ulimit -n 100; "$1" bench read "$2" --posix --clients 100"#);
    refused(limited.arg(plait_harness::binary(crate::BUILT)).arg(dir.path()), &["ulimit"]);
    assert_eq!(entries(dir.path()), [] as [PathBuf; 0]);
}
