//! `plait cp` and `plait sync`.

use std::fs::File;
use std::os::unix::fs::{FileExt, MetadataExt};

use plait_harness::{eventually, require_root, require_tool};

use crate::*;

const TREE: &str = r#"mkdir -p "$1"/{a/b/c,empty,locked}; cd "$1"
head -c 70000001 /dev/urandom >large
truncate -s 200M sparse; printf middle | dd of=sparse bs=1M seek=77 conv=notrunc status=none
truncate -s 5M hole
for n in $(seq 60); do head -c $((n * n * 40)) /dev/urandom >a/b/$n; done
: >a/nothing; echo odd >$'a/new\nline \e[2J \xff'; echo long >a/$(printf 'n%.0s' {1..255})
ln a/b/50 a/b/c/twin; ln a/b/50 triplet; ln large a/large-twin; ln -s ../large a/link; ln -s nowhere dangling
mkfifo -m 640 fifo; echo in >locked/file; chown 12:34 a/b/7 a/b/c; chown -h 12:34 dangling
chmod 4751 a/b/7; chmod 400 a/b/8 locked/file; chmod 2770 a/b/c; chmod 1777 empty
setfacl -m u:77:rw a/b/9; setfacl -d -m u:77:rx a/b
python3 -c 'import os; os.setxattr("a/b/8", "user.colour", b"red")'
touch -h -d '2001-02-03 04:05:06.123456789' a/b/1* large dangling fifo a/b locked .; chmod 555 locked"#;

/// All that must be kept, and which names are one file.
const DESCRIBE: &str = r#"cd "$1"
find . -printf '%p %y %m %U %G %T@ %l\n' -type f -printf '%p %s %n\n' | sort
find . -type f -print0 | sort -z | xargs -0 cksum
find . -samefile triplet | sort; getfacl a/b a/b/9 a/b/10
python3 -c 'import os; print(os.getxattr("a/b/8", "user.colour"))'"#;

fn leftovers(cluster: &Cluster, dir: &str) -> String {
    sh(cluster, &format!("find {dir} -name '.plait-cp-*'")).ok()
}

#[test]
fn a_tree_goes_in_and_out_unchanged() {
    if !(require_root() && require_tool("setfacl") && require_tool("python3")) {
        return;
    }
    let cluster = cluster().start();
    let (source, out) = (cluster.scratch().join("tree"), cluster.scratch().join("out"));
    sh(&cluster, TREE).arg(&source).ok();
    let report = sh(&cluster, "plait cp --verify --json $LOCAL/tree in").json();
    assert!(
        report["copied_bytes"].as_u64().unwrap() < 75 << 20,
        "holes or links were written: {report}"
    );
    sh(&cluster, "plait cp $OTHER/in $LOCAL/out").ok();
    let wanted = sh(&cluster, DESCRIBE).arg(&source).ok();
    for copy in [cluster.mount(1).join("in"), out] {
        assert_eq!(sh(&cluster, DESCRIBE).arg(&copy).ok(), wanted);
        for sparse in ["sparse", "hole"] {
            assert!(copy.join(sparse).metadata().unwrap().blocks() < 4096, "{sparse} is dense");
        }
    }
    let again = sh(&cluster, "chmod 600 $LOCAL/tree/a/b/3; plait cp --json $LOCAL/tree in").json();
    assert_eq!((&again["copied_bytes"], &again["kept_files"]), (&0.into(), &report["files"]));
    assert_eq!(sh(&cluster, DESCRIBE).arg("in").ok(), sh(&cluster, DESCRIBE).arg(&source).ok());
}

/// The job `slow` is capped there, so that a copy does not end before it can be interrupted.
fn cluster_with_cap() -> Cluster {
    let cluster = cluster().start();
    cluster.plait(["limit", "slow", "--rate", "16M"]).ok();
    // A new mount knows the caps from its start.
    remount(&cluster);
    cluster
}

