//! Owners of libibverbs objects. Each keeps alive what it was made from, so they are destroyed in
//! the order that the library needs.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::os::fd::{BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::{Arc, Once};
use std::{io, mem};

use rdma_sys::*;

use super::budget::refusal;
use crate::NetError;
use crate::buffer::{Block, Keys, Mapping};

/// A pointer to an object of libibverbs or librdmacm.
pub(super) struct Handle<T>(NonNull<T>);

// SAFETY: both libraries allow any thread to use any object, and lock what needs it.
unsafe impl<T> Send for Handle<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Handle<T> {}

impl<T> Handle<T> {
    /// From a call that sets `errno` when it returns null.
    pub(super) fn new(pointer: *mut T) -> io::Result<Self> {
        NonNull::new(pointer).map(Self).ok_or_else(io::Error::last_os_error)
    }

    pub(super) fn get(&self) -> *mut T {
        self.0.as_ptr()
    }
}

/// For calls that return the error number, or -1 and set `errno`.
pub(super) fn check(code: c_int) -> io::Result<()> {
    match code {
        0 => Ok(()),
        1.. => Err(io::Error::from_raw_os_error(code)),
        _ => Err(io::Error::last_os_error()),
    }
}

/// A descriptor of our own for one that a library owns, with both made non-blocking.
///
/// # Safety
/// `fd` must be open.
pub(super) unsafe fn watchable(fd: c_int) -> io::Result<OwnedFd> {
    // SAFETY: the caller vouches for it.
    let fd = unsafe { BorrowedFd::borrow_raw(fd) };
    rustix::io::ioctl_fionbio(fd, true)?;
    fd.try_clone_to_owned()
}

pub(super) fn count_devices() -> io::Result<usize> {
    static FORK_INIT: Once = Once::new();
    // SAFETY: it takes nothing. It comes before any registration, all of which follow this call.
    FORK_INIT.call_once(|| match unsafe { ibv_fork_init() } {
        0 => {}
        code => tracing::warn!("ibv_fork_init failed with error {code}"),
    });
    let mut count = 0;
    // SAFETY: the list is freed once, and nothing in it is used.
    unsafe { ibv_free_device_list(Handle::new(ibv_get_device_list(&raw mut count))?.get()) };
    Ok(count as usize)
}

/// An open device, which librdmacm shares among the whole process.
pub(super) struct Context(Handle<ibv_context>);

impl Context {
    /// # Safety
    /// `context` must be that of a live rdma_cm id.
    pub(super) unsafe fn pin(context: *mut ibv_context) -> io::Result<Self> {
        // librdmacm closes a removed device once nothing of its own refers to it. A list that is
        // never freed refers to it for good.
        // SAFETY: it accepts a null count.
        Handle::new(unsafe { rdma_get_devices(ptr::null_mut()) })?;
        Handle::new(context).map(Self)
    }

    pub(super) fn get(&self) -> *mut ibv_context {
        self.0.get()
    }

    pub(super) fn name(&self) -> String {
        // SAFETY: an open context has a device, whose name ends in a NUL.
        unsafe { CStr::from_ptr((*(*self.get()).device).name.as_ptr()) }.to_string_lossy().into()
    }

    pub(super) fn limits(&self) -> io::Result<ibv_device_attr> {
        // SAFETY: zeros are a valid value of the plain C struct that the call fills in.
        unsafe {
            let mut limits = mem::zeroed();
            check(ibv_query_device(self.get(), &raw mut limits)).map(|()| limits)
        }
    }

    pub(super) fn max_message_bytes(&self, port: u8) -> io::Result<usize> {
        // SAFETY: as in `limits`. The exported call fills in a prefix of the struct.
        unsafe {
            let mut port_attr: ibv_port_attr = mem::zeroed();
            check(ibv_query_port(self.get(), port, (&raw mut port_attr).cast()))?;
            Ok(port_attr.max_msg_sz as usize)
        }
    }
}

/// A protection domain.
pub(super) struct Domain(Handle<ibv_pd>);

impl Domain {
    pub(super) fn new(context: &Context) -> io::Result<Arc<Self>> {
        // SAFETY: contexts are never closed.
        Handle::new(unsafe { ibv_alloc_pd(context.get()) }).map(|pd| Arc::new(Self(pd)))
    }

