//! Runs a change once, however often it is sent.

use plait_host::Bug;
use plait_net::Connection;
use plait_proto::change::{Changed, Make, New, Op};
use plait_proto::mds::Change;
use plait_proto::{FsError, FsResult, Holding, Ino, Lease, Use};

use crate::records::{Outcome, Slot};
use crate::state::{Context, Mds, Step, Stop};
use crate::tables::Txn;

impl Mds {
    pub(crate) async fn change(
        &self,
        connection: &Connection,
        change: &Change,
        payload: &[u8],
    ) -> FsResult<Changed> {
        let changed = self.run(connection, |cx| cx.change(change, payload)).await?;
        if let Op::Shrink { ino, .. } = change.op {
            // The client writes again as soon as it has the reply.
            let entry = self.run(connection, |cx| {
                let inode = cx.idle_file(ino)?;
                Ok(cx.entry(inode)?)
            });
            return Ok(Changed { entries: vec![entry.await?], ..changed });
        }
        Ok(changed)
    }
}

impl Context<'_> {
    fn change(&mut self, Change { tag, op }: &Change, payload: &[u8]) -> Step<Changed> {
        let session = self.session;
        let earlier = self.sessions.get(session)?.outcome(*tag);
        if let Some(outcome) = earlier.filter(|_| !plait_host::is_planted(Bug::NoDuplicateCheck)) {
            return Ok(self.describe(&outcome?, true)?);
        }
        let mut txn = Txn::default();
        let outcome = match self.apply(&mut txn, op, payload) {
            Ok(inos) => {
                let outcome =
                    Outcome { sequence: tag.sequence, number: self.tables.stamp()?, inos };
                txn.put(&(session, Slot(tag.slot)), &outcome);
                self.tables.commit(txn).map(|()| outcome)
            }
            Err(Stop::Fail(error)) => Err(error),
            Err(stop) => return Err(stop),
        };
        self.sessions.get(session)?.remember(*tag, outcome.clone());
        let mut changed = self.describe(&outcome?, false)?;
        if let (Op::Make(Make { what: New::File(open @ Use::Writing), .. }), Some(made)) =
            (op, changed.entries.first_mut())
        {
            // Nobody else can know the file yet.
            made.grant = Some(Lease::Exclusive);
            let (ino, stamp, lease) = (made.attr.ino, made.stamp, made.grant);
            let holding = Holding { ino, stamp, lease, open: *open, lost_writes: false };
            self.leases.grant(session, holding, None);
        }
        Ok(changed)
    }

    /// Fills `txn`, and returns the inodes that the reply describes.
    fn apply(&mut self, txn: &mut Txn, op: &Op, payload: &[u8]) -> Step<Vec<Ino>> {
        match op {
            Op::Make(make) => self.make(txn, make),
            Op::Link { ino, place } => self.link(txn, *ino, place),
            Op::Remove(remove) => self.remove(txn, remove),
            Op::Rename(rename) => self.rename(txn, rename),
            Op::SetAttr(set) => self.set_attr(txn, set).map(|()| vec![set.ino]),
            Op::SetXattr(set) => self.set_xattr(txn, set).map(|()| vec![set.ino]),
            Op::SetLayout { ino, plan } => self.set_layout(txn, *ino, plan).map(|()| vec![*ino]),
            Op::Commit(commit) => self.commit(txn, commit, payload).map(|()| vec![commit.ino]),
            Op::Shrink { ino, size, time } => {
                self.shrink(txn, *ino, *size, *time).map(|()| vec![*ino])
            }
            Op::Promote { ino, end } => self.promote(*ino, *end).map(|()| vec![*ino]),
        }
    }

    fn describe(&mut self, outcome: &Outcome, replayed: bool) -> FsResult<Changed> {
        let Outcome { number, inos, .. } = outcome;
        let mut entries = Vec::with_capacity(inos.len());
        for ino in inos {
            match self.tables.inode(*ino) {
                Ok(inode) => entries.push(self.entry(inode)?),
                // Deleted since the change was first made, which succeeded all the same.
                Err(FsError::Stale) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Changed { entries, replayed, number: *number })
    }
}
