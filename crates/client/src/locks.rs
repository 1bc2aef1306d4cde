//! `fcntl` and `flock` locks. The MDS decides; the client mirrors what it holds, so that it can
//! reclaim them, and so that closing a file without locks costs nothing.
//!
//! Each of these calls must run to its end once it has begun, even for a process that has been
//! killed. Otherwise the mirror would not know what the MDS has done.

mod mirror;
mod shares;

use std::future::pending;
use std::pin::pin;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use futures_util::FutureExt;
use plait_proto::lock::{Family, Lock, Mode, Owner, Scope};
use plait_proto::mds::{CancelLock, LockClosing, SetLock, TestLock};
use plait_proto::{Epoch, FsError, FsResult};

pub(crate) use self::mirror::Mirror;
use self::mirror::{Patience, Source, Turn};
use crate::cancel::is_cancelled;
use crate::session::Answer;
use crate::{Client, File};

/// A cancellation can overtake the request that it cancels, so it is repeated.
const CANCEL_AGAIN: Duration = Duration::from_millis(20);

impl Client {
    pub async fn test_lock(&self, lock: Lock) -> FsResult<Option<Lock>> {
        Ok(self.ask(&TestLock(lock)).await?.reply)
    }

    /// The scope of the owner of `lock`, if it has asked for a lock through `file` before.
    pub fn lock_scope(&self, file: &File, lock: &Lock) -> Option<Scope> {
        self.locks.scope(lock, file.id)
    }

    /// Takes or frees a lock for the user `uid`. Given `interrupt`, it waits for the lock until
    /// that resolves.
    pub async fn set_lock(
        &self,
        file: &File,
        lock: Lock,
        uid: u32,
        interrupt: Option<impl Future<Output = ()>>,
    ) -> FsResult<()> {
        if lock.first > lock.last {
            return Err(FsError::Invalid);
        }
        // The closes of a killed process may have been here already, and its owner may be reused.
        if is_cancelled() {
            return Err(FsError::Interrupted);
        }
        // The owner of a flock is known to be the open file, whose id is never reused.
        let lock = match lock.family {
            Family::Flock => Lock { owner: Owner(file.id.0), scope: Scope::OpenFile, ..lock },
            Family::Fcntl => lock,
        };
        let source = Source { file: file.id, uid };
        let Some(interrupt) = interrupt.filter(|_| lock.mode.is_some()) else {
            let turn = self.locks.enqueue(lock, source, Patience::Prompt);
            turn.come().await;
            turn.check_share()?;
            return match lock.mode {
                Some(_) => self.take(&turn, lock).await,
                None => self.send_unlocks(turn.unlock()).await,
            };
        };
        let mut interrupt = pin!(interrupt.fuse());
        while !file.closed.load(Relaxed) {
            let turn = self.locks.enqueue(lock, source, Patience::Waits);
            tokio::select! {
                biased;
                () = turn.come() => turn.check_share()?,
                () = &mut interrupt => break,
            }
            let mut is_interrupted = false;
            let withdraw = async {
                tokio::select! {
                    biased;
                    () = &mut interrupt => is_interrupted = true,
                    () = turn.wanted() => {}
                }
                let Some(wait) = turn.wait_id() else { return pending().await };
                while self.ask(&CancelLock(wait)).await.is_ok() {
                    tokio::time::sleep(CANCEL_AGAIN).await;
                }
            };
            let taken = tokio::select! {
                biased;
                taken = self.take(&turn, lock) => taken,
                () = withdraw => Err(FsError::Evicted),
            };
            // A wait that only gave way to another request of its owner goes on behind that.
            if taken != Err(FsError::Interrupted)
                || is_interrupted
                || (&mut interrupt).now_or_never().is_some()
            {
                return taken;
            }
        }
        Err(FsError::Interrupted)
    }

    /// Only a wait queues for room among the calls that wait: an unlock may be what they wait for.
    async fn send_lock(&self, call: SetLock) -> FsResult<Answer<Epoch>> {
        if call.wait.is_some() {
            return self.ask(&call).await;
        }
        self.counters.mds_requests.fetch_add(1, Relaxed);
        self.request(&call, &[], true).await
    }

    async fn take(&self, turn: &Turn<'_>, lock: Lock) -> FsResult<()> {
        if (lock.family, lock.mode) == (Family::Flock, Some(Mode::Exclusive)) {
            turn.begin_upgrade();
        }
        loop {
            let answer = self.send_lock(SetLock { lock, wait: turn.wait_id() }).await?;
            self.session.saw_epoch(answer.reply);
            // The grant may have lain here, unread, until after an eviction.
            self.session.trusted().await?;
            if turn.granted(|| answer.origin.era == self.session.era()) {
                return Ok(());
            }
        }
    }

    /// The mirror has forgotten these locks already, so a reclaim cannot bring them back.
    async fn send_unlocks(&self, unlocks: impl IntoIterator<Item = Lock>) -> FsResult<()> {
        for lock in unlocks {
            self.await_abandoned_writes(lock.ino).await;
            self.send_lock(SetLock { lock, wait: None }).await?;
        }
        Ok(())
    }

    fn enqueue_unlock(&self, file: &File, unlock: Lock) -> Turn<'_> {
        self.locks.enqueue(unlock, Source { file: file.id, uid: 0 }, Patience::Prompt)
    }

    /// Gives the unlock that a `close` by `closer` implies its place. That must happen before the
    /// close waits for anything, since a killed process is let go, and its owner is then reused.
    pub(crate) fn descriptor_closing(
        &self,
        file: &File,
        closer: Option<Owner>,
    ) -> Option<Turn<'_>> {
        Some(self.enqueue_unlock(file, self.locks.process(file.ino(), closer?)?))
    }

    pub(crate) async fn descriptor_closed(
        &self,
        file: &File,
        unlock: Option<Turn<'_>>,
    ) -> FsResult<()> {
        if let Some(turn) = unlock {
            turn.come().await;
            self.send_unlocks(turn.close()).await?;
        }
        for Lock { ino, family, owner, .. } in self.locks.ending_with(file.ino(), file.id) {
            self.ask(&LockClosing { ino, family, owner }).await?;
        }
        Ok(())
    }

    /// Frees what is still locked through the open file: its flock and its OFD locks.
    pub(crate) async fn file_closed(&self, file: &File) -> FsResult<()> {
        for unlock in self.locks.users_of(file.ino(), file.id) {
            let turn = self.enqueue_unlock(file, unlock);
            turn.come().await;
            self.send_unlocks(turn.release()).await?;
        }
        Ok(())
    }

    /// After an eviction others may hold these locks, so their holders must not go on.
    pub(crate) fn void_locks(&self) {
        for node in self.locks.clear().into_iter().filter_map(|ino| self.table.peek(ino)) {
            let mut state = node.state.lock();
            state.lost_locks = state.lost_locks.wrapping_add(1);
            state.fail(FsError::Evicted);
        }
    }
}
