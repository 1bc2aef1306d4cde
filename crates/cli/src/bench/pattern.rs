//! What is written: bytes that tell their run, their client, their place and their version.

use bytes::Bytes;

/// Enough for `O_DIRECT` on any disk.
const ALIGNMENT: usize = 4096;

/// Memory that `O_DIRECT` accepts.
#[derive(Default)]
pub(super) struct Aligned(Vec<u8>);

impl Aligned {
    /// The first `length` bytes, with whatever they held.
    pub(super) fn first(&mut self, length: usize) -> &mut [u8] {
        if self.0.len() < length + ALIGNMENT {
            self.0 = vec![0; length + ALIGNMENT];
        }
        let start = self.start();
        &mut self.0[start..start + length]
    }

    pub(super) fn filled(length: usize, fill: impl FnOnce(&mut [u8])) -> Bytes {
        let mut memory = Self::default();
        fill(memory.first(length));
        let start = memory.start();
        Bytes::from(memory.0).slice(start..start + length)
    }

    fn start(&self) -> usize {
        self.0.as_ptr().addr().wrapping_neg() % ALIGNMENT
    }
}

/// The contents of one version of one block.
#[derive(Clone, Copy)]
pub(super) struct Pattern(u64);

/// SplitMix64.
fn mix(word: u64) -> u64 {
    let word = word.wrapping_add(0x9e37_79b9_7f4a_7c15);
    let word = (word ^ (word >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    let word = (word ^ (word >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
    word ^ (word >> 31)
}

impl Pattern {
    pub(super) fn new(seed: u64, client: u64, block: u64, version: u64) -> Self {
        Self([client, block, version].into_iter().fold(mix(seed), |key, part| mix(key ^ part)))
    }

    fn word(self, index: usize) -> [u8; 8] {
        mix(self.0.wrapping_add(index as u64)).to_le_bytes()
    }

    pub(super) fn fill(self, block: &mut [u8]) {
        let (words, rest) = block.as_chunks_mut();
        words.iter_mut().enumerate().for_each(|(index, word)| *word = self.word(index));
        rest.copy_from_slice(&self.word(words.len())[..rest.len()]);
    }

    /// The first byte of `block` that is wrong.
    pub(super) fn mismatch(self, block: &[u8]) -> Option<usize> {
        let words = block.as_chunks().0.iter().enumerate();
        let sound = words.take_while(|(index, word)| **word == self.word(*index)).count();
        (sound * 8..block.len()).find(|at| block[*at] != self.word(at / 8)[at % 8])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_wrong_byte_and_any_other_block_is_noticed() {
        let pattern = Pattern::new(1, 2, 3, 4);
        let block = Aligned::filled(29, |block| pattern.fill(block));
        assert_eq!((block.as_ptr().addr() % ALIGNMENT, pattern.mismatch(&block)), (0, None));
        for at in 0..block.len() {
            let mut damaged = block.to_vec();
            damaged[at] ^= 1;
            assert_eq!(pattern.mismatch(&damaged), Some(at));
        }
        for [a, b, c, d] in [[0, 2, 3, 4], [1, 0, 3, 4], [1, 2, 0, 4], [1, 2, 3, 3], [1, 3, 2, 4]] {
            assert!(Pattern::new(a, b, c, d).mismatch(&block).is_some());
        }
    }
}
