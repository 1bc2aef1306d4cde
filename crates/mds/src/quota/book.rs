//! What each account has, may have, and has been promised. No I/O and no clock.
//!
//! The store knows a file's size only from time to time. So a writer first gets an *allowance*,
//! and until it gives that up, its file counts as if all of it were used.

use std::collections::{BTreeMap, BTreeSet};

use plait_proto::quota::{
    Account, Allowance, Class, DEFAULT_GRACE, GetQuotas, Limit, Limits, MAX_QUOTAS, Ownership,
    Quota, Regime, Usage,
};
use plait_proto::{Attr, Ino, SessionId, Stamp, Timestamp};
use rustc_hash::FxHashMap;

/// An allowance is as much as the file has already, within these bounds, if there is room.
const LEAST_GRANT_BYTES: u64 = 4 << 20;
const MOST_GRANT_BYTES: u64 = 1 << 30;
/// An unlinked file that outlasts this many sweeps is being kept, as by changes that never pause.
const DYING_SWEEPS: u8 = 5;

/// What one inode counts for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Charge {
    pub owner: Ownership,
    pub bytes: u64,
    pub unlinked: bool,
}

impl Charge {
    pub(crate) fn of(attr: &Attr) -> Self {
        Self { owner: Ownership::of(attr), bytes: attr.bytes(), unlinked: attr.nlink == 0 }
    }
}

/// An inode's charge before a change, and after it.
pub(crate) type Recharge = (Ino, Option<Charge>, Option<Charge>);

#[derive(Default)]
struct Tab {
    used: Usage,
    /// Of growing files: what they are known to have beyond their records, and may have.
    unrecorded: u64,
    promised: u64,
    grants: u64,
    dying: u64,
}

/// A file with allowances out.
struct Growing {
    owner: Ownership,
    recorded: u64,
    /// What it took when a writer last asked.
    held: u64,
    grants: Vec<(SessionId, u64)>,
}

#[derive(Default)]
pub(crate) struct Book {
    /// As in the store.
    totals: FxHashMap<Ownership, Usage>,
    tabs: FxHashMap<Account, Tab>,
    limits: BTreeMap<Account, Limits>,
    growing: FxHashMap<Ino, Growing>,
    /// Unlinked, and neither deleted nor found open so far, with the sweeps that it has outlasted.
    dying: FxHashMap<Ino, (Ownership, u8)>,
    /// Accounts that have crossed a soft limit since their limits were stored.
    unsaved: BTreeSet<Account>,
    /// Those past their grace for bytes, as last seen.
    lapsed: BTreeSet<Account>,
    /// Those with limits on bytes that have been given files of others.
    pub receivers: BTreeSet<Account>,
    /// Those whose allowances a change is waiting to have taken back.
    pub contested: BTreeSet<Account>,
    pub regime: Regime,
}

fn shifted(usage: Usage, out: Usage, into: Usage) -> Usage {
    Usage {
        bytes: usage.bytes.saturating_add(into.bytes).saturating_sub(out.bytes),
        files: usage.files.saturating_add(into.files).saturating_sub(out.files),
    }
}

impl Book {
    pub(crate) fn total(&self, owner: Ownership) -> Usage {
        self.totals.get(&owner).copied().unwrap_or_default()
    }

    /// The totals that `changes` would alter, as they would leave them.
    pub(crate) fn totals_after(&self, changes: &[Recharge]) -> Vec<(Ownership, Usage)> {
        let mut totals = Vec::<(Ownership, Usage)>::new();
        let sides = changes.iter().flat_map(|(_, before, after)| [(after, true), (before, false)]);
        for (Charge { owner, bytes, .. }, adds) in sides.filter_map(|(c, adds)| Some(((*c)?, adds)))
        {
            let at = totals.iter().position(|(other, _)| *other == owner).unwrap_or_else(|| {
                totals.push((owner, self.total(owner)));
                totals.len() - 1
            });
            let (one, none) = (Usage { bytes, files: 1 }, Usage::default());
            let (out, into) = if adds { (none, one) } else { (one, none) };
            totals[at].1 = shifted(totals[at].1, out, into);
        }
        totals.retain(|(owner, usage)| *usage != self.total(*owner));
        totals
    }

    pub(crate) fn set_total(&mut self, owner: Ownership, usage: Usage, time: Timestamp) {
        let before = match usage == Usage::default() {
            true => self.totals.remove(&owner),
            false => self.totals.insert(owner, usage),
        };
        for account in owner.accounts() {
            let tab = self.tabs.entry(account).or_default();
            tab.used = shifted(tab.used, before.unwrap_or_default(), usage);
            self.review(account, time);
        }
    }

