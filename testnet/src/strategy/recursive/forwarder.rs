//! The per-node logic of recursive dissemination.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
    time::Duration,
};

use foldhash::HashMap;
use futures::{FutureExt, StreamExt, future::BoxFuture, stream::FuturesUnordered};
use parking_lot::Mutex;
use ssz::{Decode, Encode};
use strew::{Bytes, Key, NodeId, Peer, PutOptions, SampleStore, Validator, Validity};
use strew_wire::{
    Event, Flow, Link, LinkConfig, LinkError, Refusal, Response, Service, WeakLink,
    budget::REQUEST_CHUNK, clock::Clock, packet::Reason,
};
use tokio::time::{Instant, timeout};

use super::{
    marked::MarkedTransport,
    message::{Batch, Pass, Sample, Task, derive_samples},
    table::{PeerStatus, RoutingTable},
};
use crate::{
    host::Host,
    strategy_options::{Forwarding, Recursion},
    trace::SampleTrace,
    workload::Workload,
};

/// The number of link windows that the originator keeps in flight, since one window covers only the
/// first hop.
const IN_FLIGHT_WINDOW_COUNT: usize = 16;

/// The maximum number of retries per batch to peers that have been busy for too long.
const MAX_RETRIES: usize = 16;

/// Retries end this long after the first, since each one restarts those of all later hops.
const RETRY_PERIOD: Duration = Duration::from_secs(20);

/// How often a hop checks whether an overdue peer has lost its connection. A connected peer is
/// overdue whenever its own next hops take long, which is no reason to send a sample again.
const SLOW_PEER_POLL_INTERVAL: Duration = Duration::from_millis(50);

/// The first response of a live peer also waits for its next hops, until discv5's timeout makes the
/// link retry. Only a peer that stays overdue for this long without a connection is likely dead.
const HEDGE_DELAY: Duration = Duration::from_secs(1);

/// Requests to a peer can time out repeatedly while it waits for its next hops. It counts as alive
/// for this long after a message from it.
const LIVENESS_WINDOW: Duration = Duration::from_secs(5);

/// Sample indices by destination peer and task. The peer is `None` for the local node.
type Assignments = BTreeMap<(Option<usize>, Task), Vec<usize>>;

/// The peer, the task and the sample indices of a request.
type RequestLabel = (usize, Task, Vec<usize>);

/// The state of one batch at one hop.
struct RouteState<'a> {
    samples: &'a [Sample],
    pass: Pass,
    hop_count: u8,
    flow: Flow<RequestLabel>,
    copies: Vec<u16>,
    sent: Assignments,
    pending_count: usize,
    /// The peers that the link has reported as overdue, and since when.
    overdue_peers: Vec<(usize, Instant)>,
    has_hedged: bool,
    first_retry: Option<Instant>,
}

pub(crate) struct Forwarder {
    table: RoutingTable,
    store: Arc<dyn SampleStore>,
    validator: Arc<dyn Validator>,
    clock: Clock,
    trace: Option<Arc<SampleTrace>>,
    link: OnceLock<WeakLink>,
    options: PutOptions,
    recursion: Recursion,
    /// When each peer last sent a request or a response.
    last_message_times: Mutex<HashMap<NodeId, Instant>>,
    /// The first sender of each key, if duplicates are suppressed (`--forward first`).
    first_senders: Option<Mutex<HashMap<(Pass, Key), NodeId>>>,
}

impl Forwarder {
    /// Starts a forwarder with the live peers of the host's node. `None` if the host has no node.
    pub(super) fn start(
        host: &Host,
        workload: &Workload,
        config: &LinkConfig,
        clock: Clock,
        trace: Option<Arc<SampleTrace>>,
    ) -> Option<(Arc<Self>, Link)> {
        let peers = host.try_get_node()?.peers().into_iter().filter(|info| info.alive);
        let recursion = workload.recursion;
        let suppresses_duplicates =
            recursion.forward == Forwarding::First && recursion.get_fanout(true) > 1;
        let forwarder = Arc::new(Self {
            table: RoutingTable::new(&host.get_id(), peers.map(|info| info.peer).collect()),
            store: host.sample_store.clone(),
            validator: host.validator.clone(),
            clock,
            trace,
            link: OnceLock::new(),
            options: workload.build_put_options(),
            recursion,
            last_message_times: Mutex::default(),
            first_senders: suppresses_duplicates.then(Mutex::default),
        });

        let link =
            Link::new(Arc::new(MarkedTransport(host.get_transport()?)), forwarder.clone(), config);
        forwarder.link.get_or_init(|| link.downgrade());
        Some((forwarder, link))
    }

