//! Everything that a client can ask the MDS to change. Each takes effect once, as one batch.

use serde::{Deserialize, Serialize};

use crate::oss::Extent;
use crate::quota::Allowance;
use crate::rights::Caller;
use crate::{
    Attr, Entry, FsResult, Ino, LayoutPlan, Name, Special, Stamp, StripeId, Timestamp, Use,
};

pub const MAX_XATTR_NAME_BYTES: usize = 255;
pub const MAX_XATTR_VALUE_BYTES: usize = 64 << 10;
pub const CAPABILITY_XATTR: &[u8] = b"security.capability";

/// A name in a directory.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Place {
    pub dir: Ino,
    pub name: Name,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Op {
    Make(Make),
    Link {
        ino: Ino,
        place: Place,
        caller: Caller,
    },
    Remove(Remove),
    Rename(Rename),
    SetAttr(SetAttr),
    SetXattr(SetXattr),
    /// Sets a directory's default, or drops it; or gives a file without data a new layout.
    SetLayout {
        ino: Ino,
        plan: Option<LayoutPlan>,
        caller: Caller,
    },
    Commit(Commit),
    /// Cuts a file to `size`. Needs the Exclusive lease, and no I/O in flight.
    Shrink {
        ino: Ino,
        size: u64,
        time: Timestamp,
    },
    /// Moves a file's data from the MDS to objects, unless it is there, and lets the bytes below
    /// `end` be written to them. Needs a lease to write.
    Promote {
        ino: Ino,
        end: u64,
    },
    /// Raises [`Objects::reserved`](crate::Objects::reserved). Needs a lease to write.
    Reserve {
        ino: Ino,
        end: u64,
    },
    /// Says that a write under Direct has reached `end`, and that these objects exist.
    RecordObjects {
        ino: Ino,
        end: u64,
        stripes: Vec<StripeId>,
    },
}

impl Op {
    /// Whether it runs under a lease that the client holds, and so never waits for a recall.
    pub fn is_under_lease(&self) -> bool {
        matches!(
            self,
            Self::Commit(_)
                | Self::Shrink { .. }
                | Self::Promote { .. }
                | Self::Reserve { .. }
                | Self::RecordObjects { .. }
        )
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Make {
    pub dir: Ino,
    /// `None` makes a file with no name, for `O_TMPFILE`.
    pub name: Option<Name>,
    pub what: New,
    pub mode: u16,
    /// Applied unless the directory has a default ACL.
    pub umask: u16,
    /// Also the new inode's owner.
    pub caller: Caller,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum New {
    /// A file, and how its maker is about to open it.
    File(Use),
    Directory,
    Symlink(#[serde(with = "serde_bytes")] Vec<u8>),
    Special(Special),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Remove {
    pub place: Place,
    pub directory: bool,
    pub caller: Caller,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rename {
    pub from: Place,
    pub to: Place,
    pub mode: RenameMode,
    pub caller: Caller,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RenameMode {
    Replace,
    NoReplace,
    Exchange,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SetTime {
    Now,
    To(Timestamp),
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetAttr {
    pub ino: Ino,
    pub mode: Option<u16>,
    pub uid: Option<u32>,
    pub gid: Option<u32>,
    pub atime: Option<SetTime>,
    pub mtime: Option<SetTime>,
    /// Clears setuid, and setgid where it grants something. A chown does so by itself.
    pub drop_setid: bool,
    /// Clears setgid even where it grants nothing, as a writer outside the group must.
    pub drop_setgid: bool,
    /// Removes `security.capability`. A chown does so by itself.
    pub drop_capability: bool,
    pub caller: Caller,
}

impl SetAttr {
    /// Checks the change, and makes all of it but that to `security.capability`.
    pub fn apply(&self, attr: &mut Attr, now: Timestamp) -> FsResult<()> {
        let mode = self.check(attr)?;
        attr.mode = mode;
        attr.acl.iter_mut().for_each(|acl| acl.set_mode(mode));
        attr.uid = self.uid.unwrap_or(attr.uid);
        attr.gid = self.gid.unwrap_or(attr.gid);
        let resolve = |time| if let SetTime::To(time) = time { time } else { now };
        if let Some(atime) = self.atime {
            attr.atime = resolve(atime);
            attr.read = now.after(attr.read.credible(now));
        }
        if let Some(mtime) = self.mtime {
            attr.mtime = resolve(mtime);
            if let Some(file) = attr.file_mut() {
                file.written = now.after(file.written.credible(now));
            }
        }
        attr.ctime = now;
        Ok(())
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetXattr {
    pub ino: Ino,
    #[serde(with = "serde_bytes")]
    pub name: Vec<u8>,
    /// `None` removes it.
    #[serde(with = "serde_bytes")]
    pub value: Option<Vec<u8>>,
    /// Fails unless the attribute exists, or unless it does not.
    pub must_exist: Option<bool>,
    pub caller: Caller,
}

/// What a writer did to a file. The payload has the bytes of `extents`, for data in the MDS.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    pub ino: Ino,
    /// The file is at least this long.
    pub size: u64,
    pub time: Timestamp,
    pub extents: Vec<Extent>,
    /// The space that objects took after the writes.
    pub blocks: Vec<(StripeId, u64)>,
}

/// The inodes that a change touched, as they are now.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changed {
    /// First the inode made, linked, removed, moved or set; then, for a rename, the one that had
    /// the new name, if any; then the directories.
    pub entries: Vec<Entry>,
    /// The change was made earlier, so others may have followed it.
    pub replayed: bool,
    /// The change's place among all changes. A power loss takes away only the latest ones.
    pub number: Stamp,
    /// For a file that was made with a lease to write it.
    pub allowance: Allowance,
}
