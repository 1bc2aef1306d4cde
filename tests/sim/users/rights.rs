//! Programs that pass a file and a directory from user to user, and race to use them.

use plait_proto::change::{Make, New, Remove, SetAttr, SetXattr};
use plait_proto::rights::{Access, Caller, Checked};
use plait_proto::{Attr, FsError, FsResult, Ino};
use tokio::time::sleep;

use super::{Mount, make, place};
use crate::checks::rights::{Deed, RightsCall};
use crate::world::NEVER;

/// Each user, with the setuid mode that only they give the file.
const USERS: [(u32, u16); 2] = [(7001, 0o4710), (7002, 0o4701)];
const SETUID: u16 = 0o4000;

impl Mount {
    pub(super) async fn race_for_rights(&self, inos: [Ino; 2]) -> Option<()> {
        let (world, ino) = (self.world(), self.world().pick(&inos));
        for _ in 0..world.between(2..8) {
            let (since, (user, mode)) = (self.begin(), world.pick(&USERS));
            let seen = self.vet(since, self.client.getattr(ino).await)?.attr;
            if seen.mode & SETUID != 0 && !USERS.contains(&(seen.uid, seen.mode)) {
                world.fail(format_args!("{} has the mode {:o} of another", seen.uid, seen.mode));
            }
            // A kernel has checked what it saw, some time before the daemon sends the change.
            sleep(if world.percent(30) { world.millis(..2000) } else { world.lag(50) }).await;
            if seen.uid == user {
                self.record_deed(ino, Deed::Use(user), self.use_right(&seen, mode)).await?;
            } else {
                let (uid, caller) = (Some(user), Caller::root());
                let chown = self.client.setattr(SetAttr { ino, uid, caller, ..SetAttr::default() });
                self.record_deed(ino, Deed::Give(user), chown).await?;
            }
        }
        Some(())
    }

    async fn record_deed<T>(
        &self,
        ino: Ino,
        deed: Deed,
        call: impl Future<Output = FsResult<T>>,
    ) -> Option<()> {
        let (world, history, start) = (self.world(), &self.cluster.history, self.begin());
        world.note(format_args!("{:?} begins {deed:?} on {ino}", self.id));
        let index = {
            let calls = &mut history.lock().rights;
            calls.push(RightsCall { ino, span: start..NEVER, deed, succeeded: false });
            calls.len() - 1
        };
        let result = call.await.map(drop);
        world.note(format_args!("{:?} ends {deed:?}: {result:?}", self.id));
        {
            let call = &mut history.lock().rights[index];
            (call.span.end, call.succeeded) = (world.tick(), result.is_ok());
        }
        match (deed, result) {
            (Deed::Use(_), Err(FsError::NotPermitted | FsError::AccessDenied)) => {
                world.count("changes refused to a former owner");
                Some(())
            }
            (Deed::Use(_), Err(FsError::Exists | FsError::NotFound)) => Some(()),
            (_, result) => self.vet(start, result),
        }
    }

    async fn use_right(&self, seen: &Attr, mode: u16) -> FsResult<()> {
        let (client, &Attr { ino, uid, gid, .. }) = (&self.client, seen);
        let checked =
            vec![Checked::Owner { ino, uid, gid }, Checked::Access(ino, Access::of(seen))];
        let (caller, place) = (Caller { checked, ..Caller::new(uid, uid) }, place(ino, "name"));
        match (seen.dir(), self.world().percent(50)) {
            (None, true) => {
                let chmod = SetAttr { ino, mode: Some(mode), caller, ..SetAttr::default() };
                client.setattr(chmod).await.map(drop)
            }
            (None, false) => {
                let (name, value) = (b"user.x".to_vec(), Some(Vec::new()));
                client.setxattr(SetXattr { ino, name, value, must_exist: None, caller }).await
            }
            (Some(_), true) => {
                match client.make(Make { caller, ..make(place, New::Directory, uid) }).await {
                    // The answer was resent, and someone has removed the name meanwhile.
                    Err(FsError::Stale) => Ok(()),
                    made => made.map(drop),
                }
            }
            (Some(_), false) => client.remove(Remove { place, directory: true, caller }).await,
        }
    }
}
