//! What the kernel's own writes and truncates do to its size, and which of them rest on it.

use std::ops::RangeInclusive;
use std::sync::Arc;

use plait_client::Announced;
use plait_proto::size::SizeChange;
use plait_proto::{FsError, FsResult, Ino};
use tokio::time::timeout;

use super::bounds::Bounds;
use super::table::{File, Watch};
use super::{FAR, LOWERING_TIMEOUT, Sizes};
use crate::caller::Caller;
use crate::in_flight::Counted;
use crate::syscall::{IfRunning, Syscall, may_be_writing};

/// A request that makes the kernel's size at least its own end, once it has succeeded.
pub(crate) struct Writing {
    sizes: Arc<Sizes>,
    ino: Ino,
    /// The sizes that the kernel may have had when the call began.
    kernel_sizes: RangeInclusive<u64>,
    was_far: bool,
    /// The count of cuts when the request came.
    cuts: u32,
    /// Where the kernel takes the request to end, and where it really did.
    ends: Option<(u64, u64)>,
    caller: Caller,
    succeeded: bool,
    _resize: Option<Counted>,
}

impl Writing {
    /// Whether the kernel cannot have had so great a size. An append at this offset then follows
    /// an earlier piece of its call.
    pub(crate) fn is_past_the_end(&self, offset: u64) -> bool {
        offset > *self.kernel_sizes.end()
    }

    pub(crate) fn may_be_the_end(&self, offset: u64) -> bool {
        self.kernel_sizes.contains(&offset)
    }

    pub(crate) fn is_the_end(&self, offset: u64) -> bool {
        self.kernel_sizes == (offset..=offset)
    }

    /// Whether only an append can have this offset.
    pub(crate) fn is_far(&self, offset: u64) -> bool {
        self.was_far && offset >= FAR
    }

    /// Whether an append that the kernel has given this offset might belong further on, often
    /// enough to be worth a look at its caller's flags.
    pub(crate) fn may_be_overtaken(&self, offset: u64) -> bool {
        let is_worth_it = |file: &mut File| {
            let is_present_end = file.bounds.as_ref()?.now().contains(&offset);
            Some(is_present_end || file.watch.as_mut()?.check_write())
        };
        self.sizes.client.own_size(self.ino) != Some(offset)
            && self.sizes.with(self.ino, is_worth_it) == Some(true)
    }

    /// For a write that may be asynchronous. The kernel does not count one that was within its size
    /// when it began, though that size may have fallen since.
    pub(crate) async fn landed_directly(&self, end: u64) {
        let (sizes, ino) = (&self.sizes, self.ino);
        let may_be_uncounted = |watch: &mut Watch| {
            let is_in_doubt = watch.may_have_shrunk_under(self.caller.request);
            (is_in_doubt && watch.shows_real_size()).then(|| watch.cuts())
        };
        let Some(cuts) = sizes.with_watch(ino, may_be_uncounted).flatten() else { return };
        Box::pin(async {
            // The size can need other servers than the write did.
            let found = timeout(LOWERING_TIMEOUT, sizes.current(ino)).await;
            let size = found.ok().and_then(Result::ok).map(|found| found.attr.size);
            sizes.raise_if_low(ino, |now| (now == cuts).then_some(size.unwrap_or(end))).await;
            if size.is_none() {
                sizes.correct_later(ino);
            }
        })
        .await;
    }

    /// The data is in place up to `end`, which the kernel takes for `kernel_end`, and no page
    /// shows what was there before. Returns once every kernel has room for it.
    pub(crate) async fn reached(&mut self, end: u64, kernel_end: u64) -> FsResult<()> {
        let (sizes, ino) = (&self.sizes, self.ino);
        self.ends = Some((kernel_end, end));
        if end > kernel_end {
            let _turn = sizes.turn(ino).await;
            Box::pin(sizes.raise(ino, end)).await;
        }
        let announced = sizes.client.announce(ino, SizeChange::Grown(end)).await?;
        // A node that does not watch the file hears of a cut only by the loss of its lease.
        if let Some(Announced { change: SizeChange::Grown(size), kept_lease }) = announced
            && (sizes.with_watch(ino, |watch| watch.cuts()) != Some(self.cuts)
                || !kept_lease && sizes.is_far(ino))
        {
            sizes.retract_if_cut(ino, size);
        }
        Ok(())
    }

    /// As [`reached`](Self::reached), for a `fallocate`. If the kernel raised its size itself, it
    /// would clear the cached bytes past the old one, which another node may have written by then.
    pub(crate) async fn allocated(&mut self, end: u64) -> FsResult<()> {
        let (sizes, ino, old) = (&self.sizes, self.ino, *self.kernel_sizes.start());
        if end > old {
            // What was stored past the old end must not become data.
            sizes.kernel.bypassing(ino, old..end).await;
            let _turn = sizes.turn(ino).await;
            Box::pin(sizes.raise_unless_cut(ino, end)).await;
        }
        self.reached(end, end).await
    }

