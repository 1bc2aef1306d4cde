//! Who holds which lease, who waits, and who must be recalled. No I/O and no clock.
//!
//! A request that cannot run yet joins the queue of every inode that it needs. All queues are in
//! order of arrival, so requests for several inodes cannot wait for each other in a circle.

mod budget;
mod claim;
mod watchers;

use std::sync::Arc;
use std::time::Duration;

use plait_host::Instant;
use plait_proto::{FsError, FsResult, Holding, Ino, Lease, SessionId, Stamp, Use};
use rustc_hash::FxHashMap;

pub(crate) use self::budget::Budget;
pub(crate) use self::claim::{Claim, LeasesOf, Ticket};

/// A lease that someone had to wait for lasts this long at least, so that two nodes appending to
/// one file spend their time writing, not handing the lease over.
const QUANTUM: Duration = Duration::from_millis(2);
/// Bounds the recalls that one change to a popular inode can cost.
const MAX_OFFERED_HOLDERS: u32 = 4096;
/// An inode whose changes need recalls this many times running, each within `STRIKE_WINDOW` of the
/// last, is contended: for `COOL_DOWN` a lease on it would cost more than it saves.
const STRIKES: u32 = 8;
const STRIKE_WINDOW: Duration = Duration::from_millis(10);
const COOL_DOWN: Duration = Duration::from_millis(50);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// No other session has a lease. The changer learns of the change from its reply.
    Change,
    /// As `Change`, and nobody at all writes the objects unannounced.
    Stillness,
    /// Room for this lease.
    Grant(Lease),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Recall(SessionId, Ino, Stamp),
    /// The request may be able to run now.
    Wake(Ticket),
}

/// The request must wait until it is woken, or until the time given.
#[derive(Debug, PartialEq, Eq)]
pub(crate) struct Blocked(pub Option<Instant>);

#[derive(Clone, Copy)]
struct Holder {
    session: SessionId,
    stamp: Stamp,
    lease: Option<Lease>,
    open: Use,
    recalled: bool,
    /// It is told of the sizes that other sessions give the file.
    watching: bool,
}

#[derive(Default)]
struct Slot {
    /// Sorted by session. Each has a lease, or the file open, or both.
    holders: Vec<Holder>,
    queue: Vec<Ticket>,
    /// The kind that all `leased` holders have.
    kind: Option<Lease>,
    leased: u32,
    openers: u32,
    writers: u32,
    runners: u32,
    safe_until: Option<Instant>,
    /// A holder of a Direct lease may believe that nobody watches the file's size.
    silent_writers: bool,
    /// The write of a dead process is still on its way, so all Direct leases are being recalled.
    draining: bool,
}

impl Slot {
    fn find(&self, session: SessionId) -> Result<usize, usize> {
        self.holders.binary_search_by_key(&session, |holder| holder.session)
    }

    fn holder(&self, session: SessionId) -> Option<Holder> {
        self.find(session).ok().map(|at| self.holders[at])
    }

    fn tally(&mut self, holder: &Holder, sign: i32) {
        let count = |total: &mut u32, counts: bool| {
            *total = total.wrapping_add_signed(sign * i32::from(counts));
        };
        count(&mut self.leased, holder.lease.is_some());
        count(&mut self.openers, holder.open != Use::Closed);
        count(&mut self.writers, holder.open == Use::Writing);
        count(&mut self.runners, holder.open == Use::Running);
    }
}

struct Contention {
    strikes: u32,
    /// When the last strike fell, or when the cool-down that it began ends.
    last: Instant,
}

/// Those of one shard.
pub(crate) struct Leases {
    slots: FxHashMap<Ino, Slot>,
    contended: FxHashMap<Ino, Contention>,
    budget: Arc<Budget>,
    actions: Vec<Action>,
}

impl Leases {
    pub(crate) fn new(budget: Arc<Budget>) -> Self {
        let (slots, contended, actions) = Default::default();
        Self { slots, contended, budget, actions }
    }

    pub(crate) fn take_actions(&mut self) -> Vec<Action> {
        std::mem::take(&mut self.actions)
    }

    /// The kind of the leases that are out on `ino`.
    pub(crate) fn kind(&self, ino: Ino) -> Option<Lease> {
        self.slots.get(&ino)?.kind
    }

    pub(crate) fn lease_of(&self, session: SessionId, ino: Ino) -> Option<Lease> {
        self.slots.get(&ino)?.holder(session)?.lease
    }

    /// The sessions that have a lease on it, or have it open.
    pub(crate) fn holders(&self, ino: Ino) -> impl Iterator<Item = SessionId> {
        self.slots.get(&ino).into_iter().flat_map(|slot| &slot.holders).map(|own| own.session)
    }

