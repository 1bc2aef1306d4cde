//! The object storage server. Internal to Plait.
