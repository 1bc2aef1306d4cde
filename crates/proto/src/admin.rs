//! Checking and backing up a filesystem. Every request here needs the admin key.
//!
//! [`Fsck`] and [`Backup`] are answered when they end. Meanwhile the MDS calls the caller back with
//! what it has, one call at a time, and stops if such a call fails.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::call::calls;
use crate::oss::Pass;
use crate::quota::Ownership;
use crate::{FsError, Ino, ObjectId, TargetId};

calls! {
    // To the MDS.
    500, Admin: Fsck => Totals;
    501, Admin: Backup => ();
    502, Admin: AdmitMounts => ();
    // From the MDS, to whoever asked for those.
    520, Admin: FsckNews => ();
    521, Admin: BackupPage => ();
    // From the MDS to an object server.
    540, Admin: ListObjects => ObjectList;
    541, Admin: ProbeObjects => Vec<Probed>;
    542, Admin: MoveObject => ();
}

/// Checks the filesystem while it is in use. Checks take turns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Fsck {
    pub repair: bool,
    /// How long to wait for a target that is down, and for closed files to settle.
    pub patience: Duration,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Totals {
    pub inodes: u64,
    pub names: u64,
    pub objects: u64,
    /// Files whose objects were not checked, because they were being written or had not settled.
    pub files_in_use: u64,
    pub findings: u64,
    pub repaired: u64,
    /// Findings that no repair can mend.
    pub unmendable: u64,
    /// Targets that did not answer.
    pub unchecked: Vec<TargetId>,
    /// The store was restored, and still refuses mounts.
    pub restored: bool,
}

/// Lets mounts use a restored store that no repair has been through.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AdmitMounts;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Clean,
    /// All that was found has been repaired.
    Repaired,
    Damaged,
    /// A target did not answer, whatever was found elsewhere.
    Incomplete,
}

