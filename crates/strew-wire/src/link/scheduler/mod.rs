//! Schedules packets, and retransmits each until it has a reply. No I/O.
//!
//! Flows are served round-robin, and each sends a burst of packets to one peer at a time: discv5
//! has twice the throughput with bursts as with interleaved packets. The queue of a flow at a peer
//! is always listed in exactly one of `ready_peers`, the path's `blocked_flows` and
//! `handshake_queue`.

mod recovery;
mod sending;

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
    time::{Duration, Instant},
};

use foldhash::HashMap;
use hashlink::LinkedHashSet;

use super::{
    LinkConfig, LinkError, LinkEstimate,
    congestion::{Bytes, Controller},
    connectivity::Connectivity,
    path::{FlowId, PacketId, Path, SentPacketId},
    random_loss::RandomLoss,
    retransmissions::RetransmissionShare,
    retry_policy::HandshakeRetryPolicy,
    rtt::{Rtt, RttOffset},
    window::Window,
};
use crate::{NodeId, Peer, packet::Reply};

/// The maximum number of pending handshakes that were started within [`HANDSHAKE_SPACING`].
/// Handshakes are CPU-intensive, and a burst of them overflows a default socket buffer.
const MAX_HANDSHAKES: usize = 64;
const HANDSHAKE_SPACING: Duration = Duration::from_millis(22);

/// Once a handshake has taken less than `MAX_LOCAL_HANDSHAKE_RTT`, slower ones wait for a CPU, unless other packets
/// have shown that distant peers are in use too. Their responses can arrive all at once. If those could overflow the receive buffer, a handshake counts
/// against [`MAX_HANDSHAKES`] for up to `MAX_HANDSHAKE_SPACING`.
const MAX_LOCAL_HANDSHAKE_RTT: Duration = Duration::from_millis(50);
const MAX_HANDSHAKE_SPACING: Duration = Duration::from_millis(200);

/// Added to every timeout, so that scheduling jitter is not misreported as loss.
const TIMER_MARGIN: Duration = Duration::from_millis(60);

/// The limits of [`LinkEstimate::window_size`].
const WINDOW_ESTIMATE_RANGE: (usize, usize) = (32, 8192);

/// The position of a packet in its exchange, and the expected properties of its reply.
#[derive(Clone, Copy, Debug, Default)]
pub(super) struct ResponseHint {
    /// Whether the packet belongs to the same run of an exchange as the one before it.
    pub(super) continues_run: bool,
    /// The size of the reply in bytes.
    pub(super) size: u16,
    /// Whether the reply waits for nothing, so that it precedes the replies to later packets.
    pub(super) is_immediate: bool,
    /// Whether it may be a full packet, even if `size` is smaller.
    pub(super) is_large: bool,
    /// The packet completes a long request, so its reply waits for the peer's validator and disk.
    /// It is excluded from the global window; the preceding packets measure the path.
    pub(super) ends_burst: bool,
    /// The time for which the peer may withhold the reply, whose round trip is then not measured.
    pub(super) max_delay_ms: u16,
}

/// One attempt to send a packet.
#[derive(Clone, Copy, Debug)]
pub(super) struct SentPacket {
    id: SentPacketId,
    peer: NodeId,
    /// `None` for an empty request, which opens the connection or is a keepalive.
    packet: Option<PacketId>,
    pub(super) sent_at: Instant,
    epoch: u32,
    is_handshake: bool,
    is_retransmission: bool,
    in_window: bool,
    buffer_cost: usize,
    max_delay_ms: u16,
    /// If its round trip is a sample of the path, whether it is among the first after an idle time.
    is_early: Option<bool>,
    /// The size of the request, and the expected size of its response.
    pub(super) bytes: Bytes,
}

#[derive(Debug)]
pub(super) struct Transmit {
    pub(super) sent_packet: SentPacket,
    pub(super) to: Peer,
    pub(super) prefers_fallback: bool,
    pub(super) body: Vec<u8>,
}

/// An event that the scheduler reports to a flow.
#[derive(Debug)]
pub(super) enum SchedulerEvent<T> {
    Slow(NodeId),
    Done(T, Result<Reply, LinkError>),
}

