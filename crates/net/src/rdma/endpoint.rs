//! One end of a connection: a stream of bytes cut into SENDs, and the transfers beside it.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::sync::Arc;
use std::task::{Context, Poll, Waker};
use std::time::{Duration, Instant};

use bytes::{Buf, BufMut};
use parking_lot::Mutex;
use tokio::io::ReadBuf;
use tokio::sync::Notify;

use super::cm::Id;
use super::credits::{Credits, MIN_WINDOW, Note};
use super::device::Device;
use super::queue_pair::{QueuePair, Work};
use super::shard::Shard;
use super::slab::SLOT_BYTES;
use super::verbs::Completion;
use crate::{Buffer, NetError};

/// A sender that has not run out of credits for this long gives back its extra ones. An idle one
/// does so with its pings.
const QUIET: Duration = Duration::from_secs(2);

pub(super) struct Endpoint {
    state: Mutex<State>,
    pub(super) device: Arc<Device>,
    pub(super) shard: Arc<Shard>,
    pub(super) port: u8,
    /// The endpoint has ended, or has ended and has nothing left to send.
    pub(super) changed: Notify,
    /// The adapter will take no more receive buffers for the failed queue pair.
    pub(super) last_receive: Notify,
}

struct State {
    /// `None` once destroyed.
    queue_pair: Option<QueuePair>,
    established: bool,
    /// Why nothing more is sent or received.
    ended: Option<String>,
    credits: Credits,
    ran_out: Instant,
    note_in_flight: bool,
    /// Transfers that wait for room in the send queue. Data waits behind them, so that no reply
    /// overtakes its payload. Each holds a staging buffer, which bounds them.
    backlog: VecDeque<Work>,
    /// Bounded by the window.
    unread: VecDeque<u8>,
    reader: Option<Waker>,
    writer: Option<Waker>,
}

impl Endpoint {
    pub(super) fn new(device: Arc<Device>, id: Id) -> Result<Arc<Self>, NetError> {
        let (port, shard) = (id.port(), device.admit()?);
        let queue_pair = QueuePair::new(id, &shard, device.max_queue_depth)
            .inspect_err(|_| shard.receives.release(MIN_WINDOW))?;
        let (number, address) = (queue_pair.number(), queue_pair.get() as usize);
        let state = Mutex::new(State {
            queue_pair: Some(queue_pair),
            established: false,
            ended: None,
            credits: Credits::new(),
            ran_out: Instant::now(),
            note_in_flight: false,
            backlog: VecDeque::new(),
            unread: VecDeque::new(),
            reader: None,
            writer: None,
        });
        let (changed, last_receive) = (Notify::new(), Notify::new());
        let endpoint = Arc::new(Self { state, device, shard, port, changed, last_receive });
        endpoint.shard.add(number, &endpoint);
        endpoint.device.adapter.add(address, &endpoint);
        Ok(endpoint)
    }

    pub(super) fn with_queue_pair<T>(&self, use_it: impl FnOnce(&mut QueuePair) -> T) -> Option<T> {
        self.state.lock().queue_pair.as_mut().map(use_it)
    }

    /// Destroys the queue pair, and only then frees what it could touch.
    pub(super) fn destroy(&self) {
        let mut state = self.state.lock();
        self.end(&mut state, "it was closed at this end");
        let Some(queue_pair) = state.queue_pair.take() else { return };
        self.shard.remove(queue_pair.number());
        self.device.adapter.remove(queue_pair.get() as usize);
        // Under the lock, since `close` takes `None` to mean that lent buffers are safe to free.
        drop(queue_pair);
        self.shard.receives.release(state.credits.window());
    }

    pub(super) fn fail(&self, cause: &str) {
        self.end(&mut self.state.lock(), cause);
    }

    pub(super) fn close(&self, lent: Vec<Buffer>) {
        let mut state = self.state.lock();
        if let Some(queue_pair) = &mut state.queue_pair {
            queue_pair.keep(lent);
        }
        self.end(&mut state, "it was closed at this end");
    }

    pub(super) fn ended(&self) -> Option<String> {
        self.state.lock().ended.clone()
    }

    fn end(&self, state: &mut State, cause: &str) {
        if state.ended.is_none() {
            state.ended = Some(cause.to_owned());
            state.backlog.clear();
            state.reader.take().into_iter().chain(state.writer.take()).for_each(Waker::wake);
            self.changed.notify_one();
        }
    }

    pub(super) fn on_established(&self) {
        let mut state = self.state.lock();
        state.queue_pair.as_ref().inspect(|queue_pair| queue_pair.shorten_rnr_timer());
        state.established = true;
        self.pump(&mut state);
    }

    pub(super) fn on_early_data(&self) {
        self.with_queue_pair(|queue_pair| queue_pair.id().notify_established());
    }

    pub(super) fn on_last_receive(&self) {
        self.last_receive.notify_one();
        self.fail("the adapter failed the queue pair");
    }