    /// The rest of what follows from a change, once it is in the store.
    pub(crate) fn recharged(&mut self, (ino, before, after): Recharge) {
        if let Some(mut file) = self.take_growing(ino)
            && let Some(Charge { owner, bytes, .. }) = after
        {
            if bytes < file.recorded {
                file.held = file.held.min(bytes);
            }
            self.put_growing(ino, Growing { owner, recorded: bytes, ..file });
        }
        if let Some((_, after)) = before.zip(after).filter(|(old, new)| old.owner != new.owner) {
            let limited = Vec::from_iter(self.limiting(after.owner));
            self.receivers.extend(limited);
        }
        let was_linked = before.is_some_and(|before| !before.unlinked);
        if let Some(sweeps) = self.stop_expecting(ino).or(was_linked.then_some(0))
            && let Some(Charge { owner, unlinked: true, .. }) = after
        {
            self.expect(ino, owner, sweeps);
        }
    }

    /// The unlinked file may be about to go, and has outlasted this many sweeps.
    pub(crate) fn expect(&mut self, ino: Ino, owner: Ownership, sweeps: u8) {
        self.stop_expecting(ino);
        self.dying.insert(ino, (owner, sweeps));
        owner.accounts().into_iter().for_each(|a| self.tabs.entry(a).or_default().dying += 1);
    }

    /// Nobody is to wait for this file's room any more. Returns its sweeps, if anyone might have.
    pub(crate) fn stop_expecting(&mut self, ino: Ino) -> Option<u8> {
        let (owner, sweeps) = self.dying.remove(&ino)?;
        for account in owner.accounts() {
            self.tabs.entry(account).and_modify(|tab| tab.dying = tab.dying.saturating_sub(1));
        }
        Some(sweeps)
    }

    fn count(&mut self, file: &Growing, change: fn(u64, u64) -> u64) {
        let ceiling = file.grants.iter().fold(file.held, |sum, (_, n)| sum.saturating_add(*n));
        for account in file.owner.accounts() {
            let tab = self.tabs.entry(account).or_default();
            tab.unrecorded = change(tab.unrecorded, file.held.saturating_sub(file.recorded));
            tab.promised = change(tab.promised, ceiling.saturating_sub(file.recorded));
            tab.grants = change(tab.grants, file.grants.len() as u64);
        }
    }

    fn take_growing(&mut self, ino: Ino) -> Option<Growing> {
        self.growing.remove(&ino).inspect(|file| self.count(file, u64::saturating_sub))
    }

    fn put_growing(&mut self, ino: Ino, file: Growing) {
        self.count(&file, u64::saturating_add);
        self.growing.insert(ino, file);
    }

    fn used(&self, account: Account) -> Usage {
        self.tabs.get(&account).map_or_else(Usage::default, |tab| Usage {
            bytes: tab.used.bytes.saturating_add(tab.unrecorded),
            ..tab.used
        })
    }

    /// Starts or ends the account's grace.
    fn review(&mut self, account: Account, time: Timestamp) {
        let used = self.used(account);
        let Some(limits) = self.limits.get_mut(&account) else { return };
        for (limit, used) in [(&mut limits.bytes, used.bytes), (&mut limits.files, used.files)] {
            let over = limit.soft > 0 && used > limit.soft;
            if over != limit.over_since.is_some() {
                limit.over_since = over.then_some(time);
                self.unsaved.insert(account);
            }
        }
    }

    /// As they were set.
    pub(crate) fn limits(&self, account: Account) -> Limits {
        self.limits.get(&account).copied().unwrap_or_default()
    }

    pub(crate) fn has_limits(&self) -> bool {
        !self.limits.is_empty()
    }

    pub(crate) fn load_limits(&mut self, account: Account, limits: Limits) {
        match limits == Limits::default() {
            true => self.limits.remove(&account),
            false => self.limits.insert(account, limits),
        };
    }

    pub(crate) fn set_limits(&mut self, account: Account, limits: Limits, time: Timestamp) {
        self.load_limits(account, limits);
        self.review(account, time);
    }

    /// Voids every allowance. They still count until their holders have asked again.
    pub(crate) fn begin_regime(&mut self, since: Stamp) {
        let has_limits = self.limits.values().any(|limits| limits.bytes.is_set());
        self.regime = Regime { since, has_limits };
    }

    pub(crate) fn take_unsaved(&mut self) -> BTreeSet<Account> {
        std::mem::take(&mut self.unsaved)
    }

    /// With the grace that applies.
    fn terms(&self, account: Account) -> Limits {
        let (own, default) = (self.limits(account), self.limits(Account { id: 0, ..account }));
        let graced = |limit: Limit, default: Limit| Limit {
            grace: limit.grace.or(default.grace).or(Some(DEFAULT_GRACE)),
            ..limit
        };
        Limits { bytes: graced(own.bytes, default.bytes), files: graced(own.files, default.files) }
    }

