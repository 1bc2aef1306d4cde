//! The list of targets: who serves each, where, and how much room it has.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::RwLock;
use plait_net::{Connection, TargetMap};
use plait_proto::cluster::{MAX_TARGETS, Register, Space, TargetInfo};
use plait_proto::{FsError, FsResult, Stamp, TargetId};
use rustc_hash::FxHashMap;

use crate::placement::{Candidate, Placement};
use crate::records::Target;
use crate::tables::{Tables, Txn};

/// A server that has not reported for this long gets no new files.
const SILENCE: Duration = Duration::from_secs(10);
/// After a start, servers have this long to register before files are placed without them.
const HEAD_START: Duration = Duration::from_secs(3);
const MAX_RAILS: usize = 8;
pub(crate) const MAX_HOST_BYTES: usize = 300;

struct Known {
    record: Target,
    server: Option<Connection>,
    heard: Instant,
}

/// Where each target is, for those who do not hold the server's lock.
#[derive(Default)]
pub(crate) struct Addresses(RwLock<FxHashMap<TargetId, Vec<String>>>);

impl TargetMap for Addresses {
    fn addresses(&self, target: TargetId) -> Option<Vec<String>> {
        self.0.read().get(&target).cloned()
    }
}

pub(crate) struct Targets {
    pub version: Stamp,
    pub placement: Placement,
    pub addresses: Arc<Addresses>,
    known: BTreeMap<TargetId, Known>,
    started: Instant,
}

impl Known {
    fn live_server(&self, now: Instant) -> Option<&Connection> {
        self.server.as_ref().filter(|server| !server.is_closed() && now < self.heard + SILENCE)
    }
}

impl Targets {
    pub(crate) fn load(tables: &mut Tables, now: Instant) -> FsResult<Self> {
        let mut targets = Self {
            version: tables.stamp()?,
            placement: Placement::new(fastrand::u64(..)),
            addresses: Arc::default(),
            known: BTreeMap::new(),
            started: now,
        };
        for item in tables.store.all::<Target>() {
            let (id, record) = tables.alarm.check(item)?;
            targets.insert(id, Known { record, server: None, heard: now });
        }
        targets.survey(now);
        Ok(targets)
    }

    fn insert(&mut self, id: TargetId, known: Known) {
        self.addresses.0.write().insert(id, known.record.addresses.clone());
        self.known.insert(id, known);
    }

    /// The caller syncs the store before the server learns its indexes.
    pub(crate) fn register(
        &mut self,
        tables: &mut Tables,
        server: &Connection,
        call: &Register,
        now: Instant,
    ) -> FsResult<Vec<TargetId>> {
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
            // At the same address it is a restart, whose old connection has yet to time out.
            if self.known.get(&id).is_some_and(|known| {
                known.live_server(now).is_some_and(|other| other.id() != server.id())
                    && known.record.addresses != call.addresses
            }) {
                return Err(FsError::TargetServedElsewhere(id));
            }
            ids.push(id);
        }
        let records = call.targets.iter().map(|offer| Target {
            uuid: offer.uuid,
            host: call.host.clone(),
            addresses: call.addresses.clone(),
            space: offer.space,
        });
        let mut txn = Txn::default();
        ids.iter().zip(records.clone()).for_each(|(id, record)| txn.put(id, &record));
        tables.commit(txn)?;
        for (id, record) in ids.iter().zip(records) {
            self.insert(*id, Known { record, server: Some(server.clone()), heard: now });
        }
        self.version = tables.stamp()?;
        self.survey(now);
        Ok(ids)
    }

    pub(crate) fn report(
        &mut self,
        server: &Connection,
        spaces: &[(TargetId, Space)],
        now: Instant,
    ) -> FsResult<()> {
        for (id, space) in spaces {
            let serves = |known: &&mut Known| {
                known.server.as_ref().is_some_and(|other| other.id() == server.id())
            };
            let known = self.known.get_mut(id).filter(serves).ok_or(FsError::UnknownTarget(*id))?;
            known.record.space = *space;
            known.heard = now;
        }
        Ok(())
    }

    /// Brings placement up to date.
    pub(crate) fn survey(&mut self, now: Instant) {
        let mut ranks = FxHashMap::<&[String], usize>::default();
        let candidates = self.known.iter().map(|(id, known)| {
            let rank = ranks.entry(&known.record.addresses).or_default();
            *rank += 1;
            let expected = known.server.is_none() && now < self.started + HEAD_START;
            let up = expected || known.live_server(now).is_some();
            Candidate { id: *id, up, space: known.record.space, rank: *rank }
        });
        self.placement.survey(candidates.collect());
    }

    pub(crate) fn is_up(&self, id: TargetId, now: Instant) -> bool {
        self.known.get(&id).is_some_and(|known| known.live_server(now).is_some())
    }

    pub(crate) fn list(&self, now: Instant) -> Vec<TargetInfo> {
        let info = |(id, known): (&TargetId, &Known)| TargetInfo {
            id: *id,
            host: known.record.host.clone(),
            addresses: known.record.addresses.clone(),
            wire: known.live_server(now).map(Connection::wire),
            space: known.record.space,
        };
        self.known.iter().map(info).collect()
    }
}
