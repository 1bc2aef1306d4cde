//! A completion queue and a shared receive queue, the connections on them, and the task that
//! polls. A busy device has several, so that no one thread carries all its traffic.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, Weak};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, RwLock};
use rustc_hash::FxHashMap;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::task::AbortHandle;

use super::budget::refusal;
use super::credits::MIN_WINDOW;
use super::endpoint::Endpoint;
use super::queue_pair::SEND_QUEUE;
use super::slab::{Receives, Sends};
use super::verbs::{Completion, CompletionQueue, Context, Domain};
use crate::NetError;

/// How long to poll an empty queue before sleeping: a few round trips, since an interrupt and a
/// wake-up cost more than one.
const SPIN: Duration = Duration::from_micros(50);
/// Batches of completions handled before other tasks get their turn.
const BATCHES_PER_TURN: usize = 8;

#[derive(Clone, Copy)]
pub(super) struct Sizes {
    pub(super) receive_slots: usize,
    pub(super) send_slots: usize,
    /// The most buffers that the staging pool can be cut into.
    pub(super) transfers: usize,
}

impl Sizes {
    /// All that can be outstanding, since a queue that overflows is lost. Each connection has at
    /// most one bare note in flight.
    fn completions(&self) -> usize {
        let connections = self.receive_slots / usize::from(MIN_WINDOW);
        self.receive_slots + self.send_slots + self.transfers + connections
    }
}

pub(super) struct Shard {
    pub(super) receives: Receives,
    pub(super) sends: Arc<Sends>,
    pub(super) completions: CompletionQueue,
    pub(super) domain: Arc<Domain>,
    sizes: Sizes,
    /// By the number of the queue pair.
    endpoints: RwLock<FxHashMap<u32, Weak<Endpoint>>>,
    /// Held from taking completions to having handled them, which keeps them in order.
    polling: Mutex<()>,
    broken: AtomicBool,
    poller: OnceLock<AbortHandle>,
}

impl Shard {
    #[allow(unsafe_code)]
    pub(super) fn start(
        context: &Context,
        domain: &Arc<Domain>,
        sizes: Sizes,
        index: usize,
    ) -> Result<Arc<Self>, NetError> {
        let entries = sizes.completions();
        let failed = |cause| refusal("creating a completion queue", entries * 64, &cause);
        let completions = CompletionQueue::new(context, entries, index).map_err(failed)?;
        let doorbell = completions.doorbell().map_err(failed)?;
        // SAFETY: an `OwnedFd` keeps its descriptor open, and is never exchanged for another.
        let doorbell = unsafe { AsyncFd::register_with_interest(doorbell, Interest::READABLE) }
            .map_err(|cause| failed(cause.into()))?;
        let shard = Arc::new(Self {
            receives: Receives::new(domain, sizes.receive_slots)?,
            sends: Sends::new(domain, sizes.send_slots)?,
            completions,
            domain: domain.clone(),
            sizes,
            endpoints: RwLock::default(),
            polling: Mutex::new(()),
            broken: AtomicBool::new(false),
            poller: OnceLock::new(),
        });
        let weak = Arc::downgrade(&shard);
        let poller = tokio::spawn(async move {
            if let (Err(cause), Some(shard)) = (poll(&weak, doorbell).await, weak.upgrade()) {
                shard.condemn(&cause.to_string());
            }
        });
        shard.poller.get_or_init(|| poller.abort_handle());
        Ok(shard)
    }

    pub(super) fn load(&self) -> usize {
        self.endpoints.read().len()
    }

    pub(super) fn is_broken(&self) -> bool {
        self.broken.load(Relaxed)
    }

    pub(super) fn add(&self, number: u32, endpoint: &Arc<Endpoint>) {
        self.endpoints.write().insert(number, Arc::downgrade(endpoint));
    }

    /// Must come before the queue pair is destroyed, and its number is free for another.
    pub(super) fn remove(&self, number: u32) {
        self.endpoints.write().remove(&number);
    }

    /// Ends the shard's connections, and lets no new one use it.
    pub(super) fn condemn(&self, cause: &str) {
        self.broken.store(true, Relaxed);
        let endpoints: Vec<_> = self.endpoints.read().values().cloned().collect();
        endpoints.iter().filter_map(Weak::upgrade).for_each(|endpoint| endpoint.fail(cause));
    }

    /// Handles every completion that is in the queue now.
    pub(super) fn drain(&self) {
        if let Err(cause) = self.handle(self.sizes.completions().div_ceil(CompletionQueue::BATCH)) {
            self.condemn(&cause.to_string());
        }
    }

    /// Returns whether there was anything to do.
    fn handle(&self, max_batches: usize) -> io::Result<bool> {
        let _polling = self.polling.lock();
        let (mut handled, mut outcome) = (0, Ok(()));
        for _ in 0..max_batches {
            let count = self.completions.poll(|completion| {
                if let Err(cause) = self.dispatch(&completion) {
                    outcome = Err(cause);
                }
            })?;
            handled += count;
            if count < CompletionQueue::BATCH {
                break;
            }
        }
        outcome.map(|()| handled > 0)
    }

    #[allow(unsafe_code)]
    fn dispatch(&self, completion: &Completion) -> io::Result<()> {
        let endpoint = self.endpoints.read().get(&completion.queue_pair).and_then(Weak::upgrade);
        if completion.id & SEND_QUEUE != 0 {
            endpoint.inspect(|endpoint| endpoint.on_sent(completion));
            return Ok(());
        }
        let look = |data: &[u8]| {
            endpoint.inspect(|endpoint| endpoint.on_received(completion, data));
        };
        // SAFETY: an id without the mark is a slot of our receive queue, and comes up only once.
        unsafe { self.receives.recycle(completion.id, completion.bytes, look) }
    }
}

impl Drop for Shard {
    fn drop(&mut self) {
        self.poller.get().inspect(|poller| poller.abort());
    }
}

/// Holds the shard only while it works, so that the shard goes when its last user does.
async fn poll(shard: &Weak<Shard>, doorbell: AsyncFd<OwnedFd>) -> io::Result<()> {
    let mut last_work = Instant::now();
    while let Some(strong) = shard.upgrade() {
        let mut worked = strong.handle(BATCHES_PER_TURN)?;
        let sleepy = !worked && last_work.elapsed() >= SPIN;
        if sleepy {
            // A completion that came just before the arming rings no bell.
            strong.completions.arm()?;
            worked = strong.handle(BATCHES_PER_TURN)?;
        }
        drop(strong);
        if worked {
            last_work = Instant::now();
        } else if sleepy {
            doorbell.readable().await?.clear_ready();
            shard.upgrade().inspect(|shard| shard.completions.acknowledge());
            continue;
        }
        tokio::task::yield_now().await;
    }
    Ok(())
}
