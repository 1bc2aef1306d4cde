//! Well-formed requests that ask for more than a client may have.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;

use fastrand::Rng;
use plait_harness::Cluster;
use plait_proto::change::{Make, New, Op, Place, SetXattr};
use plait_proto::clock::GetClock;
use plait_proto::cluster::{GetStatus, GetTargets, Offer, Register, Space};
use plait_proto::jobs::GetActivity;
use plait_proto::mds::{Acquire, Attach, Change, Detach, Lookup, ReadInline, Seat};
use plait_proto::oss::{
    Alter, Alteration, Destroy, Extent, ObjectRef, Pass, Read, Sink, Source, Write, WriteMode,
};
use plait_proto::quota::{Allow, GetQuotas};
use plait_proto::rights::Caller;
use plait_proto::storage::{BeginMove, EndMove, KeepMove};
use plait_proto::walk::Walk;
use plait_proto::{
    Call, CallVisitor, Epoch, FsError, Generation, Ino, Message, Name, ObjectId, SessionId,
    StripeId, Tag, TargetId, TargetUuid, codec, each_call,
};

use crate::arbitrary::{Style, arbitrary};
use crate::peer::{HOLDS_ADMIN_KEY, NAMES_FILESYSTEM, Peer, Server, servers};
use crate::spelling::Frame;
use crate::{KIB, MIB, assert_holds, both, cluster, files_under, noise, objects, status};

/// Of a session that is newer than any roster.
const PASS: Pass = Pass { session: SessionId(u64::MAX), epoch: Epoch(0) };
const TARGET: TargetId = TargetId(0);
const MDS_CLIENT_OPS: std::ops::Range<u16> = 100..200;

fn tag() -> Tag {
    static SEQUENCE: std::sync::atomic::AtomicU64 = std::sync::atomic::AtomicU64::new(1);
    Tag { slot: 0, sequence: SEQUENCE.fetch_add(1, std::sync::atomic::Ordering::Relaxed) }
}

pub(crate) fn object(target: TargetId, ino: u64, generation: u64) -> ObjectRef {
    let stripe = StripeId { component: ino as u8, index: generation as u16 };
    let id = ObjectId { ino: Ino(ino), generation: Generation(generation), stripe };
    ObjectRef { target, id, min_length: 0, must_exist: false }
}

pub(crate) fn write(object: ObjectRef, data: &[u8]) -> Frame {
    let extents = vec![Extent { offset: 0, length: data.len() as u32 }];
    let call =
        Write { pass: PASS, tag: tag(), object, extents, time: None, mode: WriteMode::Exclusive };
    Frame { flags: 1, payload: data.into(), ..Frame::request(&call) }
}

pub(crate) fn attach(mds: &Server, text: &str) -> Peer {
    let mut peer = mds.greet();
    let seat = Seat { host: text.into(), mount_point: text.into(), scope: text.into() };
    peer.call(&Attach { resume: None, seat, bare_grants: false }).unwrap();
    peer
}

/// Tries every call that is not known to be for clients, so a new one needs a guard or a listing.
struct Intruder(Peer, Rng);

impl CallVisitor for Intruder {
    fn visit<C: Call<Reply: Message> + Message>(&mut self) {
        let for_clients = MDS_CLIENT_OPS.contains(&C::OP)
            || [GetTargets::OP, GetStatus::OP, GetClock::OP, Sink::OP, Source::OP].contains(&C::OP)
            || [GetQuotas::OP, Allow::OP, Walk::OP, GetActivity::OP].contains(&C::OP)
            || [BeginMove::OP, KeepMove::OP, EndMove::OP].contains(&C::OP)
            || (Read::OP..Destroy::OP).contains(&C::OP);
        if !for_clients {
            let refusal = self.0.call(&arbitrary::<C>(&mut self.1)).expect_err(C::NAME);
            let refusals = [FsError::AdminOnly, FsError::UnknownOperation(C::OP)];
            assert!(refusals.contains(&refusal), "{}: {refusal}", C::NAME);
        }
    }
}

