//! Damage that takes a large store, or the flip of every bit, to show.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;

use super::audit::audit;
use super::sst::Sst;
use super::*;

const CACHE_BYTES: u64 = 1 << 20;
const JOURNAL: &str = "db/0.jnl";

fn flip(file: &Path, bit: u64) {
    let (file, mut byte) = (File::options().read(true).write(true).open(file).unwrap(), [0]);
    file.read_exact_at(&mut byte, bit / 8).unwrap();
    file.write_all_at(&[byte[0] ^ (1 << (bit % 8))], bit / 8).unwrap();
}

fn find(file: &Path, bytes: &[u8], from: usize) -> Option<u64> {
    let at = fs::read(file).unwrap()[from..].windows(bytes.len()).position(|part| part == bytes);
    at.map(|at| (from + at) as u64)
}

fn put(store: &Store, table: Table, key: &[u8], value: &[u8]) {
    store.write(vec![(table, key.into(), Some(value.into()))]).unwrap();
}

fn noise(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn flush(dir: &Path, table: Table) {
    let db = fjall::Database::builder(dir.join(DATABASE)).open().unwrap();
    db.keyspace(table.name(), Default::default).unwrap().rotate_memtable_and_wait().unwrap();
}

/// Makes a store with one table file, whose blocks have the keys `a`, `m` and `z`.
fn three_blocks(dir: &Path, table: Table) -> PathBuf {
    let store = Store::create(dir).unwrap();
    b"amz".iter().for_each(|key| put(&store, table, &[*key], &noise((*key).into(), 9000)));
    drop(store);
    flush(dir, table);
    let tables = dir.join(format!("db/keyspaces/{}/tables", table.keyspace()));
    fs::read_dir(tables).unwrap().next().unwrap().unwrap().path()
}

/// A byte in one of [`three_blocks`].
fn block_of(file: &Path, key: u8) -> u64 {
    find(file, &noise(key.into(), 16), 0).unwrap()
}

/// Fails if the store opens with other names than these.
fn is_refused(dir: &Path, last_run: LastRun, names: &BTreeMap<Vec<u8>, Vec<u8>>) -> bool {
    if audit(dir, last_run, None).is_err() {
        return true;
    }
    let copy = tempfile::tempdir().unwrap();
    let mut cp = std::process::Command::new("cp");
    assert!(
        cp.arg("-a").args([dir.join(DATABASE), copy.path().into()]).status().unwrap().success()
    );
    let store = Store::open(copy.path(), CACHE_BYTES, last_run).unwrap();
    let found = store.scan(Table::Names, &[], &[]).map(Result::unwrap);
    assert_eq!(
        BTreeMap::from_iter(found.map(|(key, value)| (key.to_vec(), value.to_vec()))),
        *names
    );
    false
}

#[test]
fn no_flip_in_a_journal_loses_a_batch() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, journal) = (dir.path(), &dir.path().join(JOURNAL));
    put(&Store::create(dir).unwrap(), Table::Names, b"a", b"old");
    flush(dir, Table::Names);
    // As after a journal has been dropped: the first batch is newer than a table file.
    File::create(journal).unwrap();
    let store = Store::open(dir, CACHE_BYTES, LastRun::Ended).unwrap();
    put(&store, Table::Names, b"a", b"new");
    put(&store, Table::Names, b"b", b"old");
    store.sync().unwrap();
    put(&store, Table::Names, b"b", b"new");
    drop(store);
    let names = [b"a", b"b"].map(|name| (name.to_vec(), b"new".to_vec())).into();
    assert!(!is_refused(dir, LastRun::Killed, &names));
    for bit in 0..journal.metadata().unwrap().len() * 8 {
        flip(journal, bit);
        is_refused(dir, LastRun::Killed, &names);
        flip(journal, bit);
    }
}

#[test]
fn an_unfinished_batch_is_dropped_at_any_length() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, journal) = (dir.path(), &dir.path().join(JOURNAL));
    let store = Store::create(dir).unwrap();
    put(&store, Table::Names, b"a", b"synced");
    store.sync().unwrap();
    put(&store, Table::Names, b"a", b"unfinished");
    drop(store);
    let (names, at) =
        ([(b"a".to_vec(), b"synced".to_vec())].into(), find(journal, b"unfinished", 0));
    let (file, value) = (File::options().write(true).open(journal).unwrap(), at.unwrap());
    // After a power loss, any part of what was not synced may be missing.
    file.write_all_at(&[0; 4], value).unwrap();
    assert!(!is_refused(dir, LastRun::Ended, &names) && is_refused(dir, LastRun::Killed, &names));
    file.write_all_at(b"unfi", value).unwrap();
    for length in (value - 35..value + 23).rev() {
        file.set_len(length).unwrap();
        assert!(!is_refused(dir, LastRun::Killed, &names), "at {length}");
    }
}

