//! Who is using the filesystem, and caps on that.

use std::time::Instant;

use plait_harness::{Cluster, Signal, eventually};
use serde_json::Value;

use crate::{MIB, assert_has, cluster, nobody, on_terminal, refused, root, shared};

fn jobs(cluster: &Cluster) -> Value {
    root(cluster, "plait jobs --json").json()
}

/// One total of the row whose `key` is `name`.
fn total(all: &Value, (list, key): (&str, &str), name: impl Into<Value>, of: &str) -> u64 {
    let name = name.into();
    let row = all[list].as_array().unwrap().iter().find(|row| row[key] == name);
    row.map_or(0, |row| row["total"][of].as_u64().unwrap())
}

const JOB: (&str, &str) = ("jobs", "job");

#[test]
fn work_is_counted_by_job_user_client_and_target() {
    let Some(cluster) = shared(cluster()) else { return };
    root(
        &cluster,
        "plait setstripe -o 1 f; SLURM_JOB_ID=4711 dd if=/dev/zero of=f bs=1M count=8 status=none",
    )
    .ok();
    nobody(
        &cluster,
        "dd if=$OTHER/f of=/dev/null bs=1M status=none; export SLURM_JOB_ID=4712; touch {1..50}",
    )
    .ok();
    // The shell opens the file, and then becomes another program.
    root(&cluster, "head -c 3M /dev/zero >g").ok();
    eventually("all is reported", 20, || {
        let all = jobs(&cluster);
        total(&all, JOB, "4711", "written_bytes") == 8 * MIB
            && total(&all, JOB, "dd.65534", "read_bytes") == 8 * MIB
            && total(&all, JOB, "4712", "metadata_operations") >= 50
            && total(&all, JOB, "head.0", "written_bytes") == 3 * MIB
    });
    let (all, reader) = (jobs(&cluster), format!("{}", cluster.mount(1).display()));
    assert_eq!(total(&all, ("users", "user"), "nobody", "read_bytes"), 8 * MIB);
    assert_eq!(total(&all, ("targets", "target"), 1, "read_bytes"), 8 * MIB);
    assert!(total(&all, ("targets", "target"), Value::Null, "operations") > 50);
    assert!(total(&all, JOB, "4711", "mean_latency_us") > 0);
    let clients = all["clients"].as_array().unwrap().iter();
    let readers = Vec::from_iter(clients.filter(|row| row["total"]["read_bytes"] == 8 * MIB));
    assert!(readers[0]["client"].as_str().unwrap().ends_with(&reader), "{all:#}");

    let own = nobody(&cluster, "plait jobs --json").json();
    assert!(own["jobs"].as_array().unwrap().iter().all(|row| row["user"] == "nobody"), "{own:#}");
    assert_eq!(
        (total(&own, JOB, "dd.65534", "read_bytes"), &own["clients"]),
        (8 * MIB, &Value::Array(vec![]))
    );
}

#[test]
fn a_program_is_not_taken_for_the_shell_that_waited_to_start_it() {
    let Some(cluster) = shared(cluster()) else { return };
    let script = "exec 3>f; sleep 1; exec 4>g; exec head -c 3M /dev/zero >&4";
    root(&cluster, script).ok();
    let written = |job| total(&jobs(&cluster), JOB, job, "written_bytes");
    eventually("all is reported", 20, || written("head.0") + written("bash.0") == 3 * MIB);
    assert_eq!(written("bash.0"), 0);
}

/// The kernel asks for its first page when it has its new name, and no environment yet.
#[test]
fn a_program_that_is_stored_here_counts_for_its_job() {
    let Some(cluster) = shared(cluster()) else { return };
    let script = "for n in {1..8}; do mkdir $n; cp /bin/dd $OTHER/$n/dd
                      SLURM_JOB_ID=7 $n/dd if=/dev/zero of=$n/f bs=1M count=1 status=none; done";
    root(&cluster, script).ok();
    let written = |job| total(&jobs(&cluster), JOB, job, "written_bytes");
    eventually("all is reported", 20, || written("7") + written("dd.0") == 8 * MIB);
    assert_eq!(written("dd.0"), 0);
}

