//! Checks the filesystem while it is in use, and repairs it if asked.
//!
//! Every change is one batch, so what disagrees in a snapshot of the store is truly wrong. The
//! objects are in no snapshot: what they say counts only if the inode has not changed meanwhile.
//! Requests are held up only while a clue is confirmed and repaired.

mod census;
mod objects;
mod paths;
mod repair;

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use parking_lot::Mutex;
use plait_host::Instant;
use plait_net::Connection;
use plait_proto::admin::{Finding, Fsck, FsckNews, Part, Problem, Progress, Remedy, Stage, Totals};
use plait_proto::quota::Usage;
use plait_proto::{Attr, FsError, FsResult, INLINE_BYTES, Ino, ObjectId, Stamp, TargetId};
use tokio::time::sleep;

use self::census::{Census, Link, mismatch};
use crate::admin::{Pager, Raw, read_aside};
use crate::records::{Dirent, Garbage, InlineData, Inode, Phase, Record, Suspect, Xattr, legible};
use crate::state::Mds;
use crate::store::{Store, StoreError};

const TICK: Duration = Duration::from_millis(100);
const MAX_PATIENCE: Duration = Duration::from_secs(3600);
/// Work done in one go, so that requests get their turn.
const ROUND: usize = 256;
/// Clues that are gathered before they are dealt with, which takes a scan of all names.
const MAX_CLUES: usize = 1 << 16;
/// With their longest paths, these fit one message.
const FINDINGS_PER_CALL: usize = 24;

/// What was wrong when it was looked at.
#[derive(Clone)]
struct Clue {
    ino: Option<Ino>,
    problem: Problem,
    /// Names that must still be as they were. The first is the one that it is about.
    links: Vec<Link>,
    /// The file as it was then, where its repair depends on that.
    seen: Option<Seen>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
struct Seen {
    version: Stamp,
    size: u64,
}

impl Seen {
    fn of(attr: &Attr) -> Option<Self> {
        attr.file().map(|file| Self { version: file.data_version, size: attr.size })
    }
}

/// What an object is called in the log, and in lost+found.
fn object_name(ObjectId { ino, generation, stripe }: ObjectId) -> String {
    format!("object-{ino}-{generation}-{}-{}", stripe.component, stripe.index)
}

fn is_settled(inode: &Inode) -> bool {
    inode.phase == Phase::Settled && !inode.must_cut
}

impl Clue {
    fn new(ino: impl Into<Option<Ino>>, problem: Problem) -> Self {
        Self { ino: ino.into(), problem, links: Vec::new(), seen: None }
    }

    fn message(&self) -> String {
        self.problem.describe(object_name).1
    }

    /// For a record that cannot be read, and is this part of this inode, if of any.
    fn damaged<R: Record>(owner: Option<(Ino, Part)>, raw: &Raw<R>) -> Self {
        let key = raw.key[..raw.key.len().min(64)].to_vec().into();
        match owner {
            Some((ino, part)) if raw.is_lost() => Self::new(ino, Problem::Lost(part)),
            _ => Self::new(owner.map(|(ino, _)| ino), Problem::DamagedRecord { key }),
        }
    }
}

struct Check<'a> {
    mds: &'a Mds,
    caller: &'a Connection,
    call: Fsck,
    snapshot: Arc<Store>,
    census: Arc<Census>,
    clues: Vec<Clue>,
    totals: Totals,
    /// Findings of lost data that have not been repaired.
    losses: u64,
    /// A file still has data past its size, which a later repair can take in.
    unextended: bool,
    /// Targets that have failed to answer, and are not asked again.
    unchecked: Mutex<BTreeSet<TargetId>>,
}

async fn tell(caller: &Connection, news: FsckNews) -> FsResult<()> {
    caller.call(&news).await.map_err(|_| FsError::Interrupted)
}

async fn progress(caller: &Connection, stage: Stage, done: u64, total: u64) -> FsResult<()> {
    tell(caller, FsckNews::Progress(Progress { stage, done, total })).await
}

