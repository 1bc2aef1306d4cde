//! A process's groups, capabilities and user namespace, from `/proc`.

use std::fs;
use std::ops::Range;

use plait_proto::rights::{Credentials, Namespace};

use crate::caller::Caller;

fn read(path: &str) -> Option<String> {
    Some(String::from_utf8_lossy(&fs::read(path).ok()?).into_owned())
}

fn numbers(text: &str) -> impl Iterator<Item = u32> {
    text.split_whitespace().filter_map(|number| number.parse().ok())
}

/// The ids that a `uid_map` or `gid_map` of another namespace stands for in ours.
fn mapped(map: &str) -> Vec<Range<u32>> {
    let range = |line| {
        let mut fields = numbers(line).skip(1);
        let (first, count) = (fields.next()?, fields.next()?);
        Some(first..first.saturating_add(count))
    };
    map.lines().filter_map(range).collect()
}

/// Only a debugger may read which namespace a process is in, but anyone may read its maps.
fn namespace(pid: u32) -> Option<Namespace> {
    let maps = |process: &str| {
        ["uid_map", "gid_map"]
            .map(|map| read(&format!("/proc/{process}/{map}")).unwrap_or_default())
    };
    let theirs = maps(&pid.to_string());
    (theirs != maps("self"))
        .then(|| Namespace { uids: mapped(&theirs[0]), gids: mapped(&theirs[1]) })
}

fn protected_hardlinks() -> bool {
    read("/proc/sys/fs/protected_hardlinks").is_none_or(|value| value.trim() != "0")
}

/// `None` if the process is in another pid namespace, or if the kernel acts for it as another
/// user, as overlayfs and io_uring do.
pub(super) fn of(process: Caller) -> Option<Credentials> {
    with_capabilities(process, "CapEff:")
}

/// As [`of`], during an `access` by root, for which the kernel raises all permitted capabilities.
pub(super) fn during_access(process: Caller) -> Option<Credentials> {
    with_capabilities(process, "CapPrm:")
}

fn with_capabilities(process: Caller, set: &str) -> Option<Credentials> {
    let status = read(&format!("/proc/{}/status", process.pid))?;
    let field = |key: &str| status.lines().find_map(|line| line.strip_prefix(key));
    // The last of the four ids is the one for filesystems.
    let ids = (numbers(field("Uid:")?).last()?, numbers(field("Gid:")?).last()?);
    if ids != (process.uid, process.gid) {
        return None;
    }
    let capabilities = u64::from_str_radix(field(set)?.trim(), 16).ok()?;
    Some(Credentials {
        groups: numbers(field("Groups:")?).collect(),
        capabilities,
        namespace: if capabilities == 0 { None } else { namespace(process.pid) },
        protected_hardlinks: protected_hardlinks(),
    })
}

/// For a process that [`of`] cannot see: root has every right, and others only their own.
pub(super) fn assumed(process: Caller) -> Credentials {
    let base = if process.uid == 0 { Credentials::root() } else { Credentials::default() };
    Credentials { protected_hardlinks: protected_hardlinks(), ..base }
}
