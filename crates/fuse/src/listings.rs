//! Listings that bring the kernel each name's inode, so that a `stat` after them needs no request.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::time::{Duration, Instant, SystemTime};

use fuser::{FileAttr, FileHandle, Generation, ReplyDirectoryPlus};
use plait_client::{DirEntry, Entries};
use plait_proto::{Cookie, FsResult, Ino, Kind, Name};

use crate::Fs;
use crate::convert::file_type;
use crate::shown::{self, Batch};
use crate::size::Route;

/// What an entry takes in the reply besides its name, which is padded to 8 bytes.
const ENTRY_BYTES: usize = 152;

impl Fs {
    pub(crate) async fn list(
        &self,
        (dir, handle): (Ino, FileHandle),
        after: Cookie,
    ) -> FsResult<Entries> {
        self.kernel.handle_returned(dir, handle);
        let page = self.client.readdir(self.handles.get(handle)?.dir()?, after).await;
        self.unless_removed(&[dir], page).await
    }

    pub(crate) fn list_with_inodes(
        &self,
        (dir, handle): (Ino, FileHandle),
        (thread, after): (u32, Cookie),
        page: &Entries,
        mut reply: ReplyDirectoryPlus,
    ) {
        let leased = self.client.cached(dir).filter(|dir| dir.keep.is_some());
        let lifetime = leased.as_ref().map_or(Duration::ZERO, |dir| {
            let age = SystemTime::now().duration_since(dir.attr.ctime.into()).unwrap_or_default();
            let lease = dir.keep.as_ref().map_or(Duration::ZERO, |(lease, _)| *lease);
            shown::lifetime(age, lease, after < Cookie::DOT_DOT)
        });
        let (mut holds, mut witness, mut vouching) = (Vec::new(), None, None);
        for entry in page.entries() {
            if reply.remaining_capacity() < ENTRY_BYTES + entry.name.len().next_multiple_of(8) {
                break;
            }
            // The kernel would move a directory that it remembers elsewhere; see `moves`.
            let parent = leased.as_ref().filter(|_| entry.kind != Kind::Directory);
            let found = parent.and_then(|parent| self.client.cached_child(parent, &entry));
            let found = found.filter(|found| !self.sizes.outruns_pages(&found.attr));
            // The kernel waits for us after each bare name, so what followed one would get its
            // lifetime at a moment that we cannot know. It ignores all but the names of the dots.
            let dot = entry.cookie <= Cookie::DOT_DOT;
            let vouched = dot || found.is_some();
            if *vouching.get_or_insert(vouched) != vouched {
                break;
            }
            if !dot && found.is_none() {
                self.kernel.residents.give(entry.ino);
            }
            let (attr, attr_lifetime, name_lifetime) = match &found {
                Some(found) => {
                    witness.get_or_insert(entry.name);
                    let (attr_lifetime, attr) = self.show(found, Route::Lookup { thread });
                    (attr, attr_lifetime, lifetime)
                }
                None => (self.name_only(&entry), Duration::ZERO, Duration::ZERO),
            };
            holds.extend(found.and_then(|found| found.keep));
            let name = OsStr::from_bytes(entry.name);
            let (ino, offset) = (attr.ino, entry.cookie.0);
            let (attrs, names) = (&attr_lifetime, &name_lifetime);
            reply.add_with_ttls(ino, offset, name, attrs, names, &attr, Generation(0));
        }
        let witness = witness.filter(|_| !lifetime.is_zero()).and_then(|name| Name::new(name).ok());
        if let Some(witness) = witness {
            self.kernel.showing_names(
                dir,
                Batch { handle, thread, witness, sent: Instant::now(), lifetime },
            );
        }
        reply.ok();
    }

    /// For an entry whose inode we cannot vouch for. fuser has no way to leave the inode out, so it
    /// gets a size that no file can have: the kernel lists the name, and forgets the inode at once.
    fn name_only(&self, entry: &DirEntry) -> FileAttr {
        let never = SystemTime::UNIX_EPOCH;
        FileAttr {
            ino: self.numbering.node(entry.ino),
            kind: file_type(entry.kind),
            size: u64::MAX,
            blocks: 0,
            atime: never,
            mtime: never,
            ctime: never,
            crtime: never,
            perm: 0,
            nlink: 0,
            uid: 0,
            gid: 0,
            rdev: 0,
            blksize: 0,
            flags: 0,
        }
    }
}
