//! Owners of librdmacm objects. rdma_cm finds the path, and with it the LID or GID and the MTU.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_int};
use std::future::poll_fn;
use std::net::{IpAddr, Ipv4Addr, SocketAddr, SocketAddrV6};
use std::os::fd::RawFd;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::{io, mem, ptr, slice};

use rdma_sys::rdma_cm_event_type::*;
use rdma_sys::*;
use socket2::SockAddr;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;

use super::verbs::{Handle, check};
use crate::limits::LISTEN_BACKLOG;

/// The private data of a connection request. It names the rules for SENDs and credits, so that a
/// stranger is turned away before it can take a receive buffer.
const GREETING: &[u8; 8] = b"PLAITRD1";

/// 4.096 µs << 17, or half a second: with [`RETRIES`], a dead path fails in about four seconds.
/// InfiniBand's default depends on the subnet manager, and can be minutes.
const ACK_TIMEOUT: u8 = 17;
/// One short of the most that the field holds, which Soft-RoCE takes to mean no limit.
const RETRIES: u8 = 6;
/// No limit: a missing receive buffer is no reason to give up on a live peer.
const RNR_RETRIES: u8 = 7;

/// Short and repeated: a first lookup can last its whole timeout though the neighbour answers at
/// once. Together they stay short of the deadline for connecting, so the error names the step.
const ADDRESS_TIMEOUT_MS: c_int = 200;
const ADDRESS_TRIES: u32 = 12;
const ROUTE_TIMEOUT_MS: c_int = 2000;

// From <rdma/rdma_cma.h>; rdma-sys leaves them out.
const RDMA_OPTION_ID: c_int = 0;
const RDMA_OPTION_ID_ACK_TIMEOUT: c_int = 3;
/// The status of a rejection when nobody listens on the port.
const REJECT_INVALID_SERVICE_ID: c_int = 8;

pub(super) enum Event {
    /// An address or a route is resolved.
    Progress,
    /// Resolving an address has timed out.
    NoNeighbour,
    Request {
        id: Id,
        offer: Offer,
    },
    Established,
    Ended(String),
}

/// What a dialler proposes.
#[derive(Clone, Copy)]
pub(super) struct Offer {
    pub(super) is_plait: bool,
    /// The RDMA READs that it can serve at once.
    pub(super) reads: u8,
}

struct RawChannel(Handle<rdma_event_channel>);

impl Drop for RawChannel {
    fn drop(&mut self) {
        // SAFETY: each id on the channel held it, and is gone.
        unsafe { rdma_destroy_event_channel(self.0.get()) };
    }
}

pub(super) struct Channel {
    /// Declared first, so it leaves the reactor before the descriptor is closed.
    ready: AsyncFd<RawFd>,
    raw: RawChannel,
}

impl Channel {
    pub(super) fn new() -> io::Result<Arc<Self>> {
        // SAFETY: the descriptor is open while `raw` lives, which is longer than `ready` does.
        unsafe {
            let raw = RawChannel(Handle::new(rdma_create_event_channel())?);
            let fd = (*raw.0.get()).fd;
            rustix::io::ioctl_fionbio(std::os::fd::BorrowedFd::borrow_raw(fd), true)?;
            Ok(Arc::new(Self {
                ready: AsyncFd::register_with_interest(fd, Interest::READABLE)?,
                raw,
            }))
        }
    }

    pub(super) fn poll_event(self: &Arc<Self>, cx: &mut Context<'_>) -> Poll<io::Result<Event>> {
        loop {
            if let Ok(event) = ready!(self.ready.poll_read_ready(cx))?.try_io(|_| self.take_event())
            {
                return Poll::Ready(event);
            }
        }
    }

    pub(super) async fn event(self: &Arc<Self>) -> Event {
        let event = poll_fn(|cx| self.poll_event(cx)).await;
        event.unwrap_or_else(|cause| Event::Ended(cause.to_string()))
    }

