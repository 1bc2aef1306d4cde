//! For each file that the kernel has: what size it may have, and how that is kept right. No I/O.

use std::ops::Range;
use std::sync::{Arc, Weak};

use fuser::RequestId;
use plait_proto::Attr;
use plait_proto::size::Openers;

use super::FAR;
use super::bounds::Bounds;
use super::probe::Identity;
use crate::in_flight::{Counted, InFlight};

/// A node stops watching a file after this many [costly](Watch::grown) announcements that nothing
/// here has used.
const COSTLY_ANNOUNCEMENTS: u8 = 16;
/// One costly announcement outweighs this many cheap ones.
const WEIGHT: u8 = 4;
/// An append that an announcement has overtaken comes right after it. So only this many of the
/// writes that follow one, and begin where the file has ended before, are suspected.
const CHECKED_WRITES: u8 = 16;

/// What an open file needs of the kernel's size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Need {
    /// It writes at offsets of its own, and its reads go to the daemon, which knows the real end.
    AtLeast,
    /// It appends, only reads, reads through the page cache, or is under a limit on file size.
    Exact,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
enum Mode {
    /// The kernel has the real size, and each announcement changes it.
    #[default]
    Watching,
    /// Replies no longer give the kernel the real size, but it does not have [`FAR`] yet.
    Leaving,
    Far,
}

/// A truncate that we have answered. Its thread goes on to clear the cached bytes from an offset.
#[derive(Clone, Copy)]
pub(super) struct Truncate {
    pub(super) thread: u32,
    pub(super) clears_from: u64,
    /// Its thread may have yet to wake and give the kernel a lower size.
    pub(super) is_unseen: bool,
}

/// A file that is open here.
#[derive(Default)]
pub(super) struct Watch {
    mode: Mode,
    opens: u32,
    /// The opens that need the exact size, and the calls that are making it exact.
    exact_users: u32,
    /// Each costly announcement adds [`WEIGHT`] to this, and each cheap one takes 1 away.
    cost: u8,
    /// How many nodes had the file open when its last growth was announced.
    openers: Openers,
    checked_writes: u8,
    /// What the kernel judges callers by, if that is known.
    identity: Option<Identity>,
    /// Counts the times that the node has stopped watching.
    departures: u64,
    /// This node has written the file since that was last looked at.
    is_written: bool,
    /// The thread that last wrote the file. It may have inherited its descriptor.
    pub(super) last_writer: u32,
    /// The bounds count a write that the kernel will count only when its whole call ends.
    pub(super) lags: bool,
    /// The thread that last extended the file, whose write the kernel may not have counted yet.
    pub(super) extender: u32,
    /// The greatest end of the answered writes whose calls may not have ended.
    answered_end: u64,
    /// The kernel has asked for pages of the file. With the size [`FAR`] it would take the end of
    /// the last page for data, and write that back.
    pub(super) is_paged: bool,
    /// Resolves when the last probe that was blocked has ended.
    pub(super) blocked_probe: Option<tokio::task::JoinHandle<()>>,
    /// The size that the blocked probes have given the kernel. Each probe's repair keeps its own.
    blocked_sizes: Vec<Weak<u64>>,
    /// The last truncate, until it is known to have ended. See [`clearing`](super::clearing).
    pub(super) truncate: Option<Truncate>,
    /// The unanswered requests that have the inode's lock, and clear nothing.
    pub(super) harmless_locks: InFlight,
    /// The unanswered writes, truncates and `fallocate`s.
    pub(super) resizes: InFlight,
    /// The truncates here that are announcing their cuts.
    pub(super) own_cuts: InFlight,
    /// Set while a task looks for announced sizes to take back: the greatest that it has yet to check.
    pub(super) size_to_recheck: Option<u64>,
    /// The size in the last [`Overriding`] reply, or 0 if the file was not open then.
    pub(super) overriding_size: u64,
    /// The request that the last [`Overriding`] reply was for, or 0 likewise.
    overriding_request: u64,
    /// The probes that are lowering the size.
    lowerings: InFlight,
    /// The requests before this one may come from calls that found a greater size.
    lowered_before: u64,
    /// The file has been opened for writing.
    pub(super) has_writer: bool,
    /// The file has been opened for writes that go through the kernel's pages.
    pub(super) has_cached_writer: bool,
    /// The cached bytes that must be dropped, because a truncate or a write may have cleared them.
    pub(super) cleared: Range<u64>,
    /// Taken to wait for the inode's lock, so that a file which is stuck costs few probes.
    pub(super) waiting_turn: Arc<tokio::sync::Mutex<()>>,
    /// The greatest size announced since the last cut.
    announced: u64,
    /// Counts the cuts. A size that was read before one must not be used after it.
    cuts: u32,
    /// A task that needs the inode's lock is under way.
    pub(super) has_task: bool,
    /// The size is to be made exact under the inode's lock, by this task or the next.
    pub(super) needs_correction: bool,
    /// Taken to change the kernel's size in any way but by a reply.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Watch {
    pub(super) fn open(&mut self, need: Need) {
        self.opens += 1;
        self.exact_users += u32::from(need == Need::Exact);
        if need == Need::Exact {
            self.cost = 0;
        }
    }

