//! Remote calls between Plait's processes, over RDMA verbs or TCP.
//!
//! One RPC layer ([`Connection`], [`Request`]) runs on a [`link::Link`], which is all that differs
//! between the wires. docs/transport.md has the wire format and the limits. The crate is internal
//! to Plait and has no stable API.

pub mod frame;
#[doc(hidden)]
pub mod fuzzing;
pub mod limits;
pub mod link;
pub mod meter;

mod buffer;
mod config;
mod connection;
mod dial;
mod error;
mod fair;
mod handshake;
mod inbox;
mod keepalive;
mod key;
mod listener;
mod network;
mod object_servers;
mod outbox;
#[cfg(feature = "rdma")]
mod rdma;
#[cfg(not(feature = "rdma"))]
#[path = "no_rdma.rs"]
mod rdma;
mod request;
mod shares;
mod slots;
mod stalls;
mod tcp;

pub use buffer::Buffer;
pub use config::{DEFAULT_MDS_PORT, DEFAULT_OSS_PORT, NetConfig, ParseTransportError, Transport};
pub use connection::{Connection, ConnectionId};
pub use error::{CallError, NetError};
pub use fair::{Fairness, JobKey};
pub use key::{Key, KeyError};
pub use listener::Listener;
pub use network::Network;
pub use object_servers::{ObjectServers, TargetMap};
pub use plait_proto::Role;
pub use plait_proto::cluster::Wire;
pub use request::{Request, Service};
pub use slots::{SlotGuard, Slots};
