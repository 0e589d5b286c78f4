//! A discrete-event model of discv5 hosts. No I/O.
//!
//! It keeps what makes discv5 hard to use: the packet budgets, a handshake of two round trips that
//! carries the first request, sessions that an oversized packet, a restart or an eviction breaks,
//! and a timeout of one second that fails every request to that peer.

use std::{
    collections::{BTreeMap, VecDeque},
    net::SocketAddr,
    time::{Duration, Instant},
};

use bytes::Bytes;
use foldhash::HashSet;
use hashlink::LinkedHashSet;
use rand::RngExt;
use strew_wire::{
    Family, NodeId, Peer, Protocol, TransportError,
    budget::{self, DATAGRAM, OVERHEAD},
};
use tokio::sync::oneshot;

use crate::{
    cpu::{self, Core, ENR_COST, HANDSHAKE_COST, HostModel, JobQueue, PACKET_COST},
    event_queue::EventQueue,
    link_model::{InFlight, LinkModel, NodeTraffic, Traffic},
    packet_filter::{CHALLENGE_SIZE, REQUEST_TIMEOUT},
};

/// The sizes of the two datagrams that precede a handshake: a random packet and WHOAREYOU.
pub const HANDSHAKE_PREAMBLE_SIZES: [usize; 2] = [115, CHALLENGE_SIZE];

/// A TALK_REQ or TALK_RESP as it is sent.
#[derive(Clone, Copy, Debug)]
pub struct Packet<'a> {
    /// Its sender.
    pub from: NodeId,
    /// Its receiver.
    pub to: NodeId,
    /// The protocol of the request.
    pub protocol: Protocol,
    /// Whether it is the TALK_RESP.
    pub is_response: bool,
    /// Its body.
    pub body: &'a [u8],
}

pub(crate) type PacketPredicate = Box<dyn FnMut(Packet<'_>) -> bool + Send>;
pub(crate) type ResponseSender = oneshot::Sender<Result<Vec<u8>, TransportError>>;

/// One request and its response.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    id: u64,
    pub(crate) requester: usize,
    pub(crate) responder: usize,
    pub(crate) protocol: Protocol,
    pub(crate) family: Family,
    /// Whether its datagrams count in [`Simulation::selected_traffic`].
    is_selected: bool,
    /// Whether the requester used an address that the responder no longer has.
    is_misaddressed: bool,
}

enum Message {
    Random,
    Challenge,
    /// With the bytes that a handshake adds, or 0 within a session.
    Request(Bytes, usize),
    Response(Vec<u8>),
}

struct Datagram {
    exchange: Exchange,
    message: Message,
    is_lost: bool,
}

enum Job {
    Send(Exchange, Message),
    Receive(Exchange, Message),
    Serve(Exchange, Bytes),
    Work(oneshot::Sender<()>),
}

struct PendingRequest {
    body: Bytes,
    handshake_overhead: usize,
    has_sent_handshake: bool,
    deadline: Option<Instant>,
    response_sender: ResponseSender,
}

pub(crate) struct Host {
    pub(crate) id: NodeId,
    /// The addresses at which it is, regardless of its ENR. At most one has each family.
    pub(crate) addresses: Vec<SocketAddr>,
    /// Least recently used first.
    pub(crate) sessions: LinkedHashSet<usize>,
    /// Its part in the selected exchanges.
    pub(crate) selected_traffic: NodeTraffic,
    verified_peers: HashSet<usize>,
    /// By responder and exchange id.
    requests: BTreeMap<(usize, u64), PendingRequest>,
    core: Core<Job>,
    running_job: Option<Job>,
    /// When its core finishes, or has finished, the latest job.
    busy_until: Option<Instant>,
}

pub(crate) struct Simulation {
    pub(crate) links: LinkModel,
    pub(crate) host_model: HostModel,
    pub(crate) hosts: Vec<Host>,
    /// Returns false for packets that are to be lost.
    pub(crate) filter: Option<PacketPredicate>,
    /// Returns true for requests whose exchanges count in `selected_traffic` as well.
    pub(crate) selector: Option<PacketPredicate>,
    pub(crate) selected_traffic: Traffic,
    /// Requests that are ready for their hosts' handlers.
    pub(crate) deliveries: Vec<(Exchange, Bytes)>,
    in_flight: InFlight<Datagram>,
    /// The hosts whose cores are busy, by the end of their jobs.
    job_ends: EventQueue<usize>,
    /// The deadlines of requests, which have one timeout and are therefore in order within a tick.
    timeouts: VecDeque<(Instant, Exchange)>,
    next_exchange_id: u64,
}

