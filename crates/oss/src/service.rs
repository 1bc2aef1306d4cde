//! Requests: what they must pass, and in which order.
//!
//! A request first catches up with the roster, then gets its payload or buffer, and only then
//! takes the object's lock, under which its session is checked. So nobody waits for the network
//! while holding a lock, and whoever takes the lock with a newer epoch sees the last write of an
//! evicted client.

use std::io;
use std::sync::{Arc, OnceLock};

use plait_host::Bug;
use plait_net::{Fairness, Request, Service};
use plait_proto::admin::{ListObjects, MoveObject, ProbeObjects};
use plait_proto::clock::GetClock;
use plait_proto::oss::{
    Alter, Alteration, Destroy, ObjectRef, ObjectStat, Pass, Read, Seek, Sink, Snapshot, Source,
    Stat, Write, WriteMode,
};
use plait_proto::{Call, FsError, FsResult, ObjectId, Tag, TargetId, Timestamp};
use rustc_hash::FxHashMap;
use tokio::runtime::Handle;

use crate::calls::ObjectCall;
use crate::fence::{Fence, Verdict};
use crate::inventory;
use crate::object::{Edit, Object};
use crate::target::Target;
use crate::tickets::Ticket;

/// Copying or checksumming up to this much costs less than waking another thread to do it.
const INLINE_BYTES: u64 = 64 << 10;

pub(crate) struct Objects {
    pub(crate) fence: Arc<Fence>,
    pub(crate) fairness: Arc<Fairness>,
    /// Set once the MDS has given them their indexes.
    pub(crate) targets: OnceLock<FxHashMap<TargetId, Arc<Target>>>,
}

/// A request that a target has admitted.
struct Visit {
    fence: Arc<Fence>,
    target: Arc<Target>,
    pass: Pass,
    _ticket: Ticket,
}

/// Takes the value out of a result, or answers the request with its error and returns.
macro_rules! or_fail {
    ($request:expr, $result:expr) => {
        match $result {
            Ok(value) => value,
            Err(error) => return $request.fail(error),
        }
    };
}

impl Service for Objects {
    fn handle(self: Arc<Self>, request: Request) {
        self.fairness.clone().pass(request, move |request| self.serve(request));
    }
}

impl Objects {
    fn serve(&self, request: Request) {
        match request.op() {
            Read::OP => self.start(request, Visit::read),
            Write::OP => self.start(request, Visit::write),
            Alter::OP => self.start(request, Visit::alter),
            Stat::OP => self.start(request, Visit::stat),
            Snapshot::OP => self.start(request, Visit::snapshot),
            Seek::OP => self.start(request, Visit::seek),
            Destroy::OP => self.start(request, Visit::destroy),
            ListObjects::OP => self.start(request, Visit::list),
            ProbeObjects::OP => self.start(request, Visit::probe),
            MoveObject::OP => self.start(request, Visit::rename),
            GetClock::OP => clock(request),
            Sink::OP => sink(request),
            Source::OP => source(request),
            other => request.fail(FsError::UnknownOperation(other)),
        }
    }

    fn start<C: ObjectCall, F: Future<Output = ()> + Send + 'static>(
        &self,
        request: Request,
        serve: fn(Visit, Request, C) -> F,
    ) {
        let call = or_fail!(request, request.decode::<C>());
        or_fail!(request, call.check(request.connection().role()));
        let (pass, id) = call.route();
        let target = self.targets.get().and_then(|targets| targets.get(&id));
        let target = or_fail!(request, target.ok_or(FsError::UnknownTarget(id))).clone();
        let ticket = if call.payload_bytes() == 0 { target.admit_query() } else { target.admit() };
        let _ticket = or_fail!(request, ticket);
        let visit = Visit { fence: self.fence.clone(), target, pass, _ticket };

        let small = call.payload_bytes() <= INLINE_BYTES;
        let work = async move {
            or_fail!(request, visit.fence.catch_up(pass.epoch).await);
            serve(visit, request, call).await;
        };
        begin(work, small);
    }
}

