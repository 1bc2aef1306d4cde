//! Requests and replies, and what is computed from their fields before anyone has checked them.

use std::sync::LazyLock;

use fastrand::Rng;
use plait_proto::acl::{self, Acl};
use plait_proto::control::{self, BUFFER_BYTES};
use plait_proto::lock::{Held, Lock};
use plait_proto::{
    Attr, Call, CallVisitor, FsError, FsResult, Layout, LayoutPlan, Message, codec, each_call,
};

use crate::Parser;
use crate::arbitrary::arbitrary;

const SEEDS_PER_TYPE: u64 = 12;

pub(crate) const PARSERS: &[Parser] = &[
    Parser { name: "request", check: |input| call(0, input), seeds: || call_seeds(0) },
    Parser { name: "reply", check: |input| call(1, input), seeds: || call_seeds(1) },
    Parser { name: "acl", check: acl_xattr, seeds: acl_seeds },
    Parser { name: "control-request", check: control_request, seeds: control_request_seeds },
    Parser { name: "control-answer", check: control_answer, seeds: control_answer_seeds },
    Parser { name: "layout", check: layout, seeds: seeds::<(u64, u32, Layout)> },
    Parser { name: "plan", check: plan, seeds: seeds::<LayoutPlan> },
    Parser { name: "attr", check: attr, seeds: seeds::<Attr> },
    Parser { name: "locks", check: locks, seeds: seeds::<Vec<Lock>> },
];

/// The request and the reply of each call.
static CALLS: LazyLock<Vec<[Parser; 2]>> = LazyLock::new(|| {
    let mut parsers = Parsers(Vec::new());
    each_call(&mut parsers);
    parsers.0
});

struct Parsers(Vec<[Parser; 2]>);

impl CallVisitor for Parsers {
    fn visit<C: Call<Reply: Message> + Message>(&mut self) {
        fn parser<T: Message>(name: &'static str) -> Parser {
            Parser { name, check: |bytes| drop(decoded::<T>(bytes)), seeds: seeds::<T> }
        }
        self.0.push([parser::<C>(C::NAME), parser::<FsResult<C::Reply>>(C::NAME)]);
    }
}

fn call(direction: usize, input: &[u8]) {
    if let [choice, bytes @ ..] = input {
        (CALLS[usize::from(*choice) % CALLS.len()][direction].check)(bytes);
    }
}

fn call_seeds(direction: usize) -> Vec<Vec<u8>> {
    let seeds = |(choice, call): (u8, &[Parser; 2])| {
        (call[direction].seeds)().into_iter().map(move |seed| [vec![choice], seed].concat())
    };
    (0..).zip(&*CALLS).flat_map(seeds).collect()
}

pub(crate) fn seeds<T: Message>() -> Vec<Vec<u8>> {
    let seed = |n| codec::encode(&arbitrary::<T>(&mut Rng::with_seed(n))).unwrap();
    (0..SEEDS_PER_TYPE).map(seed).collect()
}

/// What decodes can be sent on unchanged. Only maps have other spellings, and no shorter ones.
fn decoded<T: Message>(bytes: &[u8]) -> Option<T> {
    let value = codec::decode::<T>(bytes).ok()?;
    let again = codec::encode(&value).unwrap();
    assert!(again.len() <= bytes.len());
    assert_eq!(codec::decode::<T>(&again).unwrap(), value);
    Some(value)
}

fn acl_xattr(bytes: &[u8]) {
    let Ok(Some(acl)) = Acl::parse(bytes) else { return };
    assert_eq!(acl.to_xattr(), bytes);
    assert!(acl.mode() <= 0o777);
    for mode in [0, 0o640, 0o7777] {
        let mut changed = acl.clone();
        changed.set_mode(mode);
        assert_eq!(changed.mode(), mode & 0o777);
        assert_eq!(Acl::parse(&changed.to_xattr()), Ok(Some(changed)));
        let (inherited, access) = acl.inherit(mode);
        assert_eq!(inherited & !mode, 0);
        assert!(access.is_none_or(|access| access.mode() == inherited & 0o777));
    }
}

fn acl_seeds() -> Vec<Vec<u8>> {
    let value = |tags: &[u8]| {
        let entries = tags.iter().flat_map(|tag| [*tag, 0, 5, 0, 9, 0, 0, 0]);
        [2, 0, 0, 0].into_iter().chain(entries).collect()
    };
    vec![value(&[1, 4, 32]), value(&[1, 2, 2, 4, 8, 16, 32])]
}

