//! What the client knows of one inode, and the rules for believing it. No I/O.

mod clock;

use std::sync::atomic::AtomicBool;
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use plait_proto::{
    Attr, Cookie, Entry, FsError, FsResult, Holding, Ino, Lease, SessionId, Stamp, Timestamp, Use,
};
use tokio::sync::Notify;

pub(crate) use self::clock::Clock;
use crate::announce::Watchers;
use crate::data_cache::FileData;
use crate::layouts::Layouts;
use crate::names::Names;
use crate::pages::Pages;
use crate::siblings::Siblings;

pub(crate) struct Node {
    pub ino: Ino,
    pub state: Mutex<State>,
    /// Rung when anything that someone may wait for has changed.
    pub changed: Notify,
    /// Made at their first use, because most inodes are only ever looked up.
    locks: OnceLock<Box<DataLocks>>,
    /// Used since the evictor last came by.
    pub used: AtomicBool,
}

#[derive(Default)]
pub(crate) struct DataLocks {
    /// Shared by reads and writes; exclusive to cut or punch. Taken after a hold, never before.
    pub io: tokio::sync::RwLock<()>,
    /// Keeps commits in order, and apart from promotion.
    pub committing: tokio::sync::Mutex<()>,
    /// Shared by writes that a limit applies to; exclusive to ask for an allowance.
    pub spending: tokio::sync::RwLock<()>,
}

impl Node {
    pub(crate) fn new(ino: Ino, floor: Stamp, clock: Arc<Clock>) -> Self {
        Self {
            ino,
            state: Mutex::new(State { floor, clock: Some(clock), ..State::default() }),
            changed: Notify::new(),
            locks: OnceLock::new(),
            used: AtomicBool::new(true),
        }
    }

    pub(crate) fn locks(&self) -> &DataLocks {
        self.locks.get_or_init(Box::default)
    }

    /// Calls `ready` under the lock until it says yes.
    pub(crate) async fn wait_until(&self, mut ready: impl FnMut(&mut State) -> bool) {
        loop {
            let changed = self.changed.notified();
            if ready(&mut self.state.lock()) {
                return;
            }
            changed.await;
        }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Phase {
    #[default]
    Steady,
    /// The lease is on its way back. Nothing new starts under it.
    Leaving,
    /// As `Leaving`, but the cache above is being emptied, and may have to write to do so.
    Revoking,
}

/// What the Exclusive holder has done that the MDS has not been told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Written {
    pub size: u64,
    pub time: Timestamp,
    /// The size that can be claimed without showing bytes that are still here.
    pub landed: u64,
}

#[derive(Default)]
pub(crate) struct State {
    /// The client's. A node always has it.
    clock: Option<Arc<Clock>>,
    pub lease: Option<Lease>,
    pub phase: Phase,
    /// Nothing cached under the lease holds: its session was evicted, or the MDS has lost changes.
    pub void: bool,
    pub session: SessionId,
    /// The latest grant that the MDS has on record for us.
    pub grant: Stamp,
    /// Grants up to this one have been given back, perhaps before they arrived.
    pub floor: Stamp,
    /// We have had a lease, without a break, from this moment.
    pub since: Stamp,
    pub acquiring: bool,
    /// Someone is waiting for the lease.
    pub recalled: bool,
    pub holds: u32,
    /// How many of them are [`Lent`](crate::Lent).
    pub lent_holds: u16,

    pub readers: u32,
    pub writers: u32,
    /// The readers that run it as a program.
    pub runners: u32,
    /// As in [`Acquired::other_writers`](plait_proto::mds::Acquired::other_writers).
    pub other_writers: bool,
    /// How the MDS believes that we have it open.
    pub reported: Use,
    /// The MDS no longer tells us of the sizes that others give the file.
    pub stopped_watching: bool,
    pub watchers: Watchers,

    /// The latest that the MDS has told us, kept without a lease too: the reply to our own change
    /// can overtake an older grant.
    pub attr: Option<Attr>,
    pub attr_stamp: Stamp,
    /// Our own changes to `attr` whose replies we lack. Others may see them already.
    pub altering: u32,
    /// The last read under this lease, whether or not it advanced the atime.
    pub last_read: Timestamp,

