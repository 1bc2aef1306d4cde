//! The secret that admits a process to a filesystem, and its file.

use std::fmt;
use std::fs::{self, File, OpenOptions};
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use plait_proto::Role;

const FILE_TAG: &str = "plait-key";
const FILE_VERSION: u32 = 1;
/// A key file is one short line. Reading stops here, in case the path names something huge.
const MAX_FILE_BYTES: u64 = 4096;
const CLIENT_KEY_CONTEXT: &str = "plait 1 client key";

#[derive(Clone)]
pub struct Key {
    role: Role,
    secret: [u8; 32],
}

#[derive(Debug, thiserror::Error)]
pub enum KeyError {
    #[error(
        "cannot read the key {path:?}: {cause}; copy it from the MDS, or for a new filesystem \
         make one with `plait keygen`"
    )]
    Read { path: PathBuf, cause: io::Error },
    #[error("{path:?} is not a Plait key file; copy the key from the MDS again")]
    Malformed { path: PathBuf },
    #[error("the key {path:?} has format {version}, which is newer than this program; upgrade it")]
    Newer { path: PathBuf, version: u32 },
    #[error("{path:?} already exists, and a key is never overwritten; choose another path")]
    Exists { path: PathBuf },
    #[error("cannot write the key {path:?}: {cause}; choose a directory that you can write to")]
    Write { path: PathBuf, cause: io::Error },
}

impl Key {
    /// A new admin key.
    pub fn generate() -> io::Result<Self> {
        Ok(Self { role: Role::Admin, secret: random()? })
    }

    /// The client key that goes with this one. It does not reveal the admin key.
    pub fn client(&self) -> Self {
        let secret = match self.role {
            Role::Admin => blake3::derive_key(CLIENT_KEY_CONTEXT, &self.secret),
            Role::Client => self.secret,
        };
        Self { role: Role::Client, secret }
    }

    /// Whether the two belong to one pair of keys, whatever their roles.
    pub fn goes_with(&self, other: &Self) -> bool {
        self.client().sign(&[]) == other.client().sign(&[])
    }

    pub fn role(&self) -> Role {
        self.role
    }

    /// Reads a key file, and logs a warning if others than its owner have access to it.
    pub fn load(path: &Path) -> Result<Self, KeyError> {
        let unreadable = |cause| KeyError::Read { path: path.to_owned(), cause };
        let file = File::open(path).map_err(unreadable)?;
        let mode = file.metadata().map_err(unreadable)?.mode();
        let mut bytes = Vec::new();
        file.take(MAX_FILE_BYTES).read_to_end(&mut bytes).map_err(unreadable)?;
        let key = Self::parse(&String::from_utf8_lossy(&bytes), path)?;
        if mode & 0o077 != 0 {
            let shown = path.display();
            tracing::warn!(
                "the key {shown} is open to other users, and whoever reads it can act as anyone \
                 on the filesystem; run `chmod 600` on it"
            );
        }
        Ok(key)
    }

    pub(crate) fn parse(text: &str, path: &Path) -> Result<Self, KeyError> {
        let malformed = || KeyError::Malformed { path: path.to_owned() };
        let words: Vec<_> = text.trim_start_matches('\u{feff}').split_whitespace().collect();
        let [FILE_TAG, version, rest @ ..] = &words[..] else { return Err(malformed()) };
        let (role, digits) = match (version.parse().map_err(|_| malformed())?, rest) {
            (FILE_VERSION, ["admin", digits]) => (Role::Admin, digits),
            (FILE_VERSION, ["client", digits]) => (Role::Client, digits),
            (..=FILE_VERSION, _) => return Err(malformed()),
            (version, _) => return Err(KeyError::Newer { path: path.to_owned(), version }),
        };
        let secret = blake3::Hash::from_hex(digits).map_err(|_| malformed())?.into();
        Ok(Self { role, secret })
    }

    pub(crate) fn line(&self) -> String {
        let role = match self.role {
            Role::Admin => "admin",
            Role::Client => "client",
        };
        format!("{FILE_TAG} {FILE_VERSION} {role} {}\n", blake3::Hash::from(self.secret).to_hex())
    }

    /// Writes a new file with mode 0600, durably.
    pub fn save(&self, path: &Path) -> Result<(), KeyError> {
        let failed = |cause: io::Error| match cause.kind() {
            io::ErrorKind::AlreadyExists => KeyError::Exists { path: path.to_owned() },
            _ => KeyError::Write { path: path.to_owned(), cause },
        };
        let directory = path.parent().filter(|parent| !parent.as_os_str().is_empty());
        let mut file = OpenOptions::new()
            .write(true)
            .create_new(true)
            .mode(0o600)
            .open(path)
            .map_err(failed)?;
        file.write_all(self.line().as_bytes())
            .and_then(|()| file.sync_all())
            .and_then(|()| File::open(directory.unwrap_or(Path::new(".")))?.sync_all())
            .map_err(|cause| {
                // Half a key would stand in the way of the next try.
                let _ = fs::remove_file(path);
                failed(cause)
            })
    }

    /// The keyed hash of the parts, joined. The result compares in constant time.
    pub(crate) fn sign(&self, parts: &[&[u8]]) -> blake3::Hash {
        let mut hasher = blake3::Hasher::new_keyed(&self.secret);
        for part in parts {
            hasher.update(part);
        }
        hasher.finalize()
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Key").field("role", &self.role).finish_non_exhaustive()
    }
}

pub(crate) fn random() -> io::Result<[u8; 32]> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(|error| io::Error::other(error.to_string()))?;
    Ok(bytes)
}
