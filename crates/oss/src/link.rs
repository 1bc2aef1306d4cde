//! The connection to the MDS: registering, reporting, and fetching the roster.

use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use futures_util::future::select_all;
use plait_net::limits::HEARTBEAT_PATIENCE;
use plait_net::{CallError, Connection, Key, NetError, Network};
use plait_proto::cluster::{
    FreeSpace, GetRoster, Offer, Register, Registered, Report, Space, TargetReport,
};
use plait_proto::{FsError, FsId, Stamp, TargetId};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior};

use crate::Error;
use crate::address::advertised;
use crate::disk::{self, Volume};
use crate::fence::Fence;
use crate::health::Health;
use crate::label::Member;

/// Short, since a restarted MDS makes no use of a target until it has registered again.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(200);
const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// A disk that takes longer to give its free space is reported with its last figures.
const GAUGE_PATIENCE: Duration = Duration::from_millis(200);
/// A disk that has not given its free space for this many reports counts as stalled.
const STALL_REPORTS: u32 = 5;

pub(crate) struct Link {
    pub(crate) net: Network,
    pub(crate) key: Key,
    pub(crate) mds: Vec<String>,
    pub(crate) fs: FsId,
    pub(crate) host: String,
    pub(crate) listening: Vec<SocketAddr>,
    pub(crate) advertise: Vec<String>,
    pub(crate) fence: Arc<Fence>,
    pub(crate) gauges: Vec<Gauge>,
    /// `None` until the MDS has given us the targets.
    pub(crate) tenure: Option<Stamp>,
    /// Whether the MDS has us now, for monitoring.
    pub(crate) registered: Arc<AtomicBool>,
}

/// What is reported of a target.
pub(crate) struct Gauge {
    store: Arc<dyn Volume>,
    health: Arc<Health>,
    last: Space,
    /// At most one, however long the disk hangs.
    reading: Option<JoinHandle<std::io::Result<Space>>>,
    /// The reports that have gone without that reading.
    missed: u32,
    failing: bool,
}

impl Gauge {
    pub(crate) fn new(member: &Member) -> Self {
        let (store, health) = (member.store.clone(), member.health.clone());
        Self { store, health, last: member.space, reading: None, missed: 0, failing: false }
    }

    fn report(&self, id: TargetId) -> TargetReport {
        let stalled = self.health.is_stalled() || self.missed >= STALL_REPORTS;
        TargetReport { id, space: self.last, stalled }
    }

    fn start_reading(&mut self) {
        let store = self.store.clone();
        self.reading.get_or_insert_with(|| disk::offload(move || store.space()));
    }

    async fn finish_reading(&mut self, deadline: Instant) {
        let Some(reading) = &mut self.reading else { return };
        self.missed = self.missed.saturating_add(1);
        let Ok(read) = tokio::time::timeout_at(deadline, reading).await else { return };
        (self.reading, self.missed) = (None, 0);
        match read.unwrap_or_else(|lost| Err(lost.into())) {
            Ok(space) => (self.last, self.failing) = (space, false),
            Err(error) => {
                if !std::mem::replace(&mut self.failing, true) {
                    let path = self.store.path().display();
                    tracing::error!("{path}: cannot read the free space: {error}; check its disk");
                }
                // Keeps new files away.
                self.last.available_bytes = 0;
            }
        }
    }
}

impl Link {
    pub(crate) async fn connect(&self) -> Result<Connection, NetError> {
        self.net.connect(&self.mds, Some(self.fs), &self.key, None).await
    }

    pub(crate) async fn fetch_roster(&self, mds: &Connection) -> Result<(), CallError> {
        self.fence.install(mds.call(&GetRoster).await?);
        Ok(())
    }

    /// Also reports the targets that may have lost writes.
    pub(crate) async fn register(
        &mut self,
        mds: &Connection,
        members: &[Member],
    ) -> Result<Vec<TargetId>, CallError> {
        let losses: Vec<_> = members.iter().map(|member| member.health.unreported()).collect();
        let offer = |((member, gauge), loss): ((&Member, &Gauge), &Option<u64>)| Offer {
            uuid: member.label.uuid,
            index: member.label.offered_index(),
            space: gauge.last,
            backing: member.backing,
            lost_writes: loss.is_some(),
        };
        let call = Register {
            host: self.host.clone(),
            addresses: advertised(&self.advertise, &self.listening, mds.local().ip()),
            targets: members.iter().zip(&self.gauges).zip(&losses).map(offer).collect(),
            tenure: self.tenure,
        };
        let Registered { indexes, tenure } = mds.call(&call).await?;
        self.tenure = Some(tenure);
        self.registered.store(true, Relaxed);
        for (member, loss) in members.iter().zip(losses) {
            member.health.reported(loss.unwrap_or(0));
        }
        Ok(indexes)
    }