    pub(crate) fn lessees(&self, ino: Ino) -> impl Iterator<Item = SessionId> {
        let holders = self.slots.get(&ino).into_iter().flat_map(|slot| &slot.holders);
        holders.filter(|holder| holder.lease.is_some()).map(|holder| holder.session)
    }

    /// Whether anyone has it open, may open it without asking, or waits for it.
    pub(crate) fn in_use(&self, ino: Ino) -> bool {
        self.slots.contains_key(&ino)
    }

    /// As far as clients have said. One with a lease opens it without saying.
    pub(crate) fn is_open(&self, ino: Ino) -> bool {
        self.slots.get(&ino).is_some_and(|slot| slot.openers > 0)
    }

    /// Whether a request for it may have to wait for object servers.
    pub(crate) fn may_be_slow(&self, ino: Ino) -> bool {
        self.slots
            .get(&ino)
            .is_some_and(|slot| slot.kind.is_some_and(Lease::writes) || !slot.queue.is_empty())
    }

    /// The lease that suits a request, by what is known of opens so far. Recalls reveal more.
    pub(crate) fn choose(&self, session: SessionId, ino: Ino, write: bool, open: Use) -> Lease {
        let shared = self.slots.get(&ino).is_some_and(|slot| {
            let own = slot.holder(session).map_or(Use::Closed, |holder| holder.open);
            let other_openers = slot.openers > u32::from(own != Use::Closed);
            self.has_other_writers(session, ino)
                || (other_openers && (write || open == Use::Writing))
        });
        match (shared, write) {
            (true, _) => Lease::Direct,
            (false, true) => Lease::Exclusive,
            (false, false) => Lease::Read,
        }
    }

    /// Whether a session other than this one has it open for `usage`, of which `all` is the count.
    fn has_other(&self, session: SessionId, ino: Ino, usage: Use, all: fn(&Slot) -> u32) -> bool {
        self.slots.get(&ino).is_some_and(|slot| {
            all(slot) > u32::from(slot.holder(session).is_some_and(|own| own.open == usage))
        })
    }

    pub(crate) fn has_other_writers(&self, session: SessionId, ino: Ino) -> bool {
        self.has_other(session, ino, Use::Writing, |slot| slot.writers)
    }

    /// Keeps a file from running on one client while another has it open for writing. The leases
    /// for those two conflict, so recalls reveal all such opens before either is granted.
    pub(crate) fn check_opening(&self, session: SessionId, ino: Ino, opening: Use) -> FsResult<()> {
        let is_busy = match opening {
            Use::Writing => self.has_other(session, ino, Use::Running, |slot| slot.runners),
            Use::Running => self.has_other_writers(session, ino),
            Use::Closed | Use::Reading => false,
        };
        if is_busy { Err(FsError::TextBusy) } else { Ok(()) }
    }

    fn admit(
        &mut self,
        ticket: Ticket,
        session: SessionId,
        ino: Ino,
        need: Need,
        now: Instant,
    ) -> Result<(), Blocked> {
        let Some(slot) = self.slots.get(&ino) else { return Ok(()) };
        if slot.queue.first().is_some_and(|first| *first < ticket) {
            return Err(Blocked(None));
        }
        let Some(kind) = slot.kind else { return Ok(()) };
        let (others_conflict, own_conflicts) = match need {
            Need::Change => (true, false),
            Need::Stillness => (true, kind == Lease::Direct),
            Need::Grant(Lease::Exclusive) => (true, kind == Lease::Direct),
            Need::Grant(_) if slot.draining => (true, true),
            Need::Grant(wanted) => (kind != wanted, kind != wanted),
        };
        let own = slot.holder(session).filter(|holder| holder.lease.is_some());
        // A new grant must not hide a recall that is on its way.
        let own_conflicts = own.is_some_and(|holder| {
            own_conflicts || (holder.recalled && matches!(need, Need::Grant(_)))
        });
        let others_conflict = others_conflict && slot.leased > u32::from(own.is_some());
        if !own_conflicts && !others_conflict {
            return Ok(());
        }
        if let Some(until) = slot.safe_until.filter(|until| *until > now) {
            return Err(Blocked(Some(until)));
        }
        let in_the_way = |holder: &Holder| {
            [others_conflict, own_conflicts][usize::from(holder.session == session)]
        };
        if self.recall(ino, in_the_way) && need == Need::Change {
            self.strike(ino, now);
        }
        Err(Blocked(None))
    }

