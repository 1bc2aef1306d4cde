//! Directories, FIFOs, sockets, devices and symlinks that are in use here, though the MDS has
//! deleted them.
//!
//! The kernel tells us of no working directory, and opens FIFOs and devices by itself, so the MDS
//! cannot keep these as it keeps an open file. They have no data, so their last attributes do.

use plait_client::Described;
use plait_proto::{Attr, FsError, FsResult, Ino};

use crate::Fs;

impl Fs {
    /// The attributes that stand in for an inode, if `error` says that it has been deleted.
    pub(crate) fn removed(&self, ino: Ino, error: FsError) -> FsResult<Attr> {
        let last = if error == FsError::Stale { self.kernel.residents.attr(ino) } else { None };
        last.map(|attr| Attr { nlink: 0, ..attr }).ok_or(error)
    }

    pub(crate) async fn get_attr(&self, ino: Ino) -> FsResult<Described> {
        let stand_in = |attr| Described { attr, keep: None };
        self.sizes.describe(ino).await.or_else(|error| self.removed(ino, error).map(stand_in))
    }

    /// Makes `result` that of a call on a removed directory, if it failed because one of `inos`
    /// has been deleted.
    pub(crate) async fn unless_removed<T>(&self, inos: &[Ino], result: FsResult<T>) -> FsResult<T> {
        if matches!(result, Err(FsError::Stale)) {
            for ino in inos {
                if matches!(Box::pin(self.client.identity(*ino)).await, Err(FsError::Stale)) {
                    return Err(FsError::NotFound);
                }
            }
        }
        result
    }
}
