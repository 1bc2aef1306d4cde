//! Every error needs a cause. Killed servers, resets and duplicates are none.

use plait_proto::FsError;

use crate::history::{History, Mishap, Refusal};

pub(super) fn check(history: &History) -> Result<(), String> {
    let unexplained = history.errors.iter().find(|refusal| !is_explained(history, refusal));
    unexplained.map_or(Ok(()), |refusal| Err(format!("an error without a cause: {refusal:?}")))
}

fn is_explained(history: &History, Refusal { mount, span, error }: &Refusal) -> bool {
    let earlier = |mishap| history.times(mishap).any(|tick| tick < span.end);
    // An eviction is recorded once the client has a new session, which can be after the error.
    let evicted = history.times(Mishap::Evicted(*mount)).any(|tick| tick > span.start);
    match error {
        FsError::Stale => evicted || earlier(Mishap::MdsLoss),
        FsError::Evicted | FsError::LeaseLost => {
            evicted || earlier(Mishap::MdsLoss) || earlier(Mishap::FailedWrite)
        }
        FsError::ChangesLost => earlier(Mishap::MdsLoss) || earlier(Mishap::OssLoss),
        // An object that was written, and went with the power before it was synced.
        FsError::ObjectLost(_) => earlier(Mishap::OssLoss),
        FsError::Disk => earlier(Mishap::FailedWrite),
        _ => false,
    }
}
