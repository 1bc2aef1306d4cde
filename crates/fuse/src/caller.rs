//! The process behind a request.

use fuser::Request;

#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub uid: u32,
    pub gid: u32,
    pub pid: u32,
}

impl Caller {
    pub(crate) fn of(request: &Request) -> Self {
        let id = |id: Option<u32>| id.unwrap_or(u32::MAX);
        Self { uid: id(request.uid()), gid: id(request.gid()), pid: request.pid() }
    }

    /// Whether it is root, or the daemon's own user.
    pub(crate) fn runs_the_mount(&self) -> bool {
        self.uid == 0 || self.uid == rustix::process::geteuid().as_raw()
    }
}
