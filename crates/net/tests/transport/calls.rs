//! Calls between two honest ends.

use std::time::Duration;

use futures_util::FutureExt;
use plait_net::limits::{MAX_BULK_BYTES, MAX_CALLS, SMALL_PAYLOAD_BYTES};
use plait_net::{CallError, NetError};
use plait_proto::codec::MAX_MESSAGE_BYTES;
use plait_proto::{Call, FsError, MAX_PAYLOAD_BYTES};

use crate::fixture::*;

const BAD_MESSAGE: CallError = CallError::Remote(FsError::BadMessage);

#[test]
fn every_size_at_a_boundary_works_in_both_directions() {
    run(async {
        let server = Server::start().await;
        let (dialled, accepted, _desk) = server.pair().await;
        assert_eq!((dialled.wire(), accepted.wire()), (wire(), wire()));
        assert_eq!((dialled.local(), dialled.peer()), (accepted.peer(), accepted.local()));
        // An inline SEND, a whole SEND, the in-band limit, a pool's unit and the read-ahead.
        let edges = [160 - 52, 4608 - 52, 4608, SMALL_PAYLOAD_BYTES, 16 << 10, 64 << 10];
        let near = edges.into_iter().flat_map(|edge| edge - 1..=edge + 1);
        for len in near.chain([0, 1, MAX_PAYLOAD_BYTES - 1, MAX_PAYLOAD_BYTES]) {
            for connection in [&dialled, &accepted] {
                echo(connection, len as u64, 0, len).await;
                put(connection, len as u64, len).await;
                get(connection, len as u64, len).await;
            }
        }
        for connection in [&dialled, &accepted] {
            // The reply spends 4 bytes on `Ok` and 8 on the length.
            echo(connection, 1, MAX_MESSAGE_BYTES - 12, MAX_PAYLOAD_BYTES).await;
            for len in [0, 1, 100_000] {
                let short = Get { seed: 2, len, room: MAX_PAYLOAD_BYTES };
                assert_eq!(connection.call_with(&short, &[]).await.unwrap().1, pattern(2, len));
            }
        }
    });
}

#[test]
fn what_is_too_large_fails_alone() {
    run(async {
        let server = Server::start().await;
        let connection = server.dial().await;
        let long = Echo(vec![0; MAX_MESSAGE_BYTES].into());
        assert_eq!(connection.call(&long).await, Err(BAD_MESSAGE));
        let heavy = [pattern(0, MAX_PAYLOAD_BYTES), pattern(0, 1)];
        assert_eq!(connection.call_with(&Put(0, 0), &heavy).await, Err(BAD_MESSAGE));
        assert_eq!(connection.call(&Inflate(MAX_MESSAGE_BYTES)).await, Err(BAD_MESSAGE));
        let overflowing = Get { seed: 0, len: 100_001, room: 100_000 };
        assert_eq!(connection.call(&overflowing).await, Err(BAD_MESSAGE));
        let greedy = Get { seed: 0, len: 1, room: MAX_PAYLOAD_BYTES + 1 };
        assert_eq!(connection.call(&greedy).await, Err(BAD_MESSAGE));
        echo(&connection, 0, 10, 10).await;
    });
}

#[test]
fn many_calls_fly_in_both_directions_at_once() {
    run(async {
        let server = Server::start().await;
        let (dialled, accepted, _desk) = server.pair().await;
        at_once(1500, |seed| {
            let connection = if seed % 2 == 0 { dialled.clone() } else { accepted.clone() };
            let len = (seed * seed * 31 % if seed % 25 < 2 { 300_000 } else { 12_000 }) as usize;
            async move {
                match seed % 3 {
                    0 => echo(&connection, seed, len / 2, len).await,
                    1 => put(&connection, seed, len).await,
                    _ => get(&connection, seed, len).await,
                }
            }
        })
        .await;
    });
}

#[test]
fn two_ends_that_flood_each_other_do_not_deadlock() {
    run(async {
        let server = Server::start().await;
        let (dialled, accepted, _desk) = server.pair().await;
        // More each way than the link holds, and than makes a server stop reading.
        at_once(40, |seed| {
            let connection = if seed % 2 == 0 { dialled.clone() } else { accepted.clone() };
            async move { assert!(connection.call(&Inflate(MIB - 12)).await.is_ok()) }
        })
        .await;
    });
}

#[test]
fn requests_leave_at_the_first_poll_and_arrive_in_order() {
    run(async {
        let server = Server::start().await;
        let connection = server.dial().await;
        for number in 0..500 {
            assert!(connection.call(&Park(number, Shape::Plain)).now_or_never().is_none());
        }
        for number in 0..500 {
            assert_eq!(server.desk.parked().await.decode::<Park>().unwrap().0, number);
        }
        echo(&connection, 0, 10, 10).await;
    });
}

#[test]
fn parked_requests_hold_up_neither_calls_nor_callbacks() {
    run(async {
        let server = Server::start().await;
        let (dialled, accepted, _desk) = server.pair().await;
        let calls: Vec<_> = (0..MAX_CALLS as u64 - 1).map(|n| park(&dialled, n)).collect();
        let mut parked = Vec::new();
        for _ in &calls {
            parked.push(server.desk.parked().await);
        }
        for connection in [&dialled, &accepted] {
            echo(connection, 0, 100, 100_000).await;
            put(connection, 1, MIB).await;
            get(connection, 2, MIB).await;
        }

        // One more fills the connection, and the next waits for a place instead of failing.
        let last = park(&dialled, 0);
        let last_request = server.desk.parked().await;
        let mut waiting = Box::pin(echo(&dialled, 3, 1, 1));
        assert!(tokio::time::timeout(Duration::from_millis(200), &mut waiting).await.is_err());
        release(last_request);
        waiting.await;
        assert_eq!(last.await.unwrap(), Ok(0));

        std::thread::spawn(|| parked.into_iter().rev().for_each(release));
        for (number, call) in calls.into_iter().enumerate() {
            assert_eq!(call.await.unwrap(), Ok(number as u64));
        }
    });
}

