//! Gives the kernel the right size before it fills a page.

use std::sync::Arc;

use bytes::Bytes;
use plait_client::Hold;
use plait_proto::Ino;
use tokio::time::{Instant, sleep, timeout};

use super::table::{File, Watch};
use super::{LOOK_AGAIN, LOWERING_TIMEOUT, Route, Sizes, Tries};
use crate::caller::Caller;
use crate::in_flight::Counted;
use crate::syscall::{IfRunning, is_behind};

/// A fill tries this often, which takes about 50 ms, however long it waits for its lease each time.
const LEAST_TRIES: u32 = 25;

/// Why the kernel's size may be greater than the file's.
enum Excess {
    /// It has not been told the real one.
    Known,
    /// It has been told in the reply to a truncate, which it may not have taken in.
    Truncated,
}

/// A fill's wait for a kernel that takes no lower size.
#[derive(Default)]
pub(crate) struct FillWait {
    began: Option<Instant>,
    tries: u32,
    /// The last of those, for which there was no other reason than the fill itself.
    unexplained_tries: u32,
}

impl Sizes {
    /// Comes first for a request that fills pages. Its thread may have left an earlier write.
    pub(crate) async fn paging(&self, ino: Ino, Caller { pid: thread, request, .. }: Caller) {
        let has_extended = self.with_watch(ino, |watch| {
            watch.paging(thread, request);
            watch.lags && watch.extender == thread && thread != 0
        });
        if has_extended == Some(true) {
            Box::pin(self.end_lag_of(ino, thread, IfRunning::Watch)).await;
        }
    }

    /// Comes before the read that fills pages. If the kernel's size were too great, it would show
    /// the end of the last page as data.
    ///
    /// False if the kernel is in a call that keeps it from listening. That call may need the lease,
    /// so the caller lets go of it, and asks whether it is [worth waiting](Self::await_listening).
    pub(crate) async fn filling(self: &Arc<Self>, ino: Ino, hold: &Hold) -> bool {
        match self.excess(ino, hold) {
            None => true,
            Some(Excess::Known) => Box::pin(self.lower_under(ino, hold, Tries::One)).await,
            Some(Excess::Truncated) => {
                Box::pin(timeout(LOWERING_TIMEOUT, self.see_truncate(ino))).await == Ok(true)
            }
        }
    }

    /// Comes after that read too, since a truncate here needs no other lease than the read has. A
    /// page that a probe waits for must be filled under that lease in any case.
    pub(crate) fn may_be_high(&self, ino: Ino, hold: &Hold) -> bool {
        self.excess(ino, hold).is_some()
            && self.with_watch(ino, |watch| watch.probe_clears_from()) == Some(None)
    }

    fn excess(&self, ino: Ino, hold: &Hold) -> Option<Excess> {
        let size = hold.size();
        self.with(ino, |file| {
            let watch = file.watch.as_ref()?;
            if !watch.shows_real_size() || file.bounds.as_ref()?.ceiling() > size {
                return Some(Excess::Known);
            }
            watch.truncate.filter(|it| it.is_unseen).map(|_| Excess::Truncated)
        })
    }

    /// Says whether the kernel has the size of the truncate that we have answered.
    async fn see_truncate(&self, ino: Ino) -> bool {
        let _turn = self.turn(ino).await;
        let seen = self.look(ino, Route::Probe).await.map_or(0, |(size, _)| size);
        let has_it = self.with_bounds(ino, |bounds| seen > bounds.ceiling()) != Some(true);
        self.with_watch(ino, |watch| {
            watch.truncate.iter_mut().for_each(|it| it.is_unseen &= !has_it)
        });
        has_it
    }

    /// Pauses, and says whether the kernel may yet come to listen. A call that has no request here
    /// and does not end is waiting for the very page that is to be filled.
    pub(crate) async fn await_listening(&self, ino: Ino, wait: &mut FillWait) -> bool {
        sleep(LOOK_AGAIN).await;
        let call = |watch: &mut Watch| {
            let thread = watch.truncate.map_or(watch.last_writer, |truncate| truncate.thread);
            (watch.resizes.any(), thread)
        };
        let Some((has_request, thread)) = self.with_watch(ino, call) else { return false };
        (wait.tries, wait.unexplained_tries) = (wait.tries + 1, wait.unexplained_tries + 1);
        let is_late = wait.unexplained_tries >= LEAST_TRIES;
        if has_request || is_late && is_behind(thread).await {
            wait.unexplained_tries = 0;
        } else if is_late {
            return false;
        }
        let began = wait.began.get_or_insert_with(Instant::now);
        wait.tries < LEAST_TRIES || began.elapsed() < LOWERING_TIMEOUT
    }

    /// For a request whose call may keep the kernel from taking a size. Keep it until the reply.
    pub(crate) fn resizing(&self, ino: Ino) -> Option<Counted> {
        self.with_watch(ino, |watch| watch.resizes.begin())
    }

    /// Comes before the reply that fills pages with `parts`. If the kernel's size were too small,
    /// writeback would clear the data past it. Only the read itself shows how far that data goes,
    /// since a write on this node may have come just before it.
    ///
    /// False if a truncate has cut into that data, which the kernel would then not clear.
    pub(crate) async fn cover_fill(
        self: &Arc<Self>,
        ino: Ino,
        hold: &Hold,
        (offset, parts): (u64, &[Bytes]),
    ) -> bool {
        let length: u64 = parts.iter().map(|part| part.len() as u64).sum();
        let (end, size) = (if length == 0 { 0 } else { offset + length }, hold.size());
        let wanted = |file: &mut File| {
            // A write that the bounds have yet to count may have left older pages stale.
            let size = size.min(end.max(file.bounds.as_ref()?.ceiling()));
            file.may_be_below(size).then_some(size)
        };
        if let Some(size) = self.with(ino, wanted) {
            Box::pin(self.raise_if_low(ino, |_| Some(size.min(hold.size())))).await;
        } else if self.with_watch(ino, |watch| watch.is_changing()) == Some(true) {
            // A probe that is under way may turn out to be blocked.
            drop(self.turn(ino).await);
        }
        hold.size() >= end
    }
}
