//! `plait setquota`.

use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use plait_proto::quota::{Account, NewLimit, SetQuota};

use super::{Chosen, Subject};
use crate::admin::Admin;
use crate::config::Config;
use crate::{daemon, people, units};

#[derive(clap::Args)]
pub(crate) struct Args {
    #[command(flatten)]
    subject: Subject,
    /// Space that may be exceeded only for the grace; a bare number is KiB, and 0 is no limit
    #[arg(short = 'b', long, value_name = "SIZE")]
    block_softlimit: Option<String>,
    /// Space that may never be exceeded
    #[arg(short = 'B', long, value_name = "SIZE")]
    block_hardlimit: Option<String>,
    /// Files that may be exceeded only for the grace
    #[arg(short = 'i', long, value_name = "N")]
    inode_softlimit: Option<String>,
    /// Files that may never be exceeded
    #[arg(short = 'I', long, value_name = "N")]
    inode_hardlimit: Option<String>,
    /// The grace; without a name, the default for all. Alone, it makes -b and -i graces too
    #[arg(short = 't', long, alias = "times", value_name = "DURATION", value_parser = units::duration)]
    grace: Option<Option<Duration>>,
    /// The grace for space alone
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    block_grace: Option<Duration>,
    /// The grace for files alone
    #[arg(long, value_name = "DURATION", value_parser = units::duration)]
    inode_grace: Option<Duration>,
}

fn space(text: &str) -> Result<u64> {
    match text.trim().parse::<u64>() {
        Ok(kib) => kib.checked_mul(1024).with_context(|| format!("{text} KiB is too much")),
        Err(_) => units::size(text),
    }
}

impl Args {
    fn limit(
        &self,
        (soft, hard): (&Option<String>, &Option<String>),
        grace: Option<Duration>,
        parse: fn(&str) -> Result<u64>,
    ) -> Result<NewLimit> {
        let [soft, hard] = [soft, hard].map(Option::as_deref);
        if self.grace == Some(None) {
            ensure!(hard.is_none(), "give -t a duration, or set the limits in another command");
            let grace = grace.or(soft.map(units::duration).transpose()?);
            return Ok(NewLimit { grace, ..NewLimit::default() });
        }
        let [soft, hard] = [soft, hard].map(|text| text.map(parse).transpose());
        Ok(NewLimit { soft: soft?, hard: hard?, grace: grace.or(self.grace.flatten()) })
    }
}

pub(crate) fn run(args: &Args, config: Result<Config>) -> Result<()> {
    let Chosen { class, id, path } = args.subject.resolve()?;
    let class = class.context("say whose quota, with -u, -g or -p")?;
    let bytes =
        args.limit((&args.block_softlimit, &args.block_hardlimit), args.block_grace, space)?;
    let files =
        args.limit((&args.inode_softlimit, &args.inode_hardlimit), args.inode_grace, units::size)?;
    let limits = || [bytes, files].into_iter().flat_map(|limit| [limit.soft, limit.hard]).flatten();
    let fs = config.as_ref().ok().and_then(|config| config.filesystem);
    let stored = |id| people::stored_id(&people::id_maps(path.as_deref(), fs)?, class, id);
    let id = id.map(stored).transpose()?;
    match id {
        _ if [bytes, files] == [NewLimit::default(); 2] => {
            bail!("say what to set, with -b, -B, -i, -I or -t")
        }
        None if limits().next().is_some() => bail!("say which {class} the limits are for"),
        Some(0) if limits().any(|limit| limit > 0) => bail!("{class} 0 cannot have limits"),
        _ => {}
    }
    let call = SetQuota { account: Account { class, id: id.unwrap_or(0) }, bytes, files };
    daemon::block_on(async {
        Ok(Admin::connect(config, path.as_deref()).await?.call(&call).await?)
    })
}
