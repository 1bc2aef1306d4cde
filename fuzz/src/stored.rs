//! What servers read from their disks, and backups.

use plait_disk::{CacheId, FORMAT_VERSION, Mark, Purpose};
use plait_mds::backup::{Condition, Decoder, Encoder, Head, Item, Setting};
use plait_mds::fuzzing as mds;
use plait_oss::Label;
use plait_proto::cluster::Space;
use plait_proto::codec::{self, checksum};
use plait_proto::mds::Seat;
use plait_proto::{Attr, FsId, Ino, Layout, Name, TargetUuid};

use crate::Parser;
use crate::arbitrary::arbitrary;
use crate::messages::seeds;

pub(crate) const PARSERS: &[Parser] = &[
    Parser { name: "record", check: record, seeds: record_seeds },
    Parser { name: "label", check: |bytes| both_ways(bytes, label), seeds: label_seeds },
    Parser { name: "mark", check: mark, seeds: mark_seeds },
    Parser {
        name: "sync-count",
        check: |bytes| both_ways(bytes, sync_count),
        seeds: || vec![vec![1, 7, 0, 0, 0, 0, 0, 0, 0]],
    },
    Parser {
        name: "object-name",
        check: |input| {
            let [bucket, name @ ..] = input else { return };
            plait_oss::fuzzing::object_name(*bucket, name);
        },
        seeds: || vec![b"\x0141-a-0-1f".into(), b"\xffffffffffffffffff-0-ff-ffff".into()],
    },
    Parser {
        name: "backup",
        check: backup,
        seeds: || backup_seeds().iter().map(|s| sealed_backup(s)).collect(),
    },
    Parser {
        name: "sealed-backup",
        check: |items| backup(&sealed_backup(items)),
        seeds: backup_seeds,
    },
];

fn summed(bytes: &[u8]) -> Vec<u8> {
    [bytes, &checksum([bytes]).to_le_bytes()].concat()
}

/// As the bytes are, and with the checksum after them that fuzzing would hardly find.
fn both_ways(bytes: &[u8], check: fn(&[u8])) {
    check(bytes);
    check(&summed(bytes));
}

/// The length of the key, the key, and the value.
fn record(input: &[u8]) {
    let [length, rest @ ..] = input else { return };
    let (key, value) = rest.split_at(rest.len().min(usize::from(*length)));
    mds::record(key, value);
}

fn record_seeds() -> Vec<Vec<u8>> {
    let bodies = [
        seeds::<Attr>().into_iter().map(|attr| [attr, vec![0; 9]].concat()).collect(),
        seeds::<(Name, Ino)>(),
        seeds::<Layout>(),
        seeds::<Seat>(),
        seeds::<(u64, u64, Vec<Ino>)>(),
        seeds::<(TargetUuid, String, Vec<String>, Space, u64)>(),
        vec![vec![], vec![0; 8]],
    ];
    let bodies = bodies.concat();
    let of_kind =
        |letter| bodies.iter().map(move |body| [&[17, letter], &[7; 16][..], &[1], body].concat());
    mds::record_letters().flat_map(of_kind).collect()
}

fn label_head(magic: &[u8]) -> Vec<u8> {
    [magic, &FORMAT_VERSION.to_le_bytes()].concat()
}

/// A label has one spelling in each format.
fn label(bytes: &[u8]) {
    let label_head = |magic: &[u8]| [magic, &bytes[8..12]].concat();
    if let Ok(label) = Purpose::Target.decode_label::<Label>(bytes) {
        let body = [label_head(b"PLAITOST"), codec::encode(&label).unwrap()];
        assert_eq!(summed(&body.concat()), bytes);
    }
    if let Some(fs) = mds::label(bytes) {
        assert_eq!(summed(&[label_head(b"PLAITMDT"), fs.0.into()].concat()), bytes);
    }
}

