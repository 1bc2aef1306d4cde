//! From facts to findings. Nothing here does I/O.

mod clocks;
mod files;
mod machine;
mod mounts;
mod rdma;
mod servers;

use plait_net::Transport;

use super::finding::{Check, Finding, Level};
use super::gather::{Facts, Setup};
use crate::output::shown;

const CONFIG: Check = Check("config");

pub(super) fn all(facts: &Facts) -> Vec<Finding> {
    let Facts { setup, transport, machine, rdma, keys, storage, servers, mounts } = facts;
    let serves = !storage.is_empty();
    let wants_rdma = *transport != Transport::Tcp && !rdma.ports.is_empty();
    let has_rdma = wants_rdma && rdma.start.is_ok() && rdma.ports.iter().any(rdma::is_usable);

    let mut findings = vec![config(setup), machine::kernel(&machine.kernel, serves)];
    findings.extend(machine::fuse(machine, serves));
    findings.extend(rdma::all(rdma, *transport));
    findings.push(rdma::memlock(rdma, *transport, machine.memlock_bytes));
    findings.push(machine::open_files(machine.open_files, serves));
    let needs_key = matches!(setup, Setup::Complete(_));
    findings.extend(keys.iter().flat_map(|keys| files::keys(keys, needs_key)));
    let admin_key = keys.as_ref().and_then(|keys| keys.as_ref().ok()?.admin.as_ref());
    for (dir, found) in storage {
        findings.push(files::storage(dir, found, admin_key, machine.service_uid));
    }
    findings.extend(servers::all(servers, has_rdma));
    findings.extend(clocks::all(servers));
    findings.extend(mounts.iter().map(|(point, health)| mounts::mount(point, health)));
    findings
}

fn config(setup: &Setup) -> Finding {
    match setup {
        Setup::Complete(path) => CONFIG.ok(shown(path)),
        Setup::Absent(path) => CONFIG.found(
            Level::Note,
            format!("there is no {}, so no server is checked", shown(path)),
            "copy the cluster's config there, or name it with --config",
        ),
        Setup::WithoutMds(path) => CONFIG.found(
            Level::Warning,
            format!("{} names no MDS, so no server is checked", shown(path)),
            "add `addresses` under [mds]",
        ),
        Setup::Broken(error) => CONFIG.error(Level::Failure, error, "correct the file"),
    }
}

/// Checks that `finding` has this level, and `words` in its summary or its cure.
#[cfg(test)]
#[track_caller]
fn expect(finding: &Finding, level: Level, words: &str) {
    let text = format!("{} {}", finding.summary, finding.cure.as_deref().unwrap_or_default());
    assert!(finding.level == level && text.contains(words), "{finding:?}");
}
