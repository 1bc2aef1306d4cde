//! Full and failing disks, power loss, bad peers and stored formats, with real processes.

mod absent;
#[path = "../../crates/proto/tests/properties/arbitrary.rs"]
mod arbitrary;
mod bad_peers;
mod crossing;
mod descriptor;
mod disk;
mod failing;
mod full;
mod garbage;
mod hung;
mod peer;
mod power;
mod promoting;
mod requests;
mod sizes;
mod space;
#[path = "../../crates/net/tests/transport/spelling.rs"]
mod spelling;
mod stored;
mod streams;
mod vanished;

use std::fs;
use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::{Path, PathBuf};

use plait_harness::{Builder, Cluster, Cmd, repository, require_root, require_tool};
use rustix::io::Errno;
use serde_json::Value;

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;

fn cluster() -> Builder {
    Cluster::builder(env!("CARGO_BIN_EXE_plait")).mounts(2).deadline(120)
}

fn can_make_disks() -> bool {
    require_root() && ["python3", "mkfs.ext4", "fstrim"].into_iter().all(require_tool)
}

fn script_path(name: &str) -> PathBuf {
    repository().join("tests/storage/scripts").join(name)
}

fn script(name: &str) -> Cmd {
    Cmd::new("python3").arg("-IS").arg(script_path(name))
}

fn noise(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::new().fill(&mut bytes);
    bytes
}

/// One path as the two mounts see it.
fn both(cluster: &Cluster, name: &str) -> [PathBuf; 2] {
    [0, 1].map(|mount| cluster.mount(mount).join(name))
}

/// Makes a file with the layout that these flags of `setstripe` give, or sets a directory's.
#[track_caller]
fn laid_out(cluster: &Cluster, name: &str, flags: &str) -> [PathBuf; 2] {
    let paths = both(cluster, name);
    cluster.plait(["setstripe"]).args(flags.split(' ')).arg(&paths[0]).ok();
    paths
}

fn errno<T>(result: std::io::Result<T>) -> Result<T, Errno> {
    result.map_err(|error| Errno::from_io_error(&error).expect("an errno"))
}

#[track_caller]
fn assert_holds(path: &Path, data: &[u8]) {
    let found = fs::read(path).unwrap_or_else(|error| panic!("{path:?}: {error}"));
    let same = found.iter().zip(data).take_while(|(a, b)| a == b).count();
    assert!(found == data, "{path:?} has {} bytes of {}, right to {same}", found.len(), data.len());
}

/// What `plait df` says of the first mount.
fn df(cluster: &Cluster) -> Value {
    cluster.plait(["df", "--json"]).arg(cluster.mount(0)).json()[0].take()
}

/// The files of all objects on a target.
fn objects(cluster: &Cluster, target: usize) -> Vec<PathBuf> {
    files_under(&cluster.dir().join(format!("oss{target}/objects")))
}

fn status(cluster: &Cluster) -> Value {
    cluster.status()
}

/// Starts whatever is not running, and returns where each daemon serves its metrics.
fn up_with_metrics(cluster: &Cluster) -> Value {
    cluster.up_command().args(["--metrics", "--json"]).json()["metrics"].take()
}

/// The value of the first series that begins so, or 0 if there is none yet.
fn metric(address: &Value, series: &str) -> u64 {
    let (mut socket, mut page) =
        (TcpStream::connect(address.as_str().unwrap()).unwrap(), String::new());
    socket.write_all(b"GET /metrics HTTP/1.0\r\n\r\n").unwrap();
    socket.read_to_string(&mut page).unwrap();
    let line = page.lines().find(|line| line.starts_with(series));
    line.map_or(0, |line| line.rsplit(' ').next().unwrap().parse().unwrap())
}

/// Every file in and below `dir`, outside mounts, in order.
fn files_under(dir: &Path) -> Vec<PathBuf> {
    let found = Cmd::new("find").arg(dir).args(["-xdev", "!", "-type", "d"]).ok();
    let mut files = Vec::from_iter(found.lines().map(PathBuf::from));
    files.sort();
    files
}
