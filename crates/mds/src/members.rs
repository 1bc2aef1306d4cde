//! Clients and object servers joining, leaving and asking after each other.

use std::sync::atomic::Ordering::SeqCst;

use plait_host::Instant;
use plait_net::Connection;
use plait_proto::cluster::{
    ClientInfo, Register, Registered, Report, Roster, Space, Status, Targets,
};
use plait_proto::lock::WaitId;
use plait_proto::mds::{Attach, Attached, Heartbeat, MAX_BATCH, Pulse, Reclaim};
use plait_proto::storage::Pool;
use plait_proto::{Epoch, FsError, FsResult, SessionId, Stamp};

use crate::state::{Alone, Mds, State};
use crate::targets::list;

/// What a file takes in the store, roughly, for the count of files that would still fit.
const BYTES_PER_FILE: u64 = 1024;
/// The part of a status message that may go to its list of clients.
const CLIENT_LIST_BYTES: usize = 400 << 10;

impl State<'_> {
    pub(crate) fn beat(&self, id: SessionId, call: &Heartbeat) -> FsResult<Pulse> {
        let (mut activity, now) = (self.sessions.get(id)?.activity(), Instant::now());
        if call.working.len() >= MAX_BATCH {
            activity.recalls.values_mut().for_each(|since| *since = now);
        }
        for ino in &call.working {
            activity.recalls.entry(*ino).and_modify(|since| *since = now);
        }
        drop(activity);
        self.mds.boards.lock().record(id, &self.sessions.get(id)?.seat, call, now);
        self.heartbeat(id)
    }

    pub(crate) fn heartbeat(&self, session: SessionId) -> FsResult<Pulse> {
        let caps = self.mds.boards.lock().shares(session);
        let regime = *self.tables.regime.lock();
        let targets = self.mds.targets.read();
        let mut activity = self.sessions.get(session)?.activity();
        if activity.doomed {
            return Err(FsError::Evicted);
        }
        activity.heard = Instant::now();
        Ok(Pulse {
            time: plait_host::wall_clock().into(),
            epoch: self.sessions.pass.epoch,
            lease_budget: self.mds.budget.advice(),
            targets_version: targets.version,
            durable: Stamp(self.mds.durable.load(SeqCst)),
            crowded: targets.crowded.clone(),
            regime,
            caps,
        })
    }

    pub(crate) fn cancel_waits(&self, session: SessionId, only: Option<WaitId>, error: &FsError) {
        self.answer_waits(self.mds.locks.cancel(session, only, error));
    }
}

impl Alone<'_> {
    fn attach(&mut self, connection: &Connection, call: Attach) -> FsResult<Attached> {
        let (mds, now) = (self.mds, Instant::now());
        if self.sessions.of(connection).is_ok() {
            return Err(FsError::BadMessage);
        }
        let session = match call.resume {
            // A client that attaches has stopped trusting its caches.
            Some(session) if self.sessions.get(session)?.activity().doomed => {
                return self.evict(&[session]).and(Err(FsError::Evicted));
            }
            Some(session) => session,
            None if mds.tables.refuses_mounts()? => return Err(FsError::Restored),
            None => {
                let predecessors = self.sessions.predecessors(&call.seat);
                self.evict(&predecessors)?;
                self.sessions_mut().begin(&mds.tables, call.seat, now)?
            }
        };
        self.sessions_mut().connect(session, connection, call.bare_grants, now)?;
        // The client sends its waits again, and may have missed recalls.
        self.cancel_waits(session, None, &FsError::Busy);
        for ino in mds.budget.inodes(session) {
            self.leases(ino).resend_recall(session, ino);
        }
        tracing::info!(%session, peer = %connection.peer(), wire = %connection.wire(), "attached");
        let kept = self.sessions.get(session)?.activity().kept;
        Ok(Attached {
            session,
            term: mds.tuning.session_term,
            must_reclaim: self.sessions.is_awaited(session),
            rolled_back: mds.rolled_back,
            kept,
            pulse: self.heartbeat(session)?,
        })
    }

    pub(crate) fn reclaim(&mut self, session: SessionId, call: &Reclaim) -> FsResult<()> {
        if !self.sessions.is_awaited(session) {
            return Err(FsError::Invalid);
        }
        self.heartbeat(session)?;
        call.holdings.iter().for_each(|held| self.leases(held.ino).reclaim(session, held));
        call.locks.iter().for_each(|lock| self.mds.locks.reclaim(session, lock));
        // The news of a loss may have died with the last run.
        let mut suspects = Vec::from_iter(call.holdings.iter().map(|holding| holding.ino));
        let ledger = self.tables.ledger.lock();
        suspects.retain(|ino| ledger.suspects.contains_key(ino));
        drop(ledger);
        let loss = |ino| Some((ino, self.inode(ino).ok()?.attr.lost));
        let losses = Vec::from_iter(suspects.into_iter().filter_map(loss));
        self.announce_losses(losses);
        if call.last {
            self.sessions_mut().reclaimed(session);
            self.mds.freed.notify_waiters();
        }
        Ok(())
    }

    fn free_holdings(&mut self, session: SessionId) {
        self.answer_waits(self.mds.locks.end_session(session));
        for ino in self.mds.budget.end_session(session) {
            self.leases(ino).revoke(session, ino);
        }
        self.mds.freed.notify_waiters();
    }

    pub(crate) fn evict(&mut self, due: &[SessionId]) -> FsResult<()> {
        let (tables, mut ended) = (self.tables, Vec::new());
        let result = due.iter().try_for_each(|id| {
            let seat = &self.sessions.get(*id)?.seat;
            let (host, mount) = (seat.host.escape_debug(), seat.mount_point.escape_debug());
            tracing::warn!(session = %id, %host, %mount, "evicted");
            ended.push((*id, self.sessions_mut().end(tables, *id)?));
            Ok(())
        });
        if !ended.is_empty() {
            self.sessions_mut().evictions += ended.len() as u64;
            // Before anyone gets their leases: a power loss must not bring them back to claim them.
            tables.alarm.check(tables.store.sync())?;
            for (id, connection) in ended {
                self.free_holdings(id);
                connection.iter().for_each(Connection::close);
            }
        }
        result
    }

    pub(crate) fn detach(&mut self, session: SessionId) -> FsResult<()> {
        let tables = self.tables;
        self.sessions_mut().end(tables, session)?;
        self.free_holdings(session);
        tracing::info!(%session, "detached");
        Ok(())
    }
}

