//! A reliable connection's queue pair, and all that its adapter may still touch.

#![allow(unsafe_code)]

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{io, mem, ptr};

use rdma_sys::*;
use tokio::sync::oneshot;

use super::budget::refusal;
use super::cm::Id;
use super::credits::Note;
use super::shard::Shard;
use super::slab::SendSlot;
use super::verbs::{Span, check};
use crate::frame::Remote;
use crate::{Buffer, NetError};

/// A full window of SENDs, and as many READs and WRITEs as keep a link busy.
const DEPTH: u32 = 96;
/// A header and a short message. More would enlarge every entry of the send queue.
const INLINE_BYTES: u32 = 160;
/// 0.64 ms, in place of rdma_cm's 655 ms. Credits should make it moot.
const RNR_TIMER: u8 = 12;
/// Marks the id of a work request as that of a send queue. A receive's is its buffer's number.
pub(super) const SEND_QUEUE: u64 = 1 << 63;

/// A work request, owning the memory that it names.
pub(super) enum Work {
    Note(Note),
    Data(Note, SendSlot),
    Fetch(Remote, Buffer, oneshot::Sender<Buffer>),
    Deliver(Remote, Buffer),
}

pub(super) struct QueuePair {
    /// In the order of posting, which is that of completion.
    posted: VecDeque<Work>,
    /// Buffers whose keys the peer holds, for calls that it never answered.
    lent: Vec<Buffer>,
    depth: usize,
    inline_bytes: u32,
    work_id: u64,
    id: Id,
    _shard: Arc<Shard>,
}

impl QueuePair {
    pub(super) fn new(id: Id, shard: &Arc<Shard>, max_depth: u32) -> Result<Self, NetError> {
        static SERIAL: AtomicU64 = AtomicU64::new(0);
        let depth = DEPTH.min(max_depth);
        let create = |max_inline_data| {
            let mut init = ibv_qp_init_attr {
                qp_context: ptr::null_mut(),
                send_cq: shard.completions.get(),
                recv_cq: shard.completions.get(),
                srq: shard.receives.queue.get(),
                cap: ibv_qp_cap {
                    max_send_wr: depth,
                    max_recv_wr: 0,
                    max_send_sge: 1,
                    max_recv_sge: 0,
                    max_inline_data,
                },
                qp_type: ibv_qp_type::IBV_QPT_RC,
                sq_sig_all: 1,
            };
            // SAFETY: the id is live and on the shard's device; the shard outlives the queue pair.
            check(unsafe { rdma_create_qp(id.get(), shard.domain.get(), &raw mut init) })
                .map(|()| init.cap.max_inline_data)
        };
        let inline_bytes = create(INLINE_BYTES)
            .or_else(|_| create(0))
            .map_err(|cause| refusal("creating a queue pair", 64 << 10, &cause))?;
        Ok(Self {
            posted: VecDeque::new(),
            lent: Vec::new(),
            depth: depth as usize,
            inline_bytes,
            work_id: SEND_QUEUE | SERIAL.fetch_add(1, Relaxed),
            id,
            _shard: shard.clone(),
        })
    }

    pub(super) fn id(&self) -> &Id {
        &self.id
    }

    pub(super) fn get(&self) -> *mut ibv_qp {
        // SAFETY: the id is live.
        unsafe { (*self.id.get()).qp }
    }

    pub(super) fn number(&self) -> u32 {
        // SAFETY: the queue pair is live.
        unsafe { (*self.get()).qp_num }
    }

    pub(super) fn has_room(&self) -> bool {
        self.posted.len() < self.depth
    }

    pub(super) fn is_idle(&self) -> bool {
        self.posted.is_empty()
    }

    pub(super) fn post(&mut self, work: Work) -> io::Result<()> {
        let span_of = |buffer: &Buffer| {
            let (address, keys) = buffer.place();
            Some(Span { address, bytes: buffer.len() as u32, key: keys.local })
        };
        // SAFETY: zeros are a valid value of a plain C struct.
        let mut wr: ibv_send_wr = unsafe { mem::zeroed() };
        let (opcode, span) = match &work {
            Work::Note(_) => (ibv_wr_opcode::IBV_WR_SEND_WITH_IMM, None),
            Work::Data(_, slot) => (ibv_wr_opcode::IBV_WR_SEND_WITH_IMM, Some(slot.span())),
            Work::Fetch(_, buffer, _) => (ibv_wr_opcode::IBV_WR_RDMA_READ, span_of(buffer)),
            Work::Deliver(_, buffer) => (ibv_wr_opcode::IBV_WR_RDMA_WRITE, span_of(buffer)),
        };
        match &work {
            Work::Note(note) | Work::Data(note, _) => {
                wr.imm_data_invalidated_rkey_union.imm_data = u32::from_ne_bytes(note.to_bytes());
                if span.is_some_and(|span| span.bytes <= self.inline_bytes) {
                    wr.send_flags = ibv_send_flags::IBV_SEND_INLINE.0;
                }
            }
            Work::Fetch(remote, ..) | Work::Deliver(remote, _) => {
                wr.wr.rdma = rdma_t { remote_addr: remote.address, rkey: remote.key };
            }
        }
        // To some adapters a length of zero means 2 GiB, so nothing is named by no entry at all.
        let mut sge = span.filter(|span| span.bytes > 0).map(Span::sge);
        if let Some(sge) = &mut sge {
            (wr.sg_list, wr.num_sge) = (sge, 1);
        }
        (wr.wr_id, wr.opcode) = (self.work_id, opcode);
        let mut bad = ptr::null_mut();
        // SAFETY: the queue pair is live, and `posted` keeps the memory from any other use until
        // the request completes or the queue pair is destroyed.
        check(unsafe { ibv_post_send(self.get(), &raw mut wr, &raw mut bad) })?;
        self.posted.push_back(work);
        Ok(())
    }

    /// The request that a completion ends, unless it is left over from an earlier queue pair that
    /// had this number.
    pub(super) fn complete(&mut self, work_id: u64) -> Option<Work> {
        self.posted.pop_front_if(|_| work_id == self.work_id)
    }

    pub(super) fn keep(&mut self, lent: Vec<Buffer>) {
        self.lent.extend(lent);
    }

    pub(super) fn shorten_rnr_timer(&self) {
        self.modify(ibv_qp_attr_mask::IBV_QP_MIN_RNR_TIMER, |attr| attr.min_rnr_timer = RNR_TIMER);
    }

    /// Tells the peer, and makes the adapter complete all that is posted.
    pub(super) fn disconnect(&self) {
        // SAFETY: the id is live. It fails harmlessly if it never connected.
        unsafe { rdma_disconnect(self.id.get()) };
        self.modify(ibv_qp_attr_mask::IBV_QP_STATE, |attr| {
            attr.qp_state = ibv_qp_state::IBV_QPS_ERR
        });
    }

    /// Neither use has a remedy for a failure, or needs one.
    fn modify(&self, mask: ibv_qp_attr_mask, set: impl FnOnce(&mut ibv_qp_attr)) {
        // SAFETY: zeros are a valid value of a plain C struct, and the queue pair is live.
        unsafe {
            let mut attr = mem::zeroed();
            set(&mut attr);
            ibv_modify_qp(self.get(), &raw mut attr, mask.0 as i32);
        }
    }
}

impl Drop for QueuePair {
    /// The fields, and so the memory, go only after this.
    fn drop(&mut self) {
        // SAFETY: the id is live, and has a queue pair.
        unsafe { rdma_destroy_qp(self.id.get()) };
    }
}
