//! The files of a stopped MDS's engine, handled directly.

use std::collections::BTreeMap;

use fjall::{Database, Keyspace, KeyspaceCreateOptions, PersistMode};
use plait_harness::Cmd;

use crate::*;

const TABLES: [&str; 5] = ["inodes", "names", "blobs", "queues", "server"];

pub(crate) fn store(cluster: &Cluster) -> PathBuf {
    cluster.dir().join("mds")
}

pub(crate) fn edit_tables(cluster: &Cluster, edit: impl FnOnce(&dyn Fn(&str) -> Keyspace)) {
    let db = Database::builder(store(cluster).join("db")).open().unwrap();
    edit(&|name| db.keyspace(name, KeyspaceCreateOptions::default).unwrap());
    db.persist(PersistMode::SyncAll).unwrap();
}

/// Puts all records in table files, as megabytes of further changes would.
pub(crate) fn flush(cluster: &Cluster) {
    edit_tables(cluster, |table| {
        TABLES.iter().for_each(|name| table(name).rotate_memtable_and_wait().unwrap());
    });
}

/// Every file in and below `dir`, with its contents.
pub(crate) fn contents(dir: &Path) -> BTreeMap<PathBuf, Vec<u8>> {
    let files = Cmd::new("find").arg(dir).args(["-type", "f", "!", "-name", "ballast"]).ok();
    files.lines().map(|file| (file.into(), fs::read(file).unwrap())).collect()
}

pub(crate) fn flip(file: &Path, byte: usize, bit: u8) {
    let file = fs::File::options().read(true).write(true).open(file).unwrap();
    let mut old = [0];
    file.read_exact_at(&mut old, byte as u64).unwrap();
    file.write_all_at(&[old[0] ^ (1 << bit)], byte as u64).unwrap();
}

/// The newest table file that has these bytes, and where.
pub(crate) fn locate(cluster: &Cluster, table: &str, bytes: &[u8]) -> (PathBuf, usize) {
    let keyspace = TABLES.iter().position(|name| *name == table).unwrap() + 1;
    let files = contents(&store(cluster).join(format!("db/keyspaces/{keyspace}/tables")));
    let find = |(file, all): (PathBuf, Vec<u8>)| {
        Some((file, all.windows(bytes.len()).position(|part| part == bytes)?))
    };
    files.into_iter().rev().find_map(find).expect("a table has the bytes")
}

/// Damages the block of the newest table file that has these bytes.
pub(crate) fn damage_block(cluster: &Cluster, table: &str, bytes: &[u8]) {
    let (file, at) = locate(cluster, table, bytes);
    flip(&file, at, 2);
}
