//! One flipped bit anywhere in the MDS's directory gives a refusal that alters nothing, `EIO`, or
//! the right answer. `PLAIT_TEST_FLIPS` sets the count, and `PLAIT_TEST_FIRST_FLIP` the first seed.

use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, ErrorKind};
use std::os::unix::fs::PermissionsExt;

use plait_harness::{Cmd, setting};
use rustix::fs::{XattrFlags, getxattr, setxattr};
use rustix::process::Signal;

use crate::engine::{contents, flip, flush, store};
use crate::*;

const DIRS: u64 = 3;
const FILES: u64 = 60;
const BATCH_END: &[u8] = b"FJL\x03";
/// From the end of a batch, past the head of the next and that of its first item.
const FRAMING_BYTES: usize = 47;

#[derive(Debug, PartialEq)]
struct File {
    data: Vec<u8>,
    mode: u32,
    note: Vec<u8>,
}

/// Every path that has ever been used, and what it has now.
type Model = BTreeMap<PathBuf, Option<File>>;

/// Makes, rewrites, patches or removes a third of the files.
fn change(top: &Path, model: &mut Model, round: u64) {
    let mut random = fastrand::Rng::with_seed(round);
    (0..DIRS).for_each(|dir| fs::create_dir_all(top.join(dir.to_string())).unwrap());
    for n in (0..FILES).filter(|n| round == 0 || (n / DIRS + round).is_multiple_of(3)) {
        let path = top.join(format!("{}/{n}", n % DIRS));
        let slot = model.entry(path.clone()).or_default();
        match (random.u8(..4), &mut *slot) {
            (0, Some(_)) => *slot = fs::remove_file(&path).map(|()| None).unwrap(),
            (1, Some(File { data, .. })) => {
                let at = random.usize(..data.len());
                data[at] ^= 0xff;
                let file = fs::File::options().write(true).open(&path).unwrap();
                file.write_all_at(&data[at..=at], at as u64).unwrap();
            }
            _ => {
                let length = [9, 300, 2000, 20 * KIB, 70 * KIB][random.usize(..5)];
                let (data, note) = (noise(random.u64(..), length), noise(random.u64(..), 8));
                let mode = 0o600 | random.u32(..0o100);
                fs::write(&path, &data).unwrap();
                fs::set_permissions(&path, fs::Permissions::from_mode(mode)).unwrap();
                setxattr(&path, "user.note", &note, XattrFlags::empty()).unwrap();
                *slot = Some(File { data, mode, note });
            }
        }
    }
}

/// Returns how many answers were `EIO`, and fails on any that is wrong.
fn check(top: &Path, model: &Model) -> usize {
    fn is_eio<T: PartialEq>(what: &Path, found: io::Result<T>, wanted: Option<T>) -> usize {
        match found {
            Err(error) if error.raw_os_error() == Some(libc::EIO) => return 1,
            Err(error) => assert!(
                error.kind() == ErrorKind::NotFound && wanted.is_none(),
                "{what:?}: {error}"
            ),
            Ok(found) => assert!(Some(found) == wanted, "{what:?} is wrong"),
        }
        0
    }
    let mut errors = 0;
    for dir in (0..DIRS).map(|dir| top.join(dir.to_string())) {
        let found = fs::read_dir(&dir).and_then(|all| all.map(|entry| Ok(entry?.path())).collect());
        let files = model.iter().filter(|(path, file)| file.is_some() && path.starts_with(&dir));
        errors += is_eio(&dir, found, Some(BTreeSet::from_iter(files.map(|file| file.0.clone()))));
    }
    for (path, file) in model {
        let (file, mut note) = (file.as_ref(), [0; 8]);
        let stat = path.metadata().map(|stat| (stat.len() as usize, stat.mode() & 0o777));
        errors += is_eio(path, stat, file.map(|file| (file.data.len(), file.mode)));
        errors += is_eio(path, fs::read(path), file.map(|file| file.data.clone()));
        let note = getxattr(path, "user.note", &mut note).map(|_| note.to_vec());
        errors += is_eio(path, note.map_err(Into::into), file.map(|file| file.note.clone()));
    }
    errors
}

/// Journals, tables and the other files each get a third of the flips. In a journal, half of them
/// go to the framing.
fn choose(files: &BTreeMap<PathBuf, Vec<u8>>, random: &mut fastrand::Rng) -> (PathBuf, usize) {
    let kind = |file: &Path| match file.extension() {
        Some(_) => 0,
        None => 1 + u8::from(file.parent().unwrap().ends_with("tables")),
    };
    let wanted = random.u8(..3);
    let files = files.iter().filter(|(file, bytes)| kind(file) == wanted && !bytes.is_empty());
    let (file, bytes) = random.choice(Vec::from_iter(files)).unwrap();
    let mut at = random.usize(..bytes.len());
    if wanted == 0 && random.bool() {
        let end = bytes[at..].windows(BATCH_END.len()).position(|part| part == BATCH_END);
        at = end.map_or(0, |end| at + end - 9) + random.usize(..FRAMING_BYTES);
    }
    (file.clone(), at.min(bytes.len() - 1))
}

fn copy(from: &Path, to: &Path) {
    Cmd::shell(r#"rm -rf "$2" "$1/ballast" && cp -a "$1" "$2""#).arg(from).arg(to).ok();
}

#[test]
fn no_flipped_bit_gives_a_wrong_answer_or_a_refusal_that_alters_the_store() {
    let (first, count) = (setting("PLAIT_TEST_FIRST_FLIP", 0), setting("PLAIT_TEST_FLIPS", 24));
    let cluster = cluster().oss(1).deadline(120 + 10 * count).prepare();
    let (top, store, mut model) = (cluster.mount(0), store(&cluster), Model::new());
    for round in 0..3 {
        cluster.up();
        change(&top, &mut model, round);
        cluster.settle();
        if round < 2 {
            cluster.down();
            flush(&cluster);
        }
    }
    // The last change to the store that is killed comes after its last sync.
    let last = model.iter_mut().find_map(|(path, file)| Some((path.clone(), file.as_mut()?)));
    let (path, file) = last.unwrap();
    file.mode = 0o700;
    fs::set_permissions(path, fs::Permissions::from_mode(file.mode)).unwrap();
    cluster.kill("mds", Signal::KILL);
    let stores = ["killed", "stopped"].map(|name| cluster.scratch().join(name));
    copy(&store, &stores[0]);
    cluster.up();
    cluster.down();
    copy(&store, &stores[1]);

    let mut outcomes = BTreeMap::<_, u64>::new();
    for seed in first..first + count {
        let mut random = fastrand::Rng::with_seed(seed);
        copy(&stores[random.usize(..2)], &store);
        let (file, byte) = choose(&contents(&store), &mut random);
        println!("seed {seed}: byte {byte} of {}", file.display());
        flip(&file, byte, random.u8(..8));
        let (before, up) = (contents(&store), cluster.up_command().output());
        let outcome = if up.stderr.contains("cannot mount") {
            assert_has(&up.stderr, "a stored record is damaged");
            "EIO for the root"
        } else if !up.status.success() {
            assert!(before == contents(&store), "the refusal has altered the store: {up}");
            assert_has(&up.stderr, "; check ");
            "refused"
        } else if check(&top, &model) > 0 {
            assert_eq!(problems(&cluster), ["damaged"], "{up}");
            "some EIO"
        } else {
            "whole"
        };
        *outcomes.entry(outcome).or_default() += 1;
        cluster.down();
    }
    println!("{outcomes:?}");
}
