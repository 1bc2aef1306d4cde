//! Killed servers, standbys, frozen clients and bad networks, with real processes.
