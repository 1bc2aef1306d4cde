//! Every message, whole, damaged and made up.

use std::any::type_name;
use std::collections::BTreeSet;

use fastrand::Rng;
use plait_proto::codec::{self, CodecError, MAX_MESSAGE_BYTES};
use plait_proto::{
    Call, CallVisitor, Cookie, FsError, FsId, FsResult, MAX_NAME_BYTES, Message, Name, cluster,
    control, each_call,
};
use proptest::collection::vec;
use proptest::prelude::*;
use serde_bytes::ByteBuf;

use crate::arbitrary::arbitrary;

/// Lists that claim to be long reserve a message's worth at most, and few can be nested.
const MAX_ALLOCATED_BYTES: u64 = 4 * MAX_MESSAGE_BYTES as u64;

fn damaged(mut bytes: Vec<u8>, random: &mut Rng) -> Vec<u8> {
    let at = random.usize(..=bytes.len());
    match random.u8(..5) {
        0 => bytes = (0..random.usize(..200)).map(|_| random.u8(..) >> random.u8(..8)).collect(),
        1 => bytes.insert(at, random.u8(..)),
        2 if at < bytes.len() => bytes[at] ^= 1 << random.u8(..8),
        // Where it meets a length, this claims anything up to exabytes.
        _ => {
            let claim = (random.u64(..) >> random.u32(..64)).to_le_bytes();
            bytes.iter_mut().skip(at).zip(claim).for_each(|(byte, new)| *byte = new);
        }
    }
    bytes
}

fn check<T: Message>(random: &mut Rng) {
    let name = type_name::<T>();
    let value: T = arbitrary(random);
    let bytes = codec::encode(&value).unwrap();
    assert_eq!(codec::decode::<T>(&bytes).unwrap(), value);
    let longer = codec::decode::<T>(&[&bytes[..], &[0]].concat());
    assert!(matches!(longer, Err(CodecError::Trailing(1))), "{name}");
    if !bytes.is_empty() {
        assert!(codec::decode::<T>(&bytes[..random.usize(..bytes.len())]).is_err(), "{name}");
    }
    for _ in 0..20 {
        let bytes = damaged(bytes.clone(), random);
        let mut decoded = None;
        let peak = allocation_counter::measure(|| decoded = codec::decode::<T>(&bytes).ok());
        assert!(peak.bytes_max <= MAX_ALLOCATED_BYTES, "{name} took {peak:?} for {bytes:?}");
        if let Some(value) = decoded {
            assert_eq!(codec::decode::<T>(&codec::encode(&value).unwrap()).unwrap(), value);
        }
    }
}

/// Checks each call and its reply, and that no two share an opcode.
struct Checker<'a>(&'a mut Rng, BTreeSet<u16>);

impl CallVisitor for Checker<'_> {
    fn visit<C: Call<Reply: Message> + Message>(&mut self) {
        assert!(self.1.insert(C::OP), "the opcode of {} is taken", C::NAME);
        check::<C>(self.0);
        check::<FsResult<C::Reply>>(self.0);
    }
}

proptest! {
    #![proptest_config(crate::config())]

    #[test]
    fn messages_round_trip_and_damage_costs_no_panic_and_little_memory(seed: u64) {
        let random = &mut Rng::with_seed(seed);
        each_call(&mut Checker(random, BTreeSet::new()));
        check::<control::Request>(random);
        check::<FsResult<control::Response>>(random);
    }

    #[test]
    fn a_name_decodes_only_if_it_is_valid(
        bytes in prop_oneof![vec(prop::sample::select(b"./\0a\xff"), 0..4), vec(48_u8.., 250..260)],
        fs: [u8; 16],
    ) {
        let valid = (1..=MAX_NAME_BYTES).contains(&bytes.len())
            && bytes.iter().all(|byte| !b"/\0".contains(byte))
            && bytes != b"." && bytes != b"..";
        let decoded = codec::decode::<Name>(&codec::encode(&ByteBuf::from(bytes.clone())).unwrap());
        prop_assert_eq!(decoded.as_ref().ok().map(Name::as_bytes), valid.then_some(&bytes[..]));
        prop_assert_eq!(Name::new(bytes).is_ok(), valid);
        if let Ok(name) = decoded {
            let cookie = name.cookie(FsId(fs));
            prop_assert!(Cookie::DOT_DOT < cookie && cookie < Cookie::END);
        }
    }

    #[test]
    fn a_control_answer_of_any_length_arrives_whole(seed: u64, length in 0..50_000_usize) {
        let random = &mut Rng::with_seed(seed);
        let request: control::Request = arbitrary(random);
        let status = cluster::Status { mds_host: "x".repeat(length), ..arbitrary(random) };
        let response = control::Response::Status(status);
        let answer = codec::encode(&FsResult::Ok(&response)).unwrap();
        let received = control::exchange::<FsError>(&request, |buffer| {
            let _ = control::parse(&damaged(buffer[..64].to_vec(), random));
            let (offset, parsed) = control::parse(buffer)?;
            assert_eq!(parsed, request);
            let page = control::page(&answer, offset);
            buffer[..page.len()].copy_from_slice(&page);
            Ok(())
        });
        prop_assert_eq!(received, Ok(response));
    }

    #[test]
    fn a_checksum_does_not_depend_on_how_the_bytes_are_cut(
        parts in vec(vec(any::<u8>(), 0..99), 0..5),
    ) {
        prop_assert_eq!(codec::checksum(&parts), codec::checksum([parts.concat()]));
    }
}

#[test]
fn the_longest_message_passes_and_a_longer_one_does_not() {
    let longest = ByteBuf::from(vec![1; MAX_MESSAGE_BYTES - 8]);
    let bytes = codec::encode(&longest).unwrap();
    assert!(codec::decode::<ByteBuf>(&bytes).unwrap() == longest);
    assert!(matches!(codec::encode(&(&longest, 0_u8)), Err(CodecError::TooLong)));
    let longer = [&bytes[..], &[0]].concat();
    assert!(matches!(codec::decode::<(ByteBuf, u8)>(&longer), Err(CodecError::TooLong)));
}

#[test]
fn the_checksum_is_crc32c() {
    assert_eq!(codec::checksum(["123456789"]), 0xe306_9283);
}
