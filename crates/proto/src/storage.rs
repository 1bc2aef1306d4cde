//! Pools, the duty of each target, and moving files between targets.
//!
//! A mover copies a file to objects of a new generation, and holds no lease meanwhile. The MDS
//! switches the inode only if nobody can have written the file since the copy began.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::calls;
use crate::rights::Caller;
use crate::{
    Attr, Epoch, Generation, Ino, Layout, LayoutPlan, ObjectSize, SessionId, Stamp, StripeId,
    TargetId,
};

calls! {
    620, Admin: SetPool => ();
    621, Admin: SetDuty => ();
    622, Admin: ListFiles => FileList;
    623, Client: BeginMove => Option<Move>;
    624, Client: KeepMove => ();
    625, Client: EndMove => ();
}

pub const MAX_POOL_NAME_BYTES: usize = 32;
/// Writers that wait for a move go on when its mover has been silent for this long.
pub const BLOCK_TERM: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error, Serialize, Deserialize)]
pub enum StorageError {
    #[error(
        "a pool's name is 1 to {MAX_POOL_NAME_BYTES} letters, digits, `-` or `_`, and not `none`"
    )]
    PoolName,
    #[error("there is already a pool named {0:?}, with other targets; use `plait pool add`")]
    PoolExists(String),
    #[error("there are too many pools, or targets in them")]
    TooManyPools,
    #[error("target {0} is the last that takes files; add another first")]
    LastTarget(TargetId),
    #[error("target {0} has not been drained; run `plait target drain {0}`")]
    NotDrained(TargetId),
    #[error("the file was written, or a server restarted, while it was being moved")]
    Overtaken,
    #[error("the file is being moved already")]
    BeingMoved,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pool {
    pub name: String,
    /// Sorted.
    pub targets: Vec<TargetId>,
}

/// Needs the admin key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetPool {
    pub name: String,
    pub change: PoolChange,
    pub targets: Vec<TargetId>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PoolChange {
    Create,
    Add,
    Remove,
    Delete,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Duty {
    #[default]
    Active,
    /// It is put in no new layout.
    Draining,
    /// It is in no layout and no list, for good. Its index stays taken.
    Removed,
}

impl std::fmt::Display for Duty {
    fn fmt(&self, out: &mut std::fmt::Formatter) -> std::fmt::Result {
        out.write_str(match self {
            Self::Active => "active",
            Self::Draining => "draining",
            Self::Removed => "removed",
        })
    }
}

/// A target can be removed once it is draining and no file names it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetDuty {
    pub target: TargetId,
    pub duty: Duty,
}

/// The next files whose layouts name `target`, or without one, that have objects. Needs the admin
/// key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListFiles {
    pub from: Ino,
    pub target: Option<TargetId>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct FileList {
    pub files: Vec<Placed>,
    /// `None` at the end.
    pub next: Option<Ino>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Placed {
    pub ino: Ino,
    /// The space that it takes on each target that may have objects of it.
    pub bytes: BTreeMap<TargetId, u64>,
    /// Those of its components.
    pub pools: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Destination {
    Plan(LayoutPlan),
    /// The same shape on targets chosen afresh, from this pool or else from the same ones.
    Afresh {
        pool: Option<String>,
    },
    /// The same layout, without the targets that are draining.
    Evacuate,
    /// The same layout, with one target for another wherever its pools allow that.
    Replace {
        from: TargetId,
        to: TargetId,
    },
}

/// The reply is `None` if there was nothing to copy, and the file has its new layout.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct BeginMove {
    pub ino: Ino,
    pub to: Destination,
    /// Writers wait until the move ends.
    pub block: bool,
    /// It must own the file or be allowed to write it, now and at the end.
    pub caller: Caller,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Move {
    pub ticket: MoveTicket,
    pub from: Attr,
    pub to: Arc<Layout>,
    pub epoch: Epoch,
}

/// The new objects are garbage that is spared until the move, or its session, ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MoveTicket {
    pub ino: Ino,
    pub generation: Generation,
    /// Of the data that is copied.
    pub version: Stamp,
    /// The run of the MDS, and its count of the times that a target lost writes.
    pub losses: (SessionId, u64),
}

/// Fails if the move has been overtaken, and otherwise goes on blocking writers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeepMove(pub MoveTicket);

/// The mover has nothing in flight.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EndMove {
    pub ticket: MoveTicket,
    /// The new objects, which are synced. `None` gives the move up.
    pub sizes: Option<BTreeMap<StripeId, ObjectSize>>,
    pub caller: Caller,
}
