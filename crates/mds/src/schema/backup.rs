//! The items of a backup, as they are stored.

use serde_bytes::ByteBuf;

use super::inodes::{Attr, Kind, Timestamp};
use super::server::{Setting, Space};
use super::{Stored, stored_enum, stored_struct};
use crate::backup;

stored_enum!(Item for backup::Item {
    Head(head: Head),
    Target {
        id: u32,
        uuid: [u8; 16],
        host: String,
        addresses: Vec<String>,
        space: Space,
        tenure: u64,
    },
    Inode { attr: Attr, condition: Condition, suspect: bool },
    Name { dir: u64, name: ByteBuf, ino: u64, kind: Kind },
    Data { ino: u64, bytes: ByteBuf },
    Xattr { ino: u64, name: ByteBuf, value: ByteBuf },
    End,
    Setting(setting: Setting),
    Lost { ino: u64, part: Part },
});
stored_enum!(Part for plait_proto::admin::Part { Inode, Names, Data, Xattrs });
stored_struct!(Head for backup::Head {
    fs: [u8; 16],
    taken: Timestamp,
    next_ino: u64,
    next_session: u64,
    next_stamp: u64,
});
stored_enum!(Condition for backup::Condition { Settled, Measured, Writing, Shrinking });
