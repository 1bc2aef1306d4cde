//! Frames on their way to a link.
//!
//! Whoever queues a frame while nobody is writing writes it, and whatever others queue meanwhile.
//! Only when the link is full does the connection's own task take over.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::sync::Notify;

use crate::Buffer;
use crate::limits::{MAX_UNSENT_BYTES, PAUSE_UNSENT_BYTES};
use crate::link::Link;

/// Parts in one write: enough to spread the system call thin, few enough for the stack.
const MAX_PARTS: usize = 64;
/// Writes that one thread makes in a row, so that a caller is not kept working for others.
const MAX_WRITES: usize = 4;

pub(crate) enum Part {
    Head(Vec<u8>),
    Shared(Bytes),
    Buffer(Buffer),
}

impl Part {
    pub(crate) fn bytes(&self) -> &[u8] {
        match self {
            Self::Head(bytes) => bytes,
            Self::Shared(bytes) => bytes,
            Self::Buffer(buffer) => buffer,
        }
    }

    /// The bytes that no pool bounds.
    fn weight(&self) -> usize {
        match self {
            Self::Buffer(buffer) if buffer.pool().is_some() => 0,
            // Most replies are far smaller than what holds them.
            Self::Head(bytes) => bytes.capacity() + size_of::<Self>(),
            _ => self.bytes().len(),
        }
    }
}

#[derive(Default)]
pub(crate) struct Outbox {
    queue: Mutex<Queue>,
    /// Locked only by the writer, and by `close`.
    batch: Mutex<Batch>,
    weight: AtomicUsize,
    wrote: AtomicBool,
    handed_over: Notify,
    lightened: Notify,
}

#[derive(Default)]
struct Queue {
    parts: VecDeque<Part>,
    /// Someone is the writer, and will see these parts.
    has_writer: bool,
    closed: bool,
}

#[derive(Default)]
struct Batch {
    parts: VecDeque<Part>,
    /// Of the first part.
    written_bytes: usize,
}

impl Outbox {
    pub(crate) fn send(
        &self,
        link: &dyn Link,
        head: Vec<u8>,
        payload: impl IntoIterator<Item = Part>,
    ) -> io::Result<()> {
        let mut queue = self.queue.lock();
        if queue.closed {
            return Ok(());
        }
        let head = Part::Head(head);
        let mut weight = head.weight();
        queue.parts.push_back(head);
        for part in payload.into_iter().filter(|part| !part.bytes().is_empty()) {
            weight += part.weight();
            queue.parts.push_back(part);
        }
        if self.weight.fetch_add(weight, Relaxed) > MAX_UNSENT_BYTES {
            return Err(io::Error::other("the other end asks for more than it reads"));
        }
        let had_writer = std::mem::replace(&mut queue.has_writer, true);
        drop(queue);
        if had_writer { Ok(()) } else { self.release(link) }
    }

    /// Becomes the writer if there is none, to gather frames into one write. After `true`, the
    /// caller must `release` before it waits for anything.
    pub(crate) fn hold(&self) -> bool {
        !std::mem::replace(&mut self.queue.lock().has_writer, true)
    }

    /// As the writer, writes what the link will take, and hands the rest to `write_backlog`.
    pub(crate) fn release(&self, link: &dyn Link) -> io::Result<()> {
        if !self.write(link)? {
            self.handed_over.notify_one();
        }
        Ok(())
    }

    /// Runs on the connection's task until the link fails.
    pub(crate) async fn write_backlog(&self, link: &dyn Link) -> io::Error {
        loop {
            self.handed_over.notified().await;
            loop {
                tokio::task::coop::consume_budget().await;
                poll_fn(|cx| link.poll_writable(cx)).await;
                match self.write(link) {
                    Ok(true) => break,
                    Ok(false) => {}
                    Err(error) => return error,
                }
            }
        }
    }

    /// `true` if all is written, and the caller is no longer the writer.
    fn write(&self, link: &dyn Link) -> io::Result<bool> {
        let mut batch = self.batch.lock();
        let mut writes = 0;
        loop {
            let mut queue = self.queue.lock();
            batch.parts.append(&mut queue.parts);
            if batch.parts.is_empty() {
                queue.has_writer = false;
                return Ok(true);
            }
            drop(queue);
            if writes == MAX_WRITES {
                return Ok(false);
            }
            writes += 1;
            let mut slices = [IoSlice::new(&[]); MAX_PARTS];
            for (slice, part) in slices.iter_mut().zip(&batch.parts) {
                *slice = IoSlice::new(part.bytes());
            }
            slices[0].advance(batch.written_bytes);
            match link.try_write(&slices[..batch.parts.len().min(MAX_PARTS)]) {
                Ok(bytes) => self.advance(&mut batch, bytes),
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => return Ok(false),
                Err(error) => return Err(error),
            }
        }
    }

    fn advance(&self, batch: &mut Batch, bytes: usize) {
        self.wrote.store(true, Relaxed);
        batch.written_bytes += bytes;
        let mut weight = 0;
        while let Some(part) = batch.parts.pop_front_if(|p| p.bytes().len() <= batch.written_bytes)
        {
            batch.written_bytes -= part.bytes().len();
            weight += part.weight();
        }
        if self.weight.fetch_sub(weight, Relaxed) > PAUSE_UNSENT_BYTES {
            self.lightened.notify_one();
        }
    }

    pub(crate) fn is_heavy(&self) -> bool {
        self.weight.load(Relaxed) > PAUSE_UNSENT_BYTES
    }

    /// For one waiter only.
    pub(crate) async fn lightened(&self) {
        while self.is_heavy() {
            self.lightened.notified().await;
        }
    }

    /// Whether the link has taken anything since this was last asked.
    pub(crate) fn take_progress(&self) -> bool {
        self.wrote.swap(false, Relaxed)
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.queue.lock().has_writer
    }

    /// Writes what the link takes at once, such as a last reply, and drops the rest.
    pub(crate) fn close(&self, link: &dyn Link) {
        self.queue.lock().closed = true;
        let _ = self.write(link);
        *self.batch.lock() = Batch::default();
    }
}
