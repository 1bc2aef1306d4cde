//! What can go wrong with a filesystem call, and the errno for each.

use serde::{Deserialize, Serialize};

use crate::storage::StorageError;
use crate::{LayoutError, TargetId};

pub type FsResult<T> = Result<T, FsError>;

/// The failure of a call, as it crosses the wire. New variants go at the end.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum FsError {
    #[error("no such file or directory")]
    NotFound,
    #[error("the name exists")]
    Exists,
    #[error("not a directory")]
    NotDirectory,
    #[error("is a directory")]
    IsDirectory,
    #[error("the directory is not empty")]
    NotEmpty,
    #[error("the name is too long")]
    NameTooLong,
    #[error("invalid argument")]
    Invalid,
    #[error("too many links")]
    TooManyLinks,
    #[error("the file would be too large")]
    FileTooLarge,
    #[error("no space left")]
    NoSpace,
    #[error("quota exceeded")]
    QuotaExceeded,
    #[error("permission denied")]
    AccessDenied,
    #[error("operation not permitted")]
    NotPermitted,
    #[error("the filesystem is mounted read-only")]
    ReadOnly,
    #[error("the file no longer exists")]
    Stale,
    #[error("no such attribute")]
    NoAttribute,
    #[error("the attribute is too large")]
    AttributeTooLarge,
    #[error("someone else holds the lock")]
    WouldBlock,
    #[error("waiting for the lock would deadlock")]
    Deadlock,
    #[error("interrupted")]
    Interrupted,
    #[error("too many locks")]
    TooManyLocks,
    #[error("not supported")]
    Unsupported,
    #[error("no data or hole past that offset")]
    NoSuchOffset,
    #[error("the file is not open for that")]
    BadHandle,
    #[error(transparent)]
    Layout(#[from] LayoutError),
    #[error("data was damaged on its way over the network")]
    BadChecksum,
    #[error("an object on target {0} is missing or shorter than it was")]
    ObjectLost(TargetId),
    #[error("a server's disk failed; its log has the cause")]
    Disk,
    #[error("a stored record is damaged; the server's log names it")]
    Corrupt,
    #[error("this client was evicted")]
    Evicted,
    #[error("the client does not hold the lease that this call needs")]
    LeaseLost,
    #[error("the file's data has moved from the MDS to objects")]
    Promoted,
    #[error("a later request has taken this one's place")]
    Superseded,
    #[error("the server has too much to do; try again")]
    Busy,
    #[error("target {0} is not served here")]
    UnknownTarget(TargetId),
    #[error("the server does not know operation {0}; upgrade it")]
    UnknownOperation(u16),
    #[error("a message is malformed or too large")]
    BadMessage,
    #[error("this needs the admin key")]
    AdminOnly,
    #[error("the MDS knows target {0} as other storage; choose a free index or leave it out")]
    TargetIndexTaken(TargetId),
    #[error("another running server already serves target {0}; stop it first")]
    TargetServedElsewhere(TargetId),
    #[error("another server has taken target {0} over")]
    Replaced(TargetId),
    #[error("a server lost power, or its disk failed, before it had synced some changes")]
    ChangesLost,
    #[error(
        "the metadata was restored from a backup, so mounts are refused until `plait fsck --repair` \
         has checked every file"
    )]
    Restored,
    #[error("that would take it into another project")]
    OtherProject,
    #[error(transparent)]
    Storage(#[from] StorageError),
    #[error("a soft limit must not be above its hard limit")]
    SoftAboveHard,
    #[error("too many jobs have caps; lift some")]
    TooManyCaps,
    #[error("a program cannot run and be open for writing at once")]
    TextBusy,
    #[error("target {0} is down, or its disk does not answer; try again")]
    TargetAway(TargetId),
    #[error("it was made, and another node has deleted it already")]
    AlreadyDeleted,
}

impl FsError {
    /// The only place where an errno is chosen. No wildcard: a new variant forces a decision.
    pub fn errno(&self) -> i32 {
        match self {
            Self::NotFound => libc::ENOENT,
            Self::Exists | Self::Layout(LayoutError::HasData) => libc::EEXIST,
            Self::NotDirectory => libc::ENOTDIR,
            Self::IsDirectory => libc::EISDIR,
            Self::NotEmpty => libc::ENOTEMPTY,
            Self::NameTooLong => libc::ENAMETOOLONG,
            Self::NoSpace | Self::Layout(LayoutError::NoTargets) => libc::ENOSPC,
            Self::Storage(StorageError::Overtaken | StorageError::BeingMoved) => libc::EBUSY,
            Self::Invalid
            | Self::Layout(_)
            | Self::Storage(_)
            | Self::SoftAboveHard
            | Self::TooManyCaps => libc::EINVAL,
            Self::TextBusy => libc::ETXTBSY,
            Self::OtherProject => libc::EXDEV,
            Self::TooManyLinks => libc::EMLINK,
            Self::FileTooLarge => libc::EFBIG,
            Self::QuotaExceeded => libc::EDQUOT,
            Self::AccessDenied => libc::EACCES,
            Self::NotPermitted | Self::AdminOnly => libc::EPERM,
            Self::ReadOnly => libc::EROFS,
            Self::Stale => libc::ESTALE,
            Self::NoAttribute => libc::ENODATA,
            Self::AttributeTooLarge => libc::E2BIG,
            Self::WouldBlock => libc::EAGAIN,
            Self::Deadlock => libc::EDEADLK,
            Self::Interrupted => libc::EINTR,
            Self::TooManyLocks => libc::ENOLCK,
            Self::Unsupported | Self::UnknownOperation(_) => libc::EOPNOTSUPP,
            Self::NoSuchOffset => libc::ENXIO,
            Self::BadHandle => libc::EBADF,
            Self::BadChecksum
            | Self::ObjectLost(_)
            | Self::Disk
            | Self::Corrupt
            | Self::Evicted
            | Self::LeaseLost
            | Self::Promoted
            | Self::AlreadyDeleted
            | Self::Superseded
            | Self::Busy
            | Self::TargetAway(_)
            | Self::UnknownTarget(_)
            | Self::BadMessage
            | Self::TargetIndexTaken(_)
            | Self::TargetServedElsewhere(_)
            | Self::Replaced(_)
            | Self::ChangesLost
            | Self::Restored => libc::EIO,
        }
    }
}
