//! Many processes on one thread. Each task belongs to the process that spawned it.

use std::cell::RefCell;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, SystemTime};

use crate::Bug;

pub enum Life {
    Running,
    Paused,
    Dead,
}

pub trait Process: Send + Sync {
    /// A paused process wakes `task` when it goes on.
    fn life(&self, task: &Waker) -> Life;
    fn wall_clock(&self) -> SystemTime;
    fn random(&self) -> u64;
    fn serial(&self) -> u64;
    fn disk_delay(&self) -> Duration;
    fn is_planted(&self, bug: Bug) -> bool;
    /// A task has begun, with 1, or ended, with -1.
    fn count_task(&self, change: isize);
}

thread_local! {
    static CURRENT: RefCell<Option<Arc<dyn Process>>> = const { RefCell::new(None) };
}

pub(crate) fn current() -> Option<Arc<dyn Process>> {
    CURRENT.with_borrow(Clone::clone)
}

/// A future that runs as a process, and never again once that is dead.
pub struct Owned<F> {
    process: Option<Arc<dyn Process>>,
    work: Option<Pin<Box<F>>>,
}

impl<F> Owned<F> {
    pub fn new(process: Option<Arc<dyn Process>>, work: F) -> Self {
        process.iter().for_each(|process| process.count_task(1));
        Self { process, work: Some(Box::pin(work)) }
    }
}

impl<F> Drop for Owned<F> {
    fn drop(&mut self) {
        self.process.iter().for_each(|process| process.count_task(-1));
    }
}

impl<F: Future> Future for Owned<F> {
    type Output = F::Output;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<F::Output> {
        let life = self.process.as_ref().map_or(Life::Running, |process| process.life(cx.waker()));
        let outer = CURRENT.replace(self.process.clone());
        let mut polled = Poll::Pending;
        match (life, &mut self.work) {
            (Life::Running, Some(work)) => polled = work.as_mut().poll(cx),
            (Life::Dead, work) => *work = None,
            _ => {}
        }
        CURRENT.set(outer);
        polled
    }
}

/// Disk work takes effect at some moment between its start and its end.
pub(crate) async fn slowly<T>(process: Arc<dyn Process>, work: impl FnOnce() -> T) -> T {
    let wait = async || match process.disk_delay() {
        Duration::ZERO => {}
        delay => tokio::time::sleep(delay).await,
    };
    wait().await;
    let result = work();
    wait().await;
    result
}
