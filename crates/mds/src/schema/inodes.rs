//! Inodes, names, layouts and the data of small files, as they are stored.

use std::collections::BTreeMap;

use plait_proto as wire;
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;

use super::{Stored, stored_enum, stored_inner, stored_struct};
use crate::records::{self, Garbage, InlineData, Patch, Xattr};

stored_inner!(InlineData: ByteBuf, Patch: ByteBuf, Xattr: ByteBuf, Garbage: Layout);

stored_struct!(Inode for records::Inode {
    attr: Attr,
    phase: Phase,
    must_cut: bool,
    suspicion: Suspicion,
    awaits_name: bool,
});
stored_enum!(Phase for records::Phase { Settled, Measured, Writing });
stored_enum!(Suspicion for records::Suspicion { None, Untold, Told });

stored_struct!(Dirent for records::Dirent { name: ByteBuf, ino: u64, kind: Kind });
stored_enum!(Kind for wire::Kind {
    File, Directory, Symlink, Fifo, Socket, CharDevice, BlockDevice
});

/// A [`Dirent`] whose name is not copied.
#[derive(Deserialize)]
pub(crate) struct BorrowedDirent<'a> {
    pub name: &'a [u8],
    pub ino: u64,
    pub kind: Kind,
}

stored_struct!(Timestamp for wire::Timestamp { seconds: i64, nanos: u32 });
stored_struct!(Attr for wire::Attr {
    ino: u64,
    mode: u16,
    nlink: u32,
    uid: u32,
    gid: u32,
    project: u32,
    size: u64,
    atime: Timestamp,
    mtime: Timestamp,
    ctime: Timestamp,
    btime: Timestamp,
    read: Timestamp,
    acl: Option<Acl>,
    xattr_bytes: u32,
    has_capability: bool,
    lost: u64,
    body: Body,
});
stored_enum!(Body for wire::Body {
    File(file: FileBody),
    Directory(dir: DirBody),
    Symlink(target: ByteBuf),
    Special(special: Special),
});
stored_enum!(Special for wire::Special {
    Fifo, Socket, CharDevice(device: u32), BlockDevice(device: u32)
});

stored_struct!(DirBody for wire::DirBody {
    parent: u64,
    entries: u64,
    default_layout: Option<LayoutPlan>,
    default_acl: Option<Acl>,
});
stored_struct!(LayoutPlan for wire::LayoutPlan { components: Vec<ComponentPlan> });
stored_struct!(ComponentPlan for wire::ComponentPlan {
    end: u64,
    stripe_bytes: u64,
    spread: Spread,
    pool: Option<String>,
});
stored_enum!(Spread for wire::Spread {
    Count { count: Option<u16>, first: Option<u32> },
    Targets(targets: Vec<u32>),
});

stored_struct!(FileBody for wire::FileBody {
    layout: Layout,
    objects: Option<Objects>,
    data_version: u64,
    written: Timestamp,
} without buffered_bytes);
stored_struct!(Component for wire::Component {
    end: u64,
    stripe_bytes: u64,
    targets: Vec<u32>,
    pool: Option<String>,
});
stored_struct!(Objects for wire::Objects {
    generation: u64,
    components: u8,
    reserved: u64,
    sizes: Vec<(StripeId, ObjectSize)>,
});
stored_struct!(StripeId for wire::StripeId { component: u8, index: u16 });
stored_struct!(ObjectSize for wire::ObjectSize { durable_bytes: u64, blocks: u64 });

impl Stored<BTreeMap<wire::StripeId, wire::ObjectSize>> for Vec<(StripeId, ObjectSize)> {
    fn of(live: &BTreeMap<wire::StripeId, wire::ObjectSize>) -> Self {
        live.iter().map(|(stripe, size)| (Stored::of(stripe), Stored::of(size))).collect()
    }

    fn live(self) -> Option<BTreeMap<wire::StripeId, wire::ObjectSize>> {
        self.into_iter().map(|(stripe, size)| Some((stripe.live()?, size.live()?))).collect()
    }
}

#[derive(Serialize, Deserialize)]
pub(crate) struct Layout(Vec<Component>);

impl Stored<wire::Layout> for Layout {
    fn of(live: &wire::Layout) -> Self {
        Self(live.components().iter().map(Stored::of).collect())
    }

    fn live(self) -> Option<wire::Layout> {
        let components: Vec<wire::Component> = self.0.live()?;
        components.try_into().ok()
    }
}

/// The entries of the kernel's xattr, each a tag, rights and an id, without the version before them.
#[derive(Serialize, Deserialize)]
pub(crate) struct Acl(Vec<[u8; 8]>);

const ACL_XATTR_VERSION: [u8; 4] = 2u32.to_le_bytes();

impl Stored<wire::acl::Acl> for Acl {
    fn of(live: &wire::acl::Acl) -> Self {
        Self(live.to_xattr()[ACL_XATTR_VERSION.len()..].as_chunks().0.to_vec())
    }

    fn live(self) -> Option<wire::acl::Acl> {
        wire::acl::Acl::parse(&[&ACL_XATTR_VERSION, self.0.as_flattened()].concat()).ok()?
    }
}
