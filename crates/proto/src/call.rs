//! What ties a request to its opcode and its reply.

use std::fmt::Debug;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// The most file data that travels beside one request or reply.
pub const MAX_PAYLOAD_BYTES: usize = 1 << 20;

/// Which of a filesystem's keys a process holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Role {
    /// May use files.
    Client,
    /// May also serve targets and administer.
    Admin,
}

/// A request. On the wire its answer is a `Result<Self::Reply, FsError>`.
pub trait Call: Serialize + DeserializeOwned + Send + Sync + 'static {
    /// Never reused for another meaning within one version of the protocol.
    const OP: u16;
    /// The least key that a caller needs. A server cannot decode the call without checking it.
    const KEY: Role;
    const NAME: &'static str;
    type Reply: Serialize + DeserializeOwned + Send + 'static;

    fn bulk(&self) -> Bulk {
        Bulk::None
    }
}

/// Whether RDMA may move a call's payload through registered buffers.
///
/// Only calls that wait for nothing but a disk may: one that waited for a lease while it held a
/// buffer could starve the very flush that frees the lease.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bulk {
    /// Any payload travels with the message.
    None,
    /// The request has a payload.
    Request,
    /// The reply has a payload of at most this many bytes.
    Reply(u32),
}

/// What a test needs of a request or a reply.
pub trait Message: Serialize + DeserializeOwned + PartialEq + Debug {}
impl<T: Serialize + DeserializeOwned + PartialEq + Debug> Message for T {}

pub trait CallVisitor {
    fn visit<C: Call<Reply: Message> + Message>(&mut self);
}

/// For the tests that must leave out no call.
pub fn each_call(visitor: &mut impl CallVisitor) {
    crate::mds::visit(visitor);
    crate::size::visit(visitor);
    crate::quota::visit(visitor);
    crate::walk::visit(visitor);
    crate::storage::visit(visitor);
    crate::jobs::visit(visitor);
    crate::callback::visit(visitor);
    crate::cluster::visit(visitor);
    crate::clock::visit(visitor);
    crate::oss::visit(visitor);
    crate::admin::visit(visitor);
}

/// Declares calls as `opcode, Key: Request => Reply;`. Add the module to [`each_call`].
macro_rules! calls {
    ($($op:literal, $key:ident: $call:ident => $reply:ty $(, bulk: $bulk:expr)?;)*) => {
        $(impl $crate::Call for $call {
            const OP: u16 = $op;
            const KEY: $crate::Role = $crate::Role::$key;
            const NAME: &'static str = stringify!($call);
            type Reply = $reply;
            $(fn bulk(&self) -> $crate::Bulk {
                let bulk: fn(&Self) -> $crate::Bulk = $bulk;
                bulk(self)
            })?
        })*

        pub(crate) fn visit(visitor: &mut impl $crate::CallVisitor) {
            $(visitor.visit::<$call>();)*
        }
    };
}
pub(crate) use calls;
