//! What the servers log about damage is short, and in an administrator's words.

use crate::*;

/// A cluster whose `file` has lost its object.
fn with_a_lost_object() -> Cluster {
    let cluster = cluster().oss(1).options("data_cache=0").deadline(60).start();
    let file = cluster.mount(0).join("file");
    fs::write(&file, noise(0, MIB)).unwrap();
    cluster.settle();
    let objects = objects_of(&cluster, 0, ino(&file));
    cluster.down();
    objects.iter().for_each(|object| fs::remove_file(object).unwrap());
    cluster.up();
    cluster
}

#[test]
fn a_lost_object_is_not_logged_at_each_read() {
    let cluster = with_a_lost_object();
    (0..40).for_each(|_| assert_eio(fs::read(cluster.mount(0).join("file"))));
    let lines = cluster.log("oss0").matches("ERROR").count();
    assert!((1..10).contains(&lines), "{lines} errors were logged for 40 reads");
}

#[test]
fn the_servers_log_no_debug_form() {
    let cluster = with_a_lost_object();
    fsck(&cluster, &["--repair"], DAMAGED);
    // A tuple, as in `Ino(7)`, a struct, or a list of strings.
    let is_debug = |word: &[u8]| {
        matches!(word, [last, b'(', _] if last.is_ascii_alphabetic())
            || word == b" { "
            || word == b"=[\""
    };
    for server in ["mds", "oss0"] {
        let log = cluster.log(server);
        let lines = log.lines().filter(|line| line.as_bytes().windows(3).any(is_debug));
        assert_eq!(Vec::from_iter(lines), [""; 0], "in the log of {server}");
    }
}
