//! Runs the simulation on tokio's clock, and gives each host a [`Transport`].

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::{Arc, OnceLock, Weak},
    time::{Duration, Instant},
};

use enr::{CombinedKey, Enr};
use futures::{FutureExt, future::BoxFuture};
use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use rand::{Rng, RngExt, SeedableRng, rngs::StdRng};
use strew_wire::{
    AdvertiseError, Entry, Family, Inbound, NodeId, PROBE_ATTEMPTS, PROBE_TIMEOUT, Peer, Protocol,
    Transport, TransportError, clock,
};
use tokio::{
    sync::{Notify, oneshot},
    task::AbortHandle,
    time::{sleep, timeout_at},
};

use crate::{
    cpu::HostModel,
    discv5::{Exchange, Packet, Simulation},
    link_model::{Conditions, LinkModel, NodeTraffic, Traffic},
};

/// tokio's timers have a resolution of 1 ms. Events keep their exact times, and hosts see each at
/// the nearest millisecond, so that rounding adds no delay on average.
const HALF_TICK: Duration = Duration::from_nanos(499_999);

type Handler = Arc<dyn Fn(Inbound, Option<SocketAddr>) + Send + Sync>;

/// A seeded network of simulated discv5 hosts. Cheap to clone.
#[derive(Clone)]
pub struct Network(Arc<Shared>);

struct Shared {
    simulation: Mutex<Simulation>,
    /// By host index. A host without one is a plain discv5 node.
    handlers: Mutex<Vec<Option<Handler>>>,
    key_rng: Mutex<StdRng>,
    wake: Arc<Notify>,
    driver: OnceLock<AbortHandle>,
}

/// One host's [`Transport`].
pub struct Endpoint {
    network: Network,
    index: usize,
    key: CombinedKey,
    local: Mutex<Peer>,
    families: Vec<Family>,
    bootnodes: Mutex<Vec<Peer>>,
}

/// Sends the response to one request. As in discv5, dropping it sends an empty one.
struct Responder {
    network: Weak<Shared>,
    exchange: Exchange,
    body: Vec<u8>,
}

impl Network {
    /// An empty network whose keys and losses follow from `seed`.
    pub fn new(seed: u64, conditions: Conditions) -> Self {
        Self(Arc::new(Shared {
            simulation: Mutex::new(Simulation::new(LinkModel::new(!seed, conditions))),
            handlers: Mutex::default(),
            key_rng: Mutex::new(StdRng::seed_from_u64(seed)),
            wake: Arc::default(),
            driver: OnceLock::new(),
        }))
    }

    /// Adds a host with a subnet of its own. Nothing is really sent to its address.
    pub fn add_endpoint(&self) -> Arc<Endpoint> {
        let key = generate_key(&mut *self.0.key_rng.lock());
        let subnet = self.0.handlers.lock().len() as u32 % 0xffff;
        self.add_endpoint_with(key, Ipv4Addr::from_bits(0x7f00_0001 + (subnet << 8)))
    }

    /// Adds a host with this key and address.
    pub fn add_endpoint_with(&self, key: CombinedKey, ip: Ipv4Addr) -> Arc<Endpoint> {
        let address = SocketAddr::from((ip, 9000));
        self.add_endpoint_at(key, vec![address], &[address])
    }

    /// Adds a host that is at `addresses`, with at most one of each family, and whose ENR has
    /// `advertised`.
    pub fn add_endpoint_at(
        &self,
        key: CombinedKey,
        addresses: Vec<SocketAddr>,
        advertised: &[SocketAddr],
    ) -> Arc<Endpoint> {
        let mut enr = Enr::builder();
        for address in advertised {
            match address {
                SocketAddr::V4(address) => enr.ip4(*address.ip()).udp4(address.port()),
                SocketAddr::V6(address) => enr.ip6(*address.ip()).udp6(address.port()),
            };
        }
        let enr = enr.build(&key).expect("a small record");
        let (local, mut handlers) = (Peer::from_enr(enr), self.0.handlers.lock());
        handlers.push(None);
        let families = addresses.iter().copied().map(Family::of).collect();
        let index = self.0.simulation.lock().add_host(*local.id(), addresses);
        Arc::new(Endpoint {
            network: self.clone(),
            index,
            key,
            local: Mutex::new(local),
            families,
            bootnodes: Mutex::default(),
        })
    }

