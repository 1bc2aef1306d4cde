//! The seam between the RPC layer and a wire: an ordered, reliable stream of bytes each way, and
//! on RDMA a way to move payloads beside it.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::task::{Context, Poll};

use futures_util::future::BoxFuture;
use tokio::io::AsyncRead;
use tokio::sync::oneshot;

pub use crate::buffer::Pool;
use crate::frame::Remote;
use crate::{Buffer, NetError, Wire};

/// The sending half. One thread at a time writes, and it need not belong to the runtime.
/// Dropping it closes the link.
pub trait Link: Send + Sync + 'static {
    /// Takes as many bytes as it can at once. `WouldBlock` if that is none.
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize>;

    /// Ready when a write that would have blocked is worth another try.
    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()>;

    /// Ends both directions, and keeps `lent` until the peer can no longer touch it.
    fn close(&self, lent: Vec<Buffer>);

    fn mover(&self) -> Option<&dyn Mover> {
        None
    }
}

/// Moves payloads between a dialler's memory and a server's, at the server's command.
pub trait Mover: Sync {
    fn pools(&self) -> &Pools;

    /// Fills a staging buffer from the peer's memory, and hands it back unless the link fails.
    fn fetch(&self, from: Remote, into: Buffer) -> oneshot::Receiver<Buffer>;

    /// Copies a staging buffer to the peer's memory, ahead of all that is written afterwards.
    fn deliver(&self, from: Buffer, to: Remote);
}

/// The registered memory of one device.
pub struct Pools {
    /// A dialler's, which servers may read.
    pub readable: Arc<Pool>,
    /// A dialler's, which servers may write.
    pub writable: Arc<Pool>,
    /// A server's, to which no peer has access.
    pub staging: Arc<Pool>,
}

/// A link that is up, before the handshake.
pub struct Stream {
    pub reader: Box<dyn AsyncRead + Send + Unpin>,
    pub link: Box<dyn Link>,
    pub wire: Wire,
    pub local: SocketAddr,
    pub peer: SocketAddr,
}

impl Stream {
    pub async fn write_all(&mut self, mut bytes: &[u8]) -> io::Result<()> {
        let link = &self.link;
        while !bytes.is_empty() {
            match link.try_write(&[IoSlice::new(bytes)]) {
                Ok(written) => bytes = &bytes[written..],
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {
                    poll_fn(|cx| link.poll_writable(cx)).await;
                }
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}

/// A link that a peer has asked for, and that may take a while to come up.
pub type Incoming = BoxFuture<'static, Result<Stream, NetError>>;

/// A listening address on one wire.
pub trait Acceptor: Send + 'static {
    fn address(&self) -> SocketAddr;

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Incoming>>;
}

/// TCP, or the simulation's stand-in for it.
pub trait Sockets: Send + Sync + 'static {
    fn dial(&self, peer: SocketAddr, source: Option<IpAddr>) -> Incoming;

    fn listen(&self, address: SocketAddr) -> Result<Box<dyn Acceptor>, NetError>;
}
