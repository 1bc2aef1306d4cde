//! The parsers that are fuzzed, each with its check and its seeds.
//!
//! `cargo test` replays the seeds and `fuzz/found`. Checks of private parsers are in the `fuzzing`
//! module of their crate.

pub mod driver;

#[path = "../../crates/proto/tests/properties/arbitrary.rs"]
mod arbitrary;
#[path = "../../crates/net/src/rdma/credits.rs"]
#[allow(dead_code, reason = "only what a peer can drive is fuzzed")]
mod credits;
mod link;
mod messages;
mod stored;
mod text;

pub const LINK: Group = Group { name: "link", parsers: link::PARSERS };
pub const MESSAGES: Group = Group { name: "messages", parsers: messages::PARSERS };
pub const STORED: Group = Group { name: "stored", parsers: stored::PARSERS };
pub const TEXT: Group = Group { name: "text", parsers: text::PARSERS };

pub struct Parser {
    pub name: &'static str,
    /// Panics if the parser breaks a promise on this input.
    check: fn(&[u8]),
    seeds: fn() -> Vec<Vec<u8>>,
}

/// One fuzz target. The first byte of an input chooses the parser that gets the rest. New
/// parsers go at the end, so that the inputs in `fuzz/found` keep theirs.
pub struct Group {
    pub name: &'static str,
    pub parsers: &'static [Parser],
}

impl Group {
    pub fn choose(&self, input: &[u8]) -> usize {
        input.first().map_or(0, |byte| usize::from(*byte) % self.parsers.len())
    }

    pub fn check(&self, input: &[u8]) {
        (self.parsers[self.choose(input)].check)(input.get(1..).unwrap_or_default());
    }

    pub fn seeds(&self) -> impl Iterator<Item = Vec<u8>> {
        (0..).zip(self.parsers).flat_map(|(choice, parser): (u8, _)| {
            (parser.seeds)().into_iter().map(move |seed| [&[choice], &seed[..]].concat())
        })
    }
}
