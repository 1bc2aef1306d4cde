//! Why a server could not be formatted, started or stopped.

use std::io;
use std::path::PathBuf;

use plait_disk::HomeError;
use plait_net::NetError;
use plait_proto::cluster::MAX_TARGETS;
use plait_proto::{FsError, FsId, TargetId};

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error(transparent)]
    Home(#[from] HomeError),
    #[error("{}: {cause}; check the target's permissions and its disk", path.display())]
    Io { path: PathBuf, cause: io::Error },
    #[error("target index {0} is too large; choose one below {MAX_TARGETS}")]
    IndexTooLarge(TargetId),
    #[error("there is no target to serve; list at least one formatted directory")]
    NoTargets,
    #[error("there is no address to listen on; give at least one")]
    NoListenAddress,
    #[error("the MDS has no address; give at least one, as HOST:PORT")]
    NoMdsAddress,
    #[error("{0:?} cannot be advertised; write HOST or HOST:PORT, as clients should dial it")]
    BadAdvertisedAddress(String),
    #[error("an object server needs the admin key, and this is the client key; check the key file")]
    ClientKey,
    #[error("{} and {} are one directory given twice; list it once", .0.display(), .1.display())]
    GivenTwice(PathBuf, PathBuf),
    #[error("{} and {} are copies of one target; serve only the newer", .0.display(), .1.display())]
    Copies(PathBuf, PathBuf),
    #[error(
        "{} and {} both have index {index}; empty the unused one and format it with another index",
        first.display(), second.display()
    )]
    SameIndex { first: PathBuf, second: PathBuf, index: TargetId },
    #[error(
        "{}: this target belongs to another filesystem ({found}, not {wanted}); \
         check its path and the address of the MDS", dir.display()
    )]
    OtherFilesystem { dir: PathBuf, found: FsId, wanted: FsId },
    #[error(transparent)]
    Listen(NetError),
    #[error("cannot join the MDS at {addresses}: {cause}")]
    Unreachable { addresses: String, cause: NetError },
    #[error("the MDS refused this server's targets: {0}")]
    Refused(FsError),
    #[error("the MDS answered with indexes that these targets do not have; check its log")]
    WrongIndexes,
    #[error("a task of the server ended unexpectedly; restart it, and report its log")]
    TaskLost(#[from] tokio::task::JoinError),
}

impl Error {
    pub(crate) fn at(path: impl Into<PathBuf>) -> impl FnOnce(io::Error) -> Self {
        move |cause| Self::Io { path: path.into(), cause }
    }
}
