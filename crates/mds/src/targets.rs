//! The list of targets: who serves each, where, and how much room it has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::RwLock;
use plait_host::Instant;
use plait_net::{Connection, TargetMap};
use plait_proto::cluster::{
    Backing, MAX_TARGETS, Register, Registered, Space, TargetInfo, TargetReport,
};
use plait_proto::storage::Duty;
use plait_proto::{Attr, FsError, FsResult, Stamp, TargetId};
use rustc_hash::FxHashMap;

use crate::placement::{Candidate, Placement, Pools};
use crate::records::Target;
use crate::settings::Setting;
use crate::tables::{Tables, Txn};

/// A server that has not reported for this long gets no new files.
const SILENCE: Duration = Duration::from_secs(10);
/// One that has missed two reports may be replaced, and excuses a client that cannot reach it.
const LAPSE: Duration = Duration::from_millis(2500);
/// With less room than this, or than a twentieth of its size, clients write through to a target.
const CROWDED_BYTES: u64 = 1 << 30;
/// After a start, servers have this long to register before files are placed without them.
const HEAD_START: Duration = Duration::from_secs(3);
const MAX_RAILS: usize = 8;
pub(crate) const MAX_HOST_BYTES: usize = 300;

struct Known {
    record: Target,
    server: Option<Connection>,
    heard: Instant,
    backing: Backing,
    stalled: bool,
}

/// Indexes, for a log.
pub(crate) fn list(ids: &[TargetId]) -> String {
    Vec::from_iter(ids.iter().map(TargetId::to_string)).join(",")
}

/// Where each target is, for the calls that are made to it.
#[derive(Default)]
pub(crate) struct Addresses {
    by_target: RwLock<FxHashMap<TargetId, Vec<String>>>,
    changes: AtomicU64,
}

impl TargetMap for Addresses {
    fn addresses(&self, target: TargetId) -> Option<Vec<String>> {
        self.by_target.read().get(&target).cloned()
    }

    fn version(&self) -> Option<u64> {
        Some(self.changes.load(SeqCst))
    }
}

pub(crate) struct Targets {
    pub version: Stamp,
    pub placement: Placement,
    pub addresses: Arc<Addresses>,
    /// Sorted.
    pub crowded: Vec<TargetId>,
    pub pools: Pools,
    /// Of those that are not active.
    pub duties: BTreeMap<TargetId, Duty>,
    known: BTreeMap<TargetId, Known>,
    started: Instant,
}

impl Known {
    fn live_server(&self, now: Instant) -> Option<&Connection> {
        self.server.as_ref().filter(|server| !server.is_closed() && now < self.heard + SILENCE)
    }

    fn punctual_server(&self, now: Instant) -> Option<&Connection> {
        self.live_server(now).filter(|_| now < self.heard + LAPSE)
    }
}

impl Targets {
    pub(crate) fn load(tables: &Tables, now: Instant) -> FsResult<Self> {
        let mut targets = Self {
            version: tables.stamp()?,
            placement: Placement::new(plait_host::random()),
            addresses: Arc::default(),
            crowded: Vec::new(),
            pools: Pools::new(),
            duties: BTreeMap::new(),
            known: BTreeMap::new(),
            started: now,
        };
        for item in tables.store.all::<Target>() {
            let (id, record) = tables.alarm.check(item)?;
            targets.insert(
                id,
                Known {
                    record,
                    server: None,
                    heard: now,
                    backing: Backing::default(),
                    stalled: false,
                },
            );
        }
        for setting in tables.alarm.check(Setting::all(&tables.store))? {
            targets.adopt(setting);
        }
        targets.survey(now);
        Ok(targets)
    }

    pub(crate) fn adopt(&mut self, setting: Setting) {
        match setting {
            Setting::Pool(pool) => _ = self.pools.insert(pool.name, pool.targets),
            Setting::Duty(id, Duty::Active) => _ = self.duties.remove(&id),
            Setting::Duty(id, duty) => _ = self.duties.insert(id, duty),
            Setting::Limits(..) | Setting::Cap(..) => {}
        }
    }

    pub(crate) fn duty(&self, id: TargetId) -> Duty {
        self.duties.get(&id).copied().unwrap_or_default()
    }

    fn listed(&self) -> impl Iterator<Item = (&TargetId, &Known)> {
        self.known.iter().filter(|(id, _)| self.duty(**id) != Duty::Removed)
    }

    pub(crate) fn ids(&self) -> impl Iterator<Item = TargetId> {
        self.listed().map(|(id, _)| *id)
    }

    fn insert(&mut self, id: TargetId, known: Known) {
        self.addresses.by_target.write().insert(id, known.record.addresses.clone());
        self.addresses.changes.fetch_add(1, SeqCst);
        self.known.insert(id, known);
    }

