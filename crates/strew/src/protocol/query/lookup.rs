//! Tracks the requests of a query that are in flight, and applies their responses and failures.

use std::time::{Duration, Instant};

use foldhash::HashMap;
use strew_wire::{
    LinkError, NodeId, Peer, Refusal,
    budget::RESPONSE_CHUNK,
    message::{Hints, Request},
    packet::Reason,
};

use super::{
    batcher::{Batcher, Capacity},
    context::{Context, QueryKind},
    event::QueryEvent,
    handler::{ParsedResponse, QueryHandler},
    key_table::{KeyResult, KeyTable},
    lag::LagDetector,
    overdue::{OverdueDetector, compute_timeout},
    peer_queue::{Health, PeerQueue},
    replication::{compute_confirmation_delay, needs_priority, plan_forwarding, update_phase},
    request::{Outcome, PendingRequest, QueueIndex, RequestId, RequestKind},
    router::Router,
};
use crate::protocol::view::{PeerStatus, View};

/// After this many consecutive timeouts of one peer without a response from any, a query ends.
const MAX_OFFLINE_FAILURES: u8 = 3;

/// After this many unconfirmed timeouts of one peer, a query continues without it.
const MAX_UNCONFIRMED_FAILURES: u8 = 5;

/// A peer that keeps declining a key with new ENRs is believed this many times.
const MAX_TRUNCATED_RESPONSES: u8 = 4;

/// How often a query with slow peers checks whether the link has capacity for hedged requests.
const HEDGE_CHECK_INTERVAL: Duration = Duration::from_millis(100);

/// A request for the link.
pub(crate) struct Transmit {
    pub(crate) id: RequestId,
    pub(crate) to: Peer,
    pub(crate) request: Request,
    /// The estimated size of the response in bytes.
    pub(crate) expected_size: usize,
    /// The time for which the peer may withhold the response.
    pub(crate) max_delay: Duration,
    /// Whether it precedes the packets that wait in the link.
    pub(crate) has_priority: bool,
}

/// What an event means for the routing of keys.
pub(super) enum RoutingUpdate {
    Slow(NodeId),
    /// Outcomes by index in the request, and the outcome of the other keys if the request has
    /// ended.
    Outcomes(RequestId, Vec<(usize, Outcome)>, Option<Outcome>),
}

pub(super) struct Lookup {
    pub(super) router: Router,
    batcher: Batcher,
    requests: HashMap<RequestId, PendingRequest>,
    last_response: Option<Instant>,
    lag_detector: LagDetector,
    /// The peers that the link has reported as slow or whose requests are overdue, and when.
    slow_peers: Vec<(NodeId, Instant)>,
    overdue_detector: OverdueDetector,
}

impl Lookup {
    pub(super) fn new(keys: KeyTable) -> Self {
        let (batcher, requests, lag_detector, slow_peers, overdue_detector) = Default::default();
        Self {
            router: Router::new(keys),
            batcher,
            requests,
            last_response: None,
            lag_detector,
            slow_peers,
            overdue_detector,
        }
    }

    pub(super) fn get_request(&self, id: RequestId) -> Option<&PendingRequest> {
        self.requests.get(&id)
    }

    pub(super) fn iter_requests(&self) -> impl Iterator<Item = &PendingRequest> {
        let queues = (0..self.router.peers.count_queues())
            .map(|queue| &self.router.peers[queue as QueueIndex]);
        queues.flat_map(|queue| &queue.requests).filter_map(|id| self.requests.get(id))
    }

    /// The next time after `now` at which a poll has something to do without an event.
    pub(super) fn poll_timeout(&self, now: Instant) -> Option<Instant> {
        let release_time = self.router.get_next_release_time().filter(|time| *time > now);
        let hedge_time = (!self.slow_peers.is_empty()).then(|| now + HEDGE_CHECK_INTERVAL);
        let overdue_time = self.overdue_detector.poll_timeout();
        [release_time, hedge_time, overdue_time, self.lag_detector.poll_timeout()]
            .into_iter()
            .flatten()
            .min()
    }

    /// Reports the peers of overdue requests as slow.
    pub(super) fn check_for_overdue_requests(&mut self, now: Instant) {
        let is_pending = |id: &RequestId| self.requests.contains_key(id);
        while let Some(id) = self.overdue_detector.poll_request(now, is_pending) {
            self.slow_peers.push((*self.requests[&id].peer.id(), now));
        }
    }

