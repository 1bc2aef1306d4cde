//! `plait project`.

use std::path::{Path, PathBuf};

use anyhow::{Result, bail};
use plait_proto::quota::{MAX_TAGGED, SetProject};
use plait_proto::search::{Detail, Number, Test};
use plait_proto::walk::{Facts, Finding};

use crate::admin::Admin;
use crate::config::Config;
use crate::control::Located;
use crate::daemon;
use crate::mount::table::Table;
use crate::output::{Lines, Reports};
use crate::tree::expression::Expression;
use crate::tree::{Tree, search};

/// What is made during one pass over a tree is found by the next.
const MAX_PASSES: usize = 20;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Files or directories
    #[arg(required = true, value_name = "PATH")]
    paths: Vec<PathBuf>,
    /// Put each tree in this project; needs the admin key [default: show the project]
    #[arg(short, long, value_name = "ID")]
    project: Option<u32>,
    /// Take each tree out of its project
    #[arg(short = 'C', long, conflicts_with = "project")]
    clear: bool,
    /// Show everything below a directory; -p and -C always go down
    #[arg(short, long)]
    recursive: bool,
    /// Only the directory itself, and what is made in it from now on
    #[arg(short, long, conflicts_with = "recursive")]
    directory: bool,
    /// Has no effect: a project is always inherited
    #[arg(short = 's')]
    inherit: bool,
}

pub(crate) fn run(args: &Args, config: impl Fn() -> Result<Config>) -> Result<()> {
    let mut reports = Reports::new(false);
    for path in &args.paths {
        let done = match args.project.or(args.clear.then_some(0)) {
            Some(project) => daemon::block_on(tag(path, project, args.directory, config())),
            None => show(path, args.recursive),
        };
        reports.conclude(path, done)?;
    }
    reports.finish()
}

fn show(path: &Path, recursive: bool) -> Result<()> {
    let mut search = search(path, &Expression::Test(Test::Report), Detail::Facts);
    search.max_depth = if recursive { u16::MAX } else { 0 };
    let (mut tree, mut lines) = (Tree::open(path, search)?, Lines::new(b'\n'));
    while let Some(finds) = tree.page()? {
        for find in finds {
            if let Finding::Facts(Facts { project, .. }) = find.what {
                lines.push(&format!("{project:>5} "), &find.path);
            }
        }
        lines.flush()?;
    }
    tree.finish()
}

async fn tag(path: &Path, project: u32, only_top: bool, config: Result<Config>) -> Result<()> {
    Located::itself(path, &Table::read()?)?.check_writable()?;
    let admin = Admin::connect(config, Some(path)).await?;
    let is_in = Test::Number { of: Number::Project, least: project.into(), most: project.into() };
    let strays = Expression::Any(vec![Expression::Test(is_in), Expression::Test(Test::Report)]);
    for _ in 0..MAX_PASSES {
        let mut search = search(path, &strays, Detail::Facts);
        search.max_depth = if only_top { 0 } else { u16::MAX };
        let (mut tree, mut found) = (Tree::open(path, search)?, 0);
        while let Some(finds) = tree.page()? {
            let ino = |what| if let Finding::Facts(facts) = what { Some(facts.ino) } else { None };
            let inos = Vec::from_iter(finds.into_iter().filter_map(|find| ino(find.what)));
            found += inos.len();
            for batch in inos.chunks(MAX_TAGGED) {
                admin.call(&SetProject { inos: batch.to_vec(), project }).await?;
            }
        }
        tree.finish()?;
        if found == 0 {
            return Ok(());
        }
    }
    bail!("files of other projects keep appearing in it; run this again")
}