    pub names: Names,
    /// When we last changed this directory, and the names that we are changing now.
    pub changed_at: Stamp,
    pub changing: Vec<Cookie>,
    /// Counts the times that a name here was looked up. It wraps.
    pub name_uses: u32,
    pub siblings: Option<Box<Siblings>>,
    /// The directory that has this inode among its `siblings`.
    pub home: Option<Ino>,
    /// One file that keeps changing says nothing of its siblings.
    pub recall_counted: bool,

    pub data: Option<Box<FileData>>,
    /// Set once the cache above has pages under this lease, and for a moment after earlier ones.
    pub pages: Option<Box<Pages>>,
    pub old_pages: Option<Box<Pages>>,
    pub written: Option<Written>,
    pub timed_flush: bool,
    pub lost_writes: bool,
    /// Counts the times that writes were lost; `failure` says why they last were.
    pub failures: u32,
    /// How many of them a sync of the whole mount has reported.
    pub failures_synced: u32,
    pub failure: Option<Box<FsError>>,
    /// Counts the times that locks were lost.
    pub lost_locks: u32,
    /// The latest [`Attr::lost`] that we have heard of.
    pub lost: Stamp,
    /// A change of ours was lost, and no `fsync` here has failed for that yet.
    pub owes_error: bool,
    /// Sweeps for idle leases since this one was last used to write, or under Direct at all.
    pub idle_sweeps: u8,

    /// What the table has counted for this node.
    pub counted: (u64, bool),
}

impl State {
    /// The time to give to what happens now.
    pub(crate) fn now(&self) -> Timestamp {
        self.clock.as_ref().map(|clock| clock.now()).unwrap_or_default()
    }

    pub(crate) fn open(&self) -> Use {
        match (self.writers, self.runners, self.readers) {
            (1.., _, _) => Use::Writing,
            (_, 1.., _) => Use::Running,
            (_, _, 1..) => Use::Reading,
            _ => Use::Closed,
        }
    }

    pub(crate) fn live_lease(&self) -> Option<Lease> {
        self.lease.filter(|_| !self.void)
    }

    /// Right in all but size and times under any lease.
    pub(crate) fn leased_attr(&self) -> Option<&Attr> {
        self.live_lease().and(self.attr.as_ref())
    }

    /// False while another node may have seen a change of ours that `attr` lacks. Under Exclusive
    /// none can: the MDS asks us for the attributes.
    pub(crate) fn is_current(&self) -> bool {
        self.altering == 0 || self.lease == Some(Lease::Exclusive)
    }

    pub(crate) fn has_abandoned_writes(&self) -> bool {
        self.data.as_ref().is_some_and(|data| data.abandoned_writes > 0)
    }

    pub(crate) fn size(&self) -> u64 {
        let committed = self.attr.as_ref().map_or(0, |attr| attr.size);
        committed.max(self.written.map_or(0, |written| written.size))
    }

    /// The attributes with our own writes in, if the lease lets us know them all.
    pub(crate) fn view(&self) -> Option<Attr> {
        self.live_lease().filter(|lease| lease.caches())?;
        let mut attr = self.attr.clone()?;
        attr.file_mut().into_iter().for_each(|file| file.buffered_bytes = 0);
        if let Some(written) = self.written {
            attr.wrote(written.size, written.time, self.now());
            if let Some((objects, data)) = attr.objects_mut().zip(self.data.as_ref()) {
                data.blocks
                    .iter()
                    .for_each(|(stripe, blocks)| objects.set_blocks(*stripe, *blocks));
            }
            // Tools take a file with too few blocks for a sparse one.
            if let Some((file, data)) = attr.file_mut().zip(self.data.as_ref()) {
                file.buffered_bytes = data.unlanded_bytes();
            }
        }
        Some(attr)
    }

    /// The time to give a write made now.
    pub(crate) fn write_time(&self) -> Timestamp {
        let file = self.attr.as_ref().and_then(Attr::file);
        let floors = [file.map(|file| file.written), self.written.map(|written| written.time)];
        let now = self.now();
        floors.into_iter().flatten().fold(now, |time, floor| time.after(floor.credible(now)))
    }