#[derive(Debug)]
struct Packet<T> {
    flow: FlowId,
    tag: T,
    body: Vec<u8>,
    /// The latest attempt, unless the packet is queued.
    latest_attempt: Option<SentPacketId>,
    loss_count: u8,
    response_hint: ResponseHint,
}

#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Timer {
    /// The timeout of a burst: its first id and its packet count. The ids are consecutive.
    Overdue(SentPacketId, u8),
    /// A later packet on the same path has a response.
    Overtaken(SentPacketId),
    HandshakeSlotExpired(SentPacketId),
    Resume(Box<NodeId>),
    Keepalive,
}

type Timers = BinaryHeap<Reverse<(Instant, Timer)>>;

fn pause_path(path: &mut Path, timers: &mut Timers, until: Instant) {
    path.paused_until = path.paused_until.max(Some(until));
    timers.push(Reverse((until, Timer::Resume(Box::new(*path.peer.id())))));
}

/// Returns whether `queue` has `item`.
fn move_to_front<T: PartialEq>(queue: &mut VecDeque<T>, item: T) -> bool {
    let Some(index) = queue.iter().rposition(|other| *other == item) else { return false };
    queue.remove(index);
    queue.push_front(item);
    true
}

#[derive(Debug)]
pub(super) struct Scheduler<T> {
    paths: HashMap<NodeId, Box<Path>>,
    /// Mirrors discv5's session cache, least recently used first.
    recent_peers: LinkedHashSet<NodeId>,
    max_sessions: usize,
    /// For each flow, the peers that it can send to now.
    ready_peers: HashMap<FlowId, VecDeque<NodeId>>,
    ready_flows: VecDeque<FlowId>,
    handshake_queue: VecDeque<(FlowId, NodeId)>,
    packets: HashMap<PacketId, Packet<T>>,
    /// The attempts that count against a window.
    sent_packets: HashMap<SentPacketId, SentPacket>,
    window_usage: usize,
    window: Window,
    controller: Controller,
    /// When the controller allows the next queued packet.
    pacing_timeout: Option<Instant>,
    /// The latest attempt that has a response, and the time of the latest response.
    last_acknowledged: Option<(SentPacketId, Instant)>,
    /// The bytes of the receive buffer that responses may use. An overflow would drop the host's
    /// responses as well as the link's.
    buffer_capacity: usize,
    /// The part of `buffer_capacity` that is reserved for outstanding responses.
    reserved_buffer_bytes: usize,
    /// The handshakes that count against [`MAX_HANDSHAKES`].
    handshakes: Vec<SentPacketId>,
    handshake_rtt: Rtt,
    has_local_handshakes: bool,
    last_handshake_at: Option<Instant>,
    /// The queueing delay over all peers. It shows a local queue earlier than the RTT of one path.
    overall_delay: Rtt,
    retransmissions: RetransmissionShare,
    random_loss: RandomLoss,
    rtt_offset: RttOffset,
    retry_policy: HandshakeRetryPolicy,
    connectivity: Connectivity,
    /// Whether the link had no packet at some time since it last sent one.
    was_idle: bool,
    has_keepalive_timer: bool,
    is_keepalive_due: bool,
    timers: Timers,
    scheduler_events: VecDeque<(FlowId, SchedulerEvent<T>)>,
    last_id: u64,
}

impl<T> Scheduler<T> {
    pub(super) fn new(config: &LinkConfig) -> Self {
        Self {
            paths: HashMap::default(),
            recent_peers: LinkedHashSet::new(),
            max_sessions: config.connections.max(1),
            ready_peers: HashMap::default(),
            ready_flows: VecDeque::new(),
            handshake_queue: VecDeque::new(),
            packets: HashMap::default(),
            sent_packets: HashMap::default(),
            window_usage: 0,
            window: Window::new(),
            controller: Controller::new(config.get_max_rates()),
            pacing_timeout: None,
            last_acknowledged: None,
            // The other 3/8 is for the last burst, older handshakes and the host's traffic.
            buffer_capacity: config.receive_buffer / 8 * 5,
            reserved_buffer_bytes: 0,
            handshakes: Vec::new(),
            handshake_rtt: Rtt::default(),
            has_local_handshakes: false,
            last_handshake_at: None,
            overall_delay: Rtt::default(),
            retransmissions: RetransmissionShare::default(),
            random_loss: RandomLoss::default(),
            rtt_offset: RttOffset::default(),
            retry_policy: HandshakeRetryPolicy::default(),
            connectivity: Connectivity::default(),
            was_idle: false,
            has_keepalive_timer: false,
            is_keepalive_due: false,
            timers: BinaryHeap::new(),
            scheduler_events: VecDeque::new(),
            last_id: 0,
        }
    }

