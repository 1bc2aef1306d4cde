//! Serving a store that has damaged records: each gives `EIO` for its own file, which can still be
//! listed and removed.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use plait_proto::admin::Part;
use plait_proto::change::Place;
use plait_proto::{
    Attr, Body, Component, Cookie, DEFAULT_STRIPE_BYTES, DirBody, EOF, Entry, FileBody, FsError,
    FsResult, INLINE_BYTES, Ino, Kind, Layout, Special, Stamp, TargetId, Timestamp,
};

use crate::namespace::new_inode;
use crate::records::{self, Count, Counter, Dirent, InlineData, Inode, Xattr, legible};
use crate::request::{Context, Step};
use crate::store::{Batch, Store, StoreResult, Table};
use crate::tables::{Tables, Txn};

/// How many findings of lost data stand: those of the last check, and the records lost since.
const STANDING: Counter = Counter(6);
/// No name has this cookie. A lost record there says that the directory has lost some names.
pub(crate) const LOST_NAMES: Cookie = Cookie::END;

/// No extended attribute has this key. A lost record there says that the inode has lost some.
pub(crate) fn lost_xattrs(ino: Ino) -> (Ino, Vec<u8>) {
    (ino, Vec::new())
}

/// The entry of a batch that says that an inode has lost this part.
pub(crate) fn mark(ino: Ino, part: Part) -> (Table, Vec<u8>, Option<Vec<u8>>) {
    match part {
        Part::Inode => records::lost::<Inode>(&ino),
        Part::Names => records::lost::<Dirent>(&(ino, LOST_NAMES)),
        Part::Data => records::lost::<InlineData>(&ino),
        Part::Xattrs => records::lost::<Xattr>(&lost_xattrs(ino)),
    }
}

fn standing(store: &Store) -> StoreResult<u64> {
    Ok(store.read(&STANDING)?.map_or(0, |Count(count)| count))
}

pub(crate) fn add(store: &Store, batch: &mut Batch, findings: u64) -> StoreResult<()> {
    records::put(batch, &STANDING, &Count(standing(store)?.saturating_add(findings)))
}

impl Tables {
    /// How many findings of lost data stand. While any does, the filesystem is not healthy.
    pub(crate) fn damage(&self) -> FsResult<u64> {
        let stored = self.alarm.check(standing(&self.store))?;
        Ok(stored.max(self.alarm.met_bad_block.load(SeqCst).into()))
    }

    /// For a check that has read every block.
    pub(crate) fn set_damage(&self, findings: u64) -> FsResult<()> {
        self.alarm.met_bad_block.store(false, SeqCst);
        let mut txn = Txn::default();
        txn.put(&STANDING, &Count(findings));
        if self.damage() == Ok(findings) { Ok(()) } else { self.commit(txn) }
    }

    /// Fails if the directory has lost names, since a name that it lacks may then be one of them.
    pub(crate) fn check_names(&self, dir: Ino) -> FsResult<()> {
        self.read::<Dirent>(&(dir, LOST_NAMES)).map(drop)
    }

    /// Deletes all extended attributes of an inode, whether or not they can be read.
    pub(crate) fn delete_xattrs(&self, txn: &mut Txn, ino: Ino) -> FsResult<()> {
        for key in self.store.keys::<Xattr, _>(&ino) {
            txn.delete::<Xattr>(&self.alarm.check(key)?);
        }
        Ok(())
    }

    /// Whether the inode's own record is damaged. A failed read of its block is no proof of that.
    fn is_illegible(&self, ino: Ino) -> bool {
        matches!(legible(self.store.read::<Inode>(&ino)), Ok(None))
    }

    /// For a transaction that changes an inode whose read has given `error`. Only the removal of a
    /// [stand-in](Named::StandIn) passes, and deletes the inode at once. Its objects become orphans.
    pub(crate) fn unlink_stand_in(&self, txn: &mut Txn, ino: Ino, error: FsError) -> FsResult<()> {
        match error {
            _ if txn.updated(ino).is_none_or(|inode| inode.attr.nlink > 0) => return Err(error),
            FsError::Corrupt if self.is_illegible(ino) => txn.delete_inode(ino),
            FsError::Stale => txn.forget(ino),
            _ => return Err(error),
        }
        self.set_inline(txn, ino, INLINE_BYTES, Vec::new())?;
        self.delete_xattrs(txn, ino)
    }
}

/// What a name leads to.
pub(crate) enum Named {
    Sound(Inode),
    /// Takes the place of an inode that cannot be read, because the kernel looks a name up before
    /// it removes it. It is never stored, cached or leased, so `stat` and `open` fail.
    StandIn(Inode),
}

impl Named {
    pub(crate) fn attr(&self) -> &Attr {
        let (Self::Sound(inode) | Self::StandIn(inode)) = self;
        &inode.attr
    }

    pub(crate) fn into_inode(self) -> Inode {
        let (Self::Sound(inode) | Self::StandIn(inode)) = self;
        inode
    }
}

impl Tables {
    pub(crate) fn stand_in(&self, &Dirent { ino, kind, .. }: &Dirent) -> FsResult<Named> {
        let time = Timestamp::from(plait_host::wall_clock());
        let body = match kind {
            Kind::File => {
                let (stripe_bytes, targets) = (DEFAULT_STRIPE_BYTES, vec![TargetId(0)]);
                let part = Component { end: EOF, stripe_bytes, targets, pool: None };
                let (layout, data_version) = (Arc::new(Layout::try_from(vec![part])?), Stamp(0));
                Body::File(FileBody {
                    layout,
                    objects: None,
                    data_version,
                    written: time,
                    buffered_bytes: 0,
                })
            }
            Kind::Directory => {
                // One that has names must not be removed.
                let first = self.store.keys::<Dirent, _>(&ino).next().transpose();
                let entries = self.alarm.check(first)?.is_some().into();
                let (default_layout, default_acl) = (None, None);
                Body::Directory(DirBody { parent: ino, entries, default_layout, default_acl })
            }
            Kind::Symlink => Body::Symlink(Vec::new()),
            Kind::Fifo => Body::Special(Special::Fifo),
            Kind::Socket => Body::Special(Special::Socket),
            Kind::CharDevice => Body::Special(Special::CharDevice(0)),
            Kind::BlockDevice => Body::Special(Special::BlockDevice(0)),
        };
        Ok(Named::StandIn(new_inode(ino, body, 0, (0, 0), time)))
    }
}

impl Context<'_> {
    /// The directory must have been reached.
    pub(crate) fn named(&mut self, place: &Place) -> Step<Option<Named>> {
        let dirent = self.tables.dirent(place)?.filter(|dirent| dirent.name == place.name);
        let Some(dirent) = dirent else { return Ok(None) };
        self.reach(dirent.ino)?;
        Ok(Some(match self.inode(dirent.ino) {
            // If the next read succeeded, a removal would store the stand-in over the real inode.
            Err(error @ FsError::Corrupt) if !self.tables.is_illegible(dirent.ino) => {
                return Err(error.into());
            }
            Err(FsError::Corrupt | FsError::Stale) => self.tables.stand_in(&dirent)?,
            inode => Named::Sound(inode?),
        }))
    }

    pub(crate) fn entry_of(&mut self, named: Named) -> FsResult<Entry> {
        match named {
            Named::Sound(inode) => self.entry(inode),
            Named::StandIn(Inode { attr, .. }) => {
                Ok(Entry { attr, stamp: self.tables.stamp()?, grant: None, exact: true })
            }
        }
    }
}
