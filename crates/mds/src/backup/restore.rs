//! Makes a store from a backup. Nothing in that store makes the MDS destroy or cut an object.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::io::Read;
use std::path::Path;

use plait_disk::{Disk, FORMAT_VERSION, Home, HomeError, Mark, Purpose};
use plait_proto::admin::Part;
use plait_proto::quota::{Ownership, Usage};
use plait_proto::{Ino, Stamp};

use super::{Condition, Decoder, FormatError, Head, Item, gate, ids, now};
use crate::records::{
    self, Count, Dirent, InlineData, Inode, Phase, Record, Suspect, Suspicion, Target, Unsettled,
    Xattr, legible,
};
use crate::store::{Batch, Store, StoreError, StoreResult};
use crate::tables::FILES;
use crate::upgrade::FORMAT;
use crate::{Label, damage};

const BATCH_BYTES: usize = 1 << 20;

#[derive(Debug, thiserror::Error)]
pub enum RestoreError {
    #[error(transparent)]
    Format(#[from] FormatError),
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error(transparent)]
    Store(#[from] StoreError),
    #[error("the backup has no top directory; use another backup")]
    NoRoot,
    #[error(
        "this machine's clock is {0} s behind the time of the backup, so new ids could repeat old \
         ones; set the clock"
    )]
    ClockBehind(u64),
    #[error("the backup, or this machine's clock, leaves no ids to use; check the clock")]
    NoIds,
}

/// Fills the blank directory `dir`, and returns how many files it has. The label comes last, so
/// until this succeeds the directory is no filesystem. A failure leaves it blank.
pub fn restore(backup: Decoder<impl Read>, dir: &Path) -> Result<u64, RestoreError> {
    let head = backup.head();
    counters(&head)?;
    let existed = dir.exists();
    let home = Home::create(dir, Purpose::Metadata)?;
    let filled = fill(backup, dir).and_then(|files| {
        home.set_mark(Mark::Clean).map_err(StoreError::from)?;
        home.set_label(&Label { fs: head.fs })?;
        Ok(files)
    });
    if filled.is_err() {
        empty(dir);
        if !existed {
            drop(fs::remove_dir(dir));
        }
    }
    filled
}

fn counters(head: &Head) -> Result<Vec<(records::Counter, u64)>, RestoreError> {
    let now = now();
    if now < head.taken {
        return Err(RestoreError::ClockBehind(head.taken.seconds.abs_diff(now.seconds).max(1)));
    }
    ids::counters(head, now).ok_or(RestoreError::NoIds)
}

/// Best effort. The directory was blank, and has been locked since.
fn empty(dir: &Path) {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.file_name() != "lost+found" {
            drop(fs::remove_file(entry.path()).or_else(|_| fs::remove_dir_all(entry.path())));
        }
    }
}

fn fill(backup: Decoder<impl Read>, dir: &Path) -> Result<u64, RestoreError> {
    let head = backup.head();
    let mut loader = Loader {
        version: ids::unused_stamp(&head, now()).ok_or(RestoreError::NoIds)?,
        head,
        store: Store::create(dir)?,
        batch: Batch::new(),
        batch_bytes: 0,
        files: 0,
        lost: 0,
        usage: BTreeMap::new(),
        unlinked: BTreeSet::new(),
    };
    for item in backup {
        loader.add(item?)?;
    }
    let files = loader.files;
    let own = [(FILES, files), (FORMAT, FORMAT_VERSION.into()), gate::SHUT];
    for (counter, count) in counters(&loader.head)?.into_iter().chain(own) {
        loader.put(&counter, &Count(count))?;
    }
    for (owner, usage) in std::mem::take(&mut loader.usage) {
        loader.put(&owner, &usage)?;
    }
    damage::add(&loader.store, &mut loader.batch, loader.lost)?;
    loader.flush()?;
    let root = legible(loader.store.read::<Inode>(&Ino::ROOT))?;
    if root.is_some_and(|root| root.is_none_or(|root| root.attr.dir().is_none())) {
        return Err(RestoreError::NoRoot);
    }
    loader.store.sync()?;
    Ok(files)
}

