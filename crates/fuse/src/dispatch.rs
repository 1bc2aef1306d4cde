//! Each kernel request: its arguments to a call, and the result to a reply.

mod attrs;
mod common;

use std::ffi::OsStr;
use std::io::IoSlice;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use fuser::{
    BsdFileFlags, CopyFileRangeFlags, Errno, FileHandle, Filesystem, FopenFlags, INodeNo,
    InitFlags, IoctlFlags, KernelConfig, LockOwner, OpenFlags, Owner, RenameFlags, ReplyAttr,
    ReplyCreate, ReplyData, ReplyDirectory, ReplyDirectoryPlus, ReplyEmpty, ReplyEntry, ReplyIoctl,
    ReplyLock, ReplyLseek, ReplyOpen, ReplyStatfs, ReplyWrite, ReplyXattr, Request, RequestId,
    TimeOrNow, WriteFlags,
};
use plait_client::{Dir, DirEntry};
use plait_proto::change::{New, Rename, RenameMode, SetAttr, SetTime};
use plait_proto::lock::{self, Family, Lock};
use plait_proto::{Attr, Body, Cookie, FsError, MAX_NAME_BYTES, MAX_PAYLOAD_BYTES, acl, control};

use self::common::{GENERATION, created, done, sized};
use crate::Fs;
use crate::caller::Caller;
use crate::convert::{BLOCK_BYTES, file_type, lock_kind, node_kind, permissions, set_time};
use crate::handles::Target;
use crate::io::{Opening, Read, WriteRequest};
use crate::kernel::ORDERS_LOOKUP;
use crate::serve::{Begin, Locks, Reply};
use crate::size::probe::{DIRECTORY, DIRECTORY_LIFETIME, Probes};
use crate::size::{Route, Writing};

/// Asked for where the kernel has them; none is needed for correctness but the first five, which
/// every supported kernel has. Never the writeback cache: it ignores our sizes. Never
/// `ATOMIC_O_TRUNC`: the kernel would have us empty a running program, and then refuse the open.
const CAPABILITIES: InitFlags = InitFlags::FUSE_POSIX_LOCKS
    .union(InitFlags::FUSE_FLOCK_LOCKS)
    .union(InitFlags::FUSE_POSIX_ACL)
    .union(InitFlags::FUSE_DONT_MASK)
    .union(InitFlags::FUSE_HAS_IOCTL_DIR)
    .union(InitFlags::FUSE_PARALLEL_DIROPS)
    .union(InitFlags::FUSE_ASYNC_DIO)
    .union(InitFlags::FUSE_EXPLICIT_INVAL_DATA)
    .union(InitFlags::FUSE_HANDLE_KILLPRIV_V2)
    .union(InitFlags::FUSE_DIRECT_IO_ALLOW_MMAP);
/// The kernel asks for inodes with a listing's first names, and with more while they are used.
const FULL_LISTINGS: InitFlags =
    InitFlags::FUSE_DO_READDIRPLUS.union(InitFlags::FUSE_READDIRPLUS_AUTO);
/// A READ that the kernel held back would have its pages locked without our knowing.
const MAX_BACKGROUND: u16 = u16::MAX;
/// More parts than this are copied together: a reply is one `writev`.
const MAX_REPLY_PARTS: usize = 256;

pub(crate) struct Dispatcher(pub Arc<Fs>);