    pub(crate) fn get_replica_count(&self) -> u16 {
        self.options.replicas.get()
    }

    /// Originates `values`, and returns the replica count of each distinct sample.
    pub(crate) async fn put_values(&self, values: &[Bytes], pass: Pass) -> Vec<u16> {
        let (samples, fanout) = (derive_samples(values).await, self.recursion.get_fanout(true));
        let mut by_hop = BTreeMap::<_, Vec<_>>::new();
        for sample in samples {
            let hop = self.table.select_next_hops(&sample.key, self.options.grouping, 1).pop();
            by_hop.entry(hop).or_default().push(sample);
        }
        // Messages are sent round-robin over the first hops.
        let mut messages = Vec::new();
        for mut remaining in by_hop.values().map(Vec::as_slice) {
            for round in 0.. {
                let count = Batch::count_fitting_samples(
                    remaining.iter().map(Sample::get_encoded_size),
                    None,
                );
                let Some(message) = remaining.split_off(..count) else { break };
                messages.push((round, message));
            }
        }
        messages.sort_by_key(|(round, _)| *round);

        let (mut queued_messages, mut in_flight) = (messages.into_iter(), FuturesUnordered::new());
        let (mut copies, mut in_flight_packets) = (Vec::new(), 0);
        loop {
            while in_flight_packets
                < IN_FLIGHT_WINDOW_COUNT
                    * self.get_link().map_or(0, |link| link.estimate_capacity().window_size)
                && let Some((_, message)) = queued_messages.next()
            {
                let packets = message
                    .iter()
                    .map(Sample::get_encoded_size)
                    .sum::<usize>()
                    .div_ceil(REQUEST_CHUNK);
                in_flight_packets += packets;
                in_flight.push(
                    self.route_samples(message, pass, 0, fanout).map(move |acked| (packets, acked)),
                );
            }
            let Some((packets, acked)) = in_flight.next().await else { return copies };
            in_flight_packets -= packets;
            copies.extend(acked);
        }
    }

    /// Sends `sample` to `to` for storage. Returns 1 if it was stored, otherwise 0.
    pub(crate) async fn store_on_peer(&self, to: &Peer, sample: &Sample, pass: Pass) -> u16 {
        let Some(link) = self.get_link() else { return 0 };
        let batch = Batch::new(pass, Task::Store, 1, [sample].into_iter());
        let response = link.request(to, batch.as_ssz_bytes()).await;
        response.ok().and_then(|body| u16::from_ssz_bytes(&body).ok()).unwrap_or(0)
    }

    /// Routes `samples` to their closest nodes, and returns the replica count of each. Samples sent
    /// to a dead peer are rerouted, and those pending at a slow peer are also sent to a second
    /// peer.
    async fn route_samples(
        &self,
        samples: &[Sample],
        pass: Pass,
        hop_count: u8,
        fanout: usize,
    ) -> Vec<u16> {
        let copies = vec![0; samples.len()];
        let Some(link) = self.get_link() else { return copies };
        let (sent, pending_count, overdue_peers, has_hedged) = Default::default();
        let mut route = RouteState {
            samples,
            pass,
            hop_count,
            flow: link.open_flow(),
            copies,
            sent,
            pending_count,
            overdue_peers,
            has_hedged,
            first_retry: None,
        };
        let (mut unrouted, mut retry_count) = (Vec::from_iter(0..samples.len()), 0);
        loop {
            self.send_assignments(&link, &mut route, std::mem::take(&mut unrouted), fanout).await;
            let is_complete =
                || route.copies.iter().all(|count| *count >= self.get_replica_count());
            if route.pending_count == 0 || (route.has_hedged && is_complete()) {
                return route.copies;
            }
            let event = match route.overdue_peers.is_empty() {
                true => Some(route.flow.next().await),
                false => timeout(SLOW_PEER_POLL_INTERVAL, route.flow.next()).await.ok(),
            };
            match event {
                Some(Event::Slow(id)) => {
                    let peer = self.table.peers.binary_search_by_key(&id, |peer| *peer.id());
                    route.overdue_peers.extend(peer.map(|peer| (peer, Instant::now())));
                }
                Some(Event::Done(label, response)) => {
                    route.pending_count -= usize::from(!label.2.is_empty());
                    route.overdue_peers.retain(|(peer, _)| *peer != label.0);
                    unrouted = self
                        .handle_response(&link, &mut route, label, response, &mut retry_count)
                        .await;
                }
                Some(Event::Partial(..)) | None => {}
            }
            unrouted.extend(self.hedge_slow_peers(&link, &mut route));
        }
    }