#[test]
fn bulk_calls_beyond_the_allowance_wait_and_let_others_pass() {
    run(async {
        let server = Server::start().await;
        let connection = server.dial().await;
        // Each asks for 1 MiB, and has a message besides.
        let fitting = MAX_BULK_BYTES / MIB - 1;
        for _ in 0..fitting + 1 {
            let connection = connection.clone();
            tokio::spawn(async move { connection.call(&Park(0, Shape::Get)).await });
        }
        let mut parked = Vec::new();
        for _ in 0..fitting {
            parked.push(server.desk.parked().await);
        }
        echo(&connection, 0, 10, 100_000).await;
        assert!(server.desk.parked().now_or_never().is_none());
        parked.pop();
        server.desk.parked().await;
    });
}

#[test]
fn a_dropped_call_keeps_its_memory_until_it_is_answered() {
    run(async {
        let server = Server::start().await;
        let connection = server.dial().await;
        let payload = [pattern(1, MIB)];
        let mut abandoned = Vec::new();
        for (shape, payload) in [(Shape::Put, &payload[..]), (Shape::Get, &[])] {
            let call = Park(0, shape);
            tokio::select! {
                _ = connection.call_with(&call, payload) => panic!("nobody has answered"),
                request = server.desk.parked() => abandoned.push(request),
            }
        }
        let (late_get, mut late_put) = (abandoned.pop().unwrap(), abandoned.pop().unwrap());

        // These would be given the same buffers, had those been freed.
        put(&connection, 2, MIB).await;
        assert!(late_put.payload().await.unwrap() == payload[0]);
        let other = connection.clone();
        let bystander =
            tokio::spawn(async move { other.call_with(&Park(0, Shape::Get), &[]).await });
        let request = server.desk.parked().await;
        let (mut first, mut late) =
            (request.buffer(MIB).await.unwrap(), late_get.buffer(MIB).await.unwrap());
        first.fill(1);
        late.fill(2);
        request.reply_buffer::<Park>(&0, first);
        late_get.reply_buffer::<Park>(&0, late);
        assert!(bystander.await.unwrap().unwrap().1 == vec![1; MIB]);
        get(&connection, 3, MIB).await;
    });
}

#[test]
fn an_unanswered_request_is_busy_and_an_unserved_one_unknown() {
    run(async {
        let server = Server::start().await;
        let connection = server.dial().await;
        let call = park(&connection, 0);
        let request = server.desk.parked().await;
        assert!(matches!(request.decode::<Inflate>(), Err(FsError::BadMessage)));
        let callback = request.connection().call(&Inflate(1)).await;
        assert_eq!(callback, Err(FsError::UnknownOperation(Inflate::OP).into()));
        drop(request);
        assert_eq!(call.await.unwrap(), Err(FsError::Busy.into()));
    });
}

#[test]
fn a_reply_made_just_before_closing_arrives() {
    run(async {
        let server = Server::start().await;
        let connection = server.dial().await;
        let (answered, unanswered) = (park(&connection, 5), park(&connection, 5));
        let (first, second) = (server.desk.parked().await, server.desk.parked().await);
        release(first);
        second.connection().close();
        let outcomes = [answered.await.unwrap(), unanswered.await.unwrap()];
        assert!(outcomes.contains(&Ok(5)), "{outcomes:?}");
        assert!(outcomes.iter().any(|o| matches!(o, Err(CallError::Link(NetError::Lost { .. })))));
        assert!(connection.is_closed());
        assert!(matches!(connection.call(&Inflate(1)).await, Err(CallError::Link(_))));
        assert_eq!(server.desk.closed().await.id(), second.connection().id());
    });
}

#[test]
fn dropping_either_owner_closes_the_connection() {
    run(async {
        let server = Server::start().await;
        drop(server.dial().await);
        assert!(server.desk.closed().await.is_closed());

        let (dialled, accepted, desk) = server.pair().await;
        let names = server.names();
        drop(server.listener);
        assert!(accepted.is_closed());
        assert_eq!(desk.closed().await.id(), dialled.id());
        let refused = server.net.connect(&names, None, &server.key, None).await.unwrap_err();
        assert!(matches!(refused, NetError::Unreachable { .. }), "{refused}");
    });
}

#[test]
fn a_request_learns_that_its_caller_has_cancelled_it_or_gone() {
    run(async {
        let server = Server::start().await;
        let connection = server.dial().await;
        let kept = park(&connection, 1);
        let other = server.desk.parked().await;
        let (job, call) = (plait_net::JobKey::NONE, Park(2, Shape::Plain));
        let give_up = async {
            let request = server.desk.parked().await;
            request.connection().abandoned().await;
            request.fail(FsError::Interrupted);
        };
        let (answer, ()) =
            tokio::join!(connection.call_until(job, None, &call, &[], async {}), give_up);
        assert_eq!(answer, Err(FsError::Interrupted.into()));
        assert!(other.connection().abandoned().now_or_never().is_none());
        connection.close();
        other.connection().abandoned().await;
        assert!(kept.await.unwrap().is_err());
    });
}
