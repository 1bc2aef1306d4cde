//! Requests from the MDS.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock, Weak};

use futures_util::future::join_all;
use plait_net::{Request, Service};
use plait_proto::callback::{Accessed, Disallow, Glimpse, Lost, NewRegime, Recall};
use plait_proto::size::Resized;
use plait_proto::{Attr, Call, FsError, Ino, Lease};

use crate::{Client, Shared};

#[derive(Default)]
pub(crate) struct Callbacks(OnceLock<Weak<Shared>>);

impl Callbacks {
    pub(crate) fn bind(&self, client: &Client) {
        self.0.get_or_init(|| Arc::downgrade(&client.0));
    }
}

impl Service for Callbacks {
    fn handle(self: Arc<Self>, request: Request) {
        let Some(client) = self.0.get().and_then(Weak::upgrade).map(Client) else {
            return request.fail(FsError::Evicted);
        };
        match request.op() {
            Recall::OP => {
                let result = request.decode().map(|Recall { grants, purging }| {
                    if purging {
                        *client.returns.purge_seen.lock() = Some(plait_host::Instant::now());
                    }
                    client.counters.recalls.fetch_add(grants.len() as u64, Relaxed);
                    for (ino, grant) in grants {
                        client.recalled(client.table.get(ino), grant);
                    }
                });
                request.reply::<Recall>(result);
            }
            Glimpse::OP => client.clone().start(async move {
                match request.decode() {
                    Ok(Glimpse(ino)) => request.reply::<Glimpse>(Ok(client.glimpse(ino).await)),
                    Err(error) => request.fail(error),
                }
            }),
            Resized::OP => client.clone().start(async move {
                match request.decode() {
                    Ok(call) => request.reply::<Resized>(Ok(client.resized(call).await)),
                    Err(error) => request.fail(error),
                }
            }),
            Accessed::OP => {
                let result = request.decode().map(|Accessed(atimes)| {
                    let now = client.table.clock.now();
                    for (ino, time) in atimes {
                        let Some(node) = client.table.peek(ino) else { continue };
                        if node
                            .state
                            .lock()
                            .attr
                            .as_mut()
                            .is_some_and(|attr| attr.accessed(time, now))
                        {
                            client.attr_changed(ino);
                        }
                    }
                });
                request.reply::<Accessed>(result);
            }
            Lost::OP => {
                let result = request.decode().map(|Lost(losses)| {
                    losses.into_iter().for_each(|(ino, lost)| client.heard_of_loss(ino, lost));
                });
                request.reply::<Lost>(result);
            }
            NewRegime::OP => {
                let result = request.decode().map(|NewRegime(regime)| client.learn_regime(regime));
                request.reply::<NewRegime>(result);
            }
            Disallow::OP => client.clone().start(async move {
                let inos = match request.decode() {
                    Ok(Disallow(inos)) => inos,
                    Err(error) => return request.fail(error),
                };
                join_all(Vec::from_iter(inos.into_iter().map(|ino| client.disallow(ino)))).await;
                request.reply::<Disallow>(Ok(()));
            }),
            unknown => request.fail(FsError::UnknownOperation(unknown)),
        }
    }
}

impl Client {
    async fn glimpse(&self, ino: Ino) -> Option<Attr> {
        let node = self.table.peek(ino)?;
        self.review(&node);
        {
            let state = node.state.lock();
            if state.lease == Some(Lease::Exclusive) {
                return state.view();
            }
        }
        // We are done with it. Once the MDS knows, the asker can have a lease.
        self.returns.drain().await;
        None
    }
}
