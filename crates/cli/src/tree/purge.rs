//! `plait purge`.

use std::collections::{BTreeMap, HashSet};
use std::ffi::OsStr;
use std::fs::File;
use std::io::Write;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, bail, ensure};
use plait_proto::control::{Request, Response};
use plait_proto::quota::Class;
use plait_proto::search::{Detail, Search, Test, Time};
use plait_proto::walk::{Facts, Fate, Find, Finding, MAX_PURGED, OldFile, Purge, shared_bytes};
use plait_proto::{Ino, Kind, Timestamp};
use serde::Serialize;

use super::exclusions::{self, Exclusions};
use super::expression::Expression;
use super::{Tree, search};
use crate::admin::Admin;
use crate::config::Config;
use crate::control::{self, Located, WRONG_ANSWER};
use crate::halt::Halt;
use crate::mount::table::Table;
use crate::output::{self, row, shown, table};
use crate::{daemon, people, units};

/// Of the paths in one call, without what each shares with the one before.
const BATCH_BYTES: usize = 512 << 10;
/// A file whose last use is this far ahead of the purge's start has been dated by a wrong clock.
/// Few purges run for so long that files in use get there.
const MISDATED_BY: Duration = Duration::from_secs(24 * 3600);

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The directory to purge
    path: PathBuf,
    /// How long ago a file must last have been read, written or changed, like 30d
    #[arg(long, value_name = "DURATION", value_parser = units::age)]
    older_than: Duration,
    /// Remove the files; needs the admin key [default: only report]
    #[arg(long)]
    delete: bool,
    /// Keep what has this name or path, and all below it; may have wildcards, and be repeated
    #[arg(long, value_name = "PATTERN")]
    exclude: Vec<PathBuf>,
    /// The same for each line of this file
    #[arg(long, value_name = "FILE")]
    exclude_from: Vec<PathBuf>,
    /// Keep this user's files; may be repeated
    #[arg(long, value_name = "NAME")]
    exclude_user: Vec<String>,
    /// Name each file that would be removed
    #[arg(short, long, conflicts_with_all = ["json", "quiet"])]
    list: bool,
    /// Do not name the files that are removed
    #[arg(short, long)]
    quiet: bool,
    /// Append the time, owner, size and path of each removed file to this one
    #[arg(long, value_name = "FILE", requires = "delete")]
    log: Option<PathBuf>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone, Copy, Default, Serialize)]
struct Tally {
    files: u64,
    bytes: u64,
}

/// Files that looked old, and were not removed.
#[derive(Default, Serialize)]
struct Kept {
    open: u64,
    used_since: u64,
    moved: u64,
    failed: u64,
}

struct Sweep<'a> {
    args: &'a Args,
    /// The real path, and its inode.
    top: (&'a Path, Ino),
    /// As the mount shows it.
    top_number: u64,
    admin: Option<Admin>,
    /// A signal waits for the batch that the MDS is removing, or the log would lack its files.
    halt: Halt,
    log: Option<File>,
    users: BTreeMap<u32, Tally>,
    /// The files with several names whose bytes have been counted.
    linked: HashSet<Ino>,
    kept: Kept,
}

fn stamp(time: SystemTime) -> String {
    humantime::format_rfc3339_seconds(time.max(SystemTime::UNIX_EPOCH)).to_string()
}

