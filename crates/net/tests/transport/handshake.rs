//! Making a connection, and each way in which that is refused.

use std::time::Instant;

use plait_net::limits::{CONNECT_DEADLINE, MAX_HANDSHAKES};
use plait_net::{Key, NetConfig, NetError, Network, Role, Transport, Wire};
use plait_proto::FsId;
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use crate::fixture::*;
use crate::raw::*;

#[test]
fn the_key_gives_the_role_and_the_server_names_the_filesystem() {
    run(async {
        let server = Server::start().await;
        for (key, role) in [(server.key.client(), Role::Client), (server.key.clone(), Role::Admin)]
        {
            let connection = server.net.connect(&server.names(), None, &key, None).await.unwrap();
            let _call = park(&connection, 0);
            let request = server.desk.parked().await;
            for end in [&connection, request.connection()] {
                assert_eq!((end.role(), end.fs()), (role, FS));
            }
        }
    });
}

#[test]
fn a_wrong_key_or_filesystem_is_refused_for_good() {
    run(async {
        let server = Server::start().await;
        let (names, peer) = (server.names(), server.address());
        let stranger = Key::generate().unwrap();
        for key in [stranger.client(), stranger] {
            let refusal = server.net.connect(&names, Some(FS), &key, None).await.unwrap_err();
            assert!(refusal.is_permanent());
            assert_eq!(refusal, NetError::WrongKey { peer });
        }
        let ours = FsId([8; 16]);
        let refusal = server.net.connect(&names, Some(ours), &server.key, None).await.unwrap_err();
        assert!(refusal.is_permanent());
        assert_eq!(refusal, NetError::OtherFilesystem { peer, ours, theirs: FS });
    });
}

#[test]
fn a_proof_holds_for_one_role_and_one_handshake() {
    run(async {
        let server = Server::start().await;
        let client_secret = secret(&server.key.client());
        let (as_client, as_admin) = (hello([2, 2], 1), hello([2, 2], 1 | 2));

        let mut raw = Raw::dial(&server).await;
        raw.send(&as_admin).await;
        let challenge = raw.read(64).await;
        raw.send(&proof(&client_secret, "plait dialler", [&as_admin, &challenge])).await;
        assert_eq!(raw.until_closed().await, [1]);

        let mut raw = Raw::dial(&server).await;
        raw.send(&as_client).await;
        raw.read(64).await;
        raw.send(&proof(&client_secret, "plait dialler", [&as_client, &challenge])).await;
        assert_eq!(raw.until_closed().await, [1]);
    });
}

#[test]
fn a_server_names_its_versions_and_ignores_other_protocols() {
    run(async {
        let server = Server::start().await;
        for other in [[1, 1], [3, 5]] {
            let mut raw = Raw::dial(&server).await;
            raw.send(&hello(other, 1)).await;
            let answer = raw.until_closed().await;
            assert_eq!((answer.len(), &answer[..12]), (64, &b"PLAITRPC\x02\0\x02\0"[..]));
        }

        let mut raw = Raw::dial(&server).await;
        raw.send(b"GET / HTTP/1.1\r\n\r\n").await;
        assert_eq!(raw.until_closed().await, []);
    });
}

/// Dials a TCP server that answers the hello with `answer`, and says no more.
async fn refusal_after(answer: Vec<u8>) -> NetError {
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let names = [listener.local_addr().unwrap().to_string()];
    tokio::spawn(async move {
        let (mut socket, _) = listener.accept().await.unwrap();
        socket.write_all(&answer).await.unwrap();
        let _ = socket.read_to_end(&mut Vec::new()).await;
    });
    let net =
        Network::new(NetConfig { transport: Transport::Tcp, ..NetConfig::default() }).unwrap();
    net.connect(&names, None, &Key::generate().unwrap(), None).await.unwrap_err()
}

