//! Makes sure that the kernel has taken a file's new mode or owner.
//!
//! Each write, raise of the size and notice overtakes the replies that are on their way. The kernel
//! drops those and judges the caller by the mode that it had, beside a steady writer for ever. So
//! the first request after a change waits until a [probe](super::probe) has seen that change.

use plait_proto::Ino;
use tokio::time::timeout;

use super::probe::Look;
use super::{LOWERING_TIMEOUT, Route, Sizes};

impl Sizes {
    /// The caller must have no hold, since this may wait for a write.
    pub(super) async fn give_identity(&self, ino: Ino) {
        let give = async {
            self.await_overriding(ino).await;
            if self.try_to_give_identity(ino).await {
                return;
            }
            // The tries do not wait for the lock, which the caller itself may have.
            tokio::select! {
                () = self.keep_writers_out(ino) => {}
                () = async { while !self.try_to_give_identity(ino).await {} } => {}
            }
        };
        // No signal ends a wait for the inode's lock, so it must not be held through an outage.
        drop(timeout(LOWERING_TIMEOUT, give).await);
    }

    /// Holds the inode's lock for as long as it is polled. Ends if the file cannot be reached.
    async fn keep_writers_out(&self, ino: Ino) {
        if let Some(_lock) = self.probes.lock(ino).await {
            let _harmless = self.harmless_lock(ino);
            self.inode_locked(ino);
            std::future::pending::<()>().await;
        }
    }

    /// False if another try is needed, and could succeed.
    async fn try_to_give_identity(&self, ino: Ino) -> bool {
        // The turn keeps announcements from overtaking the probe.
        let _turn = self.turn(ino).await;
        let overriding = || self.with(ino, |file| Some(file.overriding)).unwrap_or_default();
        let before = overriding();
        match self.probes.look(ino, Route::IdentityProbe).await {
            // A reply that nothing overtakes could still bring the old mode back.
            Look::Saw(..) if before.is_on_its_way() || overriding() != before => false,
            Look::Saw(_, seen) => self.kernel.residents.confirm(ino, |told| seen.grants(told)),
            Look::Taken(..) | Look::Unreachable => true,
        }
    }
}
