//! The MDS's engine, in memory. A power loss keeps some prefix of the batches that were not synced,
//! as a journal with checksums does.

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use plait_mds::{Batch, Engine, KeyRange, Scan, StoreResult, Table, Value};

use super::{Access, Drive};
use crate::world::World;

#[derive(Clone, Default)]
struct Tables([BTreeMap<Vec<u8>, Vec<u8>>; Table::COUNT]);

impl Tables {
    /// Returns the batch that undoes it.
    fn apply(&mut self, batch: Batch) -> Batch {
        let apply = |(table, key, value): (Table, Vec<u8>, Option<Vec<u8>>)| {
            let map = &mut self.0[table as usize];
            let old = match value {
                Some(value) => map.insert(key.clone(), value),
                None => map.remove(&key),
            };
            (table, key, old)
        };
        batch.into_iter().map(apply).collect()
    }
}

#[derive(Default)]
struct Content {
    tables: Tables,
    undo: Vec<Batch>,
    /// The journal has a hole here. The cache hides it, and syncs succeed again, until a reboot.
    hole: Option<usize>,
    failure_unreported: bool,
    /// Batches that a sync had begun on are gone, and no sync has begun since.
    lacks_writes: bool,
}

#[derive(Clone)]
pub(crate) struct StoreMedium {
    pub drive: Arc<Drive>,
    content: Arc<Mutex<Content>>,
}

impl StoreMedium {
    pub(crate) fn new(drive: Arc<Drive>) -> Self {
        Self { drive, content: Arc::default() }
    }

    pub(crate) fn open(&self, access: Access) -> Box<dyn Engine> {
        let mut content = self.content.lock();
        // By now the cache has let go of the pages that it could not write.
        if let Some(hole) = content.hole.take() {
            content.keep(hole);
            content.lacks_writes = true;
        }
        Box::new(Store(self.content.clone(), access))
    }

    pub(crate) fn lose_power(&self, world: &World) {
        let mut content = self.content.lock();
        let sound = content.hole.take().unwrap_or(content.undo.len());
        let kept = world.below(sound + 1);
        if kept < content.undo.len() {
            world.count("power losses that rolled the store back");
        }
        content.keep(kept);
        (content.undo, content.failure_unreported) = Default::default();
        self.drive.reboot();
    }

    pub(crate) fn has_hole(&self) -> bool {
        self.content.lock().hole.is_some()
    }

    /// What it should have covered is lost.
    pub(crate) fn fail_next_sync(&self, fail: bool) {
        self.content.lock().failure_unreported = fail;
    }
}

impl Content {
    fn keep(&mut self, batches: usize) {
        for undo in self.undo.split_off(batches).into_iter().rev() {
            self.tables.apply(undo);
        }
    }
}

struct Store(Arc<Mutex<Content>>, Access);

impl Engine for Store {
    fn get(&self, table: Table, key: &[u8]) -> StoreResult<Option<Value>> {
        Ok(self.0.lock().tables.0[table as usize].get(key).map(|value| value[..].into()))
    }

    fn scan(&self, table: Table, range: KeyRange) -> Scan {
        let content = self.0.lock();
        let found = content.tables.0[table as usize].range(range);
        let found: Vec<_> = found.map(|(k, v)| Ok((k[..].into(), v[..].into()))).collect();
        Box::new(found.into_iter())
    }

    fn write(&self, batch: Batch) -> StoreResult<()> {
        self.1.change(false)?;
        let mut content = self.0.lock();
        let undo = content.tables.apply(batch);
        content.undo.push(undo);
        Ok(())
    }

    fn sync(&self) -> StoreResult<()> {
        self.1.change(true)?;
        let mut content = self.0.lock();
        content.lacks_writes = false;
        if std::mem::take(&mut content.failure_unreported) {
            content.hole = Some(0);
            return Err(io::Error::other("a write failed").into());
        }
        if content.hole.is_none() {
            content.undo.clear();
        }
        Ok(())
    }

    fn lacks_writes(&self) -> bool {
        self.0.lock().lacks_writes
    }

    fn snapshot(&self) -> Box<dyn Engine> {
        let content = Content { tables: self.0.lock().tables.clone(), ..Content::default() };
        Box::new(Self(Arc::new(Mutex::new(content)), self.1.clone()))
    }
}