#[test]
fn a_dialler_says_what_is_wrong_with_a_server() {
    run(async {
        for (theirs, older) in [(1, "that node"), (3, "this node")] {
            let refusal = refusal_after(hello([theirs; 2], 1)).await;
            let told = format!("protocol {theirs}, and this program protocol 2; upgrade {older}");
            assert!(refusal.is_permanent() && refusal.to_string().contains(&told), "{refusal}");
        }
        let other = refusal_after(b"SSH-2.0-something\r\n".to_vec()).await;
        assert!(matches!(other, NetError::NotPlait { .. }), "{other}");
        let keyless = refusal_after([hello([2, 2], 1), vec![0; 33]].concat()).await;
        assert!(matches!(keyless, NetError::Impostor { .. }), "{keyless}");
        let mute = refusal_after(Vec::new()).await;
        assert!(!mute.is_permanent() && mute.to_string().contains("does not answer"), "{mute}");
    });
}

#[test]
fn stalled_handshakes_are_dropped_and_keep_nobody_out() {
    run(async {
        let server = Server::start().await;
        // Under emulation, so many links cannot be made within one deadline.
        let count = if wire() == Wire::Tcp { MAX_HANDSHAKES + 50 } else { 5 };
        let (mut stalled, started) = (Vec::new(), Instant::now());
        for _ in 0..count {
            stalled.push(Raw::dial(&server).await);
        }
        echo(&server.dial().await, 0, 10, 10).await;
        if count > MAX_HANDSHAKES {
            stalled.remove(0).until_closed().await;
            assert!(started.elapsed() < CONNECT_DEADLINE, "the oldest did not give way");
        }
        for raw in stalled {
            assert_eq!(raw.until_closed().await, []);
        }
        assert!(started.elapsed() >= CONNECT_DEADLINE);
    });
}

#[test]
fn the_first_address_that_works_is_taken() {
    run(async {
        let server = Server::start().await;
        let gone = Server::start().await.names();
        let names = [gone.clone(), vec!["host:port".to_owned()], server.names()].concat();
        let connection = server.net.connect(&names, None, &server.key, None).await.unwrap();
        assert_eq!(connection.peer(), server.address());

        let refusal = server.net.connect(&gone, None, &server.key, None).await.unwrap_err();
        assert!(!refusal.is_permanent() && refusal.to_string().contains(&gone[0]), "{refusal}");
        let refusal = server.net.connect(&names[1..2], None, &server.key, None).await.unwrap_err();
        assert!(matches!(refusal, NetError::Resolve { .. }), "{refusal}");
        let refusal = server.net.connect(&[], None, &server.key, None).await.unwrap_err();
        assert_eq!(refusal, NetError::NoAddress);
    });
}

#[test]
fn listening_needs_a_free_port_and_the_admin_key() {
    run(async {
        let server = Server::start().await;
        let (address, service) = (server.address(), || server.desk.service.clone());
        let refusal = server.net.listen(&[address], FS, &server.key, service()).await.unwrap_err();
        assert_eq!(refusal, NetError::PortInUse { address, wire: wire() });
        let refusal = server.net.listen(&rails(), FS, &server.key.client(), service()).await;
        assert_eq!(refusal.unwrap_err(), NetError::NotAdminKey);
    });
}

#[test]
fn a_source_address_must_be_local() {
    let source_addresses = vec!["203.0.113.77".parse().unwrap()];
    let refusal = Network::new(NetConfig { source_addresses, ..config() }).unwrap_err();
    assert!(matches!(refusal, NetError::SourceAddress { .. }), "{refusal}");
}

#[test]
fn without_a_device_rdma_is_refused_and_auto_uses_tcp() {
    run(async {
        let server = Server::on(
            Network::new(NetConfig::default()).unwrap(),
            &["127.0.0.1:0".parse().unwrap()],
            Key::generate().unwrap(),
        )
        .await;
        assert_eq!(server.dial().await.wire(), Wire::Tcp);

        let has_device = std::fs::read_dir("/sys/class/infiniband").is_ok_and(|d| d.count() > 0);
        match Network::new(NetConfig { transport: Transport::Rdma, ..NetConfig::default() }) {
            Err(NetError::RdmaNotBuilt) if !cfg!(feature = "rdma") => {}
            Err(NetError::NoRdmaDevice { .. }) if cfg!(feature = "rdma") && !has_device => {}
            Ok(_) if has_device => {}
            outcome => panic!("with device: {has_device}, `rdma` gave {outcome:?}"),
        }
    });
}