    pub(super) fn estimate_capacity(&mut self, now: Instant) -> LinkEstimate {
        // An operation plans its first packets by the estimates with which those will be sent.
        if self.packets.is_empty() {
            self.controller.expire_estimates(now);
        }
        let (min_size, max_size) = WINDOW_ESTIMATE_RANGE;
        let paced_size =
            self.controller.estimate_window_size().filter(|_| self.controller.is_rate_based());
        LinkEstimate {
            window_size: paced_size
                .map_or(self.window.get_size(), |size| size.clamp(min_size, max_size)),
            upload_window_size: self.controller.estimate_upload_window(),
            rtt: self.controller.estimate_long_rtt(),
            mean_rtt: self.controller.estimate_mean_rtt(),
            online_period: self.connectivity.get_online_period(),
            is_saturated: !self.ready_flows.is_empty(),
            retransmission_share: self.retransmissions.get_share(),
            has_overflowed: self.controller.has_slow_uplink_overflow(),
        }
    }

    pub(super) fn is_open(&self, peer: &NodeId, now: Instant) -> bool {
        self.paths.get(peer).is_some_and(|path| path.is_open(now))
    }

    pub(super) fn get_base_rtt(&self, peer: &NodeId, now: Instant) -> Option<Duration> {
        self.paths.get(peer).filter(|path| path.is_open(now))?.base_rtt.get_estimate()
    }

    /// The parity packets to send with a request of `packet_count` packets.
    pub(super) fn count_parity_packets(&self, packet_count: usize, now: Instant) -> usize {
        match self.controller.is_overloaded(now) {
            true => 0,
            false => self.random_loss.count_parity_packets(packet_count),
        }
    }

    /// The number of packets that are queued or in flight.
    pub(super) fn count_pending_packets(&self) -> usize {
        self.packets.len()
    }

