//! Changes that a server acknowledged and then lost with its power: knowing which of ours those
//! were, and making sure that no `fsync` hides it.

use std::collections::BTreeMap;
use std::ops::Range;

use parking_lot::Mutex;
use plait_net::{CallError, Connection};
use plait_proto::change::Changed;
use plait_proto::mds::{Attached, LossTold, MAX_BATCH, Reconcile, Sync, Synced};
use plait_proto::{Attr, FsError, FsResult, Ino, Lease, Stamp, Use};

use crate::Client;

/// With more inodes than this to remember, a change waits for the MDS to sync.
const MAX_UNSYNCED: usize = 1 << 18;

/// One `fsync` fails for a loss, and that must be one of the file's own users'.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Asker {
    User,
    Onlooker,
}

/// What a sync that succeeded knows of the inode's past.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Record {
    Clean,
    /// It may have lost changes, and no `fsync` has failed for that yet.
    Untold,
    Told,
}

/// Our changes that the MDS may not have on disk.
#[derive(Default)]
pub(crate) struct Unsynced(Mutex<Log>);

#[derive(Default)]
struct Log {
    /// The number of our last change to each inode.
    latest: BTreeMap<Ino, Stamp>,
    /// The last rollback that we have dealt with; `None` before the first attach.
    rolled_back: Option<Stamp>,
    /// The numbers that the last rollback took away.
    gone: Range<Stamp>,
}

impl Unsynced {
    /// Fails if the change is lost already: its reply was overtaken by the news of a rollback.
    fn note(&self, changed: &Changed) -> FsResult<usize> {
        let mut log = self.0.lock();
        if log.gone.contains(&changed.number) {
            return Err(FsError::ChangesLost);
        }
        for entry in &changed.entries {
            let latest = log.latest.entry(entry.attr.ino).or_default();
            *latest = changed.number.max(*latest);
        }
        Ok(log.latest.len())
    }

    pub(crate) fn forget_up_to(&self, durable: Stamp) {
        self.0.lock().latest.retain(|_, number| *number > durable);
    }
}

impl Client {
    pub(crate) async fn note_change(&self, changed: &Changed) -> FsResult<()> {
        if self.unsynced.note(changed)? > MAX_UNSYNCED {
            let sync = Sync::of_names(Ino::ROOT);
            self.ask(&sync).await?;
            self.unsynced.forget_up_to(changed.number);
        }
        Ok(())
    }

    /// If the MDS has lost changes since we last met, tells it what we know of them, and starts
    /// to drop every cache. Locks and opens stay.
    pub(crate) async fn reconcile(
        &self,
        connection: &Connection,
        attached: &Attached,
    ) -> Result<(), CallError> {
        let changed: Vec<_> = {
            let mut log = self.unsynced.0.lock();
            if *log.rolled_back.get_or_insert(attached.rolled_back) == attached.rolled_back {
                return Ok(());
            }
            log.gone = Stamp(attached.kept.0.saturating_add(1))..attached.rolled_back;
            log.latest
                .iter()
                .filter(|(_, last)| log.gone.contains(last))
                .map(|(ino, _)| *ino)
                .collect()
        };
        tracing::warn!("the MDS has lost power; {} inodes lost changes made here", changed.len());
        let nodes = self.table.all();
        let versions: Vec<_> = (nodes.iter())
            .filter_map(|node| {
                let state = node.state.lock();
                let in_use = state.open() != Use::Closed || state.lease.is_some_and(Lease::writes);
                Some((node.ino, state.attr.as_ref()?.file().filter(|_| in_use)?.data_version))
            })
            .collect();
        let mut worse = BTreeMap::new();
        for batch in changed.chunks(MAX_BATCH) {
            let call = Reconcile { changed: batch.to_vec(), ..Reconcile::default() };
            worse.extend(connection.call(&call).await?);
        }
        for batch in versions.chunks(MAX_BATCH) {
            let call = Reconcile { versions: batch.to_vec(), ..Reconcile::default() };
            worse.extend(connection.call(&call).await?);
        }
        for (ino, lost) in &worse {
            let node = self.table.get(*ino);
            let mut state = node.state.lock();
            match lost {
                Some(lost) => (state.lost, state.owes_error) = (state.lost.max(*lost), true),
                None => state.fail(FsError::ChangesLost),
            }
        }
        for node in self.table.all() {
            let mut state = node.state.lock();
            let Some(lease) = state.lease else { continue };
            // Buffered writes go on to a file that has lost nothing.
            if !lease.writes() || worse.contains_key(&node.ino) {
                state.void = true;
                state.lost_writes |= lease.writes();
            }
            drop(state);
            self.surrender(&node);
        }
        self.unsynced.0.lock().rolled_back = Some(attached.rolled_back);
        Ok(())
    }

    pub(crate) fn heard_of_loss(&self, ino: Ino, lost: Stamp) {
        if let Some(node) = self.table.peek(ino) {
            let mut state = node.state.lock();
            state.lost = state.lost.max(lost);
        }
    }

    /// The last step of an `fsync`. As on Linux, a loss that nobody has been told of fails the
    /// next one, whenever its descriptor was opened.
    pub(crate) async fn sync_inode(&self, call: Sync, asker: Asker) -> FsResult<Record> {
        let answer = self.ask(&call).await?;
        let (Synced { entry, untold, suspect }, tells) = (answer.reply, asker == Asker::User);
        let owed = self.absorb(&entry, answer.origin, true, |_, state, _| {
            if tells { std::mem::take(&mut state.owes_error) } else { state.owes_error }
        });
        let Attr { ino, lost, .. } = entry.attr;
        if untold && tells {
            self.ask(&LossTold(ino, lost)).await?;
        }
        match (untold || owed, suspect) {
            (true, _) if tells => Err(FsError::ChangesLost),
            (true, _) => Ok(Record::Untold),
            (_, true) => Ok(Record::Told),
            _ => Ok(Record::Clean),
        }
    }
}
