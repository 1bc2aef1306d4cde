//! Takes in the sizes that other nodes give a file, and tells them of cuts.

use std::pin::Pin;
use std::sync::Arc;
use std::time::Duration;

use plait_client::SizeWatcher;
use plait_proto::size::{Interest, Openers, SizeChange};
use plait_proto::{FsResult, Ino};
use tokio::time::{sleep, timeout};

use super::table::{File, Need, Watch};
use super::{LOOK_AGAIN, LOWERING_TIMEOUT, Sizes};

/// The page that a probe waits for may itself wait for the announcer's kernel, which writes no
/// page back during a truncate.
const BLOCKED_PROBE_TIMEOUT: Duration = Duration::from_millis(500);
/// A lease that takes this long may need a page from the announcer, likewise.
const SLOW_LEASE: Duration = Duration::from_millis(50);

impl Sizes {
    /// Tells the other nodes of a truncate here.
    pub(crate) async fn announce_truncate(&self, ino: Ino, change: SizeChange) -> FsResult<()> {
        let begin = |watch: &mut Watch| {
            watch.cut();
            watch.own_cuts.begin()
        };
        let _cut = (change == SizeChange::Cut).then(|| self.with_watch(ino, begin));
        self.client.announce(ino, change).await.map(drop)
    }

    /// For a size that was announced beside a cut, and may have reached the watchers after it. The
    /// write does not wait for this, since the watchers may be waiting for the write.
    pub(super) fn retract_if_cut(self: &Arc<Self>, ino: Ino, size: u64) {
        let is_first = |watch: &mut Watch| {
            let earlier = watch.size_to_recheck;
            watch.size_to_recheck = earlier.max(Some(size));
            earlier.is_none()
        };
        if self.with_watch(ino, is_first) != Some(true) {
            return;
        }
        let (sizes, open) = (self.clone(), self.watch(ino, Need::AtLeast));
        let next = |watch: &mut Watch| {
            let size = watch.size_to_recheck.filter(|size| *size > 0);
            watch.size_to_recheck = size.map(|_| 0);
            size
        };
        self.client.start(async move {
            while let Some(size) = sizes.with_watch(ino, next).flatten() {
                if sizes.client.getattr(ino).await.is_ok_and(|found| found.attr.size < size) {
                    drop(sizes.client.announce(ino, SizeChange::Cut).await);
                }
            }
            drop(open);
        });
    }

    /// Also returns when the file has been closed.
    async fn until(&self, ino: Ino, is_so: impl Fn(&mut Watch) -> bool) {
        while self.with_watch(ino, &is_so) == Some(false) {
            sleep(LOOK_AGAIN).await;
        }
    }

    async fn take_cut(self: Arc<Self>, ino: Ino) {
        drop(self.refresh(ino).await);
        // The announcer must not extend the file again before the probe has its page.
        if let Some(probe) = self.with(ino, |file| file.watch.as_mut()?.blocked_probe.take()) {
            drop(timeout(BLOCKED_PROBE_TIMEOUT, probe).await);
        }
        // A write that began before the cut raises the size again as it ends.
        if self.with_watch(ino, |watch| watch.has_writer) == Some(true) {
            self.correct_later(ino);
            let lacks_lease = async {
                sleep(SLOW_LEASE).await;
                while !self.client.awaits_lease(ino) {
                    sleep(SLOW_LEASE).await;
                }
            };
            tokio::select! {
                _ = timeout(LOWERING_TIMEOUT, self.until(ino, |watch| !watch.has_task)) => {}
                () = lacks_lease => {}
            }
        }
    }

    async fn take_announcement(self: Arc<Self>, ino: Ino, change: SizeChange, openers: Openers) {
        let note = |watch: &mut Watch| match change {
            SizeChange::Grown(size) => watch.grown(size, openers),
            SizeChange::Cut => watch.cut(),
        };
        if self.with_watch(ino, note).is_none() {
            return;
        }
        let is_overridable = !self.await_overriding(ino).await;
        match change {
            SizeChange::Cut if self.is_far(ino) => {}
            SizeChange::Cut => {
                // The kernel takes no size during its own truncate, whose announcement may be
                // waiting behind this one. That truncate's reply will have the size.
                let is_cutting = |watch: &mut Watch| watch.own_cuts.any();
                tokio::select! {
                    _ = plait_host::spawn(self.clone().take_cut(ino)) => {}
                    () = self.until(ino, is_cutting) => {}
                }
            }
            SizeChange::Grown(size) => {
                let _turn = self.turn(ino).await;
                self.raise_unless_cut(ino, size).await;
            }
        }
        if is_overridable {
            self.may_be_overridden(ino);
        } else if self.with_watch(ino, |watch| watch.should_leave()) == Some(true) {
            self.stop_watching(ino);
        }
    }
}

impl SizeWatcher for Sizes {
    fn resized(
        self: Arc<Self>,
        ino: Ino,
        change: SizeChange,
        openers: Openers,
    ) -> Pin<Box<dyn Future<Output = ()> + Send>> {
        Box::pin(self.take_announcement(ino, change, openers))
    }

    fn interest(&self, ino: Ino) -> Interest {
        match self.with_watch(ino, |watch| watch.needs_announcements()) {
            Some(false) => Interest::Stopped,
            Some(true) | None => Interest::Watching,
        }
    }

    fn evicted(self: Arc<Self>) {
        let is_watched = |file: &File| file.watch.as_ref().is_some_and(|w| w.shows_real_size());
        let mut watched = Vec::new();
        for shard in self.files.each() {
            watched.extend(shard.iter().filter(|(_, file)| is_watched(file)).map(|(ino, _)| *ino));
        }
        for ino in watched {
            let sizes = self.clone();
            self.client.start(async move { drop(sizes.make_exact(ino).await) });
        }
    }
}
