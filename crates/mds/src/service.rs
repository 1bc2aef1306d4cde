//! Hands each request to the code that answers it.

use std::pin::Pin;
use std::sync::Arc;
use std::task::Waker;

use plait_host::{Instant, wall_clock};
use plait_net::{Connection, Request, Role, Service};
use plait_proto::admin::{AdmitMounts, Backup, Fsck};
use plait_proto::clock::GetClock;
use plait_proto::cluster::{FreeSpace, GetRoster, GetStatus, GetTargets, Register, Report};
use plait_proto::jobs::{GetActivity, SetCap};
use plait_proto::mds::{
    Abandon, Acquire, Attach, CancelLock, Change, Detach, GetAttr, GetXattr, Heartbeat, List,
    ListNames, ListXattrs, LockClosing, Lookup, LossTold, ReadInline, Reclaim, Reconcile, Return,
    SetLock, Sync, TestLock,
};
use plait_proto::quota::{Allow, GetQuotas, SetProject, SetQuota};
use plait_proto::size::Announce;
use plait_proto::storage::{BeginMove, EndMove, KeepMove, ListFiles, SetDuty, SetPool};
use plait_proto::walk::{Purge, Walk};
use plait_proto::{Call, FsError, FsResult, SessionId};

use crate::request::{Context, Step};
use crate::state::{Alone, Mds, State};

impl Service for Mds {
    fn handle(self: Arc<Self>, request: Request) {
        match request.op() {
            Lookup::OP
            | List::OP
            | ListNames::OP
            | GetAttr::OP
            | GetXattr::OP
            | Acquire::OP
            | Change::OP
            | Walk::OP => {
                self.fairness.clone().pass(request, move |request| self.start(request));
            }
            _ => self.start(request),
        }
    }

    fn closed(&self, connection: &Connection) {
        if self.sessions.read().of(connection).is_ok() {
            let mut state = self.alone();
            if let Some(session) = state.sessions_mut().disconnect(connection) {
                state.cancel_waits(session, None, &FsError::Busy);
            }
        } else if connection.role() == Role::Admin {
            self.targets.write().survey(Instant::now());
        }
    }
}

async fn answer<C: Call, F: Future<Output = FsResult<C::Reply>>>(
    request: Request,
    work: impl FnOnce(C) -> F,
) {
    let result = match request.decode::<C>() {
        Ok(call) => work(call).await,
        Err(error) => Err(error),
    };
    request.reply::<C>(result);
}

async fn with_data<C: Call, F: Future<Output = FsResult<(C::Reply, Vec<u8>)>>>(
    request: Request,
    work: impl FnOnce(C) -> F,
) {
    match async { work(request.decode()?).await }.await {
        Ok((reply, data)) => request.reply_with::<C>(&reply, data.into()),
        Err(error) => request.fail(error),
    }
}

impl Mds {
    fn start(self: Arc<Self>, request: Request) {
        // Most requests finish at once, and need no task of their own.
        let mut work: Pin<Box<dyn Future<Output = ()> + Send>> = Box::pin(self.serve(request));
        if work.as_mut().poll(&mut std::task::Context::from_waker(Waker::noop())).is_pending() {
            plait_host::spawn(work);
        }
    }

