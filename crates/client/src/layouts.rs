//! Lets the cached files that have equal layouts share one copy. Targets take turns, so a
//! filesystem has few layouts, and each is a large part of a file's memory. No I/O.

use std::hash::BuildHasher;
use std::sync::{Arc, Weak};

use plait_host::Sharded;
use plait_proto::Layout;
use rustc_hash::FxBuildHasher;

const SLOTS_PER_SHARD: usize = 32;

/// Remembers the last layout of each slot, for as long as some file has it.
#[derive(Default)]
pub(crate) struct Layouts(Sharded<[Weak<Layout>; SLOTS_PER_SHARD]>);

impl Layouts {
    pub(crate) fn share(&self, layout: &mut Arc<Layout>) {
        let hash = FxBuildHasher.hash_one(&**layout);
        let slot = &mut self.0.lock(hash)[hash as usize % SLOTS_PER_SHARD];
        match slot.upgrade() {
            Some(known) if known == *layout => *layout = known,
            _ => *slot = Arc::downgrade(layout),
        }
    }
}

#[cfg(test)]
mod tests {
    use plait_proto::{Component, TargetId};

    use super::*;

    #[test]
    fn only_equal_layouts_are_shared() {
        let layouts = Layouts::default();
        let on = |target| {
            let targets = vec![TargetId(target)];
            let part = Component { end: u64::MAX, stripe_bytes: 1 << 20, targets, pool: None };
            let mut layout = Arc::new(Layout::try_from(vec![part]).unwrap());
            layouts.share(&mut layout);
            layout
        };
        assert!(Arc::ptr_eq(&on(7), &on(7)));
        let more_than_the_slots = Vec::from_iter((0..5000).map(on));
        for (target, layout) in (0..).zip(more_than_the_slots) {
            assert_eq!(layout.components()[0].targets, [TargetId(target)]);
        }
    }
}
