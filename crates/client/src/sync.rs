//! Making a file, or all that was written here, survive a power loss.

use std::pin::pin;
use std::sync::Arc;

use futures_util::{StreamExt, stream};
use plait_proto::mds::Sync;
use plait_proto::oss::Stat;
use plait_proto::{FsError, FsResult, Ino, Lease, Stripe};

use crate::cancel::unless_cancelled;
use crate::hold::Want;
use crate::losses::{Asker, Record};
use crate::node::{Node, Phase};
use crate::objects::all;
use crate::{Client, File};

const SYNCS_AT_ONCE: usize = 32;

impl Client {
    /// Makes all that any node has written to the file so far survive a power loss.
    pub async fn fsync(&self, file: &File) -> FsResult<()> {
        self.sync_file(file, Asker::User).await.map(drop)
    }

    /// Makes every change to names and attributes so far survive a power loss.
    pub async fn sync_directory(&self, ino: Ino) -> FsResult<()> {
        self.sync_names(ino, Asker::User).await.map(drop)
    }

    /// Syncs a file, or without one a directory, and fails for as long as it may lack changes.
    pub async fn vouch(&self, ino: Ino, file: Option<&File>) -> FsResult<()> {
        let record = match file {
            Some(file) => self.sync_file(file, Asker::Onlooker).await?,
            None => self.sync_names(ino, Asker::Onlooker).await?,
        };
        if record == Record::Clean { Ok(()) } else { Err(FsError::ChangesLost) }
    }

    /// Syncs each file that is being written here, or has been and is still leased. As `syncfs`
    /// does, it also fails once for writes that were lost before.
    pub async fn sync_all(&self) -> FsResult<()> {
        let is_written = |node: &Arc<Node>| {
            let state = node.state.lock();
            let wrote = state.data.as_ref().is_some_and(|data| data.reach > 0);
            wrote || state.writers > 0 || state.lease.is_some_and(Lease::writes)
        };
        let written = self.table.all().into_iter().filter(is_written);
        let syncs = Vec::from_iter(written.map(|node| self.sync_node(node)));
        let mut results: Vec<_> =
            stream::iter(syncs).buffer_unordered(SYNCS_AT_ONCE).collect().await;
        results.push(self.sync_names(Ino::ROOT, Asker::Onlooker).await.map(drop));
        self.table.all().iter().for_each(|node| self.keep_failure(node));
        results.extend(self.unreported.lock().take().map(Err));
        results.into_iter().filter(|result| *result != Err(FsError::Stale)).collect()
    }

    /// Keeps a failure for the next [`sync_all`](Self::sync_all), which may not find the node.
    pub(crate) fn keep_failure(&self, node: &Node) {
        let state = &mut *node.state.lock();
        let known = std::mem::replace(&mut state.failures_synced, state.failures);
        if let Some(error) =
            state.failure_since(known).err().filter(|error| *error != FsError::Stale)
        {
            self.unreported.lock().get_or_insert(error);
        }
    }

    async fn sync_node(&self, node: Arc<Node>) -> FsResult<()> {
        let file = self.open(node.ino, false).await?;
        // The cache above writes its dirty pages only when it must give them up.
        if self.above_has_data(node.ino) {
            self.surrender(&node);
            node.wait_until(|state| state.phase == Phase::Steady).await;
        }
        let record = self.sync_file(&file, Asker::Onlooker).await;
        self.close(&file).await;
        if record? == Record::Untold { Err(FsError::ChangesLost) } else { Ok(()) }
    }

    async fn sync_names(&self, ino: Ino, asker: Asker) -> FsResult<Record> {
        self.sync_inode(Sync::of_names(ino), asker).await
    }

    async fn sync_file(&self, file: &File, asker: Asker) -> FsResult<Record> {
        let node = &file.node;
        let hold = self.hold(node, Want::READ).await?;
        self.flush_unless_cancelled(node).await?;
        let direct = hold.lease == Lease::Direct;
        if direct {
            // Another writer may have moved the data to objects, or reached more of them.
            self.read_inline(&hold).await?;
        }
        let (attr, size) = {
            let state = node.state.lock();
            (
                state.attr.clone().ok_or(FsError::LeaseLost)?,
                if direct { u64::MAX } else { state.size() },
            )
        };
        // A sync can take long, and needs no lease.
        let pass = self.pass(&hold);
        drop(hold);
        let sync = |stripe: Stripe| {
            let object = attr.objects()?.locate(attr.ino, stripe);
            Some(async move {
                let stat = self.call_object(&object, &Stat { pass, object, sync: true }).await?;
                Ok((stripe, stat))
            })
        };
        let syncs: Vec<_> =
            attr.stripes().filter(|stripe| stripe.length_at(size) > 0).filter_map(sync).collect();
        let stats = unless_cancelled(pin!(all(syncs))).await?;
        let stats = stats.inspect_err(|error| node.state.lock().fail(error.clone()))?;
        let lengths = stats.iter().map(|(stripe, stat)| (stripe.id, stat.length)).collect();
        // Under any other lease an object may still have what a shrink is about to cut off.
        let shown = stats.iter().map(|(stripe, stat)| stripe.file_size(stat.visible_length));
        let size = shown.max().filter(|_| direct).unwrap_or(0);
        let version = attr.file().ok_or(FsError::Invalid)?.data_version;
        let synced = self.sync_inode(Sync { ino: attr.ino, lengths, version, size }, asker).await;
        file.check().and(synced)
    }
}
