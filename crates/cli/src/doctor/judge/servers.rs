//! The path to each server.

use plait_net::{CallError, NetError};
use plait_proto::FsError;
use plait_proto::cluster::{Status, Wire};

use crate::doctor::finding::{Check, Finding, Level};
use crate::doctor::gather::servers::{Miss, Oss, Path, Reached, Servers};
use crate::output::shown;

const MDS: Check = Check("mds");
const OSS: Check = Check("oss");

const START_OR_ROUTE: &str = "start the server, or if it is frozen, kill it first; if it runs, \
                              check its address, its transport, the route and the firewall";

/// `has_rdma`: this node could use RDMA, and its config lets it.
pub(super) fn all(servers: &Servers, has_rdma: bool) -> Vec<Finding> {
    let (mds, oss) = match servers {
        Servers::Unnamed => return Vec::new(),
        Servers::NoKey => {
            let cure = "run this as a user who can read a sound key, such as root";
            return vec![MDS.found(Level::Warning, "without a key, no server is checked", cure)];
        }
        Servers::NoNetwork(error) => {
            let error = format!("no server is checked: {}", shown(error.to_string()));
            return vec![MDS.error(Level::Failure, &error, "correct [network] in the config")];
        }
        Servers::Tried { mds, oss } => (mds, oss),
    };
    let statuses = Vec::from_iter(mds.iter().filter_map(|(_, status)| status.as_ref()));
    let first = statuses.first().copied();
    let mut findings = Vec::from_iter(mds.iter().map(|(path, _)| to_mds(path, first, has_rdma)));
    findings.extend(cluster(&statuses));
    for server in oss {
        findings.extend(server.rails.iter().map(|rail| to_oss(server, rail, has_rdma)));
    }
    findings
}

/// `serving`: what the MDS says, if it answered at any address.
fn to_mds(path: &Path, serving: Option<&Status>, has_rdma: bool) -> Finding {
    let name = shown(&path.address);
    let miss = match &path.outcome {
        Ok(reached) => return working(MDS, &name, reached, has_rdma),
        Err(miss) => miss,
    };
    let (level, cure) = match serving {
        None => (Level::Failure, START_OR_ROUTE),
        Some(status) if status.mds_addresses.contains(&path.address) => {
            (Level::Warning, "the MDS listens there, so check this rail's route and firewall")
        }
        Some(_) => {
            (Level::Note, "none for a standby, which listens nowhere; else check this address")
        }
    };
    broken(MDS, &name, miss, level, cure)
}

fn to_oss(server: &Oss, rail: &Path, has_rdma: bool) -> Finding {
    let name = format!("{} at {}", shown(&server.host), shown(&rail.address));
    let miss = match &rail.outcome {
        Ok(_) if !server.is_up => {
            let summary = format!("{name} answers, but the MDS counts its targets as down");
            let cure = "see that server's log, and run `plait doctor` on its machine";
            return OSS.found(Level::Failure, summary, cure);
        }
        Ok(reached) => return working(OSS, &name, reached, has_rdma),
        Err(miss) => miss,
    };
    let has_other_rail = server.rails.iter().any(|rail| rail.outcome.is_ok());
    let (level, cure) = match (server.is_up, has_other_rail) {
        (false, _) => (Level::Failure, "the MDS has lost it too, so start it, or its standby"),
        (true, true) => (Level::Warning, "another rail works, so check this one's cable and route"),
        (true, false) => (
            Level::Failure,
            "the MDS counts it as up, so check the route, the firewall and the address that it \
             advertises; if it is frozen, kill it and start it again",
        ),
    };
    broken(OSS, &name, miss, level, cure)
}

fn working(check: Check, name: &str, reached: &Reached, has_rdma: bool) -> Finding {
    let millis = reached.clock.round_trip.as_secs_f64() * 1e3;
    let summary = format!("{name} answers over {} in {millis:.2} ms", reached.wire);
    if has_rdma && reached.wire == Wire::Tcp && !reached.is_loopback {
        let cure = "give the server by its address on the RDMA network, run `plait doctor` on \
                    its machine, and try the pair with `rping`";
        return check.found(Level::Warning, format!("{summary}, though this node has RDMA"), cure);
    }
    check.ok(summary)
}

