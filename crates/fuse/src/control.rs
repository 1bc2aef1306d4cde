//! Answers `plait` commands that arrive by ioctl. The kernel checks no permission for those.

mod view;

use plait_cache::User;
use plait_client::{Migration, Walker};
use plait_proto::acl::EXECUTE;
use plait_proto::cache::CacheError;
use plait_proto::change::Place;
use plait_proto::control::{self, Request, Response};
use plait_proto::jobs::GetActivity;
use plait_proto::quota::{Class, GetQuotas};
use plait_proto::rights::{self, Capability};
use plait_proto::search::Search;
use plait_proto::storage::BeginMove;
use plait_proto::walk::Walk;
use plait_proto::{Body, FsError, FsResult, Ino, Name, codec};

use crate::Fs;
use crate::caller::Caller;
use crate::handles::{Open, Target};
use crate::rights::credentials;

/// What goes on over several requests through one descriptor.
pub(crate) enum Task {
    Walk(Walker),
    Move(Migration),
}

fn named(caller: Caller) -> rights::Caller {
    rights::Caller::new(caller.uid, caller.gid).with(credentials(caller))
}

/// Whether the caller may see the quotas and the jobs of other users.
fn sees_others(caller: Caller) -> bool {
    caller.uid == 0 || credentials(caller).has(Capability::SysAdmin)
}

fn moving(open: &Open, migration: Migration) -> Response {
    let response = Response::Moving { copied: migration.copied, total: migration.total };
    open.task.lock().replace(Box::new(Task::Move(migration)));
    response
}

async fn walk_on(open: &Open, walker: Walker) -> FsResult<Response> {
    let (finds, rest) = walker.page().await?;
    let more = rest.is_some();
    *open.task.lock() = rest.map(|walker| Box::new(Task::Walk(walker)));
    Ok(Response::Walked { finds, more })
}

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
        if request.changes_files() {
            // A move that is refused halfway must not go on blocking writers.
            view::check_writable(caller).await.inspect_err(|_| *open.task.lock() = None)?;
        }
        Ok(match request {
            Request::GetLayout => self.layout(ino).await?,
            Request::SetLayout(plan) => {
                match &open.target {
                    Target::File(file) if !file.is_writable() => return Err(FsError::AccessDenied),
                    _ => self.set_layout(caller, ino, plan).await?,
                }
                Response::Done
            }
            Request::Targets => Response::Targets(self.client.list_targets().await?),
            Request::Status => Response::Status(self.client.status().await?),
            Request::Stats => Response::Stats(self.client.stats()),
            Request::Identify => {
                let project = self.client.identity(ino).await?.project;
                Response::Identity { fs: self.client.fs(), ino, project }
            }
            Request::Quotas(call) => self.quotas(caller, ino, call).await?,
            Request::Activity => {
                let only_user = Some(caller.uid).filter(|_| !sees_others(caller));
                Response::Activity(self.client.activity(GetActivity { only_user }).await?)
            }
            Request::Cache(request) => {
                let Some(cache) = &self.cache else {
                    return Ok(Response::Cache(Err(CacheError::Absent)));
                };
                let user = User { uid: caller.uid, is_admin: caller.runs_the_mount() };
                Response::Cache(
                    cache.respond(&self.client, (user, open.file().ok()), request).await?,
                )
            }
            Request::IdMaps => Response::IdMaps(view::id_maps(caller)),
            Request::MountOptions | Request::SetAtime(_) if !caller.runs_the_mount() => {
                return Err(FsError::NotPermitted);
            }
            Request::MountOptions => Response::MountOptions(self.written_options.clone()),
            Request::SetAtime(is_on) => {
                self.client.set_atime(is_on);
                Response::Done
            }
            Request::Vouch => {
                self.client.vouch(ino, open.file().ok()).await.map(|()| Response::Done)?
            }
            Request::SyncAll => self.client.sync_all().await.map(|()| Response::Done)?,
            Request::Walk { name, search } => {
                walk_on(open, self.walk(caller, ino, name, search).await?).await?
            }
            Request::Move { to, block } => {
                let call = BeginMove { ino: open.file()?.ino(), to, block, caller: named(caller) };
                let begun = self.client.begin_move(call).await?;
                begun.map_or(Response::Done, |migration| moving(open, migration))
            }
            Request::WalkOn | Request::MoveOn(_) => {
                let task = open.task.lock().take().ok_or(FsError::Invalid)?;
                match (*task, request) {
                    (Task::Walk(walker), Request::WalkOn) => walk_on(open, walker).await?,
                    (Task::Move(mut migration), Request::MoveOn(bytes)) => {
                        // A mover who has lost the right must not go on blocking writers.
                        let attr = self.client.identity(ino).await?;
                        migration.caller().check_owner_or_writer(&attr)?;
                        let ended = migration.step(bytes).await?;
                        if ended { Response::Done } else { moving(open, migration) }
                    }
                    _ => return Err(FsError::Invalid),
                }
            }
        })
    }

    async fn quotas(&self, caller: Caller, ino: Ino, call: GetQuotas) -> FsResult<Response> {
        let is_own = match call.class {
            Class::User => call.first == caller.uid,
            Class::Group => {
                call.first == caller.gid || credentials(caller).groups.contains(&call.first)
            }
            Class::Project => call.first == self.client.identity(ino).await?.project,
        };
        if !(is_own && call.first == call.last || sees_others(caller)) {
            return Err(FsError::NotPermitted);
        }
        self.client.quotas(call).await.map(Response::Quotas)
    }

    async fn walk(
        &self,
        caller: Caller,
        mut top: Ino,
        name: Option<Name>,
        search: Search,
    ) -> FsResult<Walker> {
        let own = credentials(caller);
        let sees_all = own.has(Capability::DacReadSearch) || own.has(Capability::DacOverride);
        let viewer = (!sees_all).then(|| rights::Caller::new(caller.uid, caller.gid).with(own));
        if let Some(name) = name {
            if let Some(viewer) = &viewer {
                viewer.check_access(&self.client.identity(top).await?, EXECUTE)?;
            }
            top = self.client.lookup(Place { dir: top, name }).await?.attr.ino;
        }
        let search = Search { ids: view::id_maps(caller), ..search };
        Ok(self.client.walk(Walk { top, search, viewer, trail: None }))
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
