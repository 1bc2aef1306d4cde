//! Pools, `plait migrate` and `plait target`.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread;
use std::time::Instant;

use plait_harness::{Cluster, Running, Signal, eventually, require_tool};

use crate::{MIB, assert_clean, assert_has, cluster, nobody, on_terminal, refused, root, shared};

/// The bytes of the objects on a target's disk.
fn stored(cluster: &Cluster, target: usize) -> u64 {
    let sizes = root(cluster, "find $1 -type f -printf '%s\\n' 2>/dev/null || :");
    let sizes = sizes.arg(cluster.dir().join(format!("oss{target}/objects"))).ok();
    sizes.lines().map(|size| size.parse::<u64>().unwrap()).sum()
}

#[test]
fn a_pool_keeps_files_to_its_targets() {
    let Some(cluster) = shared(cluster().oss(4)) else { return };
    root(&cluster, "plait pool create flash 0; plait pool add flash 1-2; plait pool remove flash 0; plait pool create disk 0 3").ok();
    cluster.kill("mds", Signal::KILL);
    cluster.up();
    assert_eq!(
        nobody(&cluster, "plait pool list").ok(),
        "POOL   TARGETS\ndisk   0,3\nflash  1,2\n"
    );
    let fill = "mkdir hot; plait setstripe -p flash hot; plait setstripe -E 1M -c 1 -p flash -E -1 -c -1 -p disk mixed
                for n in 1 2 3; do head -c 6M /dev/zero >hot/$n; done; head -c 3M /dev/zero >mixed";
    nobody(&cluster, fill).ok();
    assert_eq!(
        stored(&cluster, 0) + stored(&cluster, 3),
        3 * MIB,
        "2 MiB, and the hole before them"
    );
    let found =
        |tests: &str| nobody(&cluster, &format!("plait find . {tests} | sort | xargs")).ok();
    assert_eq!(found("--pool flash"), "./hot ./hot/1 ./hot/2 ./hot/3 ./mixed\n");
    assert_eq!(found("--ost 0,3"), "./mixed\n");
    assert_eq!(found("--stripe-count +1 ! --pool disk"), "./hot/1 ./hot/2 ./hot/3\n");
    assert_eq!(
        nobody(&cluster, "plait getstripe -p hot hot/1 mixed .").ok(),
        "flash\nflash\ndisk\n\n"
    );
    assert_eq!(
        nobody(&cluster, "plait df -p flash . | grep -o '^OST....' | xargs").ok(),
        "OST0001 OST0002\n"
    );

    let mistakes = [
        ("setstripe -p tape new", "no pool named"),
        ("setstripe -p flash -i 0 new", "not in the pool"),
        ("pool create flash 3", "already a pool"),
        ("pool create 'a b' 0", "a pool's name"),
        ("pool add disk 9", "no target 9"),
        ("pool add tape 0", "no pool named"),
        ("df -p tape .", "no pool named"),
    ];
    for (words, cause) in mistakes {
        refused(root(&cluster, &format!("plait {words}")), cause);
    }
    assert_eq!(
        root(&cluster, "plait pool delete flash; touch hot/4; plait getstripe -p hot/4").ok(),
        "\n"
    );
}

