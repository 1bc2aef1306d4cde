//! Gives a copy its source's ACLs and extended attributes.

use std::ffi::OsStr;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::Once;

use anyhow::{Context, Result};
use plait_proto::acl::{ACCESS_XATTR, DEFAULT_XATTR};
use plait_proto::change::CAPABILITY_XATTR;
use rustix::buffer::spare_capacity;
use rustix::fs::{self, XattrFlags};
use rustix::io::{self, Errno};

use super::Run;
use crate::control::os_error;
use crate::output::{self, shown};

/// The most that Linux allows for a value, and for a list of names.
const XATTR_BYTES: usize = 64 << 10;
/// The kinds of attribute that are kept, by how their names begin. The ACLs come last, since one
/// can take away the permission to set the others.
const KINDS: [&[u8]; 5] = [b"user.", b"trusted.", b"security.", DEFAULT_XATTR, ACCESS_XATTR];

/// A run warns once for each kind of attribute that it cannot set.
pub(super) struct Warnings([Once; KINDS.len()]);

impl Default for Warnings {
    fn default() -> Self {
        Self([const { Once::new() }; KINDS.len()])
    }
}

#[derive(Clone, Copy)]
pub(super) enum Handle<'a> {
    Open(&'a OwnedFd),
    /// From `O_PATH`, which the calls on descriptors refuse.
    Located(&'a OwnedFd),
}

/// It leads to the file itself, even if that is a symbolic link.
pub(super) fn link_to(file: &OwnedFd) -> String {
    format!("/proc/self/fd/{}", file.as_raw_fd())
}

impl Handle<'_> {
    /// Each with the place of its kind in [`KINDS`], in that order.
    fn names(self) -> io::Result<Vec<(usize, Vec<u8>)>> {
        let mut list = Vec::with_capacity(XATTR_BYTES);
        let listed = match self {
            Self::Open(file) => fs::flistxattr(file, spare_capacity(&mut list)),
            Self::Located(file) => fs::listxattr(link_to(file), spare_capacity(&mut list)),
        };
        if listed != Err(Errno::OPNOTSUPP) {
            listed?;
        }
        let kept = |name: &[u8]| {
            Some((KINDS.iter().position(|kind| name.starts_with(kind))?, name.to_vec()))
        };
        let mut names = Vec::from_iter(list.split(|byte| *byte == 0).filter_map(kept));
        names.sort_unstable();
        Ok(names)
    }

    fn get(self, name: &[u8]) -> io::Result<Vec<u8>> {
        let mut value = Vec::with_capacity(XATTR_BYTES);
        match self {
            Self::Open(file) => fs::fgetxattr(file, name, spare_capacity(&mut value))?,
            Self::Located(file) => fs::getxattr(link_to(file), name, spare_capacity(&mut value))?,
        };
        Ok(value)
    }

    /// `None` removes it.
    fn set(self, name: &[u8], value: Option<&[u8]>) -> io::Result<()> {
        let flags = XattrFlags::empty();
        match (self, value) {
            (Self::Open(file), Some(value)) => fs::fsetxattr(file, name, value, flags),
            (Self::Open(file), None) => fs::fremovexattr(file, name),
            (Self::Located(file), Some(value)) => fs::setxattr(link_to(file), name, value, flags),
            (Self::Located(file), None) => fs::removexattr(link_to(file), name),
        }
    }
}

fn mirror(run: &Run, source: Handle, copy: Handle) -> io::Result<()> {
    let names = source.names()?;
    // Such as an ACL that it has inherited. The labels of a security module must stay.
    for (_, name) in copy.names()?.iter().filter(|name| !names.contains(name)) {
        if !name.starts_with(b"security.") || name == CAPABILITY_XATTR {
            copy.set(name, None)?;
        }
    }
    for (kind, name) in &names {
        let needs_privilege = name.starts_with(b"security.") || name.starts_with(b"trusted.");
        let errno = match copy.set(name, Some(&source.get(name)?)) {
            // Without its ACL, the mode would give the group what was meant for some.
            Err(errno @ Errno::OPNOTSUPP) if name != ACCESS_XATTR => errno,
            Err(errno @ (Errno::PERM | Errno::ACCESS | Errno::INVAL)) if needs_privilege => errno,
            set => {
                set?;
                continue;
            }
        };
        run.xattr_warnings.0[*kind].call_once(|| {
            let name = shown(OsStr::from_bytes(name));
            let warning = format!("copies lack {name}, and perhaps others of its kind: {errno}");
            run.meter.aside(|| output::note(warning));
        });
    }
    Ok(())
}

/// The copy must have its data and its owner, since a change to either drops a capability.
pub(super) fn copy(run: &Run, source: Handle, copy: Handle) -> Result<()> {
    mirror(run, source, copy)
        .map_err(os_error)
        .context("cannot copy its ACL or extended attributes")
}
