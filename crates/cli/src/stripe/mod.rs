//! `plait setstripe` and `plait getstripe`, with the flags that Lustre's users know.

pub(crate) mod flags;
pub(crate) mod get;
pub(crate) mod inherit;
pub(crate) mod set;

const NO_LAYOUT: &str = "only files and directories have a layout";
