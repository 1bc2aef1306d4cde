//! Who is charged for an inode, how much they may have, and a writer's leave to take more.

use std::fmt;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::calls;
use crate::{Attr, Ino, Stamp, Timestamp};

calls! {
    600, Client: GetQuotas => Vec<Quota>;
    601, Admin: SetQuota => ();
    602, Admin: SetProject => u64;
    603, Client: Allow => Allowance;
}

/// The most in one reply to [`GetQuotas`].
pub const MAX_QUOTAS: usize = 4096;
/// The most inodes in one [`SetProject`].
pub const MAX_TAGGED: usize = 256;
pub const DEFAULT_GRACE: Duration = Duration::from_secs(7 * 86_400);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Class {
    User,
    Group,
    Project,
}

impl fmt::Display for Class {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(["user", "group", "project"][*self as usize])
    }
}

/// Id 0 has no limits. Its grace is the default of its class.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Account {
    pub class: Class,
    pub id: u32,
}

/// The three accounts that an inode counts towards.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
pub struct Ownership {
    pub uid: u32,
    pub gid: u32,
    pub project: u32,
}

impl Ownership {
    pub fn of(attr: &Attr) -> Self {
        Self { uid: attr.uid, gid: attr.gid, project: attr.project }
    }

    pub fn accounts(self) -> [Account; 3] {
        [(Class::User, self.uid), (Class::Group, self.gid), (Class::Project, self.project)]
            .map(|(class, id)| Account { class, id })
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Usage {
    pub bytes: u64,
    pub files: u64,
}

impl Usage {
    pub fn add(&mut self, attr: &Attr) {
        (self.bytes, self.files) = (self.bytes.saturating_add(attr.bytes()), self.files + 1);
    }
}

/// On bytes, or on files. 0 is no limit.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limit {
    pub soft: u64,
    pub hard: u64,
    /// How long the soft limit may be exceeded, if not for the default time.
    pub grace: Option<Duration>,
    pub over_since: Option<Timestamp>,
}

impl Limit {
    pub fn is_set(&self) -> bool {
        self.soft > 0 || self.hard > 0
    }

    /// When the grace ends, if the soft limit is exceeded.
    pub fn deadline(&self) -> Option<Timestamp> {
        Some(self.over_since?.plus(self.grace.unwrap_or(DEFAULT_GRACE)))
    }

    pub fn has_lapsed(&self, time: Timestamp) -> bool {
        self.deadline().is_some_and(|deadline| deadline <= time)
    }

    /// The most that there may be at `time`.
    pub fn ceiling(&self, time: Timestamp) -> u64 {
        match self.hard {
            _ if self.has_lapsed(time) => self.soft,
            0 => u64::MAX,
            hard => hard,
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Limits {
    pub bytes: Limit,
    pub files: Limit,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Quota {
    pub account: Account,
    pub used: Usage,
    /// With the grace that applies.
    pub limits: Limits,
}

/// The accounts in this range that have files or limits, in order. A range of one always has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetQuotas {
    pub class: Class,
    pub first: u32,
    pub last: u32,
}

/// What is `None` stays as it is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewLimit {
    pub soft: Option<u64>,
    pub hard: Option<u64>,
    pub grace: Option<Duration>,
}

/// Needs the admin key. Answered once the connected clients know.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetQuota {
    pub account: Account,
    pub bytes: NewLimit,
    pub files: NewLimit,
}

/// Needs the admin key. The reply counts the inodes that were in another project.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetProject {
    pub inos: Vec<Ino>,
    pub project: u32,
}

/// The state of all limits on bytes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Regime {
    /// An allowance from before this is void.
    pub since: Stamp,
    /// Without any, a write needs no allowance.
    pub has_limits: bool,
}

/// Gives up the session's allowance for a file that it has a lease to write, and asks for another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allow {
    pub ino: Ino,
    /// Under Exclusive, the bytes that the file takes with all that has been written to it.
    pub held: u64,
    pub wanted: u64,
}

/// The bytes that a client may add to a file under its present lease.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Allowance {
    pub regime: Stamp,
    pub bytes: u64,
}

impl Allowance {
    pub const UNLIMITED: u64 = u64::MAX;
}
