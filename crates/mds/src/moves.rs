//! Moving a file to another layout, as [`plait_proto::storage`] describes.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use plait_host::Instant;
use plait_net::Connection;
use plait_proto::storage::{
    BLOCK_TERM, BeginMove, EndMove, FileList, ListFiles, Move, MoveTicket, Placed, StorageError,
};
use plait_proto::{
    Attr, FsError, FsResult, Generation, Ino, Layout, ObjectSize, Objects, SessionId, StripeId,
    TargetId,
};

use crate::admin::read_aside;
use crate::records::{Garbage, Inode, Mover, Phase, legible};
use crate::request::{Context, Step, Stop};
use crate::state::{Mds, State};
use crate::tables::Txn;

/// A writer that waits for a move looks again after an eighth of its wait, within these bounds.
const SHORTEST_POLL: Duration = Duration::from_millis(2);
const LONGEST_POLL: Duration = Duration::from_millis(200);
/// One page of [`ListFiles`].
const PAGE_INODES: usize = 16_384;
const PAGE_BYTES: usize = 512 << 10;

/// Keeps writers from a file while its mover is heard from.
#[derive(Clone, Copy)]
pub(crate) struct Block {
    mover: SessionId,
    generation: Generation,
    until: Instant,
}

pub(crate) fn names_target(attr: &Attr, target: TargetId) -> bool {
    let mut parts = attr.file().into_iter().flat_map(|file| file.layout.components());
    parts.any(|part| part.targets.contains(&target))
}

/// Whether every byte that the file may have in objects has the same place in `layout`.
fn stays_put(attr: &Attr, layout: &Layout) -> bool {
    let reached = attr.objects().map_or(0, |objects| objects.components);
    attr.stripes().eq(layout.stripes().take_while(|stripe| stripe.id.component < reached))
}

fn placed(attr: &Attr) -> Placed {
    let mut bytes = BTreeMap::<TargetId, u64>::new();
    for stripe in attr.stripes() {
        let size = attr.objects().and_then(|objects| objects.sizes.get(&stripe.id));
        let sum = bytes.entry(stripe.target).or_default();
        *sum = sum.saturating_add(size.map_or(0, |size| size.blocks).saturating_mul(512));
    }
    let parts = attr.file().into_iter().flat_map(|file| file.layout.components());
    Placed { ino: attr.ino, bytes, pools: parts.filter_map(|part| part.pool.clone()).collect() }
}

impl State<'_> {
    fn losses(&self) -> (SessionId, u64) {
        (self.sessions.pass.session, self.mds.target_losses.load(SeqCst))
    }

    fn block(&mut self, ticket: &MoveTicket) -> Option<&mut Block> {
        let block = self.shards.of(ticket.ino).blocked.get_mut(&ticket.ino);
        block.filter(|block| block.generation == ticket.generation)
    }

    /// The new layout, if what has been copied to it is still the file's data.
    fn check_move(&mut self, mover: SessionId, ticket: &MoveTicket) -> FsResult<Arc<Layout>> {
        let key = (ticket.ino, ticket.generation);
        let version = self.file(ticket.ino)?.attr.file().map(|file| file.data_version);
        let is_own = matches!(self.tables.read(&key)?, Some(Mover(session)) if session == mover);
        let holds = is_own && version == Some(ticket.version) && ticket.losses == self.losses();
        let layout = self.tables.read(&key)?.map(|Garbage(layout)| layout);
        let placement = &self.mds.targets.read().placement;
        let is_open =
            |layout: &Arc<Layout>| layout.stripes().all(|s| placement.takes_files(s.target));
        Ok(layout.filter(|layout| holds && is_open(layout)).ok_or(StorageError::Overtaken)?)
    }

    /// Lets the writers go on, and the copy be destroyed unless it is the file's.
    fn close_move(&mut self, mover: SessionId, ticket: &MoveTicket) -> FsResult<()> {
        if self.block(ticket).is_some() {
            self.shards.of(ticket.ino).blocked.remove(&ticket.ino);
        }
        let (key, mut txn) = ((ticket.ino, ticket.generation), Txn::default());
        if matches!(self.tables.read(&key)?, Some(Mover(session)) if session == mover) {
            txn.delete::<Mover>(&key);
        }
        self.commit(txn)
    }
}

