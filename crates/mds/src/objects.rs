//! What the MDS does to a file's objects: measure, cut, promote and poll them.
//!
//! Each call carries the current epoch, so an object server has fenced every evicted writer
//! before it answers.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use plait_host::Instant;
use plait_proto::oss::{
    Alter, Alteration, Extent, MAX_PAUSE, ObjectRef, ObjectStat, Snapshot, Stat, Write, WriteMode,
};
use plait_proto::{Attr, FsError, FsResult, Generation, Ino, ObjectSize, Objects, Stamp, Stripe};
use rustc_hash::FxHashMap;

use crate::records::{Garbage, Phase};
use crate::state::Mds;
use crate::tables::Txn;

/// Calls in flight for one file.
const FAN_OUT: usize = 64;
/// A snapshot first keeps writers waiting for this long, and doubles that until it is enough.
const FIRST_PAUSE: Duration = Duration::from_millis(2);

/// Work that needs the object servers. The file is `busy` meanwhile, so it gains no writer.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Job {
    /// Learn the size and times from the objects, now that nobody writes them.
    Measure,
    /// Finish a shrink.
    Cut,
    /// Move the data from the MDS to objects, and let those below this offset be written.
    Promote(u64),
}

impl Job {
    pub(crate) fn needs_targets(self, attr: &Attr) -> bool {
        !matches!(self, Self::Promote(_)) || attr.objects().is_none() && attr.size > 0
    }
}

impl fmt::Display for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Measure => "learn the file's size from its objects",
            Self::Cut => "cut the file's objects",
            Self::Promote(_) => "move the file's data to objects",
        })
    }
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PollKind {
    /// Each object answers at a moment of its own.
    Plain,
    /// All answer for one moment, and writers wait a little for that.
    Snapshot,
}

pub(crate) type Stats = Vec<(Stripe, ObjectStat)>;

/// The polls of files that are being written, so that many `stat`s can share one.
#[derive(Default)]
pub(crate) struct Polls(Mutex<FxHashMap<Ino, Weak<SharedPoll>>>);

/// When the last poll began, of which data and kind, and what it found.
type SharedPoll = tokio::sync::Mutex<Option<(Instant, Stamp, PollKind, Stats)>>;

impl Polls {
    fn of(&self, ino: Ino) -> Arc<SharedPoll> {
        let mut polls = self.0.lock();
        polls.get(&ino).and_then(Weak::upgrade).unwrap_or_else(|| {
            let poll = Arc::default();
            polls.insert(ino, Arc::downgrade(&poll));
            poll
        })
    }

    pub(crate) fn prune(&self) {
        self.0.lock().retain(|_, poll| poll.strong_count() > 0);
    }
}

/// Calls `ask` for each object that the file may have.
async fn each_object<F: Future<Output = FsResult<ObjectStat>>>(
    attr: &Attr,
    ask: impl Fn(Stripe, ObjectRef) -> F,
) -> FsResult<Stats> {
    let Some(objects) = attr.objects() else { return Ok(Vec::new()) };
    let calls: Vec<_> = (attr.stripes())
        .map(|stripe| {
            let answer = ask(stripe, objects.locate(attr.ino, stripe));
            async move { Ok((stripe, answer.await?)) }
        })
        .collect();
    // Every call ends before the first error is returned: a job leaves nothing in flight.
    let answers: Vec<_> = stream::iter(calls).buffer_unordered(FAN_OUT).collect().await;
    stream::iter(answers).try_collect().await
}

impl Mds {
    async fn stat(&self, object: ObjectRef, sync: bool) -> FsResult<ObjectStat> {
        let pass = self.pass();
        Ok(self.servers.call(object.target, &Stat { pass, object, sync }, &[]).await?.0)
    }

    pub(crate) async fn stat_objects(&self, attr: &Attr) -> FsResult<Stats> {
        each_object(attr, |_, object| self.stat(object, false)).await
    }

    pub(crate) async fn sync_objects(&self, attr: &Attr) -> FsResult<Stats> {
        each_object(attr, |_, object| self.stat(object, true)).await
    }

