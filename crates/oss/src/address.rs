//! The addresses that clients are told to dial.

use std::net::{IpAddr, SocketAddr};

use crate::Error;

/// Splits `HOST` or `HOST:PORT`, where an IPv6 host is in brackets if it has a port.
fn split(address: &str) -> Option<(String, Option<u16>)> {
    let bare = address.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(address);
    let (ip, port) = match (bare.parse::<IpAddr>(), address.parse::<SocketAddr>()) {
        (Ok(ip), _) => (ip, None),
        (_, Ok(socket)) => (socket.ip(), Some(socket.port())),
        _ => {
            let (host, port) = match address.split_once(':') {
                Some((host, port)) => (host, Some(port.parse().ok().filter(|port| *port != 0)?)),
                None => (address, None),
            };
            let plain = |c: char| c.is_ascii_alphanumeric() || "-._".contains(c);
            return (!host.is_empty() && host.chars().all(plain)).then(|| (host.into(), port));
        }
    };
    let host = if ip.is_ipv6() { format!("[{ip}]") } else { ip.to_string() };
    (!ip.is_unspecified() && port != Some(0)).then_some((host, port))
}

pub(crate) fn check(advertise: &[String]) -> Result<(), Error> {
    match advertise.iter().find(|address| split(address).is_none()) {
        Some(bad) => Err(Error::BadAdvertisedAddress(bad.clone())),
        None => Ok(()),
    }
}

/// Those configured, a bare host with the port of the listener in its place or else the first.
/// Otherwise the listeners, a wildcard standing for `local`, by which this node reaches the MDS.
pub(crate) fn advertised(
    advertise: &[String],
    listening: &[SocketAddr],
    local: IpAddr,
) -> Vec<String> {
    let configured = |(place, address): (usize, &String)| {
        let (host, port) = split(address)?;
        let port = port.or(listening.get(place).or(listening.first()).map(SocketAddr::port))?;
        Some(format!("{host}:{port}"))
    };
    let derived = |address: &SocketAddr| match address.ip().is_unspecified() {
        true => SocketAddr::new(local.to_canonical(), address.port()).to_string(),
        false => address.to_string(),
    };
    let mut addresses: Vec<_> = match advertise {
        [] => listening.iter().map(derived).collect(),
        _ => advertise.iter().enumerate().filter_map(configured).collect(),
    };
    addresses.dedup();
    addresses
}

#[cfg(test)]
mod tests {
    use super::*;

    fn dialled(advertise: &[&str], listening: &[&str]) -> Vec<String> {
        let advertise: Vec<_> = advertise.iter().map(|text| text.to_string()).collect();
        let listening: Vec<_> = listening.iter().map(|text| text.parse().unwrap()).collect();
        advertised(&advertise, &listening, "192.0.2.7".parse().unwrap())
    }

    #[test]
    fn a_wildcard_becomes_the_address_that_reaches_the_mds() {
        assert_eq!(dialled(&[], &["0.0.0.0:5", "192.0.2.8:6"]), ["192.0.2.7:5", "192.0.2.8:6"]);
        assert_eq!(dialled(&[], &["0.0.0.0:5", "[::]:5"]), ["192.0.2.7:5"]);
    }

    #[test]
    fn a_bare_host_gets_the_port_of_its_listener() {
        let given = ["a", "2001:db8::1", "[::1]", "b:9", "[::1]:9"];
        let expected = ["a:5", "[2001:db8::1]:6", "[::1]:5", "b:9", "[::1]:9"];
        assert_eq!(dialled(&given, &["0.0.0.0:5", "[::]:6"]), expected);
    }

    #[test]
    fn what_nobody_could_dial_is_refused() {
        for bad in ["", ":5", "a:", "a:0", "a:70000", "a b", "0.0.0.0", "[::]:5", "a:1:2"] {
            assert!(check(&[bad.into()]).is_err(), "{bad:?}");
        }
    }
}