impl Mds {
    pub(crate) async fn fsck(&self, caller: &Connection, mut call: Fsck) -> FsResult<Totals> {
        call.patience = call.patience.min(MAX_PATIENCE);
        let _turn = loop {
            match self.turns.check.try_lock() {
                Ok(turn) if !self.sessions.read().recovering() => break turn,
                _ => {}
            }
            progress(caller, Stage::Waiting, 0, 0).await?;
            sleep(TICK).await;
        };
        let down = self.await_calm(caller, call.patience).await?;
        let store = self.tables.store.clone();
        let unsound = read_aside(move || match store.scrub() {
            Err(error @ StoreError::Unsound { .. }) => Ok(Some(error.to_string())),
            scrubbed => scrubbed.map(|()| None),
        });
        let unsound = unsound.await?.map(|cause| Clue::new(None, Problem::UnsoundStore { cause }));
        let (snapshot, mut files) = self.tables.snapshot();
        let mut check = Check {
            mds: self,
            caller,
            call,
            snapshot,
            census: Arc::default(),
            clues: Vec::new(),
            totals: Totals::default(),
            losses: 0,
            unextended: false,
            unchecked: Mutex::new(down),
        };
        check.note(Vec::from_iter(unsound)).await?;
        let mut clues = check.names(files).await?;
        let losses = check.census.losses();
        if call.repair && !losses.is_empty() {
            check.note(losses).await?;
            check.conclude().await?;
            (check.snapshot, files) = self.tables.snapshot();
            clues = check.names(files).await?;
        }
        check.note(clues).await?;
        check.small_files().await?;
        check.decodable::<Xattr>(|(ino, _)| Some((ino, Part::Xattrs))).await?;
        check.decodable::<Garbage>(|_| None).await?;
        check.suspects().await?;
        check.files().await?;
        check.objects().await?;
        check.conclude().await?;
        let unchecked = Vec::from_iter(check.unchecked.into_inner());
        let standing = if unchecked.is_empty() { 0 } else { self.tables.damage()? };
        self.tables.set_damage(check.losses.max(standing))?;
        self.sync().await?;
        let skipped = check.totals.files_in_use > 0 || check.unextended;
        if call.repair && unchecked.is_empty() && !skipped {
            self.admit_mounts().await?;
        }
        Ok(Totals { unchecked, restored: self.tables.refuses_mounts()?, ..check.totals })
    }

    /// Gives targets time to come back, and closed files time to settle, so that they can be
    /// checked. Returns the targets that are still down.
    async fn await_calm(
        &self,
        caller: &Connection,
        patience: Duration,
    ) -> FsResult<BTreeSet<TargetId>> {
        let deadline = Instant::now() + patience;
        let mut unsettled = Vec::from_iter(self.tables.ledger.lock().unsettled.keys().copied());
        loop {
            let (down, settling) = {
                let mut state = self.state();
                let targets = self.targets.read().list(Instant::now()).into_iter();
                let down = BTreeSet::from_iter(targets.filter(|t| t.wire.is_none()).map(|t| t.id));
                let mut settling = false;
                for _ in 0..if down.is_empty() { ROUND } else { 0 } {
                    let Some(&ino) = unsettled.last() else { break };
                    state.shards.release();
                    let listed = self.tables.ledger.lock().unsettled.contains_key(&ino);
                    settling = listed && (state.is_busy(ino) || state.at_rest(ino).is_some());
                    if settling {
                        break;
                    }
                    unsettled.pop();
                }
                (down, settling)
            };
            if (down.is_empty() && unsettled.is_empty()) || Instant::now() >= deadline {
                return Ok(down);
            }
            progress(caller, Stage::Waiting, 0, 0).await?;
            if settling || !down.is_empty() {
                sleep(TICK).await;
            }
        }
    }
}

