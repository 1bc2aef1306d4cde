//! What checks and backups have in common: their turns, their scans, and their caller's side.

use std::marker::PhantomData;
use std::sync::Arc;

use bytes::Bytes;
use plait_net::{CallError, Connection, NetError, Network, Request, Service};
use plait_proto::admin::{AdmitMounts, Backup, BackupPage, Fsck, FsckNews, Totals};
use plait_proto::{Call, FsError, FsId, FsResult};
use tokio::sync::{Mutex, Semaphore, SemaphorePermit, mpsc};

use crate::records::{self, Key, Record};
use crate::store::{Store, StoreResult};

/// Each keeps the engine from dropping what has changed since its snapshot.
const MAX_BACKUPS: usize = 8;
/// Pages of walks that are read at once. Each keeps a core busy.
const MAX_WALKS: usize = 4;
/// Read in one go. Between pages, a caller that has gone is noticed.
const PAGE_RECORDS: u64 = 4096;

pub(crate) struct Turns {
    /// A check would take the steps of another's repair for damage.
    pub check: Mutex<()>,
    pub duty: Mutex<()>,
    pub activity: Mutex<()>,
    pub walks: Semaphore,
    backups: Semaphore,
}

impl Default for Turns {
    fn default() -> Self {
        let [walks, backups] = [MAX_WALKS, MAX_BACKUPS].map(Semaphore::new);
        let (check, duty, activity) = Default::default();
        Self { check, duty, activity, walks, backups }
    }
}

impl Turns {
    pub(crate) fn to_back_up(&self) -> FsResult<SemaphorePermit<'_>> {
        self.backups.try_acquire().map_err(|_| FsError::Busy)
    }
}

/// Reads a snapshot where that may block. A failure does not stop the server, as one of a request
/// would: a check must not take down a filesystem that still works.
pub(crate) async fn read_aside<T: Send + 'static>(
    read: impl FnOnce() -> StoreResult<T> + Send + 'static,
) -> FsResult<T> {
    plait_host::offload(read).await.map_err(|_| FsError::Busy)?.map_err(|error| {
        tracing::error!("{error}");
        if error.is_damage() { FsError::Corrupt } else { FsError::Disk }
    })
}

/// A record as it is stored, which may be damaged.
pub(crate) struct Raw<'a, R> {
    pub key: &'a [u8],
    value: &'a [u8],
    kind: PhantomData<R>,
}

impl<R: Record> Raw<'_, R> {
    pub(crate) fn parse_key(&self) -> Option<R::Key> {
        let mut rest = self.key.get(1..)?;
        R::Key::read(&mut rest).filter(|_| rest.is_empty())
    }

    pub(crate) fn is_lost(&self) -> bool {
        self.value == records::LOST
    }

    pub(crate) fn parse(&self) -> StoreResult<(R::Key, R)> {
        let key = self.parse_key().ok_or_else(|| records::damaged(self.key))?;
        Ok((key, records::decode(self.key, self.value)?))
    }
}

/// Goes through one kind of record in a snapshot, a page at a time.
pub(crate) struct Pager<R> {
    store: Arc<Store>,
    /// `None` at the end.
    from: Option<Vec<u8>>,
    pub seen: u64,
    kind: PhantomData<fn() -> R>,
}

impl<R: Record> Pager<R> {
    pub(crate) fn new(store: &Arc<Store>) -> Self {
        Self { store: store.clone(), from: Some(Vec::new()), seen: 0, kind: PhantomData }
    }

    pub(crate) fn has_more(&self) -> bool {
        self.from.is_some()
    }

    /// Adds a page of records to `sum`. It ends early when `visit` says that there is no more room.
    pub(crate) async fn page<T: Send + 'static>(
        &mut self,
        mut sum: T,
        visit: impl Fn(&mut T, Raw<R>) -> StoreResult<bool> + Send + 'static,
    ) -> FsResult<T> {
        let (store, mut seen) = (self.store.clone(), self.seen);
        let Some(from) = self.from.take() else { return Ok(sum) };
        let read = move || {
            for item in store.scan(R::TABLE, &[R::LETTER], &from) {
                let (key, value) = item?;
                seen += 1;
                let room = visit(&mut sum, Raw { key: &key, value: &value, kind: PhantomData })?;
                if !room || seen.is_multiple_of(PAGE_RECORDS) {
                    return Ok((Some([&key[..], &[0]].concat()), seen, sum));
                }
            }
            Ok((None, seen, sum))
        };
        (self.from, self.seen, sum) = read_aside(read).await?;
        Ok(sum)
    }
}

/// An administrator's connection to the MDS, for one check or backup.
pub struct Admin {
    mds: Connection,
    callbacks: mpsc::Receiver<Request>,
}

struct Forward(mpsc::Sender<Request>);

impl Service for Forward {
    fn handle(self: Arc<Self>, request: Request) {
        // The MDS makes one call at a time.
        drop(self.0.try_send(request));
    }
}

impl Admin {
    pub async fn connect(
        net: &Network,
        addresses: &[String],
        fs: Option<FsId>,
        key: &plait_net::Key,
    ) -> Result<Self, NetError> {
        let (sender, callbacks) = mpsc::channel(1);
        let mds = net.connect(addresses, fs, key, Some(Arc::new(Forward(sender)))).await?;
        Ok(Self { mds, callbacks })
    }

    /// Runs a check, and shows its news to `hear`. An error from that ends it.
    pub async fn fsck<E: From<CallError>>(
        self,
        fsck: Fsck,
        mut hear: impl FnMut(FsckNews) -> Result<(), E>,
    ) -> Result<Totals, E> {
        self.attend(&fsck, |news, _| hear(news)).await
    }

    pub async fn admit_mounts(self) -> Result<(), CallError> {
        self.mds.call(&AdmitMounts).await
    }

    /// Takes a backup, and gives its bytes to `write`. An error from that ends it.
    pub async fn backup<E: From<CallError>>(
        self,
        mut write: impl FnMut(&[u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        self.attend(&Backup, |BackupPage, bytes| write(&bytes)).await
    }

    async fn attend<C: Call, B: Call<Reply = ()>, E: From<CallError>>(
        mut self,
        call: &C,
        mut take: impl FnMut(B, Bytes) -> Result<(), E>,
    ) -> Result<C::Reply, E> {
        let mut answer = std::pin::pin!(self.mds.call(call));
        loop {
            let mut request = tokio::select! {
                biased;
                Some(request) = self.callbacks.recv() => request,
                answer = &mut answer => return Ok(answer?),
            };
            let callback = request.decode().map_err(CallError::Remote)?;
            take(callback, request.payload().await.map_err(CallError::Remote)?)?;
            request.reply::<B>(Ok(()));
        }
    }
}