    fn take_event(self: &Arc<Self>) -> io::Result<Event> {
        let mut raw = ptr::null_mut();
        // SAFETY: the event is read only until it is acknowledged, which happens on every path.
        // The id of a request is new, and ours to destroy.
        unsafe {
            check(rdma_get_cm_event(self.raw.0.get(), &raw mut raw))?;
            let event = match (*raw).event {
                RDMA_CM_EVENT_ADDR_RESOLVED | RDMA_CM_EVENT_ROUTE_RESOLVED => Ok(Event::Progress),
                RDMA_CM_EVENT_ADDR_ERROR if (*raw).status == -libc::ETIMEDOUT => {
                    Ok(Event::NoNeighbour)
                }
                RDMA_CM_EVENT_ESTABLISHED => Ok(Event::Established),
                RDMA_CM_EVENT_CONNECT_REQUEST => Handle::new((*raw).id).map(|id| {
                    let param = (*raw).param.conn;
                    let data: &[u8] = match param.private_data.is_null() {
                        true => &[],
                        false => slice::from_raw_parts(
                            param.private_data.cast(),
                            param.private_data_len.into(),
                        ),
                    };
                    // Private data arrives padded.
                    let is_plait = data.starts_with(GREETING);
                    let offer = Offer { is_plait, reads: param.initiator_depth };
                    Event::Request { id: Id { id, channel: self.clone() }, offer }
                }),
                other => Ok(Event::Ended(describe(other, (*raw).status))),
            };
            rdma_ack_cm_event(raw);
            event
        }
    }
}

fn describe(event: rdma_cm_event_type::Type, status: c_int) -> String {
    let what = match (event, status) {
        (RDMA_CM_EVENT_DISCONNECTED, _) => return "the other end closed it".to_owned(),
        (RDMA_CM_EVENT_REJECTED, REJECT_INVALID_SERVICE_ID) => {
            return "nothing listens for RDMA on that port".to_owned();
        }
        (RDMA_CM_EVENT_REJECTED, _) => "the server refused, and its log may say why".into(),
        (RDMA_CM_EVENT_ADDR_ERROR, _) => "no RDMA device reaches that address".into(),
        (RDMA_CM_EVENT_ROUTE_ERROR, _) => "no path is known; is a subnet manager running?".into(),
        // SAFETY: it returns a static string for any value.
        _ => unsafe { CStr::from_ptr(rdma_event_str(event)) }.to_string_lossy(),
    };
    match status {
        ..0 => format!("{what} ({})", io::Error::from_raw_os_error(-status)),
        _ => format!("{what} (status {status})"),
    }
}

/// What a socket is to TCP. Dropping that of a request rejects it.
pub(super) struct Id {
    id: Handle<rdma_cm_id>,
    channel: Arc<Channel>,
}

impl Id {
    fn new() -> io::Result<Self> {
        let (channel, mut id) = (Channel::new()?, ptr::null_mut());
        let (events, space) = (channel.raw.0.get(), rdma_port_space::RDMA_PS_TCP);
        // SAFETY: the channel is live, and outlives the id.
        check(unsafe { rdma_create_id(events, &raw mut id, ptr::null_mut(), space) })?;
        Ok(Self { id: Handle::new(id)?, channel })
    }

    pub(super) fn listen(address: SocketAddr) -> io::Result<Self> {
        let (id, address) = (Self::new()?, SockAddr::from(address));
        // SAFETY: the id is live, and the address is only read.
        unsafe {
            check(rdma_bind_addr(id.get(), address.as_ptr().cast_mut().cast()))?;
            check(rdma_listen(id.get(), LISTEN_BACKLOG.into()))?;
        }
        Ok(id)
    }

    /// An id that has a device and a path to `peer`.
    pub(super) async fn resolve(peer: SocketAddr, source: Option<IpAddr>) -> io::Result<Self> {
        let (peer, source) = (SockAddr::from(peer), source.map(|ip| SocketAddr::new(ip, 0).into()));
        let raw = |address: &SockAddr| address.as_ptr().cast_mut().cast();
        for _ in 0..ADDRESS_TRIES {
            let id = Self::new()?;
            // SAFETY: the id is live, and the addresses are only read.
            check(unsafe {
                let source = source.as_ref().map_or(ptr::null_mut(), raw);
                rdma_resolve_addr(id.get(), source, raw(&peer), ADDRESS_TIMEOUT_MS)
            })?;
            if id.progress().await? {
                // SAFETY: the id is live.
                check(unsafe { rdma_resolve_route(id.get(), ROUTE_TIMEOUT_MS) })?;
                id.progress().await?;
                return Ok(id);
            }
        }
        Err(io::Error::other("nothing answers at that address"))
    }