    /// Sends each of these samples to those of its next hops that do not have it yet.
    async fn send_assignments(
        &self,
        link: &Link,
        route: &mut RouteState<'_>,
        indices: Vec<usize>,
        fanout: usize,
    ) {
        let RouteState { samples, pass, hop_count, .. } = *route;
        for ((peer, task), mut assigned) in
            self.assign_samples(samples, indices.into_iter(), fanout)
        {
            let already_sent = route.sent.entry((peer, task)).or_default();
            assigned.sort_unstable();
            assigned.dedup();
            assigned.retain(|index| !already_sent.contains(index));
            already_sent.extend(&assigned);
            let Some(peer) = peer else {
                let stored_counts = self
                    .store_samples(assigned.iter().map(|index| &samples[*index]), pass, hop_count)
                    .await;
                assigned
                    .iter()
                    .zip(stored_counts)
                    .for_each(|(index, count)| route.copies[*index] += count);
                continue;
            };
            let (to, mut remaining) = (&self.table.peers[peer], &assigned[..]);
            let mut size_limit =
                (!link.is_open(to.id())).then(|| link.get_handshake_payload_limit());
            while let count = Batch::count_fitting_samples(
                remaining.iter().map(|i| samples[*i].get_encoded_size()),
                size_limit.take(),
            ) && let Some(indices) = remaining.split_off(..count)
            {
                let batch = Batch::new(
                    pass,
                    task,
                    hop_count.saturating_add(1),
                    indices.iter().map(|i| &samples[*i]),
                );
                route.flow.send((peer, task, indices.to_vec()), to, batch.as_ssz_bytes(), 0);
                route.pending_count += 1;
            }
        }
    }

    /// Returns the samples that have to be routed again.
    async fn handle_response(
        &self,
        link: &Link,
        route: &mut RouteState<'_>,
        (peer, task, indices): RequestLabel,
        response: Result<Bytes, LinkError>,
        retry_count: &mut usize,
    ) -> Vec<usize> {
        // If the peer is alive, its own next hops are slow. Bypassing it would leave a misplaced
        // replica.
        if let Err(error) = &response
            && !self.table.has_status(peer, PeerStatus::Dead)
            && (self.has_recent_message(self.table.peers[peer].id())
                || !error.is_peer_unavailable()
                    && link.request(&self.table.peers[peer], Bytes::new()).await.is_ok())
        {
            *retry_count += 1;
            route.sent.entry((Some(peer), task)).or_default().retain(|i| !indices.contains(i));
            let is_in_time =
                route.first_retry.get_or_insert_with(Instant::now).elapsed() < RETRY_PERIOD;
            return if *retry_count <= MAX_RETRIES && is_in_time { indices } else { Vec::new() };
        }
        let Some(counts) = response.ok().and_then(|r| Vec::<u16>::from_ssz_bytes(&r).ok()) else {
            self.table.set_status(peer, PeerStatus::Dead);
            return indices;
        };
        self.table.set_status(peer, PeerStatus::Responsive);
        self.last_message_times.lock().insert(*self.table.peers[peer].id(), Instant::now());
        for (index, count) in indices.into_iter().zip(counts) {
            // Paths can merge and report the same replicas, so `Task::Route` takes the maximum.
            route.copies[index] = match task {
                Task::Route => route.copies[index].max(count),
                Task::Store => route.copies[index] + count,
            };
        }
        Vec::new()
    }

    /// Marks overdue peers without a connection as slow, and returns their samples to be routed
    /// again. Where the slow peer should hold a copy, it keeps its rank, and the peers that would
    /// replace it are probed, so that several dead ones are detected at the same time.
    fn hedge_slow_peers(&self, link: &Link, route: &mut RouteState<'_>) -> Vec<usize> {
        let is_open = |peer: usize| link.is_open(self.table.peers[peer].id());
        let is_slow = |(peer, since): &mut (usize, Instant)| {
            !is_open(*peer) && since.elapsed() >= HEDGE_DELAY
        };
        let slow_peers = Vec::from_iter(route.overdue_peers.extract_if(.., is_slow));
        let mut unrouted = Vec::new();
        for (peer, _) in slow_peers {
            if self.table.has_status(peer, PeerStatus::Responsive) {
                self.table.set_status(peer, PeerStatus::Slow);
            }
            route.has_hedged = true;
            let list_sent = |task| route.sent.get(&(Some(peer), task)).cloned().unwrap_or_default();
            let (routed, to_store) = (list_sent(Task::Route), list_sent(Task::Store));
            for index in routed.iter().chain(&to_store) {
                let standby_count = usize::from(self.get_replica_count()) + 1;
                for standby in
                    self.table.select_neighbours(&route.samples[*index].key, standby_count)
                {
                    if !is_open(standby) && !route.sent.contains_key(&(Some(standby), Task::Store))
                    {
                        route.sent.insert((Some(standby), Task::Store), Vec::new());
                        route.flow.send(
                            (standby, Task::Store, Vec::new()),
                            &self.table.peers[standby],
                            Bytes::new(),
                            0,
                        );
                    }
                }
            }
            unrouted.extend(routed);
        }
        unrouted
    }

