//! Open files: opening and closing them.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use plait_proto::lock::Owner;
use plait_proto::{FsError, FsResult, Ino, Stamp};

use crate::Client;
use crate::hold::Want;
use crate::node::Node;
use crate::read_ahead::ReadAhead;

/// An open file. It must be given to [`Client::close`].
pub struct File {
    pub(crate) id: FileId,
    pub(crate) node: Arc<Node>,
    pub(crate) writable: bool,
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
    /// Under a lease that allows it, the MDS is not told: it finds out if it ever recalls.
    pub async fn open(&self, ino: Ino, writable: bool) -> FsResult<File> {
        if writable {
            self.check_writable()?;
        }
        let node = self.table.get(ino);
        {
            let mut state = node.state.lock();
            *if writable { &mut state.writers } else { &mut state.readers } += 1;
        }
        let mut file = File {
            id: FileId(plait_host::serial()),
            ahead: Mutex::new(ReadAhead::new(self.data.streams.clone())),
            closed: AtomicBool::new(false),
            node,
            writable,
            failures: 0,
            lost_locks: 0,
            lost: Stamp::default(),
        };
        // A truncate by name opens the file.
        let want = if writable { Want::WRITE.blocking_above() } else { Want::READ };
        match self.hold(&file.node, want).await {
            Ok(hold) => {
                let state = hold.node.state.lock();
                (file.failures, file.lost_locks, file.lost) =
                    (state.failures, state.lost_locks, state.lost);
                Ok(file)
            }
            Err(error) => {
                self.count_out(&file);
                Err(error)
            }
        }
    }

    fn count_out(&self, file: &File) {
        let mut state = file.node.state.lock();
        *if file.writable { &mut state.writers } else { &mut state.readers } -= 1;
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
