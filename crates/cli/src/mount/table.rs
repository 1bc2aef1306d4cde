//! The kernel's list of mounts, which can be read without touching a mount that may be wedged.

use std::ffi::OsString;
use std::os::fd::{AsFd, AsRawFd};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use anyhow::{Context, Result, anyhow, ensure};
use rustix::io::Errno;
use rustix::mount::{UnmountFlags, unmount};

use crate::output::shown;

pub(super) const MOUNTINFO: &str = "/proc/self/mountinfo";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Entry {
    id: u64,
    parent: u64,
    /// The minor device number, which names the FUSE connection.
    connection: u32,
    pub(crate) point: PathBuf,
    pub(crate) is_plait: bool,
    /// The filesystem itself is read-only, not only this view of it.
    pub(crate) read_only: bool,
    /// Those of this view and then those of the filesystem, like `rw,nosuid,rw,allow_other`.
    options: String,
    /// Like `mds1:/subdir`.
    pub(crate) source: String,
}

pub(crate) struct Table(Vec<Entry>);

impl Table {
    pub(crate) fn read() -> Result<Self> {
        let text = std::fs::read(MOUNTINFO).context("cannot list mounts in /proc")?;
        Ok(Self::parse(&text))
    }

    pub(crate) fn parse(mountinfo: &[u8]) -> Self {
        Self(mountinfo.split(|byte| *byte == b'\n').filter_map(parse).collect())
    }

    /// The Plait mounts that no other mount covers.
    pub(crate) fn plait_mounts(&self) -> impl Iterator<Item = &Entry> {
        let covers =
            |upper: &Entry, lower: &Entry| upper.parent == lower.id && upper.point == lower.point;
        let on_top = move |entry: &&Entry| !self.0.iter().any(|other| covers(other, entry));
        self.0.iter().filter(|entry| entry.is_plait).filter(on_top)
    }

    /// Whether reads advance atime through any view of the filesystem that `entry` shows. `None`
    /// if there is no view.
    pub(super) fn wants_atime(&self, entry: &Entry) -> Option<bool> {
        let views =
            self.0.iter().filter(|view| view.is_plait && view.connection == entry.connection);
        views.map(|view| view.is_writable() && !view.has_option("noatime")).max()
    }

    /// The Plait mount, if any, that an open file is on.
    pub(crate) fn holding(&self, file: impl AsFd) -> Result<Option<&Entry>> {
        let info =
            std::fs::read_to_string(format!("/proc/self/fdinfo/{}", file.as_fd().as_raw_fd()))?;
        let id = info.lines().find_map(|line| line.strip_prefix("mnt_id:")?.trim().parse().ok());
        Ok(self.0.iter().find(|entry| Some(entry.id) == id && entry.is_plait))
    }
}

/// The Plait mount at the canonical path `point`, alive or dead.
pub(crate) fn plait_at(point: &Path) -> Result<Option<Entry>> {
    Ok(Table::read()?.plait_mounts().find(|entry| entry.point == point).cloned())
}

fn parse(line: &[u8]) -> Option<Entry> {
    let fields: Vec<_> = line.split(|byte| *byte == b' ').collect();
    let text = |index: usize| str::from_utf8(fields.get(index)?).ok();
    let dash = fields.iter().skip(6).position(|field| *field == b"-")? + 6;
    Some(Entry {
        id: text(0)?.parse().ok()?,
        parent: text(1)?.parse().ok()?,
        connection: text(2)?.split_once(':')?.1.parse().ok()?,
        point: OsString::from_vec(unescape(fields[4])).into(),
        is_plait: text(dash + 1)? == "fuse.plait",
        read_only: fields.get(dash + 3)?.starts_with(b"ro"),
        options: format!("{},{}", text(5)?, String::from_utf8_lossy(fields[dash + 3])),
        source: String::from_utf8_lossy(&unescape(fields[dash + 2])).into(),
    })
}

/// The kernel writes a space, tab, newline or backslash as `\ooo`.
fn unescape(mut rest: &[u8]) -> Vec<u8> {
    let mut bytes = Vec::new();
    loop {
        rest = match rest {
            [b'\\', a @ b'0'..=b'3', b @ b'0'..=b'7', c @ b'0'..=b'7', tail @ ..] => {
                bytes.push((a - b'0') << 6 | (b - b'0') << 3 | (c - b'0'));
                tail
            }
            [byte, tail @ ..] => {
                bytes.push(*byte);
                tail
            }
            [] => return bytes,
        };
    }
}

impl Entry {
    pub(super) fn has_option(&self, option: &str) -> bool {
        self.options.split(',').any(|own| own == option)
    }

    pub(crate) fn is_writable(&self) -> bool {
        !self.has_option("ro")
    }

    /// Whether this mount is still the one at its mount point.
    pub(crate) fn is_mounted(&self) -> Result<bool> {
        let same = |now: Self| (now.id, now.connection) == (self.id, self.connection);
        Ok(plait_at(&self.point)?.is_some_and(same))
    }

    /// Unmounts it. If it is busy that fails, unless `lazily`.
    pub(crate) fn unmount(&self, lazily: bool) -> Result<()> {
        let detach = if lazily { UnmountFlags::DETACH } else { UnmountFlags::empty() };
        if !self.is_mounted()? {
            return Ok(());
        }
        let result = match unmount(&self.point, UnmountFlags::NOFOLLOW | detach) {
            Err(Errno::PERM) => self.unmount_as_user(lazily),
            result => result.map_err(Into::into),
        };
        if result.is_err() && !self.is_mounted()? {
            return Ok(()); // Someone else was quicker.
        }
        result.with_context(|| format!("cannot unmount {}", shown(&self.point)))
    }

    fn unmount_as_user(&self, lazily: bool) -> Result<()> {
        let run = |program| {
            let mut command = Command::new(program);
            command.args([if lazily { "-uz" } else { "-u" }, "--"]).arg(&self.point);
            command.stdin(Stdio::null()).output()
        };
        let output = run("fusermount3")
            .or_else(|_| run("fusermount"))
            .map_err(|error| anyhow!("cannot run fusermount3: {error}; install fuse3"))?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr).trim());
        Ok(())
    }

    /// Removes a mount whose daemon is dead or killed, and fails every call that waits in it.
    pub(crate) fn destroy(&self) -> Result<()> {
        if self.is_mounted()? {
            // The first needs fusectl, and the second root; either aborts the connection.
            let _ =
                std::fs::write(format!("/sys/fs/fuse/connections/{}/abort", self.connection), "1");
            let _ = unmount(
                &self.point,
                UnmountFlags::NOFOLLOW | UnmountFlags::FORCE | UnmountFlags::DETACH,
            );
        }
        self.unmount(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn odd_mount_points_and_covered_mounts() {
        let lines = [
            &br"7 1 0:52 / /a\040b\134 rw shared:3 - fuse.plait h:/ ro,user_id=0"[..],
            b"8 1 0:53 / /c rw - fuse.plait h:/ rw",
            b"9 8 0:54 / /c rw - tmpfs none rw",
        ];
        let table = Table(lines.into_iter().filter_map(parse).collect());
        let found: Vec<_> = table.plait_mounts().collect();
        assert_eq!(found.len(), 1);
        assert_eq!((found[0].point.as_path(), found[0].connection), (Path::new(r"/a b\"), 52));
        assert!(found[0].read_only);
    }
}
