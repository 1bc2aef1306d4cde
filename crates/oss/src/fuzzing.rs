//! What must hold of this crate's parsers for any input. `fuzz/` calls these; a breach panics.

use std::net::{IpAddr, Ipv4Addr, SocketAddr};

use crate::{address, disk};

/// What is accepted is advertised, in a form that has a port and stays as it is.
pub fn advertised_address(text: &str) {
    let local = IpAddr::from(Ipv4Addr::LOCALHOST);
    let advertised =
        |given: &[String], port| address::advertised(given, &[SocketAddr::new(local, port)], local);
    let (given, full) = ([text.to_owned()], advertised(&[text.to_owned()], 7));
    assert_eq!(address::check(&given).is_ok(), full.len() == 1);
    assert!(full.is_empty() || advertised(&full, 8) == full);
}

/// An object has one name, in one bucket.
pub fn object_name(bucket: u8, name: &[u8]) {
    let Some(id) = disk::parse_object_name(bucket, name) else { return };
    let (ino, generation, stripe) = (id.ino.0, id.generation.0, id.stripe);
    let spelt = format!("{ino:x}-{generation:x}-{:x}-{:x}", stripe.component, stripe.index);
    assert_eq!((disk::bucket(id), spelt.as_bytes()), (bucket, name));
}