impl Context<'_> {
    /// A writer waits outside the queue, since the move needs its turn there to end.
    pub(crate) fn await_mover(&mut self, ino: Ino) -> Step<()> {
        let Some(&block) = self.shards.of(ino).blocked.get(&ino) else { return Ok(()) };
        if self.now >= block.until || self.sessions.connection(block.mover).is_none() {
            self.shards.of(ino).blocked.remove(&ino);
            return Ok(());
        }
        self.admit([])?;
        Err(Stop::Wait(Some(self.now + (self.age() / 8).clamp(SHORTEST_POLL, LONGEST_POLL))))
    }

    fn begin_move(&mut self, mover: SessionId, call: &BeginMove) -> Step<Option<Move>> {
        let ino = call.ino;
        let attr = self.file(ino)?.attr;
        let file = attr.file().ok_or(FsError::Invalid)?;
        call.caller.check_owner_or_writer(&attr)?;
        let to = Arc::new(self.mds.targets.read().placement.relocate(&file.layout, &call.to)?);
        if to == file.layout {
            return Ok(None);
        }
        self.admit_change([ino])?;
        if stays_put(&attr, &to) {
            let mut inode = self.idle_file(ino)?;
            inode.attr.file_mut().ok_or(FsError::Invalid)?.layout = to;
            return Ok(self.update(inode).map(|()| None)?);
        }
        // From here on, any lease to write changes the version.
        let from = self.measured_file(ino)?.attr;
        let (generation, mut txn) = (Generation(self.tables.stamp()?.0), Txn::default());
        self.list_garbage(&mut txn, (ino, generation), to.clone());
        txn.put(&(ino, generation), &Mover(mover));
        self.commit(txn)?;
        if call.block {
            let block = Block { mover, generation, until: self.now + BLOCK_TERM };
            self.shards.of(ino).blocked.insert(ino, block);
        }
        let ticket =
            MoveTicket { ino, generation, version: file.data_version, losses: self.losses() };
        Ok(Some(Move { ticket, from, to, epoch: self.sessions.pass.epoch }))
    }

    fn switch(
        &mut self,
        mover: SessionId,
        EndMove { ticket, caller, .. }: &EndMove,
        sizes: &BTreeMap<StripeId, ObjectSize>,
    ) -> Step<()> {
        let MoveTicket { ino, generation, .. } = *ticket;
        if self.file(ino)?.attr.objects().is_some_and(|now| now.generation == generation) {
            return Ok(());
        }
        caller.check_owner_or_writer(&self.file(ino)?.attr)?;
        let layout = self.check_move(mover, ticket)?;
        if layout.stripes().filter(|stripe| sizes.contains_key(&stripe.id)).count() != sizes.len() {
            return Err(FsError::BadMessage.into());
        }
        self.admit_change([ino])?;
        let (mut inode, mut txn) = (self.idle_file(ino)?, Txn::default());
        self.abandon_objects(&mut txn, &inode)?;
        let file = inode.attr.file_mut().ok_or(FsError::Invalid)?;
        let components = sizes.keys().map(|id| id.component + 1).max().unwrap_or(1);
        let objects = Objects { generation, components, reserved: 0, sizes: sizes.clone() };
        file.objects.replace(objects.into()).ok_or(FsError::Invalid)?;
        file.layout = layout;
        txn.delete::<Garbage>(&(ino, generation));
        txn.delete::<Mover>(&(ino, generation));
        inode.phase = Phase::Settled;
        self.new_data_version(&mut inode)?;
        txn.update(inode);
        Ok(self.commit(txn)?)
    }
}

/// Moves run for the MDS itself, so that the mover's own mount is recalled like any other.
impl Mds {
    pub(crate) async fn begin_move(
        &self,
        of: &Connection,
        call: BeginMove,
    ) -> FsResult<Option<Move>> {
        let begun = self.run_aside(|cx| cx.begin_move(cx.sessions.of(of)?, &call)).await?;
        // No object may be made that a power loss would leave unclaimed.
        self.sync().await.map(|()| begun)
    }

    pub(crate) async fn keep_move(&self, of: &Connection, ticket: MoveTicket) -> FsResult<()> {
        let keep = |cx: &mut Context| {
            let (mover, until) = (cx.session, cx.now + BLOCK_TERM);
            cx.check_move(mover, &ticket)?;
            cx.block(&ticket).into_iter().for_each(|block| block.until = until);
            Ok(())
        };
        self.run(of, keep).await
    }

    pub(crate) async fn end_move(&self, of: &Connection, call: EndMove) -> FsResult<()> {
        let EndMove { ticket, sizes, .. } = &call;
        let end = |cx: &mut Context| {
            let mover = cx.sessions.of(of)?;
            let step = sizes.as_ref().map_or(Ok(()), |sizes| cx.switch(mover, &call, sizes));
            if matches!(step, Ok(()) | Err(Stop::Fail(_))) {
                cx.close_move(mover, ticket)?;
            }
            step
        };
        let ended = self.run_aside(end).await;
        ended.and(self.sync().await)
    }

    pub(crate) async fn list_files(&self, call: ListFiles) -> FsResult<FileList> {
        let store = self.tables.store.clone();
        let wanted = move |attr: &Attr| match call.target {
            Some(target) => names_target(attr, target),
            None => attr.objects().is_some(),
        };
        read_aside(move || {
            let (mut files, mut bytes) = (Vec::new(), 0);
            for (seen, item) in store.range::<Inode, _, _>(&(), &call.from).enumerate() {
                let Some((ino, inode)) = legible(item)? else { continue };
                if seen >= PAGE_INODES || bytes > PAGE_BYTES {
                    return Ok(FileList { files, next: Some(ino) });
                }
                let file = wanted(&inode.attr).then(|| placed(&inode.attr));
                bytes += file
                    .as_ref()
                    .map_or(0, |file| 24 + 12 * file.bytes.len() + 40 * file.pools.len());
                files.extend(file);
            }
            Ok(FileList { files, next: None })
        })
        .await
    }
}
