//! Runs a request without blocking the thread that read it, and lets its process be killed.

mod backlog;
mod caps;
mod fate;
mod spill;
mod waiting;

use std::pin::pin;
use std::sync::Arc;

use bytes::Bytes;
use fuser::{Errno, FileHandle, Request, WriteFlags};
use plait_client::{Cancellation, Job, unless_cancelled};
use plait_proto::{FsError, FsResult, Ino};

pub(crate) use self::backlog::Backlog;
use self::backlog::{Pace, QueuedWrite};
pub(crate) use self::caps::{Caps, Locks};
pub(crate) use self::fate::process_of;
pub(crate) use self::waiting::Interrupts;
use crate::Fs;
use crate::caller::Caller;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Begin {
    /// Once its job is known, and is within its cap.
    InTurn,
    /// Likewise, but the kernel names at most its thread, and gives root as its user.
    WithoutUser,
    /// It must keep its order, or must run even if its process is killed. Its reply waits instead.
    AtOnce,
}

pub(crate) trait Reply: Send + 'static {
    fn refuse(self, errno: Errno);

    fn fail(self, error: &FsError)
    where
        Self: Sized,
    {
        self.refuse(Errno::from_i32(error.errno()));
    }

    /// Answers a process that is dying, whatever becomes of its call.
    fn let_go(self)
    where
        Self: Sized,
    {
        self.fail(&FsError::Interrupted);
    }
}

macro_rules! replies {
    ($($reply:ident)*) => {$(
        impl Reply for fuser::$reply {
            fn refuse(self, errno: Errno) {
                self.error(errno);
            }
        }
    )*};
}
replies!(ReplyEmpty ReplyData ReplyEntry ReplyAttr ReplyOpen ReplyStatfs ReplyCreate);
replies!(ReplyLock ReplyIoctl ReplyDirectory ReplyDirectoryPlus ReplyXattr ReplyLseek);

/// For a request that has been answered already.
impl Reply for () {
    fn refuse(self, _: Errno) {}
}

impl Reply for fuser::ReplyWrite {
    fn refuse(self, errno: Errno) {
        self.error(errno);
    }

    /// After an error the kernel would cut the file back to the size that it last heard of.
    fn let_go(self) {
        self.written(0);
    }
}

/// The data of a WRITE.
pub(crate) enum Payload {
    /// It is in the kernel's pages too, whose number the kernel bounds. A recall may wait for them.
    Paged(Bytes),
    Queued(QueuedWrite, FileHandle, u64),
}

impl Fs {
    /// Answers with `finish` once `work` succeeds, and otherwise with its errno.
    ///
    /// An ordinary signal does not fail a call, as on a local disk. A process that is dying is let
    /// go, though, and its call is cancelled.
    pub(crate) fn serve<R: Reply, T: Send, F: Future<Output = FsResult<T>> + Send>(
        self: &Arc<Self>,
        request: &Request,
        reply: R,
        work: impl FnOnce(Arc<Self>) -> F + Send + 'static,
        finish: impl FnOnce(&Self, R, T) + Send + 'static,
    ) {
        self.serve_locked(Locks::None, request, reply, work, finish);
    }

    /// As [`serve`](Self::serve), for a request through which the kernel may hold a lock.
    pub(crate) fn serve_locked<R: Reply, T: Send, F: Future<Output = FsResult<T>> + Send>(
        self: &Arc<Self>,
        locks: Locks,
        request: &Request,
        reply: R,
        work: impl FnOnce(Arc<Self>) -> F + Send + 'static,
        finish: impl FnOnce(&Self, R, T) + Send + 'static,
    ) {
        self.serve_when(Begin::InTurn, locks, request, reply, work, finish);
    }

