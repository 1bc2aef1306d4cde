//! One request's standing with the queues of its inodes, which may lie in several shards.

use plait_host::Instant;
use plait_proto::{Ino, SessionId};

use super::{Blocked, Leases, Need};

/// A request's place in the order of arrival.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Ticket(pub u64);

/// That of a request which has not had to wait, as most never do: it is behind all that have.
const NEWCOMER: Ticket = Ticket(u64::MAX);

pub(crate) trait LeasesOf {
    fn leases(&mut self, ino: Ino) -> &mut Leases;
}

pub(crate) struct Claim {
    pub ticket: Ticket,
    wanted: Vec<Ino>,
    queued: Vec<Ino>,
}

impl Default for Claim {
    fn default() -> Self {
        Self { ticket: NEWCOMER, wanted: Vec::new(), queued: Vec::new() }
    }
}

impl Claim {
    pub(crate) fn queued(&self) -> impl Iterator<Item = Ino> {
        self.queued.iter().copied()
    }

    /// The inodes that the request last asked to be admitted to.
    pub(crate) fn wanted(&self) -> impl Iterator<Item = Ino> {
        self.wanted.iter().copied()
    }

    /// Says whether the request can run now, and recalls what stands in its way once it is first.
    pub(crate) fn admit(
        &mut self,
        all: &mut impl LeasesOf,
        session: SessionId,
        needs: impl IntoIterator<Item = (Ino, Need)>,
        now: Instant,
    ) -> Result<(), Blocked> {
        let (mut clear, mut retry) = (true, None);
        self.wanted.clear();
        for (ino, need) in needs {
            self.wanted.push(ino);
            if let Err(Blocked(until)) = all.leases(ino).admit(self.ticket, session, ino, need, now)
            {
                (clear, retry) = (false, until.or(retry));
            }
        }
        if clear { Ok(()) } else { Err(Blocked(retry)) }
    }

    /// Keeps the request's place at the inodes that it last asked to be admitted to.
    pub(crate) fn wait(&mut self, all: &mut impl LeasesOf) {
        if self.ticket == NEWCOMER {
            self.ticket = Ticket(plait_host::serial());
        }
        for ino in std::mem::replace(&mut self.queued, self.wanted.clone()) {
            if !self.wanted.contains(&ino) {
                all.leases(ino).dequeue(ino, self.ticket);
            }
        }
        for ino in &self.queued {
            all.leases(*ino).enqueue(*ino, self.ticket);
        }
    }

    pub(crate) fn leave(&mut self, all: &mut impl LeasesOf) {
        self.wanted.clear();
        for ino in self.queued.drain(..) {
            all.leases(ino).dequeue(ino, self.ticket);
        }
    }
}
