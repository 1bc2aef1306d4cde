//! Who may make which change to an inode, by the rules of Linux. No I/O.
//!
//! A node's kernel checks each call, but against attributes that another node may have changed
//! since. So the change names its [`Caller`], and is checked again where it is made. It passes if
//! the inode is still as the kernel saw it, or if the caller's own rights suffice.
//!
//! A caller without [`Credentials`] is refused whenever they could matter, and asks again with them.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::acl::{self, ACCESS_XATTR, Acl, DEFAULT_XATTR, EXECUTE, READ, WRITE};
use crate::change::{CAPABILITY_XATTR, SetAttr, SetTime, SetXattr};
use crate::{Attr, FsError, FsResult, Ino, Kind, SETGID, STICKY};

const GROUP_EXECUTE: u16 = EXECUTE << 3;
/// No user or group has this id.
const NO_ID: u32 = u32::MAX;

/// Each by its bit in Linux.
#[derive(Clone, Copy, Debug)]
pub enum Capability {
    Chown = 0,
    DacOverride = 1,
    DacReadSearch = 2,
    Fowner = 3,
    Fsetid = 4,
    SysAdmin = 21,
    Setfcap = 31,
}

/// The ids that a user namespace maps. Its capabilities reach only their inodes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Namespace {
    pub uids: Vec<Range<u32>>,
    pub gids: Vec<Range<u32>>,
}

/// What a process has beyond its user and group.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credentials {
    pub groups: Vec<u32>,
    /// The effective set.
    pub capabilities: u64,
    /// `None` for the mount's own user namespace.
    pub namespace: Option<Namespace>,
    /// The node's `fs.protected_hardlinks`.
    pub protected_hardlinks: bool,
}

impl Credentials {
    pub fn root() -> Self {
        Self { capabilities: u64::MAX, ..Self::default() }
    }

    /// Whether it has the capability over every inode.
    pub fn has(&self, capability: Capability) -> bool {
        self.namespace.is_none() && self.has_within(capability, |_| false)
    }

    fn has_within(&self, capability: Capability, maps: impl FnOnce(&Namespace) -> bool) -> bool {
        self.capabilities >> capability as u32 & 1 == 1 && self.namespace.as_ref().is_none_or(maps)
    }
}

fn maps(ranges: &[Range<u32>], id: u32) -> bool {
    ranges.iter().any(|range| range.contains(&id))
}

/// All of an inode that decides who may use it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Access {
    pub uid: u32,
    pub gid: u32,
    pub mode: u16,
    pub acl: Option<Acl>,
}

impl Access {
    pub fn of(attr: &Attr) -> Self {
        Self { uid: attr.uid, gid: attr.gid, mode: attr.mode, acl: attr.acl.clone() }
    }

    pub fn is_of(&self, attr: &Attr) -> bool {
        (self.uid, self.gid, self.mode, &self.acl) == (attr.uid, attr.gid, attr.mode, &attr.acl)
    }
}

/// What a kernel believed of an inode when it allowed the call.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Checked {
    /// For what only an owner may do, which the kernel checks without refreshing the inode.
    Owner {
        ino: Ino,
        uid: u32,
        gid: u32,
    },
    Access(Ino, Access),
}

/// The default caller is nobody, and may do what everybody may.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub credentials: Option<Box<Credentials>>,
    pub checked: Vec<Checked>,
}

impl Default for Caller {
    fn default() -> Self {
        Self::new(NO_ID, NO_ID)
    }
}

fn permitted(allowed: bool) -> FsResult<()> {
    if allowed { Ok(()) } else { Err(FsError::NotPermitted) }
}

impl Caller {
    pub fn new(uid: u32, gid: u32) -> Self {
        Self { uid, gid, credentials: None, checked: Vec::new() }
    }

    pub fn root() -> Self {
        Self::new(0, 0).with(Credentials::root())
    }

    pub fn with(self, credentials: Credentials) -> Self {
        Self { credentials: Some(Box::new(credentials)), ..self }
    }

    fn owner_was_checked(&self, attr: &Attr) -> bool {
        self.checked.contains(&Checked::Owner { ino: attr.ino, uid: attr.uid, gid: attr.gid })
    }

    fn access_was_checked(&self, attr: &Attr) -> bool {
        self.checked.iter().any(
            |checked| matches!(checked, Checked::Access(ino, seen) if *ino == attr.ino && seen.is_of(attr)),
        )
    }

    fn is_capable(&self, capability: Capability, attr: &Attr) -> bool {
        let reaches = |ids: &Namespace| maps(&ids.uids, attr.uid) && maps(&ids.gids, attr.gid);
        self.credentials.as_ref().is_some_and(|own| own.has_within(capability, reaches))
    }

    fn is_in_group(&self, gid: u32) -> bool {
        self.gid == gid || self.credentials.as_ref().is_some_and(|own| own.groups.contains(&gid))
    }

    fn owns(&self, attr: &Attr) -> bool {
        let reaches = |ids: &Namespace| maps(&ids.uids, attr.uid);
        self.uid == attr.uid
            || (self.credentials.as_ref())
                .is_some_and(|own| own.has_within(Capability::Fowner, reaches))
    }

    fn may(&self, attr: &Attr, wanted: u16) -> bool {
        if self.access_was_checked(attr) {
            return true;
        }
        let Some(own) = &self.credentials else {
            return acl::permits_in_any_groups(attr, self.uid, self.gid, wanted);
        };
        let is_dir = attr.kind() == Kind::Directory;
        let only_looks = wanted == READ || (is_dir && wanted & WRITE == 0);
        let can_override = is_dir || wanted & EXECUTE == 0 || attr.mode & 0o111 != 0;
        acl::permits(attr, self.uid, &[&own.groups[..], &[self.gid]].concat(), wanted)
            || (only_looks && self.is_capable(Capability::DacReadSearch, attr))
            || (can_override && self.is_capable(Capability::DacOverride, attr))
    }

