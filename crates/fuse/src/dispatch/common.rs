//! What several kinds of request have in common.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::sync::Arc;
use std::time::Duration;

use fuser::{
    Errno, FileHandle, Generation, INodeNo, LockOwner, Owner, ReplyCreate, ReplyEmpty, ReplyEntry,
    ReplyXattr, Request,
};
use plait_proto::change::{Make, New, Remove, SetXattr};
use plait_proto::lock::{self, Family, Lock, Scope};
use plait_proto::{Attr, FsResult, Name, rights};

use super::Dispatcher;
use crate::Fs;
use crate::caller::Caller;
use crate::convert::{lock_mode, permissions};
use crate::io::{Opened, Opening};
use crate::serve::Locks;
use crate::size::Route;

/// Inode numbers are never reused.
pub(super) const GENERATION: Generation = Generation(0);

pub(super) fn done(_: &Fs, reply: ReplyEmpty, (): ()) {
    reply.ok();
}

/// A reply that makes an inode can land after an invalidation, so its attributes expire at once.
fn made(fs: &Fs, reply: ReplyEntry, attr: Attr) {
    reply.entry(&Duration::ZERO, &fs.show_once(attr, Route::Create), GENERATION);
}

pub(super) fn created(fs: &Fs, reply: ReplyCreate, (attr, opened): (Attr, Opened)) {
    let (handle, flags) = opened.hand_over(fs);
    reply.created(&Duration::ZERO, &fs.show_once(attr, Route::Create), GENERATION, handle, flags);
}

pub(super) fn sized(room: u32) -> impl FnOnce(&Fs, ReplyXattr, Vec<u8>) {
    move |_, reply, value| match value.len() as u32 {
        length if room == 0 => reply.size(length),
        length if length > room => reply.error(Errno::ERANGE),
        _ => reply.data(&value),
    }
}

impl Dispatcher {
    pub(super) fn making(
        &self,
        (parent, name): (INodeNo, Option<&OsStr>),
        what: FsResult<New>,
        (mode, umask): (u32, u32),
        Owner { uid, gid }: Owner,
    ) -> FsResult<Make> {
        let name = name.map(|name| Name::new(name.as_bytes())).transpose()?;
        if name.is_some() {
            self.0.kernel.directory_locked(self.0.numbering.ino(parent));
        }
        let (mode, umask) = (permissions(mode), permissions(umask) & 0o777);
        let caller = rights::Caller::new(uid, gid);
        Ok(Make { dir: self.0.numbering.ino(parent), name, what: what?, mode, umask, caller })
    }

    pub(super) fn make(&self, req: &Request, make: FsResult<Make>, reply: ReplyEntry) {
        let locks = make.as_ref().map_or(Locks::None, |make| Locks::Names(make.dir));
        let caller = Caller::of(req);
        self.0.serve_locked(locks, req, reply, async move |fs| fs.make(caller, make?).await, made);
    }

    pub(super) fn make_and_open(
        &self,
        req: &Request,
        make: FsResult<Make>,
        how: Opening,
        reply: ReplyCreate,
    ) {
        let locks = make.as_ref().map_or(Locks::None, |make| Locks::Names(make.dir));
        let caller = Caller::of(req);
        self.0.serve_locked(
            locks,
            req,
            reply,
            async move |fs| fs.create(caller, make?, how).await,
            created,
        );
    }

    pub(super) fn opening(&self, req: &Request, flags: i32, kill_suid_gid: bool) -> Opening {
        Opening {
            flags,
            thread: req.pid(),
            drop_setid: self.0.drops_setid(Caller::of(req), kill_suid_gid),
            sets_size: true,
        }
    }

    pub(super) fn remove(
        &self,
        req: &Request,
        parent: INodeNo,
        name: &OsStr,
        directory: bool,
        reply: ReplyEmpty,
    ) {
        let locks = Locks::Names(self.0.numbering.ino(parent));
        let (caller, place) = (Caller::of(req), self.0.numbering.place(parent, name));
        self.0.kernel.directory_locked(self.0.numbering.ino(parent));
        let work = async move |fs: Arc<Fs>| {
            fs.remove(caller, Remove { place: place?, directory, caller: Default::default() }).await
        };
        self.0.serve_locked(locks, req, reply, work, done);
    }

    pub(super) fn change_xattr(
        &self,
        req: &Request,
        ino: INodeNo,
        name: &OsStr,
        value: Option<&[u8]>,
        flags: i32,
        reply: ReplyEmpty,
    ) {
        let locks = Locks::Inode(self.0.numbering.ino(ino));
        let set = SetXattr {
            ino: self.0.numbering.ino(ino),
            name: name.as_bytes().to_vec(),
            value: value.map(<[u8]>::to_vec),
            must_exist: [(libc::XATTR_CREATE, false), (libc::XATTR_REPLACE, true)]
                .into_iter()
                .find_map(|(flag, exists)| (flags & flag != 0).then_some(exists)),
            caller: Default::default(),
        };
        let caller = Caller::of(req);
        self.0.kernel.directory_locked(set.ino);
        self.0.serve_locked(
            locks,
            req,
            reply,
            async move |fs| fs.set_xattr(caller, set).await,
            done,
        );
    }

    pub(super) fn describe_lock(
        &self,
        ino: INodeNo,
        owner: LockOwner,
        (first, last): (u64, u64),
        kind: i32,
        pid: u32,
    ) -> FsResult<Lock> {
        let (ino, owner) = (self.0.numbering.ino(ino), lock::Owner(owner.0));
        let (family, scope) = (Family::Fcntl, Scope::Unknown);
        Ok(Lock { ino, family, owner, scope, pid, first, last, mode: lock_mode(kind)? })
    }

    /// Unlike other calls, a wait for a lock ends at any signal.
    pub(super) fn lock(
        &self,
        req: &Request,
        fh: FileHandle,
        lock: FsResult<Lock>,
        wait: bool,
        reply: ReplyEmpty,
    ) {
        let caller = Caller::of(req);
        let work = async move |fs: Arc<Fs>| {
            let interrupt = wait.then(|| fs.interrupts.raised(caller.request));
            fs.set_lock(caller, fs.handles.get(fh)?.file()?, lock?, interrupt).await
        };
        self.0.serve(req, reply, work, done);
    }
}