    fn assign_samples(
        &self,
        samples: &[Sample],
        indices: impl Iterator<Item = usize>,
        fanout: usize,
    ) -> Assignments {
        let mut assignments = Assignments::new();
        for index in indices {
            let key = &samples[index].key;
            let (mut task, mut to) =
                (Task::Route, self.table.select_next_hops(key, self.options.grouping, fanout));
            if to.is_empty() {
                (task, to) = (
                    Task::Store,
                    self.table.select_neighbours(key, usize::from(self.get_replica_count() - 1)),
                );
                assignments.entry((None, task)).or_default().push(index);
            }
            to.into_iter()
                .for_each(|peer| assignments.entry((Some(peer), task)).or_default().push(index));
        }
        assignments
    }

    /// Verifies and stores samples, and returns 1 for each that is held.
    async fn store_samples(
        &self,
        samples: impl Iterator<Item = &Sample>,
        pass: Pass,
        hop_count: u8,
    ) -> Vec<u16> {
        let (keys, values): (Vec<_>, Vec<_>) = samples.map(|s| (s.key, s.value.clone())).unzip();
        let mut stored_counts = vec![0; keys.len()];
        if pass == Pass::DryRun || keys.is_empty() {
            return stored_counts;
        }
        if let Some(trace) = &self.trace {
            keys.iter().for_each(|key| trace.record_hops(*key, hop_count));
        }
        let validities = self.validator.verify(&values).await;
        let valid: Vec<_> = (0..keys.len()).filter(|i| validities[*i] == Validity::Valid).collect();
        let (samples, now) =
            (valid.iter().map(|i| (keys[*i], values[*i].clone())), self.clock.now());
        let stored = self.store.put(samples.collect(), now + self.options.lease, now).await;
        valid
            .iter()
            .zip(stored.unwrap_or_default())
            .for_each(|(i, stored)| stored_counts[*i] = stored.into());
        stored_counts
    }

    async fn relay_samples(
        &self,
        from: NodeId,
        mut samples: Vec<Sample>,
        pass: Pass,
        hop_count: u8,
    ) -> Vec<u16> {
        let fanout = self.recursion.get_fanout(false);
        let Some(first_senders) = &self.first_senders else {
            return self.route_samples(&samples, pass, hop_count, fanout).await;
        };
        // A repeat from the same peer is a retry after a lost response, and not a duplicate.
        let is_first = |sample: &Sample| {
            *first_senders.lock().entry((pass, sample.key)).or_insert(from) == from
        };
        let first_flags: Vec<_> = samples.iter().map(is_first).collect();
        let mut flags = first_flags.iter();
        samples.retain(|_| flags.next() == Some(&true));
        let mut copies = self.route_samples(&samples, pass, hop_count, fanout).await.into_iter();
        first_flags
            .iter()
            .map(|first| if *first { copies.next().unwrap_or(0) } else { 0 })
            .collect()
    }

    fn has_recent_message(&self, id: &NodeId) -> bool {
        self.last_message_times.lock().get(id).is_some_and(|time| time.elapsed() < LIVENESS_WINDOW)
    }

    fn get_link(&self) -> Option<Link> {
        self.link.get()?.upgrade()
    }
}

impl Service for Forwarder {
    fn serve(
        self: Arc<Self>,
        from: NodeId,
        request: Bytes,
    ) -> BoxFuture<'static, Result<Response, Refusal>> {
        async move {
            self.last_message_times.lock().insert(from, Instant::now());
            let batch = Batch::from_ssz_bytes(&request).or(Err(Reason::Invalid))?;
            let Batch { pass, task, hop_count, .. } = batch;
            let samples = batch.into_samples().ok_or(Reason::Invalid)?;
            drop(request);
            let copies = match task {
                Task::Route => self.relay_samples(from, samples, pass, hop_count).await,
                Task::Store => self.store_samples(samples.iter(), pass, hop_count).await,
            };
            Ok(Response::Whole(copies.as_ssz_bytes().into()))
        }
        .boxed()
    }
}
