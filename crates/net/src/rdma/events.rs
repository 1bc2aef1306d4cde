//! An adapter's asynchronous events. They come on one descriptor for the whole process, and
//! destroying a queue waits until its events are acknowledged, so a thread of its own reads them.

#![allow(unsafe_code)]

use std::io;
use std::mem::MaybeUninit;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rdma_sys::ibv_event_type::*;
use rdma_sys::{ibv_ack_async_event, ibv_async_event, ibv_get_async_event};
use rustc_hash::FxHashMap;

use super::cm::Id;
use super::endpoint::Endpoint;
use super::verbs::{Context, check};
use crate::NetError;

/// Lives as long as the process.
pub(super) struct Adapter {
    pub(super) context: Context,
    pub(super) name: String,
    /// By the address of the queue pair.
    endpoints: Mutex<FxHashMap<usize, Weak<Endpoint>>>,
}

impl Adapter {
    pub(super) fn of(id: &Id) -> Result<Arc<Self>, NetError> {
        static ADAPTERS: Mutex<Vec<Arc<Adapter>>> = Mutex::new(Vec::new());
        let mut adapters = ADAPTERS.lock();
        if let Some(adapter) = adapters.iter().find(|a| a.context.get() == id.context()) {
            return Ok(adapter.clone());
        }
        let failed = |cause: io::Error| NetError::NoRdmaDevice { cause: cause.to_string() };
        // SAFETY: the id is live.
        let context = unsafe { Context::pin(id.context()) }.map_err(failed)?;
        let adapter = Arc::new(Self { name: context.name(), context, endpoints: Mutex::default() });
        let watched = adapter.clone();
        let thread = std::thread::Builder::new().name("rdma-events".to_owned());
        thread.spawn(move || watched.watch()).map_err(failed)?;
        adapters.push(adapter.clone());
        Ok(adapter)
    }

    pub(super) fn add(&self, queue_pair: usize, endpoint: &Arc<Endpoint>) {
        self.endpoints.lock().insert(queue_pair, Arc::downgrade(endpoint));
    }

    /// Must come before the queue pair is destroyed, and its address is free for another.
    pub(super) fn remove(&self, queue_pair: usize) {
        self.endpoints.lock().remove(&queue_pair);
    }

    fn watch(&self) {
        loop {
            match self.handle_next() {
                Err(cause) if cause.kind() != io::ErrorKind::Interrupted => {
                    return self.break_down(&format!("its events cannot be read: {cause}"));
                }
                _ => {}
            }
        }
    }

    fn handle_next(&self) -> io::Result<()> {
        let mut event = MaybeUninit::<ibv_async_event>::zeroed();
        let event = event.as_mut_ptr();
        // SAFETY: contexts are never closed. The kind is read as a number, since a newer library
        // may know kinds that the enum lacks, and the union's members are plain bytes.
        let (kind, queue_pair, port) = unsafe {
            check(ibv_get_async_event(self.context.get(), event))?;
            let kind = (&raw const (*event).event_type).cast::<u32>().read();
            (kind, (*event).element.qp as usize, (*event).element.port_num)
        };
        // Looked up while the queue pair cannot be destroyed, but used only once it can: this
        // thread may turn out to be the endpoint's last owner.
        let endpoint = self.endpoints.lock().get(&queue_pair).cloned();
        // SAFETY: the event came from the call above, and is acknowledged once.
        unsafe { ibv_ack_async_event(event) };
        let endpoint = endpoint.and_then(|endpoint| endpoint.upgrade());

        let is = |kinds: &[u32]| kinds.contains(&kind);
        let name = &self.name;
        if is(&[IBV_EVENT_QP_LAST_WQE_REACHED as u32]) {
            endpoint.inspect(|endpoint| endpoint.on_last_receive());
        } else if is(&[IBV_EVENT_COMM_EST as u32]) {
            endpoint.inspect(|endpoint| endpoint.on_early_data());
        } else if is(
            &[IBV_EVENT_QP_FATAL, IBV_EVENT_QP_REQ_ERR, IBV_EVENT_QP_ACCESS_ERR].map(|k| k as u32)
        ) {
            endpoint.inspect(|endpoint| endpoint.fail("the adapter failed the queue pair"));
        } else if is(&[IBV_EVENT_PORT_ERR as u32]) {
            tracing::warn!("port {port} of {name} is down");
            for endpoint in self.all().iter().filter(|e| i32::from(e.port) == port) {
                endpoint.fail("the adapter's port went down");
            }
        } else if is(&[IBV_EVENT_PORT_ACTIVE as u32]) {
            tracing::info!("port {port} of {name} is up");
        } else if is(
            &[IBV_EVENT_DEVICE_FATAL, IBV_EVENT_CQ_ERR, IBV_EVENT_SRQ_ERR].map(|k| k as u32)
        ) {
            self.break_down(&format!("it reported fatal event {kind}"));
        } else {
            tracing::debug!("{name} reported event {kind}");
        }
        Ok(())
    }

    fn break_down(&self, cause: &str) {
        tracing::error!("the RDMA device {} has failed: {cause}; see the kernel's log", self.name);
        for endpoint in self.all().iter().filter(|endpoint| !endpoint.shard.is_broken()) {
            endpoint.shard.condemn("the adapter has failed");
        }
    }

    fn all(&self) -> Vec<Arc<Endpoint>> {
        self.endpoints.lock().values().filter_map(Weak::upgrade).collect()
    }
}
