//! Files whose last use a wrong clock has dated in the future. Their age counts from when a purge
//! first found them.
//!
//! The inode keeps its times, because the wrong clock may be the present one. Once that has been
//! put right, those times are credible again, and the record counts for nothing.

use plait_proto::search::Time;
use plait_proto::{Attr, FsError, FsResult, Ino, Timestamp};

use crate::records::{Misdated, legible};
use crate::state::Mds;
use crate::store::{Store, StoreResult};
use crate::tables::Txn;

/// The records that one call to purge checks, so that its cost does not grow with their number.
const PRUNED_AT_ONCE: usize = 256;

impl Misdated {
    fn applies(&self, attr: &Attr, now: Timestamp) -> bool {
        self.dated == Time::Use.of(attr) && !self.dated.is_credible(now)
    }
}

/// The time from which a file's age counts. `None` if it is misdated, and no purge has found it.
pub(crate) fn last_use(
    store: &Store,
    attr: &Attr,
    now: Timestamp,
) -> StoreResult<Option<Timestamp>> {
    let dated = Time::Use.of(attr);
    if dated.is_credible(now) {
        return Ok(Some(dated));
    }
    let record = legible(store.read::<Misdated>(&attr.ino))?.flatten();
    let found = record.filter(|record| record.applies(attr, now)).map(|record| record.found);
    Ok(found.filter(|found| found.is_credible(now)))
}

impl Mds {
    /// Drops the records that no longer apply, going on from where the last call stopped.
    pub(super) fn prune_misdated(&self) -> FsResult<()> {
        let from = std::mem::take(&mut *self.purges.next_to_prune.lock());
        let records = self.tables.store.range::<Misdated, _, Ino>(&(), &from);
        let records = records.filter_map(|item| legible(item).transpose()).take(PRUNED_AT_ONCE);
        let records: Vec<_> = self.tables.alarm.check(records.collect())?;
        if let Some((last, _)) = records.get(PRUNED_AT_ONCE - 1) {
            *self.purges.next_to_prune.lock() = *last;
        }
        for (ino, record) in records {
            let mut state = self.state();
            let is_obsolete = match state.inode(ino) {
                Ok(inode) => !record.applies(&inode.attr, plait_host::wall_clock().into()),
                Err(error) => error == FsError::Stale,
            };
            if is_obsolete {
                let mut txn = Txn::default();
                txn.delete::<Misdated>(&ino);
                state.commit(txn)?;
            }
        }
        Ok(())
    }
}
