//! Kernel requests to client calls, and the rules for the kernel's caches.
//!
//! Internal to Plait; the crate has no stable API.

mod appends;
mod blocking;
mod caller;
mod control;
mod convert;
mod dispatch;
mod handles;
mod in_flight;
mod inodes;
mod io;
mod jobs;
mod kernel;
mod listings;
mod locks;
mod mappings;
mod mounting;
mod moves;
mod notices;
mod removed;
mod residents;
mod rights;
mod serve;
mod shown;
mod size;
mod syscall;

use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::{Arc, OnceLock};

use fuser::BackgroundSession;
use plait_cache::Cache;
use plait_client::Client;
use plait_proto::change::Place;
use plait_proto::{FsError, FsResult, Ino, Name};
use tokio::runtime::Handle;

use crate::convert::Numbering;
pub use crate::jobs::job_name;
use crate::kernel::Kernel;

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Options {
    /// Shown as the device in the mount table.
    pub source: String,
    pub subdir: PathBuf,
    pub allow_other: bool,
    /// Reads go through the kernel's page cache.
    pub page_cache: bool,
    pub suid: bool,
    pub dev: bool,
    pub noexec: bool,
    pub sync: bool,
    pub threads: Option<usize>,
    /// All the mount's options as they were written, for a remount to compare with.
    pub written: Vec<String>,
}

#[derive(Debug, thiserror::Error)]
pub enum MountError {
    #[error(
        "cannot mount the directory {0:?} of the filesystem: {1}; check the path after the colon"
    )]
    Subdir(PathBuf, FsError),
    #[error(
        "cannot mount on {0:?}: {1}; check that the directory exists and is yours, that /dev/fuse \
         is there, and that fuse3 is installed"
    )]
    Mount(PathBuf, std::io::Error),
}

/// One mount: what all its requests share.
struct Fs {
    client: Client,
    cache: Option<Arc<Cache>>,
    numbering: Numbering,
    kernel: Arc<Kernel>,
    sizes: Arc<size::Sizes>,
    moves: moves::Moves,
    handles: handles::Handles,
    interrupts: serve::Interrupts,
    backlog: Arc<serve::Backlog>,
    jobs: Arc<jobs::Jobs>,
    page_cache: bool,
    written_options: Vec<String>,
    /// Whether the kernel says which calls must clear setuid. Set by the handshake.
    kernel_flags_setid: OnceLock<bool>,
}

/// A mounted filesystem, which is served until it is unmounted.
pub struct Mount(BackgroundSession);

async fn resolve(client: &Client, subdir: &Path) -> FsResult<Ino> {
    let mut attr = client.getattr(Ino::ROOT).await?.attr;
    for part in subdir.components() {
        let name = match part {
            Component::Normal(name) => Name::new(name.as_bytes())?,
            Component::RootDir | Component::CurDir => continue,
            Component::ParentDir | Component::Prefix(_) => return Err(FsError::Invalid),
        };
        attr = client.lookup(Place { dir: attr.ino, name }).await?.attr;
    }
    attr.dir().map(|_| attr.ino).ok_or(FsError::NotDirectory)
}

impl Mount {
    /// Blocks until the filesystem is mounted and served.
    pub fn start(
        client: Client,
        cache: Option<Arc<Cache>>,
        runtime: Handle,
        mount_point: &Path,
        options: &Options,
    ) -> Result<Self, MountError> {
        let root = runtime.block_on(resolve(&client, &options.subdir));
        let numbering =
            Numbering(root.map_err(|error| MountError::Subdir(options.subdir.clone(), error))?);
        let kernel = Arc::new(Kernel::new(numbering, runtime));
        client.set_above(kernel.clone());
        let tuning = client.tuning().clone();
        let failed = |error| MountError::Mount(mount_point.to_owned(), error);
        let place = mount_point.canonicalize().map_err(failed)?;
        let fs = Fs {
            sizes: size::Sizes::new(client.clone(), kernel.clone(), &place),
            client,
            cache,
            numbering,
            kernel: kernel.clone(),
            moves: moves::Moves::new(),
            handles: handles::Handles::default(),
            interrupts: serve::Interrupts::default(),
            backlog: serve::Backlog::new(tuning.data_cache_bytes),
            jobs: jobs::Jobs::new(),
            page_cache: options.page_cache,
            written_options: options.written.clone(),
            kernel_flags_setid: OnceLock::new(),
        };
        let session =
            mounting::mount(dispatch::Dispatcher(Arc::new(fs)), mount_point, options, &tuning)
                .map_err(failed)?;
        kernel.connect(session.as_fd().try_clone_to_owned().map_err(failed)?);
        session.spawn().map(Self).map_err(failed)
    }

    /// Blocks until someone unmounts it, or its connection is aborted.
    pub fn wait(self) -> std::io::Result<()> {
        self.0.join()
    }
}
