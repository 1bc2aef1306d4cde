//! `plait backup` and `plait restore`.

use std::fs::{self, File};
use std::io::{self, BufReader, IsTerminal, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use plait_mds::backup::{Decoder, FormatError, Head, Item};
use serde_json::json;
use tokio::signal::unix::{SignalKind, signal};

use crate::config::Config;
use crate::output::{self, shown};
use crate::{daemon, format, fsck};

const STANDARD_STREAM: &str = "-";
/// The last second that can be written as a date.
const END_OF_9999: i64 = 253_402_300_799;

#[derive(clap::Args)]
pub(crate) struct BackupArgs {
    /// Where to write it, in place of any earlier backup; - for standard output
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

#[derive(clap::Args)]
pub(crate) struct RestoreArgs {
    /// The backup; - for standard input
    file: PathBuf,
    /// An empty or missing directory [default: `dir` under [mds] in the config]
    dir: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

async fn fetch(config: &Config, mut out: impl Write) -> Result<()> {
    let write =
        |bytes: &[u8]| out.write_all(bytes).and_then(|()| out.flush()).context("cannot write it");
    fsck::connect(config).await?.backup(write).await.context("no backup was made")
}

pub(crate) fn backup(args: &BackupArgs, config: &Config) -> Result<()> {
    if args.file == Path::new(STANDARD_STREAM) {
        ensure!(!args.json, "the backup and the JSON cannot share standard output; name a file");
        ensure!(!io::stdout().is_terminal(), "a backup is not text; redirect it, or name a file");
        return daemon::block_on(fetch(config, io::stdout()));
    }
    let (head, inodes) = write_file(&args.file, config).with_context(|| shown(&args.file))?;
    report(head, inodes, args.json, format!("wrote {}", shown(&args.file)))
}

/// The file appears whole and on disk, or stays as it was.
fn write_file(path: &Path, config: &Config) -> Result<(Head, u64)> {
    if let Ok(old) = fs::symlink_metadata(path) {
        let is_backup = || {
            let read = File::open(path).map_err(FormatError::Io).and_then(Decoder::new);
            !matches!(read, Err(FormatError::NotBackup | FormatError::Io(_)))
        };
        ensure!(
            old.is_file() && (old.len() == 0 || is_backup()),
            "it exists, and is not a backup; choose another name"
        );
    }
    let path = std::path::absolute(path)?;
    let dir = path.parent().context("it is not a file's name")?;
    let partial = tempfile::Builder::new().prefix(".plait-backup.").tempfile_in(dir)?;
    daemon::block_on(async {
        let (mut terminate, mut interrupt) =
            (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
        tokio::select! {
            fetched = fetch(config, partial.as_file()) => fetched,
            _ = terminate.recv() => bail!("stopped, so no backup was made"),
            _ = interrupt.recv() => bail!("interrupted, so no backup was made"),
        }
    })?;
    partial.as_file().sync_all()?;
    let mut items = Decoder::new(BufReader::new(partial.reopen()?))?;
    let (mut inodes, mut lost) = (0, 0);
    for item in &mut items {
        match item? {
            Item::Inode { .. } => inodes += 1,
            Item::Lost { .. } => lost += 1,
            _ => {}
        }
    }
    partial.persist(&path).map_err(|failed| failed.error)?;
    File::open(dir)?.sync_all()?;
    if lost > 0 {
        output::note(format!(
            "damaged records, which the backup has as lost: {lost}; keep the earlier backups, and \
             run `plait fsck`"
        ));
    }
    Ok((items.head(), inodes))
}

pub(crate) fn restore(args: &RestoreArgs, config: &Config) -> Result<()> {
    let dir = format::mds_dir(args.dir.as_deref(), config)?;
    format::check_blank(std::slice::from_ref(&dir))
        .context("restore only into an empty directory")?;
    let restore = || {
        let input: Box<dyn Read> = match args.file == Path::new(STANDARD_STREAM) {
            true => Box::new(io::stdin()),
            false => Box::new(File::open(&args.file)?),
        };
        let backup = Decoder::new(BufReader::new(input))?;
        let head = backup.head();
        if let Some(wanted) = config.filesystem.filter(|wanted| *wanted != head.fs) {
            bail!("it is a backup of filesystem {}, and the config names {wanted}", head.fs);
        }
        Ok((head, plait_mds::backup::restore(backup, &dir)?))
    };
    let (head, inodes) =
        restore().with_context(|| format!("cannot restore {}", shown(&args.file)))?;
    report(head, inodes, args.json, format!("restored {}", shown(&dir)))?;
    output::note("start the servers, and run `plait fsck --repair`; mounts are refused until then");
    Ok(())
}

fn report(head: Head, inodes: u64, json: bool, done: String) -> Result<()> {
    let since = Duration::from_secs(head.taken.seconds.clamp(0, END_OF_9999).unsigned_abs());
    let taken = humantime::format_rfc3339_seconds(SystemTime::UNIX_EPOCH + since).to_string();
    let fs = head.fs.to_string();
    match json {
        true => output::print_json(&json!({ "filesystem": fs, "taken": taken, "inodes": inodes })),
        false => {
            output::print(&format!("{done}: filesystem {fs} as of {taken}, inodes: {inodes}\n"))
        }
    }
}
