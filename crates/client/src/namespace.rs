//! Looking names up, and changing them.

use std::sync::Arc;

use bytes::Bytes;
use plait_proto::change::{Make, New, Op, Place, Remove, Rename, RenameMode, SetAttr, SetXattr};
use plait_proto::mds::{Found, Lookup};
use plait_proto::rights::Caller;
use plait_proto::{Attr, Cookie, Entry, FsError, FsResult, Ino, Kind, Lease};

use crate::names::{Meaning, Names};
use crate::node::{Node, State};
use crate::{Client, Described, DirEntry};

/// The inode that a name stands for.
pub(crate) enum Named {
    Exact(Described),
    /// A writer may have moved the size and times on.
    Inexact(Attr),
}

fn meaning(entry: &Entry) -> Meaning {
    Some((entry.attr.ino, entry.attr.kind()))
}

/// The names that `op` changes.
fn places(op: &Op) -> Vec<Place> {
    match op {
        Op::Make(Make { dir, name: Some(name), .. }) => {
            vec![Place { dir: *dir, name: name.clone() }]
        }
        Op::Link { place, .. } | Op::Remove(Remove { place, .. }) => vec![place.clone()],
        Op::Rename(Rename { from, to, .. }) => vec![from.clone(), to.clone()],
        _ => Vec::new(),
    }
}

/// While this lasts, a name is not answered from the cache, nor vouched for to the one above.
struct Changing(Arc<Node>, Cookie);

impl Changing {
    fn new(dir: Arc<Node>, cookie: Cookie) -> Self {
        dir.state.lock().changing.push(cookie);
        Self(dir, cookie)
    }
}

impl Drop for Changing {
    fn drop(&mut self) {
        let changing = &mut self.0.state.lock().changing;
        changing.iter().position(|other| *other == self.1).map(|at| changing.swap_remove(at));
    }
}

/// While this lasts, an inode's attributes are not answered from the cache, nor kept above it.
struct Altering(Arc<Node>);

impl Drop for Altering {
    fn drop(&mut self) {
        self.0.state.lock().altering -= 1;
    }
}

/// What a change does to its names, given the entries of its reply.
#[derive(Clone, Copy)]
enum Effect {
    Names,
    Frees,
    Moves { exchange: bool },
}

impl Effect {
    fn of(op: &Op) -> Self {
        match op {
            Op::Remove(_) => Self::Frees,
            Op::Rename(rename) => Self::Moves { exchange: rename.mode == RenameMode::Exchange },
            _ => Self::Names,
        }
    }

    /// In the order of [`places`].
    fn meanings(self, entries: &[Entry]) -> [Meaning; 2] {
        let [first, second] = [0, 1].map(|n| entries.get(n).and_then(meaning));
        match self {
            Self::Names => [first, None],
            Self::Frees => [None, None],
            // Renaming a file onto another of its own names does nothing.
            Self::Moves { exchange } if exchange || first == second => [second, first],
            Self::Moves { .. } => [None, first],
        }
    }
}

impl Client {
    fn cached_name(&self, place: &Place, cookie: Cookie) -> Option<Meaning> {
        self.session.trust()?;
        let dir = self.table.find(place.dir)?;
        let mut state = dir.state.lock();
        state.name_uses = state.name_uses.wrapping_add(1);
        // Others may already see a change of ours whose reply we do not have yet.
        state.live_lease().filter(|_| !state.changing.contains(&cookie))?;
        state.names.get(cookie, place.name.as_bytes())
    }

    /// A listed inode, if leases show that the name still stands for it. `dir` must have a hold.
    pub fn cached_child(&self, dir: &Described, entry: &DirEntry) -> Option<Described> {
        let mut state = dir.keep.as_ref()?.1.node.state.lock();
        state.name_uses = state.name_uses.wrapping_add(1);
        state.live_lease().filter(|_| !state.changing.contains(&entry.cookie))?;
        state.names.get(entry.cookie, entry.name)?.filter(|(ino, _)| *ino == entry.ino)?;
        drop(state);
        self.cached(entry.ino)
    }

