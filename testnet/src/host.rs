//! One member of a network.

use std::sync::{Arc, OnceLock};

use discv5::Discv5;
use parking_lot::Mutex;
use strew::{Config, Inbound, MemoryStore, Node, NodeId, Peer, SampleStore, Transport, Validator};
use strew_sim::{AccessLink, Endpoint};
use tokio::task::JoinSet;

use crate::{
    dispatch::{self, Interceptor},
    error::Error,
    udp,
};

/// The transport of a host: a discv5 service or a simulated endpoint.
pub(crate) enum HostTransport {
    Real(udp::Service),
    Simulated(Arc<Endpoint>),
}

/// One member of a [`Testnet`](crate::Testnet).
pub struct Host {
    record: Peer,
    first_record: Peer,
    store: Arc<MemoryStore>,
    pub(crate) access_link: AccessLink,
    /// The store and the content validator of its node, which baselines use too.
    pub(crate) sample_store: Arc<dyn SampleStore>,
    pub(crate) validator: Arc<dyn Validator>,
    /// The name of its role, if it is Byzantine.
    byzantine_role: OnceLock<&'static str>,
    /// `None` once it has stopped.
    running: Mutex<Option<RunningState>>,
}

struct RunningState {
    port: HostTransport,
    node: Option<Node>,
    /// Starts the node, if its start was deferred.
    deferred_start: Option<Box<dyn FnOnce() -> Option<Node> + Send>>,
    interceptor: Arc<Interceptor>,
    tasks: JoinSet<()>,
}

impl HostTransport {
    pub(crate) fn get_transport(&self) -> Arc<dyn Transport> {
        match self {
            Self::Real(service) => service.transport.clone(),
            Self::Simulated(endpoint) => endpoint.clone(),
        }
    }
}

impl Host {
    pub(crate) fn new(
        port: HostTransport,
        first_record: Peer,
        access_link: AccessLink,
        store: Arc<MemoryStore>,
        config: &Config,
    ) -> Self {
        let (record, interceptor) = (port.get_transport().local(), Arc::default());
        let running = RunningState {
            port,
            node: None,
            deferred_start: None,
            interceptor,
            tasks: JoinSet::new(),
        };
        Self {
            record,
            first_record,
            store,
            access_link,
            sample_store: config.store.clone(),
            validator: config.validators.first().cloned().unwrap_or(Arc::new(strew::ContentHash)),
            byzantine_role: OnceLock::new(),
            running: Mutex::new(Some(running)),
        }
    }

    /// Its node id.
    pub fn get_id(&self) -> NodeId {
        *self.record.id()
    }

    /// Its record, as it was at the start.
    pub fn record(&self) -> &Peer {
        &self.record
    }

    /// Its default sample store, which is unused if its `Config` sets another.
    pub fn get_store(&self) -> &Arc<MemoryStore> {
        &self.store
    }

    /// Whether it is running, advertises the strew entry, and is not Byzantine.
    pub fn is_participant(&self) -> bool {
        self.record.entry().is_some() && self.byzantine_role.get().is_none() && self.is_running()
    }

    /// Whether it is a participant that accepts unsolicited packets, which means that it has no
    /// NAT.
    pub(crate) fn is_reachable_participant(&self) -> bool {
        self.is_participant() && !self.access_link.has_nat
    }

    pub(crate) fn is_running(&self) -> bool {
        self.running.lock().is_some()
    }

