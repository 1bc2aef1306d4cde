//! Formatting, locking and labels, on real directories.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use plait_disk::{Disk, FORMAT_VERSION, Home, Problem, Purpose};
use plait_proto::codec;
use tempfile::TempDir;

fn formatted() -> (TempDir, PathBuf) {
    let temp = tempfile::tempdir().unwrap();
    let dir = temp.path().join("made/on/demand");
    Home::create(&dir, Purpose::Target).unwrap().set_label(&7_u32).unwrap();
    (temp, dir)
}

fn open(dir: &Path) -> Result<u32, Problem> {
    Home::open(dir, Purpose::Target).map(|(_, label)| label).map_err(|error| {
        assert!(error.to_string().starts_with(dir.to_str().unwrap()), "{error}");
        error.problem
    })
}

fn label_of(version: u32, content: &[u8]) -> Vec<u8> {
    let body = [b"PLAITOST", &version.to_le_bytes()[..], content].concat();
    [&body[..], &codec::checksum([&body]).to_le_bytes()].concat()
}

#[test]
fn a_label_has_a_fixed_form_and_can_be_replaced() {
    let (_temp, dir) = formatted();
    assert_eq!(fs::read(dir.join("plait-label")).unwrap(), label_of(2, &[7, 0, 0, 0]));
    assert_eq!(fs::metadata(&dir).unwrap().permissions().mode() & 0o777, 0o700);
    fs::write(dir.join("plait-label.new"), "left by a crash in the middle of a change").unwrap();
    let (home, label) = Home::open::<u32>(&dir, Purpose::Target).unwrap();
    home.set_label(&(label + 1)).unwrap();
    let space = home.space().unwrap();
    assert!(space.total_bytes > 0 && space.used_bytes + space.available_bytes <= space.total_bytes);
    drop(home);
    assert_eq!(open(&dir).unwrap(), 8);
}

#[test]
fn one_server_at_a_time_has_a_directory_by_whatever_path() {
    let (temp, dir) = formatted();
    let alias = temp.path().join("alias");
    std::os::unix::fs::symlink(&dir, &alias).unwrap();
    let first = Home::open::<u32>(&dir, Purpose::Target).unwrap();
    assert!(matches!(open(&alias), Err(Problem::InUse)));
    drop(first);
    assert_eq!(open(&alias).unwrap(), 7);
}

#[test]
fn only_a_blank_directory_is_formatted() {
    let (temp, dir) = formatted();
    let create = |dir: &Path| Home::create(dir, Purpose::Metadata).map_err(|error| error.problem);
    assert!(matches!(create(&dir), Err(Problem::Formatted)));
    assert!(matches!(create(&dir.join("plait-label")), Err(Problem::Io(_))));
    assert_eq!(open(&dir).unwrap(), 7);

    let disk = temp.path().join("disk");
    fs::create_dir_all(disk.join("lost+found")).unwrap();
    fs::write(disk.join(".\x1b[2Jthesis"), "precious").unwrap();
    let mode = fs::metadata(&disk).unwrap().permissions();
    let refusal = create(&disk).unwrap_err().to_string();
    assert!(refusal.contains("thesis") && !refusal.contains('\x1b'), "{refusal:?}");
    assert_eq!(fs::metadata(&disk).unwrap().permissions(), mode);
    fs::remove_file(disk.join(".\x1b[2Jthesis")).unwrap();
    let _first = create(&disk).unwrap();
    assert!(matches!(create(&disk), Err(Problem::InUse)));
}

#[test]
fn a_directory_without_a_label_is_refused_and_left_alone() {
    let temp = tempfile::tempdir().unwrap();
    for dir in [temp.path(), &temp.path().join("absent")] {
        assert!(matches!(open(dir), Err(Problem::Unformatted(Purpose::Target))));
    }
    assert_eq!(fs::read_dir(temp.path()).unwrap().count(), 0);
}

#[test]
fn a_target_is_not_taken_for_a_metadata_store() {
    let (_temp, dir) = formatted();
    let error = Home::open::<u32>(&dir, Purpose::Metadata).unwrap_err();
    assert!(matches!(error.problem, Problem::OtherPurpose(Purpose::Metadata)));
}

#[test]
fn any_damage_to_the_label_is_noticed() {
    let (_temp, dir) = formatted();
    let good = fs::read(dir.join("plait-label")).unwrap();
    let flipped = (0..good.len() * 8).map(|bit| {
        let mut bytes = good.clone();
        bytes[bit / 8] ^= 1 << (bit % 8);
        bytes
    });
    let cut = (0..good.len()).map(|length| good[..length].to_vec());
    let odd = [[&good[..], &[0; 8192]].concat(), label_of(0, &[7, 0, 0, 0]), label_of(1, &[7])];
    for bytes in flipped.chain(cut).chain(odd) {
        fs::write(dir.join("plait-label"), &bytes).unwrap();
        assert!(matches!(open(&dir), Err(Problem::Damaged)), "{bytes:?}");
    }
}

#[test]
fn a_newer_format_asks_for_an_upgrade() {
    let (_temp, dir) = formatted();
    fs::write(dir.join("plait-label"), label_of(FORMAT_VERSION + 1, b"unknown content")).unwrap();
    let problem = open(&dir).unwrap_err();
    assert!(matches!(problem, Problem::TooNew(version) if version == FORMAT_VERSION + 1));
    assert!(problem.to_string().contains("upgrade"));
}
