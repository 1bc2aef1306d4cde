//! Requests to the MDS about the cluster itself. They need no session.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::call::calls;
use crate::storage::{Duty, Pool};
use crate::{Epoch, FsId, SessionId, Stamp, TargetId, TargetUuid};

calls! {
    300, Admin: Register => Registered;
    301, Admin: Report => Epoch;
    302, Admin: GetRoster => Roster;
    303, Client: GetTargets => Targets;
    304, Client: GetStatus => Status;
    305, Admin: FreeSpace => ();
}

/// Indexes are below this, which keeps the list of targets within one message.
pub const MAX_TARGETS: u32 = 4096;

/// What a connection really runs over.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Wire {
    Tcp,
    Rdma,
}

impl fmt::Display for Wire {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        })
    }
}

/// The filesystem under a target or the MDS, as `statvfs` gives it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Space {
    pub total_bytes: u64,
    pub used_bytes: u64,
    pub available_bytes: u64,
    pub total_inodes: u64,
    pub free_inodes: u64,
}

/// Names a local filesystem, among those of all servers, until its machine restarts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct DiskId {
    pub boot: [u8; 16],
    pub device: u64,
}

/// What stays the same about the filesystem under a target while it is served. `None` is unknown.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Backing {
    pub disk: Option<DiskId>,
    pub max_object_bytes: Option<u64>,
}

/// An object server announces its targets, on each new connection. Needs the admin key.
/// It is safe to repeat, and all or nothing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Register {
    pub host: String,
    /// `HOST:PORT` for each rail, as clients should dial it.
    pub addresses: Vec<String>,
    pub targets: Vec<Offer>,
    /// From the last reply, if the server has had one. It gets `Replaced` if another server has
    /// had one of its targets since.
    pub tenure: Option<Stamp>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Registered {
    /// In the order of the offers.
    pub indexes: Vec<TargetId>,
    /// Names this run of the server.
    pub tenure: Stamp,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Offer {
    pub uuid: TargetUuid,
    /// The index that it has, or was formatted to have; `None` takes the lowest free one.
    pub index: Option<TargetId>,
    pub space: Space,
    pub backing: Backing,
    /// It may have lost writes that were not synced. The reply waits until the files that could
    /// have had some are marked, durably; until then the target must answer no sync.
    pub lost_writes: bool,
}

/// The heartbeat of an object server, about once a second, on the connection that registered.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Report(pub Vec<TargetReport>);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetReport {
    pub id: TargetId,
    pub space: Space,
    /// Its disk has left a call unanswered for several seconds.
    pub stalled: bool,
}

/// From an object server with a full disk. Answered once the files that have been removed or
/// emptied so far, and are not open, have lost their objects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct FreeSpace;

/// Needs the admin key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetRoster;

/// The sessions that may use objects, as of `epoch`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Roster {
    pub epoch: Epoch,
    /// Sorted.
    pub live: Vec<SessionId>,
    /// Sessions from this id on began later, and none of them had ended by `epoch`.
    pub horizon: SessionId,
}

impl Roster {
    pub fn admits(&self, session: SessionId) -> bool {
        session >= self.horizon || self.live.binary_search(&session).is_ok()
    }
}

/// Answered at once, from what the object servers last reported.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetTargets;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Targets {
    pub version: Stamp,
    /// Its inode figures count files, and how many more would fit.
    pub mds: Space,
    pub targets: Vec<TargetInfo>,
    pub pools: Vec<Pool>,
}

impl Targets {
    /// The bytes of the targets, and the inodes of the MDS. A disk counts once, however many
    /// targets it has, and its room is available only if one of them is up.
    pub fn space(&self) -> Space {
        let mut disks = BTreeMap::<Result<DiskId, TargetId>, Space>::new();
        for target in &self.targets {
            let disk = target.backing.disk.ok_or(target.id);
            if target.wire.is_some() {
                disks.insert(disk, target.space);
            } else {
                disks.entry(disk).or_insert(Space { available_bytes: 0, ..target.space });
            }
        }
        let sum = |field: fn(&Space) -> u64| disks.values().map(field).fold(0, u64::saturating_add);
        Space {
            total_bytes: sum(|space| space.total_bytes),
            used_bytes: sum(|space| space.used_bytes),
            available_bytes: sum(|space| space.available_bytes),
            ..self.mds
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TargetInfo {
    pub id: TargetId,
    pub host: String,
    pub addresses: Vec<String>,
    /// How its server is connected to the MDS; `None` while it is down.
    pub wire: Option<Wire>,
    /// Changes when another run of a server takes it over.
    pub tenure: Stamp,
    pub space: Space,
    pub backing: Backing,
    /// Its server is up, and its disk does not answer.
    pub stalled: bool,
    pub duty: Duty,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetStatus;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Status {
    pub fs: FsId,
    pub mds_host: String,
    pub mds_addresses: Vec<String>,
    /// How the asker is connected.
    pub wire: Wire,
    /// The MDS has restarted and waits for clients to come back.
    pub recovering: bool,
    pub targets: Targets,
    /// As many as fit the message.
    pub clients: Vec<ClientInfo>,
    pub client_count: u64,
    /// Inodes that may have lost changes.
    pub suspects: u64,
    /// Findings of lost data that stand: those of the last check, and records lost since.
    pub damage: u64,
    /// Mounts are refused, because the store was restored and has not been repaired.
    pub restored: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ClientInfo {
    pub session: SessionId,
    pub host: String,
    pub mount_point: String,
    /// Its address and how it is connected; `None` while it is not.
    pub link: Option<(String, Wire)>,
    pub leases: u64,
}
