//! Locks whose holders are killed.

use plait_harness::{repository, require_tool};

use crate::{cluster, root};

#[test]
fn the_late_close_of_a_killed_holder_spares_the_next_process() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().oss(1).options("flush_after=1h").start();
    let script = root(&cluster, r#"head -c 1M /dev/zero >f; python3 -B "$1" f $OTHER/f $2"#);
    let script = script.arg(repository().join("tests/operate/killed_holder.py"));
    script.arg(cluster.pid("oss0").to_string()).ok();
}