    async fn serve(self: Arc<Self>, request: Request) {
        let connection = &request.connection().clone();
        let mds = &*self;
        match request.op() {
            Attach::OP => answer(request, |call| mds.attach(connection, call)).await,
            Reclaim::OP => mds.at_once_alone(request, |s, id, call| s.reclaim(id, &call)),
            Heartbeat::OP => mds.at_once(request, |s, id, call: Heartbeat| s.beat(id, &call)),
            Reconcile::OP => {
                answer::<Reconcile, _>(request, |c| mds.reconcile(connection, c)).await
            }
            Detach::OP => mds.at_once_alone(request, |s, id, Detach| s.detach(id)),
            Return::OP => mds.at_once(request, |state, session, call: Return| {
                state.take_back(session, &call);
                Ok(())
            }),

            Lookup::OP => with_data(request, |Lookup(place)| mds.lookup(connection, place)).await,
            List::OP => mds.in_turn(request, |cx, call: &List| cx.list(call)).await,
            ListNames::OP => mds.in_turn(request, |cx, call: &ListNames| cx.list_names(call)).await,
            GetXattr::OP => mds.in_turn(request, |cx, call: &GetXattr| cx.get_xattr(call)).await,
            ListXattrs::OP => mds.in_turn(request, |cx, ListXattrs(i)| cx.list_xattrs(*i)).await,
            GetAttr::OP => answer(request, |GetAttr(ino)| mds.get_attr(connection, ino)).await,
            ReadInline::OP => {
                with_data(request, |ReadInline(ino)| {
                    mds.run(connection, move |cx| cx.read_inline(ino))
                })
                .await;
            }
            Acquire::OP => {
                with_data::<Acquire, _>(request, |call| mds.acquire(connection, call)).await
            }
            Change::OP => mds.answer_change(request).await,
            Sync::OP => answer(request, |call| mds.sync_inode(connection, call)).await,
            LossTold::OP => mds.at_once(request, |state, _, call| state.loss_told(call)),

            SetLock::OP => mds.set_lock(request).await,
            TestLock::OP => mds.in_turn(request, |cx, call| cx.test_lock(call)).await,
            CancelLock::OP => mds.at_once(request, |state, session, CancelLock(wait)| {
                state.cancel_waits(session, Some(wait), &FsError::Interrupted);
                Ok(())
            }),
            LockClosing::OP => mds.at_once(request, |_, session, call: LockClosing| {
                mds.locks.closing(session, &call, Instant::now());
                Ok(())
            }),

            // Boxed, or every request would carry the room that these need.
            Fsck::OP => answer(request, |call| Box::pin(mds.fsck(connection, call))).await,
            Backup::OP => answer(request, |Backup| Box::pin(mds.backup(connection))).await,
            AdmitMounts::OP => answer(request, |AdmitMounts| mds.admit_mounts()).await,
            Register::OP => answer(request, |call| mds.register(connection, call)).await,
            Report::OP => answer::<Report, _>(request, async |c| mds.report(connection, &c)).await,
            FreeSpace::OP => answer(request, |FreeSpace| Box::pin(mds.free_space())).await,
            GetClock::OP => answer(request, async |GetClock| Ok(wall_clock().into())).await,
            GetRoster::OP => answer(request, async |GetRoster| Ok(mds.roster())).await,
            GetTargets::OP => answer(request, async |GetTargets| Ok(mds.list_targets())).await,
            GetStatus::OP => answer(request, async |GetStatus| Ok(mds.status(connection))).await,
            _ => Box::pin(mds.operate(connection, request)).await,
        }
    }

    /// Announced sizes, abandoned writes, quotas, walks, moves and jobs.
    async fn operate(&self, connection: &Connection, request: Request) {
        match request.op() {
            Announce::OP => answer(request, |call| self.announce(connection, call)).await,
            Abandon::OP => answer(request, |call| self.abandon(connection, call)).await,
            Allow::OP => answer(request, |call| self.allow(connection, call)).await,
            GetQuotas::OP => {
                let quotas = async |call| Ok(self.tables.ledger.lock().book.quotas(call));
                answer::<GetQuotas, _>(request, quotas).await;
            }
            Walk::OP => answer(request, |call| self.walk(call)).await,
            BeginMove::OP => answer(request, |call| self.begin_move(connection, call)).await,
            KeepMove::OP => answer(request, |KeepMove(t)| self.keep_move(connection, t)).await,
            EndMove::OP => answer(request, |call| self.end_move(connection, call)).await,
            GetActivity::OP => answer(request, |call| self.activity(call)).await,
            SetQuota::OP => answer(request, |call| self.set_quota(call)).await,
            SetProject::OP => answer(request, |call| self.set_project(call)).await,
            Purge::OP => answer(request, |call| self.purge(call)).await,
            SetPool::OP => answer(request, |call| self.set_pool(call)).await,
            SetDuty::OP => answer(request, |call| self.set_duty(call)).await,
            ListFiles::OP => answer(request, |call| self.list_files(call)).await,
            SetCap::OP => answer(request, |call| self.set_cap(call)).await,
            unknown => request.fail(FsError::UnknownOperation(unknown)),
        }
    }

    /// For requests that never wait, even during recovery.
    fn at_once<C: Call>(
        &self,
        request: Request,
        op: impl FnOnce(&mut State, SessionId, C) -> FsResult<C::Reply>,
    ) {
        let result = request.decode().and_then(|call| {
            let mut state = self.state();
            let session = state.sessions.of(request.connection())?;
            op(&mut state, session, call)
        });
        request.reply::<C>(result);
    }

    fn at_once_alone<C: Call>(
        &self,
        request: Request,
        op: impl FnOnce(&mut Alone, SessionId, C) -> FsResult<C::Reply>,
    ) {
        let result = request.decode().and_then(|call| {
            let mut state = self.alone();
            let session = state.sessions.of(request.connection())?;
            op(&mut state, session, call)
        });
        request.reply::<C>(result);
    }

    async fn in_turn<C: Call>(
        &self,
        request: Request,
        op: impl Fn(&mut Context, &C) -> Step<C::Reply>,
    ) {
        let connection = request.connection().clone();
        answer::<C, _>(request, async |call| self.run(&connection, |cx| op(cx, &call)).await).await;
    }
}
