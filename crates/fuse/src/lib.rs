//! Kernel requests to client calls. Internal to Plait.
