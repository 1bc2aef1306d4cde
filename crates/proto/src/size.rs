//! How a change of a file's size reaches the other nodes that have the file open.
//!
//! A kernel uses its own copy of a size without asking, so no lease can guard that copy. Instead
//! each client that has a file open *watches* it, and a writer tells the watchers before its call
//! returns.

use serde::{Deserialize, Serialize};

use crate::call::calls;
use crate::{Ino, Stamp};

calls! {
    150, Client: Announce => Audience;
    250, Admin: Resized => Interest;
}

/// What has happened to a file's size. Of two changes, the greater covers both.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum SizeChange {
    /// The file has reached this size.
    Grown(u64),
    /// The file has shrunk. A watcher asks what the size is now.
    Cut,
}

/// Answered once every other watcher of the file knows of the change.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Announce {
    pub ino: Ino,
    pub change: SizeChange,
}

/// Who a writer must tell of the sizes that it gives a file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Audience {
    /// No other client watches. The writer's lease is recalled before one starts to.
    #[default]
    Nobody,
    Watchers,
}

/// Passes an [`Announce`] on to a watcher, whose latest grant on the file is `grant`.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Resized {
    pub ino: Ino,
    pub change: SizeChange,
    pub grant: Stamp,
    pub openers: Openers,
}

/// How many clients have a file open.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Openers {
    #[default]
    Few,
    /// So many that a writer should wait only for those that need the size.
    Crowd,
}

/// Whether a watcher wants to hear of the next change too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Interest {
    Watching,
    /// It starts again with a lease that caches, or with [`Acquire::watch`](crate::mds::Acquire).
    Stopped,
}
