//! The callers' access to the state machine.

use std::{
    any::Any,
    net::{IpAddr, SocketAddr},
    panic::resume_unwind,
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use parking_lot::{Mutex, MutexGuard};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use strew_wire::{
    Discv5Event, Family, Link, LinkConfig, NodeId, Peer, Transport, WeakLink,
    clock::{self, Clock},
};
use tokio::sync::{Notify, Semaphore, mpsc, oneshot, watch};

use super::{
    bans::BanList,
    delivery::MAX_DELIVERY_BYTES,
    flows::Flows,
    inbox::Inboxes,
    shared::{Shared, read_time},
    startup::{ApplyUpdates, create_view},
};
use crate::{
    config::{Config, ConfigError},
    events::{EventBus, NodeEvent},
    metrics::Recorder,
    protocol::{
        environment::{OperationId, Time},
        operation::{Operation, PrepareViewOperation},
        quota::TrafficQuotas,
        state::NodeState,
        subscriptions::Relay,
    },
    types::reachability::Reachability,
};

/// Cheap to clone. Operations make progress only while [`run_driver`](super::run_driver) runs.
#[derive(Clone)]
pub(crate) struct Handle {
    pub(super) shared: Arc<Shared>,
    pub(crate) link: Link,
}

/// A [`Handle`] that does not keep the node's state or transport alive.
#[derive(Clone)]
pub(crate) struct WeakHandle(Weak<Shared>, WeakLink);

impl WeakHandle {
    pub(crate) fn upgrade(&self) -> Option<Handle> {
        Some(Handle { shared: self.0.upgrade()?, link: self.1.upgrade()? })
    }
}

impl Handle {
    /// Creates the state machine, and starts its link.
    pub(crate) fn new(
        transport: Arc<dyn Transport>,
        mut config: Config,
        relays: mpsc::UnboundedSender<Relay>,
        apply_updates: ApplyUpdates<'_>,
    ) -> Result<Self, ConfigError> {
        let mut rng = StdRng::from_seed(match config.seed {
            Some(seed) => StdRng::seed_from_u64(seed).random(),
            None => rand::random(),
        });
        let clock = config.clock.unwrap_or_else(Clock::start);
        let now = read_time(clock);
        let (bans, events) = (Arc::<BanList>::default(), Arc::<EventBus>::default());
        let (view, reachability) =
            create_view(&transport, &config, bans.clone(), apply_updates, now.monotonic)?;
        config.family = Some(view.get_family());
        let link_config = LinkConfig {
            family: view.get_dial_family(),
            connections: config.connections,
            receive_buffer: config.receive_buffer,
            first_exchange_id: rng.random(),
            max_upload_rate: config.max_upload_rate,
            max_download_rate: config.max_download_rate,
        };
        let mut state = NodeState::new(&config, view, reachability, rng, now)?;
        state.restore_records(std::mem::take(&mut config.records), now);
        // The host may keep the store, which must not keep the event streams open.
        let bus = Arc::downgrade(&events);
        config.store.set_expiry_listener(Arc::new(move |keys| {
            bus.upgrade().inspect(|bus| bus.send_keys(keys, |keys| NodeEvent::Expired { keys }));
        }));
        let shared = Arc::new(Shared {
            clock,
            state: Mutex::new(state),
            traffic_quotas: Mutex::new(TrafficQuotas::new(config.budgets)),
            callers: Mutex::default(),
            wake: Notify::new(),
            has_joined: watch::Sender::new(
                config.refresh.is_none() && reachability != Reachability::Checking,
            ),
            pins_changed: Notify::new(),
            bans,
            events,
            recorder: Recorder::new(),
            inboxes: Inboxes::default(),
            relays,
            delivery_buffer: Semaphore::new(MAX_DELIVERY_BYTES),
            link: OnceLock::new(),
            config,
        });
        let link = Link::new(transport, shared.clone(), &link_config);
        shared.link.get_or_init(|| link.downgrade());
        Ok(Self { shared, link })
    }

    pub(crate) fn downgrade(&self) -> WeakHandle {
        WeakHandle(Arc::downgrade(&self.shared), self.link.downgrade())
    }

    pub(crate) fn get_event_bus(&self) -> &EventBus {
        &self.shared.events
    }

    pub(crate) fn get_inboxes(&self) -> &Inboxes {
        &self.shared.inboxes
    }

    pub(crate) fn get_recorder(&self) -> &Recorder {
        &self.shared.recorder
    }

    pub(crate) fn get_config(&self) -> &Config {
        &self.shared.config
    }

    /// Whether the node has been shut down.
    pub(crate) fn is_stopped(&self) -> bool {
        self.shared.callers.lock().is_stopped
    }

    pub(crate) fn get_clock(&self) -> Clock {
        self.shared.clock
    }

    pub(crate) fn read_time(&self) -> Time {
        self.shared.read_time()
    }

    /// Notified when a pin may be due for renewal.
    pub(crate) fn get_pin_notifier(&self) -> &Notify {
        &self.shared.pins_changed
    }

    /// Locks the state, for a read or for a change that causes no output.
    pub(crate) fn lock_state(&self) -> MutexGuard<'_, NodeState> {
        self.shared.state.lock()
    }

    /// Applies `update` to the state, and has the driver task poll it.
    pub(crate) fn update_state<T>(&self, update: impl FnOnce(&mut NodeState) -> T) -> T {
        let result = update(&mut self.lock_state());
        self.shared.wake.notify_one();
        result
    }

    /// Runs `operation`, and returns it with its result. Dropping the future cancels it.
    pub(crate) async fn run_operation<O: Operation>(&self, operation: O) -> O {
        let (sender, receiver) = oneshot::channel();
        let (id, is_stopped) = self.update_state(|state| {
            let (id, mut callers) =
                (state.start_operation(Box::new(operation)), self.shared.callers.lock());
            callers.waiting.insert(id, sender);
            (id, callers.is_stopped)
        });
        let guard = CancelGuard { handle: self, id };
        if is_stopped {
            self.end_operations();
        }
        let result = receiver.await.expect("a sender is removed only to send, or by the guard");
        let operation: Box<dyn Any + Send> = result.unwrap_or_else(|panic| resume_unwind(panic));
        std::mem::forget(guard);
        *operation.downcast().expect("an id is used for one operation")
    }

    /// Imports the host's peers, and waits for the join if the view has no usable peer.
    pub(crate) async fn prepare_view(&self, deadline: Option<Instant>) {
        self.run_operation(PrepareViewOperation::new(deadline)).await;
    }

    pub(crate) async fn wait_until_joined(&self) {
        // `self` owns the sender, so this cannot fail.
        _ = self.shared.has_joined.subscribe().wait_for(|has_joined| *has_joined).await;
    }

    pub(crate) fn note_address(&self, peer: NodeId, ip: IpAddr, port: Option<u16>) {
        let source = port.map(|port| SocketAddr::new(ip, port));
        let source = source.filter(|source| Some(Family::of(*source)) == self.get_config().family);
        self.shared.traffic_quotas.lock().note_address(peer, ip, source);
    }

    pub(crate) fn add_peers(&self, peers: impl IntoIterator<Item = Peer>) -> usize {
        let peers = Vec::from_iter(peers.into_iter().filter(Peer::verify).map(|peer| (peer, true)));
        self.lock_state().view.add_host_peers(peers, clock::now())
    }

    pub(crate) fn ban_peer(&self, peer: NodeId, duration: Duration) {
        self.shared.bans.insert_ban(peer, duration);
        if !duration.is_zero() {
            self.lock_state().view.remove_peer(&peer);
        }
    }

    /// Returns `event` unless it is a strew request.
    pub(crate) fn handle_discv5_event<E: Discv5Event>(&self, event: E) -> Option<E> {
        let event = event.claim_request().map(|inbound| self.link.receive(inbound)).err()?;
        if let Some(session) = event.get_session() {
            self.note_address(session.id, session.address.ip(), Some(session.address.port()));
            // A newer record without the entry removes a known peer from the view.
            let is_relevant = if session.has_entry {
                self.get_config().discovery
            } else {
                self.lock_state().view.get(&session.id).is_some()
            };
            if is_relevant {
                self.add_peers(event.read_session_record());
            }
        }
        Some(event)
    }

    pub(crate) fn start_publishing(&self) {
        let (link, now) = (Flows::new(self.link.clone()), self.read_time());
        self.update_state(|state| state.start_publishing(&link, now));
    }

    /// Called after the driver task has stopped. Running and later operations then return their
    /// partial results immediately.
    pub(crate) fn end_operations(&self) {
        self.shared.callers.lock().is_stopped = true;
        self.shared.has_joined.send_replace(true);
        let (link, now) = (Flows::new(self.link.clone()), self.read_time());
        let operations = self.lock_state().end_operations(&link, now);
        operations
            .into_iter()
            .for_each(|(id, operation)| self.shared.deliver_result(id, Ok(operation)));
    }
}

/// Cancels an operation when dropped.
struct CancelGuard<'a> {
    handle: &'a Handle,
    id: OperationId,
}

impl Drop for CancelGuard<'_> {
    fn drop(&mut self) {
        // A large operation is freed after the lock is released.
        let _operation = self.handle.update_state(|state| {
            let mut callers = self.handle.shared.callers.lock();
            callers.waiting.remove(&self.id);
            callers.cancelled.push(self.id);
            state.cancel_operation(self.id)
        });
    }
}