    fn enqueue(&mut self, ino: Ino, ticket: Ticket) {
        let queue = &mut self.slots.entry(ino).or_default().queue;
        if let Err(at) = queue.binary_search(&ticket) {
            queue.insert(at, ticket);
        }
    }

    fn dequeue(&mut self, ino: Ino, ticket: Ticket) {
        if let Some(slot) = self.slots.get_mut(&ino) {
            slot.queue.retain(|queued| *queued != ticket);
            self.changed(ino);
        }
    }

    fn changed(&mut self, ino: Ino) {
        let Some(slot) = self.slots.get(&ino) else { return };
        match slot.queue.first() {
            Some(first) => self.actions.push(Action::Wake(*first)),
            None if slot.holders.is_empty() => drop(self.slots.remove(&ino)),
            None => {}
        }
    }

    /// Says whether any of the chosen holders had not been recalled already.
    fn recall(&mut self, ino: Ino, chosen: impl Fn(&Holder) -> bool) -> bool {
        let before = self.actions.len();
        for holder in self.slots.get_mut(&ino).into_iter().flat_map(|slot| &mut slot.holders) {
            if holder.lease.is_some() && !holder.recalled && chosen(holder) {
                holder.recalled = true;
                self.actions.push(Action::Recall(holder.session, ino, holder.stamp));
            }
        }
        self.actions.len() > before
    }

    /// Makes those who hold a lease on an orphan, and are not known to have it open, say if they do.
    pub(crate) fn recall_idle(&mut self, ino: Ino) {
        self.recall(ino, |holder| holder.open == Use::Closed);
    }

    pub(crate) fn recall_all(&mut self, ino: Ino) {
        self.recall(ino, |_| true);
    }

    /// Recalls the Direct leases, if the session has one, and grants no other until all are back.
    /// Returns the grants of the other sessions.
    pub(crate) fn drain(&mut self, session: SessionId, ino: Ino) -> Vec<(SessionId, Stamp)> {
        let is_direct = self.lease_of(session, ino) == Some(Lease::Direct);
        let Some(slot) = self.slots.get_mut(&ino).filter(|_| is_direct) else { return Vec::new() };
        slot.draining = true;
        let others = slot.holders.iter().filter(|it| it.lease.is_some() && it.session != session);
        let grants = others.map(|holder| (holder.session, holder.stamp)).collect();
        self.recall_all(ino);
        grants
    }

    pub(crate) fn is_recalled(&self, session: SessionId, ino: Ino) -> bool {
        self.slots.get(&ino).and_then(|slot| slot.holder(session)).is_some_and(|own| own.recalled)
    }

    /// Repeats a recall that a broken connection may have swallowed.
    pub(crate) fn resend_recall(&mut self, session: SessionId, ino: Ino) {
        let holder = self.slots.get(&ino).and_then(|slot| slot.holder(session));
        if let Some(holder) = holder.filter(|holder| holder.recalled) {
            self.actions.push(Action::Recall(session, ino, holder.stamp));
        }
    }

    fn strike(&mut self, ino: Ino, now: Instant) {
        // The map grows only when it is full of inodes that were struck just now.
        if self.contended.len() == self.contended.capacity() {
            self.contended.retain(|_, state| now <= state.last + STRIKE_WINDOW);
        }
        let state = self.contended.entry(ino).or_insert(Contention { strikes: 0, last: now });
        let running = now <= state.last + STRIKE_WINDOW;
        state.strikes = if running { state.strikes.saturating_add(1) } else { 1 };
        state.last = if state.strikes >= STRIKES { now + COOL_DOWN } else { now };
    }

    fn set(&mut self, ino: Ino, new: Holder) {
        match self.record(ino, new) {
            (false, true) => _ = self.budget.add(new.session, ino, false),
            (true, false) => self.budget.remove(new.session, ino),
            _ => {}
        }
    }

    /// Says whether the session was a holder, and whether it is one.
    fn record(&mut self, ino: Ino, new: Holder) -> (bool, bool) {
        let slot = self.slots.entry(ino).or_default();
        let keep = new.lease.is_some() || new.open != Use::Closed;
        let found = slot.find(new.session);
        if let Ok(at) = found {
            let old = slot.holders[at];
            slot.tally(&old, -1);
        }
        slot.tally(&new, 1);
        slot.kind = new.lease.or(slot.kind).filter(|_| slot.leased > 0);
        slot.silent_writers &= slot.leased > 0;
        slot.draining &= slot.leased > 0;
        match (found, keep) {
            (Ok(at), true) => slot.holders[at] = new,
            (Err(at), true) => {
                // Most inodes only ever have one holder.
                slot.holders.reserve_exact(usize::from(slot.holders.is_empty()));
                slot.holders.insert(at, new);
            }
            (Ok(at), false) => _ = slot.holders.remove(at),
            (Err(_), false) => {}
        }
        (found.is_ok(), keep)
    }