    /// The caller syncs the store before the server learns its indexes.
    pub(crate) fn register(
        &mut self,
        tables: &Tables,
        server: &Connection,
        call: &Register,
        now: Instant,
    ) -> FsResult<Registered> {
        let mut texts = call.addresses.iter().chain([&call.host]);
        if !(1..=MAX_RAILS).contains(&call.addresses.len())
            || texts.any(|text| text.len() > MAX_HOST_BYTES)
            || call.targets.len() > MAX_TARGETS as usize
        {
            return Err(FsError::Invalid);
        }
        let mut owners: BTreeMap<_, _> =
            self.known.iter().map(|(id, known)| (*id, known.record.uuid)).collect();
        let mut ids = Vec::new();
        for offer in &call.targets {
            let enrolled = owners.iter().find(|(_, uuid)| **uuid == offer.uuid).map(|(id, _)| *id);
            let promised = |id| call.targets.iter().any(|other| other.index == Some(id));
            let mut free = (0..MAX_TARGETS).map(TargetId).filter(|id| !owners.contains_key(id));
            let id = offer.index.or(enrolled).or_else(|| free.find(|id| !promised(*id)));
            let id = id.filter(|id| id.0 < MAX_TARGETS).ok_or(FsError::Invalid)?;
            if *owners.entry(id).or_insert(offer.uuid) != offer.uuid
                || enrolled.is_some_and(|enrolled| enrolled != id)
                || ids.contains(&id)
            {
                return Err(FsError::TargetIndexTaken(id));
            }
            let known = self.known.get(&id);
            if known.zip(call.tenure).is_some_and(|(known, tenure)| tenure < known.record.tenure) {
                return Err(FsError::Replaced(id));
            }
            // A copy that the network has held up must not displace the one sent after it.
            if known.and_then(|k| k.server.as_ref()).is_some_and(|last| last.id() > server.id()) {
                return Err(FsError::Busy);
            }
            // At the same address it is a restart, whose old connection has yet to time out.
            if known.is_some_and(|known| {
                let expected = known.server.is_none() && now < known.heard + LAPSE;
                (expected
                    || known.punctual_server(now).is_some_and(|other| other.id() != server.id()))
                    && known.record.addresses != call.addresses
                    && call.tenure.is_none()
            }) {
                return Err(FsError::TargetServedElsewhere(id));
            }
            ids.push(id);
        }
        let tenure = call.tenure.map_or_else(|| tables.stamp(), Ok)?;
        let records = call.targets.iter().map(|offer| Target {
            uuid: offer.uuid,
            host: call.host.clone(),
            addresses: call.addresses.clone(),
            space: offer.space,
            tenure,
        });
        let mut txn = Txn::default();
        ids.iter().zip(records.clone()).for_each(|(id, record)| txn.put(id, &record));
        tables.commit(txn)?;
        for ((id, record), offer) in ids.iter().zip(records).zip(&call.targets) {
            let (server, backing) = (Some(server.clone()), offer.backing);
            self.insert(*id, Known { record, server, heard: now, backing, stalled: false });
        }
        self.version = tables.stamp()?;
        self.survey(now);
        Ok(Registered { indexes: ids, tenure })
    }

    pub(crate) fn report(
        &mut self,
        server: &Connection,
        reports: &[TargetReport],
        now: Instant,
    ) -> FsResult<()> {
        for TargetReport { id, space, stalled } in reports {
            let serves = |known: &&mut Known| {
                known.server.as_ref().is_some_and(|other| other.id() == server.id())
            };
            let known = self.known.get_mut(id).filter(serves).ok_or(FsError::UnknownTarget(*id))?;
            (known.record.space, known.stalled, known.heard) = (*space, *stalled, now);
        }
        Ok(())
    }

    /// Brings placement up to date.
    pub(crate) fn survey(&mut self, now: Instant) {
        let mut ranks = FxHashMap::<&[String], usize>::default();
        let candidates = self.listed().map(|(id, known)| {
            let rank = ranks.entry(&known.record.addresses).or_default();
            *rank += 1;
            let expected = known.server.is_none() && now < self.started + HEAD_START;
            let up = expected || known.live_server(now).is_some() && !known.stalled;
            let draining = self.duty(*id) == Duty::Draining;
            Candidate { id: *id, up, draining, space: known.record.space, rank: *rank }
        });
        let candidates = candidates.collect();
        self.placement.survey(candidates, &self.pools);
        let crowded =
            |space: Space| space.available_bytes < CROWDED_BYTES.min(space.total_bytes / 20);
        let known = self.listed().filter(|(_, known)| crowded(known.record.space));
        self.crowded = known.map(|(id, _)| *id).collect();
    }

    pub(crate) fn is_up(&self, id: TargetId, now: Instant) -> bool {
        self.known.get(&id).is_some_and(|known| known.live_server(now).is_some())
    }

    /// Whether the target has just been heard from, and its disk answers.
    pub(crate) fn answers(&self, id: TargetId, now: Instant) -> bool {
        let known = self.known.get(&id);
        known.is_some_and(|known| known.punctual_server(now).is_some() && !known.stalled)
    }

    /// Whether every target that may have objects of the inode answers.
    pub(crate) fn serve(&self, attr: &Attr, now: Instant) -> bool {
        attr.stripes().all(|stripe| self.answers(stripe.target, now))
    }

    /// A target that does not answer, of those that work on the file may need. A small file needs
    /// the one that it would be promoted to.
    pub(crate) fn absent(&self, attr: &Attr, now: Instant) -> Option<TargetId> {
        let first = attr.file().map(|file| file.layout.stripe_at(0));
        let mut targets = first.into_iter().chain(attr.stripes()).map(|stripe| stripe.target);
        targets.find(|target| !self.answers(*target, now))
    }

    pub(crate) fn list(&self, now: Instant) -> Vec<TargetInfo> {
        let info = |(id, known): (&TargetId, &Known)| TargetInfo {
            id: *id,
            host: known.record.host.clone(),
            addresses: known.record.addresses.clone(),
            wire: known.live_server(now).map(Connection::wire),
            tenure: known.record.tenure,
            space: known.record.space,
            backing: known.backing,
            stalled: known.stalled && known.live_server(now).is_some(),
            duty: self.duty(*id),
        };
        self.listed().map(info).collect()
    }
}
