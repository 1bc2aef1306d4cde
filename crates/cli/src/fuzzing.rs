//! What must hold of this crate's parsers for any input. `fuzz/` calls these; a breach panics.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path};
use std::time::Instant;

use plait_proto::{EOF, LayoutPlan, Spread};

use crate::checkpoint::record::Record;
use crate::config::{self, Config};
use crate::daemon::pid_file;
use crate::local::record;
use crate::mount::options::{Options, Source};
use crate::mount::table::Table;
use crate::output::{describe, shown};
use crate::stripe::flags;
use crate::units::{self, Listen};

const CONFIG_PATH: &str = "/etc/plait/plait.toml";

/// The value, if there is one. A refusal must say something, and be safe to print.
fn accepted<T>(result: anyhow::Result<T>) -> Option<T> {
    let printable = |error: &anyhow::Error| {
        let text = describe(error);
        assert!(!text.is_empty() && !text.contains(char::is_control), "{text:?}");
    };
    result.inspect_err(printable).ok()
}

fn load(bytes: &[u8]) -> Option<(String, Config)> {
    let text = config::decode(bytes).ok()?;
    assert!(!text.contains('\r'));
    let parsed = Config::parse(&text, CONFIG_PATH.as_ref()).inspect_err(|error| {
        let message = error.to_string();
        let line = message.split_once(", line ").and_then(|(_, rest)| rest.split_once(':'));
        let line: usize = line.and_then(|(number, _)| number.parse().ok()).expect(&message);
        assert!((1..=text.split('\n').count()).contains(&line), "{message}");
    });
    accepted(parsed).map(|config| (text, config))
}

pub fn config(bytes: &[u8]) {
    let Some((_, config)) = load(bytes) else { return };
    let (keys, dirs) = ([config.admin_key(), config.client_key()], &config.oss.targets);
    let mut paths = keys.iter().chain(dirs).chain(&config.mds.dir).chain(&config.log_dir);
    assert!(paths.all(|path| path.is_absolute()));
    for address in &config.mds.addresses {
        assert_eq!(&units::dial_address(address, 1).unwrap(), address);
    }
    assert!(config.mds_tuning().session_term >= plait_mds::MIN_SESSION_TERM);
    Options::parse(&config.mount.options, false).unwrap();
}

/// `plait up` can record its cluster in any config that loads, and disturbs nothing else there.
pub fn cluster_record(bytes: &[u8]) {
    let Some((text, before)) = load(bytes) else { return };
    let changes = [
        ("up", "oss_ports", [7, 8].into_iter().collect()),
        ("up", "mounts", 9.into()),
        ("mds", "addresses", ["a:1"].into_iter().collect()),
        ("network", "transport", "tcp".into()),
    ];
    let Some(text) = accepted(record::edited(&text, &changes)) else { return };
    let after = Config::parse(&text, CONFIG_PATH.as_ref()).expect(&text);
    let made = after.up.as_ref().expect(&text);
    assert_eq!((&made.oss_ports[..], made.mounts), (&[7, 8][..], 9));
    assert_eq!(after.mds.addresses, ["a:1"]);
    let rest = |c: Config| (c.admin_key(), c.filesystem, c.mds.dir, c.oss.targets, c.mount.options);
    assert_eq!(rest(before), rest(after));
}

fn assert_below_root(subdir: &Path) {
    assert!(subdir.components().all(|part| matches!(part, Component::Normal(_))), "{subdir:?}");
}

pub fn mount_options(text: &str) {
    let strict = accepted(Options::parse(&[text], false));
    let Some(sloppy) = accepted(Options::parse(&[text], true)) else {
        return assert!(strict.is_none());
    };
    let essence = |o: &Options| format!("{:?}", (&o.tuning, &o.kernel, &o.key));
    assert!(strict.is_none_or(|strict| essence(&strict) == essence(&sloppy)));
    let one_by_one = Options::parse(&Vec::from_iter(text.split(',')), true).unwrap();
    assert_eq!(essence(&one_by_one), essence(&sloppy));
    assert_below_root(&sloppy.kernel.subdir);
    assert_ne!(sloppy.kernel.threads, Some(0));
    let later = Options::parse(&[text, "ro,max_dirty=7"], true).unwrap().tuning;
    assert!(later.read_only && later.dirty_bytes == 7);
}

pub fn mount_source(text: &str) {
    let Some(Source { mds, subdir }) = accepted(Source::parse(text)) else { return };
    assert_below_root(&subdir);
    let again = Source::parse(&format!("{}:/{}", mds.join(","), subdir.display())).unwrap();
    assert_eq!((again.mds, again.subdir), (mds, subdir));
}

