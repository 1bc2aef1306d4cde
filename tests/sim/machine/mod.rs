//! The fakes: processes, the network and disks.

mod cache;
mod drive;
mod process;
mod store;
mod volume;
mod wires;

pub(crate) use cache::Cache;
pub(crate) use drive::{Access, DiskWork, Drive, Ending, Tripwire};
pub(crate) use process::{Process, running};
pub(crate) use store::StoreMedium;
pub(crate) use volume::VolumeMedium;
pub(crate) use wires::{Cut, Host, Tamper, Trap, Wires};
