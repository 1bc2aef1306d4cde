//! How much memory to register, and for what.

use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::NetError;

/// Receive buffers for 7,000 clients, and pools that hold 3 ms of an HDR link each. It is a
/// ceiling: memory is registered as the load first needs it.
const DEFAULT_BYTES: u64 = 512 << 20;
/// One block for each pool, and buffers for a dozen connections.
const MIN_BYTES: u64 = 6 << 20;

/// A process has separate protection domains for the two, so that no key that it gives out as a
/// dialler opens anything to those who dial it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Side {
    Dialler,
    Server,
}

/// One side's part of a device's memory. Both sides, and the three pools in use, make the whole.
pub(super) struct Shares {
    pub(super) receive_bytes: usize,
    pub(super) send_bytes: usize,
    pub(super) pool_bytes: usize,
}

impl Shares {
    pub(super) fn of(device_bytes: usize, side: Side) -> Self {
        let (receive_bytes, send_bytes) = match side {
            Side::Dialler => (device_bytes / 16, device_bytes / 16),
            Side::Server => (device_bytes / 4, device_bytes / 8),
        };
        Self { receive_bytes, send_bytes, pool_bytes: device_bytes / 6 }
    }
}

/// `None` if this process may lock all it likes.
pub(super) fn memlock_limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|has| has.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

/// The error for an allocation of `bytes` that the driver refused.
pub(super) fn refusal(action: &'static str, bytes: usize, cause: &std::io::Error) -> NetError {
    match (cause.raw_os_error(), getrlimit(Resource::Memlock).current) {
        (Some(libc::ENOMEM | libc::EPERM | libc::EAGAIN), Some(limit_bytes)) => {
            let needed_bytes = with_queues(MIN_BYTES).max(limit_bytes.saturating_add(bytes as u64));
            NetError::Memlock { needed_bytes, limit_bytes }
        }
        _ => NetError::System { action, cause: cause.to_string() },
    }
}

/// The adapter's own queues are locked too: a quarter of the limit is left for them.
fn with_queues(bytes: u64) -> u64 {
    bytes.saturating_add(bytes / 3)
}

pub(super) fn per_device(
    chosen: Option<u64>,
    limit: Option<u64>,
    devices: usize,
) -> Result<usize, NetError> {
    let fitting = limit.map_or(u64::MAX, |limit| limit / 4 * 3 / devices as u64);
    let bytes = chosen.unwrap_or(fitting.clamp(MIN_BYTES, DEFAULT_BYTES));
    match limit {
        _ if bytes < MIN_BYTES => {
            Err(NetError::RdmaMemory { needed_bytes: MIN_BYTES, given_bytes: bytes })
        }
        Some(limit_bytes) if limit_bytes < with_queues(bytes) => {
            Err(NetError::Memlock { needed_bytes: with_queues(bytes), limit_bytes })
        }
        _ => Ok(usize::try_from(bytes).unwrap_or(usize::MAX)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn the_default_adapts_to_the_limit() {
        assert_eq!(per_device(None, None, 2), Ok(512 << 20));
        assert_eq!(per_device(None, Some(64 * MIB), 2), Ok(24 << 20));
        assert_eq!(per_device(None, Some(8 * MIB), 4), Ok(6 << 20));
        let refusal = NetError::Memlock { needed_bytes: 8 * MIB, limit_bytes: 65536 };
        assert_eq!(per_device(None, Some(65536), 1), Err(refusal));
    }

    #[test]
    fn a_chosen_size_is_taken_or_refused() {
        assert_eq!(per_device(Some(1024 * MIB), None, 2), Ok(1 << 30));
        assert!(matches!(per_device(Some(MIB), None, 1), Err(NetError::RdmaMemory { .. })));
        let over = per_device(Some(64 * MIB), Some(64 * MIB), 1);
        assert!(matches!(over, Err(NetError::Memlock { .. })));
    }
}
