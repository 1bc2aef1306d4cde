//! Copies a file to the objects of another layout. It holds no lease: the MDS says at the end
//! whether the copy is still the file.

mod sparse;

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use plait_host::{Instant, Watch};
use plait_proto::oss::{Pass, Stat, WriteMode};
use plait_proto::rights::Caller;
use plait_proto::storage::{
    BLOCK_TERM, BeginMove, EndMove, KeepMove, Move, MoveTicket, StorageError,
};
use plait_proto::{
    FsError, FsResult, Ino, MAX_PAYLOAD_BYTES, ObjectSize, Objects, Stripe, StripeId, Timestamp,
};
use tokio::sync::Semaphore;

use self::sparse::{Remaining, Source};
use crate::Client;
use crate::objects::{Parcel, Striped, all, parcels};

const CHUNK_BYTES: u64 = MAX_PAYLOAD_BYTES as u64;
/// Copied at once for one file, and in chunks for all files together.
const WINDOW_BYTES: u64 = 16 * CHUNK_BYTES;
const MAX_CHUNKS: usize = 64;
/// In a sparse file, zeros of this size stay holes.
const HOLE_BYTES: usize = 4096;
const KEEP_EVERY: Duration = Duration::from_secs(2);
const SYNC_PATIENCE: Duration = Duration::from_secs(300);
/// For an earlier move of the same file to end.
const TURN_PATIENCE: Duration = Duration::from_secs(3);

pub(crate) struct Moves {
    /// A copy counts towards no quota, so a client makes one of each file at most.
    files: Watch<BTreeSet<Ino>>,
    chunks: Semaphore,
}

impl Default for Moves {
    fn default() -> Self {
        Self { files: Watch::default(), chunks: Semaphore::new(MAX_CHUNKS) }
    }
}

struct Turn(Client, Ino);

impl Drop for Turn {
    fn drop(&mut self) {
        self.0.moves.files.update(|files| _ = files.remove(&self.1));
    }
}

/// A move under way. Dropping it between steps gives it up.
pub struct Migration {
    client: Client,
    _turn: Turn,
    /// `None` once it has ended.
    ticket: Option<MoveTicket>,
    pass: Pass,
    caller: Caller,
    from: Striped,
    to: Striped,
    sources: Vec<Stripe>,
    written: Timestamp,
    is_sparse: bool,
    /// What is yet to be copied.
    rest: Range<u64>,
    /// Of a sparse file, from the first step on: where that has data.
    data: Option<Remaining>,
    /// The new objects, and how long they must be.
    made: BTreeMap<StripeId, (Stripe, u64)>,
    kept: Instant,
    /// Bytes so far, and about how many there will be.
    pub copied: u64,
    pub total: u64,
}

/// The parts of `data`, which lies at `offset`, that are not holes.
fn filled(offset: u64, data: &[u8]) -> Vec<Range<u64>> {
    let mut ranges = Vec::<Range<u64>>::new();
    for (block, start) in data.chunks(HOLE_BYTES).zip((offset..).step_by(HOLE_BYTES)) {
        let end = start + block.len() as u64;
        match ranges.last_mut() {
            _ if block.iter().all(|byte| *byte == 0) => {}
            Some(last) if last.end == start => last.end = end,
            _ => ranges.push(start..end),
        }
    }
    ranges
}

impl Client {
    async fn turn_to_move(&self, ino: Ino) -> Turn {
        let mut is_ours = false;
        while !is_ours {
            self.moves.files.wait_for(|files| (!files.contains(&ino)).then_some(())).await;
            self.moves.files.update(|files| is_ours = files.insert(ino));
        }
        Turn(self.clone(), ino)
    }

    /// `None` if there was nothing to copy, and the file has its new layout.
    pub async fn begin_move(&self, call: BeginMove) -> FsResult<Option<Migration>> {
        self.check_writable()?;
        let turn = tokio::time::timeout(TURN_PATIENCE, self.turn_to_move(call.ino)).await;
        let turn = turn.map_err(|_| StorageError::BeingMoved)?;
        let answer = self.ask(&call).await?;
        let Some(Move { ticket, from: attr, to, epoch }) = answer.reply else { return Ok(None) };
        let (from, file) = Striped::of(&attr).zip(attr.file()).ok_or(FsError::BadMessage)?;
        let end = from.reach().min(attr.size);
        let objects = Objects::new(ticket.generation);
        Ok(Some(Migration {
            client: self.clone(),
            _turn: turn,
            ticket: Some(ticket),
            pass: Pass { session: answer.origin.session, epoch },
            caller: call.caller,
            to: Striped { ino: attr.ino, layout: to, objects: objects.into() },
            from,
            sources: attr.stripes().collect(),
            written: file.written,
            is_sparse: attr.data_bytes() < end,
            rest: 0..end,
            data: None,
            made: BTreeMap::new(),
            kept: Instant::now(),
            copied: 0,
            total: attr.data_bytes().min(end),
        }))
    }
}

impl Migration {
    pub fn caller(&self) -> &Caller {
        &self.caller
    }

