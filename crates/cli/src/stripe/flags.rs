//! From the flags of `setstripe`, in the order typed, to a layout.

use anyhow::{Context, Result, bail, ensure};
use clap::ArgMatches;
use plait_proto::cluster::MAX_TARGETS;
use plait_proto::{
    ComponentPlan, DEFAULT_STRIPE_BYTES, EOF, LayoutError, LayoutPlan, MAX_STRIPES, Spread,
    TargetId,
};

use super::inherit::Inherited;
use crate::units;

/// A bare size below this is in KiB, since so few bytes could not be meant.
const BARE_KIB_BELOW: u64 = 4096;

/// Those of `setstripe` and `migrate`.
#[derive(clap::Args)]
pub(crate) struct Flags {
    /// How many targets: -1 for all, 0 for the default
    #[arg(short = 'c', long = "stripe-count", value_name = "N", allow_negative_numbers = true)]
    count: Vec<String>,
    /// Bytes on one target before the next: a multiple of 64K; a bare number under 4096 is KiB
    #[arg(short = 'S', long = "stripe-size", value_name = "SIZE", allow_negative_numbers = true)]
    size: Vec<String>,
    /// The first target, or -1 for any
    #[arg(short = 'i', long = "stripe-index", value_name = "INDEX", allow_negative_numbers = true)]
    index: Vec<String>,
    /// The targets, in order, like 1,2-4
    #[arg(
        short = 'o',
        long = "ost",
        alias = "ost-list",
        value_name = "LIST",
        allow_negative_numbers = true
    )]
    targets: Vec<String>,
    /// The pool to take the targets from, or `none`
    #[arg(short, long)]
    pool: Vec<String>,
    /// Begin a component that ends at this offset (-1 or eof for the last); its flags follow it
    #[arg(short = 'E', long = "component-end", value_name = "END", allow_negative_numbers = true)]
    end: Vec<String>,
    #[arg(short = 'L', long, hide = true)]
    layout: Vec<String>,
}

impl Flags {
    /// Each letter with its value, in the order typed.
    pub(crate) fn typed(&self, matches: &ArgMatches) -> Result<Vec<(char, &str)>> {
        if let Some(kind) = self.layout.iter().find(|kind| *kind != "raid0") {
            bail!(
                "-L {kind} is not supported; leave it out: files up to 64 KiB stay on the MDS anyway"
            );
        }
        let groups = [
            ('c', "count", &self.count),
            ('S', "size", &self.size),
            ('i', "index", &self.index),
            ('o', "targets", &self.targets),
            ('p', "pool", &self.pool),
            ('E', "end", &self.end),
        ];
        let mut typed = std::collections::BTreeMap::new();
        for (flag, id, values) in groups {
            let positions = matches.indices_of(id).into_iter().flatten();
            typed.extend(positions.zip(values.iter().map(|value| (flag, value.as_str()))));
        }
        Ok(typed.into_values().collect())
    }
}

/// One component's flags, as typed.
#[derive(Default)]
struct Draft<'a> {
    end: Option<&'a str>,
    count: Option<&'a str>,
    size: Option<&'a str>,
    index: Option<&'a str>,
    pool: Option<&'a str>,
    targets: Vec<&'a str>,
    /// Stands in for `count`, `index` and `targets`.
    kept: Option<Spread>,
}

/// Whether the flags ask for no shape of their own.
pub(super) fn are_defaults(flags: &[(char, &str)]) -> bool {
    flags.iter().all(|flag| matches!(flag, ('c' | 'S', "0") | ('i', "-1") | ('p', _)))
}