    /// Each object stays as it answered for `pause`. So if all have answered within that time, they
    /// were all so when the last did. The same holds if two rounds find the same lengths.
    async fn snapshot_objects(&self, attr: &Attr) -> FsResult<Stats> {
        let (mut pause, mut lengths) = (FIRST_PAUSE, None);
        loop {
            let (began, pass) = (Instant::now(), self.pass());
            let ask = |_, object: ObjectRef| async move {
                Ok(self
                    .servers
                    .call(object.target, &Snapshot { pass, object, pause }, &[])
                    .await?
                    .0)
            };
            let stats = each_object(attr, ask).await?;
            let took = began.elapsed();
            let found =
                BTreeMap::from_iter(stats.iter().map(|(s, stat)| (s.id, stat.visible_length)));
            if took < pause || lengths.as_ref() == Some(&found) {
                return Ok(stats);
            }
            (pause, lengths) = (MAX_PAUSE.min(took * 2), Some(found));
        }
    }

    /// What the objects said at some moment after this call began.
    pub(crate) async fn poll(&self, attr: &Attr, kind: PollKind) -> FsResult<Stats> {
        let asked = Instant::now();
        let version = attr.file().ok_or(FsError::Invalid)?.data_version;
        let shared = self.polls.of(attr.ino);
        let mut last = shared.lock().await;
        match &*last {
            Some((began, of, done, stats)) if *began > asked && *of == version && *done >= kind => {
                Ok(stats.clone())
            }
            _ => {
                let began = Instant::now();
                let stats = match kind {
                    PollKind::Snapshot if attr.stripes().nth(1).is_some() => {
                        Box::pin(self.snapshot_objects(attr)).await?
                    }
                    _ => self.stat_objects(attr).await?,
                };
                *last = Some((began, version, kind, stats.clone()));
                Ok(stats)
            }
        }
    }

    /// Does a job for a file that the caller has marked busy, and clears the mark.
    pub(crate) async fn perform(&self, ino: Ino, job: Job) -> FsResult<()> {
        let result = match job {
            Job::Measure => self.measure(ino).await,
            Job::Cut => self.cut(ino).await,
            Job::Promote(end) => self.promote(ino, end).await,
        };
        // Objects are written again as soon as the mark is gone. Undone by a power loss, a
        // promotion would orphan those writes, and a cut would be repeated over them.
        let result = match (job, result) {
            (Job::Cut | Job::Promote(_), Ok(())) => self.sync().await,
            (_, result) => result,
        };
        let mut state = self.state();
        let shard = state.shards.of(ino);
        shard.busy.remove(&ino);
        shard.unpublished.remove(&ino);
        drop(state);
        self.freed.notify_waiters();
        result.inspect_err(|error| tracing::warn!(%ino, "cannot {job}: {error}"))
    }

    async fn measure(&self, ino: Ino) -> FsResult<()> {
        let attr = self.state().file(ino)?.attr;
        let stats = self.stat_objects(&attr).await?;
        let mut state = self.state();
        let mut inode = state.file(ino)?;
        for (stripe, stat) in &stats {
            inode.attr.absorb(*stripe, stat.length, stat, plait_host::wall_clock().into());
        }
        // A target that has lost writes may have lost whole objects, and the file's users are told.
        let has_lost_writes = inode.attr.lost != Stamp::default();
        if let Some(objects) = inode.attr.objects_mut().filter(|_| has_lost_writes) {
            let missing = stats.iter().filter(|(_, stat)| !stat.exists);
            missing.for_each(|(stripe, _)| objects.set_blocks(stripe.id, 0));
        }
        inode.phase = Phase::Measured;
        state.update(inode)
    }

    async fn cut(&self, ino: Ino) -> FsResult<()> {
        // Were the new size lost in a power cut, the short objects would count as damaged.
        self.sync().await?;
        let attr = self.state().file(ino)?.attr;
        let cut = |stripe: Stripe, object: ObjectRef| async move {
            let slot = self.servers.slot(object.target).await;
            let (pass, how) = (self.pass(), Alteration::Cut(stripe.length_at(attr.size)));
            let call = Alter { pass, tag: slot.tag(), object, how, time: None };
            Ok(self.servers.call(object.target, &call, &[]).await?.0)
        };
        let stats = each_object(&attr, cut).await?;
        let mut state = self.state();
        let mut inode = state.file(ino)?;
        if let Some(objects) = inode.attr.objects_mut() {
            for (stripe, stat) in &stats {
                // An object that is lost is no loss once all that it held has been cut off.
                if stripe.length_at(attr.size) == 0 {
                    objects.set_blocks(stripe.id, 0);
                }
                objects.observe(stripe.id, stat);
            }
        }
        inode.must_cut = false;
        state.update(inode)
    }

