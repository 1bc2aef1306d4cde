//! Which holders of a file hear of its new sizes; see [`plait_proto::size`].

use plait_proto::size::Audience;
use plait_proto::{Ino, Lease, SessionId, Stamp};

use super::{Holder, Leases};

impl Leases {
    pub(crate) fn watchers(&self, ino: Ino) -> impl Iterator<Item = SessionId> {
        let holders = self.slots.get(&ino).into_iter().flat_map(|slot| &slot.holders);
        holders.filter(|holder| holder.watching).map(|holder| holder.session)
    }

    /// The session's latest grant, if it watches the file.
    pub(crate) fn watched_under(&self, session: SessionId, ino: Ino) -> Option<Stamp> {
        self.slots.get(&ino)?.holder(session).filter(|own| own.watching).map(|own| own.stamp)
    }

    /// How many sessions have the file open, or a lease under which they can open it unseen.
    pub(crate) fn holder_count(&self, ino: Ino) -> usize {
        self.slots.get(&ino).map_or(0, |slot| slot.holders.len())
    }

    /// Who `writer` must tell of new sizes. It is about to get this answer.
    pub(crate) fn audience(&mut self, writer: SessionId, ino: Ino) -> Audience {
        if self.watchers(ino).any(|watcher| watcher != writer) {
            return Audience::Watchers;
        }
        if let Some(slot) = self.slots.get_mut(&ino) {
            slot.silent_writers |= slot.kind == Some(Lease::Direct);
        }
        Audience::Nobody
    }

    /// Whether a grant to `session` makes it a watcher that some Direct writer would not tell.
    /// `asked` is [`Acquire::watch`](plait_proto::mds::Acquire).
    pub(crate) fn would_miss_sizes(&self, session: SessionId, ino: Ino, asked: bool) -> bool {
        let is_new = |slot: &super::Slot| asked || slot.holder(session).is_none();
        self.slots.get(&ino).is_some_and(|slot| slot.silent_writers && is_new(slot))
    }

    pub(crate) fn start_watching(&mut self, session: SessionId, ino: Ino) {
        if let Some(holder) = self.holder_mut(session, ino) {
            holder.watching = true;
        }
    }

    /// An answer that concerns an earlier grant was overtaken, and says nothing.
    pub(crate) fn stop_watching(&mut self, session: SessionId, ino: Ino, grant: Stamp) {
        if let Some(holder) = self.holder_mut(session, ino).filter(|own| own.stamp == grant) {
            holder.watching = false;
        }
    }

    fn holder_mut(&mut self, session: SessionId, ino: Ino) -> Option<&mut Holder> {
        let slot = self.slots.get_mut(&ino)?;
        slot.find(session).ok().map(|at| &mut slot.holders[at])
    }
}
