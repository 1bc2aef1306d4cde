//! A server dies after it has made a change, and before the client has the reply.

use plait_harness::{Signal, eventually};

use super::site::{DEFAULT_TERM, Site};
use crate::user::User;

/// More than a ping, and less than the reply to any change.
const PING_BYTES: usize = 48;

/// Each case is the calls that prepare, and the one whose reply is lost.
fn lose_replies(site: &Site, server: &str, cases: &[(&str, &str)]) {
    let users = Vec::from_iter(cases.iter().map(|_| User::on(site, 0)));
    users.iter().zip(cases).for_each(|(user, (calls, _))| user.does(calls));
    let unheard = || site.network.in_flight(server, "mnt0");
    site.network.mute(server, "mnt0");
    if server == "mds" {
        // So that it cannot pass for another reply. No second one is sent meanwhile.
        eventually("a heartbeat is answered", 60, || unheard() > PING_BYTES);
    }
    for (user, (_, call)) in users.iter().zip(cases) {
        let before = unheard();
        user.begin(call);
        eventually(&format!("{call} is answered"), 60, || unheard() > before + PING_BYTES);
    }
    site.kill(server, Signal::KILL);
    // Its kernel would go on sending the replies, had the client's not been told to hang up.
    site.network.refuse("mnt0", server);
    eventually("the client hangs up", 60, || !site.network.is_connected("mnt0", server));
    site.network.heal();
    assert!(users.iter().all(User::is_waiting));
    site.server(server).ok();
    for (user, (_, call)) in users.iter().zip(cases) {
        assert_eq!(user.answer(), "ok", "{call}");
    }
}

#[test]
fn changes_to_names_and_small_files_take_effect_once() {
    let Some(site) = Site::start(DEFAULT_TERM, "") else { return };
    // Each has a directory of its own, whose names the client knows without asking.
    let cases = [
        ("mkdir a", "open a/new O_EXCL"),
        ("mkdir b; open b/old; write b/old o 10; close b/old", "rename b/old b/new"),
        ("mkdir c; open c/old; close c/old", "unlink c/old"),
        ("mkdir d", "mkdir d/new"),
        ("open log O_APPEND O_DIRECT; write log a 10", "write log b 10"),
    ];
    lose_replies(&site, "mds", &cases);
    let other = User::on(&site, 1);
    let listings = ["a", "b", "c", "d"].map(|dir| other.ask(&format!("list {dir}")));
    assert_eq!(listings, ["new", "new", "", "new"]);
    assert_eq!([other.content("b/new"), other.content("log")], ["o*10", "a*10 b*10"]);
    site.fsck();
}

#[test]
fn an_append_to_an_object_takes_effect_once() {
    let Some(site) = Site::start(DEFAULT_TERM, "") else { return };
    site.plait(["setstripe", "-c", "1", "-i", "0"]).arg(site.mount(0).join("log")).ok();
    let prepare = "open log O_APPEND O_DIRECT; write log a 100000";
    lose_replies(&site, "oss0", &[(prepare, "write log b 1000")]);
    assert_eq!(User::on(&site, 1).content("log"), "a*100000 b*1000");
    site.fsck();
}
