//! What `plait status` calls unhealthy. deploy/monitoring/alerts.yml has the same thresholds.

use plait_proto::FsError;
use plait_proto::cluster::{Space, Status, TargetInfo};
use serde::Serialize;

use crate::output::shown;
use crate::units::human;

/// The exit code when the MDS has answered, and something is wrong.
pub(super) const UNHEALTHY: u8 = 3;
/// A disk is nearly full when less than one part in this many is free.
const LAST_PART: u64 = 20;
/// The MDS takes nothing new below 512 MiB or a quarter of its disk, which on a small disk is more
/// than the last part. It counts as nearly full below this, or a third.
const MDS_MARGIN_BYTES: u64 = 1 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
enum Kind {
    Restored,
    Recovering,
    MdsNearlyFull,
    SuspectFiles,
    Damaged,
    NoTargets,
    TargetDown,
    TargetStalled,
    TargetNearlyFull,
}

#[derive(Serialize)]
pub(super) struct Problem {
    kind: Kind,
    target: Option<u32>,
    /// Safe to print.
    message: String,
}

pub(super) fn problems(status: &Status) -> Vec<Problem> {
    let (disk, targets) = (&status.targets.mds, &status.targets.targets);
    let margin = MDS_MARGIN_BYTES.min(disk.total_bytes / 3);
    let checks = [
        (status.restored, Kind::Restored, FsError::Restored.to_string()),
        (
            status.recovering,
            Kind::Recovering,
            "the MDS has restarted, and serves nobody until its clients are back or evicted".into(),
        ),
        (
            lacks_bytes(disk) || disk.available_bytes < margin,
            Kind::MdsNearlyFull,
            format!(
                "the MDS is nearly full, with {} left; delete files, or grow its disk",
                human(disk.available_bytes)
            ),
        ),
        (
            status.suspects > 0,
            Kind::SuspectFiles,
            format!(
                "suspect files: {}; a server may have lost changes to them; see `plait fsck`",
                status.suspects
            ),
        ),
        (
            status.damage > 0,
            Kind::Damaged,
            format!(
                "findings of lost data: {}; run `plait fsck`, do what it says, and run it again",
                status.damage
            ),
        ),
        (
            targets.is_empty(),
            Kind::NoTargets,
            "there are no targets; start an object server".into(),
        ),
    ];
    let found = checks.into_iter().filter(|(found, ..)| *found);
    let general = found.map(|(_, kind, message)| Problem { kind, target: None, message });
    general.chain(targets.iter().filter_map(target_problem)).collect()
}

fn target_problem(
    TargetInfo { id, host, wire, space, stalled, .. }: &TargetInfo,
) -> Option<Problem> {
    let full = |left: String| {
        (Kind::TargetNearlyFull, format!("nearly full, with {left} left; delete or move files"))
    };
    let (kind, state) = if wire.is_none() {
        (Kind::TargetDown, "down; start its server, or see its log".into())
    } else if *stalled {
        (Kind::TargetStalled, "stalled: its disk does not answer; see `dmesg` there".into())
    } else if lacks_bytes(space) {
        full(human(space.available_bytes))
    } else if space.free_inodes < space.total_inodes / LAST_PART {
        full(format!("{} inodes", space.free_inodes))
    } else {
        return None;
    };
    let message = format!("target {} on {} is {state}", id.0, shown(host));
    Some(Problem { kind, target: Some(id.0), message })
}

/// By the measure of `df`, which leaves out what is reserved for root.
fn lacks_bytes(space: &Space) -> bool {
    space.available_bytes < space.used_bytes.saturating_add(space.available_bytes) / LAST_PART
}

pub(super) fn text(problems: &[Problem]) -> String {
    match problems {
        [] => "healthy\n".into(),
        _ => problems.iter().map(|problem| format!("UNHEALTHY: {}\n", problem.message)).collect(),
    }
}

#[cfg(test)]
mod tests {
    use plait_proto::cluster::{Targets, Wire};
    use plait_proto::{FsId, Stamp, TargetId};

    use super::*;

    fn mib(used: u64, available: u64) -> Space {
        let [used_bytes, available_bytes] = [used << 20, available << 20];
        let total_bytes = used_bytes + available_bytes;
        Space { total_bytes, used_bytes, available_bytes, ..Space::default() }
    }

    /// The problems of a healthy cluster with one target, after `change`.
    fn after(change: impl FnOnce(&mut Status)) -> Vec<Problem> {
        let (wire, space, version) = (Wire::Tcp, mib(95_000, 5000), Stamp(1));
        let (id, host, addresses) = (TargetId(7), "a\n\x1b".into(), Vec::new());
        let target = TargetInfo {
            id,
            host,
            addresses,
            wire: Some(wire),
            tenure: version,
            space,
            backing: Default::default(),
            stalled: false,
            duty: Default::default(),
        };
        let mut status = Status {
            fs: FsId([0; 16]),
            mds_host: String::new(),
            mds_addresses: Vec::new(),
            wire,
            recovering: false,
            targets: Targets { version, mds: space, targets: vec![target], pools: Vec::new() },
            clients: Vec::new(),
            client_count: 0,
            suspects: 0,
            damage: 0,
            restored: false,
        };
        change(&mut status);
        problems(&status)
    }

    fn kinds(change: impl FnOnce(&mut Status)) -> Vec<Kind> {
        after(change).iter().map(|problem| problem.kind).collect()
    }

    #[test]
    fn each_problem_is_named() {
        assert_eq!(text(&after(|_| {})), "healthy\n");
        assert_eq!(kinds(|s| s.targets.targets.clear()), [Kind::NoTargets]);
        assert_eq!(
            kinds(|s| (s.restored, s.recovering, s.suspects) = (true, true, 1)),
            [Kind::Restored, Kind::Recovering, Kind::SuspectFiles]
        );
        assert_eq!(kinds(|s| s.targets.targets[0].stalled = true), [Kind::TargetStalled]);
        let down = text(&after(|s| s.targets.targets[0].wire = None));
        assert!(down.starts_with(r"UNHEALTHY: target 7 on a\n\x1b is down;"), "{down}");
    }

    #[test]
    fn nearly_full() {
        let target = |space| kinds(|s| s.targets.targets[0].space = space);
        assert_eq!(target(mib(95_001, 4999)), [Kind::TargetNearlyFull]);
        assert_eq!(target(Space { total_inodes: 100, free_inodes: 5, ..mib(0, 9) }), []);
        let no_inodes = Space { total_inodes: 100, free_inodes: 4, ..mib(0, 9) };
        assert_eq!(target(no_inodes), [Kind::TargetNearlyFull]);
        assert_eq!(target(Space { used_bytes: u64::MAX, ..mib(0, 9) }), [Kind::TargetNearlyFull]);

        let mds = |space| kinds(|s| s.targets.mds = space);
        for space in [mib(95_001, 4999), mib(9000, 1023), mib(201, 99)] {
            assert_eq!(mds(space), [Kind::MdsNearlyFull], "{space:?}");
        }
        for space in [mib(9000, 1024), mib(200, 100)] {
            assert_eq!(mds(space), [], "{space:?}");
        }
    }
}
