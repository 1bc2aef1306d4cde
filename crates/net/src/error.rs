//! Why a connection could not be made, or ended.

use std::net::{IpAddr, SocketAddr};

use plait_proto::{FsError, FsId};

use crate::Wire;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NetError {
    #[error("no address is given; name one as HOST or HOST:PORT")]
    NoAddress,
    #[error("cannot resolve {address:?}: {cause}; write HOST or HOST:PORT, and check the name")]
    Resolve { address: String, cause: String },
    #[error("cannot dial from {address}: {cause}; correct the source addresses")]
    SourceAddress { address: IpAddr, cause: String },
    #[error(
        "cannot reach {peer} over {wire}: {cause}; check that the server is running, and its \
         address and transport"
    )]
    Unreachable { peer: SocketAddr, wire: Wire, cause: String },
    #[error(
        "cannot listen on {address} over {wire}: the port is in use; stop the process that has \
         it, or choose another port"
    )]
    PortInUse { address: SocketAddr, wire: Wire },
    #[error(
        "cannot listen on {address} over {wire}: {cause}; choose an address of this machine that \
         can use this transport"
    )]
    Listen { address: SocketAddr, wire: Wire, cause: String },
    #[error("a server needs the admin key, and this is a client key; give it the admin key")]
    NotAdminKey,

    #[error("{peer} does not speak Plait's protocol; check the address and the port")]
    NotPlait { peer: SocketAddr },
    #[error(
        "{peer} speaks protocol {theirs}, and this program protocol {ours}; upgrade {}: unmount \
         everywhere, stop the servers, install one release on all nodes, and start them again",
        if theirs < ours { "that node" } else { "this node" }
    )]
    Version { peer: SocketAddr, ours: u16, theirs: u16 },
    #[error(
        "{peer} belongs to another filesystem, {theirs}, not to {ours}; check the address and \
         the config"
    )]
    OtherFilesystem { peer: SocketAddr, ours: FsId, theirs: FsId },
    #[error("wrong key: {peer} holds a different one; copy this filesystem's key from its MDS")]
    WrongKey { peer: SocketAddr },
    #[error("{peer} could not prove that it holds the key; check the address, and who answers it")]
    Impostor { peer: SocketAddr },
    #[error("{peer} has too many connections; try again later")]
    Full { peer: SocketAddr },

    #[error("this program was built without RDMA; use the tcp transport, or the default build")]
    RdmaNotBuilt,
    #[error(
        "no RDMA device is usable: {cause}; load the adapter's driver and rdma_ucm, check \
         `ibv_devinfo`, or use the tcp transport"
    )]
    NoRdmaDevice { cause: String },
    #[error(
        "RDMA needs to lock {} KiB of memory, and the memlock limit is {} KiB; raise it with \
         `ulimit -l unlimited`, in /etc/security/limits.conf, or with LimitMEMLOCK=infinity in \
         the systemd unit",
        needed_bytes >> 10, limit_bytes >> 10
    )]
    Memlock { needed_bytes: u64, limit_bytes: u64 },
    #[error(
        "{given_bytes} bytes of RDMA memory are too few; allow at least {} MiB",
        needed_bytes >> 20
    )]
    RdmaMemory { needed_bytes: u64, given_bytes: u64 },
    #[error("the RDMA device has no receive buffers for another connection; allow it more memory")]
    RdmaFull,
    #[error("{action} failed: {cause}; see the kernel's log")]
    System { action: &'static str, cause: String },

    #[error("the connection to {peer} was lost: {cause}")]
    Lost { peer: SocketAddr, cause: String },
    #[error("{peer} has stopped responding; check that machine and the network")]
    Silent { peer: SocketAddr },
    #[error("{peer} broke the protocol: {cause}")]
    Protocol { peer: SocketAddr, cause: &'static str },
    #[error("the connection to {peer} was closed at this end")]
    Closed { peer: SocketAddr },
}

impl NetError {
    /// Whether trying again is of no use until someone changes the set-up.
    pub fn is_permanent(&self) -> bool {
        matches!(
            self,
            Self::NoAddress
                | Self::NotAdminKey
                | Self::Version { .. }
                | Self::OtherFilesystem { .. }
                | Self::WrongKey { .. }
                | Self::Impostor { .. }
                | Self::RdmaNotBuilt
        )
    }

    pub(crate) fn lost(peer: SocketAddr, cause: &std::io::Error) -> Self {
        let cause = match cause.kind() {
            std::io::ErrorKind::UnexpectedEof => "the other end closed it".to_owned(),
            _ => cause.to_string(),
        };
        Self::Lost { peer, cause }
    }

    pub(crate) fn listen(address: SocketAddr, wire: Wire, cause: &std::io::Error) -> Self {
        match cause.kind() {
            std::io::ErrorKind::AddrInUse => Self::PortInUse { address, wire },
            _ => Self::Listen { address, wire, cause: cause.to_string() },
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum CallError {
    /// The call failed, and the connection is sound.
    #[error(transparent)]
    Remote(#[from] FsError),
    /// The outcome is unknown, and the connection is closed.
    #[error(transparent)]
    Link(#[from] NetError),
}
