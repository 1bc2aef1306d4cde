//! `plait status`, `df` and `stats`.

use plait_harness::{Signal, eventually};
use serde_json::json;

use crate::{assert_has, cluster, script};

#[test]
fn status_and_df_name_a_target_that_is_down() {
    let cluster = cluster().mounts(2).start();
    for line in ["plait status", "plait status mnt1"] {
        let status = script(&cluster, &format!("{line} --json")).json();
        assert_eq!(status["client_count"], 2);
        for n in 0..2 {
            assert_eq!(status["servers"][n]["targets"], json!([n]));
            assert_eq!(status["servers"][n]["transport"], "tcp");
            assert_eq!(status["clients"][n]["transport"], "tcp");
        }
        let point = cluster.mount(1).display().to_string();
        assert_has(&script(&cluster, line).ok(), &["mds", "tcp", &point]);
    }
    let df = || script(&cluster, "plait df --json mnt0").json()[0].clone();
    let size = df()["targets"][0]["total_bytes"].as_u64().unwrap();
    assert_eq!(df()["summary"]["total_bytes"], size, "the two targets share a disk");
    let kib = (size >> 10).to_string();
    assert_has(
        &script(&cluster, "plait df mnt0").ok(),
        &["1K-blocks", &kib, "filesystem_summary:"],
    );
    assert_has(&script(&cluster, "plait df -ih mnt0").ok(), &["IFree", "mnt0[MDT:0]"]);

    cluster.kill("oss1", Signal::KILL);
    eventually("the MDS notices", 30, || df()["targets"][1]["up"] == false);
    assert_eq!(df()["summary"]["total_bytes"], size);
    assert_has(&script(&cluster, "plait df -h mnt0").ok(), &["[OST:1] inactive"]);
    assert_has(&cluster.plait(["status"]).report(), &["DOWN"]);
}

#[test]
fn stats_count_traffic_and_cause_none() {
    let cluster = cluster().start();
    script(&cluster, "head -c 2M /dev/urandom >mnt0/file; sync mnt0/file").ok();
    let stats = cluster.stats(0);
    assert_eq!(stats.get("oss_written_bytes"), 2 << 20);
    assert_eq!(cluster.stats(0).get("mds_requests"), stats.get("mds_requests"));
    let status = cluster.status();
    assert_eq!(status["clients"][0]["session"], stats.get("session"));
    assert_has(&script(&cluster, "plait stats mnt0/file").ok(), &["oss_written_bytes", "2097152"]);
}