impl Sweep<'_> {
    async fn fates(&self, batch: &[(Vec<u8>, Facts)]) -> Result<Vec<Fate>> {
        let Some(admin) = self.admin.as_ref().filter(|_| !batch.is_empty()) else {
            return Ok(vec![Fate::Removed; batch.len()]);
        };
        let (top_path, top) = self.top;
        let (mut files, mut last) = (Vec::new(), &[][..]);
        for (path, facts) in batch {
            let below = Path::new(OsStr::from_bytes(path)).strip_prefix(top_path)?;
            let below = below.as_os_str().as_bytes();
            let shared = shared_bytes(below, std::mem::replace(&mut last, below));
            let tail = below[shared..].to_vec().into();
            files.push(OldFile { ino: facts.ino, shared: shared.try_into()?, tail });
        }
        let here = top_path.symlink_metadata().map(|now| now.ino());
        ensure!(here.ok() == Some(self.top_number), "{} has been moved", shown(top_path));
        let connections = admin.connections();
        let fates = admin.call(&Purge { top, age: self.args.older_than, files }).await?;
        if admin.connections() != connections && fates.contains(&Fate::Gone) {
            output::note(
                "some files that count as moved may have been removed; the log of the MDS names them",
            );
        }
        Ok(fates)
    }

    async fn take(&mut self, batch: &[(Vec<u8>, Facts)]) -> Result<()> {
        self.halt.check()?;
        let fates = self.fates(batch).await?;
        let (Args { delete, list, quiet, json, .. }, now) = (self.args, stamp(SystemTime::now()));
        let (mut listed, mut logged) = (String::new(), String::new());
        for ((path, Facts { ino, uid, links, sum, .. }), fate) in batch.iter().zip(fates) {
            let path = shown(OsStr::from_bytes(path));
            match fate {
                Fate::Open => self.kept.open += 1,
                Fate::Fresh => self.kept.used_since += 1,
                Fate::Gone => self.kept.moved += 1,
                Fate::Failed(error) => {
                    output::note(format!("{path}: {error}"));
                    self.kept.failed += 1;
                }
                Fate::Removed => {
                    let is_new = if *links > 1 {
                        self.linked.insert(*ino)
                    } else {
                        !self.linked.contains(ino)
                    };
                    let tally = self.users.entry(*uid).or_default();
                    tally.files += 1;
                    tally.bytes += if is_new { sum.bytes } else { 0 };
                    listed +=
                        &format!("{} {path}\n", if *delete { "removed" } else { "would remove" });
                    logged += &format!("{now}\t{uid}\t{}\t{path}\n", sum.size);
                }
            }
        }
        if let Some(log) = &mut self.log {
            let written = log.write_all(logged.as_bytes());
            written
                .context("cannot write the log; the log of the MDS has the last files removed")?;
        }
        if (*list || *delete) && !quiet && !json { output::print(&listed) } else { Ok(()) }
    }

    async fn go_through(&mut self, tree: &mut Tree, spared: (&Exclusions, &[u32])) -> Result<()> {
        // The depth of the excluded directory that the walk is in.
        let mut excluded = None;
        while let Some(finds) = tree.page()? {
            let (mut batch, mut bytes) = (Vec::<(Vec<u8>, Facts)>::new(), 0);
            for Find { path, depth, what } in finds {
                let Finding::Facts(facts) = what else { continue };
                excluded = excluded
                    .filter(|top| depth > *top)
                    .or_else(|| spared.0.has(&path).then_some(depth));
                if excluded.is_none()
                    && facts.kind != Kind::Directory
                    && !spared.1.contains(&facts.uid)
                {
                    let shared = batch.last().map_or(0, |(last, _)| shared_bytes(&path, last));
                    bytes += path.len() - shared;
                    batch.push((path, facts));
                }
                if batch.len() == MAX_PURGED || bytes > BATCH_BYTES {
                    self.take(&std::mem::take(&mut batch)).await?;
                    bytes = 0;
                }
            }
            self.take(&batch).await?;
        }
        Ok(())
    }

    fn report(&self, cut_off: SystemTime) -> Result<()> {
        let mut users = Vec::from_iter(self.users.iter().map(|(uid, tally)| (*uid, *tally)));
        users.sort_by_key(|(_, tally)| std::cmp::Reverse(tally.bytes));
        let [files, bytes] = [|t: Tally| t.files, |t: Tally| t.bytes]
            .map(|of| users.iter().map(|(_, t)| of(*t)).sum::<u64>());
        if self.args.json {
            let user = |(uid, Tally { files, bytes }): &(u32, Tally)| serde_json::json!({"uid": uid, "user": people::user_name(*uid), "files": files, "bytes": bytes});
            return output::print_json(&serde_json::json!({
                "cut_off": stamp(cut_off),
                "deleted": self.args.delete,
                "files": files,
                "bytes": bytes,
                "users": Vec::from_iter(users.iter().map(user)),
                "kept": self.kept,
            }));
        }
        let line = |(uid, tally): &(u32, Tally)| {
            row![shown(people::user_name(*uid)), tally.files, units::human(tally.bytes)]
        };
        let mut rows = vec![row!["USER", "FILES", "SPACE"]];
        rows.extend(users.iter().map(line).chain([row!["total", files, units::human(bytes)]]));
        let (Kept { open, used_since, moved, .. }, since) = (&self.kept, stamp(cut_off));
        output::print(
            &(table("<>>", &rows)
                + &match self.args.delete {
                    true => format!(
                        "these were unused since {since}; kept: {open} open, {used_since} used since, {moved} moved\n"
                    ),
                    false => format!(
                        "these are unused since {since}; nothing was removed without --delete\n"
                    ),
                }),
        )
    }
}

