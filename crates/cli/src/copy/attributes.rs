//! Gives a copy its source's owner, extended attributes, mode and times.

use std::ffi::OsStr;
use std::os::fd::OwnedFd;

use anyhow::{Result, ensure};
use plait_proto::Timestamp;
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, OFlags, Timespec, Timestamps, Uid};
use rustix::io::Errno;

use super::Run;
use super::xattrs::{self, Handle};
use crate::control::os_error;
use crate::crawl::{Facts, open_at};

fn times(facts: &Facts) -> Timestamps {
    let time = |time: Timestamp| Timespec { tv_sec: time.seconds, tv_nsec: time.nanos.into() };
    Timestamps { last_access: time(facts.atime()), last_modification: time(facts.mtime()) }
}

pub(super) fn differ(run: &Run, source: &Facts, copy: &Facts) -> bool {
    let owner = |facts: &Facts| run.is_root.then_some((facts.0.st_uid, facts.0.st_gid));
    source.0.st_mode != copy.0.st_mode || owner(source) != owner(copy)
}

/// Sets the owner as far as we may. Returns the mode, without a setuid or setgid bit that would
/// now be for someone else.
fn own(run: &Run, source: &Facts, copy: &OwnedFd) -> Result<Mode> {
    let owner = |facts: &Facts| (facts.0.st_uid, facts.0.st_gid);
    let ((uid, gid), mut now) = (owner(source), owner(&Facts::of(copy)?));
    if now != (uid, gid) {
        let (user, group) = (run.is_root.then(|| Uid::from_raw(uid)), Some(Gid::from_raw(gid)));
        match fs::chownat(copy, "", user, group, AtFlags::EMPTY_PATH) {
            Ok(()) => now = (user.map_or(now.0, Uid::as_raw), gid),
            Err(Errno::PERM | Errno::INVAL) => {}
            Err(errno) => return Err(os_error(errno).context("cannot set the owner of its copy")),
        }
    }
    let mut mode = Mode::from_raw_mode(source.0.st_mode);
    if source.kind() != FileType::Directory {
        mode.set(Mode::SUID, mode.contains(Mode::SUID) && now.0 == uid);
        mode.set(Mode::SGID, mode.contains(Mode::SGID) && now.1 == gid);
    }
    Ok(mode)
}

pub(super) fn copy(run: &Run, (source, facts): (&OwnedFd, &Facts), copy: &OwnedFd) -> Result<()> {
    let mode = own(run, facts, copy)?;
    let there = Mode::from_raw_mode(Facts::of(copy)?.0.st_mode);
    if !there.contains(Mode::WUSR) {
        fs::fchmod(copy, there | Mode::WUSR).map_err(os_error)?;
    }
    xattrs::copy(run, Handle::Open(source), Handle::Open(copy))?;
    fs::fchmod(copy, mode).and_then(|()| fs::futimens(copy, &times(facts))).map_err(os_error)
}

/// For a symbolic link, a FIFO, a socket or a device. Returns its identity.
pub(super) fn copy_unopened(
    run: &Run,
    (source, facts): (&OwnedFd, &Facts),
    (dir, name): (&OwnedFd, &OsStr),
) -> Result<(u64, u64)> {
    let copy = open_at(dir, name, OFlags::PATH)?;
    let made = Facts::of(&copy)?;
    ensure!(made.kind() == facts.kind() && made.links() == 1, "its copy was replaced meanwhile");
    let mode = own(run, facts, &copy)?;
    xattrs::copy(run, Handle::Located(source), Handle::Located(&copy))?;
    if facts.kind() != FileType::Symlink {
        fs::chmod(xattrs::link_to(&copy), mode).map_err(os_error)?;
    }
    fs::utimensat(dir, name, &times(facts), AtFlags::SYMLINK_NOFOLLOW).map_err(os_error)?;
    Ok(made.identity())
}
