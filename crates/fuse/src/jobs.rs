//! Which job a process belongs to: its `SLURM_JOB_ID`, or else its program and its user.

use std::fs::File;
use std::io::Read;
use std::sync::Arc;
use std::time::{Duration, Instant};

use plait_client::{Client, Job};
use plait_host::Sharded;
use rustc_hash::FxHashMap;
use tokio::sync::{Semaphore, watch};
use tokio::time::timeout;

use crate::caller::Caller;
use crate::serve::{Begin, Caps, process_of};

/// A thread's name is read at each of its first calls, however long they take: a shell opens files
/// between `fork` and `exec`. Later it is read after as long as it has been known, or this long.
const FIRST_CALLS: u32 = 16;
const LATEST: Duration = Duration::from_secs(1);
/// After this long it may be another process, with the same number and name.
const LIFETIME: Duration = Duration::from_secs(10);
const THREADS_PER_SHARD: usize = 512;
/// Reading an environment takes locks that the process may hold until we have answered it.
const READ_PATIENCE: Duration = Duration::from_millis(20);
/// That counts from when the reading begins, which on a busy node can be much later.
const START_PATIENCE: Duration = Duration::from_secs(1);
const MAX_READERS: usize = 16;
/// An environment that is found empty this often is empty.
const MAX_READS: u32 = 16;
const MAX_ENVIRONMENT_BYTES: u64 = 1 << 20;

enum Environment {
    /// Not read, or found empty, as it is for a moment during `exec`.
    Unknown,
    /// True once the reading has begun, and closed at its end.
    Reading(watch::Receiver<bool>),
    Read,
}

struct Known {
    job: Arc<Job>,
    uid: u32,
    /// The thread may be gone by the time that its process is asked after.
    process: Option<u32>,
    thread_name: Vec<u8>,
    since: Instant,
    looks: u32,
    reads: u32,
    environment: Environment,
    due: Instant,
}

pub(crate) struct Jobs {
    threads: Sharded<FxHashMap<u32, Known>>,
    readers: Arc<Semaphore>,
    pub caps: Caps,
}

fn read(pid: u32, file: &str) -> Vec<u8> {
    let mut bytes = Vec::with_capacity(if file == "comm" { 64 } else { 16 << 10 });
    let opened = File::open(format!("/proc/{pid}/{file}"));
    drop(opened.and_then(|file| file.take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut bytes)));
    bytes
}

fn by_program(comm: &[u8], uid: u32) -> String {
    let program = comm.strip_suffix(b"\n").unwrap_or(b"unknown");
    format!("{}.{uid}", String::from_utf8_lossy(program))
}

/// May wait for the process.
pub fn job_name(pid: u32, uid: u32) -> String {
    by_environment(&read(pid, "environ"), process_of(pid).unwrap_or(pid), uid)
}

fn by_environment(environment: &[u8], process: u32, uid: u32) -> String {
    let mut variables = environment.split(|byte| *byte == 0);
    if let Some(id @ [_, ..]) = variables.find_map(|each| each.strip_prefix(b"SLURM_JOB_ID=")) {
        return String::from_utf8_lossy(id).into_owned();
    }
    by_program(&read(process, "comm"), uid)
}

impl Jobs {
    pub(crate) fn new() -> Arc<Self> {
        let (threads, caps) = Default::default();
        Arc::new(Self { threads, readers: Semaphore::new(MAX_READERS).into(), caps })
    }

    pub(crate) fn is_capped(&self, thread: u32) -> bool {
        self.threads.lock(thread.into()).get(&thread).is_some_and(|known| known.job.is_capped())
    }

    pub(crate) fn process_of(&self, thread: u32) -> Option<u32> {
        self.threads.lock(thread.into()).get(&thread)?.process
    }

    /// `None` for the kernel's own requests, and for processes that the daemon cannot see.
    pub(crate) async fn of(
        self: &Arc<Self>,
        client: &Client,
        caller: Caller,
        begin: Begin,
    ) -> Option<Arc<Job>> {
        let Caller { pid, uid, .. } = Some(caller).filter(|caller| caller.pid != 0)?;
        let now = Instant::now();
        let is_fresh = |known: &&Known| match begin {
            Begin::WithoutUser => now < known.since + LIFETIME,
            Begin::InTurn | Begin::AtOnce => now < known.due && known.uid == uid,
        };
        let found = self.threads.lock(pid.into()).get(&pid).filter(is_fresh).map(|k| k.job.clone());
        match found {
            Some(job) => Some(job),
            None if begin == Begin::WithoutUser => None,
            None => Box::pin(self.look_again(client, (pid, uid), now, begin)).await,
        }
    }

