//! RPC over RDMA verbs and TCP. Internal to Plait.
