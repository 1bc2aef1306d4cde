//! What each job asks of the servers, as its clients count it, and the caps on that.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::TargetId;
use crate::call::calls;

calls! {
    630, Client: GetActivity => Activity;
    631, Admin: SetCap => ();
}

pub const MAX_JOB_NAME_BYTES: usize = 96;
/// The most in one heartbeat.
pub const MAX_WORK: usize = 2048;
/// The most of each kind in [`Activity`].
pub const MAX_ROWS: usize = 1000;
/// Every heartbeat's reply has them all.
pub const MAX_CAPS: usize = 256;

/// As much of `text` as a name may have.
pub fn clipped(text: &str) -> &str {
    &text[..text.floor_char_boundary(MAX_JOB_NAME_BYTES)]
}

/// Requests to servers. What a client's cache answers is not among them.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Counts {
    /// All but the reads and writes of objects.
    pub metadata: u64,
    pub reads: u64,
    pub writes: u64,
    /// With the data of small files.
    pub read_bytes: u64,
    pub written_bytes: u64,
    /// From each request to its reply.
    pub microseconds: u64,
}

impl Counts {
    pub fn operations(&self) -> u64 {
        self.metadata.saturating_add(self.reads).saturating_add(self.writes)
    }

    pub fn bytes(&self) -> u64 {
        self.read_bytes.saturating_add(self.written_bytes)
    }

    /// What they cost the servers, taking a request for as much as 64 KiB.
    pub fn load(&self) -> u64 {
        self.operations().saturating_add(self.bytes() >> 16)
    }

    fn with(self, other: Self, join: impl Fn(u64, u64) -> u64) -> Self {
        Self {
            metadata: join(self.metadata, other.metadata),
            reads: join(self.reads, other.reads),
            writes: join(self.writes, other.writes),
            read_bytes: join(self.read_bytes, other.read_bytes),
            written_bytes: join(self.written_bytes, other.written_bytes),
            microseconds: join(self.microseconds, other.microseconds),
        }
    }

    pub fn per_second(self, span: Duration) -> Self {
        let seconds = span.as_secs_f64().max(0.1);
        self.with(self, |count, _| (count as f64 / seconds).round() as u64)
    }
}

impl std::ops::AddAssign for Counts {
    fn add_assign(&mut self, other: Self) {
        *self = self.with(other, u64::saturating_add);
    }
}

/// What one job on one client has asked of one server.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Work {
    pub job: String,
    pub uid: u32,
    /// `None` is the MDS.
    pub target: Option<TargetId>,
    pub counts: Counts,
}

/// A second. 0 is no cap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cap {
    pub bytes: u64,
    pub operations: u64,
}

/// On all its clients together. Needs the admin key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetCap {
    pub job: String,
    pub cap: Cap,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetActivity {
    /// Leaves out the clients, the other users and their jobs.
    pub only_user: Option<u32>,
}

/// The busiest first.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Activity {
    /// By name and user.
    pub jobs: Vec<Row<(String, u32)>>,
    pub users: Vec<Row<u32>>,
    /// By host and mount point.
    pub clients: Vec<Row<String>>,
    pub targets: Vec<Row<Option<TargetId>>>,
    pub caps: Vec<(String, Cap)>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Row<K> {
    pub of: K,
    /// Since the MDS started.
    pub total: Counts,
    /// A second, lately.
    pub rate: Counts,
    pub idle: Duration,
}
