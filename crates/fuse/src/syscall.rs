//! The system call behind a request, for what the request itself does not say.

use std::io::{self, ErrorKind};
use std::time::{Duration, Instant};

use plait_proto::lock::Scope;

use crate::caller::Caller;

/// The kernel shows a thread's call only while it sleeps, and it may be preempted on its way there.
const LONGEST_WAIT_FOR_SLEEP: Duration = Duration::from_secs(10);
/// A thread that runs for this many clock ticks has made an asynchronous call, and may never sleep.
const TICKS_OF_OTHER_WORK: u64 = 3;
/// Reading about a process can take a lock that it holds until we have answered it.
pub(crate) const LOCKED_READ_TIMEOUT: Duration = Duration::from_secs(1);
const SHORTEST_POLL: Duration = Duration::from_micros(20);
const RUNNING: &str = "running\n";
/// From Linux 6.9.
const RWF_NOAPPEND: u64 = 0x20;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Syscall {
    number: libc::c_long,
    arguments: [u64; 6],
}

/// The arguments of a rename. The paths are addresses in the process.
pub(crate) struct RenameCall {
    pub from_dir: i32,
    pub from: u64,
    pub to: u64,
    pub flags: u32,
}

/// What a thread is seen to do.
enum Activity {
    Asleep(Syscall),
    /// It is ready to run, and gets no time.
    Starved,
    /// It runs, has ended, or may not be looked at.
    Unknown,
}

fn try_line(thread: u32) -> io::Result<String> {
    std::fs::read_to_string(format!("/proc/{thread}/syscall"))
}

fn line(thread: u32) -> String {
    try_line(thread).unwrap_or_default()
}

/// A thread's user and system time.
fn ticks(thread: u32) -> Option<u64> {
    let stat = std::fs::read(format!("/proc/{thread}/task/{thread}/stat")).ok()?;
    let after_name = stat.rsplit(|byte| *byte == b')').next()?;
    let fields = std::str::from_utf8(after_name).ok()?.split_whitespace();
    fields.skip(11).take(2).map(|ticks| ticks.parse::<u64>().ok()).sum()
}

impl Activity {
    fn call(self) -> Option<Syscall> {
        match self {
            Self::Asleep(call) => Some(call),
            Self::Starved | Self::Unknown => None,
        }
    }

    /// Blocks until the thread sleeps, or has been seen to run.
    fn of(thread: u32) -> Self {
        let (began, mut first_ticks) = (Instant::now(), None);
        while began.elapsed() < LONGEST_WAIT_FOR_SLEEP {
            let line = line(thread);
            if line != RUNNING {
                return Syscall::parse(&line).map_or(Self::Unknown, Self::Asleep);
            }
            if began.elapsed() > 10 * SHORTEST_POLL {
                let Some(ticks) = ticks(thread) else { return Self::Unknown };
                if ticks >= *first_ticks.get_or_insert(ticks) + TICKS_OF_OTHER_WORK {
                    return Self::Unknown;
                }
            }
            std::thread::sleep(SHORTEST_POLL.max(began.elapsed() / 8));
        }
        Self::Starved
    }
}

/// Whether a thread that was answered long ago may still not have taken the reply in: it gets no
/// time, or it is in a listing, which copies each name to memory that can be slow to come.
pub(crate) async fn is_behind(thread: u32) -> bool {
    match tokio::task::spawn_blocking(move || Activity::of(thread)).await {
        Ok(Activity::Asleep(call)) => call.number == libc::SYS_getdents64,
        Ok(Activity::Starved) => true,
        Ok(Activity::Unknown) | Err(_) => false,
    }
}

/// What to make of a thread that is running, whose call the kernel does not show.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum IfRunning {
    Suspect,
    Watch,
}

/// Whether a thread may be in a call that writes.
pub(crate) async fn may_be_writing(thread: u32, if_running: IfRunning) -> bool {
    let calls = [
        libc::SYS_write,
        libc::SYS_writev,
        libc::SYS_pwrite64,
        libc::SYS_pwritev,
        libc::SYS_pwritev2,
        libc::SYS_io_submit,
        libc::SYS_io_uring_enter,
        libc::SYS_sendfile,
        libc::SYS_splice,
        libc::SYS_copy_file_range,
        libc::SYS_fallocate,
    ];
    let call = match try_line(thread) {
        // The thread has ended, unless it is in another pid namespace.
        Err(error) if error.kind() == ErrorKind::NotFound => return thread == 0,
        Err(_) => return true,
        Ok(line) if line != RUNNING => Syscall::parse(&line),
        Ok(_) if if_running == IfRunning::Suspect => return true,
        Ok(_) => Syscall::of_thread(thread).await,
    };
    call.is_some_and(|call| calls.contains(&call.number))
}