    /// Marks the peers that lag, and routes their keys to the next closest ones.
    pub(super) fn check_for_lag(&mut self, context: &Context, capacity: &Capacity) {
        if !self.lag_detector.begin_check(capacity, self.router.peers.count_queues(), context.now) {
            return;
        }
        let is_suspect = |queue: &PeerQueue| {
            queue.health == Health::Slow
                || queue.is_rate_limited()
                || self.slow_peers.iter().any(|(id, _)| id == queue.peer.id())
        };
        let (peers, mut lagging) = (&mut self.router.peers, Vec::new());
        for index in 0..peers.count_queues() as QueueIndex {
            let queue = &peers[index];
            if let Some(oldest) = queue.requests.front().and_then(|id| self.requests.get(id))
                && !queue.is_lagging
                && self.lag_detector.is_lagging(queue, oldest, is_suspect(queue), context)
            {
                tracing::debug!(peer = %queue.peer.id(), query_age = ?(context.now - context.start), request_age = ?(context.now - oldest.sent), ?oldest.kind, "the peer lags");
                peers.update_queue(index, |queue| queue.is_lagging = true);
                lagging.push(index);
            }
        }
        self.router.initial_view_version.take_if(|_| !lagging.is_empty());
        lagging.into_iter().for_each(|queue| self.reroute_all_keys(context, queue));
    }

    /// Emits the requests to send now. Returns whether to call again without waiting.
    pub(super) fn poll_transmits(
        &mut self,
        context: &Context,
        capacity: &Capacity,
        emit: &mut dyn FnMut(Transmit),
    ) -> bool {
        let mut requests = Vec::new();
        let mut has_more =
            self.batcher.poll_requests(&mut self.router, context, capacity, &mut requests);
        for (id, mut pending, hints) in requests {
            let has_priority = needs_priority(&self.router, context, &pending);
            pending.forwarding = plan_forwarding(&mut self.router, context, &pending);
            pending.max_delay = compute_confirmation_delay(&self.router, context, &pending);
            // The keys that this has deferred may be due.
            has_more |= pending.forwarding.is_some();
            let PendingRequest { kind, ref peer, ref key_indices, max_delay, .. } = pending;
            // A response that may contain ENRs is likely to fill its packet.
            let expects_records = matches!(kind, RequestKind::Keys | RequestKind::KeyProbe)
                || hints.scope != Hints::NO_SCOPE;
            let expected_size = (context.handler.estimate_response_size(kind, key_indices.len()))
                .max(if expects_records && !pending.is_confirmation { RESPONSE_CHUNK } else { 0 });
            let request = context.handler.build_request(&pending, &self.router.keys, hints);
            tracing::trace!(peer = %peer.id(), ?kind, keys = key_indices.len(), expected_size, "request");
            emit(Transmit {
                id,
                to: peer.clone(),
                request,
                expected_size,
                max_delay,
                has_priority,
            });
            if (has_priority && kind == RequestKind::Keys) || context.handler.hedges_early() {
                let timeout = compute_timeout(context.rtt, pending.opens_connection);
                self.overdue_detector.add_request(id, context.now + timeout);
            }
            self.requests.insert(id, pending);
        }
        has_more
    }

    /// Updates the handler, the view and the peer's health from `event`. Returns `None` if its
    /// request has already ended.
    pub(super) fn record_event(
        &mut self,
        event: QueryEvent,
        handler: &mut dyn QueryHandler,
        view: &mut View,
        now: Instant,
    ) -> Option<RoutingUpdate> {
        let (id, error) = match event {
            QueryEvent::Slow(peer) => return Some(RoutingUpdate::Slow(peer)),
            QueryEvent::Error(id, error) => (id, error),
            QueryEvent::Response { id, answer, peers, is_last } => {
                let request = self.requests.get(&id)?;
                let queue = request.queue;
                if let Some(response) = handler.parse_response(request, *answer) {
                    let ParsedResponse { outcomes, default_outcome, closer } = response;
                    self.record_response(id, view, now);
                    let request = self.requests.get_mut(&id)?;
                    // A peer that declines values neither verifies nor stores them.
                    let is_typical =
                        !matches!(request.kind, RequestKind::Values | RequestKind::ForcedValues)
                            || outcomes.iter().any(|(_, outcome)| *outcome == Outcome::Settled);
                    if self.lag_detector.is_late_confirmation(request, now) {
                        self.router.initial_view_version = None;
                        self.router.peers.update_queue(queue, |queue| queue.is_lagging = true);
                    }
                    let peer_queue = &self.router.peers[queue];
                    if is_typical
                        && !peer_queue.is_lagging
                        && !peer_queue.is_rate_limited()
                        && request.peer.id() != view.get_local_id()
                    {
                        self.lag_detector.record_response(request, now);
                    }
                    if handler.rejects_peer(request.peer.id()) {
                        self.router.peers.set_health(queue, Health::Refusing);
                    }
                    for peer in peers {
                        request.added_peers |= view.add_reported_peer(peer, &request.peer, now);
                    }
                    if is_last {
                        view.on_claims(request.peer.id(), &request.listed, &closer, now);
                    }
                    let default_outcome = is_last.then_some(default_outcome);
                    return Some(RoutingUpdate::Outcomes(id, outcomes, default_outcome));
                }
                (id, LinkError::Malformed)
            }
        };
        let request = self.requests.get(&id)?;
        tracing::debug!(peer = %request.peer.id(), %error, "request failed");
        handler.on_error(request, error);
        Some(RoutingUpdate::Outcomes(id, Vec::new(), Some(self.record_error(id, error, view, now))))
    }

