//! The cached bytes of one file, as pieces that never overlap. No I/O.

use std::collections::BTreeMap;
use std::ops::Range;

use bytes::Bytes;

#[derive(Default)]
pub(crate) struct Extents(BTreeMap<u64, Bytes>);

impl Extents {
    /// The pieces that overlap `range`, whole.
    fn touching(&self, range: &Range<u64>) -> impl Iterator<Item = (u64, &Bytes)> {
        let before = self.0.range(..range.start).next_back();
        let reaches = |(start, bytes): &(&u64, &Bytes)| **start + bytes.len() as u64 > range.start;
        let before = before.filter(reaches).filter(|_| !range.is_empty());
        let within = self.0.range(range.start..range.end.max(range.start));
        before.into_iter().chain(within).map(|(start, bytes)| (*start, bytes))
    }

    pub(crate) fn gaps(&self, range: Range<u64>) -> Vec<Range<u64>> {
        let (mut gaps, mut at) = (Vec::new(), range.start);
        for (start, bytes) in self.touching(&range) {
            gaps.extend((at < start).then_some(at..start));
            at = start + bytes.len() as u64;
        }
        gaps.extend((at < range.end).then_some(at..range.end));
        gaps
    }

    /// The bytes of `range`, if they are all here.
    pub(crate) fn get(&self, range: Range<u64>) -> Option<Vec<Bytes>> {
        let (mut parts, mut at) = (Vec::new(), range.start);
        for (start, bytes) in self.touching(&range) {
            let end = range.end.min(start + bytes.len() as u64);
            parts.push(bytes.slice(at.checked_sub(start)? as usize..(end - start) as usize));
            at = end;
        }
        (at >= range.end).then_some(parts)
    }

    /// What there is of `range`.
    pub(crate) fn known(&self, range: Range<u64>) -> Vec<(u64, Bytes)> {
        let clip = |(start, bytes): (u64, &Bytes)| {
            let (from, to) = (start.max(range.start), range.end.min(start + bytes.len() as u64));
            (from, bytes.slice((from - start) as usize..(to - start) as usize))
        };
        self.touching(&range).map(clip).collect()
    }

    pub(crate) fn remove(&mut self, range: Range<u64>) {
        let starts: Vec<_> = self.touching(&range).map(|(start, _)| start).collect();
        for start in starts {
            let Some(bytes) = self.0.remove(&start) else { continue };
            if start < range.start {
                self.0.insert(start, bytes.slice(..(range.start - start) as usize));
            }
            if start + bytes.len() as u64 > range.end {
                self.0.insert(range.end, bytes.slice((range.end - start) as usize..));
            }
        }
    }

    /// Puts `bytes` over whatever is there.
    pub(crate) fn write(&mut self, offset: u64, bytes: Bytes) {
        if !bytes.is_empty() {
            self.remove(offset..offset + bytes.len() as u64);
            self.0.insert(offset, bytes);
        }
    }

    pub(crate) fn cover_with(&mut self, other: Self) {
        other.0.into_iter().for_each(|(offset, bytes)| self.write(offset, bytes));
    }

    /// Puts `bytes` under whatever is there.
    pub(crate) fn fill(&mut self, offset: u64, bytes: &Bytes) {
        for gap in self.gaps(offset..offset + bytes.len() as u64) {
            self.0.insert(
                gap.start,
                bytes.slice((gap.start - offset) as usize..(gap.end - offset) as usize),
            );
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn behaves_like_an_array(steps in prop::collection::vec((0..4u8, 0..64u64, 0..24u64), 1..80)) {
            let mut extents = Extents::default();
            let mut model = [None; 96];
            for (n, (kind, offset, length)) in steps.into_iter().enumerate() {
                let range = offset..offset + length;
                let bytes: Bytes = range.clone().map(|at| (at as u8) ^ (n as u8)).collect();
                let cells = model[offset as usize..range.end as usize].iter_mut().zip(bytes.clone());
                match kind {
                    0 => {
                        cells.for_each(|(cell, byte)| *cell = Some(byte));
                        extents.write(offset, bytes);
                    }
                    1 => {
                        cells.for_each(|(cell, byte)| *cell = cell.or(Some(byte)));
                        extents.fill(offset, &bytes);
                    }
                    2 => {
                        cells.for_each(|(cell, _)| *cell = None);
                        extents.remove(range);
                    }
                    _ => {
                        let wanted: Option<Vec<u8>> = cells.map(|(cell, _)| *cell).collect();
                        prop_assert_eq!(extents.get(range.clone()).map(|parts| parts.concat()), wanted);
                        let missing = range.clone().filter(|at| model[*at as usize].is_none());
                        prop_assert!(extents.gaps(range).into_iter().flatten().eq(missing));
                    }
                }
            }
        }
    }
}
