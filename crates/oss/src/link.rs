//! The connection to the MDS: registering, reporting, and fetching the roster.

use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use plait_net::{CallError, Connection, Key, NetError, Network};
use plait_proto::cluster::{GetRoster, Offer, Register, Report, Space};
use plait_proto::{FsError, FsId, TargetId};
use tokio::task::JoinHandle;
use tokio::time::{Instant, MissedTickBehavior};

use crate::Error;
use crate::address::advertised;
use crate::disk::{self, Store};
use crate::fence::Fence;
use crate::label::Member;

/// Short, since a restarted MDS makes no use of a target until it has registered again.
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(200);
const REPORT_PERIOD: Duration = Duration::from_secs(1);
/// A disk that takes longer to give its free space is reported with its last figures.
const GAUGE_PATIENCE: Duration = Duration::from_millis(200);
/// The MDS may take our own dead connection for a rival until its keepalive ends it. A rival
/// that outlasts this is real, and two servers of one target would split its data.
const RIVAL_PATIENCE: Duration = Duration::from_secs(120);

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
}

/// A target's free space.
pub(crate) struct Gauge {
    store: Arc<Store>,
    last: Space,
    /// At most one, however long the disk hangs.
    reading: Option<JoinHandle<std::io::Result<Space>>>,
    failing: bool,
}

impl Gauge {
    pub(crate) fn new(member: &Member) -> Self {
        Self { store: member.store.clone(), last: member.space, reading: None, failing: false }
    }

    fn start_reading(&mut self) {
        let store = self.store.clone();
        self.reading.get_or_insert_with(|| disk::offload(move || store.space()));
    }

    async fn finish_reading(&mut self, deadline: Instant) {
        let Some(reading) = &mut self.reading else { return };
        let Ok(read) = tokio::time::timeout_at(deadline, reading).await else { return };
        self.reading = None;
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

    pub(crate) async fn register(
        &self,
        mds: &Connection,
        members: &[Member],
    ) -> Result<Vec<TargetId>, CallError> {
        let offer = |(member, gauge): (&Member, &Gauge)| Offer {
            uuid: member.label.uuid,
            index: member.label.offered_index(),
            space: gauge.last,
        };
        mds.call(&Register {
            host: self.host.clone(),
            addresses: advertised(&self.advertise, &self.listening, mds.local().ip()),
            targets: members.iter().zip(&self.gauges).map(offer).collect(),
        })
        .await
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
            let cause = self.attend(&mds.0, &ids).await;
            drop(mds);
            tracing::warn!("lost the MDS ({cause}); still serving, and trying to reach it");
            mds = match self.rejoin(&members, &ids).await {
                Ok(mds) => mds,
                Err(error) => return error,
            };
            tracing::info!("registered again with the MDS at {}", mds.0.peer());
        }
    }

    async fn rejoin(&self, members: &[Member], ids: &[TargetId]) -> Result<Closing, Error> {
        let mut rival_since = None;
        let mut logged = String::new();
        loop {
            let attempt = async {
                let mds = Closing(self.connect().await.map_err(CallError::Link)?);
                self.fetch_roster(&mds.0).await?;
                Ok((self.register(&mds.0, members).await?, mds))
            };
            let error = match attempt.await {
                Ok((given, mds)) if given == ids => return Ok(mds),
                Ok(_) => return Err(Error::WrongIndexes),
                Err(error) => error,
            };
            match &error {
                CallError::Remote(refusal @ FsError::TargetIndexTaken(_)) => {
                    return Err(Error::Refused(refusal.clone()));
                }
                CallError::Remote(refusal @ FsError::TargetServedElsewhere(_)) => {
                    if rival_since.get_or_insert_with(Instant::now).elapsed() > RIVAL_PATIENCE {
                        return Err(Error::Refused(refusal.clone()));
                    }
                }
                _ => rival_since = None,
            }
            let text = error.to_string();
            if text != logged {
                tracing::warn!("cannot register with the MDS yet: {text}");
                logged = text;
            }
            tokio::time::sleep(RETRY_PAUSE).await;
        }
    }

    /// Reports and fetches rosters until the connection fails, and says why it did.
    async fn attend(&mut self, mds: &Connection, ids: &[TargetId]) -> String {
        let fence = &self.fence;
        let rosters = async {
            loop {
                fence.outdated().await;
                match mds.call(&GetRoster).await {
                    Ok(roster) => fence.install(roster),
                    Err(error) => return error,
                }
            }
        };
        tokio::select! {
            error = rosters => error.to_string(),
            error = report(mds, ids, &mut self.gauges, fence) => error.to_string(),
            () = mds.closed() => "the connection closed".into(),
        }
    }
}

async fn report(
    mds: &Connection,
    ids: &[TargetId],
    gauges: &mut [Gauge],
    fence: &Fence,
) -> CallError {
    let mut ticks = tokio::time::interval(REPORT_PERIOD);
    ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        ticks.tick().await;
        gauges.iter_mut().for_each(Gauge::start_reading);
        let deadline = Instant::now() + GAUGE_PATIENCE;
        for gauge in &mut *gauges {
            gauge.finish_reading(deadline).await;
        }
        let spaces = ids.iter().copied().zip(gauges.iter().map(|gauge| gauge.last)).collect();
        match mds.call(&Report(spaces)).await {
            Ok(epoch) => fence.heard_of(epoch),
            Err(CallError::Remote(FsError::Busy)) => {}
            Err(error) => return error,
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
