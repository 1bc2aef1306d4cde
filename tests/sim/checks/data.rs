//! What reads and `stat` may give.
//!
//! Each cell of a file is two registers: its content, and whether it lies below the end. A call
//! may see a change unless another, which began after that one had ended, was certain to be in
//! force when the call began. A change is in force for as long as the promises of `close` and
//! `fsync` cover it; one that they do not cover may be seen, but need not be.

use std::collections::HashMap;
use std::ops::Range;

use crate::history::{Cell, Data, DataCall, FileHistory, History, Mishap};
use crate::world::{NEVER, Tick};

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fact {
    Holds(u64, Cell),
    Exists(u64, bool),
}

struct Change<'a> {
    call: &'a DataCall,
    /// It takes effect, if at all, before this.
    end: Tick,
    /// No call that ends before this may find it undone.
    kept_until: Tick,
    /// An object server that had applied it may have lost its record of that, and been sent it again.
    may_repeat: bool,
}

impl Change<'_> {
    /// `None` if it leaves the register of `fact` alone, and otherwise whether it makes it so.
    fn makes(&self, fact: Fact) -> Option<bool> {
        let id = self.call.span.start;
        match (&self.call.what, fact) {
            (Data::Write { at: None, .. }, Fact::Holds(_, found)) => {
                Some(found.is_some_and(|(write, _)| write == id))
            }
            (Data::Write { at: None, .. }, Fact::Exists(_, exists)) => Some(exists),
            (&Data::Write { at: Some(at), cells, .. }, Fact::Holds(cell, found)) => {
                (at..at + cells).contains(&cell).then(|| found == Some((id, cell - at)))
            }
            (&Data::Write { at: Some(at), cells, .. }, Fact::Exists(cell, exists)) => {
                (cell < at + cells).then_some(exists)
            }
            (&Data::Truncate(size), Fact::Holds(cell, found)) => {
                (cell >= size).then_some(found.is_none())
            }
            (&Data::Truncate(size), Fact::Exists(cell, exists)) => Some(exists == (cell < size)),
            (Data::Punch(hole), Fact::Holds(cell, found)) => {
                hole.contains(&cell).then_some(found.is_none())
            }
            _ => None,
        }
    }
}

/// What a call that succeeded has found out.
fn facts(call: &DataCall) -> Vec<Fact> {
    let below = |size: u64| size.checked_sub(1).map(|last| Fact::Exists(last, true));
    let exactly = |size| below(size).into_iter().chain([Fact::Exists(size, false)]).collect();
    match call.what {
        _ if !call.succeeded => Vec::new(),
        Data::Stat(size) | Data::Write { at: Some(size), append: true, .. } => exactly(size),
        Data::Read { at, asked, ref found } => {
            let end = at + found.len() as u64;
            let cells = (at..).zip(found).map(|(cell, found)| Fact::Holds(cell, *found));
            let short = (end < at + asked).then_some(Fact::Exists(end, false));
            cells.chain(below(end).filter(|_| end > at)).chain(short).collect()
        }
        _ => Vec::new(),
    }
}

fn kept_until(history: &History, file: &FileHistory, change: &DataCall) -> Tick {
    let later = file.calls.iter().filter(|c| c.succeeded && c.span.start > change.span.end);
    let own = || later.clone().filter(|call| call.fd == change.fd);
    // While its mount and the servers lose nothing, a write stays even if its program is killed.
    let mount = history.descriptors[change.fd.0].mount;
    let mishaps = [Mishap::Died(mount), Mishap::Evicted(mount), Mishap::FailedWrite];
    let is_safe = history.loss_after(0).is_none() && !mishaps.into_iter().any(|it| history.has(it));
    let landed = is_safe
        || matches!(change.what, Data::Write { uncached: true, .. })
        || own().any(|call| matches!(call.what, Data::Close | Data::Fsync));
    if !change.succeeded || !landed {
        return 0;
    }
    let loss = history.loss_after(change.span.start).unwrap_or(NEVER);
    let end = match change.what {
        Data::Write { at: Some(at), cells, .. } => at + cells,
        _ => u64::MAX,
    };
    let cuts = file.calls.iter().filter(|call| {
        matches!(call.what, Data::Truncate(size) if size < end) && call.span.end > change.span.end
    });
    let cut = cuts.map(|call| call.span.start).min().unwrap_or(NEVER);
    // Its own descriptor would have been told of a loss, unless what was lost has been cut off.
    let covers =
        |fsync: &DataCall| fsync.span.end < loss || (fsync.fd == change.fd && fsync.span.end < cut);
    if later.filter(|call| matches!(call.what, Data::Fsync)).any(covers) { NEVER } else { loss }
}

