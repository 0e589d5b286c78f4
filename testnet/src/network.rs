//! A running network.

use std::{
    net::Ipv4Addr,
    num::NonZeroU16,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use foldhash::HashSet;
use futures::{StreamExt, TryStreamExt, stream};
use parking_lot::MappedMutexGuard;
use strew::{AddressCheck, Config, Key, MemoryStore, Node, NodeId, Reachability, Transport};
use strew_sim::{
    AccessLink, Conditions, HostModel, LinkModel, Network, NodeTraffic, PACKETS_PER_PEER, Traffic,
};
use strew_wire::{Entry, LinkConfig, clock::Clock};
use tokio::time::{Instant, sleep};

use crate::{
    byzantine::install_configured_byzantine_nodes,
    error::Error,
    host::{Host, HostTransport},
    meter::Cost,
    report::NodeRow,
    spec::{ORIGINATOR, READER, RandomStream, Role, Spec, Tables, ValidatorCost},
    tables::NodeIndex,
    talk_counter::is_node_request,
    udp::{self, Loopback},
    validator::KzgCostValidator,
};

/// The number of nodes that bootstrap concurrently.
pub(crate) const MAX_CONCURRENT_JOINS: usize = 8;

/// The number of real nodes that connect to their neighbours concurrently.
const MAX_CONCURRENT_CHECKS: usize = 64;

/// The entries of an enlarged session cache that are reserved for the host.
const RESERVED_SESSION_COUNT: usize = 200;

/// The capacity of discv5's session cache by default.
const DEFAULT_SESSION_CAPACITY: usize = 1000;

type Configure = Arc<dyn Fn(usize, &mut Config) + Send + Sync>;

/// A network of nodes in this process. They stop when it is dropped.
pub struct Testnet {
    spec: Spec,
    configure: Configure,
    backend: Backend,
    hosts: Vec<Arc<Host>>,
    clock: Clock,
    /// The nodes whose requests count as sampling.
    sampler_ids: Vec<NodeId>,
}

enum Backend {
    Real(Box<Loopback>),
    Simulated(Network),
}

impl Testnet {
    /// Starts a network whose nodes have the default settings.
    pub async fn start(spec: &Spec) -> Result<Self, Error> {
        Self::start_with(spec, |_, _| (), &AtomicU64::new(0)).await
    }

    /// Starts a network, lets `configure` change the settings of each node by its index, and
    /// counts the nodes in `started` as they become ready.
    pub async fn start_with(
        spec: &Spec,
        configure: impl Fn(usize, &mut Config) + Send + Sync + 'static,
        started: &AtomicU64,
    ) -> Result<Self, Error> {
        Self::start_on_clock(spec, Arc::new(configure), Clock::start(), started).await
    }

    pub(crate) async fn start_on_clock(
        spec: &Spec,
        configure: Configure,
        clock: Clock,
        started: &AtomicU64,
    ) -> Result<Self, Error> {
        spec.check_settings()?;
        let backend = match spec.simulate {
            true => Backend::Simulated(Network::new(spec.seed, Conditions::default())),
            false => Backend::Real(Loopback::new(spec)?.into()),
        };
        let (hosts, sampler_ids) = Default::default();
        let mut net = Self { spec: spec.clone(), configure, backend, hosts, clock, sampler_ids };
        let mut configs = Vec::new();
        for (index, link) in spec.generate_access_links().into_iter().enumerate() {
            let (port, is_participant) =
                (net.create_transport().await?, spec.get_role(index) != Role::Plain);
            configs.push(net.add_host(port, link, is_participant, spec.has_refresh())?);
            // The setup runs on ideal links, except for NAT, which affects which peers are
            // discovered.
            net.set_access_link(
                &net.hosts[index].get_id(),
                AccessLink { has_nat: link.has_nat, ..AccessLink::default() },
            );
        }
        if spec.tables == Tables::Joined {
            net.bootstrap_hosts(configs, started).await?;
        } else if spec.nat > 0.0 {
            net.start_hosts_with_address_checks(configs, started).await?;
        } else {
            let records: Arc<[_]> = net.hosts.iter().map(|host| host.record().clone()).collect();
            let node_index =
                Arc::new(NodeIndex::new(records.iter().map(|peer| *peer.id()).zip(0..)));
            for (host, config) in net.hosts.iter().zip(configs) {
                let (records, node_index, id) =
                    (records.clone(), node_index.clone(), host.get_id());
                let (tables, seed) = (spec.tables, spec.seed);
                let table = move || {
                    node_index
                        .generate_table(&id, tables, seed)
                        .iter()
                        .map(|i| records[*i].clone())
                        .collect()
                };
                host.start_node(config, table).await?;
                started.fetch_add(1, Relaxed);
            }
        }
        if spec.has_refresh() {
            // A simulated node would otherwise start, and refresh, with the put's first request.
            let nodes = Vec::from_iter(net.hosts.iter().filter_map(|host| host.try_get_node()));
            futures::future::join_all(nodes.iter().map(Node::joined)).await;
        }
        let stopped =
            (0..spec.nodes).filter(|index| spec.get_role(*index) == Role::StoppedAfterSetup);
        stopped.for_each(|index| net.stop_host(index));
        install_configured_byzantine_nodes(&net.hosts, spec, &net.get_link_config());
        net.set_conditions(spec.get_conditions());
        net.hosts.iter().for_each(|host| net.set_access_link(&host.get_id(), host.access_link));
        if let Some(network) = net.get_simulation() {
            network.set_host_model(HostModel {
                cpu_scale: spec.get_cpu_scale(),
                session_capacity: spec.get_session_capacity().unwrap_or(DEFAULT_SESSION_CAPACITY),
                receive_buffer_size: net.get_link_config().receive_buffer,
            });
        }
        Ok(net)
    }

    pub(crate) fn get_spec(&self) -> &Spec {
        &self.spec
    }

    /// Every host that was started, including stopped ones, in start order.
    pub fn hosts(&self) -> &[Arc<Host>] {
        &self.hosts
    }

    /// The clock of all its nodes, which is virtual if the network is simulated.
    pub fn get_clock(&self) -> Clock {
        self.clock
    }

    /// The node of a host.
    ///
    /// # Panics
    /// If the host has stopped or is plain. The first two of a new network are neither.
    pub fn node(&self, index: usize) -> Node {
        self.hosts[index].try_get_node().expect("a live participant")
    }

    /// The in-memory network, if this one is simulated.
    pub fn get_simulation(&self) -> Option<&Network> {
        match &self.backend {
            Backend::Simulated(network) => Some(network),
            Backend::Real(_) => None,
        }
    }

    /// Starts one more node, waits until it has joined through `bootnode`, and returns its index.
    pub async fn join_new_host(&mut self, bootnode: usize) -> Result<usize, Error> {
        let link = self
            .spec
            .generate_unrestricted_link(&mut self.spec.create_rng(RandomStream::Membership));
        let index = self.launch_node(None, link, bootnode).await?;
        self.hosts[index].wait_until_joined().await.map(|()| index)
    }

    /// Starts one more node, which joins through `bootnode` in the background, and returns its
    /// index. `identity` sets its secret key and IP address; `None` generates them.
    pub(crate) async fn launch_node(
        &mut self,
        identity: Option<(udp::SecretKey, Ipv4Addr)>,
        link: AccessLink,
        bootnode: usize,
    ) -> Result<usize, Error> {
        let port = match (identity, &self.backend) {
            (None, _) => self.create_transport().await?,
            (Some((secret, ip)), Backend::Real(loopback)) => {
                HostTransport::Real(loopback.start_with(secret, ip).await?)
            }
            (Some((secret, ip)), Backend::Simulated(network)) => {
                HostTransport::Simulated(network.add_endpoint_with(udp::derive_key(secret), ip))
            }
        };
        let (config, index) = (self.add_host(port, link, true, true)?, self.hosts.len() - 1);
        let (host, bootnode) = (&self.hosts[index], self.hosts[bootnode].record().clone());
        self.set_access_link(&host.get_id(), link);
        host.start_node(config, move || vec![bootnode]).await?;
        host.try_get_node();
        Ok(index)
    }

    /// Stops a host without notifying anyone.
    pub fn stop_host(&self, index: usize) {
        let host = &self.hosts[index];
        host.stop();
        self.lock_links().into_iter().for_each(|mut links| links.set_down(&host.get_id(), true));
    }

    /// Stops a host, and frees its store as well.
    pub fn retire_host(&mut self, index: usize) {
        self.stop_host(index);
        self.hosts[index] = Arc::new(self.hosts[index].create_tombstone());
    }

    /// Sets the latency, jitter and loss of datagrams, if the network is simulated or relayed.
    pub fn set_conditions(&self, conditions: Conditions) {
        self.lock_links().into_iter().for_each(|mut links| links.conditions = conditions);
    }

    fn set_access_link(&self, id: &NodeId, link: AccessLink) {
        self.lock_links().into_iter().for_each(|mut links| links.set_access_link(id, link));
    }

    fn lock_links(&self) -> Option<MappedMutexGuard<'_, LinkModel>> {
        match &self.backend {
            Backend::Simulated(network) => Some(network.lock_links()),
            Backend::Real(loopback) => loopback.lock_links(),
        }
    }

    /// Whether every datagram passes the link model, and so is counted for both of its nodes.
    pub(crate) fn has_link_model(&self) -> bool {
        self.lock_links().is_some()
    }

    /// The `LinkConfig` that matches a host's session cache and receive buffer.
    pub(crate) fn get_link_config(&self) -> LinkConfig {
        let defaults = LinkConfig { first_exchange_id: 0, ..LinkConfig::default() };
        let Some(sessions) = self.spec.get_session_capacity() else { return defaults };
        let receive_buffer = match &self.backend {
            // Linux doubles the size that a socket requests.
            Backend::Simulated(_) => 2 * udp::RECEIVE_BUFFER,
            Backend::Real(loopback) => {
                loopback.get_receive_buffer_size().unwrap_or(defaults.receive_buffer)
            }
        };
        LinkConfig { connections: sessions - RESERVED_SESSION_COUNT, receive_buffer, ..defaults }
    }

    /// Has every node open the connections to its neighbours, which its refreshes would keep open.
    pub async fn connect_neighbours(&self) {
        let hosts = self.hosts.iter().filter(|host| host.is_participant());
        let nodes = Vec::from_iter(hosts.filter_map(|host| host.try_get_node()));
        let limit = (!self.spec.simulate).then_some(MAX_CONCURRENT_CHECKS);
        stream::iter(nodes)
            .for_each_concurrent(limit, |node| async move { node.check_neighbours().await })
            .await;
    }

    /// The total traffic of all nodes.
    pub fn get_traffic(&self) -> Traffic {
        match &self.backend {
            Backend::Simulated(network) => network.get_traffic(),
            Backend::Real(loopback) => loopback.get_traffic(),
        }
    }

    pub(crate) fn get_node_traffic(&self, index: usize) -> NodeTraffic {
        let id = self.hosts[index].get_id();
        match &self.backend {
            Backend::Simulated(network) => network.lock_links().get_node_traffic(&id),
            Backend::Real(loopback) => loopback.get_node_traffic(&id),
        }
    }

    /// Makes the requests of these hosts' nodes count in [`Self::get_sampler_traffic`].
    pub(crate) fn set_samplers(&mut self, indices: &[usize]) {
        self.sampler_ids = indices.iter().map(|index| self.hosts[*index].get_id()).collect();
        if let Some(network) = self.get_simulation() {
            let ids = HashSet::from_iter(self.sampler_ids.iter().copied());
            network.select_traffic(move |p| {
                ids.contains(&p.from) && is_node_request(p.protocol, p.body)
            });
        }
    }

    pub(crate) fn get_sampler_traffic(&self) -> Traffic {
        match &self.backend {
            Backend::Simulated(network) => network.get_selected_traffic(),
            Backend::Real(loopback) => loopback.get_requester_traffic(&self.sampler_ids),
        }
    }

    /// The traffic of each host, without the exchanges that samplers have started.
    pub(crate) fn list_traffic_without_samplers(&self) -> Vec<NodeTraffic> {
        let entries = match &self.backend {
            _ if self.sampler_ids.is_empty() => Vec::new(),
            Backend::Simulated(network) => network.list_selected_traffic(),
            Backend::Real(loopback) => loopback.list_requester_traffic(&self.sampler_ids),
        };
        let mut sampling = foldhash::HashMap::<_, NodeTraffic>::default();
        entries
            .into_iter()
            .for_each(|(id, traffic)| sampling.entry(id).or_default().add_traffic(traffic));
        let subtract = |(index, host): (usize, &Arc<Host>)| {
            self.get_node_traffic(index)
                .subtract_traffic(sampling.remove(&host.get_id()).unwrap_or_default())
        };
        self.hosts.iter().enumerate().map(subtract).collect()
    }

    /// A row for each host, with no traffic attributed to a put.
    pub fn collect_node_rows(&self) -> Vec<NodeRow> {
        let create_row = |(node, host): (usize, &Arc<Host>)| {
            let role = if node == ORIGINATOR { "originator" } else { host.get_role_name() };
            let traffic = self.get_node_traffic(node);
            NodeRow {
                stored_samples: strew::SampleStore::usage(&**host.get_store()).samples,
                stored_bytes: host.count_stored_bytes(),
                ..NodeRow::new(
                    node,
                    host.get_id(),
                    role,
                    host.is_running(),
                    &host.access_link,
                    traffic,
                )
            }
        };
        self.hosts.iter().enumerate().map(create_row).collect()
    }

    /// Runs `operation`, and returns its result and its cost.
    pub async fn measure_cost<T>(&self, operation: impl Future<Output = T>) -> (T, Cost) {
        let (before, start) = (self.get_traffic(), Instant::now());
        let result = operation.await;
        let time = start.elapsed();
        (result, Cost::from_traffic_delta(before, self.get_traffic(), time))
    }

    /// The host indices of the `count` live participants closest to `key`, from the global node
    /// list.
    pub fn find_closest(&self, key: &Key, count: usize) -> Vec<usize> {
        self.index_participants().find_closest(key, count)
    }

    pub(crate) fn index_participants(&self) -> NodeIndex {
        let hosts = self.hosts.iter().zip(0..).filter(|(host, _)| host.is_reachable_participant());
        NodeIndex::new(hosts.map(|(host, index)| (host.get_id(), index)))
    }

    /// Creates a transport that is in no routing table, with the originator's access link. Its
    /// datagrams count in no node's traffic.
    pub async fn create_unlisted_transport(&self) -> Result<Arc<dyn Transport>, Error> {
        let transport = self.create_transport().await?.get_transport();
        let id = *transport.local().id();
        self.set_access_link(&id, self.hosts[ORIGINATOR].access_link);
        self.lock_links().into_iter().for_each(|mut links| links.set_probe(&id));
        Ok(transport)
    }

    async fn create_transport(&self) -> Result<HostTransport, Error> {
        Ok(match &self.backend {
            Backend::Simulated(network) => HostTransport::Simulated(network.add_endpoint()),
            Backend::Real(loopback) => HostTransport::Real(loopback.start().await?),
        })
    }

    /// Adds a host whose record is final, and returns the settings for its node, if it has one.
    fn add_host(
        &mut self,
        port: HostTransport,
        link: AccessLink,
        is_participant: bool,
        has_refresh: bool,
    ) -> Result<Option<Config>, Error> {
        let index = self.hosts.len();
        let (store, first_record) =
            (Arc::new(MemoryStore::default()), port.get_transport().local());
        let (defaults, LinkConfig { connections, receive_buffer, .. }) =
            (Config::default(), self.get_link_config());
        let mut config = Config {
            store: store.clone(),
            seed: Some(self.spec.seed.rotate_left(32) ^ index as u64),
            refresh: defaults.refresh.filter(|_| has_refresh),
            connections,
            receive_buffer,
            clock: Some(self.clock),
            // All addresses are on loopback, which a node assumes to have no NAT.
            address_check: if self.spec.nat > 0.0 {
                AddressCheck::Always
            } else {
                defaults.address_check
            },
            rate: NonZeroU16::new(PACKETS_PER_PEER).filter(|_| link.has_packet_filter),
            ..defaults
        };
        if let (ValidatorCost::Kzg, HostTransport::Simulated(endpoint)) =
            (self.spec.validator, &port)
        {
            config.validators = vec![Arc::new(KzgCostValidator(endpoint.clone()))];
        }
        (self.configure)(index, &mut config);
        if is_participant && !config.client_only {
            let entry = Entry { rate: config.rate, ..Entry::new(config.network) };
            port.get_transport().advertise(entry).map_err(strew::ConfigError::from)?;
        }
        let transport = port.get_transport();
        self.hosts.push(Arc::new(Host::new(port, first_record, link, store, &config)));
        if config.address_check == AddressCheck::Always {
            transport.withdraw_entry().map_err(strew::ConfigError::from)?;
        }
        Ok(is_participant.then_some(config))
    }

    /// Each node tests its address through the first two. The tables are then filled with the nodes
    /// that have found themselves reachable.
    async fn start_hosts_with_address_checks(
        &self,
        configs: Vec<Option<Config>>,
        started: &AtomicU64,
    ) -> Result<(), Error> {
        let get_record = |host: &Arc<Host>| Some(host.get_transport()?.local());
        for (index, (host, config)) in self.hosts.iter().zip(configs).enumerate() {
            let witnesses = Vec::from_iter(
                self.hosts.iter().take(index.min(READER + 1)).filter_map(get_record),
            );
            host.start_node(config, move || witnesses).await?;
            if index <= READER {
                host.wait_until_joined().await?;
            }
        }
        let nodes = Vec::from_iter(
            self.hosts.iter().filter_map(|host| host.try_get_node().map(|node| (host, node))),
        );
        for (_, node) in &nodes {
            node.joined().await;
            started.fetch_add(1, Relaxed);
        }
        let records =
            self.hosts.iter().filter_map(get_record).filter(|peer| peer.entry().is_some());
        let records = Vec::from_iter(records);
        let node_index = NodeIndex::new(records.iter().map(|peer| *peer.id()).zip(0..));
        for (host, node) in &nodes {
            let table = node_index.generate_table(&host.get_id(), self.spec.tables, self.spec.seed);
            node.add_peers(table.into_iter().map(|index| records[index].clone()));
        }
        // The first node has had no witness so far.
        let is_tested =
            || matches!(self.node(ORIGINATOR).get_reachability(), Reachability::Reachable(_));
        for _ in (0..100).take_while(|_| !is_tested()) {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(())
    }

    /// The last host is the bootnode, so it is plain if any host is. The others join in the order
    /// of the last byte of their ids, which shuffles the roles.
    async fn bootstrap_hosts(
        &self,
        configs: Vec<Option<Config>>,
        started: &AtomicU64,
    ) -> Result<(), Error> {
        let mut joiners: Vec<_> = self.hosts.iter().cloned().zip(configs).collect();
        let Some((bootnode, config)) = joiners.pop() else { return Ok(()) };
        bootnode.start_node(config, Vec::new).await?;
        started.fetch_add(1, Relaxed);
        joiners.sort_by_key(|(host, _)| host.get_id().0[31]);
        let joins: Vec<_> = (joiners.into_iter())
            .map(|(host, config)| {
                let bootnode = bootnode.record().clone();
                async move {
                    host.join_network(config, bootnode)
                        .await
                        .map(|()| _ = started.fetch_add(1, Relaxed))
                }
            })
            .collect();
        stream::iter(joins).buffer_unordered(MAX_CONCURRENT_JOINS).try_collect().await
    }
}
