//! What can be known of the kernel's copy of a file's size. No I/O.

use std::ops::RangeInclusive;

use plait_proto::MAX_FILE_BYTES;

/// The kernel never says what size it has, and drops some replies without a word, so this is a
/// range. Most of the time it is one number.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Bounds {
    now: Span,
    /// The sizes that a call which now holds the inode's lock may have found when it began.
    recent: Span,
    /// The greatest size given to the kernel since a lowering began.
    since_lowering: u64,
}

/// The least size and the greatest. It is a third smaller than a `RangeInclusive`, and every file
/// that the kernel has needs two.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Span(u64, u64);

fn widen(span: &mut Span, size: u64) {
    *span = Span(size.min(span.0), size.max(span.1));
}

impl Bounds {
    pub(super) fn exactly(size: u64) -> Self {
        Self { now: Span(size, size), recent: Span(size, size), since_lowering: size }
    }

    pub(super) fn unknown() -> Self {
        let any = Span(0, MAX_FILE_BYTES);
        Self { now: any, recent: any, since_lowering: 0 }
    }

    pub(super) fn floor(&self) -> u64 {
        self.now.0
    }

    pub(super) fn ceiling(&self) -> u64 {
        self.now.1
    }

    pub(super) fn now(&self) -> RangeInclusive<u64> {
        self.now.0..=self.now.1
    }

    pub(super) fn recent(&self) -> RangeInclusive<u64> {
        self.recent.0..=self.recent.1
    }

    /// The kernel may take this size, or may not.
    pub(super) fn offered(&mut self, size: u64) {
        widen(&mut self.now, size);
        widen(&mut self.recent, size);
        self.since_lowering = self.since_lowering.max(size);
    }

    /// The kernel is about to be raised to this size.
    pub(super) fn raising(&mut self, size: u64) {
        self.offered(size.max(self.floor()));
    }

    /// The kernel has at least this size.
    pub(super) fn raised(&mut self, size: u64) {
        self.raising(size);
        self.now.0 = size.max(self.floor());
    }

    pub(super) fn lowering(&mut self) {
        self.since_lowering = 0;
    }

    /// The kernel has been seen with no more than `size`, since [`lowering`](Self::lowering).
    pub(super) fn lowered(&mut self, size: u64) {
        let ceiling = self.since_lowering.max(size.min(self.ceiling()));
        self.offered(ceiling);
        self.now.1 = ceiling;
    }

    /// A call that holds the inode's lock is ending, so no other has looked at the size yet.
    pub(super) fn unlocking(&mut self) {
        self.recent = self.now;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_reply_may_be_dropped_and_a_notice_may_not() {
        let mut bounds = Bounds::exactly(10);
        bounds.offered(30);
        assert_eq!(bounds.now(), 10..=30);
        bounds.raised(30);
        bounds.raised(20);
        assert_eq!((bounds.now(), bounds.recent()), (30..=30, 10..=30));
        bounds.unlocking();
        assert_eq!(bounds.recent(), 30..=30);
    }

    #[test]
    fn a_lowering_keeps_what_was_given_meanwhile() {
        let mut bounds = Bounds::exactly(100);
        bounds.lowering();
        bounds.offered(5);
        bounds.raised(8);
        bounds.lowered(5);
        assert_eq!((bounds.now(), bounds.recent()), (8..=8, 5..=100));
        bounds.lowering();
        bounds.lowered(20);
        assert_eq!(bounds.now(), 8..=8, "it raises nothing");
    }
}
