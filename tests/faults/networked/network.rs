//! Nodes in network namespaces, joined by a router that can be told to misbehave.
//!
//! Nothing here has a name, an interface or a rule in the machine's own namespace.

use std::ffi::OsStr;
use std::fs::File;
use std::os::fd::AsRawFd;

use plait_harness::{Cmd, eventually};

const CONNECT: &str = r#"
    echo 1 >/proc/sys/net/ipv4/ip_forward
    ip link set lo up
    nft 'add table ip faults; add chain ip faults forward { type filter hook forward priority 0; }'
    n=0
    for node; do
        ip -batch - <<<"link add node$n type veth peer name eth0 netns $node
            address add 198.18.$n.1/24 dev node$n
            link set node$n up"
        nsenter --net="$node" ip -batch - <<<"link set lo up
            address add 198.18.$n.2/24 dev eth0
            link set eth0 up
            route add default via 198.18.$n.1"
        n=$((n + 1))
    done
"#;

/// Lasts while this file is open or a process is in it.
struct Namespace(File);

impl Namespace {
    fn new() -> Self {
        let first = Cmd::new("unshare").args(["--net", "sh", "-c", "echo; exec sleep 60"]).spawn();
        eventually("a namespace is made", 60, || first.has_ended() || !first.stdout().is_empty());
        assert!(!first.has_ended(), "{}", first.wait());
        Self(File::open(format!("/proc/{}/ns/net", first.pid())).unwrap())
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn command(&self, program: impl AsRef<OsStr>) -> Cmd {
        let path = std::env::var("PATH").unwrap_or_default() + ":/usr/sbin:/sbin";
        Cmd::new("nsenter").arg(format!("--net={}", self.path())).arg(program).env("PATH", path)
    }
}

pub(super) struct Network {
    router: Namespace,
    nodes: Vec<(&'static str, Namespace)>,
}

impl Network {
    pub(super) fn new(names: &[&'static str]) -> Self {
        let nodes: Vec<_> = names.iter().map(|name| (*name, Namespace::new())).collect();
        let router = Namespace::new();
        let script = router.command("bash").args(["-euc", CONNECT, "connect"]);
        script.args(nodes.iter().map(|(_, node)| node.path())).ok();
        Self { router, nodes }
    }

    fn index(&self, node: &str) -> usize {
        self.nodes.iter().position(|(name, _)| *name == node).expect(node)
    }

    pub(super) fn address(&self, node: &str) -> String {
        format!("198.18.{}.2", self.index(node))
    }

    /// A command on a node, or else on the router, which no fault keeps from any node.
    pub(super) fn command(&self, node: Option<&str>, program: impl AsRef<OsStr>) -> Cmd {
        node.map_or(&self.router, |node| &self.nodes[self.index(node)].1).command(program)
    }

    /// Adds an nftables rule for the packets between nodes.
    pub(super) fn rule(&self, packets: &str, fate: &str) {
        let line = format!("add rule ip faults forward {packets} counter {fate}");
        self.router.command("nft").arg(line).ok();
    }

    fn between(&self, from: &str, to: &str) -> String {
        format!("ip saddr {} ip daddr {}", self.address(from), self.address(to))
    }

    /// Drops what `from` sends to `to`, and tells neither.
    pub(super) fn block(&self, from: &str, to: &str) {
        self.rule(&self.between(from, to), "drop");
    }

    /// Drops the data that `from` sends to `to`, but not its bare acknowledgements.
    pub(super) fn mute(&self, from: &str, to: &str) {
        self.rule(&format!("{} ip length > 80", self.between(from, to)), "drop");
    }

    /// Answers with a reset whatever `from` sends to `to`.
    pub(super) fn refuse(&self, from: &str, to: &str) {
        self.rule(&format!("{} meta l4proto tcp", self.between(from, to)), "reject with tcp reset");
    }

    pub(super) fn isolate(&self, node: &str) {
        for end in ["saddr", "daddr"] {
            self.rule(&format!("ip {end} {}", self.address(node)), "drop");
        }
    }

    /// Removes all rules.
    pub(super) fn heal(&self) {
        self.router.command("nft").arg("flush chain ip faults forward").ok();
    }

    /// How many packets the rules have dropped or refused since the last [`Self::heal`].
    pub(super) fn hits(&self) -> u64 {
        let rules = self.router.command("nft").arg("list chain ip faults forward").ok();
        let count = |rest: &str| rest.split(' ').next()?.parse::<u64>().ok();
        rules.split("counter packets ").filter_map(count).sum()
    }

    /// Limits what the node sends.
    pub(super) fn throttle(&self, node: &str, bytes_per_second: usize) {
        let line = format!("qdisc add dev eth0 root tbf rate {bytes_per_second}bps burst 128k");
        self.command(Some(node), "tc").args(line.split(' ')).args(["latency", "100ms"]).ok();
    }

    fn sockets(&self, from: &str, to: &str) -> String {
        self.command(Some(from), "ss").args(["-Htn", "dst", &self.address(to)]).ok()
    }

    pub(super) fn is_connected(&self, from: &str, to: &str) -> bool {
        self.sockets(from, to).contains("ESTAB")
    }

    /// The bytes that `from` has sent to `to`, and that `to` has yet to acknowledge.
    pub(super) fn in_flight(&self, from: &str, to: &str) -> usize {
        let queued = |line: &str| line.split_whitespace().nth(2)?.parse::<usize>().ok();
        self.sockets(from, to).lines().filter_map(queued).sum()
    }
}
