//! `plait doctor`, on sound nodes and on nodes with one fault after another.

use plait_harness::{Cmd, NOBODY, Signal, eventually, require_root, require_tool};
use serde_json::Value;

use crate::node::Node;
use crate::{assert_has, cluster, inventory, script};

/// The findings of `plait doctor --json`.
pub(crate) struct Findings(Vec<Value>);

impl Findings {
    /// Checks what holds of every report: each fault has a cure, and the worst sets the exit code.
    #[track_caller]
    pub(crate) fn of(doctor: Cmd) -> Self {
        let output = doctor.output();
        let report: Value =
            serde_json::from_str(&output.stdout).unwrap_or_else(|_| panic!("{output}"));
        let findings = report["findings"].as_array().unwrap().clone();
        for finding in &findings {
            let has_cure = finding["cure"].as_str().is_some_and(|cure| !cure.is_empty());
            assert_eq!(has_cure, finding["level"] != "ok", "{finding}");
        }
        let (worst, code) = [("failure", 4), ("warning", 3), ("note", 0), ("ok", 0)]
            .into_iter()
            .find(|(level, _)| findings.iter().any(|finding| finding["level"] == *level))
            .unwrap();
        assert!(report["level"] == worst && output.status.code() == Some(code), "{output}");
        Self(findings)
    }

    /// Exactly `count` findings of that check and level have `words` in their summary or cure.
    #[track_caller]
    pub(crate) fn has(&self, count: usize, check: &str, level: &str, words: &str) -> &Self {
        let kind = self.0.iter().filter(|f| f["check"] == check && f["level"] == level);
        let found = kind.filter(|f| format!("{} {}", f["summary"], f["cure"]).contains(words));
        assert_eq!(found.count(), count, "{check} {level} {words:?}: {:#}", Value::from(&*self.0));
        self
    }
}

#[test]
fn each_server_is_reached_or_named() {
    let cluster = cluster().start();
    let doctor = |limit| Findings::of(cluster.plait(["doctor", "--json", "--timeout", limit]));
    doctor("60s")
        .has(1, "fuse", "ok", "/dev/fuse")
        .has(2, "keys", "ok", "0600")
        .has(1, "mds", "ok", "answers over tcp")
        .has(2, "oss", "ok", "answers over tcp")
        .has(1, "clock", "ok", "this node: 3");
    let status = cluster.plait(["status", "--json"]).json();
    let second = status["targets"][1]["addresses"][0].as_str().unwrap();
    assert_has(&cluster.plait(["doctor"]).output().stdout, &[second, "\nfailures: 0, warnings: "]);

    cluster.kill("oss1", Signal::KILL);
    eventually("the MDS misses it", 60, || {
        let status = cluster.plait(["status", "--json"]).output().stdout;
        serde_json::from_str::<Value>(&status).unwrap()["targets"][1]["up"] == false
    });
    doctor("60s")
        .has(1, "oss", "ok", "answers")
        .has(1, "oss", "failure", second)
        .has(1, "oss", "failure", "start it");
    assert_has(&cluster.plait(["doctor"]).output().stdout, &["\nFAILURE  oss ", " cure: "]);

    cluster.kill("mds", Signal::STOP);
    doctor("500ms").has(1, "mds", "failure", "--timeout").has(0, "oss", "ok", "");
    cluster.kill("mds", Signal::KILL);
    doctor("60s").has(1, "mds", "failure", "start the server");
}

#[test]
fn faults_of_the_config_the_keys_and_the_limits() {
    let cluster = cluster().oss(1).start();
    // Each in a copy of the config and the keys.
    let after = |fault: &str| {
        let copy = r#"copy=$(mktemp -d -p "$SCRATCH"); cp -p plait.toml *.key "$copy"; cd "$copy""#;
        let doctor = "exec plait doctor --json --config plait.toml";
        Findings::of(script(&cluster, &format!("{copy}; {{ {fault}; }} >/dev/null; {doctor}")))
    };
    for (fault, check, level, words) in [
        ("chmod 644 client.key", "keys", "failure", "chmod 600"),
        ("chmod 640 admin.key", "keys", "warning", "chmod 600"),
        ("cp admin.key client.key", "keys", "warning", "is the admin key"),
        ("cp client.key admin.key", "keys", "failure", "is a client key"),
        ("echo x >client.key", "keys", "failure", "not a Plait key"),
        ("rm client.key; mkfifo client.key", "keys", "failure", "not a Plait key"),
        ("rm *.key", "keys", "failure", "plait keygen"),
        ("plait keygen new; mv new/admin.key .", "keys", "failure", "not a pair"),
        ("rm *.key; plait keygen .", "mds", "failure", "wrong key"),
        ("echo '[netwrok]' >>plait.toml", "config", "failure", "did you mean `network`"),
        (": >plait.toml", "config", "warning", "add `addresses`"),
        ("mkdir mds", "storage", "note", "mount its disk"),
        ("ulimit -n 512", "open-files", "warning", "LimitNOFILE"),
    ] {
        after(fault).has(1, check, level, words);
    }

    cluster.down();
    let before = inventory(cluster.dir());
    Findings::of(cluster.plait(["doctor", "--json"])).has(1, "mds", "failure", "cannot reach");
    assert_eq!(inventory(cluster.dir()), before);
}