    /// Says whether that was the last.
    pub(super) fn close(&mut self, need: Need) -> bool {
        self.opens -= 1;
        self.exact_users -= u32::from(need == Need::Exact);
        self.opens == 0
    }

    pub(super) fn turn(&self) -> Arc<tokio::sync::Mutex<()>> {
        self.turn.clone()
    }

    /// A probe may clear pages past `size` for as long as the result is kept.
    pub(super) fn probe_blocked(&mut self, size: u64) -> Arc<u64> {
        let size = Arc::new(size);
        self.blocked_sizes.retain(|size| size.strong_count() > 0);
        self.blocked_sizes.push(Arc::downgrade(&size));
        size
    }

    pub(super) fn probe_clears_from(&self) -> Option<u64> {
        self.blocked_sizes.iter().filter_map(Weak::upgrade).map(|size| *size).min()
    }

    /// The thread is in no write, so the kernel has counted its last.
    pub(super) fn has_returned(&mut self, thread: u32) {
        // Every thread in another pid namespace has the number 0.
        if self.extender == thread && thread != 0 {
            self.lags = false;
        }
    }

    /// Whether someone has the turn.
    pub(super) fn is_changing(&self) -> bool {
        self.turn.try_lock().is_err()
    }

    pub(super) fn shows_real_size(&self) -> bool {
        self.mode == Mode::Watching
    }

    pub(super) fn needs_announcements(&self) -> bool {
        self.mode != Mode::Far || self.exact_users > 0
    }

    pub(super) fn was_far(&self) -> bool {
        self.departures > 0
    }

    pub(super) fn departures(&self) -> u64 {
        self.departures
    }

    pub(super) fn cuts(&self) -> u32 {
        self.cuts
    }

    pub(super) fn cut(&mut self) {
        (self.cuts, self.announced) = (self.cuts.wrapping_add(1), 0);
    }

    /// A reply is about to set the size, to a value that is not known yet.
    pub(super) fn overriding(&mut self, request: RequestId) {
        self.cut();
        (self.overriding_size, self.overriding_request) = (0, request.0);
    }

    /// Whether the kernel made this request before the one that last set its size. Reading ahead and
    /// asynchronous writes go on beside later calls, and do not show that those have ended.
    pub(super) fn has_overtaken(&self, request: RequestId) -> bool {
        request.0 < self.overriding_request
    }

    /// Whether the kernel's size may have fallen since the call that made this request looked at it.
    pub(super) fn may_have_shrunk_under(&self, request: RequestId) -> bool {
        request.0 < self.lowered_before || self.has_overtaken(request)
    }

    /// Keep the result while the size is lowered, and then take the inode's lock. `None` if no write
    /// can be under way.
    pub(super) fn lowering(&mut self) -> Option<Counted> {
        self.has_writer.then(|| {
            self.lowered_before = u64::MAX;
            self.lowerings.begin()
        })
    }

    /// A probe has the inode's lock for this request, or cannot get it. A write has that lock from
    /// its look at the size until it has made its requests.
    pub(super) fn probe_locked(&mut self, request: Option<RequestId>) {
        if self.lowered_before == u64::MAX && !self.lowerings.any() {
            self.lowered_before = request.map_or(0, |request| request.0);
        }
    }

    /// A thread's request fills pages, so that thread has left any truncate from before it.
    pub(super) fn paging(&mut self, thread: u32, request: RequestId) {
        self.is_paged = true;
        // Every thread in another pid namespace has the number 0.
        if thread != 0 && !self.has_overtaken(request) {
            self.truncate.take_if(|truncate| truncate.thread == thread);
        }
    }

