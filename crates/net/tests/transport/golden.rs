//! The bytes of frames and of a handshake. Whatever changes them needs a new protocol version.

use plait_net::frame::{Header, Kind, Remote};
use plait_net::{JobKey, Key};
use plait_proto::Bulk;
use plait_proto::codec::checksum;

use crate::fixture::*;
use crate::raw::*;

fn hex(bytes: &[u8]) -> String {
    bytes.iter().map(|byte| format!("{byte:02x}")).collect()
}

#[test]
fn each_kind_of_frame_has_its_golden_bytes() {
    let (message, remote) =
        (b"message", Some(Remote { address: 0x1122_3344_5566_7788, key: 0x99aa_bbcc }));
    let bare =
        |kind| Header { message_bytes: 7, ..Header::new(kind, 0x0191, 0x0102_0304_0506_0708) };
    let laden =
        |kind| Header { payload_bytes: 9, payload_checksum: checksum(["123456789"]), ..bare(kind) };
    let frames = [
        (
            Header::new(Kind::Ping, 0, 0),
            "03000000000000000000000000000000000000000000000000000000000000000000000000000000000000001d51d8c8",
        ),
        (
            Header::new(Kind::Cancel, 0, 0x0102_0304_0506_0708),
            "040000000000000008070605040302010000000000000000000000000000000000000000000000000000000050866205",
        ),
        (
            Header { job: JobKey(0x00ff_eedd), ..bare(Kind::Request) },
            "01009101070000000807060504030201000000000000000000000000000000000000000000000000ddeeff002d762bcd",
        ),
        (
            Header { bulk: Bulk::Request, ..laden(Kind::Request) },
            "0101910107000000080706050403020109000000839206e30000000000000000000000000000000000000000db654dfc",
        ),
        (
            Header { bulk: Bulk::Request, remote, ..laden(Kind::Request) },
            "0105910107000000080706050403020109000000839206e38877665544332211ccbbaa990000000000000000a7c26882",
        ),
        (
            Header { bulk: Bulk::Reply(0x2345), remote, ..bare(Kind::Request) },
            "0106910107000000080706050403020100000000000000008877665544332211ccbbaa99452300000000000035e01bda",
        ),
        (
            laden(Kind::Reply),
            "0200910107000000080706050403020109000000839206e3000000000000000000000000000000000000000018dcc956",
        ),
        (
            Header { remote: Some(Remote::default()), ..laden(Kind::Reply) },
            "0204910107000000080706050403020109000000839206e300000000000000000000000000000000000000002f9e0edf",
        ),
    ];
    for (header, golden) in frames {
        let bytes = header.encode(&message[..header.message_bytes as usize]);
        assert_eq!(hex(&bytes), golden, "{header:?}");
        assert_eq!(Header::decode(&bytes), Ok(header));
    }
}

/// Nonces are random, so this pins the raw peer, and `Raw::greet` holds a server to that peer.
#[test]
fn a_handshake_has_its_golden_bytes() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("key");
    std::fs::write(&path, format!("plait-key 1 admin {}\n", "5a".repeat(32))).unwrap();
    let client = secret(&Key::load(&path).unwrap().client());
    assert_eq!(hex(&client), "b587e643d23f8e201406c555c2e170b7475e5d7f1a7294ed634285b4861c8977");

    let fs = plait_proto::FsId(*b"a filesystem id.");
    let (dialler, server) = (hello_to(fs, [1, 2], 1), hello_to(fs, [1, 1], 1 | 4));
    let golden =
        ["504c4149545250430100020001000000", "612066696c6573797374656d2069642e", &"09".repeat(32)];
    assert_eq!(hex(&dialler), golden.concat());
    let proofs =
        ["plait dialler", "plait server"].map(|label| proof(&client, label, [&dialler, &server]));
    assert_eq!(hex(&proofs[0]), "9ce3d847269ea8eee9b154dbf936aa2166eb375cc306ecc1840f108af49d47ee");
    assert_eq!(hex(&proofs[1]), "371f581336e4e31120eceb1a1c97356fb39eec3af020fa1439026a8da1fb0828");

    run(async {
        let server = Server::start().await;
        let mut raw = Raw::dial(&server).await;
        raw.send(&hello([2, 2], 1)).await;
        let flags = if wire() == plait_net::Wire::Rdma { 1 | 4 } else { 1 };
        assert_eq!(raw.read(64).await[..32], hello([2, 2], flags)[..32]);
        Raw::greet(&server).await;
    });
}
