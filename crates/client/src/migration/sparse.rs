//! Finds the data of a sparse file, with calls in proportion to its extents and not to its size.

use std::ops::Range;

use plait_proto::oss::{Pass, Seek};
use plait_proto::{FsError, FsResult, Stripe};

use super::{CHUNK_BYTES, HOLE_BYTES};
use crate::Client;
use crate::objects::{Striped, all};

/// A hole shorter than this is cheaper to read than to seek over.
const NEAR_BYTES: u64 = 64 << 10;

/// How far one object has been gone through, in its own offsets.
struct Cursor {
    stripe: Stripe,
    /// The next data, with the small holes in it. It is empty once there is no more.
    extent: Range<u64>,
    /// The length of the run of nearby extents that ends with `extent`.
    run_bytes: u64,
    end: u64,
}

/// Where a move reads from.
#[derive(Clone, Copy)]
pub(super) struct Source<'a> {
    pub client: &'a Client,
    pub pass: Pass,
    pub file: &'a Striped,
}

impl Cursor {
    /// Goes on to the first data behind the present extent.
    async fn seek(&mut self, Source { client, pass, file }: Source<'_>) -> FsResult<()> {
        let (object, from, block) = (file.locate(self.stripe), self.extent.end, HOLE_BYTES as u64);
        let seek = async |offset, hole| {
            let found = client.call_object(&object, &Seek { pass, object, offset, hole }).await?;
            if found.is_some_and(|found| found < offset) {
                Err(FsError::BadMessage)
            } else {
                Ok(found)
            }
        };
        let data = if from < self.end { seek(from, false).await? } else { None };
        let Some(data) = data.filter(|data| *data < self.end) else {
            self.extent = self.end..self.end;
            return Ok(());
        };
        let start = from.max(data - data % block);
        // Among many small holes, each step takes as much as all the steps before it.
        let run_bytes = if start - from < NEAR_BYTES { self.run_bytes } else { 0 };
        let hole = seek(data, true).await?.unwrap_or(self.end);
        let end = hole.max(data + 1).max(start + run_bytes.min(CHUNK_BYTES));
        self.extent = start..end.min(self.end).next_multiple_of(block).min(self.end);
        self.run_bytes = run_bytes + (self.extent.end - start);
        Ok(())
    }

    /// Takes the data that lies below `end` in the file, as ranges of the file.
    async fn take(&mut self, source: Source<'_>, end: u64) -> FsResult<Vec<Range<u64>>> {
        let mut ranges = Vec::new();
        while let Some(start) = self.next_data() {
            let most = end.min(start.saturating_add(self.extent.end - self.extent.start));
            let Some(piece) = source.file.layout.pieces(start..most).next() else { break };
            self.extent.start += piece.file.end - start;
            ranges.push(piece.file);
            if self.extent.is_empty() {
                self.seek(source).await?;
            }
        }
        Ok(ranges)
    }

    fn next_data(&self) -> Option<u64> {
        (!self.extent.is_empty()).then(|| self.stripe.file_offset(self.extent.start))
    }
}

/// The data of a file that is yet to be copied.
pub(super) struct Remaining(Vec<Cursor>);

impl Remaining {
    pub(super) async fn find(source: Source<'_>, range: Range<u64>) -> FsResult<Self> {
        let cursor = |(stripe, span): (Stripe, Range<u64>)| async move {
            let extent = span.start..span.start;
            let mut cursor = Cursor { stripe, extent, run_bytes: 0, end: span.end };
            cursor.seek(source).await.map(|()| cursor)
        };
        all(Vec::from_iter(source.file.layout.spans(range).map(cursor))).await.map(Self)
    }

    pub(super) fn start(&self) -> Option<u64> {
        self.0.iter().filter_map(Cursor::next_data).min()
    }

    /// Takes the data below `end`, in order, with ranges that touch joined.
    pub(super) async fn take(&mut self, source: Source<'_>, end: u64) -> FsResult<Vec<Range<u64>>> {
        let takes = Vec::from_iter(self.0.iter_mut().map(|cursor| cursor.take(source, end)));
        let ranges = all(takes).await?.into_iter().flatten();
        Ok(rangemap::RangeSet::from_iter(ranges).into_iter().collect())
    }
}
