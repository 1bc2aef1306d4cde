//! The commands of `plait`: arguments, config and output.
//!
//! Internal to Plait; the crate has no stable API.

mod admin;
mod args;
mod backup;
mod bench;
mod cache;
mod checkpoint;
mod config;
mod control;
mod copy;
mod crawl;
mod daemon;
mod doctor;
mod format;
mod fsck;
#[doc(hidden)]
pub mod fuzzing;
mod halt;
mod jobs;
mod keys;
mod local;
mod manuals;
mod metrics;
mod mount;
mod output;
mod people;
mod quota;
mod report;
mod serve;
mod storage;
mod stripe;
mod sync;
mod tree;
mod units;

use std::ffi::OsString;
use std::process::ExitCode;

use anyhow::{Result, bail};
use clap::{CommandFactory, FromArgMatches};

use crate::args::{Cli, Command};
use crate::config::Config;

const FAILURE: u8 = 1;
const USAGE: u8 = 2;
/// What mount(8) calls "mount failure".
const MOUNT_FAILURE: u8 = 32;
/// What a shell reports for a process that SIGPIPE ended.
const READER_LEFT: u8 = 141;

pub fn main() -> ExitCode {
    daemon::prepare_process();
    let argv: Vec<OsString> = std::env::args_os().collect();
    let (result, failure) = match mount::helper::Caller::of(&argv) {
        Some(caller) => (mount::helper::run(caller, argv), MOUNT_FAILURE),
        None => (run(argv), FAILURE),
    };
    let Err(error) = result else { return ExitCode::SUCCESS };
    if let Some(usage) = error.downcast_ref::<clap::Error>() {
        output::usage(usage);
        return ExitCode::from(match (usage.use_stderr(), failure) {
            (false, _) => 0,
            (true, MOUNT_FAILURE) => FAILURE,
            (true, _) => USAGE,
        });
    }
    if let Some(output::Outcome(code)) = error.downcast_ref() {
        return ExitCode::from(*code);
    }
    if error.is::<output::ReaderLeft>() {
        return ExitCode::from(READER_LEFT);
    }
    if !error.is::<output::Reported>() {
        output::complain(&error);
        daemon::announce_failure(&error);
    }
    ExitCode::from(failure)
}

fn run(argv: Vec<OsString>) -> Result<()> {
    let matches = Cli::command().try_get_matches_from(argv)?;
    let Cli { config: named, command } = Cli::from_arg_matches(&matches)?;
    let serves = matches!(command, Command::Mds(_) | Command::Oss(_) | Command::Mount(_));
    daemon::start_logging(serves)?;
    let config = || Config::find(named.as_deref());
    let flags = matches.subcommand().map_or(&matches, |(_, flags)| flags);
    match command {
        Command::Up(_) | Command::Down(_) if named.is_some() => {
            bail!("`up` and `down` use DIR/plait.toml; leave out --config")
        }
        Command::Up(args) => local::up::run(&args),
        Command::Down(args) => local::down::run(&args),
        Command::Keygen(args) => keys::generate(&args, &config()?),
        Command::Format(what) => format::run(&what, &config()?),
        Command::Mds(args) => serve::mds(&args, &config()?),
        Command::Oss(args) => serve::oss(&args, &config()?),
        Command::Mount(args) => mount::run(&args, named.as_deref()),
        Command::Status(args) => report::status::run(&args, config),
        Command::Bench(args) => bench::run(&args, config),
        Command::Doctor(args) => doctor::run(&args, config()),
        Command::Manuals(args) => manuals::run(&args),
        Command::Fsck(args) => fsck::run(&args, &config()?),
        Command::Backup(args) => backup::backup(&args, &config()?),
        Command::Restore(args) => backup::restore(&args, &config()?),
        Command::Df(args) => report::df::run(&args),
        Command::Stats(args) => report::stats::run(&args),
        Command::Getstripe(args) => stripe::get::run(&args),
        Command::Setstripe(args) => stripe::set::run(&args, flags),
        Command::Migrate(args) => storage::migrate::run(&args, flags),
        Command::Pool(action) => storage::pool::run(&action, config()),
        Command::Target(action) => storage::target::run(&action, config()),
        Command::Cp(args) => copy::run(&args),
        Command::Cache(command) => cache::run(&command),
        Command::Checkpoint(command) => checkpoint::run(&command),
        Command::Sync(args) => sync::run(&args),
        Command::Find(args) => tree::find::run(&args),
        Command::Du(args) => tree::du::run(&args),
        Command::Purge(args) => tree::purge::run(&args, config),
        Command::Quota(args) => quota::show::run(&args),
        Command::Setquota(args) => quota::set::run(&args, config()),
        Command::Project(args) => quota::project::run(&args, config),
        Command::Top(args) => jobs::top::run(&args, config),
        Command::Jobs(args) => jobs::list::run(&args, config),
        Command::Limit(args) => jobs::limit::run(&args, config()),
    }
}
