//! This node's Plait mounts.

use std::io::{self, ErrorKind};
use std::path::Path;

use crate::control::Health;
use crate::doctor::finding::{Check, Finding, Level};
use crate::output::{describe, shown};

const MOUNT: Check = Check("mount");

pub(super) fn mount(point: &Path, health: &Health) -> Finding {
    let point = shown(point);
    let is_hidden = |error: &io::Error| {
        [ErrorKind::PermissionDenied, ErrorKind::NotFound].contains(&error.kind())
    };
    match health {
        Health::Alive(_) => MOUNT.ok(format!("{point} answers")),
        Health::Dead => MOUNT.found(
            Level::Failure,
            format!("the daemon of {point} has ended"),
            "read its log, and mount it again with `plait mount` or `plait up`",
        ),
        Health::Failing(error) if error.downcast_ref().is_some_and(is_hidden) => MOUNT.found(
            Level::Note,
            format!("{point} cannot be reached: {}", describe(error)),
            "run this as root, or as the user who mounted it",
        ),
        Health::Failing(error) => MOUNT.found(
            Level::Failure,
            format!("{point}: {}", describe(error)),
            "if the MDS answers, read the mount's log, kill its daemon, and mount it again",
        ),
    }
}
