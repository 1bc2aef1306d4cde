//! System calls that change the kernel's size or pages of a file, and may wait for a locked page.
//!
//! That page can belong to a request which waits for us, so nobody may wait for such a call to
//! return. That its thread is in an uninterruptible sleep shows that it has got that far.

use std::sync::Arc;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::time::Duration;

use tokio::task::JoinHandle;

const LOOK_AGAIN: Duration = Duration::from_millis(1);

/// Lets the work say which thread makes the call.
#[derive(Clone, Default)]
pub(crate) struct Watched(Arc<AtomicU32>);

impl Watched {
    pub(crate) fn this_thread(&self) -> u32 {
        let thread = rustix::thread::gettid().as_raw_nonzero().get().unsigned_abs();
        self.0.store(thread, SeqCst);
        thread
    }

    /// From now on the thread may sleep for other reasons.
    pub(crate) fn has_returned(&self) {
        self.0.store(0, SeqCst);
    }

    /// `None` if the thread cannot be seen.
    fn is_blocked(&self) -> Option<bool> {
        let thread = self.0.load(SeqCst);
        let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat"));
        match stat {
            Ok(stat) => {
                let is_asleep =
                    stat.rsplit_once(") ").is_some_and(|(_, rest)| rest.starts_with('D'));
                Some(is_asleep && self.0.load(SeqCst) == thread)
            }
            // The thread has not begun, or has just ended.
            Err(_) => std::fs::exists("/proc/self/task").ok().filter(|is| *is).map(|_| false),
        }
    }
}

pub(crate) enum Outcome<T> {
    Returned(T),
    Blocked(Blocking<T>),
    Unknown,
}

pub(crate) struct Blocking<T> {
    work: JoinHandle<T>,
    watched: Watched,
}

impl<T: Send + 'static> Blocking<T> {
    pub(crate) fn start(work: impl FnOnce(Watched) -> T + Send + 'static) -> Self {
        let watched = Watched::default();
        let theirs = watched.clone();
        Self { work: tokio::task::spawn_blocking(move || work(theirs)), watched }
    }

    pub(crate) async fn end(self) -> Option<T> {
        self.work.await.ok()
    }

    /// Waits until the call returns, or is blocked once `has_begun`.
    pub(crate) async fn until_blocked(mut self, has_begun: impl Fn() -> bool) -> Outcome<T> {
        loop {
            if let Ok(ended) = tokio::time::timeout(LOOK_AGAIN, &mut self.work).await {
                return ended.map_or(Outcome::Unknown, Outcome::Returned);
            }
            match has_begun().then(|| self.watched.is_blocked()) {
                Some(Some(true)) => return Outcome::Blocked(self),
                Some(None) => return Outcome::Unknown,
                Some(Some(false)) | None => {}
            }
        }
    }
}
