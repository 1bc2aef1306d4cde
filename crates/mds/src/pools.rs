//! Changes to pools, and to the duties of targets.

use std::collections::BTreeSet;

use plait_host::Instant;
use plait_proto::storage::{
    Duty, MAX_POOL_NAME_BYTES, Pool, PoolChange, SetDuty, SetPool, StorageError,
};
use plait_proto::{FsResult, LayoutError, TargetId};

use crate::admin::Pager;
use crate::moves::names_target;
use crate::records::Inode;
use crate::settings::Setting;
use crate::state::Mds;
use crate::tables::{Tables, Txn};
use crate::targets::Targets;

/// Together they keep the list of targets within one message.
const MAX_POOLS: usize = 256;
const MAX_MEMBERSHIPS: usize = 16_384;

fn is_pool_name(name: &str) -> bool {
    let fits = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
    (1..=MAX_POOL_NAME_BYTES).contains(&name.len()) && name.bytes().all(fits) && name != "none"
}

impl Targets {
    fn check_listed(&self, targets: &[TargetId]) -> Result<(), LayoutError> {
        let listed = BTreeSet::from_iter(self.ids());
        let stranger = targets.iter().find(|id| !listed.contains(id));
        stranger.map_or(Ok(()), |id| Err(LayoutError::UnknownTarget(*id)))
    }

    fn settle(&mut self, tables: &Tables, settings: Vec<Setting>) -> FsResult<()> {
        let mut txn = Txn::default();
        settings.iter().for_each(|setting| setting.store(&mut txn));
        self.version = tables.stamp()?;
        tables.commit(txn)?;
        settings.into_iter().for_each(|setting| self.adopt(setting));
        self.survey(Instant::now());
        Ok(())
    }

    fn set_pool(&mut self, tables: &Tables, call: SetPool) -> FsResult<()> {
        let SetPool { name, change, targets } = call;
        if !is_pool_name(&name) {
            return Err(StorageError::PoolName.into());
        }
        self.check_listed(&targets)?;
        let given = BTreeSet::from_iter(targets);
        let old = self.pools.get(&name).map(|old| BTreeSet::from_iter(old.iter().copied()));
        let members = match (change, old) {
            (PoolChange::Create, old) if old.as_ref().is_none_or(|old| *old == given) => given,
            (PoolChange::Create, _) => return Err(StorageError::PoolExists(name).into()),
            (_, None) => return Err(LayoutError::UnknownPool(name).into()),
            (PoolChange::Add, Some(old)) => &old | &given,
            (PoolChange::Remove, Some(old)) => &old - &given,
            (PoolChange::Delete, Some(_)) => {
                let mut txn = Txn::default();
                let pool = Pool { name: name.clone(), targets: Vec::new() };
                txn.delete::<Setting>(&Setting::Pool(pool).key());
                tables.commit(txn)?;
                self.pools.remove(&name);
                return self.settle(tables, Vec::new());
            }
        };
        let others = self.pools.iter().filter(|(other, _)| **other != name);
        let memberships = others.clone().map(|(_, members)| members.len()).sum::<usize>();
        if others.count() >= MAX_POOLS || memberships + members.len() > MAX_MEMBERSHIPS {
            return Err(StorageError::TooManyPools.into());
        }
        self.settle(tables, vec![Setting::Pool(Pool { name, targets: Vec::from_iter(members) })])
    }

    fn check_duty(&self, SetDuty { target, duty }: SetDuty) -> FsResult<()> {
        self.check_listed(&[target])?;
        let has_heir = self.ids().any(|id| id != target && self.duty(id) == Duty::Active);
        match duty {
            Duty::Draining if !has_heir => Err(StorageError::LastTarget(target).into()),
            Duty::Removed if self.duty(target) != Duty::Draining => {
                Err(StorageError::NotDrained(target).into())
            }
            _ => Ok(()),
        }
    }

    fn set_duty(&mut self, tables: &Tables, SetDuty { target, duty }: SetDuty) -> FsResult<()> {
        let mut settings = vec![Setting::Duty(target, duty)];
        for (name, members) in self.pools.iter().filter(|_| duty == Duty::Removed) {
            let targets = members.iter().copied().filter(|id| *id != target).collect();
            settings.push(Setting::Pool(Pool { name: name.clone(), targets }));
        }
        self.settle(tables, settings)
    }
}

impl Mds {
    pub(crate) async fn set_pool(&self, call: SetPool) -> FsResult<()> {
        self.targets.write().set_pool(&self.tables, call)?;
        self.sync().await
    }

    pub(crate) async fn set_duty(&self, call: SetDuty) -> FsResult<()> {
        let SetDuty { target, duty } = call;
        let _turn = self.turns.duty.lock().await;
        if duty == Duty::Removed && self.targets.read().duty(target) == duty {
            return Ok(());
        }
        self.targets.read().check_duty(call)?;
        // A repair makes files of orphans, on whatever target they are.
        let check = if duty == Duty::Removed { Some(self.turns.check.lock().await) } else { None };
        if check.is_some() && self.has_files_on(target).await? {
            return Err(StorageError::NotDrained(target).into());
        }
        {
            // So every layout that was chosen before is in the store by now.
            let _alone = self.alone();
            self.targets.write().set_duty(&self.tables, call)?;
        }
        tracing::info!(%target, "the target is now {duty}");
        self.sync().await
    }

    async fn has_files_on(&self, target: TargetId) -> FsResult<bool> {
        let (mut pager, mut found) = (Pager::<Inode>::new(&self.tables.snapshot().0), false);
        while pager.has_more() && !found {
            let page = pager.page(false, move |found, raw| {
                *found = names_target(&raw.parse()?.1.attr, target);
                Ok(!*found)
            });
            found = page.await?;
        }
        Ok(found)
    }
}
