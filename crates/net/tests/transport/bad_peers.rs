//! Peers that hold the key and break the rules, or stop.

use std::time::{Duration, Instant};

use plait_net::limits::{KEEPALIVE_TICK, MAX_BULK_BYTES, MAX_CALL_BYTES, MAX_CALLS};
use plait_net::{NetError, Wire};
use plait_proto::{FsError, FsResult, codec};

use crate::fixture::*;
use crate::raw::*;

/// Sends `bytes` on a new connection, and returns the rule that the server says they broke.
async fn broken_rule(server: &Server, bytes: &[u8]) -> &'static str {
    let mut raw = Raw::greet(server).await;
    raw.send(bytes).await;
    raw.until_closed().await;
    match server.desk.closed().await.close_reason() {
        Some(NetError::Protocol { cause, .. }) => cause,
        other => panic!("closed for another reason: {other:?}"),
    }
}

#[test]
fn a_bad_frame_costs_its_sender_the_connection_and_nobody_else() {
    run(async {
        let server = Server::start().await;
        let bystander = server.dial().await;
        let good = Frame::request(&Inflate(1));
        let changed = |at: usize, byte: u8| {
            let mut bytes = good.bytes();
            bytes[at] = byte;
            bytes
        };
        let cases = [
            (vec![0xee; 5000], "no known kind"),
            (changed(7, 0xff), "too large"),
            (Frame { claim: Some((MIB as u32 + 1, 0)), ..good.clone() }.bytes(), "too large"),
            (Frame { flags: 2, reply_bytes: u32::MAX, ..good.clone() }.bytes(), "too large"),
            (Frame { flags: 3, ..good.clone() }.bytes(), "contradict"),
            (Frame { flags: 4, ..good.clone() }.bytes(), "contradict"),
            (changed(2, 99), "checksum"),
            (changed(45, 99), "checksum"),
            (Frame { kind: REPLY, ..good.clone() }.bytes(), "answers no call"),
        ];
        for (bytes, rule) in cases {
            let broken = broken_rule(&server, &bytes).await;
            assert!(broken.contains(rule), "{broken:?} is not {rule:?}");
        }

        let mut raw = Raw::greet(&server).await;
        raw.send(&good.bytes()[..50]).await;
        drop(raw);
        assert!(matches!(server.desk.closed().await.close_reason(), Some(NetError::Lost { .. })));
        assert_eq!(*server.desk.service.seen.lock(), []);
        echo(&bystander, 0, 10, 10).await;
    });
}

#[test]
fn memory_that_was_never_lent_is_of_no_use() {
    run(async {
        let server = Server::start().await;
        let bystander = server.dial().await;
        let claim = Some((MIB as u32, 0));
        let mut raw = Raw::greet(&server).await;
        raw.send(&Frame { flags: 1 | 4, claim, ..Frame::request(&Put(0, MIB)) }.bytes()).await;
        match (wire(), server.desk.closed().await.close_reason().unwrap()) {
            (Wire::Tcp, NetError::Protocol { .. }) | (Wire::Rdma, NetError::Lost { .. }) => {}
            (_, reason) => panic!("closed for another reason: {reason}"),
        }

        let mut raw = Raw::greet(&server).await;
        raw.send(&Frame::request(&Park(0, Shape::Plain)).bytes()).await;
        let request = server.desk.parked().await;
        let callback = park(request.connection(), 0);
        let asked = raw.frame().await;
        raw.send(&Frame { kind: REPLY, flags: 4, claim, ..asked }.bytes()).await;
        assert!(callback.await.unwrap().unwrap_err().to_string().contains("not lent"));
        put(&bystander, 0, MIB).await;
    });
}

#[test]
fn a_damaged_payload_fails_its_call_in_either_direction() {
    run(async {
        let server = Server::start().await;
        let mut raw = Raw::greet(&server).await;
        for len in [10, 100_000] {
            let payload = pattern(1, len).to_vec();
            let sound = Frame { flags: 1, payload, ..Frame::request(&Put(1, len)) };
            let mut damaged = sound.bytes();
            *damaged.last_mut().unwrap() ^= 1;
            for (bytes, outcome) in
                [(damaged, Err(FsError::BadChecksum)), (sound.bytes(), Ok(true))]
            {
                raw.send(&bytes).await;
                let reply: FsResult<bool> = codec::decode(&raw.frame().await.message).unwrap();
                assert_eq!(reply, outcome);
            }
        }

        raw.send(&Frame::request(&Park(0, Shape::Plain)).bytes()).await;
        let request = server.desk.parked().await;
        let callback = park(request.connection(), 0);
        let message = codec::encode(&FsResult::Ok(0u64)).unwrap();
        let (payload, claim) = (vec![1, 2, 3], Some((3, 0)));
        let reply = Frame { kind: REPLY, message, payload, claim, ..raw.frame().await };
        raw.send(&reply.bytes()).await;
        assert_eq!(callback.await.unwrap(), Err(FsError::BadChecksum.into()));
        assert!(!request.connection().is_closed());
    });
}

#[test]
fn a_caller_past_an_allowance_loses_its_connection() {
    run(async {
        let small = Frame::request(&Park(0, Shape::Plain));
        let bulk = Frame { flags: 2, reply_bytes: MIB as u32, ..small.clone() };
        let large = Frame { payload: vec![0; MIB], ..small.clone() };
        let mut cases = vec![(small, MAX_CALLS), (bulk, MAX_BULK_BYTES / MIB)];
        // The rule is the same on both wires, and 64 MiB take long under emulation.
        cases.extend((wire() == Wire::Tcp).then_some((large, MAX_CALL_BYTES / MIB)));
        for (frame, allowed) in cases {
            let server = Server::start().await;
            let broken = broken_rule(&server, &frame.bytes().repeat(allowed + 1)).await;
            assert_eq!(broken, "too many requests are unanswered");
            assert!((allowed - 1..=allowed).contains(&server.desk.service.seen.lock().len()));
        }
    });
}

/// Three cases in one test, since each takes the whole 15 seconds.
#[test]
fn keepalives_close_the_silent_and_the_deaf_but_not_the_idle() {
    run(async {
        let (server, started) = (Server::start().await, Instant::now());
        let idle = server.dial().await;
        let call = park(&idle, 7);
        let parked = server.desk.parked().await;
        let _silent = Raw::greet(&server).await;

        // This one asks for a gigabyte, keeps pinging, and reads nothing.
        let mut deaf = Raw::greet(&server).await;
        deaf.send(&Frame::request(&Inflate(MIB - 12)).bytes().repeat(1024)).await;
        tokio::spawn(async move {
            loop {
                deaf.send(&Frame { kind: PING, ..Frame::default() }.bytes()).await;
                tokio::time::sleep(KEEPALIVE_TICK / 2).await;
            }
        });

        for _ in 0..2 {
            let reason = server.desk.closed().await.close_reason();
            assert!(matches!(reason, Some(NetError::Silent { .. })), "{reason:?}");
            assert!(started.elapsed() >= Duration::from_secs(15));
        }
        let served = server.desk.service.seen.lock().len();
        assert!(served < 64, "the server went on reading, and queued {served} MiB");
        release(parked);
        assert_eq!(call.await.unwrap(), Ok(7));
    });
}
