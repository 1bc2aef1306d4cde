//! Clients and object servers joining, leaving and asking after each other.

use plait_host::Instant;
use plait_net::Connection;
use plait_proto::cluster::{
    ClientInfo, Register, Registered, Report, Roster, Space, Status, Targets,
};
use plait_proto::mds::{Attach, Attached, Heartbeat, MAX_BATCH, Pulse, Reclaim};
use plait_proto::{Epoch, FsError, FsResult, SessionId};

use crate::state::{Mds, State};

/// What a file takes in the store, roughly, for the count of files that would still fit.
const BYTES_PER_FILE: u64 = 1024;
/// The part of a status message that may go to its list of clients.
const CLIENT_LIST_BYTES: usize = 400 << 10;

impl State {
    pub(crate) fn beat(&mut self, id: SessionId, call: &Heartbeat) -> FsResult<Pulse> {
        let (recalls, now) = (&mut self.sessions.get(id)?.recalls, Instant::now());
        if call.working.len() >= MAX_BATCH {
            recalls.values_mut().for_each(|since| *since = now);
        }
        for ino in &call.working {
            recalls.entry(*ino).and_modify(|since| *since = now);
        }
        self.heartbeat(id)
    }

    pub(crate) fn heartbeat(&mut self, session: SessionId) -> FsResult<Pulse> {
        let session = self.sessions.get(session)?;
        if session.doomed {
            return Err(FsError::Evicted);
        }
        session.heard = Instant::now();
        Ok(Pulse {
            epoch: self.pass.epoch,
            lease_budget: self.leases.budget(),
            targets_version: self.targets.version,
            durable: self.durable,
            crowded: self.targets.crowded.clone(),
        })
    }

    pub(crate) fn roster(&self) -> Roster {
        let mut live: Vec<_> = self.sessions.all.keys().copied().collect();
        live.push(self.pass.session);
        live.sort_unstable();
        Roster { epoch: self.pass.epoch, live, horizon: self.tables.session_horizon() }
    }

    pub(crate) fn list_targets(&self) -> Targets {
        let free_inodes = self.space.available_bytes / BYTES_PER_FILE;
        let mds =
            Space { total_inodes: self.tables.files + free_inodes, free_inodes, ..self.space };
        Targets { version: self.targets.version, mds, targets: self.targets.list(Instant::now()) }
    }
}

impl Mds {
    pub(crate) async fn attach(&self, connection: &Connection, call: Attach) -> FsResult<Attached> {
        let attached = {
            let mut locked = self.lock();
            let state = &mut *locked;
            let now = Instant::now();
            if state.sessions.of(connection).is_ok() {
                return Err(FsError::BadMessage);
            }
            let session = match call.resume {
                // A client that attaches has stopped trusting its caches.
                Some(session) if state.sessions.get(session)?.doomed => {
                    return self.evict(state, &[session]).and(Err(FsError::Evicted));
                }
                Some(session) => session,
                None if state.refuses_mounts()? => return Err(FsError::Restored),
                None => {
                    let predecessors = state.sessions.predecessors(&call.seat);
                    self.evict(state, &predecessors)?;
                    state.sessions.begin(&mut state.tables, call.seat, now)?
                }
            };
            state.sessions.connect(session, connection, now)?;
            // The client sends its waits again, and may have missed recalls.
            state.locks.cancel(session, None, &FsError::Busy);
            state.leases.resend_recalls(session);
            tracing::info!(%session, peer = %connection.peer(), wire = %connection.wire(), "attached");
            Attached {
                session,
                term: self.tuning.session_term,
                must_reclaim: state.sessions.is_awaited(session),
                rolled_back: state.rolled_back,
                kept: state.sessions.get(session)?.kept,
                pulse: state.heartbeat(session)?,
            }
        };
        // After a power loss the MDS must wait for every session that may hold a lease.
        self.sync().await?;
        Ok(attached)
    }

    pub(crate) fn reclaim(
        &self,
        state: &mut State,
        session: SessionId,
        call: &Reclaim,
    ) -> FsResult<()> {
        if !state.sessions.is_awaited(session) {
            return Err(FsError::Invalid);
        }
        state.heartbeat(session)?;
        call.holdings.iter().for_each(|holding| state.leases.reclaim(session, holding));
        call.locks.iter().for_each(|lock| state.locks.reclaim(session, lock));
        // The news of a loss may have died with the last run.
        let mut losses = Vec::new();
        for ino in call.holdings.iter().map(|holding| holding.ino) {
            if state.tables.suspects.contains_key(&ino) {
                losses.extend(state.tables.inode(ino).map(|inode| (ino, inode.attr.lost)));
            }
        }
        self.announce_losses(state, losses);
        if call.last {
            state.sessions.reclaimed(session);
            self.freed.notify_waiters();
        }
        Ok(())
    }

    pub(crate) fn evict(&self, state: &mut State, due: &[SessionId]) -> FsResult<()> {
        let mut ended = Vec::new();
        let result = due.iter().try_for_each(|id| {
            let seat = &state.sessions.get(*id)?.seat;
            tracing::warn!(session = %id, host = ?seat.host, mount = ?seat.mount_point, "evicted");
            ended.push((*id, state.end_session(*id)?));
            Ok(())
        });
        if !ended.is_empty() {
            // Before anyone gets their leases: a power loss must not bring them back to claim them.
            self.alarm.check(self.store.sync())?;
            for (id, connection) in ended {
                state.free_holdings(id);
                connection.iter().for_each(Connection::close);
            }
            self.freed.notify_waiters();
        }
        result
    }

    pub(crate) fn detach(&self, state: &mut State, session: SessionId) -> FsResult<()> {
        state.end_session(session)?;
        state.free_holdings(session);
        self.freed.notify_waiters();
        tracing::info!(%session, "detached");
        Ok(())
    }

    pub(crate) async fn register(
        &self,
        server: &Connection,
        call: Register,
    ) -> FsResult<Registered> {
        let registered = {
            let State { targets, tables, .. } = &mut *self.lock();
            targets.register(tables, server, &call, Instant::now())?
        };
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
        tracing::info!(host = ?call.host, targets = ?ids, wire = %server.wire(), "registered");
        Ok(registered)
    }

    pub(crate) fn report(&self, server: &Connection, Report(spaces): &Report) -> FsResult<Epoch> {
        let mut state = self.lock();
        state.targets.report(server, spaces, Instant::now())?;
        Ok(state.pass.epoch)
    }

    pub(crate) fn status(&self, asker: &Connection) -> Status {
        let state = self.lock();
        let mut bytes = 0;
        let clients = state.sessions.all.iter().map(|(id, session)| ClientInfo {
            session: *id,
            host: session.seat.host.clone(),
            mount_point: session.seat.mount_point.clone(),
            link: session.connection.as_ref().map(|link| (link.peer().to_string(), link.wire())),
            leases: state.leases.count(*id),
        });
        let fits = |client: &ClientInfo| {
            bytes += 100 + client.host.len() + client.mount_point.len();
            bytes < CLIENT_LIST_BYTES
        };
        Status {
            fs: state.tables.fs,
            mds_host: self.host.clone(),
            mds_addresses: self.addresses.get().cloned().unwrap_or_default(),
            wire: asker.wire(),
            recovering: state.sessions.recovering(),
            targets: state.list_targets(),
            clients: clients.take_while(fits).collect(),
            client_count: state.sessions.all.len() as u64,
            suspects: state.tables.suspects.len() as u64,
            restored: state.refuses_mounts() == Ok(true),
        }
    }
}
