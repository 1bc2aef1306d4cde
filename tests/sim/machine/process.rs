//! A process: tasks that are paused and killed together, and a clock of their own.

use std::cell::Cell;
use std::sync::Arc;
use std::sync::atomic::{AtomicIsize, Ordering::Relaxed};
use std::task::Waker;
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use plait_host::simulation::{self, Life, Owned};
use plait_host::{Bug, Watch};
use tokio::task::JoinHandle;

use super::{Cut, Host};
use crate::world::World;

/// A process that runs this often without the clock moving would do so for ever.
const MAX_POLLS_AT_ONCE: u64 = 200_000;
/// A few users keep far fewer tasks busy. More are work that piles up.
const MAX_TASKS: isize = 150;
const EPOCH: Duration = Duration::from_secs(1_800_000_000);

thread_local!(static RUNNING: Cell<Host> = const { Cell::new(Host(0)) });

/// Whose task was polled last.
pub(crate) fn running() -> Host {
    RUNNING.get()
}

pub(crate) struct Process {
    pub host: Host,
    world: Arc<World>,
    skew: Duration,
    state: Mutex<State>,
    dead: Watch<bool>,
    tasks: AtomicIsize,
}

#[derive(Default)]
struct State {
    pauses: u32,
    sleepers: Vec<Waker>,
    serial: u64,
    polls: (Duration, u64),
    disks_hang_until: Duration,
}

impl Process {
    pub(crate) fn new(world: &Arc<World>, host: Host) -> Arc<Self> {
        let (world, skew) = (world.clone(), world.millis(..3000));
        let (state, dead, tasks) = Default::default();
        Arc::new(Self { host, world, skew, state, dead, tasks })
    }

    pub(crate) fn spawn<F>(self: &Arc<Self>, work: F) -> JoinHandle<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        tokio::spawn(Owned::new(Some(self.clone()), work))
    }

    /// `None` if the process dies first.
    pub(crate) async fn run<F>(self: &Arc<Self>, work: F) -> Option<F::Output>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        tokio::select! {
            biased;
            () = self.died() => None,
            output = self.spawn(work) => output.ok(),
        }
    }

    pub(crate) fn is_dead(&self) -> bool {
        self.dead.read(|dead| *dead)
    }

    pub(crate) async fn died(&self) {
        self.dead.wait_for(|dead| dead.then_some(())).await;
    }

    /// Its sockets are the caller's to close.
    pub(super) fn kill(&self) {
        self.dead.replace(true);
        self.wake();
    }

    pub(crate) fn pause(self: &Arc<Self>, span: Duration) {
        self.world.note(format_args!("{} pauses for {span:?}", self.host));
        self.world.silence(Cut(Some(self.host), Some(self.host)), span);
        self.state.lock().pauses += 1;
        let process = self.clone();
        tokio::spawn(async move {
            tokio::time::sleep(span).await;
            process.state.lock().pauses -= 1;
            process.wake();
        });
    }

    /// Its disk threads stop, and its network threads go on.
    pub(crate) fn hang_disks(&self, span: Duration) {
        self.world.note(format_args!("the disks of {} hang for {span:?}", self.host));
        self.world.trouble(span);
        let until = &mut self.state.lock().disks_hang_until;
        *until = (self.world.elapsed() + span).max(*until);
    }

    fn wake(&self) {
        let sleepers = std::mem::take(&mut self.state.lock().sleepers);
        sleepers.into_iter().for_each(Waker::wake);
    }
}

impl simulation::Process for Process {
    fn life(&self, task: &Waker) -> Life {
        let (mut state, now) = (self.state.lock(), self.world.elapsed());
        state.polls = (now, if state.polls.0 == now { state.polls.1 + 1 } else { 0 });
        if state.polls.1 == MAX_POLLS_AT_ONCE {
            self.world.fail(format_args!("{} spins", self.host));
            self.dead.replace(true);
        }
        if self.is_dead() {
            Life::Dead
        } else if state.pauses > 0 {
            state.sleepers.push(task.clone());
            Life::Paused
        } else if self.world.percent(self.world.pace.overtaken_tasks) {
            task.wake_by_ref();
            Life::Paused
        } else {
            RUNNING.set(self.host);
            Life::Running
        }
    }

    fn wall_clock(&self) -> SystemTime {
        SystemTime::UNIX_EPOCH + EPOCH + self.skew + self.world.elapsed()
    }

    fn random(&self) -> u64 {
        self.world.between(..)
    }

    fn serial(&self) -> u64 {
        let mut state = self.state.lock();
        state.serial += 1;
        state.serial
    }

    fn disk_delay(&self) -> Duration {
        let hang = self.state.lock().disks_hang_until.saturating_sub(self.world.elapsed());
        hang + self.world.lag(self.world.pace.slow_disks)
    }

    fn count_task(&self, change: isize) {
        if self.tasks.fetch_add(change, Relaxed) + change > MAX_TASKS {
            self.world.fail(format_args!("work piles up on {}", self.host));
        }
    }

    fn is_planted(&self, bug: Bug) -> bool {
        self.world.bug == Some(bug)
    }
}
