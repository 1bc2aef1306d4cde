//! An MDS and object servers in this process, and sessions that call them.

use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use bytes::Bytes;
use plait_net::{CallError, Connection, Key, NetConfig, Network, Transport};
use plait_oss::{Config, Error, Server};
use plait_proto::cluster::{GetTargets, TargetInfo};
use plait_proto::mds::{Attach, Detach, Seat};
use plait_proto::oss::{
    Alter, Alteration, Extent, ObjectRef, ObjectStat, Pass, Read, Seek, Stat, Write, WriteMode,
};
use plait_proto::{Call, FsId, FsResult, Generation, Ino, ObjectId, StripeId, Tag, TargetId};
use tempfile::TempDir;

const DEADLINE: Duration = Duration::from_secs(60);

pub(crate) struct Rig {
    pub(crate) net: Network,
    pub(crate) key: Key,
    pub(crate) fs: FsId,
    pub(crate) mds: Option<plait_mds::Server>,
    mds_address: SocketAddr,
    pub(crate) temp: TempDir,
}

pub(crate) fn any_port() -> SocketAddr {
    "127.0.0.1:0".parse().unwrap()
}

impl Rig {
    pub(crate) async fn new() -> Self {
        Self::with_key(Key::generate().unwrap()).await
    }

    pub(crate) async fn with_key(key: Key) -> Self {
        static RIGS: AtomicU64 = AtomicU64::new(0);
        let temp = plait_harness::scratch();
        let fs = plait_mds::format(&temp.path().join("mds")).unwrap();
        let config = NetConfig { transport: Transport::Tcp, ..NetConfig::default() };
        let net = Network::new(config).unwrap();
        // An address of its own, so that no other test takes the port while the MDS is stopped.
        let number = RIGS.fetch_add(1, Ordering::Relaxed) as u8;
        let mds_address = SocketAddr::from(([127, 1, fastrand::u8(..), number + 1], 0));
        let mut rig = Self { net, key, fs, mds: None, mds_address, temp };
        rig.start_mds().await;
        rig
    }

    pub(crate) async fn start_mds(&mut self) {
        let config = plait_mds::Config {
            dir: self.temp.path().join("mds"),
            listen: vec![self.mds_address],
            host: "mds".into(),
            fs: None,
            tuning: plait_mds::Tuning::default(),
        };
        let mds = plait_mds::Server::start(config, self.net.clone(), self.key.clone());
        self.mds_address = self.mds.insert(mds.await.unwrap()).addresses()[0];
    }

    pub(crate) async fn stop_mds(&mut self) {
        self.mds.take().unwrap().stop().await.unwrap();
    }

    pub(crate) fn format(&self, name: &str, index: Option<u32>) -> PathBuf {
        let dir = self.temp.path().join(name);
        plait_oss::format(&dir, index.map(TargetId)).unwrap();
        dir
    }

    pub(crate) fn config(&self, targets: &[&Path]) -> Config {
        Config {
            targets: targets.iter().map(PathBuf::from).collect(),
            listen: vec![any_port()],
            advertise: Vec::new(),
            mds: vec![self.mds_address.to_string()],
            fs: None,
            host: "oss".into(),
            mds_patience: Duration::ZERO,
            direct_io: true,
        }
    }

    pub(crate) async fn start(&self, config: Config) -> Result<Server, Error> {
        let started = Server::start(config, self.net.clone(), self.key.clone());
        tokio::time::timeout(DEADLINE, started).await.unwrap()
    }

    pub(crate) async fn serve(&self, targets: &[&Path]) -> Server {
        self.start(self.config(targets)).await.unwrap()
    }

    async fn connect(&self, address: SocketAddr, key: &Key) -> Connection {
        self.net.connect(&[address.to_string()], Some(self.fs), key, None).await.unwrap()
    }

    pub(crate) async fn targets(&self) -> Vec<TargetInfo> {
        let mds = self.connect(self.mds_address, &self.key).await;
        let targets = mds.call(&GetTargets).await.unwrap().targets;
        mds.close();
        targets
    }