    pub(super) fn get(&self) -> *mut ibv_pd {
        self.0.get()
    }
}

impl Drop for Domain {
    fn drop(&mut self) {
        // SAFETY: all that was made in the domain held it, and is gone.
        unsafe { ibv_dealloc_pd(self.get()) };
    }
}

/// What adapters may do with a region, besides ours reading it.
#[derive(Clone, Copy)]
pub(super) enum Access {
    LocalWrite,
    RemoteRead,
    RemoteWrite,
}

/// Registered memory.
pub(super) struct Region {
    mr: Handle<ibv_mr>,
    mapping: Mapping,
    _domain: Arc<Domain>,
}

impl Region {
    pub(super) fn new(
        domain: &Arc<Domain>,
        bytes: usize,
        access: Access,
    ) -> Result<Self, NetError> {
        let flags = match access {
            Access::LocalWrite => ibv_access_flags::IBV_ACCESS_LOCAL_WRITE,
            Access::RemoteRead => ibv_access_flags::IBV_ACCESS_REMOTE_READ,
            Access::RemoteWrite => {
                ibv_access_flags::IBV_ACCESS_LOCAL_WRITE | ibv_access_flags::IBV_ACCESS_REMOTE_WRITE
            }
        };
        let mapping = Mapping::new(bytes)?;
        let start = mapping.at(0).as_ptr().cast();
        // SAFETY: the mapping is `bytes` long, and outlives the registration.
        let mr = Handle::new(unsafe { ibv_reg_mr(domain.get(), start, bytes, flags.0 as c_int) })
            .map_err(|cause| refusal("registering memory", bytes, &cause))?;
        Ok(Self { mr, mapping, _domain: domain.clone() })
    }
}

impl Block for Region {
    fn mapping(&self) -> &Mapping {
        &self.mapping
    }

    fn keys(&self) -> Keys {
        // SAFETY: the registration is live, and its keys never change.
        unsafe { Keys { local: (*self.mr.get()).lkey, remote: (*self.mr.get()).rkey } }
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: it is live. The mapping goes afterwards.
        unsafe { ibv_dereg_mr(self.mr.get()) };
    }
}

/// Registered bytes, as a work request names them.
#[derive(Clone, Copy)]
pub(super) struct Span {
    pub(super) address: u64,
    pub(super) bytes: u32,
    pub(super) key: u32,
}

impl Span {
    pub(super) fn sge(self) -> ibv_sge {
        ibv_sge { addr: self.address, length: self.bytes, lkey: self.key }
    }
}

pub(super) struct Completion {
    pub(super) id: u64,
    pub(super) queue_pair: u32,
    status: ibv_wc_status::Type,
    /// Of a receive.
    pub(super) bytes: usize,
    pub(super) immediate: Option<[u8; 4]>,
}

impl Completion {
    /// With a failure, only `id` and `queue_pair` mean anything.
    pub(super) fn failure(&self) -> Option<String> {
        (self.status != ibv_wc_status::IBV_WC_SUCCESS).then(|| {
            // SAFETY: it returns a static string for any value.
            unsafe { CStr::from_ptr(ibv_wc_status_str(self.status)) }.to_string_lossy().into()
        })
    }
}

struct CompletionChannel(Handle<ibv_comp_channel>);

impl Drop for CompletionChannel {
    fn drop(&mut self) {
        // SAFETY: its one queue is gone.
        unsafe { ibv_destroy_comp_channel(self.0.get()) };
    }
}

pub(super) struct CompletionQueue {
    cq: Handle<ibv_cq>,
    channel: CompletionChannel,
}

impl CompletionQueue {
    /// Completions taken in one call.
    pub(super) const BATCH: usize = 32;

    /// `index` spreads the queues of a device over its interrupts.
    pub(super) fn new(context: &Context, entries: usize, index: usize) -> io::Result<Self> {
        // SAFETY: contexts are never closed, and the channel outlives the queue.
        unsafe {
            let channel = CompletionChannel(Handle::new(ibv_create_comp_channel(context.get()))?);
            let vector = index as c_int % (*context.get()).num_comp_vectors.max(1);
            let (entries, events) = (entries as c_int, channel.0.get());
            let cq = ibv_create_cq(context.get(), entries, ptr::null_mut(), events, vector);
            Ok(Self { cq: Handle::new(cq)?, channel })
        }
    }

