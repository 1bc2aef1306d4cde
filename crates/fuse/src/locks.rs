//! Tells an OFD lock from a POSIX one, which the kernel's request does not.

use std::time::{Duration, Instant};

use plait_client::File;
use plait_proto::FsResult;
use plait_proto::lock::{Family, Lock, Scope};

use crate::Fs;
use crate::caller::Caller;

/// The kernel shows a thread's call only while it sleeps, and it may be preempted on its way there.
const LONGEST_WAIT_FOR_SLEEP: Duration = Duration::from_millis(100);
const SLEEP_POLL: Duration = Duration::from_micros(20);

/// From a line of `/proc/TID/syscall`: the number of the call, and then its arguments in hex.
fn scope_of_call(call: &str) -> Option<Scope> {
    let command = call.split(' ').nth(2)?.strip_prefix("0x")?;
    // A 32-bit program has other numbers for the call and for POSIX locks, but not for OFD locks.
    Some(match u64::from_str_radix(command, 16).ok()? as i32 {
        libc::F_OFD_SETLK | libc::F_OFD_SETLKW => Scope::OpenFile,
        _ => Scope::Process,
    })
}

fn scope_of(caller: Caller) -> Scope {
    let (path, began) = (format!("/proc/{}/syscall", caller.pid), Instant::now());
    loop {
        let call = std::fs::read_to_string(&path).unwrap_or_default();
        if !call.starts_with("running") || began.elapsed() > LONGEST_WAIT_FOR_SLEEP {
            return scope_of_call(&call).unwrap_or_default();
        }
        std::thread::sleep(SLEEP_POLL);
    }
}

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
            lock.scope = self.client.lock_scope(file, &lock).unwrap_or_else(|| scope_of(caller));
        }
        self.client.set_lock(file, lock, caller.uid, interrupt).await
    }
}
