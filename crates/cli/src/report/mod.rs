//! The commands that report on a cluster or a mount.

pub(crate) mod df;
mod health;
pub(crate) mod stats;
pub(crate) mod status;

use plait_proto::cluster::{Space, TargetInfo, Wire};
use plait_proto::storage::Duty;
use serde::Serialize;

/// A target, as `status` and `df` give it in JSON.
#[derive(Serialize)]
struct Target {
    index: u32,
    host: String,
    addresses: Vec<String>,
    up: bool,
    stalled: bool,
    draining: bool,
    transport: Option<Wire>,
    #[serde(flatten)]
    space: Space,
}

impl From<TargetInfo> for Target {
    fn from(
        TargetInfo { id, host, addresses, wire, space, stalled, duty, .. }: TargetInfo,
    ) -> Self {
        let (up, draining) = (wire.is_some(), duty == Duty::Draining);
        Self { index: id.0, host, addresses, up, stalled, draining, transport: wire, space }
    }
}

fn wire_or_dash(wire: Option<Wire>) -> String {
    wire.map_or("-".into(), |wire| wire.to_string())
}