/// The buffer that `plait` passes to a mount for `request`.
fn asked(request: &control::Request) -> Vec<u8> {
    let mut sent = Vec::new();
    let _ = control::exchange(request, |buffer| {
        sent = buffer.to_vec();
        Err(FsError::Interrupted)
    });
    sent
}

fn control_request(bytes: &[u8]) {
    let Ok((offset, request)) = control::parse(bytes) else { return };
    assert!(bytes.len() > BUFFER_BYTES || control::parse(&asked(&request)) == Ok((0, request)));
    let page = control::page(bytes, offset);
    assert!(page.len() <= BUFFER_BYTES);
    assert!(bytes.get(offset..).unwrap_or_default().starts_with(&page[4..]));
}

fn control_request_seeds() -> Vec<Vec<u8>> {
    let seed = |n| {
        let request = arbitrary(&mut Rng::with_seed(n));
        let length = 12 + plait_proto::codec::encode(&request).unwrap().len();
        asked(&request)[..length].to_vec()
    };
    (0..2 * SEEDS_PER_TYPE).map(seed).collect()
}

/// A mount that answers every ioctl with these bytes cannot keep the command asking.
fn control_answer(bytes: &[u8]) {
    let mut ioctls = 0;
    let answer = control::exchange::<FsError>(&control::Request::Status, |buffer| {
        ioctls += 1;
        buffer.iter_mut().zip(bytes).for_each(|(slot, byte)| *slot = *byte);
        Ok(())
    });
    assert!(ioctls <= codec::MAX_MESSAGE_BYTES.div_ceil(BUFFER_BYTES - 4));
    if answer.is_ok() {
        assert_eq!(codec::decode(&codec::encode(&answer).unwrap()).ok(), Some(answer));
    }
}

fn control_answer_seeds() -> Vec<Vec<u8>> {
    let answers = seeds::<control::Response>().into_iter();
    answers.map(|response| control::page(&[vec![0; 4], response].concat(), 0)).collect()
}

/// The pieces of any range tile it, and each leads back to its place in the file.
fn layout(bytes: &[u8]) {
    let Some((start, length, layout)) = decoded::<(u64, u32, Layout)>(bytes) else { return };
    let range = start..start.saturating_add(u64::from(length) % (4 << 20));
    let mut next = range.start;
    for piece in layout.pieces(range.clone()) {
        assert!(piece.file.start == next && !piece.file.is_empty());
        assert_eq!(piece.stripe.file_offset(piece.object_offset), piece.file.start);
        next = piece.file.end;
    }
    assert_eq!(next, range.end);
    let spanned: u64 = layout.spans(range.clone()).map(|(_, span)| span.end - span.start).sum();
    assert_eq!(spanned, range.end - range.start);
    for stripe in layout.stripes() {
        assert!(stripe.file_size(stripe.length_at(start)) <= start);
        assert!(stripe.file_size(start) <= plait_proto::MAX_FILE_BYTES);
    }
}

fn plan(bytes: &[u8]) {
    if let Some(plan) = decoded::<LayoutPlan>(bytes).filter(|plan| plan.validate().is_ok()) {
        assert!(plan.components.is_sorted_by(|a, b| a.end < b.end));
        assert_eq!(plan.components.last().unwrap().end, plait_proto::EOF);
    }
}

fn attr(bytes: &[u8]) {
    let Some(mut attr) = decoded::<Attr>(bytes) else { return };
    assert!(attr.weight() >= codec::encode(&attr).unwrap().len());
    assert!(acl::permits(&attr, 1, &[attr.gid], 0));
    let _ = (attr.blocks(), std::time::SystemTime::from(attr.mtime));
    let (size, time) = (attr.size, attr.mtime.after(attr.ctime));
    attr.wrote(0, time, time);
    assert_eq!(attr.size, size);
    if let Some(acl) = &attr.acl {
        acl.inherit(attr.mode);
    }
}

fn locks(bytes: &[u8]) {
    let mut held = Held::default();
    for lock in decoded::<Vec<Lock>>(bytes).unwrap_or_default() {
        held.apply(&lock);
        assert!(Vec::from_iter(held.iter()).is_sorted_by(|a, b| a.1 < b.0));
        let found = held.iter().find(|(first, last, _)| (*first..=*last).contains(&lock.last));
        assert!(lock.first > lock.last || found.map(|(.., mode)| mode) == lock.mode);
    }
}
