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

/// A piece that begins past the end waits this long for the one before it. There is none if
/// another node has cut the file.
const PREDECESSOR_PATIENCE: Duration = Duration::from_millis(250);

#[derive(Default)]
struct State {
    waiting: BTreeSet<(u64, RequestId)>,
    busy: bool,
    /// The last piece placed, at the kernel's offsets.
    last: Option<(Range<u64>, RequestId)>,
}

/// The appends through one open file. The kernel makes one such call at a time.
#[derive(Default)]
pub(crate) struct Appends {
    state: Mutex<State>,
    changed: Notify,
}

/// While this exists, no other piece is placed.
pub(crate) struct Turn<'a> {
    appends: &'a Appends,
    /// The piece begins where the last one ended.
    pub follows: bool,
}

impl Drop for Turn<'_> {
    fn drop(&mut self) {
        self.appends.state.lock().busy = false;
        self.appends.changed.notify_waiters();
    }
}

impl Appends {
    async fn until<T>(&self, mut ready: impl FnMut(&mut State) -> Option<T>) -> T {
        loop {
            let changed = self.changed.notified();
            if let Some(value) = ready(&mut self.state.lock()) {
                return value;
            }
            changed.await;
        }
    }

    /// Fails if a later piece of the same call has been placed, which is better than silence.
    pub(crate) async fn turn(&self, offset: u64, id: RequestId) -> FsResult<Turn<'_>> {
        self.state.lock().waiting.insert((offset, id));
        let first = |state: &mut State| {
            (!state.busy && state.waiting.first() == Some(&(offset, id))).then(|| {
                state.waiting.pop_first();
                state.busy = true;
                state.last.clone()
            })
        };
        let last = self.until(first).await;
        let turn = Turn {
            appends: self,
            follows: last.as_ref().is_some_and(|(span, _)| span.end == offset),
        };
        let overtaken = last.is_some_and(|(span, later)| span.start > offset && later > id);
        if overtaken { Err(FsError::Superseded) } else { Ok(turn) }
    }

    pub(crate) fn placed(&self, _: &Turn, span: Range<u64>, id: RequestId) {
        self.state.lock().last = Some((span, id));
    }

    /// Waits for the piece that ends at `offset`, if there is one.
    pub(crate) async fn predecessor(&self, offset: u64) {
        let placed = |state: &mut State| {
            state.last.as_ref().filter(|(span, _)| span.end == offset).map(drop)
        };
        loop {
            let before = self.state.lock().last.clone();
            let found =
                tokio::time::timeout(PREDECESSOR_PATIENCE, self.until(placed)).await.is_ok();
            let state = self.state.lock();
            if found || (!state.busy && state.last == before) {
                return;
            }
        }
    }
}
