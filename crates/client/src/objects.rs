//! Striped I/O: one range of a file becomes calls to its targets, all at once.

use std::ops::Range;
use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use bytes::Bytes;
use futures_util::future::join_all;
use plait_proto::jobs::Counts;
use plait_proto::oss::{
    Extent, MAX_ITEMS, ObjectRef, ObjectStat, Pass, Read, Seek, Write, WriteMode,
};
use plait_proto::{
    Attr, Call, FsError, FsResult, Ino, Layout, MAX_PAYLOAD_BYTES, Objects, Piece, Stripe,
    StripeId, Timestamp,
};
use rustc_hash::FxHashMap;

use crate::Client;
use crate::cancel::unless_cancelled;
use crate::data_cache::zeros;

/// More parts than this are cheaper to copy together than to gather.
const MAX_PARTS: usize = 64;
const MOST: u64 = MAX_PAYLOAD_BYTES as u64;

/// Pieces of a file by their offsets, with zeros for the holes, and where the bytes that the
/// objects had end.
pub(crate) type Found = (Vec<(u64, Bytes)>, u64);

/// Where a file's objects are.
#[derive(Clone)]
pub(crate) struct Striped {
    pub ino: Ino,
    pub layout: Arc<Layout>,
    pub objects: Arc<Objects>,
}

impl Striped {
    pub(crate) fn of(attr: &Attr) -> Option<Self> {
        let (layout, objects) = (attr.file()?.layout.clone(), attr.objects()?.clone());
        Some(Self { ino: attr.ino, layout, objects })
    }

    /// Whether the bytes below `end` may be written without asking the MDS.
    pub(crate) fn reaches(&self, end: u64) -> bool {
        self.layout.components_for(end) <= self.objects.components
    }

    /// Where the components that may have objects end.
    pub(crate) fn reach(&self) -> u64 {
        let reached = self.layout.components().iter().take(self.objects.components.into());
        reached.map(|part| part.end).max().unwrap_or(0)
    }

    pub(crate) fn locate(&self, stripe: Stripe) -> ObjectRef {
        self.objects.locate(self.ino, stripe)
    }
}

/// Pieces of one object, in order, that fit one call.
pub(crate) struct Parcel {
    pub stripe: Stripe,
    pub pieces: Vec<Piece>,
    pub bytes: u64,
}

fn length(piece: &Piece) -> u64 {
    piece.file.end - piece.file.start
}

/// Sorts the bytes of `ranges`, which rise, into as few parcels as will hold them.
pub(crate) fn parcels(
    layout: &Layout,
    ranges: impl IntoIterator<Item = Range<u64>>,
) -> Vec<Parcel> {
    let mut parcels = Vec::<Parcel>::new();
    let mut open = FxHashMap::<StripeId, usize>::default();
    for mut piece in ranges.into_iter().flat_map(|range| layout.pieces(range)) {
        while !piece.file.is_empty() {
            let bytes = length(&piece).min(MOST);
            let fits = |at: &&usize| {
                parcels[**at].bytes + bytes <= MOST && parcels[**at].pieces.len() < MAX_ITEMS
            };
            let at = open.get(&piece.stripe.id).filter(fits).copied().unwrap_or_else(|| {
                parcels.push(Parcel { stripe: piece.stripe, pieces: Vec::new(), bytes: 0 });
                open.insert(piece.stripe.id, parcels.len() - 1);
                parcels.len() - 1
            });
            parcels[at].bytes += bytes;
            parcels[at]
                .pieces
                .push(Piece { file: piece.file.start..piece.file.start + bytes, ..piece });
            piece.file.start += bytes;
            piece.object_offset += bytes;
        }
    }
    parcels
}

/// Joins extents that touch.
pub(crate) fn extents(parts: impl IntoIterator<Item = (u64, u64)>) -> Vec<Extent> {
    let mut extents = Vec::<Extent>::new();
    for (offset, length) in parts {
        match extents.last_mut() {
            Some(last) if last.end() == offset => last.length += length as u32,
            _ => extents.push(Extent { offset, length: length as u32 }),
        }
    }
    extents
}

pub(crate) fn gather(parts: Vec<Bytes>) -> Vec<Bytes> {
    if parts.len() > MAX_PARTS { vec![parts.concat().into()] } else { parts }
}

/// Lets every call end before the first error is returned, so that none is left in flight.
pub(crate) async fn all<T>(
    calls: impl IntoIterator<Item = impl Future<Output = FsResult<T>>>,
) -> FsResult<Vec<T>> {
    join_all(calls).await.into_iter().collect()
}

