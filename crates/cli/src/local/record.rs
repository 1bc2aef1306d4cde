//! DIR/plait.toml: written once, and later edited in place, so that the user's changes stay.

use std::fs::{self, File};
use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpListener};
use std::path::Path;

use anyhow::{Context, Result, anyhow, bail, ensure};
use plait_proto::FsId;
use toml_edit::{DocumentMut, Value};

use crate::config;
use crate::output::shown;

/// Below the ports that Linux gives to outgoing connections, one of which could otherwise take
/// a server's port while the cluster is down.
const PORTS: std::ops::Range<u16> = 10_000..32_000;
/// If this many ports in a row are taken, more tries will not help.
const PORT_TRIES: usize = 1000;

pub(super) fn create(path: &Path, fs: FsId, mds: SocketAddr) -> Result<()> {
    let any_port = SocketAddr::new(mds.ip(), 0);
    let text = format!(
        r#"# Made by `plait up`, which keeps your edits. Each takes effect when its daemon next starts.
# For other commands, name this file with --config or $PLAIT_CONFIG.
filesystem = "{fs}"
admin_key = "admin.key"
client_key = "client.key"
log_dir = "log"

# What `plait up` has made. It never formats these object servers again.
[up]
oss_ports = []
mounts = 0

[network]
transport = "auto"

# For object servers that you start by hand.
[oss]
listen = ["{any_port}"]

[mds]
addresses = ["{mds}"]
listen = ["{mds}"]
dir = "mds"
"#
    );
    replace(path, &text)
}

/// Sets keys, each given with its section.
pub(super) fn set(path: &Path, changes: &[(&str, &str, Value)]) -> Result<()> {
    let before = config::read_text(path)?;
    let after = edited(&before, changes).with_context(|| shown(path))?;
    if after == before { Ok(()) } else { replace(path, &after) }
}

pub(crate) fn edited(text: &str, changes: &[(&str, &str, Value)]) -> Result<String> {
    let mut document: DocumentMut = text.parse()?;
    for (section, key, value) in changes {
        let table = document.entry(section).or_insert_with(toml_edit::table);
        ensure!(table.is_table_like(), "write `{section}` as a section, [{section}]");
        let slot = &mut table[key];
        let mut value = value.clone();
        if let Some(old) = slot.as_value() {
            *value.decor_mut() = old.decor().clone();
        }
        *slot = value.into();
    }
    Ok(document.to_string())
}

fn replace(path: &Path, text: &str) -> Result<()> {
    let write = || {
        let new = path.with_extension("toml.new");
        let mut file = File::create(&new)?;
        if let Ok(old) = fs::metadata(path) {
            file.set_permissions(old.permissions())?;
        }
        file.write_all(text.as_bytes())?;
        file.sync_all()?;
        fs::rename(new, path)?;
        File::open(path.with_file_name("."))?.sync_all()
    };
    write().with_context(|| format!("cannot write {}", shown(path)))
}

/// A port that is free on `ip`, and not among `taken`.
pub(super) fn free_port(ip: IpAddr, taken: &[u16]) -> Result<u16> {
    for port in (0..PORT_TRIES).map(|_| fastrand::u16(PORTS)).filter(|port| !taken.contains(port)) {
        match TcpListener::bind((ip, port)) {
            Ok(_) => return Ok(port),
            Err(error) if error.kind() == std::io::ErrorKind::AddrInUse => {}
            Err(error) => {
                let cure = "give --listen one of this machine's addresses";
                return Err(anyhow!("cannot listen on {ip}: {error}; {cure}"));
            }
        }
    }
    bail!("found no free port on {ip}; stop some servers")
}
