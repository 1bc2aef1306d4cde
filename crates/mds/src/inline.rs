//! The data of small files: one record for the whole, and patches over it.
//!
//! A file that is written at once takes one record and one read. A write to a part of a larger one
//! stores only the pieces that it touches, so its cost does not grow with the file.

use std::ops::Range;

use plait_proto::{Attr, FsResult, INLINE_BYTES, Ino};

use crate::records::{InlineData, Patch, Piece, Record, key_of};
use crate::store::{Store, StoreResult};
use crate::tables::{Tables, Txn};

/// Smaller pieces would make writes cheaper, and each read look for more of them.
const PIECE_BYTES: usize = 8 << 10;

/// Whether the MDS may have data of this inode.
pub(crate) fn has_data(attr: &Attr) -> bool {
    attr.size > 0 && attr.file().is_some_and(|file| file.objects.is_none())
}

/// The pieces of a file of this size that may have patches. Within one piece there are none.
pub(crate) fn pieces(size: u64) -> impl Iterator<Item = Piece> {
    let count = size.min(INLINE_BYTES).div_ceil(PIECE_BYTES as u64) as u8;
    (0..if count > 1 { count } else { 0 }).map(Piece)
}

fn span(Piece(index): Piece, length: usize) -> Range<usize> {
    let start = usize::from(index) * PIECE_BYTES;
    start..length.min(start + PIECE_BYTES)
}

impl Store {
    /// Applies the patches of a file of at most `size` bytes to the record of its whole.
    pub(crate) fn patched(&self, ino: Ino, whole: InlineData, size: u64) -> StoreResult<Vec<u8>> {
        let InlineData(mut data) = whole;
        for piece in pieces(size) {
            if let Some(Patch(bytes)) = self.read(&(ino, piece))? {
                let start = span(piece, 0).start;
                data.resize(data.len().max(start + bytes.len()), 0);
                data[start..start + bytes.len()].copy_from_slice(&bytes);
            }
        }
        Ok(data)
    }
}

impl Tables {
    /// The data that the MDS has of a file: none once it has objects.
    pub(crate) fn inline_data(&self, attr: &Attr) -> FsResult<Vec<u8>> {
        if has_data(attr) { self.stored_data(attr.ino, attr.size) } else { Ok(Vec::new()) }
    }

    /// What the MDS has under this number, of a file of at most `size` bytes.
    pub(crate) fn stored_data(&self, ino: Ino, size: u64) -> FsResult<Vec<u8>> {
        let Some(whole) = self.read(&ino)? else { return Ok(Vec::new()) };
        self.alarm.check(self.store.patched(ino, whole, size))
    }

    /// Replaces the data of a file that has had at most `size` bytes. Empty data takes no record.
    pub(crate) fn set_inline(
        &self,
        txn: &mut Txn,
        ino: Ino,
        size: u64,
        data: Vec<u8>,
    ) -> FsResult<()> {
        for key in pieces(size).map(|piece| (ino, piece)) {
            if self.alarm.check(self.store.get(Patch::TABLE, &key_of::<Patch>(&key)))?.is_some() {
                txn.delete::<Patch>(&key);
            }
        }
        match data.is_empty() {
            true => txn.delete::<InlineData>(&ino),
            false => txn.put(&ino, &InlineData(data)),
        }
        Ok(())
    }

    /// Lays `writes`, each an offset and bytes that end within [`INLINE_BYTES`], over the data of a
    /// small file.
    pub(crate) fn write_inline(
        &self,
        txn: &mut Txn,
        attr: &Attr,
        writes: &[(usize, &[u8])],
    ) -> FsResult<()> {
        let mut data = self.inline_data(attr)?;
        let has_record = !data.is_empty();
        for &(offset, bytes) in writes {
            data.resize(data.len().max(offset + bytes.len()), 0);
            data[offset..offset + bytes.len()].copy_from_slice(bytes);
        }
        let is_touched = |piece: &Piece| {
            let span = span(*piece, data.len());
            writes
                .iter()
                .any(|(offset, bytes)| *offset < span.end && span.start < offset + bytes.len())
        };
        let touched = Vec::from_iter(pieces(data.len() as u64).filter(is_touched));
        let bytes: usize = touched.iter().map(|piece| span(*piece, data.len()).len()).sum();
        if !has_record || touched.is_empty() || bytes > data.len() / 2 {
            return self.set_inline(txn, attr.ino, attr.size, data);
        }
        for piece in touched {
            txn.put(&(attr.ino, piece), &Patch(data[span(piece, data.len())].to_vec()));
        }
        Ok(())
    }
}
