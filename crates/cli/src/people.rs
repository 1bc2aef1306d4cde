//! Users and groups, by name and by number.

use std::path::Path;

use anyhow::{Context, Result, bail};
use nix::unistd::{Group, User};
use plait_proto::FsId;
use plait_proto::control::{Request, Response};
use plait_proto::id_map::IdMaps;
use plait_proto::quota::{Account, Class};

use crate::admin::filesystem_of;
use crate::control::{self, WRONG_ANSWER};
use crate::mount::table::Table;
use crate::output::shown;

/// A name goes before a number, as with `chown`.
pub(crate) fn id(class: Class, text: &str) -> Result<u32> {
    let named = match class {
        Class::User => User::from_name(text).ok().flatten().map(|user| user.uid.as_raw()),
        Class::Group => Group::from_name(text).ok().flatten().map(|group| group.gid.as_raw()),
        Class::Project => {
            return text
                .parse()
                .ok()
                .with_context(|| format!("{text:?} is not a project; projects have numbers"));
        }
    };
    named
        .or(text.parse().ok())
        .with_context(|| format!("there is no {class} {text:?}; give a name or a number"))
}

/// The number, if it has no name here.
pub(crate) fn name(Account { class, id }: Account) -> String {
    let name = match class {
        Class::User => User::from_uid(id.into()).ok().flatten().map(|user| user.name),
        Class::Group => Group::from_gid(id.into()).ok().flatten().map(|group| group.name),
        Class::Project => None,
    };
    name.unwrap_or_else(|| id.to_string())
}

pub(crate) fn user_name(id: u32) -> String {
    name(Account { class: Class::User, id })
}

fn is_in_user_namespace() -> bool {
    let is_whole = |map: String| map.split_whitespace().eq(["0", "0", "4294967295"]);
    let maps = ["/proc/self/uid_map", "/proc/self/gid_map"];
    !maps.iter().filter_map(|file| std::fs::read_to_string(file).ok()).all(is_whole)
}

/// How this process's ids relate to those of the filesystem at `path`, or else of `fs`. Only a
/// mount can say, because its daemon may be in this namespace too. Without one, ids are as stored.
pub(crate) fn id_maps(path: Option<&Path>, fs: Option<FsId>) -> Result<IdMaps> {
    // Outside a namespace, a command for the MDS must not wait for a mount that hangs.
    if !is_in_user_namespace() {
        return Ok(IdMaps::default());
    }
    let mounts = Table::read()?;
    let is_wanted = |point: &&Path| fs.is_none_or(|fs| filesystem_of(point).ok() == Some(fs));
    let find = || mounts.plait_mounts().map(|mount| mount.point.as_path()).find(is_wanted);
    let Some(path) = path.or_else(find) else { return Ok(IdMaps::default()) };
    id_maps_at(path, &mounts).with_context(|| shown(path))
}

pub(crate) fn id_maps_at(path: &Path, mounts: &Table) -> Result<IdMaps> {
    match control::ask_mount(path, mounts, &Request::IdMaps)?.1 {
        Response::IdMaps(ids) => Ok(ids),
        _ => bail!(WRONG_ANSWER),
    }
}

/// The filesystem's id for one that the caller has named.
pub(crate) fn stored_id(ids: &IdMaps, class: Class, id: u32) -> Result<u32> {
    ids.of(class).outward(id).with_context(|| format!("this user namespace has no {class} {id}"))
}
