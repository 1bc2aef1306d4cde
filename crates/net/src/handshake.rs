//! The first four messages on a link: they agree on a version and a filesystem, and each end
//! proves that it holds the key.
//!
//! The dialler proves first, so a stranger gets nothing from a server that was made with its key.

use bytes::{Buf, BufMut};
use plait_proto::FsId;
use tokio::io::AsyncReadExt;

use crate::link::Stream;
use crate::{Key, NetError, Role, key};

const MAGIC: [u8; 8] = *b"PLAITRPC";
/// The one protocol that this program speaks. Any change to a frame or a message raises it.
const PROTOCOL: u16 = 2;
/// A hello has this size and layout in every version, so that any two can say how they differ.
const HELLO_BYTES: usize = 64;

const NAMES_FILESYSTEM: u32 = 1;
const HOLDS_ADMIN_KEY: u32 = 2;
const OFFERS_RDMA: u32 = 4;

const DIALLER_LABEL: &[u8] = b"plait dialler";
const SERVER_LABEL: &[u8] = b"plait server";

const ACCEPTED: u8 = 0;
const WRONG_KEY: u8 = 1;
const FULL: u8 = 2;

pub(crate) struct Agreement {
    pub(crate) fs: FsId,
    /// Of the dialler's key.
    pub(crate) role: Role,
    /// Whether the server listens for RDMA at this address.
    pub(crate) offers_rdma: bool,
}

/// What a server brings to a handshake.
pub(crate) struct Terms<'a> {
    pub(crate) fs: FsId,
    pub(crate) admin_key: &'a Key,
    pub(crate) offers_rdma: bool,
    pub(crate) full: bool,
}

struct Hello {
    bytes: [u8; HELLO_BYTES],
    /// The oldest and the newest that its sender speaks.
    protocols: [u16; 2],
    flags: u32,
    fs: Option<FsId>,
}

impl Hello {
    fn new(flags: u32, fs: Option<FsId>) -> Result<Self, NetError> {
        let nonce = key::random()
            .map_err(|cause| NetError::System { action: "getrandom", cause: cause.to_string() })?;
        let flags = flags | fs.map_or(0, |_| NAMES_FILESYSTEM);
        let mut bytes = [0; HELLO_BYTES];
        let mut out = &mut bytes[..];
        out.put_slice(&MAGIC);
        let protocols = [PROTOCOL; 2];
        protocols.into_iter().for_each(|protocol| out.put_u16_le(protocol));
        out.put_u32_le(flags);
        out.put_slice(&fs.map_or([0; 16], |fs| fs.0));
        out.put_slice(&nonce);
        Ok(Self { bytes, protocols, flags, fs })
    }

    async fn read(stream: &mut Stream) -> Result<Self, NetError> {
        let magic: [u8; MAGIC.len()] = receive(stream).await?;
        if magic != MAGIC {
            return Err(NetError::NotPlait { peer: stream.peer });
        }
        let rest: [u8; HELLO_BYTES - MAGIC.len()] = receive(stream).await?;
        let mut bytes = [0; HELLO_BYTES];
        Buf::chain(&magic[..], &rest[..]).copy_to_slice(&mut bytes);
        let mut rest = &rest[..];
        let protocols = [rest.get_u16_le(), rest.get_u16_le()];
        let flags = rest.get_u32_le();
        let fs = (flags & NAMES_FILESYSTEM != 0).then(|| FsId(rest.get_u128().to_be_bytes()));
        Ok(Self { bytes, protocols, flags, fs })
    }

    /// Both ends run this on the same two hellos, so neither has to tell the other why it leaves.
    fn agree(&self, theirs: &Self, stream: &Stream) -> Result<FsId, NetError> {
        let peer = stream.peer;
        let [oldest, newest] = theirs.protocols;
        let nearest = PROTOCOL.max(oldest).min(newest);
        if nearest != PROTOCOL {
            return Err(NetError::Version { peer, ours: PROTOCOL, theirs: nearest });
        }
        match (self.fs, theirs.fs) {
            (Some(ours), Some(theirs)) if ours != theirs => {
                Err(NetError::OtherFilesystem { peer, ours, theirs })
            }
            (ours, theirs) => ours.or(theirs).ok_or(NetError::NotPlait { peer }),
        }
    }
}

pub(crate) async fn dial(
    stream: &mut Stream,
    fs: Option<FsId>,
    key: &Key,
) -> Result<Agreement, NetError> {
    let (peer, role) = (stream.peer, key.role());
    let ours = Hello::new(if role == Role::Admin { HOLDS_ADMIN_KEY } else { 0 }, fs)?;
    send(stream, &ours.bytes).await?;
    let theirs = Hello::read(stream).await?;
    let fs = ours.agree(&theirs, stream)?;
    let proof = |label| key.sign(&[label, &ours.bytes, &theirs.bytes]);
    send(stream, proof(DIALLER_LABEL).as_bytes()).await?;
    match receive(stream).await? {
        [ACCEPTED] => {}
        [WRONG_KEY] => return Err(NetError::WrongKey { peer }),
        [FULL] => return Err(NetError::Full { peer }),
        _ => return Err(NetError::NotPlait { peer }),
    }
    if proof(SERVER_LABEL) != receive::<32>(stream).await? {
        return Err(NetError::Impostor { peer });
    }
    Ok(Agreement { fs, role, offers_rdma: theirs.flags & OFFERS_RDMA != 0 })
}

pub(crate) async fn accept(stream: &mut Stream, terms: Terms<'_>) -> Result<Agreement, NetError> {
    let peer = stream.peer;
    let theirs = Hello::read(stream).await?;
    let ours = Hello::new(if terms.offers_rdma { OFFERS_RDMA } else { 0 }, Some(terms.fs))?;
    send(stream, &ours.bytes).await?;
    let fs = ours.agree(&theirs, stream)?;
    let key = match theirs.flags & HOLDS_ADMIN_KEY {
        0 => terms.admin_key.client(),
        _ => terms.admin_key.clone(),
    };
    let proof = |label| key.sign(&[label, &theirs.bytes, &ours.bytes]);
    if proof(DIALLER_LABEL) != receive::<32>(stream).await? {
        send(stream, &[WRONG_KEY]).await?;
        return Err(NetError::WrongKey { peer });
    }
    if terms.full {
        send(stream, &[FULL]).await?;
        return Err(NetError::Full { peer: stream.local });
    }
    send(stream, &[&[ACCEPTED], &proof(SERVER_LABEL).as_bytes()[..]].concat()).await?;
    Ok(Agreement { fs, role: key.role(), offers_rdma: terms.offers_rdma })
}

async fn send(stream: &mut Stream, bytes: &[u8]) -> Result<(), NetError> {
    stream.write_all(bytes).await.map_err(|cause| NetError::lost(stream.peer, &cause))
}

async fn receive<const N: usize>(stream: &mut Stream) -> Result<[u8; N], NetError> {
    let mut bytes = [0; N];
    let read = stream.reader.read_exact(&mut bytes).await;
    read.map(|_| bytes).map_err(|cause| NetError::lost(stream.peer, &cause))
}