impl Client {
    pub(crate) async fn call_object<C: Call>(
        &self,
        object: &ObjectRef,
        call: &C,
    ) -> FsResult<C::Reply> {
        self.counters.oss_requests.fetch_add(1, Relaxed);
        let errand = self.jobs.errand();
        let answer = {
            let calling = pin!(self.servers.call_for(errand.key(), object.target, call, &[]));
            if C::OP == Seek::OP { unless_cancelled(calling).await? } else { calling.await }
        };
        errand.done(Some(object.target), Counts { metadata: 1, ..Counts::default() });
        Ok(answer?.0)
    }

    /// The pieces are consecutive, and cover `range`.
    pub(crate) async fn read_objects(
        &self,
        pass: Pass,
        file: &Striped,
        range: Range<u64>,
    ) -> FsResult<Found> {
        let is_whole = |piece: &Piece| piece.file == range && length(piece) <= MOST;
        let Some(piece) = file.layout.pieces(range.clone()).next().filter(is_whole) else {
            return Box::pin(self.read_parcels(pass, file, range)).await;
        };
        self.read_pieces(pass, file, &[piece]).await
    }

    async fn read_parcels(&self, pass: Pass, file: &Striped, range: Range<u64>) -> FsResult<Found> {
        let parcels = parcels(&file.layout, [range]);
        let mut reads = Vec::with_capacity(parcels.len());
        for parcel in &parcels {
            reads.push(self.read_pieces(pass, file, &parcel.pieces));
        }
        let (mut pieces, mut found_end) = (Vec::new(), 0);
        for (more, end) in all(reads).await? {
            pieces.extend(more);
            found_end = end.max(found_end);
        }
        pieces.sort_unstable_by_key(|(offset, _)| *offset);
        Ok((pieces, found_end))
    }

    /// Of one parcel. One range of a file is one range of each object.
    async fn read_pieces(&self, pass: Pass, file: &Striped, wanted: &[Piece]) -> FsResult<Found> {
        let Piece { stripe, object_offset: offset, .. } = wanted[0];
        let extent = Extent { offset, length: wanted.iter().map(length).sum::<u64>() as u32 };
        let call = Read { pass, object: file.locate(stripe), extent };
        self.counters.oss_requests.fetch_add(1, Relaxed);
        let errand = self.jobs.errand();
        let ((), mut bytes) =
            unless_cancelled(pin!(self.servers.call_for(errand.key(), stripe.target, &call, &[])))
                .await??;
        let read_bytes = bytes.len() as u64;
        self.counters.oss_read_bytes.fetch_add(read_bytes, Relaxed);
        errand.done(Some(stripe.target), Counts { reads: 1, read_bytes, ..Counts::default() });
        let (mut pieces, mut found_end) = (Vec::with_capacity(wanted.len()), 0);
        for piece in wanted {
            let found = bytes.split_to(bytes.len().min(length(piece) as usize));
            let end = piece.file.start + found.len() as u64;
            if !found.is_empty() {
                found_end = end;
                pieces.push((piece.file.start, found));
            }
            pieces.extend(zeros(end..piece.file.end));
        }
        if bytes.is_empty() { Ok((pieces, found_end)) } else { Err(FsError::BadMessage) }
    }

    pub(crate) async fn write_parcel(
        &self,
        pass: Pass,
        file: &Striped,
        (parcel, payload): (&Parcel, Vec<Bytes>),
        time: Option<Timestamp>,
        mode: WriteMode,
    ) -> FsResult<ObjectStat> {
        let extents =
            extents(parcel.pieces.iter().map(|piece| (piece.object_offset, length(piece))));
        let slot = self.servers.slot(parcel.stripe.target).await;
        let object = file.locate(parcel.stripe);
        let call = Write { pass, tag: slot.tag(), object, extents, time, mode };
        self.counters.oss_requests.fetch_add(1, Relaxed);
        self.counters.oss_written_bytes.fetch_add(parcel.bytes, Relaxed);
        let errand = self.jobs.errand();
        let (stat, _) =
            self.servers.call_for(errand.key(), object.target, &call, &gather(payload)).await?;
        let counts = Counts { writes: 1, written_bytes: parcel.bytes, ..Counts::default() };
        errand.done(Some(object.target), counts);
        Ok(stat)
    }
}