    /// Whether the grace for bytes of some account has ended since this was last asked.
    pub(crate) fn has_new_lapses(&mut self, time: Timestamp) -> bool {
        let over = self.limits.iter().filter(|(_, limits)| limits.bytes.over_since.is_some());
        let lapsed = over.map(|(account, _)| *account);
        let lapsed = BTreeSet::from_iter(lapsed.filter(|a| self.terms(*a).bytes.has_lapsed(time)));
        let before = std::mem::replace(&mut self.lapsed, lapsed);
        !self.lapsed.is_subset(&before)
    }

    /// Whether the accounts can take this much more, even if every allowance is used.
    pub(crate) fn admits(&self, accounts: &[Account], more: Usage, time: Timestamp) -> bool {
        let has_room = |account: &Account| more.bytes <= self.room(*account, time);
        self.could_admit(accounts, more, time) && (more.bytes == 0 || accounts.iter().all(has_room))
    }

    /// Whether the accounts can take this much more, were no allowance used.
    pub(crate) fn could_admit(&self, accounts: &[Account], more: Usage, time: Timestamp) -> bool {
        accounts.iter().filter(|account| self.limits.contains_key(account)).all(|account| {
            let (used, terms) = (self.used(*account), self.terms(*account));
            more.bytes <= terms.bytes.ceiling(time).saturating_sub(used.bytes)
                && more.files <= terms.files.ceiling(time).saturating_sub(used.files)
        })
    }

    /// Whether an unlinked file of one of them may be about to go.
    pub(crate) fn is_freeing(&self, accounts: &[Account]) -> bool {
        accounts.iter().any(|account| self.tabs.get(account).is_some_and(|tab| tab.dying > 0))
    }

    /// The unlinked files that may be about to go.
    pub(crate) fn dying(&self) -> impl Iterator<Item = Ino> {
        self.dying.keys().copied()
    }

    pub(crate) fn is_dying(&self, ino: Ino) -> bool {
        self.dying.contains_key(&ino)
    }

    fn limiting(&self, owner: Ownership) -> impl Iterator<Item = Account> {
        owner.accounts().into_iter().filter(|account| self.limits(*account).bytes.is_set())
    }

    pub(crate) fn limits_bytes(&self, owner: Ownership) -> bool {
        self.limiting(owner).next().is_some()
    }

    /// The bytes that are promised to nobody.
    fn room(&self, account: Account, time: Timestamp) -> u64 {
        let taken = |tab: &Tab| tab.used.bytes.saturating_add(tab.promised);
        let ceiling = self.terms(account).bytes.ceiling(time);
        ceiling.saturating_sub(self.tabs.get(&account).map_or(0, taken))
    }

    /// Whether an account that has been given files has no room left beside its allowances.
    pub(crate) fn is_overdrawn(&mut self, time: Timestamp) -> bool {
        let receivers = std::mem::take(&mut self.receivers);
        let has_grants = |account| self.tabs.get(account).is_some_and(|tab| tab.grants > 0);
        receivers.iter().any(|account| has_grants(account) && self.room(*account, time) == 0)
    }

    /// The accounts of `owner` that cannot promise `wanted` bytes.
    pub(crate) fn short(&self, owner: Ownership, wanted: u64, time: Timestamp) -> Vec<Account> {
        self.limiting(owner).filter(|account| self.room(*account, time) < wanted).collect()
    }

    /// Replaces a session's allowance for a file that takes `held` bytes. The new one is of
    /// `wanted` bytes at least and `most` if that is more, or else of none.
    pub(crate) fn allow(
        &mut self,
        (session, attr): (SessionId, &Attr),
        held: u64,
        (wanted, most): (u64, u64),
        time: Timestamp,
    ) -> Allowance {
        let (Charge { owner, bytes: recorded, .. }, regime) = (Charge::of(attr), self.regime.since);
        let mut grants = self.take_growing(attr.ino).map_or(Vec::new(), |file| file.grants);
        if !self.limits_bytes(owner) {
            return Allowance { regime, bytes: Allowance::UNLIMITED };
        }
        grants.retain(|(holder, _)| *holder != session);
        let held = held.max(recorded);
        self.put_growing(attr.ino, Growing { owner, recorded, held, grants });
        owner.accounts().into_iter().for_each(|account| self.review(account, time));
        let generous = held.clamp(LEAST_GRANT_BYTES, MOST_GRANT_BYTES).min(most);
        let offers = self.limiting(owner).map(|account| {
            let (room, grants) = (self.room(account, time), self.tabs[&account].grants);
            // Each takes a smaller part of what is left, so that a crowd does not use it up.
            if room < wanted { 0 } else { generous.min(room / 4 / (grants + 1)).max(wanted) }
        });
        let bytes = offers.min().unwrap_or(0).min(Allowance::UNLIMITED - 1);
        if bytes > 0 {
            self.revise(attr.ino, |grants| grants.push((session, bytes)));
        }
        Allowance { regime, bytes }
    }

