//! Applies the decisions of the policies to the keys and the peer queues of a query.

use std::{cmp::Reverse, collections::BinaryHeap, time::Instant};

use super::{
    candidates::KeyContext,
    context::Context,
    key_table::{KeyResult, KeyTable, Phase},
    peer_table::PeerTable,
    policy::{Action, Decision, decide_route, find_misplaced_replicas},
    request::{KeyIndex, Outcome, QueueIndex, RequestKind},
};

/// The maximum number of peers queried for one key in addition to `peer_count`, regardless of how
/// many closer peers are reported.
const MAX_EXTRA_HOPS: usize = 128;

pub(super) struct Router {
    pub(super) keys: KeyTable,
    pub(super) peers: PeerTable,
    /// The view version at the start of the query. `None` once a peer has become slow, or a peer
    /// outside a key's closest candidates has been queried.
    pub(super) initial_view_version: Option<u64>,
    /// The keys in `Phase::Deferred`, each with the earliest time of its release.
    deferred_keys: BinaryHeap<Reverse<(Instant, KeyIndex)>>,
}

impl Router {
    pub(super) fn new(keys: KeyTable) -> Self {
        Self {
            keys,
            peers: PeerTable::default(),
            initial_view_version: None,
            deferred_keys: BinaryHeap::new(),
        }
    }

    /// Queues a key for the peers that should receive it next, or finishes it.
    pub(super) fn route_key(&mut self, context: &Context, index: KeyIndex) {
        let key = &self.keys[index];
        if key.get_result().is_some() || key.phase == Phase::Deferred {
            return;
        }
        let mut result = match decide_route(&self.build_key_context(context, index)) {
            Decision::Finish(result) => result,
            Decision::Send(actions) => {
                actions.iter().for_each(|action| self.enqueue_key(context, index, action));
                if self.keys[index].peer_states.iter().any(|state| state.pending.is_some()) {
                    return;
                }
                KeyResult::Exhausted
            }
        };
        if result == KeyResult::Exhausted {
            let set = self.build_key_context(context, index).select_candidates(context.peer_count);
            result = if set.has_transient_failure { KeyResult::Unavailable } else { result };
        }
        self.keys.finish_key(index, result);
    }

    /// Postpones the other replicas of a key until `time`, and until no first replica is unsent.
    pub(super) fn defer_key(&mut self, index: KeyIndex, time: Instant) {
        self.keys[index].phase = Phase::Deferred;
        self.deferred_keys.push(Reverse((time, index)));
    }

    pub(super) fn get_next_release_time(&self) -> Option<Instant> {
        self.deferred_keys.peek().map(|Reverse((time, _))| *time)
    }

    /// Routes all deferred keys that are due, so that those of one peer share requests.
    pub(super) fn release_deferred_keys(&mut self, context: &Context) {
        while let Some(&Reverse((time, index))) = self.deferred_keys.peek()
            && time <= context.now
        {
            self.deferred_keys.pop();
            if self.keys[index].phase == Phase::Deferred {
                self.keys[index].phase = Phase::Rest;
                self.route_key(context, index);
            }
        }
    }

    /// Removes the unsent keys from all queues, and then routes them again.
    pub(super) fn reroute_unsent_keys(&mut self, context: &Context) {
        let queues = 0..self.peers.count_queues() as QueueIndex;
        let mut indices =
            Vec::from_iter(queues.flat_map(|queue| self.take_unsent_keys(context, queue)));
        indices.sort_unstable();
        indices.dedup();
        indices.into_iter().for_each(|index| self.route_key(context, index));
    }

    /// Routes the unsent keys of a queue again.
    pub(super) fn reroute_queued_keys(&mut self, context: &Context, queue: QueueIndex) {
        self.take_unsent_keys(context, queue)
            .into_iter()
            .for_each(|index| self.route_key(context, index));
    }

    fn take_unsent_keys(&mut self, context: &Context, queue: QueueIndex) -> Vec<KeyIndex> {
        let version = self.peers.get_routing_version(context.view);
        let keys_by_kind = self.peers.update_queue(queue, |queue| {
            queue.version = version;
            std::mem::take(&mut queue.keys_by_kind)
        });
        let indices = Vec::from_iter(keys_by_kind.into_iter().flatten());
        indices.iter().for_each(|index| self.keys[*index].clear_pending(queue));
        indices
    }

    /// Reopens the keys of a put that have a misplaced replica, and returns whether there are any.
    pub(super) fn replace_misplaced_replicas(&mut self, context: &Context) -> bool {
        // With an unchanged view, every replica was sent to one of the closest candidates.
        if !context.kind.is_put() || self.initial_view_version == Some(context.view.get_version()) {
            return false;
        }
        for index in self.keys.iter_indices() {
            let misplaced = find_misplaced_replicas(&self.build_key_context(context, index));
            for state in &mut self.keys[index].peer_states {
                if misplaced.contains(&state.queue) {
                    state.outcome = Some(Outcome::Refused);
                }
            }
            if !misplaced.is_empty() && self.keys.reopen_key(index) {
                self.route_key(context, index);
            }
        }
        self.keys.count_open_keys() > 0
    }

    pub(super) fn build_key_context<'a, 'q>(
        &'a self,
        query: &'a Context<'q>,
        index: KeyIndex,
    ) -> KeyContext<'a, 'q> {
        KeyContext { query, peers: &self.peers, index, state: &self.keys[index] }
    }

    /// Appends the key to the peer's queue, unless it is already pending there or has reached
    /// a limit on its requests or its peers.
    fn enqueue_key(&mut self, context: &Context, index: KeyIndex, action: &Action) {
        self.initial_view_version.take_if(|_| action.is_fallback);
        let (queue, key) =
            (self.peers.find_or_create_queue(&action.to.peer), &mut self.keys[index]);
        // Remove the states of peers from which the key was rerouted before any request was sent.
        key.peer_states
            .retain(|state| state.pending.is_some() || state.request_count > 0 || state.is_target);
        if key.find_peer_state(queue).is_none()
            && key.peer_states.len() >= context.peer_count + MAX_EXTRA_HOPS
        {
            return;
        }
        let state = key.find_or_create_peer_state(queue);
        if state.pending.is_some() || !state.has_requests_left() {
            return;
        }
        state.pending = Some(action.kind);
        state.among = action.among.try_into().unwrap_or(u16::MAX);
        let version = self.peers.get_routing_version(context.view);
        let is_first_offer = context.forwards_replicas
            && key.phase == Phase::First
            && action.kind == RequestKind::Keys
            && !self.peers[queue].has_queued_offers();
        self.peers.update_queue(queue, |queue| {
            if queue.keys_by_kind.iter().all(|keys| keys.is_empty()) {
                queue.version = version;
            }
            queue.keys_by_kind[action.kind as usize].push_back(index);
        });
        self.peers.schedule_queue(queue);
        // An offer is small, and finds a dead or a wrong peer while the link carries other values.
        if is_first_offer {
            self.peers.advance_queue(queue, 0);
        }
    }
}
