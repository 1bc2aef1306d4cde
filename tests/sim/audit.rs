//! `fsck`, in the thick of the faults and after them, must find nothing that they do not explain.

use std::sync::Arc;
use std::time::Duration;

use plait_mds::Admin;
use plait_net::CallError;
use plait_proto::admin::{Finding, Fsck, FsckNews, Problem, Totals};

use crate::cluster::{Cluster, FS};
use crate::history::History;
use crate::machine::{Host, Process};

fn is_explained(history: &History, finding: &Finding) -> bool {
    match finding.problem {
        Problem::Suspect => history.loss_after(0).is_some(),
        _ => false,
    }
}

/// `None` if it was cut short.
pub(crate) async fn fsck(cluster: &Arc<Cluster>, patience: Duration) -> Option<Totals> {
    let (process, cluster) = (Process::new(&cluster.world, Host(3)), cluster.clone());
    let net = cluster.wires.network(&process);
    let check = async move {
        let hear = |news| {
            let FsckNews::Findings(findings) = news else { return Ok::<_, CallError>(()) };
            for finding in findings.iter().filter(|f| !is_explained(&cluster.history.lock(), f)) {
                cluster.world.fail(format_args!("fsck finds {finding:?}"));
            }
            Ok(())
        };
        let admin = Admin::connect(&net, &cluster.mds_addresses(), Some(FS), &cluster.key).await;
        let totals = admin.ok()?.fsck(Fsck { repair: false, patience }, hear).await.ok()?;
        cluster.world.count("checks by fsck");
        Some(totals)
    };
    process.run(check).await?
}
