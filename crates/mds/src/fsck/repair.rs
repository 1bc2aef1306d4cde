//! Confirms a clue against the state as it is now, and repairs it. No repair destroys data.

use std::sync::Arc;

use plait_proto::admin::{Mismatch, MoveObject, Part, Problem, Remedy};
use plait_proto::change::Place;
use plait_proto::quota::Usage;
use plait_proto::{
    Body, Component, DEFAULT_STRIPE_BYTES, DirBody, EOF, FileBody, FsError, FsResult, Generation,
    INLINE_BYTES, Ino, Layout, LayoutPlan, Lease, Name, ObjectId, Objects, TargetId, Timestamp,
};

use super::{Check, Clue, Seen, is_settled, judge_inline, object_name};
use crate::damage::{LOST_NAMES, Named};
use crate::namespace::{count_entry, new_inode};
use crate::records::{Dirent, InlineData, Inode, Phase, Suspicion};
use crate::request::{Context, Step};
use crate::tables::Txn;

const LOST_AND_FOUND: &str = "lost+found";
/// Names tried for one thing, before its repair fails.
const MAX_NAMESAKES: u32 = 100;

/// A count that was wrong at the snapshot has moved with the truth since, so it is as far off.
/// If it stuck at zero on the way this overshoots, which frees nothing, and the next check sees.
fn corrected(now: u64, Mismatch { recorded, found }: Mismatch) -> u64 {
    now.saturating_add(found).saturating_sub(recorded)
}

/// `base`, `base.1` and so on.
fn namesakes(base: &str) -> impl Iterator<Item = FsResult<Name>> {
    let names = (1..MAX_NAMESAKES).map(move |n| format!("{base}.{n}"));
    std::iter::once(base.to_owned()).chain(names).map(|name| Name::new(name.into_bytes()))
}

/// A file in lost+found that awaits an orphan.
struct Room {
    object: ObjectId,
    place: Place,
    path: Vec<u8>,
    seen: Option<Seen>,
}

impl Check<'_> {
    /// `None` if it is no longer so.
    pub(super) async fn treat(&self, clue: &Clue) -> Option<Remedy> {
        let repair = self.call.repair;
        let treated = match clue.problem {
            Problem::OrphanObject { target, object, .. } if repair => {
                self.adopt(target, object).await.map(Some)
            }
            _ => self.mds.run_own(|cx| cx.treat(clue, repair)).await,
        };
        treated.unwrap_or_else(|error| {
            Some(if repair { Remedy::Failed(error) } else { Remedy::Reported })
        })
    }

    /// Makes a file of an orphan. The file comes first, as one that is being written: whenever
    /// this is cut off, the object has either its old id or a file that will measure it.
    async fn adopt(&self, target: TargetId, from: ObjectId) -> FsResult<Remedy> {
        if self.unchecked.lock().contains(&target) {
            return Err(FsError::UnknownTarget(target));
        }
        let room = self.mds.run_own(|cx| cx.make_room_for(target, from)).await?;
        let (to, path) = (room.object, room.path.escape_ascii().to_string());
        tracing::warn!(%target, %path, "fsck is about to rename {} to {}", object_name(from), object_name(to));
        let moved = async {
            self.mds.sync().await?;
            let moved = self.request(target, |pass| MoveObject { pass, target, from, to }).await;
            moved.ok_or(FsError::UnknownTarget(target))
        };
        let moved = moved.await;
        self.mds.state().shards.of(to.ino).busy.remove(&to.ino);
        self.mds.freed.notify_waiters();
        if let Err(refusal) = moved? {
            self.mds.run_own(|cx| cx.give_up(&room)).await?;
            return Err(refusal);
        }
        Ok(Remedy::Adopted(room.path.into(), to))
    }
}

