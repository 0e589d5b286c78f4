//! Reliable exchanges of messages over a [`Transport`].
//!
//! A [`Flow`] splits each request into packets (`exchange`). The `scheduler` decides when they are
//! sent, as the `congestion` controller, a global `window` and a per-peer window (`path`) allow.
//! The `driver` does the I/O.

mod attempts;
mod congestion;
mod connectivity;
mod driver;
mod exchange;
mod flow;
mod path;
mod random_loss;
mod retransmissions;
mod retry_policy;
mod rtt;
mod scheduler;
mod throttle;
mod window;

use std::{
    fmt,
    num::NonZeroU64,
    sync::{
        Arc, Weak,
        atomic::{AtomicU32, Ordering},
    },
    time::Duration,
};

use bytes::Bytes;
pub use flow::{Event, Flow};
use foldhash::HashMap;
use parking_lot::Mutex;
use path::FlowId;
use scheduler::{Scheduler, SchedulerEvent};
use throttle::Throttle;
use tokio::{
    sync::{Notify, mpsc},
    task::JoinSet,
    time::Instant,
};
use tracing::Instrument;

use crate::{
    Family, Inbound, NodeId, Peer, Protocol, Refusal, Service, Transport,
    budget::{self, REQUEST_CHUNK, REQUEST_HEADER_LEN},
    dialer::Dialer,
    packet::{Reason, Reply},
    server::Server,
    transport::Responder,
    utp::Tunnel,
};

/// Settings of a [`Link`].
#[derive(Clone, Debug)]
pub struct LinkConfig {
    /// The number of entries in discv5's session cache that the link assumes it can use. Default:
    /// 800, which leaves 200 of the default 1,000 to the host.
    pub connections: usize,
    /// The size of the receive buffer of discv5's socket, as the system reports it. The link limits
    /// the outstanding responses to what fits in it. Default: 208 KiB, as on Linux.
    pub receive_buffer: usize,
    /// The first exchange id. Default: random, so that after a restart a peer does not mistake new
    /// requests for duplicates of earlier ones.
    pub first_exchange_id: u32,
    /// The limit on the bytes per second that the link sends, with all headers. Default: none.
    pub max_upload_rate: Option<NonZeroU64>,
    /// The limit on the bytes per second that it receives. Default: none.
    pub max_download_rate: Option<NonZeroU64>,
    /// The family at which a peer that has both is dialled first. The transport must support it.
    /// Default: IPv4.
    pub family: Family,
}

impl LinkConfig {
    fn get_max_rates(&self) -> [Option<f64>; 2] {
        [self.max_upload_rate, self.max_download_rate].map(|rate| Some(rate?.get() as f64))
    }
}

/// What the link has measured about its capacity.
#[derive(Clone, Copy, Debug)]
pub struct LinkEstimate {
    /// The packets that fit in flight. Queueing many more does not increase throughput.
    pub window_size: usize,
    /// The packets that the uplink carries per round trip, or `None` if nothing but the CPU is
    /// known to limit it.
    pub upload_window_size: Option<usize>,
    /// The round-trip time to the more distant peers in use, without queueing.
    pub rtt: Duration,
    /// The mean over those peers, to which `upload_window_size` refers.
    pub mean_rtt: Duration,
    /// The first and the last response of the latest period in which any peer kept responding.
    pub online_period: Option<(std::time::Instant, std::time::Instant)>,
    /// Whether packets are waiting for the link's capacity.
    pub is_saturated: bool,
    /// The share of the latest responses that needed a retransmission, without handshakes.
    pub retransmission_share: f32,
    /// Whether a slow uplink has recently dropped much of a burst, whose retransmissions may still be queued.
    pub has_overflowed: bool,
}

impl Default for LinkConfig {
    fn default() -> Self {
        Self {
            connections: 800,
            receive_buffer: 208 << 10,
            first_exchange_id: rand::random(),
            max_upload_rate: None,
            max_download_rate: None,
            family: Family::Ipv4,
        }
    }
}

/// Why a request failed. Unless it was refused, the peer may still have processed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum LinkError {
    /// Several attempts got no response, while other peers responded.
    #[error("the peer does not answer")]
    Timeout,
    /// Several attempts got no response, and neither did other peers. This node may be offline.
    #[error("no peer responds")]
    Offline,
    /// The peer's discv5 keeps sending empty responses, so it does not run strew.
    #[error("the peer does not speak strew")]
    ProtocolUnsupported,
    /// The peer's ENR has no address that the transport can send to.
    #[error("the peer has no address of a family that this node has")]
    Unreachable,
    /// The peer's ENR has an invalid signature.
    #[error("the peer's ENR is forged")]
    Forged,
    /// The peer's response violates the protocol.
    #[error("the peer's answer is malformed")]
    Malformed,
    /// The peer refused the request, or remained busy for more than 30 s.
    #[error("the peer refuses: {0}")]
    Refused(Refusal),
    /// The local link or transport has stopped.
    #[error("the link has stopped")]
    Stopped,
}