struct Loader {
    head: Head,
    /// Every file's new data version. Its objects may have been written since the backup, and a
    /// node may still have on disk what they held under the old one.
    version: Stamp,
    store: Store,
    batch: Batch,
    batch_bytes: usize,
    files: u64,
    lost: u64,
    usage: BTreeMap<Ownership, Usage>,
    /// Inodes that had no name. Restored, they would be deleted with their objects, though one
    /// made by `O_TMPFILE` may have got a name since.
    unlinked: BTreeSet<Ino>,
}

impl Loader {
    fn add(&mut self, item: Item) -> StoreResult<()> {
        match item {
            Item::Head(_) | Item::End => Ok(()),
            Item::Setting(setting) => self.put(&setting.key(), &setting),
            Item::Target { id, uuid, host, addresses, space, tenure } => {
                self.put(&id, &Target { uuid, host, addresses, space, tenure })
            }
            Item::Inode { attr, .. } if attr.nlink == 0 => {
                self.unlinked.insert(attr.ino);
                Ok(())
            }
            Item::Inode { mut attr, condition, suspect } => {
                attr.file_mut().into_iter().for_each(|file| file.data_version = self.version);
                let ino = attr.ino;
                self.head.next_ino = self.head.next_ino.max(ino.0 + 1);
                self.files += 1;
                self.usage.entry(Ownership::of(&attr)).or_default().add(&attr);
                let phase = match condition {
                    Condition::Settled => Phase::Settled,
                    Condition::Writing => Phase::Writing,
                    // The file may have grown again since, so it is not cut. Nor is it measured,
                    // which would undo the shrink without a word.
                    Condition::Measured | Condition::Shrinking => Phase::Measured,
                };
                if phase != Phase::Settled {
                    self.put(&ino, &Unsettled)?;
                }
                // Without the lengths of its objects, their loss since the backup would not show.
                let suspect = suspect || phase != Phase::Settled;
                if suspect {
                    self.put(&ino, &Suspect)?;
                }
                let suspicion = if suspect { Suspicion::Told } else { Suspicion::None };
                self.put(
                    &ino,
                    &Inode { attr, phase, must_cut: false, suspicion, awaits_name: false },
                )
            }
            Item::Name { dir, name, ino, kind } => {
                self.put(&(dir, name.cookie(self.head.fs)), &Dirent { name, ino, kind })
            }
            Item::Data { ino, .. } | Item::Xattr { ino, .. } | Item::Lost { ino, .. }
                if self.unlinked.contains(&ino) =>
            {
                Ok(())
            }
            Item::Lost { ino, part } => {
                self.lost += 1;
                self.files += u64::from(part == Part::Inode);
                self.store.write(vec![damage::mark(ino, part)])
            }
            Item::Data { ino, bytes } => self.put(&ino, &InlineData(bytes.into_vec())),
            Item::Xattr { ino, name, value } => {
                self.put(&(ino, name.into_vec()), &Xattr(value.into_vec()))
            }
        }
    }

    fn put<R: Record>(&mut self, key: &R::Key, record: &R) -> StoreResult<()> {
        records::put(&mut self.batch, key, record)?;
        let value = self.batch.last().and_then(|(_, _, value)| value.as_ref());
        self.batch_bytes += value.map_or(0, Vec::capacity);
        if self.batch_bytes < BATCH_BYTES { Ok(()) } else { self.flush() }
    }

    fn flush(&mut self) -> StoreResult<()> {
        // No key may appear twice in a batch, whatever the backup says. Each has its own letter.
        self.batch.sort_by(|a, b| a.1.cmp(&b.1));
        self.batch.dedup_by(|a, b| a.1 == b.1);
        self.batch_bytes = 0;
        self.store.write(std::mem::take(&mut self.batch))
    }
}