#[test]
fn the_client_key_cannot_administer_or_register_a_target() {
    let cluster = cluster().oss(1).start();
    let ([here, there], data) = (both(&cluster, "file"), noise(MIB));
    fs::write(&here, &data).unwrap();
    let [mds, oss] = servers(&cluster);
    for server in [&mds, &oss] {
        assert_eq!(server.prove(NAMES_FILESYSTEM | HOLDS_ADMIN_KEY).until_closed(10), [1]);
        each_call(&mut Intruder(server.greet(), Rng::with_seed(0)));
    }

    let mut client = attach(&mds, "client");
    let offer = Offer {
        backing: Default::default(),
        uuid: TargetUuid([1; 16]),
        index: None,
        space: Space::default(),
        lost_writes: false,
    };
    let own_address = status(&cluster)["targets"][0]["addresses"][0].as_str().unwrap().to_owned();
    let register = Register {
        host: "h".into(),
        addresses: vec![own_address],
        targets: vec![offer],
        tenure: None,
    };
    assert_eq!(client.call(&register), Err(FsError::AdminOnly));
    let place = Place { dir: Ino::ROOT, name: Name::new(*b"file").unwrap() };
    let attr = client.call(&Lookup(place)).unwrap().child.unwrap().attr;
    client.call(&Detach).unwrap();
    let object = attr.objects().unwrap().locate(attr.ino, attr.stripes().next().unwrap());
    let cut = Alter { pass: PASS, tag: tag(), object, how: Alteration::Cut(0), time: None };
    assert_eq!(oss.greet().call(&cut), Err(FsError::AdminOnly));
    let destroy = Destroy { pass: PASS, target: TARGET, objects: vec![object.id] };
    assert_eq!(oss.greet().call(&destroy), Err(FsError::AdminOnly));

    // A node that has the client key alone, under the other's name.
    let (config, target) = (cluster.dir().join("node.toml"), cluster.scratch().join("target"));
    let text = fs::read_to_string(cluster.config()).unwrap();
    fs::write(&config, text.replace("admin.key", "client.key")).unwrap();
    plait_oss::format(&target, None).unwrap();
    let refusal = cluster.plait(["oss"]).arg(&target).env("PLAIT_CONFIG", &config).fails();
    assert!(refusal.contains("admin key"), "{refusal}");

    assert_eq!(status(&cluster)["targets"].as_array().unwrap().len(), 1);
    assert_holds(&there, &data);
}

/// The files of a cluster that are in no store and no log, with their contents.
fn outside_the_stores(cluster: &Cluster) -> Vec<(PathBuf, Vec<u8>)> {
    let inside = ["mds/db", "mds/synced", "mds/ballast", "oss0/objects", "log"]
        .map(|part| cluster.dir().join(part));
    let mut files = [cluster.dir(), cluster.scratch()].map(files_under).concat();
    files.retain(|file| !inside.iter().any(|part| file.starts_with(part)));
    files.into_iter().map(|file| (file.clone(), fs::read(file).unwrap())).collect()
}

/// A `Make` of a file, with any bytes for its name.
fn make_named(name: &[u8]) -> Frame {
    let mut frame = Frame::request(&make(b"?", New::Directory));
    let at = frame.message.windows(9).position(|part| part == b"\x01\0\0\0\0\0\0\0?").unwrap();
    frame.message.splice(at..at + 9, [&(name.len() as u64).to_le_bytes(), name].concat());
    frame
}

fn make(name: &[u8], what: New) -> Change {
    let name = Some(Name::new(name).unwrap());
    let make = Make { dir: Ino::ROOT, name, what, mode: 0o755, umask: 0, caller: Caller::root() };
    Change { tag: tag(), op: Op::Make(make) }
}

