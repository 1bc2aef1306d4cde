//! Clusters with each daemon in a network namespace of its own.
//!
//! These tests mostly wait for timeouts, so `tests/run` gives them more threads than there are cores.

mod clients;
mod failover;
mod network;
mod partitions;
mod resends;
mod site;
mod standby;
