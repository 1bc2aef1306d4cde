//! Wrong keys, wrong files and wrong directories.

use plait_mds::backup::Head;
use plait_net::{CallError, Key, NetConfig, Network};
use plait_proto::admin::{AdmitMounts, Backup, Fsck, ListObjects, MoveObject, ProbeObjects};
use plait_proto::oss::Pass;
use plait_proto::{FsError, Generation, Ino, ObjectId, StripeId, TargetId, codec};

use crate::editing::Items;
use crate::*;

#[test]
fn the_client_key_can_neither_check_nor_back_up() {
    let cluster = cluster().oss(1).start();
    let status = cluster.status();
    let [admin, client] = ["admin.key", "client.key"].map(|name| cluster.dir().join(name));
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        let (net, key) = (Network::new(NetConfig::default()).unwrap(), Key::load(&client).unwrap());
        let dial = async |server: &Value| {
            let address = [server["addresses"][0].as_str().unwrap().to_owned()];
            net.connect(&address, None, &key, None).await.unwrap()
        };
        let (mds, oss) = (dial(&status["mds"]).await, dial(&status["servers"][0]).await);
        let (pass, target, stripe) =
            (Pass::default(), TargetId(0), StripeId { component: 0, index: 0 });
        let [from, to] =
            [2, 3].map(|ino| ObjectId { ino: Ino(ino), generation: Generation(1), stripe });
        let errors = [
            mds.call(&Fsck { repair: false, patience: Default::default() }).await.err(),
            mds.call(&Backup).await.err(),
            mds.call(&AdmitMounts).await.err(),
            oss.call(&ListObjects { pass, target, from: Default::default() }).await.err(),
            oss.call(&ProbeObjects { pass, target, objects: vec![from] }).await.err(),
            oss.call(&MoveObject { pass, target, from, to }).await.err(),
        ];
        assert_eq!(errors, [(); 6].map(|()| Some(CallError::Remote(FsError::AdminOnly))));
    });
    fs::copy(client, admin).unwrap();
    let backup = cluster.plait(["backup"]).arg(cluster.scratch().join("backup"));
    for command in [cluster.plait(["fsck"]), backup] {
        assert_has(&command.fails(), "needs the admin key");
    }
    assert!(list(cluster.scratch()).is_empty());
}

#[test]
fn a_bad_backup_leaves_nothing_to_serve() {
    let cluster = cluster().oss(1).start();
    (0..40)
        .for_each(|n| fs::write(cluster.mount(0).join(n.to_string()), noise(n, 60 * KIB)).unwrap());
    let [good, bad, dir] = ["good", "bad", "store"].map(|name| cluster.scratch().join(name));
    (0..2).for_each(|_| drop(cluster.plait(["backup"]).arg(&good).ok()));
    fs::write(&bad, "a thesis").unwrap();
    assert_has(&cluster.plait(["backup"]).arg(&bad).fails(), "is not a backup");
    assert_holds(&bad, b"a thesis");

    let bytes = fs::read(&good).unwrap();
    let mut flipped = bytes.clone();
    flipped[bytes.len() - 1000] ^= 1;
    let newer = b"PLAITBAK\x03\0\0\0";
    let with_head = |change: fn(&mut Head)| {
        let mut items = Items::read(&good);
        change(items.head());
        items.encode()
    };
    let mut rootless = Items::read(&good);
    rootless.drop_inode(1);
    let restore = |file: &Path, dir: &Path| cluster.plait(["restore"]).arg(file).arg(dir);
    for (content, complaint) in [
        (Vec::new(), "not a backup"),
        (noise(1, 1000), "not a backup"),
        (bytes[..bytes.len() - 1].to_vec(), "cut short"),
        (flipped, "damaged at byte"),
        (
            [newer, &codec::checksum([newer]).to_le_bytes()[..], &bytes[16..]].concat(),
            "upgrade plait",
        ),
        (with_head(|head| head.taken.seconds += 86_400), "set the clock"),
        (with_head(|head| head.next_ino = u64::MAX), "no ids"),
        (with_head(|head| head.fs.0[0] ^= 1), "the config names"),
        (rootless.encode(), "no top directory"),
    ] {
        fs::write(&bad, content).unwrap();
        assert_has(&restore(&bad, &dir).fails(), complaint);
        assert!(!dir.exists(), "{complaint}");
    }

    fs::create_dir(&dir).and_then(|()| fs::write(dir.join("mine"), "mine")).unwrap();
    for taken in [&dir, &cluster.dir().join("mds")] {
        assert_has(&restore(&good, taken).fails(), "restore only into an empty directory");
    }
    fs::remove_file(dir.join("mine")).unwrap();
    assert_eq!(fsck(&cluster, &[], CLEAN).0["inodes"], 41);

    // A restore that is killed half way.
    let script = r#"(head -c 2000000 "$2"; sleep 1000) | "$1" restore - "$3""#;
    let stuck = plait_harness::Cmd::shell(script).arg(cluster.binary()).arg(&good).arg(&dir);
    let stuck = stuck.env("PLAIT_CONFIG", cluster.config()).spawn();
    eventually("the restore begins", 30, || dir.join("synced").exists());
    drop(stuck);
    eventually("it ends", 30, || fs::File::open(&dir).unwrap().try_lock().is_ok());
    assert_has(&cluster.plait(["mds"]).arg(&dir).fails(), "not a formatted metadata store");
}