#[test]
fn an_interrupted_copy_goes_on_and_shows_no_partial_file() {
    let cluster = cluster_with_cap();
    let (source, data) = (cluster.scratch().join("tree"), noise(1, 200 * MIB));
    fs::create_dir(&source).and_then(|()| fs::write(source.join("large"), &data)).unwrap();
    sh(&cluster, "mkdir in; plait setstripe -c 2 -S 3M in").ok();
    let interrupt = |kill_mount: bool| {
        let copy = sh(&cluster, "rm -f in/large; exec plait cp -j 1 $LOCAL/tree in");
        let copy = copy.env("SLURM_JOB_ID", "slow").spawn();
        let journal = || {
            let names = fs::read_dir(cluster.mount(0).join("in")).unwrap().flatten();
            let journals = names.filter(|entry| entry.path().extension().is_some());
            journals.filter_map(|entry| fs::read_to_string(entry.path()).ok()).collect::<String>()
        };
        // Stopped while we look, so that it cannot finish unseen.
        eventually("a piece is done", 60, || {
            copy.signal(Signal::STOP);
            journal().contains('+') || (copy.signal(Signal::CONT), false).1
        });
        assert!(journal().contains(&format!(" {}\n", 33 * MIB)), "pieces are whole stripes");
        if kill_mount {
            cluster.kill("mnt0", Signal::KILL);
        }
        drop(copy);
        cluster.up();
        assert!(!cluster.mount(1).join("in/large").exists());
    };
    let finish = |data: &[u8]| {
        let report = sh(&cluster, "plait cp --json $LOCAL/tree in").json();
        assert_holds(&cluster.mount(1).join("in/large"), data);
        assert_eq!(leftovers(&cluster, "in"), "");
        report["copied_bytes"].as_u64().unwrap() as usize
    };
    interrupt(false);
    assert!(finish(&data) <= 167 * MIB);

    // What was done of a source that has changed is of no use, whatever its mtime says.
    interrupt(true);
    let file = File::options().write(true).open(source.join("large")).unwrap();
    let modified = file.metadata().unwrap().modified().unwrap();
    file.write_all_at(b"new", 0).and_then(|()| file.set_modified(modified)).unwrap();
    assert_eq!(finish(&[b"new", &data[3..]].concat()), 200 * MIB);
}

#[test]
fn verifying_finds_and_mends_a_copy_that_only_looks_right() {
    let cluster = cluster().start();
    let spoil = r#"mkdir $LOCAL/t; cd $LOCAL/t; echo small >small; head -c 40M /dev/urandom >large
        truncate -s 3M hole; plait cp -q . $OTHER/in
        for f in *; do
            printf '!' | dd of=$OTHER/in/$f bs=1 seek=$(($(stat -c %s $f) - 2)) conv=notrunc status=none
            touch -r $f $OTHER/in/$f
        done"#;
    sh(&cluster, spoil).ok();
    assert_eq!(sh(&cluster, "plait cp --json $LOCAL/t in").json()["kept_files"], 3);
    assert_eq!(sh(&cluster, "plait cp --verify --json $LOCAL/t in").json()["kept_files"], 0);
    sh(&cluster, "diff -r $LOCAL/t $OTHER/in").ok();
    assert_eq!(sh(&cluster, "plait cp --verify --json $LOCAL/t in").json()["kept_files"], 3);
}

#[test]
fn where_a_copy_goes() {
    let cluster = cluster().start();
    sh(&cluster, "mkdir -p src/sub there; echo 1 >src/sub/f; echo 2 >g; ln -s there link").ok();
    for (words, made) in [
        ("src new", "new/sub/f"),
        ("src there", "there/sub/f"),
        ("src/ slash", "slash/sub/f"),
        ("src into/", "into/src/sub/f"),
        ("src/. dot/", "dot/sub/f"),
        ("-r src g several", "several/src/sub/f"),
        ("g there", "there/g"),
        ("g h", "h"),
        ("src/sub link", "there/f"),
        ("src/sub .", "sub/f"),
    ] {
        let listing = format!("plait cp -q {words}; test -f {made}; find . | sort");
        assert_eq!(sh(&cluster, &listing).ok(), sh(&cluster, &listing).ok(), "{words}, run again");
    }
    for (words, cause) in [
        ("src src/sub/inside", "inside it"),
        ("src src", "its own copy"),
        ("g .", "its own copy"),
        ("src g", "not a directory"),
        ("missing x", "missing: No such file"),
        ("g no/such/place", "cannot copy to no/such/place"),
        ("g there/g both/", "another source goes to the same place"),
    ] {
        assert_has(&sh(&cluster, &format!("plait cp {words}")).fails(), &[cause]);
    }
    assert_eq!(sh(&cluster, "cat g src/sub/f; ls src/sub").ok(), "2\n1\nf\n");
}

