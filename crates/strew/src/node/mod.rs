//! The node: the public API over the driver.

mod files;
mod pins;
mod samples;

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use parking_lot::Mutex;
use strew_wire::{Inbound, NodeId, Peer, Transport, clock};
use tokio::{sync::mpsc, task::JoinSet};
use tokio_util::task::TaskTracker;

use crate::{
    config::{Config, ConfigError},
    deadline::compute_deadline,
    driver::{ApplyUpdates, Handle, run_driver},
    pin::PinManager,
    protocol::{
        operation::{Discovery, RefreshOperation, WarmUpOperation},
        view::{Contact, PeerStatus},
    },
    repair::{check_neighbours, run_repair},
    samples::{Calls, run_relays},
    store::flush_guard::FlushGuard,
    types::{
        peers::{PeerInfo, WarmUp},
        reachability::Reachability,
    },
};

/// A strew node. Cheap to clone. When the last clone is dropped, its tasks end and its port is freed.
#[derive(Clone)]
pub struct Node {
    pub(crate) handle: Handle,
    pins: Arc<PinManager>,
    calls: Arc<Calls>,
    pub(crate) tasks: Arc<Mutex<JoinSet<()>>>,
    pub(crate) binding: Arc<Binding>,
    flush_guard: Arc<FlushGuard>,
}

/// The socket addresses and the tasks of a `Discv5` that the node owns.
#[derive(Default)]
pub(crate) struct Binding {
    pub(crate) addresses: Vec<SocketAddr>,
    pub(crate) tasks: TaskTracker,
}

impl fmt::Debug for Node {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Node").field("local", &self.local()).finish_non_exhaustive()
    }
}

/// Life cycle and peers.
impl Node {
    /// Starts a node on any [`Transport`], on the current tokio runtime. The host passes it
    /// incoming requests with [`Node::receive`].
    pub fn new(transport: Arc<dyn Transport>, config: Config) -> Result<Self, ConfigError> {
        Self::start_tasks(transport, config, &mut || Ok(()))
    }

    pub(crate) fn start_tasks(
        transport: Arc<dyn Transport>,
        config: Config,
        apply_updates: ApplyUpdates<'_>,
    ) -> Result<Self, ConfigError> {
        config.check()?;
        let (relay_sender, relays) = mpsc::unbounded_channel();
        let handle = Handle::new(transport, config, relay_sender, apply_updates)?;
        let (pins, mut tasks) = (Arc::new(PinManager::new(handle.clone())), JoinSet::new());
        tasks.spawn(run_driver(handle.clone()));
        tasks.spawn(run_relays(handle.clone(), relays));
        tasks.spawn(pins.clone().run_renewal());
        if handle.get_config().refresh.is_some() {
            tasks.spawn(run_repair(handle.clone()));
        }
        let flush_guard = Arc::new(FlushGuard::new(handle.get_config().store.clone()));
        Ok(Self {
            flush_guard,
            handle,
            pins,
            calls: Arc::default(),
            tasks: Arc::new(Mutex::new(tasks)),
            binding: Arc::default(),
        })
    }

    /// Stops the node's tasks, flushes its store, and releases its `Discv5`. The port of a bound node
    /// is free when this returns. Running operations return their partial results.
    pub async fn shutdown(&self) {
        let mut tasks = std::mem::take(&mut *self.tasks.lock());
        tasks.shutdown().await;
        self.handle.end_operations();
        self.pins.abandon_loading();
        self.handle.link.shutdown().await;
        self.handle.link.transport().close();
        self.flush_guard.flush_store().await;
        self.handle.get_event_bus().close();
        self.binding.tasks.close();
        self.binding.tasks.wait().await;
    }

    /// The addresses that [`Node::bind`] has bound. A node on a host's `Discv5` has none.
    pub fn get_listen_addresses(&self) -> &[SocketAddr] {
        &self.binding.addresses
    }

    /// Handles an inbound strew request. Does not block.
    pub fn receive(&self, inbound: Inbound) {
        self.handle.link.receive(inbound);
    }