impl Filesystem for Dispatcher {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> std::io::Result<()> {
        let mut granted = CAPABILITIES & config.capabilities();
        if config.kernel_abi() >= ORDERS_LOOKUP && config.capabilities().contains(FULL_LISTINGS) {
            granted |= FULL_LISTINGS;
        }
        let refused = |what: &str| std::io::Error::other(format!("the kernel refused {what}"));
        config.add_capabilities(granted).map_err(|flags| refused(&format!("{flags:?}")))?;
        config.set_max_write(MAX_PAYLOAD_BYTES as u32).map_err(|_| refused("1 MiB writes"))?;
        config.set_max_background(MAX_BACKGROUND).map_err(|_| refused("a deep queue"))?;
        self.0
            .kernel_flags_setid
            .get_or_init(|| granted.contains(InitFlags::FUSE_HANDLE_KILLPRIV_V2));
        self.0.kernel.abi.get_or_init(|| config.kernel_abi());
        let lacking = Vec::from_iter((CAPABILITIES - granted).iter_names().map(|(name, _)| name));
        tracing::info!(abi = %config.kernel_abi(), lacking = lacking.join(","), "mounted");
        Ok(())
    }

    fn interrupt(&self, _: &Request, id: RequestId) -> Result<(), Errno> {
        self.0.interrupts.raise(id);
        Ok(())
    }

    fn lookup(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let Some(reply) = self.0.probe_lookup(req, (parent, name), reply) else { return };
        let locks = Locks::Inode(self.0.numbering.ino(parent));
        let (caller, place) = (Caller::of(req), self.0.numbering.place(parent, name));
        self.0.serve_locked(
            locks,
            req,
            reply,
            async move |fs| Ok(fs.mind_caps(fs.lookup(caller, place?).await?)),
            move |fs, reply, found| {
                let (lifetime, attr) = fs.show(&found, Route::Lookup { thread: caller.pid });
                reply.entry_with_ttls(&lifetime, &Duration::ZERO, &attr, GENERATION);
            },
        );
    }

    fn forget(&self, _: &Request, ino: INodeNo, lookups: u64) {
        let ino = self.0.numbering.ino(ino);
        if self.0.kernel.residents.forget(ino, lookups) {
            self.0.moves.forgotten(ino);
            self.0.sizes.forgotten(ino);
        }
    }

    fn getattr(&self, req: &Request, ino: INodeNo, fh: Option<FileHandle>, reply: ReplyAttr) {
        if ino == DIRECTORY {
            return reply.attr(&DIRECTORY_LIFETIME, &Probes::directory_attr());
        }
        let (locks, thread) = (Locks::Attributes(self.0.numbering.ino(ino)), req.pid());
        let ino = self.0.numbering.ino(ino);
        self.0.serve_locked(
            locks,
            req,
            reply,
            async move |fs| Ok(fs.mind_caps(fs.attr_for(thread, ino, fh).await?)),
            move |fs, reply, found| {
                let (lifetime, attr) = fs.show(&found, Route::Getattr { thread });
                reply.attr(&lifetime, &attr);
            },
        );
    }

    /// The kernel then uses GETATTR for good, which keeps one set of rules for its cache.
    fn statx(
        &self,
        _: &Request,
        _: INodeNo,
        _: Option<FileHandle>,
        _: u32,
        _: fuser::StatxMask,
        reply: fuser::ReplyStatx,
    ) {
        reply.error(Errno::ENOSYS);
    }

    fn setattr(
        &self,
        req: &Request,
        ino: INodeNo,
        mode: Option<u32>,
        uid: Option<u32>,
        gid: Option<u32>,
        size: Option<u64>,
        atime: Option<TimeOrNow>,
        mtime: Option<TimeOrNow>,
        _: Option<SystemTime>,
        fh: Option<FileHandle>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        let locks = Locks::Inode(self.0.numbering.ino(ino));
        let (caller, ino) = (Caller::of(req), self.0.numbering.ino(ino));
        self.0.kernel.directory_locked(ino);
        let nothing = SetAttr { ino, ..SetAttr::default() };
        let (mode, atime, mtime) =
            (mode.map(permissions), atime.map(set_time), mtime.map(set_time));
        // A truncate sets the mtime by itself, and needs no other right for that.
        let mtime = mtime.filter(|time| size.is_none() || *time != SetTime::Now);
        let set = SetAttr { mode, uid, gid, atime, mtime, ..nothing.clone() };
        let work = async move |fs: Arc<Fs>| {
            fs.sizes.inode_locked(ino);
            let _lock = size.is_none().then(|| fs.sizes.harmless_lock(ino));
            let _resizing = size.map(|_| fs.sizes.resizing(ino));
            if size.is_none() {
                fs.sizes.leave_far(ino).await?;
            }
            if let Some(size) = size {
                let open = fh.and_then(|fh| fs.handles.get(fh).ok());
                let _opened =
                    fs.truncate_as(caller, (ino, open.as_deref()), size, kill_suid_gid).await?;
                if set == nothing {
                    let attr = fs.client.getattr(ino).await?.attr;
                    return fs.sizes.overriding(caller, Some(size), attr).await;
                }
            }
            fs.sizes.overriding(caller, size, fs.set_attr(caller, set).await?).await
        };
        self.0.serve_locked(locks, req, reply, work, move |fs, reply, attr| {
            if mode.is_some() || uid.or(gid).is_some() {
                fs.kernel.residents.show_own(&attr);
            }
            reply.attr(&Duration::ZERO, &fs.show_once(attr, Route::Setattr))
        });
    }

