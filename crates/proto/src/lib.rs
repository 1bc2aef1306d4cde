//! What Plait's processes say to each other: ids, messages, errors and stripe arithmetic.
//!
//! Nothing here does I/O. The crate is internal to Plait and has no stable API; its *encoding* is
//! stable within one version of the protocol: enums grow only at their end, and a changed message
//! gets a new opcode.

pub mod acl;
pub mod admin;
pub mod cache;
pub mod callback;
pub mod change;
pub mod clock;
pub mod cluster;
pub mod codec;
pub mod control;
pub mod glob;
pub mod id_map;
pub mod jobs;
pub mod lock;
pub mod mds;
pub mod oss;
pub mod quota;
pub mod rights;
pub mod search;
pub mod size;
pub mod storage;
pub mod walk;

mod attr;
mod call;
mod error;
mod ids;
mod layout;
mod lease;
mod name;
mod plan;
mod time;

pub use attr::*;
pub use call::*;
pub use error::*;
pub use ids::*;
pub use layout::*;
pub use lease::*;
pub use name::*;
pub use plan::*;
pub use time::*;