#[test]
fn migrate_changes_the_layout_and_nothing_else() {
    let Some(cluster) = shared(cluster().oss(3)) else { return };
    root(&cluster, "plait pool create flash 2; echo theirs >theirs").ok();
    let make = "mkdir d; plait setstripe -o 0,1 d; cd d; head -c 9000001 /dev/urandom >dense; echo small >small
                head -c 100000 /dev/urandom | dd of=sparse bs=1M seek=700 status=none; truncate -s 1G sparse
                ln dense link; touch empty; touch -d 2001-02-03 dense; sync *";
    nobody(&cluster, make).ok();
    let facts = "cd $OTHER/d; stat -c '%n %i %s %x %y %z %U %a %h' *";
    let sums = "cd $OTHER/d; cat dense small empty | md5sum; dd if=sparse bs=1M skip=699 count=3 status=none | md5sum";
    let (sums_before, facts_before) = (root(&cluster, sums).ok(), root(&cluster, facts).ok());
    let open = File::open(cluster.mount(1).join("d/dense")).unwrap();
    nobody(&cluster, "plait migrate -c 3 -S 128K d/dense; plait find d -type f -print0 | plait migrate -0 -p flash").ok();
    assert_eq!(root(&cluster, facts).ok(), facts_before);
    assert_eq!(root(&cluster, "plait getstripe -c -S -p d/dense").ok(), "1 131072 flash\n");
    assert_eq!(root(&cluster, "plait find d -type f ! --pool flash; plait find d -size +1M -size -2G -name sparse | xargs du -m").ok(), "1\td/sparse\n");
    eventually("the old objects are destroyed", 30, || {
        stored(&cluster, 0) + stored(&cluster, 1) == 0
    });
    open.read_exact_at(&mut [0; 4096], 8 * MIB).unwrap();
    assert_eq!(root(&cluster, sums).ok(), sums_before);

    let began = Instant::now();
    let bar = on_terminal(&cluster, "plait migrate -o 1 --rate 8M d").ok();
    assert!(began.elapsed().as_secs_f64() > 1.0, "9 MB took {:?}", began.elapsed());
    assert_has(&bar, &["migrating [", "MiB/", "moved 5 files"]);
    refused(nobody(&cluster, "plait migrate -c 2 theirs"), "you must own it");
    refused(nobody(&cluster, "plait migrate -p tape d/dense"), "no pool named");
    refused(nobody(&cluster, "mkfifo fifo; plait migrate fifo"), "only files");
    assert_clean(&cluster);
}

#[test]
fn migrate_loses_no_write() {
    let (cluster, done) = (cluster().oss(3).start(), AtomicBool::new(false));
    let mut model = vec![0_u8; 6 * MIB as usize];
    fs::write(cluster.mount(0).join("f"), &model).unwrap();
    let open = |mount| {
        File::options().read(true).write(true).open(cluster.mount(mount).join("f")).unwrap()
    };
    let (front, back) = model.split_at_mut(3 * MIB as usize);
    let write = |file: File, half: &mut [u8], start: usize| {
        let mut block = [0; 5000];
        while !done.load(Relaxed) {
            let at = fastrand::usize(..half.len() - block.len());
            let (part, offset) = (&mut half[at..][..block.len()], (start + at) as u64);
            file.read_exact_at(&mut block, offset).unwrap();
            assert!(block == *part, "wrong bytes at {offset}");
            fastrand::fill(part);
            file.write_all_at(part, offset).unwrap();
        }
    };
    let (moves, busy) = thread::scope(|scope| {
        scope.spawn(|| write(open(0), front, 0));
        scope.spawn(|| write(open(1), back, 3 * MIB as usize));
        let moves = "for flags in '-o 0,1' '-o 2' '-c 3 -S 64K' '-o 1,0'; do
                         plait migrate $flags f & plait migrate -o 2,1 $OTHER/f || :; wait $! || :
                     done; plait migrate -o 2,0 f; plait getstripe -c -i f";
        let outputs = (
            root(&cluster, moves).output(),
            root(&cluster, "plait migrate -n --rate 512K -o 1 f").output(),
        );
        done.store(true, Relaxed);
        outputs
    });
    assert_eq!(moves.ok(), "2 2\n");
    assert_has(&busy.stderr, &["was written"]);
    assert!(fs::read(cluster.mount(0).join("f")).unwrap() == model);
    assert_clean(&cluster);
}

/// Starts a slow move, and returns once some of it is on `target`.
fn under_way(cluster: &Cluster, line: &str, target: usize) -> Running {
    let (before, mover) = (stored(cluster, target), root(cluster, line).spawn());
    eventually("data moves", 60, || mover.has_ended() || stored(cluster, target) > before);
    assert!(!mover.has_ended(), "{}", mover.wait());
    mover
}

