//! A server's directory on a small ext4 of its own, which can fill up, fail and lose power.

use std::fs::{self, File};
use std::path::{Path, PathBuf};

use plait_harness::{Cluster, Cmd};
use rustix::fs::{FallocateFlags, fallocate, statvfs};
use rustix::mount::{UnmountFlags, unmount};

use crate::{MIB, script};

/// The cluster unmounts it.
pub(crate) struct Disk {
    point: PathBuf,
    /// A tmpfs, with the image of the device.
    shelf: PathBuf,
}

/// While this lives, every change to a disk hangs.
pub(crate) struct Frozen<'a>(&'a Disk);

impl Drop for Frozen<'_> {
    fn drop(&mut self) {
        Cmd::new("fsfreeze").arg("-u").arg(&self.0.point).output();
    }
}

pub(crate) fn mount_tmpfs(point: &Path, options: &str) {
    fs::create_dir_all(point).unwrap();
    Cmd::new("mount").args(["-t", "tmpfs", "-o", options, "none"]).arg(point).ok();
}

/// Takes every free block of a filesystem, as another program might, for the file `path`.
fn fill(path: &Path) {
    let file = File::options().create(true).append(true).open(path).unwrap();
    for step in [MIB as u64, 4096] {
        let end = || file.metadata().unwrap().len();
        while fallocate(&file, FallocateFlags::empty(), end(), step).is_ok() {}
    }
}

impl Disk {
    /// For the server `name` of a cluster that has yet to start.
    pub(crate) fn new(cluster: &Cluster, name: &str, mebibytes: usize) -> Self {
        let disk = Self { point: cluster.dir().join(name), shelf: cluster.scratch().join(name) };
        mount_tmpfs(&disk.shelf, &format!("size={}m", 2 * mebibytes + 1));
        File::create(disk.image()).unwrap().set_len((mebibytes * MIB) as u64).unwrap();
        let options = "-q -b 4096 -m 0 -N 4096 -E lazy_itable_init=0,lazy_journal_init=0";
        Cmd::new("mkfs.ext4").args(options.split(' ')).arg(disk.image()).ok();
        fs::create_dir_all(&disk.point).unwrap();
        disk.mount();
        disk
    }

    fn image(&self) -> PathBuf {
        self.shelf.join("image")
    }

    fn mount(&self) {
        // With a long `commit`, nothing is synced unless somebody asks.
        let options = ["-t", "ext4", "-o", "loop,commit=300,errors=continue"];
        Cmd::new("mount").args(options).arg(self.image()).arg(&self.point).ok();
    }

    pub(crate) fn available_bytes(&self) -> usize {
        let space = statvfs(&self.point).unwrap();
        (space.f_bavail * space.f_frsize) as usize
    }

    pub(crate) fn freeze(&self) -> Frozen<'_> {
        Cmd::new("fsfreeze").arg("-f").arg(&self.point).ok();
        Frozen(self)
    }

    /// Leaves no room, with a file that is not Plait's.
    pub(crate) fn fill(&self) {
        fill(&self.point.join("lost+found/filler"));
    }

    pub(crate) fn unfill(&self) {
        fs::remove_file(self.point.join("lost+found/filler")).unwrap();
    }

    /// Until [`Self::heal`], the device fails writes to blocks that are now free, as a thin volume
    /// does whose pool has run out. The filesystem accepts them, and its journal goes on working.
    pub(crate) fn fail_writes(&self) {
        Cmd::new("sync").arg("-f").arg(&self.point).ok();
        let image = File::options().write(true).open(self.image()).unwrap();
        fallocate(&image, FallocateFlags::empty(), 0, image.metadata().unwrap().len()).unwrap();
        Cmd::new("fstrim").arg(&self.point).ok();
        fill(&self.shelf.join("filler"));
    }

    pub(crate) fn heal(&self) {
        fs::remove_file(self.shelf.join("filler")).unwrap();
    }

    /// Loses all that has not reached the device. The server must be dead.
    pub(crate) fn power_cycle(&self) {
        script("shutdown.py").arg(&self.point).ok();
        // A copy of the image, because a child or a mount namespace of another test may keep the
        // old filesystem alive for a while.
        let copy = self.shelf.join("copy");
        Cmd::new("cp").arg("--sparse=always").arg(self.image()).arg(&copy).ok();
        unmount(&self.point, UnmountFlags::DETACH).unwrap();
        fs::rename(copy, self.image()).unwrap();
        self.mount();
    }
}