#[test]
fn bad_framing_in_a_sealed_journal_is_refused_and_not_cut_off() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, journal) = (dir.path(), &dir.path().join(JOURNAL));
    let (store, value) = (Store::create(dir).unwrap(), noise(0, 60_000));
    // The engine drops a sealed journal soon, unless it is stopped first.
    fs::hard_link(journal, dir.join("kept")).unwrap();
    for n in (0_u64..).take_while(|_| !dir.join("db/1.jnl").exists()) {
        put(&store, Table::Blobs, &n.to_be_bytes(), &value);
    }
    store.sync().unwrap();
    drop(store);
    fs::rename(dir.join("kept"), journal).unwrap();
    assert!(audit(dir, LastRun::Ended, None).is_ok());
    flip(journal, find(journal, b"FJL\x03", 1 << 20).unwrap() * 8);
    let before = fs::read(journal).unwrap();
    let refusal = Store::open(dir, CACHE_BYTES, LastRun::Ended).err().unwrap().to_string();
    assert!(refusal.contains("0.jnl is damaged at byte"), "{refusal}");
    assert!(fs::read(journal).unwrap() == before);
}

#[test]
fn a_compaction_that_meets_a_damaged_block_fails_no_write() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, keys) = (dir.path(), [b"a", b"m", b"z"]);
    let file = three_blocks(dir, Table::Blobs);
    flip(&file, block_of(&file, b'm') * 8);

    let store = Store::open(dir, CACHE_BYTES, LastRun::Ended).unwrap();
    let (snapshot, value) = (store.snapshot(), noise(0, 60_000));
    for n in (0_u16..).take_while(|_| !dir.join("damaged").exists()) {
        assert!(n < 20_000, "no compaction has come");
        put(&store, Table::Blobs, &[b'b' + (n % 20) as u8, (n / 20) as u8], &value);
    }
    let get = |key: &[u8; 1]| store.get(Table::Blobs, key).unwrap().map(|value| value.to_vec());
    assert!(
        keys.map(get) == [Some(noise(b'a'.into(), 9000)), None, Some(noise(b'z'.into(), 9000))]
    );
    assert!(matches!(snapshot.get(Table::Blobs, b"a"), Err(StoreError::BadBlock)));
    store.sync().unwrap();
}

#[test]
fn a_crash_before_the_salvage_brings_back_no_older_value() {
    let dir = tempfile::tempdir().unwrap();
    let dir = dir.path();
    drop(Store::create(dir).unwrap());
    for value in [b"older", b"newer"] {
        let store = Store::open(dir, CACHE_BYTES, LastRun::Ended).unwrap();
        put(&store, Table::Blobs, b"key", value);
        drop(store);
        flush(dir, Table::Blobs);
    }
    // The journal has moved on, so it cannot put the record back.
    File::create(dir.join(JOURNAL)).unwrap();
    let files = fs::read_dir(dir.join("db/keyspaces/3/tables")).unwrap();
    let newer = |file: PathBuf| Some((find(&file, b"newer", 0)?, file));
    let (at, file) = files.map(|file| file.unwrap().path()).find_map(newer).unwrap();
    flip(&file, at * 8);
    quarantine::replace(dir, Table::Blobs, &file).unwrap();

    let store = Store::open(dir, CACHE_BYTES, LastRun::Killed).unwrap();
    assert_eq!(store.scan(Table::Blobs, &[], &[]).count(), 0);
    assert!(!quarantine::has_pending(dir).unwrap());
}

#[test]
fn a_block_whose_read_ends_early_is_not_left_out_of_a_copy() {
    let dir = tempfile::tempdir().unwrap();
    let file = three_blocks(dir.path(), Table::Blobs);
    flip(&file, block_of(&file, b'a') * 8);
    let sst = Sst::open(file.clone()).unwrap();
    // The index is in the cache from here on.
    assert!(sst.get(b"m").unwrap().is_some());
    // A read that runs into a bad sector ends early, like one at the end of a file.
    File::options().write(true).open(&file).unwrap().set_len(block_of(&file, b'z')).unwrap();
    let copied = sst.copy_sound_entries(&dir.path().join("copy"));
    assert!(matches!(copied, Err(StoreError::Io(_))), "{copied:?}");
}

#[test]
fn damage_that_cannot_be_mended_is_not_scrubbed_at_each_read() {
    const READS: u64 = 50;
    let read_calls = || {
        let counters = fs::read_to_string("/proc/thread-self/io").unwrap();
        let calls = counters.lines().find_map(|line| line.strip_prefix("syscr: "));
        calls.unwrap().parse::<u64>().unwrap()
    };
    let dir = tempfile::tempdir().unwrap();
    let file = three_blocks(dir.path(), Table::Server);
    let store = Store::open(dir.path(), CACHE_BYTES, LastRun::Ended).unwrap();
    flip(&file, block_of(&file, b'm') * 8);
    let fail = || assert!(matches!(store.get(Table::Server, b"m"), Err(StoreError::BadBlock)));
    fail();
    let before = read_calls();
    (0..READS).for_each(|_| fail());
    let calls = read_calls() - before;
    assert!(calls < 2 * READS, "{READS} reads of a record took {calls} of the disk");
    assert!(store.get(Table::Server, b"z").unwrap().is_some());
    assert!(matches!(store.scrub(), Err(StoreError::Unsound { .. })));
}