impl Check<'_> {
    /// Takes the census, and returns what it shows.
    async fn names(&mut self, recorded_files: u64) -> FsResult<Vec<Clue>> {
        let mut census = Census::default();
        let mut inodes = Pager::<Inode>::new(&self.snapshot);
        while inodes.has_more() {
            let page = inodes.page(census, |census, raw| {
                match raw.parse() {
                    Ok((ino, inode)) => census.add_inode(ino, &inode.attr),
                    Err(_) => {
                        let owner = raw.parse_key().map(|ino| (ino, Part::Inode));
                        census.add_damaged_inode(Clue::damaged(owner, &raw));
                    }
                }
                Ok(true)
            });
            census = page.await?;
            progress(self.caller, Stage::Inodes, inodes.seen, recorded_files).await?;
        }
        let mut names = Pager::<Dirent>::new(&self.snapshot);
        while names.has_more() {
            let page = names.page(census, |census, raw| {
                match raw.parse() {
                    Ok(((dir, cookie), Dirent { ino, .. })) => {
                        census.add_name(Link { dir, cookie, ino })
                    }
                    Err(_) => {
                        let owner = raw.parse_key().map(|(dir, _)| (dir, Part::Names));
                        census.add_damaged_name(Clue::damaged(owner, &raw));
                    }
                }
                Ok(true)
            });
            census = page.await?;
            progress(self.caller, Stage::Names, names.seen, 0).await?;
        }
        (self.totals.inodes, self.totals.names) = (inodes.seen, names.seen);
        let snapshot = self.snapshot.clone();
        let finish = move || {
            census.finish();
            let totals = snapshot.all::<Usage>().filter_map(|item| legible(item).transpose());
            let mut clues = census.miscounts(&totals.collect::<Result<_, _>>()?);
            clues.extend(census.clues());
            Ok((Arc::new(census), clues))
        };
        let clues;
        (self.census, clues) = read_aside(finish).await?;
        let count = mismatch(recorded_files, inodes.seen).map(Problem::FileCount);
        Ok(count.map(|problem| Clue::new(None, problem)).into_iter().chain(clues).collect())
    }

    async fn small_files(&mut self) -> FsResult<()> {
        let mut pager = Pager::<InlineData>::new(&self.snapshot);
        while pager.has_more() {
            let snapshot = self.snapshot.clone();
            let page = pager.page(Vec::new(), move |clues, raw| {
                let Ok((ino, whole)) = raw.parse() else {
                    clues.push(Clue::damaged(raw.parse_key().map(|ino| (ino, Part::Data)), &raw));
                    return Ok(true);
                };
                let Some(data) = legible(snapshot.patched(ino, whole, INLINE_BYTES))? else {
                    clues.push(Clue::new(ino, Problem::Lost(Part::Data)));
                    return Ok(true);
                };
                if let Some(inode) = legible(snapshot.read::<Inode>(&ino))? {
                    clues.extend(judge_inline(inode.as_ref(), &data).map(|p| Clue::new(ino, p)));
                }
                Ok(true)
            });
            self.note(page.await?).await?;
            progress(self.caller, Stage::SmallFiles, pager.seen, 0).await?;
        }
        Ok(())
    }

    /// For records that nothing else here reads.
    async fn decodable<R: Record + 'static>(
        &mut self,
        owner: fn(R::Key) -> Option<(Ino, Part)>,
    ) -> FsResult<()> {
        let mut pager = Pager::<R>::new(&self.snapshot);
        while pager.has_more() {
            let page = pager.page(Vec::new(), move |clues, raw| {
                if raw.parse().is_err() {
                    clues.push(Clue::damaged(raw.parse_key().and_then(owner), &raw));
                }
                Ok(true)
            });
            self.note(page.await?).await?;
        }
        Ok(())
    }

    async fn suspects(&mut self) -> FsResult<()> {
        let mut pager = Pager::<Suspect>::new(&self.snapshot);
        while pager.has_more() {
            let snapshot = self.snapshot.clone();
            let page = pager.page(Vec::new(), move |clues, raw| {
                let ino = raw.parse()?.0;
                let settled = legible(snapshot.read::<Inode>(&ino))?.flatten().filter(is_settled);
                let seen = settled.and_then(|inode| Seen::of(&inode.attr));
                clues.push(Clue { seen, ..Clue::new(ino, Problem::Suspect) });
                Ok(true)
            });
            self.note(page.await?).await?;
        }
        Ok(())
    }

    async fn note(&mut self, clues: Vec<Clue>) -> FsResult<()> {
        for clue in clues {
            self.clues.push(clue);
            if self.clues.len() >= MAX_CLUES {
                self.conclude().await?;
            }
        }
        Ok(())
    }

    /// Names, confirms, repairs and reports the clues so far.
    async fn conclude(&mut self) -> FsResult<()> {
        let clues = std::mem::take(&mut self.clues);
        let total = clues.len() as u64;
        let links = self.find_links(&clues).await?;
        let mut done = 0;
        for round in clues.chunks(FINDINGS_PER_CALL) {
            let paths = self.paths(round, &links).await?;
            for (clue, paths) in round.iter().zip(&paths).filter(|_| self.call.repair) {
                // Once it is repaired, no later check would say this again.
                let path = paths.first().map_or(&[][..], |path| path).escape_ascii();
                let ino = clue.ino.map(|ino| ino.0);
                tracing::warn!(ino, %path, "fsck is about to treat this: {}", clue.message());
            }
            let mut remedies = Vec::new();
            // Orphans wait for syncs, which they can share. The others depend on their order.
            let is_orphan = |clue: &Clue| matches!(clue.problem, Problem::OrphanObject { .. });
            for together in round.chunk_by(|a, b| is_orphan(a) && is_orphan(b)) {
                let treatments = Vec::from_iter(together.iter().map(|clue| self.treat(clue)));
                remedies.extend(join_all(treatments).await);
            }
            let mut findings = Vec::new();
            for ((clue, paths), remedy) in round.iter().zip(paths).zip(remedies) {
                let Some(remedy) = remedy else { continue };
                let finding =
                    Finding { ino: clue.ino, paths, problem: clue.problem.clone(), remedy };
                self.totals.findings += 1;
                if finding.remedy.is_repair() {
                    self.totals.repaired += 1;
                    let ino = clue.ino.map(|ino| ino.0);
                    tracing::warn!(ino, "fsck repaired this: {}", clue.message());
                } else {
                    self.totals.unmendable += u64::from(!clue.problem.is_mendable());
                    self.losses += u64::from(clue.problem.is_loss());
                }
                self.unextended |= matches!(finding.remedy, Remedy::InUse | Remedy::Failed(_))
                    && matches!(clue.problem, Problem::Size(_) | Problem::UnrecordedObject { .. });
                findings.push(finding);
            }
            if self.call.repair {
                self.mds.sync().await?;
            }
            tell(self.caller, FsckNews::Findings(findings)).await?;
            done += round.len() as u64;
            progress(self.caller, Stage::Findings, done, total).await?;
        }
        Ok(())
    }
}

/// What is wrong with the MDS having `data` for this inode.
fn judge_inline(inode: Option<&Inode>, data: &[u8]) -> Option<Problem> {
    let length = data.len() as u64;
    let small = inode.filter(|inode| inode.attr.file().is_some_and(|file| file.objects.is_none()));
    match small {
        Some(Inode { attr, .. }) => mismatch(attr.size, attr.size.max(length)).map(Problem::Size),
        None => (length > 0).then_some(Problem::StrayData { length }),
    }
}
