//! Mount options and the `HOST:/SUBDIR` form, from `-o`, fstab and the config.

use std::net::{IpAddr, SocketAddr};
use std::path::{Component, Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plait_net::{DEFAULT_MDS_PORT, Transport};

use crate::config::{parse_ip, parse_transport};
use crate::metrics::parse_address;
use crate::units::{self, closest, duration, size};

/// Outlasts a restart of the MDS, and ends before systemd's 90 s and `plait down` lose patience.
const STOP_TIMEOUT: Duration = Duration::from_secs(30);
/// Each FUSE thread reserves a large buffer, and no node has use for more.
const MAX_THREADS: usize = 256;
const CACHE_BYTES: u64 = 2 << 30;
/// A local disk that takes this long is ailing, and a recall can still bear to wait for it.
const CACHE_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(PartialEq)]
pub(crate) struct Options {
    pub(crate) tuning: plait_client::Tuning,
    pub(crate) kernel: plait_fuse::Options,
    pub(crate) cache_dir: Option<PathBuf>,
    pub(crate) cache_size: Option<u64>,
    pub(crate) cache_timeout: Duration,
    pub(crate) transport: Option<Transport>,
    pub(crate) source_addresses: Vec<IpAddr>,
    pub(crate) rdma_memory_bytes: Option<u64>,
    pub(crate) stop_timeout: Duration,
    pub(crate) metrics: Option<SocketAddr>,
    pub(crate) config: Option<PathBuf>,
    pub(crate) key: Option<PathBuf>,
    pub(crate) log: Option<PathBuf>,
    pub(crate) remount: bool,
}

type Switch = fn(&mut Options, bool);
type Setter = fn(&mut Options, &str) -> Result<()>;

/// The option that turns each switch on, and the one that turns it off.
const SWITCHES: &[(&str, &str, Switch)] = &[
    ("ro", "rw", |o, on| o.tuning.read_only = on),
    ("suid", "nosuid", |o, on| o.kernel.suid = on),
    ("dev", "nodev", |o, on| o.kernel.dev = on),
    ("noexec", "exec", |o, on| o.kernel.noexec = on),
    ("sync", "async", |o, on| o.kernel.sync = on),
    ("relatime", "noatime", |o, on| o.tuning.atime = on),
    ("allow_other", "noallow_other", |o, on| o.kernel.allow_other = on),
    ("page_cache", "nopage_cache", |o, on| o.kernel.page_cache = on),
];

const SETTINGS: &[(&str, Setter)] = &[
    ("data_cache", |o, text| size(text).map(|n| o.tuning.data_cache_bytes = n)),
    ("meta_cache", |o, text| size(text).map(|n| o.tuning.meta_cache_bytes = n)),
    ("max_dirty", |o, text| size(text).map(|n| o.tuning.dirty_bytes = n)),
    ("read_ahead", |o, text| size(text).map(|n| o.tuning.read_ahead_bytes = n)),
    ("cache_dir", |o, text| file(text).map(|path| o.cache_dir = Some(path))),
    ("cache_size", |o, text| cache_size(text).map(|n| o.cache_size = Some(n))),
    ("cache_timeout", |o, text| duration(text).map(|time| o.cache_timeout = time)),
    ("flush_after", |o, text| duration(text).map(|time| o.tuning.flush_after = time)),
    ("stop_timeout", |o, text| duration(text).map(|time| o.stop_timeout = time)),
    ("threads", |o, text| threads(text).map(|n| o.kernel.threads = Some(n))),
    ("transport", |o, text| parse_transport(text).map(|choice| o.transport = Some(choice))),
    ("source_address", |o, text| parse_ip(text).map(|ip| o.add_source_address(ip))),
    ("rdma_memory", |o, text| size(text).map(|n| o.rdma_memory_bytes = Some(n))),
    ("metrics", |o, text| parse_address(text).map(|address| o.metrics = Some(address))),
    ("subdir", |o, text| subdir(text).map(|path| o.kernel.subdir = path)),
    ("config", |o, text| file(text).map(|path| o.config = Some(path))),
    ("key", |o, text| file(text).map(|path| o.key = Some(path))),
    ("log", |o, text| file(text).map(|path| o.log = Some(path))),
];

/// Meant for mount(8) or systemd, or asking for what Plait always does.
const IGNORED: &str = "defaults auto noauto nofail _netdev user users nouser owner group comment \
                       nodiratime diratime lazytime nolazytime flock acl user_xattr \
                       default_permissions";

fn threads(text: &str) -> Result<usize> {
    let count = text.parse().ok().filter(|count| (1..=MAX_THREADS).contains(count));
    count.with_context(|| format!("use a number from 1 to {MAX_THREADS}"))
}

fn cache_size(text: &str) -> Result<u64> {
    let (bytes, least) = (size(text)?, plait_cache::MIN_SIZE_BYTES);
    ensure!(bytes >= least, "use at least {}", units::human(least));
    Ok(bytes)
}

fn file(text: &str) -> Result<PathBuf> {
    Ok(std::path::absolute(text)?)
}

/// A path below the filesystem's root, made relative.
fn subdir(text: &str) -> Result<PathBuf> {
    let parts = || Path::new(text).components();
    ensure!(
        parts().all(|part| part != Component::ParentDir),
        "write the subdirectory without `..`"
    );
    Ok(parts().filter(|part| matches!(part, Component::Normal(_))).collect())
}

