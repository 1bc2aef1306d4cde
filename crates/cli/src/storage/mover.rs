//! Moves files for an administrator, by inode, with a client of its own.

use anyhow::{Context, Result};
use futures_util::{Stream, TryStreamExt, stream};
use plait_client::Client;
use plait_proto::mds::Seat;
use plait_proto::rights::Caller;
use plait_proto::storage::{BeginMove, Destination, ListFiles, Placed};
use plait_proto::{FsError, FsResult, Ino, TargetId};

use super::progress::Progress;
use super::{Manner, OVERTAKEN};
use crate::admin::Admin;
use crate::config::Config;
use crate::{bench, daemon};

/// Files that are moved at once.
pub(super) const AT_ONCE: usize = 8;

pub(super) struct Mover {
    pub(super) admin: Admin,
    pub(super) manner: Manner,
    client: Client,
}

impl Mover {
    pub(super) async fn new(config: Result<Config>, manner: Manner) -> Result<Self> {
        let mounting = config.as_ref().ok().map(bench::as_a_mount).transpose()?;
        let admin = Admin::connect(config, None).await?;
        let (net, tuning) = mounting.context("there is no config")?;
        // A mover that is started again takes the seat of one that was killed, and so ends its moves.
        let seat = Seat {
            host: daemon::host_name(),
            mount_point: "plait target".into(),
            scope: String::new(),
        };
        let tuning = plait_client::Tuning { read_only: false, ..tuning };
        let config =
            plait_client::Config { mds: admin.addresses.clone(), fs: Some(admin.fs), seat, tuning };
        let client = Client::connect(config, net, admin.key.client())
            .await
            .context("cannot reach the MDS")?;
        client.work_for("plait-target", rustix::process::geteuid().as_raw());
        Ok(Self { admin, manner, client })
    }

    /// The files whose layouts name `target`, or without one, all that have objects.
    pub(super) fn files(&self, target: Option<TargetId>) -> impl Stream<Item = FsResult<Placed>> {
        let page = move |from: Option<Ino>| async move {
            let Some(from) = from else { return FsResult::Ok(None) };
            let list = self.admin.call(&ListFiles { from, target }).await?;
            Ok(Some((stream::iter(list.files.into_iter().map(Ok)), list.next)))
        };
        stream::try_unfold(Some(Ino::ROOT), page).try_flatten()
    }

    /// Says whether any data was copied. A file that has been deleted is no failure.
    pub(super) async fn relocate(
        &self,
        ino: Ino,
        to: &Destination,
        progress: &Progress,
    ) -> FsResult<bool> {
        for &block in self.manner.tries() {
            let call = BeginMove { ino, to: to.clone(), block, caller: Caller::root() };
            match self.attempt(call, progress).await {
                Err(OVERTAKEN | FsError::Evicted) => {}
                Err(FsError::Stale) => return Ok(false),
                result => return result,
            }
        }
        Err(OVERTAKEN)
    }

    async fn attempt(&self, call: BeginMove, progress: &Progress) -> FsResult<bool> {
        let block = call.block;
        let Some(mut migration) = self.client.begin_move(call).await? else { return Ok(false) };
        loop {
            let before = migration.copied;
            let ended = migration.step(progress.step_bytes(block)).await;
            let rest = progress.copied(migration.copied - before);
            if !block || ended != Ok(false) {
                self.client.pace().await;
                tokio::time::sleep(rest).await;
            }
            if ended? {
                return Ok(true);
            }
        }
    }

    pub(super) async fn finish<T>(&self, outcome: Result<T>) -> Result<T> {
        drop(self.client.shutdown().await);
        outcome
    }
}
