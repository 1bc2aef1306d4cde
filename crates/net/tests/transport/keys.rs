//! Key files, and slots.

use std::fs;
use std::os::unix::fs::MetadataExt;

use futures_util::FutureExt;
use plait_net::{Key, KeyError, Role, Slots};

use crate::raw::secret;

#[test]
fn a_key_is_saved_privately_once_and_survives_an_editor() {
    let directory = tempfile::tempdir().unwrap();
    let admin = Key::generate().unwrap();
    assert_ne!(secret(&admin.client()), secret(&admin));
    assert_eq!(secret(&admin.client().client()), secret(&admin.client()));
    for (name, key, role) in
        [("a", admin.clone(), Role::Admin), ("c", admin.client(), Role::Client)]
    {
        let path = directory.path().join(name);
        key.save(&path).unwrap();
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
        assert!(matches!(Key::generate().unwrap().save(&path), Err(KeyError::Exists { .. })));
        let text = fs::read_to_string(&path).unwrap();
        fs::write(&path, format!("\u{feff}{} \r\n\r\n", text.trim())).unwrap();
        let loaded = Key::load(&path).unwrap();
        assert_eq!((loaded.role(), secret(&loaded)), (role, secret(&key)));
        assert!(!format!("{loaded:?}").contains("secret"));
    }
}

#[test]
fn a_file_that_is_no_key_is_refused() {
    let directory = tempfile::tempdir().unwrap();
    let path = directory.path().join("key");
    assert!(matches!(Key::load(&path), Err(KeyError::Read { .. })));
    let digits = "ab".repeat(32);
    let short = format!("plait-key 1 admin {}", &digits[1..]);
    let long = format!("plait-key 1 admin {digits} more");
    let no_role = format!("plait-key 1 root {digits}");
    for text in [&b""[..], b"\xff\xfe", short.as_bytes(), long.as_bytes(), no_role.as_bytes()] {
        fs::write(&path, text).unwrap();
        assert!(matches!(Key::load(&path), Err(KeyError::Malformed { .. })), "{text:?}");
    }
    assert!(matches!(Key::load("/dev/zero".as_ref()), Err(KeyError::Malformed { .. })));
    fs::write(&path, "plait-key 2 anything").unwrap();
    assert!(matches!(Key::load(&path), Err(KeyError::Newer { version: 2, .. })));
}

#[test]
fn a_slot_has_one_user_at_a_time_and_a_rising_sequence() {
    let slots = Slots::new(10..12);
    let take = || slots.take().now_or_never();
    let (first, second) = (take().unwrap(), take().unwrap());
    assert_eq!((first.tag().slot, second.tag().slot), (10, 11));
    assert!(take().is_none());
    let freed = first.tag();
    drop(first);
    let third = take().unwrap().tag();
    assert!(third.slot == freed.slot && third.sequence > freed.sequence && freed.sequence > 0);
}
