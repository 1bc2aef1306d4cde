//! Which storage a target is, and which filesystem it has joined.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use plait_proto::cluster::{Backing, MAX_TARGETS, Space};
use plait_proto::{FsId, TargetId, TargetUuid};
use serde::{Deserialize, Serialize};

use crate::Error;
use crate::disk::{self, Store, Volume};
use crate::health::Health;
use crate::write_log::WriteLog;

/// Stored in the target's directory, under `plait_disk::FORMAT_VERSION`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Label {
    pub uuid: TargetUuid,
    /// The index that it was formatted to have.
    pub wanted: Option<TargetId>,
    /// Stored before the first registration, so no two filesystems can both count on the target.
    pub fs: Option<FsId>,
    /// Stored after it. If a crash comes between, the MDS knows the uuid and answers the same.
    pub index: Option<TargetId>,
}

impl Label {
    pub(crate) fn offered_index(&self) -> Option<TargetId> {
        self.index.or(self.wanted)
    }
}

/// Makes a blank directory a target. It joins a filesystem at its first start, for good.
pub fn format(dir: &Path, index: Option<TargetId>) -> Result<(), Error> {
    if let Some(index) = index.filter(|index| index.0 >= MAX_TARGETS) {
        return Err(Error::IndexTooLarge(index));
    }
    let mut uuid = [0; 16];
    getrandom::fill(&mut uuid)
        .map_err(|error| Error::at(dir)(io::Error::other(error.to_string())))?;
    Store::format(dir, &Label { uuid: TargetUuid(uuid), wanted: index, fs: None, index: None })
}

/// A target that this process has locked.
#[derive(Clone)]
pub(crate) struct Member {
    pub(crate) store: Arc<dyn Volume>,
    pub(crate) health: Arc<Health>,
    pub(crate) label: Label,
    /// When it was opened.
    pub(crate) space: Space,
    pub(crate) backing: Backing,
}

impl Member {
    pub(crate) fn new(store: Arc<dyn Volume>, label: Label) -> Result<Self, Error> {
        let space = store.space().map_err(Error::at(store.path()))?;
        let health = Health::read(store.clone()).map_err(Error::at(store.path()))?.into();
        Ok(Self { backing: store.backing(), store, health, label, space })
    }

    /// A disk that is full or read-only is served without one. May block.
    pub(crate) fn open_write_log(&self) -> Option<WriteLog> {
        let open = if self.health.has_had_losses() { WriteLog::open_empty } else { WriteLog::open };
        let path = self.store.path().display();
        let warn = |error: &io::Error| tracing::warn!("{path}: cannot log shared writes: {error}");
        open(&*self.store).inspect_err(warn).ok()
    }
}

/// Locks the targets and checks that they can be served together. Changes nothing.
pub(crate) fn open_all(dirs: &[PathBuf], direct_io: bool) -> Result<Vec<Member>, Error> {
    let mut members: Vec<Member> = Vec::new();
    for dir in dirs {
        let path_of = |member: &Member| member.store.path().to_owned();
        if let Some(earlier) = members.iter().find(|m| disk::same_directory(m.store.path(), dir)) {
            return Err(Error::GivenTwice(path_of(earlier), dir.clone()));
        }
        let (store, label) = Store::open(dir, direct_io)?;
        for earlier in &members {
            if earlier.label.uuid == label.uuid {
                return Err(Error::Copies(path_of(earlier), dir.clone()));
            }
            if let (Some(wanted), Some(found)) = (earlier.label.fs, label.fs)
                && wanted != found
            {
                return Err(Error::OtherFilesystem { dir: dir.clone(), found, wanted });
            }
            if let Some(index) = label.offered_index()
                && earlier.label.offered_index() == Some(index)
            {
                let (first, second) = (path_of(earlier), dir.clone());
                return Err(Error::SameIndex { first, second, index });
            }
        }
        members.push(Member::new(Arc::new(store), label)?);
    }
    Ok(members)
}

/// Refuses a target that has joined another filesystem than `wanted`.
pub(crate) fn check_filesystem(members: &[Member], wanted: FsId) -> Result<(), Error> {
    members.iter().try_for_each(|member| match member.label.fs {
        Some(found) if found != wanted => {
            Err(Error::OtherFilesystem { dir: member.store.path().to_owned(), found, wanted })
        }
        _ => Ok(()),
    })
}

/// Gives each member the label at its place in `labels`, durably.
pub(crate) async fn relabel(members: &mut [Member], labels: Vec<Label>) -> Result<(), Error> {
    for (member, label) in members.iter_mut().zip(labels) {
        if member.label != label {
            let store = member.store.clone();
            // Noted first: after a failure the disk may have either, and an undo must rewrite it.
            member.label = label;
            disk::offload(move || store.set_label(&label)).await??;
        }
    }
    Ok(())
}
