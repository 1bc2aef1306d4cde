//! The requests on names and attributes that take more than one client call.

use std::future::ready;
use std::pin::{Pin, pin};
use std::sync::Arc;

use fuser::Version;
use plait_client::{Above, Described, Hold, is_cancelled};
use plait_proto::acl::{self, ACCESS_XATTR, DEFAULT_XATTR};
use plait_proto::change::{Make, Place, Remove, Rename, RenameMode, SetAttr, SetXattr};
use plait_proto::cluster::Space;
use plait_proto::rights::{self, Capability};
use plait_proto::{Attr, FsError, FsResult, Ino, Kind, LayoutPlan, SETGID, STICKY, Use};

use crate::Fs;
use crate::caller::Caller;
use crate::io::{Opened, Opening};
use crate::rights::{Scope, credentials};

/// Older kernels let a user ask for a setgid file of a group that only the directory has.
const STRIPS_SETGID: Version = Version(7, 37);

/// The rights that an open needs.
fn rights_for(how: Opening) -> u16 {
    if how.usage() == Use::Running {
        return acl::EXECUTE;
    }
    let wanted = [(how.reads(), acl::READ), (how.changes(), acl::WRITE)];
    wanted.iter().filter(|(on, _)| *on).map(|(_, bit)| bit).sum()
}

/// Whether `fs.protected_regular` keeps all but its owner from opening the file with `O_CREAT`.
fn is_protected(dir: &Attr, file: &Attr) -> bool {
    if dir.mode & STICKY == 0 || dir.uid == file.uid {
        return false;
    }
    // Only root may read the setting. Without it, the strictest is assumed.
    let setting = std::fs::read_to_string("/proc/sys/fs/protected_regular");
    let writers = match setting.as_deref().map(str::trim) {
        Ok("0") => 0,
        Ok("1") => 0o002,
        _ => 0o022,
    };
    dir.mode & writers != 0
}

/// The namespaces that mean something here. The kernel checks who may use which.
fn check_xattr_name(name: &[u8]) -> FsResult<()> {
    let spaces: [&[u8]; 3] = [b"user.", b"trusted.", b"security."];
    match spaces.iter().find_map(|space| name.strip_prefix(*space)) {
        Some([]) => Err(FsError::Invalid),
        Some(_) => Ok(()),
        None if [ACCESS_XATTR, DEFAULT_XATTR].contains(&name) => Ok(()),
        None => Err(FsError::Unsupported),
    }
}

impl Fs {
    pub(crate) async fn lookup(
        self: &Arc<Self>,
        process: Caller,
        place: Place,
    ) -> FsResult<Described> {
        if self.kernel.residents.searched(process.pid, place.dir) {
            Box::pin(self.check_lookup(process, &place)).await?;
        }
        let found = self.client.lookup_promptly(&place).await;
        let found = self.unless_removed(&[place.dir], found).await;
        let attr = found.as_ref().ok().map(|found| &found.attr);
        self.refuse_if_overtaken(process, &place, attr).await?;
        let found = self.sizes.catch_up(found?).await;
        if found.attr.dir().is_some() {
            self.showing_directory(found.attr.ino, &place).await;
        }
        Ok(found)
    }

    /// Some kernels take `EACCES` for a name that they have to mean that it is gone. They would
    /// detach the mounts on and below it, and fail `getcwd` there, for every user.
    async fn check_lookup(&self, process: Caller, place: &Place) -> FsResult<()> {
        let Err(refusal) = self.check_again(process, place.dir, acl::EXECUTE).await else {
            return Ok(());
        };
        match self.client.lookup_promptly(place).await {
            Ok(found) if !self.kernel.residents.has(found.attr.ino) => Err(refusal),
            Err(FsError::NotFound) => Err(refusal),
            _ => Err(FsError::Interrupted),
        }
    }

    /// Runs a request that makes or removes a name. Only if the kernel is told of a success does it
    /// expire the directory's times by itself.
    async fn changing_name<T>(
        &self,
        process: Caller,
        dir: Ino,
        work: Pin<&mut impl Future<Output = FsResult<T>>>,
    ) -> FsResult<T> {
        self.kernel.heard_from(process.pid, dir);
        let result = work.await;
        if result.is_err() || is_cancelled() {
            self.kernel.attr_changed(dir);
        }
        result
    }

