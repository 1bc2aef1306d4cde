//! A change by a user may succeed only if that user can have owned the inode during the call.

use std::ops::Range;

use plait_proto::Ino;

use crate::history::{History, Mishap};
use crate::world::Tick;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Deed {
    /// Root makes this user the owner.
    Give(u32),
    /// This user does what only the owner may.
    Use(u32),
}

#[derive(Debug)]
pub(crate) struct RightsCall {
    pub ino: Ino,
    pub span: Range<Tick>,
    pub deed: Deed,
    pub succeeded: bool,
}

pub(super) fn check(history: &History) -> Result<(), String> {
    for used in history.rights.iter().filter(|call| call.succeeded) {
        let Deed::Use(user) = used.deed else { continue };
        let others = history.rights.iter().filter(|call| call.ino == used.ino);
        let takes_away = |call: &RightsCall| {
            let undone = history
                .times(Mishap::MdsLoss)
                .any(|loss| call.span.start < loss && loss < used.span.end);
            matches!(call.deed, Deed::Give(owner) if owner != user) && call.succeeded && !undone
        };
        let revoked =
            others.clone().filter(|call| call.span.end < used.span.start && takes_away(call));
        let last_revoked = revoked.map(|call| call.span.start).max().unwrap_or(0);
        let may_hold = |call: &RightsCall| {
            call.deed == Deed::Give(user)
                && call.span.start < used.span.end
                && call.span.end > last_revoked
        };
        if !others.into_iter().any(may_hold) {
            return Err(format!("{used:?} had lost the right at {last_revoked}"));
        }
    }
    Ok(())
}
