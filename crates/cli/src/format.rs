//! `plait format`.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, ensure};
use plait_disk::Home;
use plait_proto::TargetId;
use plait_proto::cluster::MAX_TARGETS;
use rustix::fs::{Access, access};
use serde_json::json;

use crate::config::Config;
use crate::output::{self, shown};

#[derive(clap::Subcommand)]
pub(crate) enum What {
    /// Make a new filesystem, by formatting the directory of its metadata server
    #[command(after_help = "Example:
  plait format mds /srv/plait/mds")]
    Mds {
        /// An empty or missing directory [default: `dir` under [mds] in the config]
        dir: Option<PathBuf>,
        /// Print JSON
        #[arg(long)]
        json: bool,
    },
    /// Format targets, which join a filesystem when an object server first serves them
    #[command(after_help = "Example:
  plait format oss /srv/plait/ost0 /srv/plait/ost1")]
    Oss {
        /// Empty or missing directories [default: `targets` under [oss] in the config]
        #[arg(value_name = "DIR")]
        dirs: Vec<PathBuf>,
        /// Number the targets from N [default: the lowest free indexes when they join]
        #[arg(long, value_name = "N", value_parser = crate::units::target_index)]
        index: Option<u32>,
    },
}

pub(crate) fn run(what: &What, config: &Config) -> Result<()> {
    match what {
        What::Mds { dir, json } => {
            let dir = mds_dir(dir.as_deref(), config)?;
            check_blank(std::slice::from_ref(&dir))?;
            let fs = plait_mds::format(&dir)?;
            if *json {
                output::print_json(&json!({ "filesystem": fs.to_string() }))
            } else {
                output::print(&format!("formatted {} for the new filesystem {fs}\n", shown(&dir)))
            }
        }
        What::Oss { dirs, index } => {
            let dirs = target_dirs(dirs, config)?;
            ensure!(
                index.is_none_or(|first| first as usize + dirs.len() <= MAX_TARGETS as usize),
                "target indexes are below {MAX_TARGETS}; choose a lower --index"
            );
            check_blank(&dirs)?;
            let mut report = String::new();
            for (n, dir) in (0..).zip(&dirs) {
                plait_oss::format(dir, index.map(|first| TargetId(first + n)))?;
                report += &format!("formatted the target {}\n", shown(dir));
            }
            output::print(&report)
        }
    }
}

pub(crate) fn mds_dir(named: Option<&Path>, config: &Config) -> Result<PathBuf> {
    let dir = named.or(config.mds.dir.as_deref());
    let dir = dir.ok_or_else(|| config.lacks("`dir` under [mds]", "name the directory"))?;
    Ok(std::path::absolute(dir)?)
}

pub(crate) fn target_dirs(named: &[PathBuf], config: &Config) -> Result<Vec<PathBuf>> {
    let dirs = if named.is_empty() { &config.oss.targets } else { named };
    ensure!(!dirs.is_empty(), config.lacks("`targets` under [oss]", "name the directories"));
    dirs.iter().map(|dir| Ok(std::path::absolute(dir)?)).collect()
}

/// Checks that all of the absolute `dirs` can be formatted, and touches none.
pub(crate) fn check_blank(dirs: &[PathBuf]) -> Result<()> {
    let mut seen: Vec<PathBuf> = Vec::new();
    for dir in dirs {
        Home::check_blank(dir)?;
        let base = dir.ancestors().find(|path| path.symlink_metadata().is_ok());
        let base = base.context("the root directory is missing")?;
        let real = access(base, Access::WRITE_OK | Access::EXEC_OK)
            .map_err(Into::into)
            .and_then(|()| base.canonicalize())
            .map_err(|error| {
                anyhow!("cannot write in {}: {error}; check its owner and its disk", shown(base))
            })?
            .join(dir.strip_prefix(base)?);
        let overlap = seen.iter().find(|other| other.starts_with(&real) || real.starts_with(other));
        if let Some(other) = overlap {
            let (dir, other) = (shown(dir), shown(other));
            anyhow::bail!("{dir} overlaps {other}; give each target a directory of its own");
        }
        seen.push(real);
    }
    Ok(())
}
