//! What a new layout keeps of the one that a file or a directory has.

use std::os::fd::AsFd;

use anyhow::{Result, bail};
use plait_proto::cluster::Targets;
use plait_proto::control::{Request, Response};
use plait_proto::storage::Duty;
use plait_proto::{Component, ComponentPlan, EOF, LayoutPlan, Spread, TargetId};

use crate::control::{self, WRONG_ANSWER};

/// The values for the flags that were left out.
pub(crate) struct Inherited {
    shape: LayoutPlan,
    /// The component that stands for the whole, when the new layout has other components.
    main: ComponentPlan,
    /// The pools that take files, with their targets.
    pools: Vec<(String, Vec<TargetId>)>,
}

impl Default for Inherited {
    /// One stripe of the default size, in no pool.
    fn default() -> Self {
        let main = ComponentPlan { end: EOF, ..LayoutPlan::default().components.swap_remove(0) };
        Self { shape: LayoutPlan { components: vec![main.clone()] }, main, pools: Vec::new() }
    }
}

impl Inherited {
    /// `size` is that of a file with data, whose last byte's component is then the main one.
    pub(crate) fn of(file: impl AsFd, size: Option<u64>) -> Result<Self> {
        let as_wide = |part: &Component| ComponentPlan {
            end: part.end,
            stripe_bytes: part.stripe_bytes,
            spread: Spread::Count { count: part.targets.len().try_into().ok(), first: None },
            pool: part.pool.clone(),
        };
        let shape = match control::ask(&file, &Request::GetLayout)? {
            Response::DirLayout { plan, .. } => plan,
            Response::FileLayout { file, .. } => {
                LayoutPlan { components: file.layout.components().iter().map(as_wide).collect() }
            }
            _ => bail!(WRONG_ANSWER),
        };
        let main = shape.components.iter().find(|part| size.unwrap_or(EOF) <= part.end);
        let Some(main) = main.cloned() else { bail!(WRONG_ANSWER) };
        let mut inherited = Self { shape, main, pools: Vec::new() };
        if inherited.shape.components.iter().any(|part| part.pool.is_some()) {
            let Response::Targets(Targets { targets, pools, .. }) =
                control::ask(&file, &Request::Targets)?
            else {
                bail!(WRONG_ANSWER)
            };
            let is_active =
                |id: &TargetId| targets.iter().any(|it| it.id == *id && it.duty == Duty::Active);
            let usable = pools.into_iter().filter(|pool| pool.targets.iter().any(is_active));
            inherited.pools = usable.map(|pool| (pool.name, pool.targets)).collect();
        }
        Ok(inherited)
    }

    /// A file's counts may be lower than those that it was made with, for want of targets.
    pub(super) fn is_built_in(&self) -> bool {
        let count = |part: &ComponentPlan| match part.spread {
            Spread::Count { count: Some(count), first: None } => count,
            _ => u16::MAX,
        };
        let (own, built_in) = (&self.shape.components, LayoutPlan::default().components);
        own.len() == built_in.len()
            && own.iter().zip(&built_in).all(|(own, built_in)| {
                (own.end, own.stripe_bytes) == (built_in.end, built_in.stripe_bytes)
                    && count(own) <= count(built_in)
                    && own.pool == self.main.pool
            })
    }

    /// The built-in shape, or one stripe in its place, with this layout's pool.
    pub(super) fn with_shape(self, mut shape: LayoutPlan) -> Self {
        shape.components.iter_mut().for_each(|part| part.pool.clone_from(&self.main.pool));
        let main = ComponentPlan { pool: self.main.pool, ..Self::default().main };
        Self { shape, main, pools: self.pools }
    }

    pub(super) fn shape(&self) -> &LayoutPlan {
        &self.shape
    }

    pub(super) fn main(&self) -> &ComponentPlan {
        &self.main
    }

    /// An inherited pool gives way to targets that are named, and one that has gone is dropped.
    pub(super) fn fits(&self, pool: &str, spread: &Spread) -> bool {
        let named = match spread {
            Spread::Count { first, .. } => first.as_slice(),
            Spread::Targets(targets) => targets,
        };
        let mut pools = self.pools.iter();
        pools.any(|(name, members)| name == pool && named.iter().all(|id| members.contains(id)))
    }
}
