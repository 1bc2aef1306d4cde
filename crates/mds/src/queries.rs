//! Requests that change nothing. They join no queue and recall nobody.

use plait_net::Connection;
use plait_proto::callback::Glimpse;
use plait_proto::change::Place;
use plait_proto::mds::{Found, GetXattr, List, ListNames, Listing, NameList};
use plait_proto::{Attr, Cookie, Entry, FsError, FsResult, Ino, Lease, Name};
use serde_bytes::ByteBuf;

use crate::damage::{Named, lost_xattrs};
use crate::objects::PollKind;
use crate::records::{Dirent, Phase, Xattr};
use crate::request::{Context, Step, Stop, unless_abandoned};
use crate::state::Mds;
use crate::store::StoreResult;

/// One page of a listing, well within a message.
const PAGE_ENTRIES: usize = 1024;
const PAGE_BYTES: usize = 600 << 10;
/// How soon to look again for a lease holder that is between connections.
const REDIAL: std::time::Duration = std::time::Duration::from_millis(20);
/// See [`Mds::poll_size`].
const MAX_POLLS: usize = 4;

type Names = Box<dyn Iterator<Item = StoreResult<((Ino, Cookie), Dirent)>>>;

/// Who knows a file's size and times.
enum Authority {
    Inode,
    Holder(Connection),
    /// With its shard's count of Exclusive grants at the time.
    Objects(u64),
}

impl Context<'_> {
    /// Also says what lease the asker had on the child before.
    fn lookup(&mut self, place: &Place) -> Step<(Option<Lease>, Found)> {
        let dir = self.directory(place.dir)?;
        let child = self.named(place)?;
        let held = child.as_ref().and_then(|child| self.own_lease(child.attr().ino));
        let child = child.map(|child| self.entry_of(child)).transpose()?;
        Ok((held, Found { dir: self.entry(dir)?, child }))
    }

    /// As they are now, while the directory is locked.
    fn names(&mut self, &List { dir, after, .. }: &List, entries: u64) -> FsResult<Names> {
        let (tables, churn) = (self.tables, &mut self.shards.of(dir).churn);
        // A client takes a name that a page lacks for absent.
        tables.check_names(dir)?;
        if entries == 0 {
            return Ok(Box::new(std::iter::empty()));
        }
        if churn.wants(dir, entries) {
            let cookies = tables.store.keys::<Dirent, _>(&dir).map(|key| Ok(key?.1));
            churn.keep(dir, tables.alarm.check(cookies.collect())?);
        }
        let Some(cookies) = churn.after(dir, after) else {
            let from = (dir, Cookie(after.0.saturating_add(1)));
            return Ok(Box::new(tables.store.range::<Dirent, _, _>(&dir, &from)));
        };
        let (cookies, snapshot) = (Vec::from_iter(cookies), tables.store.snapshot());
        Ok(Box::new(cookies.into_iter().filter_map(move |cookie| {
            let found = snapshot.read(&(dir, cookie)).transpose()?;
            Some(found.map(|dirent| ((dir, cookie), dirent)))
        })))
    }

    pub(crate) fn list_names(&mut self, ListNames(call): &ListNames) -> Step<NameList> {
        let entries = self.directory(call.dir)?.attr.dir().map_or(0, |body| body.entries);
        let mut scan = self.names(call, entries)?;
        self.shards.release();
        let page = scan.by_ref().take(PAGE_ENTRIES);
        let page = page.map(|item| item.map(|(_, Dirent { name, ino, kind })| (name, ino, kind)));
        let names = self.tables.alarm.check(page.collect())?;
        Ok(NameList { names, complete: scan.next().is_none() })
    }

    /// The names are those of the directory's stamp. The children are locked one at a time, and
    /// each is as of its own stamp.
    pub(crate) fn list(&mut self, call: &List) -> Step<Listing> {
        let dir = self.directory(call.dir)?;
        let entries = dir.attr.dir().map_or(0, |body| body.entries);
        let names = self.names(call, entries)?;
        let dir = self.entry(dir)?;
        self.shards.release();
        let (mut children, mut bytes) = (Vec::with_capacity(PAGE_ENTRIES.min(entries as usize)), 0);
        for item in names {
            let (key, dirent) = self.tables.alarm.check(item)?;
            let Some((name, child)) = self.listed(key, dirent)? else { continue };
            bytes += name.as_bytes().len() + child.attr().weight();
            if children.len() == PAGE_ENTRIES || (bytes > PAGE_BYTES && !children.is_empty()) {
                return Ok(Listing { dir, children, complete: false });
            }
            children.push((name, self.entry_of(child)?));
            self.shards.release();
        }
        Ok(Listing { dir, children, complete: true })
    }

    /// If the inode has been unlinked and deleted since the scan began, what has its place now.
    fn listed(&mut self, key: (Ino, Cookie), mut dirent: Dirent) -> Step<Option<(Name, Named)>> {
        loop {
            match self.inode(dirent.ino) {
                Err(FsError::Stale) => self.shards.release(),
                Err(FsError::Corrupt | FsError::Disk) => break,
                found => return Ok(Some((dirent.name, Named::Sound(found?)))),
            }
            match self.tables.read::<Dirent>(&key)? {
                Some(now) if now.ino == dirent.ino => break,
                Some(now) => dirent = now,
                None => return Ok(None),
            }
        }
        let stand_in = self.tables.stand_in(&dirent)?;
        Ok(Some((dirent.name, stand_in)))
    }

    pub(crate) fn get_xattr(&mut self, call: &GetXattr) -> Step<ByteBuf> {
        if call.name.len() > plait_proto::change::MAX_XATTR_NAME_BYTES {
            return Err(FsError::Invalid.into());
        }
        self.reach(call.ino)?;
        let found = self.tables.read(&(call.ino, call.name.to_vec()))?;
        if found.is_none() {
            // This fails if the inode has lost some.
            self.tables.read::<Xattr>(&lost_xattrs(call.ino))?;
        }
        Ok(found.map(|Xattr(value)| value.into()).ok_or(FsError::NoAttribute)?)
    }

    pub(crate) fn list_xattrs(&mut self, ino: Ino) -> Step<Vec<ByteBuf>> {
        self.reach(ino)?;
        let names = self.tables.store.range::<Xattr, _, _>(&ino, &ino);
        let names = names.map(|item| item.map(|((_, name), _)| name.into())).collect();
        Ok(self.tables.alarm.check(names)?)
    }

    pub(crate) fn read_inline(&mut self, ino: Ino) -> Step<(Entry, Vec<u8>)> {
        let inode = self.file(ino)?;
        if inode.attr.objects().is_some() && self.is_busy(ino) {
            return Err(Stop::Busy);
        }
        let data = self.tables.inline_data(&inode.attr)?;
        Ok((self.entry(inode)?, data))
    }

    fn find_authority(&mut self, ino: Ino) -> Step<(Entry, Authority)> {
        let mut inode = self.inode(ino)?;
        let authority = match self.lease_kind(ino) {
            Some(Lease::Exclusive) => {
                let holder = self.leases(ino).lessees(ino).next();
                match holder.and_then(|holder| self.sessions.connection(holder)) {
                    Some(connection) if !connection.is_closed() => {
                        Authority::Holder(connection.clone())
                    }
                    _ => return Err(Stop::Wait(Some(self.now + REDIAL))),
                }
            }
            _ if inode.phase != Phase::Writing => Authority::Inode,
            Some(Lease::Direct) => Authority::Objects(self.shards.of(ino).exclusive_grants),
            _ => {
                inode = self.measured_file(ino)?;
                Authority::Inode
            }
        };
        Ok((self.entry(inode)?, authority))
    }
}

