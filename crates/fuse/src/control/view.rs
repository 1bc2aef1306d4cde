//! How the process behind an ioctl sees the filesystem: through which mount, and with which ids.

use std::fs::read_to_string;

use plait_proto::id_map::{IdMap, IdMaps};
use plait_proto::{FsError, FsResult};

use crate::caller::Caller;
use crate::syscall::Syscall;

const DEFAULT_OVERFLOW_ID: u32 = 65_534;

/// The kernel gives another namespace's map in the ids of the reader's, which are the filesystem's.
fn id_map(caller: Caller, kind: &str) -> IdMap {
    let read = |process: &str| read_to_string(format!("/proc/{process}/{kind}_map")).ok();
    let theirs =
        read(&caller.pid.to_string()).filter(|theirs| Some(theirs) != read("self").as_ref());
    theirs.map_or_else(IdMap::default, |text| {
        let overflow = read_to_string(format!("/proc/sys/kernel/overflow{kind}"));
        let overflow = overflow.ok().and_then(|text| text.trim().parse().ok());
        IdMap::parse(&text, overflow.unwrap_or(DEFAULT_OVERFLOW_ID))
    })
}

pub(super) fn id_maps(caller: Caller) -> IdMaps {
    IdMaps { users: id_map(caller, "uid"), groups: id_map(caller, "gid") }
}

/// Whether the mount `id` in the text of a `mountinfo`, or its superblock, is read-only.
fn is_read_only(mountinfo: &str, id: &str) -> Option<bool> {
    let line = mountinfo.lines().find(|line| line.split(' ').next() == Some(id))?;
    let (mount, superblock) = line.split_once(" - ")?;
    let options = [mount.split(' ').nth(5)?, superblock.split(' ').nth(2)?];
    Some(options.iter().any(|options| options.split(',').next() == Some("ro")))
}

/// The kernel passes ioctls on whatever the mount's flags, and the request does not name the mount,
/// of which there may be several. If the daemon may not look, only the command's own check is left.
pub(super) async fn check_writable(caller: Caller) -> FsResult<()> {
    let call = Syscall::of(caller).await;
    let read = |name: &str| std::fs::read(format!("/proc/{}/{name}", caller.pid)).ok();
    let is_refused = || {
        let info = String::from_utf8(read(&format!("fdinfo/{}", call?.descriptor()))?).ok()?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:"))?.trim();
        is_read_only(&String::from_utf8_lossy(&read("mountinfo")?), id)
    };
    if is_refused() == Some(true) { Err(FsError::ReadOnly) } else { Ok(()) }
}
