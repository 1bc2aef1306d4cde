//! Everything that touches a disk or waits for one. A simulation replaces this module whole.

mod file;
mod pool;
mod store;

pub(crate) use file::ObjectFile;
pub(crate) use pool::Pool;
pub(crate) use store::{Store, open_file_limit, same_directory};

/// Runs rare blocking work, which belongs to no request, away from the network threads.
pub(crate) fn offload<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> tokio::task::JoinHandle<T> {
    tokio::task::spawn_blocking(work)
}
