//! Limits on bytes and files, and the counts that they go by.

use std::fs::{self, File};
use std::io::{ErrorKind, Write};
use std::os::unix::fs::{FileExt, chown};
use std::thread;

use plait_harness::{Cluster, NOBODY, Signal, eventually, repository, require_tool};
use rustix::fs::{
    AtFlags, CWD, FallocateFlags, Mode, OFlags, RenameFlags, fallocate, linkat, open, renameat_with,
};
use rustix::io::Errno;
use serde_json::Value;

use crate::{MIB, assert_clean, assert_has, cluster, nobody, refused, root, shared};

const OVER: &str = "Disk quota exceeded";

fn quota(cluster: &Cluster, whose: &str) -> Value {
    root(cluster, &format!("plait quota {whose} --json $OTHER")).json()[0].take()
}

/// Bytes and files.
fn used(cluster: &Cluster, whose: &str) -> [u64; 2] {
    let quota = quota(cluster, whose);
    ["bytes", "files"].map(|of| quota[of]["used"].as_u64().unwrap())
}

fn owned_by_nobody(cluster: &Cluster, mount: usize, name: &str) -> File {
    let path = cluster.mount(mount).join(name);
    let file = File::options().create(true).truncate(false).write(true).open(&path).unwrap();
    chown(&path, Some(NOBODY), None).unwrap();
    file
}

/// Four writers on two mounts, until each is refused. Returns what they were told was written.
fn fill(cluster: &Cluster, name: fn(u64) -> String) -> u64 {
    let files = [0, 1, 2, 3].map(|n| (n, owned_by_nobody(cluster, n as usize % 2, &name(n))));
    let write = |(n, file): &(u64, File)| {
        let block = vec![*n as u8 + 1; MIB as usize];
        for count in 0..200 {
            if let Err(error) = file.write_all_at(&block, (count * 4 + n) * MIB) {
                assert_eq!(error.kind(), ErrorKind::QuotaExceeded);
                file.sync_all().unwrap();
                return count * MIB;
            }
        }
        panic!("writer {n} was never refused");
    };
    thread::scope(|scope| {
        files
            .each_ref()
            .map(|file| scope.spawn(move || write(file)))
            .map(|w| w.join().unwrap())
            .iter()
            .sum()
    })
}

#[test]
fn four_writers_on_two_mounts_stop_at_a_hard_limit() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "plait setquota -u nobody -B 100M .").ok();
    for name in [|n| format!("own{n}"), |_| "shared".into()] as [fn(u64) -> String; 2] {
        let written = fill(&cluster, name);
        println!("{} MiB were written under a limit of 100", written / MIB);
        assert!((96 * MIB..=100 * MIB).contains(&written), "{} MiB", written / MIB);
        let counted =
            root(&cluster, "du -sB1 $OTHER | cut -f1").ok().trim().parse::<u64>().unwrap();
        assert!(counted >= written, "a write that was not refused is lost");
        refused(nobody(&cluster, "head -c 8M /dev/zero >more"), OVER);
        refused(nobody(&cluster, "fallocate -l 8M more"), OVER);
        // What is freed can be used at once.
        nobody(&cluster, "rm *; head -c 50M /dev/zero >$OTHER/again; rm again").ok();
        eventually("all is given back", 30, || used(&cluster, "-u nobody") == [0, 0]);
    }
}

#[test]
fn creates_in_many_directories_at_once_stop_exactly_at_a_limit() {
    let Some(cluster) = shared(cluster()) else { return };
    nobody(&cluster, "mkdir {0..7}").ok();
    let race = r#"for n in {0..7}; do
            (cd $( ((n % 2)) && echo $OTHER || echo .)/$n; for ((k = 0; ; k++)); do echo -n >$1.$k || exit; done) &
        done; wait"#;
    for limit in (1..=12).map(|round| 8 + round * 40) {
        root(&cluster, &format!("plait setquota -u nobody -I {limit}")).ok();
        nobody(&cluster, &format!("exec 2>/dev/null; {race}")).arg(limit.to_string()).ok();
        assert_eq!(used(&cluster, "-u nobody")[1], limit);
    }
}

