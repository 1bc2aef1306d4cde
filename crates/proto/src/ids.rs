//! One type for each kind of id, so that one cannot stand in for another.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

macro_rules! number_id {
    ($(#[$doc:meta])* $name:ident($number:ty)) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
        #[derive(Serialize, Deserialize)]
        pub struct $name(pub $number);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

number_id!(
    /// An inode, never reused. The top 16 bits stay zero, for more metadata servers.
    Ino(u64)
);
number_id!(
    /// One mount, or one run of the MDS, from its start to its end or eviction. Never reused.
    SessionId(u64)
);
number_id!(
    /// A storage target's index, counted from 0.
    TargetId(u32)
);
number_id!(
    /// Tells a file's objects from those that it had before it was emptied. Never reused.
    Generation(u64)
);
number_id!(
    /// Rises whenever a session ends, so an object server can tell that it is behind.
    Epoch(u64)
);
number_id!(
    /// A moment in the history of the MDS. Rises across restarts.
    Stamp(u64)
);
number_id!(
    /// A name's place in its directory.
    Cookie(u64)
);

impl Ino {
    pub const ROOT: Self = Self(1);
    pub const MAX: Self = Self((1 << 48) - 1);
}

/// Text that is not 32 hexadecimal digits.
#[derive(Debug, thiserror::Error)]
#[error("an id is 32 hexadecimal digits")]
pub struct ParseIdError;

macro_rules! random_id {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub struct $name(pub [u8; 16]);

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                write!(f, "{:032x}", u128::from_be_bytes(self.0))
            }
        }

        impl FromStr for $name {
            type Err = ParseIdError;

            fn from_str(text: &str) -> Result<Self, ParseIdError> {
                if text.len() != 32 || !text.bytes().all(|byte| byte.is_ascii_hexdigit()) {
                    return Err(ParseIdError);
                }
                let number = u128::from_str_radix(text, 16).map_err(|_| ParseIdError)?;
                Ok(Self(number.to_be_bytes()))
            }
        }
    };
}

random_id!(
    /// A filesystem, chosen when its MDS is formatted.
    FsId
);
random_id!(
    /// A target's storage, chosen when it is formatted.
    TargetUuid
);

/// One stripe of one component of a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct ObjectId {
    pub ino: Ino,
    pub generation: Generation,
    pub stripe: StripeId,
}

/// A stripe's place in its layout.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct StripeId {
    pub component: u8,
    pub index: u16,
}

/// Makes a resent request take effect once. A session has one request in flight on each slot,
/// and gives each new request a higher `sequence`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tag {
    pub slot: u16,
    pub sequence: u64,
}

impl Tag {
    /// Slots that a session may use at one target, which bounds what the server remembers.
    pub const SLOTS: u16 = 512;
    /// The same at the MDS, where every thread of a large node may wait for some recall at once.
    pub const MDS_SLOTS: u16 = 12_800;
}
