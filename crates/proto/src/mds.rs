//! Requests from a client to the MDS. All but [`Attach`] need a session on their connection.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::call::calls;
use crate::change::{Changed, Op, Place};
use crate::jobs::{Cap, Work};
use crate::lock::{Family, Lock, Owner, WaitId};
use crate::quota::Regime;
use crate::size::Audience;
use crate::{
    Cookie, Entry, Epoch, Holding, Ino, Kind, Name, SessionId, Stamp, StripeId, Tag, TargetId,
    Timestamp, Use,
};

calls! {
    100, Client: Attach => Attached;
    101, Client: Reclaim => ();
    102, Client: Heartbeat => Pulse;
    103, Client: Detach => ();
    104, Client: Reconcile => Vec<(Ino, Option<Stamp>)>;
    110, Client: Lookup => Found;
    111, Client: GetAttr => Entry;
    112, Client: List => Listing;
    113, Client: GetXattr => ByteBuf;
    114, Client: ListXattrs => Vec<ByteBuf>;
    115, Client: ReadInline => Entry;
    116, Client: ListNames => NameList;
    120, Client: Change => Changed;
    121, Client: Sync => Synced;
    122, Client: LossTold => ();
    130, Client: Acquire => Acquired;
    131, Client: Return => ();
    132, Client: Abandon => ();
    140, Client: SetLock => Epoch;
    141, Client: TestLock => Option<Lock>;
    142, Client: CancelLock => ();
    143, Client: LockClosing => ();
}

/// The most items in one [`Reclaim`] or [`Return`], so that it fits a message.
pub const MAX_BATCH: usize = 8192;

/// Starts a session, or carries one over to this connection. Fails with `Evicted` if it has ended.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attach {
    pub resume: Option<SessionId>,
    pub seat: Seat,
    /// Read leases are to come without a small file's data, which the client may have on disk.
    pub bare_grants: bool,
}

/// Where a client runs. A new session in the seat of a disconnected one is its successor.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Seat {
    pub host: String,
    pub mount_point: String,
    /// Tells apart nodes and containers that share a host name.
    pub scope: String,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Attached {
    pub session: SessionId,
    /// The MDS evicts no session until it has been silent for this long.
    pub term: Duration,
    /// The MDS has restarted, and waits for [`Reclaim`].
    pub must_reclaim: bool,
    /// When the MDS last started without changes that it had not synced. If that is news, the
    /// client must [`Reconcile`] first.
    pub rolled_back: Stamp,
    /// The number of the session's latest change that the MDS has.
    pub kept: Stamp,
    pub pulse: Pulse,
}

/// Tells a restarted MDS what the session holds.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reclaim {
    pub holdings: Vec<Holding>,
    pub locks: Vec<Lock>,
    pub last: bool,
}

/// Tells an MDS that has lost changes what the client knew. The reply has the inodes that are the
/// worse for it, each with its [`Attr::lost`](crate::Attr::lost) unless it does not exist.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reconcile {
    /// Inodes that the client's own lost changes touched.
    pub changed: Vec<Ino>,
    /// Files in use, each with the version of its data that the client has seen.
    pub versions: Vec<(Ino, Stamp)>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Heartbeat {
    /// Recalled inodes that the client is getting on with. A list of [`MAX_BATCH`] stands for all.
    pub working: Vec<Ino>,
    /// What jobs have done since the last heartbeat, and how long ago that was.
    pub work: Vec<Work>,
    pub span: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Pulse {
    /// By the MDS's clock, which the times of files follow.
    pub time: Timestamp,
    pub epoch: Epoch,
    /// The client gives idle leases back until it has no more than this many.
    pub lease_budget: u64,
    /// Changes when a target joins or moves.
    pub targets_version: Stamp,
    /// Changes up to this number are on disk.
    pub durable: Stamp,
    /// Targets so nearly full that writes to them should not be buffered. Sorted.
    pub crowded: Vec<TargetId>,
    pub regime: Regime,
    /// This client's share of each job's cap.
    pub caps: Vec<(String, Cap)>,
}

/// Ends the session, with its leases and locks.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Detach;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lookup(pub Place);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Found {
    pub dir: Entry,
    pub child: Option<Entry>,
}