/// When someone else next got the lock that `call` was made under.
fn lock_passed_on(history: &History, file: &FileHistory, call: &DataCall) -> Tick {
    let locked = |call: &DataCall| history.descriptors[call.fd.0].locked;
    let Some(own) = locked(call) else { return NEVER };
    file.calls.iter().filter_map(locked).filter(|other| *other > own).min().unwrap_or(NEVER)
}

struct Judge<'a> {
    changes: Vec<Change<'a>>,
    /// When a cell of a write was first seen, which shows that it had taken effect.
    seen: HashMap<(Tick, u64), Tick>,
}

impl Judge<'_> {
    fn end(&self, change: &Change, fact: Fact) -> Tick {
        let seen = match fact {
            Fact::Holds(cell, _) => self.seen.get(&(change.call.span.start, cell)),
            Fact::Exists(..) => None,
        };
        seen.filter(|_| !change.may_repeat).map_or(change.end, |seen| change.end.min(*seen))
    }

    fn allows(&self, span: &Range<Tick>, fact: Fact) -> Result<(), String> {
        let earlier = self.changes.iter().filter(|change| change.call.span.start < span.end);
        let bearing: Vec<_> = (earlier.filter(|change| change.call.span != *span))
            .filter_map(|change| Some((change, change.makes(fact)?, self.end(change, fact))))
            .collect();
        let in_force =
            bearing.iter().filter(|(c, _, end)| *end < span.start && span.end < c.kept_until);
        let latest = in_force.map(|(change, ..)| change.call).max_by_key(|call| call.span.start);
        let Some(latest) = latest else {
            let at_first = matches!(fact, Fact::Holds(_, None) | Fact::Exists(_, false));
            let made = at_first || bearing.iter().any(|(_, makes, _)| *makes);
            return if made { Ok(()) } else { Err("which nobody brought about".into()) };
        };
        match bearing.iter().any(|(_, makes, end)| *makes && *end > latest.span.start) {
            true => Ok(()),
            false => Err(format!("after {latest:?}")),
        }
    }
}

pub(super) fn check(history: &History, file: &FileHistory) -> Result<(), String> {
    let mut judge = Judge { changes: Vec::new(), seen: HashMap::new() };
    for call in &file.calls {
        let passed_on = lock_passed_on(history, file, call);
        let needs_lock = matches!(call.what, Data::Write { .. } | Data::Read { .. });
        if call.succeeded && needs_lock && call.span.start > passed_on {
            return Err(format!("{call:?} succeeded, though its lock was lost at {passed_on}"));
        }
        if matches!(call.what, Data::Write { .. } | Data::Truncate(_) | Data::Punch(_)) {
            let mut forgetful =
                history.times(Mishap::OssLoss).chain(history.times(Mishap::MdsLoss));
            judge.changes.push(Change {
                call,
                end: call.span.end.min(passed_on.max(call.span.start + 1)),
                kept_until: kept_until(history, file, call),
                may_repeat: forgetful.any(|tick| call.span.contains(&tick)),
            });
        }
        for fact in facts(call) {
            if let Fact::Holds(cell, Some((write, _))) = fact {
                let first = judge.seen.entry((write, cell)).or_insert(NEVER);
                *first = call.span.end.min(*first);
            }
        }
    }
    for call in &file.calls {
        for fact in facts(call) {
            let (span, fd) = (&call.span, call.fd);
            let complain = |why| format!("the call {span:?} on {fd:?} found {fact:?}, {why}");
            judge.allows(span, fact).map_err(complain)?;
        }
    }
    check_appends(&judge.changes)
}

/// Two appends that overlap in time could otherwise both claim one place.
fn check_appends(changes: &[Change]) -> Result<(), String> {
    let place = |change: &Change| match change.call.what {
        Data::Write { at: Some(at), cells, append: true, .. } => Some(at..at + cells),
        _ => None,
    };
    let appends: Vec<_> = changes.iter().filter_map(|c| Some((c, place(c)?))).collect();
    for (n, (one, here)) in appends.iter().enumerate() {
        for (other, there) in &appends[..n] {
            let both_kept = one.kept_until.min(other.kept_until) > one.end.max(other.end);
            if both_kept && here.start < there.end && there.start < here.end {
                return Err(format!("{:?} landed on {:?}", one.call, other.call));
            }
        }
    }
    Ok(())
}