fn label_seeds() -> Vec<Vec<u8>> {
    let headed = |magic: &[u8], bodies: Vec<Vec<u8>>| {
        Vec::from_iter(bodies.into_iter().map(|body| [label_head(magic), body].concat()))
    };
    [headed(b"PLAITOST", seeds::<Label>()), headed(b"PLAITMDT", seeds::<FsId>())].concat()
}

/// Only the very bytes of a mark can say that nothing was lost.
fn mark(body: &[u8]) {
    let sealed = [&checksum([body]).to_le_bytes()[..], &[body.len() as u8], body].concat();
    for bytes in [body, &sealed] {
        let mark = Mark::decode(bytes);
        let spelt = mark.encode();
        assert!(mark == Mark::Troubled || bytes.starts_with(&spelt[..5 + usize::from(spelt[4])]));
    }
}

fn mark_seeds() -> Vec<Vec<u8>> {
    let cache = CacheId { boot: Some([3; 16]), mount: Some(4) };
    [seeds::<Mark>(), vec![Mark::Serving(cache).encode()]].concat()
}

fn sync_count(bytes: &[u8]) {
    if let Some(count) = mds::sync_count(bytes) {
        assert_eq!(summed(&[&[1], &count.to_le_bytes()[..]].concat()), bytes);
    }
}

fn backup_items(bytes: &[u8]) -> Option<Vec<Item>> {
    let decoder = Decoder::new(bytes).ok()?;
    [Ok(Item::Head(decoder.head()))].into_iter().chain(decoder).collect::<Result<_, _>>().ok()
}

/// What is accepted is whole, can be written again, and is not accepted with less or more.
fn backup(bytes: &[u8]) {
    let Some(items) = backup_items(bytes) else { return };
    assert_eq!(items.iter().position(|item| *item == Item::End), Some(items.len() - 1));
    let mut encoder = Encoder::default();
    items.iter().for_each(|item| encoder.push(item).unwrap());
    assert_eq!(backup_items(&encoder.take()), Some(items));
    assert_eq!(backup_items(&bytes[..bytes.len() - 1]), None);
    assert_eq!(backup_items(&[bytes, &[0]].concat()), None);
}

/// Takes items, each after two bytes of length, and gives them the preamble and the checksums.
fn sealed_backup(mut items: &[u8]) -> Vec<u8> {
    let mut bytes = Encoder::default().take();
    while let Some((length, rest)) = items.split_first_chunk() {
        let item;
        (item, items) = rest.split_at(rest.len().min(u16::from_le_bytes(*length).into()));
        let last_sum = bytes.len() - 4;
        bytes.extend([&(item.len() as u32).to_le_bytes(), item].concat());
        bytes.extend(checksum([&bytes[last_sum..]]).to_le_bytes());
    }
    bytes
}

/// One of each kind that lies between the head and the end.
fn items(random: &mut fastrand::Rng) -> Vec<Item> {
    let (id, uuid, host, addresses, space, tenure) = arbitrary(random);
    let (attr, suspect, dir, name, ino, kind) = arbitrary(random);
    let (bytes, xattr, value, account, limits) = arbitrary(random);
    vec![
        Item::Target { id, uuid, host, addresses, space, tenure },
        Item::Inode { attr, condition: Condition::Settled, suspect },
        Item::Name { dir, name, ino, kind },
        Item::Data { ino, bytes },
        Item::Xattr { ino, name: xattr, value },
        Item::Setting(Setting::Limits(account, limits)),
    ]
}

fn backup_seeds() -> Vec<Vec<u8>> {
    let framed = |item: &[u8]| [&(item.len() as u16).to_le_bytes(), item].concat();
    let (fs, taken, next_ino, next_session, next_stamp) =
        arbitrary(&mut fastrand::Rng::with_seed(0));
    let head = Head { fs, taken, next_ino, next_session, next_stamp };
    let [head, end] =
        [Item::Head(head), Item::End].map(|item| framed(&codec::encode(&item).unwrap()));
    let items = (0..10).flat_map(|n| items(&mut fastrand::Rng::with_seed(n)));
    items.map(|item| [&head[..], &framed(&codec::encode(&item).unwrap()), &end].concat()).collect()
}
