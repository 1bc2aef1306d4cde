//! Times that a wrong clock has left in the store.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, SystemTime};

use plait_proto::Timestamp;

use crate::editing::{edit, up_unchecked};
use crate::*;

#[test]
fn a_last_use_in_the_future_counts_from_the_first_purge() {
    let cluster = cluster().start();
    let [changed, read] = ["changed", "read"].map(|name| cluster.mount(0).join(name));
    [&changed, &read].iter().for_each(|path| fs::write(path, "data").unwrap());
    let (inos, now) = ([ino(&changed), ino(&read)], Timestamp::from(SystemTime::now()));
    let next_year = now.plus(Duration::from_secs(365 * 24 * 3600));
    edit(&cluster, |items| {
        items.attr(inos[0]).ctime = next_year;
        items.attr(inos[1]).read = next_year;
    });
    up_unchecked(&cluster);
    let purge = |flags: &[&str]| {
        cluster
            .plait(["purge", "--older-than=1s", "--json"])
            .args(flags)
            .arg(cluster.mount(0))
            .json()
    };
    assert_eq!(purge(&[])["files"], 0);
    assert_eq!(purge(&["--delete"])["kept"]["used_since"], 2);
    // If it is the present clock that is wrong, this time protects the file once that is put right.
    assert_eq!(changed.metadata().unwrap().ctime(), next_year.seconds);
    eventually("both have aged", 30, || purge(&[])["files"] == 2);
    assert_eq!(purge(&["--delete"])["files"], 2);
}
