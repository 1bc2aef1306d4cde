//! Answers `plait` commands that arrive by ioctl. The kernel checks no permission for those.

use plait_proto::control::{self, Request, Response};
use plait_proto::{Body, FsError, FsResult, Ino, codec};

use crate::Fs;
use crate::caller::Caller;
use crate::handles::{Open, Target};

impl Fs {
    pub(crate) async fn control(
        &self,
        caller: Caller,
        ino: Ino,
        open: &Open,
        buffer: &[u8],
    ) -> FsResult<Vec<u8>> {
        let (offset, request) = control::parse(buffer)?;
        if offset == 0 {
            let response = self.respond(caller, ino, open, request).await;
            *open.answer.lock() = codec::encode(&response)?;
        }
        Ok(control::page(&open.answer.lock(), offset))
    }

    async fn respond(
        &self,
        caller: Caller,
        ino: Ino,
        open: &Open,
        request: Request,
    ) -> FsResult<Response> {
        Ok(match request {
            Request::GetLayout => self.layout(ino).await?,
            Request::SetLayout(plan) => {
                match &open.target {
                    Target::File(file) if !file.is_writable() => return Err(FsError::AccessDenied),
                    Target::Dir(_) if !caller.owns(&self.client.identity(ino).await?) => {
                        return Err(FsError::NotPermitted);
                    }
                    _ => self.client.set_layout(ino, plan).await?,
                }
                Response::Done
            }
            Request::Targets => Response::Targets(self.client.list_targets().await?),
            Request::Status => Response::Status(self.client.status().await?),
            Request::Stats => Response::Stats(self.client.stats()),
        })
    }

    async fn layout(&self, ino: Ino) -> FsResult<Response> {
        match self.client.getattr(ino).await.map(|described| described.attr.body)? {
            Body::File(file) => Ok(Response::FileLayout { ino, file }),
            Body::Directory(dir) => {
                let root = self.client.identity(Ino::ROOT).await?;
                let own = dir.default_layout.is_some();
                let plan = dir.default_layout.or_else(|| root.dir()?.default_layout.clone());
                Ok(Response::DirLayout { plan: (*plan.unwrap_or_default()).clone(), own })
            }
            _ => Err(FsError::Invalid),
        }
    }
}
