//! The per-key state of a query.

use std::ops::{Index, IndexMut};

use smallvec::SmallVec;
use strew_wire::Key;

use super::request::{KeyIndex, Outcome, PendingRequest, QueueIndex, RequestKind};

/// The maximum number of requests for one key to one peer, regardless of the responses.
const MAX_REQUESTS: u8 = 12;

/// The final result of the query for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum KeyResult {
    Complete,
    /// No candidate peer remained.
    Exhausted,
    /// Required peers do not respond now, so a later query may succeed.
    Unavailable,
}

pub(crate) struct KeyTable {
    states: Vec<KeyState>,
    /// The number of keys without a result.
    open_count: usize,
}

#[derive(Debug)]
pub(crate) struct KeyState {
    pub(crate) key: Key,
    pub(super) peer_states: SmallVec<KeyPeerState, 1>,
    pub(super) phase: Phase,
    result: Option<KeyResult>,
}

/// The progress of a put that stores the first replica of every key before any second one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Phase {
    /// The first replica has not been sent, or the put does not defer replicas.
    First,
    /// The first replica is stored or in flight, and the key is not routed until the router releases it.
    Deferred,
    /// The other replicas are being stored. Forwarded ones are confirmed by key first.
    Rest,
}

/// The state of one key at one peer.
#[derive(Clone, Copy, Debug)]
pub(super) struct KeyPeerState {
    pub(super) queue: QueueIndex,
    /// The outcome of the peer's latest response.
    pub(super) outcome: Option<Outcome>,
    /// The kind of the request that is queued or in flight.
    pub(super) pending: Option<RequestKind>,
    /// The `among` value of the last or the queued request.
    pub(super) among: u16,
    /// The `among` value at which the peer has declined the key.
    pub(super) declined_among: u16,
    pub(super) request_count: u8,
    /// Whether another holder has been asked to forward the value to this peer.
    pub(super) is_target: bool,
}

impl KeyTable {
    /// `keys` should be sorted, so that those of one peer are routed together.
    pub(crate) fn new(keys: impl IntoIterator<Item = Key>) -> Self {
        let create_state =
            |key| KeyState { key, peer_states: SmallVec::new(), phase: Phase::First, result: None };
        let states = Vec::from_iter(keys.into_iter().map(create_state));
        Self { open_count: states.len(), states }
    }

    pub(crate) fn iter_indices(&self) -> impl Iterator<Item = KeyIndex> + use<> {
        0..self.states.len() as KeyIndex
    }

    pub(crate) fn iter_request_keys(&self, request: &PendingRequest) -> impl Iterator<Item = Key> {
        request.key_indices.iter().map(|index| self[*index].key)
    }

    pub(super) fn count_keys(&self) -> usize {
        self.states.len()
    }

    pub(super) fn count_open_keys(&self) -> usize {
        self.open_count
    }

    pub(super) fn finish_key(&mut self, index: KeyIndex, result: KeyResult) {
        self.open_count -= usize::from(self[index].result.replace(result).is_none());
    }

    /// Clears the result of a key, and returns whether it had one.
    pub(super) fn reopen_key(&mut self, index: KeyIndex) -> bool {
        let had_result = self[index].result.take().is_some();
        self.open_count += usize::from(had_result);
        had_result
    }
}

impl Index<KeyIndex> for KeyTable {
    type Output = KeyState;

    fn index(&self, index: KeyIndex) -> &KeyState {
        &self.states[index as usize]
    }
}

impl IndexMut<KeyIndex> for KeyTable {
    fn index_mut(&mut self, index: KeyIndex) -> &mut KeyState {
        &mut self.states[index as usize]
    }
}

impl KeyState {
    pub(crate) fn get_result(&self) -> Option<KeyResult> {
        self.result
    }

    /// Counts the peers whose latest response had `outcome`.
    pub(crate) fn count_outcomes(&self, outcome: Outcome) -> usize {
        self.peer_states.iter().filter(|state| state.outcome == Some(outcome)).count()
    }

    pub(super) fn find_peer_state(&self, queue: QueueIndex) -> Option<&KeyPeerState> {
        self.peer_states.iter().find(|state| state.queue == queue)
    }

    pub(super) fn find_peer_state_mut(&mut self, queue: QueueIndex) -> Option<&mut KeyPeerState> {
        self.peer_states.iter_mut().find(|state| state.queue == queue)
    }

    pub(super) fn find_or_create_peer_state(&mut self, queue: QueueIndex) -> &mut KeyPeerState {
        let index =
            self.peer_states.iter().position(|state| state.queue == queue).unwrap_or_else(|| {
                self.peer_states.push(KeyPeerState::new(queue));
                self.peer_states.len() - 1
            });
        &mut self.peer_states[index]
    }

    /// Records that the key is no longer queued or in flight at this peer.
    pub(super) fn clear_pending(&mut self, queue: QueueIndex) {
        if let Some(state) = self.find_peer_state_mut(queue) {
            state.pending = None;
        }
    }
}

impl KeyPeerState {
    pub(super) fn new(queue: QueueIndex) -> Self {
        Self {
            queue,
            outcome: None,
            pending: None,
            among: 0,
            declined_among: 0,
            request_count: 0,
            is_target: false,
        }
    }

    /// Whether the value may be on its way from another holder, and the peer has not been asked yet.
    pub(super) fn awaits_confirmation(&self) -> bool {
        self.is_target && self.outcome.is_none()
    }

    /// Whether the value is stored at this peer, or is queued or in flight to it.
    pub(super) fn has_value(&self) -> bool {
        self.is_settled() || self.pending.is_some_and(|kind| kind != RequestKind::Keys)
    }

    pub(super) fn has_requests_left(&self) -> bool {
        self.request_count < MAX_REQUESTS
    }

    pub(super) fn is_settled(&self) -> bool {
        self.outcome == Some(Outcome::Settled)
    }
}
