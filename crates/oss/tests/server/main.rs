//! The object server over real connections and directories, beside a real MDS.

mod disks;
mod fencing;
mod objects;
mod rig;
mod starting;