fn old_files(top: &Path, cut_off: SystemTime, args: &Args) -> Search {
    let is = |kinds: &[Kind]| Expression::Test(Test::Kind(kinds.to_vec()));
    let old = Test::Time { of: Time::Use, after: Timestamp::MIN, up_to: cut_off.into() };
    let mut ages = vec![Expression::Test(old)];
    if args.delete {
        // The MDS starts to count the age of these, if its own clock puts them in the future too.
        let after = Timestamp::from(SystemTime::now()).plus(MISDATED_BY);
        ages.push(Expression::Test(Test::Time { of: Time::Use, after, up_to: Timestamp::MAX }));
    }
    // The use of a link, a pipe, a socket or a device leaves no trace.
    let due = Expression::All(vec![is(&[Kind::File]), Expression::Any(ages)]);
    let wanted = Expression::Any(vec![is(&[Kind::Directory]), due]);
    let reported = Expression::All(vec![wanted, Expression::Test(Test::Report)]);
    Search { min_depth: 1, ..search(top, &reported, Detail::Facts) }
}

pub(crate) fn run(args: &Args, config: impl FnOnce() -> Result<Config>) -> Result<()> {
    let name = shown(&args.path);
    let itself =
        PathBuf::from_iter(args.path.components()).symlink_metadata().context(name.clone())?;
    ensure!(!itself.is_symlink(), "{name} is a symbolic link; name the directory itself");
    ensure!(itself.is_dir(), "{name} is not a directory");
    let top = args.path.canonicalize().context(name.clone())?;
    let mut patterns = args.exclude.clone();
    for file in &args.exclude_from {
        patterns.extend(exclusions::read(file)?);
    }
    let mounts = Table::read()?;
    let found = Located::new(&top, &mounts).context(name.clone())?;
    if args.delete {
        found.check_writable().context(name.clone())?;
    }
    let point = found.mount_point;
    let exclusions = Exclusions::new(&patterns, &top, &point, &mounts);
    ensure!(!exclusions.cover(&top, &point), "all of {name} is excluded");
    let users = args.exclude_user.iter().map(|name| people::id(Class::User, name));
    let users = users.collect::<Result<Vec<_>>>()?;
    let cut_off = SystemTime::now() - args.older_than;
    let mut tree = Tree::open(&top, old_files(&top, cut_off, args)).context(name)?;
    let Response::Identity { ino, .. } = control::ask(&tree.dir, &Request::Identify)? else {
        bail!(WRONG_ANSWER)
    };
    let open = |path: &PathBuf| {
        let file = File::options().append(true).create(true).mode(0o600).open(path);
        file.with_context(|| format!("cannot open the log {}", shown(path)))
    };
    daemon::block_on(async {
        let admin =
            if args.delete { Some(Admin::connect(config(), Some(&top)).await?) } else { None };
        let (log, (by_user, linked, kept)) =
            (args.log.as_ref().map(open).transpose()?, Default::default());
        let advice = "the log of the MDS has the last files removed";
        let halt = if args.delete { Halt::on_signals(advice)? } else { Halt::default() };
        let mut sweep = Sweep {
            args,
            top: (&top, ino),
            top_number: itself.ino(),
            admin,
            halt,
            log,
            users: by_user,
            linked,
            kept,
        };
        sweep.go_through(&mut tree, (&exclusions, &users)).await?;
        sweep.report(cut_off)?;
        tree.failed |= sweep.kept.failed > 0;
        tree.finish()
    })
}
