//! What the driver task, the link's service and the callers share.

use std::{
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use bytes::Bytes;
use foldhash::{HashMap, HashSet};
use parking_lot::Mutex;
use strew_wire::{
    Key, WeakLink,
    clock::{self, Clock},
};
use tokio::{
    sync::{Notify, Semaphore, mpsc, oneshot, watch},
    time::timeout,
};

use super::{
    bans::BanList, delivery::Deliverer, inbox::Inboxes, peer_jobs::run_peer_job,
    sample_jobs::run_sample_job,
};
use crate::{
    config::Config,
    events::EventBus,
    metrics::Recorder,
    protocol::{
        environment::{OperationId, Time},
        job::{Job, JobResult},
        operation::Operation,
        quota::TrafficQuotas,
        state::NodeState,
        subscriptions::Relay,
    },
};

/// A finished operation, or the panic of one of its jobs.
pub(super) type OperationResult = thread::Result<Box<dyn Operation>>;

pub(super) struct Shared {
    pub(super) config: Config,
    pub(super) clock: Clock,
    pub(super) state: Mutex<NodeState>,
    /// Separate from the state, because the host's event loop reads it for every request and must
    /// not wait for routing.
    pub(super) traffic_quotas: Mutex<TrafficQuotas>,
    pub(super) callers: Mutex<Callers>,
    /// Wakes the driver task after an input that it has not passed to the state itself.
    pub(super) wake: Notify,
    pub(super) has_joined: watch::Sender<bool>,
    pub(super) pins_changed: Notify,
    pub(super) bans: Arc<BanList>,
    pub(super) events: Arc<EventBus>,
    pub(super) recorder: Recorder,
    pub(super) inboxes: Inboxes,
    /// The state limits the keys that are relayed, and so the length of this queue.
    pub(super) relays: mpsc::UnboundedSender<Relay>,
    /// One permit per byte of the values that are being delivered.
    pub(super) delivery_buffer: Semaphore,
    /// The link owns this struct as its service.
    pub(super) link: OnceLock<WeakLink>,
}

#[derive(Default)]
pub(super) struct Callers {
    pub(super) waiting: HashMap<OperationId, oneshot::Sender<OperationResult>>,
    /// The operations whose callers have been dropped, and whose flows are still open.
    pub(super) cancelled: Vec<OperationId>,
    /// Whether the driver task has been stopped.
    pub(super) is_stopped: bool,
}

impl Shared {
    pub(super) fn read_time(&self) -> Time {
        read_time(self.clock)
    }

    pub(super) async fn run_job(&self, job: Job) -> JobResult {
        match job {
            Job::Sample(job) => {
                let report_stored = |keys: &[Key]| self.inboxes.report_stored(keys);
                run_sample_job(job, &self.config, &self.events, report_stored, || self.clock.now())
                    .await
            }
            Job::SendDelivery(delivery) => {
                if let Some(link) = self.link.get().and_then(WeakLink::upgrade) {
                    let (store, quotas) = (&*self.config.store, &self.traffic_quotas);
                    let (buffer, now) = (&self.delivery_buffer, self.clock.now());
                    Box::pin(
                        Deliverer { link, store, quotas, buffer, now }.send_delivery(delivery),
                    )
                    .await;
                }
                JobResult::Done
            }
            Job::ReceiveDelivery(sender, deliver) => {
                let values = deliver.values.into_iter().map(Bytes::from);
                self.inboxes.dispatch_arrivals(Some(sender), &deliver.keys, values);
                JobResult::Done
            }
            Job::WaitForSamples(keys, max_delay) => {
                Box::pin(self.wait_for_samples(keys, max_delay)).await;
                JobResult::Done
            }
            Job::Peer(job) => {
                let link = self.link.get().and_then(WeakLink::upgrade);
                // Boxed, so that it does not enlarge the future of every sample request.
                Box::pin(run_peer_job(job, link, self.config.network)).await
            }
        }
    }

    async fn wait_for_samples(&self, keys: Vec<Key>, max_delay: Duration) {
        // The inbox is opened before the store is read, so that no sample arrives in between.
        let mut inbox = self.inboxes.open_inbox(&keys);
        let sizes = self.config.store.sizes(&keys, self.clock.now()).await.unwrap_or_default();
        let missing = keys.into_iter().zip(sizes).filter(|(_, size)| size.is_none());
        let mut missing = HashSet::from_iter(missing.map(|(key, _)| key));
        let receive_all = async {
            while !missing.is_empty()
                && let Some(arrival) = inbox.arrivals.recv().await
            {
                if arrival.sender.is_none() {
                    missing.remove(&arrival.key);
                }
            }
        };
        _ = timeout(max_delay, receive_all).await;
    }

    pub(super) fn deliver_result(&self, id: OperationId, result: OperationResult) {
        let caller = self.callers.lock().waiting.remove(&id);
        // The send fails only if the caller is being dropped.
        _ = caller.map(|caller| caller.send(result));
    }
}

pub(super) fn read_time(clock: Clock) -> Time {
    Time { monotonic: clock::now(), wall: clock.now() }
}
