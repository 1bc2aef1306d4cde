//! Removes files that a walk found to be old, if they still are.

mod misdated;
mod renames;

use std::time::Duration;

use futures_util::{StreamExt, stream};
use plait_proto::change::Place;
use plait_proto::search::Time;
use plait_proto::walk::{Fate, MAX_PATH_BYTES, MAX_PURGED, OldFile, Purge};
use plait_proto::{Attr, FsError, FsResult, Ino, Name};

pub(crate) use self::misdated::last_use;
pub(crate) use self::renames::Purges;
use self::renames::Watch;
use crate::namespace::{count_entry, drop_link};
use crate::records::{Inode, Misdated, Phase};
use crate::request::{Context, Step};
use crate::state::Mds;
use crate::tables::Txn;

/// Files whose recalls are under way together.
const AT_ONCE: usize = 32;

/// A file that is to go, if `place` still has it.
struct Candidate {
    place: Place,
    ino: Ino,
    path: Vec<u8>,
}

impl Context<'_> {
    /// The rename of a directory holds its lock, so it comes either before this or after the watch.
    fn enter(&mut self, watch: &Watch, place: &Place) -> Step<Option<Ino>> {
        self.reach(place.dir)?;
        let dir = self.child(place)?.filter(|child| child.attr.dir().is_some());
        Ok(dir.map(|dir| dir.attr.ino).inspect(|dir| watch.entered(*dir, place.dir)))
    }

    fn purge(&mut self, watch: &Watch, file: &Candidate, top: Ino, age: Duration) -> Step<Fate> {
        let (Candidate { place, path, .. }, ino) = (file, file.ino);
        self.reach(place.dir)?;
        let is_it = |Inode { attr, .. }: &Inode| attr.ino == ino && attr.dir().is_none();
        // A rename that comes after this look cannot show the file to anyone before it is gone.
        let Some(child) = self.child(place)?.filter(is_it).filter(|_| !watch.has_moved(place.dir))
        else {
            return Ok(Fate::Gone);
        };
        if self.leases(ino).is_open(ino) || self.is_busy(ino) || child.phase == Phase::Writing {
            return Ok(Fate::Open);
        }
        let (now, dated) = (self.time(), Time::Use.of(&child.attr));
        let Some(used) = self.tables.alarm.check(last_use(&self.tables.store, &child.attr, now))?
        else {
            let mut txn = Txn::default();
            txn.put(&ino, &Misdated { dated, found: now });
            self.commit(txn)?;
            return Ok(Fate::Fresh);
        };
        if used > now.minus(age) {
            return Ok(Fate::Fresh);
        }
        // The answers to the recalls bring the opens and reads that only clients knew of, and then
        // all this is looked at again.
        self.admit_names(&[ino], &[place.dir])?;
        let (mut dir, mut txn) = (self.directory(place.dir)?, Txn::default());
        count_entry(&mut dir, &child, -1, self.time());
        self.set_name(&mut txn, place, None);
        txn.update(dir);
        let Attr { uid, size, ctime, .. } = child.attr;
        match child.attr.nlink {
            // Not by way of an orphan, which a lookup that has just found it could still open.
            0 | 1 => self.discard(&mut txn, &child.attr)?,
            // Or its other names would look fresh.
            _ => txn.update(drop_link(child, ctime)),
        }
        self.commit(txn)?;
        tracing::info!(%ino, uid, size, %top, path = %path.escape_ascii(), "purged");
        Ok(Fate::Removed)
    }
}

/// The directories on the way to the last file, each with its name.
type Trail = Vec<(Name, Ino)>;

impl Mds {
    /// Follows `path` from where it parts with `trail`. It locks one step at a time.
    async fn descend(
        &self,
        watch: &Watch,
        (top, trail): (Ino, &mut Trail),
        path: &[u8],
    ) -> FsResult<Option<Place>> {
        let mut dirs = path.split(|byte| *byte == b'/');
        let name = Name::new(dirs.next_back().unwrap_or_default())?;
        let shared = trail.iter().zip(dirs.clone()).take_while(|(a, b)| a.0.as_bytes() == *b);
        trail.truncate(shared.count());
        let mut dir = trail.last().map_or(top, |(_, dir)| *dir);
        for name in dirs.skip(trail.len()) {
            let place = Place { dir, name: Name::new(name)? };
            let Some(inner) = self.run_aside(|cx| cx.enter(watch, &place)).await? else {
                return Ok(None);
            };
            dir = inner;
            trail.push((place.name, dir));
            tokio::task::consume_budget().await;
        }
        Ok(Some(Place { dir, name }))
    }

    pub(crate) async fn purge(&self, Purge { top, age, files }: Purge) -> FsResult<Vec<Fate>> {
        if files.len() > MAX_PURGED {
            return Err(FsError::BadMessage);
        }
        let (purging, mut trail, mut purges) = (self.purges.begin(), Trail::new(), Vec::new());
        let watch = purging.watch();
        let mut last = Vec::new();
        for OldFile { ino, shared, tail } in files {
            let path = [last.get(..shared as usize).ok_or(FsError::BadMessage)?, &tail].concat();
            if path.len() > 2 * MAX_PATH_BYTES {
                return Err(FsError::BadMessage);
            }
            last.clone_from(&path);
            let place = self.descend(watch, (top, &mut trail), &path).await;
            purges.push(async move {
                let Some(place) = place? else { return Ok(Fate::Gone) };
                let file = Candidate { place, ino, path };
                self.run_aside(|cx| cx.purge(watch, &file, top, age)).await
            });
        }
        let fates = stream::iter(purges).buffered(AT_ONCE).collect::<Vec<_>>().await;
        drop(purging);
        // The files have gone whether or not this works, and a later call tries again.
        drop(self.prune_misdated());
        self.sync().await?;
        Ok(fates.into_iter().map(|fate| fate.unwrap_or_else(Fate::Failed)).collect())
    }
}
