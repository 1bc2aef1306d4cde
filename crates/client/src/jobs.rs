//! Whose work each request is: counting it for the MDS, and keeping a job within its cap.

use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use parking_lot::Mutex;
use plait_host::Instant;
use plait_net::JobKey;
use plait_proto::jobs::{Activity, Cap, Counts, GetActivity, MAX_WORK, Work, clipped};
use plait_proto::{FsResult, Ino, TargetId};

use crate::Client;

/// Beyond this many, new jobs count as one.
const MAX_JOBS: usize = 4096;
const OTHERS: (&str, u32) = ("others", u32::MAX);
/// A job that rests saves up this much of its cap, and owes that much at most.
const BURST_SECONDS: f64 = 0.1;
const DEBT_SECONDS: f64 = 60.0;
/// One call waits no longer for its job's cap.
const LONGEST_WAIT: Duration = Duration::from_secs(5);
/// A call that waits looks this often whether the cap has changed.
const RECHECK: Duration = Duration::from_millis(100);

tokio::task_local! {
    static CURRENT: Option<Arc<Job>>;
}

/// One user's part in a job, on this client.
pub struct Job {
    key: JobKey,
    is_capped: AtomicBool,
    account: Mutex<Account>,
}

struct Account {
    /// Since the last heartbeat.
    counts: BTreeMap<Option<TargetId>, Counts>,
    cap: Cap,
    /// The bytes and the operations by which it is ahead of its cap, as of `reckoned`.
    debts: [f64; 2],
    reckoned: Instant,
}

#[derive(Default)]
pub(crate) struct Jobs {
    all: Mutex<BTreeMap<(String, u32), Arc<Job>>>,
    caps: Mutex<Vec<(String, Cap)>>,
    has_caps: AtomicBool,
    /// For calls that name no other.
    own: OnceLock<Arc<Job>>,
}

impl Account {
    /// Brings the debts up to date, adds to them, and says how long they take to pay.
    fn reckon(&mut self, more: [u64; 2], now: Instant) -> Duration {
        let passed = (now - std::mem::replace(&mut self.reckoned, now)).as_secs_f64();
        let rates = [self.cap.bytes, self.cap.operations].map(|rate| rate as f64);
        let mut seconds = 0_f64;
        for ((debt, rate), more) in self.debts.iter_mut().zip(rates).zip(more) {
            let left = (*debt - rate * passed).max(-rate * BURST_SECONDS);
            *debt = (left + more as f64).min(rate * DEBT_SECONDS);
            seconds = seconds.max(*debt / rate.max(1.0));
        }
        Duration::from_secs_f64(seconds)
    }
}

impl Job {
    /// What `work` asks of the servers counts for `job`.
    pub fn run<F: Future>(job: Option<Arc<Self>>, work: F) -> impl Future<Output = F::Output> {
        CURRENT.scope(job, work)
    }

    /// The job that the running call is for.
    pub fn current() -> Option<Arc<Self>> {
        CURRENT.try_with(Clone::clone).ok().flatten()
    }

    /// The same for all users of a job.
    pub fn key(&self) -> u32 {
        self.key.0
    }

    pub fn is_capped(&self) -> bool {
        self.is_capped.load(Relaxed)
    }

    /// Waits while the job is ahead of its cap. Call it before taking any hold.
    pub async fn pace(&self) {
        if self.is_capped() {
            Box::pin(tokio::time::timeout(LONGEST_WAIT, self.pay_debts())).await.ok();
        }
    }

    async fn pay_debts(&self) {
        loop {
            let wait = self.account.lock().reckon([0; 2], Instant::now());
            if wait.is_zero() {
                return;
            }
            tokio::time::sleep(wait.min(RECHECK)).await;
        }
    }

    fn set_cap(&self, name: &str, caps: &[(String, Cap)]) {
        let found = caps.iter().find(|(capped, _)| capped == name).map(|(_, cap)| *cap);
        self.account.lock().cap = found.unwrap_or_default();
        self.is_capped.store(found.is_some(), Relaxed);
    }
}

