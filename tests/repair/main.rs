//! `plait fsck`, `backup` and `restore`, with real processes.

mod backups;
mod blocks;
mod busy;
mod costs;
mod dates;
mod editing;
mod engine;
mod flips;
mod journals;
mod large;
mod logs;
mod namespace;
mod objects;
mod parallel;
mod refusals;
mod sectors;
mod stuck;

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};

use plait_harness::{Builder, Cluster, eventually};
use serde_json::Value;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

const CLEAN: i32 = 0;
const REPAIRED: i32 = 3;
const DAMAGED: i32 = 4;
const INCOMPLETE: i32 = 5;

fn cluster() -> Builder {
    Cluster::builder(env!("CARGO_BIN_EXE_plait"))
}

/// The same bytes for the same seed.
fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[track_caller]
fn assert_holds(path: &Path, data: &[u8]) {
    let found = fs::read(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    assert!(found == data, "{path:?} has other bytes: {} for {}", found.len(), data.len());
}

#[track_caller]
fn assert_eio<T>(result: std::io::Result<T>) {
    assert_eq!(result.map(drop).unwrap_err().raw_os_error(), Some(libc::EIO));
}

#[track_caller]
fn assert_has(text: &str, wanted: &str) {
    assert!(text.contains(wanted), "no {wanted:?} in:\n{text}");
}

#[track_caller]
fn setstripe(cluster: &Cluster, flags: &str, path: &Path) {
    cluster.plait(["setstripe"]).args(flags.split(' ')).arg(path).ok();
}

#[track_caller]
fn ino(path: &Path) -> u64 {
    path.symlink_metadata().unwrap().ino()
}

fn list(dir: &Path) -> Vec<PathBuf> {
    let mut paths = Vec::from_iter(fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path()));
    paths.sort();
    paths
}

fn bucket(cluster: &Cluster, target: usize, ino: u64) -> PathBuf {
    cluster.dir().join(format!("oss{target}/objects/{:02x}", ino / 64 % 256))
}

/// The files of an inode's objects on a target.
fn objects_of(cluster: &Cluster, target: usize, ino: u64) -> Vec<PathBuf> {
    let prefix = format!("{ino:x}-");
    let is_its = |file: &PathBuf| file.file_name().unwrap().to_str().unwrap().starts_with(&prefix);
    list(&bucket(cluster, target, ino)).into_iter().filter(is_its).collect()
}

/// The kinds of what `plait status` calls unhealthy.
fn problems(cluster: &Cluster) -> Vec<String> {
    let status = cluster.status();
    let problems = status["problems"].as_array().unwrap().iter();
    problems.map(|problem| problem["kind"].as_str().unwrap().to_owned()).collect()
}

/// The output of `plait fsck --json`.
struct Check(Value);

/// Waits as long as it takes for the files that the MDS knows to be closed.
#[track_caller]
fn fsck(cluster: &Cluster, flags: &[&str], code: i32) -> Check {
    let patience = flags.iter().all(|flag| !flag.contains("patience")).then_some("--patience=50s");
    let output = cluster.plait(["fsck", "--json"]).args(flags).args(patience).output();
    assert_eq!(output.status.code(), Some(code), "{output}");
    Check(serde_json::from_str(&output.stdout).unwrap_or_else(|error| panic!("{error}: {output}")))
}

impl Check {
    fn findings(&self) -> &[Value] {
        self.0["findings"].as_array().unwrap()
    }

    /// Each finding is given as its kind and its paths, in any order.
    #[track_caller]
    fn expect(&self, wanted: &[impl AsRef<str>]) -> &Self {
        let line = |finding: &Value| {
            let paths = finding["paths"].as_array().unwrap().iter();
            let mut words = Vec::from_iter(paths.map(|path| path.as_str().unwrap()));
            words.sort();
            words.insert(0, finding["kind"].as_str().unwrap());
            words.join(" ")
        };
        let mut found = Vec::from_iter(self.findings().iter().map(line));
        let mut wanted = Vec::from_iter(wanted.iter().map(AsRef::as_ref));
        found.sort();
        wanted.sort();
        assert_eq!(found, wanted, "{:#}", self.0);
        self
    }

    /// The first finding of a kind about an inode.
    #[track_caller]
    fn about(&self, kind: &str, ino: u64) -> &Value {
        let found = self.findings().iter().find(|f| f["kind"] == kind && f["inode"] == ino);
        found.unwrap_or_else(|| panic!("no {kind} for {ino} in {:#}", self.0))
    }

    /// Where a repair has put something, in mount 0.
    #[track_caller]
    fn saved(&self, cluster: &Cluster, kind: &str, ino: u64) -> PathBuf {
        cluster.mount(0).join(&self.about(kind, ino)["saved_as"].as_str().unwrap()[1..])
    }
}