    pub async fn lookup(&self, place: Place) -> FsResult<Described> {
        match self.find_name(place).await? {
            Named::Exact(described) => Ok(described),
            Named::Inexact(attr) => self.getattr(attr.ino).await,
        }
    }

    pub(crate) async fn find_name(&self, place: Place) -> FsResult<Named> {
        let cookie = place.name.cookie(self.fs);
        if let Some(meaning) = self.cached_name(&place, cookie) {
            let (ino, _) = meaning.ok_or(FsError::NotFound)?;
            if let Some(described) = self.cached(ino) {
                return Ok(Named::Exact(described));
            }
        }
        let call = Lookup(place);
        let answer = self.ask(&call).await?;
        let Found { dir, child } = answer.reply;
        let (parent, to_list) = self.absorb(&dir, answer.origin, false, |node, state, _| {
            let holds = state.names_hold(dir.stamp);
            if holds {
                state.names.set(cookie, &call.0.name, child.as_ref().and_then(meaning));
            }
            (node.clone(), holds && self.count_lookup(state))
        });
        if to_list {
            self.list_ahead(parent.clone());
        }
        let child = child.ok_or(FsError::NotFound)?;
        let (ino, mut is_news) = (child.attr.ino, false);
        let inexact = (!child.exact).then(|| child.attr.clone());
        let found = |state: &mut State| is_news = state.found_in(parent.ino);
        let described = self.absorb_answer(child, answer.payload, answer.origin, found);
        if is_news {
            self.add_siblings(&mut parent.state.lock(), [ino]);
        }
        described.map(Named::Exact).or(inexact.map(Named::Inexact)).ok_or(FsError::BadMessage)
    }

    /// Marks the inodes whose owner, mode, ACL or link count `op` is about to change.
    fn begin_altering(&self, op: &Op, places: &[(Arc<Node>, Cookie, Place)]) -> Vec<Altering> {
        let mut inos = Vec::new();
        match op {
            Op::SetAttr(SetAttr { ino, .. })
            | Op::SetXattr(SetXattr { ino, .. })
            | Op::SetLayout { ino, .. }
            | Op::Link { ino, .. } => inos.push(*ino),
            Op::Make(Make { dir, what: New::Directory, .. }) => inos.push(*dir),
            Op::Remove(_) | Op::Rename(_) => {
                for (dir, cookie, place) in places {
                    let known = dir.state.lock().names.get(*cookie, place.name.as_bytes());
                    let Some((ino, kind)) = known.flatten() else { continue };
                    inos.push(ino);
                    if kind == Kind::Directory {
                        inos.extend(places.iter().map(|(dir, ..)| dir.ino));
                    }
                }
            }
            _ => {}
        }
        inos.sort_unstable();
        inos.dedup();
        let begin = |ino| {
            let node = self.table.get(ino);
            node.state.lock().altering += 1;
            self.attr_changed(ino);
            Altering(node)
        };
        inos.into_iter().map(begin).collect()
    }