    pub(crate) async fn await_targets(&self, wanted: impl Fn(&[TargetInfo]) -> bool) {
        let reached = async {
            while !wanted(&self.targets().await) {
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        };
        tokio::time::timeout(DEADLINE, reached).await.expect("the targets reach that state");
    }

    pub(crate) async fn session(&self, server: &Server, key: &Key) -> Session {
        let mds = self.connect(self.mds_address, key).await;
        let mount_point = format!("/{}", fastrand::u64(..));
        let seat = Seat { host: "test".into(), mount_point, scope: String::new() };
        let attached = mds.call(&Attach { resume: None, seat, bare_grants: false }).await.unwrap();
        Session {
            pass: Pass { session: attached.session, epoch: attached.pulse.epoch },
            oss: self.connect(server.addresses()[0], key).await,
            mds,
            sequence: AtomicU64::new(1),
        }
    }

    /// A server of one new target, and a session with the admin key.
    pub(crate) async fn simple(&self) -> (PathBuf, Server, Session) {
        let dir = self.format("target", None);
        let server = self.serve(&[&dir]).await;
        let session = self.session(&server, &self.key).await;
        (dir, server, session)
    }
}

pub(crate) fn object(ino: u64) -> ObjectRef {
    let stripe = StripeId { component: 0, index: 0 };
    let id = ObjectId { ino: Ino(ino), generation: Generation(1), stripe };
    ObjectRef { target: TargetId(0), id, min_length: 0, must_exist: false }
}

/// The files of all objects in a target.
pub(crate) fn object_files(dir: &Path) -> Vec<PathBuf> {
    let list = |dir: PathBuf| std::fs::read_dir(dir).unwrap().map(|entry| entry.unwrap().path());
    list(dir.join("objects")).flat_map(list).collect()
}

pub(crate) struct Session {
    pub(crate) pass: Pass,
    mds: Connection,
    oss: Connection,
    sequence: AtomicU64,
}

impl Session {
    pub(crate) async fn end(&self) {
        self.mds.call(&Detach).await.unwrap();
    }

    pub(crate) fn tag(&self) -> Tag {
        Tag { slot: 0, sequence: self.sequence.fetch_add(1, Ordering::Relaxed) }
    }

    async fn exchange<C: Call>(&self, call: &C, data: &[u8]) -> FsResult<(C::Reply, Bytes)> {
        let payload = [Bytes::copy_from_slice(data)];
        let answer = tokio::time::timeout(DEADLINE, self.oss.call_with(call, &payload));
        answer.await.unwrap().map_err(|error| match error {
            CallError::Remote(error) => error,
            CallError::Link(error) => panic!("{error}"),
        })
    }

    pub(crate) async fn call<C: Call>(&self, call: &C, data: &[u8]) -> FsResult<C::Reply> {
        self.exchange(call, data).await.map(|(reply, _)| reply)
    }

    pub(crate) fn plan_write(&self, object: ObjectRef, offset: u64, length: usize) -> Write {
        let extents = vec![Extent { offset, length: length as u32 }];
        Write {
            pass: self.pass,
            tag: self.tag(),
            object,
            extents,
            time: None,
            mode: WriteMode::Exclusive,
        }
    }

    pub(crate) async fn write(
        &self,
        object: ObjectRef,
        offset: u64,
        data: &[u8],
    ) -> FsResult<ObjectStat> {
        self.call(&self.plan_write(object, offset, data.len()), data).await
    }

    pub(crate) async fn read(
        &self,
        object: ObjectRef,
        offset: u64,
        length: u32,
    ) -> FsResult<Vec<u8>> {
        let read = Read { pass: self.pass, object, extent: Extent { offset, length } };
        self.exchange(&read, &[]).await.map(|((), data)| data.to_vec())
    }

    pub(crate) async fn alter(&self, object: ObjectRef, how: Alteration) -> FsResult<ObjectStat> {
        self.call(&Alter { pass: self.pass, tag: self.tag(), object, how, time: None }, &[]).await
    }

    pub(crate) async fn stat(&self, object: ObjectRef, sync: bool) -> FsResult<ObjectStat> {
        self.call(&Stat { pass: self.pass, object, sync }, &[]).await
    }

    pub(crate) async fn seek(&self, object: ObjectRef, offset: u64, hole: bool) -> Option<u64> {
        self.call(&Seek { pass: self.pass, object, offset, hole }, &[]).await.unwrap()
    }
}