    pub(crate) fn appended(&self) {
        self.sizes.with_watch(self.ino, Watch::appended);
    }

    /// Comes just before the reply.
    pub(crate) fn succeed(mut self) {
        self.succeeded = true;
        let Some((kernel_end, end)) = self.ends else { return };
        self.sizes.with(self.ino, |file| {
            // Only an asynchronous write lets a later call have the inode's lock.
            let watch = file.watch.as_mut().filter(|it| !it.has_overtaken(self.caller.request))?;
            let bounds = file.bounds.as_mut()?;
            watch.answered(kernel_end);
            if kernel_end > bounds.floor() {
                (watch.lags, watch.extender) = (true, self.caller.pid);
            }
            if watch.may_have_shrunk_under(self.caller.request) {
                bounds.raising(kernel_end);
                return None;
            }
            // Only a write past the end is sure to hold the inode's lock.
            let is_locked = kernel_end > *self.kernel_sizes.end();
            bounds.raised(kernel_end);
            if is_locked {
                bounds.unlocking();
            }
            Some(())
        });
        if kernel_end > end {
            self.sizes.correct_later(self.ino);
        }
    }
}

impl Drop for Writing {
    fn drop(&mut self) {
        if !self.succeeded {
            self.sizes.with(self.ino, |file| Some(std::mem::replace(&mut file.write_failed, true)));
        }
    }
}

impl Sizes {
    pub(crate) fn writing(self: &Arc<Self>, ino: Ino, caller: Caller) -> Writing {
        let state = self.with(ino, |file| {
            file.was_locked(caller.request);
            let watch = file.watch.as_mut()?;
            let sizes = file.bounds.as_ref().map_or(Bounds::unknown().recent(), Bounds::recent);
            Some((sizes, watch.was_far(), watch.cuts(), Some(watch.writing(caller.pid))))
        });
        let (kernel_sizes, was_far, cuts, _resize) =
            state.unwrap_or((Bounds::unknown().recent(), false, 0, None));
        Writing {
            sizes: self.clone(),
            ino,
            kernel_sizes,
            was_far,
            cuts,
            ends: None,
            caller,
            succeeded: false,
            _resize,
        }
    }

    /// Comes first for a thread's request for attributes, which no write makes after its data.
    /// The thread has also taken in every earlier reply.
    pub(crate) fn asked_by(&self, ino: Ino, thread: u32) {
        self.with(ino, |file| {
            if file.overriding.thread() == thread && thread != 0 {
                file.overriding.arrive(file.overriding);
            }
            file.watch.as_mut().map(|watch| watch.has_returned(thread))
        });
    }

    /// The kernel has counted the write by which a thread extended the file, if that thread is seen
    /// to do something else. A page that it waits for may be that write's own buffer.
    pub(super) async fn end_lag_of(&self, ino: Ino, thread: u32, if_running: IfRunning) {
        let floor = self.with_bounds(ino, |bounds| bounds.floor());
        if may_be_writing(thread, if_running).await {
            return;
        }
        self.with(ino, |file| {
            let has_grown_since = file.bounds.as_ref().map(Bounds::floor) != floor;
            let watch = file.watch.as_mut()?;
            (!has_grown_since && watch.extender == thread).then(|| watch.lags = false)
        });
    }

    /// Says whether a truncate through an open file is to be carried out.
    ///
    /// After an asynchronous write past the end has failed, even before it sent a request, the
    /// kernel truncates the file to the size that it has. That would take with it what other nodes
    /// have written. Its request looks like any other, but it ignores a refusal.
    pub(crate) async fn admit_truncate(
        self: &Arc<Self>,
        caller: Caller,
        ino: Ino,
        size: u64,
    ) -> FsResult<bool> {
        let suspect = |file: &mut File| {
            let bounds = file.bounds.as_ref()?;
            let is_likely = file.write_failed || bounds.now().contains(&size);
            (is_likely || bounds.recent().contains(&size)).then_some(is_likely)
        };
        let Some(is_likely) = self.with(ino, suspect) else { return Ok(true) };
        match Syscall::of(caller).await {
            Some(call) if call.is_ftruncate() => return Ok(true),
            None if !is_likely => return Ok(true),
            _ => {}
        }
        let real = self.client.getattr(ino).await?.attr.size;
        if real == size {
            return Ok(false);
        }
        // If it was a program's own call after all, its next try is told apart from the kernel's.
        let _turn = self.turn(ino).await;
        self.raise(ino, real).await;
        let is_high = self.with(ino, |file| {
            file.write_failed = false;
            let bounds = file.bounds.as_mut()?;
            bounds.unlocking();
            Some(bounds.ceiling() > real)
        });
        if is_high == Some(true) {
            self.correct_later(ino);
        }
        Err(FsError::Interrupted)
    }
}