impl Mds {
    pub(crate) async fn attach(&self, connection: &Connection, call: Attach) -> FsResult<Attached> {
        let attached = self.alone().attach(connection, call)?;
        // After a power loss the MDS must wait for every session that may hold a lease.
        self.sync().await?;
        Ok(attached)
    }

    pub(crate) fn roster(&self) -> Roster {
        let sessions = self.sessions.read();
        let mut live: Vec<_> = sessions.all.keys().copied().collect();
        live.push(sessions.pass.session);
        live.sort_unstable();
        Roster { epoch: sessions.pass.epoch, live, horizon: self.tables.session_horizon() }
    }

    pub(crate) fn list_targets(&self) -> Targets {
        let (space, targets) = (self.room.space(), self.targets.read());
        let free_inodes = space.available_bytes / BYTES_PER_FILE;
        let mds = Space { total_inodes: self.tables.files() + free_inodes, free_inodes, ..space };
        let pool = |(name, targets): (&String, &Vec<_>)| Pool {
            name: name.clone(),
            targets: targets.clone(),
        };
        let pools = targets.pools.iter().map(pool).collect();
        Targets { version: targets.version, mds, targets: targets.list(Instant::now()), pools }
    }

    pub(crate) async fn register(
        &self,
        server: &Connection,
        call: Register,
    ) -> FsResult<Registered> {
        let registered =
            self.targets.write().register(&self.tables, server, &call, Instant::now())?;
        let ids = &registered.indexes;
        if call.tenure.is_none() {
            ids.iter().for_each(|id| self.servers.abandon(*id));
        }
        let lossy = ids.iter().zip(&call.targets).filter(|(_, offer)| offer.lost_writes);
        let lossy: Vec<_> = lossy.map(|(id, _)| *id).collect();
        if !lossy.is_empty() {
            self.suspect_files_on(&lossy).await?;
        }
        self.sync().await?;
        let host = call.host.escape_debug();
        tracing::info!(%host, targets = %list(ids), wire = %server.wire(), "registered");
        Ok(registered)
    }

    pub(crate) fn report(&self, server: &Connection, Report(reports): &Report) -> FsResult<Epoch> {
        self.targets.write().report(server, reports, Instant::now())?;
        Ok(self.pass().epoch)
    }

    pub(crate) fn status(&self, asker: &Connection) -> Status {
        let suspects = self.tables.ledger.lock().suspects.len() as u64;
        let sessions = self.sessions.read();
        let mut bytes = 0;
        let clients = sessions.all.iter().map(|(id, session)| ClientInfo {
            session: *id,
            host: session.seat.host.clone(),
            mount_point: session.seat.mount_point.clone(),
            link: session.connection.as_ref().map(|link| (link.peer().to_string(), link.wire())),
            leases: self.budget.count(*id),
        });
        let fits = |client: &ClientInfo| {
            bytes += 100 + client.host.len() + client.mount_point.len();
            bytes < CLIENT_LIST_BYTES
        };
        Status {
            fs: self.tables.fs,
            mds_host: self.host.clone(),
            mds_addresses: self.addresses.get().cloned().unwrap_or_default(),
            wire: asker.wire(),
            recovering: sessions.recovering(),
            targets: self.list_targets(),
            clients: clients.take_while(fits).collect(),
            client_count: sessions.all.len() as u64,
            suspects,
            damage: self.tables.damage().unwrap_or(1),
            restored: self.tables.refuses_mounts() == Ok(true),
        }
    }
}
