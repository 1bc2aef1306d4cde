//! Programs that fight over a few names.

use plait_client::Dir;
use plait_proto::change::{New, Place, Remove, Rename, RenameMode, SetAttr};
use plait_proto::rights::Caller;
use plait_proto::{Cookie, FsError, FsResult, Ino, Use};
use tokio::time::sleep;

use super::{Mount, make, place};
use crate::checks::names::{NameCall, Naming, SLOTS, SLOTS_PER_DIR};
use crate::world::NEVER;

struct Juggler<'a> {
    mount: &'a Mount,
    user: usize,
    dirs: [Ino; 2],
    /// The file that it last looked up.
    found: Option<(Ino, u32)>,
}

impl Mount {
    pub(super) async fn juggle(&self, user: usize, dirs: [Ino; 2]) -> Option<()> {
        let (world, mut juggler) = (self.world(), Juggler { mount: self, user, dirs, found: None });
        for _ in 0..world.between(2..10) {
            let (slot, dir, token) = (world.below(SLOTS), world.below(2), world.tick() as u32);
            let other = (slot + 1 + world.below(SLOTS - 1)) % SLOTS;
            let modes = [RenameMode::Replace, RenameMode::NoReplace, RenameMode::Exchange];
            let what = match (world.between(..20), juggler.found) {
                (0..4, _) => Naming::Create(slot, token),
                (4..6, Some((_, token))) => Naming::Link(slot, token),
                (6..8, _) => Naming::Unlink(slot),
                (8..11, _) => Naming::Rename(slot, other, world.pick(&modes)),
                (11, _) => Naming::Chgrp(dir, token),
                (12, _) => Naming::Stat(dir),
                (13, _) => Naming::Fsync(dir),
                (14..16, _) => Naming::List(dir),
                _ => Naming::Lookup(slot),
            };
            juggler.record(what).await;
            sleep(world.lag(50)).await;
            (!self.killed.is_cancelled()).then_some(())?;
        }
        Some(())
    }

    pub(super) async fn list_all(&self, user: usize, dirs: [Ino; 2]) {
        let mut juggler = Juggler { mount: self, user, dirs, found: None };
        let of_dirs = (0..2).flat_map(|dir| [Naming::List(dir), Naming::Stat(dir)]);
        for what in (0..SLOTS).map(Naming::Lookup).chain(of_dirs) {
            juggler.record(what).await;
        }
    }
}

impl Juggler<'_> {
    fn place(&self, slot: usize) -> Place {
        place(self.dirs[slot / SLOTS_PER_DIR], &slot.to_string())
    }

    async fn record(&mut self, what: Naming) {
        let (mount, user) = (self.mount, self.user);
        let (world, history, start) = (mount.world(), &mount.cluster.history, mount.begin());
        world.note(format_args!("user {user} of {:?} begins {what:?}", mount.id));
        let index = {
            let calls = &mut history.lock().names;
            calls.push(NameCall { user, mount: mount.id, span: start..NEVER, what, result: None });
            calls.len() - 1
        };
        let result = self.call(what).await;
        world.note(format_args!("user {user} ends {what:?}: {result:?}"));
        // The MDS cancels only what it has not done, though a power loss may have undone it.
        let had_no_effect =
            result == Err(FsError::Interrupted) && history.lock().loss_after(start).is_none();
        let result = match (what, result) {
            (_, known @ (Ok(_) | Err(FsError::Exists | FsError::NotFound))) => Some(known),
            (Naming::Create(..) | Naming::Link(..), Err(FsError::AlreadyDeleted)) => Some(Ok(0)),
            // Someone has deleted the file meanwhile. The kernel would look the name up again.
            (Naming::Link(..) | Naming::Lookup(_), Err(FsError::Stale)) => None,
            (_, failed) => mount.vet(start, failed).map(Ok),
        };
        let call = &mut history.lock().names[index];
        (call.span.end, call.result) = (world.tick(), result);
        if had_no_effect && !matches!(what, Naming::Fsync(_)) {
            call.what = Naming::Stat(0);
        }
    }

    async fn call(&mut self, what: Naming) -> FsResult<u32> {
        let client = &self.mount.client;
        match what {
            Naming::Create(slot, token) => {
                client.make(make(self.place(slot), New::File(Use::Closed), token)).await?;
            }
            Naming::Link(slot, _) => {
                client.link(Caller::root(), self.found.unwrap().0, self.place(slot)).await?;
            }
            Naming::Unlink(slot) => {
                let place = self.place(slot);
                client.remove(Remove { place, directory: false, caller: Caller::root() }).await?;
            }
            Naming::Rename(from, to, mode) => {
                let (from, to) = (self.place(from), self.place(to));
                client.rename(Rename { from, to, mode, caller: Caller::root() }).await?;
            }
            Naming::Chgrp(dir, group) => {
                let (ino, gid) = (self.dirs[dir], Some(group));
                client
                    .setattr(SetAttr { ino, gid, caller: Caller::root(), ..SetAttr::default() })
                    .await?;
            }
            Naming::Fsync(dir) => client.sync_directory(self.dirs[dir]).await?,
            Naming::Stat(dir) => return Ok(client.getattr(self.dirs[dir]).await?.attr.gid),
            Naming::Lookup(slot) => {
                let attr = client.lookup(self.place(slot)).await?.attr;
                self.found = Some((attr.ino, attr.uid));
                return Ok(attr.uid);
            }
            Naming::List(dir) => {
                let page = client.readdir(&Dir::new(self.dirs[dir]), Cookie::DOT_DOT).await?;
                return Ok(page.entries().map(|entry| 1 << (entry.name[0] - b'0')).sum());
            }
        }
        Ok(0)
    }
}
