//! Going through a tree on the MDS, a page at a time, and purging what was found.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use crate::call::calls;
use crate::rights::Caller;
use crate::search::{Detail, Search};
use crate::{Attr, Cookie, FsError, FsResult, Ino, Kind};

calls! {
    610, Client: Walk => Walked;
    611, Admin: Purge => Vec<Fate>;
}

/// A directory with a longer path is reported as a failure, and not entered.
pub const MAX_PATH_BYTES: usize = 32 << 10;
/// The most files in one [`Purge`].
pub const MAX_PURGED: usize = 256;

/// The next inodes from `top` down, each directory before what is in it. The MDS keeps nothing
/// between pages, and each is of one moment.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Walk {
    pub top: Ino,
    pub search: Search,
    /// Whose permissions bind it, if anyone's.
    pub viewer: Option<Caller>,
    /// From the last page.
    pub trail: Option<Trail>,
}

/// The directories that a walk is in. It vouches for the way to them, so no user may make one.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Trail {
    pub levels: Vec<Level>,
    pub path: ByteBuf,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Level {
    pub dir: Ino,
    pub after: Cookie,
    /// How much of the trail's path names it.
    pub path_bytes: u32,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Walked {
    pub finds: Finds,
    /// `None` at the end.
    pub trail: Option<Trail>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Find {
    /// Means nothing for a sum.
    pub path: Vec<u8>,
    pub depth: u16,
    pub what: Finding,
}

/// Finds in order. Each path is given by what it adds to the one before, and has no memory of its
/// own: copying and allocating paths would cost more than finding them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finds {
    /// For each, [`Finds::HEAD_BYTES`] and then the end of its path. The head has little-endian
    /// numbers: the bytes shared (4), the bytes that follow (4), the depth (2), and 1 if it has one
    /// of `findings` (1).
    packed: ByteBuf,
    /// All but [`Finding::Path`], with their depths.
    findings: Vec<(u16, Finding)>,
}

impl Finds {
    pub const HEAD_BYTES: usize = 11;

    /// The first `shared` bytes of `path` are those of the last one.
    pub fn push(&mut self, (path, shared): (&[u8], usize), depth: u16, what: Finding) {
        let (tail, has_finding) = (&path[shared..], !matches!(what, Finding::Path));
        let [shared, length] = [shared, tail.len()].map(|bytes| (bytes as u32).to_le_bytes());
        for part in [&shared[..], &length, &depth.to_le_bytes(), &[has_finding.into()], tail] {
            self.packed.extend_from_slice(part);
        }
        self.findings.extend(has_finding.then_some((depth, what)));
    }

    /// The last find, if it is a sum at that depth. A walk that gives sums gives no bare paths.
    pub fn last_sum(&mut self, at: u16) -> Option<&mut Sum> {
        match self.findings.last_mut()? {
            (depth, Finding::Sum(sum)) if *depth == at => Some(sum),
            _ => None,
        }
    }

    pub fn are_sure(&self) -> bool {
        !self.findings.iter().any(|(_, what)| matches!(what, Finding::Unsure(_)))
    }

    /// Calls `visit` with the path, depth and finding of each.
    pub fn for_each(self, mut visit: impl FnMut(&[u8], u16, Finding)) -> FsResult<()> {
        let (mut path, mut rest) = (Vec::new(), &self.packed[..]);
        let mut findings = self.findings.into_iter().map(|(_, what)| what);
        while let Some((head, after)) = rest.split_first_chunk::<{ Self::HEAD_BYTES }>() {
            let [shared, length] =
                [0, 1].map(|n| u32::from_le_bytes(head.as_chunks().0[n]) as usize);
            let fits = shared <= path.len() && shared + length <= 4 * MAX_PATH_BYTES;
            let (tail, after) =
                after.split_at_checked(length).filter(|_| fits).ok_or(FsError::BadMessage)?;
            let what = if head[10] == 0 { Some(Finding::Path) } else { findings.next() };
            path.truncate(shared);
            path.extend_from_slice(tail);
            visit(&path, u16::from_le_bytes([head[8], head[9]]), what.ok_or(FsError::BadMessage)?);
            rest = after;
        }
        if rest.is_empty() { Ok(()) } else { Err(FsError::BadMessage) }
    }

    pub fn into_vec(self) -> FsResult<Vec<Find>> {
        let mut finds = Vec::new();
        self.for_each(|path, depth, what| finds.push(Find { path: path.into(), depth, what }))?;
        Ok(finds)
    }
}

impl FromIterator<Find> for Finds {
    fn from_iter<I: IntoIterator<Item = Find>>(all: I) -> Self {
        let (mut finds, mut last) = (Self::default(), Vec::new());
        for Find { path, depth, what } in all {
            let shared = shared_bytes(&path, &last);
            finds.push((&path, shared), depth, what);
            last = path;
        }
        finds
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Finding {
    Path,
    Facts(Facts),
    /// Of neighbours in one directory.
    Sum(Sum),
    /// The file is being written, so the asker must get its size and times, and judge it.
    Unsure(Ino),
    Failed(FsError),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Facts {
    pub ino: Ino,
    pub kind: Kind,
    pub links: u32,
    pub uid: u32,
    pub project: u32,
    pub sum: Sum,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Sum {
    pub files: u64,
    pub size: u64,
    /// The space taken.
    pub bytes: u64,
}

impl std::ops::AddAssign for Sum {
    fn add_assign(&mut self, other: Self) {
        self.files = self.files.saturating_add(other.files);
        self.size = self.size.saturating_add(other.size);
        self.bytes = self.bytes.saturating_add(other.bytes);
    }
}

impl Finding {
    pub fn of(attr: &Attr, search: &Search) -> Self {
        let sum = Sum { files: 1, size: attr.shown_size(), bytes: attr.bytes() };
        let Attr { ino, nlink: links, project, .. } = *attr;
        let uid = search.ids.users.shown(attr.uid);
        match search.detail {
            Detail::Paths => Self::Path,
            Detail::Sums if links <= 1 && attr.dir().is_none() => Self::Sum(sum),
            _ => Self::Facts(Facts { ino, kind: attr.kind(), links, uid, project, sum }),
        }
    }
}

/// Removes those of the files that nobody has open or has used for `age`. Needs the admin key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Purge {
    pub top: Ino,
    pub age: Duration,
    pub files: Vec<OldFile>,
}

/// A file to purge, with its path from the top, which must still lead to it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct OldFile {
    pub ino: Ino,
    /// The path is this many bytes of the previous file's, and then `tail`.
    pub shared: u32,
    pub tail: ByteBuf,
}

/// How many bytes two paths have in common at their start.
pub fn shared_bytes(one: &[u8], other: &[u8]) -> usize {
    one.iter().zip(other).take_while(|(a, b)| a == b).count()
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Fate {
    Removed,
    Open,
    Fresh,
    /// The path leads elsewhere, or nowhere.
    Gone,
    Failed(FsError),
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_come_back_as_they_went_in_or_not_at_all() {
        let all =
            [("/a/bc", Finding::Path), ("/a/bd/e", Finding::Unsure(Ino(7))), ("/a", Finding::Path)];
        let all =
            all.map(|(path, what)| Find { path: path.into(), depth: path.len() as u16, what });
        let finds = Finds::from_iter(all.clone());
        assert_eq!(finds.clone().into_vec().unwrap(), all);
        // The first head's bytes shared, its length, and its claim to a finding.
        for at in [0, 7, 10] {
            let mut damaged = finds.clone();
            damaged.packed[at] ^= 0x80;
            assert_eq!(damaged.into_vec(), Err(FsError::BadMessage));
        }
        let cut = Finds { packed: finds.packed[..finds.packed.len() - 1].to_vec().into(), ..finds };
        assert_eq!(cut.into_vec(), Err(FsError::BadMessage));
    }
}