impl Totals {
    pub fn verdict(&self) -> Verdict {
        match self.findings {
            _ if !self.unchecked.is_empty() => Verdict::Incomplete,
            0 => Verdict::Clean,
            all if all == self.repaired => Verdict::Repaired,
            _ => Verdict::Damaged,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum FsckNews {
    Progress(Progress),
    /// Their repairs are on disk.
    Findings(Vec<Finding>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Progress {
    pub stage: Stage,
    pub done: u64,
    /// 0 if it is not known.
    pub total: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Stage {
    /// For another check, for recovery, for targets, or for files to settle.
    Waiting,
    Inodes,
    Names,
    SmallFiles,
    /// Asking the targets for each inode's objects.
    Files,
    /// Listing the objects that the targets have.
    Objects,
    /// Naming, confirming and repairing what has been found so far.
    Findings,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding {
    pub ino: Option<Ino>,
    /// From the top of the filesystem, or from `#INODE` where no name leads further up.
    pub paths: Vec<ByteBuf>,
    pub problem: Problem,
    pub remedy: Remedy,
}

/// What the metadata says, and what is there.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mismatch {
    pub recorded: u64,
    pub found: u64,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Problem {
    /// No file refers to it, and it does not await reclaim.
    OrphanObject {
        target: TargetId,
        object: ObjectId,
        length: u64,
    },
    /// It belongs to a file, in a component that the file is not known to have reached.
    UnrecordedObject {
        target: TargetId,
        object: ObjectId,
        length: u64,
    },
    /// `length` is what was synced of it.
    MissingObject {
        target: TargetId,
        object: ObjectId,
        length: u64,
    },
    ShortObject {
        target: TargetId,
        object: ObjectId,
        length: Mismatch,
        /// The file is whole up to this size, and can be cut there.
        intact: Option<u64>,
    },
    UnreadableObject {
        target: TargetId,
        object: ObjectId,
    },
    /// Things among a target's objects that are none.
    StrayFiles {
        target: TargetId,
        bucket: u8,
        count: u64,
    },
    /// The data reaches past the size.
    Size(Mismatch),
    /// Data in the MDS that no small file has.
    StrayData {
        length: u64,
    },
    /// It may have lost writes that were not synced.
    Suspect,
    LinkCount(Mismatch),
    EntryCount(Mismatch),
    Parent(Mismatch),
    FileCount(Mismatch),
    /// A name whose inode is missing.
    DanglingName,
    /// A second name of a directory, or a name in something that is not a directory.
    ExtraName,
    /// An inode that counts links, and has no name.
    Nameless {
        links: u32,
    },
    /// A directory that lies within itself.
    Loop,
    /// There are names in a directory whose inode is missing.
    MissingDirectory {
        entries: u64,
        links: u32,
    },
    DamagedRecord {
        key: ByteBuf,
    },
    /// What quotas count for the inodes that have this user, group and project.
    Usage {
        owner: Ownership,
        bytes: Mismatch,
        files: Mismatch,
    },
    /// It was in a damaged block of the store.
    Lost(Part),
    /// The store has damage that its next start will refuse it for.
    UnsoundStore {
        cause: String,
    },
}

/// What the MDS stores of an inode.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Part {
    Inode,
    /// Some of a directory's.
    Names,
    /// That of a small file.
    Data,
    /// Some of them.
    Xattrs,
}

impl Problem {
    /// Its kind, as JSON gives it, and a message. `name` says what to call an object.
    pub fn describe(&self, name: fn(ObjectId) -> String) -> (&'static str, String) {
        let at =
            |target: &TargetId, object: &ObjectId| format!("{} on target {target}", name(*object));
        let wrong = |what, Mismatch { recorded, found }: &Mismatch| {
            format!("{what} is {recorded}, and should be {found}")
        };
        match self {
            Self::OrphanObject { target, object, length } => (
                "orphan_object",
                format!("{} has {length} bytes, and belongs to no file", at(target, object)),
            ),
            Self::UnrecordedObject { target, object, length } => (
                "unrecorded_object",
                format!("{} has {length} bytes that the file does not know of", at(target, object)),
            ),
            Self::MissingObject { target, object, length } => (
                "missing_object",
                format!("{} is missing, and had {length} bytes", at(target, object)),
            ),
            Self::ShortObject { target, object, length: Mismatch { recorded, found }, .. } => (
                "short_object",
                format!("{} has {found} bytes, and had {recorded}", at(target, object)),
            ),
            Self::UnreadableObject { target, object } => (
                "unreadable_object",
                format!("{} cannot be opened; its server's log says why", at(target, object)),
            ),
            Self::StrayFiles { target, bucket, count } => (
                "stray_files",
                format!(
                    "objects/{bucket:02x} on target {target} has entries that are no objects: {count}"
                ),
            ),
            Self::Size(size) => ("size", wrong("the size", size)),
            Self::StrayData { length } => {
                ("stray_data", format!("the MDS has {length} bytes that belong to no small file"))
            }
            Self::Suspect => ("suspect", "it may have lost changes that were not synced".into()),
            Self::LinkCount(count) => ("link_count", wrong("the link count", count)),
            Self::EntryCount(count) => ("entry_count", wrong("the count of entries", count)),
            Self::Parent(parent) => ("parent", wrong("the inode of `..`", parent)),
            Self::FileCount(count) => ("file_count", wrong("the count of all inodes", count)),
            Self::Usage { owner, bytes, files } => (
                "usage",
                format!(
                    "quotas count {} bytes in {} files for user {}, group {} and project {}, and should count {} in {}",
                    bytes.recorded,
                    files.recorded,
                    owner.uid,
                    owner.gid,
                    owner.project,
                    bytes.found,
                    files.found
                ),
            ),
            Self::DanglingName => ("dangling_name", "the name leads to no inode".into()),
            Self::ExtraName => {
                ("extra_name", "it is a directory's second name, or is not in a directory".into())
            }
            Self::Nameless { .. } => ("unreachable", "no name leads to it".into()),
            Self::Loop => ("unreachable", "the directory lies within itself".into()),
            Self::MissingDirectory { entries, .. } => (
                "missing_directory",
                format!("the directory has lost its inode; names in it: {entries}"),
            ),
            Self::DamagedRecord { key } => {
                ("damaged_record", format!("the record {} cannot be read", key.escape_ascii()))
            }
            Self::Lost(part) => {
                let part = match part {
                    Part::Inode => "its inode",
                    Part::Names => "some of the names in it",
                    Part::Data => "its data",
                    Part::Xattrs => "some of its extended attributes",
                };
                ("damaged_record", format!("a damaged block of the metadata store held {part}"))
            }
            Self::UnsoundStore { cause } => ("damaged_store", cause.clone()),
        }
    }

    /// Whether something that was stored cannot be read.
    pub fn is_loss(&self) -> bool {
        matches!(
            self,
            Self::MissingObject { .. }
                | Self::ShortObject { .. }
                | Self::UnreadableObject { .. }
                | Self::DamagedRecord { .. }
                | Self::Lost(_)
                | Self::UnsoundStore { .. }
        )
    }

    /// Whether a repair can do anything about it.
    pub fn is_mendable(&self) -> bool {
        match self {
            Self::Lost(Part::Inode | Part::Names) => true,
            Self::StrayFiles { .. } => false,
            other => !other.is_loss(),
        }
    }
}

/// What became of a finding.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Remedy {
    /// Repair was not asked for.
    Reported,
    Repaired,
    /// Repaired, and what was lost is now at this path.
    Saved(ByteBuf),
    /// Left alone, because the file is being written, is not settled, or has a target down.
    InUse,
    Unmendable,
    Failed(FsError),
    /// An orphan is now the file at this path, and has this id.
    Adopted(ByteBuf, ObjectId),
}

impl Remedy {
    pub fn is_repair(&self) -> bool {
        matches!(self, Self::Repaired | Self::Saved(_) | Self::Adopted(..))
    }
}

/// Sends a backup of the metadata, as of one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backup;

/// The payload is the next bytes of the backup.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BackupPage;

/// A place among a target's objects, which are listed by bucket and then by id.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct ListPlace {
    pub bucket: u8,
    pub after: Option<ObjectId>,
}

/// The next objects on a target's disk. One that exists throughout a listing is listed once.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListObjects {
    pub pass: Pass,
    pub target: TargetId,
    pub from: ListPlace,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectList {
    pub objects: Vec<ObjectId>,
    /// Buckets that hold other things too, and how many.
    pub strays: Vec<(u8, u64)>,
    /// `None` at the end.
    pub next: Option<ListPlace>,
}

/// The lengths on disk of up to [`MAX_ITEMS`](crate::oss::MAX_ITEMS) objects, whatever the server
/// has open.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ProbeObjects {
    pub pass: Pass,
    pub target: TargetId,
    pub objects: Vec<ObjectId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Probed {
    Missing,
    Unreadable,
    Length(u64),
}

/// Gives an object another id, durably. It is safe to repeat, and replaces nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveObject {
    pub pass: Pass,
    pub target: TargetId,
    pub from: ObjectId,
    pub to: ObjectId,
}
