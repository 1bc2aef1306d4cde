//! All that the users did and saw, and all that befell the cluster, for the checks to judge.

use std::ops::Range;

use plait_proto::FsError;

use crate::checks::names::NameCall;
use crate::checks::rights::RightsCall;
use crate::world::Tick;

/// Files are written in whole cells. A cell is a sector, so no crash tears one.
pub(crate) const CELL_BYTES: u64 = 1024;

/// One run of a client, from its start to its crash.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct MountId(pub usize);

/// An index into [`History::descriptors`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Fd(pub usize);

/// An index into [`History::files`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId(pub usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Mishap {
    /// Its unsynced changes may be gone.
    MdsLoss,
    OssLoss,
    FailedWrite,
    Evicted(MountId),
    Died(MountId),
}

#[derive(Default)]
pub(crate) struct History {
    pub mishaps: Vec<(Tick, Mishap)>,
    pub files: Vec<FileHistory>,
    pub descriptors: Vec<Descriptor>,
    pub names: Vec<NameCall>,
    pub rights: Vec<RightsCall>,
    pub errors: Vec<Refusal>,
}

pub(crate) struct FileHistory {
    pub name: String,
    /// Set once its maker has it.
    pub made: bool,
    pub calls: Vec<DataCall>,
}

#[derive(Debug)]
pub(crate) struct Descriptor {
    pub mount: MountId,
    /// When it got the lock on the whole file.
    pub locked: Option<Tick>,
}

#[derive(Debug)]
pub(crate) struct DataCall {
    pub fd: Fd,
    pub span: Range<Tick>,
    pub succeeded: bool,
    pub what: Data,
}

/// A cell is all zeros, or says which write filled it and which of that write's cells it is.
pub(crate) type Cell = Option<(Tick, u64)>;

/// Offsets and sizes are in cells. A write is known by the tick at which it started.
#[derive(Debug)]
pub(crate) enum Data {
    /// An append has no place until it has succeeded.
    Write {
        at: Option<u64>,
        cells: u64,
        append: bool,
        uncached: bool,
    },
    Truncate(u64),
    Punch(Range<u64>),
    Read {
        at: u64,
        asked: u64,
        found: Vec<Cell>,
    },
    Stat(u64),
    Close,
    Fsync,
}

/// A call that failed in a way that a local disk never would.
#[derive(Debug)]
pub(crate) struct Refusal {
    pub mount: MountId,
    /// From the opening of its descriptor, if it had one.
    pub span: Range<Tick>,
    pub error: FsError,
}

impl History {
    pub(crate) fn has(&self, mishap: Mishap) -> bool {
        self.times(mishap).next().is_some()
    }

    pub(crate) fn times(&self, mishap: Mishap) -> impl Iterator<Item = Tick> {
        self.mishaps.iter().filter(move |(_, other)| *other == mishap).map(|(tick, _)| *tick)
    }

    /// The first loss of unsynced changes on any server after `tick`.
    pub(crate) fn loss_after(&self, tick: Tick) -> Option<Tick> {
        let losses = self.times(Mishap::MdsLoss).chain(self.times(Mishap::OssLoss));
        losses.filter(|loss| *loss > tick).min()
    }

    /// From `now` on, nothing that a dead mount had begun can take effect.
    pub(crate) fn bury(&mut self, mount: MountId, now: Tick) {
        for call in self.files.iter_mut().flat_map(|file| &mut file.calls) {
            if self.descriptors[call.fd.0].mount == mount {
                call.span.end = call.span.end.min(now);
            }
        }
    }

    pub(crate) fn add_file(&mut self, name: Option<&str>) -> FileId {
        let id = FileId(self.files.len());
        let name = name.map_or_else(|| format!("file{}", id.0), str::to_owned);
        self.files.push(FileHistory { name, made: false, calls: Vec::new() });
        id
    }
}
