//! `plait fsck`.

mod findings;

use std::io::IsTerminal;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use plait_mds::Admin;
use plait_net::Network;
use plait_proto::FsError;
use plait_proto::admin::{Fsck, FsckNews, Progress, Stage, Totals, Verdict};
use serde_json::json;

use self::findings::Report;
use crate::config::Config;
use crate::output::{self, Outcome};
use crate::{daemon, keys, units};

const BY_HAND: &str = "do what each line says, and check again";
const REPAIRED: u8 = 3;
const DAMAGED: u8 = 4;
const INCOMPLETE: u8 = 5;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Repair what is found, without destroying any data [default: only report]
    #[arg(long)]
    repair: bool,
    /// Check nothing, and admit mounts to a restored filesystem that has not been repaired
    #[arg(long, conflicts_with_all = ["repair", "json"])]
    admit_mounts: bool,
    /// How long to wait for a target that is down, and for closed files to settle
    #[arg(long, value_name = "DURATION", value_parser = units::duration, default_value = "10s")]
    patience: Duration,
    /// Print JSON
    #[arg(long)]
    json: bool,
    /// Show no progress
    #[arg(short, long)]
    quiet: bool,
}

/// Dials the MDS with the admin key.
pub(crate) async fn connect(config: &Config) -> Result<Admin> {
    let addresses = config.mds_addresses("use the config that the MDS has")?;
    let key = keys::load_admin(&config.admin_key())?;
    let net = Network::new(config.net(None, &[]))?;
    Admin::connect(&net, &addresses, config.filesystem, &key).await.context("cannot reach the MDS")
}

pub(crate) fn run(args: &Args, config: &Config) -> Result<()> {
    if args.admit_mounts {
        daemon::block_on(async { Ok(connect(config).await?.admit_mounts().await?) })?;
        return output::print("mounts are admitted; nothing was checked\n");
    }
    let mut meter = Meter::new();
    let mut separator = "{\n\"findings\": [\n";
    let hear = |news| match news {
        FsckNews::Progress(_) if args.quiet => Ok(()),
        FsckNews::Progress(progress) => {
            meter.show(progress);
            Ok(())
        }
        FsckNews::Findings(found) => found.into_iter().map(Report::from).try_for_each(|report| {
            output::print(&match args.json {
                true => {
                    std::mem::replace(&mut separator, ",\n").to_owned() + &output::to_json(&report)?
                }
                false => report.text(),
            })
        }),
    };
    let totals = daemon::block_on(async {
        let check = Fsck { repair: args.repair, patience: args.patience };
        connect(config).await?.fsck(check, hear).await.context("the check did not finish")
    })?;
    if args.json {
        let summary = output::to_json(&json!({
            "result": totals.verdict(),
            "inodes": totals.inodes,
            "names": totals.names,
            "objects": totals.objects,
            "files_in_use": totals.files_in_use,
            "repaired": totals.repaired,
            "unchecked_targets": totals.unchecked,
            "restored": totals.restored,
        }))?;
        let opening = if totals.findings == 0 { separator } else { "\n" };
        output::print(&format!("{opening}],{}\n", summary.trim_start_matches('{')))?;
    } else {
        output::print(&summary(&totals, args.repair))?;
    }
    Err(Outcome(match totals.verdict() {
        Verdict::Clean => return Ok(()),
        Verdict::Repaired => REPAIRED,
        Verdict::Damaged => DAMAGED,
        Verdict::Incomplete => INCOMPLETE,
    })
    .into())
}

fn summary(totals: &Totals, repair: bool) -> String {
    let Totals {
        inodes,
        names,
        objects,
        files_in_use,
        findings,
        repaired,
        unchecked,
        restored,
        unmendable,
    } = totals;
    let mut text = format!("checked inodes: {inodes}, names: {names}, objects: {objects}\n");
    if *files_in_use > 0 {
        text += &format!("files being written, which were not checked in full: {files_in_use}\n");
    }
    for target in unchecked {
        text += &format!("target {target} is down or failing, and was not checked\n");
    }
    if *restored {
        text += &format!("{}\n", FsError::Restored);
    }
    let counts = format!("{findings} found, {repaired} repaired");
    text + &match totals.verdict() {
        Verdict::Clean => "clean\n".to_owned(),
        Verdict::Repaired => format!("repaired: {counts}\n"),
        Verdict::Damaged if repair => format!("damaged: {counts}\n"),
        Verdict::Damaged if *unmendable == 0 => {
            format!("damaged: {findings} found; run `plait fsck --repair`\n")
        }
        Verdict::Damaged if unmendable == findings => {
            format!("damaged: {findings} found, which no repair can mend; {BY_HAND}\n")
        }
        Verdict::Damaged => format!(
            "damaged: {findings} found; run `plait fsck --repair` for {} of them; for the others, {BY_HAND}\n",
            findings - unmendable
        ),
        Verdict::Incomplete => format!("incomplete: {counts}; check again with every target up\n"),
    }
}

/// A line for each stage, and another now and then while it lasts.
struct Meter {
    last: Option<(Stage, Instant)>,
    period: Duration,
}

impl Meter {
    fn new() -> Self {
        let watched = std::io::stderr().is_terminal();
        Self { last: None, period: Duration::from_secs(if watched { 2 } else { 30 }) }
    }

    fn show(&mut self, Progress { stage, done, total }: Progress) {
        if self.last.is_some_and(|(last, when)| last == stage && when.elapsed() < self.period) {
            return;
        }
        self.last = Some((stage, Instant::now()));
        let doing = match stage {
            Stage::Waiting => {
                return output::note("waiting for servers, recent writes or another check");
            }
            Stage::Inodes => "reading inodes",
            Stage::Names => "reading names",
            Stage::SmallFiles => "reading small files",
            Stage::Files => "looking for the objects of inodes",
            Stage::Objects => "listing objects",
            Stage::Findings => "going through findings",
        };
        output::note(match total {
            0 => format!("{doing}: {done}"),
            _ => format!("{doing}: {done} of {total}"),
        });
    }
}