    /// Records the source address of a peer's requests, for the per-address budgets. All peers
    /// without a recorded address share the budget of one address.
    pub fn note_address(&self, peer: NodeId, ip: IpAddr) {
        self.handle.note_address(peer, ip, None);
    }

    /// As [`Node::note_address`], with the port. The node can then tell the peer its address.
    pub fn note_socket_address(&self, peer: NodeId, address: SocketAddr) {
        self.handle.note_address(peer, address.ip(), Some(address.port()));
    }

    /// Whether other nodes can reach this node, which it must be to store samples for them.
    pub fn get_reachability(&self) -> Reachability {
        let status = self.handle.lock_state().get_reachability();
        let Reachability::Assumed(_) = status else { return status };
        // Without a test, the address is whatever the host has last set.
        let address =
            self.handle.get_config().family.and_then(|family| self.local().get_address(family));
        address.map_or(Reachability::Unknown, Reachability::Assumed)
    }

    /// The number of this node's packets that are queued or await a response.
    pub fn pending_packets(&self) -> usize {
        self.handle.link.count_pending_packets()
    }

    /// This node's current record.
    pub fn local(&self) -> Peer {
        self.handle.link.transport().local()
    }

    /// Adds participants that the host considers alive, and returns how many were new. Ignores
    /// forged records, records of other networks, and those that [`Config::filter`] rejects.
    pub fn add_peers(&self, peers: impl IntoIterator<Item = Peer>) -> usize {
        self.handle.add_peers(peers)
    }

    /// Adds discv5 nodes, which need not be participants, to discv5's routing table, and then does
    /// the same as [`Node::refresh`].
    pub async fn join_through(&self, bootnodes: impl IntoIterator<Item = Peer>) -> usize {
        let transport = self.handle.link.transport();
        bootnodes.into_iter().for_each(|peer| transport.add_bootnode(&peer));
        transport.flush_updates().await;
        self.refresh().await
    }

    /// Removes a peer from the view. It can be discovered again unless [`Config::filter`] rejects
    /// it.
    pub fn remove_peer(&self, id: &NodeId) {
        self.handle.lock_state().view.remove_peer(id);
    }

    /// The participants in the view, except those marked dead.
    pub fn peers(&self) -> Vec<PeerInfo> {
        let view = &self.handle.lock_state().view;
        let describe_peer = |contact: &Contact| PeerInfo {
            peer: contact.peer.clone(),
            alive: contact.is_alive() && !view.is_offline(),
            open: self.handle.link.is_open(&contact.id),
        };
        view.iter_peers().filter(|c| c.status != PeerStatus::Dead).map(describe_peer).collect()
    }

    /// Resolves once the node has made its first attempt to join, and its address has been tested.
    pub async fn joined(&self) {
        self.handle.wait_until_joined().await;
    }

    /// Discovers participants and introduces this node to the closest ones, as the node does
    /// automatically every [`Config::refresh`]. Returns the number of known
    /// live participants.
    #[tracing::instrument(level = "debug", skip_all)]
    pub async fn refresh(&self) -> usize {
        self.handle
            .run_operation(RefreshOperation::new(Discovery::WithFewPeers, clock::now()))
            .await;
        self.handle.lock_state().view.count_live_peers()
    }

    /// Opens connections to the few peers that can share a sample with this node, and marks those
    /// that do not respond. With [`Config::refresh`], a node keeps them open by itself.
    pub async fn check_neighbours(&self) {
        check_neighbours(&self.handle).await;
    }

    /// Crawls the network and opens up to [`Config::connections`]
    /// connections, so that a put takes one round trip. The effect expires after 10 minutes.
    pub async fn warm_up(&self, timeout: Option<Duration>) -> WarmUp {
        self.handle
            .run_operation(WarmUpOperation::new(compute_deadline(timeout), clock::now()))
            .await;
        let peers = self.peers();
        WarmUp { known: peers.len(), open: peers.iter().filter(|peer| peer.open).count() }
    }
}
