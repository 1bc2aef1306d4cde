//! The process behind a request.

use fuser::{Request, RequestId};

#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
    /// The kernel numbers its requests in the order that it makes them.
    pub request: RequestId,
}

impl Caller {
    pub(crate) fn of(request: &Request) -> Self {
        let id = |id: Option<u32>| id.unwrap_or(u32::MAX);
        let (uid, gid) = (id(request.uid()), id(request.gid()));
        Self { uid, gid, pid: request.pid(), request: request.request_id() }
    }

    /// Whether it is root, or the daemon's own user.
    pub(crate) fn runs_the_mount(&self) -> bool {
        self.uid == 0 || self.uid == rustix::process::geteuid().as_raw()
    }
}
