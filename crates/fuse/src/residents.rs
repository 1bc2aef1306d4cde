//! Which inodes the kernel has, or is about to get, and what it was last told of who may use them.

use std::collections::hash_map::Entry;
use std::time::Instant;

use plait_host::Sharded;
use plait_proto::rights::{Access, Checked};
use plait_proto::{Attr, Ino};
use rustc_hash::FxHashMap;

use crate::shown::MARGIN;

/// With this many [`Doubt::askers`], every thread counts as one.
const MAX_ASKERS: usize = 64;

/// Whether the kernel has taken the last [`Access`] that it was shown.
#[derive(Clone, Copy)]
enum Uptake {
    /// The inode is a regular file. No time settles this, since the kernel discards every reply
    /// that a write overtakes.
    Unknown,
    /// The kernel asks before each check until it has taken a reply, and a notice makes it discard
    /// one. This is when the access was first shown, or when the last notice was sent since.
    Disturbed(Instant),
    Taken,
}

impl Uptake {
    /// Whether a check that the kernel has just made went by the last access.
    fn is_settled(self) -> bool {
        match self {
            Self::Unknown => false,
            Self::Disturbed(when) => when.elapsed() > MARGIN,
            Self::Taken => true,
        }
    }
}

/// Why a check by the kernel may have relied on an earlier [`Access`] than the last.
struct Doubt {
    access: Uptake,
    /// Another node changed the owner. The kernel may have discarded the reply that said so, and
    /// does not ask again before a `fchmod`, so no time settles this.
    owner: bool,
    /// The threads that have asked for a directory's attributes since. Any other thread's check
    /// either went by the last access, or came before the change.
    askers: Vec<u32>,
}

impl Doubt {
    fn has_asked(&self, thread: u32) -> bool {
        self.askers.len() >= MAX_ASKERS || self.askers.contains(&thread)
    }

    /// Whether the check that the kernel has just made for a thread may have gone by an access that
    /// had ended before.
    fn may_misjudge(&self, thread: u32) -> bool {
        !self.access.is_settled() && self.has_asked(thread)
    }
}

#[derive(Default)]
struct Resident {
    /// The kernel's own count.
    lookups: u64,
    access: Option<Access>,
    doubt: Option<Box<Doubt>>,
    /// The access has changed, and no probe has seen that in the kernel.
    is_unconfirmed: bool,
    /// Of what is not a regular file, for [`removed`](crate::removed).
    attr: Option<Box<Attr>>,
}

impl Resident {
    /// Whatever is not a regular file counts as a directory here.
    fn is_unsettled_directory(&self) -> bool {
        self.attr.is_some() && self.doubt.as_ref().is_some_and(|doubt| !doubt.access.is_settled())
    }

    fn show(&mut self, attr: &Attr) {
        if !self.access.as_ref().is_some_and(|access| access.is_of(attr))
            && let Some(old) = self.access.replace(Access::of(attr))
        {
            let owner = (old.uid, old.gid) != (attr.uid, attr.gid)
                || self.doubt.as_ref().is_some_and(|doubt| doubt.owner);
            let access =
                attr.file().map_or_else(|| Uptake::Disturbed(Instant::now()), |_| Uptake::Unknown);
            let askers = self.doubt.take().map(|doubt| doubt.askers).unwrap_or_default();
            self.doubt = Some(Box::new(Doubt { access, owner, askers }));
            self.is_unconfirmed = true;
        }
        match &mut self.attr {
            Some(kept) => (**kept).clone_from(attr),
            None => self.attr = attr.file().is_none().then(|| Box::new(attr.clone())),
        }
    }
}

/// How sure we must be that the kernel's check relied on what it was last told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Certainty {
    Sure,
    /// For a process with this user, of which nothing more can be learned.
    Likely(u32),
}

/// Bounded by the kernel's inode cache, which takes several times as much for each.
#[derive(Default)]
pub(crate) struct Residents(Sharded<FxHashMap<Ino, Resident>>);

