//! What `plait` commands ask of a mount, by ioctl, so that users need no key.
//!
//! One buffer of [`BUFFER_BYTES`] goes in and comes out. In: the version, the offset wanted of the
//! answer and the length of the encoded [`Request`], each a little-endian `u32`, then the request.
//! Out: the whole length of the encoded `FsResult<Response>` as a `u32`, then as much of it as
//! fits. The request runs at offset 0; later offsets on that descriptor fetch the rest.

use serde::{Deserialize, Serialize};

use crate::cache::{self, CacheError};
use crate::cluster::{Status, Targets, Wire};
use crate::codec::{self, MAX_MESSAGE_BYTES};
use crate::id_map::IdMaps;
use crate::jobs::Activity;
use crate::quota::{GetQuotas, Quota};
use crate::search::Search;
use crate::storage::Destination;
use crate::walk::Finds;
use crate::{FileBody, FsError, FsId, FsResult, Ino, LayoutPlan, Name, SessionId};

/// The most that an ioctl number can describe is 16,383.
pub const BUFFER_BYTES: usize = 16_000;
/// `_IOWR('P', 0xa7, [u8; BUFFER_BYTES])`.
pub const IOCTL: u32 = 3 << 30 | (BUFFER_BYTES as u32) << 16 | (b'P' as u32) << 8 | 0xa7;
const VERSION: u32 = 2;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Request {
    GetLayout,
    /// On a directory, by its owner: sets or drops the default. On a file without data, through
    /// a descriptor open for writing: sets the layout.
    SetLayout(Option<LayoutPlan>),
    Targets,
    Status,
    Stats,
    Identify,
    /// Without privilege: one's own user or group, or this inode's project.
    Quotas(GetQuotas),
    /// Starts a walk from this directory, or from a name in it, with the caller's permissions.
    Walk {
        name: Option<Name>,
        search: Search,
    },
    WalkOn,
    /// Starts to move a file that the caller owns or may write. Closing gives that up.
    Move {
        to: Destination,
        block: bool,
    },
    /// Copies about this many bytes, and ends the move if that is all.
    MoveOn(u64),
    /// Without privilege, only one's own.
    Activity,
    Cache(cache::Request),
    /// As `fsync`, but it fails for as long as the inode may lack writes, not only once.
    Vouch,
    /// Syncs every file that this mount may have written under a lease that it still has.
    SyncAll,
    /// Those of the caller's user namespace.
    IdMaps,
    /// These two are for root and the mount's own user, after or before a remount.
    MountOptions,
    SetAtime(bool),
}

impl Request {
    /// Whether a read-only mount refuses it. No wildcard: a new variant forces a decision.
    pub fn changes_files(&self) -> bool {
        match self {
            Self::SetLayout(_) | Self::Move { .. } | Self::MoveOn(_) => true,
            Self::GetLayout
            | Self::Targets
            | Self::Status
            | Self::Stats
            | Self::Identify
            | Self::Quotas(_)
            | Self::Walk { .. }
            | Self::WalkOn
            | Self::Activity
            | Self::Cache(_)
            | Self::Vouch
            | Self::SyncAll
            | Self::IdMaps
            | Self::MountOptions
            | Self::SetAtime(_) => false,
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Response {
    Done,
    FileLayout {
        ino: Ino,
        file: FileBody,
    },
    /// What new files get, and whether it was set on this directory or inherited into it, as
    /// opposed to being the filesystem's default.
    DirLayout {
        plan: LayoutPlan,
        own: bool,
    },
    Targets(Targets),
    Status(Status),
    Stats(Stats),
    Identity {
        fs: FsId,
        ino: Ino,
        project: u32,
    },
    Quotas(Vec<Quota>),
    Walked {
        finds: Finds,
        more: bool,
    },
    /// A move is under way. Its end is `Done`.
    Moving {
        copied: u64,
        total: u64,
    },
    Activity(Activity),
    Cache(Result<cache::Reply, CacheError>),
    IdMaps(IdMaps),
    /// Comma-separated lists, as they were written.
    MountOptions(Vec<String>),
}

/// One mount's counters since it started, and the state of its caches.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stats {
    pub session: SessionId,
    /// `None` while the MDS is away.
    pub wire: Option<Wire>,
    /// Requests that a caller waited for.
    pub mds_requests: u64,
    /// Batches of returned leases and atimes. Heartbeats count nowhere.
    pub mds_background_requests: u64,
    pub oss_requests: u64,
    pub oss_read_bytes: u64,
    pub oss_written_bytes: u64,
    pub recalls: u64,
    pub leases: u64,
    pub meta_cache_bytes: u64,
    pub data_cache_bytes: u64,
    pub dirty_bytes: u64,
}

/// Runs `request` through `ioctl`, which passes the buffer to the mount and back.
pub fn exchange<E: From<FsError>>(
    request: &Request,
    mut ioctl: impl FnMut(&mut [u8; BUFFER_BYTES]) -> Result<(), E>,
) -> Result<Response, E> {
    let encoded = codec::encode(request).map_err(FsError::from)?;
    let mut answer = Vec::new();
    loop {
        let head = [VERSION, answer.len() as u32, encoded.len() as u32].map(u32::to_le_bytes);
        let message = [head.as_flattened(), &encoded].concat();
        let mut buffer = [0; BUFFER_BYTES];
        buffer.get_mut(..message.len()).ok_or(FsError::BadMessage)?.copy_from_slice(&message);
        ioctl(&mut buffer)?;
        let [a, b, c, d, part @ ..] = &buffer;
        let total = (u32::from_le_bytes([*a, *b, *c, *d]) as usize).min(MAX_MESSAGE_BYTES);
        answer.extend_from_slice(part);
        if answer.len() >= total {
            return Ok(codec::decode::<FsResult<_>>(&answer[..total]).map_err(FsError::from)??);
        }
    }
}

/// The mount's side: the offset wanted and the request.
pub fn parse(buffer: &[u8]) -> FsResult<(usize, Request)> {
    let (head, rest) = buffer.split_first_chunk::<12>().ok_or(FsError::Invalid)?;
    let word = |n: usize| u32::from_le_bytes(head.as_chunks::<4>().0[n]);
    if word(0) != VERSION {
        return Err(FsError::Unsupported);
    }
    let request = codec::decode(rest.get(..word(2) as usize).ok_or(FsError::Invalid)?);
    Ok((word(1) as usize, request.map_err(|_| FsError::Invalid)?))
}

/// The mount's side: the buffer that carries `answer` from `offset` on.
pub fn page(answer: &[u8], offset: usize) -> Vec<u8> {
    let rest = answer.get(offset..).unwrap_or_default();
    [&(answer.len() as u32).to_le_bytes(), &rest[..rest.len().min(BUFFER_BYTES - 4)]].concat()
}
