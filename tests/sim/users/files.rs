//! Programs that use files. Each gives up at its first error, and closes its file.

use std::ops::Range;

use plait_proto::lock::Family;
use tokio::time::sleep;

use super::descriptor::Opened;
use super::{Mount, STRIPE_BYTES};
use crate::history::{CELL_BYTES, FileId};

const STRIPE: u64 = STRIPE_BYTES / CELL_BYTES;
const READ_CELLS: u64 = 256;

impl Mount {
    /// Mostly a few cells at the edge of a stripe, where users collide, and where a small file
    /// outgrows the MDS.
    fn spot(&self) -> Range<u64> {
        let world = self.world();
        let at = (STRIPE * world.pick(&[0, 0, 1, 1, 1, 2, 2, 3]) + world.between(..4)).max(2) - 2;
        at..at + if world.percent(8) { world.between(9..STRIPE + 9) } else { world.between(1..5) }
    }

    /// Now and then long enough for a file to settle, or a session to end.
    async fn think(&self) {
        let (world, term) = (self.world(), self.cluster.term.as_millis() as u64);
        let pause = match world.between(..100) {
            0 => world.millis(..2 * term),
            1..12 => world.millis(..700),
            _ => world.lag(50),
        };
        sleep(pause).await;
    }

    async fn step(&self, file: &Opened<'_>, write: bool) -> Option<()> {
        let (world, spot) = (self.world(), self.spot());
        let (cells, uncached) = (spot.end - spot.start, world.percent(25));
        self.think().await;
        match world.between(..if write { 100 } else { 42 }) {
            0..32 => file.read(spot.start.saturating_sub(2), cells + 4, uncached).await,
            32..40 => file.size().await.map(drop),
            40..50 => file.fsync().await,
            50..54 => file.truncate(world.pick(&[0, spot.start, spot.end])).await,
            54..56 => file.punch(spot).await,
            _ => file.write(Some(spot.start), cells, uncached).await,
        }
    }

    async fn steps(&self, file: &Opened<'_>, write: bool) -> Option<()> {
        for _ in 0..self.world().between(1..9) {
            self.step(file, write).await?;
        }
        Some(())
    }

    pub(super) async fn scribble(&self, id: FileId) -> Option<()> {
        let write = self.world().percent(75);
        let file = self.open(id, write).await?;
        self.steps(&file, write).await;
        file.close().await
    }

    pub(super) async fn append(&self, id: FileId) -> Option<()> {
        let (world, file) = (self.world(), self.open(id, true).await?);
        let appends = async {
            file.watch_size().await?;
            for _ in 0..world.between(1..5) {
                self.think().await;
                file.write(None, world.pick(&[1, 1, 2, 3, 12]), world.percent(20)).await?;
                match world.between(..6) {
                    0 => file.fsync().await?,
                    1 => file.read(file.size().await?.saturating_sub(16), 32, false).await?,
                    _ => {}
                }
            }
            Some(())
        };
        appends.await;
        file.close().await
    }

    pub(super) async fn take_turn(&self, id: FileId) -> Option<()> {
        let file = self.open(id, true).await?;
        let family = if self.cluster.term.as_secs() == 8 { Family::Flock } else { Family::Fcntl };
        let turn = async {
            file.lock(family).await?;
            file.read(STRIPE - 2, 4, false).await?;
            self.think().await;
            file.write(Some(STRIPE - 1), 2, false).await?;
            self.think().await;
            file.read(STRIPE - 2, 4, self.world().percent(50)).await
        };
        turn.await;
        file.close().await
    }

    pub(super) async fn checkpoint(&self) -> Option<()> {
        let (world, file) = (self.world(), self.create(true).await?);
        let write = async {
            let cells = world.pick(&[1, 5, 24, 40]);
            for piece in 0..world.between(1..5) {
                file.write(Some(piece * cells), cells, false).await?;
                self.think().await;
            }
            if world.percent(60) { file.fsync().await } else { None }
        };
        write.await;
        file.close().await
    }

    pub(super) async fn use_unlinked(&self) -> Option<()> {
        let file = self.create(false).await?;
        let work = async {
            self.steps(&file, true).await?;
            file.unlink().await?;
            sleep(self.world().millis(..4000)).await;
            self.steps(&file, true).await?;
            file.read(0, READ_CELLS, true).await
        };
        work.await;
        file.close().await
    }

    pub(super) async fn review(&self) -> Option<()> {
        let files = self.cluster.history.lock().files.len();
        self.read_whole(FileId(files - 1 - self.world().below(files.min(6)))).await
    }

    pub(super) async fn read_whole(&self, id: FileId) -> Option<()> {
        self.cluster.history.lock().files[id.0].made.then_some(())?;
        let file = self.open(id, false).await?;
        let read = async {
            for at in (0..=file.size().await?).step_by(READ_CELLS as usize) {
                file.read(at, READ_CELLS, false).await?;
            }
            Some(())
        };
        read.await;
        file.close().await
    }

    pub(super) async fn probe(&self) -> Option<()> {
        let file = self.create(true).await?;
        for stripe in 0..4 {
            file.write(Some(stripe * STRIPE), 1, false).await?;
        }
        file.fsync().await?;
        file.read(0, READ_CELLS, true).await?;
        file.close().await
    }
}
