//! Ending a call early, as for a process that has been killed.
//!
//! A call's future is never dropped: it may own dirty bytes, or await a change that the caches
//! must follow. It is told instead, and fails with `Interrupted` at its next wait that can safely
//! end. What must go on in any case runs [`shielded`].

use std::pin::Pin;
use std::sync::Arc;

use plait_host::Watch;
use plait_proto::{FsError, FsResult};
use tokio::sync::{Semaphore, SemaphorePermit};

tokio::task_local! {
    static CURRENT: Option<Cancellation>;
}

/// Clones share their state.
#[derive(Clone, Default)]
pub struct Cancellation(Arc<Watch<Stage>>);

#[derive(Default)]
struct Stage {
    is_cancelled: bool,
    /// Counts the [`Detained`] that exist.
    detainers: u32,
}

/// Keeps the caller of a cancelled call from being let go.
pub(crate) struct Detained(Cancellation);

impl Drop for Detained {
    fn drop(&mut self) {
        self.0.0.update(|stage| stage.detainers -= 1);
    }
}

impl Cancellation {
    /// Makes the calls in `work` end early once this is cancelled.
    pub fn scope<F: Future>(&self, work: F) -> impl Future<Output = F::Output> + use<F> {
        CURRENT.scope(Some(self.clone()), work)
    }

    pub fn cancel(&self) {
        self.0.update(|stage| stage.is_cancelled = true);
    }

    pub fn is_cancelled(&self) -> bool {
        self.0.read(|stage| stage.is_cancelled)
    }

    pub async fn cancelled(&self) {
        self.0.wait_for(|stage| stage.is_cancelled.then_some(())).await;
    }

    /// Resolves when the call is cancelled, and its caller may be let go. The task that waits for
    /// this polls the call first.
    pub async fn released(&self) {
        self.cancelled().await;
        // The call gets a turn in which to learn of it, and to detain its caller.
        tokio::task::yield_now().await;
        self.0.wait_for(|stage| (stage.detainers == 0).then_some(())).await;
    }
}

/// `None` if the current call cannot be cancelled.
pub(crate) fn detain() -> Option<Detained> {
    let cancellation = CURRENT.try_with(Clone::clone).ok().flatten()?;
    cancellation.0.update(|stage| stage.detainers += 1);
    Some(Detained(cancellation))
}

/// Runs `work` whatever becomes of its caller.
pub(crate) fn shielded<F: Future>(work: F) -> impl Future<Output = F::Output> {
    CURRENT.scope(None, work)
}

pub fn is_cancelled() -> bool {
    CURRENT.try_with(|own| own.as_ref().is_some_and(Cancellation::is_cancelled)).unwrap_or(false)
}

/// Resolves when the current call is cancelled, which may be never.
pub(crate) async fn cancelled() {
    match CURRENT.try_with(Clone::clone).ok().flatten() {
        Some(cancellation) => cancellation.cancelled().await,
        None => std::future::pending().await,
    }
}

/// Drops `wait` if the current call is cancelled first, so that must be harmless.
pub async fn unless_cancelled<F: Future>(wait: Pin<&mut F>) -> FsResult<F::Output> {
    tokio::select! {
        biased;
        output = wait => Ok(output),
        () = cancelled() => Err(FsError::Interrupted),
    }
}

/// A permit, unless the call is cancelled first.
pub(crate) async fn permit(room: &Semaphore) -> FsResult<Option<SemaphorePermit<'_>>> {
    match room.try_acquire() {
        Ok(permit) => Ok(Some(permit)),
        Err(_) => Ok(unless_cancelled(Box::pin(room.acquire()).as_mut()).await?.ok()),
    }
}

/// Runs `work` to its end, and cancels it once `reason` resolves or the current call is cancelled.
pub(crate) async fn cancel_when<F: Future>(
    reason: impl Future,
    mut work: Pin<&mut F>,
) -> F::Output {
    let own = Cancellation::default();
    tokio::select! {
        biased;
        output = own.scope(work.as_mut()) => return output,
        _ = reason => {}
        () = cancelled() => {}
    }
    own.cancel();
    own.scope(work).await
}
