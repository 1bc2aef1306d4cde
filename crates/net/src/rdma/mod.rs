//! Stands in for the RDMA module in a build without the RDMA libraries.

use std::net::{IpAddr, SocketAddr};

use crate::NetError;
use crate::link::{Acceptor, Stream};

pub(crate) enum Rdma {}

impl Rdma {
    pub(crate) fn new(_memory_bytes: Option<u64>) -> Result<Self, NetError> {
        Err(NetError::RdmaNotBuilt)
    }

    pub(crate) async fn dial(&self, _: SocketAddr, _: Option<IpAddr>) -> Result<Stream, NetError> {
        match *self {}
    }

    pub(crate) async fn listen(&self, _: SocketAddr) -> Result<Box<dyn Acceptor>, NetError> {
        match *self {}
    }
}
