//! What only RDMA has: registered memory, shared receive queues, and the choice of wire.

use std::process::Command;

use plait_net::{Key, NetConfig, NetError, Network, ObjectServers, TargetMap, Transport, Wire};
use plait_proto::TargetId;
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use crate::fixture::*;
use crate::object_servers::{client_of, use_rails};
use crate::raw::Raw;

/// The least that is accepted: one block in each pool.
const LEAST_MEMORY: u64 = 6 << 20;

async fn server_with(config: NetConfig) -> Server {
    assert_eq!(wire(), Wire::Rdma, "run this inside tests/rdma-vm");
    Server::on(Network::new(config).unwrap(), &rails()[..1], Key::generate().unwrap()).await
}

fn with_memory(bytes: u64) -> NetConfig {
    NetConfig { rdma_memory_bytes: Some(bytes), ..config() }
}

fn counter(device: &str, name: &str) -> u64 {
    let path = format!("/sys/class/infiniband/{device}/ports/1/hw_counters/{name}");
    std::fs::read_to_string(path).unwrap().trim().parse().unwrap()
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn many_connections_share_a_receive_queue_that_never_runs_dry() {
    run(async {
        let server = server_with(with_memory(LEAST_MEMORY)).await;
        let (net, packets) = (network(), counter("rxe0a", "rcvd_pkts"));
        let (mut connections, names) = (Vec::new(), server.names());
        // 320 buffers, less 8 spare, at 4 each. Nobody has asked for more yet.
        let refusal = loop {
            match net.connect(&names, None, &server.key, None).await {
                Ok(connection) => connections.push(connection),
                Err(refusal) => break refusal,
            }
        };
        assert_eq!(connections.len(), 78, "{refusal}");
        assert!(refusal.to_string().contains("refused"), "{refusal}");
        at_once(78 * 4, |seed| {
            let connection = connections[seed as usize % 78].clone();
            async move { echo(&connection, seed, 100, 30_000).await }
        })
        .await;
        assert!(counter("rxe0a", "rcvd_pkts") - packets > 78 * 4 * 7);
        for device in ["rxe0a", "rxe0b"] {
            assert_eq!(counter(device, "send_rnr_err") + counter(device, "rcvd_rnr_err"), 0);
        }

        // The buffers of a closed connection serve another, once its queue pair is gone.
        connections.pop();
        while net.connect(&names, None, &server.key, None).await.is_err() {}
    });
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn calls_take_turns_at_exhausted_pools() {
    run(async {
        let server = server_with(with_memory(LEAST_MEMORY)).await;
        let connection = server.dial().await;
        at_once(48, |seed| {
            let (connection, len) = (connection.clone(), [MIB, 20_000, 300_000][seed as usize % 3]);
            async move {
                match seed % 2 {
                    0 => put(&connection, seed, len).await,
                    _ => get(&connection, seed, len).await,
                }
            }
        })
        .await;
    });
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn a_server_that_sits_on_the_pools_does_not_stop_calls_to_another() {
    run(async {
        let stalled = server_with(with_memory(LEAST_MEMORY)).await;
        let sound = Server::on(stalled.net.clone(), &rails()[..1], stalled.key.clone()).await;
        let (stuck, working) = (stalled.dial().await, sound.dial().await);
        let mut parked = Vec::new();
        for (shape, len) in [(Shape::Put, MIB), (Shape::Get, 0)] {
            let stuck = stuck.clone();
            tokio::spawn(async move { stuck.call_with(&Park(0, shape), &[pattern(0, len)]).await });
            parked.push(stalled.desk.parked().await);
        }
        tokio::join!(put(&working, 1, MIB), get(&working, 2, MIB));

        // Once the connection is closed, the server can no longer read what was lent to it.
        stuck.close();
        stalled.desk.closed().await;
        assert!(parked[0].payload().await.is_err());
        tokio::join!(put(&working, 3, MIB), get(&working, 4, MIB));
    });
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn connections_that_die_in_mid_transfer_leak_nothing() {
    run(async {
        // Room for 14 connections on the dialling side, and one transfer each way.
        let server = server_with(with_memory(LEAST_MEMORY)).await;
        let names = server.names();
        // A closed connection frees its room only once its queue pair has drained. One that leaked
        // would keep this waiting.
        let dial = async || loop {
            match server.net.connect(&names, None, &server.key, None).await {
                Err(NetError::RdmaFull) => tokio::task::yield_now().await,
                outcome => break outcome.unwrap(),
            }
        };
        for round in 0..24 {
            let connection = dial().await;
            let (len, _call) = (MIB / 4, park(&connection, 0));
            let request = server.desk.parked().await;
            let (put, get, payload) =
                (Put(0, len), Get { seed: 0, len, room: len }, [pattern(0, len)]);
            tokio::select! {
                _ = connection.call_with(&put, &payload) => {}
                _ = connection.call(&get) => {}
                () = echo(&connection, 0, 0, 20_000) => {}
            }
            if round % 2 == 0 { &connection } else { request.connection() }.close();
            server.desk.closed().await;
        }
        let connection = dial().await;
        // The server's whole pool, for which a leak would keep these waiting.
        put(&connection, 1, MIB).await;
        get(&connection, 2, MIB).await;
    });
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn a_peer_that_stops_reading_holds_up_no_other() {
    run(async {
        let server = server_with(with_memory(LEAST_MEMORY)).await;
        let mut deaf = Raw::greet(&server).await;
        deaf.send(&crate::raw::Frame::request(&Inflate(MIB / 2)).bytes().repeat(8)).await;
        let connection = server.dial().await;
        echo(&connection, 0, 100_000, 100_000).await;
        for _ in 0..8 {
            assert_eq!(deaf.frame().await.message.len(), MIB / 2 + 12);
        }
    });
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn calls_leave_a_rail_that_drops_everything_and_come_back() {
    run(async {
        assert_eq!(wire(), Wire::Rdma, "run this inside tests/rdma-vm");
        let _rail = SECOND_RAIL.lock().await;
        let server = Server::on(network(), &rails(), Key::generate().unwrap()).await;
        let (servers, _) = client_of(&server);
        let tc = |words: &str| {
            let mut command = Command::new("tc");
            command.env("PATH", "/usr/sbin:/sbin:/usr/bin").args(words.split(' '));
            assert!(command.status().unwrap().success());
        };
        use_rails(&servers, &server, 2).await;
        tc("qdisc add dev rail1b root netem loss 100%");
        use_rails(&servers, &server, 1).await;
        tc("qdisc del dev rail1b root");
        use_rails(&servers, &server, 2).await;
    });
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn auto_prefers_rdma_and_rdma_never_falls_back() {
    use Transport::{Auto, Rdma, Tcp};
    run(async {
        let using = |transport| NetConfig { transport, ..config() };
        for (listening, wires) in [
            (Auto, [Some(Wire::Rdma), Some(Wire::Tcp), Some(Wire::Rdma)]),
            (Tcp, [Some(Wire::Tcp), Some(Wire::Tcp), None]),
            (Rdma, [Some(Wire::Rdma), None, Some(Wire::Rdma)]),
        ] {
            let server = server_with(using(listening)).await;
            for (dialling, wire) in [Auto, Tcp, Rdma].into_iter().zip(wires) {
                let net = Network::new(using(dialling)).unwrap();
                let connection = net.connect(&server.names(), None, &server.key, None).await.ok();
                assert_eq!(
                    connection.as_ref().map(|c| c.wire()),
                    wire,
                    "{dialling} to {listening}"
                );
                if let Some(connection) = connection {
                    assert_eq!(connection.local().ip(), config().source_addresses[0]);
                    get(&connection, 0, 100_000).await;
                }
            }
        }
    });
}

/// A limit holds for a whole process, so this runs itself again in one of its own.
#[test]
#[ignore = "needs tests/rdma-vm"]
fn a_low_memlock_limit_is_named_and_the_usual_one_is_enough() {
    const IS_CHILD: &str = "PLAIT_TEST_MEMLOCK";
    if std::env::var_os(IS_CHILD).is_none() {
        let name = std::thread::current().name().unwrap().to_owned();
        let mut child = Command::new(std::env::current_exe().unwrap());
        let output =
            child.args(["--ignored", "--exact", &name]).env(IS_CHILD, "1").output().unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("ok. 1 passed"), "{report}");
    }
    let mut sets = capabilities(None).unwrap();
    sets.effective.remove(CapabilitySet::IPC_LOCK);
    set_capabilities(None, sets).unwrap();
    let limit =
        |bytes| setrlimit(Resource::Memlock, Rlimit { current: Some(bytes), maximum: None });
    let adaptive = || NetConfig { rdma_memory_bytes: None, ..config() };
    run(async {
        limit(64 << 10).unwrap();
        let refusal = Network::new(adaptive()).unwrap_err().to_string();
        assert!(
            refusal.contains("limit is 64 KiB") && refusal.contains("LimitMEMLOCK"),
            "{refusal}"
        );
        let fallback = server_with(NetConfig { transport: Transport::Auto, ..adaptive() }).await;
        assert_eq!(fallback.dial().await.wire(), Wire::Tcp);

        limit(8 << 20).unwrap();
        let (server, late) = (server_with(adaptive()).await, Network::new(adaptive()).unwrap());
        let connection = server.dial().await;
        tokio::join!(put(&connection, 1, MIB), get(&connection, 2, MIB));

        // Here it is the driver that refuses.
        limit(64 << 10).unwrap();
        let refusal = late.connect(&server.names(), None, &server.key, None).await.unwrap_err();
        assert!(matches!(refusal, NetError::Memlock { limit_bytes: 65536, .. }), "{refusal}");
    });
}

#[test]
#[ignore = "needs tests/rdma-vm"]
fn a_client_short_of_memory_still_reaches_every_server() {
    struct Each(Vec<Vec<String>>);

    impl TargetMap for Each {
        fn addresses(&self, target: TargetId) -> Option<Vec<String>> {
            self.0.get(target.0 as usize).cloned()
        }
    }

    run(async {
        // The least memory has room for 14 connections.
        let (net, key, mut servers) = (network(), Key::generate().unwrap(), Vec::new());
        for _ in 0..18 {
            servers.push(Server::on(net.clone(), &rails()[..1], key.clone()).await);
        }
        let map = std::sync::Arc::new(Each(servers.iter().map(Server::names).collect()));
        let short = Network::new(with_memory(LEAST_MEMORY)).unwrap();
        let client = ObjectServers::new(short, FS, key.client(), map);
        for target in (0..18).chain([0]) {
            let put = client.call(TargetId(target), &Put(1, 100), &[pattern(1, 100)]).await;
            assert!(put.unwrap().0);
        }
    });
}
