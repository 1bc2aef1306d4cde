//! The files and directories that the kernel has open.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use fuser::FileHandle;
use parking_lot::Mutex;
use plait_client::{Dir, File};
use plait_host::Sharded;
use plait_proto::{FsError, FsResult};
use rustc_hash::FxHashMap;

use crate::appends::Appends;
use crate::control::Task;
use crate::size::Watching;

pub(crate) enum Target {
    File(File),
    Dir(Dir),
}

pub(crate) struct Open {
    pub target: Target,
    /// Its reads and writes go through the kernel's page cache.
    pub cached: bool,
    pub appends: Appends,
    _watching: Option<Watching>,
    /// The answer to the last control request, which may take several ioctls to fetch.
    pub answer: Mutex<Vec<u8>>,
    pub task: Mutex<Option<Box<Task>>>,
}

impl Open {
    pub(crate) fn file(&self) -> FsResult<&File> {
        if let Target::File(file) = &self.target { Ok(file) } else { Err(FsError::IsDirectory) }
    }

    pub(crate) fn dir(&self) -> FsResult<&Dir> {
        if let Target::Dir(dir) = &self.target { Ok(dir) } else { Err(FsError::NotDirectory) }
    }
}

#[derive(Default)]
pub(crate) struct Handles {
    open: Sharded<FxHashMap<u64, Arc<Open>>>,
    next: AtomicU64,
}

impl Handles {
    pub(crate) fn insert(
        &self,
        target: Target,
        cached: bool,
        watching: Option<Watching>,
    ) -> FileHandle {
        let number = self.next.fetch_add(1, Relaxed);
        self.open.lock(number).insert(
            number,
            Arc::new(Open {
                target,
                cached,
                appends: Appends::default(),
                _watching: watching,
                answer: Mutex::default(),
                task: Mutex::default(),
            }),
        );
        FileHandle(number)
    }

    pub(crate) fn get(&self, handle: FileHandle) -> FsResult<Arc<Open>> {
        self.open.lock(handle.0).get(&handle.0).cloned().ok_or(FsError::BadHandle)
    }

    pub(crate) fn remove(&self, handle: FileHandle) -> FsResult<Arc<Open>> {
        self.open.lock(handle.0).remove(&handle.0).ok_or(FsError::BadHandle)
    }
}
