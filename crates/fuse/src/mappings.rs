//! Whether a process can store to a file through a mapping, which no request says.

use std::time::Duration;

use fuser::INodeNo;

/// On some kernels the list waits for the very page fault that we are answering.
const LIST_TIMEOUT: Duration = Duration::from_millis(500);

/// A line of `/proc/PID/maps` has an address range, permissions, an offset, a device and an inode.
fn lists_writable(maps: &str, ino: INodeNo) -> bool {
    maps.lines().any(|line| {
        let mut fields = line.split_ascii_whitespace();
        let is_writable =
            fields.nth(1).is_some_and(|mode| mode.contains('w') && mode.ends_with('s'));
        is_writable && fields.nth(2).is_some_and(|number| number.parse() == Ok(ino.0))
    })
}

/// Whether the thread has a shared and writable mapping of the inode. False if that cannot be seen.
pub(crate) async fn may_store(pid: u32, ino: INodeNo) -> bool {
    let look = plait_host::offload(move || {
        let maps = std::fs::read(format!("/proc/{pid}/maps")).unwrap_or_default();
        lists_writable(&String::from_utf8_lossy(&maps), ino)
    });
    matches!(tokio::time::timeout(LIST_TIMEOUT, look).await, Ok(Ok(true)))
}