    pub(crate) fn serve_when<R: Reply, T: Send, F: Future<Output = FsResult<T>> + Send>(
        self: &Arc<Self>,
        begin: Begin,
        locks: Locks,
        request: &Request,
        reply: R,
        work: impl FnOnce(Arc<Self>) -> F + Send + 'static,
        finish: impl FnOnce(&Self, R, T) + Send + 'static,
    ) {
        let (fs, caller) = (self.clone(), Caller::of(request));
        self.client.start(async move {
            let (work, cancellation) = (pin!(work(fs.clone())), Cancellation::default());
            let mut work = pin!(cancellation.scope(async {
                let job = fs.jobs.of(&fs.client, caller, begin).await;
                let mut pace = job.clone().filter(|_| fs.client.has_caps()).map(|job| {
                    let (fs, wait) = (&fs, fs.arrive(&job, caller.pid, locks));
                    Box::pin(async move { fs.pace(&job, wait).await })
                });
                if let Some(mut pace) = pace.take_if(|_| begin != Begin::AtOnce) {
                    unless_cancelled(pace.as_mut()).await?;
                }
                // Or it would act on what others have made since the process ended.
                if begin != Begin::AtOnce && cancellation.is_cancelled() {
                    return Err(FsError::Interrupted);
                }
                let result = Job::run(job, work).await;
                if let Some(mut pace) = pace {
                    unless_cancelled(pace.as_mut()).await?;
                }
                result
            }));
            let mut waited = false;
            let died = async {
                waited = true;
                // The kernel's own requests carry the data of others, and must run to their end.
                if caller.pid != 0 && begin != Begin::WithoutUser {
                    fs.watch(caller.request, caller.pid, cancellation.clone());
                }
                cancellation.released().await;
            };
            let result = tokio::select! {
                biased;
                result = &mut work => Some(result),
                () = died => None,
            };
            let is_unfinished = result.is_none();
            match result {
                Some(Ok(value)) => finish(&fs, reply, value),
                Some(Err(error)) if !cancellation.is_cancelled() => reply.fail(&error),
                _ => reply.let_go(),
            }
            if waited {
                fs.interrupts.forget(caller.request);
            }
            if is_unfinished {
                drop(work.await);
            }
        });
    }

    fn pace_of(&self, handle: FileHandle, offset: u64, length: usize) -> Pace {
        let range = offset..offset.saturating_add(length as u64);
        let is_stalled = self.client.any_stalled()
            && (self.handles.get(handle)).is_ok_and(|open| {
                open.file().is_ok_and(|file| self.client.is_stalled(file, range))
            });
        if is_stalled { Pace::Slow } else { Pace::Usual }
    }

    /// Copies a write's data out of the kernel's buffer, to memory if there is room for it.
    pub(crate) fn payload(
        &self,
        request: &Request,
        (ino, handle): (Ino, FileHandle),
        (offset, data): (u64, &[u8]),
        (kind, flags): (WriteFlags, i32),
    ) -> Payload {
        let is_cached = || self.handles.get(handle).is_ok_and(|open| open.cached);
        let through_cache = self.page_cache && flags & libc::O_DIRECT == 0 && is_cached();
        if through_cache || kind.contains(WriteFlags::FUSE_WRITE_CACHE) {
            return Payload::Paged(Bytes::copy_from_slice(data));
        }
        let is_capped = self.client.has_caps() && self.jobs.is_capped(request.pid());
        let pace = if is_capped { Pace::Slow } else { self.pace_of(handle, offset, data.len()) };
        Payload::Queued(self.backlog.push(ino, request.request_id(), data, pace), handle, offset)
    }

    /// Calls `write` with the data, once there is room for that in memory.
    pub(crate) async fn with_payload<T, F: Future<Output = FsResult<T>>>(
        &self,
        payload: Payload,
        write: impl FnOnce(Bytes) -> F,
    ) -> FsResult<T> {
        let (queued, data) = match payload {
            Payload::Paged(data) => (None, data),
            Payload::Queued(mut queued, handle, offset) => {
                let length = queued.length();
                let data = queued.data(|| self.pace_of(handle, offset, length)).await?;
                (Some(queued), data)
            }
        };
        let write = pin!(write(data));
        match queued {
            Some(queued) => queued.finish(write).await,
            None => write.await,
        }
    }
}
