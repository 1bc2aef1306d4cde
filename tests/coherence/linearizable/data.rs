//! Reads, writes, appends, truncates and sizes, within a few bytes of one file.

use std::fmt;
use std::fs::{File, OpenOptions};
use std::io::Write;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use fastrand::Rng;

use super::checker::{Event, Step};
use super::{CALLS_PER_THREAD, Clock, MOUNTS};

/// Calls start this near the base, so that they overlap.
const WINDOW: usize = 24;
/// More than all appends of a round can add.
const READ_BYTES: usize = 4096;

/// Offsets and sizes count from the round's base.
#[derive(Debug)]
pub(super) enum Call {
    Write(usize, Text),
    Append(Text),
    Truncate(usize),
    Read(usize, Text),
    Size(i64),
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Text(Vec<u8>);

impl fmt::Debug for Text {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\"", self.0.escape_ascii().to_string().replace("\\x00", "."))
    }
}

impl Step for Call {
    type State = Text;

    fn after(&self, state: &Text) -> Vec<Text> {
        let mut bytes = state.0.clone();
        match self {
            Self::Write(offset, Text(data)) => {
                bytes.resize(bytes.len().max(offset + data.len()), 0);
                bytes[*offset..][..data.len()].copy_from_slice(data);
            }
            Self::Append(Text(data)) => bytes.extend(data),
            Self::Truncate(size) => bytes.resize(*size, 0),
            Self::Read(offset, Text(data)) if bytes.get(*offset..).unwrap_or(&[]) == data => {}
            Self::Size(size) if bytes.len() as i64 == *size => {}
            Self::Read(..) | Self::Size(_) => return Vec::new(),
        }
        vec![Text(bytes)]
    }
}

/// While a truncate that it takes for an extension is under way, the kernel (7.3, at least) answers
/// `stat` with the size that it had, whatever we tell it. Drops the sizes that may be of that kind.
pub(super) fn excuse_kernel_races(history: &mut [Vec<Event<Call>>]) {
    let mut truncates = [const { Vec::new() }; MOUNTS];
    for (thread, events) in history.iter().enumerate() {
        let own = events.iter().filter(|event| matches!(event.step, Call::Truncate(_)));
        truncates[thread % MOUNTS].extend(own.map(|event| event.start..event.end));
    }
    for (thread, events) in history.iter_mut().enumerate() {
        events.retain(|event| {
            !matches!(event.step, Call::Size(_))
                || !truncates[thread % MOUNTS].iter().any(|span| event.overlaps(span))
        });
    }
}

/// How the threads of one round behave.
#[derive(Clone, Copy, Debug)]
pub(super) struct Round {
    /// The file is this long at the start.
    pub(super) base: u64,
    /// Descriptors that stay open keep the file Direct; without them leases move all the time.
    pub(super) close_percent: u8,
    pub(super) change_percent: u8,
}

impl Round {
    pub(super) fn act(self, path: PathBuf, mut rng: Rng, clock: &Clock) -> Vec<Event<Call>> {
        let (base, mut events) = (self.base, Vec::new());
        let mut files: [Option<File>; 3] = Default::default();
        for _ in 0..CALLS_PER_THREAD {
            let changes = rng.u8(..100) < self.change_percent;
            let (kind, offset) = (rng.u8(..10), rng.usize(..WINDOW));
            let appends = changes && kind < 3;
            let file =
                files[usize::from(changes) + usize::from(appends)].get_or_insert_with(|| {
                    OpenOptions::new()
                        .read(true)
                        .write(changes)
                        .append(appends)
                        .open(&path)
                        .unwrap()
                });
            let data = Text(vec![rng.alphanumeric() as u8; rng.usize(1..=8)]);
            let (at, mut buffer) = (base + offset as u64, vec![0; READ_BYTES]);
            events.push(clock.time(|| match (changes, kind) {
                (true, 0..3) => {
                    assert_eq!(file.write(&data.0).unwrap(), data.0.len());
                    Call::Append(data)
                }
                (true, 3..5) => {
                    file.set_len(at).unwrap();
                    Call::Truncate(offset)
                }
                (true, _) => {
                    assert_eq!(file.write_at(&data.0, at).unwrap(), data.0.len());
                    Call::Write(offset, data)
                }
                (false, 0..3) => Call::Size(file.metadata().unwrap().len() as i64 - base as i64),
                (false, _) => {
                    let length = file.read_at(&mut buffer, base + offset as u64 / 2).unwrap();
                    Call::Read(offset / 2, Text(buffer[..length].into()))
                }
            }));
            if rng.u8(..100) < self.close_percent {
                files = Default::default();
            }
        }
        events
    }
}