    fn readlink(&self, req: &Request, ino: INodeNo, reply: ReplyData) {
        let ino = self.0.numbering.ino(ino);
        self.0.serve(
            req,
            reply,
            async move |fs| fs.client.identity(ino).await.or_else(|error| fs.removed(ino, error)),
            |_, reply, attr| match attr.body {
                Body::Symlink(target) => reply.data(&target),
                _ => reply.fail(&FsError::Invalid),
            },
        );
    }

    fn mknod(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        rdev: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            req,
            self.making((parent, Some(name)), node_kind(mode, rdev), (mode, umask), owner),
            reply,
        );
    }

    fn mkdir(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        self.make(
            req,
            self.making((parent, Some(name)), Ok(New::Directory), (mode, umask), owner),
            reply,
        );
    }

    fn symlink(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        target: &Path,
        owner: Owner,
        reply: ReplyEntry,
    ) {
        let what = New::Symlink(target.as_os_str().as_bytes().to_vec());
        self.make(req, self.making((parent, Some(name)), Ok(what), (0o777, 0), owner), reply);
    }

    fn create(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        mode: u32,
        umask: u32,
        flags: i32,
        kill_suid_gid: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let how = self.opening(req, flags, kill_suid_gid);
        let make =
            self.making((parent, Some(name)), Ok(New::File(how.usage())), (mode, umask), owner);
        self.make_and_open(req, make, how, reply);
    }

    fn tmpfile(
        &self,
        req: &Request,
        parent: INodeNo,
        mode: u32,
        umask: u32,
        flags: i32,
        kill_suid_gid: bool,
        owner: Owner,
        reply: ReplyCreate,
    ) {
        let how = self.opening(req, flags, kill_suid_gid);
        let make = self.making((parent, None), Ok(New::File(how.usage())), (mode, umask), owner);
        let caller = Caller::of(req);
        self.0.serve(
            req,
            reply,
            async move |fs| fs.create(caller, make?, how).await,
            |fs, reply, (attr, opened)| {
                // The kernel takes one link away from whatever it is told.
                created(fs, reply, (Attr { nlink: 1, ..attr }, opened));
            },
        );
    }

    fn link(&self, req: &Request, ino: INodeNo, parent: INodeNo, name: &OsStr, reply: ReplyEntry) {
        let locks = Locks::Names(self.0.numbering.ino(parent));
        let (ino, place) = (self.0.numbering.ino(ino), self.0.numbering.place(parent, name));
        self.0.kernel.directory_locked(self.0.numbering.ino(parent));
        let caller = Caller::of(req);
        let work = async move |fs: Arc<Fs>| {
            fs.sizes.inode_locked(ino);
            let _lock = fs.sizes.harmless_lock(ino);
            fs.sizes.leave_far(ino).await?;
            fs.sizes.overriding(caller, None, fs.link(caller, ino, place?).await?).await
        };
        self.0.serve_locked(locks, req, reply, work, |fs, reply, attr| {
            reply.entry(&Duration::ZERO, &fs.show_once(attr, Route::Link), GENERATION);
        });
    }

    fn unlink(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(req, parent, name, false, reply);
    }

    fn rmdir(&self, req: &Request, parent: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.remove(req, parent, name, true, reply);
    }

    fn rename(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        new_parent: INodeNo,
        new_name: &OsStr,
        flags: RenameFlags,
        _: Option<Owner>,
        reply: ReplyEmpty,
    ) {
        let locks = Locks::Rename(self.0.numbering.ino(parent), self.0.numbering.ino(new_parent));
        let mode = match flags.bits() {
            0 => RenameMode::Replace,
            libc::RENAME_NOREPLACE => RenameMode::NoReplace,
            libc::RENAME_EXCHANGE => RenameMode::Exchange,
            _ => return reply.fail(&FsError::Invalid),
        };
        let (caller, numbering) = (Caller::of(req), self.0.numbering);
        let (from, to) = (numbering.place(parent, name), numbering.place(new_parent, new_name));
        let work = async move |fs: Arc<Fs>| {
            fs.rename(caller, Rename { from: from?, to: to?, mode, caller: Default::default() })
                .await
        };
        self.0.serve_locked(locks, req, reply, work, done);
    }

    fn open(
        &self,
        req: &Request,
        ino: INodeNo,
        flags: OpenFlags,
        kill_suid_gid: bool,
        reply: ReplyOpen,
    ) {
        let Some(reply) = self.0.probe_open(req, reply) else { return };
        let (ino, how) = (self.0.numbering.ino(ino), self.opening(req, flags.0, kill_suid_gid));
        let how = Opening { sets_size: false, ..how };
        let caller = Caller::of(req);
        self.0.serve(
            req,
            reply,
            async move |fs| fs.open_as(caller, ino, how).await,
            |fs, reply, opened| {
                let (handle, flags) = opened.hand_over(fs);
                reply.opened(handle, flags);
            },
        );
    }

    fn read(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        size: u32,
        flags: OpenFlags,
        owner: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let locks = owner.map_or(Locks::Inode(self.0.numbering.ino(ino)), |_| Locks::None);
        // Only a read into the page cache comes without an owner.
        let filler = owner.is_none().then(|| Caller::of(req));
        let work = async move |fs: Arc<Fs>| {
            fs.read(&*fs.handles.get(fh)?, (offset, size), flags.0, filler).await
        };
        self.0.serve_locked(locks, req, reply, work, |_, reply, Read { parts, hold }| {
            match &parts[..] {
                [part] => reply.data(part),
                many if many.len() > MAX_REPLY_PARTS => reply.data(&many.concat()),
                few => reply
                    .data_vectored(&few.iter().map(|part| IoSlice::new(part)).collect::<Vec<_>>()),
            }
            drop(hold);
        });
    }

    fn write(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        data: &[u8],
        kind: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let caller = Caller::of(req);
        let ino = self.0.numbering.ino(ino);
        let payload = self.0.payload(req, (ino, fh), (offset, data), (kind, flags.0));
        // The pieces of an asynchronous append must reach it in order.
        let in_pieces = flags.0 & libc::O_APPEND != 0;
        let begin = if kind.contains(WriteFlags::FUSE_WRITE_CACHE) {
            Begin::WithoutUser
        } else if in_pieces {
            Begin::AtOnce
        } else {
            Begin::InTurn
        };
        let work = async move |fs: Arc<Fs>| {
            let open = fs.handles.get(fh)?;
            let request = |data| WriteRequest { offset, data, kind, flags: flags.0 };
            let written =
                fs.with_payload(payload, |data| fs.write(caller, &open, request(data))).await?;
            if fs.drops_setid(caller, kind.contains(WriteFlags::FUSE_WRITE_KILL_SUIDGID)) {
                fs.clear_setgid(caller, open.file()?.attr_if_setgid()).await?;
            }
            Ok(written)
        };
        self.0.serve_when(
            begin,
            Locks::Inode(ino),
            req,
            reply,
            work,
            |_, reply, (length, writing)| {
                writing.into_iter().for_each(Writing::succeed);
                reply.written(length);
            },
        );
    }

    fn flush(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        owner: LockOwner,
        reply: ReplyEmpty,
    ) {
        let work = async move |fs: Arc<Fs>| {
            fs.client.flush(fs.handles.get(fh)?.file()?, Some(lock::Owner(owner.0))).await
        };
        self.0.serve_when(Begin::AtOnce, Locks::None, req, reply, work, done);
    }

    fn release(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        flags: OpenFlags,
        _: Option<LockOwner>,
        _: bool,
        reply: ReplyEmpty,
    ) {
        let work = async move |fs: Arc<Fs>| {
            let open = fs.handles.remove(fh)?;
            if open.cached && flags.0 & (libc::O_NOATIME | libc::O_ACCMODE) == libc::O_RDONLY {
                // It may have been read until now, from pages that we never heard of again.
                fs.client.touch(open.file()?);
            }
            fs.client.close(open.file()?).await;
            Ok(())
        };
        self.0.serve_when(Begin::WithoutUser, Locks::None, req, (), work, |_, (), ()| ());
        // Nobody waits for the answer, and until it comes the request counts for `max_background`.
        reply.ok();
    }

    fn fsync(&self, req: &Request, ino: INodeNo, fh: FileHandle, _: bool, reply: ReplyEmpty) {
        let ino = self.0.numbering.ino(ino);
        self.0.sizes.inode_locked(ino);
        let lock = self.0.sizes.harmless_lock(ino);
        let work = async move |fs: Arc<Fs>| {
            let _lock = lock;
            fs.client.fsync(fs.handles.get(fh)?.file()?).await?;
            fs.sizes.synchronized(ino).await;
            Ok(())
        };
        self.0.serve_locked(Locks::Inode(ino), req, reply, work, done);
    }

    fn opendir(&self, req: &Request, ino: INodeNo, _: OpenFlags, reply: ReplyOpen) {
        let (caller, ino) = (Caller::of(req), self.0.numbering.ino(ino));
        let open = move |fs: &Fs, reply: ReplyOpen, ()| {
            let handle = fs.handles.insert(Target::Dir(Dir::new(ino)), false, None);
            reply.opened(handle, FopenFlags::empty());
        };
        if !self.0.kernel.residents.may_misjudge(caller.pid, ino) {
            return open(&self.0, reply, ());
        }
        self.0.serve(
            req,
            reply,
            async move |fs| fs.check_again(caller, ino, acl::READ).await,
            open,
        );
    }

    fn readdir(
        &self,
        req: &Request,
        dir: INodeNo,
        fh: FileHandle,
        offset: u64,
        reply: ReplyDirectory,
    ) {
        let locks = Locks::Inode(self.0.numbering.ino(dir));
        let dir = self.0.numbering.ino(dir);
        let work = async move |fs: Arc<Fs>| fs.list((dir, fh), Cookie(offset)).await;
        self.0.serve_locked(locks, req, reply, work, |fs, mut reply, page| {
            for DirEntry { cookie, name, ino, kind } in page.entries() {
                if reply.add(
                    fs.numbering.node(ino),
                    cookie.0,
                    file_type(kind),
                    OsStr::from_bytes(name),
                ) {
                    break;
                }
            }
            reply.ok();
        });
    }

    fn readdirplus(
        &self,
        req: &Request,
        dir: INodeNo,
        fh: FileHandle,
        offset: u64,
        reply: ReplyDirectoryPlus,
    ) {
        let thread = req.pid();
        let locks = Locks::Inode(self.0.numbering.ino(dir));
        let dir = self.0.numbering.ino(dir);
        let work = async move |fs: Arc<Fs>| fs.list((dir, fh), Cookie(offset)).await;
        self.0.serve_locked(locks, req, reply, work, move |fs, reply, page| {
            fs.list_with_inodes((dir, fh), (thread, Cookie(offset)), &page, reply);
        });
    }

    fn releasedir(
        &self,
        _: &Request,
        dir: INodeNo,
        fh: FileHandle,
        _: OpenFlags,
        reply: ReplyEmpty,
    ) {
        self.0.kernel.handle_returned(self.0.numbering.ino(dir), fh);
        drop(self.0.handles.remove(fh));
        reply.ok();
    }

    fn fsyncdir(&self, req: &Request, dir: INodeNo, _: FileHandle, _: bool, reply: ReplyEmpty) {
        let locks = Locks::Inode(self.0.numbering.ino(dir));
        let dir = self.0.numbering.ino(dir);
        let work = async move |fs: Arc<Fs>| {
            fs.client.sync_directory(dir).await.or_else(|error| fs.removed(dir, error).map(drop))
        };
        self.0.serve_locked(locks, req, reply, work, done);
    }

    fn statfs(&self, req: &Request, _: INodeNo, reply: ReplyStatfs) {
        self.0.serve(
            req,
            reply,
            async |fs| fs.space().await,
            |_, reply, space| {
                let free = space.total_bytes.saturating_sub(space.used_bytes);
                let [total, free, available] = [space.total_bytes, free, space.available_bytes]
                    .map(|bytes| bytes / u64::from(BLOCK_BYTES));
                let (inodes, free_inodes) = (space.total_inodes, space.free_inodes);
                reply.statfs(
                    total,
                    free,
                    available,
                    inodes,
                    free_inodes,
                    BLOCK_BYTES,
                    MAX_NAME_BYTES as u32,
                    BLOCK_BYTES,
                );
            },
        );
    }

    fn setxattr(
        &self,
        req: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: &[u8],
        flags: i32,
        _: u32,
        reply: ReplyEmpty,
    ) {
        self.change_xattr(req, ino, name, Some(value), flags, reply);
    }

    fn removexattr(&self, req: &Request, ino: INodeNo, name: &OsStr, reply: ReplyEmpty) {
        self.change_xattr(req, ino, name, None, libc::XATTR_REPLACE, reply);
    }

    fn getxattr(&self, req: &Request, ino: INodeNo, name: &OsStr, size: u32, reply: ReplyXattr) {
        let locks = Locks::Inode(self.0.numbering.ino(ino));
        let (ino, name) = (self.0.numbering.ino(ino), name.as_bytes().to_vec());
        let caller = Caller::of(req);
        let work = async move |fs: Arc<Fs>| fs.get_xattr(caller, ino, &name).await;
        self.0.serve_locked(
            locks,
            req,
            reply,
            work,
            move |fs, reply, (value, _hold)| match value {
                Some(value) => sized(size)(fs, reply, value),
                None => reply.fail(&FsError::NoAttribute),
            },
        );
    }

    fn listxattr(&self, req: &Request, ino: INodeNo, size: u32, reply: ReplyXattr) {
        let (caller, ino) = (Caller::of(req), self.0.numbering.ino(ino));
        self.0.serve(req, reply, async move |fs| fs.list_xattrs(caller, ino).await, sized(size));
    }

    fn getlk(
        &self,
        req: &Request,
        ino: INodeNo,
        _: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        reply: ReplyLock,
    ) {
        let lock = self.describe_lock(ino, owner, (start, end), kind, pid);
        self.0.serve(
            req,
            reply,
            async |fs| fs.test_lock(lock?).await,
            |_, reply, found| match found {
                Some(lock) => reply.locked(lock.first, lock.last, lock_kind(lock.mode), lock.pid),
                None => reply.locked(0, 0, lock_kind(None), 0),
            },
        );
    }

    fn setlk(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        owner: LockOwner,
        start: u64,
        end: u64,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        self.lock(req, fh, self.describe_lock(ino, owner, (start, end), kind, pid), wait, reply);
    }

    fn flock(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        owner: LockOwner,
        kind: i32,
        pid: u32,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let lock = self.describe_lock(ino, owner, (0, u64::MAX), kind, pid);
        self.lock(req, fh, lock.map(|lock| Lock { family: Family::Flock, ..lock }), wait, reply);
    }

    fn ioctl(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        _: IoctlFlags,
        command: u32,
        data: &[u8],
        _: u32,
        reply: ReplyIoctl,
    ) {
        if command != control::IOCTL {
            return reply.error(Errno::ENOTTY);
        }
        let (caller, ino, data) = (Caller::of(req), self.0.numbering.ino(ino), data.to_vec());
        let work =
            async move |fs: Arc<Fs>| fs.control(caller, ino, &*fs.handles.get(fh)?, &data).await;
        self.0.serve(req, reply, work, |_, reply, answer| reply.ioctl(0, &answer));
    }

    /// The kernel then takes every file for ready, as on a local disk.
    fn poll(
        &self,
        _: &Request,
        _: INodeNo,
        _: FileHandle,
        _: fuser::PollNotifier,
        _: fuser::PollEvents,
        _: fuser::PollFlags,
        reply: fuser::ReplyPoll,
    ) {
        reply.error(Errno::ENOSYS);
    }

    fn fallocate(
        &self,
        req: &Request,
        ino: INodeNo,
        fh: FileHandle,
        offset: u64,
        length: u64,
        mode: i32,
        reply: ReplyEmpty,
    ) {
        let locks = Locks::Inode(self.0.numbering.ino(ino));
        let (caller, range) = (Caller::of(req), offset..offset.saturating_add(length));
        let work = async move |fs: Arc<Fs>| {
            let open = fs.handles.get(fh)?;
            let writing = fs.allocate(caller, &open, range, mode).await?;
            fs.clear_setgid(caller, open.file()?.attr_if_setgid()).await.map(|()| writing)
        };
        self.0.serve_locked(locks, req, reply, work, |_, reply, writing| {
            writing.succeed();
            reply.ok();
        });
    }

    fn lseek(
        &self,
        req: &Request,
        _: INodeNo,
        fh: FileHandle,
        offset: i64,
        whence: i32,
        reply: ReplyLseek,
    ) {
        let Some(reply) = self.0.sizes.probes.seeking(req, reply) else { return };
        let work = async move |fs: Arc<Fs>| {
            let (open, offset) =
                (fs.handles.get(fh)?, u64::try_from(offset).map_err(|_| FsError::NoSuchOffset)?);
            let file = open.file()?;
            // Dirty mapped pages are data too.
            fs.kernel.bypassing(file.ino(), offset..i64::MAX as u64).await;
            fs.client.seek(file, offset, whence == libc::SEEK_HOLE).await
        };
        self.0.serve(req, reply, work, |_, reply, found| reply.offset(found as i64));
    }

    fn copy_file_range(
        &self,
        req: &Request,
        _: INodeNo,
        from: FileHandle,
        from_offset: u64,
        ino: INodeNo,
        to: FileHandle,
        to_offset: u64,
        length: u64,
        _: CopyFileRangeFlags,
        reply: ReplyWrite,
    ) {
        let locks = Locks::Inode(self.0.numbering.ino(ino));
        let caller = Caller::of(req);
        let work = async move |fs: Arc<Fs>| {
            let (from, to) = (fs.handles.get(from)?, fs.handles.get(to)?);
            let copied = fs.copy(caller, (&from, from_offset), (&to, to_offset), length).await?;
            fs.clear_setgid(caller, to.file()?.attr_if_setgid()).await.map(|()| copied)
        };
        self.0.serve_locked(locks, req, reply, work, |_, reply, (copied, writing)| {
            writing.succeed();
            reply.written(copied);
        });
    }
}