    async fn promote(&self, ino: Ino, end: u64) -> FsResult<()> {
        let existing = self.state().file(ino)?.attr.objects().cloned();
        let (objects, mut txn) = match existing {
            Some(_) => (None, Txn::default()),
            None => self.move_out(ino).await.map(|(objects, txn)| (Some(objects.into()), txn))?,
        };
        let mut state = self.state();
        let mut inode = state.file(ino)?;
        let file = inode.attr.file_mut().ok_or(FsError::Invalid)?;
        state.shards.of(ino).unpublished.insert(ino, file.clone());
        let objects = file.objects.take().or(objects).ok_or(FsError::Invalid)?;
        let objects = Arc::make_mut(file.objects.insert(objects));
        objects.components = objects.components.max(file.layout.components_for(end));
        inode.phase = Phase::Writing;
        state.new_data_version(&mut inode)?;
        txn.update(inode);
        state.commit(txn)
    }

    /// No inode refers to the object yet, so nothing else would notice if its target lost the write
    /// before the sync. A target reports a loss before it answers a sync.
    async fn write_durably(&self, object: ObjectRef, data: Bytes) -> FsResult<ObjectStat> {
        loop {
            let slot = self.servers.slot(object.target).await;
            let (pass, losses) = (self.pass(), self.target_losses.load(SeqCst));
            let extents = vec![Extent { offset: 0, length: data.len() as u32 }];
            let write = Write {
                pass,
                tag: slot.tag(),
                object,
                extents,
                time: None,
                mode: WriteMode::Exclusive,
            };
            self.servers.call(object.target, &write, std::slice::from_ref(&data)).await?;
            drop(slot);
            let stat = self.stat(object, true).await?;
            match self.target_losses.load(SeqCst) == losses {
                true if stat.length < data.len() as u64 => {
                    return Err(FsError::ObjectLost(object.target));
                }
                true => return Ok(stat),
                false => {}
            }
        }
    }

    /// Copies a small file's data to new objects. The transaction drops it from the MDS.
    async fn move_out(&self, ino: Ino) -> FsResult<(Objects, Txn)> {
        let (data, layout, generation) = {
            let mut state = self.state();
            let inode = state.file(ino)?;
            let data = state.tables.inline_data(&inode.attr)?;
            let layout = inode.attr.file().ok_or(FsError::Invalid)?.layout.clone();
            let generation = Generation(state.tables.stamp()?.0);
            if !data.is_empty() {
                // Garbage until the inode refers to it, in case we die first.
                let (mut txn, mut promoted) = (Txn::default(), inode);
                let file = promoted.attr.file_mut().ok_or(FsError::Invalid)?;
                file.objects = Some(Objects::new(generation).into());
                promoted.attr.size = data.len() as u64;
                state.abandon_objects(&mut txn, &promoted)?;
                state.commit(txn)?;
            }
            (data, layout, generation)
        };
        let mut objects = Objects::new(generation);
        let mut txn = Txn::default();
        if !data.is_empty() {
            // No object may be made that a power loss would leave unclaimed.
            self.sync().await?;
            let stripe = layout.stripe_at(0);
            let length = data.len() as u64;
            // The data may have been synced here, so it must be there before it is gone here.
            let stat = self.write_durably(objects.locate(ino, stripe), data.into()).await?;
            objects
                .sizes
                .insert(stripe.id, ObjectSize { durable_bytes: length, blocks: stat.blocks });
            txn.delete::<Garbage>(&(ino, generation));
            self.tables.set_inline(&mut txn, ino, length, Vec::new())?;
        }
        Ok((objects, txn))
    }
}