    pub(super) fn allocate_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }

    pub(super) fn enqueue_packet(
        &mut self,
        flow: FlowId,
        to: &Peer,
        tag: T,
        body: Vec<u8>,
        response_hint: ResponseHint,
    ) -> PacketId {
        self.was_idle |= self.packets.is_empty();
        let id = self.allocate_id();
        self.packets.insert(
            id,
            Packet { flow, tag, body, latest_attempt: None, loss_count: 0, response_hint },
        );
        self.update_path(to);
        self.get_or_create_queue(flow, *to.id()).push_back(id);
        id
    }

    /// Regards the connection to `peer` as open since `time`. Returns whether its round trip is known.
    pub(super) fn record_inbound_session(&mut self, peer: &Peer, time: Instant) -> bool {
        let path = self.update_path(peer);
        path.record_inbound_session(time);
        let has_responded = path.has_responded();
        self.mark_recently_used(*peer.id());
        self.resume_path(*peer.id(), time);
        has_responded
    }

    /// Returns the path to `to`, which is created or given the newer record.
    fn update_path(&mut self, to: &Peer) -> &mut Path {
        let path = self.paths.entry(*to.id()).or_insert_with(|| Path::new(to.clone()).into());
        if path.peer.seq() < to.seq() {
            // discv5 keeps sessions by address.
            if (path.peer.udp4(), path.peer.udp6()) != (to.udp4(), to.udp6()) {
                path.reset_session();
                path.failure_score = 0;
            }
            path.peer = to.clone();
        }
        path
    }

    /// Moves the queue of `flow` at `peer` to the front of the schedule, if it is ready.
    pub(super) fn prioritize_queue(&mut self, flow: FlowId, peer: NodeId) {
        if self.ready_peers.get_mut(&flow).is_some_and(|peers| move_to_front(peers, peer)) {
            move_to_front(&mut self.ready_flows, flow);
        }
    }

    /// Removes `packets`, so that they are neither sent nor retransmitted.
    pub(super) fn cancel_packets(&mut self, packets: impl IntoIterator<Item = PacketId>) {
        for id in packets {
            self.packets.remove(&id);
        }
    }

    pub(super) fn poll_event(&mut self) -> Option<(FlowId, SchedulerEvent<T>)> {
        self.scheduler_events.pop_front()
    }

    pub(super) fn poll_timeout(&self) -> Option<Instant> {
        self.timers
            .peek()
            .map(|Reverse((deadline, _))| *deadline)
            .into_iter()
            .chain(self.pacing_timeout)
            .min()
    }

    /// Releases the window slots and the buffer reservation of `sent_packet`.
    fn remove_in_flight(&mut self, sent_packet: &SentPacket) {
        if self.sent_packets.remove(&sent_packet.id).is_none() {
            return;
        }
        if sent_packet.is_handshake {
            self.handshakes.retain(|id| *id != sent_packet.id);
        }
        self.controller.remove_in_flight(sent_packet.bytes);
        self.window_usage -= usize::from(sent_packet.in_window);
        self.reserved_buffer_bytes -= sent_packet.buffer_cost;
        if let Some(path) = self.paths.get_mut(&sent_packet.peer) {
            path.in_flight -= 1;
        }
    }

    /// Returns a packet to its queue, unless a later attempt has superseded `sent_packet`.
    fn requeue_packet(
        &mut self,
        sent_packet: &SentPacket,
        push: fn(&mut VecDeque<PacketId>, PacketId),
    ) {
        if let Some(id) = sent_packet.packet
            && let Some(packet) = self.packets.get_mut(&id)
            && packet.latest_attempt.take_if(|latest| *latest == sent_packet.id).is_some()
        {
            let flow = packet.flow;
            tracing::trace!(peer = %sent_packet.peer, packet.loss_count, "retransmission");
            push(self.get_or_create_queue(flow, sent_packet.peer), id);
            // The peer goes first, since it discards an incomplete exchange after 10 s.
            if let Some(peers) = self.ready_peers.get_mut(&flow) {
                move_to_front(peers, sent_packet.peer);
            }
        }
    }

    /// Returns the queue of `flow` at `peer`, which must have a path. A new queue is marked ready.
    fn get_or_create_queue(&mut self, flow: FlowId, peer: NodeId) -> &mut VecDeque<PacketId> {
        let path = &self.paths[&peer];
        if !path.queues.contains_key(&flow) {
            if path.is_stalled {
                self.scheduler_events.push_back((flow, SchedulerEvent::Slow(peer)));
            }
            self.mark_ready(flow, peer);
        }
        let path = self.paths.get_mut(&peer).expect("the path of peer exists");
        path.queues.entry(flow).or_default()
    }

    fn mark_ready(&mut self, flow: FlowId, peer: NodeId) {
        let peers = self.ready_peers.entry(flow).or_default();
        if peers.is_empty() {
            self.ready_flows.push_back(flow);
        }
        peers.push_back(peer);
    }

    /// Unblocks one flow if the path has capacity, and returns it. Otherwise removes the path if it is idle and
    /// not in `recent_peers`.
    fn resume_path(&mut self, peer: NodeId, now: Instant) -> Option<FlowId> {
        let path = self.paths.get_mut(&peer)?;
        if path.has_capacity(now)
            && let Some(flow) = path.blocked_flows.pop_front()
        {
            self.mark_ready(flow, peer);
            return Some(flow);
        }
        if path.is_idle() && !self.recent_peers.contains(&peer) {
            self.paths.remove(&peer);
        }
        None
    }

    fn mark_recently_used(&mut self, peer: NodeId) {
        self.recent_peers.insert(peer);
        if self.recent_peers.len() > self.max_sessions
            && let Some(evicted) = self.recent_peers.pop_front()
            && let Some(path) = self.paths.get_mut(&evicted)
        {
            path.reset_session();
            if path.is_idle() {
                self.paths.remove(&evicted);
            }
        }
    }

    fn complete_packet(&mut self, id: Option<PacketId>, result: Result<Reply, LinkError>) {
        if let Some(packet) = id.and_then(|id| self.packets.remove(&id)) {
            self.scheduler_events
                .push_back((packet.flow, SchedulerEvent::Done(packet.tag, result)));
        }
    }
}
