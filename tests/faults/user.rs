//! `user.py`: a process on a mount, which makes the calls that a test tells it to.

use std::cell::Cell;

use plait_harness::{Cluster, Running, eventually};

use crate::python;

pub(crate) struct User {
    process: Running,
    calls: Cell<usize>,
}

impl User {
    pub(crate) fn on(cluster: &Cluster, mount: usize) -> Self {
        let process = python("user.py").arg(cluster.mount(mount)).interactive().spawn();
        Self { process, calls: Cell::new(0) }
    }

    /// Starts a call that may have to wait.
    pub(crate) fn begin(&self, call: &str) {
        self.calls.set(self.calls.get() + 1);
        self.process.send(call);
    }

    pub(crate) fn is_waiting(&self) -> bool {
        assert!(!self.process.has_ended(), "{}", self.process.stderr());
        self.process.stdout().matches('\n').count() < self.calls.get()
    }

    /// The answer to the last call.
    #[track_caller]
    pub(crate) fn answer(&self) -> String {
        eventually("a call returns", 60, || !self.is_waiting());
        self.process.stdout().lines().last().unwrap().to_owned()
    }

    #[track_caller]
    pub(crate) fn ask(&self, call: &str) -> String {
        self.begin(call);
        self.answer()
    }

    /// Makes calls, separated by semicolons, that must all succeed.
    #[track_caller]
    pub(crate) fn does(&self, calls: &str) {
        for call in calls.split(';') {
            assert_eq!(self.ask(call), "ok", "{call}");
        }
    }

    /// What a file that it does not have open holds, like `a*100 b*28`.
    #[track_caller]
    pub(crate) fn content(&self, name: &str) -> String {
        self.does(&format!("open {name}"));
        let content = self.ask(&format!("read {name}"));
        self.does(&format!("close {name}"));
        content
    }
}