#[test]
fn a_skewed_clock_is_measured() {
    if !require_tool("faketime") {
        return;
    }
    let cluster = cluster().oss(1).start();
    for (offset, side) in [("+100", " s behind"), ("-100", " s ahead of")] {
        let line = format!("faketime --exclude-monotonic -m -f {offset} plait doctor --json");
        let found = Findings::of(script(&cluster, &line));
        found.has(2, "clock", "warning", side).has(2, "clock", "warning", "NTP");
        for finding in found.0.iter().filter(|finding| finding["check"] == "clock") {
            let (start, _) = finding["summary"].as_str().unwrap().split_once(side).unwrap();
            let seconds: f64 = start.rsplit(' ').next().unwrap().parse().unwrap();
            assert!((seconds - 100.0).abs() < 2.0, "{finding}");
        }
    }
}

#[test]
fn a_bare_node_is_told_what_it_lacks() {
    if !require_root() {
        return;
    }
    let node = Node::boot("bare");
    let doctor = "exec ./plait doctor --json";
    Findings::of(node.root(doctor)).has(1, "config", "note", "/etc/plait/plait.toml").has(
        1,
        "fuse",
        "note",
        "/sbin/mount.plait",
    );

    let strip = r#"mount -nt tmpfs none /dev; mount -nt tmpfs none /sys; mkdir -p /etc/plait
        printf 'network.transport = "rdma"\nmds.addresses = "127.0.0.1"' >/etc/plait/plait.toml
        ./plait keygen"#;
    node.root(strip).ok();
    Findings::of(node.root(doctor)).has(1, "fuse", "failure", "modprobe fuse").has(
        1,
        "rdma",
        "failure",
        "insists on RDMA",
    );
    Findings::of(node.nobody(doctor)).has(2, "keys", "note", "as root").has(
        1,
        "mds",
        "warning",
        "without a key",
    );
}

#[test]
fn following_the_cures_makes_storage_fit_its_user() {
    if !require_root() {
        return;
    }
    let cluster = cluster().prepare();
    let make = format!(
        "echo 'mds.dir = \"mds\"' >plait.toml; plait keygen; plait format mds; chown {NOBODY} mds"
    );
    let run = |line: &str| script(&cluster, line).env("PLAIT_CONFIG", "plait.toml");
    run(&make).ok();
    for wanted in ["chown -R", "admin.key"] {
        let found = Findings::of(run("plait doctor --json"));
        found.has(1, "storage", "failure", wanted);
        let finding = found.0.iter().find(|finding| finding["check"] == "storage").unwrap();
        run(finding["cure"].as_str().unwrap().split('`').nth(1).unwrap()).ok();
    }
    Findings::of(run("plait doctor --json")).has(0, "storage", "failure", "");
    let mds = run("exec plait mds --transport tcp --listen 127.0.0.1:0").user(NOBODY).spawn();
    eventually("the MDS starts", 60, || mds.stderr().contains("is ready") || mds.has_ended());
    mds.signal(Signal::TERM);
    mds.wait().ok();
}

#[test]
fn a_mount_that_is_hung_or_dead_is_a_failure() {
    let cluster = cluster().oss(1).mounts(2).start();
    let doctor = || Findings::of(cluster.plait(["doctor", "--json"]));
    let [first, second] = [0, 1].map(|index| cluster.mount(index).display().to_string());
    doctor().has(1, "mount", "ok", &first).has(1, "mount", "ok", &second);
    cluster.kill("mnt1", Signal::STOP);
    doctor().has(1, "mount", "failure", &format!("{second}: the mount does not answer"));
    cluster.kill("mnt1", Signal::KILL);
    doctor()
        .has(1, "mount", "failure", &format!("{second} has ended"))
        .has(1, "mount", "ok", &first);
}
