//! POSIX ACLs: the kernel's xattr format, their tie to the mode, inheritance and checks.

use serde::{Deserialize, Serialize};

use crate::{Attr, FsError, FsResult};

pub const ACCESS_XATTR: &[u8] = b"system.posix_acl_access";
pub const DEFAULT_XATTR: &[u8] = b"system.posix_acl_default";

pub const READ: u16 = 4;
pub const WRITE: u16 = 2;
pub const EXECUTE: u16 = 1;

const XATTR_VERSION: u32 = 2;
/// The kernel reads an ACL from FUSE into one page.
const MAX_ENTRIES: usize = 511;

const OWNER: u16 = 0x01;
const USER: u16 = 0x02;
const OWNING_GROUP: u16 = 0x04;
const GROUP: u16 = 0x08;
const MASK: u16 = 0x10;
const OTHER: u16 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
struct Rule {
    tag: u16,
    rights: u16,
    id: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acl(Box<[Rule]>);

impl Acl {
    /// Parses the value of an ACL xattr. One with no entries removes the ACL.
    pub fn parse(value: &[u8]) -> FsResult<Option<Self>> {
        if value.is_empty() {
            return Ok(None);
        }
        let (version, rest) = value.split_first_chunk::<4>().ok_or(FsError::Invalid)?;
        let (entries, tail) = rest.as_chunks::<8>();
        if u32::from_le_bytes(*version) != XATTR_VERSION || !tail.is_empty() {
            return Err(FsError::Invalid);
        }
        if entries.len() > MAX_ENTRIES {
            return Err(FsError::AttributeTooLarge);
        }
        let rule = |&[t0, t1, r0, r1, id @ ..]: &[u8; 8]| Rule {
            tag: u16::from_le_bytes([t0, t1]),
            rights: u16::from_le_bytes([r0, r1]),
            id: u32::from_le_bytes(id),
        };
        let acl = Self(entries.iter().map(rule).collect());
        match acl.0.len() {
            0 => Ok(None),
            _ if acl.is_valid() => Ok(Some(acl)),
            _ => Err(FsError::Invalid),
        }
    }

    fn is_valid(&self) -> bool {
        let count = |tag| self.0.iter().filter(|rule| rule.tag == tag).count();
        let named = count(USER) + count(GROUP);
        self.0.is_sorted_by_key(|rule| rule.tag)
            && self.0.iter().all(|rule| rule.rights <= 7)
            && [OWNER, OWNING_GROUP, OTHER].map(count) == [1; 3]
            && (named.min(1)..=1).contains(&count(MASK))
            && self.0.len() == 3 + named + count(MASK)
    }

    pub fn to_xattr(&self) -> Vec<u8> {
        let mut value = XATTR_VERSION.to_le_bytes().to_vec();
        for rule in &self.0 {
            value.extend(rule.tag.to_le_bytes());
            value.extend(rule.rights.to_le_bytes());
            value.extend(rule.id.to_le_bytes());
        }
        value
    }

    pub(crate) fn weight(&self) -> usize {
        16 + size_of_val(&*self.0)
    }

    /// Whether it says more than a mode can.
    pub fn is_extended(&self) -> bool {
        self.0.len() > 3
    }

    /// The entries that mirror the mode, each with its shift in the mode.
    fn mirrors(&self) -> [(u16, u16); 3] {
        [(OWNER, 6), (if self.is_extended() { MASK } else { OWNING_GROUP }, 3), (OTHER, 0)]
    }

    fn rights(&self, tag: u16) -> Option<u16> {
        self.0.iter().find(|rule| rule.tag == tag).map(|rule| rule.rights & 7)
    }

    /// The nine permission bits that go with this ACL.
    pub fn mode(&self) -> u16 {
        self.mirrors().iter().map(|&(tag, shift)| self.rights(tag).unwrap_or(0) << shift).sum()
    }

    pub fn set_mode(&mut self, mode: u16) {
        for (tag, shift) in self.mirrors() {
            for rule in self.0.iter_mut().filter(|rule| rule.tag == tag) {
                rule.rights = mode >> shift & 7;
            }
        }
    }

    /// The mode and ACL of an inode made with `mode` in a directory that has this default.
    pub fn inherit(&self, mode: u16) -> (u16, Option<Self>) {
        let mode = mode & (self.mode() | !0o777);
        let mut acl = self.clone();
        acl.set_mode(mode);
        (mode, Some(acl).filter(Self::is_extended))
    }
}

/// Whether mode and ACL give all of `wanted` to a user without privileges.
pub fn permits(attr: &Attr, uid: u32, groups: &[u32], wanted: u16) -> bool {
    let grants = |rights: u16| rights & wanted == wanted;
    if uid == attr.uid {
        return grants(attr.mode >> 6);
    }
    let group_class = attr.mode >> 3;
    let in_owning_group = groups.contains(&attr.gid);
    let Some(Acl(rules)) = &attr.acl else {
        return grants(if in_owning_group { group_class } else { attr.mode });
    };
    if let Some(rule) = rules.iter().find(|rule| rule.tag == USER && rule.id == uid) {
        return grants(rule.rights & group_class);
    }
    let mut matching = rules
        .iter()
        .filter(|rule| match rule.tag {
            OWNING_GROUP => in_owning_group,
            GROUP => groups.contains(&rule.id),
            _ => false,
        })
        .peekable();
    match matching.peek() {
        Some(_) => matching.any(|rule| grants(rule.rights & group_class)),
        None => grants(attr.mode),
    }
}

/// As [`permits`], whatever other groups the user is in. A group can have less than everyone else.
pub fn permits_in_any_groups(attr: &Attr, uid: u32, gid: u32, wanted: u16) -> bool {
    let rules = attr.acl.iter().flat_map(|acl| &acl.0);
    let named = rules.filter(|rule| rule.tag == GROUP).map(|rule| rule.id);
    [gid, attr.gid].into_iter().chain(named).all(|other| permits(attr, uid, &[gid, other], wanted))
}