/// The bytes as a whole table, and as the name of a mount point.
pub fn mountinfo(bytes: &[u8]) {
    let lines = bytes.split(|byte| *byte == b'\n').count();
    assert!(Table::parse(bytes).plait_mounts().count() <= lines);
    let mut line = b"7 1 0:52 / /".to_vec();
    for byte in bytes {
        match byte {
            b' ' | b'\t' | b'\n' | b'\\' => line.extend(format!("\\{byte:03o}").bytes()),
            _ => line.push(*byte),
        }
    }
    line.extend(b" rw - fuse.plait h:/ rw\n");
    let table = Table::parse(&line);
    let points = table.plait_mounts().map(|entry| &entry.point.as_os_str().as_bytes()[1..]);
    assert_eq!(Vec::from_iter(points), [bytes]);
    assert!(!shown(OsStr::from_bytes(bytes)).contains(char::is_control));
}

pub fn size(text: &str) {
    let parsed = accepted(units::size(text));
    assert_eq!(parsed, units::size(&text.to_ascii_lowercase()).ok());
    let Some(bytes) = parsed else { return };
    let unit = text.trim().trim_start_matches(|c: char| c.is_ascii_digit() || c == '.');
    let number: f64 = text.trim().strip_suffix(unit).unwrap().parse().unwrap();
    let power = "kmgtpe".chars().position(|prefix| unit.to_ascii_lowercase().contains(prefix));
    let roughly = number * 1024f64.powi(power.map_or(0, |power| power as i32 + 1));
    assert!((roughly - bytes as f64).abs() <= 1.0 + roughly * 1e-12, "{bytes}");
    assert_eq!(units::size(&bytes.to_string()).unwrap(), bytes);
    // What is printed is rounded, which at the very top is past the largest size.
    let printed = units::size(&units::human(bytes)).unwrap_or(u64::MAX);
    assert!(printed.abs_diff(bytes) <= bytes / 19);
}

pub fn duration(text: &str) {
    let Some(duration) = accepted(units::duration(text)) else { return };
    assert!(Instant::now().checked_add(duration * 4).is_some());
    let printed = humantime::format_duration(duration).to_string();
    assert_eq!(units::duration(&printed).unwrap(), duration);
}

pub fn address(text: &str) {
    if let Some(listen) = accepted(Listen::parse(text)) {
        let full = listen.or_port(7);
        assert_eq!(Listen::parse(&full.to_string()).unwrap().or_port(8), full);
        assert_eq!(config::parse_ip(text).ok(), Some(listen.ip).filter(|_| listen.port.is_none()));
    }
    if let Some(dialled) = accepted(units::dial_address(text, 7)) {
        assert_eq!(units::dial_address(&dialled, 8).unwrap(), dialled);
        assert!(dialled.bytes().all(|byte| byte.is_ascii_graphic() && !b",/".contains(&byte)));
        let (host, port) = units::host_and_port(text.trim()).unwrap();
        assert_eq!(units::host_and_port(&dialled).unwrap(), (host, port.or(Some(7))));
    }
    if let Some(transport) = accepted(config::parse_transport(text)) {
        assert!(transport.to_string().eq_ignore_ascii_case(text));
    }
}

/// Words like `E4M c2`: each is a flag's letter and its value.
fn plan(text: &str) -> anyhow::Result<LayoutPlan> {
    let flags = text.split(' ').filter_map(|word| {
        let flag = word.chars().next().filter(|flag| "EcSio".contains(*flag))?;
        Some((flag, &word[1..]))
    });
    flags::plan(&Vec::from_iter(flags), Default::default())
}

pub fn stripe_flags(text: &str) {
    let Some(parsed) = accepted(plan(text)) else { return };
    parsed.validate().unwrap();
    let spelt = parsed.components.iter().map(|part| {
        let end = if part.end == EOF { "eof".into() } else { part.end.to_string() };
        let spread = match &part.spread {
            Spread::Count { count, first } => {
                let first = first.map_or(-1, |first| i64::from(first.0));
                format!("c{} i{first}", count.map_or(-1, i32::from))
            }
            Spread::Targets(targets) => targets.iter().map(|id| format!("o{id} ")).collect(),
        };
        format!("E{end} S{} {spread} ", part.stripe_bytes)
    });
    assert_eq!(plan(&String::from_iter(spelt)).unwrap(), parsed);
}

/// Never 0 or negative, which `kill` would take for a group of processes.
pub fn pid(bytes: &[u8]) {
    let Some(pid) = pid_file::parse(bytes) else { return };
    assert!(pid.as_raw_nonzero().get() > 0);
    assert_eq!(pid_file::parse(format!("{pid}\n").as_bytes()), Some(pid));
}

/// No record leads out of its directory, and one that is accepted can be written again.
pub fn checkpoint_record(body: &[u8]) {
    let sealed =
        [body, format!("{:08x}\n", plait_proto::codec::checksum([body])).as_bytes()].concat();
    let Ok(record) = Record::decode(&sealed) else { return };
    let paths = record.items.iter().map(|(path, _)| path.as_path()).chain([record.name.as_ref()]);
    assert!(paths.flat_map(Path::components).all(|part| matches!(part, Component::Normal(_))));
    assert_eq!(Record::decode(&record.encode()), Ok(record));
}
