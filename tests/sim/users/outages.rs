//! Programs for the runs in which object servers are away for long, and one is spared.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use plait_client::{Cancellation, Dir};
use plait_proto::change::{SetAttr, SetTime};
use plait_proto::rights::Caller;
use plait_proto::{ComponentPlan, Cookie, EOF, FsResult, Ino, LayoutPlan, Spread, TargetId};
use tokio::time::{sleep, timeout};

use super::{Mount, STRIPE_BYTES, Site, place};
use crate::history::{CELL_BYTES, FileId};

/// For a dozen calls on slow machines, and well below the shortest outage.
const BYSTANDER_TIMEOUT: Duration = Duration::from_secs(8);
/// Calls that are made before their target is known to be stalled may have to run to their end.
const MAX_DEAD_CALLS: usize = 25;

impl Site {
    /// Uses new files on the target that is spared, in the directory of those that are stuck.
    pub(crate) async fn stand_by(self: Arc<Self>, mount: Mount, target: TargetId) {
        let world = mount.world();
        while !self.closing.read(|closing| *closing) {
            let was_troubled = world.is_troubled();
            match timeout(BYSTANDER_TIMEOUT, mount.process.spawn(mount.clone().use_file_on(target)))
                .await
            {
                Ok(_) if was_troubled => world.count("files used during an outage"),
                Ok(_) => {}
                Err(_) => world.fail(format_args!("{:?} waits on a healthy target", mount.id)),
            }
            sleep(world.millis(..6000)).await;
        }
    }

    /// Starts one call after another on the shared files, and kills each that takes long.
    pub(crate) async fn keep_giving_up(self: Arc<Self>, mount: Mount) {
        let (world, running) = (mount.world(), Arc::new(AtomicUsize::new(0)));
        while !self.closing.read(|closing| *closing) {
            let (caller, running) =
                (Mount { killed: Cancellation::default(), ..mount.clone() }, running.clone());
            if running.fetch_add(1, Relaxed) == MAX_DEAD_CALLS {
                world.fail(format_args!("the calls of the dead pile up on {:?}", mount.id));
            }
            let (killed, file) = (caller.killed.clone(), world.pick(&[self.shared, self.log]));
            let call = mount.process.spawn(killed.scope(async move {
                let since = caller.begin();
                caller.vet(since, caller.look_at(file).await);
                running.fetch_sub(1, Relaxed);
            }));
            match timeout(world.millis(1..300), call).await {
                Ok(_) => sleep(world.millis(..2000)).await,
                Err(_) => killed.cancel(),
            }
        }
        while running.load(Relaxed) > 0 {
            sleep(Duration::from_millis(100)).await;
        }
    }
}

impl Mount {
    async fn use_file_on(self, target: TargetId) -> Option<()> {
        let (since, file) = (self.begin(), self.create(false).await?);
        let spread = Spread::Targets(vec![target]);
        let whole = ComponentPlan { end: EOF, stripe_bytes: STRIPE_BYTES, spread, pool: None };
        let plan = Some(LayoutPlan { components: vec![whole] });
        self.vet(since, self.client.set_layout(Caller::root(), file.ino(), plan).await)?;
        for at in [0, STRIPE_BYTES / CELL_BYTES] {
            file.write(Some(at), 8, false).await?;
        }
        file.fsync().await?;
        file.read(0, 128, true).await?;
        self.vet(since, self.client.readdir(&Dir::new(Ino::ROOT), Cookie::DOT_DOT).await)?;
        file.unlink().await?;
        file.close().await
    }

    /// Changes nothing that the history is about.
    async fn look_at(&self, file: FileId) -> FsResult<()> {
        let ino = self.client.lookup(place(Ino::ROOT, &self.name(file))).await?.attr.ino;
        if self.world().percent(40) {
            let (atime, caller) = (Some(SetTime::Now), Caller::root());
            let touch = SetAttr { ino, atime, caller, ..SetAttr::default() };
            return self.client.setattr(touch).await.map(drop);
        }
        let file = self.client.open(ino, false).await?;
        let read = self.read(&file, 0, 4 * STRIPE_BYTES as u32, true).await;
        self.client.close(&file).await;
        read.map(drop)
    }
}
