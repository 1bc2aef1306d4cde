//! Decides what a walk says of each name, and reads inodes for that as cheaply as the store allows.

use std::time::Instant;

use plait_proto::acl::{EXECUTE, READ};
use plait_proto::rights::Caller;
use plait_proto::search::{Search, Time};
use plait_proto::walk::{Finding, Level, MAX_PATH_BYTES};
use plait_proto::{Attr, FsError, Ino, Kind};

use super::PAGE_TIME;
use super::scout::{Place, Run, append};
use crate::purge::last_use;
use crate::records::{self, Inode, Phase, legible};
use crate::store::{Store, StoreResult};

/// Fewer inodes than this are cheaper to look up than to scan.
const FEW: usize = 8;
/// So are those that lie further apart than this on average.
const DENSE: u64 = 4;
const UNREADABLE: Finding = Finding::Failed(FsError::Corrupt);

pub(super) struct Judge<'a> {
    pub store: &'a Store,
    pub search: &'a Search,
    pub viewer: Option<&'a Caller>,
}

/// The outcome for something that may be a directory.
#[derive(Default)]
pub(super) struct Visit {
    pub finding: Option<Finding>,
    /// Why what is in it is left out.
    pub failure: Option<FsError>,
    pub enters: Option<Ino>,
}

pub(super) struct Judged {
    pub run: Run,
    /// For its files in order, as far as there was time.
    pub findings: Vec<Option<Finding>>,
    /// Nothing may follow it on the page.
    pub is_cut: bool,
}

/// What to report of something, and whether to pass over what is in it.
type Ruling = (Option<Finding>, bool);

