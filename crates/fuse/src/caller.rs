//! The process behind a request, for the few checks that the kernel leaves to us.
//!
//! A request names only a user and a group; the rest is read from `/proc`. If that fails, as for
//! a process in another pid namespace, the caller has no more than those two give.

use fuser::Request;
use plait_proto::{Attr, acl};

#[derive(Clone, Copy)]
pub(crate) enum Capability {
    DacOverride = 1,
    DacReadSearch = 2,
    Fowner = 3,
    SysAdmin = 21,
}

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

    /// The values of some lines of the process's status.
    fn status(&self, keys: &[&str]) -> Vec<String> {
        let text = std::fs::read(format!("/proc/{}/status", self.pid)).unwrap_or_default();
        let text = String::from_utf8_lossy(&text);
        let lines = text.lines().filter_map(|line| line.split_once(':'));
        lines.filter(|(key, _)| keys.contains(key)).map(|(_, value)| value.to_owned()).collect()
    }

    fn has_bit(&self, keys: &[&str], bit: u32) -> bool {
        let set =
            |mask: &String| u64::from_str_radix(mask.trim(), 16).is_ok_and(|m| m >> bit & 1 == 1);
        self.status(keys).iter().any(set)
    }

    pub(crate) fn has(&self, capability: Capability) -> bool {
        // Anyone can have every capability in a user namespace of their own.
        let namespace = |pid: &str| std::fs::read_link(format!("/proc/{pid}/ns/user")).ok();
        self.uid == 0
            || (self.has_bit(&["CapEff"], capability as u32)
                && namespace(&self.pid.to_string()) == namespace("self"))
    }

    /// Whether it is root, or the daemon's own user.
    pub(crate) fn runs_the_mount(&self) -> bool {
        self.uid == 0 || self.uid == rustix::process::geteuid().as_raw()
    }

    pub(crate) fn groups(&self) -> Vec<u32> {
        let lines = self.status(&["Groups"]);
        let others = lines.iter().flat_map(|line| line.split_whitespace());
        others.filter_map(|gid| gid.parse().ok()).chain([self.gid]).collect()
    }

    pub(crate) fn owns(&self, attr: &Attr) -> bool {
        self.uid == attr.uid || self.has(Capability::Fowner)
    }

    pub(crate) fn may(&self, attr: &Attr, wanted: u16) -> bool {
        self.has(Capability::DacOverride) || acl::permits(attr, self.uid, &self.groups(), wanted)
    }
}
