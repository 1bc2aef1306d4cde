//! Peers that break the rules of the wire lose their connections, and nobody else loses anything.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::{fs, thread};

use plait_harness::{Cluster, eventually};
use plait_net::limits::{MAX_DAMAGED_PAYLOADS, MAX_HANDSHAKES};
use plait_proto::cluster::GetStatus;
use plait_proto::mds::Change;
use plait_proto::oss::Write;
use plait_proto::{FsError, FsId, TargetId};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

use crate::arbitrary::arbitrary;
use crate::peer::{NAMES_FILESYSTEM, Server, servers};
use crate::requests::{object, write};
use crate::spelling::{Frame, PING, REPLY, hello_to};
use crate::{KIB, MIB, assert_holds, cluster, laid_out, noise, objects, status};

/// A server that kept what each of this many peers brought would grow by twice what is allowed.
const REPEATS: usize = 96;
const MAX_GROWTH_BYTES: usize = 48 * MIB;
/// Less than the silence after which a server would hang up anyway.
const AT_ONCE_SECONDS: u64 = 12;
const IN_TIME_SECONDS: u64 = 40;

fn peak_memory_bytes(pid: u32) -> usize {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() * KIB
}

fn sockets(pid: u32) -> usize {
    let entries = fs::read_dir(format!("/proc/{pid}/fd")).unwrap();
    let targets = entries.filter_map(|entry| fs::read_link(entry.ok()?.path()).ok());
    targets.filter(|target| target.to_string_lossy().starts_with("socket:")).count()
}

/// Runs `misbehave` on both servers, while two mounts keep working through them.
fn beside_good_clients(misbehave: impl Fn(&Cluster, &Server) + Sync) {
    let cluster = cluster().oss(1).start();
    let ([here, there], data) = (laid_out(&cluster, "file", "-c 1"), noise(MIB));
    let work = || {
        let data = &data[fastrand::usize(..MIB / 2)..];
        fs::write(&here, data).unwrap();
        assert_holds(&there, data);
    };
    work();
    let links = || [0, 1].map(|n| status(&cluster)["clients"][n]["address"].take());
    let (servers, links_before) = (servers(&cluster), links());
    let (ended, rounds) = (AtomicBool::new(false), AtomicUsize::new(0));
    let watch = |server: &Server| {
        let pid = cluster.pid(server.name);
        let (memory, idle_sockets) = (peak_memory_bytes(pid), sockets(pid));
        eventually("the good clients get work done meanwhile", 60, || {
            misbehave(&cluster, server);
            rounds.load(Relaxed) > 1
        });
        let growth = peak_memory_bytes(pid) - memory;
        println!("{} grew by {} KiB", server.name, growth / KIB);
        assert!(growth < MAX_GROWTH_BYTES);
        // The MDS and an object server dial each other on first use.
        eventually("the sockets are closed", 20, || sockets(pid) <= idle_sockets + 1);
    };
    thread::scope(|scope| {
        let worker = scope.spawn(|| {
            while !ended.load(Relaxed) {
                work();
                rounds.fetch_add(1, Relaxed);
                // Leaves the processor to the other tests.
                thread::sleep(std::time::Duration::from_millis(20));
            }
        });
        let watchers = servers.each_ref().map(|server| scope.spawn(move || watch(server)));
        let outcomes = watchers.map(|watcher| watcher.join());
        ended.store(true, Relaxed);
        assert!(worker.join().is_ok() && outcomes.iter().all(Result::is_ok));
    });
    assert_eq!(links(), links_before, "a good client had to reconnect");
}

/// A frame that announces the largest message and payload, less its last byte.
fn truncated_frame() -> Vec<u8> {
    let frame =
        Frame { message: vec![1; MIB], payload: vec![2; MIB], ..Frame::request(&GetStatus) };
    let mut bytes = frame.bytes();
    bytes.pop();
    bytes
}

