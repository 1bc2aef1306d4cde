//! What an operator chooses about the network.

use std::fmt;
use std::net::IpAddr;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

pub const DEFAULT_MDS_PORT: u16 = 7940;
pub const DEFAULT_OSS_PORT: u16 = 7941;

#[derive(Clone, Debug, Default)]
pub struct NetConfig {
    pub transport: Transport,
    /// Local addresses to dial from, one per rail. A peer is dialled from the one on its subnet;
    /// without one, the route decides.
    pub source_addresses: Vec<IpAddr>,
    /// The most memory to register with each device. The default adapts to the memlock limit.
    pub rdma_memory_bytes: Option<u64>,
}

/// Which wires a process may use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// RDMA where it works, else TCP.
    #[default]
    Auto,
    Tcp,
    Rdma,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not a transport; choose auto, tcp or rdma")]
pub struct ParseTransportError(String);

impl FromStr for Transport {
    type Err = ParseTransportError;

    fn from_str(text: &str) -> Result<Self, ParseTransportError> {
        match text.to_ascii_lowercase().as_str() {
            "auto" => Ok(Self::Auto),
            "tcp" => Ok(Self::Tcp),
            "rdma" => Ok(Self::Rdma),
            _ => Err(ParseTransportError(text.to_owned())),
        }
    }
}

impl fmt::Display for Transport {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Auto => "auto",
            Self::Tcp => "tcp",
            Self::Rdma => "rdma",
        })
    }
}