    /// Records a write, or an extension, that reaches `end`.
    pub(crate) fn wrote(&mut self, end: u64) -> &mut Written {
        let (size, time) = (self.size().max(end), self.write_time());
        let landed = self.written.map_or(0, |written| written.landed);
        self.idle_sweeps = 0;
        self.written.insert(Written { size, time, landed })
    }

    pub(crate) fn fail(&mut self, error: FsError) {
        self.failures = self.failures.wrapping_add(1);
        self.failure = Some(Box::new(error));
    }

    pub(crate) fn failure_since(&self, failures: u32) -> FsResult<()> {
        match &self.failure {
            Some(error) if self.failures != failures => Err((**error).clone()),
            _ => Ok(()),
        }
    }

    pub(crate) fn learn(&mut self, entry: &Entry, layouts: &Layouts) {
        self.lost = self.lost.max(entry.attr.lost);
        if entry.stamp <= self.attr_stamp {
            return;
        }
        let mut attr = entry.attr.clone();
        match (attr.file_mut(), self.attr.as_ref().and_then(Attr::file)) {
            (Some(new), Some(old)) if new.layout == old.layout => new.layout = old.layout.clone(),
            (Some(new), _) => layouts.share(&mut new.layout),
            (None, _) => {}
        }
        // Our last read may not have reached the MDS yet.
        if let Some(old) = self.attr.as_ref().filter(|old| old.atime == old.read) {
            attr.accessed(old.read, self.now());
        }
        (self.attr, self.attr_stamp) = (Some(attr), entry.stamp);
    }

    /// Takes the grant in `entry`, unless it has been overtaken.
    pub(crate) fn accept(&mut self, entry: &Entry, session: SessionId) -> Accepted {
        let Some(lease) = entry.grant.filter(|_| entry.stamp > self.grant) else {
            return Accepted::No;
        };
        self.grant = entry.stamp;
        // The MDS recalls before it changes a lease in any other way.
        let follows = self
            .lease
            .is_none_or(|held| held == lease || lease == Lease::Exclusive && held.caches());
        if entry.stamp <= self.floor || !follows {
            return Accepted::MustReturn;
        }
        if self.lease.replace(lease).is_none() {
            self.since = entry.stamp;
        }
        self.stopped_watching &= !lease.caches();
        if !self.void {
            self.session = session;
        }
        Accepted::Yes
    }

    /// Whether what the MDS said of this directory's names at `stamp` is still so.
    pub(crate) fn names_hold(&self, stamp: Stamp) -> bool {
        self.live_lease().is_some() && stamp >= self.since && stamp >= self.changed_at
    }

    /// What we have now, which the MDS is about to be told.
    pub(crate) fn report(&mut self, ino: Ino) -> Holding {
        self.reported = self.open();
        let lost_writes = self.lease.is_none() && std::mem::take(&mut self.lost_writes);
        Holding {
            ino,
            stamp: self.grant,
            lease: self.lease,
            open: self.reported,
            lost_writes,
            abandoned_writes: false,
        }
    }

    /// What a restarted MDS must be told. A void lease counts while its session lasts, since
    /// nothing fences the writes that are in flight under it.
    pub(crate) fn claim(&self, ino: Ino, session: SessionId) -> Option<Holding> {
        let (lease, open) = (self.lease.filter(|_| self.session == session), self.reported);
        (lease.is_some() || open != Use::Closed).then_some(Holding {
            ino,
            stamp: self.grant,
            lease,
            open,
            lost_writes: false,
            abandoned_writes: lease == Some(Lease::Direct) && self.has_abandoned_writes(),
        })
    }

    pub(crate) fn weight(&self) -> u64 {
        // The node, and its places in our table, in the evictor's queue and in the cache above.
        let fixed = size_of::<Node>() + size_of::<DataLocks>() + 256;
        let data = self.data.as_ref().map_or(0, |_| size_of::<FileData>() + 512);
        let attr = self.attr.as_ref().map_or(0, |attr| attr.weight() - size_of::<Attr>());
        let siblings = self.siblings.as_ref().map_or(0, |siblings| siblings.bytes());
        (fixed + data + attr) as u64 + self.names.bytes() + siblings
    }
}

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Accepted {
    Yes,
    No,
    /// The MDS believes that we have a lease which we cannot use.
    MustReturn,
}
