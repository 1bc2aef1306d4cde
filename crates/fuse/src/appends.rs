//! Keeps the pieces of one append in order.
//!
//! We place an append at the real end of the file, not at the kernel's offset. But the pieces of a
//! large asynchronous call are all sent at once, and reach us on different threads. Their offsets,
//! right or not, rise by the length of each piece.

use std::collections::BTreeSet;
use std::ops::Range;
use std::time::Duration;

use fuser::RequestId;
use parking_lot::Mutex;
use plait_proto::{FsError, FsResult};
use tokio::sync::Notify;

/// A piece that begins past the kernel's size follows one that another thread has read already.
/// Only `RWF_NOAPPEND` makes a piece that waits this long for it in vain.
const PREDECESSOR_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct State {
    /// The pieces that have not ended, by the kernel's offsets.
    waiting: BTreeSet<(u64, RequestId)>,
    /// The piece that is being placed.
    placing: Option<RequestId>,
    /// The last piece that ended, at the kernel's offsets.
    last: Option<(Range<u64>, RequestId)>,
}

impl State {
    fn follows(&self, offset: u64) -> bool {
        self.last.as_ref().is_some_and(|(span, _)| span.end == offset)
    }
}

/// The appends through one open file. The kernel makes one such call at a time.
#[derive(Default)]
pub(crate) struct Appends {
    state: Mutex<State>,
    changed: Notify,
}

/// One request's place in the order. The pieces after it wait until it is dropped.
pub(crate) struct Piece<'a> {
    appends: &'a Appends,
    span: Range<u64>,
    id: RequestId,
}

impl Drop for Piece<'_> {
    fn drop(&mut self) {
        let mut state = self.appends.state.lock();
        state.waiting.remove(&(self.span.start, self.id));
        state.placing.take_if(|id| *id == self.id);
        state.last = Some((self.span.clone(), self.id));
        self.appends.changed.notify_waiters();
    }
}

impl Appends {
    /// Whether the last piece ended at `offset`, by the kernel's count.
    pub(crate) fn follows(&self, offset: u64) -> bool {
        self.state.lock().follows(offset)
    }

    pub(crate) fn enter(&self, span: Range<u64>, id: RequestId) -> Piece<'_> {
        self.state.lock().waiting.insert((span.start, id));
        self.changed.notify_waiters();
        Piece { appends: self, span, id }
    }

    async fn until(&self, ready: impl Fn(&State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if ready(&self.state.lock()) {
                return;
            }
            changed.await;
        }
    }
}

impl Piece<'_> {
    fn is_first(&self, state: &State) -> bool {
        state.placing.is_none() && state.waiting.first() == Some(&(self.span.start, self.id))
    }

    /// Waits until no piece that has come is before this one.
    pub(crate) async fn turn(&self) {
        self.appends.until(|state| self.is_first(state)).await;
    }

    /// Waits until the piece just before this one has ended.
    pub(crate) async fn predecessor(&self) {
        loop {
            self.turn().await;
            let has_news = |state: &State| state.follows(self.span.start) || !self.is_first(state);
            let news = tokio::time::timeout(PREDECESSOR_TIMEOUT, self.appends.until(has_news));
            if news.await.is_err() || self.appends.follows(self.span.start) {
                return;
            }
        }
    }

    /// Takes the turn, if it is still this piece's. It fails if a later piece of the same call has
    /// been placed, which is better than silence.
    pub(crate) fn begin(&self) -> FsResult<bool> {
        let mut state = self.appends.state.lock();
        match &state.last {
            Some((span, later)) if span.start > self.span.start && *later > self.id => {
                Err(FsError::Superseded)
            }
            _ if self.is_first(&state) => Ok(state.placing.replace(self.id).is_none()),
            _ => Ok(false),
        }
    }
}