impl Residents {
    /// Comes before every reply that names an inode to the kernel without its attributes.
    pub(crate) fn give(&self, ino: Ino) {
        self.0.lock(ino.0).entry(ino).or_default().lookups += 1;
    }

    /// Comes before every reply that names an inode to the kernel with them.
    pub(crate) fn give_attr(&self, attr: &Attr) {
        let mut shard = self.0.lock(attr.ino.0);
        let resident = shard.entry(attr.ino).or_default();
        resident.lookups += 1;
        resident.show(attr);
    }

    /// Comes before every other reply that has attributes or an ACL.
    pub(crate) fn show(&self, attr: &Attr) {
        self.0.lock(attr.ino.0).entry(attr.ino).or_default().show(attr);
    }

    /// As `show`, before the reply to a `chmod` or `chown`. The kernel has that before the call
    /// returns, so it needs no probe.
    pub(crate) fn show_own(&self, attr: &Attr) {
        let mut shard = self.0.lock(attr.ino.0);
        let resident = shard.entry(attr.ino).or_default();
        let was_unconfirmed = resident.is_unconfirmed;
        resident.show(attr);
        resident.is_unconfirmed = was_unconfirmed;
    }

    /// As `show`, for a thread's GETATTR.
    pub(crate) fn show_to(&self, thread: u32, attr: &Attr) {
        let mut shard = self.0.lock(attr.ino.0);
        let resident = shard.entry(attr.ino).or_default();
        resident.show(attr);
        if let Some(doubt) = &mut resident.doubt
            && matches!(doubt.access, Uptake::Disturbed(_))
            && !doubt.has_asked(thread)
        {
            doubt.askers.push(thread);
        }
    }

    /// As `show`, for the reply to a SETATTR, which the kernel never discards.
    pub(crate) fn show_set(&self, attr: &Attr) {
        let mut shard = self.0.lock(attr.ino.0);
        let resident = shard.entry(attr.ino).or_default();
        resident.show(attr);
        // Until the reply has arrived, a thread can still pass a directory's check by the old mode.
        let is_unsettled = resident.is_unsettled_directory();
        resident.doubt.take_if(|_| !is_unsettled);
        resident.doubt.iter_mut().for_each(|doubt| doubt.owner = false);
    }

    /// Adds what the kernel's check of `ino` relied on, as far as that is known.
    pub(crate) fn add_checked(&self, ino: Ino, certainty: Certainty, all: &mut Vec<Checked>) {
        let shard = self.0.lock(ino.0);
        let Some(Resident { access: Some(access), doubt, .. }) = shard.get(&ino) else {
            return;
        };
        let same_owner = doubt.as_ref().is_none_or(|doubt| !doubt.owner);
        let is_settled = doubt.as_ref().is_none_or(|doubt| doubt.access.is_settled());
        if same_owner || certainty == Certainty::Likely(access.uid) {
            all.push(Checked::Owner { ino, uid: access.uid, gid: access.gid });
        }
        if is_settled || certainty != Certainty::Sure {
            all.push(Checked::Access(ino, access.clone()));
        }
    }

    fn with_doubt<T>(&self, ino: Ino, work: impl FnOnce(&mut Doubt) -> T) -> Option<T> {
        Some(work(self.0.lock(ino.0).get_mut(&ino)?.doubt.as_mut()?))
    }

    /// Comes before every notice about the inode, which may overtake a reply.
    pub(crate) fn disturb(&self, ino: Ino) {
        self.with_doubt(ino, |doubt| {
            if let Uptake::Disturbed(when) = &mut doubt.access {
                *when = Instant::now();
            }
        });
    }

    /// Whether the kernel may have let a thread use a directory by rights that had ended.
    pub(crate) fn may_misjudge(&self, thread: u32, dir: Ino) -> bool {
        self.with_doubt(dir, |doubt| doubt.may_misjudge(thread)) == Some(true)
    }