    fn revise(&mut self, ino: Ino, change: impl FnOnce(&mut Vec<(SessionId, u64)>)) {
        if let Some(mut file) = self.take_growing(ino) {
            change(&mut file.grants);
            self.put_growing(ino, file);
        }
    }

    /// The growing files that count towards one of these accounts, or without any, all.
    pub(crate) fn growing(&self, accounts: Option<&[Account]>) -> Vec<Ino> {
        let counts = |owner: Ownership| {
            accounts.is_none_or(|accounts| owner.accounts().iter().any(|a| accounts.contains(a)))
        };
        self.growing.iter().filter(|(_, file)| counts(file.owner)).map(|(ino, _)| *ino).collect()
    }

    /// What the file took when a writer last asked, while it has allowances out.
    pub(crate) fn held(&self, ino: Ino) -> Option<u64> {
        self.growing.get(&ino).map(|file| file.held)
    }

    /// What a file takes that was `polled`, if it was known to take `before` when the poll began.
    /// Another writer's poll may have begun later and ended sooner.
    pub(crate) fn latest_held(&self, ino: Ino, (before, polled): (Option<u64>, u64)) -> u64 {
        self.held(ino).filter(|now| Some(*now) != before).map_or(polled, |now| now.max(polled))
    }

    pub(crate) fn grantees(&self, ino: Ino) -> impl Iterator<Item = SessionId> {
        self.growing.get(&ino).into_iter().flat_map(|file| &file.grants).map(|grant| grant.0)
    }

    /// Ends the allowances of all but `writers`. What they wrote is in `held`, or was counted.
    pub(crate) fn measured(&mut self, ino: Ino, held: Option<u64>, writers: &[SessionId]) {
        if let Some(mut file) = self.take_growing(ino) {
            file.grants.retain(|(session, _)| writers.contains(session));
            self.put_growing(ino, Growing { held: held.unwrap_or(file.held), ..file });
        }
    }

    /// Its record has all that the file takes, and nobody may write it.
    pub(crate) fn stopped_growing(&mut self, ino: Ino) {
        self.take_growing(ino);
    }

    pub(crate) fn quotas(&self, GetQuotas { class, first, last }: GetQuotas) -> Vec<Quota> {
        let mut accounts =
            BTreeSet::from_iter((first == last).then_some(Account { class, id: first }));
        if first < last {
            let with_files = self.tabs.iter().filter(|(_, tab)| tab.used != Usage::default());
            let known = with_files.map(|(account, _)| account).chain(self.limits.keys());
            let asked = |class_of: Class, id| class_of == class && (first..=last).contains(&id);
            accounts.extend(known.filter(|account| asked(account.class, account.id)));
        }
        let quota =
            |account| Quota { account, used: self.used(account), limits: self.terms(account) };
        accounts.into_iter().take(MAX_QUOTAS).map(quota).collect()
    }

    /// A sweep. Forgets the accounts that have nothing, and the unlinked files that stay.
    pub(crate) fn prune(&mut self) {
        self.dying.values_mut().for_each(|(_, sweeps)| *sweeps += 1);
        let kept = self.dying.iter().filter(|(_, (_, sweeps))| *sweeps >= DYING_SWEEPS);
        for ino in Vec::from_iter(kept.map(|(ino, _)| *ino)) {
            self.stop_expecting(ino);
        }
        self.tabs.retain(|_, tab| tab.used != Usage::default() || tab.promised + tab.grants > 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn room_is_expected_until_the_file_is_deleted_found_open_or_kept() {
        let (owner, ino) = (Ownership { uid: 1, gid: 2, project: 3 }, Ino(9));
        let [linked, unlinked] =
            [false, true].map(|unlinked| Some(Charge { owner, bytes: 0, unlinked }));
        let ends: [&dyn Fn(&mut Book); 4] = [
            &|book| book.recharged((ino, unlinked, None)),
            &|book| book.recharged((ino, unlinked, linked)),
            &|book| _ = book.stop_expecting(ino),
            &|book| {
                for _ in 0..DYING_SWEEPS {
                    assert!(book.is_freeing(&owner.accounts()));
                    book.recharged((ino, unlinked, unlinked));
                    book.prune();
                }
            },
        ];
        for end in ends {
            let mut book = Book::default();
            book.set_total(owner, Usage { bytes: 0, files: 1 }, Timestamp::default());
            book.recharged((ino, linked, unlinked));
            assert!(owner.accounts().iter().all(|account| book.is_freeing(&[*account])));
            end(&mut book);
            assert!(!book.is_freeing(&owner.accounts()));
        }
    }
}
