//! Makes sure that the kernel has taken a file's new mode or owner.
//!
//! Each write, raise of the size and notice overtakes the replies that are on their way. The kernel
//! drops those and judges the caller by the mode that it had, beside a steady writer for ever. So
//! the first request after a change waits until a [probe](super::probe) has seen that change.

use std::collections::hash_map::Entry;
use std::sync::Arc;

use plait_proto::Ino;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::{LOOK_AGAIN, LOWERING_TIMEOUT, Route, Sizes};

impl Sizes {
    /// The caller must have no hold, since this may wait for a write.
    pub(super) async fn give_identity(self: &Arc<Self>, ino: Ino) {
        let first_try = async {
            self.await_overriding(ino).await;
            self.try_to_give_identity(ino).await
        };
        if timeout(LOWERING_TIMEOUT, first_try).await != Ok(false) {
            return;
        }
        // These tries do not wait for the inode's lock, which the caller itself may have. A task
        // that is under way may be for an earlier change, and about to end.
        let deadline = self.keep_writers_out(ino) + LOWERING_TIMEOUT;
        drop(timeout_at(deadline, self.keep_trying(ino, || _ = self.keep_writers_out(ino))).await);
    }

    /// Tries under the inode's lock, in the background. Says since when that has been under way: a
    /// file whose lock is stuck must take only one probe, and delay only its first callers.
    fn keep_writers_out(self: &Arc<Self>, ino: Ino) -> Instant {
        let began = match self.identity_lockers.lock().entry(ino) {
            Entry::Occupied(earlier) => return *earlier.get(),
            Entry::Vacant(first) => *first.insert(Instant::now()),
        };
        let sizes = self.clone();
        self.client.start(async move {
            if let Some(_lock) = sizes.probes.lock(ino).await {
                let _harmless = sizes.harmless_lock(ino);
                sizes.inode_locked(ino);
                // No signal ends a wait for that lock, so it must not be held through an outage.
                drop(timeout(LOWERING_TIMEOUT, sizes.keep_trying(ino, || ())).await);
            }
            sizes.identity_lockers.lock().remove(&ino);
        });
        began
    }

    async fn keep_trying(&self, ino: Ino, after_failure: impl Fn()) {
        while self.kernel.residents.is_unconfirmed(ino) && !self.try_to_give_identity(ino).await {
            after_failure();
            sleep(LOOK_AGAIN).await;
        }
    }

    /// False if another try is needed, and could succeed.
    async fn try_to_give_identity(&self, ino: Ino) -> bool {
        // The turn keeps announcements from overtaking the probe.
        let _turn = self.turn(ino).await;
        let overriding = || self.with(ino, |file| Some(file.overriding)).unwrap_or_default();
        let before = overriding();
        match self.look(ino, Route::IdentityProbe).await {
            // A reply that nothing overtakes could still bring the old mode back.
            Some(_) if before.is_on_its_way() || overriding() != before => false,
            Some((_, seen)) => self.kernel.residents.confirm(ino, |told| seen.grants(told)),
            None => true,
        }
    }
}