impl Judge<'_> {
    /// `None` if that takes the attributes, and they were not given.
    fn rule(&self, path: &[u8], depth: usize, kind: Kind, attr: Option<&Attr>) -> Option<Ruling> {
        if depth < self.search.min_depth.into() {
            return Some((None, false));
        }
        let verdict = self.search.judge(path, kind, attr)?;
        let finding = || attr.map_or(Finding::Path, |attr| Finding::of(attr, self.search));
        Some((verdict.report.then(finding), verdict.prune))
    }

    /// A misdated file as a purge sees it, if that is what the search is for.
    fn redated(&self, attr: &Attr) -> Option<Attr> {
        let now = self.search.tests_use().then(plait_host::wall_clock)?.into();
        let used =
            last_use(self.store, attr, now).ok()?.filter(|used| *used != Time::Use.of(attr))?;
        Some(Attr { ctime: used, read: used, ..attr.clone() })
    }

    fn rule_inode(&self, path: &[u8], depth: usize, Inode { attr, phase, .. }: &Inode) -> Ruling {
        let redated = self.redated(attr);
        let known = Some(redated.as_ref().unwrap_or(attr)).filter(|_| *phase != Phase::Writing);
        self.rule(path, depth, attr.kind(), known)
            .unwrap_or((Some(Finding::Unsure(attr.ino)), true))
    }

    /// `None` for one that is missing or damaged.
    pub(super) fn inode(&self, ino: Ino) -> StoreResult<Option<Inode>> {
        Ok(legible(self.store.read(&ino))?.flatten())
    }

    fn is_open(&self, attr: &Attr) -> bool {
        self.viewer.is_none_or(|viewer| viewer.check_access(attr, READ | EXECUTE).is_ok())
    }

    /// The outermost of the levels that has been closed to the viewer since it was entered.
    pub(super) fn first_closed(&self, levels: &[Level]) -> StoreResult<Option<usize>> {
        for (at, level) in levels.iter().enumerate().filter(|_| self.viewer.is_some()) {
            if self.inode(level.dir)?.is_some_and(|inode| !self.is_open(&inode.attr)) {
                return Ok(Some(at));
            }
        }
        Ok(None)
    }

    pub(super) fn visit(&self, Place { levels, path }: &Place, inode: Option<&Inode>) -> Visit {
        let Some(inode @ Inode { attr, .. }) = inode else {
            return Visit { finding: Some(UNREADABLE), ..Visit::default() };
        };
        let (finding, prune) = self.rule_inode(path, levels.len(), inode);
        let mut visit = Visit { finding, ..Visit::default() };
        let Some(dir) = attr.dir() else { return visit };
        match path.len() {
            _ if prune || levels.len() >= self.search.max_depth.into() => {}
            _ if !self.is_open(attr) => visit.failure = Some(FsError::AccessDenied),
            // An emptied directory is full of tombstones, which a scan would step over.
            _ if dir.entries == 0 => {}
            MAX_PATH_BYTES.. => visit.failure = Some(FsError::NameTooLong),
            _ => visit.enters = Some(attr.ino),
        }
        visit
    }

    /// Patterns can be slow, so this stops at `limit`, but not before the first file.
    pub(super) fn files(&self, runs: Vec<Run>, limit: Instant) -> StoreResult<Vec<Judged>> {
        let mut batch = Vec::<Judged>::with_capacity(runs.len());
        for run in runs {
            if let Some(last) = batch.last_mut().filter(|_| Instant::now() > limit) {
                last.is_cut = true;
                break;
            }
            let findings = self.findings(&run, limit)?;
            batch.push(Judged { is_cut: findings.len() < run.files.len(), run, findings });
        }
        Ok(batch)
    }

    fn findings(&self, run: &Run, limit: Instant) -> StoreResult<Vec<Option<Finding>>> {
        let (reads_paths, mut path) = (self.search.reads_paths(), run.dir.clone());
        // False if there is no time for that file.
        let turn_to = |at: usize, path: &mut Vec<u8>, limit| {
            if reads_paths {
                path.truncate(run.dir.len());
                append(path, run.name(&run.files[at]));
            }
            !reads_paths || at == 0 || Instant::now() <= limit
        };
        let (mut findings, mut wanted) = (Vec::with_capacity(run.files.len()), Vec::new());
        for (at, child) in run.files.iter().enumerate() {
            if !turn_to(at, &mut path, limit) {
                break;
            }
            let ruling = self.rule(&path, run.depth, child.kind, None);
            wanted.extend(ruling.is_none().then_some((child.ino, at)));
            findings.push(ruling.map_or(Some(UNREADABLE), |ruling| ruling.0));
        }
        wanted.sort_unstable();
        let mut later = Vec::new();
        self.each_inode(&wanted, |at, inode| match reads_paths {
            true => later.push((at, inode)),
            false => findings[at] = self.rule_inode(&path, run.depth, &inode).0,
        })?;
        // In the order of the names, and with time of their own: only a beginning can be kept.
        later.sort_unstable_by_key(|(at, _)| *at);
        let limit = limit.max(Instant::now() + PAGE_TIME);
        for (at, inode) in later {
            if !turn_to(at, &mut path, limit) {
                findings.truncate(at);
                break;
            }
            findings[at] = self.rule_inode(&path, run.depth, &inode).0;
        }
        Ok(findings)
    }

    /// Visits those of `wanted`, which is sorted, that can be read.
    fn each_inode(
        &self,
        wanted: &[(Ino, usize)],
        mut visit: impl FnMut(usize, Inode),
    ) -> StoreResult<()> {
        for near in wanted.chunk_by(|a, b| b.0.0 - a.0.0 <= 4 * DENSE) {
            let (first, last) = (near[0].0, near[near.len() - 1].0);
            if near.len() < FEW || last.0 - first.0 > DENSE * near.len() as u64 {
                for &(ino, at) in near {
                    self.inode(ino)?.into_iter().for_each(|inode| visit(at, inode));
                }
                continue;
            }
            let mut near = near.iter().peekable();
            for item in self.store.undecoded::<Inode, _, _>(&(), &first) {
                let (key, value) = item?;
                let Some(ino) = legible(records::decode_key::<Inode>(&key))? else { continue };
                while near.next_if(|(other, _)| *other < ino).is_some() {}
                while let Some(&(_, at)) = near.next_if(|(other, _)| *other == ino) {
                    legible(records::decode::<Inode>(&key, &value))?
                        .into_iter()
                        .for_each(|inode| visit(at, inode));
                }
                if ino >= last {
                    break;
                }
            }
        }
        Ok(())
    }
}
