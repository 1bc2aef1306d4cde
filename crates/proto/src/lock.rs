//! `fcntl` and `flock` locks.

use serde::{Deserialize, Serialize};

use crate::Ino;

/// The most ranges that one session holds or waits for.
pub const MAX_RANGES: usize = 1 << 22;

/// The two families never conflict with each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Family {
    Fcntl,
    Flock,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mode {
    Shared,
    Exclusive,
}

/// The process or open file that owns a lock, within one session.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Owner(pub u64);

/// What kind of thing an owner is.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Scope {
    /// The owner of a POSIX lock.
    Process,
    /// The owner of a flock or an OFD lock. Many threads can act for it, so it is never deadlocked.
    OpenFile,
    /// The mount could not find out, so the owner may be either.
    #[default]
    Unknown,
}

/// Names a waiting request within its session, so that it can be cancelled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct WaitId(pub u64);

/// A lock on the bytes from `first` to `last`, both included.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Lock {
    pub ino: Ino,
    pub family: Family,
    pub owner: Owner,
    pub scope: Scope,
    pub pid: u32,
    pub first: u64,
    pub last: u64,
    /// `None` unlocks.
    pub mode: Option<Mode>,
}

/// The locks of one owner on one file, which never overlap.
#[derive(Clone, Debug, Default)]
pub struct Held(rangemap::RangeInclusiveMap<u64, Mode>);

impl Held {
    /// Applies `lock`, splitting and merging ranges as `fcntl` does.
    pub fn apply(&mut self, lock: &Lock) {
        match lock.mode {
            _ if lock.first > lock.last => {}
            Some(mode) => self.0.insert(lock.first..=lock.last, mode),
            None => self.0.remove(lock.first..=lock.last),
        }
    }

    /// The first of these locks that keeps another owner from `wanted`: its bytes and mode.
    pub fn conflict(&self, wanted: &Lock) -> Option<(u64, u64, Mode)> {
        let mode = wanted.mode.filter(|_| wanted.first <= wanted.last)?;
        self.0
            .overlapping(wanted.first..=wanted.last)
            .find(|(_, held)| **held == Mode::Exclusive || mode == Mode::Exclusive)
            .map(|(range, held)| (*range.start(), *range.end(), *held))
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, u64, Mode)> {
        self.0.iter().map(|(range, mode)| (*range.start(), *range.end(), *mode))
    }

    pub fn len(&self) -> usize {
        self.0.len()
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }
}
