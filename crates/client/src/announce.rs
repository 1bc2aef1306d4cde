//! Telling other nodes of the sizes that we give a file, and hearing of theirs; see
//! [`plait_proto::size`].

use std::pin::Pin;
use std::sync::{Arc, Weak};

use plait_proto::size::{Announce, Audience, Interest, Openers, Resized, SizeChange};
use plait_proto::{FsResult, Ino, Lease, Use};
use tokio::sync::Semaphore;

use crate::hold::Want;
use crate::{Client, Hold};

/// Announcements that wait for a dead watcher must leave room on the connection for heartbeats, and
/// for the calls by which this client answers those of others.
const MAX_GROWTHS: usize = 192;
/// A watcher can need an absent server to take a cut, which must hold up no other file's growth.
const MAX_CUTS: usize = 64;

/// The announcements that may be under way.
pub(crate) struct Announcements {
    growths: Semaphore,
    cuts: Semaphore,
}

impl Announcements {
    pub(crate) fn new() -> Self {
        Self { growths: Semaphore::new(MAX_GROWTHS), cuts: Semaphore::new(MAX_CUTS) }
    }
}

/// What the watchers of a file have been told.
pub struct Announced {
    pub change: SizeChange,
    /// We had one lease to write throughout, so no other node has cut the file meanwhile.
    pub kept_lease: bool,
}

/// Something above the client, such as the kernel, that keeps its own copy of open files' sizes.
pub trait SizeWatcher: Send + Sync + 'static {
    /// Brings the copy up to date. Another node's call waits for this, so it waits for no lease.
    fn resized(
        self: Arc<Self>,
        ino: Ino,
        change: SizeChange,
        openers: Openers,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>>;
    /// Whether it needs the next change too. It must not block, or call the client.
    fn interest(&self, ino: Ino) -> Interest;
    /// The MDS has forgotten which files we watch, so any of them may have changed unannounced.
    fn evicted(self: Arc<Self>);
}

/// What a writer knows of one file's watchers.
#[derive(Default)]
pub(crate) struct Watchers {
    audience: Audience,
    /// The watchers know that the file has reached this size.
    told: u64,
    /// Counts grants and cuts. An answer from before the last of them says nothing.
    generation: u32,
}

impl Watchers {
    pub(crate) fn granted(&mut self, audience: Audience) {
        *self = Self { audience, told: 0, generation: self.generation.wrapping_add(1) };
    }

    /// Whether the holder of a lease to write must announce the change.
    fn must_hear(&mut self, change: SizeChange) -> bool {
        match change {
            SizeChange::Grown(size) if size <= self.told => return false,
            SizeChange::Grown(_) => {}
            SizeChange::Cut => self.granted(self.audience),
        }
        self.audience == Audience::Watchers
    }

    fn heard(&mut self, change: SizeChange, audience: Audience) {
        self.audience = audience;
        if let SizeChange::Grown(size) = change {
            self.told = self.told.max(size);
        }
    }
}

impl Client {
    /// There can be one, and it comes before any other call.
    pub fn set_size_watcher(&self, watcher: Weak<dyn SizeWatcher>) {
        self.size_watcher.get_or_init(|| watcher);
    }

    pub(crate) fn size_watcher(&self) -> Option<Arc<dyn SizeWatcher>> {
        self.size_watcher.get()?.upgrade()
    }

    /// Returns once the other nodes that have the file open know of a change that we have made,
    /// and says what they were told, if they had to be. Its caller has no hold: the wait can last
    /// until a dead watcher is evicted.
    pub async fn announce(&self, ino: Ino, change: SizeChange) -> FsResult<Option<Announced>> {
        let node = self.table.get(ino);
        let (generation, change) = {
            let mut state = node.state.lock();
            // If the lease has gone, it may have gone to a new watcher.
            let writing = state.live_lease().is_some_and(Lease::writes);
            if !state.watchers.must_hear(change) && writing {
                return Ok(None);
            }
            // Writes within the file then need no announcement each.
            let known = SizeChange::Grown(if writing { state.size() } else { 0 });
            (state.watchers.generation, change.max(known))
        };
        // This node must not show the old size once another has shown the new.
        self.attr_changed(ino);
        let Announcements { growths, cuts } = &self.announcements;
        let _permit = if change == SizeChange::Cut { cuts } else { growths }.acquire().await;
        let audience = Box::pin(self.ask(&Announce { ino, change })).await?.reply;
        let mut state = node.state.lock();
        let is_current = state.watchers.generation == generation;
        if is_current {
            state.watchers.heard(change, audience);
        }
        let kept_lease = is_current && state.live_lease().is_some_and(Lease::writes);
        Ok(Some(Announced { change, kept_lease }))
    }

    /// Whether a call here is waiting for the MDS to grant a lease on the file.
    pub fn awaits_lease(&self, ino: Ino) -> bool {
        self.table.peek(ino).is_some_and(|node| node.state.lock().acquiring)
    }

    /// The size of a file, if we have the Exclusive lease on it.
    pub fn own_size(&self, ino: Ino) -> Option<u64> {
        let node = self.table.peek(ino)?;
        let state = node.state.lock();
        (state.live_lease() == Some(Lease::Exclusive)).then(|| state.size())
    }

    /// Makes sure that the MDS tells us of the new sizes of a file that is open here. The watcher
    /// must show its interest from before the call.
    pub async fn watch_size(&self, ino: Ino) -> FsResult<()> {
        let node = self.table.get(ino);
        {
            let state = node.state.lock();
            let is_known = state.live_lease().is_some() || state.reported != Use::Closed;
            if is_known && !state.stopped_watching {
                return Ok(());
            }
        }
        Box::pin(self.hold(&node, Want { watch: true, ..Want::READ })).await.map(drop)
    }

    /// Keeps other nodes from changing the size of a file that is open here, and makes us a watcher.
    pub async fn hold_size(&self, ino: Ino) -> FsResult<Hold> {
        let want = Want { must_cache: true, mapped: true, watch: true, ..Want::READ };
        self.hold(&self.table.get(ino), want).await
    }

    pub(crate) async fn resized(
        &self,
        Resized { ino, change, grant, openers }: Resized,
    ) -> Interest {
        let watcher = self.size_watcher();
        if let Some(watcher) = watcher.clone() {
            watcher.resized(ino, change, openers).await;
        }
        let Some(node) = self.table.peek(ino) else { return Interest::Watching };
        let mut state = node.state.lock();
        // A grant that crosses the answer would leave the two sides with different ideas.
        if state.acquiring || state.grant != grant || state.lease.is_some_and(Lease::caches) {
            return Interest::Watching;
        }
        let interest = watcher.map_or(Interest::Stopped, |watcher| watcher.interest(ino));
        state.stopped_watching |= interest == Interest::Stopped;
        interest
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_size_is_announced_once_and_again_after_a_cut() {
        let mut watchers = Watchers::default();
        assert!(!watchers.must_hear(SizeChange::Grown(10)) && !watchers.must_hear(SizeChange::Cut));
        watchers.granted(Audience::Watchers);
        assert!(watchers.must_hear(SizeChange::Grown(10)));
        assert!(watchers.must_hear(SizeChange::Grown(5)), "10 is still on its way");
        watchers.heard(SizeChange::Grown(10), Audience::Watchers);
        assert!(!watchers.must_hear(SizeChange::Grown(10)));
        assert!(watchers.must_hear(SizeChange::Cut) && watchers.must_hear(SizeChange::Grown(5)));
        watchers.heard(SizeChange::Grown(5), Audience::Nobody);
        assert!(!watchers.must_hear(SizeChange::Grown(20)));
    }
}
