//! `plait stats`.

use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::Value;

use crate::control;
use crate::output::{self, row, shown};

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Any path in the mount
    path: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn run(args: &Args) -> Result<()> {
    let stats = control::stats(&args.path).with_context(|| shown(&args.path))?;
    if args.json {
        return output::print_json(&stats);
    }
    let fields = serde_json::to_value(stats)?;
    let rows = fields.as_object().into_iter().flatten().map(|(name, value)| match value {
        Value::String(text) => row![name, text],
        Value::Null => row![name, "-"],
        number => row![name, number],
    });
    output::print(&output::table("<>", &Vec::from_iter(rows)))
}