/// `flags` has the letters `E`, `c`, `S`, `i`, `p` and `o`, each with its value. What they leave
/// out is `inherited`.
pub(crate) fn plan(flags: &[(char, &str)], mut inherited: Inherited) -> Result<LayoutPlan> {
    ensure!(!flags.is_empty(), "say which layout, with -c, -S, -i, -o, -p or -E; see --help");
    let has = |letters: &str| flags.iter().any(|(flag, _)| letters.contains(*flag));
    let only_defaults = are_defaults(flags);
    if only_defaults && has("c") {
        inherited = inherited.with_shape(LayoutPlan::default());
    }
    let mut drafts = Vec::new();
    let mut draft = Draft::default();
    for (position, &(flag, value)) in flags.iter().enumerate() {
        match flag {
            'E' if position == 0 => draft.end = Some(value),
            'E' => {
                ensure!(draft.end.is_some(), "put -{} after the -E that it belongs to", flags[0].0);
                drafts.push(std::mem::take(&mut draft));
                draft.end = Some(value);
            }
            'c' => draft.count = Some(value),
            'S' => draft.size = Some(value),
            'i' => draft.index = Some(value),
            'p' => draft.pool = Some(value),
            _ => draft.targets.push(value),
        }
    }
    let mut components = Vec::new();
    // A pool that has been named carries over as it is, and the MDS judges it.
    let mut is_pool_named = false;
    let mut add = |draft: &Draft, end, before: &ComponentPlan| {
        let mut part = draft.component(end, before)?;
        is_pool_named |= draft.pool.is_some();
        part.pool = part.pool.filter(|pool| is_pool_named || inherited.fits(pool, &part.spread));
        components.push(part.clone());
        anyhow::Ok(part)
    };
    if only_defaults || !has("Eco") {
        for old in &inherited.shape().components {
            // A directory's own list of targets stays, unless a flag chooses others.
            let kept = (!has("cip")).then(|| old.spread.clone());
            add(&Draft { count: None, kept, targets: Vec::new(), ..draft }, old.end, old)?;
        }
    } else {
        let mut before = inherited.main().clone();
        for draft in drafts.iter().chain([&draft]) {
            before = add(draft, draft.end()?, &before)?;
        }
    }
    let plan = LayoutPlan { components };
    plan.validate()?;
    Ok(plan)
}

impl Draft<'_> {
    fn end(&self) -> Result<u64> {
        match self.end {
            Some(text) if text != "-1" && !text.eq_ignore_ascii_case("eof") => bytes(text),
            _ => Ok(EOF),
        }
    }

    /// The stripe size, the count and the pool carry over from the component `before`; targets do not.
    fn component(&self, end: u64, before: &ComponentPlan) -> Result<ComponentPlan> {
        let stripe_bytes = match self.size.map(bytes).transpose().context("invalid stripe size")? {
            Some(0) => DEFAULT_STRIPE_BYTES,
            Some(bytes) => bytes,
            None => before.stripe_bytes,
        };
        let first = self.index.filter(|text| *text != "-1").map(target).transpose()?;
        let spread = if let Some(kept) = &self.kept {
            kept.clone()
        } else if self.targets.is_empty() {
            let count = match (self.count, &before.spread) {
                (Some(text), _) => count(text)?,
                (None, Spread::Count { count, .. }) => *count,
                (None, Spread::Targets(targets)) => targets.len().try_into().ok(),
            };
            Spread::Count { count, first }
        } else {
            let mut targets = target_list(&self.targets.join(","))?;
            if let Some(text) = self.count.filter(|text| *text != "0") {
                let agree = count(text)?.map(usize::from) == Some(targets.len());
                ensure!(agree, "-c {text} disagrees with the targets of -o; leave out -c");
            }
            if let Some(first) = first {
                let position = targets.iter().position(|target| *target == first);
                targets.rotate_left(position.context("-i names a target that -o does not list")?);
            }
            Spread::Targets(targets)
        };
        let pool = self.pool.map_or_else(|| before.pool.clone(), pool);
        Ok(ComponentPlan { end, stripe_bytes, spread, pool })
    }
}

pub(crate) fn pool(name: &str) -> Option<String> {
    (!["", "none"].contains(&name)).then(|| name.to_owned())
}

fn bytes(text: &str) -> Result<u64> {
    match text.parse::<u64>() {
        Ok(bare) if bare < BARE_KIB_BELOW => Ok(bare << 10),
        _ => units::size(text),
    }
}

