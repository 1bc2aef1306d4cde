//! `plait purge`.

use std::fs::{self, File};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use plait_harness::{Signal, eventually};
use rustix::fs::{Mode, OFlags};

use crate::{assert_clean, assert_has, cluster, nobody, refused, root, shared};

/// Ends a set-up. A purge by [`SINCE_THEN`] finds all of that old, and nothing that comes later.
const PAUSE: &str = "date +%s%3N >$SCRATCH/then; sleep 3";
const SINCE_THEN: &str = "--older-than $(($(date +%s%3N) - $(<$SCRATCH/then)))ms";

#[test]
fn it_reports_by_user_and_removes_only_what_is_old_and_inside() {
    let Some(cluster) = shared(cluster()) else { return };
    let old = r#"mkdir -p s/{a,software/bin,'k[1]',runs/{1,2}/keep} outside; echo x >outside/f
        cd s; head -c 2M /dev/zero >a/big; touch a/{open,read,.conf,$'x\ny'} software/bin/tool 'k[1]/f' runs/{1,2}/{keep/f,out}
        install -o nobody /etc/passwd a/theirs; install -o 1234 /etc/passwd a/spared; echo hello >a/cached
        ln -s ../outside link; ln ../outside/f a/linked; ln a/big a/big2; mkfifo fifo; ln -s s ../alias
        cat $OTHER/s/a/cached
        printf '\xef\xbb\xbfsoftware/ \r\n# note\r\n\r\nruns/*/keep\r\n' >$SCRATCH/keep"#;
    root(&cluster, &format!("{old}; {PAUSE}")).ok();
    let open = File::open(cluster.mount(1).join("s/a/open")).unwrap();
    // By relatime this read leaves the atime alone, and the MDS hears nothing of it.
    let before = cluster.stats(1).get("mds_requests");
    fs::read(cluster.mount(1).join("s/a/cached")).unwrap();
    assert!(cluster.stats(1).get("mds_requests") <= before + 1);

    let flags = "s --exclude-from $SCRATCH/keep --exclude '*.conf' --exclude $PWD/alias/'k[1]' --exclude-user 1234";
    let script = format!(
        "touch -d 2001-01-01 s/a/unpacked; touch -a s/a/read
         plait purge {flags} {SINCE_THEN} --json >$SCRATCH/report; test -e s/a/big
         plait purge {flags} {SINCE_THEN} --delete --log $SCRATCH/log"
    );
    let said = root(&cluster, &script).ok();
    drop(open);
    let read = |name| fs::read_to_string(cluster.scratch().join(name)).unwrap();
    let report: serde_json::Value = serde_json::from_str(&read("report")).unwrap();
    assert_eq!((&report["deleted"], &report["files"]), (&false.into(), &9.into()), "{report:#}");
    assert_eq!(
        (&report["users"][1]["user"], &report["users"][1]["files"]),
        (&"nobody".into(), &1.into())
    );
    assert!((2 << 20..3 << 20).contains(&report["bytes"].as_u64().unwrap()), "{report:#}");
    assert_has(&said, &[r"/s/a/x\ny", "nobody", "1 open, 1 used since"]);
    assert_eq!(read("log").lines().count(), 7);
    assert_eq!(cluster.log("mds").matches("purged").count(), 7);
    let left = root(&cluster, "cd $OTHER; find s outside ! -type d | LC_ALL=C sort | xargs").ok();
    let wanted = "outside/f s/a/.conf s/a/cached s/a/open s/a/read s/a/spared s/a/unpacked s/fifo s/k[1]/f \
                  s/link s/runs/1/keep/f s/runs/2/keep/f s/software/bin/tool\n";
    assert_eq!(left, wanted);

    assert_has(&nobody(&cluster, "plait purge s --older-than 1y").ok(), &["nothing was removed"]);
    let mistakes = [
        ("s --older-than 30", "not an age"),
        ("alias --older-than 0s", "symbolic link"),
        ("alias/ --older-than 0s", "symbolic link"),
        ("s/a --older-than 0s --exclude $PWD/s", "is excluded"),
        ("s/software/bin --older-than 0s --exclude 'soft*'", "is excluded"),
        ("s --older-than 0s --exclude-from missing", "cannot read"),
        ("s --older-than 0s --log /missing/log", "cannot open the log"),
        ("$SCRATCH --older-than 0s", "not on a Plait"),
    ];
    for (words, cause) in mistakes {
        refused(root(&cluster, &format!("plait purge --delete {words}")), cause);
    }
    assert_eq!(root(&cluster, "find s outside ! -type d | LC_ALL=C sort | xargs").ok(), wanted);
    assert_clean(&cluster);
}

