//! Completes the kernel's request for a lock: whether it is an OFD lock, and which bytes it means.

use plait_client::File;
use plait_proto::lock::{Family, Lock};
use plait_proto::{FsResult, MAX_FILE_BYTES};

use crate::Fs;
use crate::caller::Caller;
use crate::syscall::Syscall;

impl Fs {
    /// The kernel counts `SEEK_END` from its own size of the file, and does not ask for it first.
    async fn at_real_offsets(&self, lock: Lock) -> FsResult<Lock> {
        let first = self.sizes.real_offset(lock.ino, lock.first).await?;
        let last = match lock.last {
            MAX_FILE_BYTES.. => lock.last,
            last => first.saturating_add(last.saturating_sub(lock.first)),
        };
        Ok(Lock { first, last, ..lock })
    }

    pub(crate) async fn test_lock(&self, lock: Lock) -> FsResult<Option<Lock>> {
        self.client.test_lock(self.at_real_offsets(lock).await?).await
    }

    /// Looks at the caller only for its first `fcntl` lock through each open file.
    pub(crate) async fn set_lock(
        &self,
        caller: Caller,
        file: &File,
        lock: Lock,
        interrupt: Option<impl Future<Output = ()>>,
    ) -> FsResult<()> {
        let mut lock = self.at_real_offsets(lock).await?;
        if lock.family == Family::Fcntl && lock.mode.is_some() {
            lock.scope = match self.client.lock_scope(file, &lock) {
                Some(scope) => scope,
                None => Syscall::of_now(caller).map(|call| call.lock_scope()).unwrap_or_default(),
            };
        }
        let is_taken = lock.mode.is_some();
        self.client.set_lock(file, lock, caller.uid, interrupt).await?;
        if is_taken {
            self.sizes.synchronized(file.ino()).await;
        }
        Ok(())
    }
}
