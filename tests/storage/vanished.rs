//! Objects of a shared file that are deleted behind their server before any sync.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use plait_harness::Signal;
use rustix::io::Errno;

use crate::{MIB, cluster, errno, laid_out, objects};

#[test]
fn an_object_that_only_sharing_writers_have_written_is_no_hole() {
    let cluster = cluster().mounts(3).start();
    laid_out(&cluster, "f", "-c 2 -i 0 -S 1M");
    let open = |mount| File::options().read(true).write(true).open(cluster.mount(mount).join("f"));
    let [writer, reader, latecomer] = [0, 1, 2].map(|mount| open(mount).unwrap());
    for file in [&writer, &reader, &latecomer, &writer] {
        file.write_all_at(b"end", 2 * MIB as u64).unwrap();
    }
    let mut byte = [1];
    reader.read_exact_at(&mut byte, MIB as u64).unwrap();
    assert_eq!(byte, [0], "an object that was never written is a hole");

    writer.write_all_at(b"data", MIB as u64).unwrap();
    cluster.kill("oss1", Signal::TERM);
    objects(&cluster, 1).iter().try_for_each(fs::remove_file).unwrap();
    cluster.up();
    // A write would make the object anew, and so hide the loss.
    assert_eq!(errno(latecomer.write_at(b"more", MIB as u64 + 9)), Err(Errno::IO));
    for file in [&reader, &writer] {
        assert_eq!(errno(file.read_at(&mut byte, MIB as u64)), Err(Errno::IO));
    }
}