    /// `false` if the peer's link address is not known yet.
    async fn progress(&self) -> io::Result<bool> {
        match self.channel.event().await {
            Event::Progress => Ok(true),
            Event::NoNeighbour => Ok(false),
            Event::Ended(cause) => Err(io::Error::other(cause)),
            _ => Err(io::Error::other("rdma_cm reported an event out of turn")),
        }
    }

    /// Parts an accepted id from its listener, so that each connection reads its own events.
    pub(super) fn move_to_own_channel(&mut self) -> io::Result<()> {
        let channel = Channel::new()?;
        // SAFETY: both are live, and no event of the id awaits acknowledgement.
        check(unsafe { rdma_migrate_id(self.get(), channel.raw.0.get()) })?;
        self.channel = channel;
        Ok(())
    }

    /// Accepts if `is_server`, else connects. Only the server reads: `reads` at once at most.
    pub(super) fn establish(&self, is_server: bool, reads: u8) -> io::Result<()> {
        let mut timeout = ACK_TIMEOUT;
        // SAFETY: the id is live and has a queue pair; what the pointers name is only read.
        unsafe {
            let (level, name) = (RDMA_OPTION_ID, RDMA_OPTION_ID_ACK_TIMEOUT);
            // Kernels before 5.1 lack the option. Keepalives find a dead path there.
            rdma_set_option(self.get(), level, name, (&raw mut timeout).cast(), 1);
            let mut param = rdma_conn_param {
                private_data: GREETING.as_ptr().cast(),
                private_data_len: GREETING.len() as u8,
                responder_resources: if is_server { 0 } else { reads },
                initiator_depth: if is_server { reads } else { 0 },
                retry_count: RETRIES,
                rnr_retry_count: RNR_RETRIES,
                ..mem::zeroed()
            };
            check(match is_server {
                true => rdma_accept(self.get(), &raw mut param),
                false => rdma_connect(self.get(), &raw mut param),
            })
        }
    }

    /// Tells rdma_cm that data has overtaken the last message of the set-up, which may be lost.
    pub(super) fn notify_established(&self) {
        // SAFETY: the id is live. It fails harmlessly if that message has come meanwhile.
        unsafe { rdma_notify(self.get(), ibv_event_type::IBV_EVENT_COMM_EST) };
    }

    pub(super) fn get(&self) -> *mut rdma_cm_id {
        self.id.get()
    }

    pub(super) fn channel(&self) -> &Arc<Channel> {
        &self.channel
    }

    /// Null until the id has a device.
    pub(super) fn context(&self) -> *mut ibv_context {
        // SAFETY: the id is live.
        unsafe { (*self.get()).verbs }
    }

    pub(super) fn port(&self) -> u8 {
        // SAFETY: the id is live.
        unsafe { (*self.get()).port_num }
    }

    pub(super) fn local(&self) -> SocketAddr {
        // SAFETY: the id is live, and every member of the union is plain bytes.
        socket_address(unsafe { &(*self.get()).route.addr.src_addr_union.src_storage })
    }

    pub(super) fn peer(&self) -> SocketAddr {
        // SAFETY: as in `local`.
        socket_address(unsafe { &(*self.get()).route.addr.dst_addr_union.dst_storage })
    }
}

impl Drop for Id {
    fn drop(&mut self) {
        // SAFETY: its queue pair, which owns it, is destroyed, and its events are acknowledged.
        unsafe { rdma_destroy_id(self.get()) };
    }
}

fn socket_address(storage: &libc::sockaddr_storage) -> SocketAddr {
    if c_int::from(storage.ss_family) == libc::AF_INET6 {
        // SAFETY: the storage is large enough and aligned for any address, and all plain bytes.
        let v6 = unsafe { &*ptr::from_ref(storage).cast::<libc::sockaddr_in6>() };
        let (ip, port) = (v6.sin6_addr.s6_addr.into(), u16::from_be(v6.sin6_port));
        return SocketAddrV6::new(ip, port, 0, v6.sin6_scope_id).into();
    }
    // SAFETY: as above.
    let v4 = unsafe { &*ptr::from_ref(storage).cast::<libc::sockaddr_in>() };
    (Ipv4Addr::from(u32::from_be(v4.sin_addr.s_addr)), u16::from_be(v4.sin_port)).into()
}