#[test]
fn a_new_limit_binds_a_file_that_is_open_and_growing() {
    let Some(cluster) = shared(cluster()) else { return };
    let (mut file, block) = (owned_by_nobody(&cluster, 1, "log"), vec![7; MIB as usize]);
    (0..8).for_each(|_| file.write_all(&block).unwrap());
    root(&cluster, "plait setquota -u nobody -B 12M .").ok();
    let more = (0..50).take_while(|_| file.write_all(&block).is_ok()).count();
    assert!((3..=4).contains(&more), "{more} MiB more");
    assert_eq!(file.write_all(&block).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    file.write_all_at(&block, MIB).expect("writing over its own bytes takes no room");

    // Or each process that we start would wait for the MDS, to flush its copy of the descriptor.
    file.sync_all().unwrap();
    cluster.kill("mds", Signal::KILL);
    cluster.up();
    assert_eq!(file.write_all(&block).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    root(&cluster, "plait setquota -u nobody -B 0 .").ok();
    file.write_all(&block).unwrap();
    file.sync_all().unwrap();
}

#[test]
fn an_idle_writer_keeps_no_room_from_another() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "plait setquota -u nobody -B 32M .").ok();
    let idle = [0, 1, 2].map(|n| owned_by_nobody(&cluster, 1, &format!("idle{n}")));
    idle.iter().for_each(|file| file.write_all_at(&[1; 100_000], 0).unwrap());
    nobody(&cluster, "head -c 31M /dev/zero >large").ok();
    idle[0].write_all_at(&[1; 100_000], 100_000).unwrap();
}

#[test]
fn room_that_a_file_has_already_is_not_refused_and_holes_are() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "plait setquota -u 1234 -B 1G .").ok();
    let (block, sparse) = (vec![1; MIB as usize], owned_by_nobody(&cluster, 0, "sparse"));
    (0..4).for_each(|n| sparse.write_all_at(&block, n * MIB).unwrap());
    sparse.set_len(9 * MIB).unwrap();
    let [here, there] = [0, 1].map(|mount| owned_by_nobody(&cluster, mount, "shared"));
    there.write_all_at(&block, 0).unwrap();
    fallocate(&here, FallocateFlags::empty(), 0, 8 * MIB).unwrap();
    nobody(&cluster, "touch decoy; fallocate -n -o 1G -l 4M decoy; truncate -s 4M decoy").ok();
    root(&cluster, "plait setquota -u nobody -B 12M .").ok();

    sparse.write_all_at(&block, 2 * MIB).unwrap();
    there.write_all_at(&block, 7 * MIB).unwrap();
    nobody(&cluster, "dd if=/dev/zero of=$OTHER/sparse bs=1M count=4 conv=notrunc").ok();
    assert_eq!(sparse.write_all_at(&block, 5 * MIB).unwrap_err().kind(), ErrorKind::QuotaExceeded);
    refused(nobody(&cluster, "dd if=/dev/zero of=$OTHER/decoy bs=1M count=4 conv=notrunc"), OVER);
}

#[test]
fn reservations_and_open_files_do_not_slip_past_a_limit() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "mkdir p; plait project -p 1 p; plait setquota -p 1 -B 100M .").ok();
    let reserve = "touch p/{1..4}; for n in 1 2 3 4; do fallocate -z -l 90M p/$n 2>/dev/null & done; wait; du -sm p | cut -f1; rm p/*";
    assert!((90..=100).contains(&root(&cluster, reserve).ok().trim().parse::<u32>().unwrap()));
    root(&cluster, "plait setquota -p 1 -B 10M .").ok();
    for opens in ["exec 3>f", "exec 3>f 4<$OTHER/f"] {
        refused(root(&cluster, &format!("{opens}; head -c 20M /dev/zero >&3; mv f p/")), OVER);
    }

    // The writer was promised room that a file which is moved in then takes.
    root(
        &cluster,
        "plait setquota -p 1 -B 1000M .; fallocate -l 590M large; fallocate -l 400M p/f",
    )
    .ok();
    let mut writer = File::options().append(true).open(cluster.mount(1).join("p/f")).unwrap();
    let block = vec![1; MIB as usize];
    writer.write_all(&block).unwrap();
    root(&cluster, "mv large p/").ok();
    let more = (0..100).take_while(|_| writer.write_all(&block).is_ok()).count();
    assert!(more < 64, "{more} MiB more, where there was room for 9");
}

#[test]
fn no_route_leads_past_a_hard_limit() {
    let Some(cluster) = shared(cluster()).filter(|_| require_tool("python3")) else { return };
    root(&cluster, "plait setquota -u nobody -B 256K .").ok();
    let script = cluster.scratch().join("routes.py");
    fs::copy(repository().join("tests/storage/scripts/quota_routes.py"), &script).unwrap();
    for route in [
        "truncate",
        "sparse",
        "scattered",
        "promotion",
        "fallocate",
        "xattr",
        "acl",
        "symlink",
        "promised",
    ] {
        let said = nobody(&cluster, "python3 -IB $1 $2").arg(&script).arg(route).ok();
        assert_eq!(said, "EDQUOT\n", "{route}");
        cluster.settle();
        let [bytes, _] = used(&cluster, "-u nobody");
        assert!((64 << 10..=256 << 10).contains(&bytes), "{route}: {bytes} bytes are used");
        nobody(&cluster, "rm *").ok();
    }
}

