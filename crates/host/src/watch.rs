//! A value that tasks can wait on.

use parking_lot::RwLock;
use tokio::sync::Notify;

/// Waiters are woken in the order that they came.
#[derive(Default)]
pub struct Watch<T> {
    value: RwLock<T>,
    changed: Notify,
}

impl<T> Watch<T> {
    pub fn new(value: T) -> Self {
        Self { value: RwLock::new(value), changed: Notify::new() }
    }

    pub fn read<R>(&self, look: impl FnOnce(&T) -> R) -> R {
        look(&self.value.read())
    }

    /// Wakes every waiter, whether or not `change` changes anything.
    pub fn update<R>(&self, change: impl FnOnce(&mut T) -> R) -> R {
        let result = change(&mut self.value.write());
        self.changed.notify_waiters();
        result
    }

    pub fn replace(&self, value: T) -> T {
        self.update(|old| std::mem::replace(old, value))
    }

    /// Calls `find` now and after each update, until it finds something.
    pub async fn wait_for<R>(&self, mut find: impl FnMut(&T) -> Option<R>) -> R {
        loop {
            let changed = self.changed.notified();
            if let Some(found) = self.read(&mut find) {
                return found;
            }
            changed.await;
        }
    }
}
