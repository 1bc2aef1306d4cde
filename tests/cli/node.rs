//! A stand-in for another machine: namespaces with their own network, processes, /etc and /sbin.

use std::path::PathBuf;

use plait_harness::{Cmd, NOBODY, Running, eventually};
use tempfile::TempDir;

/// Runs inside the new namespaces, where no mount reaches the real machine.
const BOOT: &str = r#"
    cd "$1"
    # Copies of other tests' mounts would keep those alive after they are unmounted.
    umount --all --lazy --no-canonicalize --internal-only --no-mtab --types fuse.plait || :
    hostname "$2"
    ip link set lo up
    for dir in /etc "$(realpath /sbin)"; do
        name=$(basename "$dir")
        mkdir "$name" "$name.work"
        mount -nt overlay -o "lowerdir=$dir,upperdir=$PWD/$name,workdir=$PWD/$name.work" none "$dir"
    done
    for dir in /run /mnt /usr/local/bin /etc/plait /dev/infiniband; do
        [[ ! -d $dir ]] || mount -nt tmpfs -o mode=755 none "$dir"
    done
    mkdir srv log
    mount -n --bind srv /srv
    mount -n --bind log /var/log
    rm -f /sbin/mount.plait
    : >/etc/fstab
    # Open to all, as distributions have it, on machines that keep it to root.
    mknod -m 666 /run/fuse c 10 229
    mount -n --bind /run/fuse /dev/fuse
    echo booted
    sleep infinity & wait
"#;

/// Dropping it ends its first process, and with that all its processes and mounts.
pub(crate) struct Node {
    holder: Running,
    home: TempDir,
}

impl Node {
    /// Its commands start in a directory that holds the binary. It has no RDMA device.
    pub(crate) fn boot(name: &str) -> Self {
        let home = plait_harness::scratch();
        Cmd::new("cp").arg(plait_harness::binary(crate::BUILT)).arg(home.path().join("plait")).ok();
        let spaces = ["--mount", "--net", "--uts", "--pid", "--mount-proc", "--kill-child"];
        let boot = Cmd::new("unshare").args(spaces).args(["bash", "-euc", BOOT, "boot"]);
        let holder = boot.arg(home.path()).arg(name).spawn();
        eventually("the node boots", 60, || holder.has_ended() || !holder.stdout().is_empty());
        assert!(!holder.has_ended(), "{}", holder.wait());
        Self { holder, home }
    }

    pub(crate) fn pid(&self) -> u32 {
        self.holder.pid()
    }

    pub(crate) fn home(&self) -> PathBuf {
        self.home.path().to_owned()
    }

    fn enter(&self, user: u32, script: &str) -> Cmd {
        let id = self.pid();
        let pids = format!("--pid=/proc/{id}/ns/pid_for_children");
        Cmd::new("nsenter")
            .args([&format!("--target={id}"), "--mount", "--net", "--uts", &pids])
            .args([format!("--setuid={user}"), format!("--setgid={user}")])
            .args(["bash", "-euo", "pipefail", "-c", &format!("cd \"$HOME\"\n{script}"), "bash"])
            .env("PATH", "/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin")
            .env("HOME", self.home())
            .env("LC_ALL", "C")
    }

    pub(crate) fn root(&self, script: &str) -> Cmd {
        self.enter(0, script)
    }

    pub(crate) fn nobody(&self, script: &str) -> Cmd {
        self.enter(NOBODY, script)
    }

    /// Puts `plait` on the path, and the mount helper in /sbin.
    pub(crate) fn install(self) -> Self {
        self.root("ln -s ~/plait /usr/local/bin/; ln -s ~/plait /sbin/mount.plait").ok();
        self
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let logs = Cmd::shell(r#"find "$1" -name '*.log' -exec tail -vn 20 {} +"#);
            eprintln!("{}", logs.arg(self.home()).output().stdout);
        }
    }
}
