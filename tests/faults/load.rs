//! `workload.py` on two mounts: they create, write, rename, append, lock and unlink, and check it.

use std::fs;
use std::path::PathBuf;

use plait_harness::{Cluster, Running, eventually};

use crate::{python, stripe_widely};

/// As many as the script has.
const ROLES: usize = 7;

pub(crate) struct Load {
    workers: [Running; 2],
    /// Whether each mount may be evicted, and so give `EIO`.
    exposed: [bool; 2],
    work: Work,
}

/// What a load has left in the filesystem.
pub(crate) struct Work {
    dirs: [PathBuf; 2],
    notes: PathBuf,
}

impl Load {
    /// Returns once every role is under way, in a new directory.
    pub(crate) fn start(cluster: &Cluster) -> Self {
        let notes = tempfile::tempdir_in(cluster.scratch()).unwrap().keep();
        let dirs = [0, 1].map(|mount| cluster.mount(mount).join(notes.file_name().unwrap()));
        fs::create_dir(&dirs[0]).unwrap();
        stripe_widely(cluster, &dirs[0]);
        let workers = [0, 1].map(|n| {
            python("workload.py").args(["work", &n.to_string()]).args([&dirs[n], &notes]).spawn()
        });
        let load = Self { workers, exposed: [false; 2], work: Work { dirs, notes } };
        load.await_progress();
        load
    }

    /// From now on this mount may give `EIO`. What it is told is done must still be done.
    pub(crate) fn expose(&mut self, mount: usize) {
        self.exposed[mount] = true;
    }

    fn rounds(&self, mount: usize) -> [usize; ROLES] {
        let worker = &self.workers[mount];
        let output = worker.stdout();
        let failed = worker.has_ended() || output.contains('!');
        assert!(!failed, "the work on mount {mount} failed:\n{}", worker.stderr());
        std::array::from_fn(|role| output.matches(char::from(b'0' + role as u8)).count())
    }

    /// Waits until every role has begun and ended a round, on the mounts that are not exposed.
    #[track_caller]
    pub(crate) fn await_progress(&self) {
        let mounts = || (0..2).filter(|mount| !self.exposed[*mount]);
        let now = || Vec::from_iter(mounts().flat_map(|mount| self.rounds(mount)));
        let before = now();
        eventually("the work goes on", 60, || {
            now().iter().zip(&before).all(|(now, before)| *now >= before + 2)
        });
    }

    #[track_caller]
    pub(crate) fn finish(self) -> Work {
        fs::write(self.work.notes.join("finish"), "").unwrap();
        for (worker, exposed) in self.workers.into_iter().zip(self.exposed) {
            let output = worker.wait();
            assert!(exposed || !output.stdout.contains('!'), "{}", output.stderr);
            assert!(output.status.success(), "{}", output.stderr);
        }
        self.work
    }
}

impl Work {
    /// Checks through both mounts that nothing is lost and nothing doubled.
    #[track_caller]
    pub(crate) fn check(&self) {
        python("workload.py").arg("check").arg(&self.notes).args(&self.dirs).timeout(300).ok();
    }
}
