//! Disk work that hardly ever waits, done on the network thread that brought it.
//!
//! A small write to the page cache takes less than waking a thread for it. Nothing promises that it
//! will not wait, though. So it has a task of its own and not the connection's, at most half of
//! the threads do such work at once, and a disk that has been slow is left to the [`Pool`].

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use tokio::runtime::Handle;

use super::pool::{Job, Lanes, Pool};
use crate::tickets::{Ticket, Tickets};

/// How long the sockets can go unwatched because their thread has got stuck.
const NUDGE_EVERY: Duration = Duration::from_millis(50);
/// Jobs done before the thread's other tasks get a turn. More go to the pool.
const MAX_ROUND: usize = 32;
/// A round that has run for this long may be stuck, and later jobs go to the pool.
const PATIENCE: Duration = Duration::from_millis(5);

/// Several times what copying the largest job takes.
const SLOW: Duration = Duration::from_micros(250);
/// This many more slow jobs than quick ones are no chance, and nor is one stall.
const MAX_SLOW_JOBS: u32 = 16;
const STALL: Duration = Duration::from_millis(50);
const REST: Duration = Duration::from_secs(2);

/// The network threads that a server can spare.
#[derive(Clone)]
pub(crate) struct Spare(Arc<Tickets>);

impl Spare {
    pub(crate) fn new() -> Self {
        let runtime = Handle::current();
        let threads = runtime.metrics().num_workers() as u64 / 2;
        let spare = Tickets::new(threads);
        let watched = Arc::downgrade(&spare);
        // Idle threads sleep until a task comes, even if the one that polled the sockets is stuck.
        let nudge = move || {
            while let Some(busy) = watched.upgrade().map(|spare| spare.any_out()) {
                if busy {
                    runtime.spawn(async {});
                }
                std::thread::sleep(NUDGE_EVERY);
            }
        };
        let thread = std::thread::Builder::new().name("plait-nudge".into());
        let watched = threads > 0 && !plait_host::is_simulated() && thread.spawn(nudge).is_ok();
        Self(if watched { spare } else { Tickets::new(0) })
    }
}

/// Returns what is left to do, which never waits. Only that may wake a task: one that is woken on
/// a thread is the next to run there, and no other thread can take it over.
type Work = Box<dyn FnOnce() -> Job + Send>;

/// One target's queues.
pub(crate) struct Quick {
    spare: Spare,
    pool: Arc<Pool>,
    lanes: Lanes<Mutex<Queue>>,
}

#[derive(Default)]
struct Queue {
    waiting: Vec<Work>,
    /// When its task was spawned, if it has one.
    served: Option<Instant>,
    form: Form,
}

/// How jobs have fared lately. No I/O and no clock.
#[derive(Default)]
struct Form {
    slow_jobs: u32,
    rests_until: Option<Instant>,
}

impl Form {
    fn note(&mut self, took: Duration, now: Instant) {
        self.slow_jobs =
            if took > SLOW { self.slow_jobs + 1 } else { self.slow_jobs.saturating_sub(1) };
        if took > STALL || self.slow_jobs >= MAX_SLOW_JOBS {
            *self = Self { slow_jobs: 0, rests_until: Some(now + REST) };
        }
    }

    fn is_resting(&self, now: Instant) -> bool {
        self.rests_until.is_some_and(|until| now < until)
    }
}

impl Quick {
    pub(crate) fn new(spare: Spare, pool: Arc<Pool>) -> Self {
        Self { spare, pool, lanes: Lanes::new() }
    }

    /// Runs `work` soon, here or in the pool, and then what it returns.
    pub(crate) fn spawn<F: FnOnce() + Send + 'static>(
        &self,
        work: impl FnOnce() -> F + Send + 'static,
    ) {
        let (lane, now) = (self.lanes.mine(), Instant::now());
        let mut queue = lane.lock();
        queue.waiting.push(Box::new(|| Box::new(work())));
        match queue.served {
            Some(since) if now - since < PATIENCE && queue.waiting.len() <= MAX_ROUND => {}
            Some(_) => hand_over(queue, &self.pool),
            None => carry_on(lane, queue, &self.pool, self.spare.0.take(), now),
        }
    }
}

fn hand_over(mut queue: MutexGuard<'_, Queue>, pool: &Pool) {
    let waiting = std::mem::take(&mut queue.waiting);
    drop(queue);
    waiting.into_iter().for_each(|work| pool.spawn_transfer(|| work()()));
}

/// Finds a thread for what waits in a lane that has no task.
fn carry_on(
    lane: &Arc<Mutex<Queue>>,
    mut queue: MutexGuard<'_, Queue>,
    pool: &Arc<Pool>,
    thread: Option<Ticket>,
    now: Instant,
) {
    let thread = thread.filter(|_| !queue.waiting.is_empty() && !queue.form.is_resting(now));
    queue.served = thread.as_ref().map(|_| now);
    let Some(thread) = thread else { return hand_over(queue, pool) };
    drop(queue);
    let (lane, pool) = (lane.clone(), pool.clone());
    plait_host::spawn(async move { run_round(&lane, &pool, thread) });
}

fn run_round(lane: &Arc<Mutex<Queue>>, pool: &Arc<Pool>, thread: Ticket) {
    let (round, mut now) = (std::mem::take(&mut lane.lock().waiting), Instant::now());
    let timed = |work: Work| {
        let (rest, began) = (work(), now);
        now = Instant::now();
        (rest, now - began)
    };
    let (rests, times): (Vec<_>, Vec<_>) = round.into_iter().map(timed).unzip();
    rests.into_iter().for_each(|rest| rest());
    let mut queue = lane.lock();
    times.into_iter().for_each(|took| queue.form.note(took, now));
    carry_on(lane, queue, pool, Some(thread), now);
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rests_after(times: impl IntoIterator<Item = Duration>) -> bool {
        let (mut form, now) = (Form::default(), Instant::now());
        times.into_iter().for_each(|took| form.note(took, now));
        let rests = form.is_resting(now);
        assert!(!form.is_resting(now + REST));
        rests
    }

    #[test]
    fn a_stall_or_a_run_of_slow_jobs_is_left_to_the_pool() {
        assert!(!rests_after([SLOW / 10, SLOW * 10].repeat(1000)));
        assert!(rests_after([SLOW * 2; MAX_SLOW_JOBS as usize]));
        assert!(rests_after([STALL * 2, SLOW / 10]));
    }
}
