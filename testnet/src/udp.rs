//! Hosts that are stock discv5 services on loopback.

use std::{
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
};

use discv5::{
    ConfigBuilder, ConnectionDirection, ConnectionState, Discv5, Enr, Event, ListenConfig,
    kbucket::NodeStatus,
};
use enr::CombinedKey;
use foldhash::HashMap;
use parking_lot::{MappedMutexGuard, Mutex};
use rand::{RngExt, SeedableRng, rngs::StdRng};
use socket2::SockRef;
use strew::{NodeId, Peer, Transport};
use strew_sim::{Conditions, LinkModel, NodeTraffic, Traffic};
use strew_wire::Discv5Transport;
use tokio::{net::UdpSocket, sync::mpsc};

use crate::{
    error::Error,
    relay::Relay,
    spec::Spec,
    talk_counter::{CountingTransport, SessionRegistry, TalkCounts, sum_traffic},
};

/// The receive buffer size requested for each socket. The system may grant less.
pub(crate) const RECEIVE_BUFFER: usize = 4 << 20;

/// Files that the process needs besides the sockets of its nodes.
const SPARE_FILES: u64 = 128;

/// Generated as in the simulator, so that a seed gives the same ids on both backends.
pub(crate) type SecretKey = [u8; 32];

/// Starts discv5 services without strew nodes on loopback, for callers that set up their own host.
pub struct Loopback {
    relay: Option<Relay>,
    session_capacity: Option<usize>,
    counts: Mutex<HashMap<NodeId, Arc<Mutex<TalkCounts>>>>,
    sessions: Arc<SessionRegistry>,
    rng: Mutex<StdRng>,
    /// Kept bound, so that requests to a stopped node time out instead of causing ICMP errors.
    sockets: Mutex<Vec<Arc<UdpSocket>>>,
}

/// A running discv5 service.
pub struct Service {
    /// The service itself.
    pub discv5: Arc<Discv5>,
    /// A transport over `discv5` that counts the traffic.
    pub transport: Arc<dyn Transport>,
    config: ServiceConfig,
}

struct ServiceConfig {
    secret: SecretKey,
    socket: Arc<UdpSocket>,
    session_capacity: Option<usize>,
    counts: Arc<Mutex<TalkCounts>>,
    sessions: Arc<SessionRegistry>,
}

impl Loopback {
    /// Raises the open-file limit for the nodes of `spec`, and starts the relay if `spec` needs
    /// one.
    pub fn new(spec: &Spec) -> Result<Self, Error> {
        raise_open_file_limit(spec.count_peak_nodes() * (1 + usize::from(spec.is_relayed())))?;
        Ok(Self {
            relay: spec.is_relayed().then(|| Relay::new(spec.seed)),
            session_capacity: spec.get_session_capacity(),
            counts: Mutex::default(),
            sessions: Arc::default(),
            rng: Mutex::new(StdRng::seed_from_u64(spec.seed)),
            sockets: Mutex::default(),
        })
    }

    /// Starts one more service, in a subnet of its own.
    pub async fn start(&self) -> Result<Service, Error> {
        let ([.., high, low], secret) =
            (self.sockets.lock().len().to_be_bytes(), self.rng.lock().random());
        self.start_with(secret, Ipv4Addr::new(127, high, low, 1)).await
    }

    /// Starts a service with this key.
    pub(crate) async fn start_with(
        &self,
        secret: SecretKey,
        ip: Ipv4Addr,
    ) -> Result<Service, Error> {
        let socket = Arc::new(bind_socket(ip, self.session_capacity.is_some()).await?);
        self.sockets.lock().push(socket.clone());
        let relay_socket = match self.relay {
            Some(_) => Some(bind_socket(ip, true).await?),
            None => None,
        };
        let address = relay_socket.as_ref().unwrap_or(&socket).local_addr()?;
        let enr = Enr::builder().ip(address.ip()).udp4(address.port()).build(&derive_key(secret));
        let enr = enr.map_err(convert_discv5_error)?;
        let id = NodeId(enr.node_id().raw());
        if let Some((relay, relay_socket)) = self.relay.as_ref().zip(relay_socket) {
            relay.add_node(id, relay_socket, socket.local_addr()?);
        }
        let (counts, sessions) =
            (self.counts.lock().entry(id).or_default().clone(), self.sessions.clone());
        ServiceConfig { secret, socket, session_capacity: self.session_capacity, counts, sessions }
            .start(enr)
            .await
    }