impl Mds {
    pub(crate) async fn lookup(
        &self,
        connection: &Connection,
        place: Place,
    ) -> FsResult<(Found, Vec<u8>)> {
        let look = |cx: &mut Context| Ok((cx.lookup(&place)?, cx.wants_bare_grants()));
        let ((held, mut found), bare) = self.run(connection, look).await?;
        // An Exclusive holder knows better than we do.
        let vague = |child: &&Entry| !child.exact && held != Some(Lease::Exclusive);
        if let Some(ino) = found.child.as_ref().filter(vague).map(|child| child.attr.ino) {
            found.child = self.get_attr(connection, ino).await.ok().or(found.child);
        }
        // If the data has changed since the grant, the grant was recalled, and the client drops both.
        let newly_leased = |child: &&Entry| child.grant.is_some() && held.is_none() && !bare;
        let data = match found.child.as_ref().filter(newly_leased) {
            // Damaged data fails the read that asks for it. The name must still be removable.
            Some(child) => self.tables.inline_data(&child.attr).unwrap_or_default(),
            None => Vec::new(),
        };
        Ok((found, data))
    }

    /// An exact entry, got without recalling a writer.
    pub(crate) async fn get_attr(&self, connection: &Connection, ino: Ino) -> FsResult<Entry> {
        let mut asked_before = false;
        loop {
            let (mut entry, authority) = self.run(connection, |cx| cx.find_authority(ino)).await?;
            let settled = match authority {
                Authority::Inode => true,
                Authority::Objects(grants) => {
                    unless_abandoned(connection, Box::pin(self.poll_size(&mut entry, grants)))
                        .await??
                }
                Authority::Holder(holder) => {
                    match unless_abandoned(connection, holder.call(&Glimpse(ino))).await? {
                        Ok(Some(attr)) if attr.ino == ino => {
                            entry.attr = attr;
                            true
                        }
                        // The holder has nothing to add. Most likely it has just given the lease up,
                        // and another look will get one for the asker.
                        Ok(_) => {
                            std::mem::replace(&mut asked_before, true) && self.is_current(&entry)?
                        }
                        Err(_) => {
                            tokio::time::sleep(REDIAL).await;
                            false
                        }
                    }
                }
            };
            if settled {
                return Ok(Entry { exact: true, ..entry });
            }
        }
    }

    /// Adds what Direct writers have done. False if the file may have been cut meanwhile.
    ///
    /// Objects answer at different moments, so one poll can give a size that the file never had.
    /// Two that agree cannot; a file that never stops growing is held still for the last.
    async fn poll_size(&self, entry: &mut Entry, exclusive_grants: u64) -> FsResult<bool> {
        for round in 1..=MAX_POLLS {
            let kind = if round < MAX_POLLS { PollKind::Plain } else { PollKind::Snapshot };
            let (before, stats) = (entry.attr.size, self.poll(&entry.attr, kind).await?);
            if !self.is_current(entry)? {
                let mut state = self.state();
                if state.shards.of(entry.attr.ino).exclusive_grants != exclusive_grants {
                    return Ok(false);
                }
                // It was only extended.
                entry.attr = state.inode(entry.attr.ino)?.attr;
                entry.attr.size = entry.attr.size.max(before);
            }
            for (stripe, stat) in stats {
                entry.attr.absorb(
                    stripe,
                    stat.visible_length,
                    &stat,
                    plait_host::wall_clock().into(),
                );
            }
            if entry.attr.size == before {
                break;
            }
        }
        Ok(true)
    }

    fn is_current(&self, entry: &Entry) -> FsResult<bool> {
        let version = |attr: &Attr| attr.file().map(|file| file.data_version);
        let now = self.state().inode(entry.attr.ino)?;
        Ok(version(&now.attr) == version(&entry.attr))
    }
}