#[test]
fn a_crash_during_a_migration_leaves_the_file_whole_and_no_litter() {
    let cluster = cluster().start();
    root(&cluster, "plait setstripe -o 0 f; head -c 8M /dev/urandom | tee $SCRATCH/f >f; sync f")
        .ok();
    for victim in ["the command", "mnt0", "mds", "oss1"] {
        let goes_on = ["mds", "oss1"].contains(&victim);
        let rate = if goes_on { "2M" } else { "512K" };
        let mover = under_way(&cluster, &format!("exec plait migrate -o 1 --rate {rate} f"), 1);
        match victim {
            "the command" => mover.signal(Signal::KILL),
            daemon => cluster.kill(daemon, Signal::KILL),
        }
        cluster.up();
        let moved = mover.wait().status.success();
        assert_eq!(moved, goes_on, "after the end of {victim}");
        let index =
            root(&cluster, "cmp $SCRATCH/f $OTHER/f; plait getstripe -i f; plait migrate -o 0 f")
                .ok();
        assert_eq!(index, if moved { "1\n" } else { "0\n" });
        eventually("the copy is destroyed", 30, || stored(&cluster, 1) == 0);
    }
    assert_clean(&cluster);
}

#[test]
fn writers_do_not_wait_for_a_move_whose_destination_is_down() {
    let cluster = cluster().start();
    root(&cluster, "plait setstripe -o 0 f; head -c 2M /dev/zero >f").ok();
    let mover = under_way(&cluster, "exec plait migrate -o 1 --rate 256K f", 1);
    mover.signal(Signal::STOP);
    refused(root(&cluster, "plait migrate -o 1 f"), "being moved already");
    cluster.kill("oss1", Signal::KILL);
    // This makes it try again, and block writers.
    root(&cluster, "echo first >>f").ok();
    let before = cluster.stats(0).get("oss_requests");
    mover.signal(Signal::CONT);
    eventually("it copies again", 20, || cluster.stats(0).get("oss_requests") > before + 1);
    root(&cluster, "echo second >>$OTHER/f").timeout(20).ok();
    cluster.up();
    mover.wait().ok();
    assert_eq!(root(&cluster, "tail -c 13 f; plait getstripe -i f").ok(), "first\nsecond\n1\n");
}

#[test]
fn a_file_that_shrinks_while_it_moves_is_not_logged_as_lost() {
    let cluster = cluster().start();
    root(&cluster, "plait setstripe -o 0 f; head -c 8M /dev/zero >f; sync f").ok();
    cluster.settle();
    let mover = under_way(&cluster, "exec plait migrate -o 1 --rate 1M f", 1);
    mover.signal(Signal::STOP);
    root(&cluster, "truncate -s 100K $OTHER/f").ok();
    eventually("the object is cut", 20, || stored(&cluster, 0) < MIB);
    mover.signal(Signal::CONT);
    mover.wait().ok();
    assert_eq!(root(&cluster, "stat -c %s f; plait getstripe -i f").ok(), "102400\n1\n");
    for (name, text) in cluster.logs() {
        assert!(!text.contains("ERROR"), "{name} has an error: {text}");
    }
}

/// Writes and verifies, with new data each time. At the end the other mount verifies all.
const FIO: &str = r#"
    run() {
        fio --name=load --directory="$1" --numjobs=2 --nrfiles=2 --size=8M --rw=randwrite --bs=32k --fallocate=none \
            --verify=crc32c --verify_fatal=1 --verify_state_save=0 --randseed="$round" --minimal "${@:2}" >/dev/null
    }
    for ((round = 1; ; round++)); do
        run "$PWD/load"; echo
        [[ ! -e $SCRATCH/stop ]] || break
    done
    run "$OTHER/load" --verify_only"#;