/// Most small requests reach a disk thread, or their end, without waiting: they need no task.
fn begin(work: impl Future<Output = ()> + Send + 'static, small: bool) {
    if small {
        plait_host::start(&Handle::current(), work);
    } else {
        plait_host::spawn(work);
    }
}

fn clock(request: Request) {
    let GetClock = or_fail!(request, request.decode());
    request.reply::<GetClock>(Ok(plait_host::wall_clock().into()));
}

fn sink(mut request: Request) {
    let Sink { length } = or_fail!(request, request.decode());
    let work = async move {
        let got = or_fail!(request, request.payload().await).len();
        request.reply::<Sink>(if got == length as usize {
            Ok(())
        } else {
            Err(FsError::BadMessage)
        });
    };
    begin(work, u64::from(length) <= INLINE_BYTES);
}

fn source(request: Request) {
    let Source { length } = or_fail!(request, request.decode());
    let work = async move {
        let mut buffer = or_fail!(request, request.buffer(length as usize).await);
        // A pooled buffer still holds what some file had.
        buffer.fill(0);
        request.reply_buffer::<Source>(&(), buffer);
    };
    begin(work, u64::from(length) <= INLINE_BYTES);
}

impl Visit {
    /// Runs `work` on a disk thread.
    fn on_disk(self, work: impl FnOnce(&Self) + Send + 'static) {
        self.target.clone().io.spawn(move || work(&self));
    }