    pub(super) fn on_sent(&self, completion: &Completion) {
        let mut state = self.state.lock();
        let Some(work) = state.queue_pair.as_mut().and_then(|qp| qp.complete(completion.id)) else {
            return;
        };
        match (completion.failure(), work) {
            (Some(cause), _) => self.end(&mut state, &cause),
            (None, Work::Note(_)) => state.note_in_flight = false,
            (None, Work::Fetch(_, buffer, done)) => drop(done.send(buffer)),
            (None, Work::Data(..) | Work::Deliver(..)) => {}
        }
        if state.ended.is_some() {
            self.changed.notify_one();
        }
        self.pump(&mut state);
    }

    pub(super) fn on_received(&self, completion: &Completion, data: &[u8]) {
        let mut state = self.state.lock();
        if let Some(cause) = completion.failure() {
            self.end(&mut state, &cause);
        }
        if state.ended.is_some() {
            return;
        }
        let note = completion.immediate.map(Note::from_bytes);
        let wanted = note.and_then(|note| state.credits.receive(note, !data.is_empty()));
        let (Some(note), Some(wanted)) = (note, wanted) else {
            return self.end(&mut state, "the other end sent without credit");
        };
        if note.release > 0 {
            self.shard.receives.release(note.release.into());
            state.unread.shrink_to(SLOT_BYTES);
        }
        if wanted > 0 && self.shard.receives.widen(wanted) {
            state.credits.widen(wanted);
        }
        state.unread.extend(data);
        if !data.is_empty() {
            state.reader.take().into_iter().for_each(Waker::wake);
        }
        self.pump(&mut state);
    }

    /// Posts whatever has become possible.
    fn pump(&self, state: &mut State) {
        if state.has_room() && !state.note_in_flight && state.credits.must_send_note() {
            let note = state.credits.spend();
            state.note_in_flight = true;
            self.post(state, Work::Note(note));
        }
        while state.has_room()
            && let Some(work) = state.backlog.pop_front()
        {
            self.post(state, work);
        }
        if state.may_send_data() {
            state.writer.take().into_iter().for_each(Waker::wake);
        }
    }

    fn post(&self, state: &mut State, work: Work) {
        if let Some(Err(cause)) = state.queue_pair.as_mut().map(|queue_pair| queue_pair.post(work))
        {
            self.end(state, &format!("cannot post to the queue pair: {cause}"));
        }
    }

    pub(super) fn transfer(&self, work: Work) {
        let mut state = self.state.lock();
        if state.ended.is_none() {
            state.backlog.push_back(work);
            self.pump(&mut state);
        }
    }

    pub(super) fn try_write(&self, parts: &[IoSlice<'_>]) -> io::Result<usize> {
        let mut parts = parts.iter().map(|part| &**part).filter(|part| !part.is_empty());
        let (mut part, mut written) = (parts.next(), 0);
        let mut state = self.state.lock();
        while part.is_some()
            && state.may_send_data()
            && let Some(mut slot) = self.shard.sends.take()
        {
            while let Some(bytes) = part.filter(|_| !slot.is_full()) {
                let count = slot.append(bytes);
                written += count;
                part = if count < bytes.len() { Some(&bytes[count..]) } else { parts.next() };
            }
            let now = Instant::now();
            if state.credits.is_running_out() {
                state.ran_out = now;
            }
            let quiet = now - state.ran_out >= QUIET;
            let note = state.credits.spend_on_data(quiet);
            self.post(&mut state, Work::Data(note, slot));
        }
        match &state.ended {
            Some(cause) => Err(io::Error::other(cause.clone())),
            None if written == 0 && part.is_some() => Err(io::ErrorKind::WouldBlock.into()),
            None => Ok(written),
        }
    }

    pub(super) fn poll_writable(&self, cx: &mut Context<'_>) -> Poll<()> {
        let mut state = self.state.lock();
        if state.ended.is_some()
            || state.may_send_data() && self.shard.sends.poll_free(cx).is_ready()
        {
            return Poll::Ready(());
        }
        state.writer = Some(cx.waker().clone());
        Poll::Pending
    }

    /// What arrived before the end is still delivered.
    pub(super) fn poll_read(
        &self,
        cx: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let state = &mut *self.state.lock();
        if state.unread.is_empty() {
            if let Some(cause) = &state.ended {
                return Poll::Ready(Err(io::Error::other(cause.clone())));
            }
            state.reader = Some(cx.waker().clone());
            return Poll::Pending;
        }
        let bytes = out.remaining();
        out.put((&mut state.unread).take(bytes));
        state.credits.read_all_but(state.unread.len().div_ceil(SLOT_BYTES));
        self.pump(state);
        Poll::Ready(Ok(()))
    }
}

impl State {
    fn has_room(&self) -> bool {
        self.established
            && self.ended.is_none()
            && self.queue_pair.as_ref().is_some_and(QueuePair::has_room)
    }

    fn may_send_data(&self) -> bool {
        self.has_room() && self.backlog.is_empty() && self.credits.may_send_data()
    }
}

impl Drop for Endpoint {
    fn drop(&mut self) {
        self.destroy();
    }
}