/// `level` and `cure` are for a server that is merely out of reach.
fn broken(check: Check, name: &str, miss: &Miss, level: Level, cure: &str) -> Finding {
    match miss {
        Miss::Silent => check.found(level, format!("{name} does not answer"), cure),
        Miss::OutOfTime => check.found(
            level,
            format!("{name} had not answered when the time ran out"),
            format!("give a longer --timeout; if that does not help: {cure}"),
        ),
        Miss::Failed(CallError::Link(NetError::Unreachable { wire, cause, .. })) => {
            check.found(level, format!("cannot reach {name} over {wire}: {}", shown(cause)), cure)
        }
        Miss::Failed(error) => {
            let is_permanent = matches!(error, CallError::Link(error) if error.is_permanent());
            let level = if is_permanent { Level::Failure } else { level.max(Level::Warning) };
            check.error(level, &format!("{name}: {}", shown(error.to_string())), cure)
        }
    }
}

/// What the MDS says of itself, at each address where it answered.
fn cluster(statuses: &[&Status]) -> Vec<Finding> {
    let Some(first) = statuses.first() else { return Vec::new() };
    let mut findings = Vec::new();
    let identity =
        |status: &Status| (status.fs, status.mds_host.clone(), status.mds_addresses.clone());
    if let Some(other) = statuses.iter().find(|other| identity(other) != identity(first)) {
        let [one, other] =
            [first, other].map(|mds| format!("{} for {}", shown(&mds.mds_host), mds.fs));
        findings.push(MDS.found(
            Level::Failure,
            format!("two metadata servers answer: {one}, and {other}"),
            "stop the one that serves a copy, or take its address out of the config",
        ));
    }
    if first.restored {
        let cure = "run `plait fsck --repair`";
        findings.push(MDS.error(Level::Failure, &FsError::Restored.to_string(), cure));
    }
    if first.targets.targets.is_empty() {
        let cure = "format a target, and start an object server on it";
        findings.push(OSS.found(Level::Warning, "the filesystem has no target", cure));
    }
    findings
}

#[cfg(test)]
mod tests {
    use super::super::expect;
    use super::*;

    fn over(wire: Wire) -> Path {
        let (asked, round_trip, answer) = Default::default();
        let clock = crate::doctor::gather::servers::Reading { asked, round_trip, answer };
        let reached = Reached { wire, is_loopback: false, clock };
        Path { address: "192.0.2.1:7941".into(), outcome: Ok(reached) }
    }

    fn silent() -> Path {
        Path { address: "198.51.100.1:7941".into(), outcome: Err(Miss::Silent) }
    }

    fn first_rail(is_up: bool, rails: Vec<Path>, has_rdma: bool) -> Finding {
        let server = Oss { host: "oss\n1".into(), is_up, rails };
        to_oss(&server, &server.rails[0], has_rdma)
    }

    #[test]
    fn a_dead_rail_is_told_from_a_dead_route_and_a_dead_server() {
        expect(&first_rail(true, vec![silent(), over(Wire::Tcp)], false), Level::Warning, "rail");
        expect(&first_rail(true, vec![silent()], false), Level::Failure, "firewall");
        expect(&first_rail(false, vec![silent()], false), Level::Failure, "start it, or");
        expect(&first_rail(false, vec![over(Wire::Tcp)], false), Level::Failure, "as down");
    }

    #[test]
    fn tcp_is_a_fault_where_rdma_could_be_had() {
        expect(&first_rail(true, vec![over(Wire::Tcp)], true), Level::Warning, "rping");
        expect(&first_rail(true, vec![over(Wire::Rdma)], true), Level::Ok, r"oss\n1 at");
        expect(&first_rail(true, vec![over(Wire::Tcp)], false), Level::Ok, "over tcp");
    }
}
