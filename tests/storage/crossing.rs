//! Renames that reach two threads of the MDS at the same moment. Through mounts they are too far
//! apart to meet.

use std::sync::Barrier;

use plait_proto::change::{Changed, Make, New, Op, Place, Rename, RenameMode};
use plait_proto::mds::{Change, Detach, Heartbeat};
use plait_proto::rights::Caller;
use plait_proto::{FsError, FsResult, Ino, Name, Tag};

use crate::cluster;
use crate::peer::{Peer, servers};
use crate::requests::attach;

/// The deeper, the longer the search for a loop takes, and the likelier two searches overlap.
const DEPTH: usize = 200;
const ROUNDS: usize = 300;

struct Changer(Peer, u64);

impl Changer {
    fn change(&mut self, op: Op) -> FsResult<Changed> {
        self.1 += 1;
        self.0.call(&Change { tag: Tag { slot: 0, sequence: self.1 }, op })
    }

    /// Changes alone do not keep a session alive.
    fn beat(&mut self) {
        self.0.call(&Heartbeat::default()).unwrap();
    }

    fn mkdir(&mut self, dir: Ino, name: &str) -> Ino {
        self.beat();
        let (name, what) = (Some(place(dir, name).name), New::Directory);
        let make = Make { dir, name, what, mode: 0o755, umask: 0, caller: Caller::root() };
        self.change(Op::Make(make)).unwrap().entries[0].attr.ino
    }

    fn move_tree(&mut self, from: Ino, to: Ino) -> FsResult<()> {
        let [from, to] = [from, to].map(|dir| place(dir, "tree"));
        self.change(Op::Rename(Rename {
            from,
            to,
            mode: RenameMode::NoReplace,
            caller: Caller::root(),
        }))
        .map(drop)
    }
}

fn place(dir: Ino, name: &str) -> Place {
    Place { dir, name: Name::new(name.as_bytes().to_vec()).unwrap() }
}

#[test]
fn of_two_trees_moved_into_each_other_just_one_goes() {
    let cluster = cluster().oss(1).mounts(1).env("TOKIO_WORKER_THREADS", "8").start();
    let [mds, _] = servers(&cluster);
    let mut maker = Changer(attach(&mds, "a"), 0);
    let homes = ["one", "other"].map(|name| maker.mkdir(Ino::ROOT, name));
    let bottoms = homes.map(|home| (0..DEPTH).fold(home, |dir, _| maker.mkdir(dir, "tree")));
    // The movers share no inode, so with the maker gone there is no lease to recall.
    maker.0.call(&Detach).unwrap();
    let [mut one, mut other] = ["b", "c"].map(|seat| Changer(attach(&mds, seat), 0));
    let start = Barrier::new(2);
    for _ in 0..ROUNDS {
        [&mut one, &mut other].into_iter().for_each(Changer::beat);
        let moved = std::thread::scope(|scope| {
            let rival = scope.spawn(|| {
                start.wait();
                other.move_tree(homes[1], bottoms[0])
            });
            start.wait();
            [one.move_tree(homes[0], bottoms[1]), rival.join().unwrap()]
        });
        match moved {
            [Ok(()), Err(FsError::Invalid)] => one.move_tree(bottoms[1], homes[0]).unwrap(),
            [Err(FsError::Invalid), Ok(())] => other.move_tree(bottoms[0], homes[1]).unwrap(),
            _ => panic!("{moved:?}"),
        }
    }
    cluster.plait(["fsck"]).ok();
}
