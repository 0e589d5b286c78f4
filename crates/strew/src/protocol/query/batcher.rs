//! Converts peer queues into requests.
//!
//! Requests are built as late as the link allows, so that they are full, values are copied only
//! when they are sent, and queued keys are routed with the latest view.

use std::{collections::VecDeque, time::Duration};

use strew_wire::{
    LinkEstimate, NodeId,
    budget::{REQUEST_CHUNK, RESPONSE_CHUNK, RUN},
    message::{Confirm, Hints, Replicate},
};

use super::{
    context::{Context, QueryKind},
    key_table::KeyTable,
    peer_queue::PeerQueue,
    peer_table::PeerTable,
    request::{KeyIndex, Outcome, PendingRequest, QueueIndex, RequestId, RequestKind},
    router::Router,
};

/// The maximum number of keys routed in one batch.
const ROUTING_BATCH: usize = 16_384;

/// The same for a put that forwards replicas. A batch has adjacent keys, so a small one would go to few
/// holders, and their links would limit the put.
const FORWARDING_BATCH: usize = 262_144;

/// The maximum number of delivered request packets that await a response.
const MAX_DELIVERED_PACKETS: usize = 8192;

/// The maximum number of a query's packets in the link, which bounds the copies of its values.
const MAX_UNDELIVERED_PACKETS: usize = 65_536;

/// The limits of the window that a put keeps filled.
const WINDOW_RANGE: (usize, usize) = (32, 8192);

/// The maximum number of concurrent handshakes of one query. More would evict sessions before they
/// are used.
const MAX_HANDSHAKES: usize = 640;

/// With sparse tables, 1 in this many adjacent peers is queried for its neighbours before any
/// sample is sent.
const DISCOVERY_PEER_SPACING: usize = 4;

/// The number of typical ENRs in one packet, and in one neighbourhood.
const RECORDS_PER_PACKET: u8 = 7;
const RECORDS_PER_NEIGHBOURHOOD: u8 = 28;

/// A confirmation needs no new peers, so it lists only enough to keep them out of its response.
const CONFIRMATION_HINT_BYTES: usize = 10 * Hints::PER_PEER;

/// The current send capacity of the link.
pub(crate) struct Capacity<'a> {
    pub(crate) link: LinkEstimate,
    /// The number of this query's packets that the link has not delivered.
    pub(crate) undelivered: usize,
    /// The maximum size of a request that fits a handshake packet.
    pub(crate) handshake_payload_limit: usize,
    pub(crate) is_open: &'a dyn Fn(&NodeId) -> bool,
}

/// A request to send, with the hints for its message.
pub(super) type NewRequest = (RequestId, PendingRequest, Hints);

#[derive(Default)]
pub(super) struct Batcher {
    /// Keys from this index on have not been routed. Keys are sorted, so those of one peer are
    /// adjacent.
    next_unrouted_index: usize,
    /// Ready queues that wait until fewer than `MAX_HANDSHAKES` handshakes are pending.
    handshake_queue: VecDeque<QueueIndex>,
    /// Ready queues that wait for the discovery peers to respond.
    deferred_queues: VecDeque<QueueIndex>,
    last_request_id: RequestId,
    /// The number of values in all requests so far.
    sent_value_count: usize,
}

/// The keys of one request.
struct KeyBatch {
    kind: RequestKind,
    key_indices: Vec<KeyIndex>,
    /// The size of the request in bytes, without hints.
    size: usize,
}

