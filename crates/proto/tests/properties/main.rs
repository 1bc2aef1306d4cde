//! Properties of the protocol crate, checked against naive models.

mod acls;
mod arbitrary;
mod decoding;
mod golden;
mod locks;
mod stripes;
mod times;

/// A failure prints its smallest input, so nothing needs to be written into the source tree.
fn config() -> proptest::test_runner::Config {
    proptest::test_runner::Config { failure_persistence: None, ..Default::default() }
}
