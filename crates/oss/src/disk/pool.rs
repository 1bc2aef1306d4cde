//! Threads that may wait for a disk, started as they are needed.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard};

use super::Outstanding;

/// Network threads that share one queue, so that a large server has no lock on all its requests.
const CORES_PER_LANE: usize = 4;
/// Enough requests at once to keep a disk's queue filled.
const THREADS_PER_LANE: usize = 32;
/// A burst leaves no threads behind for long.
const IDLE_LIFE: Duration = Duration::from_secs(30);

pub(super) type Job = Box<dyn FnOnce() + Send>;

/// One `T` for every few network threads.
pub(super) struct Lanes<T>(Box<[Arc<T>]>);

impl<T: Default> Lanes<T> {
    pub(super) fn new() -> Self {
        let cores = thread::available_parallelism().map_or(1, usize::from);
        Self((0..cores.div_ceil(CORES_PER_LANE)).map(|_| Arc::default()).collect())
    }

    pub(super) fn mine(&self) -> &Arc<T> {
        static CALLERS: AtomicUsize = AtomicUsize::new(0);
        thread_local!(static CALLER: usize = CALLERS.fetch_add(1, Ordering::Relaxed));
        &self.0[CALLER.with(|caller| caller % self.0.len())]
    }

    pub(super) fn all(&self) -> impl Iterator<Item = &Arc<T>> {
        self.0.iter()
    }
}

/// Its queues are bounded by the callers: each job belongs to a request that a target admitted.
pub(crate) struct Pool {
    name: &'static str,
    lanes: Lanes<Lane>,
    outstanding: Outstanding<()>,
}

#[derive(Default)]
struct Lane {
    queue: Mutex<Queue>,
    work: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    threads: usize,
    closed: bool,
}

impl Pool {
    pub(crate) fn new(name: &'static str) -> Self {
        Self { name, lanes: Lanes::new(), outstanding: Outstanding::new() }
    }

    /// See [`Outstanding::tick`].
    pub(crate) fn tick(&self) -> u32 {
        self.outstanding.tick()
    }

    /// Runs `job` soon. If no thread can be had at all, it is dropped instead.
    pub(crate) fn spawn(&self, job: impl FnOnce() + Send + 'static) {
        let entry = self.outstanding.add(());
        self.spawn_transfer(move || {
            job();
            drop(entry);
        });
    }

    /// As [`spawn`](Self::spawn), for a read or a write, which is watched as a transfer already.
    pub(crate) fn spawn_transfer(&self, job: impl FnOnce() + Send + 'static) {
        if plait_host::is_simulated() {
            return drop(plait_host::offload(job));
        }
        let lane = self.lanes.mine();
        let mut queue = lane.queue.lock();
        queue.jobs.push_back(Box::new(job));
        if lane.work.notify_one() || queue.threads == THREADS_PER_LANE {
            return;
        }
        let served = lane.clone();
        match thread::Builder::new().name(self.name.into()).spawn(move || served.serve()) {
            Ok(_) => queue.threads += 1,
            Err(_) if queue.threads > 0 => {}
            Err(error) => {
                let refused = queue.jobs.pop_back();
                drop(queue);
                drop(refused);
                tracing::error!("cannot start a disk thread: {error}; raise the limit on tasks");
            }
        }
    }

    /// Runs `job` and waits for its result; `None` if it could not be run.
    pub(crate) async fn run<T: Send + 'static>(
        &self,
        job: impl FnOnce() -> T + Send + 'static,
    ) -> Option<T> {
        let (sender, receiver) = tokio::sync::oneshot::channel();
        self.spawn(move || drop(sender.send(job())));
        receiver.await.ok()
    }
}

impl Lane {
    fn serve(&self) {
        let mut queue = self.queue.lock();
        loop {
            if let Some(job) = queue.jobs.pop_front() {
                MutexGuard::unlocked(&mut queue, job);
            } else if queue.closed
                || self.work.wait_for(&mut queue, IDLE_LIFE).timed_out() && queue.jobs.is_empty()
            {
                queue.threads -= 1;
                return;
            }
        }
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        for lane in &self.lanes.0 {
            lane.queue.lock().closed = true;
            lane.work.notify_all();
        }
    }
}