    /// Runs `work` on a disk thread, for a request that has more to do after it.
    async fn await_disk<T: Send + 'static>(
        self,
        work: impl FnOnce(&Self) -> FsResult<T> + Send + 'static,
    ) -> FsResult<(Self, T)> {
        let target = self.target.clone();
        let done = target.io.run(move || work(&self).map(|found| (self, found)));
        done.await.unwrap_or(Err(FsError::Busy))
    }

    /// Checks, under the object's lock, that the caller may look at it.
    fn inspect(&self, object: &Object, wanted: &ObjectRef) -> FsResult<()> {
        self.fence.admit(self.pass.session)?;
        self.target.load(object, wanted)
    }

    /// Applies a change at most once, under the object's lock.
    fn edit(
        &self,
        object: &mut Object,
        wanted: &ObjectRef,
        tag: Tag,
        edit: &Edit<'_>,
        time: Option<Timestamp>,
    ) -> FsResult<ObjectStat> {
        let verdict = self.fence.begin(self.pass.session, (wanted.target, tag))?;
        let loaded = self.target.load(object, wanted);
        let blame = self.target.blame(wanted.id);
        if verdict == Verdict::AlreadyApplied {
            return loaded.and_then(|()| object.stat().map_err(blame));
        }
        let result =
            loaded.and_then(|()| self.apply(object, wanted.id, tag, edit, time).map_err(blame));
        let result = result.map_err(|error| match error {
            FsError::NoSpace => self.fence.found_full(self.pass.session, (wanted.target, tag)),
            error => error,
        });
        self.fence.finish(self.pass.session, (wanted.target, tag), &result);
        let stat = result?;
        if stat.length == 0 && matches!(edit, Edit::Alter(Alteration::Cut(_))) {
            self.target.forgive(wanted.id);
        }
        Ok(stat)
    }

    /// Applies a change that this server has not. A shared write may have been applied by the last.
    fn apply(
        &self,
        object: &mut Object,
        id: ObjectId,
        tag: Tag,
        edit: &Edit<'_>,
        time: Option<Timestamp>,
    ) -> io::Result<ObjectStat> {
        let (store, writer) = (&*self.target.store, (self.pass.session, tag));
        let (log, extent, data, mode) = match (&self.target.write_log, edit) {
            (Some(log), &Edit::Write { extents: &[extent], data, mode })
                if mode != WriteMode::Exclusive =>
            {
                (log, extent, data, mode)
            }
            _ => return object.edit(store, edit, time),
        };
        if let Some(stored) =
            object.holds_beneath(data, extent.offset, &log.overwritten(writer, id)?)?
        {
            // No byte changes, but the last server may have died before it set the length and time.
            return object.edit(
                store,
                &Edit::Write { extents: &[extent], data: &stored, mode },
                time,
            );
        }
        // A write that has room, as into what `fallocate` reserved, does not fail for the log's.
        let logged = log.append(writer, id, extent).ok();
        object
            .edit(store, edit, time)
            .inspect_err(|_| logged.into_iter().for_each(|n| log.retract(n)))
    }

    async fn read(self, request: Request, call: Read) {
        let (Read { object: wanted, extent, .. }, target) = (call, self.target.clone());
        or_fail!(request, target.reads.check());
        let mut buffer = or_fail!(request, request.buffer(extent.length as usize).await);
        let handle = or_fail!(request, target.object(wanted.id));
        if u64::from(extent.length) <= INLINE_BYTES
            && let Ok(object) = handle.try_read()
            && target.is_whole(&object, &wanted)
            && let Some(filled) = object.read_cached(&mut buffer, extent.offset)
        {
            or_fail!(request, self.fence.admit(self.pass.session));
            drop(object);
            buffer.truncate(filled);
            return request.reply_buffer::<Read>(&(), buffer);
        }
        let mut transfer = target.reads.add(request, buffer);
        let object = handle.read_owned().await;
        target.reads.await_turn(&mut transfer, extent.length as usize).await;
        target.io.spawn_transfer(move || {
            let Some(mut buffer) = transfer.take_buffer() else { return };
            let filled = self.inspect(&object, &wanted).and_then(|()| {
                object.read(&mut buffer, extent.offset).map_err(self.target.blame(wanted.id))
            });
            drop(object);
            let Some(request) = transfer.finish() else { return };
            buffer.truncate(or_fail!(request, filled));
            request.reply_buffer::<Read>(&(), buffer);
        });
    }

    async fn write(self, mut request: Request, call: Write) {
        let target = self.target.clone();
        or_fail!(request, target.writes.check());
        let data = or_fail!(request, request.payload().await);
        let length = data.len();
        if length as u64 != call.payload_bytes() {
            return request.fail(FsError::BadMessage);
        }
        let handle = or_fail!(request, target.object(call.object.id));
        let mut transfer = target.writes.add(request, data);
        let mut object = handle.write_owned().await;
        target.writes.await_turn(&mut transfer, length).await;
        let quick = length as u64 <= INLINE_BYTES && object.needs_no_read(&call.extents);
        let write = move || {
            let data = transfer.take_buffer();
            let result = data.as_ref().ok_or(FsError::Busy).and_then(|data| {
                let edit = Edit::Write { extents: &call.extents, data, mode: call.mode };
                self.edit(&mut object, &call.object, call.tag, &edit, call.time)
            });
            let writeback = object.take_writeback();
            move || {
                drop((object, data));
                if let Some(request) = transfer.finish() {
                    request.reply::<Write>(result);
                }
                match writeback {
                    Some((open, range)) if quick => {
                        self.on_disk(move |_| open.file.start_writeback(range));
                    }
                    Some((open, range)) => open.file.start_writeback(range),
                    None => {}
                }
            }
        };
        if quick { target.quick.spawn(write) } else { target.io.spawn_transfer(|| write()()) }
    }

    async fn alter(self, request: Request, call: Alter) {
        let Alter { tag, object: wanted, how, time, .. } = call;
        let mut object = or_fail!(request, self.target.object(wanted.id)).write_owned().await;
        let Alteration::Cut(length) = how else {
            return self.on_disk(move |visit| {
                let result = visit.edit(&mut object, &wanted, tag, &Edit::Alter(how), time);
                drop(object);
                request.reply::<Alter>(result);
            });
        };
        let (min_length, wanted) = (wanted.min_length, wanted.unchecked());
        let cut = self.await_disk(move |visit| {
            visit.inspect(&object, &wanted)?;
            let before = object.length();
            // An object that has lost its end must stay short, or the loss would read as zeros.
            let how =
                Alteration::Cut(if before < min_length { length.min(before) } else { length });
            let stat = visit.edit(&mut object, &wanted, tag, &Edit::Alter(how), time)?;
            if stat.length < before {
                visit.target.note_cut(wanted.id, stat.length);
            }
            Ok((stat, object))
        });
        let (visit, (stat, object)) = or_fail!(request, cut.await);
        // Still under the lock, so a repeat finds the outcome of the sync. An earlier failure
        // does not count: it says nothing of this cut, and the file could never be shrunk.
        let synced = match object.open().cloned() {
            Some(open) => visit.target.sync(wanted.id, open).await,
            None => Ok(()),
        };
        visit.fence.finish(visit.pass.session, (wanted.target, tag), &synced);
        drop(object);
        request.reply::<Alter>(synced.map(|()| stat));
    }

    async fn stat(self, request: Request, call: Stat) {
        let wanted = call.object.unchecked();
        let handle = or_fail!(request, self.target.object(wanted.id));
        let object = handle.clone().read_owned().await;
        let look = move |visit: &Self| {
            visit.inspect(&object, &wanted)?;
            if call.sync {
                visit.target.check_untouched(wanted.id, &object)?;
            }
            Ok((object.stat().map_err(visit.target.blame(wanted.id))?, object.open().cloned()))
        };
        if !call.sync {
            return self
                .on_disk(move |visit| request.reply::<Stat>(look(visit).map(|(stat, _)| stat)));
        }
        // The sync begins after `look` has let go of the object, so writes go on meanwhile, and
        // the answer does not count them.
        let (visit, (stat, open)) = or_fail!(request, self.await_disk(look).await);
        if let Some(open) = open.clone().filter(|_| plait_host::is_planted(Bug::ReplyBeforeSync)) {
            request.reply::<Stat>(Ok(stat));
            return drop(visit.target.sync(wanted.id, open).await);
        }
        if let Some(open) = open {
            or_fail!(request, visit.target.sync(wanted.id, open).await);
            or_fail!(request, visit.target.check_not_failed(wanted.id));
        }
        drop(handle);
        request.reply::<Stat>(Ok(stat));
    }

    async fn snapshot(self, request: Request, call: Snapshot) {
        let wanted = call.object.unchecked();
        let object = or_fail!(request, self.target.object(wanted.id)).read_owned().await;
        let look = self.await_disk(move |visit| {
            visit.inspect(&object, &wanted)?;
            Ok((object.stat().map_err(visit.target.blame(wanted.id))?, object))
        });
        let (_visit, (stat, _locked)) = or_fail!(request, look.await);
        request.reply::<Snapshot>(Ok(stat));
        tokio::time::sleep(call.pause).await;
    }

    async fn seek(self, request: Request, call: Seek) {
        let object = or_fail!(request, self.target.object(call.object.id)).read_owned().await;
        self.on_disk(move |visit| {
            or_fail!(request, visit.inspect(&object, &call.object));
            let found = object.seek(call.offset, call.hole);
            drop(object);
            request.reply::<Seek>(found.map_err(visit.target.blame(call.object.id)));
        });
    }

    async fn destroy(self, request: Request, call: Destroy) {
        let allowed = || self.fence.admit(self.pass.session);
        request.reply::<Destroy>(self.target.destroy(&call.objects, allowed).await);
    }

    async fn list(self, request: Request, call: ListObjects) {
        self.on_disk(move |visit| {
            request.reply::<ListObjects>(inventory::list(&*visit.target.store, call.from));
        });
    }

    async fn probe(self, request: Request, call: ProbeObjects) {
        self.on_disk(move |visit| {
            let probe = |id| inventory::probe(&*visit.target.store, id);
            request.reply::<ProbeObjects>(call.objects.into_iter().map(probe).collect());
        });
    }

    async fn rename(self, request: Request, call: MoveObject) {
        let allowed = || self.fence.admit(self.pass.session);
        request.reply::<MoveObject>(self.target.rename((call.from, call.to), allowed).await);
    }
}
