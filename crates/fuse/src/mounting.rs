//! Attaches the filesystem to a directory: by `mount(2)` for root, and `fusermount3` for others.

use std::ffi::CString;
use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::path::Path;

use fuser::{Config, MountOption, Session, SessionACL};
use plait_client::Tuning;
use rustix::mount::{MountFlags, UnmountFlags};
use rustix::process::{getgid, getuid};

use crate::Options;
use crate::dispatch::Dispatcher;

/// Each costs a buffer, and more rarely help: no thread waits for a server.
const MAX_DEFAULT_THREADS: usize = 16;

pub(crate) fn mount(
    fs: Dispatcher,
    at: &Path,
    options: &Options,
    tuning: &Tuning,
) -> io::Result<Session<Dispatcher>> {
    let choices = [
        (!options.suid, MountFlags::NOSUID, MountOption::NoSuid),
        (!options.dev, MountFlags::NODEV, MountOption::NoDev),
        (options.noexec, MountFlags::NOEXEC, MountOption::NoExec),
        (options.sync, MountFlags::SYNCHRONOUS, MountOption::Sync),
        (tuning.read_only, MountFlags::RDONLY, MountOption::RO),
        (!tuning.atime, MountFlags::NOATIME, MountOption::NoAtime),
    ];
    let (flags, named): (Vec<_>, Vec<_>) =
        choices.into_iter().filter(|(on, ..)| *on).map(|(_, flag, option)| (flag, option)).unzip();
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let acl = if options.allow_other { SessionACL::All } else { SessionACL::Owner };
    let mut config = Config::default();
    config.acl = acl;
    config.n_threads = Some(options.threads.unwrap_or(cores.min(MAX_DEFAULT_THREADS)));

    if !rustix::process::geteuid().is_root() {
        config.mount_options = named;
        config.mount_options.extend(options.suid.then_some(MountOption::Suid));
        config.mount_options.extend(options.dev.then_some(MountOption::Dev));
        config.mount_options.extend([
            MountOption::FSName(options.source.clone()),
            MountOption::Subtype("plait".into()),
            MountOption::DefaultPermissions,
        ]);
        return Session::new(fs, at, &config);
    }
    // fuser would give the mount the type `fuse`, and our commands could not tell it from others.
    let device = File::options().read(true).write(true).open("/dev/fuse")?;
    let data = format!(
        "fd={},rootmode=40000,user_id={},group_id={},default_permissions{}",
        device.as_raw_fd(),
        getuid().as_raw(),
        getgid().as_raw(),
        if options.allow_other { ",allow_other" } else { "" },
    );
    let flags = flags.into_iter().collect();
    rustix::mount::mount(&options.source, at, "fuse.plait", flags, &*CString::new(data)?)?;
    config.clone_fd = true;
    Session::from_fd(fs, device.into(), acl, config)
        .inspect_err(|_| _ = rustix::mount::unmount(at, UnmountFlags::DETACH))
}
