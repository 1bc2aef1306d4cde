//! Making and loading keys.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use plait_net::{Key, Role};

use crate::config::Config;
use crate::output::{self, shown};

pub(crate) const ADMIN: &str = "admin.key";
pub(crate) const CLIENT: &str = "client.key";

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Where to write admin.key and client.key [default: the paths in the config]
    dir: Option<PathBuf>,
}

pub(crate) fn generate(args: &Args, config: &Config) -> Result<()> {
    let (admin, client) = match &args.dir {
        Some(dir) => (dir.join(ADMIN), dir.join(CLIENT)),
        None => (config.admin_key(), config.client_key()),
    };
    ensure!(
        !exists(&client),
        "{} exists, and keys are never overwritten; to replace a filesystem's keys, stop it \
         and move both files away",
        shown(&client)
    );
    let fate = if exists(&admin) { "kept " } else { "wrote" };
    complete_pair(&admin, &client)?;
    output::print(&format!(
        "{fate} {}: for the servers and administrators\nwrote {}: for the nodes that mount\n",
        shown(&admin),
        shown(&client)
    ))
}

fn exists(path: &Path) -> bool {
    path.symlink_metadata().is_ok()
}

/// Writes whichever of the two keys is missing. The client key follows from the admin key.
pub(crate) fn complete_pair(admin: &Path, client: &Path) -> Result<()> {
    let save = |key: &Key, path: &Path| {
        let dir = path.parent().unwrap_or(path);
        std::fs::create_dir_all(dir).with_context(|| format!("cannot create {}", shown(dir)))?;
        anyhow::Ok(key.save(path)?)
    };
    ensure!(admin != client, "admin_key and client_key name one file; give each its own");
    if exists(client) {
        return load_admin(admin).map(drop);
    }
    if exists(admin) {
        return save(&load_admin(admin)?.client(), client);
    }
    let key = Key::generate().context("cannot get random bytes for a key")?;
    save(&key, admin)?;
    save(&key.client(), client).inspect_err(|_| drop(std::fs::remove_file(admin)))
}

pub(crate) fn load_admin(path: &Path) -> Result<Key> {
    let key = Key::load(path)?;
    ensure!(
        key.role() == Role::Admin,
        "{} is a client key, and this needs the admin key; check admin_key in the config",
        shown(path)
    );
    Ok(key)
}

/// A key with a client's rights only, even if the file holds the admin key.
pub(crate) fn load_client(path: &Path) -> Result<Key> {
    Ok(Key::load(path)?.client())
}
