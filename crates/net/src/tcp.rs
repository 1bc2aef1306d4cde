//! The link over TCP.

use std::io::{self, IoSlice};
use std::net::{IpAddr, Shutdown, SocketAddr};
use std::task::{Context, Poll, ready};

use socket2::SockRef;
use tokio::io::Interest;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::net::{TcpListener, TcpSocket, TcpStream};

use crate::limits::LISTEN_BACKLOG;
use crate::link::{Acceptor, Incoming, Link, Sockets, Stream};
use crate::{Buffer, NetError, Wire};

pub(crate) struct Tcp;

impl Sockets for Tcp {
    fn dial(&self, peer: SocketAddr, source: Option<IpAddr>) -> Incoming {
        Box::pin(dial(peer, source))
    }

    fn listen(&self, address: SocketAddr) -> Result<Box<dyn Acceptor>, NetError> {
        listen(address)
    }
}

async fn dial(peer: SocketAddr, source: Option<IpAddr>) -> Result<Stream, NetError> {
    let connect = async {
        let socket = socket_for(peer)?;
        if let Some(source) = source {
            socket.bind(SocketAddr::new(source, 0))?;
        }
        let stream = stream(socket.connect(peer).await?, peer)?;
        // Redialling a free local port ends, sooner or later, in a socket that is connected to
        // itself and keeps the server from its port.
        if stream.local == peer {
            return Err(io::ErrorKind::ConnectionRefused.into());
        }
        Ok(stream)
    };
    connect.await.map_err(|cause: io::Error| NetError::Unreachable {
        peer,
        wire: Wire::Tcp,
        cause: cause.to_string(),
    })
}

fn listen(address: SocketAddr) -> Result<Box<dyn Acceptor>, NetError> {
    let bind = || -> io::Result<Box<dyn Acceptor>> {
        let socket = socket_for(address)?;
        socket.bind(address)?;
        let listener = socket.listen(LISTEN_BACKLOG.into())?;
        Ok(Box::new(TcpAcceptor { address: listener.local_addr()?, listener }))
    };
    bind().map_err(|cause| NetError::listen(address, Wire::Tcp, &cause))
}

fn socket_for(address: SocketAddr) -> io::Result<TcpSocket> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    // On diallers too: one that happens to get a stopped server's port must not keep it out.
    socket.set_reuseaddr(true)?;
    Ok(socket)
}

fn stream(socket: TcpStream, peer: SocketAddr) -> io::Result<Stream> {
    socket.set_nodelay(true)?;
    let local = socket.local_addr()?;
    let (reader, writer) = socket.into_split();
    Ok(Stream { reader: Box::new(reader), link: Box::new(writer), wire: Wire::Tcp, local, peer })
}

struct TcpAcceptor {
    listener: TcpListener,
    address: SocketAddr,
}

impl Acceptor for TcpAcceptor {
    fn address(&self) -> SocketAddr {
        self.address
    }

    fn poll_accept(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<Incoming>> {
        let (socket, peer) = ready!(self.listener.poll_accept(cx))?;
        let stream = stream(socket, peer).map_err(|cause| NetError::lost(peer, &cause));
        Poll::Ready(Ok(Box::pin(std::future::ready(stream))))
    }
}

impl Drop for TcpAcceptor {
    /// Closing alone would leave the port taken while a child, just forked, shares the socket.
    fn drop(&mut self) {
        let _ = SockRef::from(&self.listener).shutdown(Shutdown::Both);
    }
}

impl Link for OwnedWriteHalf {
    fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let socket: &TcpStream = self.as_ref();
        socket.try_io(Interest::WRITABLE, || {
            SockRef::from(socket).send_vectored_with_flags(parts, libc::MSG_NOSIGNAL)
        })
    }

    fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        self.as_ref().poll_write_ready(cx).map(drop)
    }

    fn close(&self, _lent: Vec<Buffer>) {
        // It fails only if the peer has reset the connection already.
        let _ = SockRef::from(self.as_ref()).shutdown(Shutdown::Both);
    }
}
