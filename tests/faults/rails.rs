//! Two RDMA rails. Run this with `tests/rdma-vm THIS_BINARY --ignored rails::`.

use std::fs::{self, File};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use plait_harness::{Cmd, eventually};

use crate::{MIB, as_daemon, provide, sessions, stripe_widely};

const BLOCKS: usize = 4;

/// The bytes that have crossed a rail to the servers, and from them.
fn traffic(rail: usize) -> [usize; 2] {
    ["rx_bytes", "tx_bytes"].map(|name| {
        let file = format!("/sys/class/net/rail{rail}a/statistics/{name}");
        fs::read_to_string(file).unwrap().trim().parse().unwrap()
    })
}

/// Waits until file data, and not just a ping, has gone each way on each of these rails.
#[track_caller]
fn await_traffic(rails: &[usize], check: impl Fn()) {
    let now = || Vec::from_iter(rails.iter().flat_map(|rail| traffic(*rail)));
    let before = now();
    eventually(&format!("traffic on rails {rails:?}"), 20, || {
        check();
        now().iter().zip(&before).all(|(now, before)| *now > before + MIB)
    });
}

/// Writes new blocks through one mount and reads them through the other, until told to stop.
fn transfer(paths: [&Path; 2], blocks_done: &AtomicUsize, stop: &AtomicBool) {
    let mut options = File::options();
    options.read(true).write(true).create(true).custom_flags(libc::O_DIRECT);
    let [writer, reader] = paths.map(|path| options.open(path).unwrap());
    let (mut model, mut found) = (vec![0; BLOCKS * MIB], vec![0; BLOCKS * MIB]);
    for round in (0..).take_while(|round| *round < BLOCKS || !stop.load(SeqCst)) {
        let start = round % BLOCKS * MIB;
        let block = &mut model[start..start + MIB];
        fastrand::Rng::new().fill(block);
        writer.write_all_at(block, start as u64).unwrap();
        reader.read_exact_at(&mut found[..MIB], start as u64).unwrap();
        assert!(found[..MIB] == *block, "round {round}");
        blocks_done.fetch_add(1, SeqCst);
    }
    writer.sync_all().unwrap();
    reader.read_exact_at(&mut found, 0).unwrap();
    assert!(found == model);
}

/// Tells the transfer to stop, also when the test fails.
struct Stopper<'a>(&'a AtomicBool);

impl Drop for Stopper<'_> {
    fn drop(&mut self) {
        self.0.store(true, SeqCst);
    }
}

#[test]
#[ignore = "runs in the guest of tests/rdma-vm"]
fn traffic_uses_both_survives_the_loss_of_either_and_returns_to_it() {
    let [servers, clients] = ["RDMA_VM_ADDRS", "RDMA_VM_PEER_ADDRS"].map(|name| {
        Vec::from_iter(std::env::var(name).expect("this is the guest").split(' ').map(String::from))
    });
    // Everyone dials from the far ends, so that the servers' own connections cross the rails too.
    let cluster = provide(&format!(
        "[network]\ntransport = 'rdma'\nsource_addresses = {clients:?}\n\
         [mds]\naddresses = {servers:?}\nlisten = {servers:?}\n[oss]\nlisten = {servers:?}\n"
    ));
    for (name, line) in [
        ("mds", "mds mds --daemon"),
        ("oss0", "oss oss0 oss1 --daemon"),
        ("mnt0", "mount mnt0"),
        ("mnt1", "mount mnt1"),
    ] {
        as_daemon(&cluster, name, cluster.plait(line.split(' ')).dir(cluster.dir())).ok();
    }
    stripe_widely(&cluster, &cluster.mount(0));
    let before = sessions(&cluster);

    // Started before any file is open here: see the note in main.rs.
    let netem = Cmd::shell("while read -r line; do tc qdisc $line; echo; done").interactive();
    let netem = netem.spawn();
    let set = |rail: usize, verb: &str, what: &str| {
        let done = netem.stdout().len() + 2;
        for end in ["a", "b"] {
            netem.send(&format!("{verb} dev rail{rail}{end} root {what}"));
        }
        eventually("tc has run", 10, || netem.has_ended() || netem.stdout().len() == done);
        assert!(!netem.has_ended(), "{}", netem.stderr());
    };

    let paths = [0, 1].map(|mount| cluster.mount(mount).join("f"));
    let (blocks_done, stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    std::thread::scope(|scope| {
        let _stopper = Stopper(&stop);
        let job = scope.spawn(|| transfer([&paths[0], &paths[1]], &blocks_done, &stop));
        let check = || assert!(!job.is_finished(), "the transfer failed");
        await_traffic(&[0, 1], check);
        for rail in 0..2 {
            set(rail, "add", "netem loss 100%");
            let (lost, stuck) = (std::time::Instant::now(), blocks_done.load(SeqCst));
            eventually("the transfer goes on", 20, || {
                check();
                blocks_done.load(SeqCst) >= stuck + 3
            });
            println!("without rail {rail}, it went on after {:?}", lost.elapsed());
            set(rail, "del", "");
            let healed = std::time::Instant::now();
            await_traffic(&[0, 1], check);
            println!("rail {rail} was in use again after {:?}", healed.elapsed());
        }
    });
    assert_eq!(sessions(&cluster), before);
}
