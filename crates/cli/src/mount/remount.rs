//! `mount -o remount`: each option applies, or the remount fails and changes nothing.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use plait_client::Client;
use plait_proto::control::{Request, Response};
use rustix::event::{PollFd, PollFlags, poll};
use rustix::mount::{MountFlags, mount_remount};

use super::mount_point;
use super::options::Options;
use super::table::{self, Entry, MOUNTINFO, Table};
use crate::control::{self, WRONG_ANSWER};
use crate::output::shown;

/// A mount answers only while its MDS is there, and a remount must not hang a shutdown.
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
/// The options that the kernel keeps, and can change.
const FLAGS: [&str; 10] =
    ["ro", "rw", "nosuid", "nodev", "exec", "noexec", "sync", "async", "relatime", "noatime"];
/// mount(8) hands back what the kernel lists, and FUSE's helper adds `suid,dev` unasked.
const UNASKED: [&str; 6] = ["user_id", "group_id", "max_read", "seclabel", "suid", "dev"];

fn name(option: &str) -> &str {
    option.split('=').next().unwrap_or(option).trim()
}

fn ask(point: &Path, request: Request) -> Result<Response> {
    let point = point.to_owned();
    let ask = move || Ok(control::ask_mount(&point, &Table::read()?, &request)?.1);
    control::within(ANSWER_WITHIN, ask)?.context("the mount does not answer")
}

/// Refuses what only a new mount can give. mount(8) adds the options in fstab, so those that the
/// mount has already must pass.
fn check_with_daemon(entry: &Entry, asked: &[&str], wanted: &Options) -> Result<()> {
    let is_fixed = |option: &&str| {
        Options::has_effect(name(option))
            && !FLAGS.contains(&name(option))
            && !entry.has_option(option)
    };
    let fixed = Vec::from_iter(asked.iter().copied().filter(is_fixed));
    let unprotects = entry.read_only && !wanted.tuning.read_only;
    if fixed.is_empty() && !unprotects {
        return Ok(());
    }
    let answer = ask(&entry.point, Request::MountOptions).context("cannot learn its options")?;
    let Response::MountOptions(written) = answer else { bail!(WRONG_ANSWER) };
    let present = Options::parse(&written, true)?;
    ensure!(
        !unprotects || !present.tuning.read_only,
        "it was mounted read-only; to write, unmount it and mount it again"
    );
    for option in &fixed {
        let alike = fixed.iter().copied().filter(|other| name(other) == name(option));
        let all = Vec::from_iter(written.iter().map(String::as_str).chain(alike));
        ensure!(
            Options::parse(&all, true)? == present,
            "a remount cannot change `{}`; unmount it, and mount it again with that option",
            name(option)
        );
    }
    Ok(())
}

fn apply(entry: &Entry, lists: &[String], sloppy: bool, fake: bool) -> Result<()> {
    let asked = lists.iter().flat_map(|list| list.split(','));
    let asked = Vec::from_iter(asked.filter(|option| !UNASKED.contains(&name(option))));
    let kept = ["nosuid", "nodev", "noatime"].into_iter().filter(|flag| entry.has_option(flag));
    let all = Vec::from_iter(["suid", "dev"].into_iter().chain(kept).chain(asked.iter().copied()));
    let wanted = Options::parse(&all, sloppy)?;
    check_with_daemon(entry, &asked, &wanted)?;
    if fake {
        return Ok(());
    }
    let mut flags = if wanted.tuning.atime { MountFlags::RELATIME } else { MountFlags::NOATIME };
    flags.set(MountFlags::RDONLY, wanted.tuning.read_only);
    flags.set(MountFlags::NOSUID, !wanted.kernel.suid);
    flags.set(MountFlags::NODEV, !wanted.kernel.dev);
    flags.set(MountFlags::NOEXEC, wanted.kernel.noexec);
    flags.set(MountFlags::SYNCHRONOUS, wanted.kernel.sync);
    let before = Table::read()?.wants_atime(entry);
    mount_remount(&entry.point, flags, "").map_err(|error| {
        anyhow!("{error}; a remount needs root, and `ro` that no file is open for writing")
    })?;
    if let Some(is_on) = Table::read()?.wants_atime(entry).filter(|now| Some(*now) != before) {
        // The daemon follows by itself, but perhaps only after the caller's next read.
        drop(ask(&entry.point, Request::SetAtime(is_on)));
    }
    Ok(())
}

pub(super) fn run(point: &Path, lists: &[String], sloppy: bool, fake: bool) -> Result<()> {
    let entry = table::plait_at(&mount_point(point)?)?
        .with_context(|| format!("Plait is not mounted on {}; mount it first", shown(point)))?;
    apply(&entry, lists, sloppy, fake).with_context(|| format!("cannot remount {}", shown(point)))
}

/// FUSE leaves atime to the daemon, and tells it of no remount. So it watches the list of mounts.
pub(super) fn follow_atime(entry: &Entry, client: &Client) -> Result<()> {
    let changes = std::fs::File::open(MOUNTINFO)?;
    loop {
        if let Some(is_on) = Table::read()?.wants_atime(entry) {
            client.set_atime(is_on);
        }
        rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&changes, PollFlags::PRI)], None))?;
    }
}
