//! Which pages may lack a write that came through the page cache. No I/O.
//!
//! The kernel copies such a write into its page, unlocks the page, and only then sends the request.
//! If we drop the page meanwhile and a reader fills it again, it has the bytes from before the write.
//! Cached writes to a file take turns, so only what has happened since the last one counts.

use std::ops::Range;

use rangemap::RangeSet;

use super::remember;

/// Exists from the first cached write under a lease.
#[derive(Default)]
pub(super) struct Refills {
    has_dropped: bool,
    /// What was filled after a drop began, and has not been dropped since.
    pages: RangeSet<u64>,
}

impl Refills {
    /// `is_dropping`: some pages of the file are being dropped right now.
    pub(super) fn filling(&mut self, pages: Range<u64>, is_dropping: bool) {
        if self.has_dropped || is_dropping {
            remember(&mut self.pages, pages);
        }
    }

    /// `is_unfilled`: nothing has been filled since the drop began.
    pub(super) fn dropped(&mut self, pages: Range<u64>, is_unfilled: bool) {
        self.has_dropped = true;
        if is_unfilled {
            self.pages.remove(pages);
        }
    }

    pub(super) fn overlap(&self, written: &Range<u64>) -> bool {
        self.pages.overlaps(written)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_page_that_was_filled_after_a_drop_may_lack_a_write() {
        let mut refills = Refills::default();
        refills.filling(0..10, false);
        assert!(!refills.overlap(&(0..30)));
        refills.filling(10..20, true);
        refills.dropped(0..30, false);
        refills.filling(20..30, false);
        assert_eq!([0..10, 10..11, 29..40].map(|it| refills.overlap(&it)), [false, true, true]);
        refills.dropped(0..30, true);
        assert!(!refills.overlap(&(0..30)));
    }
}