impl Batcher {
    /// Appends the requests to send now. Returns whether to call again without waiting.
    pub(super) fn poll_requests(
        &mut self,
        router: &mut Router,
        context: &Context,
        capacity: &Capacity,
        requests: &mut Vec<NewRequest>,
    ) -> bool {
        // Twice the window keeps the link saturated while the window doubles, and while some
        // packets are blocked on their peers. Delivered requests that wait for a disk or a
        // validator do not count against it.
        let pending_packets = router.peers.get_pending_counts().packets;
        let delivered_packets = pending_packets.saturating_sub(capacity.undelivered);
        let upload_window = capacity.link.upload_window_size.filter(|_| context.kind.is_put());
        let window = upload_window
            .map_or(capacity.link.window_size, |size| size.clamp(WINDOW_RANGE.0, WINDOW_RANGE.1));
        let max_packets = match capacity.undelivered {
            ..MAX_UNDELIVERED_PACKETS => delivered_packets.min(MAX_DELIVERED_PACKETS) + 2 * window,
            _ => 0,
        };
        let mut has_routed = false;
        if !context.forwards_replicas {
            router.release_deferred_keys(context);
        }
        while router.peers.get_pending_counts().packets < max_packets {
            if requests.len() >= RUN {
                return true;
            }
            if let Some(queue) = self.pop_ready_queue(&mut router.peers) {
                self.serve_queue(router, context, capacity, queue, requests);
                continue;
            }
            let (start, key_count) = (self.next_unrouted_index, router.keys.count_keys());
            if start == key_count
                && self.are_queues_empty()
                && router.get_next_release_time().is_some_and(|time| time <= context.now)
            {
                router.release_deferred_keys(context);
                continue;
            }
            if has_routed || start == key_count {
                return start < key_count;
            }
            let batch_size =
                if context.forwards_replicas { FORWARDING_BATCH } else { ROUTING_BATCH };
            (self.next_unrouted_index, has_routed) = (key_count.min(start + batch_size), true);
            for index in start..self.next_unrouted_index {
                router.route_key(context, index as KeyIndex);
            }
            if context.forwards_replicas {
                router.peers.sort_ready_queues();
            }
        }
        false
    }

    fn are_queues_empty(&self) -> bool {
        self.handshake_queue.is_empty() && self.deferred_queues.is_empty()
    }

    fn pop_ready_queue(&mut self, peers: &mut PeerTable) -> Option<QueueIndex> {
        if peers.get_pending_counts().discovery_peers == 0 {
            peers.ready_queues.append(&mut self.deferred_queues);
        }
        let may_handshake = peers.get_pending_counts().handshakes < MAX_HANDSHAKES;
        self.handshake_queue
            .pop_front_if(|_| may_handshake)
            .or_else(|| peers.ready_queues.pop_front())
    }

    /// Appends about one run of packets from `queue` to `requests`, or defers the queue.
    fn serve_queue(
        &mut self,
        router: &mut Router,
        context: &Context,
        capacity: &Capacity,
        queue: QueueIndex,
        requests: &mut Vec<NewRequest>,
    ) {
        let is_open = (capacity.is_open)(router.peers[queue].peer.id());
        if !is_open && router.peers.get_pending_counts().handshakes >= MAX_HANDSHAKES {
            return self.handshake_queue.push_back(queue);
        }
        if router.peers[queue].version != router.peers.get_routing_version(context.view) {
            router.reroute_queued_keys(context, queue);
        }
        let Router { keys, peers, .. } = router;
        if context.kind.is_put() && context.view.has_sparse_tables() {
            if !is_open && needs_discovery_peer(peers, context, queue) {
                peers.update_queue(queue, |queue| queue.is_discovery_peer = true);
            } else if peers.get_pending_counts().discovery_peers > 0 {
                return self.deferred_queues.push_back(queue);
            }
        }
        let max_bytes = if is_open { REQUEST_CHUNK } else { capacity.handshake_payload_limit };
        let (mut packet_count, mut value_count) = (0, 0);
        while packet_count < RUN
            && let Some(kind) = peers[queue].select_next_kind()
        {
            // An offer is small, and its value could be sent only a round trip after the other values.
            let has_offer = context.forwards_replicas && peers[queue].has_queued_offers();
            let kind = if has_offer { RequestKind::Keys } else { kind };
            peers.update_queue(queue, |peer_queue| {
                let mut builder = RequestBuilder { context, keys, peer_queue, queue, max_bytes };
                if let Some(batch) = builder.take_keys(kind) {
                    let (request, hints) = builder.build_request(batch, is_open);
                    packet_count += request.packets;
                    if request.kind == RequestKind::Values {
                        value_count += request.key_indices.len();
                    }
                    self.last_request_id += 1;
                    peer_queue.on_send(self.last_request_id, &request);
                    requests.push((self.last_request_id, request, hints));
                }
            });
        }
        peers.update_queue(queue, |queue| queue.is_scheduled = false);
        peers.schedule_queue(queue);
        self.sent_value_count += value_count;
        // A holder with many first replicas gets them evenly spaced, so that it has time to pass each on.
        let unsent_count = keys.count_keys().saturating_sub(self.sent_value_count);
        if context.forwards_replicas && value_count > 0 && unsent_count > 0 {
            let index = unsent_count / (peers[queue].count_queued_keys() + value_count);
            peers.advance_queue(queue, index);
        }
    }
}