    /// As [`may_misjudge`](Self::may_misjudge), for a lookup. The kernel checks the directory before
    /// each, so one that finds it settled settles it for good.
    pub(crate) fn searched(&self, thread: u32, dir: Ino) -> bool {
        let may_misjudge = |doubt: &mut Doubt| {
            if doubt.access.is_settled() {
                (doubt.access, doubt.askers) = (Uptake::Taken, Vec::new());
            }
            doubt.may_misjudge(thread)
        };
        self.with_doubt(dir, may_misjudge) == Some(true)
    }

    /// Whether these are a regular file's attributes, and the kernel may have an earlier mode or owner.
    pub(crate) fn may_lack(&self, attr: &Attr) -> bool {
        let is_unconfirmed = |resident: &Resident| {
            resident.access.as_ref().is_some_and(|access| !access.is_of(attr))
                || resident.is_unconfirmed
        };
        attr.file().is_some() && self.0.lock(attr.ino.0).get(&attr.ino).is_some_and(is_unconfirmed)
    }

    pub(crate) fn is_unconfirmed(&self, ino: Ino) -> bool {
        self.0.lock(ino.0).get(&ino).is_some_and(|resident| resident.is_unconfirmed)
    }

    /// Whether the kernel may have been shown a new [`Access`] during a SETATTR.
    pub(crate) fn is_in_doubt(&self, ino: Ino) -> bool {
        let is_in_doubt = |resident: &Resident| {
            resident.is_unsettled_directory() || resident.attr.is_none() && resident.doubt.is_some()
        };
        self.0.lock(ino.0).get(&ino).is_some_and(is_in_doubt)
    }

    /// Says whether the kernel has what it was last told, by a test of what a probe has seen there.
    pub(crate) fn confirm(&self, ino: Ino, is_seen: impl FnOnce(&Access) -> bool) -> bool {
        let mut shard = self.0.lock(ino.0);
        let Some(resident) = shard.get_mut(&ino) else { return true };
        resident.is_unconfirmed &= !resident.access.as_ref().is_none_or(is_seen);
        !resident.is_unconfirmed
    }

    /// The last attributes shown, unless it is a regular file.
    pub(crate) fn attr(&self, ino: Ino) -> Option<Attr> {
        self.0.lock(ino.0).get(&ino)?.attr.as_deref().cloned()
    }

    /// Says whether that was the last of it.
    pub(crate) fn forget(&self, ino: Ino, lookups: u64) -> bool {
        let mut shard = self.0.lock(ino.0);
        let Entry::Occupied(mut resident) = shard.entry(ino) else { return true };
        let count = &mut resident.get_mut().lookups;
        *count = count.saturating_sub(lookups);
        let gone = *count == 0;
        if gone {
            resident.remove();
        }
        gone
    }

    /// Whether the only reply that names the inode is the one that is about to be sent.
    pub(crate) fn is_new(&self, ino: Ino) -> bool {
        self.0.lock(ino.0).get(&ino).is_some_and(|resident| resident.lookups == 1)
    }

    pub(crate) fn has(&self, ino: Ino) -> bool {
        self.0.lock(ino.0).contains_key(&ino)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_directory_stays_in_doubt_until_a_lookup_follows_a_time_without_notices() {
        let (residents, dir) = (Residents::default(), Ino(7));
        let change_long_ago = || {
            let access = Uptake::Disturbed(Instant::now() - 2 * MARGIN);
            let doubt = Some(Box::new(Doubt { access, owner: false, askers: vec![1] }));
            residents.0.lock(dir.0).insert(dir, Resident { doubt, ..Resident::default() });
        };
        change_long_ago();
        assert!(!residents.may_misjudge(1, dir));
        residents.disturb(dir);
        assert!(residents.may_misjudge(1, dir) && residents.searched(1, dir));
        assert!(!residents.searched(2, dir), "it has had no reply to lose");
        change_long_ago();
        assert!(!residents.searched(1, dir));
        residents.disturb(dir);
        assert!(!residents.may_misjudge(1, dir));
    }
}
