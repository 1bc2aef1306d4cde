//! `plait mount`, the mount helper and fstab.

use std::fs;

use plait_harness::{Signal, eventually, is_running, mounts_under, require_root};

use crate::node::Node;
use crate::{Leftovers, assert_has, cluster, refused, script};

#[test]
fn a_subdirectory_is_mounted_in_the_background_until_it_is_unmounted() {
    let cluster = cluster().start();
    let _leftovers = Leftovers(cluster.scratch());
    let mds = cluster.up_command().arg("--json").json()["mds"].as_str().unwrap().to_owned();
    script(&cluster, r#"mkdir -p mnt0/a/b "$SCRATCH/view"; echo inner >mnt0/a/b/file"#).ok();
    let run = |line: &str| script(&cluster, &format!(r#"cd "$SCRATCH"; {line}"#));
    refused(run("plait mount :/a/none view"), &["a/none"]);
    refused(run("plait mount :/a/b/file view"), &["not a directory"]);
    refused(run("plait mount nowhere"), &["nowhere", "make that directory"]);
    refused(run(&format!("plait mount {mds} view")), &["HOST:/"]);
    assert!(mounts_under(cluster.scratch()).is_empty());

    let mount =
        format!(r#"said=$(plait mount {mds}:/a/b view --pid-file "$SCRATCH/m.pid"); cat m.pid"#);
    run(&mount).ok();
    assert_eq!(run("ls view; cat view/file; echo new >view/new").ok(), "file\ninner\n");
    assert_eq!(script(&cluster, "cat mnt0/a/b/new").ok(), "new\n");
    assert_eq!(run("findmnt -no SOURCE,FSTYPE view").ok(), format!("{mds}:/a/b fuse.plait\n"));
    refused(run("plait mount view"), &["already mounted"]);

    let end =
        |pid: &str| eventually("the daemon ends", 60, || !is_running(pid.trim().parse().unwrap()));
    end(&run("cat m.pid; kill -KILL $(<m.pid)").ok());
    let pid = run(&mount).ok();
    assert_eq!(mounts_under(cluster.scratch()).len(), 1);
    run("test -e view/file; fusermount3 -u view").ok();
    end(&pid);
    assert!(!cluster.scratch().join("m.pid").exists());
    assert_eq!(cluster.status()["client_count"], 1);
}

#[test]
fn a_mount_that_cannot_flush_exits_with_an_error() {
    let cluster = cluster().oss(1).start();
    let mount = r#"exec plait mount --foreground "$SCRATCH" -o flush_after=1h,stop_timeout=1s"#;
    let daemon = script(&cluster, mount).spawn();
    eventually("the mount", 60, || daemon.stderr().contains("mounted on"));
    let hold = r#"(head -c 300000 /dev/zero; exec sleep 600) | dd of="$SCRATCH/open" bs=4k"#;
    let _writer = script(&cluster, hold).spawn();
    let size = || fs::metadata(cluster.scratch().join("open")).map_or(0, |file| file.len());
    eventually("the writes", 60, || size() == 300_000);
    cluster.kill("oss0", Signal::KILL);
    daemon.signal(Signal::TERM);
    let output = daemon.wait();
    assert_eq!(output.status.code(), Some(1), "{output}");
    assert_has(&output.stderr, &["is lost"]);
    assert!(mounts_under(cluster.scratch()).is_empty());
}

#[test]
fn setuid_and_devices_work_only_when_asked_for() {
    if !require_root() {
        return;
    }
    let cluster = cluster().start();
    let prepare = "plait up . --mounts 2 -o suid,dev
                   install -m 4755 /usr/bin/id mnt0/; mknod -m 666 mnt0/null c 1 3";
    script(&cluster, prepare).ok();
    let as_nobody = |line| script(&cluster, line).user(plait_harness::NOBODY);
    assert_eq!(as_nobody("mnt0/id -u; mnt1/id -u").ok(), "65534\n0\n");
    refused(as_nobody("cat mnt0/null"), &["Permission denied"]);
    as_nobody("cat mnt1/null").ok();
}

/// A node that runs a cluster, and the address of its MDS.
fn node_with_cluster() -> (Node, String) {
    let node = Node::boot("client").install();
    let up = node.root("mkdir /mnt/a /mnt/b; plait up cluster --json").json();
    node.root("mkdir cluster/mnt0/sub; echo hello >cluster/mnt0/sub/file").ok();
    (node, up["mds"].as_str().unwrap().to_owned())
}

#[test]
fn mount_dash_t_plait() {
    if !require_root() {
        return;
    }
    let (node, mds) = node_with_cluster();
    let mount = |flags: &str| node.root(&format!("mount -t plait {mds}:/sub /mnt/a {flags}"));
    let flags = || node.root("findmnt -no VFS-OPTIONS /mnt/a").ok();
    let key = r#"-o "key=$HOME/cluster/client.key""#;

    let keyless = mount("").output();
    assert_eq!(keyless.status.code(), Some(32), "{keyless}");
    assert_has(&keyless.stderr, &["/etc/plait/client.key"]);
    refused(mount(&format!("{key},wobble")), &["unknown mount option `wobble`"]);
    mount(&format!("-f {key}")).ok();
    node.root("! mountpoint -q /mnt/a").ok();

    assert_has(&mount(&format!("-snv {key},wobble")).ok(), &["mounted"]);
    assert_eq!(node.nobody("cat /mnt/a/file").ok(), "hello\n");
    assert_has(&flags(), &["rw,nosuid,nodev"]);
    assert_has(&node.root("cat /var/log/plait/mount-mnt-a.log").ok(), &["mounted on /mnt/a"]);

    node.root("mount -o remount,ro /mnt/a").ok();
    assert_has(&flags(), &["ro,nosuid,nodev"]);
    refused(node.root("touch /mnt/a/new"), &["Read-only"]);
    node.root("mount -o remount,rw /mnt/a; touch /mnt/a/new; umount /mnt/a").ok();

    mount(&format!("{key},ro")).ok();
    refused(node.root("mount -o remount,rw /mnt/a"), &["was mounted read-only", "unmount"]);
    node.root("umount /mnt/a").ok();

    mount(&format!("{key},allow_suid,allow_dev,noexec")).ok();
    assert!(flags().starts_with("rw,noexec"), "{}", flags());
    node.root("mount -o remount,ro,nodev /mnt/a").ok();
    assert!(flags().starts_with("ro,nodev,noexec"), "{}", flags());
    node.root("umount /mnt/a; plait down cluster").ok();
}

#[test]
fn fstab() {
    if !require_root() {
        return;
    }
    let (node, mds) = node_with_cluster();
    node.root(&format!(
        r#"config=config=$HOME/cluster/plait.toml
           echo "{mds}:/ /mnt/a plait defaults,_netdev,nofail,x-systemd.after=x,data_cache=4m,$config 0 0
                 :/sub /mnt/b plait noauto,ro,$config 0 0" >/etc/fstab
           mount -a; mount -a"#
    ))
    .ok();
    let mounted = || node.root("grep -o ' /mnt/. ' /proc/mounts | xargs").ok();
    assert_eq!(mounted(), "/mnt/a\n");
    assert_has(&node.root("findmnt -no VFS-OPTIONS /mnt/a").ok(), &["rw,nosuid,nodev"]);
    assert_eq!(node.root("mount /mnt/b; cat /mnt/a/sub/file /mnt/b/file").ok(), "hello\nhello\n");
    node.root("mount -o remount,ro /mnt/a").ok();
    refused(node.root("touch /mnt/a/new"), &["Read-only"]);

    let listed = node.nobody("plait df --json").json();
    let points = listed.as_array().unwrap().iter().map(|mount| mount["mount_point"].clone());
    assert_eq!(Vec::from_iter(points)[1..], ["/mnt/a", "/mnt/b"]);
    node.root("umount /mnt/a /mnt/b; plait down cluster").ok();
    refused(node.root("plait df"), &["no Plait filesystem is mounted"]);
}

#[test]
fn each_option_of_a_remount_applies_or_fails() {
    if !require_root() {
        return;
    }
    let (node, mds) = node_with_cluster();
    node.root(&format!(
        "mount -t plait {mds}:/ /mnt/a -o key=$HOME/cluster/client.key,max_dirty=1M"
    ))
    .ok();
    let flags = || node.root("findmnt -no OPTIONS /mnt/a").ok();
    let read = "touch -a -d 2001-01-01 cluster/mnt0/sub/file; cat /mnt/a/sub/file >/dev/null
                stat -c %x /mnt/a/sub/file";
    for (option, shown, keeps_atime) in [
        ("noatime", "noatime", true),
        ("sync", "sync", true),
        ("async,relatime", "relatime", false),
        ("ro", "ro,", true),
        ("rw,max_dirty=1024K,nopage_cache", "rw,", false),
    ] {
        let atime = node.root(&format!("mount -o remount,{option} /mnt/a; {read}")).ok();
        assert_has(&flags(), &[shown]);
        assert_eq!(atime.starts_with("2001"), keeps_atime, "{option}: {atime}");
    }
    let before = flags();
    assert!(!before.contains("sync"), "{before}");
    for option in ["max_dirty=256M", "page_cache", "noallow_other", "log=/tmp/log", "subdir=sub"] {
        refused(node.root(&format!("mount -o remount,ro,{option} /mnt/a")), &["cannot change"]);
    }
    assert_eq!(flags(), before);
    node.root("mount -i -o remount,noatime /mnt/a").ok();
    eventually("the daemon follows", 60, || node.root(read).ok().starts_with("2001"));
    node.root("umount /mnt/a; plait down cluster").ok();
}
