//! Leases: what a client may assume of an inode without asking.

use serde::{Deserialize, Serialize};

use crate::{Attr, Ino, Stamp};

/// Different kinds conflict, and so do two `Exclusive`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Lease {
    /// Cache attributes, data, and a directory's names and their absence.
    Read,
    /// Also buffer writes, and own the size and mtime.
    Exclusive,
    /// Read and write the servers, caching no data, size or times.
    Direct,
}

impl Lease {
    pub fn caches(self) -> bool {
        self != Self::Direct
    }

    pub fn writes(self) -> bool {
        self != Self::Read
    }
}

/// How a client has a file open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Use {
    #[default]
    Closed,
    Reading,
    /// As a program, which no other client may open for writing meanwhile.
    Running,
    Writing,
}

/// An inode at one moment, and perhaps a lease that starts then.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Entry {
    pub attr: Attr,
    /// Orders this among the replies and recalls that a client gets, and names the grant.
    pub stamp: Stamp,
    pub grant: Option<Lease>,
    /// False if a writer may have moved the size and times on.
    pub exact: bool,
}

/// What a client still has of the grant `stamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Holding {
    pub ino: Ino,
    pub stamp: Stamp,
    pub lease: Option<Lease>,
    /// Keeps an unlinked file alive, with or without a lease.
    pub open: Use,
    /// A flush failed, so the MDS must ask the objects what landed.
    pub lost_writes: bool,
    /// As after an [`Abandon`](crate::mds::Abandon). Only a restarted MDS is told so here.
    pub abandoned_writes: bool,
}
