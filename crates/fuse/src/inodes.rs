//! The requests on names and attributes that take more than one client call.

use std::sync::Arc;

use plait_client::Described;
use plait_proto::acl::{self, ACCESS_XATTR, DEFAULT_XATTR};
use plait_proto::change::{Make, New, Place, Rename, RenameMode, SetAttr, SetXattr};
use plait_proto::cluster::Space;
use plait_proto::{Attr, FsError, FsResult, Ino, Kind, SETGID};

use crate::Fs;
use crate::caller::{Caller, Capability};
use crate::io::{Opened, Opening};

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
    pub(crate) async fn lookup(self: &Arc<Self>, place: Place) -> FsResult<Described> {
        let found = self.sizes.catch_up(self.client.lookup(place.clone()).await?).await;
        if found.attr.dir().is_some() {
            self.showing_directory(found.attr.ino, &place).await;
        }
        Ok(found)
    }

    /// Before Linux 6.0 the kernel lets a user ask for a setgid file of a group that they would
    /// only inherit from the directory.
    async fn check_setgid(&self, caller: Caller, make: &mut Make) -> FsResult<()> {
        if make.mode & SETGID != 0 && make.mode & 0o010 != 0 && make.what != New::Directory {
            let dir = self.client.identity(make.dir).await?;
            if dir.mode & SETGID != 0 && !caller.may_keep_setgid(&dir) {
                make.mode &= !SETGID;
            }
        }
        Ok(())
    }

    pub(crate) async fn make(self: &Arc<Self>, caller: Caller, mut make: Make) -> FsResult<Attr> {
        self.check_setgid(caller, &mut make).await?;
        let place = make.name.clone().map(|name| Place { dir: make.dir, name });
        let attr = self.client.make(make).await?;
        if let Some(place) = place.filter(|_| attr.dir().is_some()) {
            self.showing_directory(attr.ino, &place).await;
        }
        Ok(attr)
    }

    /// Runs a removal or a rename as the caller, whom a sticky directory may or may not bind.
    pub(crate) async fn as_user<F: Future<Output = FsResult<()>>>(
        caller: Caller,
        change: impl Fn(Option<u32>) -> F,
    ) -> FsResult<()> {
        match change(Some(caller.uid).filter(|uid| *uid != 0)).await {
            Err(FsError::NotPermitted) if caller.has(Capability::Fowner) => change(None).await,
            result => result,
        }
    }

    pub(crate) async fn rename(&self, caller: Caller, rename: Rename) -> FsResult<()> {
        let (from, to) = (rename.from.dir, rename.to.dir);
        self.kernel.directory_locked(from);
        self.kernel.directory_locked(to);
        // A name keeps its lifetime in the kernel, and would take it out from under its lease.
        if from != to {
            self.kernel.outlast_names(from).await;
            if rename.mode == RenameMode::Exchange {
                self.kernel.outlast_names(to).await;
            }
        }
        Self::as_user(caller, |user| self.client.rename(Rename { user, ..rename.clone() })).await?;
        self.moves.renamed(&rename);
        Ok(())
    }

    pub(crate) async fn create(
        &self,
        caller: Caller,
        mut make: Make,
        how: Opening,
    ) -> FsResult<(Attr, Opened)> {
        self.check_setgid(caller, &mut make).await?;
        loop {
            let error = match self.client.make(make.clone()).await {
                Ok(attr) => {
                    let opened = self.open(attr.ino, how.without_truncation()).await?;
                    return Ok((attr, opened));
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
            // The kernel answers this by walking the path again, which follows a symlink, and
            // applies its own rules for other people's files in sticky directories.
            if attr.kind() != Kind::File
                || (attr.uid != caller.uid && self.is_sticky(make.dir).await?)
            {
                return Err(FsError::Stale);
            }
            let wanted = [(how.reads(), acl::READ), (how.changes(), acl::WRITE)];
            if !caller.may(&attr, wanted.iter().filter(|(on, _)| *on).map(|(_, bit)| bit).sum()) {
                return Err(FsError::AccessDenied);
            }
            let opened = self.open(attr.ino, how).await?;
            return Ok((self.client.getattr(attr.ino).await?.attr, opened));
        }
    }

    async fn is_sticky(&self, dir: Ino) -> FsResult<bool> {
        Ok(self.client.identity(dir).await?.mode & plait_proto::STICKY != 0)
    }

    pub(crate) async fn set_attr(&self, caller: Caller, mut set: SetAttr) -> FsResult<Attr> {
        // This is how `chown(-1, -1)` arrives, and the kernel has checked nothing.
        if set == (SetAttr { ino: set.ino, ..SetAttr::default() }) {
            let attr = self.client.identity(set.ino).await?;
            set.drop_setid =
                attr.kind() != Kind::Directory && caller.uid == attr.uid && caller.uid != 0;
        }
        self.client.setattr(set).await
    }

    pub(crate) async fn set_xattr(&self, caller: Caller, mut set: SetXattr) -> FsResult<()> {
        check_xattr_name(&set.name)?;
        if set.name == ACCESS_XATTR {
            let attr = self.client.identity(set.ino).await?;
            set.drop_setgid = attr.mode & SETGID != 0 && !caller.may_keep_setgid(&attr);
        }
        self.client.setxattr(set).await
    }

    pub(crate) async fn get_xattr(&self, ino: Ino, name: &[u8]) -> FsResult<Vec<u8>> {
        check_xattr_name(name)?;
        self.client.getxattr(ino, name).await
    }

    pub(crate) async fn list_xattrs(&self, caller: Caller, ino: Ino) -> FsResult<Vec<u8>> {
        let mut names = self.client.listxattr(ino).await?;
        names.retain(|name| !name.starts_with(b"trusted.") || caller.has(Capability::SysAdmin));
        Ok(names.into_iter().flat_map(|name| name.into_iter().chain([0])).collect())
    }

    /// The bytes of the targets, with none available on one that is down, and the MDS's inodes.
    pub(crate) async fn space(&self) -> FsResult<Space> {
        let targets = self.client.list_targets().await?;
        let mut sum = Space { total_bytes: 0, used_bytes: 0, available_bytes: 0, ..targets.mds };
        for target in &targets.targets {
            let available = if target.wire.is_some() { target.space.available_bytes } else { 0 };
            sum.total_bytes = sum.total_bytes.saturating_add(target.space.total_bytes);
            sum.used_bytes = sum.used_bytes.saturating_add(target.space.used_bytes);
            sum.available_bytes = sum.available_bytes.saturating_add(available);
        }
        Ok(sum)
    }
}