    /// Routes the keys that `update` affects.
    pub(super) fn apply_update(&mut self, context: &Context, update: RoutingUpdate) {
        match update {
            RoutingUpdate::Slow(peer) => self.slow_peers.push((peer, context.now)),
            RoutingUpdate::Outcomes(id, outcomes, default_outcome) => {
                let Some(request) = self.requests.get_mut(&id) else { return };
                for (index, outcome) in outcomes {
                    apply_outcome(&mut self.router, context, request, index, outcome);
                }
                if let Some(outcome) = default_outcome {
                    self.end_request(context, id, outcome);
                }
            }
        }
    }

    /// Stops waiting for slow peers and reroutes their keys.
    pub(super) fn skip_slow_peers(&mut self, context: &Context) {
        self.router.peers.skips_slow_peers = true;
        self.hedge_slow_peers(context, false);
        for queue in 0..self.router.peers.count_queues() as QueueIndex {
            if self.router.peers[queue].health == Health::Slow {
                self.reroute_all_keys(context, queue);
            }
        }
    }

    fn record_response(&mut self, id: RequestId, view: &mut View, now: Instant) {
        let request = &self.requests[&id];
        view.update_peer_status(&request.peer, PeerStatus::Alive, now);
        if request.peer.id() != view.get_local_id() {
            self.last_response = Some(now);
        }
        self.router.peers.update_queue(request.queue, |queue| queue.on_response(request, now));
    }

    /// Returns the outcome of the request's keys. After `Outcome::Retry`, the peer's [`Health`]
    /// determines whether they are sent to it again.
    fn record_error(
        &mut self,
        id: RequestId,
        error: LinkError,
        view: &mut View,
        now: Instant,
    ) -> Outcome {
        let (PendingRequest { peer, queue, .. }, peers) =
            (&self.requests[&id], &mut self.router.peers);
        if error == LinkError::Forged {
            // The node may be reachable, so its authentic record gets a separate queue.
            peers.detach_queue(peer.id());
        }
        match error {
            _ if view.record_error(peer, error, now) => {
                peers.set_health(*queue, Health::Unreachable)
            }
            LinkError::Offline => self.record_unconfirmed_timeout(id, view, now),
            LinkError::Refused(Refusal::Busy(_) | Refusal::Other(Reason::UnknownExchange)) => {
                peers.set_health(*queue, Health::Unavailable);
            }
            // A smaller sample may still fit.
            LinkError::Refused(Refusal::Other(Reason::Full)) => {
                self.record_response(id, view, now);
                return Outcome::Refused;
            }
            _ => peers.set_health(*queue, Health::Refusing),
        }
        Outcome::Retry
    }

    /// The peer keeps its rank and is retried, since the timeout may be caused by a local outage.
    fn record_unconfirmed_timeout(&mut self, id: RequestId, view: &mut View, now: Instant) {
        let (PendingRequest { queue, sent, .. }, Router { keys, peers, .. }) =
            (&self.requests[&id], &mut self.router);
        let (count, first) = match peers[*queue].offline_failures {
            // One timeout fails all requests to the peer.
            Some((.., last)) if *sent < last => return,
            Some((count, first, _)) => (count.saturating_add(1), first),
            None => (1, now),
        };
        peers.update_queue(*queue, |queue| queue.offline_failures = Some((count, first, now)));
        if count >= MAX_OFFLINE_FAILURES && self.last_response.is_none_or(|last| last < first) {
            view.set_offline();
            for index in keys.iter_indices() {
                keys.finish_key(index, keys[index].get_result().unwrap_or(KeyResult::Unavailable));
            }
        } else if count >= MAX_UNCONFIRMED_FAILURES {
            peers.set_health(*queue, Health::Unavailable);
        }
    }