impl Context<'_> {
    fn treat(&mut self, clue: &Clue, repair: bool) -> Step<Option<Remedy>> {
        if let (Problem::Lost(part), Some(ino), true) = (&clue.problem, clue.ino, repair) {
            return self.give_up_part(ino, *part);
        }
        let inode = match clue.ino {
            Some(ino)
                if !matches!(clue.problem, Problem::DamagedRecord { .. } | Problem::Lost(_)) =>
            {
                self.tables.read::<Inode>(&ino)?
            }
            _ => None,
        };
        if !self.confirm(clue, inode.as_ref())? {
            return Ok(None);
        }
        Ok(Some(match clue.problem {
            _ if !repair => Remedy::Reported,
            _ if !clue.problem.is_mendable() => Remedy::Unmendable,
            // It may lie past where a user has cut the file.
            Problem::UnrecordedObject { .. }
                if clue
                    .seen
                    .map_or(Ok(false), |seen| self.tables.is_since_restore(seen.version))? =>
            {
                Remedy::Unmendable
            }
            _ if inode.as_ref().is_some_and(|inode| self.must_wait(clue, inode)) => Remedy::InUse,
            _ => self.repair(clue, inode)?,
        }))
    }

    /// Deletes the record that stands for a lost part, unless a file would then read wrongly.
    fn give_up_part(&mut self, ino: Ino, part: Part) -> Step<Option<Remedy>> {
        let (tables, mut txn) = (self.tables, Txn::default());
        match (part, self.inode(ino)) {
            (Part::Names, _) => txn.delete::<Dirent>(&(ino, LOST_NAMES)),
            (Part::Inode, _) if !tables.alarm.check(tables.store.is_lost::<Inode>(&ino))? => {
                return Ok(None);
            }
            // The cache has kept it.
            (Part::Inode, Ok(inode)) => txn.update(inode),
            (Part::Inode, _) => {
                txn.delete_inode(ino);
                // Whom it was charged to is unknown. The totals are counted again afterwards.
                return Ok(tables.commit(txn).map(|()| Some(Remedy::Repaired))?);
            }
            (Part::Data, Err(FsError::Stale)) => {
                tables.set_inline(&mut txn, ino, INLINE_BYTES, Vec::new())?;
            }
            (Part::Xattrs, Err(FsError::Stale)) => tables.delete_xattrs(&mut txn, ino)?,
            (Part::Data | Part::Xattrs, _) => return Ok(Some(Remedy::Unmendable)),
        }
        self.commit(txn)?;
        Ok(Some(Remedy::Repaired))
    }

    /// Whether a change to the inode could have to wait for a writer or an object server.
    fn is_taken(&mut self, inode: &Inode) -> bool {
        let attr = &inode.attr;
        self.lease_kind(attr.ino).is_some_and(Lease::writes)
            || self.is_busy(attr.ino)
            || inode.must_cut
            || attr.stripes().any(|stripe| !self.mds.targets.read().is_up(stripe.target, self.now))
    }

    /// Whether the repair is for a later check.
    fn must_wait(&mut self, clue: &Clue, inode: &Inode) -> bool {
        let attr = &inode.attr;
        self.is_taken(inode)
            || match clue.problem {
                // Only a file that has stayed settled has had its objects checked in full.
                Problem::Suspect if attr.objects().is_some() => {
                    !is_settled(inode) || clue.seen != Seen::of(attr)
                }
                Problem::UnrecordedObject { .. } => clue.seen.is_some_and(|s| attr.size < s.size),
                _ => false,
            }
    }

    fn confirm(&self, clue: &Clue, inode: Option<&Inode>) -> FsResult<bool> {
        for link in &clue.links {
            let now = self.tables.read::<Dirent>(&(link.dir, link.cookie))?;
            if now.is_none_or(|now| now.ino != link.ino) {
                return Ok(false);
            }
        }
        let inline = || FsResult::Ok(judge_inline(inode, &self.stored_data(clue)?));
        Ok(match (&clue.problem, inode) {
            (
                Problem::OrphanObject { .. }
                | Problem::UnreadableObject { .. }
                | Problem::StrayFiles { .. }
                | Problem::DamagedRecord { .. }
                | Problem::Lost(_)
                | Problem::UnsoundStore { .. }
                | Problem::FileCount(_)
                | Problem::Usage { .. }
                | Problem::ExtraName,
                _,
            ) => true,
            (Problem::DanglingName | Problem::MissingDirectory { .. }, _) => inode.is_none(),
            (Problem::StrayData { .. }, _) => inline()?.as_ref() == Some(&clue.problem),
            (_, None) => false,
            (Problem::LinkCount(count), Some(Inode { attr, .. })) => {
                let removed = attr.nlink == 0 && count.recorded > 0 && attr.dir().is_some();
                !removed && corrected(attr.nlink.into(), *count) > 0
            }
            (_, Some(inode)) if inode.attr.nlink == 0 => false,
            (Problem::EntryCount(_) | Problem::Parent(_) | Problem::Loop, _) => true,
            (Problem::Nameless { links }, Some(Inode { attr, .. })) => {
                attr.dir().is_some() || attr.nlink == *links
            }
            (Problem::Suspect, Some(inode)) => inode.suspicion != Suspicion::None,
            (Problem::Size(size), Some(Inode { attr, .. })) => match attr.objects() {
                Some(_) => attr.size < size.found,
                None => matches!(inline()?, Some(Problem::Size(_))),
            },
            (
                Problem::MissingObject { object, .. }
                | Problem::ShortObject { object, .. }
                | Problem::UnrecordedObject { object, .. },
                Some(inode),
            ) => {
                inode.attr.objects().is_some_and(|objects| objects.generation == object.generation)
            }
        })
    }

    /// What the MDS has under the inode's number, whatever the inode says.
    fn stored_data(&self, clue: &Clue) -> FsResult<Vec<u8>> {
        let ino = clue.ino.ok_or(FsError::Invalid)?;
        self.tables.stored_data(ino, INLINE_BYTES)
    }

    fn repair(&mut self, clue: &Clue, inode: Option<Inode>) -> Step<Remedy> {
        let mut txn = Txn::default();
        let mut remedy = Remedy::Repaired;
        match (&clue.problem, clue.ino, inode) {
            (Problem::FileCount(count), ..) => {
                self.tables.recount_files(|files| corrected(files, *count))?;
            }
            (Problem::Usage { owner, bytes, files }, ..) => {
                self.tables.recount_usage(*owner, |now| Usage {
                    bytes: corrected(now.bytes, *bytes),
                    files: corrected(now.files, *files),
                })?;
            }
            (Problem::MissingDirectory { entries, links }, Some(ino), _) => {
                let parent = clue.links.first().map_or(Ino::ROOT, |link| link.dir);
                let mut dir = self.new_directory(ino, parent, *entries);
                dir.attr.nlink = *links;
                // Whatever the inode was, its names now stand for a directory.
                self.admit_change(clue.links.iter().map(|link| link.dir))?;
                for key in clue.links.iter().map(|link| (link.dir, link.cookie)) {
                    if let Some(name) = self.tables.read::<Dirent>(&key)?.filter(|n| n.ino == ino) {
                        txn.put(&key, &Dirent { kind: dir.attr.kind(), ..name });
                    }
                }
                txn.add(dir);
            }
            (Problem::DanglingName | Problem::ExtraName, ..) => {
                let dir = self.drop_name(&mut txn, clue, 0)?;
                self.admit_change([dir])?;
            }
            (Problem::StrayData { length }, Some(ino), _) => {
                let layout = self.mds.targets.read().placement.place(&LayoutPlan::default())?;
                let mut file = self.new_file(layout)?;
                file.attr.size = *length;
                txn.put(&file.attr.ino, &InlineData(self.stored_data(clue)?));
                self.tables.set_inline(&mut txn, ino, INLINE_BYTES, Vec::new())?;
                let (_, path) = self.save(&mut txn, &format!("data-{ino}"), &mut file, &[])?;
                remedy = Remedy::Saved(path.into());
                txn.add(file);
            }
            (Problem::Nameless { .. } | Problem::Loop, Some(ino), Some(mut inode)) => {
                let mut changed = vec![ino];
                if clue.problem == Problem::Loop {
                    changed.push(self.drop_name(&mut txn, clue, 1)?);
                    // It may have been its own parent.
                    inode = txn.updated(ino).unwrap_or(inode);
                }
                if inode.attr.dir().is_none() {
                    inode.attr.nlink = 1;
                }
                let (_, path) =
                    self.save(&mut txn, &format!("inode-{ino}"), &mut inode, &changed)?;
                remedy = Remedy::Saved(path.into());
                txn.update(inode);
            }
            (Problem::Suspect, _, Some(inode)) => {
                txn.update(Inode { suspicion: Suspicion::None, ..inode })
            }
            (_, Some(ino), Some(mut inode)) => {
                self.admit_change([ino])?;
                self.correct(clue, &mut inode)?;
                txn.update(inode);
            }
            _ => return Err(FsError::Invalid.into()),
        }
        self.commit(txn)?;
        Ok(remedy)
    }

    /// The repairs that change one inode and nothing else.
    fn correct(&mut self, clue: &Clue, inode: &mut Inode) -> Step<()> {
        let attr = &mut inode.attr;
        match (&clue.problem, &mut attr.body) {
            (Problem::LinkCount(count), _) => {
                attr.nlink = corrected(attr.nlink.into(), *count).try_into().unwrap_or(u32::MAX);
            }
            (Problem::EntryCount(count), Body::Directory(dir)) => {
                dir.entries = corrected(dir.entries, *count)
            }
            (Problem::Parent(parent), Body::Directory(dir)) => dir.parent = Ino(parent.found),
            (problem, Body::File(file)) => {
                if let Some(objects) = file.objects.as_mut().map(Arc::make_mut) {
                    if let Problem::UnrecordedObject { object, .. } = problem {
                        objects.components = objects.components.max(object.stripe.component + 1);
                    }
                    // As after a writer's eviction, the size is now taken from the objects.
                    inode.phase = Phase::Writing;
                } else {
                    attr.size = attr.size.max(self.stored_data(clue)?.len() as u64);
                }
                self.new_data_version(inode)?;
            }
            _ => return Err(FsError::Invalid.into()),
        }
        Ok(())
    }

    /// Removes the name that the clue is about, for which its directory had counted `links`.
    fn drop_name(&mut self, txn: &mut Txn, clue: &Clue, links: u32) -> FsResult<Ino> {
        let link = clue.links.first().ok_or(FsError::Invalid)?;
        txn.delete::<Dirent>(&(link.dir, link.cookie));
        if let Some(mut dir) = self.tables.read::<Inode>(&link.dir)?
            && let Some(body) = dir.attr.dir_mut()
        {
            body.entries = body.entries.saturating_sub(1);
            // At zero the directory would be deleted.
            dir.attr.nlink = dir.attr.nlink.saturating_sub(links).max(dir.attr.nlink.min(2));
            (dir.attr.mtime, dir.attr.ctime) = (self.time(), self.time());
            txn.update(dir);
        }
        Ok(link.dir)
    }

    /// What is found may be anyone's, so it goes to root, or to the server's user if the whole
    /// filesystem is that user's. The id of a service's account may be a stranger's on the clients.
    fn keeper(&self) -> (u32, u32) {
        let own = (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw());
        match self.tables.read::<Inode>(&Ino::ROOT) {
            Ok(Some(top)) if top.attr.uid != own.0 => (0, 0),
            _ => own,
        }
    }

    fn new_directory(&self, ino: Ino, parent: Ino, entries: u64) -> Inode {
        let body = DirBody { parent, entries, default_layout: None, default_acl: None };
        new_inode(ino, Body::Directory(body), 0o700, self.keeper(), self.time())
    }

    fn new_file(&mut self, layout: Layout) -> FsResult<Inode> {
        self.mds.room.check()?;
        let (data_version, written) = (self.tables.stamp()?, Timestamp::default());
        let body = FileBody {
            layout: Arc::new(layout),
            objects: None,
            buffered_bytes: 0,
            data_version,
            written,
        };
        Ok(new_inode(self.tables.new_ino()?, Body::File(body), 0o600, self.keeper(), self.time()))
    }

    /// Makes a busy file of one object on `target`.
    fn make_room_for(&mut self, target: TargetId, orphan: ObjectId) -> Step<Room> {
        let part = Component {
            end: EOF,
            stripe_bytes: DEFAULT_STRIPE_BYTES,
            targets: vec![target],
            pool: None,
        };
        let layout = Layout::try_from(vec![part])?;
        let stripe = layout.stripe_at(0);
        let mut file = Inode { phase: Phase::Writing, ..self.new_file(layout)? };
        let generation = Generation(self.tables.stamp()?.0);
        let objects = Objects::new(generation);
        let id = objects.locate(file.attr.ino, stripe).id;
        file.attr.file_mut().ok_or(FsError::Invalid)?.objects = Some(objects.into());

        let name = object_name(orphan);
        let mut txn = Txn::default();
        let (place, path) = self.save(&mut txn, &name, &mut file, &[])?;
        let seen = Seen::of(&file.attr);
        txn.add(file);
        self.commit(txn)?;
        self.shards.of(id.ino).busy.insert(id.ino);
        Ok(Room { object: id, place, path, seen })
    }

    /// Removes the file of an orphan whose move was refused, unless someone has used it. It leaves
    /// no garbage: if the object has moved after all, the next check finds it under its new id.
    fn give_up(&mut self, room: &Room) -> Step<()> {
        let unused = |file: &Inode| {
            file.attr.ino == room.object.ino
                && file.attr.nlink == 1
                && Seen::of(&file.attr) == room.seen
        };
        let file = self.child(&room.place)?.filter(unused);
        let Some(mut file) = file.filter(|file| !self.is_taken(file)) else { return Ok(()) };
        self.admit_change([room.place.dir, file.attr.ino])?;
        let (mut txn, mut dir) = (Txn::default(), self.directory(room.place.dir)?);
        self.set_name(&mut txn, &room.place, None);
        count_entry(&mut dir, &file, -1, self.time());
        (file.attr.nlink, file.phase) = (0, Phase::Settled);
        file.attr.file_mut().ok_or(FsError::Invalid)?.objects = None;
        self.new_data_version(&mut file)?;
        txn.update(dir);
        txn.update(file);
        Ok(self.commit(txn)?)
    }

    /// Gives `inode` a name in lost+found, once that and the inodes `changed` are free of leases.
    /// Returns the name, and its path.
    fn save(
        &mut self,
        txn: &mut Txn,
        base: &str,
        inode: &mut Inode,
        changed: &[Ino],
    ) -> Step<(Place, Vec<u8>)> {
        let (top_name, mut dir) = self.lost_and_found()?;
        self.admit_change(changed.iter().copied().chain([dir.attr.ino]))?;
        for name in namesakes(base) {
            let place = Place { dir: dir.attr.ino, name: name? };
            if self.tables.dirent(&place)?.is_none() {
                self.set_name(txn, &place, Some(inode));
                count_entry(&mut dir, inode, 1, self.time());
                txn.update(dir);
                if let Some(body) = inode.attr.dir_mut() {
                    body.parent = place.dir;
                }
                let path = [b"/", top_name.as_bytes(), b"/", place.name.as_bytes()].concat();
                return Ok((place, path));
            }
        }
        Err(FsError::Exists.into())
    }

    /// Makes it if need be. One that another user could look into is passed over.
    fn lost_and_found(&mut self) -> Step<(Name, Inode)> {
        let (keeper, _) = self.keeper();
        for name in namesakes(LOST_AND_FOUND) {
            let place = Place { dir: Ino::ROOT, name: name? };
            if self.tables.dirent(&place)?.is_none() {
                self.admit_change([Ino::ROOT])?;
                let mut root = self.directory(Ino::ROOT)?;
                let dir = self.new_directory(self.tables.new_ino()?, Ino::ROOT, 0);
                let mut txn = Txn::default();
                self.set_name(&mut txn, &place, Some(&dir));
                count_entry(&mut root, &dir, 1, self.time());
                txn.add(dir);
                txn.update(root);
                self.commit(txn)?;
            }
            let is_private = |Inode { attr, .. }: &Inode| {
                attr.dir().is_some() && attr.uid == keeper && attr.mode & 0o077 == 0
            };
            if let Ok(Some(Named::Sound(dir))) = self.named(&place)
                && is_private(&dir)
            {
                return Ok((place.name, dir));
            }
        }
        Err(FsError::Exists.into())
    }
}