    /// Copies about `bytes`, and ends the move if that is all. Says whether it has ended.
    pub async fn step(&mut self, bytes: u64) -> FsResult<bool> {
        let (client, ticket) = (self.client.clone(), self.ticket.ok_or(FsError::Invalid)?);
        let keep = async || client.ask(&KeepMove(ticket)).await.map(drop);
        if self.kept.elapsed() > KEEP_EVERY {
            keep().await?;
            self.kept = Instant::now();
        }
        let stripes = self.sources.iter().copied().chain(self.to.layout.stripes());
        let targets = BTreeSet::from_iter(stripes.map(|stripe| stripe.target));
        let began = Instant::now();
        let syncing = AtomicBool::new(false);
        // Writers must not wait for a copy that has stalled. Only a sync can rightly take long.
        let keeping = async {
            loop {
                tokio::time::sleep(KEEP_EVERY).await;
                let patience = if syncing.load(Relaxed) { SYNC_PATIENCE } else { BLOCK_TERM };
                let is_away = targets.iter().any(|target| client.servers.is_cut_off(*target));
                if began.elapsed() < patience && !is_away {
                    drop(keep().await);
                }
            }
        };
        let work = async {
            self.advance(bytes).await?;
            syncing.store(true, Relaxed);
            if self.rest.is_empty() { self.sync().await.map(Some) } else { Ok(None) }
        };
        let copied = tokio::select! {
            biased;
            copied = work => copied,
            never = keeping => never,
        };
        let sizes = match copied {
            Ok(None) => return Ok(false),
            Ok(sizes) => sizes,
            // The old objects go when the file is cut or removed.
            Err(error) => return keep().await.and(Err(error)),
        };
        self.ticket = None;
        client.ask(&EndMove { ticket, sizes, caller: self.caller.clone() }).await.map(|_| true)
    }

    async fn advance(&mut self, bytes: u64) -> FsResult<()> {
        let source = Source { client: &self.client, pass: self.pass, file: &self.from };
        if self.is_sparse && self.data.is_none() {
            let data = self.data.insert(Remaining::find(source, self.rest.clone()).await?);
            self.rest.start = data.start().unwrap_or(self.rest.end);
        }
        let Range { start, end } = self.rest;
        let bytes = bytes.clamp(1, WINDOW_BYTES).next_multiple_of(HOLE_BYTES as u64);
        let end = end.min(start + bytes);
        let ranges = match &mut self.data {
            Some(data) => data.take(source, end).await?,
            None => Vec::from([Range { start, end }]),
        };
        let chunks = ranges.into_iter().flat_map(|Range { start, end }| {
            (start..end).step_by(MAX_PAYLOAD_BYTES).map(move |at| at..end.min(at + CHUNK_BYTES))
        });
        let copies = Vec::from_iter(chunks.map(|chunk| self.copy(chunk)));
        for Parcel { stripe, pieces, bytes } in all(copies).await?.into_iter().flatten() {
            let ends = pieces.iter().map(|piece| stripe.length_at(piece.file.end));
            let (_, length) = self.made.entry(stripe.id).or_insert((stripe, 0));
            *length = ends.fold(*length, u64::max);
            self.copied += bytes;
        }
        self.rest.start =
            self.data.as_ref().map_or(Some(end), Remaining::start).unwrap_or(self.rest.end);
        Ok(())
    }

    async fn copy(&self, chunk: Range<u64>) -> FsResult<Vec<Parcel>> {
        let (client, start) = (&self.client, chunk.start);
        let _memory = client.moves.chunks.acquire().await;
        let (pieces, _) = client.read_objects(self.pass, &self.from, chunk.clone()).await?;
        let mut parts = Vec::from_iter(pieces.into_iter().map(|(_, bytes)| bytes));
        let data: Bytes = if parts.len() == 1 { parts.remove(0) } else { parts.concat().into() };
        let ranges = if self.is_sparse { filled(start, &data) } else { vec![chunk] };
        let parcels = parcels(&self.to.layout, ranges);
        let part = |file: &Range<u64>| {
            data.slice((file.start - start) as usize..(file.end - start) as usize)
        };
        let mut writes = Vec::new();
        for parcel in &parcels {
            let payload = parcel.pieces.iter().map(|piece| part(&piece.file)).collect();
            let time = Some(self.written);
            writes.push(client.write_parcel(
                self.pass,
                &self.to,
                (parcel, payload),
                time,
                WriteMode::Exclusive,
            ));
        }
        all(writes).await.map(|_| parcels)
    }

    /// The old objects too: a target that has lost writes tells the MDS before it answers a sync.
    async fn sync(&self) -> FsResult<BTreeMap<StripeId, ObjectSize>> {
        let sync = |(object, length): (_, u64)| async move {
            let call = Stat { pass: self.pass, object, sync: true };
            let stat = self.client.call_object(&object, &call).await?;
            let size = ObjectSize { durable_bytes: stat.length, blocks: stat.blocks };
            if stat.length < length {
                return Err(FsError::ObjectLost(object.target));
            }
            Ok((object.id.stripe, size))
        };
        let new = self.made.values().map(|(stripe, length)| (self.to.locate(*stripe), *length));
        let old = self.sources.iter().map(|stripe| (self.from.locate(*stripe), 0));
        let sizes = all(Vec::from_iter(new.chain(old).map(sync))).await?;
        Ok(sizes.into_iter().take(self.made.len()).collect())
    }
}

impl Drop for Migration {
    fn drop(&mut self) {
        if let Some(ticket) = self.ticket {
            let client = self.client.clone();
            let call = EndMove { ticket, sizes: None, caller: std::mem::take(&mut self.caller) };
            self.client.start(async move { drop(client.ask(&call).await) });
        }
    }
}
