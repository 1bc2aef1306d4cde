//! `plait getstripe`.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use anyhow::{Result, bail, ensure};
use plait_proto::control::{Request, Response};
use plait_proto::{EOF, FileBody, LayoutPlan, Spread, TargetId};
use rustix::fs::{Dir, FileType, OFlags};
use serde::Serialize;

use super::NO_LAYOUT;
use crate::control::{self, Located, NotPlait, WRONG_ANSWER, os_error};
use crate::mount::table::Table;
use crate::output::{JsonPath, Reports, row, shown, table};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Files or directories
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Print only the stripe count
    #[arg(short = 'c', long = "stripe-count")]
    count: bool,
    /// Print only the stripe size, in bytes
    #[arg(short = 'S', long = "stripe-size")]
    size: bool,
    /// Print only the first target's index
    #[arg(short = 'i', long = "stripe-index")]
    index: bool,
    /// Show a directory's own default, without its entries
    #[arg(short, long, conflicts_with = "recursive")]
    directory: bool,
    /// Show everything below a directory
    #[arg(short, long)]
    recursive: bool,
    /// Print only the pool, which may be empty
    #[arg(short, long)]
    pool: bool,
    /// Print JSON
    #[arg(long, conflicts_with_all = ["count", "size", "index", "pool"])]
    json: bool,
}

#[derive(Serialize)]
struct Report {
    #[serde(skip)]
    name: String,
    #[serde(flatten)]
    path: JsonPath,
    #[serde(flatten)]
    subject: Subject,
    components: Vec<Component>,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "lowercase")]
enum Subject {
    File { inode: u64, size: u64, data: Place },
    Directory { filesystem_default: bool },
}

#[derive(PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
enum Place {
    Mds,
    Objects,
}

/// A count of -1 is all targets, and an index of -1 any.
#[derive(Serialize)]
struct Component {
    start: u64,
    end: Option<u64>,
    stripe_size: u64,
    stripe_count: i64,
    stripe_index: i64,
    pool: Option<String>,
    targets: Vec<TargetId>,
    objects: Vec<Object>,
}

#[derive(Serialize)]
struct Object {
    target: TargetId,
    /// Its share of the file, holes included.
    bytes: u64,
    allocated_bytes: u64,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let bare = args.count || args.size || args.index || args.pool;
    let max_depth = if args.recursive { usize::MAX } else { usize::from(!args.directory && !bare) };
    let mounts = Table::read()?;
    let mut reports = Reports::new(args.json);
    for top in &args.paths {
        let (mut pending, mut descent) = (vec![(PathBuf::new(), 0)], None);
        while let Some((below, depth)) = pending.pop() {
            let (path, found) = match &mut descent {
                None => (top.clone(), Located::new(top, &mounts)),
                Some(descent) => (top.join(&below), Located::below(descent, &below, &mounts)),
            };
            if depth > 0 && found.as_ref().is_err_and(|error| error.is::<NotPlait>()) {
                continue;
            }
            let fetched = found.and_then(|found| Ok((Report::fetch(&path, &found)?, found)));
            let Some((report, found)) = reports.check(&path, fetched) else { continue };
            reports
                .add(&report, |report| if bare { report.values(args) } else { report.text() })?;
            if depth < max_depth && matches!(report.subject, Subject::Directory { .. }) {
                if depth == 0 {
                    descent = Some(found.descent()?);
                }
                let names = reports.check(&path, entries(&found)).unwrap_or_default();
                pending.extend(names.iter().rev().map(|name| (below.join(name), depth + 1)));
            }
        }
    }
    reports.finish()
}

/// The names of the files and directories in `dir`, sorted. Symbolic links are not followed.
fn entries(dir: &Located) -> Result<Vec<OsString>> {
    let mut names = Vec::new();
    for entry in Dir::new(dir.open(OFlags::DIRECTORY)?).map_err(os_error)? {
        let entry = entry.map_err(os_error)?;
        let name = OsStr::from_bytes(entry.file_name().to_bytes());
        let has_layout = matches!(entry.file_type(), FileType::RegularFile | FileType::Directory);
        names.extend((has_layout && name != "." && name != "..").then(|| name.to_owned()));
    }
    names.sort_unstable();
    Ok(names)
}

impl Component {
    fn new(earlier: &[Self], end: u64, stripe_size: u64, targets: &[TargetId]) -> Self {
        Self {
            start: earlier.last().and_then(|before| before.end).unwrap_or(0),
            end: (end != EOF).then_some(end),
            stripe_size,
            stripe_count: targets.len() as i64,
            stripe_index: targets.first().map_or(-1, |target| target.0.into()),
            pool: None,
            targets: targets.to_vec(),
            objects: Vec::new(),
        }
    }