#[test]
fn links_in_the_way_are_not_followed_and_failures_are_not_hidden() {
    if !require_root() {
        return;
    }
    let cluster = cluster().start();
    let prepare = r#"chmod 1777 .; mkdir -p $LOCAL/{t/d,victim} in; echo new | tee $LOCAL/t/{f,d/f,secret}
        echo old >$LOCAL/victim/f; ln -s $LOCAL/victim in/d; ln -s $LOCAL/victim/f in/f
        chmod 600 $LOCAL/t/secret; chmod 4755 $LOCAL/t/f; chmod 555 $LOCAL/t/d"#;
    sh(&cluster, prepare).ok();
    assert_has(
        &sh(&cluster, "plait cp $LOCAL/t in").fails(),
        &["t/d: what has its name there is not a"],
    );
    assert_eq!(sh(&cluster, "cat $LOCAL/victim/* in/f; test ! -L in/f").ok(), "old\nnew\n");

    // The second run finds its own directory read-only.
    for _ in 0..2 {
        assert_has(
            &nobody(&cluster, "plait cp $LOCAL/t own").fails(),
            &["t/secret: Permission denied"],
        );
        assert_eq!(
            nobody(&cluster, "stat -c %a own/{f,d}; chmod u+w own/d; rm own/d/f; chmod u-w own/d")
                .ok(),
            "755\n555\n"
        );
    }

    let failed = "mkdir $LOCAL/ro; (umask 077; echo x >$LOCAL/ro/f); chmod 555 $LOCAL/ro";
    sh(&cluster, failed).ok();
    nobody(&cluster, "plait cp $LOCAL/ro ro").fails();
    sh(&cluster, "chmod 644 $LOCAL/ro/f").ok();
    assert_eq!(
        nobody(&cluster, "plait cp -q $LOCAL/ro ro; ls -A ro; stat -c %a ro").ok(),
        "f\n555\n"
    );

    let limit = "head -c 30M /dev/zero >$LOCAL/big; plait setquota -u nobody -B 8M .";
    sh(&cluster, limit).env("PLAIT_CONFIG", cluster.config()).ok();
    let refusal = nobody(&cluster, "echo old >big; plait cp $LOCAL/big big").fails();
    assert_has(&refusal, &["big", "quota exceeded"]);
    assert_eq!(sh(&cluster, "cat big").ok() + &leftovers(&cluster, "."), "old\n");
}

#[test]
fn nothing_but_copies_is_harmed() {
    let cluster = cluster_with_cap();
    let fails = |script: &str, cause: &str| assert_has(&sh(&cluster, script).fails(), &[cause]);
    let says =
        |script: &str, wanted: &str| assert_eq!(sh(&cluster, script).ok(), wanted, "{script}");
    fails(
        "mkdir job $LOCAL/l; echo in >job/f; ln -s $PWD/job/f $LOCAL/l; plait cp $LOCAL/l job",
        "a link to the file",
    );
    fails("mkfifo pipe; plait cp job/f pipe", "FIFO");
    fails("mkdir -p x/d/d; echo 1 >x/d/f; echo 2 >x/d/d/f; plait cp x/d x", "the source itself");
    says("cat job/f x/d/f; test -p pipe", "in\n1\n");
    says(
        "mkdir -m 1777 tmp; chmod 700 job; plait cp -q job tmp; stat -c %a tmp; ls -A tmp",
        "1777\nf\n",
    );
    says("ln job/f twin; plait cp -q job twin both/; stat -c %h both/twin", "2\n");

    // What an interrupted run has left finishes as a copy, and is never copied itself.
    let (source, data) = (cluster.scratch().join("big"), noise(1, 100 * MIB));
    fs::create_dir(&source).and_then(|()| fs::write(source.join("f"), &data)).unwrap();
    let copy = sh(&cluster, "chmod 751 $LOCAL/big; exec plait cp -j 1 $LOCAL/big new");
    let copy = copy.env("SLURM_JOB_ID", "slow").spawn();
    eventually("it begins", 60, || {
        copy.signal(Signal::STOP);
        let begun = fs::read_dir(cluster.mount(0).join("new")).is_ok_and(|names| names.count() > 1);
        begun || (copy.signal(Signal::CONT), false).1
    });
    drop(copy);
    fails("plait checkpoint commit new", "was not finished");
    says("plait cp -q new $LOCAL/back 2>&1 | grep -q 'left out'; ls -A $LOCAL/back", "");
    says("plait cp -q $LOCAL/big new; stat -c %a new; ls -A new", "751\nf\n");
}

