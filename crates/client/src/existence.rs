//! Which objects of a file under Direct exist, so that one which is lost is not taken for a hole.
//!
//! A writer tells the MDS of each object that is new to it, before its write returns. The MDS
//! recalls nobody for that, so whoever meets an object that it has no record of asks first.

use std::collections::BTreeSet;
use std::ops::Range;
use std::pin::pin;

use plait_proto::change::Op;
use plait_proto::{FsResult, StripeId};

use crate::cancel::unless_cancelled;
use crate::data_cache::is_hole;
use crate::objects::{Found, Striped};
use crate::{Client, Hold};

/// The objects for `range` that are not known to exist.
fn unrecorded(file: &Striped, range: Range<u64>) -> impl Iterator<Item = StripeId> {
    let stripes = file.layout.pieces(range).map(|piece| piece.stripe);
    stripes.filter(|stripe| !file.locate(*stripe).must_exist).map(|stripe| stripe.id)
}

impl Client {
    /// The file's objects as the MDS has them now, if `file` lacks one for `range`.
    pub(crate) async fn learn_existence(
        &self,
        hold: &Hold,
        file: &Striped,
        range: Range<u64>,
    ) -> FsResult<Option<Striped>> {
        if unrecorded(file, range).next().is_none() {
            return Ok(None);
        }
        Box::pin(self.read_inline(hold)).await?;
        Ok(self.shared_state(hold).0)
    }

    /// Comes after a write of `range` to `file` has landed.
    pub(crate) async fn record_existence(
        &self,
        hold: &Hold,
        file: &Striped,
        range: Range<u64>,
    ) -> FsResult<()> {
        if unrecorded(file, range.clone()).next().is_none() {
            return Ok(());
        }
        Box::pin(async {
            // The reply to one call can spare the writers that wait here theirs.
            let _turn = unless_cancelled(pin!(hold.node.locks().committing.lock())).await?;
            let latest = self.shared_state(hold).0;
            let new =
                BTreeSet::from_iter(unrecorded(latest.as_ref().unwrap_or(file), range.clone()));
            if new.is_empty() {
                return Ok(());
            }
            let stripes = Vec::from_iter(new);
            self.change(Op::RecordObjects { ino: file.ino, end: range.end, stripes }, &[])
                .await
                .map(drop)
        })
        .await
    }

    /// As [`read_objects`](Self::read_objects), for a file under Direct.
    pub(crate) async fn read_shared_objects(
        &self,
        hold: &Hold,
        file: &Striped,
        range: Range<u64>,
    ) -> FsResult<Found> {
        let found = self.read_objects(self.pass(hold), file, range.clone()).await?;
        if !found.0.iter().any(|(_, bytes)| is_hole(bytes)) {
            return Ok(found);
        }
        // Another node may have made that object since, or synced it at a greater length.
        Box::pin(self.read_inline(hold)).await?;
        match self.shared_state(hold).0 {
            Some(latest) if latest.objects != file.objects => {
                Box::pin(self.read_objects(self.pass(hold), &latest, range)).await
            }
            _ => Ok(found),
        }
    }
}
