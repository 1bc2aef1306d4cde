//! Writes that go on after their callers have died. No later write may land beneath one.
//!
//! On this node, later writes wait for them. Under an Exclusive lease so do other nodes, since the
//! write keeps its hold. A Direct lease is shared, so there the MDS is told, and it recalls the
//! leases of the other nodes before the caller is let go.

use std::pin::{Pin, pin};
use std::time::Duration;

use plait_proto::mds::Abandon;
use plait_proto::{FsError, FsResult, Ino, Lease};
use tokio::time::timeout;

use crate::cancel::{cancelled, detain, is_cancelled, shielded, unless_cancelled};
use crate::{Client, Hold};

/// A dying process is let go after this long, even if the MDS or another node has not answered.
const ABANDON_TIMEOUT: Duration = Duration::from_millis(500);

impl Client {
    /// Runs `write` after the writes of dead callers. If its own caller dies, it becomes one of them.
    pub(crate) async fn after_abandoned_writes<T, F: Future<Output = FsResult<T>>>(
        &self,
        hold: &Hold,
        mut write: Pin<&mut F>,
    ) -> FsResult<T> {
        let node = &hold.node;
        unless_cancelled(pin!(node.wait_until(|state| !state.has_abandoned_writes()))).await?;
        // A call of several writes, such as a copy, must not begin another once its caller has gone.
        if is_cancelled() {
            return Err(FsError::Interrupted);
        }
        tokio::select! {
            biased;
            written = &mut write => return written,
            () = cancelled() => {}
        }
        node.state.lock().file_data().abandoned_writes += 1;
        let written = tokio::select! {
            biased;
            written = &mut write => written,
            () = Box::pin(self.keep_others_back(hold)), if hold.lease == Lease::Direct => write.await,
        };
        node.state.lock().file_data().abandoned_writes -= 1;
        node.changed.notify_waiters();
        written
    }

    async fn keep_others_back(&self, hold: &Hold) {
        let detained = detain();
        let told = hold.node.state.lock().file_data().abandon.get_or_insert_default().clone();
        self.surrender(&hold.node);
        let tell = async || drop(shielded(self.ask(&Abandon(hold.node.ino))).await);
        let mut telling = pin!(told.get_or_init(tell));
        let is_late = timeout(ABANDON_TIMEOUT, &mut telling).await.is_err();
        drop(detained);
        if is_late {
            telling.await;
        }
    }

    /// Comes before a lock is freed, since its next holder may write the same bytes.
    pub(crate) async fn await_abandoned_writes(&self, ino: Ino) {
        if let Some(node) = self.table.peek(ino) {
            node.wait_until(|state| !state.has_abandoned_writes()).await;
        }
    }
}
