//! Five machines, set up by the commands in docs/deploying.md.

use std::collections::BTreeMap;

use plait_harness::{eventually, require_root, require_tool};

use crate::node::Node;

const NODES: [(&str, u8); 5] =
    [("mds1", 1), ("oss1", 11), ("oss2", 12), ("node1", 21), ("node2", 22)];

/// The nodes run no ssh server, so this `scp -p FILE NODE:DIR` goes by their directories.
const SCP: &str = r#"scp() { local home=HOME_OF_${3%%:*}; cp "$1" "$2" "${!home}${3#*:}"; }"#;

/// Runs each `sh` block of `page` on the nodes that its first line names. Returns how many ran.
fn follow(page: &str, nodes: &BTreeMap<&str, Node>) -> usize {
    let blocks = page.split("```sh\n").skip(1).map(|rest| rest.split("```").next().unwrap());
    let run = |block: &str| {
        let heading = block.lines().next().unwrap();
        let names = heading.strip_prefix("# On ").and_then(|rest| rest.strip_suffix(':'));
        let names = match names.expect("each block says where it runs") {
            "every node" => nodes.keys().copied().collect(),
            names => Vec::from_iter(names.split(", ")),
        };
        for name in names {
            let mut command = nodes[name].root(&format!("{}\n{block}", SCP));
            for (other, node) in nodes {
                command = command.env(format!("HOME_OF_{other}"), node.home().join("inbox"));
            }
            command.ok();
        }
    };
    blocks.map(run).count()
}

#[test]
fn the_documented_cluster_passes_fio_across_network_namespaces() {
    if !require_root() || !require_tool("fio") || !require_tool("ip") {
        return;
    }
    let switch = Node::boot("switch");
    switch.root("ip link add hub type bridge; ip link set hub up").ok();
    let nodes = BTreeMap::from(NODES.map(|(name, number)| {
        let node = Node::boot(name);
        let cable = format!(
            "ip link add {name} master hub up type veth peer name ib0 netns {}",
            node.pid()
        );
        // Not `switch.root`: in its own namespace the node's process has no id.
        let plug = plait_harness::Cmd::new("nsenter").arg(format!("--target={}", switch.pid()));
        plug.arg("--net").args(cable.split(' ')).env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").ok();
        node.root(&format!(
            "ip address add 10.10.0.{number}/24 dev ib0; ip link set ib0 up
             mkdir -p inbox/etc/plait /etc/plait; mount -n --bind inbox/etc/plait /etc/plait"
        ))
        .ok();
        (name, node)
    }));

    let page =
        std::fs::read_to_string(plait_harness::repository().join("docs/deploying.md")).unwrap();
    let (start, stop) = page.split_once("\n## Stop\n").unwrap();
    assert_eq!(follow(start, &nodes), 8);

    let status = nodes["node2"].nobody("plait status /mnt/scratch --json").json();
    let hosts = |list: &str| {
        let members = status[list].as_array().unwrap().iter();
        Vec::from_iter(members.filter(|m| m["transport"] == "tcp").map(|m| m["host"].clone()))
    };
    assert_eq!(hosts("servers"), ["oss1", "oss2"], "{status}");
    assert_eq!(hosts("clients"), ["node1", "node2"], "{status}");
    nodes["node1"].root("test ! -e /etc/plait/admin.key").ok();

    nodes["node1"].nobody("mkdir /mnt/scratch/fio; plait setstripe -c -1 /mnt/scratch/fio").ok();
    let fio = |node: &str, job: &str, flags: &str| {
        let line = format!(
            "cd /mnt/scratch/fio; fio --name={job} {flags} --verify=crc32c --verify_fatal=1 \
             --verify_state_save=0 --output-format=json"
        );
        nodes[node].nobody(&line).timeout(240).spawn()
    };
    for (job, flags, bytes) in [
        ("random", "--rw=randwrite --bs=4k --size=8M", 8 << 20),
        ("sequential", "--rw=write --bs=1M --size=64M", 64 << 20),
    ] {
        // Both write and verify at once; then each verifies the other's file.
        for (files, extra) in [(["a", "b"], "--end_fsync=1"), (["b", "a"], "--verify_only")] {
            let runs = [("node1", files[0]), ("node2", files[1])].map(|(node, file)| {
                fio(node, &format!("{job}-{file}"), &format!("{flags} {extra}"))
            });
            for run in runs {
                let report: serde_json::Value = serde_json::from_str(&run.wait().ok()).unwrap();
                assert_eq!(report["jobs"][0]["error"], 0);
                assert_eq!(report["jobs"][0]["read"]["io_bytes"], bytes);
            }
        }
    }
    for oss in ["oss1", "oss2"] {
        let mib: u64 =
            nodes[oss].root("du -sm /srv/plait/ost0 | cut -f1").ok().trim().parse().unwrap();
        assert!(mib >= 72, "{oss} holds {mib} MiB, not half of the data");
    }

    assert_eq!(follow(stop, &nodes), 3);
    for server in ["oss1", "oss2", "mds1"] {
        let left = || nodes[server].root("ls /run").ok();
        eventually("a clean stop", 60, || !left().contains("plait-"));
    }
}