#[test]
fn a_shrink_or_a_hole_frees_its_room_for_the_next_call() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "plait setquota -u nobody -B 16M .").ok();
    let reserved = "fallocate -l 14M a; truncate -s 1M a; head -c 14M /dev/zero >$OTHER/b";
    nobody(&cluster, reserved).ok();
    let open = owned_by_nobody(&cluster, 0, "b");
    let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    fallocate(&open, punch, 0, 14 * MIB).unwrap();
    let next = owned_by_nobody(&cluster, 1, "c");
    fallocate(&next, FallocateFlags::empty(), 0, 14 * MIB).unwrap();
}

#[test]
fn a_mapping_is_stopped_at_the_limit_and_loses_nothing() {
    for options in ["", "page_cache"] {
        let cluster = shared(cluster().options(options));
        let Some(cluster) = cluster.filter(|_| require_tool("python3")) else { return };
        root(&cluster, "plait setquota -u nobody -B 2M .").ok();
        let script = cluster.scratch().join("mapped.py");
        fs::copy(repository().join("tests/storage/scripts/quota_mapped.py"), &script).unwrap();
        nobody(&cluster, "python3 -IB $1 file $OTHER/file").arg(&script).ok();
    }
}

#[test]
fn what_a_writer_has_buffered_counts_when_its_file_joins_a_project() {
    let Some(cluster) = shared(cluster().options("flush_after=60s")) else { return };
    root(&cluster, "mkdir p; plait project -p 1 p; touch p/old; plait setquota -p 1 -B 100K .")
        .ok();
    let [new, old, linked] = ["new", "p/old", "p/linked"].map(|name| cluster.mount(0).join(name));
    let mut named = File::create(&new).unwrap();
    let flags = OFlags::TMPFILE | OFlags::WRONLY | OFlags::CLOEXEC;
    let mut unnamed = File::from(open(cluster.mount(0), flags, Mode::RUSR).unwrap());
    named.write_all(&[1; 500_000]).unwrap();
    assert_eq!(renameat_with(CWD, old, CWD, new, RenameFlags::EXCHANGE), Err(Errno::DQUOT));
    unnamed.write_all(&[1; 500_000]).unwrap();
    assert_eq!(linkat(&unnamed, "", CWD, linked, AtFlags::EMPTY_PATH), Err(Errno::DQUOT));
}

/// The kernel answers such a failure by cutting the file to the size that it last knew.
#[test]
fn a_refused_asynchronous_write_leaves_what_another_node_wrote() {
    let Some(cluster) = shared(cluster()).filter(|_| require_tool("python3")) else { return };
    root(&cluster, "plait setquota -u nobody -B 6M .; install -o nobody /dev/null f").ok();
    let script = repository().join("tests/operate/refused_write.py");
    let said = root(&cluster, "python3 -B $1 f $OTHER/f").arg(script).ok();
    assert_eq!(said, "EDQUOT 4194304\nEDQUOT 1000\n");
}

#[test]
fn a_soft_limit_holds_once_its_grace_is_over() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "plait setquota -u nobody -b 2M -B 1G -i 2 -I 4 .; plait setquota -t 1h -u .")
        .ok();
    nobody(&cluster, "head -c 4M /dev/zero >a; touch b; mkdir c; ln -s a d").ok();
    refused(nobody(&cluster, "touch $OTHER/e"), OVER);
    eventually("the file counts", 20, || used(&cluster, "-u nobody")[0] >= 4 * MIB);
    let standing = quota(&cluster, "-u nobody");
    for of in ["bytes", "files"] {
        assert!((3500..=3600).contains(&standing[of]["grace_left_seconds"].as_u64().unwrap()));
    }
    assert_has(&nobody(&cluster, "plait quota -h -u").ok(), &["4.0M*", "2.0M", "1.0G", "4*"]);

    root(&cluster, "plait setquota -t -u -b 1s -i 1s .").ok();
    nobody(&cluster, "rm d").ok();
    eventually("the grace ends", 20, || {
        !nobody(&cluster, "head -c 5000 /dev/zero >>a").output().status.success()
    });
    cluster.down();
    cluster.up();
    refused(nobody(&cluster, "head -c 5000 /dev/zero >>b"), OVER);
    refused(nobody(&cluster, "touch e"), OVER);
    assert_has(&nobody(&cluster, "plait quota -u").ok(), &["expired"]);
    nobody(&cluster, "rm a b; head -c 1M /dev/zero >e").ok();
    eventually("the graces are over", 20, || {
        !nobody(&cluster, "plait quota -u").ok().contains("expired")
    });
}