#[test]
fn no_name_or_id_reaches_outside_a_store() {
    let cluster = cluster().oss(1).mounts(1).start();
    let secret = cluster.scratch().join("secret");
    fs::write(&secret, "outside").unwrap();
    let (before, [mds, oss]) = (outside_the_stores(&cluster), servers(&cluster));

    let mut client = attach(&mds, "../../scratch/secret\x1b[2J\n");
    assert!(!cluster.plait(["status"]).report().contains('\x1b'));
    client.exchange::<Change>(make_named(b"sound")).unwrap();
    let path = secret.to_str().unwrap().as_bytes();
    for name in [&b""[..], b".", b"..", b"../admin.key", b"a/b", b"a\0b", path, &[b'x'; 256]] {
        assert_eq!(client.exchange::<Change>(make_named(name)), Err(FsError::BadMessage));
    }
    let made = client.call(&make(b"link", New::Symlink(path.into()))).unwrap();
    let link = made.entries[0].attr.ino;
    for ino in [link, Ino(0), Ino(u64::MAX)] {
        let read = client.exchange::<ReadInline>(Frame::request(&ReadInline(ino)));
        assert!(matches!(read, Err(FsError::Invalid | FsError::Stale)), "{read:?}");
        let place = Place { dir: ino, name: Name::new(*b"secret").unwrap() };
        assert!(matches!(client.call(&Lookup(place)), Err(FsError::NotDirectory | FsError::Stale)));
    }
    let (name, value) = (b"user./../../../scratch/secret".into(), Some(b"inside".into()));
    let xattr = SetXattr { ino: Ino::ROOT, name, value, must_exist: None, caller: Caller::root() };
    client.call(&Change { tag: tag(), op: Op::SetXattr(xattr) }).unwrap();
    client.call(&Detach).unwrap();

    let (mut peer, dots) = (oss.greet(), u64::from_le_bytes(*b"../../.."));
    let ids = [0, 1, dots, u64::MAX];
    for (ino, generation) in ids.into_iter().flat_map(|ino| ids.map(|other| (ino, other))) {
        let (object, extent) = (object(TARGET, ino, generation), Extent { offset: 0, length: 99 });
        let read = Frame::request(&Read { pass: PASS, object, extent });
        assert_eq!(peer.exchange::<Read>(read), Ok(((), Vec::new())));
        peer.exchange::<Write>(write(object, b"inside")).unwrap();
    }
    assert_eq!(objects(&cluster, 0).len(), ids.len() * ids.len());
    for target in [1, u32::MAX].map(TargetId) {
        let written = peer.exchange::<Write>(write(object(target, 1, 1), b"inside"));
        assert_eq!(written, Err(FsError::UnknownTarget(target)));
    }
    assert!(outside_the_stores(&cluster) == before);
}

/// Sends a random request of each kind that a session may make, and waits for no reply.
struct Babbler {
    peer: Peer,
    random: Rng,
    inos: Vec<u64>,
}

impl CallVisitor for Babbler {
    fn visit<C: Call<Reply: Message> + Message>(&mut self) {
        if MDS_CLIENT_OPS.contains(&C::OP) && C::OP != Detach::OP {
            let call: C = Style { inos: &self.inos, full: false }.make(&mut self.random).0;
            let mut request = Frame { id: 2, ..Frame::request(&call) };
            if C::OP == Change::OP {
                // With a random tag, nearly every change would be refused unseen.
                let tag =
                    codec::encode(&Tag { slot: self.random.u16(..Tag::SLOTS), ..tag() }).unwrap();
                request.message[..tag.len()].copy_from_slice(&tag);
            }
            assert!(self.peer.send(&request.bytes()));
        }
    }
}

#[test]
fn the_mds_outlives_a_session_of_random_requests() {
    let cluster = cluster().oss(1).start();
    let data = noise(100 * KIB);
    let inos = Vec::from_iter((0..12).map(|n| {
        let path = cluster.mount(0).join(n.to_string());
        match n % 3 {
            0 => fs::create_dir(&path).unwrap(),
            size => fs::write(&path, &data[..size * 50 * KIB]).unwrap(),
        }
        fs::metadata(path).unwrap().ino()
    }));
    let seed = plait_harness::setting("PLAIT_TEST_SEED", 1);
    let ([mds, _], pid) = (servers(&cluster), cluster.pid("mds"));
    let mut babbler = Babbler { peer: attach(&mds, "babbler"), random: Rng::with_seed(seed), inos };
    for _ in 0..500 {
        each_call(&mut babbler);
        babbler.peer.call(&GetTargets).unwrap();
    }
    babbler.peer.call(&Detach).unwrap();

    let [here, there] = both(&cluster, "afterwards");
    fs::write(here, &data).unwrap();
    assert_holds(&there, &data);
    assert_eq!(cluster.pid("mds"), pid);
}

/// A client makes its own lease Read and may cache under that version, before the MDS has heard.
#[test]
fn a_writer_that_asks_again_gets_a_new_data_version() {
    let cluster = cluster().mounts(1).start();
    let path = cluster.mount(0).join("file");
    fs::write(&path, noise(MIB)).unwrap();
    let ino = Ino(path.metadata().unwrap().ino());
    let mut peer = attach(&servers(&cluster)[0], "writer");
    let call = Acquire {
        ino,
        open: plait_proto::Use::Writing,
        opening: plait_proto::Use::Closed,
        write: true,
        must_cache: true,
        watch: false,
    };
    let versions =
        [(); 2].map(|()| peer.call(&call).unwrap().entry.attr.file().unwrap().data_version);
    assert!(versions[0] < versions[1], "{versions:?}");
    peer.call(&Detach).unwrap();
}
