//! The replies that give the kernel an inode's attributes, and the requests of the size's probes.

use std::ffi::OsStr;
use std::sync::Arc;
use std::time::Duration;

use fuser::{Errno, FileAttr, FileHandle, FopenFlags, INodeNo, ReplyEntry, ReplyOpen, Request};
use plait_client::Described;
use plait_proto::{Attr, FsResult, Ino};

use super::common::GENERATION;
use crate::Fs;
use crate::serve::Reply;
use crate::size::Route;
use crate::size::probe::{DIRECTORY, DIRECTORY_LIFETIME, Probes};

impl Fs {
    /// Comes before every reply with attributes. Returns them, and how long the kernel may keep
    /// them. The reply must be sent before `found` is dropped.
    pub(crate) fn show(&self, found: &Described, route: Route) -> (Duration, FileAttr) {
        let residents = &self.kernel.residents;
        match route {
            Route::Lookup { .. }
            | Route::Probe
            | Route::IdentityProbe
            | Route::Create
            | Route::Link => residents.give_attr(&found.attr),
            Route::Getattr { thread } => residents.show_to(thread, &found.attr),
            Route::Setattr => residents.show_set(&found.attr),
        }
        let shown = self.sizes.show(&found.attr, route);
        let lifetime = match shown.is_lasting {
            true => self.kernel.attr_lifetime(found, route),
            false => Duration::ZERO,
        };
        (lifetime, FileAttr { size: shown.size, ..self.numbering.attr(&found.attr) })
    }

    /// As [`show`](Self::show), for attributes that expire at once.
    pub(super) fn show_once(&self, attr: Attr, route: Route) -> FileAttr {
        self.show(&Described { attr, keep: None }, route).1
    }

    /// With an open file, the request is for `lseek` or a read, which go by the kernel's own size.
    pub(super) async fn attr_for(
        &self,
        thread: u32,
        ino: Ino,
        file: Option<FileHandle>,
    ) -> FsResult<Described> {
        self.sizes.asked_by(ino, thread);
        match file {
            Some(_) => self.sizes.make_exact(ino).await,
            // Whatever would change the kernel's size may be waiting for this very probe.
            None if self.sizes.probes.wants_lock(thread) => {
                let attr = self.client.identity(ino).await?;
                self.kernel.overtake_replies(ino);
                Ok(Described { attr, keep: None })
            }
            None => self.get_attr(ino).await,
        }
    }

    /// Answers a lookup of the probes' directory or in it, and gives any other back.
    pub(super) fn probe_lookup(
        self: &Arc<Self>,
        request: &Request,
        (parent, name): (INodeNo, &OsStr),
        reply: ReplyEntry,
    ) -> Option<ReplyEntry> {
        let (fs, probes, thread) = (self.clone(), &self.sizes.probes, request.pid());
        if probes.names_directory(parent, name) {
            reply.entry(&DIRECTORY_LIFETIME, &Probes::directory_attr(), GENERATION);
        } else if parent != DIRECTORY {
            return Some(reply);
        } else if let Some(ino) = probes.target(thread) {
            self.client.start(async move {
                match fs.client.getattr(ino).await {
                    Ok(found) => {
                        let attr = fs.show_once(found.attr, fs.sizes.probes.route(thread));
                        reply.entry(&Duration::ZERO, &attr, GENERATION);
                        fs.sizes.probes.answered(thread, attr.size);
                    }
                    Err(error) => reply.fail(&error),
                }
            });
        } else {
            reply.error(Errno::ENOENT);
        }
        None
    }

    /// Answers a probe's open, which opens nothing, and gives any other back.
    pub(super) fn probe_open(&self, request: &Request, reply: ReplyOpen) -> Option<ReplyOpen> {
        if self.sizes.probes.target(request.pid()).is_none() {
            return Some(reply);
        }
        let flags = FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_KEEP_CACHE;
        reply.opened(FileHandle(u64::MAX), flags | FopenFlags::FOPEN_NOFLUSH);
        None
    }
}