    /// Grants a lease for which the request was just admitted.
    pub(crate) fn grant(&mut self, session: SessionId, holding: Holding, waited: Option<Instant>) {
        let Holding { ino, stamp, lease, open, .. } = holding;
        let own = self.slots.get(&ino).and_then(|slot| slot.holder(session));
        let watching = lease != Some(Lease::Direct) || own.is_none_or(|own| own.watching);
        self.set(ino, Holder { session, stamp, lease, open, recalled: false, watching });
        if let Some(slot) = self.slots.get_mut(&ino) {
            slot.safe_until = waited.filter(|_| lease != Some(Lease::Direct)).map(|t| t + QUANTUM);
        }
    }

    /// Grants a Read lease that nobody asked for, if it is in nobody's way and within budget.
    pub(crate) fn offer(
        &mut self,
        session: SessionId,
        ino: Ino,
        stamp: Stamp,
        now: Instant,
    ) -> bool {
        let slot = self.slots.get(&ino);
        let own = slot.and_then(|slot| slot.holder(session));
        let unwelcome = slot.is_some_and(|slot| {
            !slot.queue.is_empty() || slot.writers > 0 || slot.kind.is_some_and(Lease::writes)
        });
        let over_budget = || {
            slot.is_some_and(|slot| slot.leased >= MAX_OFFERED_HOLDERS)
                || !self.budget.add(session, ino, true)
        };
        if unwelcome
            || self.contended.get(&ino).is_some_and(|state| now < state.last)
            || own.map_or_else(over_budget, |holder| holder.recalled)
        {
            return false;
        }
        let open = own.map_or(Use::Closed, |holder| holder.open);
        let lease = Some(Lease::Read);
        self.record(ino, Holder { session, stamp, lease, open, recalled: false, watching: true });
        true
    }

    /// Takes note of what a session still has of a grant, and returns the lease that it gave up.
    /// A report on an earlier grant was overtaken, and says nothing.
    pub(crate) fn give_back(&mut self, session: SessionId, holding: &Holding) -> Option<Lease> {
        let old = self.slots.get(&holding.ino)?.holder(session)?;
        if old.stamp != holding.stamp {
            return None;
        }
        let lease = match (old.lease, holding.lease) {
            (_, None) => None,
            (Some(Lease::Exclusive), Some(Lease::Read)) => Some(Lease::Read),
            (held, Some(_)) => held,
        };
        let recalled = old.recalled && lease.is_some();
        self.release(holding.ino, Holder { lease, open: holding.open, recalled, ..old });
        old.lease.filter(|_| lease != old.lease)
    }

    fn release(&mut self, ino: Ino, rest: Holder) {
        self.set(ino, rest);
        let unshared = |slot: &Slot| slot.kind == Some(Lease::Direct) && slot.writers == 0;
        if self.slots.get(&ino).is_some_and(unshared) {
            // The readers that remain can cache again.
            self.recall(ino, |_| true);
        }
        self.changed(ino);
    }

    /// Restores what a session held before the MDS restarted.
    pub(crate) fn reclaim(&mut self, session: SessionId, holding: &Holding) {
        let Holding { ino, stamp, lease, open, .. } = *holding;
        let nothing = Holder {
            session,
            stamp,
            lease: None,
            open: Use::Closed,
            recalled: false,
            watching: true,
        };
        self.set(ino, nothing);
        let fits = |lease: &Lease| {
            self.kind(ino).is_none_or(|kind| kind == *lease && kind != Lease::Exclusive)
        };
        let kept = lease.filter(fits);
        if kept != lease {
            self.actions.push(Action::Recall(session, ino, stamp));
        }
        self.set(ino, Holder { lease: kept, open, ..nothing });
        // What the writers were told before the restart is not known.
        if let Some(slot) = self.slots.get_mut(&ino) {
            slot.silent_writers |= kept == Some(Lease::Direct);
        }
        if holding.abandoned_writes || self.slots.get(&ino).is_some_and(|slot| slot.draining) {
            self.drain(session, ino);
        }
        self.changed(ino);
    }

    /// Takes away all that a session has of the inode.
    pub(crate) fn revoke(&mut self, session: SessionId, ino: Ino) {
        let (stamp, open) = (Stamp::default(), Use::Closed);
        self.release(
            ino,
            Holder { session, stamp, lease: None, open, recalled: false, watching: false },
        );
    }
}

#[cfg(test)]
mod tests;
