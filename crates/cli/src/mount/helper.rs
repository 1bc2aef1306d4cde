//! What mount(8) runs for `mount -t plait` and for fstab.

use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, ensure};
use clap::Parser;

use super::options::Options;
use super::{Args, Plan, remount};
use crate::output::{self, shown};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Caller {
    /// mount(8) ran the binary as `mount.plait`.
    Mount,
    /// The kernel lists our mounts as `fuse.plait`, so for a remount mount(8) runs FUSE's helper,
    /// which runs `plait SOURCE MOUNT_POINT -o OPTIONS`.
    FuseHelper,
}

impl Caller {
    pub(crate) fn of(argv: &[OsString]) -> Option<Self> {
        let name = Path::new(argv.first()?).file_name()?;
        if name == "mount.plait" || name == "mount.fuse.plait" {
            return Some(Self::Mount);
        }
        let first = argv.get(1)?.to_str()?;
        (first.contains(":/") && !first.starts_with('-')).then_some(Self::FuseHelper)
    }
}

/// Mount a Plait filesystem, for mount(8)
#[derive(Parser)]
#[command(
    name = "mount.plait",
    version,
    after_help = "Example:
  mount -t plait mds1:/ /scratch -o _netdev,key=/etc/plait/client.key"
)]
pub(crate) struct HelperArgs {
    /// HOST[:PORT]:/[SUBDIR]
    source: OsString,
    /// An existing directory
    mount_point: OsString,
    /// Mount options, separated by commas
    #[arg(short)]
    options: Vec<String>,
    /// Ignore unknown mount options
    #[arg(short)]
    sloppy: bool,
    /// Check the arguments, the config and the key, but do not mount
    #[arg(short)]
    fake: bool,
    /// Accepted and ignored: the kernel keeps the list of mounts
    #[arg(short)]
    no_mtab: bool,
    /// Say what was mounted
    #[arg(short, action = clap::ArgAction::Count)]
    verbose: u8,
    /// Accepted and ignored
    #[arg(short, value_name = "TYPE")]
    type_name: Option<String>,
}

pub(crate) fn run(caller: Caller, argv: Vec<OsString>) -> Result<()> {
    let HelperArgs { source, mount_point: point, options, sloppy, fake, verbose, .. } =
        HelperArgs::try_parse_from(argv)?;
    if Options::parse(&options, true)?.remount {
        return remount::run(point.as_ref(), &options, sloppy, fake);
    }
    // That helper adds `suid,dev` on its own, so we could not tell whether they were asked for.
    ensure!(caller == Caller::Mount, "run `plait mount`, or `mount -t plait` with that type");

    let mut again: Vec<OsString> = vec!["mount".into()];
    again.extend(sloppy.then(|| "--sloppy".into()));
    again.extend(options.iter().map(|list| format!("--options={list}").into()));
    again.extend(["--".into(), source.clone(), point.clone()]);
    let places = vec![source.clone(), point.clone()];
    let args = Args { places, options, sloppy, foreground: false, files: Default::default() };
    let plan = Plan::new(&args, None)?;
    if !fake {
        plan.detach(again)?;
        if verbose > 0 {
            output::print(&format!("mounted {} on {}\n", shown(source), shown(point)))?;
        }
    }
    Ok(())
}