impl Syscall {
    /// From a line of `/proc/TID/syscall`: the number of the call, and then its arguments in hex.
    fn parse(line: &str) -> Option<Self> {
        let mut words = line.split(' ');
        let (number, mut arguments) = (words.next()?.parse().ok()?, [0; 6]);
        for argument in &mut arguments {
            *argument = u64::from_str_radix(words.next()?.strip_prefix("0x")?, 16).ok()?;
        }
        Some(Self { number, arguments })
    }

    /// As [`of`](Self::of), for a request that must keep its order. It blocks for a moment.
    pub(crate) fn of_now(caller: Caller) -> Option<Self> {
        Activity::of(caller.pid).call()
    }

    /// `None` if the daemon may not look, as at a process in another pid namespace.
    pub(crate) async fn of(caller: Caller) -> Option<Self> {
        Self::of_thread(caller.pid).await
    }

    /// As [`of`](Self::of), for a lookup. Before Linux 5.7, an `execve` keeps its own call from being
    /// read while it looks for the program.
    pub(crate) async fn of_lookup(caller: Caller) -> Option<Self> {
        let first = tokio::task::spawn_blocking(move || line(caller.pid));
        match tokio::time::timeout(LOCKED_READ_TIMEOUT, first).await.ok()?.ok()?.as_str() {
            RUNNING => Self::once_asleep(caller.pid).await,
            line => Self::parse(line),
        }
    }

    async fn once_asleep(thread: u32) -> Option<Self> {
        tokio::task::spawn_blocking(move || Activity::of(thread)).await.ok()?.call()
    }

    async fn of_thread(thread: u32) -> Option<Self> {
        match line(thread).as_str() {
            RUNNING => Self::once_asleep(thread).await,
            line => Self::parse(line),
        }
    }

    /// The descriptor of an `ioctl`.
    pub(crate) fn descriptor(&self) -> i32 {
        self.arguments[0] as i32
    }

    /// Whose lock an `fcntl` takes. A 32-bit program has other numbers for the call and for POSIX
    /// locks, but not for OFD locks.
    pub(crate) fn lock_scope(&self) -> Scope {
        match self.arguments[1] as i32 {
            libc::F_OFD_SETLK | libc::F_OFD_SETLKW => Scope::OpenFile,
            _ => Scope::Process,
        }
    }

    pub(crate) fn is_ftruncate(&self) -> bool {
        self.number == libc::SYS_ftruncate
    }

    /// Whether it is an `access` that goes by the real user, as all do without `AT_EACCESS`.
    pub(crate) fn is_access(&self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if self.number == libc::SYS_access {
            return true;
        }
        self.number == libc::SYS_faccessat
            || self.number == libc::SYS_faccessat2
                && self.arguments[3] as i32 & libc::AT_EACCESS == 0
    }

    pub(crate) fn is_chown(&self) -> bool {
        #[cfg(target_arch = "x86_64")]
        if [libc::SYS_chown, libc::SYS_lchown].contains(&self.number) {
            return true;
        }
        [libc::SYS_fchown, libc::SYS_fchownat].contains(&self.number)
    }

    pub(crate) fn rename(&self) -> Option<RenameCall> {
        let [first, second, _, fourth, fifth, _] = self.arguments;
        let at = |flags| RenameCall { from_dir: first as i32, from: second, to: fourth, flags };
        match self.number {
            libc::SYS_renameat2 => Some(at(fifth as u32)),
            #[cfg(any(target_arch = "x86_64", target_arch = "aarch64"))]
            libc::SYS_renameat => Some(at(0)),
            #[cfg(target_arch = "x86_64")]
            libc::SYS_rename => {
                Some(RenameCall { from_dir: libc::AT_FDCWD, from: first, to: second, flags: 0 })
            }
            _ => None,
        }
    }

    /// What the flags of a `pwritev2` say about appending, if anything.
    pub(crate) fn appends(&self) -> Option<bool> {
        let flags = (self.number == libc::SYS_pwritev2).then_some(self.arguments[5])?;
        let appends = flags & libc::RWF_APPEND as u64 != 0;
        (appends || flags & RWF_NOAPPEND != 0).then_some(appends)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_flags_of_a_write_are_its_last_argument() {
        let appends = |number, flags| {
            Syscall::parse(&format!("{number} 0x3 0x7f00 0x1 0x10 0x0 {flags:#x} 0x7ffc 0x7f11\n"))?
                .appends()
        };
        assert_eq!(appends(libc::SYS_pwritev2, 0x12), Some(true));
        assert_eq!(appends(libc::SYS_pwritev2, 0x20), Some(false));
        assert_eq!([appends(libc::SYS_pwritev2, 0x2), appends(libc::SYS_write, 0x10)], [None; 2]);
        assert_eq!(Syscall::parse("-1 0x7ffc 0x7f11\n"), None);
    }
}
