//! Where a job that is ahead of its cap may wait without making other jobs wait too.
//!
//! The kernel holds a directory's or a file's lock through many requests, and a process that waits
//! for that lock sends us nothing. So a job waits in full where no lock is held. Under a lock it
//! waits only while no other job uses the inode, and stops as soon as one does.
//!
//! A job that only changes names would never be seen without a lock. So the kernel may not cache
//! the attributes of its directories, and then has to ask for them before it takes their lock.

use std::sync::Arc;
use std::time::{Duration, Instant};

use plait_client::{Described, Job};
use plait_host::Sharded;
use plait_proto::Ino;
use rustc_hash::FxHashMap;
use tokio::sync::Notify;

use crate::Fs;

/// How long a job counts as using an inode after a request that locks it, and after a mere look.
const AFTER_USE: Duration = Duration::from_secs(5);
const AFTER_LOOK: Duration = Duration::from_millis(100);
/// How long what a capped job has done is remembered. It is longer than any wait for a cap.
const MEMORY: Duration = Duration::from_secs(10);
/// The longest wait under a lock that another job could come to want unseen.
const LOCKED_WAIT: Duration = Duration::from_millis(250);
const ENTRIES_PER_SHARD: usize = 1024;

/// Which of its locks the kernel may hold until a request is answered.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Locks {
    None,
    /// GETATTR, which the kernel sends both before and after it locks the inode.
    Attributes(Ino),
    /// The inode's lock, or those of some of its pages.
    Inode(Ino),
    /// The lock of a directory whose names are being changed.
    Names(Ino),
    /// As `Names` of both directories, and the one lock for all renames between two.
    Rename(Ino, Ino),
}

#[derive(Default)]
struct Usage {
    /// The last two jobs to use the inode, and until when each counts.
    users: [Option<(u32, Instant)>; 2],
    /// Until then a capped job may be waiting under the inode's lock.
    capped_until: Option<Instant>,
}

/// What a thread of a capped job has done lately.
#[derive(Default)]
struct Habits {
    /// The directory that its last call changed. Its next look at that comes before any lock.
    changed: Option<(Ino, Instant)>,
    moved: Option<Instant>,
}

/// Empty while no job has a cap.
#[derive(Default)]
pub(crate) struct Caps {
    inodes: Sharded<FxHashMap<Ino, Usage>>,
    threads: Sharded<FxHashMap<u32, Habits>>,
    /// Rung when an inode is used under whose lock a job may be waiting.
    wanted: Notify,
}

/// How long a request may wait for its job's cap.
pub(super) enum Wait {
    Never,
    InFull,
    /// Until another job uses the inode.
    Locking(Ino),
}

fn entry<K: Eq + std::hash::Hash, V: Default>(map: &mut FxHashMap<K, V>, key: K) -> &mut V {
    if map.len() >= ENTRIES_PER_SHARD && !map.contains_key(&key) {
        map.clear();
    }
    map.entry(key).or_default()
}

impl Caps {
    /// Notes that `job` uses the inode. Says whether a capped job may be waiting under its lock.
    fn note(&self, ino: Ino, job: &Job, span: Duration) -> bool {
        let (mut inodes, now) = (self.inodes.lock(ino.0), Instant::now());
        let Usage { users, capped_until } = entry(&mut inodes, ino);
        let own = users.iter().position(|user| user.is_some_and(|(key, _)| key == job.key()));
        let oldest = usize::from(users[1].map(|it| it.1) < users[0].map(|it| it.1));
        let until = own.and_then(|at| users[at]).map_or(now, |(_, until)| until).max(now + span);
        users[own.unwrap_or(oldest)] = Some((job.key(), until));
        let is_capped = capped_until.is_some_and(|until| now < until);
        if is_capped {
            self.wanted.notify_waiters();
        }
        is_capped
    }

    /// Says whether that is news.
    fn mark_capped(&self, ino: Ino) -> bool {
        let now = Instant::now();
        let before = entry(&mut self.inodes.lock(ino.0), ino).capped_until.replace(now + MEMORY);
        before.is_none_or(|until| until <= now)
    }

    fn is_wanted(&self, ino: Ino, job: &Job) -> bool {
        let is_other = |(key, until): &(u32, Instant)| *key != job.key() && Instant::now() < *until;
        self.inodes.lock(ino.0).get(&ino).is_some_and(|it| it.users.iter().flatten().any(is_other))
    }

    fn choose(&self, thread: u32, locks: Locks) -> Wait {
        let (mut threads, now) = (self.threads.lock(thread.into()), Instant::now());
        let habits = entry(&mut threads, thread);
        let is_recent = |then: Instant| now < then + MEMORY;
        match locks {
            Locks::None => Wait::InFull,
            Locks::Attributes(ino)
                if habits
                    .changed
                    .take_if(|(dir, then)| *dir == ino && is_recent(*then))
                    .is_some() =>
            {
                Wait::InFull
            }
            Locks::Rename(from, to) => {
                habits.changed = Some((from, now));
                habits.moved = (from != to).then_some(now).or(habits.moved);
                Wait::Never
            }
            Locks::Names(dir) => {
                habits.changed = Some((dir, now));
                Wait::Locking(dir)
            }
            // It may be a part of the thread's next rename.
            _ if habits.moved.is_some_and(is_recent) => Wait::Never,
            Locks::Attributes(ino) | Locks::Inode(ino) => Wait::Locking(ino),
        }
    }
}

impl Fs {
    /// Takes note of a request as it arrives, and says how long it may wait.
    pub(super) fn arrive(&self, job: &Job, thread: u32, locks: Locks) -> Wait {
        let (inos, span) = match locks {
            Locks::None => ([None; 2], AFTER_LOOK),
            Locks::Attributes(ino) => ([Some(ino), None], AFTER_LOOK),
            Locks::Inode(ino) | Locks::Names(ino) => ([Some(ino), None], AFTER_USE),
            Locks::Rename(from, to) => ([Some(from), Some(to)], AFTER_USE),
        };
        for ino in inos.into_iter().flatten() {
            self.jobs.caps.note(ino, job, span);
            if job.is_capped() && self.jobs.caps.mark_capped(ino) && self.client.opens(ino) == 0 {
                plait_client::Above::attr_changed(&*self.kernel, ino);
            }
        }
        if job.is_capped() { self.jobs.caps.choose(thread, locks) } else { Wait::Never }
    }

    pub(super) async fn pace(&self, job: &Arc<Job>, wait: Wait) {
        let ino = match wait {
            Wait::Never => return,
            Wait::InFull => return job.pace().await,
            Wait::Locking(ino) => ino,
        };
        let wanted = async {
            loop {
                let wanted = self.jobs.caps.wanted.notified();
                if self.jobs.caps.is_wanted(ino, job) {
                    return;
                }
                wanted.await;
            }
        };
        // A file that only this job has open is looked up before anyone else can lock it.
        let is_private = self.client.opens(ino) == 1;
        tokio::select! {
            biased;
            () = wanted => {}
            () = job.pace() => {}
            () = tokio::time::sleep(LOCKED_WAIT), if !is_private => {}
        }
    }

    /// Every answer to a LOOKUP or a GETATTR passes through here.
    pub(crate) fn mind_caps(&self, mut found: Described) -> Described {
        let job = self.client.has_caps().then(Job::current).flatten();
        let is_capped =
            job.is_some_and(|job| self.jobs.caps.note(found.attr.ino, &job, AFTER_LOOK));
        if is_capped && found.attr.dir().is_some() {
            found.keep = None;
        }
        found
    }
}