impl Message {
    fn compute_size(&self) -> usize {
        match self {
            Self::Random => HANDSHAKE_PREAMBLE_SIZES[0],
            Self::Challenge => HANDSHAKE_PREAMBLE_SIZES[1],
            Self::Request(body, handshake_overhead) => OVERHEAD.0 + body.len() + handshake_overhead,
            Self::Response(body) => OVERHEAD.1 + body.len(),
        }
    }

    /// Its sender and its receiver.
    fn get_path(&self, exchange: Exchange) -> (usize, usize) {
        match self {
            Self::Random | Self::Request(..) => (exchange.requester, exchange.responder),
            Self::Challenge | Self::Response(_) => (exchange.responder, exchange.requester),
        }
    }

    fn is_handshake(&self) -> bool {
        matches!(self, Self::Request(_, 1..))
    }
}

impl Host {
    pub(crate) fn get_address(&self, family: Family) -> Option<SocketAddr> {
        self.addresses.iter().copied().find(|address| Family::of(*address) == family)
    }

    /// Returns whether it has a session with the peer, and marks that as used.
    fn use_session(&mut self, peer: usize) -> bool {
        self.sessions.to_back(&peer)
    }

    fn insert_session(&mut self, peer: usize, capacity: usize) {
        self.sessions.insert(peer);
        if self.sessions.len() > capacity {
            self.sessions.pop_front();
        }
    }

    fn fail_requests(&mut self, peer: usize, error: TransportError) {
        for (_, request) in self.requests.extract_if((peer, 0)..=(peer, u64::MAX), |_, _| true) {
            _ = request.response_sender.send(Err(error));
        }
    }
}

impl Simulation {
    pub(crate) fn new(links: LinkModel) -> Self {
        Self {
            links,
            host_model: HostModel::default(),
            hosts: Vec::new(),
            filter: None,
            selector: None,
            selected_traffic: Traffic::default(),
            deliveries: Vec::new(),
            in_flight: InFlight::default(),
            job_ends: EventQueue::default(),
            timeouts: VecDeque::new(),
            next_exchange_id: 0,
        }
    }

    pub(crate) fn add_host(&mut self, id: NodeId, addresses: Vec<SocketAddr>) -> usize {
        self.hosts.push(Host {
            id,
            addresses,
            sessions: LinkedHashSet::new(),
            selected_traffic: NodeTraffic::default(),
            verified_peers: HashSet::default(),
            requests: BTreeMap::new(),
            core: Core::default(),
            running_job: None,
            busy_until: None,
        });
        self.links.add_node(id)
    }

    /// The index of the host with this id, if it is at `address`.
    pub(crate) fn find_host(&self, id: &NodeId, address: SocketAddr) -> Option<usize> {
        self.links.find_index(id).filter(|index| self.hosts[*index].addresses.contains(&address))
    }

    pub(crate) fn send_request(
        &mut self,
        (requester, local): (usize, &Peer),
        (to, address): (&Peer, SocketAddr),
        protocol: Protocol,
        body: Vec<u8>,
        response_sender: ResponseSender,
        now: Instant,
    ) {
        let packet =
            Packet { from: *local.id(), to: *to.id(), protocol, is_response: false, body: &body };
        let is_selected = self.selector.as_mut().is_some_and(|select| select(packet));
        self.links.traffic.requests += 1;
        self.selected_traffic.requests += u64::from(is_selected);
        // Datagrams for an id that no host has are addressed to their sender, and lost.
        let known_index = self.find_host(to.id(), address);
        let (responder, is_misaddressed) =
            (known_index.unwrap_or(requester), known_index.is_none());
        self.next_exchange_id += 1;
        let id = self.next_exchange_id;
        let exchange = Exchange {
            id,
            requester,
            responder,
            protocol,
            family: Family::of(address),
            is_selected,
            is_misaddressed,
        };

        let (host, body) = (&mut self.hosts[requester], Bytes::from(body));
        let message = if host.use_session(responder) {
            Message::Request(body.clone(), 0)
        } else {
            Message::Random
        };
        let needs_enr_check =
            matches!(message, Message::Random) && host.verified_peers.insert(responder);
        let request = PendingRequest {
            body,
            handshake_overhead: budget::TALK_REQ
                - budget::compute_handshake_body_limit(local.record().len()),
            has_sent_handshake: false,
            deadline: None,
            response_sender,
        };
        host.requests.insert((responder, id), request);
        self.queue_send(exchange, message, ENR_COST * u32::from(needs_enr_check), now);
    }

