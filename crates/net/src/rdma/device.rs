//! What one side of a process, the dialling or the serving, has on one adapter.

use std::num::NonZero;
use std::sync::Arc;

use parking_lot::Mutex;

use super::budget::{Shares, Side};
use super::events::Adapter;
use super::shard::{Shard, Sizes};
use super::slab::{REGION_SLOTS, SLOT_BYTES};
use super::verbs::{Access, Domain, Region};
use crate::NetError;
use crate::buffer::{BLOCK_BYTES, Pool, UNIT_BYTES};
use crate::link::Pools;

/// Pollers that one device may keep busy. More would outrun any adapter.
const MAX_SHARDS: usize = 16;
/// A device's memory is not split finer than this.
const BYTES_PER_SHARD: usize = 32 << 20;
/// Connections on every shard before another starts: each poller spins, and few need only one.
const SHARD_LOAD: usize = 8;
/// RDMA READs in flight on one connection. mlx5 allows this many.
const MAX_READS: i32 = 16;

pub(super) struct Device {
    pub(super) adapter: Arc<Adapter>,
    pub(super) pools: Pools,
    /// The RDMA READs that this side can start, as a server, or serve, as a dialler.
    pub(super) max_reads: u8,
    pub(super) max_queue_depth: u32,
    side: Side,
    domain: Arc<Domain>,
    sizes: Sizes,
    max_shards: usize,
    shards: Mutex<Vec<Arc<Shard>>>,
}

impl Device {
    pub(super) fn new(adapter: Arc<Adapter>, side: Side, bytes: usize) -> Result<Self, NetError> {
        let failed = |cause: std::io::Error| NetError::NoRdmaDevice {
            cause: format!("cannot use {}: {cause}", adapter.name),
        };
        let limits = adapter.context.limits().map_err(failed)?;
        if limits.max_srq == 0 {
            return Err(failed(std::io::Error::other("it has no shared receive queues")));
        }
        let domain = Domain::new(&adapter.context).map_err(failed)?;

        let cores = std::thread::available_parallelism().map_or(1, NonZero::get);
        let max_shards = (bytes / BYTES_PER_SHARD).clamp(1, cores.min(MAX_SHARDS));
        let shares = Shares::of(bytes, side);
        // Each of the four kinds of work request may fill a quarter of a completion queue.
        let most = limits.max_cqe as usize / 4;
        let slots = |bytes: usize, most: usize| {
            ((bytes / max_shards / SLOT_BYTES).min(most) / REGION_SLOTS).max(1) * REGION_SLOTS
        };
        let pool_bytes = shares.pool_bytes.min(most * UNIT_BYTES).max(BLOCK_BYTES);
        let sizes = Sizes {
            receive_slots: slots(shares.receive_bytes, most.min(limits.max_srq_wr as usize)),
            send_slots: slots(shares.send_bytes, most),
            transfers: if side == Side::Server { pool_bytes / UNIT_BYTES } else { 0 },
        };
        let pool = |access| {
            let domain = domain.clone();
            let grow = move || Ok(Box::new(Region::new(&domain, BLOCK_BYTES, access)?) as _);
            Pool::new(pool_bytes, Box::new(grow))
        };
        let max_reads = match side {
            Side::Dialler => limits.max_qp_rd_atom,
            Side::Server => limits.max_qp_init_rd_atom,
        };
        Ok(Self {
            pools: Pools {
                readable: pool(Access::RemoteRead),
                writable: pool(Access::RemoteWrite),
                staging: pool(Access::LocalWrite),
            },
            max_reads: max_reads.min(MAX_READS) as u8,
            max_queue_depth: limits.max_qp_wr as u32,
            adapter,
            side,
            domain,
            sizes,
            max_shards,
            shards: Mutex::default(),
        })
    }

    pub(super) fn is(&self, adapter: &Arc<Adapter>, side: Side) -> bool {
        Arc::ptr_eq(&self.adapter, adapter) && self.side == side
    }

    /// A shard that has set aside the first window of a new connection.
    pub(super) fn admit(&self) -> Result<Arc<Shard>, NetError> {
        let mut shards = self.shards.lock();
        shards.retain(|shard| !shard.is_broken());
        shards.sort_by_cached_key(|shard| shard.load());
        let mut refusal = NetError::RdmaFull;
        if shards.len() < self.max_shards && shards.first().is_none_or(|s| s.load() >= SHARD_LOAD) {
            match Shard::start(&self.adapter.context, &self.domain, self.sizes, shards.len()) {
                Ok(shard) => shards.insert(0, shard),
                Err(error) => refusal = error,
            }
        }
        for shard in &*shards {
            match shard.receives.admit() {
                Ok(()) => return Ok(shard.clone()),
                Err(error) => refusal = error,
            }
        }
        Err(refusal)
    }
}