    /// The link model. The network is paused while it is locked.
    pub fn lock_links(&self) -> MappedMutexGuard<'_, LinkModel> {
        MutexGuard::map(self.0.simulation.lock(), |simulation| &mut simulation.links)
    }

    /// Changes what paths do to datagrams from now on.
    pub fn set_conditions(&self, conditions: Conditions) {
        self.lock_links().conditions = conditions;
    }

    /// Sets the resources of every host.
    pub fn set_host_model(&self, model: HostModel) {
        self.0.simulation.lock().host_model = model;
    }

    /// Passes every TALK packet to `filter`, and drops those for which it returns false.
    pub fn set_filter(&self, filter: impl FnMut(Packet<'_>) -> bool + Send + 'static) {
        let _previous = self.0.simulation.lock().filter.replace(Box::new(filter));
    }

    /// Passes every request to `selector`. If that returns true, all datagrams of the exchange
    /// count in [`Self::get_selected_traffic`].
    pub fn select_traffic(&self, selector: impl FnMut(Packet<'_>) -> bool + Send + 'static) {
        self.0.simulation.lock().selector = Some(Box::new(selector));
    }

    /// All that has been sent.
    pub fn get_traffic(&self) -> Traffic {
        self.lock_links().traffic
    }

    /// For each host, its part in the exchanges that [`Self::select_traffic`] has selected.
    pub fn list_selected_traffic(&self) -> Vec<(NodeId, NodeTraffic)> {
        self.0.simulation.lock().hosts.iter().map(|host| (host.id, host.selected_traffic)).collect()
    }

    /// The part of all traffic that [`Self::select_traffic`] has selected.
    pub fn get_selected_traffic(&self) -> Traffic {
        self.0.simulation.lock().selected_traffic
    }

    /// Disconnects a host, or reconnects it.
    pub fn set_down(&self, id: &NodeId, is_down: bool) {
        self.lock_links().set_down(id, is_down);
    }

    /// Clears the sessions of a host, as a restart does.
    pub fn clear_sessions(&self, id: &NodeId) {
        let mut simulation = self.0.simulation.lock();
        if let Some(index) = simulation.links.find_index(id) {
            simulation.hosts[index].sessions.clear();
        }
    }

    /// Gives the simulation an input, and wakes the driver if that makes an event due earlier.
    fn submit_input(&self, input: impl FnOnce(&mut Simulation, Instant)) {
        let mut simulation = self.0.simulation.lock();
        let previous_timeout = simulation.poll_timeout();
        input(&mut simulation, clock::now());
        if simulation.poll_timeout() != previous_timeout {
            self.0.wake.notify_one();
        }
    }

    fn start_driver(&self) {
        let driver = || run_driver(Arc::downgrade(&self.0), self.0.wake.clone());
        self.0.driver.get_or_init(|| tokio::spawn(driver()).abort_handle());
    }

    /// Processes what is due, and returns when to do so again.
    fn deliver_due_requests(&self) -> Option<Instant> {
        let deliveries: Vec<_> = {
            let mut simulation = self.0.simulation.lock();
            simulation.handle_events(clock::now() + HALF_TICK);
            let deliveries = std::mem::take(&mut simulation.deliveries).into_iter();
            let add_sender = |(exchange, body): (Exchange, _)| {
                let sender = &simulation.hosts[exchange.requester];
                (sender.id, sender.get_address(exchange.family), exchange, body)
            };
            deliveries.map(add_sender).collect()
        };
        for (from, source, exchange, body) in deliveries {
            let network = Arc::downgrade(&self.0);
            let responder = Responder { network, exchange, body: Vec::new() };
            let handler = self.0.handlers.lock()[exchange.responder].clone();
            if let Some(handler) = handler {
                let respond = move |body| responder.send_response(body);
                handler(Inbound::new(from, exchange.protocol, body.to_vec(), respond), source);
            }
        }
        self.0.simulation.lock().poll_timeout()
    }
}

async fn run_driver(shared: Weak<Shared>, wake: Arc<Notify>) {
    while let Some(network) = shared.upgrade().map(Network) {
        let timeout = network.deliver_due_requests();
        drop(network);
        match timeout {
            Some(time) if time <= clock::now() + HALF_TICK => tokio::task::consume_budget().await,
            Some(time) => _ = timeout_at((time - HALF_TICK).into(), wake.notified()).await,
            None => wake.notified().await,
        }
    }
}

impl Drop for Shared {
    fn drop(&mut self) {
        self.driver.get().inspect(|driver| driver.abort());
    }
}

impl Responder {
    fn send_response(mut self, body: Vec<u8>) {
        self.body = body;
    }
}

impl Drop for Responder {
    fn drop(&mut self) {
        if let Some(network) = self.network.upgrade().map(Network) {
            let body = std::mem::take(&mut self.body);
            network
                .submit_input(|simulation, now| simulation.send_response(self.exchange, body, now));
        }
    }
}

/// A secp256k1 key that follows from `rng`.
pub fn generate_key(rng: &mut impl Rng) -> CombinedKey {
    loop {
        if let Ok(key) = CombinedKey::secp256k1_from_bytes(&mut rng.random::<[u8; 32]>()) {
            return key;
        }
    }
}

impl Endpoint {
    /// Has `handler` called with each request for this host.
    pub fn listen(&self, handler: impl Fn(Inbound) + Send + Sync + 'static) {
        self.listen_with_source(move |inbound, _| handler(inbound));
    }

    /// Has `handler` called with each request for this host, and with its source address.
    pub fn listen_with_source(
        &self,
        handler: impl Fn(Inbound, Option<SocketAddr>) + Send + Sync + 'static,
    ) {
        // The previous handler may own a node, which must not be dropped under the lock.
        let _previous = self.network.0.handlers.lock()[self.index].replace(Arc::new(handler));
    }

    /// Adds a peer to this host's routing table, as one that has not been contacted.
    pub fn add_bootnode(&self, peer: Peer) {
        self.bootnodes.lock().push(peer);
    }

    /// Sets a key of this host's ENR.
    pub fn set_enr_key(&self, key: &str, value: &[u8]) -> Result<(), AdvertiseError> {
        let mut local = self.local.lock();
        let mut enr = local.enr().expect("signed by this host").clone();
        enr.insert(key, &value, &self.key).or(Err(AdvertiseError::NoRoom))?;
        *local = Peer::from_enr(enr);
        Ok(())
    }

    /// Moves this host to `address`, without a change to its ENR. Datagrams to its old address of
    /// that family are lost.
    pub fn move_to_address(&self, address: SocketAddr) {
        let host = &mut self.network.0.simulation.lock().hosts[self.index];
        host.addresses.retain(|old| Family::of(*old) != Family::of(address));
        host.addresses.push(address);
        host.sessions.clear();
    }

    /// Moves this host to another IPv4 port, and updates its ENR.
    pub fn change_port(&self, port: u16) {
        let address = SocketAddr::new(self.local().udp4().expect("an IPv4 host").ip(), port);
        self.move_to_address(address);
        self.set_address(address);
    }

    fn select_address(&self, peer: &Peer) -> Option<SocketAddr> {
        self.families.iter().find_map(|family| peer.get_address(*family))
    }

    /// Occupies this host's core for `cost`, and resolves when that work is done.
    pub async fn consume_cpu(&self, cost: Duration) {
        let (done, receiver) = oneshot::channel();
        self.network.start_driver();
        self.network
            .submit_input(|simulation, now| simulation.queue_work(self.index, cost, done, now));
        _ = receiver.await;
    }
}

impl Transport for Endpoint {
    fn local(&self) -> Peer {
        self.local.lock().clone()
    }

    fn advertise(&self, entry: Entry) -> Result<(), AdvertiseError> {
        if self.local().entry() == Some(entry) {
            return Ok(());
        }
        self.set_enr_key(Entry::KEY, &entry.encode())
    }

    fn withdraw_entry(&self) -> Result<(), AdvertiseError> {
        self.local().entry().map_or(Ok(()), |_| self.set_enr_key(Entry::KEY, &[]))
    }

    fn set_address(&self, address: SocketAddr) {
        let mut local = self.local.lock();
        if local.get_address(Family::of(address)) != Some(address) {
            let mut enr = local.enr().expect("signed by this host").clone();
            enr.set_udp_socket(address, &self.key).expect("a small record");
            *local = Peer::from_enr(enr);
        }
    }

    fn supports_family(&self, family: Family) -> bool {
        self.families.contains(&family)
    }

    fn reaches(&self, peer: &Peer) -> bool {
        self.select_address(peer).is_some()
    }

    fn table(&self, predicate: &dyn Fn(&NodeId, u64) -> bool) -> Vec<(Peer, bool)> {
        let peers = self.bootnodes.lock();
        peers
            .iter()
            .filter(|peer| predicate(peer.id(), peer.seq()))
            .map(|peer| (peer.clone(), false))
            .collect()
    }

    fn probe_address(
        &self,
        to: NodeId,
        address: SocketAddr,
    ) -> BoxFuture<'static, io::Result<bool>> {
        let (network, from) = (self.network.clone(), self.index);
        let simulate_probe = move || {
            let mut simulation = network.0.simulation.lock();
            let to = simulation.find_host(&to, address)?;
            simulation.links.simulate_probe(from, to, clock::now())
        };
        async move {
            for _ in 0..PROBE_ATTEMPTS {
                let rtt = simulate_probe();
                sleep(rtt.unwrap_or(PROBE_TIMEOUT)).await;
                if rtt.is_some() {
                    return Ok(true);
                }
            }
            Ok(false)
        }
        .boxed()
    }

    fn request(
        &self,
        to: &Peer,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        match self.select_address(to) {
            Some(address) => self.send_request_to(to, address, protocol, body),
            None => async { Err(TransportError::Unreachable) }.boxed(),
        }
    }

    fn send_request_to(
        &self,
        to: &Peer,
        address: SocketAddr,
        protocol: Protocol,
        body: Vec<u8>,
    ) -> BoxFuture<'static, Result<Vec<u8>, TransportError>> {
        let ((sender, receiver), local) = (oneshot::channel(), self.local());
        self.network.start_driver();
        self.network.submit_input(|simulation, now| {
            simulation.send_request(
                (self.index, &local),
                (to, address),
                protocol,
                body,
                sender,
                now,
            );
        });
        receiver.map(|result| result.unwrap_or(Err(TransportError::Stopped))).boxed()
    }
}
