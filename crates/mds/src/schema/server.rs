//! Sessions, targets, totals, settings and lists, as they are stored.

use std::time::Duration;

use plait_proto::{cluster, jobs, mds, quota, storage};

use super::inodes::Timestamp;
use super::{Stored, stored_enum, stored_inner, stored_struct};
use crate::records::{self, Count, Member, Mover};
use crate::settings;

stored_inner!(Count: u64, Mover: u64, Member: Seat);

/// An entry on a list is all key.
macro_rules! stored_as_nothing {
    ($($live:ident),*) => {$(
        impl Stored<records::$live> for () {
            fn of(_: &records::$live) -> Self {}

            fn live(self) -> Option<records::$live> {
                Some(records::$live)
            }
        }
    )*};
}

stored_as_nothing!(Orphan, Unsettled, Suspect);

stored_struct!(Misdated for records::Misdated { dated: Timestamp, found: Timestamp });
stored_struct!(Seat for mds::Seat { host: String, mount_point: String, scope: String });
stored_struct!(Outcome for records::Outcome { sequence: u64, number: u64, inos: Vec<u64> });

stored_struct!(Target for records::Target {
    uuid: [u8; 16],
    host: String,
    addresses: Vec<String>,
    space: Space,
    tenure: u64,
});
stored_struct!(Space for cluster::Space {
    total_bytes: u64,
    used_bytes: u64,
    available_bytes: u64,
    total_inodes: u64,
    free_inodes: u64,
});

stored_struct!(Usage for quota::Usage { bytes: u64, files: u64 });

stored_enum!(Setting for settings::Setting {
    Limits(account: Account, limits: Limits),
    Pool(pool: Pool),
    Duty(target: u32, duty: Duty),
    Cap(job: String, cap: Cap),
});
stored_struct!(Account for quota::Account { class: Class, id: u32 });
stored_enum!(Class for quota::Class { User, Group, Project });
stored_struct!(Limits for quota::Limits { bytes: Limit, files: Limit });
stored_struct!(Limit for quota::Limit {
    soft: u64,
    hard: u64,
    grace: Option<Duration>,
    over_since: Option<Timestamp>,
});
stored_struct!(Pool for storage::Pool { name: String, targets: Vec<u32> });
stored_enum!(Duty for storage::Duty { Active, Draining, Removed });
stored_struct!(Cap for jobs::Cap { bytes: u64, operations: u64 });
