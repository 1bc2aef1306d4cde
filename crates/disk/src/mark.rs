//! How a server finds out that writes which it had not synced may be gone.
//!
//! They live in a kernel's page cache, which outlasts a killed server but not a reboot, a move to
//! another machine, or a filesystem that was shut down. So a server notes which cache it uses.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use plait_proto::codec;
use serde::{Deserialize, Serialize};

const MARK: &str = "plait-state";
/// One sector, rewritten in place, so that a server can start on a full disk.
const MARK_BYTES: usize = 512;

/// One page cache of one filesystem.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct CacheId {
    /// `None` if the kernel does not say.
    pub boot: Option<[u8; 16]>,
    /// Differs each time that the filesystem is mounted anew, for those that show it.
    pub mount: Option<u64>,
}

/// What the last server of a directory left behind.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Mark {
    /// It synced everything, and stopped.
    Clean,
    Serving(CacheId),
    /// Its disk failed a write. A mark that cannot be read counts as this too.
    Troubled,
}

impl Mark {
    /// Whether a server that starts on `cache` may lack what the last one had acknowledged.
    pub fn means_loss(self, cache: CacheId) -> bool {
        match self {
            Self::Clean => false,
            Self::Troubled => true,
            Self::Serving(last) => {
                let remounted = last.mount.zip(cache.mount).is_some_and(|(old, new)| old != new);
                last.boot.is_none() || last.boot != cache.boot || remounted
            }
        }
    }

    /// A checksum, a length, the mark, and zeros.
    pub fn encode(self) -> Vec<u8> {
        let body = codec::encode(&self).expect("a mark is small");
        let mut bytes =
            [&codec::checksum([&body]).to_le_bytes()[..], &[body.len() as u8], &body].concat();
        bytes.resize(MARK_BYTES, 0);
        bytes
    }

    pub fn decode(bytes: &[u8]) -> Self {
        let intact = || {
            let (sum, rest) = bytes.split_first_chunk()?;
            let (length, rest) = rest.split_first()?;
            let body = rest.get(..usize::from(*length))?;
            codec::decode(body).ok().filter(|_| codec::checksum([body]) == u32::from_le_bytes(*sum))
        };
        intact().unwrap_or(Self::Troubled)
    }

    pub(crate) fn read(dir: &Path) -> io::Result<Self> {
        let mut bytes = [0; MARK_BYTES];
        match File::open(dir.join(MARK)).and_then(|file| file.read_at(&mut bytes, 0)) {
            Ok(_) => Ok(Self::decode(&bytes)),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::Troubled),
            Err(error) => Err(error),
        }
    }

    /// The name needs no sync: a mark that is missing errs on the safe side.
    pub(crate) fn write(self, dir: &Path) -> io::Result<()> {
        let file = File::options().write(true).create(true).truncate(false).open(dir.join(MARK))?;
        file.write_all_at(&self.encode(), 0)?;
        file.sync_data()
    }
}

impl CacheId {
    pub(crate) fn of(dir: &File) -> Self {
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok();
        let boot =
            boot.and_then(|text| u128::from_str_radix(&text.trim().replace('-', ""), 16).ok());
        Self { boot: boot.map(u128::to_be_bytes), mount: superblock(dir) }
    }
}

/// ext4 and XFS make a directory in sysfs for each superblock, whose inode number is not reused.
/// A mount id would not do: it also differs between the namespaces that systemd gives services.
fn superblock(dir: &File) -> Option<u64> {
    let device = dir.metadata().ok()?.dev();
    let (major, minor) = (rustix::fs::major(device), rustix::fs::minor(device));
    let device = fs::read_link(format!("/sys/dev/block/{major}:{minor}")).ok()?;
    let entry = |kind| fs::metadata(Path::new("/sys/fs").join(kind).join(device.file_name()?)).ok();
    ["ext4", "xfs"].into_iter().find_map(entry).map(|entry| entry.ino())
}
