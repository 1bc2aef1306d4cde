//! Changes to one inode's attributes: owner, mode, times, xattrs, ACLs and layouts.

use std::sync::Arc;

use plait_proto::acl::{ACCESS_XATTR, Acl, DEFAULT_XATTR};
use plait_proto::change::{
    CAPABILITY_XATTR, MAX_XATTR_NAME_BYTES, MAX_XATTR_VALUE_BYTES, SetAttr, SetXattr,
};
use plait_proto::quota::{Account, Class};
use plait_proto::rights::Caller;
use plait_proto::{Attr, Body, FsError, FsResult, Ino, LayoutError, LayoutPlan, Lease};

use crate::leases::Need;
use crate::records::Xattr;
use crate::request::{Context, Step};
use crate::tables::Txn;

/// All the xattrs of one inode.
const MAX_XATTR_TOTAL_BYTES: u32 = 256 << 10;
/// A name counts this many times over, which keeps the list of names within the 64 KiB that
/// `listxattr` can return.
const NAME_WEIGHT: usize = 4;

pub(crate) fn xattr_cost(name: &[u8], value: &[u8]) -> u32 {
    (NAME_WEIGHT * (name.len() + 1) + value.len()) as u32
}

impl Context<'_> {
    pub(crate) fn set_attr(&mut self, txn: &mut Txn, set: &SetAttr) -> Step<()> {
        let mut inode = self.inode(set.ino)?;
        // Before anyone is recalled for it.
        set.check(&inode.attr)?;
        // Only root can give a file away, and root may pass a limit.
        let same_user = set.uid.is_none_or(|uid| uid == inode.attr.uid);
        if let Some(id) = set.gid.filter(|gid| same_user && *gid != inode.attr.gid) {
            self.check_transfer(&inode, Account { class: Class::Group, id })?;
        }
        if self.own_lease(set.ino) == Some(Lease::Exclusive) {
            // It must not queue: the holder's kernel may be unable to give up its pages meanwhile.
            inode = self.idle_file(set.ino)?;
        } else if set.mtime.is_some() && inode.attr.file().is_some() {
            // The times of earlier writes must be in before this one can outrank them.
            self.admit([(set.ino, Need::Stillness)])?;
            inode = self.measured_file(set.ino)?;
        } else {
            self.admit_change([set.ino])?;
        }
        let attr = &mut inode.attr;
        if (set.is_chown_of(attr) || set.drop_capability) && attr.has_capability {
            self.put_xattr(txn, attr, CAPABILITY_XATTR, None, None)?;
        }
        set.apply(attr, self.time())?;
        txn.update(inode);
        Ok(())
    }

    pub(crate) fn set_xattr(&mut self, txn: &mut Txn, set: &SetXattr) -> Step<()> {
        let mut inode = self.inode(set.ino)?;
        let attr = &mut inode.attr;
        set.check(attr)?;
        let value = set.value.as_deref();
        match &set.name[..] {
            ACCESS_XATTR => {
                let acl = Acl::parse(value.unwrap_or_default())?;
                if let Some(acl) = &acl {
                    let mode = attr.mode & !0o777 | acl.mode();
                    attr.mode = set.caller.limit_setgid(mode, attr, attr.gid)?;
                }
                attr.acl = acl.filter(Acl::is_extended);
            }
            DEFAULT_XATTR => match (attr.dir_mut(), Acl::parse(value.unwrap_or_default())?) {
                (Some(dir), acl) => dir.default_acl = acl,
                (None, Some(_)) => return Err(FsError::AccessDenied.into()),
                (None, None) => {}
            },
            name => self.put_xattr(txn, attr, name, value, set.must_exist)?,
        }
        self.admit_change([set.ino])?;
        attr.ctime = self.time();
        txn.update(inode);
        Ok(())
    }

    fn put_xattr(
        &self,
        txn: &mut Txn,
        attr: &mut Attr,
        name: &[u8],
        value: Option<&[u8]>,
        must_exist: Option<bool>,
    ) -> FsResult<()> {
        if !(1..=MAX_XATTR_NAME_BYTES).contains(&name.len()) || name.contains(&0) {
            return Err(FsError::Invalid);
        }
        if value.is_some_and(|value| value.len() > MAX_XATTR_VALUE_BYTES) {
            return Err(FsError::AttributeTooLarge);
        }
        let key = (attr.ino, name.to_vec());
        let old: Option<Xattr> = self.tables.read(&key)?;
        match (must_exist, &old) {
            (Some(true), None) => return Err(FsError::NoAttribute),
            (Some(false), Some(_)) => return Err(FsError::Exists),
            _ => {}
        }
        let freed = old.map_or(0, |Xattr(old)| xattr_cost(name, &old));
        attr.xattr_bytes = attr.xattr_bytes.saturating_sub(freed);
        if let Some(value) = value {
            self.mds.room.check()?;
            attr.xattr_bytes += xattr_cost(name, value);
            if attr.xattr_bytes > MAX_XATTR_TOTAL_BYTES {
                return Err(FsError::NoSpace);
            }
            txn.put(&key, &Xattr(value.to_vec()));
        } else {
            txn.delete::<Xattr>(&key);
        }
        if name == CAPABILITY_XATTR {
            attr.has_capability = value.is_some();
        }
        Ok(())
    }

    pub(crate) fn set_layout(
        &mut self,
        txn: &mut Txn,
        ino: Ino,
        plan: &Option<LayoutPlan>,
        caller: &Caller,
    ) -> Step<()> {
        let mut inode = self.inode(ino)?;
        // The right to set a file's layout is a descriptor that is open for writing.
        if inode.attr.file().is_none() {
            caller.check_owner(&inode.attr)?;
        }
        plan.iter().try_for_each(|plan| self.mds.targets.read().placement.check(plan))?;
        self.admit_change([ino])?;
        if inode.attr.file().is_some() {
            inode = self.idle_file(ino)?;
        }
        match (&mut inode.attr.body, plan) {
            (Body::Directory(dir), _) => dir.default_layout = plan.clone().map(Arc::new),
            (Body::File(file), Some(plan)) if file.objects.is_none() && inode.attr.size == 0 => {
                file.layout = Arc::new(self.mds.targets.read().placement.place(plan)?);
            }
            (Body::File(_), Some(_)) => return Err(LayoutError::HasData.into()),
            (_, None) => return Err(FsError::NotDirectory.into()),
            _ => return Err(FsError::Invalid.into()),
        }
        inode.attr.ctime = self.time();
        txn.update(inode);
        Ok(())
    }
}