impl LinkError {
    /// Whether the error shows that the peer is dead, is no longer a participant, or cannot be
    /// contacted with this record.
    pub fn is_peer_unavailable(self) -> bool {
        matches!(self, Self::Timeout | Self::ProtocolUnsupported | Self::Unreachable | Self::Forged)
            || self.is_peer_client()
    }

    /// Whether the peer is reachable but serves no requests.
    pub fn is_peer_client(self) -> bool {
        self == Self::Refused(Reason::Unsupported.into())
    }
}

/// Sends requests to peers, and passes inbound requests to a [`Service`]. Cheap to clone.
///
/// Its two tasks end when the last clone is dropped, or on [`Link::shutdown`].
#[derive(Clone)]
pub struct Link(Arc<Shared>, Arc<Tasks>);

/// A [`Link`] that does not keep its tasks running, for the link's own [`Service`] to hold.
#[derive(Clone)]
pub struct WeakLink(Weak<Shared>, Weak<Tasks>);

impl WeakLink {
    /// Returns the link, or `None` if it has been dropped.
    pub fn upgrade(&self) -> Option<Link> {
        Some(Link(self.0.upgrade()?, self.1.upgrade()?))
    }
}

struct Tasks {
    server: Arc<Server>,
    join_set: Mutex<JoinSet<()>>,
}

struct Shared {
    dialer: Dialer,
    service: Arc<dyn Service>,
    tunnel: Tunnel,
    local_id: NodeId,
    state: Mutex<State>,
    /// Wakes the driver when a packet is queued.
    wake: Notify,
    next_exchange_id: AtomicU32,
    /// Whether a rate limit is configured.
    is_throttled: bool,
}

/// The exchange id and the frame that a packet carries.
type Tag = (u32, exchange::FrameId);

struct State {
    scheduler: Scheduler<Tag>,
    /// The channels are bounded in practice: a flow has at most one event per packet and per peer.
    flows: HashMap<FlowId, mpsc::UnboundedSender<SchedulerEvent<Tag>>>,
    /// Holds each delayed reply with its body.
    throttle: Throttle<(Responder, Vec<u8>)>,
    is_stopped: bool,
}

impl Link {
    /// Starts a link on the current tokio runtime.
    pub fn new(
        transport: Arc<dyn Transport>,
        service: Arc<dyn Service>,
        config: &LinkConfig,
    ) -> Self {
        let (scheduler, throttle) = (Scheduler::new(config), Throttle::new(config.get_max_rates()));
        let is_throttled = config.get_max_rates() != [None; 2];
        let dialer = Dialer { transport, family: config.family };
        let shared = Arc::new(Shared {
            local_id: *dialer.transport.local().id(),
            // uTP has its own congestion control, and would exceed a rate limit.
            tunnel: Tunnel::new(dialer.clone(), !is_throttled),
            is_throttled,
            dialer,
            service: service.clone(),
            state: Mutex::new(State {
                scheduler,
                flows: HashMap::default(),
                throttle,
                is_stopped: false,
            }),
            wake: Notify::new(),
            next_exchange_id: AtomicU32::new(config.first_exchange_id),
        });
        let (server, server_task) = Server::new(service, shared.tunnel.clone());
        let mut join_set = JoinSet::new();
        let span = tracing::debug_span!("link", id = ?shared.local_id);
        join_set.spawn(driver::run_driver(shared.clone()).instrument(span));
        join_set.spawn(server_task);
        Self(shared, Arc::new(Tasks { server, join_set: Mutex::new(join_set) }))
    }

    /// Processes an inbound TALK_REQ. Does not block.
    pub fn receive(&self, inbound: Inbound) {
        match inbound.protocol {
            Protocol::Frames if self.0.is_throttled => self.receive_throttled(inbound),
            Protocol::Frames => self.1.server.handle_frame(inbound),
            Protocol::Utp => self.0.tunnel.handle_packet(inbound),
        }
    }

    fn receive_throttled(&self, Inbound { from, protocol, body, respond }: Inbound) {
        let backlog = self.0.state.lock().throttle.check_backlog(Instant::now().into_std());
        if let Err(delay) = backlog {
            return respond(Reply::Refused(Refusal::busy(delay)).encode());
        }
        let (shared, request_len) = (Arc::downgrade(&self.0), body.len());
        let enqueue_reply = move |reply: Vec<u8>| {
            let Some(shared) = shared.upgrade() else { return };
            let [received, sent] = budget::compute_link_bytes(request_len, reply.len());
            let now = Instant::now().into_std();
            shared.state.lock().throttle.enqueue_reply((respond, reply), [sent, received], now);
            shared.wake.notify_one();
        };
        self.1.server.handle_frame(Inbound::new(from, protocol, body, enqueue_reply));
    }

