//! A request of a query, and the outcome of each of its keys.

use std::time::{Duration, Instant};

use smallvec::SmallVec;
use strew_wire::Peer;

use crate::protocol::view::ListedPeers;

pub(crate) type KeyIndex = u32;
pub(crate) type RequestId = u64;
pub(super) type QueueIndex = u32;

/// The type of a request. A peer's queue is drained in the order of these variants.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RequestKind {
    /// Transfers values even though the peer knows closer nodes.
    ForcedValues,
    /// Transfers values if the peer ranks itself within the `among` closest nodes.
    Values,
    /// Sends keys only, to find their closest nodes.
    Keys,
    /// Sends one packet of evenly spaced keys, to find the closest nodes for them and for the keys
    /// between them.
    KeyProbe,
}

/// The result of one peer's response for one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Outcome {
    /// The key needs no further request to any peer.
    Finished,
    /// The key needs no further request to this peer, which counts towards its `peer_count`.
    Settled,
    /// The value should be transferred.
    Wanted,
    /// The peer knows closer nodes.
    Declined,
    /// The peer is unusable for this key, and the next closest peer replaces it.
    Refused,
    /// The request failed for a reason that may be local, and is sent again.
    Retry,
}

/// A request that is in flight.
#[derive(Debug)]
pub(crate) struct PendingRequest {
    pub(crate) peer: Peer,
    pub(crate) kind: RequestKind,
    pub(crate) among: u16,
    pub(crate) key_indices: Vec<KeyIndex>,
    pub(crate) sent: Instant,
    /// Whether it confirms replicas that a holder was to forward.
    pub(super) is_confirmation: bool,
    /// How long the peer is to wait for those replicas, or zero if it responds at once.
    pub(crate) max_delay: Duration,
    /// The other holders that the peer is to forward the values to.
    pub(crate) forwarding: Option<Box<Forwarding>>,
    /// For each of `key_indices`, whether an outcome has been recorded.
    pub(super) has_outcome: SmallVec<bool, 16>,
    pub(super) queue: QueueIndex,
    pub(super) packets: usize,
    pub(super) listed: ListedPeers,
    /// Whether this request starts the handshake.
    pub(super) opens_connection: bool,
    /// Whether the response added a peer record to the view.
    pub(super) added_peers: bool,
}
/// The holders that the receiver of a request forwards its values to.
#[derive(Debug, Default)]
pub(crate) struct Forwarding {
    /// The suffixes of their ids.
    pub(crate) targets: Vec<u32>,
    /// For each value, one bit per target.
    pub(crate) masks: Vec<u16>,
}