#[test]
fn chown_and_rename_move_the_usage() {
    let Some(cluster) = shared(cluster()) else { return };
    let make = "mkdir -p a/sub b; head -c 3M /dev/zero >a/sub/f; sync a/sub/f
                plait project -srp 7 a; plait project -p 8 b; plait setquota -p 8 -B 4M .";
    root(&cluster, make).ok();
    let bytes = root(&cluster, "du -B1 a/sub/f | cut -f1").ok().trim().parse().unwrap();
    assert_eq!(used(&cluster, "-p 7"), [bytes, 3]);
    root(&cluster, "chown 1234:5678 $OTHER/a/sub/f; mv a/sub/f b/").ok();
    let all = ["-u 1234", "-g 5678", "-p 7", "-p 8"].map(|whose| used(&cluster, whose));
    assert_eq!(all, [[bytes, 1], [bytes, 1], [0, 2], [bytes, 2]]);

    root(&cluster, "head -c 3M /dev/zero >a/g; touch a/sub/h").ok();
    refused(root(&cluster, "mv a/g b/"), OVER);
    refused(root(&cluster, "head -c 3M /dev/zero >$OTHER/b/g"), OVER);
    refused(root(&cluster, "ln a/sub/h b/"), "cross-device");
    // `mv` copies a tree that goes to another project.
    root(&cluster, "rm b/g; mv a/sub b/; plait setquota -g 5678 -B 5M .").ok();
    assert_eq!(root(&cluster, "plait project b/sub/h a/g").ok(), "    8 b/sub/h\n    7 a/g\n");
    refused(root(&cluster, "chgrp 5678 a/g"), OVER);
    root(&cluster, "plait project -C a").ok();
    eventually("the project is empty", 20, || used(&cluster, "-p 7") == [0, 0]);
    assert_clean(&cluster);
}

/// Makes, grows, cuts, moves, gives away and removes files, until `$SCRATCH/stop` exists.
const CHURN: &str = r#"cd "$1"; RANDOM=$2
    while [[ ! -e $SCRATCH/stop ]]; do
        f=p$((RANDOM % 2))/$((RANDOM % 12)) size=$((RANDOM * (RANDOM % 3 ? 1 : 90)))
        case $((RANDOM % 7)) in
            0|1) head -c $size /dev/urandom >$f ;;
            2) head -c $size /dev/urandom >>$f ;;
            3) truncate -s $size $f ;;
            4) mv -f $f p$((RANDOM % 2))/$((RANDOM % 12)) ;;
            5) chown $((1000 + RANDOM % 3)):$((1000 + RANDOM % 2)) $f ;;
            6) rm -f $f ;;
        esac 2>/dev/null || :
        echo
    done"#;

#[test]
fn usage_equals_a_fresh_count_after_servers_are_killed() {
    let Some(cluster) = shared(cluster()) else { return };
    root(
        &cluster,
        "mkdir p0 p1; plait project -p 1 p0; plait project -p 2 p1; plait setquota -u 1000 -B 6M .",
    )
    .ok();
    let workers = [0, 1, 2]
        .map(|n| root(&cluster, CHURN).arg(cluster.mount(n % 2)).arg(n.to_string()).spawn());
    for victim in ["mds", "oss0", "mds", "oss1"] {
        let before = workers.each_ref().map(|worker| worker.stdout().len());
        eventually("the work goes on", 60, || {
            workers.iter().zip(before).all(|(w, n)| w.stdout().len() > n + 20)
        });
        cluster.kill(victim, Signal::KILL);
        cluster.up();
    }
    fs::write(cluster.scratch().join("stop"), "").unwrap();
    workers.into_iter().for_each(|worker| _ = worker.wait().ok());
    let is_right = |(whose, which): (&str, &str)| {
        let blocks = root(&cluster, &format!("find {which} -printf '%b\\n'")).ok();
        let bytes = blocks.lines().map(|blocks| 512 * blocks.parse::<u64>().unwrap()).sum();
        used(&cluster, whose) == [bytes, blocks.lines().count() as u64]
    };
    let accounts = [
        ("-u 0", ". -uid 0"),
        ("-u 1000", ". -uid 1000"),
        ("-g 1001", ". -gid 1001"),
        ("-p 1", "p0"),
        ("-p 2", "p1"),
    ];
    // Files are measured, and removed ones deleted, a moment after their last use.
    eventually("the counts agree", 30, || accounts.into_iter().all(is_right));
    assert_clean(&cluster);
}

