//! The filesystem as a library. Internal to Plait.
