//! The object storage server: targets, their objects, and who may touch them.
//!
//! A request goes from `service` (checks and order) through `cache` (one state for each object)
//! to `object` (what each call does) on a thread of `disk`. `fence` refuses evicted sessions and
//! repeated requests, with the roster that `link` fetches from the MDS.
//!
//! Internal to Plait; the crate has no stable API.

mod address;
mod cache;
mod calls;
mod disk;
mod error;
mod fence;
mod full;
#[doc(hidden)]
pub mod fuzzing;
mod gauges;
mod health;
mod inventory;
mod label;
mod link;
mod object;
mod server;
mod service;
mod shortfalls;
mod target;
mod tickets;
mod transfers;
mod watchdog;
mod write_log;

pub use disk::{FileStat, Listing, ObjectFile, Volume, bucket, object_path};
pub use error::Error;
pub use gauges::{Gauges, Probe, TargetGauges};
pub use label::{Label, format};
pub use server::{Config, Server};