/// The reply is always exact: the MDS asks the writer or the objects if it must.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetAttr(pub Ino);

/// The next names after `after`, in order of their cookies, with their attributes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct List {
    pub dir: Ino,
    pub after: Cookie,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listing {
    pub dir: Entry,
    pub children: Vec<(Name, Entry)>,
    /// No name follows these.
    pub complete: bool,
}

/// As [`List`], for far less: it reads no child's inode, and grants no lease.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListNames(pub List);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NameList {
    pub names: Vec<(Name, Ino, Kind)>,
    /// No name follows these.
    pub complete: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct GetXattr {
    pub ino: Ino,
    pub name: ByteBuf,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ListXattrs(pub Ino);

/// The reply's payload is all the data that the MDS has of the file; the rest is zeros. It is
/// empty if the entry shows that the file has objects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReadInline(pub Ino);

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Change {
    pub tag: Tag,
    pub op: Op,
}

/// Answered once every change so far is on disk. For a file it follows the syncs of its objects,
/// so the reply knows of any loss that those have hidden.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sync {
    pub ino: Ino,
    /// The lengths at which objects were synced, and the version of the data before that.
    pub lengths: Vec<(StripeId, u64)>,
    pub version: Stamp,
    /// The size that those objects showed under Direct, where the MDS's own lags. Otherwise 0.
    pub size: u64,
}

impl Sync {
    /// A sync that follows no object's.
    pub fn of_names(ino: Ino) -> Self {
        Self { ino, lengths: Vec::new(), version: Stamp::default(), size: 0 }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Synced {
    pub entry: Entry,
    /// The inode has lost changes, and no `fsync` has failed for that yet.
    pub untold: bool,
    /// It may have lost changes, whoever was told, and has not been emptied or repaired since.
    pub suspect: bool,
}

/// An `fsync` has failed for the inode's losses up to this one.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LossTold(pub Ino, pub Stamp);

/// Asks for a lease on a file, and waits its turn.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acquire {
    pub ino: Ino,
    pub open: Use,
    /// What an `open` that waits for this lease is for, or `Closed`. It fails with `TextBusy` if
    /// one client would then run a file that another has open for writing.
    pub opening: Use,
    pub write: bool,
    /// Direct will not do.
    pub must_cache: bool,
    /// The client had stopped watching the file's [size](crate::size), and starts again.
    pub watch: bool,
}

/// With a lease that caches, the payload is as for [`ReadInline`], unless the grant is bare.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Acquired {
    pub entry: Entry,
    pub epoch: Epoch,
    pub audience: Audience,
    /// Another client has the file open for writing, so this lease is no leave to run it.
    pub other_writers: bool,
}

/// Gives leases back, in answer to recalls or not, and reports closes and reads.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Return {
    pub holdings: Vec<Holding>,
    pub atimes: Vec<(Ino, Timestamp)>,
}

/// A process is dying while its write under a Direct lease is still on its way, and no later call
/// may come before that write. The file's leases are recalled, and none is granted until the
/// caller's is back. Answered once the other holders have their recalls.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Abandon(pub Ino);

/// Takes or frees a lock. The reply's epoch fences whoever lost the lock by eviction.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct SetLock {
    pub lock: Lock,
    pub wait: Option<WaitId>,
}

/// Finds a lock that conflicts with this one. Its pid is 0 unless it is of the same session.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TestLock(pub Lock);

/// Makes the waiting [`SetLock`] fail with `Interrupted`, if it still waits.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CancelLock(pub WaitId);

/// A descriptor with this flock or OFD lock was closed. If it was the last, the kernel says so only after
/// `close` has returned, so for a moment others wait for the lock instead of failing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct LockClosing {
    pub ino: Ino,
    pub family: Family,
    pub owner: Owner,
}
