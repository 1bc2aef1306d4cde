//! Runs a change once, however often it is sent.

use std::time::Duration;

use plait_net::Connection;
use plait_proto::change::{Changed, Make, New, Op};
use plait_proto::mds::Change;
use plait_proto::{FsError, FsResult, Holding, Ino, Lease, Tag, Use};

use crate::deferral::Deferral;
use crate::records::{Outcome, Slot};
use crate::request::{Context, Step, Stop};
use crate::sessions::Turn;
use crate::state::Mds;
use crate::tables::Txn;

/// How soon a change looks again at a slot that another thread is using.
const SLOT_POLL: Duration = Duration::from_millis(1);

impl Mds {
    pub(crate) async fn change(
        &self,
        connection: &Connection,
        change: &Change,
        payload: &[u8],
        deferral: &Deferral,
    ) -> FsResult<Changed> {
        let attempt = |cx: &mut Context| deferral.attempt(cx, |cx| cx.change(change, payload));
        let changed = self.run(connection, attempt).await?;
        if let Op::Shrink { ino, .. } = change.op {
            // The client writes again as soon as it has the reply.
            let entry = self.run(connection, |cx| {
                let inode = deferral.attempt(cx, |cx| cx.idle_file(ino))?;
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
        let turn = self.sessions.get(session)?.activity().begin_change(*tag);
        match turn {
            Turn::Try => {}
            Turn::Taken => return Err(Stop::Wait(Some(self.now + SLOT_POLL))),
            Turn::Repeat(outcome) => {
                let outcome = outcome?;
                outcome.inos.iter().try_for_each(|ino| self.reach(*ino))?;
                return Ok(self.describe(&outcome, true)?);
            }
        }
        let step = self.carry_out(*tag, op, payload);
        let result = match &step {
            Ok(outcome) => Some(Ok(outcome.clone())),
            Err(Stop::Fail(error)) => Some(Err(error.clone())),
            Err(_) => None,
        };
        self.sessions.get(session)?.activity().end_change(*tag, result);
        let mut changed = self.describe(&step?, false)?;
        if let (Op::Make(Make { what: New::File(open @ Use::Writing), .. }), Some(made)) =
            (op, changed.entries.first_mut())
        {
            // Nobody else can know the file yet.
            made.grant = Some(Lease::Exclusive);
            let (ino, stamp, lease) = (made.attr.ino, made.stamp, made.grant);
            let holding = Holding {
                ino,
                stamp,
                lease,
                open: *open,
                lost_writes: false,
                abandoned_writes: false,
            };
            self.leases(ino).grant(session, holding, None);
            changed.allowance = self.first_allowance(&made.attr);
        }
        Ok(changed)
    }

    fn carry_out(&mut self, tag: Tag, op: &Op, payload: &[u8]) -> Step<Outcome> {
        let mut txn = Txn::default();
        let inos = self.apply(&mut txn, op, payload)?;
        self.check_metadata_quota(&txn, &inos)?;
        txn.admitted = std::mem::take(&mut self.admitted);
        let (session, tables) = (self.session, self.tables);
        // Numbered in the order of the journal: one number tells a client which are on disk.
        Ok(self.commit_with(txn, |txn| {
            let outcome = Outcome { sequence: tag.sequence, number: tables.stamp()?, inos };
            txn.put(&(session, Slot(tag.slot)), &outcome);
            Ok(outcome)
        })?)
    }

    /// Fills `txn`, and returns the inodes that the reply describes.
    fn apply(&mut self, txn: &mut Txn, op: &Op, payload: &[u8]) -> Step<Vec<Ino>> {
        match op {
            Op::Make(make) => self.make(txn, make),
            Op::Link { ino, place, caller } => self.link(txn, *ino, place, caller),
            Op::Remove(remove) => self.remove(txn, remove),
            Op::Rename(rename) => self.rename(txn, rename),
            Op::SetAttr(set) => self.set_attr(txn, set).map(|()| vec![set.ino]),
            Op::SetXattr(set) => self.set_xattr(txn, set).map(|()| vec![set.ino]),
            Op::SetLayout { ino, plan, caller } => {
                self.set_layout(txn, *ino, plan, caller).map(|()| vec![*ino])
            }
            Op::Commit(commit) => {
                self.commit_writes(txn, commit, payload).map(|()| vec![commit.ino])
            }
            Op::Shrink { ino, size, time } => {
                self.shrink(txn, *ino, *size, *time).map(|()| vec![*ino])
            }
            Op::Promote { ino, end } => self.promote(*ino, *end).map(|()| vec![*ino]),
            Op::RecordObjects { ino, end, stripes } => {
                self.record_objects(txn, *ino, *end, stripes).map(|()| vec![*ino])
            }
            Op::Reserve { ino, end } => self.reserve(txn, *ino, *end).map(|()| vec![*ino]),
        }
    }

    fn describe(&mut self, outcome: &Outcome, replayed: bool) -> FsResult<Changed> {
        let Outcome { number, inos, .. } = outcome;
        let mut entries = Vec::with_capacity(inos.len());
        for ino in inos {
            match self.inode(*ino) {
                Ok(inode) => entries.push(self.entry(inode)?),
                // Deleted since the change was first made, which succeeded all the same.
                Err(FsError::Stale) => {}
                Err(error) => return Err(error),
            }
        }
        Ok(Changed { entries, replayed, number: *number, allowance: Default::default() })
    }
}
