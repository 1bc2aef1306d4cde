//! The requests that are waiting for something, and the watch for the death of their processes.
//!
//! The kernel's INTERRUPT cannot be relied on for that. It comes once, for the first signal, and
//! never for asynchronous I/O, for reading ahead, or for the closes of a process that exits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::{Duration, Instant};

use fuser::RequestId;
use plait_client::Cancellation;
use plait_host::Sharded;
use rustc_hash::FxHashMap;
use tokio::sync::watch;

use super::fate::{self, Fate};
use crate::Fs;

/// How long a request waits before its process is first looked at, and how often it is after that.
const DEATH_WATCH: Duration = Duration::from_millis(250);
/// A process that has been let go may have many more files to close, one after the other.
const NEXT_CLOSE: Duration = Duration::from_millis(1);
/// A process that exits cannot be killed any more, so its calls wait only this long in an outage.
const EXIT_TIMEOUT_IN_OUTAGE: Duration = Duration::from_secs(2);
/// While data goes on landing, its closes are merely slow, and must keep their promise.
const EXIT_TIMEOUT: Duration = Duration::from_secs(60);
/// Reading a thread's status can leave the reader with the end of its memory to wait for.
const READ_TIMEOUT: Duration = Duration::from_secs(10);

#[derive(Default)]
struct Waiter {
    /// Few requests ever need this, and every one that waits would pay for making it.
    interrupted: Option<watch::Sender<bool>>,
    watched: Option<Watched>,
}

impl Waiter {
    fn interrupted(&mut self) -> &watch::Sender<bool> {
        self.interrupted.get_or_insert_default()
    }
}

struct Watched {
    thread: u32,
    since: Instant,
    cancellation: Cancellation,
}

/// What the watch knows of a thread that has a request waiting, or has had one let go.
#[derive(Clone, Copy, Default)]
struct Suspect {
    process: Option<u32>,
    /// Of its oldest request.
    waited: Duration,
    is_let_go: bool,
}

type Suspects = FxHashMap<u32, Suspect>;

#[derive(Default)]
pub(crate) struct Interrupts {
    waiters: Sharded<FxHashMap<RequestId, Waiter>>,
    is_watching: AtomicBool,
}

impl Interrupts {
    pub(crate) fn raise(&self, id: RequestId) {
        self.waiters.lock(id.0).get_mut(&id).map(|waiter| waiter.interrupted().send_replace(true));
    }

    /// Resolves when a signal reaches the process that made request `id`, which is being served.
    pub(crate) async fn raised(&self, id: RequestId) {
        let mut signal = self.waiters.lock(id.0).entry(id).or_default().interrupted().subscribe();
        drop(signal.wait_for(|raised| *raised).await);
    }

    pub(super) fn forget(&self, id: RequestId) {
        self.waiters.lock(id.0).remove(&id);
    }

    /// Calls `visit` for each request that has not been let go. Says whether there was any.
    fn each(&self, mut visit: impl FnMut(&Watched)) -> bool {
        let mut any = false;
        for shard in self.waiters.each() {
            for watched in shard.values().filter_map(|waiter| waiter.watched.as_ref()) {
                visit(watched);
                any = true;
            }
        }
        any
    }
}

impl Suspect {
    /// Reads `/proc`.
    fn judge(&mut self, thread: u32, exit_timeout: Duration) {
        self.process = fate::process_of(thread).or(self.process);
        self.is_let_go = match self.process.map(|process| fate::of(thread, process)) {
            Some(Fate::Killed) => true,
            Some(Fate::Exiting) => self.is_let_go || self.waited >= exit_timeout,
            Some(Fate::Alive) | None => false,
        };
    }
}

impl Fs {
    /// Cancels the request if `thread` dies before [`Interrupts::forget`] is called.
    pub(super) fn watch(self: &Arc<Self>, id: RequestId, thread: u32, cancellation: Cancellation) {
        let Interrupts { waiters, is_watching } = &self.interrupts;
        let watched = Watched { thread, since: Instant::now(), cancellation };
        waiters.lock(id.0).entry(id).or_default().watched = Some(watched);
        if !is_watching.load(SeqCst) && !is_watching.swap(true, SeqCst) {
            plait_host::spawn(self.clone().keep_watch());
        }
    }

    /// Runs for as long as any request waits, and takes a tenth of one core at most.
    async fn keep_watch(self: Arc<Self>) {
        let (waiting, mut pause, mut known) = (&self.interrupts, DEATH_WATCH, Suspects::default());
        let mut last_landing = (self.write_progress(), Instant::now());
        loop {
            tokio::time::sleep(pause).await;
            let began = Instant::now();
            let written = self.write_progress();
            if written != last_landing.0 {
                last_landing = (written, began);
            }
            let is_outage =
                self.client.any_stalled() || began - last_landing.1 >= EXIT_TIMEOUT_IN_OUTAGE;
            let exit_timeout = if is_outage { EXIT_TIMEOUT_IN_OUTAGE } else { EXIT_TIMEOUT };
            known = self.judge_all(self.suspects(known, pause >= DEATH_WATCH), exit_timeout).await;
            let mut any_let_go = false;
            let any_waits = waiting.each(|watched| {
                let is_dead = known.get(&watched.thread).is_some_and(|it| it.is_let_go);
                if is_dead && watched.since <= began {
                    watched.cancellation.cancel();
                    any_let_go = true;
                }
            });
            if !any_waits && pause >= DEATH_WATCH {
                waiting.is_watching.store(false, SeqCst);
                // A request that has come meanwhile may have found the flag still set.
                if !waiting.each(|_| ()) || waiting.is_watching.swap(true, SeqCst) {
                    return;
                }
            }
            pause = if any_let_go { NEXT_CLOSE } else { DEATH_WATCH.min(pause * 2) };
            pause = pause.max(began.elapsed() * 9);
        }
    }

    /// Changes whenever data is sent or lands.
    fn write_progress(&self) -> [u64; 2] {
        let stats = self.client.stats();
        [stats.oss_written_bytes, stats.dirty_bytes]
    }

    /// The threads to look at now. After a short pause, those that have been let go are kept.
    fn suspects(&self, known: Suspects, is_long_pause: bool) -> Suspects {
        let mut suspects = Suspects::default();
        if !is_long_pause {
            suspects.extend(known.iter().filter(|(_, suspect)| suspect.is_let_go));
        }
        self.interrupts.each(|&Watched { thread, since, .. }| {
            let (waited, before) = (since.elapsed(), known.get(&thread).copied());
            if waited >= DEATH_WATCH || before.is_some_and(|it| it.is_let_go) {
                let suspect = suspects
                    .entry(thread)
                    .or_insert(Suspect { waited, ..before.unwrap_or_default() });
                suspect.waited = suspect.waited.max(waited);
            }
        });
        for (thread, suspect) in &mut suspects {
            suspect.process = suspect.process.or_else(|| self.jobs.process_of(*thread));
        }
        suspects
    }

    async fn judge_all(&self, mut suspects: Suspects, exit_timeout: Duration) -> Suspects {
        if suspects.is_empty() {
            return suspects;
        }
        let unjudged =
            suspects.iter().map(|(thread, it)| (*thread, Suspect { is_let_go: false, ..*it }));
        let unjudged = unjudged.collect();
        let judged = plait_host::offload(move || {
            suspects.iter_mut().for_each(|(thread, suspect)| suspect.judge(*thread, exit_timeout));
            suspects
        });
        tokio::time::timeout(READ_TIMEOUT, judged)
            .await
            .ok()
            .and_then(Result::ok)
            .unwrap_or(unjudged)
    }
}