/// One request on its way.
pub(crate) struct Errand(Option<(Arc<Job>, Instant)>);

impl Errand {
    pub(crate) fn key(&self) -> JobKey {
        self.0.as_ref().map_or(JobKey::NONE, |(job, _)| job.key)
    }

    /// For a request that waits for other users, not for the server.
    pub(crate) fn restart(&mut self) {
        self.0.iter_mut().for_each(|(_, began)| *began = Instant::now());
    }

    pub(crate) fn done(self, target: Option<TargetId>, counts: Counts) {
        let Some((job, began)) = self.0 else { return };
        let now = Instant::now();
        let mut account = job.account.lock();
        let microseconds = (now - began).as_micros() as u64;
        *account.counts.entry(target).or_default() += Counts { microseconds, ..counts };
        if account.cap != Cap::default() {
            account.reckon([counts.bytes(), 1], now);
        }
    }
}

impl Jobs {
    pub(crate) fn current(&self) -> Option<Arc<Job>> {
        Job::current().or_else(|| self.own.get().cloned())
    }

    pub(crate) fn errand(&self) -> Errand {
        Errand(self.current().map(|job| (job, Instant::now())))
    }

    /// Takes the counts, and forgets the jobs that have gone.
    pub(crate) fn report(&self) -> Vec<Work> {
        let mut work = Vec::new();
        self.all.lock().retain(|(name, uid), job| {
            let mut account = job.account.lock();
            let was_busy = !account.counts.is_empty();
            while work.len() < MAX_WORK
                && let Some((target, counts)) = account.counts.pop_first()
            {
                work.push(Work { job: name.clone(), uid: *uid, target, counts });
            }
            was_busy
                || Arc::strong_count(job) > 1
                || !account.reckon([0; 2], Instant::now()).is_zero()
        });
        work
    }

    pub(crate) fn set_caps(&self, caps: Vec<(String, Cap)>) {
        let all = self.all.lock();
        let mut known = self.caps.lock();
        if *known != caps {
            all.iter().for_each(|((name, _), job)| job.set_cap(name, &caps));
            self.has_caps.store(!caps.is_empty(), Relaxed);
            *known = caps;
        }
    }
}

impl Client {
    pub fn job(&self, name: &str, uid: u32) -> Arc<Job> {
        let mut all = self.jobs.all.lock();
        let mut id = (clipped(name).to_owned(), uid);
        if all.len() >= MAX_JOBS && !all.contains_key(&id) {
            id = (OTHERS.0.to_owned(), OTHERS.1);
        }
        let new = |(name, _): &(String, u32)| {
            let (counts, cap, debts) = Default::default();
            let account = Mutex::new(Account { counts, cap, debts, reckoned: Instant::now() });
            let job = Job { key: JobKey::of(name), is_capped: false.into(), account };
            job.set_cap(name, &self.jobs.caps.lock());
            Arc::new(job)
        };
        all.entry(id).or_insert_with_key(new).clone()
    }

    /// Whether any job has a cap.
    pub fn has_caps(&self) -> bool {
        self.jobs.has_caps.load(Relaxed)
    }

    /// How often the file is open here.
    pub fn opens(&self, ino: Ino) -> u32 {
        self.table.peek(ino).map_or(0, |node| {
            let state = node.state.lock();
            state.readers + state.writers
        })
    }

    /// Makes all calls count for this job, but those inside [`Job::run`].
    pub fn work_for(&self, name: &str, uid: u32) {
        self.jobs.own.get_or_init(|| self.job(name, uid));
    }

    /// [`Job::pace`], for the job of [`Self::work_for`].
    pub async fn pace(&self) {
        if let Some(job) = self.jobs.own.get() {
            job.pace().await;
        }
    }

    /// Counts for no job, so that watching adds nothing to what is watched.
    pub async fn activity(&self, call: GetActivity) -> FsResult<Activity> {
        Ok(self.session.send(JobKey::NONE, &call, &[], true).await?.reply)
    }
}