#[test]
fn bad_bytes_cost_their_sender_the_connection() {
    let good = Frame { message: vec![0; 9], ..Frame::request(&GetStatus) };
    let changed = |at: usize, byte: u8| {
        let mut bytes = good.bytes();
        bytes[at] = byte;
        bytes
    };
    let frames = [
        vec![0xee; 5000],
        changed(7, 0xff),
        changed(6, 0x10),
        Frame { claim: Some((u32::MAX, 0)), ..good.clone() }.bytes(),
        Frame { flags: 1, claim: Some((MIB as u32 + 1, 0)), ..good.clone() }.bytes(),
        Frame { flags: 2, reply_bytes: u32::MAX, ..good.clone() }.bytes(),
        Frame { flags: 1 | 4, ..good.clone() }.bytes(),
        Frame { kind: REPLY, ..good.clone() }.bytes(),
        changed(8, 99),
        changed(45, 99),
    ];
    let truncated = truncated_frame();
    beside_good_clients(|_, server| {
        let wrong_proof = [server.hello(NAMES_FILESYSTEM), vec![0; 32]].concat();
        let greetings = [
            (b"GET / HTTP/1.1\r\n\r\n".to_vec(), 0),
            (noise(100 * KIB), 0),
            (good.bytes(), 0),
            (hello_to(FsId([0; 16]), [1, 1], 0), 64),
            (hello_to(FsId([0; 16]), [2, 2], NAMES_FILESYSTEM), 64),
            (wrong_proof, 65),
        ];
        for (bytes, answer_bytes) in greetings {
            let mut stranger = server.dial();
            stranger.send(&bytes);
            assert_eq!(stranger.until_closed(AT_ONCE_SECONDS).len(), answer_bytes);
        }
        for bytes in &frames {
            let mut peer = server.greet();
            peer.send(&[&bytes[..], &good.bytes()].concat());
            let said = peer.until_closed(AT_ONCE_SECONDS);
            assert!(said.chunks(48).all(|frame| frame[0] == PING), "it got an answer: {said:?}");
        }
        for _ in 0..REPEATS {
            let mut peer = server.greet();
            peer.send(&truncated);
            peer.stop_sending();
            peer.until_closed(AT_ONCE_SECONDS);
        }
    });
}

#[test]
fn damaged_payloads_are_refused_and_then_cost_the_connection() {
    let cluster = cluster().oss(1).mounts(1).start();
    let [mds, oss] = servers(&cluster);
    let damaged = |frame| Frame { payload: vec![7; 20 * KIB], claim: Some((20 << 10, 1)), ..frame };
    let change = damaged(Frame::request(&arbitrary::<Change>(&mut fastrand::Rng::with_seed(0))));
    let write = damaged(write(object(TargetId(0), 9, 9), &[7; 20 * KIB]));
    let (mut to_mds, mut to_oss) = (mds.greet(), oss.greet());
    for _ in 1..MAX_DAMAGED_PAYLOADS {
        assert_eq!(to_mds.exchange::<Change>(change.clone()), Err(FsError::BadChecksum));
        assert_eq!(to_oss.exchange::<Write>(write.clone()), Err(FsError::BadChecksum));
    }
    for (mut peer, frame) in [(to_mds, change), (to_oss, write)] {
        peer.send(&frame.bytes());
        peer.until_closed(AT_ONCE_SECONDS);
    }
    assert!(objects(&cluster, 0).is_empty());
}

/// All in one test, since most of them take the whole 15 seconds of silence.
#[test]
fn peers_that_stall_or_flood_are_dropped() {
    let limit = getrlimit(Resource::Nofile);
    setrlimit(Resource::Nofile, Rlimit { current: limit.maximum, ..limit }).unwrap();
    let truncated = truncated_frame();
    beside_good_clients(|cluster, server| {
        let pid = cluster.pid(server.name);
        let mut mute = [0, 20, 48, truncated.len()].map(|length| (server.greet(), length));
        mute.iter_mut().for_each(|(peer, length)| assert!(peer.send(&truncated[..*length])));
        let mut deaf = server.greet();
        let deaf = thread::spawn(move || {
            let requests = Frame::request(&GetStatus).bytes().repeat(1000);
            while deaf.send(&requests) {}
        });

        let (before, hello) = (sockets(pid), server.hello(NAMES_FILESYSTEM));
        let stall = |n: usize| {
            let mut stranger = server.dial();
            stranger.send(&hello[..[0, 5, 40, 64][n % 4]]);
            stranger
        };
        let flood = Vec::from_iter((0..4 * MAX_HANDSHAKES).map(stall));
        let newcomer = thread::scope(|scope| {
            let greeting = scope.spawn(|| server.greet());
            eventually("a newcomer gets in", IN_TIME_SECONDS, || {
                // A count is not taken in an instant, so it may see a few and their successors.
                assert!(sockets(pid) < before + 2 * MAX_HANDSHAKES);
                greeting.is_finished()
            });
            greeting.join().unwrap()
        });
        drop(newcomer);
        (0..4 * MAX_HANDSHAKES).for_each(|_| drop(server.greet()));

        for peer in flood.into_iter().chain(mute.map(|(peer, _)| peer)) {
            peer.until_closed(IN_TIME_SECONDS);
        }
        deaf.join().unwrap();
        let logs = cluster.logs().into_iter().filter(|(name, _)| name.starts_with(server.name));
        let lines: usize = logs.map(|(_, text)| text.lines().count()).sum();
        assert!((1..100).contains(&lines), "the flood left {lines} lines in the log");
    });
}