    /// The link model, if there is a relay.
    pub(crate) fn lock_links(&self) -> Option<MappedMutexGuard<'_, LinkModel>> {
        self.relay.as_ref().map(Relay::lock_links)
    }

    /// Sets the latency, jitter and loss of the relay, if there is one.
    pub fn set_conditions(&self, conditions: Conditions) {
        self.lock_links().into_iter().for_each(|mut links| links.conditions = conditions);
    }

    /// The receive buffer that the system has granted the sockets.
    pub(crate) fn get_receive_buffer_size(&self) -> Option<usize> {
        SockRef::from(&**self.sockets.lock().first()?).recv_buffer_size().ok()
    }

    /// The total traffic of all services.
    pub fn get_traffic(&self) -> Traffic {
        let talk_traffic = sum_traffic(self.counts.lock().values().flat_map(|counts| {
            let counts = counts.lock();
            [counts.node_traffic, counts.other_traffic]
        }));
        let requests = talk_traffic.requests;
        self.lock_links().map_or(talk_traffic, |links| Traffic { requests, ..links.traffic })
    }

    /// The traffic of the exchanges that the strew nodes with these ids have started.
    pub(crate) fn get_requester_traffic(&self, ids: &[NodeId]) -> Traffic {
        let counts = self.counts.lock();
        sum_traffic(ids.iter().filter_map(|id| Some(counts.get(id)?.lock().node_traffic)))
    }

    /// The same exchanges, as an entry for each of their two nodes.
    pub(crate) fn list_requester_traffic(&self, ids: &[NodeId]) -> Vec<(NodeId, NodeTraffic)> {
        let (counts, mut entries) = (self.counts.lock(), Vec::new());
        for (id, counts) in ids.iter().filter_map(|id| Some((*id, counts.get(id)?.lock()))) {
            for (peer, traffic) in &counts.by_peer {
                let (sent_bytes, received_bytes) = (traffic.received_bytes, traffic.sent_bytes);
                entries.push((id, *traffic));
                // Without a relay, a node's counters have only the exchanges that it has started.
                if self.relay.is_some() {
                    entries.push((
                        *peer,
                        NodeTraffic { sent_bytes, received_bytes, dropped_bytes: 0 },
                    ));
                }
            }
        }
        entries
    }

    /// Without a relay, this covers only the exchanges that the node has started.
    pub(crate) fn get_node_traffic(&self, id: &NodeId) -> NodeTraffic {
        match self.lock_links() {
            Some(links) => links.get_node_traffic(id),
            None => self.counts.lock().get(id).map(|c| c.lock().directions).unwrap_or_default(),
        }
    }
}

pub(crate) fn derive_key(mut secret: SecretKey) -> CombinedKey {
    CombinedKey::secp256k1_from_bytes(&mut secret).expect("only 1 in 2^128 random keys is invalid")
}

impl ServiceConfig {
    async fn start(self, enr: Enr) -> Result<Service, Error> {
        let mut config = ConfigBuilder::new(ListenConfig::FromSockets {
            ipv4: Some(self.socket.clone()),
            ipv6: None,
        });
        config.disable_enr_update();
        if let Some(capacity) = self.session_capacity {
            config.session_cache_capacity(capacity);
        }
        let mut discv5 = Discv5::new(enr, derive_key(self.secret), config.build())
            .map_err(convert_discv5_error)?;
        discv5.start().await.map_err(convert_discv5_error)?;
        let discv5 = Arc::new(discv5);
        let transport = CountingTransport {
            inner: Discv5Transport::new(discv5.clone()),
            counts: self.counts.clone(),
            sessions: self.sessions.clone(),
        };
        Ok(Service { discv5, transport: Arc::new(transport), config: self })
    }
}

impl Service {
    /// Restarts the service with the same record and socket, and no sessions. No other reference to
    /// the old service may exist.
    pub async fn restart(self) -> Result<Self, Error> {
        let Self { discv5, transport, config } = self;
        let enr = discv5.local_enr();
        drop((discv5, transport));
        config.start(enr).await
    }

    /// Derives the key that signs its record.
    pub fn generate_key(&self) -> CombinedKey {
        derive_key(self.config.secret)
    }

    /// Inserts `peers` into the routing table as connected, as if they had responded to a PING.
    pub(crate) fn fill_table<'a>(&self, peers: impl Iterator<Item = &'a Peer>) {
        let status = NodeStatus {
            state: ConnectionState::Connected,
            direction: ConnectionDirection::Outgoing,
        };
        self.discv5.with_kbuckets(|table| {
            let mut table = table.write();
            for enr in peers.filter_map(Peer::enr) {
                _ = table.insert_or_update(&enr.node_id().into(), enr.clone(), status);
            }
        });
    }

    pub(crate) async fn open_event_stream(&self) -> Result<mpsc::Receiver<Event>, Error> {
        self.discv5.event_stream().await.map_err(convert_discv5_error)
    }
}

/// Raises the open-file limit. Fails if it is below `sockets` plus `SPARE_FILES`.
pub(crate) fn raise_open_file_limit(sockets: usize) -> Result<(), Error> {
    let (needed, allowed) =
        (sockets as u64 + SPARE_FILES, rlimit::increase_nofile_limit(u64::MAX)?);
    if allowed < needed { Err(Error::OpenFiles { needed, allowed }) } else { Ok(()) }
}

/// Binds `ip` where all of 127/8 is loopback, as it is on Linux, and otherwise 127.0.0.1.
async fn bind_socket(ip: Ipv4Addr, tuned: bool) -> io::Result<UdpSocket> {
    let addresses = [ip, Ipv4Addr::LOCALHOST].map(|ip| SocketAddr::from((ip, 0)));
    let socket = UdpSocket::bind(&addresses[..]).await?;
    if tuned {
        SockRef::from(&socket).set_recv_buffer_size(RECEIVE_BUFFER)?;
    }
    Ok(socket)
}

pub(crate) fn convert_discv5_error(error: impl ToString) -> Error {
    Error::Discv5(error.to_string())
}