    pub(crate) fn send_response(&mut self, exchange: Exchange, body: Vec<u8>, now: Instant) {
        if self.hosts[exchange.responder].use_session(exchange.requester) {
            self.queue_send(exchange, Message::Response(body), Duration::ZERO, now);
        }
    }

    pub(crate) fn queue_work(
        &mut self,
        host: usize,
        cost: Duration,
        done: oneshot::Sender<()>,
        now: Instant,
    ) {
        self.queue_job(host, JobQueue::Work, Job::Work(done), cost, 0, now);
    }

    pub(crate) fn poll_timeout(&self) -> Option<Instant> {
        let timeout = self.timeouts.front().map(|(time, _)| *time);
        [self.job_ends.peek_time(), timeout, self.in_flight.poll_timeout()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Processes all events up to `horizon`, in the order of their times.
    pub(crate) fn handle_events(&mut self, horizon: Instant) {
        while let Some(now) = self.poll_timeout().filter(|time| *time <= horizon) {
            if self.in_flight.poll_timeout() == Some(now) {
                if let Some(datagram) = self.in_flight.handle_next_event(&mut self.links) {
                    self.queue_receive(datagram, now);
                }
            } else if let Some((_, exchange)) = self.timeouts.pop_front_if(|(time, _)| *time == now)
            {
                self.handle_request_timeout(exchange, now);
            } else if let Some((_, host)) = self.job_ends.pop() {
                self.finish_job(host, now);
            }
        }
    }

    fn handle_request_timeout(&mut self, exchange: Exchange, now: Instant) {
        let Exchange { id, requester, responder, .. } = exchange;
        let host = &mut self.hosts[requester];
        let deadline = host.requests.get(&(responder, id)).and_then(|request| request.deadline);
        if deadline.is_some_and(|deadline| deadline <= now) {
            host.fail_requests(responder, TransportError::Timeout);
        }
    }

    fn queue_send(
        &mut self,
        exchange: Exchange,
        message: Message,
        extra_cost: Duration,
        now: Instant,
    ) {
        let (sender, _) = message.get_path(exchange);
        let cost = PACKET_COST + extra_cost + HANDSHAKE_COST * u32::from(message.is_handshake());
        self.queue_job(sender, JobQueue::Outgoing, Job::Send(exchange, message), cost, 0, now);
    }

    fn queue_receive(&mut self, Datagram { exchange, message, is_lost }: Datagram, now: Instant) {
        let ((_, receiver), charge) =
            (message.get_path(exchange), cpu::compute_buffer_charge(message.compute_size()));
        if exchange.is_selected {
            self.hosts[receiver].selected_traffic.received_bytes += message.compute_size() as u64;
        }
        let buffered_bytes = self.hosts[receiver].core.get_buffered_bytes();
        if !is_lost && buffered_bytes + charge <= self.host_model.receive_buffer_size {
            let cost =
                PACKET_COST + (HANDSHAKE_COST + ENR_COST) * u32::from(message.is_handshake());
            self.queue_job(
                receiver,
                JobQueue::Socket,
                Job::Receive(exchange, message),
                cost,
                charge,
                now,
            );
        }
    }

    fn queue_job(
        &mut self,
        host: usize,
        queue: JobQueue,
        job: Job,
        cost: Duration,
        buffer_charge: usize,
        now: Instant,
    ) {
        if self.host_model.cpu_scale == 0.0 {
            return self.run_job(job, now);
        }
        self.hosts[host].core.push(queue, job, cost, buffer_charge);
        self.start_next_job(host, now);
    }

    fn start_next_job(&mut self, index: usize, now: Instant) {
        let host = &mut self.hosts[index];
        if host.running_job.is_none()
            && let Some((job, cost)) = host.core.pop()
        {
            let start = host.busy_until.map_or(now, |busy_until| busy_until.max(now));
            let end = start + cost.mul_f64(self.host_model.cpu_scale);
            (host.running_job, host.busy_until) = (Some(job), Some(end));
            self.job_ends.push(end, index);
        }
    }

    fn finish_job(&mut self, host: usize, now: Instant) {
        if let Some(job) = self.hosts[host].running_job.take() {
            self.run_job(job, now);
        }
        self.start_next_job(host, now);
    }

    fn run_job(&mut self, job: Job, now: Instant) {
        match job {
            Job::Send(exchange, message) => self.transmit_message(exchange, message, now),
            Job::Receive(exchange, message) => self.receive_message(exchange, message, now),
            Job::Serve(exchange, body) => self.deliveries.push((exchange, body)),
            Job::Work(done) => _ = done.send(()),
        }
    }

    fn transmit_message(&mut self, exchange: Exchange, message: Message, now: Instant) {
        let (path @ (from, to), size) = (message.get_path(exchange), message.compute_size());
        if matches!(message, Message::Random | Message::Request(..))
            && let Some(request) = self.hosts[from].requests.get_mut(&(to, exchange.id))
        {
            request.deadline = Some(now + REQUEST_TIMEOUT);
            self.timeouts.push_back((now + REQUEST_TIMEOUT, exchange));
        }
        let talk = match &message {
            Message::Random | Message::Challenge => None,
            Message::Request(body, _) => Some((&body[..], false)),
            Message::Response(body) => Some((&body[..], true)),
        };
        let (from, to, protocol) = (self.hosts[from].id, self.hosts[to].id, exchange.protocol);
        let is_filtered =
            self.filter.as_mut().zip(talk).is_some_and(|(passes, (body, is_response))| {
                !passes(Packet { from, to, protocol, is_response, body })
            });
        let datagram =
            Datagram { exchange, message, is_lost: is_filtered || exchange.is_misaddressed };
        let before = exchange.is_selected.then(|| self.links.get_node_traffic(&from));
        self.in_flight.send_datagram(&mut self.links, path, size, datagram, now);
        if let Some(before) = before {
            self.selected_traffic.add_datagram(size);
            let added = self.links.get_node_traffic(&from).subtract_traffic(before);
            self.hosts[path.0].selected_traffic.add_traffic(added);
        }
    }

    fn receive_message(&mut self, exchange: Exchange, message: Message, now: Instant) {
        let Exchange { id, requester, responder, .. } = exchange;
        let (is_truncated, is_handshake) =
            (message.compute_size() > DATAGRAM, message.is_handshake());
        match message {
            Message::Challenge => self.handle_challenge(exchange, now),
            Message::Request(body, _)
                if !is_truncated
                    && (is_handshake || self.hosts[responder].use_session(requester)) =>
            {
                if is_handshake {
                    self.hosts[responder]
                        .insert_session(requester, self.host_model.session_capacity);
                }
                self.handle_request(exchange, body, now);
            }
            Message::Random | Message::Request(..) => {
                if is_truncated {
                    self.hosts[responder].sessions.remove(&requester);
                }
                self.queue_send(exchange, Message::Challenge, Duration::ZERO, now);
            }
            Message::Response(body) => {
                let host = &mut self.hosts[requester];
                if is_truncated {
                    host.fail_requests(responder, TransportError::Reset);
                } else if host.use_session(responder)
                    && let Some(request) = host.requests.remove(&(responder, id))
                {
                    _ = request.response_sender.send(Ok(body));
                }
            }
        }
    }

    fn handle_challenge(&mut self, exchange: Exchange, now: Instant) {
        let (host, peer) = (&mut self.hosts[exchange.requester], exchange.responder);
        let Some(request) = host.requests.get_mut(&(peer, exchange.id)) else { return };
        if std::mem::replace(&mut request.has_sent_handshake, true) {
            host.sessions.remove(&peer);
            return host.fail_requests(peer, TransportError::Reset);
        }
        request.deadline = None;
        let handshake = Message::Request(request.body.clone(), request.handshake_overhead);
        host.insert_session(peer, self.host_model.session_capacity);
        self.queue_send(exchange, handshake, Duration::ZERO, now);
    }

    fn handle_request(&mut self, exchange: Exchange, body: Bytes, now: Instant) {
        if self.hosts[exchange.responder].core.is_event_queue_full() {
            return self.send_response(exchange, Vec::new(), now);
        }
        let is_duplicated = self.links.rng.random_bool(self.links.conditions.duplication);
        // No request has id 0, so the response to a duplicate is discarded.
        let duplicate = is_duplicated.then_some(Exchange { id: 0, ..exchange });
        for exchange in [exchange].into_iter().chain(duplicate) {
            let (job, cost) =
                (Job::Serve(exchange, body.clone()), cpu::compute_hash_cost(body.len()));
            self.queue_job(exchange.responder, JobQueue::Events, job, cost, 0, now);
        }
    }
}
