//! Requests to an object server, from clients and from the MDS.
//!
//! A missing object is an empty one. Calls on one object are atomic with respect to each other.
//! A call with a [`Tag`] is applied at most once: a repeat of its slot's latest on that target succeeds without
//! effect, and an older one fails with `Superseded`.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::calls;
use crate::{Bulk, Epoch, ObjectId, SessionId, Tag, TargetId, Timestamp};

calls! {
    400, Client: Read => (), bulk: |read| Bulk::Reply(read.extent.length);
    401, Client: Write => ObjectStat, bulk: |_| Bulk::Request;
    402, Client: Alter => ObjectStat;
    403, Client: Stat => ObjectStat;
    404, Client: Seek => Option<u64>;
    405, Admin: Destroy => ();
    406, Client: Sink => (), bulk: |_| Bulk::Request;
    407, Client: Source => (), bulk: |source| Bulk::Reply(source.length);
    408, Admin: Snapshot => ObjectStat;
}

/// The most extents in one [`Write`], and objects in one [`Destroy`].
pub const MAX_ITEMS: usize = 1024;

/// The longest that a [`Snapshot`] keeps writes waiting.
pub const MAX_PAUSE: Duration = Duration::from_secs(2);

/// Who asks. A server whose roster is older than `epoch` fetches a new one first, and a session
/// that the roster does not admit gets `Evicted`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pass {
    pub session: SessionId,
    pub epoch: Epoch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectRef {
    pub target: TargetId,
    pub id: ObjectId,
    /// A shorter object is lost: all but [`Stat`], [`Snapshot`] and [`Alteration::Cut`] fail with
    /// `ObjectLost`, or with `Superseded` if the MDS has just had it cut or destroyed.
    pub min_length: u64,
    /// It has been written, though perhaps not synced. So a missing object is lost too, unless its
    /// target has reported lost writes.
    pub must_exist: bool,
}

impl ObjectRef {
    /// The object in whatever state it is.
    pub fn unchecked(self) -> Self {
        Self { min_length: 0, must_exist: false, ..self }
    }

    /// Whether an object that is found so has lost data.
    pub fn is_lost(&self, stat: &ObjectStat) -> bool {
        stat.length < self.min_length || self.must_exist && !stat.exists
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Extent {
    pub offset: u64,
    pub length: u32,
}

impl Extent {
    pub fn end(&self) -> u64 {
        self.offset.saturating_add(self.length.into())
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectStat {
    pub length: u64,
    /// The length without what only hidden writes added.
    pub visible_length: u64,
    /// In units of 512 bytes.
    pub blocks: u64,
    /// The latest `time` of a change. Where the server no longer knows it, the time of the last
    /// change on disk; zero for a missing object.
    pub written: Timestamp,
    pub exists: bool,
}

/// The reply's payload is the bytes, fewer if the object ends first.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Read {
    pub pass: Pass,
    pub object: ObjectRef,
    pub extent: Extent,
}

/// The payload is the bytes of the extents, joined. Answered once the server's kernel has them.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Write {
    pub pass: Pass,
    pub tag: Tag,
    pub object: ObjectRef,
    pub extents: Vec<Extent>,
    /// When the user wrote it. `None` from the MDS, which only moves data.
    pub time: Option<Timestamp>,
    pub mode: WriteMode,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum WriteMode {
    /// Nobody else may write the object, so it does no harm if a new server applies this again.
    Exclusive,
    /// Others may write the same bytes. It has one extent, and counts once even if its server is
    /// killed before it answers.
    Shared,
    /// As `Shared`, and leaves `visible_length` alone. A write that extends a file over several
    /// objects hides all but its last piece and sends that one last, so no reader finds its end
    /// before its middle.
    Hidden,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Alter {
    pub pass: Pass,
    pub tag: Tag,
    pub object: ObjectRef,
    pub how: Alteration,
    /// As in [`Write`].
    pub time: Option<Timestamp>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Alteration {
    /// Frees all that lies past this offset, reserved space too, durably, and never creates it.
    /// A shorter object that takes space becomes this long, unless it is lost. Needs the admin key.
    Cut(u64),
    /// Reserves space, and keeps the length.
    Allocate { offset: u64, length: u64 },
    /// Frees space so that it reads as zeros, keeps the length, and never creates it.
    Punch { offset: u64, length: u64 },
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stat {
    pub pass: Pass,
    pub object: ObjectRef,
    /// The object, its name and all that the reply describes survive a power loss. Fails with
    /// `ObjectLost` if the server has it open, and something else has deleted it.
    pub sync: bool,
}

/// As a [`Stat`] without a sync, but writes to the object then wait for `pause`. Answers from
/// several objects that all come within that time are of one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Snapshot {
    pub pass: Pass,
    pub object: ObjectRef,
    pub pause: Duration,
}

/// The first hole, or the first data, at or after `offset`. All past the end is a hole.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Seek {
    pub pass: Pass,
    pub object: ObjectRef,
    pub offset: u64,
    pub hole: bool,
}

/// Deletes objects, durably. Needs the admin key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Destroy {
    pub pass: Pass,
    pub target: TargetId,
    pub objects: Vec<ObjectId>,
}

/// Measures the transport: the payload is fetched, checked and dropped. It touches no target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sink {
    /// Of the payload.
    pub length: u32,
}

/// Measures the transport: the reply's payload is `length` zeros. It touches no target.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Source {
    pub length: u32,
}
