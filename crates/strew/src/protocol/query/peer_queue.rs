//! The per-peer state of a query.

use std::{collections::VecDeque, time::Instant};

use strew_wire::{
    Peer,
    budget::{REQUEST_CHUNK, RUN},
};

use super::request::{KeyIndex, PendingRequest, RequestId, RequestKind};

/// The maximum number of packets of pending requests to one peer. A peer with a disk store commits
/// this many in one transaction.
const MAX_PENDING_PACKETS: usize = 1024;

/// The link sends only a window of packets to one peer at a time, so a longer request must not keep
/// the query from sending to other peers.
const MAX_COUNTED_PACKETS: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Health {
    Responsive,
    /// The peer keeps its rank, but other peers are queried in the meantime.
    Slow,
    /// The peer is alive but returns no usable response.
    Refusing,
    /// The peer returns no usable response now, but may later.
    Unavailable,
    Unreachable,
}

impl Health {
    pub(super) fn is_failed(self) -> bool {
        matches!(self, Self::Refusing | Self::Unavailable | Self::Unreachable)
    }
}

/// The work that a query waits for, at one responsive peer or summed over all of them.
#[derive(Default)]
pub(super) struct PendingCounts {
    pub(super) packets: usize,
    pub(super) handshakes: usize,
    pub(super) discovery_peers: usize,
    /// The peers that are slow or unreachable.
    pub(super) stalled_peers: usize,
}

#[derive(Debug)]
pub(super) struct PeerQueue {
    pub(super) peer: Peer,
    pub(super) health: Health,
    /// The keys that have not been sent, indexed by [`RequestKind`].
    pub(super) keys_by_kind: [VecDeque<KeyIndex>; 4],
    /// The routing version with which the oldest queued key was routed.
    pub(super) version: u64,
    pub(super) requests: VecDeque<RequestId>,
    /// Whether this queue is in one of the query's lists of ready queues.
    pub(super) is_scheduled: bool,
    /// When the peer last responded in this query.
    pub(super) last_response: Option<Instant>,
    /// When it last completed a request of many packets.
    pub(super) last_bulk_response: Option<Instant>,
    /// Whether the query prefers the next closest peer to this one.
    pub(super) is_lagging: bool,
    /// Whether the peer is queried for its neighbours before samples are sent to any of them.
    pub(super) is_discovery_peer: bool,
    /// Consecutive [`LinkError::Offline`](strew_wire::LinkError::Offline) failures, and the time of
    /// the first and of the last.
    pub(super) offline_failures: Option<(u8, Instant, Instant)>,
    /// Whether a request is performing the handshake. Other requests wait for it, so that they can
    /// use full packets.
    is_handshaking: bool,
    is_probing: bool,
    pending_packets: usize,
    counted_packets: usize,
}

impl PeerQueue {
    pub(super) fn new(peer: Peer) -> Self {
        Self {
            peer,
            health: Health::Responsive,
            keys_by_kind: Default::default(),
            version: 0,
            requests: VecDeque::new(),
            is_scheduled: false,
            last_response: None,
            last_bulk_response: None,
            is_lagging: false,
            is_discovery_peer: false,
            offline_failures: None,
            is_handshaking: false,
            is_probing: false,
            pending_packets: 0,
            counted_packets: 0,
        }
    }

    pub(super) fn count_queued_keys(&self) -> usize {
        self.keys_by_kind.iter().map(VecDeque::len).sum()
    }

    pub(super) fn has_queued_offers(&self) -> bool {
        !self.keys_by_kind[RequestKind::Keys as usize].is_empty()
    }

    pub(super) fn has_responded(&self) -> bool {
        self.last_response.is_some()
    }

    pub(super) fn is_rate_limited(&self) -> bool {
        self.peer.entry().is_some_and(|entry| entry.rate.is_some())
    }

    /// Whether the query expects timely responses from this peer.
    pub(super) fn is_reliable(&self) -> bool {
        self.health == Health::Responsive && !self.is_lagging
    }

    /// The packets that are pending, and those that the queued keys will cause.
    pub(super) fn estimate_packets(&self, value_size: usize) -> usize {
        self.pending_packets + self.count_queued_keys() * value_size / REQUEST_CHUNK
    }

    /// Counts the pending work at this peer. The work counts as 0 unless the peer is responsive.
    pub(super) fn count_pending(&self) -> PendingCounts {
        match self.health {
            Health::Responsive => PendingCounts {
                packets: if self.is_lagging { 0 } else { self.counted_packets },
                handshakes: self.is_handshaking.into(),
                discovery_peers: (self.is_discovery_peer && self.is_handshaking).into(),
                stalled_peers: 0,
            },
            Health::Slow | Health::Unreachable => {
                PendingCounts { stalled_peers: 1, ..PendingCounts::default() }
            }
            _ => PendingCounts::default(),
        }
    }

    /// Returns the kind of the next request, or `None` if the queue is empty or blocked.
    pub(super) fn select_next_kind(&self) -> Option<RequestKind> {
        if self.health != Health::Responsive
            || self.is_handshaking
            || self.pending_packets >= MAX_PENDING_PACKETS
        {
            return None;
        }
        [RequestKind::ForcedValues, RequestKind::Values, RequestKind::Keys, RequestKind::KeyProbe]
            .into_iter()
            .filter(|kind| !(self.is_probing && *kind == RequestKind::KeyProbe))
            .find(|kind| !self.keys_by_kind[*kind as usize].is_empty())
    }

    pub(super) fn on_send(&mut self, id: RequestId, request: &PendingRequest) {
        self.requests.push_back(id);
        self.pending_packets += request.packets;
        self.counted_packets += count_window_packets(request);
        self.is_handshaking = request.opens_connection;
        self.is_probing |= request.kind == RequestKind::KeyProbe;
    }

    pub(super) fn on_response(&mut self, request: &PendingRequest, now: Instant) {
        self.last_bulk_response =
            self.last_bulk_response.max((request.packets >= RUN / 2).then_some(now));
        self.last_response = Some(now);
        self.offline_failures = None;
        self.is_handshaking = false;
        if self.health == Health::Slow {
            self.health = Health::Responsive;
        }
    }

    pub(super) fn on_request_end(&mut self, id: RequestId, request: &PendingRequest) {
        if let Some(index) = self.requests.iter().position(|other| *other == id) {
            self.requests.remove(index);
        }
        self.pending_packets -= request.packets;
        self.counted_packets -= count_window_packets(request);
        self.is_handshaking &= !request.opens_connection;
        // A slow event can arrive in the same batch as the peer's last response.
        if self.requests.is_empty() && self.health == Health::Slow {
            self.health = Health::Responsive;
        }
        self.is_probing &= request.kind != RequestKind::KeyProbe;
    }
}

/// The packets of `request` that count against the query's window. The last of a confirmation is
/// small, and waits at the peer.
fn count_window_packets(request: &PendingRequest) -> usize {
    (request.packets - usize::from(request.is_confirmation)).min(MAX_COUNTED_PACKETS)
}