    /// Completes request `id`, and applies `outcome` to the keys that have none.
    fn end_request(&mut self, context: &Context, id: RequestId, outcome: Outcome) {
        let Some(mut request) = self.requests.remove(&id) else { return };
        if context.now < request.sent + compute_timeout(context.rtt, request.opens_connection) {
            self.overdue_detector.record_timely_response();
        }
        let (router, queue) = (&mut self.router, request.queue);
        for index in 0..request.key_indices.len() {
            apply_outcome(router, context, &mut request, index, outcome);
        }
        router.peers.update_queue(queue, |queue| queue.on_request_end(id, &request));
        if request.kind == RequestKind::KeyProbe || router.peers[queue].health.is_failed() {
            router.reroute_queued_keys(context, queue);
        }
        router.peers.schedule_queue(queue);
        // Send this peer's keys before opening more connections, which could evict its session from
        // the cache. With sparse tables it is better to wait for the records that other peers
        // return.
        // So do first replicas that have waited for a lookup, which would otherwise all arrive last.
        let precedes_values = context.forwards_replicas
            && !request.is_confirmation
            && matches!(request.kind, RequestKind::Keys | RequestKind::KeyProbe);
        if (request.opens_connection || precedes_values) && !context.view.has_sparse_tables() {
            router.peers.advance_queue(queue, 0);
        }
    }

    /// Queries other peers beside those that have been reported as slow and still are. If
    /// `requires_silence`, that is postponed for a peer that has responded in this query.
    pub(super) fn hedge_slow_peers(&mut self, context: &Context, requires_silence: bool) {
        for (peer, time) in std::mem::take(&mut self.slow_peers) {
            let peers = &mut self.router.peers;
            if let Some(queue) = peers.find_queue(&peer)
                && peers[queue].health == Health::Responsive
                && peers[queue].last_response <= Some(time)
                && !peers[queue].requests.is_empty()
            {
                if requires_silence && peers[queue].has_responded() {
                    self.slow_peers.push((peer, time));
                    continue;
                }
                peers.set_health(queue, Health::Slow);
                self.router.initial_view_version = None;
                self.reroute_all_keys(context, queue);
            }
        }
    }

    /// Routes the unsent and the in-flight keys of a queue again.
    fn reroute_all_keys(&mut self, context: &Context, queue: QueueIndex) {
        self.router.reroute_queued_keys(context, queue);
        let requests =
            self.router.peers[queue].requests.iter().filter_map(|id| self.requests.get(id));
        for request in requests.collect::<Vec<_>>() {
            for (index, key_index) in request.key_indices.iter().enumerate() {
                // The peer may never forward these values.
                update_phase(&mut self.router, context, request, index, Outcome::Retry);
                self.router.route_key(context, *key_index);
            }
        }
    }
}

/// Records `outcome` for the key at `index` in `request`, and routes that key. Only the first
/// outcome for each key is applied.
fn apply_outcome(
    router: &mut Router,
    context: &Context,
    request: &mut PendingRequest,
    index: usize,
    outcome: Outcome,
) {
    if request.has_outcome.get_mut(index).is_none_or(|seen| std::mem::replace(seen, true)) {
        return;
    }
    let key_index = request.key_indices[index];
    if let Some(state) = router.keys[key_index].find_peer_state_mut(request.queue) {
        state.pending = None;
        state.outcome = if outcome == Outcome::Retry { state.outcome } else { Some(outcome) };
        if outcome == Outcome::Wanted && matches!(context.kind, QueryKind::Get(_)) {
            // Other values filled the response, so a repeated request makes progress.
            state.request_count = 1;
        } else if outcome == Outcome::Declined && request.kind == RequestKind::ForcedValues {
            state.outcome = Some(Outcome::Refused);
            // Its other keys would take as many requests to be refused.
            router.peers.update_queue(request.queue, |queue| queue.is_lagging = true);
        } else if outcome == Outcome::Declined
            && context.kind.is_put()
            && !state.has_requests_left()
        {
            state.outcome = Some(Outcome::Refused);
        } else if outcome == Outcome::Declined {
            // If the response added peers, it may have been truncated, so allow another request.
            // Otherwise record that the peer declined at this `among`.
            let may_repeat = request.added_peers && state.request_count < MAX_TRUNCATED_RESPONSES;
            state.declined_among = if may_repeat { 0 } else { request.among };
        }
    }
    if outcome == Outcome::Finished {
        router.keys.finish_key(key_index, KeyResult::Complete);
    }
    update_phase(router, context, request, index, outcome);
    router.route_key(context, key_index);
}