    pub(crate) fn get_role_name(&self) -> &'static str {
        let honest_role = if self.record.entry().is_some() { "participant" } else { "plain" };
        self.byzantine_role.get().copied().unwrap_or(honest_role)
    }

    pub(crate) fn get_region_name(&self) -> &'static str {
        self.access_link.get_region_name()
    }

    /// The bytes of the values in its store.
    pub(crate) fn count_stored_bytes(&self) -> u64 {
        let usage = self.store.usage();
        usage.bytes - usage.samples * MemoryStore::OVERHEAD as u64
    }

    /// Its node, unless it has stopped or is plain.
    pub fn try_get_node(&self) -> Option<Node> {
        let mut running = self.running.lock();
        let running = running.as_mut()?;
        if let Some(start) = running.deferred_start.take() {
            running.node = start();
        }
        running.node.clone()
    }

    /// Passes every request to `intercept` first. The node receives those that it returns. Only the
    /// first call for a host has an effect.
    pub(crate) fn set_interceptor(
        &self,
        intercept: impl Fn(Inbound) -> Option<Inbound> + Send + Sync + 'static,
    ) {
        if let Some(running) = &*self.running.lock() {
            running.interceptor.get_or_init(|| Box::new(intercept));
        }
    }

    /// Makes `handler` respond to every request instead of the node.
    pub(crate) fn make_byzantine(
        &self,
        role: &'static str,
        handler: impl Fn(Inbound) + Send + Sync + 'static,
    ) {
        self.byzantine_role.get_or_init(|| role);
        self.set_interceptor(move |inbound| {
            handler(inbound);
            None
        });
    }

    /// Its ENR from before the strew entry was added.
    pub(crate) fn get_first_record(&self) -> &Peer {
        &self.first_record
    }

    /// Its simulated endpoint. `None` if it is real or has stopped.
    pub fn get_endpoint(&self) -> Option<Arc<Endpoint>> {
        match &self.running.lock().as_ref()?.port {
            HostTransport::Simulated(endpoint) => Some(endpoint.clone()),
            HostTransport::Real(_) => None,
        }
    }

    /// Its transport. `None` if it has stopped.
    pub fn get_transport(&self) -> Option<Arc<dyn Transport>> {
        Some(self.running.lock().as_ref()?.port.get_transport())
    }

    pub(crate) fn get_discv5(&self) -> Option<Arc<Discv5>> {
        match &self.running.lock().as_ref()?.port {
            HostTransport::Real(service) => Some(service.discv5.clone()),
            HostTransport::Simulated(_) => None,
        }
    }

    /// A stopped host with the same records and an empty store.
    pub(crate) fn create_tombstone(&self) -> Self {
        let store = Arc::new(MemoryStore::default());
        Self {
            record: self.record.clone(),
            first_record: self.first_record.clone(),
            sample_store: store.clone(),
            store,
            access_link: self.access_link,
            validator: Arc::new(strew::ContentHash),
            byzantine_role: self.byzantine_role.clone(),
            running: Mutex::new(None),
        }
    }

    pub(crate) fn stop(&self) {
        let _stopped = self.running.lock().take();
    }

    /// Gives the host the initial peers from `table`, and starts its node if `config` is `Some`.
    pub(crate) async fn start_node(
        self: &Arc<Self>,
        config: Option<Config>,
        table: impl FnOnce() -> Vec<Peer> + Send + 'static,
    ) -> Result<(), Error> {
        let Some(mut running) = self.running.lock().take() else { return Ok(()) };
        let transport = running.port.get_transport();
        match (&running.port, config) {
            (HostTransport::Real(service), config) => {
                service.fill_table(table().iter());
                if let Some(config) = config {
                    let (events, node) =
                        (service.open_event_stream().await?, Node::new(transport, config)?);
                    running.tasks.spawn(dispatch::run_event_loop(
                        events,
                        node.clone(),
                        running.interceptor.clone(),
                    ));
                    running.node = Some(node);
                }
            }
            (HostTransport::Simulated(endpoint), Some(config)) => {
                let host = Arc::downgrade(self);
                dispatch::install_listener(
                    endpoint,
                    move || host.upgrade()?.try_get_node(),
                    Arc::downgrade(&running.interceptor),
                );
                running.deferred_start = Some(Box::new(move || {
                    let node = Node::new(transport, config).ok()?;
                    node.add_peers(table());
                    Some(node)
                }));
            }
            (HostTransport::Simulated(_), None) => {}
        }
        *self.running.lock() = Some(running);
        Ok(())
    }

    pub(crate) async fn join_network(
        self: &Arc<Self>,
        config: Option<Config>,
        bootnode: Peer,
    ) -> Result<(), Error> {
        self.start_node(config, move || vec![bootnode]).await?;
        self.wait_until_joined().await
    }

    pub(crate) async fn wait_until_joined(&self) -> Result<(), Error> {
        if let Some(node) = self.try_get_node() {
            node.joined().await;
            return Ok(());
        }
        let Some(discv5) = self.get_discv5() else { return Ok(()) };
        discv5
            .find_node(enr::NodeId::new(&self.get_id().0))
            .await
            .map(drop)
            .map_err(udp::convert_discv5_error)
    }
}