#[test]
fn an_exclusion_holds_however_it_is_written_and_wherever_the_command_runs() {
    let cluster = cluster().start();
    root(&cluster, "mkdir -p s/{keep,a/keep}; touch s/{keep,a/keep,a}/f").ok();
    let cases = [
        ("'*/keep/*'", 1),
        ("'**/keep'", 1),
        ("keep/", 1),
        ("./a/keep", 2),
        ("/a/keep", 2),
        ("/s/a/keep", 2),
        ("$top/../s/a/", 1),
        ("$OTHER/s/'*'/keep", 2),
        ("$OTHER/s/keep/f", 2),
    ];
    for (pattern, due) in cases {
        let script = format!(
            "top=$PWD/s; cd $SCRATCH; plait purge $top --older-than 0s --json --exclude {pattern}"
        );
        assert_eq!(root(&cluster, &script).json()["files"], due, "{pattern}");
    }
}

/// A node gives up its leases on a whole directory once some of them have been recalled.
#[test]
fn a_directory_that_was_just_read_from_a_cache_stays_whole() {
    let cluster = cluster().start();
    let script = format!(
        "mkdir d; for n in {{1..150}}; do echo $n >d/$n; done; cat $OTHER/d/* >/dev/null; {PAUSE}
         cat $OTHER/d/* >/dev/null; plait purge d {SINCE_THEN} --delete --json"
    );
    let report = root(&cluster, &script).json();
    assert_eq!((&report["files"], &report["kept"]["used_since"]), (&0.into(), &150.into()));
}

const AGE: Duration = Duration::from_millis(300);

/// Comes back to a file at about the time when it is due. Says how often it was still there.
fn revisit(mount: &Path, n: u64, done: &AtomicBool) -> [u32; 2] {
    let (inside, outside) = (mount.join(format!("s/{n}")), mount.join(format!("out{n}")));
    let (path, mut rng, mut counts) = (inside.join("f"), fastrand::Rng::with_seed(n), [0; 2]);
    fs::create_dir(&inside).unwrap();
    while !done.load(Relaxed) {
        let mut used = Instant::now();
        fs::write(&path, "data").unwrap();
        while !done.load(Relaxed) {
            sleep(AGE.mul_f64(0.8 + 0.5 * rng.f64()));
            let began = Instant::now();
            let mut visit = || match n % 4 {
                0 => File::open(&path).and_then(|mut file| {
                    file.read_exact(&mut [0; 4])?;
                    if rng.bool() {
                        sleep(AGE * 2);
                    }
                    assert_eq!(file.metadata()?.nlink(), 1, "it was removed while open");
                    Ok(true)
                }),
                1 => File::options().append(true).open(&path).map(|mut file| {
                    file.write_all(b"more").unwrap();
                    true
                }),
                2 => fs::rename(&path, inside.join("g")).and_then(|()| {
                    used = began;
                    fs::rename(inside.join("g"), &path).map(|()| true)
                }),
                // Moving its directory does not make it fresh, but takes it out of reach.
                _ => {
                    fs::rename(&inside, &outside).unwrap();
                    let was_there = fs::metadata(outside.join("f"));
                    sleep(AGE / 4);
                    assert_eq!(
                        outside.join("f").exists(),
                        was_there.is_ok(),
                        "it was removed outside"
                    );
                    fs::rename(&outside, &inside).unwrap();
                    was_there.map(|_| false)
                }
            };
            match visit() {
                Ok(true) => used = began,
                Ok(false) => {}
                Err(error) => {
                    assert_eq!(error.kind(), ErrorKind::NotFound);
                    assert!(
                        used.elapsed() > AGE,
                        "file {n} was removed {:?} after its use",
                        used.elapsed()
                    );
                    counts[1] += 1;
                    break;
                }
            }
            counts[0] += 1;
        }
    }
    counts
}

#[test]
fn it_races_readers_writers_and_renames_and_loses_nothing() {
    let (cluster, done) = (cluster().start(), AtomicBool::new(false));
    fs::create_dir(cluster.mount(0).join("s")).unwrap();
    let seconds = plait_harness::setting("PLAIT_TEST_PURGE_SECONDS", 5);
    let purge = format!(
        "while ((SECONDS < {seconds})); do plait purge s --older-than 300ms --delete -q; done"
    );
    let (mounts, done) = (cluster.mounts(), &done);
    let (purged, counts) = thread::scope(|scope| {
        let user = |n: u64| {
            let mount = &mounts[n as usize / 4 % 2];
            scope.spawn(move || revisit(mount, n, done))
        };
        let users = Vec::from_iter((0..48).map(user));
        let purged = root(&cluster, &purge).timeout(seconds + 60).output();
        done.store(true, Relaxed);
        (purged, Vec::from_iter(users.into_iter().map(|user| user.join().unwrap())))
    });
    purged.ok();
    let [kept, removed] = [0, 1].map(|at| counts.iter().map(|counts| counts[at]).sum::<u32>());
    assert!(kept > 20 && removed > 20, "the race was one-sided: {kept} kept, {removed} removed");
    assert_clean(&cluster);
}

/// The log is a pipe that the first batch overfills, so the signal finds that batch unlogged.
#[test]
fn a_purge_that_is_stopped_logs_all_that_it_has_removed() {
    const FILES: usize = 2000;
    let Some(cluster) = shared(cluster()) else { return };
    let make = format!("mkfifo $SCRATCH/log; mkdir d; seq -f d/%0250g {FILES} | xargs touch");
    root(&cluster, &make).ok();
    cluster.settle();
    let purge = "exec plait purge d --older-than 0s --delete --quiet --log $SCRATCH/log";
    let purge = root(&cluster, purge).spawn();
    let log = File::open(cluster.scratch().join("log")).unwrap();
    eventually("a file is removed", 30, || cluster.log("mds").contains("purged"));
    purge.signal(Signal::TERM);
    let logged = std::io::read_to_string(log).unwrap().lines().count();
    let code = purge.wait().status.code();
    let left = fs::read_dir(cluster.mount(1).join("d")).unwrap().count();
    assert_eq!(logged + left, FILES);
    assert!(code == Some(143) || left == 0, "it ended with {code:?}, and left {left}");
}

#[test]
fn no_date_that_a_user_sets_puts_off_the_purge() {
    let cluster = cluster().start();
    let script = format!(
        "mkdir d; cd d; echo x | tee both atime mtime soon >/dev/null; touch -d 2100-01-01 both
         touch -a -d 2100-01-01 atime; touch -m -d 2100-01-01 mtime; touch -d '2 seconds' soon; {PAUSE}
         touch -d 2100-01-01 new; plait purge . {SINCE_THEN} --delete --quiet >/dev/null; ls"
    );
    assert_eq!(root(&cluster, &script).ok(), "new\n");
}

/// Deeper than any path that the kernel takes. A walk by whole paths fails there, or takes minutes.
#[test]
fn a_deep_tree_costs_each_command_little_for_each_name() {
    const DEPTH: usize = 1500;
    let cluster = cluster().start();
    let mut dir = rustix::fs::open(cluster.mount(0), OFlags::PATH, Mode::empty()).unwrap();
    for _ in 0..DEPTH {
        rustix::fs::mkdirat(&dir, "deep", Mode::RWXU).unwrap();
        dir = rustix::fs::openat(&dir, "deep", OFlags::PATH, Mode::empty()).unwrap();
    }
    for n in 0..100 {
        rustix::fs::openat(&dir, n.to_string(), OFlags::CREATE, Mode::RWXU).unwrap();
    }
    let script =
        "plait migrate -q -c 2 deep; plait getstripe -cr deep | cut -d' ' -f1 | uniq -c | xargs";
    assert_eq!(root(&cluster, script).timeout(60).ok(), format!("{DEPTH} 1 100 2\n"));
    let report = root(&cluster, "plait purge deep --older-than 0s --delete --json").json();
    assert_eq!(report["files"], 100, "{report}");
    let script =
        "echo x >deep/f; plait checkpoint commit deep >/dev/null; plait checkpoint latest .";
    assert_has(&root(&cluster, script).ok(), &["deep"]);
}