    pub(super) fn get(&self) -> *mut ibv_cq {
        self.cq.get()
    }

    /// Becomes readable at the first completion after `arm`.
    pub(super) fn doorbell(&self) -> io::Result<OwnedFd> {
        // SAFETY: the channel is live, so its descriptor is open.
        unsafe { watchable((*self.channel.0.get()).fd) }
    }

    pub(super) fn arm(&self) -> io::Result<()> {
        // SAFETY: the queue is live.
        check(unsafe { ibv_req_notify_cq(self.get(), 0) })
    }

    /// Takes what made the doorbell readable. Destroying the queue would wait for this.
    pub(super) fn acknowledge(&self) {
        let (mut cq, mut context) = (ptr::null_mut(), ptr::null_mut());
        // SAFETY: the channel is live and non-blocking, and each event is acknowledged once.
        unsafe {
            while ibv_get_cq_event(self.channel.0.get(), &raw mut cq, &raw mut context) == 0 {
                ibv_ack_cq_events(cq, 1);
            }
        }
    }

    /// Returns how many completions it handled.
    pub(super) fn poll(&self, mut handle: impl FnMut(Completion)) -> io::Result<usize> {
        // SAFETY: zeros are a valid value of a plain C struct.
        let mut batch: [ibv_wc; Self::BATCH] = unsafe { mem::zeroed() };
        // SAFETY: the queue is live, and the array is as long as stated.
        let count = unsafe { ibv_poll_cq(self.get(), Self::BATCH as c_int, batch.as_mut_ptr()) };
        let count = usize::try_from(count).map_err(|_| io::Error::other("ibv_poll_cq failed"))?;
        for wc in &batch[..count] {
            // SAFETY: both members of the union are plain 32-bit numbers.
            let immediate = unsafe { wc.imm_data_invalidated_rkey_union.imm_data }.to_ne_bytes();
            handle(Completion {
                id: wc.wr_id,
                queue_pair: wc.qp_num,
                status: wc.status,
                bytes: wc.byte_len as usize,
                immediate: (wc.wc_flags & ibv_wc_flags::IBV_WC_WITH_IMM.0 != 0)
                    .then_some(immediate),
            });
        }
        Ok(count)
    }
}

impl Drop for CompletionQueue {
    fn drop(&mut self) {
        // SAFETY: each queue pair that used it held its owner, and is gone.
        unsafe { ibv_destroy_cq(self.get()) };
    }
}

/// A shared receive queue.
pub(super) struct ReceiveQueue {
    srq: Handle<ibv_srq>,
    _domain: Arc<Domain>,
}

impl ReceiveQueue {
    pub(super) fn new(domain: &Arc<Domain>, entries: usize) -> io::Result<Self> {
        let attr = ibv_srq_attr { max_wr: entries as u32, max_sge: 1, srq_limit: 0 };
        let mut init = ibv_srq_init_attr { srq_context: ptr::null_mut(), attr };
        // SAFETY: the domain is live, and outlives the queue.
        let srq = Handle::new(unsafe { ibv_create_srq(domain.get(), &raw mut init) })?;
        Ok(Self { srq, _domain: domain.clone() })
    }

    pub(super) fn get(&self) -> *mut ibv_srq {
        self.srq.get()
    }

    /// # Safety
    /// The span belongs to the adapter until its completion, or until this queue is dropped.
    pub(super) unsafe fn post(&self, id: u64, span: Span) -> io::Result<()> {
        let (mut sge, mut bad) = (span.sge(), ptr::null_mut());
        let mut wr =
            ibv_recv_wr { wr_id: id, next: ptr::null_mut(), sg_list: &raw mut sge, num_sge: 1 };
        // SAFETY: the queue is live, and the request is copied before the call returns.
        check(unsafe { ibv_post_srq_recv(self.get(), &raw mut wr, &raw mut bad) })
    }
}

impl Drop for ReceiveQueue {
    fn drop(&mut self) {
        // SAFETY: each queue pair that used it held its owner, and is gone.
        unsafe { ibv_destroy_srq(self.get()) };
    }
}