    /// An announcement is costly if many nodes must answer it, or if this one is writing at the same
    /// time, so that writers wait for each other.
    pub(super) fn grown(&mut self, size: u64, openers: Openers) {
        (self.announced, self.openers) = (self.announced.max(size), openers);
        self.cost = match self.is_crowded() || self.resizes.any() {
            true => (COSTLY_ANNOUNCEMENTS * WEIGHT).min(self.cost + WEIGHT),
            // The task's lock is what keeps this node's writes back.
            false if self.has_task => self.cost,
            false => self.cost.saturating_sub(1),
        };
        self.checked_writes = 0;
    }

    pub(super) fn is_crowded(&self) -> bool {
        self.openers == Openers::Crowd
    }

    /// A thread's write counts as under way for as long as the result is kept.
    pub(super) fn writing(&mut self, thread: u32) -> Counted {
        (self.is_written, self.last_writer) = (true, thread);
        self.resizes.begin()
    }

    /// A write is about to be answered. Its thread makes the size at least `end` when it next runs.
    pub(super) fn answered(&mut self, end: u64) {
        self.answered_end = self.answered_end.max(end);
    }

    /// Whether this node has been writing the file since it was last asked.
    pub(super) fn take_written(&mut self) -> bool {
        std::mem::replace(&mut self.is_written, self.resizes.any())
    }

    pub(super) fn announced(&self) -> u64 {
        self.announced
    }

    pub(super) fn should_leave(&self) -> bool {
        self.mode == Mode::Watching
            && self.exact_users == 0
            && !self.is_paged
            && self.cost >= COSTLY_ANNOUNCEMENTS * WEIGHT
            && self.announced < FAR
    }

    /// Puts off the next try at leaving.
    pub(super) fn stay(&mut self) {
        self.cost = 0;
    }

    pub(super) fn leaving(&mut self, identity: Option<Identity>) {
        (self.mode, self.identity) = (Mode::Leaving, identity);
        self.departures += 1;
    }

    pub(super) fn left(&mut self) {
        self.mode = Mode::Far;
    }

    pub(super) fn resume(&mut self) {
        self.mode = Mode::Watching;
    }

    /// Whether the kernel would judge callers rightly without these attributes.
    pub(super) fn has_identity(&self, attr: &Attr) -> bool {
        self.identity == Some(Identity::of(attr))
    }

    /// The kernel may take these attributes, or may drop them.
    pub(super) fn offered(&mut self, attr: &Attr) {
        self.identity.take_if(|identity| *identity != Identity::of(attr));
    }

    /// Says whether a write at an earlier end is worth a look at its caller's flags.
    pub(super) fn check_write(&mut self) -> bool {
        self.checked_writes = self.checked_writes.saturating_add(1);
        self.checked_writes <= CHECKED_WRITES
    }

    pub(super) fn appended(&mut self) {
        (self.checked_writes, self.cost) = (0, 0);
    }
}

/// Counts the replies that set the kernel's size whatever has overtaken them. The counts wrap.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) struct Overriding {
    sent: u16,
    arrived: u16,
    /// The thread that the last one was for.
    thread: u32,
}

impl Overriding {
    pub(super) fn send(&mut self, thread: u32) {
        (self.sent, self.thread) = (self.sent.wrapping_add(1), thread);
    }

    pub(super) fn thread(self) -> u32 {
        self.thread
    }

    pub(super) fn is_on_its_way(self) -> bool {
        self.sent != self.arrived
    }

    /// The inode's lock has been taken since `earlier`, so the replies that had it have arrived.
    pub(super) fn arrive(&mut self, earlier: Self) {
        if self.sent == earlier.sent {
            self.arrived = earlier.sent;
        }
    }
}

#[derive(Default)]
pub(super) struct File {
    /// `None` until a reply has given the kernel the inode.
    pub(super) bounds: Option<Bounds>,
    pub(super) overriding: Overriding,
    /// A write has failed since the last truncate, so the kernel may have counted less than we have.
    pub(super) write_failed: bool,
    pub(super) watch: Option<Box<Watch>>,
}

impl File {
    /// A call has the inode's lock, so those that had it before have ended.
    pub(super) fn locked(&mut self) {
        self.overriding.arrive(self.overriding);
        self.watch.iter_mut().for_each(|watch| watch.truncate = None);
    }

    /// As [`locked`](Self::locked), for a call that is no write. A writer that was slow to take in
    /// its reply may have undone a lowering that a probe had seen.
    pub(super) fn writes_ended(&mut self) -> Option<()> {
        self.locked();
        let watch = self.watch.as_mut()?;
        watch.lags = false;
        let end = std::mem::take(&mut watch.answered_end);
        self.bounds.as_mut().filter(|it| it.ceiling() < end).map(|bounds| bounds.raising(end))
    }

