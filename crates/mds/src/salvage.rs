//! Turns lost blocks of the store into lost records, so that each costs only its own file.
//!
//! Without a block, its keys seem absent, or show the values that they had before. Neither may be
//! served. So stale values are deleted, and then each record that others say should exist gets the
//! value [`LOST`](records::LOST), which no read can decode. It is safe to repeat, and nothing
//! else runs meanwhile.

use plait_proto::{Attr, Ino};

use crate::attrs::xattr_cost;
use crate::damage::{self, LOST_NAMES};
use crate::inline;
use crate::records::{
    self, Dirent, InlineData, Inode, Key, Orphan, Patch, Record, Suspect, Unsettled, Xattr, key_of,
    legible,
};
use crate::store::{Batch, Loss, Store, StoreResult, Table};

struct Salvage<'a> {
    store: &'a Store,
    losses: &'a [Loss],
    lost: u64,
}

pub(crate) fn salvage(store: &Store, losses: &[Loss]) -> StoreResult<()> {
    let mut salvage = Salvage { store, losses, lost: 0 };
    salvage.delete_stale_values()?;
    if salvage.of(Table::Inodes).next().is_some() {
        salvage.find_lost_inodes()?;
    }
    for item in store.all::<Inode>() {
        if let Some((_, inode)) = legible(item)? {
            salvage.check_parts(&inode.attr)?;
            salvage.enlist(&inode)?;
        }
    }
    tracing::error!("records of the metadata store that are lost: {}", salvage.lost);
    // Until a check has said otherwise, something may be gone that nothing else refers to.
    salvage.write(|batch| damage::add(store, batch, salvage.lost.max(1)))?;
    store.sync()
}

impl Salvage<'_> {
    fn of(&self, table: Table) -> impl Iterator<Item = &Loss> {
        self.losses.iter().filter(move |loss| loss.table() == table)
    }

    fn write(&self, fill: impl FnOnce(&mut Batch) -> StoreResult<()>) -> StoreResult<()> {
        let mut batch = Batch::new();
        fill(&mut batch)?;
        self.store.write(batch)
    }

    fn touches<R: Record>(&self, prefix: &impl Key) -> bool {
        self.of(R::TABLE).any(|loss| loss.touches(&key_of::<R>(prefix)))
    }

    /// Whether the record is absent, and may be so only because of a loss.
    fn has_vanished<R: Record>(&self, key: &R::Key) -> StoreResult<bool> {
        for loss in self.of(R::TABLE) {
            let key = key_of::<R>(key);
            if loss.covers(&key)? {
                return Ok(self.store.get(R::TABLE, &key)?.is_none());
            }
        }
        Ok(false)
    }

    fn mark<R: Record>(&mut self, key: &R::Key) -> StoreResult<()> {
        self.lost += 1;
        self.store.write(vec![records::lost::<R>(key)])
    }

    fn mark_if_vanished<R: Record>(&mut self, key: &R::Key) -> StoreResult<()> {
        if self.has_vanished::<R>(key)? { self.mark::<R>(key) } else { Ok(()) }
    }

    fn delete_stale_values(&self) -> StoreResult<()> {
        for loss in self.losses {
            for (first, last) in loss.gaps() {
                for item in self.store.scan(loss.table(), &[], first) {
                    let (key, _) = item?;
                    if &*key > last {
                        break;
                    }
                    if loss.covers(&key)? {
                        self.store.write(vec![(loss.table(), key.to_vec(), None)])?;
                    }
                }
            }
        }
        Ok(())
    }

    fn find_lost_inodes(&mut self) -> StoreResult<()> {
        self.mark_if_vanished::<Inode>(&Ino::ROOT)?;
        for item in self.store.all::<Dirent>() {
            if let Some((_, Dirent { ino, .. })) = legible(item)? {
                self.mark_if_vanished::<Inode>(&ino)?;
            }
        }
        // An inode without a name leaves its number on this list, and fsck takes it off.
        for ino in self.store.keys::<Orphan, _>(&()) {
            self.mark_if_vanished::<Inode>(&ino?)?;
        }
        Ok(())
    }

    /// Compares a sound inode with its names, its data and its extended attributes.
    fn check_parts(&mut self, attr: &Attr) -> StoreResult<()> {
        let ino = attr.ino;
        if let Some(dir) = attr.dir().filter(|_| self.touches::<Dirent>(&ino)) {
            let mut names = self.store.keys::<Dirent, _>(&ino);
            if names.try_fold(0, |count, key| key.map(|_| count + 1))? < dir.entries {
                self.mark::<Dirent>(&(ino, LOST_NAMES))?;
            }
        }
        if inline::has_data(attr) {
            self.mark_if_vanished::<InlineData>(&ino)?;
            for piece in inline::pieces(attr.size) {
                self.mark_if_vanished::<Patch>(&(ino, piece))?;
            }
        }
        if attr.xattr_bytes > 0 && self.touches::<Xattr>(&ino) {
            let mut bytes = 0;
            for item in self.store.range::<Xattr, _, _>(&ino, &ino) {
                bytes += legible(item)?.map_or(0, |((_, name), value)| xattr_cost(&name, &value.0));
            }
            if bytes < attr.xattr_bytes {
                self.mark::<Xattr>(&damage::lost_xattrs(ino))?;
            }
        }
        Ok(())
    }

    /// Puts an inode back on the lists that follow from it. Lost garbage is for fsck to find.
    fn enlist(&self, inode: &Inode) -> StoreResult<()> {
        let [orphan, unsettled, suspect] = inode.lists();
        let ino = &inode.attr.ino;
        self.write(|batch| {
            if orphan && self.has_vanished::<Orphan>(ino)? {
                records::put(batch, ino, &Orphan)?;
            }
            if unsettled && self.has_vanished::<Unsettled>(ino)? {
                records::put(batch, ino, &Unsettled)?;
            }
            if suspect && self.has_vanished::<Suspect>(ino)? {
                records::put(batch, ino, &Suspect)?;
            }
            Ok(())
        })
    }
}
