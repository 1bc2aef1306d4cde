//! The size of a file that grows on several targets while it is asked for.

use plait_harness::require_tool;

use crate::{cluster, laid_out, script};

#[test]
fn stat_gives_only_sizes_that_a_growing_file_has_had() {
    if require_tool("python3") {
        let cluster = cluster().oss(4).mounts(2).start();
        script("growing.py").args(laid_out(&cluster, "file", "-c 4 -S 64K")).ok();
    }
}
