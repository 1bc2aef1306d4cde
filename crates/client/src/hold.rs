//! Getting a lease, and keeping it for the length of one call.

use std::pin::pin;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use plait_proto::mds::{Acquire, Acquired};
use plait_proto::oss::Pass;
use plait_proto::{FsError, FsResult, Lease, SessionId, Use};

use crate::Client;
use crate::cancel::unless_cancelled;
use crate::node::{Node, Phase, State};
use crate::session::Answer;

/// While this exists the lease is not given back. Whoever has one must not wait for a lease.
pub struct Hold {
    pub(crate) node: Arc<Node>,
    pub(crate) lease: Lease,
    /// What is written under it is in the cache above too.
    pub(crate) through_cache: bool,
    pub(crate) session: SessionId,
}

impl Hold {
    /// The file's size, if the lease caches.
    pub fn size(&self) -> u64 {
        self.node.state.lock().size()
    }

    pub fn lend(self) -> Lent {
        self.node.state.lock().lent_holds += 1;
        self.node.changed.notify_waiters();
        Lent(self)
    }

    /// Another hold on the same lease.
    pub fn again(&self) -> Option<Self> {
        Self::take(&self.node, &mut self.node.state.lock())
    }

    /// `state` is the node's, locked.
    pub(crate) fn take(node: &Arc<Node>, state: &mut State) -> Option<Self> {
        let lease = state.live_lease()?;
        state.holds += 1;
        if lease == Lease::Direct {
            state.idle_sweeps = 0;
        }
        Some(Self { node: node.clone(), lease, through_cache: false, session: state.session })
    }

    /// As `take`, unless the lease is on its way back.
    pub(crate) fn take_steady(node: &Arc<Node>, state: &mut State) -> Option<Self> {
        if state.phase == Phase::Steady { Self::take(node, state) } else { None }
    }
}

/// A hold whose owner may wait for pages above to be filled or written back. Those calls go ahead
/// under it, even if the lease has been recalled.
pub struct Lent(Hold);

impl Drop for Lent {
    fn drop(&mut self) {
        self.0.node.state.lock().lent_holds -= 1;
    }
}

impl Drop for Hold {
    fn drop(&mut self) {
        let mut state = self.node.state.lock();
        state.holds -= 1;
        if state.holds == 0 && state.phase != Phase::Steady {
            self.node.changed.notify_waiters();
        }
    }
}

#[derive(Clone, Copy, Default)]
pub(crate) struct Want {
    pub write: bool,
    /// Direct will not do.
    pub must_cache: bool,
    /// The data goes to a cache above, where anyone here who has the file open for writing can
    /// change it without telling us.
    pub mapped: bool,
    /// The MDS must tell us of the sizes that others give the file.
    pub watch: bool,
    /// The cache above cannot be emptied while this call waits: after so long, it goes ahead under
    /// a lease that is being revoked.
    pub patience: Option<Duration>,
    /// As in [`Acquire::opening`].
    pub opening: Use,
}

impl Want {
    pub(crate) const READ: Self = Self {
        write: false,
        must_cache: false,
        mapped: false,
        watch: false,
        patience: None,
        opening: Use::Closed,
    };
    pub(crate) const WRITE: Self = Self { write: true, ..Self::READ };
    pub(crate) const EXCLUSIVE: Self = Self { must_cache: true, ..Self::WRITE };

    /// For a call that may be what the cache above is waiting for: a write with a page locked, or a
    /// truncate, during which the kernel writes no page back. It gives the cache a moment first,
    /// or a stream of such calls would keep the lease for ever.
    pub(crate) fn blocking_above(self) -> Self {
        Self { patience: Some(Duration::from_millis(2)), ..self }
    }

    /// Whether the call waits for no revocation: it is a write-back, or has used up its patience.
    fn is_urgent(&self) -> bool {
        self.patience == Some(Duration::ZERO)
    }

    /// Whether pages of the cache above may be locked until the call ends.
    fn blocks_pages(&self) -> bool {
        self.mapped || self.is_urgent()
    }

    fn writes(&self, state: &State) -> bool {
        self.write || (self.mapped && state.writers > 0)
    }

    fn is_met(&self, state: &State) -> bool {
        let must_ask = (self.opening == Use::Running && state.other_writers)
            || (self.watch && state.stopped_watching);
        state.live_lease().filter(|_| !must_ask).is_some_and(|lease| {
            (lease.writes() || !self.writes(state)) && (lease.caches() || !self.must_cache)
        })
    }
}