/// `None` is all targets.
fn count(text: &str) -> Result<Option<u16>> {
    match (text, text.parse::<u16>()) {
        ("-1", _) => Ok(None),
        (_, Ok(count)) if count <= MAX_STRIPES => Ok(Some(count.max(1))),
        _ => bail!("-c {text}: {}", LayoutError::StripeCount),
    }
}

fn target(text: &str) -> Result<TargetId> {
    let index = units::target_index(text).ok().filter(|index| *index < MAX_TARGETS);
    index.map(TargetId).with_context(|| format!("{text:?} is not a target; `plait df` lists them"))
}

/// Like `1,2-4` or `OST0001,OST0002-OST0004`.
pub(crate) fn target_list(text: &str) -> Result<Vec<TargetId>> {
    let mut targets = Vec::new();
    for item in text.split(',') {
        let (from, to) = item.split_once('-').unwrap_or((item, item));
        let range = target(from)?.0..=target(to)?.0;
        ensure!(!range.is_empty(), "the range {item} runs backwards; put the lower index first");
        targets.extend(range.map(TargetId));
        ensure!(targets.len() <= MAX_STRIPES.into(), LayoutError::StripeCount);
    }
    Ok(targets)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn parse(line: &str) -> Result<LayoutPlan> {
        let words: Vec<_> = line.split_whitespace().collect();
        let flag = |pair: &[&'_ str]| pair[0].chars().nth(1).unwrap();
        plan(
            &Vec::from_iter(words.chunks(2).map(|pair| (flag(pair), pair[1]))),
            Inherited::default(),
        )
    }

    fn shape(line: &str) -> Vec<(u64, u64, Spread)> {
        let components = parse(line).unwrap().components.into_iter();
        components.map(|part| (part.end, part.stripe_bytes, part.spread)).collect()
    }

    fn spread(count: Option<u16>, first: Option<u32>) -> Spread {
        Spread::Count { count, first: first.map(TargetId) }
    }

    #[test]
    fn plain_layouts() {
        assert_eq!(shape("-c -1 -S 4m"), [(EOF, 4 << 20, spread(None, None))]);
        assert_eq!(shape("-S 128 -i 3"), [(EOF, 128 << 10, spread(Some(1), Some(3)))]);
        assert_eq!(shape("-S 65536 -c 0"), [(EOF, 64 << 10, spread(Some(1), None))]);
        let listed = Spread::Targets([3, 4, 1, 2].map(TargetId).into());
        assert_eq!(shape("-o 1,2-4 -i 3 -c 4"), [(EOF, 1 << 20, listed)]);
        assert_eq!(shape("-o OST0001,ost0002-OST0004 -i OST0003"), shape("-o 3-4,1-2"));
        assert_eq!(parse("-c 0").unwrap(), LayoutPlan::default());
    }

    #[test]
    fn a_component_inherits_size_and_count_but_not_targets() {
        let expected = [
            (4 << 20, 64 << 10, spread(Some(2), Some(1))),
            (64 << 20, 64 << 10, spread(Some(2), None)),
            (EOF, 64 << 10, spread(None, None)),
        ];
        assert_eq!(shape("-E 4M -c 2 -S 64k -i 1 -E 64M -E eof -c -1"), expected);
    }

    #[test]
    fn mistakes() {
        let cases = [
            ("", "say which"),
            ("-S 100k", "multiple of 64 KiB"),
            ("-S 8G", "up to 4 GiB"),
            ("-S big", "invalid stripe size"),
            ("-c -2", "stripe count"),
            ("-c 2001", "stripe count"),
            ("-c 2 -E -1", "after the -E"),
            ("-E 4M -c 1", "-E -1"),
            ("-E 4M -E 2M -E -1", "component end"),
            ("-o 1,1", "twice"),
            ("-o 3-1", "backwards"),
            ("-o 0-4000000000", "not a target"),
            ("-o 0,1 -c 3", "disagrees"),
            ("-o 0,1 -i 2", "does not list"),
        ];
        for (line, expected) in cases {
            let error = format!("{:#}", parse(line).expect_err(line));
            assert!(error.contains(expected), "{line}: {error}");
        }
    }
}
