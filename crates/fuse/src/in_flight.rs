//! A count of the calls of one kind that are under way.

use std::sync::Arc;

#[derive(Default)]
pub(crate) struct InFlight(Arc<()>);

/// Its call counts until this is dropped.
pub(crate) struct Counted {
    _share: Arc<()>,
}

impl InFlight {
    pub(crate) fn begin(&self) -> Counted {
        Counted { _share: self.0.clone() }
    }

    pub(crate) fn any(&self) -> bool {
        Arc::strong_count(&self.0) > 1
    }
}
