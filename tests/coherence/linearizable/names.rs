//! Renames, unlinks and reads of a few names. Each file holds a number of its own.

use std::fs;
use std::io::{self, ErrorKind};
use std::path::Path;

use fastrand::Rng;
use rustix::fs::{CWD, RenameFlags, renameat_with};

use super::checker::{Event, Step};
use super::{CALLS_PER_THREAD, Clock};

/// In two directories; the round's own holds only those and private files.
pub(super) const NAMES: [&str; 3] = ["left/x", "left/y", "right/z"];

#[derive(Clone, Copy, Debug)]
pub(super) enum Source {
    Name(usize),
    /// A private file with this number.
    New(usize),
}

#[derive(Debug)]
pub(super) enum Call {
    Read(usize, Option<usize>),
    Unlink { name: usize, found: bool },
    Rename { from: Source, to: usize, flags: RenameFlags, error: Option<ErrorKind> },
}

impl Step for Call {
    type State = [Option<usize>; NAMES.len()];

    fn after(&self, state: &Self::State) -> Vec<Self::State> {
        let mut next = *state;
        let possible = match *self {
            Self::Read(name, number) => state[name] == number,
            Self::Unlink { name, found } => next[name].take().is_some() == found,
            Self::Rename { from, to, flags, error } => {
                let (exchange, old) = (flags == RenameFlags::EXCHANGE, state[to]);
                let moved = match from {
                    Source::Name(from) => {
                        std::mem::replace(&mut next[from], old.filter(|_| exchange))
                    }
                    Source::New(number) => Some(number),
                };
                next[to] = moved;
                let missing = moved.is_none() || (exchange && old.is_none());
                let taken = flags == RenameFlags::NOREPLACE && old.is_some();
                let refused = match error {
                    Some(ErrorKind::NotFound) => missing,
                    Some(ErrorKind::StaleNetworkFileHandle) => true,
                    Some(_) => taken,
                    None => false,
                };
                let done = error.is_none() && !missing && !taken;
                return refused.then_some(*state).into_iter().chain(done.then_some(next)).collect();
            }
        };
        Vec::from_iter(possible.then_some(next))
    }
}

fn found<T>(result: io::Result<T>) -> Option<T> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => None,
        other => Some(other.unwrap()),
    }
}

pub(super) fn act(dir: &Path, thread: usize, mut rng: Rng, clock: &Clock) -> Vec<Event<Call>> {
    let private = dir.join(format!("private-{thread}"));
    let call = |n: usize| {
        let (name, kind) = (rng.usize(..NAMES.len()), rng.u8(..20));
        let path = dir.join(NAMES[name]);
        let (from, source) = match kind {
            0..9 => {
                let read = || found(fs::read_to_string(path)).map(|text| text.parse().unwrap());
                return clock.time(|| Call::Read(name, read()));
            }
            9 => {
                let unlink = || found(fs::remove_file(path)).is_some();
                return clock.time(|| Call::Unlink { name, found: unlink() });
            }
            10..15 => {
                // An exchange may have left a file here that another thread is about to read.
                found(fs::remove_file(&private));
                let number = thread * CALLS_PER_THREAD + n;
                fs::write(&private, number.to_string()).unwrap();
                (Source::New(number), private.clone())
            }
            _ => {
                let from = (name + rng.usize(1..NAMES.len())) % NAMES.len();
                (Source::Name(from), dir.join(NAMES[from]))
            }
        };
        let modes = [RenameFlags::empty(), RenameFlags::NOREPLACE, RenameFlags::EXCHANGE];
        let flags = modes[rng.usize(..5).saturating_sub(2)];
        clock.time(|| {
            let result = renameat_with(CWD, &source, CWD, &path, flags).map_err(io::Error::from);
            let error = result.as_ref().err().map(io::Error::kind);
            let usual = match error {
                None | Some(ErrorKind::NotFound | ErrorKind::AlreadyExists) => true,
                // The kernel starts an exchange over only once if another node overtakes it.
                Some(ErrorKind::StaleNetworkFileHandle) => flags == RenameFlags::EXCHANGE,
                Some(_) => false,
            };
            assert!(usual, "rename of {source:?} to {path:?} with {flags:?}: {result:?}");
            Call::Rename { from, to: name, flags, error }
        })
    };
    (0..CALLS_PER_THREAD).map(call).collect()
}
