//! The metadata server. Internal to Plait.