    async fn make_as(&self, process: Caller, make: &Make) -> FsResult<Attr> {
        let dir = [make.dir];
        let is_unchecked = make.mode & SETGID != 0 && self.kernel.abi.get() < Some(&STRIPS_SETGID);
        let scope = if is_unchecked { Scope::default() } else { Scope::of(&dir) };
        let change = |caller| self.client.make(Make { caller, ..make.clone() });
        self.unless_removed(&dir, self.as_caller(process, scope, change).await).await
    }

    pub(crate) async fn make(self: &Arc<Self>, process: Caller, make: Make) -> FsResult<Attr> {
        let attr =
            self.changing_name(process, make.dir, pin!(self.make_as(process, &make))).await?;
        let place = make.name.map(|name| Place { dir: make.dir, name });
        if let Some(place) = place.filter(|_| attr.dir().is_some()) {
            self.showing_directory(attr.ino, &place).await;
        }
        Ok(attr)
    }

    pub(crate) async fn link(&self, process: Caller, ino: Ino, place: Place) -> FsResult<Attr> {
        self.moves.last_lookups.clear(process.pid);
        let inodes = [place.dir, ino];
        let change = |caller| self.client.link(caller, ino, place.clone());
        self.unless_removed(&inodes, self.as_caller(process, Scope::of(&inodes), change).await)
            .await
    }

    pub(crate) async fn remove(&self, process: Caller, remove: Remove) -> FsResult<()> {
        let dir = [remove.place.dir];
        let scope = Scope { inodes: &dir, removed: &[&remove.place] };
        let change = |caller| self.client.remove(Remove { caller, ..remove.clone() });
        let removed =
            self.changing_name(process, dir[0], pin!(self.as_caller(process, scope, change))).await;
        self.unless_removed(&dir, removed).await
    }

    pub(crate) async fn rename(&self, process: Caller, rename: Rename) -> FsResult<()> {
        let (from, to) = (rename.from.dir, rename.to.dir);
        self.moves.last_lookups.clear(process.pid);
        self.kernel.directory_locked(from);
        self.kernel.directory_locked(to);
        // A name keeps its lifetime in the kernel, and would take it out from under its lease.
        if from != to {
            self.kernel.outlast_names(from).await;
            if rename.mode == RenameMode::Exchange {
                self.kernel.outlast_names(to).await;
            }
        }
        let places = [&rename.from, &rename.to];
        let dirs = &[from, to][usize::from(from == to)..];
        let moved = places.iter().filter_map(|at| self.moves.directory_at(at));
        let inodes = Vec::from_iter(dirs.iter().copied().chain(moved));
        let scope = Scope { inodes: &inodes, removed: &places };
        let change = |caller| self.client.rename(Rename { caller, ..rename.clone() });
        self.unless_removed(dirs, self.as_caller(process, scope, change).await).await?;
        self.moves.renamed(&rename);
        Ok(())
    }

    pub(crate) async fn create(
        &self,
        process: Caller,
        make: Make,
        how: Opening,
    ) -> FsResult<(Attr, Opened)> {
        self.changing_name(process, make.dir, pin!(self.make_or_open(process, &make, how))).await
    }

    async fn make_or_open(
        &self,
        process: Caller,
        make: &Make,
        how: Opening,
    ) -> FsResult<(Attr, Opened)> {
        loop {
            let error = match self.make_as(process, make).await {
                Ok(attr) => {
                    let opened = self.open(attr.ino, how.without_truncation()).await?;
                    if self.client.own_size(attr.ino) == Some(attr.size) {
                        return Ok((attr, opened));
                    }
                    // Another node may have written to it before this one was a watcher.
                    return Ok((Box::pin(self.client.getattr(attr.ino)).await?.attr, opened));
                }
                Err(error) => error,
            };
            let (FsError::Exists, false, Some(name)) = (&error, how.is_exclusive(), &make.name)
            else {
                return Err(error);
            };
            // Another node made the name after the kernel's lookup, so nothing has been checked.
            let attr = match self.client.lookup(Place { dir: make.dir, name: name.clone() }).await {
                Ok(found) => found.attr,
                Err(FsError::NotFound) => continue,
                Err(error) => return Err(error),
            };
            // The kernel answers this by walking the path again, which follows a symlink.
            if attr.kind() != Kind::File {
                return Err(FsError::Stale);
            }
            if attr.uid != process.uid
                && is_protected(&self.client.identity(make.dir).await?, &attr)
            {
                return Err(FsError::AccessDenied);
            }
            // The kernel also knows the rights of a caller whom `/proc` does not show.
            let check = |caller: rights::Caller| ready(caller.check_access(&attr, rights_for(how)));
            Box::pin(self.as_caller(process, Scope::of(&[make.dir]), check)).await?;
            let opened = self.open(attr.ino, how).await?;
            return Ok((self.client.getattr(attr.ino).await?.attr, opened));
        }
    }