    /// Opens a flow, for an operation that sends many requests.
    pub fn open_flow<T: Clone>(&self) -> Flow<T> {
        Flow::new(self.clone())
    }

    /// Sends one request and returns its response, or the last message of a series.
    pub async fn request(&self, to: &Peer, request: impl Into<Bytes>) -> Result<Bytes, LinkError> {
        let mut flow = self.open_flow();
        flow.send((), to, request, 0);
        flow.wait_for_response().await
    }

    /// Regards the connection to `peer` as open, because a request has just arrived from the address in
    /// that record. Returns whether the link knows the round-trip time to `peer`.
    pub fn record_inbound_session(&self, peer: &Peer) -> bool {
        if !peer.verify() {
            return false;
        }
        let is_measured =
            self.0.state.lock().scheduler.record_inbound_session(peer, Instant::now().into_std());
        self.0.wake.notify_one();
        is_measured
    }

    /// Whether the link expects its discv5 session with `peer` to be established.
    pub fn is_open(&self, peer: &NodeId) -> bool {
        *peer == self.0.local_id
            || self.0.state.lock().scheduler.is_open(peer, Instant::now().into_std())
    }

    /// The round-trip time to `peer` without queueing, if its connection is open.
    pub fn get_base_rtt(&self, peer: &NodeId) -> Option<Duration> {
        self.0.state.lock().scheduler.get_base_rtt(peer, Instant::now().into_std())
    }

    /// Whether the link's [`Service`] allows sending to `peer`, an ENR that a requester supplied as
    /// its own.
    pub fn may_dial(&self, peer: &Peer) -> bool {
        self.0.service.may_dial(peer)
    }

    /// The maximum size of a request that fits in one handshake packet. With an established
    /// session, the limit is [`REQUEST_CHUNK`].
    pub fn get_handshake_payload_limit(&self) -> usize {
        let talk_req =
            budget::compute_handshake_body_limit(self.0.dialer.transport.local().record().len());
        REQUEST_CHUNK.min(talk_req - REQUEST_HEADER_LEN)
    }

    /// The current estimate of the link's capacity.
    pub fn estimate_capacity(&self) -> LinkEstimate {
        self.0.state.lock().scheduler.estimate_capacity(Instant::now().into_std())
    }

    /// The number of packets that are queued or in flight.
    pub fn count_pending_packets(&self) -> usize {
        self.0.state.lock().scheduler.count_pending_packets()
    }

    /// The number of open uTP streams.
    pub fn count_streams(&self) -> usize {
        self.0.tunnel.count_streams()
    }

    /// A handle that does not keep the link running.
    pub fn downgrade(&self) -> WeakLink {
        WeakLink(Arc::downgrade(&self.0), Arc::downgrade(&self.1))
    }

    /// The underlying transport.
    pub fn transport(&self) -> &Arc<dyn Transport> {
        &self.0.dialer.transport
    }

    /// Fails all requests with [`LinkError::Stopped`], and waits for the link's tasks to end.
    pub async fn shutdown(&self) {
        let mut join_set = std::mem::take(&mut *self.1.join_set.lock());
        join_set.shutdown().await;
        let mut state = self.0.state.lock();
        state.is_stopped = true;
        state.flows.clear();
    }
}

impl fmt::Debug for Link {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Link").field("local_id", &self.0.local_id).finish_non_exhaustive()
    }
}

impl fmt::Debug for WeakLink {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("WeakLink").field(&self.upgrade()).finish()
    }
}

impl Shared {
    fn allocate_exchange_id(&self) -> u32 {
        self.next_exchange_id.fetch_add(1, Ordering::Relaxed)
    }
}

impl State {
    fn open_flow(&mut self) -> (FlowId, mpsc::UnboundedReceiver<SchedulerEvent<Tag>>) {
        let (id, (sender, receiver)) = (self.scheduler.allocate_id(), mpsc::unbounded_channel());
        if !self.is_stopped {
            self.flows.insert(id, sender);
        }
        (id, receiver)
    }

    fn dispatch_events(&mut self) {
        while let Some((flow, scheduler_event)) = self.scheduler.poll_event() {
            // The send fails only if the flow is being dropped, and then the event is not needed.
            _ = self.flows.get(&flow).map(|flow| flow.send(scheduler_event));
        }
    }
}