/// A close does not wait to learn its job, so the write comes while that is being looked up.
#[test]
fn a_write_right_after_the_first_closes_counts_for_its_job() {
    let cluster = cluster().start();
    let script = "exec 3>closed 4>written
                  for closes in 'exec 3>&-;' \"$(printf 'exec 5>&3 5>&-;%.0s' {1..20})\"; do
                      for n in {1..100}; do SLURM_JOB_ID=7 sh -c \"$closes echo >&4\"; done
                  done";
    root(&cluster, script).ok();
    let written = |job| total(&jobs(&cluster), JOB, job, "written_bytes");
    eventually("all is reported", 20, || written("7") + written("sh.0") == 200);
    assert_eq!(written("sh.0"), 0);
}

/// The kernel sends a last close, and mapped pages, without saying which user they are from.
#[test]
fn what_a_user_closes_and_maps_does_not_count_for_root() {
    let Some(cluster) = shared(cluster()) else { return };
    let script = "SLURM_JOB_ID=7 /usr/bin/python3 -c 'import mmap, os
for n in range(50):
    with open(str(n), \"w+b\", 0) as f:
        f.write(bytes(4096))
        with mmap.mmap(f.fileno(), 0) as pages:
            pages[0] = 1
            pages.flush()'; SLURM_JOB_ID=8 mkdir last";
    nobody(&cluster, script).ok();
    eventually("all is reported", 20, || total(&jobs(&cluster), JOB, "8", "operations") > 0);
    let all = jobs(&cluster);
    let is_its = |row: &&Value| row["job"] == "7" || row["job"] == "python3.0";
    let rows = all["jobs"].as_array().unwrap().iter().filter(is_its);
    assert_eq!(Vec::from_iter(rows.map(|row| &row["user"])), ["nobody"], "{all:#}");
}

#[test]
fn top_fits_80_columns_and_shows_odd_names_as_text() {
    let cluster = cluster().start();
    let odd = r"export SLURM_JOB_ID=$'a\e[2J\n\xff'; while :; do head -c 1M /dev/zero >f; sleep 0.1; done";
    let _load = root(&cluster, odd).spawn();
    eventually("it is reported", 20, || {
        total(&jobs(&cluster), JOB, "a\x1b[2J\n\u{fffd}", "writes") > 0
    });
    let text = root(&cluster, "plait jobs; plait jobs --json").ok();
    assert!(text.contains(r"a\x1b[2J\n") && !text.contains('\x1b'), "{text}");
    refused(root(&cluster, "plait top"), "needs a terminal");

    let top = on_terminal(&cluster, "plait top -d 200ms . && stty -a").interactive().spawn();
    let await_text = |text: &str| eventually(text, 20, || top.stdout().contains(text));
    [r"a\x1b[2J\n", "LATENCY", "quit"].into_iter().for_each(await_text);
    top.send("4");
    await_text("OST000");
    cluster.kill("mds", Signal::STOP);
    await_text("old");
    top.send("q");
    let screen = top.wait().ok();
    cluster.kill("mds", Signal::CONT);
    assert_has(screen.rsplit("\x1b[?1049l").next().unwrap(), &[" icanon", " echo "]);
}

#[test]
fn a_cap_slows_one_job_on_all_its_clients() {
    let cluster = cluster().start();
    root(&cluster, "head -c 32M /dev/zero >f; plait limit 1 --rate 8M; plait limit 2 --ops 100 .")
        .ok();
    root(&cluster, "plait limit 3 --rate 4K").ok();
    cluster.down();
    cluster.up();
    let seconds = |job: &str, script: &str| {
        let began = Instant::now();
        root(&cluster, script).env("SLURM_JOB_ID", job).ok();
        began.elapsed().as_secs_f64()
    };
    let read = "for f in f $OTHER/f; do dd if=$f of=/dev/null bs=256K iflag=direct status=none & done; wait";
    let capped = seconds("1", read);
    // Each client may take all of it until the MDS has heard of the other. Unshared, it takes 4 s.
    assert!(capped > 4.5, "64 MiB took {capped} s");
    assert!(seconds("2", "mkdir {1..100}") > 0.8);
    assert_has(
        &root(&cluster, "plait jobs").ok(),
        &["1 is capped at 8.0M/s", "2 is capped at 100 ops/s"],
    );
    let slow = root(&cluster, "dd if=f of=/dev/null bs=1M iflag=direct");
    let slow = slow.env("SLURM_JOB_ID", "3").spawn();
    eventually("it reads", 20, || total(&jobs(&cluster), JOB, "3", "reads") > 0);
    seconds("4", read);
    assert!(!slow.has_ended(), "another job waited for the capped one");
    root(&cluster, "plait limit 3 --none").ok();
    slow.wait().ok();
}

#[test]
fn a_call_that_waits_for_a_cap_dies_with_its_process() {
    let cluster = cluster().start();
    root(&cluster, "head -c 1M /dev/zero >f; echo old >out; plait limit 1 --rate 4K").ok();
    cluster.down();
    cluster.up();
    let script = "exec python3 -c 'import os; out = os.open(\"out\", os.O_WRONLY); f = os.open(\"f\", os.O_DIRECT)
os.read(f, 1 << 20); print(flush=True); os.ftruncate(out, 0)'";
    let job = root(&cluster, script).env("SLURM_JOB_ID", "1").spawn();
    let is_waiting = || std::fs::read_to_string(format!("/proc/{}/syscall", job.pid())).unwrap();
    eventually("it truncates", 20, || {
        is_waiting().starts_with(&format!("{} ", libc::SYS_ftruncate))
    });
    job.signal(Signal::KILL);
    root(&cluster, "sleep 1; echo new >$OTHER/out; plait limit 1 --none").ok();
    job.wait();
    assert_eq!(root(&cluster, "sleep 0.3; cat out").ok(), "new\n");
}

/// Job 1 is capped, and repeats `call` in four processes. Job 2 makes it 300 times meanwhile.
/// Returns how many calls job 1 has made in that time, and how long that was.
fn beside_a_capped_job(cap: &str, call: &str) -> (u64, f64) {
    let cluster = cluster().start();
    root(&cluster, &format!("mkdir d; head -c 1M /dev/zero >log; plait limit 1 {cap}")).ok();
    cluster.down();
    cluster.up();
    let tally = cluster.scratch().join("tally");
    let program = |times: &str| {
        format!(
            "exec python3 -c 'import itertools, os, sys, time
log = os.open(\"log\", os.O_WRONLY | os.O_APPEND | os.O_DIRECT)
began = time.monotonic()
for n in {times}:
    name = f\"d/{{os.getpid()}}.{{n}}\"; {call}
    os.write(2, b\".\")
print(time.monotonic() - began)'"
        )
    };
    let endless = format!("{} 2>>{}", program("itertools.count()"), tally.display());
    let _capped = [(); 4].map(|()| root(&cluster, &endless).env("SLURM_JOB_ID", "1").spawn());
    let calls = || std::fs::metadata(&tally).map_or(0, |tally| tally.len());
    eventually("the capped job runs", 20, || calls() >= 8);
    let before = calls();
    let seconds = root(&cluster, &program("range(300)")).env("SLURM_JOB_ID", "2").ok();
    (calls() - before, seconds.trim().parse().unwrap())
}

#[test]
fn a_cap_slows_no_other_job_in_its_directory() {
    for call in ["open(name, \"w\").close()", "os.mkdir(name)"] {
        let (capped, seconds) = beside_a_capped_job("--ops 10", call);
        // Behind the capped job's lock, the two would take turns.
        assert!(capped < 150, "{call}: {capped} capped calls beside 300 others in {seconds} s");
    }
}

#[test]
fn a_cap_slows_no_other_job_that_appends_to_its_file() {
    let (_, seconds) = beside_a_capped_job("--ops 2", "os.write(log, bytes(512))");
    // Behind the capped job's lock, each append would take half a second or more.
    assert!(seconds < 50.0, "300 appends took {seconds} s");
}