    /// As [`locked`](Self::locked), for a call that had the lock when it made this request.
    pub(super) fn was_locked(&mut self, request: RequestId) {
        if !self.watch.as_ref().is_some_and(|watch| watch.has_overtaken(request)) {
            self.locked();
        }
    }

    /// Whether the kernel's size may be less than `size`, if only for a moment.
    pub(super) fn may_be_below(&self, size: u64) -> bool {
        self.watch.as_ref().is_some_and(|watch| watch.lags)
            || self.bounds.as_ref().is_some_and(|bounds| bounds.floor() < size)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_many_announcements(watch: &mut Watch) -> bool {
        (0..COSTLY_ANNOUNCEMENTS).for_each(|size| watch.grown(size.into(), Openers::Crowd));
        watch.should_leave()
    }

    #[test]
    fn only_a_later_request_shows_that_a_truncate_has_ended() {
        let requests: [fn(&mut File, u64); 2] = [
            |file, id| file.was_locked(RequestId(id)),
            |file, id| file.watch.as_mut().unwrap().paging(7, RequestId(id)),
        ];
        for request in requests {
            let truncate = Some(Truncate { thread: 7, clears_from: 100, is_unseen: true });
            let mut watch = Watch { truncate, ..Watch::default() };
            watch.overriding(RequestId(10));
            let mut file = File { watch: Some(watch.into()), ..File::default() };
            file.overriding.send(7);
            request(&mut file, 8);
            assert!(file.overriding.is_on_its_way());
            assert!(file.watch.as_ref().unwrap().truncate.is_some());
            request(&mut file, 12);
            assert!(file.watch.as_ref().unwrap().truncate.is_none());
        }
    }

    #[test]
    fn a_lowering_counts_for_every_write_until_the_next_lock_after_it() {
        let mut watch = Watch { has_writer: true, ..Watch::default() };
        let counts = |watch: &Watch| [8, 12].map(|id| watch.may_have_shrunk_under(RequestId(id)));
        let lowering = watch.lowering();
        watch.probe_locked(Some(RequestId(6)));
        drop(lowering);
        assert_eq!(counts(&watch), [true, true]);
        watch.probe_locked(Some(RequestId(10)));
        assert_eq!(counts(&watch), [true, false]);
    }

    #[test]
    fn an_answered_write_may_undo_a_lowering_until_the_next_lock() {
        let bounds = Some(Bounds::exactly(4096));
        let mut file = File { bounds, watch: Some(Box::default()), ..File::default() };
        file.watch.as_mut().unwrap().answered(4096);
        let mut sizes_after_a_cut = || {
            file.bounds.iter_mut().for_each(Bounds::lowering);
            file.bounds.iter_mut().for_each(|bounds| bounds.lowered(0));
            file.writes_ended();
            file.bounds.as_ref().unwrap().now()
        };
        assert_eq!([sizes_after_a_cut(), sizes_after_a_cut()], [0..=4096, 0..=0]);
    }

    #[test]
    fn among_few_only_a_node_that_often_writes_at_the_same_time_stops_watching() {
        let mut watch = Watch::default();
        let mut after_turns = |overlaps: &[bool]| {
            for overlaps in overlaps.iter().cycle().take(200) {
                let write = Some(watch.writing(7)).filter(|_| *overlaps);
                watch.grown(1, Openers::Few);
                drop(write);
            }
            watch.should_leave()
        };
        assert!(!after_turns(&[false]) && !after_turns(&[true, false, false, false, false]));
        assert!(after_turns(&[false, true]));
    }

    #[test]
    fn a_write_counts_in_every_period_that_it_touches() {
        let mut watch = Watch::default();
        let write = watch.writing(7);
        assert!(watch.take_written() && watch.take_written());
        drop(write);
        assert!(watch.take_written() && !watch.take_written());
    }

    #[test]
    fn only_a_node_that_needs_no_exact_size_stops_watching() {
        let mut watch = Watch::default();
        watch.open(Need::AtLeast);
        watch.open(Need::Exact);
        assert!(!after_many_announcements(&mut watch));
        assert!(!watch.close(Need::Exact) && watch.should_leave());
        watch.is_paged = true;
        assert!(!watch.should_leave());
        watch.is_paged = false;
        watch.leaving(None);
        assert!(watch.needs_announcements() && !watch.shows_real_size());
        watch.left();
        assert!(!watch.needs_announcements());
        watch.open(Need::Exact);
        assert!(watch.needs_announcements(), "from before it asks to watch again");
        watch.resume();
        assert!(!watch.close(Need::Exact) && !watch.should_leave());
    }
}
