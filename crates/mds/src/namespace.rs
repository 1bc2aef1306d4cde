//! Changes to names: make, link, remove and rename.

use std::sync::{Arc, LazyLock};

use plait_proto::acl::WRITE;
use plait_proto::change::{Make, New, Place, Remove, Rename, RenameMode};
use plait_proto::quota::{Account, Class, Ownership, Usage};
use plait_proto::rights::Caller;
use plait_proto::{
    Attr, Body, DirBody, FileBody, FsError, FsResult, Ino, Layout, LayoutPlan, MAX_SYMLINK_BYTES,
    SETGID, Stamp, Timestamp,
};

use crate::records::{Dirent, Inode, Phase, Suspicion};
use crate::request::{Context, Step};
use crate::tables::Txn;

/// As on ext4. Directories have no limit.
const MAX_LINKS: u32 = 65_000;
/// Bounds the walk that keeps a directory from being moved into itself.
const MAX_DEPTH: usize = 1 << 16;
/// No inode has this number. Its shard is held by whoever gives a directory another parent.
const MOVING: Ino = Ino(0);

/// An inode with one name and no attributes beyond those given.
pub(crate) fn new_inode(
    ino: Ino,
    body: Body,
    mode: u16,
    owner: (u32, u32),
    time: Timestamp,
) -> Inode {
    let attr = Attr {
        ino,
        mode,
        nlink: if matches!(body, Body::Directory(_)) { 2 } else { 1 },
        uid: owner.0,
        gid: owner.1,
        project: 0,
        size: if let Body::Symlink(target) = &body { target.len() as u64 } else { 0 },
        atime: time,
        mtime: time,
        ctime: time,
        btime: time,
        read: time,
        acl: None,
        xattr_bytes: 0,
        has_capability: false,
        lost: Stamp::default(),
        body,
    };
    Inode {
        attr,
        phase: Phase::Settled,
        must_cut: false,
        suspicion: Suspicion::None,
        awaits_name: false,
    }
}

fn is_dir(inode: &Inode) -> bool {
    inode.attr.dir().is_some()
}

/// Counts `child` into `dir`, or out of it.
pub(crate) fn count_entry(dir: &mut Inode, child: &Inode, sign: i8, time: Timestamp) {
    if is_dir(child) {
        dir.attr.nlink = dir.attr.nlink.saturating_add_signed(sign.into());
    }
    if let Some(body) = dir.attr.dir_mut() {
        body.entries = body.entries.saturating_add_signed(sign.into());
    }
    (dir.attr.mtime, dir.attr.ctime) = (time, time);
}

/// Checks that `child` may lose its name to something that is a directory, or is not.
fn check_removable(child: &Inode, directory: bool) -> FsResult<()> {
    match (child.attr.dir(), directory) {
        (Some(_), false) => Err(FsError::IsDirectory),
        (None, true) => Err(FsError::NotDirectory),
        (Some(body), true) if body.entries > 0 => Err(FsError::NotEmpty),
        _ => Ok(()),
    }
}

pub(crate) fn drop_link(mut child: Inode, time: Timestamp) -> Inode {
    child.attr.nlink = if is_dir(&child) { 0 } else { child.attr.nlink.saturating_sub(1) };
    child.attr.ctime = time;
    child
}

