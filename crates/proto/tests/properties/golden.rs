//! The bytes of every message and of every variant in one, pinned in `golden.txt`.
//!
//! A line has four fields between tabs: the message, the variants that it is there to pin, the
//! bytes, and what they mean. `PLAIT_TEST_GOLDEN=add` appends the lines that are missing, and
//! `PLAIT_TEST_GOLDEN=replace` also drops those that no longer hold, which breaks the protocol.

use std::collections::BTreeSet;
use std::fs;

use fastrand::Rng;
use plait_proto::{Call, CallVisitor, FsResult, Message, codec, control, each_call};

use crate::arbitrary::Style;

const FILE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/properties/golden.txt");
/// Of each message: enough to come upon the rarest variant many times over.
const DRAWS: usize = 10_000;

#[derive(Default)]
struct Golden {
    /// The lines of the file that have not been found to hold.
    unchecked: Vec<String>,
    holding: Vec<String>,
    missing: Vec<String>,
    pinned: BTreeSet<String>,
}

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

fn line<T: Message>(name: &str, pins: &str, value: &T) -> String {
    format!("{name}\t{pins}\t{}\t{value:?}", hex(&codec::encode(value).unwrap()))
}

/// What the line would be if it were written today from its own bytes.
fn respelt<T: Message>(name: &str, old: &str) -> Option<String> {
    let [_, pins, digits, _] = Vec::from_iter(old.split('\t'))[..] else { return None };
    let byte = |at| u8::from_str_radix(digits.get(at..at + 2)?, 16).ok();
    let bytes: Vec<u8> = (0..digits.len()).step_by(2).map(byte).collect::<Option<_>>()?;
    Some(line(name, pins, &codec::decode::<T>(&bytes).ok()?))
}

impl Golden {
    fn pin<T: Message>(&mut self, name: &str) {
        let holds = |old: &mut String| respelt::<T>(name, old).as_ref() == Some(old);
        let mut has_line = false;
        for old in self.unchecked.extract_if(.., holds) {
            self.pinned.extend(old.split('\t').nth(1).unwrap().split(' ').map(String::from));
            self.holding.push(old);
            has_line = true;
        }
        let random = &mut Rng::with_seed(codec::checksum([name]).into());
        for _ in 0..DRAWS {
            let (value, mut variants) = Style { full: true, inos: &[] }.make::<T>(random);
            variants.retain(|variant| self.pinned.insert(variant.clone()));
            if !std::mem::replace(&mut has_line, true) || !variants.is_empty() {
                self.missing.push(line(name, &variants.join(" "), &value));
            }
        }
    }
}

impl CallVisitor for Golden {
    fn visit<C: Call<Reply: Message> + Message>(&mut self) {
        self.pin::<C>(&format!("{} {}", C::OP, C::NAME));
        self.pin::<C::Reply>(&format!("{} {} reply", C::OP, C::NAME));
    }
}

#[test]
fn every_message_has_its_golden_bytes() {
    let unchecked = fs::read_to_string(FILE).unwrap().lines().map(String::from).collect();
    let mut golden = Golden { unchecked, ..Golden::default() };
    golden.pin::<FsResult<()>>("outcome");
    each_call(&mut golden);
    golden.pin::<control::Request>("control");
    golden.pin::<control::Response>("control reply");

    let mode = std::env::var("PLAIT_TEST_GOLDEN").unwrap_or_default();
    let Golden { unchecked, holding, missing, .. } = golden;
    assert!(
        unchecked.is_empty() || mode == "replace",
        "the protocol has changed; give a changed message a new opcode, and put new variants \
         last. These lines no longer hold:\n{}",
        unchecked.join("\n")
    );
    if ["add", "replace"].contains(&mode.as_str()) {
        return fs::write(FILE, [holding, missing].concat().join("\n") + "\n").unwrap();
    }
    assert!(missing.is_empty(), "pin these with PLAIT_TEST_GOLDEN=add:\n{}", missing.join("\n"));
}
