//! Turns a config's bytes into text, and a parser's complaint into a line number and a cure.

use crate::units::closest;

/// Each section with its keys; "" is the top of the file.
const KEYS: &[(&str, &[&str])] = &[
    ("", &["filesystem", "admin_key", "client_key", "log_dir"]),
    ("network", &["transport", "source_addresses", "rdma_memory"]),
    (
        "mds",
        &[
            "addresses",
            "dir",
            "listen",
            "session_term",
            "max_leases",
            "exact_size_nodes",
            "cache",
            "metrics",
        ],
    ),
    ("oss", &["targets", "listen", "advertise", "mds_patience", "direct_io", "metrics"]),
    ("mount", &["options"]),
    ("up", &["oss_ports", "mounts", "metrics_addresses"]),
];

/// What text gains when it is copied from a web page or a word processor.
const PASTED: [char; 6] = ['\u{a0}', '\u{200b}', '‘', '’', '“', '”'];

/// Accepts UTF-8 and, with a byte-order mark, UTF-16; and any kind of line end.
pub(crate) fn decode(bytes: &[u8]) -> Result<String, String> {
    let utf16 = |rest: &[u8], unit: fn([u8; 2]) -> u16| {
        let units: Vec<_> = rest.as_chunks().0.iter().copied().map(unit).collect();
        String::from_utf16(&units).map_err(|_| "the text is damaged; save it as UTF-8".to_owned())
    };
    let text = match bytes {
        [0xff, 0xfe, rest @ ..] => utf16(rest, u16::from_le_bytes)?,
        [0xfe, 0xff, rest @ ..] => utf16(rest, u16::from_be_bytes)?,
        _ => String::from_utf8(bytes.to_vec()).map_err(|error| {
            let line = line_at(bytes, error.utf8_error().valid_up_to());
            format!("line {line}: the text is not UTF-8; save the file as UTF-8")
        })?,
    };
    Ok(text.trim_start_matches('\u{feff}').replace("\r\n", "\n").replace('\r', "\n"))
}

fn line_at(bytes: &[u8], offset: usize) -> usize {
    bytes.iter().take(offset).filter(|byte| **byte == b'\n').count() + 1
}

pub(super) fn explain(text: &str, error: &toml::de::Error) -> String {
    let number = line_at(text.as_bytes(), error.span().map_or(0, |span| span.start));
    let message = error.message().trim();
    let problem = match message.strip_prefix("unknown field `").and_then(|m| m.split_once("`, ")) {
        Some((key, expected)) => unknown_key(key, expected.split('`').skip(1).step_by(2).collect()),
        None if text.lines().nth(number - 1).is_some_and(|line| line.contains(PASTED)) => format!(
            "{message}; the line has a typographic quote or an invisible character, so retype it"
        ),
        None if text.parse::<toml::Table>().is_err() => format!(
            "{message}; write each key once, as key = \"value\", with sizes, durations, paths \
             and addresses in quotes"
        ),
        None => message.to_owned(),
    };
    format!("line {number}: {problem}")
}

fn unknown_key(key: &str, allowed: Vec<&str>) -> String {
    let home = KEYS.iter().find(|(_, keys)| keys.contains(&key)).map(|(section, _)| *section);
    let cure = match (home, closest(key, allowed.iter().copied())) {
        (Some(""), _) => "it belongs above the first section".into(),
        (Some(section), _) => format!("it belongs under [{section}]"),
        (None, Some(meant)) => format!("did you mean `{meant}`?"),
        (None, None) => format!("the keys here are {}", allowed.join(", ")),
    };
    format!("unknown key `{key}`; {cure}")
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::Config;

    #[test]
    fn the_list_of_keys_matches_the_parser_and_the_manual() {
        let manual = include_str!("../../../../docs/commands.md");
        for (section, keys) in KEYS {
            if !section.is_empty() {
                let text = format!("[{section}]\nzzz = 1");
                let error = toml::from_str::<Config>(&text).err().unwrap();
                assert!(explain(&text, &error).ends_with(&format!("are {}", keys.join(", "))));
            }
            for key in *keys {
                assert!(manual.contains(&format!("`{key}`")), "{key} is not in the manual");
            }
        }
    }

    #[test]
    fn editors_encodings() {
        let wide: Vec<_> = "\u{feff}a\r\né".encode_utf16().flat_map(u16::to_le_bytes).collect();
        assert_eq!(decode(&wide).unwrap(), "a\né");
        assert_eq!(decode("\u{feff}a\r\né".as_bytes()).unwrap(), "a\né");
        assert!(decode(b"a\n\xe9").unwrap_err().starts_with("line 2"));
    }
}
