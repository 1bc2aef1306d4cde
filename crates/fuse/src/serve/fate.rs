//! Whether the process behind a request is on its way out, as far as `/proc` shows.
//!
//! Only `status` is read. `stat` waits for a process that closes its files inside `execve`.

/// Signals that end no process by default.
const HARMLESS: [i32; 8] = [
    libc::SIGCHLD,
    libc::SIGCONT,
    libc::SIGURG,
    libc::SIGWINCH,
    libc::SIGSTOP,
    libc::SIGTSTP,
    libc::SIGTTIN,
    libc::SIGTTOU,
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Fate {
    Alive,
    /// It has begun to exit. From then on the kernel drops every signal to it, SIGKILL too.
    Exiting,
    /// It has a signal that will end it as soon as its call returns.
    Killed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Thread {
    process: u32,
    fate: Fate,
}

fn bit(signal: i32) -> u64 {
    1 << (signal - 1)
}

impl Thread {
    fn read(path: &str) -> Option<Self> {
        Self::parse(&String::from_utf8_lossy(&std::fs::read(path).ok()?))
    }

    fn parse(status: &str) -> Option<Self> {
        let field = |key: &str| {
            status.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':')).map(str::trim)
        };
        let mask = |key| u64::from_str_radix(field(key)?, 16).ok();
        let (pending, ignored) = (mask("SigPnd")? | mask("ShdPnd")?, mask("SigIgn")?);
        let harmless = HARMLESS.into_iter().map(bit).sum::<u64>();
        let fatal = match field("TracerPid")? {
            "0" => !(harmless | ignored | mask("SigBlk")? | mask("SigCgt")?),
            // A debugger may hold any other signal back.
            _ => bit(libc::SIGKILL),
        };
        // Only the kernel's own threads can ignore SIGSTOP. They never have memory.
        let fate = match (ignored & bit(libc::SIGSTOP), pending & fatal, field("VmSize")) {
            (0, 1.., _) => Fate::Killed,
            (0, 0, None) => Fate::Exiting,
            _ => Fate::Alive,
        };
        Some(Self { process: field("Tgid")?.parse().ok()?, fate })
    }
}

/// The process that a thread belongs to, unless the thread has gone.
pub(crate) fn process_of(thread: u32) -> Option<u32> {
    Some(Thread::read(&format!("/proc/{thread}/status"))?.process)
}

/// A thread may end while its process still wants the I/O that it has submitted.
pub(super) fn of(thread: u32, process: u32) -> Fate {
    let own = Thread::read(&format!("/proc/{process}/task/{thread}/status"));
    if let Some(fate) = own.map(|own| own.fate).filter(|fate| *fate != Fate::Exiting) {
        return fate;
    }
    let threads = match std::fs::read_dir(format!("/proc/{process}/task")) {
        Ok(threads) => threads,
        Err(error) if error.kind() == std::io::ErrorKind::NotFound => return Fate::Exiting,
        Err(_) => return Fate::Alive,
    };
    let has_ended = |thread: std::fs::DirEntry| {
        let status = Thread::read(&format!("{}/status", thread.path().display()));
        status.map_or_else(|| !thread.path().exists(), |status| status.fate != Fate::Alive)
    };
    if threads.flatten().all(has_ended) { Fate::Exiting } else { Fate::Alive }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fate(changes: &[(&str, u64)], memory: &str) -> Fate {
        let masks = ["SigPnd", "ShdPnd", "SigBlk", "SigIgn", "SigCgt"].map(|key| {
            let mask = changes.iter().find(|(changed, _)| *changed == key).map_or(0, |it| it.1);
            format!("{key}:\t{mask:016x}\n")
        });
        let status = format!("Name:\tx\nTgid:\t7\nTracerPid:\t0\n{memory}{}", masks.concat());
        Thread::parse(&status).unwrap().fate
    }

    #[test]
    fn only_a_signal_that_will_end_the_process_counts() {
        let (memory, quit) = ("VmSize:\t 8 kB\n", bit(libc::SIGQUIT));
        assert_eq!(fate(&[("ShdPnd", quit)], memory), Fate::Killed);
        for excuse in ["SigBlk", "SigIgn", "SigCgt"] {
            assert_eq!(fate(&[("ShdPnd", quit), (excuse, quit)], memory), Fate::Alive);
        }
        assert_eq!(fate(&[("SigPnd", bit(libc::SIGTSTP))], memory), Fate::Alive);
    }

    #[test]
    fn a_kernel_thread_is_not_taken_for_one_that_exits() {
        assert_eq!(fate(&[], ""), Fate::Exiting);
        assert_eq!(fate(&[("SigIgn", u64::MAX)], ""), Fate::Alive);
    }
}
