//! The metrics of the MDS, and of the targets as it knows them.

use plait_mds::{Gauges, Server};
use plait_proto::cluster::TargetInfo;

use super::page::Page;
use super::{Exporter, requests};

pub(crate) fn publish(exporter: &Exporter, server: &Server) {
    let probe = server.probe();
    exporter.publish(move |page| {
        requests::write(page, "mds");
        if let Some(gauges) = probe.read() {
            write_server(page, &gauges);
            write_targets(page, &gauges.targets);
        }
    });
}

fn write_server(page: &mut Page, mds: &Gauges) {
    let Gauges { clients, disk, .. } = mds;
    page.gauge("plait_mds_info", "The filesystem's id.")
        .with(&[("filesystem", &mds.fs.to_string())], 1);
    page.gauge("plait_mds_files", "Inodes of every type.").is(mds.files);
    page.gauge("plait_mds_suspect_files", "Inodes that may have lost changes.").is(mds.suspects);
    page.gauge("plait_mds_sessions", "Clients, by how they are connected.")
        .with(&[("transport", &"tcp")], clients.over_tcp)
        .with(&[("transport", &"rdma")], clients.over_rdma)
        .with(&[("transport", &"none")], clients.disconnected);
    page.counter("plait_mds_evictions_total", "Clients evicted.").is(clients.evictions);
    page.gauge("plait_mds_leases", "Leases that clients hold.").is(mds.leases);
    page.gauge("plait_mds_max_leases", "The limit on leases.").is(mds.max_leases);
    page.gauge("plait_mds_recovering", "1 while it waits for its clients after a restart.")
        .flag(clients.recovering);
    page.gauge("plait_mds_restored", "1 while a restored store refuses mounts.").flag(mds.restored);
    page.gauge("plait_mds_disk_size_bytes", "The size of its disk.").is(disk.total_bytes);
    page.gauge("plait_mds_disk_used_bytes", "Space used on its disk.").is(disk.used_bytes);
    page.gauge("plait_mds_disk_available_bytes", "Room on its disk.").is(disk.available_bytes);
}

fn write_targets(page: &mut Page, targets: &[TargetInfo]) {
    let mut gauge = |name: &str, help: &str, value: fn(&TargetInfo) -> u64| {
        let mut family = page.gauge(name, help);
        for target in targets {
            family.with(
                &[("target", &target.id.0.to_string()), ("host", &target.host)],
                value(target),
            );
        }
    };
    gauge("plait_target_up", "1 while its server reports to the MDS.", |t| t.wire.is_some().into());
    gauge("plait_target_stalled", "1 while its disk does not answer.", |t| t.stalled.into());
    gauge("plait_target_size_bytes", "The size of its disk.", |t| t.space.total_bytes);
    gauge("plait_target_used_bytes", "Space used on its disk.", |t| t.space.used_bytes);
    gauge("plait_target_available_bytes", "Room on its disk.", |t| t.space.available_bytes);
    gauge("plait_target_inodes", "Inodes of its disk, used or not.", |t| t.space.total_inodes);
    gauge("plait_target_free_inodes", "Free inodes on its disk.", |t| t.space.free_inodes);
}
