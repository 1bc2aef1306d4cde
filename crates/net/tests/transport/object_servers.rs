//! Calls to targets, while their servers come, go and move.

use std::collections::HashSet;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use plait_net::limits::MAX_BULK_BYTES;
use plait_net::{CallError, Key, ObjectServers, TargetMap};
use plait_proto::{FsError, FsResult, TargetId};
use tokio::sync::Notify;
use tokio::task::JoinHandle;

use crate::fixture::*;

pub(crate) const TARGET: TargetId = TargetId(0);

/// Puts every target on one server.
#[derive(Default)]
pub(crate) struct Map {
    addresses: Mutex<Option<Vec<String>>>,
    doubted: Notify,
}

impl TargetMap for Map {
    fn addresses(&self, _: TargetId) -> Option<Vec<String>> {
        self.addresses.lock().clone()
    }

    fn doubt(&self, _: TargetId) {
        self.doubted.notify_one();
    }
}

pub(crate) fn client_of(server: &Server) -> (Arc<ObjectServers>, Arc<Map>) {
    let map = Arc::new(Map { addresses: Some(server.names()).into(), ..Map::default() });
    (ObjectServers::new(network(), FS, server.key.client(), map.clone()).into(), map)
}

/// Writes and reads in batches until the server has had calls on `rails` addresses.
pub(crate) async fn use_rails(servers: &Arc<ObjectServers>, server: &Server, rails: usize) {
    server.desk.service.seen.lock().clear();
    let used = || -> HashSet<SocketAddr> {
        server.desk.service.seen.lock().iter().map(|(_, address)| *address).collect()
    };
    while used().len() < rails {
        at_once(8, |seed| {
            let (servers, len) = (servers.clone(), 100_000);
            async move {
                let put = servers.call(TARGET, &Put(seed, len), &[pattern(seed, len)]).await;
                assert!(put.unwrap().0);
                let got = servers.call(TARGET, &Get { seed, len, room: len }, &[]).await;
                assert!(got.unwrap().1 == pattern(seed, len));
            }
        })
        .await;
    }
}

fn park_put(servers: &Arc<ObjectServers>) -> JoinHandle<FsResult<u64>> {
    let servers = servers.clone();
    tokio::spawn(async move {
        Ok(servers.call(TARGET, &Park(3, Shape::Put), &[pattern(3, MIB)]).await?.0)
    })
}

#[test]
fn a_call_outlives_restarts_of_its_server_on_the_same_port() {
    run(async {
        let mut server = Server::start().await;
        let (servers, map) = client_of(&server);
        let call = park_put(&servers);
        for wait_for_doubt in [true, false, false] {
            let _unanswered = server.desk.parked().await;
            let (address, key) = (server.address(), server.key.clone());
            drop(server.listener);
            if wait_for_doubt {
                map.doubted.notified().await;
                let attempt = servers.try_call(TARGET, &Inflate(1)).await;
                assert!(matches!(attempt, Err(CallError::Link(_))), "{attempt:?}");
            }
            server = Server::on(network(), &[address], key).await;
        }
        let mut request = server.desk.parked().await;
        assert!(request.payload().await.unwrap() == pattern(3, MIB));
        release(request);
        assert_eq!(call.await.unwrap(), Ok(3));
    });
}

#[test]
fn a_call_follows_its_target() {
    run(async {
        let old = Server::start().await;
        let (servers, map) = client_of(&old);
        *map.addresses.lock() = None;
        let unknown = FsError::UnknownTarget(TARGET);
        assert_eq!(servers.try_call(TARGET, &Inflate(1)).await, Err(unknown.clone().into()));
        map.doubted.notified().await;

        let call = park_put(&servers);
        map.doubted.notified().await;
        *map.addresses.lock() = Some(old.names());
        let request = old.desk.parked().await;
        let new = Server::on(network(), &rails()[..1], old.key.clone()).await;
        *map.addresses.lock() = Some(new.names());
        request.fail(unknown);
        release(new.desk.parked().await);
        assert_eq!(call.await.unwrap(), Ok(3));
        old.desk.closed().await;
        drop(servers);
        new.desk.closed().await;
    });
}

#[test]
fn only_passing_errors_are_resent_and_damage_only_a_few_times() {
    run(async {
        let server = Server::start().await;
        let (servers, _) = client_of(&server);
        let busy = [vec![FsError::Busy; 5], vec![FsError::NoSpace]].concat();
        for errors in [busy, vec![FsError::BadChecksum; 4]] {
            let call = park_put(&servers);
            for error in &errors {
                server.desk.parked().await.fail(error.clone());
            }
            assert_eq!(call.await.unwrap().err().as_ref(), errors.last());
        }
    });
}

#[test]
fn the_targets_of_one_server_share_a_connection() {
    run(async {
        let server = Server::start().await;
        let (servers, _) = client_of(&server);
        let calls = at_once(20, |target| {
            let (servers, target) = (servers.clone(), TargetId(target as u32));
            async move { assert_eq!(servers.try_call(target, &Park(1, Shape::Plain)).await, Ok(1)) }
        });
        let mut connections = HashSet::new();
        let answers = async {
            for _ in 0..20 {
                let request = server.desk.parked().await;
                connections.insert(request.connection().id());
                release(request);
            }
        };
        tokio::join!(calls, answers);
        assert_eq!(connections.len(), 1);
    });
}

#[test]
fn calls_spread_over_the_rails_and_return_to_one_that_was_lost() {
    run(async {
        let _rail = SECOND_RAIL.lock().await;
        let key = Key::generate().unwrap();
        let server = Server::on(network(), &rails()[..1], key.clone()).await;
        let service = || server.desk.service.clone();
        let second = server.net.listen(&rails()[1..], FS, &key, service()).await.unwrap();
        let address = second.addresses()[0];
        let (servers, map) = client_of(&server);
        map.addresses.lock().as_mut().unwrap().push(address.to_string());

        use_rails(&servers, &server, 2).await;
        server.desk.service.seen.lock().clear();
        for _ in 0..10 {
            servers.try_call(TARGET, &Inflate(1)).await.unwrap();
        }
        assert_eq!(server.desk.service.seen.lock().iter().filter(|s| s.1 == address).count(), 5);

        drop(second);
        use_rails(&servers, &server, 1).await;
        let _second = server.net.listen(&[address], FS, &key, service()).await.unwrap();
        use_rails(&servers, &server, 2).await;
    });
}

#[test]
fn a_hung_target_leaves_room_for_the_others_of_its_server() {
    run(async {
        let server = Server::start().await;
        let (servers, _map) = client_of(&server);
        let _calls = Vec::from_iter((0..2 * MAX_BULK_BYTES / MIB).map(|_| park_put(&servers)));
        let mut parked = Vec::new();
        for _ in 0..MAX_BULK_BYTES / MIB / 2 - 1 {
            parked.push(server.desk.parked().await);
        }
        while !servers.is_stalled(TARGET) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let other = TargetId(1);
        assert!(servers.call(other, &Put(1, MIB), &[pattern(1, MIB)]).await.unwrap().0);
        assert!(!servers.is_stalled(other));
        parked.into_iter().for_each(release);
        while servers.is_stalled(TARGET) {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
    });
}