    /// Stays in touch with the MDS, starting on `mds`, where `members` are registered as `ids`.
    /// Ends only if the MDS gives the targets to someone else.
    pub(crate) async fn keep(
        mut self,
        mut mds: Closing,
        members: Vec<Member>,
        ids: Vec<TargetId>,
    ) -> Error {
        loop {
            let next = self.attend(mds, &members, &ids).await;
            self.registered.store(false, Relaxed);
            mds = match self.rejoin(next, &members, &ids).await {
                Ok(mds) => mds,
                Err(error) => return error,
            };
            tracing::info!("registered again with the MDS at {}", mds.0.peer());
        }
    }

    async fn rejoin(
        &mut self,
        mut next: Option<Closing>,
        members: &[Member],
        ids: &[TargetId],
    ) -> Result<Closing, Error> {
        let (mut logged, mut met_older) = (None, false);
        loop {
            let mds = match next.take() {
                Some(mds) => mds,
                None => {
                    Closing(self.net.reconnect(&self.mds, None, (self.fs, &self.key), None).await)
                }
            };
            let attempt = async {
                let roster = mds.0.call(&GetRoster).await?;
                // Its evictions would fence nobody here.
                if self.fence.is_past(roster.epoch) {
                    return Ok(None);
                }
                self.fence.install(roster);
                self.register(&mds.0, members).await.map(Some)
            };
            match attempt.await {
                Ok(Some(given)) if given == ids => return Ok(mds),
                Ok(Some(_)) => return Err(Error::WrongIndexes),
                Ok(None) if std::mem::replace(&mut met_older, true) => {}
                Ok(None) => tracing::error!(
                    "not registering with the MDS at {}: it is behind one that this server has \
                     met; if it was restored with a wrong clock, restore it again, or else \
                     restart every object server and mount",
                    mds.0.peer()
                ),
                Err(CallError::Remote(
                    refusal @ (FsError::TargetIndexTaken(_) | FsError::Replaced(_)),
                )) => {
                    return Err(Error::Refused(refusal));
                }
                Err(error) if logged.as_ref() == Some(&error) => {}
                Err(error) => {
                    tracing::warn!("cannot register with the MDS yet: {}", logged.insert(error));
                }
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Reports, fetches rosters and asks for space until it is time to register again, on the
    /// connection returned or else on a new one.
    async fn attend(
        &mut self,
        mds: Closing,
        members: &[Member],
        ids: &[TargetId],
    ) -> Option<Closing> {
        let fence = self.fence.clone();
        let rosters = async {
            loop {
                fence.outdated().await;
                match mds.0.call(&GetRoster).await {
                    Ok(roster) => fence.install(roster),
                    Err(error) => return error,
                }
            }
        };
        let freeing = async {
            loop {
                if let Err(error) = fence.free_space.run_next(mds.0.call(&FreeSpace)).await {
                    return error;
                }
            }
        };
        let losses =
            select_all(members.iter().map(|member| Box::pin(member.health.news.notified())));
        let cause = tokio::select! {
            biased;
            () = mds.0.closed() => "the connection closed".into(),
            error = rosters => error.to_string(),
            error = freeing => error.to_string(),
            moved = self.report(&mds.0, ids) => match moved {
                Ok(elsewhere) => return Some(Closing(elsewhere)),
                Err(error) => error.to_string(),
            },
            _ = losses => return Some(mds),
        };
        tracing::warn!("lost the MDS ({cause}); still serving, and trying to reach it");
        None
    }

    /// Until that fails, or the MDS is silent here and answers at another address.
    async fn report(
        &mut self,
        mds: &Connection,
        ids: &[TargetId],
    ) -> Result<Connection, CallError> {
        let mut ticks = tokio::time::interval(REPORT_PERIOD);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        loop {
            ticks.tick().await;
            self.gauges.iter_mut().for_each(Gauge::start_reading);
            let deadline = Instant::now() + GAUGE_PATIENCE;
            for gauge in &mut self.gauges {
                gauge.finish_reading(deadline).await;
            }
            let report =
                Report(ids.iter().zip(&self.gauges).map(|(id, gauge)| gauge.report(*id)).collect());
            let elsewhere = async {
                tokio::time::sleep(HEARTBEAT_PATIENCE).await;
                self.net.reconnect(&self.mds, Some(mds.peer()), (self.fs, &self.key), None).await
            };
            tokio::select! {
                biased;
                answer = mds.call(&report) => match answer {
                    Ok(epoch) => self.fence.heard_of(epoch),
                    Err(CallError::Remote(FsError::Busy)) => {}
                    Err(error) => return Err(error),
                },
                connection = elsewhere => return Ok(connection),
            }
        }
    }
}

/// Closes the connection however its user ends, so the MDS sees at once that the targets are down.
pub(crate) struct Closing(pub(crate) Connection);

impl Drop for Closing {
    fn drop(&mut self) {
        self.0.close();
    }
}
