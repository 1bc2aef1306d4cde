//! Names the caller of each change, so that the MDS can check it by [`plait_proto::rights`].
//!
//! A change first goes with the request's user and group, and with what the kernel's own check
//! relied on. Only if that is refused is `/proc` read, and the change sent again.

mod credentials;

use std::future::ready;

use plait_client::File;
use plait_proto::change::{Place, SetAttr};
use plait_proto::rights::{self, Capability, Credentials};
use plait_proto::{Attr, FsError, FsResult, Ino, SETGID, SETUID};

use crate::Fs;
use crate::caller::Caller;
use crate::residents::Certainty;
use crate::syscall::Syscall;

/// The inodes against which the kernel has checked a request. It checks none for an ioctl.
#[derive(Clone, Copy, Default)]
pub(crate) struct Scope<'a> {
    pub inodes: &'a [Ino],
    /// The names that it takes from their inodes.
    pub removed: &'a [&'a Place],
}

impl<'a> Scope<'a> {
    pub(crate) fn of(inodes: &'a [Ino]) -> Self {
        Self { inodes, removed: &[] }
    }
}

/// What `/proc` shows of the process, or else what can be assumed.
pub(crate) fn credentials(process: Caller) -> Credentials {
    credentials::of(process).unwrap_or_else(|| credentials::assumed(process))
}

/// Whether the process is in `access`, and passes by the capabilities that it has only there.
async fn is_allowed_by_access(process: Caller, attr: &Attr, wanted: u16) -> bool {
    let caller = rights::Caller::new(process.uid, process.gid);
    credentials::during_access(process)
        .is_some_and(|raised| caller.with(raised).check_access(attr, wanted).is_ok())
        && Syscall::of_lookup(process).await.is_some_and(|call| call.is_access())
}

impl Fs {
    /// Runs `change` for the process, twice if the first try is refused.
    pub(crate) async fn as_caller<T, F: Future<Output = FsResult<T>>>(
        &self,
        process: Caller,
        scope: Scope<'_>,
        change: impl Fn(rights::Caller) -> F,
    ) -> FsResult<T> {
        let (residents, mut caller) =
            (&self.kernel.residents, rights::Caller::new(process.uid, process.gid));
        for ino in scope.inodes {
            residents.add_checked(*ino, Certainty::Sure, &mut caller.checked);
        }
        match change(caller.clone()).await {
            Err(FsError::AccessDenied | FsError::NotPermitted) => {}
            result => return result,
        }
        if let Some(credentials) = credentials::of(process) {
            return change(caller.with(credentials)).await;
        }
        let mut inos = scope.inodes.to_vec();
        for place in scope.removed {
            let found = Box::pin(self.client.lookup((*place).clone())).await;
            inos.extend(found.ok().map(|found| found.attr.ino));
        }
        for ino in &inos {
            residents.add_checked(*ino, Certainty::Likely(process.uid), &mut caller.checked);
        }
        match change(caller.with(credentials::assumed(process))).await {
            // Only the kernel knows this caller's groups, and ESTALE makes it check once more.
            Err(FsError::AccessDenied) if !inos.is_empty() => Err(FsError::Stale),
            result => result,
        }
    }

    /// Repeats the kernel's check of a directory, by the attributes that it was last told. It
    /// waits for no lease, since the kernel may have the directory locked.
    pub(crate) async fn check_again(&self, process: Caller, dir: Ino, wanted: u16) -> FsResult<()> {
        let Some(attr) = self.kernel.residents.attr(dir) else { return Ok(()) };
        let check = |caller: rights::Caller| ready(caller.check_access(&attr, wanted));
        match self.as_caller(process, Scope::of(&[dir]), check).await {
            // Only the kernel can judge a caller whom `/proc` does not show.
            Err(FsError::Stale) => Ok(()),
            Err(_) if is_allowed_by_access(process, &attr, wanted).await => Ok(()),
            checked => checked,
        }
    }

    /// For `fallocate` and `copy_file_range`, of which the kernel does not say.
    pub(crate) async fn lacks_fsetid(&self, process: Caller, file: &File) -> FsResult<bool> {
        let attr = self.client.identity(file.ino()).await?;
        let matters = attr.mode != attr.unprivileged_mode();
        Ok(if matters { !credentials(process).has(Capability::Fsetid) } else { process.uid != 0 })
    }

    /// The change that an empty SETATTR stands for. That is how `chown(-1, -1)` arrives, unchecked,
    /// but the kernel also sends one before some writes.
    pub(crate) async fn complete_chown(&self, process: Caller, attr: &Attr) -> FsResult<SetAttr> {
        let nothing = SetAttr { ino: attr.ino, ..SetAttr::default() };
        if attr.mode & (SETUID | SETGID) == 0 || attr.dir().is_some() {
            return Ok(nothing);
        }
        let is_plain_owner = process.uid == attr.uid && process.uid != 0;
        if !Syscall::of(process).await.map_or(is_plain_owner, |call| call.is_chown()) {
            return Ok(nothing);
        }
        let caller = rights::Caller::new(process.uid, process.gid).with(credentials(process));
        let mode = caller.limit_setgid(attr.unprivileged_mode(), attr, attr.gid)?;
        if mode != attr.mode {
            caller.check_owner(attr)?;
        }
        Ok(SetAttr { drop_setid: true, drop_setgid: mode & SETGID == 0, ..nothing })
    }

    /// Follows a write. A setgid bit that grants nothing outlasts only a writer in the group.
    pub(crate) async fn clear_setgid(&self, process: Caller, attr: Option<Attr>) -> FsResult<()> {
        let Some(attr) = attr else { return Ok(()) };
        let limit = |caller: rights::Caller| ready(caller.limit_setgid(attr.mode, &attr, attr.gid));
        if Box::pin(self.as_caller(process, Scope::default(), limit)).await? != attr.mode {
            let set = SetAttr { ino: attr.ino, drop_setgid: true, ..SetAttr::default() };
            Box::pin(self.client.setattr(set)).await?;
        }
        Ok(())
    }
}