impl Context<'_> {
    fn living_directory(&mut self, ino: Ino) -> Step<Inode> {
        self.reach(ino)?;
        Ok(Some(self.directory(ino)?).filter(|dir| dir.attr.nlink > 0).ok_or(FsError::NotFound)?)
    }

    /// A request joins the queues of its directories only once its files are free, or a flush to
    /// a server that is away would stop every change in them.
    pub(crate) fn admit_names(&mut self, children: &[Ino], dirs: &[Ino]) -> Step<()> {
        if children.iter().any(|child| self.leases(*child).may_be_slow(*child)) {
            self.admit_change(children.iter().copied())?;
        }
        self.admit_change(children.iter().chain(dirs).copied())
    }

    fn check_vacant(&self, place: &Place) -> FsResult<()> {
        match self.tables.dirent(place)? {
            None => self.mds.room.check(),
            Some(dirent) if dirent.name == place.name => Err(FsError::Exists),
            // Two names with one 63-bit hash. Refusing is safe; listing both would not be.
            Some(_) => Err(FsError::NoSpace),
        }
    }

    pub(crate) fn set_name(&self, txn: &mut Txn, place: &Place, child: Option<&Inode>) {
        let key = (place.dir, place.name.cookie(self.tables.fs));
        match child.map(|child| (child.attr.ino, child.attr.kind())) {
            Some((ino, kind)) => txn.put(&key, &Dirent { name: place.name.clone(), ino, kind }),
            None => txn.delete::<Dirent>(&key),
        }
    }

    /// By the directory's default, else the root's, else the built-in one.
    fn layout_in(&self, dir: &DirBody) -> FsResult<Layout> {
        static BUILT_IN: LazyLock<LayoutPlan> = LazyLock::new(LayoutPlan::default);
        let (targets, root) = (self.mds.targets.read(), self.mds.root_plan.read());
        let plan = dir.default_layout.as_deref().or(root.as_deref()).unwrap_or(&BUILT_IN);
        Ok(targets.placement.place(plan)?)
    }

    fn new_body(&mut self, dir: &DirBody, make: &Make) -> FsResult<Body> {
        Ok(match &make.what {
            New::File(_) => Body::File(FileBody {
                layout: Arc::new(self.layout_in(dir)?),
                objects: None,
                buffered_bytes: 0,
                data_version: self.tables.stamp()?,
                written: self.time(),
            }),
            _ if make.name.is_none() => return Err(FsError::Invalid),
            New::Directory => Body::Directory(DirBody {
                parent: make.dir,
                entries: 0,
                // The root's default is looked up, not copied, so that changing it reaches all.
                default_layout: dir.default_layout.clone().filter(|_| make.dir != Ino::ROOT),
                default_acl: dir.default_acl.clone(),
            }),
            New::Symlink(target) => match target.len() {
                0 => return Err(FsError::NotFound),
                1..=MAX_SYMLINK_BYTES => Body::Symlink(target.clone()),
                _ => return Err(FsError::NameTooLong),
            },
            New::Special(special) => Body::Special(*special),
        })
    }

    pub(crate) fn make(&mut self, txn: &mut Txn, make: &Make) -> Step<Vec<Ino>> {
        let mut dir = self.living_directory(make.dir)?;
        let place = make.name.clone().map(|name| Place { dir: make.dir, name });
        place.as_ref().map_or_else(|| self.mds.room.check(), |place| self.check_vacant(place))?;
        let caller = &make.caller;
        caller.check_create(&dir.attr)?;
        let asked = match make.what {
            New::Directory => make.mode & 0o7777,
            _ => caller.limit_new_mode(make.mode & 0o7777, &dir.attr)?,
        };
        let inherits_group = dir.attr.mode & SETGID != 0;
        let gid = if inherits_group { dir.attr.gid } else { caller.gid };
        let owner = Ownership { uid: caller.uid, gid, project: dir.attr.project };
        self.check_quota(&owner.accounts(), Usage { bytes: 0, files: 1 })?;
        self.admit_change(place.as_ref().map(|place| place.dir))?;
        let dir_body = dir.attr.dir().ok_or(FsError::NotDirectory)?;
        let ino = self.reach_new(make.dir)?;
        let body = self.new_body(dir_body, make)?;
        let (mut mode, acl) = match (&body, &dir_body.default_acl) {
            (Body::Symlink(_), _) => (0o777, None),
            (_, Some(default)) => default.inherit(asked),
            (_, None) => (asked & !make.umask, None),
        };
        if inherits_group && make.what == New::Directory {
            mode |= SETGID;
        }
        let mut child = new_inode(ino, body, mode, (caller.uid, gid), self.time());
        (child.attr.acl, child.attr.project) = (acl, dir.attr.project);

        let Some(place) = place else {
            (child.attr.nlink, child.awaits_name) = (0, true);
            txn.add(child);
            return Ok(vec![ino]);
        };
        count_entry(&mut dir, &child, 1, self.time());
        self.set_name(txn, &place, Some(&child));
        txn.add(child);
        txn.update(dir);
        Ok(vec![ino, make.dir])
    }

    pub(crate) fn link(
        &mut self,
        txn: &mut Txn,
        ino: Ino,
        place: &Place,
        caller: &Caller,
    ) -> Step<Vec<Ino>> {
        let mut dir = self.living_directory(place.dir)?;
        self.reach(ino)?;
        let mut child = self.inode(ino)?;
        self.check_vacant(place)?;
        caller.check_link(&child.attr)?;
        caller.check_create(&dir.attr)?;
        if is_dir(&child) {
            return Err(FsError::NotPermitted.into());
        }
        if child.attr.nlink >= MAX_LINKS {
            return Err(FsError::TooManyLinks.into());
        }
        if !std::mem::take(&mut child.awaits_name) && child.attr.nlink == 0 {
            return Err(FsError::NotFound.into());
        }
        if child.attr.nlink == 0 {
            self.join_project(&mut child, dir.attr.project)?;
        } else if ![0, child.attr.project].contains(&dir.attr.project) {
            return Err(FsError::OtherProject.into());
        }
        self.admit_names(&[ino], &[place.dir])?;
        child.attr.nlink += 1;
        child.attr.ctime = self.time();
        count_entry(&mut dir, &child, 1, self.time());
        self.set_name(txn, place, Some(&child));
        txn.update(child);
        txn.update(dir);
        Ok(vec![ino, place.dir])
    }

    pub(crate) fn remove(&mut self, txn: &mut Txn, remove: &Remove) -> Step<Vec<Ino>> {
        let mut dir = self.living_directory(remove.place.dir)?;
        let child = self.child(&remove.place)?.ok_or(FsError::NotFound)?;
        remove.caller.check_remove(&dir.attr, &child.attr)?;
        check_removable(&child, remove.directory)?;
        let inos = vec![child.attr.ino, dir.attr.ino];
        self.admit_names(&inos[..1], &inos[1..])?;
        count_entry(&mut dir, &child, -1, self.time());
        self.set_name(txn, &remove.place, None);
        txn.update(drop_link(child, self.time()));
        txn.update(dir);
        Ok(inos)
    }

    /// Whether moving `top` from the directory `from` into `dir` would put it below itself.
    fn is_within(&mut self, mut dir: Ino, top: &Inode, from: Ino) -> Step<bool> {
        if !is_dir(top) || dir == from {
            return Ok(dir == top.attr.ino);
        }
        // Now no parent changes, so the store can be read without the ancestors' locks.
        self.reach(MOVING)?;
        for _ in 0..MAX_DEPTH {
            if dir == top.attr.ino || dir == Ino::ROOT {
                return Ok(dir == top.attr.ino);
            }
            let inode: Inode = self.tables.read(&dir)?.ok_or(FsError::Stale)?;
            dir = inode.attr.dir().ok_or(FsError::Corrupt)?.parent;
        }
        Err(FsError::NameTooLong.into())
    }

    fn join_project(&mut self, child: &mut Inode, id: u32) -> Step<()> {
        if child.attr.project != id {
            self.check_transfer(child, Account { class: Class::Project, id })?;
            child.attr.project = id;
        }
        Ok(())
    }

    /// Gives `child` the project that it is to have once it has moved between these directories.
    /// What one batch cannot move is refused, so that `mv` copies it.
    fn follow_project(&mut self, child: &mut Inode, from: &Inode, to: &Inode) -> Step<()> {
        let (own, from, to) = (child.attr.project, from.attr.project, to.attr.project);
        let is_alone = child.attr.dir().map_or(child.attr.nlink == 1, |dir| dir.entries == 0);
        match is_dir(child) {
            _ if from == to || own == to => Ok(()),
            // The top of a project takes that along.
            true if own != from => Ok(()),
            _ if is_alone => self.join_project(child, to),
            _ => Err(FsError::OtherProject.into()),
        }
    }

    pub(crate) fn rename(&mut self, txn: &mut Txn, rename: &Rename) -> Step<Vec<Ino>> {
        let Rename { from, to, mode, caller } = rename;
        let mut dirs = vec![self.living_directory(from.dir)?];
        if to.dir != from.dir {
            dirs.push(self.living_directory(to.dir)?);
        }
        let (source_dir, target_dir) = (0, dirs.len() - 1);
        let mut moved = self.child(from)?.ok_or(FsError::NotFound)?;
        let mut displaced = self.child(to)?;
        let children = std::iter::once(&moved).chain(&displaced);
        let inos: Vec<_> = children.chain(&dirs).map(|inode| inode.attr.ino).collect();

        match (&displaced, mode) {
            (Some(_), RenameMode::NoReplace) => return Err(FsError::Exists.into()),
            (None, RenameMode::Exchange) => return Err(FsError::NotFound.into()),
            (None, _) => {
                caller.check_create(&dirs[target_dir].attr)?;
                self.check_vacant(to)?;
            }
            (Some(same), _) if same.attr.ino == moved.attr.ino => return Ok(inos),
            (Some(other), _) => caller.check_remove(&dirs[target_dir].attr, &other.attr)?,
        }
        caller.check_remove(&dirs[source_dir].attr, &moved.attr)?;
        let exchange = *mode == RenameMode::Exchange;
        if self.is_within(to.dir, &moved, from.dir)? {
            return Err(FsError::Invalid.into());
        }
        match &displaced {
            Some(other) if exchange && self.is_within(from.dir, other, to.dir)? => {
                return Err(FsError::Invalid.into());
            }
            Some(other) if !exchange => check_removable(other, is_dir(&moved))?,
            _ => {}
        }
        // A directory's `..` changes with its parent.
        for child in std::iter::once(&moved).chain(displaced.as_ref().filter(|_| exchange)) {
            if is_dir(child) && from.dir != to.dir {
                caller.check_access(&child.attr, WRITE)?;
            }
        }
        self.follow_project(&mut moved, &dirs[source_dir], &dirs[target_dir])?;
        if let Some(other) = displaced.as_mut().filter(|_| exchange) {
            self.follow_project(other, &dirs[target_dir], &dirs[source_dir])?;
        }
        let (children, parents) = inos.split_at(inos.len() - dirs.len());
        self.admit_names(children, parents)?;
        self.mds.purges.renaming(children);

        let time = self.time();
        let relocate = |txn: &mut Txn, dirs: &mut [Inode], mut child: Inode, from, to| {
            count_entry(&mut dirs[from], &child, -1, time);
            let new_dir: &mut Inode = &mut dirs[to];
            count_entry(new_dir, &child, 1, time);
            if let Some(body) = child.attr.dir_mut() {
                body.parent = new_dir.attr.ino;
            }
            child.attr.ctime = time;
            txn.update(child);
        };
        let swapped = displaced.as_ref().filter(|_| exchange);
        self.set_name(txn, from, swapped);
        self.set_name(txn, to, Some(&moved));
        relocate(txn, &mut dirs, moved, source_dir, target_dir);
        match displaced {
            Some(other) if exchange => relocate(txn, &mut dirs, other, target_dir, source_dir),
            Some(other) => {
                count_entry(&mut dirs[target_dir], &other, -1, time);
                txn.update(drop_link(other, time));
            }
            None => {}
        }
        dirs.into_iter().for_each(|dir| txn.update(dir));
        Ok(inos)
    }
}
