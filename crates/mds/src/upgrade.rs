//! Brings a store of an earlier format up to the present one, a step at a time.
//!
//! The directory's label gets the present format first, which keeps older servers out. The store
//! itself counts the steps that are complete. A step that was cut off is run again from its start,
//! so each must be safe to repeat.

use std::collections::BTreeMap;
use std::time::Instant;

use plait_disk::FORMAT_VERSION;
use plait_proto::quota::{Ownership, Usage};

use crate::records::{self, Count, Counter, Inode, legible};
use crate::store::{Batch, Store, StoreError, StoreResult};

/// The format that the records have reached. A store of format 1 lacks it.
pub(crate) const FORMAT: Counter = Counter(5);
const BATCH_RECORDS: usize = 4096;

struct Step {
    does: &'static str,
    run: fn(&Store) -> StoreResult<()>,
}

/// The first leads from format 1 to format 2, and so on.
const STEPS: [Step; FORMAT_VERSION as usize - 1] = [Step {
    does: "counting the quota totals again, with extended attributes",
    run: recount_usage,
}];

pub(crate) fn upgrade(store: &Store) -> StoreResult<()> {
    let found = store.read(&FORMAT)?.map_or(1, |Count(format)| format);
    if found > FORMAT_VERSION.into() {
        return Err(StoreError::NewerFormat(found));
    }
    for (Step { does, run }, to) in STEPS.iter().zip(2..).filter(|(_, to)| *to > found) {
        tracing::info!("upgrading the metadata store from format {} to {to}: {does}", to - 1);
        let began = Instant::now();
        run(store)?;
        let mut batch = Batch::new();
        records::put(&mut batch, &FORMAT, &Count(to))?;
        store.write(batch)?;
        store.sync()?;
        let seconds = began.elapsed().as_secs_f64();
        tracing::info!("the metadata store has format {to}, after {seconds:.1} s");
    }
    Ok(())
}

fn recount_usage(store: &Store) -> StoreResult<()> {
    let mut totals = BTreeMap::<Ownership, Usage>::new();
    for owner in store.keys::<Usage, _>(&()) {
        totals.insert(owner?, Usage::default());
    }
    for item in store.all::<Inode>() {
        // A damaged inode is for fsck to report.
        if let Some((_, Inode { attr, .. })) = legible(item)? {
            totals.entry(Ownership::of(&attr)).or_default().add(&attr);
        }
    }
    let mut batch = Batch::new();
    for (owner, usage) in totals {
        match usage.files {
            0 => records::delete::<Usage>(&mut batch, &owner),
            _ => records::put(&mut batch, &owner, &usage)?,
        }
        if batch.len() == BATCH_RECORDS {
            store.write(std::mem::take(&mut batch))?;
        }
    }
    store.write(batch)
}
