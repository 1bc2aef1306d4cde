//! What administrators have set, as it is stored and backed up.

use plait_proto::TargetId;
use plait_proto::jobs::{Cap, MAX_JOB_NAME_BYTES};
use plait_proto::quota::{Account, Class, Limits};
use plait_proto::storage::{Duty, MAX_POOL_NAME_BYTES, Pool};

use crate::store::{Store, StoreResult};
use crate::tables::Txn;

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Setting {
    Limits(Account, Limits),
    Pool(Pool),
    Duty(TargetId, Duty),
    Cap(String, Cap),
}

impl Setting {
    pub(crate) fn key(&self) -> Vec<u8> {
        match self {
            Self::Limits(Account { class, id }, _) => {
                let class = match class {
                    Class::User => 0,
                    Class::Group => 1,
                    Class::Project => 2,
                };
                [&[b'l', class][..], &id.to_be_bytes()].concat()
            }
            Self::Pool(pool) => [b"p", pool.name.as_bytes()].concat(),
            Self::Duty(target, _) => [&b"d"[..], &target.0.to_be_bytes()].concat(),
            Self::Cap(job, _) => [b"c", job.as_bytes()].concat(),
        }
    }

    pub(crate) fn is_within_limits(&self) -> bool {
        match self {
            Self::Limits(..) | Self::Duty(..) => true,
            Self::Pool(pool) => pool.name.len() <= MAX_POOL_NAME_BYTES && pool.targets.is_sorted(),
            Self::Cap(job, _) => job.len() <= MAX_JOB_NAME_BYTES,
        }
    }

    /// One that says no more than the default needs no record.
    pub(crate) fn store(&self, txn: &mut Txn) {
        let is_default = match self {
            Self::Limits(_, limits) => *limits == Limits::default(),
            Self::Pool(_) => false,
            Self::Duty(_, duty) => *duty == Duty::default(),
            Self::Cap(_, cap) => *cap == Cap::default(),
        };
        if is_default { txn.delete::<Self>(&self.key()) } else { txn.put(&self.key(), self) }
    }

    pub(crate) fn all(store: &Store) -> StoreResult<Vec<Self>> {
        store.all::<Self>().map(|item| Ok(item?.1)).collect()
    }
}
