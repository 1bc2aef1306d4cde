//! Calls on a few names in two directories must be linearizable, each change taking effect once.
//! A power loss of the MDS may undo the latest of them, back to the last `fsync` at most, and the
//! next `fsync` of a mount that lost one must fail.

use std::collections::BTreeMap;
use std::ops::Range;

use plait_proto::FsError;
use plait_proto::change::RenameMode;

use super::linearizable::{self, Event, Step};
use crate::history::{History, Mishap, MountId};
use crate::world::{NEVER, Tick};

pub(crate) const SLOTS_PER_DIR: usize = 3;
pub(crate) const SLOTS: usize = 2 * SLOTS_PER_DIR;

/// Stands for a file, which bears it as its owner. Never 0.
pub(crate) type Token = u32;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Naming {
    Create(usize, Token),
    Link(usize, Token),
    Unlink(usize),
    Rename(usize, usize, RenameMode),
    Lookup(usize),
    List(usize),
    Chgrp(usize, u32),
    Stat(usize),
    Fsync(usize),
}

#[derive(Clone, Debug)]
pub(crate) struct NameCall {
    pub user: usize,
    pub mount: MountId,
    pub span: Range<Tick>,
    pub what: Naming,
    /// A token, a group, a mask of the names listed, or 0. `None` if nobody knows.
    pub result: Option<Result<u32, FsError>>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct Tree {
    slots: [Token; SLOTS],
    groups: [u32; 2],
}

/// The masks have a bit for each mount and directory.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
struct State {
    now: Tree,
    durable: Tree,
    unsynced: u128,
    owed_an_error: u128,
}

impl State {
    fn synced(self) -> Self {
        Self { durable: self.now, unsynced: 0, ..self }
    }
}

impl Naming {
    fn dirs_changed(self) -> Vec<usize> {
        match self {
            Self::Create(slot, _) | Self::Link(slot, _) | Self::Unlink(slot) => {
                vec![slot / SLOTS_PER_DIR]
            }
            Self::Rename(from, to, _) => vec![from / SLOTS_PER_DIR, to / SLOTS_PER_DIR],
            Self::Chgrp(dir, _) => vec![dir],
            _ => Vec::new(),
        }
    }

    fn apply(self, Tree { slots, groups }: &mut Tree) -> Result<u32, FsError> {
        match self {
            Self::Create(slot, _) | Self::Link(slot, _) if slots[slot] != 0 => {
                return Err(FsError::Exists);
            }
            Self::Link(_, token) if !slots.contains(&token) => return Err(FsError::NotFound),
            Self::Create(slot, token) | Self::Link(slot, token) => slots[slot] = token,
            Self::Unlink(slot) | Self::Rename(slot, ..) | Self::Lookup(slot)
                if slots[slot] == 0 =>
            {
                return Err(FsError::NotFound);
            }
            Self::Unlink(slot) => slots[slot] = 0,
            Self::Rename(from, to, mode) => match (mode, slots[to]) {
                (RenameMode::NoReplace, 1..) => return Err(FsError::Exists),
                (RenameMode::Exchange, 0) => return Err(FsError::NotFound),
                (RenameMode::Exchange, _) => slots.swap(from, to),
                (_, token) if token == slots[from] => {}
                _ => slots[to] = std::mem::take(&mut slots[from]),
            },
            Self::Lookup(slot) => return Ok(slots[slot]),
            Self::List(dir) => {
                let taken = (0..SLOTS).filter(|s| s / SLOTS_PER_DIR == dir && slots[*s] != 0);
                return Ok(taken.map(|slot| 1 << slot).sum());
            }
            Self::Chgrp(dir, group) => groups[dir] = group,
            Self::Stat(dir) => return Ok(groups[dir]),
            Self::Fsync(_) => {}
        }
        Ok(0)
    }
}

#[derive(Debug)]
enum Happening {
    Call {
        mount: MountId,
        what: Naming,
        result: Option<Result<u32, FsError>>,
        /// A power loss is yet to come.
        exposed: bool,
        ended: bool,
    },
    PowerLoss,
}

impl Step for Happening {
    type State = State;

    fn after(&self, state: &State) -> Vec<State> {
        let Self::Call { mount, what, ref result, exposed, ended } = *self else {
            let owed_an_error = state.owed_an_error | state.unsynced;
            return vec![State { now: state.durable, unsynced: 0, owed_an_error, ..*state }];
        };
        let bit = |dir: usize| 1u128 << (2 * mount.0 + dir);
        let mut next = *state;
        let due = what.apply(&mut next.now);
        let mut states = Vec::from_iter(result.is_none().then_some(*state));
        match (what, result) {
            (Naming::Fsync(dir), Some(Ok(_))) => {
                states.extend((state.owed_an_error & bit(dir) == 0).then(|| state.synced()));
            }
            (Naming::Fsync(dir), _) => {
                states.push(State { owed_an_error: state.owed_an_error & !bit(dir), ..*state });
            }
            // Which of two reasons a link is refused for is not promised.
            (Naming::Link(_, token), Some(Err(FsError::NotFound))) => {
                states.extend((!state.now.slots.contains(&token)).then_some(*state));
            }
            (_, Some(result)) if *result != due => {}
            _ if next.now == state.now => states.push(next),
            _ => {
                states.push(next.synced());
                let dirs = what.dirs_changed().into_iter().filter(|_| result.is_some());
                next.unsynced |= dirs.map(bit).fold(0, |all, bit| all | bit);
                states.extend(exposed.then_some(next));
            }
        }
        // Leaving it out is as good, and spares the search a choice.
        states.retain(|next| ended || next != state);
        states
    }
}

pub(super) fn check(history: &History) -> Result<(), String> {
    let losses: Vec<_> = history.times(Mishap::MdsLoss).collect();
    // Caches hide a loss until the MDS is back, which it is once it has made a change.
    let shown = |loss: Tick| {
        let changes = history.names.iter().filter(|call| !call.what.dirs_changed().is_empty());
        let served = changes.filter(|call| call.span.start > loss && call.result.is_some());
        served.map(|call| call.span.end).min().unwrap_or(NEVER)
    };
    let loss = |&start: &Tick| Event { start, end: shown(start), step: Happening::PowerLoss };
    let mut users = BTreeMap::<_, Vec<_>>::new();
    for NameCall { user, mount, span, what, result } in history.names.iter().cloned() {
        let changes = !what.dirs_changed().is_empty();
        if result.is_none() && !changes && !matches!(what, Naming::Fsync(_)) {
            continue;
        }
        let exposed = losses.iter().any(|loss| shown(*loss) > span.start);
        let event = |end, result| Event {
            start: span.start,
            end,
            step: Happening::Call { mount, what, result, exposed, ended: end != NEVER },
        };
        let events = users.entry(user).or_default();
        // It may have been made and seen, then undone, and then been sent again.
        let resent = changes && span.end != NEVER;
        let undone = losses.iter().filter(|loss| resent && span.contains(loss));
        events.extend(undone.map(|loss| event(*loss, None)));
        events.push(event(span.end, result));
    }
    let mut threads: Vec<_> = users.into_values().collect();
    // The search tries the last threads first, and a call that never ended can always wait.
    threads.sort_by_key(|events| events.last().is_some_and(|event| event.end != NEVER));
    threads.push(losses.iter().map(loss).collect());
    linearizable::check(&threads, State::default())
}