#[test]
fn fsck_finds_and_mends_a_wrong_count() {
    let Some(cluster) = shared(cluster()) else { return };
    nobody(&cluster, "head -c 1000 /dev/zero >a; touch b").ok();
    cluster.down();
    {
        let db = fjall::Database::builder(cluster.dir().join("mds/db")).open().unwrap();
        let table = db.keyspace("server", Default::default).unwrap();
        let key = [&b"q"[..], &NOBODY.to_be_bytes(), &NOBODY.to_be_bytes(), &[0; 4]].concat();
        table.insert(key, [&[1][..], &5_u64.to_le_bytes(), &9_u64.to_le_bytes()].concat()).unwrap();
    }
    cluster.up();
    assert_eq!(used(&cluster, "-u nobody"), [5, 9]);
    for (flags, code) in [("-q", 4), ("--repair", 3)] {
        let check = cluster.plait(["fsck", flags]).output();
        assert_eq!(check.status.code(), Some(code), "{check}");
        assert_has(&check.stdout, &["5 bytes in 9 files for user 65534", "1024 in 2"]);
    }
    assert_eq!(used(&cluster, "-g 65534"), [1024, 2]);
    assert_clean(&cluster);
}

#[test]
fn a_backup_keeps_what_administrators_have_set() {
    let Some(cluster) = shared(cluster()) else { return };
    let set = "plait setquota -u nobody -b 1M -I 9 -t 3d .; plait pool create flash 1; plait limit 77 --ops 9
               plait target drain -q 0; install -o nobody /etc/passwd f; plait backup $SCRATCH/saved";
    root(&cluster, set).ok();
    let show = "plait quota -at; plait pool list; plait jobs | grep capped; plait df . | grep -o '0] draining'";
    let before = root(&cluster, show).ok();
    cluster.down();
    fs::remove_dir_all(cluster.dir().join("mds")).unwrap();
    cluster
        .plait(["restore"])
        .arg(cluster.scratch().join("saved"))
        .arg(cluster.dir().join("mds"))
        .ok();
    cluster.up_command().fails();
    cluster.plait(["fsck", "--repair", "-q"]).output();
    cluster.up();
    assert_eq!(root(&cluster, show).ok(), before);
}

#[test]
fn a_writer_waits_for_a_removed_files_room_unless_it_is_open() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "plait setquota -u nobody -I 1 .").ok();
    nobody(&cluster, "touch old; rm old").ok();
    let writer = nobody(&cluster, "touch new").spawn();
    // The deletion is overdue when the MDS runs again, and comes after the writer's next try.
    let stall = root(&cluster, "sleep 0.3; kill -STOP $1; sleep 1.4; kill -CONT $1");
    stall.arg(cluster.pid("mds").to_string()).ok();
    writer.wait().ok();

    let open = File::open(cluster.mount(1).join("new")).unwrap();
    refused(nobody(&cluster, "rm new; touch more"), OVER);
    drop(open);
    nobody(&cluster, "touch more").ok();
}

#[test]
fn users_see_their_own_and_set_nothing() {
    let Some(cluster) = shared(cluster()) else { return };
    root(&cluster, "mkdir p; plait project -p 7 p").ok();
    assert_has(
        &nobody(&cluster, "plait quota p").ok(),
        &["user     nobody", "group", "project  7"],
    );
    for flags in ["-u root", "-g 0", "-p 7 .", "-a"] {
        refused(nobody(&cluster, &format!("plait quota {flags}")), "only root");
    }
    let commands = [
        "setquota -u nobody -B 1T .",
        "project -p 1 p",
        "purge . --older-than 0s --delete",
        "pool create mine 0",
        "target drain 0",
        "limit 1 --ops 1",
    ];
    for command in commands {
        refused(nobody(&cluster, &format!("plait {command}")), "needs the admin key");
    }
    let mistakes = [
        ("-u no-such -B 1G .", "no user"),
        ("-u root -B 1G .", "cannot have limits"),
        ("-u nobody -b 2G -B 1G .", "soft limit"),
        ("-u nobody -B lots .", "not a size"),
        ("-u nobody .", "say what to set"),
        ("-B 1G .", "say whose"),
        ("-u nobody -B 1G /", "not on a Plait"),
    ];
    for (flags, cause) in mistakes {
        refused(root(&cluster, &format!("plait setquota {flags}")), cause);
    }
    root(&cluster, "plait setquota -u nobody -B 100 .").ok();
    assert_eq!(quota(&cluster, "-u nobody")["bytes"]["hard_limit"], 100 << 10);
}
