//! The bounds of the RPC layer. Those on a caller are part of the protocol: the caller waits at
//! them, and the other end closes a connection that goes past one.

use std::time::Duration;

/// Unanswered calls in each direction: room for every thread of a large node to wait for a lock.
pub const MAX_CALLS: usize = 16_384;
/// A call up to this size, message and payload together, counts against [`MAX_CALLS`] alone, so
/// that large calls that wait for a lease never hold up the small ones that release it.
pub const SMALL_CALL_BYTES: usize = 4 << 10;
/// The bytes of larger unanswered calls that are not bulk: twice a small file in every slot.
pub const MAX_CALL_BYTES: usize = 64 << 20;
/// The bytes that unanswered bulk calls bring or ask for. One target gets at most half, which is
/// 2.5 ms of an EDR link.
pub const MAX_BULK_BYTES: usize = 64 << 20;

/// A payload up to this size is cheaper to copy than to pool, or to move by RDMA READ or WRITE.
pub const SMALL_PAYLOAD_BYTES: usize = 8 << 10;
/// Each of a server's two pools for bulk payloads that travel in-band, one for each direction.
pub const HEAP_POOL_BYTES: usize = 256 << 20;
/// How long a bulk call waits for registered memory before it goes in-band instead, so that one
/// stalled server cannot hold up the calls to the others.
pub const LEND_PATIENCE: Duration = Duration::from_secs(1);

/// With this much unsent outside its pools, a server stops reading that connection.
pub const PAUSE_UNSENT_BYTES: usize = 8 << 20;
/// With this much, from requests that it had read before, it closes the connection.
pub const MAX_UNSENT_BYTES: usize = 256 << 20;

/// Damaged payloads that cost a connection. Each is resent, but so many are not chance, and a new
/// connection may take another rail.
pub const MAX_DAMAGED_PAYLOADS: u32 = 8;

/// How often a connection is checked. An idle one sends a ping at every second check.
pub const KEEPALIVE_TICK: Duration = Duration::from_millis(2500);
/// Checks in a row without a sign of the peer that close a connection: 15 s, three lost pings.
pub const SILENT_TICKS: u32 = 6;

/// With a heartbeat unanswered for this long, the other addresses of the MDS are tried meanwhile.
pub const HEARTBEAT_PATIENCE: Duration = Duration::from_secs(2);

/// For resolving a name, for setting up a link, and for the handshake, each. Outlasts two lost
/// SYNs.
pub const CONNECT_DEADLINE: Duration = Duration::from_secs(4);
/// Handshakes in progress on one listening address. Anyone can start one, without a key.
pub const MAX_HANDSHAKES: usize = 256;
/// At [`MAX_HANDSHAKES`], one that is older than this gives way to a newcomer.
pub const HANDSHAKE_GRACE: Duration = Duration::from_secs(1);
/// Connections of one listener: two rails each for more clients than one server can serve.
pub const MAX_CONNECTIONS: usize = 65_536;
/// Connections that the kernel holds until they are accepted: a cluster that dials all at once.
pub const LISTEN_BACKLOG: u16 = 4096;
