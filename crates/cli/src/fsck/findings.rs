//! A finding in words, and in JSON.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use plait_proto::admin::{Finding, Mismatch, Part, Problem, Remedy};
use plait_proto::{ObjectId, TargetId};
use serde::Serialize;

use crate::output::shown;

/// Its paths are escaped, as in the text.
#[derive(Serialize)]
pub(super) struct Report {
    kind: &'static str,
    inode: Option<u64>,
    paths: Vec<String>,
    #[serde(flatten)]
    figures: Figures,
    message: String,
    remedy: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    saved_as: Option<String>,
    #[serde(skip)]
    outcome: String,
}

#[derive(Default, Serialize)]
struct Figures {
    #[serde(skip_serializing_if = "Option::is_none")]
    target: Option<TargetId>,
    /// Its file, below the target's directory.
    #[serde(skip_serializing_if = "Option::is_none")]
    object: Option<String>,
    #[serde(flatten)]
    mismatch: Option<Mismatch>,
}

fn path(bytes: &[u8]) -> String {
    shown(OsStr::from_bytes(bytes))
}

fn file_of(object: ObjectId) -> String {
    shown(plait_oss::object_path(object))
}

fn figures(problem: &Problem) -> Figures {
    let of_object = |target, object, recorded, found| Figures {
        target: Some(target),
        object: Some(file_of(object)),
        mismatch: Some(Mismatch { recorded, found }),
    };
    match *problem {
        Problem::OrphanObject { target, object, length }
        | Problem::UnrecordedObject { target, object, length } => {
            of_object(target, object, 0, length)
        }
        Problem::MissingObject { target, object, length } => of_object(target, object, length, 0),
        Problem::ShortObject { target, object, length, .. } => {
            of_object(target, object, length.recorded, length.found)
        }
        Problem::UnreadableObject { target, object } => {
            Figures { mismatch: None, ..of_object(target, object, 0, 0) }
        }
        Problem::StrayFiles { target, .. } => {
            Figures { target: Some(target), ..Figures::default() }
        }
        Problem::Size(mismatch)
        | Problem::LinkCount(mismatch)
        | Problem::EntryCount(mismatch)
        | Problem::Parent(mismatch)
        | Problem::FileCount(mismatch) => {
            Figures { mismatch: Some(mismatch), ..Figures::default() }
        }
        _ => Figures::default(),
    }
}

/// For what `--repair` cannot mend.
fn advice(problem: &Problem) -> String {
    String::from(match problem {
        Problem::ShortObject { intact: Some(size), .. } => {
            return format!(
                "that part reads as EIO; put the object back, or truncate the file to the {size} \
                 bytes that come before the loss"
            );
        }
        Problem::UnrecordedObject { .. } => {
            "the file has changed since the restore, so this may have been cut off; move it away"
        }
        Problem::MissingObject { .. } | Problem::ShortObject { .. } => {
            "that part reads as EIO; put the object back, or remove the file"
        }
        Problem::StrayFiles { .. } => "move them away",
        Problem::DamagedRecord { .. } => "check the disk; remove the file, or restore the metadata",
        Problem::Lost(Part::Data) => "it reads as EIO; remove the file",
        Problem::Lost(Part::Xattrs) => "they read as EIO; copy what it holds, and remove it",
        Problem::UnsoundStore { .. } => "take a backup now, while the MDS still runs",
        _ => "check the disk",
    })
}

impl From<Finding> for Report {
    fn from(Finding { ino, paths, problem, remedy }: Finding) -> Self {
        let (kind, mut message) = problem.describe(file_of);
        let saved_as = match &remedy {
            Remedy::Saved(to) | Remedy::Adopted(to, _) => Some(path(to)),
            _ => None,
        };
        if let Remedy::Adopted(_, object) = remedy {
            message += &format!("; it is now {}", file_of(object));
        }
        let (remedy, outcome) = match remedy {
            Remedy::Reported if problem.is_mendable() => ("reported", String::new()),
            Remedy::Reported => ("reported", format!(" ({})", advice(&problem))),
            Remedy::Repaired if problem == Problem::Suspect => {
                ("repaired", " (acknowledged)".into())
            }
            Remedy::Repaired => ("repaired", " (repaired)".into()),
            Remedy::Saved(to) | Remedy::Adopted(to, _) => {
                ("saved", format!(" (saved as {})", path(&to)))
            }
            Remedy::InUse => ("in_use", " (not repaired: it is in use, or not at rest)".into()),
            Remedy::Unmendable => ("unmendable", format!(" (not repaired: {})", advice(&problem))),
            Remedy::Failed(error) => ("failed", format!(" (the repair failed: {error})")),
        };
        let (inode, paths) = (ino.map(|ino| ino.0), paths.iter().map(|p| path(p)).collect());
        Self { kind, inode, paths, figures: figures(&problem), message, remedy, saved_as, outcome }
    }
}

impl Report {
    pub(super) fn text(&self) -> String {
        let subject = match (self.paths.first(), self.inode) {
            (Some(path), _) => format!("{path}: "),
            (None, Some(inode)) => format!("#{inode}: "),
            (None, None) => String::new(),
        };
        let others = self.paths.iter().skip(1).map(|path| format!("  also named {path}\n"));
        format!("{subject}{}{}\n{}", self.message, self.outcome, String::from_iter(others))
    }
}
