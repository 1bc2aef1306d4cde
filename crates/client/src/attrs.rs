//! Attributes, extended attributes and layouts.

use std::sync::Arc;

use bytes::Bytes;
use plait_proto::acl::{ACCESS_XATTR, DEFAULT_XATTR};
use plait_proto::change::{CAPABILITY_XATTR, Op, SetAttr, SetXattr};
use plait_proto::mds::{GetAttr, GetXattr, ListXattrs};
use plait_proto::rights::Caller;
use plait_proto::{Attr, Entry, FsError, FsResult, Ino, LayoutPlan, Lease, Timestamp};
use std::time::Duration;

use crate::node::{Node, State};
use crate::session::Origin;
use crate::{Client, Hold};

/// Under relatime, a read advances an atime that is this old even if nothing has changed.
const ATIME_SECONDS: i64 = 24 * 3600;

/// An inode's attributes at some moment during the call.
pub struct Described {
    pub attr: Attr,
    /// If set, a cache above may keep them for this long, having noted that under the hold.
    pub keep: Option<(Duration, Hold)>,
}

impl Client {
    pub(crate) fn describe(&self, node: &Arc<Node>, state: &mut State) -> Option<Described> {
        let trust = self.session.trust()?;
        let attr = state.view().filter(|_| state.is_current())?;
        let hold = if state.altering == 0 { Hold::take_steady(node, state) } else { None };
        let keep = hold.map(|hold| (trust, hold));
        Some(Described { attr, keep })
    }

    pub fn cached(&self, ino: Ino) -> Option<Described> {
        let node = self.table.find(ino)?;
        let mut state = node.state.lock();
        self.describe(&node, &mut state)
    }

    /// Takes in the answer to a query, with any data that came with its grant, and describes the
    /// inode if that or our lease allows. `then` is called under the node's lock.
    pub(crate) fn absorb_answer(
        &self,
        entry: Entry,
        data: Bytes,
        origin: Origin,
        then: impl FnOnce(&mut State),
    ) -> Option<Described> {
        let has_data = !data.is_empty();
        let cached = self.absorb(&entry, origin, false, |node, state, accepted| {
            if accepted && has_data && !state.void {
                self.data.keep(node.ino, state, [(0, data)]);
            }
            then(state);
            self.describe(node, state)
        });
        if has_data {
            self.trim_data();
        }
        cached.or(entry.exact.then_some(Described { attr: entry.attr, keep: None }))
    }

    pub async fn getattr(&self, ino: Ino) -> FsResult<Described> {
        if let Some(described) = self.cached(ino) {
            return Ok(described);
        }
        let answer = self.ask(&GetAttr(ino)).await?;
        self.absorb_answer(answer.reply, answer.payload, answer.origin, |_| ())
            .ok_or(FsError::BadMessage)
    }

    /// Attributes that are right in all but size and times.
    pub async fn identity(&self, ino: Ino) -> FsResult<Attr> {
        Ok(self.held_identity(ino).await?.0)
    }

    /// As [`Client::identity`], with a hold if a cache above may keep them until the recall.
    pub async fn held_identity(&self, ino: Ino) -> FsResult<(Attr, Option<Hold>)> {
        let leased = |node: Arc<Node>| {
            let mut state = node.state.lock();
            let attr = state.leased_attr().filter(|_| state.is_current())?.clone();
            let is_steady = state.altering == 0;
            Some((attr, is_steady.then(|| Hold::take_steady(&node, &mut state)).flatten()))
        };
        if let Some(found) =
            self.table.find(ino).filter(|_| self.session.trust().is_some()).and_then(leased)
        {
            return Ok(found);
        }
        let Described { attr, keep, .. } = self.getattr(ino).await?;
        Ok((attr, keep.map(|(_, hold)| hold)))
    }

    /// What the MDS last said of an inode, whether or not a lease still vouches for it.
    pub fn last_attr(&self, ino: Ino) -> Option<Attr> {
        self.table.peek(ino)?.state.lock().attr.clone()
    }