impl Options {
    /// Reads comma-separated lists; a later option wins. `sloppy` lets unknown ones pass.
    pub(crate) fn parse(lists: &[impl AsRef<str>], sloppy: bool) -> Result<Self> {
        let mut options = Self {
            tuning: Default::default(),
            kernel: Default::default(),
            cache_dir: None,
            cache_size: None,
            cache_timeout: CACHE_TIMEOUT,
            transport: None,
            source_addresses: Vec::new(),
            rdma_memory_bytes: None,
            stop_timeout: STOP_TIMEOUT,
            metrics: None,
            config: None,
            key: None,
            log: None,
            remount: false,
        };
        options.kernel.allow_other = rustix::process::geteuid().is_root();
        let all = lists.iter().flat_map(|list| list.as_ref().split(',')).map(str::trim);
        for option in all.filter(|option| !option.is_empty()) {
            if !options.apply(option).with_context(|| format!("mount option `{option}`"))? {
                ensure!(sloppy, unknown(option));
            }
        }
        Ok(options)
    }

    pub(crate) fn cache(&self) -> Option<plait_cache::Config> {
        let (dir, size_bytes) = (self.cache_dir.clone()?, self.cache_size.unwrap_or(CACHE_BYTES));
        Some(plait_cache::Config { dir, size_bytes, timeout: self.cache_timeout })
    }

    /// Whether the option `name` changes how Plait behaves.
    pub(super) fn has_effect(name: &str) -> bool {
        names().any(|known| known == name)
    }

    fn add_source_address(&mut self, ip: IpAddr) {
        if !self.source_addresses.contains(&ip) {
            self.source_addresses.push(ip);
        }
    }

    /// Returns whether the option is known.
    fn apply(&mut self, option: &str) -> Result<bool> {
        let (name, value) = option.split_once('=').map_or((option, None), |(n, v)| (n, Some(v)));
        let name = match name {
            "atime" => "relatime",
            // mount(8) takes `suid` and `dev` for defaults, and does not pass them on.
            "allow_suid" => "suid",
            "allow_dev" => "dev",
            name => name,
        };
        if let Some((on, _, set)) = SWITCHES.iter().find(|(on, off, _)| [*on, *off].contains(&name))
        {
            ensure!(value.is_none(), "it takes no value; write `{name}` alone");
            set(self, name == *on);
        } else if let Some((name, set)) = SETTINGS.iter().find(|(known, _)| *known == name) {
            let Some(value) = value.filter(|value| !value.is_empty()) else {
                bail!("it needs a value; write `{name}=VALUE`");
            };
            set(self, value)?;
        } else if name == "remount" {
            self.remount = true;
        } else {
            let generic = IGNORED.split_whitespace().any(|ignored| ignored == name);
            return Ok(generic || name.starts_with("x-") || name.starts_with("X-"));
        }
        Ok(true)
    }
}

fn names() -> impl Iterator<Item = &'static str> {
    let switches = SWITCHES.iter().flat_map(|(on, off, _)| [*on, *off]);
    switches.chain(SETTINGS.iter().map(|(name, _)| *name))
}

fn unknown(option: &str) -> String {
    let name = option.split('=').next().unwrap_or(option);
    match closest(name, names()) {
        Some(meant) => format!("unknown mount option `{name}`; did you mean `{meant}`?"),
        None => {
            format!(
                "unknown mount option `{name}`; there are {}",
                Vec::from_iter(names()).join(", ")
            )
        }
    }
}

/// `HOST[:PORT][,HOST[:PORT]...]:/[SUBDIR]`. Without a host, the config names the MDS.
pub(crate) struct Source {
    pub(crate) mds: Vec<String>,
    pub(crate) subdir: PathBuf,
}

impl Source {
    pub(crate) fn parse(text: &str) -> Result<Self> {
        let Some((hosts, path)) = text.split_once(":/") else {
            bail!("{text:?} is not a source; write HOST:/ or HOST:PORT:/SUBDIR");
        };
        let hosts = hosts.split_terminator(',');
        let mds = hosts.map(|host| units::dial_address(host, DEFAULT_MDS_PORT));
        Ok(Self { mds: mds.collect::<Result<_>>()?, subdir: subdir(path)? })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn later_options_win_and_generic_ones_pass() {
        let lists = ["ro,data_cache=1G,suid", "defaults,_netdev,x-systemd.a=b,rw,data_cache=4m"];
        let options = Options::parse(&lists, false).unwrap();
        assert!(!options.tuning.read_only && options.kernel.suid && !options.kernel.dev);
        assert_eq!(options.tuning.data_cache_bytes, 4 << 20);
    }

    #[test]
    fn mistakes() {
        for text in ["nonsense", "ro=1", "data_cache", "data_cache=big", "threads=0", "subdir=../x"]
        {
            assert!(Options::parse(&[text], false).is_err(), "{text}");
        }
        assert!(Options::parse(&["nonsense"], true).is_ok());
        assert!(Options::parse(&["data_cache=big"], true).is_err());
    }

    #[test]
    fn sources() {
        let source = Source::parse("a,[::1]:9://x/./y:/z/").unwrap();
        assert_eq!(source.mds, ["a:7940", "[::1]:9"]);
        assert_eq!(source.subdir, Path::new("x/y:/z"));
        assert!(Source::parse(":/").unwrap().mds.is_empty());
        assert!(Source::parse("host").is_err());
    }

    #[test]
    fn the_manual_has_every_option() {
        let manual = include_str!("../../../../docs/commands.md");
        for name in names().chain(IGNORED.split_whitespace()) {
            assert!(manual.contains(&format!("`{name}")), "{name} is not in the manual");
        }
    }
}
