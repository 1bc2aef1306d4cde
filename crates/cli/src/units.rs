//! Sizes, durations and addresses, as people write them.

use std::net::{IpAddr, SocketAddr};
use std::time::Duration;

use anyhow::{Context, Result, ensure};

const PREFIXES: [&str; 6] = ["K", "M", "G", "T", "P", "E"];
/// Far above any sensible setting, and far below what would overflow an `Instant`.
const MAX_DURATION: Duration = Duration::from_secs(100 * 366 * 86_400);

/// `4m`, `4M`, `4MB` and `4 MiB` are all 4 × 2^20; a bare number is bytes.
pub(crate) fn size(text: &str) -> Result<u64> {
    let parse = || {
        let text = text.trim();
        let digits = text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len());
        let (number, unit) = text.split_at(digits);
        let unit = unit.trim_start().to_ascii_uppercase();
        let power = match unit.strip_suffix('B').unwrap_or(&unit) {
            "" => 0,
            prefix => {
                let prefix = prefix.strip_suffix('I').unwrap_or(prefix);
                PREFIXES.iter().position(|known| *known == prefix)? + 1
            }
        };
        let (whole, fraction) = match number.split_once('.') {
            // A fraction of a byte is more likely a thousands separator.
            Some(_) if power == 0 => return None,
            Some(parts) => parts,
            None => (number, ""),
        };
        let scaled = format!("{whole}{fraction}").parse::<u128>().ok()?;
        let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
        u64::try_from(scaled.checked_mul(1 << (10 * power))? / divisor).ok()
    };
    parse().with_context(|| format!("{text:?} is not a size; write it like 64K, 4M or 1GiB"))
}

/// `500ms`, `20s`, `1m 30s`; a bare number is seconds.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    let parsed = match text.trim().parse::<f64>() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok(),
        Err(_) => humantime::parse_duration(text.trim()).ok(),
    };
    parsed
        .filter(|duration| *duration <= MAX_DURATION)
        .with_context(|| format!("{text:?} is not a duration; write it like 500ms, 20s or 5m"))
}

/// A duration that must have its unit, since a wrong guess would cost files.
pub(crate) fn age(text: &str) -> Result<Duration> {
    let age = duration(text).ok().filter(|_| text.trim().parse::<f64>().is_err());
    age.with_context(|| {
        format!("{text:?} is not an age; write it like 90s, 30m, 12h, 30d, 6w or 1y")
    })
}

/// Bytes a second, like `100M` or `100M/s`.
pub(crate) fn rate(text: &str) -> Result<u64> {
    let rate = size(text.strip_suffix("/s").unwrap_or(text))?;
    ensure!(rate >= 4096, "a rate is 4K a second at least; write it like 100M");
    Ok(rate)
}

/// `1`, or as `df` and `top` print it: `OST0001` or `OST:1`.
pub(crate) fn target_index(text: &str) -> Result<u32> {
    let name = text.trim().to_ascii_uppercase();
    let digits = name.strip_prefix("OST:").or(name.strip_prefix("OST")).unwrap_or(&name);
    digits
        .parse()
        .ok()
        .with_context(|| format!("{text:?} is not an index; write it like 1 or OST0001"))
}

/// The two largest units of a duration, such as `6d23h`.
pub(crate) fn brief(duration: Duration) -> String {
    let seconds = duration.as_secs();
    let parts = [
        (seconds / 86_400, 'd'),
        (seconds / 3600 % 24, 'h'),
        (seconds / 60 % 60, 'm'),
        (seconds % 60, 's'),
    ];
    let parts = parts
        .into_iter()
        .skip_while(|(count, _)| *count == 0)
        .take(2)
        .filter(|(count, _)| *count > 0);
    let text = String::from_iter(parts.map(|(count, unit)| format!("{count}{unit}")));
    if text.is_empty() { "0s".into() } else { text }
}

/// A size for people, such as `1.5G`.
pub(crate) fn human(count: u64) -> String {
    let power = (count.max(1).ilog2() / 10) as usize;
    match power.checked_sub(1) {
        None => count.to_string(),
        Some(prefix) => {
            format!("{:.1}{}", count as f64 / (1u64 << (10 * power)) as f64, PREFIXES[prefix])
        }
    }
}