    /// Opens a file, and checks the caller's right to it again: the kernel goes on with the mode
    /// that it had when it has discarded a reply.
    pub(crate) async fn open_as(
        &self,
        process: Caller,
        ino: Ino,
        how: Opening,
    ) -> FsResult<Opened> {
        let opened = self.open(ino, how).await?;
        if let Some(attr) = self.client.last_attr(ino) {
            let check = |caller: rights::Caller| ready(caller.check_access(&attr, rights_for(how)));
            self.as_caller(process, Scope::of(&[ino]), check).await?;
        }
        Ok(opened)
    }

    pub(crate) async fn set_attr(&self, process: Caller, mut set: SetAttr) -> FsResult<Attr> {
        let ino = set.ino;
        if set == (SetAttr { ino, ..SetAttr::default() }) {
            let attr = self.client.identity(ino).await.or_else(|error| self.removed(ino, error))?;
            set = Box::pin(self.complete_chown(process, &attr)).await?;
        }
        let set = &set;
        let change = |caller| async move {
            let set = SetAttr { caller, ..set.clone() };
            self.client.setattr(set.clone()).await.or_else(|error| {
                let mut attr = self.removed(ino, error)?;
                set.apply(&mut attr, plait_host::wall_clock().into()).map(|()| attr)
            })
        };
        self.as_caller(process, Scope::of(&[ino]), change).await
    }

    pub(crate) async fn set_layout(
        &self,
        process: Caller,
        ino: Ino,
        plan: Option<LayoutPlan>,
    ) -> FsResult<()> {
        let change = |caller| self.client.set_layout(caller, ino, plan.clone());
        self.as_caller(process, Scope::default(), change).await
    }

    pub(crate) async fn set_xattr(&self, process: Caller, set: SetXattr) -> FsResult<()> {
        check_xattr_name(&set.name)?;
        let change = |caller| self.client.setxattr(SetXattr { caller, ..set.clone() });
        self.as_caller(process, Scope::of(&[set.ino]), change).await
    }

    /// The reply must be sent before the hold is dropped.
    pub(crate) async fn get_xattr(
        &self,
        process: Caller,
        ino: Ino,
        name: &[u8],
    ) -> FsResult<(Option<Vec<u8>>, Option<Hold>)> {
        check_xattr_name(name)?;
        if name.starts_with(b"user.") && self.kernel.residents.may_misjudge(process.pid, ino) {
            Box::pin(self.check_again(process, ino, acl::READ)).await?;
        }
        if ![ACCESS_XATTR, DEFAULT_XATTR].contains(&name) {
            return match self.client.getxattr(ino, name).await {
                Ok(value) => Ok((Some(value), None)),
                Err(error) => self.removed(ino, error).map(|_| (None, None)),
            };
        }
        let found = self.client.held_identity(ino).await;
        let (attr, hold) =
            found.or_else(|error| self.removed(ino, error).map(|attr| (attr, None)))?;
        self.kernel.residents.show(&attr);
        match &hold {
            Some(hold) => self.kernel.showing_acl(ino, hold),
            // An invalidation during the request makes the kernel use this ACL only once.
            None => self.kernel.attr_changed(ino),
        }
        let acl = match name {
            ACCESS_XATTR => attr.acl.as_ref(),
            _ => attr.dir().and_then(|dir| dir.default_acl.as_ref()),
        };
        Ok((acl.map(|acl| acl.to_xattr()), hold))
    }

    pub(crate) async fn list_xattrs(&self, process: Caller, ino: Ino) -> FsResult<Vec<u8>> {
        let names = self.client.listxattr(ino).await;
        let mut names = names.or_else(|error| self.removed(ino, error).map(|_| Vec::new()))?;
        let is_trusted = |name: &Vec<u8>| name.starts_with(b"trusted.");
        if names.iter().any(is_trusted) && !credentials(process).has(Capability::SysAdmin) {
            names.retain(|name| !is_trusted(name));
        }
        Ok(names.into_iter().flat_map(|name| name.into_iter().chain([0])).collect())
    }

    /// The bytes of the targets, with none available on one that is down, and the MDS's inodes.
    pub(crate) async fn space(&self) -> FsResult<Space> {
        Ok(self.client.list_targets().await?.space())
    }
}