    fn of_file(file: &FileBody, size: u64) -> Vec<Self> {
        let mut all = Vec::new();
        for part in file.layout.components() {
            let new = Self::new(&all, part.end, part.stripe_bytes, &part.targets);
            all.push(Self { pool: part.pool.clone(), ..new });
        }
        for stripe in file.layout.stripes() {
            let span = stripe.span(0..if file.objects.is_some() { size } else { 0 });
            let known = file.objects.as_ref().and_then(|objects| objects.sizes.get(&stripe.id));
            all[usize::from(stripe.id.component)].objects.push(Object {
                target: stripe.target,
                bytes: span.end - span.start,
                allocated_bytes: known.map_or(0, |known| known.blocks.saturating_mul(512)),
            });
        }
        all
    }

    fn of_plan(plan: &LayoutPlan) -> Vec<Self> {
        let mut all = Vec::new();
        for part in &plan.components {
            let pool = part.pool.clone();
            let new =
                |targets| Self { pool, ..Self::new(&all, part.end, part.stripe_bytes, targets) };
            all.push(match &part.spread {
                Spread::Targets(targets) => new(targets),
                Spread::Count { count, first } => Self {
                    stripe_count: count.map_or(-1, Into::into),
                    stripe_index: first.map_or(-1, |first| first.0.into()),
                    ..new(&[])
                },
            });
        }
        all
    }

    fn fields(&self) -> [(&'static str, String); 4] {
        [
            ("stripe_count", self.stripe_count.to_string()),
            ("stripe_size", self.stripe_size.to_string()),
            ("stripe_offset", self.stripe_index.to_string()),
            ("pool", self.pool.as_ref().map(shown).unwrap_or_default()),
        ]
    }
}

impl Report {
    fn fetch(path: &Path, found: &Located) -> Result<Self> {
        let (kind, stat) = found.stat()?;
        ensure!(matches!(kind, FileType::RegularFile | FileType::Directory), NO_LAYOUT);
        let size = stat.st_size as u64;
        let (subject, components) =
            match control::ask(found.open(OFlags::RDONLY)?, &Request::GetLayout)? {
                Response::FileLayout { ino, file } => {
                    let data = if file.objects.is_some() { Place::Objects } else { Place::Mds };
                    (Subject::File { inode: ino.0, size, data }, Component::of_file(&file, size))
                }
                Response::DirLayout { plan, own } => {
                    (Subject::Directory { filesystem_default: !own }, Component::of_plan(&plan))
                }
                _ => bail!(WRONG_ANSWER),
            };
        Ok(Self { name: shown(path), path: JsonPath::of(path.as_os_str()), subject, components })
    }

    /// The values asked for, of the component that holds the last byte; for a directory, of the
    /// one that a new file begins with.
    fn values(&self, args: &Args) -> String {
        let size = if let Subject::File { size, .. } = self.subject { size } else { 0 };
        let component = self.components.iter().find(|part| part.end.is_none_or(|end| size <= end));
        let fields = component.into_iter().flat_map(Component::fields);
        let asked =
            fields.zip([args.count, args.size, args.index, args.pool]).filter(|(_, asked)| *asked);
        let mut words: Vec<_> = asked.map(|((_, value), _)| value).collect();
        words.extend(args.recursive.then(|| self.name.clone()));
        words.join(" ") + "\n"
    }

    fn text(&self) -> String {
        let (prefix, remark) = match &self.subject {
            Subject::File { data: Place::Mds, .. } => {
                ("lmm_", "data: on the MDS, until the file outgrows 64 KiB\n")
            }
            Subject::File { .. } => ("lmm_", ""),
            Subject::Directory { filesystem_default: true } => {
                ("", "layout: the filesystem's default\n")
            }
            Subject::Directory { .. } => ("", ""),
        };
        let mut text = format!("{}\n{remark}", self.name);
        for part in &self.components {
            let mut indent = "";
            if self.components.len() > 1 {
                let end = part.end.map_or("EOF".into(), |end| end.to_string());
                text += &format!("component: {} to {end}\n", part.start);
                indent = "  ";
            }
            let fields = part.fields().into_iter().filter(|(_, value)| !value.is_empty());
            let line = |(name, value): (_, String)| row![format!("{indent}{prefix}{name}:"), value];
            let mut rows = Vec::from_iter(fields.map(line));
            if part.objects.is_empty() && !part.targets.is_empty() {
                let targets = Vec::from_iter(part.targets.iter().map(TargetId::to_string));
                rows.push(row![format!("{indent}targets:"), targets.join(",")]);
            }
            text += &table("<<", &rows);
            if !part.objects.is_empty() {
                let mut rows = vec![row![indent, "obdidx", "bytes", "allocated"]];
                let objects = part.objects.iter();
                rows.extend(objects.map(|o| row![indent, o.target, o.bytes, o.allocated_bytes]));
                text += &table("<>>>", &rows);
            }
        }
        text + "\n"
    }
}
