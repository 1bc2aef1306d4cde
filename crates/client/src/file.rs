//! Open files: opening and closing them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use plait_host::Instant;
use plait_proto::lock::Owner;
use plait_proto::{Attr, FsError, FsResult, Ino, SETGID, Stamp, Use};

use crate::Client;
use crate::hold::Want;
use crate::node::Node;
use crate::read_ahead::ReadAhead;

/// FUSE reports the last close only after `close` or `wait` has returned, and the MDS hears of it
/// a moment later. So a file that seems to be running, or open for writing, is given this long.
const RELEASE_TIMEOUT: Duration = Duration::from_millis(500);
const FIRST_RETRY: Duration = Duration::from_millis(2);

/// An open file. It must be given to [`Client::close`].
pub struct File {
    pub(crate) id: FileId,
    pub(crate) node: Arc<Node>,
    pub(crate) writable: bool,
    usage: Use,
    /// Writes lost before the open are not this opener's to hear of.
    failures: u32,
    lost_locks: u32,
    lost: Stamp,
    pub(crate) ahead: Mutex<ReadAhead>,
    pub(crate) closed: AtomicBool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct FileId(pub u64);

impl File {
    pub fn ino(&self) -> Ino {
        self.node.ino
    }

    pub fn is_writable(&self) -> bool {
        self.writable
    }

    /// The attributes as last known, if the file is setgid.
    pub fn attr_if_setgid(&self) -> Option<Attr> {
        self.node.state.lock().attr.as_ref().filter(|attr| attr.mode & SETGID != 0).cloned()
    }

    /// Fails, for good, once writes to the file have been lost while it was open.
    pub(crate) fn check(&self) -> FsResult<()> {
        let state = self.node.state.lock();
        // After an eviction the loss is certain some time before it is recorded.
        let doomed = state.void && state.written.is_some();
        match (state.lost > self.lost, doomed) {
            (true, _) => Err(FsError::ChangesLost),
            (_, true) => Err(FsError::Evicted),
            _ => state.failure_since(self.failures),
        }
    }

    /// Fails, for good, once locks on the file have been lost while it was open.
    pub(crate) fn check_locks(&self) -> FsResult<()> {
        let kept = self.node.state.lock().lost_locks == self.lost_locks;
        if kept { Ok(()) } else { Err(FsError::Evicted) }
    }
}

impl Client {
    pub async fn open(&self, ino: Ino, writable: bool) -> FsResult<File> {
        self.open_for(ino, if writable { Use::Writing } else { Use::Reading }).await
    }

    /// Under a lease that allows it, the MDS is not told: it finds out if it ever recalls.
    pub async fn open_for(&self, ino: Ino, usage: Use) -> FsResult<File> {
        if usage == Use::Writing {
            self.check_writable()?;
        }
        let node = self.table.get(ino);
        if usage == Use::Running && node.state.lock().writers > 0 {
            // A writer here would hide the program from the MDS. If it stays, the kernel refuses.
            let closed = node.wait_until(|state| state.writers == 0);
            drop(Box::pin(tokio::time::timeout(RELEASE_TIMEOUT, closed)).await);
        }
        let (mut pause, mut deadline) = (FIRST_RETRY, None);
        loop {
            let result = self.try_open(node.clone(), usage).await;
            if !matches!(result, Err(FsError::TextBusy)) {
                return result;
            }
            let deadline = *deadline.get_or_insert_with(|| Instant::now() + RELEASE_TIMEOUT);
            if Instant::now() >= deadline {
                return result;
            }
            tokio::time::sleep_until(deadline.min(Instant::now() + pause)).await;
            pause *= 2;
        }
    }

    async fn try_open(&self, node: Arc<Node>, usage: Use) -> FsResult<File> {
        // It counts as a reader until it has its lease, so that no recall's answer can claim a
        // writer or a program that the MDS is about to refuse.
        node.state.lock().readers += 1;
        let mut file = File {
            id: FileId(plait_host::serial()),
            ahead: Mutex::new(ReadAhead::new(self.data.streams.clone())),
            closed: AtomicBool::new(false),
            node,
            writable: false,
            usage: Use::Reading,
            failures: 0,
            lost_locks: 0,
            lost: Stamp::default(),
        };
        let want = match usage {
            // A truncate by name opens the file.
            Use::Writing => Want::WRITE.blocking_above(),
            // Under Direct, others open the file for writing without asking.
            Use::Running => Want { must_cache: true, ..Want::READ },
            Use::Reading | Use::Closed => Want::READ,
        };
        let hold = self.hold(&file.node, Want { opening: usage, ..want }).await;
        let hold = hold.inspect_err(|_| self.count_out(&file))?;
        let mut state = hold.node.state.lock();
        (file.usage, file.writable) = (usage, usage == Use::Writing);
        state.readers -= u32::from(file.writable);
        state.writers += u32::from(file.writable);
        state.runners += u32::from(usage == Use::Running);
        (file.failures, file.lost_locks, file.lost) =
            (state.failures, state.lost_locks, state.lost);
        Ok(file)
    }

    fn count_out(&self, file: &File) {
        let mut state = file.node.state.lock();
        *if file.writable { &mut state.writers } else { &mut state.readers } -= 1;
        state.runners -= u32::from(file.usage == Use::Running);
        let dead = state.attr.as_ref().is_some_and(|attr| attr.nlink == 0);
        if file.writable || dead || state.acquiring || state.open() < state.reported {
            self.returns.review(file.node.clone());
        }
        if file.writable && state.writers == 0 {
            file.node.changed.notify_waiters();
        }
    }

    /// What `close` does for each descriptor: the servers get the data, and `owner` loses its
    /// `fcntl` locks on the file.
    pub async fn flush(&self, file: &File, owner: Option<Owner>) -> FsResult<()> {
        let unlock = self.descriptor_closing(file, owner);
        let mut flushed = Ok(());
        if file.writable {
            flushed = self.flush_unless_cancelled(&file.node).await;
            self.note_closing(&file.node);
        }
        let unlocked = self.descriptor_closed(file, unlock).await;
        if file.writable { file.check().and(flushed).and(unlocked) } else { unlocked }
    }

    /// Ends the use of `file`, once no descriptor or mapping is left.
    pub async fn close(&self, file: &File) {
        if file.closed.swap(true, Relaxed) {
            return;
        }
        if let Err(error) = self.file_closed(file).await {
            tracing::warn!(ino = %file.ino(), "cannot release locks: {error}");
        }
        if file.writable {
            self.flush_at_close(&file.node).await;
        }
        self.count_out(file);
    }

    /// Counts as a read, for atime.
    pub fn touch(&self, file: &File) {
        self.accessed(file.ino(), &mut file.node.state.lock());
    }
}
