//! Changes that wait for a target which is down or stalled.
//!
//! A session has few slots for changes, and such a wait has no end. So the change is answered with
//! `TargetAway`, and its client sends it again later, under a new tag. Nothing has been changed by
//! then, except by a shrink, which may be repeated.

use std::pin::pin;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use plait_host::Instant;
use plait_net::Request;
use plait_proto::change::Op;
use plait_proto::mds::Change;
use plait_proto::{FsError, Ino, TargetId};
use tokio::time::sleep;

use crate::request::{Context, Step, Stop};
use crate::state::{Mds, State};

/// How often a change that waits looks whether its targets still answer.
const POLL: Duration = Duration::from_millis(250);

/// What one change waits for. Only its own task uses this.
pub(crate) struct Deferral {
    /// The file that the change is about, if it names one.
    subject: Option<Ino>,
    /// The inodes whose targets it may be waiting for.
    awaited: Mutex<Vec<Ino>>,
    /// It has been answered, and so must not be made.
    answered: AtomicBool,
}

impl Deferral {
    fn of(op: &Op) -> Self {
        let subject = match op {
            Op::Make(_) | Op::Remove(_) | Op::Rename(_) => None,
            Op::SetAttr(set) => Some(set.ino),
            Op::SetXattr(set) => Some(set.ino),
            Op::Commit(commit) => Some(commit.ino),
            Op::Link { ino, .. }
            | Op::SetLayout { ino, .. }
            | Op::Shrink { ino, .. }
            | Op::Promote { ino, .. }
            | Op::Reserve { ino, .. }
            | Op::RecordObjects { ino, .. } => Some(*ino),
        };
        Self { subject, awaited: Mutex::default(), answered: AtomicBool::new(false) }
    }

    /// Makes one attempt, which fails rather than begin to wait for a target that is away.
    pub(crate) fn attempt<T>(
        &self,
        cx: &mut Context,
        attempt: impl FnOnce(&mut Context) -> Step<T>,
    ) -> Step<T> {
        if self.answered.load(Relaxed) {
            return Err(FsError::Superseded.into());
        }
        let step = attempt(cx);
        let awaited = match &step {
            Err(Stop::Job(ino, job)) if job.needs_targets(&cx.file(*ino)?.attr) => vec![*ino],
            Err(Stop::Busy) => self.subject.into_iter().collect(),
            Err(Stop::Wait(_)) => {
                let mut queued = Vec::from_iter(cx.wanted());
                queued.retain(|ino| cx.may_wait_for_targets(*ino));
                queued
            }
            Err(Stop::Job(..)) => Vec::new(),
            _ => return step,
        };
        if let Some(target) = awaited.iter().find_map(|ino| cx.absent_target(*ino)) {
            return Err(FsError::TargetAway(target).into());
        }
        *self.awaited.lock() = awaited;
        step
    }

    /// Resolves when a target that the change waits for has gone away.
    async fn stranded(&self, mds: &Mds) -> TargetId {
        loop {
            sleep(POLL).await;
            let awaited = self.awaited.lock().clone();
            if let Some(target) = awaited.into_iter().find_map(|ino| mds.state().absent_target(ino))
            {
                return target;
            }
        }
    }
}

impl State<'_> {
    /// Whether the inode has a job, or a writer that may have to flush before it lets go.
    fn may_wait_for_targets(&mut self, ino: Ino) -> bool {
        self.is_busy(ino) || self.lease_kind(ino).is_some_and(plait_proto::Lease::writes)
    }

    fn absent_target(&mut self, ino: Ino) -> Option<TargetId> {
        let attr = self.inode(ino).ok()?.attr;
        self.mds.targets.read().absent(&attr, Instant::now())
    }
}

impl Mds {
    pub(crate) async fn answer_change(&self, mut request: Request) {
        let payload = request.payload().await;
        let (change, payload) = match request.decode::<Change>().and_then(|c| Ok((c, payload?))) {
            Ok(both) => both,
            Err(error) => return request.fail(error),
        };
        let (connection, deferral) = (request.connection().clone(), Deferral::of(&change.op));
        let mut work = pin!(self.change(&connection, &change, &payload, &deferral));
        tokio::select! {
            biased;
            changed = &mut work => request.reply::<Change>(changed),
            target = deferral.stranded(self) => {
                deferral.answered.store(true, Relaxed);
                request.fail(FsError::TargetAway(target));
                // It must finish its job, and leave its queues.
                drop(work.await);
            }
        }
    }
}
