//! Tells an OFD lock from a POSIX one, which the kernel's request does not.

use plait_client::File;
use plait_proto::FsResult;
use plait_proto::lock::{Family, Lock};

use crate::Fs;
use crate::caller::Caller;
use crate::syscall::Syscall;

impl Fs {
    /// Looks at the caller only for its first `fcntl` lock through each open file.
    pub(crate) async fn set_lock(
        &self,
        caller: Caller,
        file: &File,
        mut lock: Lock,
        interrupt: Option<impl Future<Output = ()>>,
    ) -> FsResult<()> {
        if lock.family == Family::Fcntl && lock.mode.is_some() {
            lock.scope = match self.client.lock_scope(file, &lock) {
                Some(scope) => scope,
                None => Syscall::of_now(caller).map(|call| call.lock_scope()).unwrap_or_default(),
            };
        }
        self.client.set_lock(file, lock, caller.uid, interrupt).await
    }
}