#[test]
fn a_target_is_drained_and_removed_under_load_and_kills() {
    if !require_tool("fio") {
        return;
    }
    let cluster = cluster().oss(3).start();
    let make = "plait pool create all 0-2; mkdir load rest; plait setstripe -o 0,1 -S 256K load; plait setstripe -o 0 rest
                for n in {1..12}; do head -c $((n * 500000)) /dev/urandom >rest/$n; done; echo small >rest/small
                md5sum rest/* >$SCRATCH/sums; head -c 1M /dev/urandom | tee $SCRATCH/unlinked >rest/unlinked";
    root(&cluster, make).ok();
    let unlinked = File::open(cluster.mount(1).join("rest/unlinked")).unwrap();
    fs::remove_file(cluster.mount(0).join("rest/unlinked")).unwrap();
    let load = root(&cluster, FIO).timeout(200).spawn();
    let await_round = || {
        let before = load.stdout().len();
        eventually("fio goes on", 60, || load.has_ended() || load.stdout().len() > before);
    };
    await_round();
    refused(root(&cluster, "plait target remove 0"), "has not been drained");
    drop(under_way(&cluster, "exec plait target drain 0 --rate 4M", 2));
    refused(root(&cluster, "plait target remove 0"), "has not been drained");
    refused(root(&cluster, "plait setstripe -i 0 new"), "being drained");
    assert_has(&root(&cluster, "plait df .").ok(), &["[OST:0] draining"]);

    let mover = under_way(&cluster, "exec plait target drain 0 --rate 20M", 2);
    for victim in ["oss0", "oss2"] {
        cluster.kill(victim, Signal::KILL);
        cluster.up();
    }
    assert_has(&mover.wait().ok(), &["target 0 is drained"]);
    root(&cluster, "plait target remove 0; plait target remove 0").ok();
    eventually("the target is empty", 30, || stored(&cluster, 0) == 0);
    cluster.kill("oss0", Signal::TERM);
    await_round();
    fs::write(cluster.scratch().join("stop"), "").unwrap();
    load.wait().ok();

    let mut bytes = vec![0; MIB as usize];
    unlinked.read_exact_at(&mut bytes, 0).unwrap();
    assert!(bytes == fs::read(cluster.scratch().join("unlinked")).unwrap());
    let after = "cd $OTHER; md5sum --quiet -c $SCRATCH/sums; head -c 1M /dev/zero >rest/new; plait pool list; plait status | grep -x healthy";
    assert_eq!(root(&cluster, after).ok(), "POOL  TARGETS\nall   1,2\nhealthy\n");
    assert_clean(&cluster);
    refused(root(&cluster, "plait target drain 1 2"), "the last that takes files");
    root(&cluster, "plait target activate 1; plait setstripe -i 1 new").ok();
    refused(root(&cluster, "plait target activate 0"), "no target 0");
}

#[test]
fn rebalance_evens_the_targets_out_within_pools() {
    let cluster = cluster().oss(4).start();
    let make = "plait pool create flash 0-1; mkdir any hot; plait setstripe -o 0 any; plait setstripe -p flash -i 0 hot
                for n in {1..12}; do head -c 1M /dev/urandom >any/$n; head -c 1M /dev/urandom >hot/$n; done
                md5sum */* >$SCRATCH/sums";
    root(&cluster, make).ok();
    drop(under_way(&cluster, "exec plait target rebalance --rate 1M", 3));
    root(&cluster, "plait target rebalance; cd $OTHER; md5sum --quiet -c $SCRATCH/sums").ok();
    let count =
        |target| root(&cluster, &format!("plait find . --ost {target}")).ok().lines().count();
    let counts = [0, 1, 2, 3].map(count);
    assert!(counts.iter().all(|count| (5..=7).contains(count)), "{counts:?}");
    assert_eq!(root(&cluster, "plait find hot --ost 2-3").ok(), "");
}

#[test]
fn what_the_flags_leave_out_stays_or_is_inherited() {
    let cluster = cluster().oss(4).start();
    let prepare = "plait pool create flash OST0000-OST0001; plait pool create disk OST0002,ost0003
                   plait setstripe -p disk .; mkdir run; plait setstripe -c -1 -S 4M run
                   plait setstripe -c 2 -S 2M wide; plait setstripe -E 1M -c 1 -p flash -E -1 -c 2 -p disk mixed
                   for f in run/f plain wide mixed; do head -c 5M /dev/zero >$f; done";
    root(&cluster, prepare).ok();
    let cases = [
        (":", "run/f", "2 4194304 disk"),
        ("plait migrate -c 2 plain", "plain", "2 1048576 disk"),
        ("plait migrate -S 8M wide", "wide", "2 8388608 disk"),
        ("plait migrate -c 1 wide", "wide", "1 8388608 disk"),
        ("plait migrate -o OST0000,3 wide", "wide", "2 8388608 "),
        ("plait migrate -S 128K mixed", "mixed", "2 131072 disk"),
        ("truncate -s 1M mixed", "mixed", "1 131072 flash"),
        ("plait setstripe -p flash run", "run", "-1 4194304 flash"),
        ("plait setstripe -S 2M run", "run", "-1 2097152 flash"),
        ("plait setstripe -c 1 run/new", "run/new", "1 2097152 flash"),
        ("plait pool delete flash; plait setstripe -c 3 run", "run", "3 2097152 "),
        ("plait setstripe -S 2M -p none plainest", "plainest", "1 2097152 "),
    ];
    for (change, path, wanted) in cases {
        let found = root(&cluster, &format!("{change}; plait getstripe -cSp {path}")).ok();
        assert_eq!(found, format!("{wanted}\n"), "{change}");
    }
    let named = "plait target activate OST0001; plait find . --ost OST0000 -name wide";
    assert_eq!(root(&cluster, named).ok(), "./wide\n");
}

