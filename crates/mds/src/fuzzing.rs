//! What must hold of this crate's parsers for any input. `fuzz/` calls these; a breach panics.

use plait_disk::Purpose;

use crate::{Label, StoreError, records, store};

/// The first byte of each kind of key.
pub fn record_letters() -> impl Iterator<Item = u8> {
    records::KINDS.iter().map(|(letter, _)| *letter)
}

/// A record that can be read can be put again, under its key, and then stays as it is.
pub fn record(key: &[u8], value: &[u8]) {
    let kind = records::KINDS.iter().find(|(letter, _)| key.first() == Some(letter));
    let Some((_, respell)) = kind else { return };
    match respell(key, value).map(|mut batch| batch.remove(0)) {
        Ok((_, new_key, new_value)) => {
            let new_value = new_value.unwrap();
            assert!(key.starts_with(&new_key) && new_value.len() <= value.len());
            assert_eq!(respell(&new_key, &new_value).unwrap().remove(0).2, Some(new_value));
        }
        Err(StoreError::TooNew(_, version)) => assert!(version == value[0] && version > 1),
        Err(error) => assert!(matches!(error, StoreError::Damaged(_)), "{error}"),
    }
}

pub fn label(bytes: &[u8]) -> Option<plait_proto::FsId> {
    Purpose::Metadata.decode_label(bytes).ok().map(|Label { fs }| fs)
}

pub fn sync_count(bytes: &[u8]) -> Option<u64> {
    store::decode_count(bytes)
}