    /// Sends a change, and brings the caches into line with it: the MDS recalls everyone but us.
    pub(crate) async fn change(&self, op: Op, payload: &[Bytes]) -> FsResult<Vec<Entry>> {
        let (effect, is_simple) = (Effect::of(&op), matches!(op, Op::Make(_) | Op::Remove(_)));
        let made = if let Op::Make(make) = &op { Some(make.what.clone()) } else { None };
        let places: Vec<_> = (places(&op).into_iter())
            .map(|place| (self.table.get(place.dir), place.name.cookie(self.fs), place))
            .collect();
        let changing = Vec::from_iter(
            places.iter().map(|(dir, cookie, _)| Changing::new(dir.clone(), *cookie)),
        );
        let altering = self.begin_altering(&op, &places);
        let result = self.send_change(op, payload).await.map(|answer| {
            let (entries, replayed) = (answer.reply.entries, answer.reply.replayed);
            let allowance = answer.reply.allowance;
            let meanings = effect.meanings(&entries);
            let mut new_sibling = None;
            for (n, entry) in entries.iter().enumerate() {
                let is_held = self.absorb(entry, answer.origin, true, |node, state, accepted| {
                    match made.as_ref().filter(|_| n == 0 && accepted && !replayed) {
                        Some(New::File(open)) if entry.grant == Some(Lease::Exclusive) => {
                            state.reported = *open;
                            state.endow(allowance);
                        }
                        Some(New::Directory) if state.names_hold(entry.stamp) => {
                            state.names.mark_listed(Cookie::START, Cookie::END);
                        }
                        _ => {}
                    }
                    match places.first().filter(|_| made.is_some()) {
                        Some((dir, ..)) if dir.ino == node.ino => {
                            self.add_siblings(state, new_sibling);
                        }
                        Some((dir, ..)) if state.found_in(dir.ino) => new_sibling = Some(node.ino),
                        _ => {}
                    }
                    let mine =
                        places.iter().zip(meanings).filter(|((dir, ..), _)| dir.ino == node.ino);
                    for ((_, cookie, place), meaning) in mine {
                        if !replayed && state.names_hold(entry.stamp) {
                            state.names.set(*cookie, &place.name, meaning);
                        } else {
                            state.names = Names::default();
                        }
                        state.changed_at = state.changed_at.max(entry.stamp);
                    }
                    state.holds > 0
                });
                // The cache above may have had other inodes in mind than the names stood for, or
                // be about to take in attributes that it was given before the change.
                let is_marked = altering.iter().any(|marked| marked.0.ino == entry.attr.ino);
                if !places.is_empty() && (n > 0 || made.is_none()) && !is_marked {
                    // Whoever has a hold may be about to show the attributes from before.
                    let is_parent = is_simple && places[0].0.ino == entry.attr.ino && !is_held;
                    match self.above.get() {
                        Some(above) if is_parent => above.name_changed(entry.attr.ino),
                        _ => self.attr_changed(entry.attr.ino),
                    }
                }
            }
            entries
        });
        drop((changing, altering));
        result
    }

    /// The first inode that a change touched, as it was then or later.
    async fn subject(&self, dir: Ino, op: Op) -> FsResult<Attr> {
        let entry = self.change(op, &[]).await?.into_iter().next();
        // A replayed reply leaves out an inode that has been deleted since. `Stale` would have the
        // kernel make the change a second time.
        let entry = entry.filter(|entry| entry.attr.ino != dir).ok_or(FsError::AlreadyDeleted)?;
        if entry.exact {
            return Ok(entry.attr);
        }
        match self.getattr(entry.attr.ino).await {
            Err(FsError::Stale) => Err(FsError::AlreadyDeleted),
            found => Ok(found?.attr),
        }
    }

    pub async fn make(&self, make: Make) -> FsResult<Attr> {
        self.subject(make.dir, Op::Make(make)).await
    }

    pub async fn link(&self, caller: Caller, ino: Ino, place: Place) -> FsResult<Attr> {
        // A file without a name may go to another project, whose limit must see all that it holds.
        if let Some(node) = self.regime().and_then(|_| self.table.peek(ino)) {
            self.flush_all(&node).await;
        }
        self.subject(place.dir, Op::Link { ino, place, caller }).await
    }

    pub async fn remove(&self, remove: Remove) -> FsResult<()> {
        self.change(Op::Remove(remove), &[]).await.map(drop)
    }

    pub async fn rename(&self, rename: Rename) -> FsResult<()> {
        // From now, since a caller that is killed during the flush no longer locks the directories.
        let _changing = [&rename.from, &rename.to]
            .map(|place| Changing::new(self.table.get(place.dir), place.name.cookie(self.fs)));
        // It may go to another project, whose limit must see what we have written to it.
        let counts = self.regime().is_some() && rename.from.dir != rename.to.dir;
        if counts && !self.data.unflushed.lock().is_empty() {
            let swapped = (rename.mode == RenameMode::Exchange).then_some(&rename.to);
            for place in std::iter::once(&rename.from).chain(swapped) {
                let moved = Box::pin(self.lookup(place.clone())).await.map(|found| found.attr.ino);
                if let Some(node) = moved.ok().and_then(|ino| self.table.peek(ino)) {
                    self.flush_all(&node).await;
                }
            }
        }
        self.change(Op::Rename(rename), &[]).await.map(drop)
    }
}