    /// Makes a change to one inode, after our own writes so that it follows them.
    async fn alter(&self, ino: Ino, op: Op) -> FsResult<Entry> {
        if let Some(node) = self.table.find(ino) {
            self.flush_unless_cancelled(&node).await?;
        }
        self.change(op, &[]).await?.into_iter().next().ok_or(FsError::Stale)
    }

    pub async fn setattr(&self, set: SetAttr) -> FsResult<Attr> {
        let ino = set.ino;
        if let Some(node) = self.table.peek(ino).filter(|_| set.atime.is_some()) {
            node.state.lock().last_read = Timestamp::default();
        }
        let entry = self.alter(ino, Op::SetAttr(set)).await?;
        if entry.exact { Ok(entry.attr) } else { Ok(self.getattr(ino).await?.attr) }
    }

    pub async fn set_layout(
        &self,
        caller: Caller,
        ino: Ino,
        plan: Option<LayoutPlan>,
    ) -> FsResult<()> {
        self.alter(ino, Op::SetLayout { ino, plan, caller }).await.map(drop)
    }

    pub async fn setxattr(&self, set: SetXattr) -> FsResult<()> {
        self.alter(set.ino, Op::SetXattr(set)).await.map(drop)
    }

    /// ACLs are not among these: they come with the attributes.
    pub async fn getxattr(&self, ino: Ino, name: &[u8]) -> FsResult<Vec<u8>> {
        let attr = self.identity(ino).await?;
        if attr.xattr_bytes == 0 || (name == CAPABILITY_XATTR && !attr.has_capability) {
            return Err(FsError::NoAttribute);
        }
        Ok(self.ask(&GetXattr { ino, name: name.to_vec().into() }).await?.reply.into_vec())
    }

    pub async fn listxattr(&self, ino: Ino) -> FsResult<Vec<Vec<u8>>> {
        let attr = self.identity(ino).await?;
        let mut names = Vec::new();
        names.extend(attr.acl.as_ref().map(|_| ACCESS_XATTR.to_vec()));
        names.extend(
            attr.dir().and_then(|dir| dir.default_acl.as_ref()).map(|_| DEFAULT_XATTR.to_vec()),
        );
        if attr.xattr_bytes > 0 {
            names.extend(
                self.ask(&ListXattrs(ino)).await?.reply.into_iter().map(|name| name.into_vec()),
            );
        }
        Ok(names)
    }

    /// Notes a read, by the rules of relatime. The MDS hears of it in the next batch.
    pub(crate) fn accessed(&self, ino: Ino, state: &mut State) {
        let enabled = self.notes_reads.load(std::sync::atomic::Ordering::Relaxed);
        let written = state.written.map(|written| written.time);
        // Under Direct we cannot know what others have written, so the first read counts.
        let blind = state.lease == Some(Lease::Direct)
            && !std::mem::replace(&mut state.file_data().was_read, true);
        let now = state.now();
        let Some(attr) = state.attr.as_mut().filter(|_| enabled) else { return };
        state.last_read = now;
        let changed = attr.ctime.credible(now).max(written.unwrap_or_default().credible(now));
        let from_wrong_clock = !attr.read.is_credible(now) && !attr.atime.is_credible(now);
        // An mtime in the future is no reason to note every read.
        let read_since_change = attr.atime == attr.read && attr.atime > changed;
        let behind = !read_since_change && attr.atime <= changed.max(attr.mtime);
        // An atime in the future must not hide reads from a purge.
        let noted = attr.atime.min(attr.read);
        if blind
            || behind
            || from_wrong_clock
            || now.seconds.saturating_sub(noted.seconds) >= ATIME_SECONDS
        {
            let time = now.after(changed.max(attr.read.credible(now)));
            attr.accessed(time, now);
            self.returns.accessed(ino, time);
        }
    }
}
