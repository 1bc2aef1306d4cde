//! Going through a tree on the MDS, with the next page always on its way.

use futures_util::{StreamExt, stream};
use plait_proto::quota::{GetQuotas, Quota};
use plait_proto::search::Search;
use plait_proto::walk::{Find, Finding, Finds, Walk, Walked};
use plait_proto::{FsError, FsResult};
use tokio::sync::oneshot;

use crate::Client;

/// Files that are being written, and are asked after together.
const AT_ONCE: usize = 32;

pub struct Walker {
    client: Client,
    call: Walk,
    next: oneshot::Receiver<FsResult<Walked>>,
}

impl Walker {
    /// The finds of the next page, none of them unsure, and the walker if more follow.
    pub async fn page(self) -> FsResult<(Finds, Option<Self>)> {
        let Self { client, call, next } = self;
        let Walked { mut finds, trail } = next.await.map_err(|_| FsError::Interrupted)??;
        let rest = trail.is_some().then(|| client.walk(Walk { trail, ..call.clone() }));
        if !finds.are_sure() {
            let settled =
                finds.into_vec()?.into_iter().map(|find| client.settle(find, &call.search));
            let settled = stream::iter(Vec::from_iter(settled)).buffered(AT_ONCE);
            finds = settled.collect::<Vec<_>>().await.into_iter().flatten().collect();
        }
        Ok((finds, rest))
    }
}

impl Client {
    pub fn walk(&self, call: Walk) -> Walker {
        let ((page, next), client, sent) = (oneshot::channel(), self.clone(), call.clone());
        self.start(
            async move { _ = page.send(client.ask(&sent).await.map(|answer| answer.reply)) },
        );
        Walker { client: self.clone(), call, next }
    }

    async fn settle(&self, find: Find, search: &Search) -> Option<Find> {
        let Finding::Unsure(ino) = find.what else { return Some(find) };
        let what = match self.getattr(ino).await.map(|described| described.attr) {
            Ok(attr) => {
                search.judge(&find.path, attr.kind(), Some(&attr)).filter(|it| it.report)?;
                Finding::of(&attr, search)
            }
            Err(FsError::Stale) => return None,
            Err(error) => Finding::Failed(error),
        };
        Some(Find { what, ..find })
    }

    pub async fn quotas(&self, call: GetQuotas) -> FsResult<Vec<Quota>> {
        Ok(self.ask(&call).await?.reply)
    }
}