    async fn look_again(
        self: &Arc<Self>,
        client: &Client,
        (pid, uid): (u32, u32),
        now: Instant,
        begin: Begin,
    ) -> Option<Arc<Job>> {
        let (mut job, is_early) = self.note_call(client, (pid, uid), now, begin)?;
        // A reading that began before this call may have met the empty environment of `exec`.
        for _ in 0..2 {
            let Some((mut reading, is_ours)) = self.reading(client, pid) else { break };
            if begin == Begin::AtOnce || !(is_ours || is_early) {
                break;
            }
            drop(timeout(START_PATIENCE, reading.wait_for(|has_begun| *has_begun)).await);
            let has_ended = timeout(READ_PATIENCE, reading.wait_for(|_| false)).await.is_ok();
            if is_ours || !has_ended {
                break;
            }
        }
        if let Some(known) = self.threads.lock(pid.into()).get(&pid).filter(|k| k.uid == uid) {
            job = known.job.clone();
        }
        Some(job)
    }

    /// The thread's job as far as it is known, and whether this is one of its first calls.
    fn note_call(
        &self,
        client: &Client,
        (pid, uid): (u32, u32),
        now: Instant,
        begin: Begin,
    ) -> Option<(Arc<Job>, bool)> {
        let thread_name = read(pid, "comm");
        let mut threads = self.threads.lock(pid.into());
        // A thread can end before the I/O that it has submitted reaches us.
        if let Some(known) = threads.get(&pid).filter(|k| k.uid == uid && thread_name.is_empty()) {
            return Some((known.job.clone(), false));
        }
        let same = threads.get(&pid).filter(|k| k.uid == uid && k.thread_name == thread_name);
        if same.is_none_or(|known| now >= known.since + LIFETIME) {
            let (job, process) = (same.map(|k| k.job.clone()), same.and_then(|k| k.process));
            let job = job.unwrap_or_else(|| client.job(&by_program(&thread_name, uid), uid));
            if threads.len() >= THREADS_PER_SHARD {
                threads.clear();
            }
            let (since, due, looks, reads, environment) = (now, now, 0, 0, Environment::Unknown);
            let known =
                Known { job, uid, process, thread_name, since, looks, reads, environment, due };
            threads.insert(pid, known);
        }
        let known = threads.get_mut(&pid)?;
        // Calls that cannot wait for a reading leave the first ones to those that can.
        if begin != Begin::AtOnce || !matches!(known.environment, Environment::Reading(_)) {
            known.looks = known.looks.saturating_add(1);
        }
        let is_early = known.looks <= FIRST_CALLS;
        if !is_early {
            known.due = now + now.saturating_duration_since(known.since).min(LATEST);
        }
        Some((known.job.clone(), is_early))
    }

    /// The reading of the thread's environment, if one is needed, and whether this call started it.
    fn reading(
        self: &Arc<Self>,
        client: &Client,
        pid: u32,
    ) -> Option<(watch::Receiver<bool>, bool)> {
        let mut threads = self.threads.lock(pid.into());
        let known = threads.get_mut(&pid)?;
        match &known.environment {
            Environment::Unknown if known.reads < MAX_READS => {}
            Environment::Reading(reading) => return Some((reading.clone(), false)),
            Environment::Unknown | Environment::Read => return None,
        }
        let permit = self.readers.clone().try_acquire_owned().ok()?;
        let (has_begun, reading) = watch::channel(false);
        known.reads += 1;
        known.environment = Environment::Reading(reading.clone());
        let (this, client, uid, since) = (self.clone(), client.clone(), known.uid, known.since);
        drop(threads);
        drop(plait_host::offload(move || {
            has_begun.send_replace(true);
            let (process, environment) = (process_of(pid), read(pid, "environ"));
            let job = client.job(&by_environment(&environment, process.unwrap_or(pid), uid), uid);
            drop(permit);
            let mut threads = this.threads.lock(pid.into());
            if let Some(known) = threads.get_mut(&pid).filter(|known| known.since == since) {
                (known.job, known.process) = (job, process.or(known.process));
                known.environment =
                    if environment.is_empty() { Environment::Unknown } else { Environment::Read };
            }
        }));
        Some((reading, true))
    }
}