#[test]
fn several_runs_may_copy_one_tree_at_once() {
    let cluster = cluster().start();
    let set =
        Set::write(&cluster, 0, "set", [vec![40 * MIB], vec![3 * MIB; 8], vec![KIB; 40]].concat());
    let script = "ln -s 0 set/link; ln set/1 set/twin; plait cp -q set $LOCAL/set";
    sh(&cluster, script).ok();
    for to in [["one", "$OTHER/one", "one"], ["$LOCAL/two"; 3]] {
        // Each looks as soon as it has ended itself.
        let run = |to| {
            sh(
                &cluster,
                &format!("plait cp -q $LOCAL/set {to}; diff -r -x '.plait-cp-*' $LOCAL/set {to}"),
            )
            .spawn()
        };
        to.map(run).into_iter().for_each(|run| drop(run.wait().ok()));
        assert_eq!(leftovers(&cluster, to[0]), "");
    }
    assert_holds(&cluster.mount(1).join("one/0"), &set.content(0));
}

#[test]
fn sync_fails_once_for_writes_that_were_lost() {
    let cluster = cluster().options("flush_after=50ms,meta_cache=16K").start();
    sh(&cluster, "plait setstripe -c 1 f; head -c 200000 /dev/zero | dd of=f conv=fsync").ok();
    // A write to an object that has gone fails only when it is sent.
    cluster.down();
    let delete = "find oss* -type f -size 200000c -print -delete";
    assert_eq!(Cmd::shell(delete).dir(cluster.dir()).ok().lines().count(), 1);
    cluster.up();
    let writer = sh(&cluster, "exec dd of=f bs=1 conv=notrunc").interactive().spawn();
    writer.send("");
    eventually("the write is sent", 60, || cluster.stats(0).get("oss_written_bytes") > 0);
    // The mount forgets the file meanwhile.
    drop(writer);
    sh(&cluster, "touch {1..300}").ok();
    sh(&cluster, "plait sync").fails();
    sh(&cluster, "plait sync").ok();
}

#[test]
fn sync_saves_what_a_running_program_has_written() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().options("flush_after=1h,page_cache").start();
    let program = r#"exec python3 -c '
import mmap, os, time
for name, size in ("small", 10), ("large", 200_000):
    os.write(os.open(name, os.O_CREAT | os.O_WRONLY), b"w" * size)
file = os.open("mapped", os.O_CREAT | os.O_RDWR)
os.ftruncate(file, 100_000)
pages = mmap.mmap(file, 100_000)
pages[:] = b"w" * 100_000
print("written", flush=True)
time.sleep(600)'"#;
    let writer = sh(&cluster, program).spawn();
    eventually("the writes", 60, || writer.stdout().contains("written"));
    assert!(cluster.stats(0).get("dirty_bytes") >= 200_010);
    sh(&cluster, "plait sync").ok();
    cluster.kill("mnt0", Signal::KILL);
    drop(writer);
    cluster.up();
    for (name, size) in [("small", 10), ("large", 200_000), ("mapped", 100_000)] {
        assert_holds(&cluster.mount(1).join(name), &vec![b'w'; size]);
    }
    assert_has(&sh(&cluster, "plait sync $LOCAL").fails(), &["not on a Plait"]);
}

#[test]
fn privileged_attributes_are_kept_or_missed_aloud() {
    if !require_root() || !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    let mount = cluster.mount(0);
    let script = r#"cd "$1"; mkdir -m 777 from open; touch from/{file,program}; ln -s file from/link; chown 12 from/program
python3 -c 'import os, struct
for name in ".", "file", "link": os.setxattr("from/" + name, "trusted.mark", name.encode(), follow_symlinks=False)
os.setxattr("from/file", "security.label", b"x")
os.setxattr("from/program", "security.capability", struct.pack("5I", 0x2000001, 1 << 13, 0, 0, 0))'
plait cp --quiet from to"#;
    sh(&cluster, script).arg(&mount).ok();
    let list = r#"cd "$1"; python3 -c 'import os
for path in ".", "file", "link", "program":
    print([(name, os.getxattr(path, name, follow_symlinks=False)) for name in sorted(os.listxattr(path, follow_symlinks=False))])'"#;
    let [source, copy] = ["from", "to"].map(|dir| sh(&cluster, list).arg(mount.join(dir)).ok());
    assert_has(&source, &["security.capability", "security.label", "b'link'"]);
    assert_eq!(copy, source);
    let said = nobody(&cluster, r#"cd "$1"; plait cp --quiet from open/to 2>&1"#).arg(&mount).ok();
    assert_has(&said, &["copies lack security."]);
}
