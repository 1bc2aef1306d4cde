//! What `find`, `du` and `purge` ask of each inode. No I/O.

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::id_map::IdMaps;
use crate::{Attr, Kind, TargetId, Timestamp, glob};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Number {
    Size,
    Links,
    Inode,
    Uid,
    Gid,
    Project,
    /// These two are of the component that holds a file's last byte.
    StripeCount,
    StripeSize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Time {
    Access,
    Modify,
    Change,
    /// When it was last read, written or changed. Setting a time counts as a change, and the time
    /// that is set counts for nothing.
    Use,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Test {
    True,
    /// Both are true, and have an effect.
    Report,
    Prune,
    Name {
        pattern: ByteBuf,
        any_case: bool,
    },
    Path {
        pattern: ByteBuf,
        any_case: bool,
    },
    Kind(Vec<Kind>),
    Number {
        of: Number,
        least: u64,
        most: u64,
    },
    Time {
        of: Time,
        after: Timestamp,
        up_to: Timestamp,
    },
    /// The bits of `mask` in the mode are `bits`.
    Mode {
        mask: u16,
        bits: u16,
    },
    Empty,
    /// It may have objects on one of these.
    Target(Vec<TargetId>),
    Pool(String),
}

/// A test, and how many steps to pass over after it. So a program only goes forward, and ends.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Step {
    pub test: Test,
    pub skip_if_true: u16,
    pub skip_if_false: u16,
}

/// What to say of the inodes that are reported.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Detail {
    Paths,
    Facts,
    /// Facts of directories and of files with several names, and sums of the rest.
    Sums,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Search {
    /// What the top is called. Every path begins with it.
    pub top_path: ByteBuf,
    pub program: Vec<Step>,
    pub min_depth: u16,
    pub max_depth: u16,
    pub detail: Detail,
    /// Owners are tested and reported as the asker's user namespace shows them.
    pub ids: IdMaps,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Verdict {
    pub report: bool,
    pub prune: bool,
}

fn last_name(path: &[u8]) -> &[u8] {
    path.rsplit(|byte| *byte == b'/').find(|name| !name.is_empty()).unwrap_or(b"/")
}

impl Number {
    fn of(self, attr: &Attr, ids: &IdMaps) -> Option<u64> {
        let last = || {
            let layout = &attr.file()?.layout;
            layout.components().get(usize::from(layout.components_for(attr.size)) - 1)
        };
        Some(match self {
            Self::Size => attr.shown_size(),
            Self::Links => attr.nlink.into(),
            Self::Inode => attr.ino.0,
            Self::Uid => ids.users.shown(attr.uid).into(),
            Self::Gid => ids.groups.shown(attr.gid).into(),
            Self::Project => attr.project.into(),
            Self::StripeCount => last()?.targets.len() as u64,
            Self::StripeSize => last()?.stripe_bytes,
        })
    }
}

impl Time {
    pub fn of(self, attr: &Attr) -> Timestamp {
        match self {
            Self::Access => attr.atime,
            Self::Modify => attr.mtime,
            Self::Change => attr.ctime,
            Self::Use => attr.read.max(attr.ctime),
        }
    }
}

fn is_in_pool(attr: &Attr, name: &str) -> bool {
    let own = attr.file().into_iter().flat_map(|file| file.layout.components());
    let default = attr.dir().into_iter().flat_map(|dir| &dir.default_layout);
    let planned = default.flat_map(|plan| &plan.components).map(|part| &part.pool);
    own.map(|part| &part.pool).chain(planned).any(|pool| pool.as_deref() == Some(name))
}

impl Test {
    fn holds(&self, path: &[u8], kind: Kind, attr: Option<&Attr>, ids: &IdMaps) -> Option<bool> {
        Some(match self {
            Self::True | Self::Report | Self::Prune => true,
            Self::Name { pattern, any_case } => glob::matches(pattern, last_name(path), *any_case),
            Self::Path { pattern, any_case } => glob::matches(pattern, path, *any_case),
            Self::Kind(kinds) => kinds.contains(&kind),
            Self::Number { of, least, most } => {
                of.of(attr?, ids).is_some_and(|number| (*least..=*most).contains(&number))
            }
            Self::Time { of, after, up_to } => *after < of.of(attr?) && of.of(attr?) <= *up_to,
            Self::Mode { mask, bits } => attr?.mode & mask == *bits,
            Self::Empty => match attr?.dir() {
                Some(dir) => dir.entries == 0,
                None => kind == Kind::File && attr?.size == 0,
            },
            Self::Target(targets) => attr?.stripes().any(|stripe| targets.contains(&stripe.target)),
            Self::Pool(name) => is_in_pool(attr?, name),
        })
    }
}

impl Search {
    /// If not, any path will do for [`judge`](Self::judge).
    pub fn reads_paths(&self) -> bool {
        self.program.iter().any(|step| matches!(step.test, Test::Name { .. } | Test::Path { .. }))
    }

    pub fn tests_use(&self) -> bool {
        self.program.iter().any(|step| matches!(step.test, Test::Time { of: Time::Use, .. }))
    }

    /// `None` if that takes the attributes, and they were not given.
    pub fn judge(&self, path: &[u8], kind: Kind, attr: Option<&Attr>) -> Option<Verdict> {
        let (mut verdict, mut at) = (Verdict::default(), 0);
        while let Some(Step { test, skip_if_true, skip_if_false }) = self.program.get(at) {
            verdict.report |= matches!(test, Test::Report);
            verdict.prune |= matches!(test, Test::Prune);
            let skip =
                if test.holds(path, kind, attr, &self.ids)? { skip_if_true } else { skip_if_false };
            at += 1 + usize::from(*skip);
        }
        (attr.is_some() || !verdict.report || self.detail == Detail::Paths).then_some(verdict)
    }
}