/// Whether none of the `DISCOVERY_PEER_SPACING` peers closest to this queue's peer is a discovery
/// peer.
fn needs_discovery_peer(peers: &PeerTable, context: &Context, queue: QueueIndex) -> bool {
    let around = context.view.iter_closest(&peers[queue].peer.id().key());
    let mut queues = around.take(DISCOVERY_PEER_SPACING).filter_map(|c| peers.find_queue(&c.id));
    queues.all(|queue| !peers[queue].is_discovery_peer)
}

/// Builds one request from the front of a peer's queue.
struct RequestBuilder<'a> {
    context: &'a Context<'a>,
    keys: &'a mut KeyTable,
    peer_queue: &'a mut PeerQueue,
    queue: QueueIndex,
    /// The payload size of one packet to this peer.
    max_bytes: usize,
}

impl RequestBuilder<'_> {
    /// Dequeues the keys of one request. A probe may become a request of another kind.
    fn take_keys(&mut self, mut kind: RequestKind) -> Option<KeyBatch> {
        let Self { context, queue, max_bytes, .. } = *self;
        let (keys, peer_queue, handler) = (&mut *self.keys, &mut *self.peer_queue, context.handler);
        let unsent = &mut peer_queue.keys_by_kind[kind as usize];
        while let Some(index) = unsent.pop_front_if(|index| keys[*index].get_result().is_some()) {
            keys[index].clear_pending(queue);
        }
        let queued = unsent.make_contiguous();
        queued.first()?;
        if kind == RequestKind::KeyProbe {
            let is_near = |index: &KeyIndex| {
                keys[*index].key.shared_bits(peer_queue.peer.id()) >= context.near_prefix_bits
            };
            let (count, size) = handler.pack_request(RequestKind::Values, queued, max_bytes);
            let fits_packet = count == queued.len() && size <= max_bytes;
            if !peer_queue.is_discovery_peer && fits_packet && queued.iter().all(is_near) {
                // The values fit one packet, as a probe would, and this request is likely the last.
                kind = RequestKind::Values;
            } else if peer_queue.last_response.is_some() {
                kind = RequestKind::Keys;
            } else {
                move_spaced_to_front(queued, handler.pack_request(kind, queued, max_bytes).0);
            }
        }
        let (mut count, mut size) = handler.pack_request(kind, queued, max_bytes);
        // A request has a single `among`, and a value above a key's own could misplace its sample.
        if kind == RequestKind::Values && context.kind.is_put() {
            let get_among = |index: &KeyIndex| keys[*index].find_peer_state(queue).map(|s| s.among);
            let mut among = queued[..count].iter().map(get_among);
            let first = among.next();
            if let Some(last_index) = among.position(|other| Some(other) != first) {
                (count, size) = handler.pack_request(kind, &queued[..=last_index], max_bytes);
            }
        }
        Some(KeyBatch { kind, key_indices: unsent.drain(..count).collect(), size })
    }

    /// Marks the keys of `batch` as sent.
    fn build_request(&mut self, batch: KeyBatch, is_open: bool) -> (PendingRequest, Hints) {
        let KeyBatch { kind, key_indices, size } = batch;
        let Context { view, handler, now, .. } = *self.context;
        let contact = view.get(self.peer_queue.peer.id());
        if let Some(contact) = contact.filter(|c| c.peer.seq() >= self.peer_queue.peer.seq()) {
            self.peer_queue.peer = contact.peer.clone();
        }
        let has_responded = self.peer_queue.has_responded();
        let mut needs_hints = matches!(kind, RequestKind::Keys | RequestKind::KeyProbe)
            || (view.has_sparse_tables() && !has_responded);
        let (mut among, mut is_confirmation) = (0, false);
        for index in &key_indices {
            let key = &mut self.keys[*index];
            needs_hints |= !has_responded
                && !contact.is_some_and(|c| c.has_known_neighbourhood(&key.key, now));
            if let Some(state) = key.find_peer_state_mut(self.queue) {
                state.pending =
                    Some(if kind == RequestKind::KeyProbe { RequestKind::Keys } else { kind });
                state.request_count += 1;
                is_confirmation |= kind == RequestKind::Keys && state.awaits_confirmation();
                among = among.max(state.among);
                needs_hints |= state.outcome == Some(Outcome::Declined);
            }
        }
        let may_forward = self.context.forwards_replicas && kind == RequestKind::Values;
        let size =
            size + if may_forward { Replicate::compute_max_overhead(key_indices.len()) } else { 0 };
        let size = size + if is_confirmation { Confirm::OVERHEAD } else { 0 };
        let packets = size.div_ceil(REQUEST_CHUNK);
        let (hints, listed) = if needs_hints {
            // Hints use only the remaining bytes of the last packet.
            let spare_bytes =
                self.max_bytes.checked_sub(size).unwrap_or(packets * REQUEST_CHUNK - size);
            let spare_bytes = if is_confirmation {
                spare_bytes.min(CONFIRMATION_HINT_BYTES)
            } else {
                spare_bytes
            };
            view.build_hints(self.peer_queue.peer.id(), spare_bytes, self.count_neighbours(kind))
        } else {
            Default::default()
        };
        let response_size = handler.estimate_response_size(kind, key_indices.len());
        let request = PendingRequest {
            peer: self.peer_queue.peer.clone(),
            kind,
            among: if kind == RequestKind::ForcedValues { 0 } else { among },
            has_outcome: std::iter::repeat_n(false, key_indices.len()).collect(),
            key_indices,
            sent: now,
            is_confirmation,
            max_delay: Duration::ZERO,
            forwarding: None,
            queue: self.queue,
            packets: packets.max(response_size.div_ceil(RESPONSE_CHUNK)),
            listed,
            opens_connection: !is_open,
            added_peers: false,
        };
        (request, hints)
    }

    /// The number of the peer's own neighbours that a request of `kind` asks for.
    fn count_neighbours(&self, kind: RequestKind) -> u8 {
        let is_probe_partial = kind == RequestKind::KeyProbe
            && !self.peer_queue.keys_by_kind[RequestKind::KeyProbe as usize].is_empty();
        let is_sparse = self.context.view.has_sparse_tables() && !self.peer_queue.has_responded();
        match self.context.kind {
            QueryKind::FindPeers(_) | QueryKind::VerifyClosest(_) => RECORDS_PER_NEIGHBOURHOOD,
            // The keys that remain queued need the peers between the probed keys.
            _ if is_probe_partial => RECORDS_PER_NEIGHBOURHOOD,
            QueryKind::Put(..) if is_sparse => RECORDS_PER_PACKET,
            _ => 0,
        }
    }
}

/// Moves `count` evenly spaced items to the front.
fn move_spaced_to_front(key_indices: &mut [KeyIndex], count: usize) {
    key_indices.sort_unstable();
    (0..count).for_each(|i| key_indices.swap(i, i * key_indices.len() / count));
}
