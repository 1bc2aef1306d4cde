//! Daemons that are killed, and started again at the same address.

use std::fs;
use std::io::ErrorKind;
use std::thread::sleep;
use std::time::{Duration, Instant};

use plait_harness::{Cluster, Running, Signal, eventually, patience, require_tool, setting};

use crate::load::Load;
use crate::user::User;
use crate::{MIB, cluster, sessions, stripe_widely};

/// A server of `plait up` that can be started again without waiting until it is ready.
struct Server<'a> {
    cluster: &'a Cluster,
    name: &'a str,
    arguments: Vec<String>,
    restarted: Option<Running>,
}

impl<'a> Server<'a> {
    fn of(cluster: &'a Cluster, name: &'a str) -> Self {
        let line = fs::read_to_string(format!("/proc/{}/cmdline", cluster.pid(name))).unwrap();
        let mut arguments: Vec<_> = line.split_terminator('\0').skip(1).map(String::from).collect();
        arguments.push(format!("--log={}/log/{name}.log", cluster.dir().display()));
        if name != "mds" {
            // It may start before the MDS, and must not be the first to give up on a slow machine.
            arguments.push(format!("--mds-patience={}s", patience(120).as_secs()));
        }
        Self { cluster, name, arguments, restarted: None }
    }

    fn kill(&mut self) {
        let Some(process) = self.restarted.take() else {
            return self.cluster.kill(self.name, Signal::KILL);
        };
        process.signal(Signal::KILL);
        let output = process.wait();
        assert_eq!(output.status.code(), None, "{} ended by itself: {output}", self.name);
    }

    fn start(&mut self) {
        self.restarted = Some(self.cluster.plait(&self.arguments).spawn());
    }
}

/// Each kill may come while its server starts, while clients reclaim, or while others are down.
#[test]
fn work_goes_on_through_random_kills() {
    if !require_tool("python3") {
        return;
    }
    let kills = setting("PLAIT_TEST_KILLS", 15);
    let seed = setting("PLAIT_TEST_SEED", fastrand::u64(..));
    println!("PLAIT_TEST_SEED={seed}");
    let mut random = fastrand::Rng::with_seed(seed);
    // From a millisecond to a quarter of a second, each doubling as likely as the next.
    let moment =
        |random: &mut fastrand::Rng| patience(1).mul_f64((8.0 * random.f64()).exp2() / 1000.0);

    let cluster = cluster().start();
    let mut servers = ["mds", "oss0", "oss1"].map(|name| Server::of(&cluster, name));
    let before = sessions(&cluster);
    let load = Load::start(&cluster);
    let mut victims = Vec::from_iter((0..kills).map(|n| n % servers.len()));
    random.shuffle(&mut victims);
    let began = Instant::now();
    let mut down: Vec<usize> = Vec::new();
    for (n, &victim) in victims.iter().enumerate() {
        sleep(moment(&mut random));
        println!("{:.1?}: killing {}", began.elapsed(), servers[victim].name);
        servers[victim].kill();
        down.push(victim);
        if victims.get(n + 1).is_some_and(|next| !down.contains(next)) && random.u8(..4) == 0 {
            continue;
        }
        sleep(moment(&mut random).min(Duration::from_millis(100)));
        down.drain(..).for_each(|server| servers[server].start());
        if random.bool() {
            load.await_progress();
        }
    }
    load.await_progress();
    let work = load.finish();
    assert_eq!(sessions(&cluster), before);
    work.check();

    // Again, with nothing left in any cache of Plait's.
    cluster.down();
    cluster.up();
    work.check();
    let report = cluster.plait(["fsck", "--json"]).json();
    assert!(report["result"] == "clean" && report["files_in_use"] == 0, "{report}");
}

#[test]
fn work_goes_on_when_all_servers_are_killed_at_once() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    let load = Load::start(&cluster);
    for _ in 0..3 {
        ["mds", "oss0", "oss1"].iter().for_each(|name| cluster.kill(name, Signal::KILL));
        cluster.up();
        load.await_progress();
    }
    load.finish().check();
}

/// The answers to a try for each kind of lock on the file `locked`.
fn try_locks(user: &User) -> [String; 2] {
    ["lockf", "flock"].map(|kind| user.ask(&format!("{kind} locked LOCK_NB")))
}

#[test]
fn locks_and_open_files_outlive_the_servers() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    stripe_widely(&cluster, &cluster.mount(0));
    let [holder, other, waiter] = [0, 1, 1].map(|mount| User::on(&cluster, mount));
    holder.does("open locked; lockf locked; flock locked");
    holder.does(&format!("open held O_DIRECT; write held a {MIB}"));
    other.does("open locked; unlink held");
    waiter.does("open locked");
    waiter.begin("lockf locked");
    let mut last = 'a';
    for (name, letter) in ["mds", "oss0", "oss1", "mds"].into_iter().zip('b'..) {
        cluster.kill(name, Signal::KILL);
        cluster.up();
        assert_eq!(try_locks(&other), ["EAGAIN"; 2], "after a kill of {name}");
        assert!(waiter.is_waiting());
        assert_eq!(holder.ask("read held"), format!("{last}*{MIB}"));
        holder.does(&format!("write held {letter} {MIB}"));
        last = letter;
    }
    holder.does("close locked; close held");
    assert_eq!(waiter.answer(), "ok");
    waiter.does("close locked");
    eventually("the locks are free", 10, || try_locks(&other) == ["ok"; 2]);
}

#[test]
fn a_killed_mount_comes_back_with_what_was_closed() {
    if !require_tool("python3") {
        return;
    }
    let cluster = cluster().start();
    let holder = User::on(&cluster, 0);
    holder.does("open locked; lockf locked; flock locked; open held; write held h 500000");
    let files = [("small", 100), ("large", 9 * MIB)];
    for (name, size) in files {
        holder.does(&format!("open {name}; write {name} c {size}; close {name}"));
    }
    let other = cluster.pid("mnt1");
    cluster.kill("mnt0", Signal::KILL);
    let error = fs::File::create(cluster.mount(0).join("late")).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::NotConnected);

    cluster.up();
    assert_eq!(cluster.pid("mnt1"), other);
    let users = [0, 1].map(|mount| User::on(&cluster, mount));
    for (user, (name, size)) in users.iter().flat_map(|user| files.map(|file| (user, file))) {
        assert_eq!(user.content(name), format!("c*{size}"));
    }
    users[1].does("open locked");
    assert_eq!(try_locks(&users[1]), ["ok"; 2], "the dead mount's locks");
}