    pub fn check_owner(&self, attr: &Attr) -> FsResult<()> {
        permitted(self.owns(attr) || self.owner_was_checked(attr))
    }

    pub fn check_access(&self, attr: &Attr, wanted: u16) -> FsResult<()> {
        if self.may(attr, wanted) { Ok(()) } else { Err(FsError::AccessDenied) }
    }

    /// For setting the times to now, and for moving a file's data.
    pub fn check_owner_or_writer(&self, attr: &Attr) -> FsResult<()> {
        if self.owns(attr) { Ok(()) } else { self.check_access(attr, WRITE) }
    }

    /// For adding a name to `dir`.
    pub fn check_create(&self, dir: &Attr) -> FsResult<()> {
        self.check_access(dir, WRITE | EXECUTE)
    }

    /// For taking the name of `child` out of `dir`.
    pub fn check_remove(&self, dir: &Attr, child: &Attr) -> FsResult<()> {
        self.check_create(dir)?;
        permitted(
            dir.mode & STICKY == 0
                || [dir.uid, child.uid].contains(&self.uid)
                || (self.access_was_checked(dir) && self.access_was_checked(child))
                || self.is_capable(Capability::Fowner, child),
        )
    }

    /// For giving an inode another name.
    pub fn check_link(&self, attr: &Attr) -> FsResult<()> {
        let is_harmless = attr.kind() == Kind::File && attr.mode == attr.unprivileged_mode();
        permitted(
            self.access_was_checked(attr)
                || self.credentials.as_ref().is_some_and(|own| !own.protected_hardlinks)
                || self.owns(attr)
                || (is_harmless && self.may(attr, READ | WRITE)),
        )
    }

    /// `mode`, less setgid unless the caller may have that bit on the inode for the group `gid`.
    pub fn limit_setgid(&self, mode: u16, attr: &Attr, gid: u32) -> FsResult<u16> {
        if mode & SETGID == 0 || self.is_in_group(gid) || self.is_capable(Capability::Fsetid, attr)
        {
            return Ok(mode);
        }
        permitted(self.credentials.is_some()).map(|()| mode & !SETGID)
    }

    /// The mode that a file may be made with in `dir`, whose group it may inherit.
    pub fn limit_new_mode(&self, mode: u16, dir: &Attr) -> FsResult<u16> {
        if dir.mode & SETGID == 0 || mode & GROUP_EXECUTE == 0 || self.access_was_checked(dir) {
            return Ok(mode);
        }
        self.limit_setgid(mode, dir, dir.gid)
    }
}

impl SetAttr {
    /// Whether it takes a file's privileges away as a change of owner does.
    pub fn is_chown_of(&self, attr: &Attr) -> bool {
        (self.uid.is_some() || self.gid.is_some()) && attr.kind() != Kind::Directory
    }

    fn check_chown(&self, attr: &Attr) -> FsResult<()> {
        let caller = &self.caller;
        let is_owner = caller.uid == attr.uid;
        let own_user = self.uid.is_none_or(|uid| is_owner && uid == attr.uid);
        let own_group =
            self.gid.is_none_or(|gid| is_owner && (gid == attr.gid || caller.is_in_group(gid)));
        permitted(
            (own_user && own_group)
                || caller.owner_was_checked(attr)
                || caller.is_capable(Capability::Chown, attr),
        )
    }

    /// Returns the mode that the inode is to have. Taking privileges away needs no right here: it
    /// goes with a write, and the descriptor is the right to that.
    pub fn check(&self, attr: &Attr) -> FsResult<u16> {
        let caller = &self.caller;
        self.check_chown(attr)?;
        let mut times = [self.atime, self.mtime].into_iter().flatten();
        if self.mode.is_some() || times.clone().any(|time| time != SetTime::Now) {
            caller.check_owner(attr)?;
        } else if times.next().is_some() {
            caller.check_owner_or_writer(attr)?;
        }
        match self.mode.map(|mode| mode & 0o7777) {
            // The kernel has taken setgid out already, if it had to.
            Some(mode) if caller.owner_was_checked(attr) => Ok(mode),
            Some(mode) => caller.limit_setgid(mode, attr, self.gid.unwrap_or(attr.gid)),
            None if self.is_chown_of(attr) => {
                caller.limit_setgid(attr.unprivileged_mode(), attr, attr.gid)
            }
            None => {
                let mode = if self.drop_setid { attr.unprivileged_mode() } else { attr.mode };
                Ok(if self.drop_setgid { mode & !SETGID } else { mode })
            }
        }
    }
}

impl SetXattr {
    pub fn check(&self, attr: &Attr) -> FsResult<()> {
        let caller = &self.caller;
        match &self.name[..] {
            ACCESS_XATTR | DEFAULT_XATTR => caller.check_owner(attr),
            // Any writer's kernel removes it.
            CAPABILITY_XATTR => permitted(
                self.value.is_none()
                    || caller.owner_was_checked(attr)
                    || caller.is_capable(Capability::Setfcap, attr),
            ),
            name if name.starts_with(b"user.") => {
                if attr.kind() == Kind::Directory && attr.mode & STICKY != 0 {
                    permitted(caller.owns(attr) || caller.access_was_checked(attr))?;
                }
                caller.check_access(attr, WRITE)
            }
            // The right to the others does not depend on the inode, so the kernel's check stands.
            _ => Ok(()),
        }
    }
}