enum Next {
    Wait,
    WaitAtMost(Duration),
    WaitForTrust,
    Ask(Acquire),
}

impl Client {
    pub(crate) fn pass(&self, hold: &Hold) -> Pass {
        Pass { session: hold.session, epoch: self.session.epoch() }
    }

    /// Asked under the node's lock, so that a shutdown finds every hold that was not refused.
    fn refuses(&self, want: &Want, state: &State) -> bool {
        want.writes(state) && self.closing.load(SeqCst)
    }

    pub(crate) async fn hold(&self, node: &Arc<Node>, mut want: Want) -> FsResult<Hold> {
        // No signal ends the kernel's wait for its pages to be written back. Their bytes are no
        // worse off in our cache while the MDS is away.
        let needs_trust = !want.is_urgent();
        loop {
            let changed = pin!(node.changed.notified());
            let next = {
                let mut state = node.state.lock();
                match (state.phase, want.patience) {
                    (Phase::Revoking, Some(Duration::ZERO))
                        if state.void || want.is_met(&state) =>
                    {
                        return Hold::take(node, &mut state).ok_or(FsError::Evicted);
                    }
                    (Phase::Revoking, Some(patience)) if !patience.is_zero() => {
                        Next::WaitAtMost(patience)
                    }
                    (Phase::Leaving, _)
                        if want.blocks_pages() && state.lent_holds > 0 && want.is_met(&state) =>
                    {
                        return Hold::take(node, &mut state).ok_or(FsError::Evicted);
                    }
                    (Phase::Leaving | Phase::Revoking, _) => Next::Wait,
                    _ if self.refuses(&want, &state) => return Err(FsError::Evicted),
                    _ if self.session.trust().is_none()
                        && (needs_trust || !want.is_met(&state)) =>
                    {
                        Next::WaitForTrust
                    }
                    _ if want.is_met(&state) => {
                        return Hold::take(node, &mut state).ok_or(FsError::Evicted);
                    }
                    _ if state.acquiring => Next::Wait,
                    _ => {
                        state.acquiring = true;
                        let (open, write) = (state.open().max(want.opening), want.writes(&state));
                        Next::Ask(Acquire {
                            ino: node.ino,
                            open,
                            opening: want.opening,
                            write,
                            must_cache: want.must_cache,
                            watch: want.watch && state.stopped_watching,
                        })
                    }
                }
            };
            match next {
                Next::Wait => unless_cancelled(changed).await?,
                Next::WaitAtMost(patience) => {
                    if tokio::time::timeout(patience, changed).await.is_err() {
                        want.patience = Some(Duration::ZERO);
                    }
                }
                Next::WaitForTrust => tokio::select! {
                    biased;
                    trusted = self.session.trusted() => trusted?,
                    changed = unless_cancelled(changed) => changed?,
                },
                Next::Ask(call) => {
                    if let Some(hold) = self.acquire(node, call, want).await? {
                        return Ok(hold);
                    }
                }
            }
        }
    }

    /// The hold is taken with the grant, so a grant serves one call even if its recall follows.
    async fn acquire(&self, node: &Arc<Node>, call: Acquire, want: Want) -> FsResult<Option<Hold>> {
        let answer = self.ask(&call).await;
        let outcome = answer.map(
            |Answer {
                 reply: Acquired { entry, epoch, audience, other_writers },
                 payload,
                 origin,
             }| {
                self.session.saw_epoch(epoch);
                let had_exclusive = node.state.lock().lease == Some(Lease::Exclusive);
                self.absorb(&entry, origin, true, |node, state, accepted| {
                    if !accepted {
                        return None;
                    }
                    (state.reported, state.other_writers) = (call.open, other_writers);
                    state.stopped_watching &= !call.watch;
                    state.watchers.granted(audience);
                    state.idle_sweeps = 0;
                    if !had_exclusive && !state.void && !payload.is_empty() {
                        self.data.keep(node.ino, state, [(0, payload)]);
                    }
                    let usable = want.is_met(state)
                        && !self.refuses(&want, state)
                        && self.session.trust().is_some();
                    if usable { Hold::take_steady(node, state) } else { None }
                })
            },
        );
        node.state.lock().acquiring = false;
        node.changed.notify_waiters();
        self.trim_data();
        outcome
    }
}