#[test]
fn a_sparse_file_moves_for_the_cost_of_its_data() {
    let cluster = cluster().oss(4).start();
    let file = File::create(cluster.mount(0).join("sparse")).unwrap();
    let (far, near) =
        ((0..40).map(|n| n * 17 * MIB + 4090), (0..300).map(|n| 700 * MIB + n * 8192));
    let offsets = Vec::from_iter(far.chain(near));
    for offset in &offsets {
        file.write_all_at(&[offset.to_le_bytes(); 2].concat(), *offset).unwrap();
    }
    file.set_len(900 * MIB).and_then(|()| file.sync_all()).unwrap();
    drop(file);
    let before = cluster.stats(0);
    root(&cluster, "plait migrate -c 3 -S 64K sparse").ok();
    let spent = |name| cluster.stats(0).get(name) - before.get(name);
    assert!(spent("oss_read_bytes") < 5 * MIB, "{} bytes read", spent("oss_read_bytes"));
    assert!(spent("oss_requests") < 400, "{} requests", spent("oss_requests"));
    let moved = File::open(cluster.mount(1).join("sparse")).unwrap();
    for offset in offsets {
        let mut found = [1; 24];
        moved.read_exact_at(&mut found, offset).unwrap();
        assert_eq!(found[..], [offset.to_le_bytes(), offset.to_le_bytes(), [0; 8]].concat());
    }
    assert_clean(&cluster);
}

#[test]
fn a_read_only_view_changes_nothing() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "mkdir d $SCRATCH/view; head -c 1M /dev/zero >d/f").ok();
    let layouts = || root(&cluster, "plait getstripe -cr .; plait project -r .").ok();
    let before = layouts();
    let changes = [
        "migrate -c 2 d/f",
        "migrate -c 2 d",
        "setstripe -c 2 d",
        "project -p 7 d",
        "purge d --older-than 0s --delete",
    ];
    let bound = "mount --bind -o ro $OTHER $SCRATCH/view; cd $SCRATCH/view";
    for view in [bound, "mount -i -o remount,ro $OTHER; cd $OTHER"] {
        let within = |line: &str| {
            root(&cluster, r#"unshare -m bash -ec "$1""#).arg(format!("{view}; {line}"))
        };
        for change in changes {
            refused(within(&format!("plait {change}")), "read-only");
        }
        // The daemon refuses too, whatever program asks. This is the request that drops a default.
        let ask = r#"python3 -c 'import fcntl, os, struct; b = bytearray(struct.pack("IIIIB", 2, 0, 5, 1, 0).ljust(16000, b"\0"))
fcntl.ioctl(os.open("d", 0), 3 << 30 | 16000 << 16 | 0x50A7, b); print(b[4])'"#;
        if require_tool("python3") {
            assert_eq!([root(&cluster, ask).ok(), within(ask).ok()], ["0\n", "1\n"], "Ok, and Err");
        }
    }
    assert_eq!(layouts(), before);
}

#[test]
fn a_move_ends_with_the_right_to_it() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "plait setstripe -c 1 f; head -c 4M /dev/zero >f; chmod 666 f").ok();
    let before = cluster.stats(0).get("oss_read_bytes");
    let mover = nobody(&cluster, "exec plait migrate -c 2 --rate 1M f").spawn();
    eventually("the copy begins", 60, || cluster.stats(0).get("oss_read_bytes") > before);
    mover.signal(Signal::STOP);
    root(&cluster, "chmod 644 $OTHER/f").ok();
    mover.signal(Signal::CONT);
    assert_has(&mover.wait().stderr, &["you must own it"]);
    assert_eq!(root(&cluster, "plait getstripe -c f").ok(), "1\n");
}