#[test]
fn a_kill_in_a_sync_that_failed_hides_no_loss() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, journal) = (dir.path(), dir.path().join(JOURNAL));
    let write_and_sync = |key: &[u8]| {
        let store = Store::open(dir, CACHE_BYTES, LastRun::Killed).unwrap();
        assert!(!store.lacks_writes());
        put(&store, Table::Names, key, b"value");
        store.sync().unwrap();
    };
    drop(Store::create(dir).unwrap());
    write_and_sync(b"first");
    let (on_disk, witnessed) = (fs::read(&journal).unwrap(), witness::read(dir).unwrap());
    write_and_sync(b"second");
    // The second sync did not end, and the kernel has since dropped the pages that it failed on.
    fs::write(&journal, on_disk).unwrap();
    let file = File::options().write(true).open(dir.join(witness::WITNESS)).unwrap();
    file.write_all_at(&witness::encode_count(witnessed), 0).unwrap();

    let store = Store::open(dir, CACHE_BYTES, LastRun::Killed).unwrap();
    assert!(store.get(Table::Names, b"second").unwrap().is_none() && store.lacks_writes());
}

/// A store whose compaction has halted at a table file, which stays unreadable until it is healed.
struct Halted {
    dir: tempfile::TempDir,
    file: PathBuf,
    store: Store,
    /// The key of the last write that succeeded.
    last: Vec<u8>,
}

impl Halted {
    fn new() -> Self {
        let dir = tempfile::tempdir().unwrap();
        let file = three_blocks(dir.path(), Table::Blobs);
        let lsm = Lsm::open(dir.path(), CACHE_BYTES, LastRun::Ended).unwrap();
        // A directory can be opened, but every read of it fails.
        fs::rename(&file, dir.path().join("kept")).and_then(|()| fs::create_dir(&file)).unwrap();
        let value = noise(0, 60_000);
        let keys = (0..5000_u16).map(|n| vec![b'b' + (n % 20) as u8, (n / 20) as u8]);
        let write =
            |key: &Vec<u8>| lsm.append(&vec![(Table::Blobs, key.clone(), Some(value.clone()))]);
        let last = keys.take_while(|key| write(key).is_ok()).last().unwrap();
        assert!(matches!(write(&last), Err(StoreError::Halted)), "no compaction has come");
        let store = Store::on(Box::new(Mending::new(lsm, Some((dir.path(), CACHE_BYTES)))));
        Self { dir, file, store, last }
    }

    fn heal(&self) {
        fs::remove_dir(&self.file).unwrap();
        fs::rename(self.dir.path().join("kept"), &self.file).unwrap();
    }
}

#[test]
fn a_compaction_that_meets_a_passing_read_error_fails_no_write() {
    let halted = Halted::new();
    halted.heal();
    put(&halted.store, Table::Names, b"key", b"value");
    halted.store.sync().unwrap();
    for key in [b"m", &halted.last[..]] {
        assert!(halted.store.get(Table::Blobs, key).unwrap().is_some());
    }
}

#[test]
fn a_compaction_that_meets_a_lasting_read_error_names_the_file_and_the_remedy() {
    let halted = Halted::new();
    for _ in 0..2 {
        let error = halted.store.write(vec![(Table::Names, vec![0], None)]).unwrap_err();
        let (message, alarm) = (error.to_string(), crate::tables::Alarm::default());
        assert!(message.contains(halted.file.to_str().unwrap()), "{message}");
        assert!(message.contains("to a sound disk"), "{message}");
        assert!(alarm.check::<()>(Err(error)).is_err() && alarm.is_raised());
    }
}

#[test]
fn a_store_that_reopens_without_an_acknowledged_write_serves_no_more() {
    let dir = tempfile::tempdir().unwrap();
    let (dir, journal) = (dir.path(), dir.path().join(JOURNAL));
    let file = three_blocks(dir, Table::Blobs);
    flip(&file, block_of(&file, b'm') * 8);
    let store = Store::open(dir, CACHE_BYTES, LastRun::Ended).unwrap();
    store.sync().unwrap();
    let on_disk = fs::read(&journal).unwrap();
    put(&store, Table::Names, b"key", b"value");
    // The writeback has failed, and the kernel has since dropped the pages.
    fs::write(&journal, on_disk).unwrap();
    drop(store.scrub());
    let (read, synced) = (store.get(Table::Names, b"key").map(|it| it.is_some()), store.sync());
    assert!(read.is_err() && synced.is_err(), "{read:?}, {synced:?}");
}