/// A local address to listen on, with or without a port.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Listen {
    pub(crate) ip: IpAddr,
    pub(crate) port: Option<u16>,
}

impl Listen {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let text = text.trim();
        if let Ok(address) = text.parse::<SocketAddr>() {
            return Ok(Self { ip: address.ip(), port: Some(address.port()) });
        }
        let bare = text.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')).unwrap_or(text);
        let ip = bare.parse().ok().with_context(|| {
            format!("{text:?} is not an IP address; write it like 10.0.0.1 or 10.0.0.1:7940")
        })?;
        Ok(Self { ip, port: None })
    }

    pub(crate) fn or_port(self, default: u16) -> SocketAddr {
        SocketAddr::new(self.ip, self.port.unwrap_or(default))
    }
}

/// Splits `HOST[:PORT]`, where HOST is a name or an IP address.
pub(crate) fn host_and_port(text: &str) -> Result<(String, Option<u16>)> {
    if let Ok(Listen { ip, port }) = Listen::parse(text) {
        return Ok((ip.to_string(), port));
    }
    let (host, port) = text.split_once(':').map_or((text, None), |(host, port)| (host, Some(port)));
    let port = port.map(str::parse::<u16>).transpose();
    let is_name = host.chars().all(|c| c.is_ascii_alphanumeric() || "-._".contains(c));
    ensure!(
        is_name && !host.is_empty() && port.is_ok(),
        "{text:?} is not an address; write it like mds1, mds1:7940 or [fd00::1]:7940"
    );
    Ok((host.to_owned(), port.unwrap_or_default()))
}

/// An address to dial, as `HOST:PORT`.
pub(crate) fn dial_address(text: &str, default_port: u16) -> Result<String> {
    let (host, port) = host_and_port(text.trim())?;
    let port = port.unwrap_or(default_port);
    Ok(if host.contains(':') { format!("[{host}]:{port}") } else { format!("{host}:{port}") })
}

/// The word among `known` that `typed` is most likely a misspelling of.
pub(crate) fn closest<'a>(typed: &str, known: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let typed = typed.to_lowercase();
    let scored = known.map(|word| (strsim::jaro_winkler(&typed, word), word));
    scored.filter(|(score, _)| *score > 0.8).max_by(|a, b| a.0.total_cmp(&b.0)).map(|best| best.1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_binary_however_they_are_spelt() {
        for text in ["4m", "4M", "4MiB", "4mib", "4MB", "4Mi", " 4 MiB ", "4096k", "4194304"] {
            assert_eq!(size(text).unwrap(), 4 << 20, "{text}");
        }
        assert_eq!(size("1.5G").unwrap(), 3 << 29);
        assert_eq!(size("0").unwrap(), 0);
        for text in ["", "M", "-1", "4X", "4iB", "1,5G", "1.024", "1.2.3M", "16E", "4MM", "1e3"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn durations() {
        for (text, ms) in [("20", 20_000), ("0.5", 500), ("250ms", 250), ("1m 30s", 90_000)] {
            assert_eq!(duration(text).unwrap(), Duration::from_millis(ms), "{text}");
        }
        for text in ["", "-1", "nan", "inf", "soon", "1e18", "5000y"] {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn human_sizes() {
        let shown = [0, 1023, 1024, 3 << 29, u64::MAX].map(human);
        assert_eq!(shown, ["0", "1023", "1.0K", "1.5G", "16.0E"]);
    }

    #[test]
    fn addresses() {
        let cases = [("a", "a:7"), ("a.b:9", "a.b:9"), ("::1", "[::1]:7"), ("[::1]:9", "[::1]:9")];
        for (text, dialled) in cases {
            assert_eq!(dial_address(text, 7).unwrap(), dialled);
        }
        for text in ["", ":9", "a:", "a:99999", "a b", "a,b", "tcp://a"] {
            assert!(dial_address(text, 7).is_err(), "{text}");
        }
    }
}
