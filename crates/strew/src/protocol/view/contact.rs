//! The view's entry for one participant.

use std::time::{Duration, Instant};

use strew_wire::{Key, NodeId, Peer};

/// How long a peer's claim that the view contains all its neighbours remains valid.
const NEIGHBOURHOOD_TTL: Duration = Duration::from_secs(600);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum PeerStatus {
    Dead,
    /// Reported by another node. Its record may be forged.
    Unverified,
    /// It has responded or contacted this node, or the host reports it as alive. Only these peers
    /// are included in responses.
    Alive,
}

#[derive(Clone, Debug)]
pub(crate) struct Contact {
    pub(crate) id: NodeId,
    pub(crate) peer: Peer,
    pub(crate) status: PeerStatus,
    /// When `status` was last set.
    pub(crate) since: Instant,
    /// The number of times that it has been marked dead since it was last alive.
    pub(crate) failure_count: u8,
    /// When it was first marked dead since it was last alive.
    pub(crate) first_failure: Option<Instant>,
    /// Whether it counts as dead because it responds as a client.
    pub(crate) is_client: bool,
    /// When it was first known to be alive at its address.
    pub(super) verified_at: Option<Instant>,
    /// When its record was last replaced by a newer one.
    pub(super) replaced_at: Option<Instant>,
    /// The node that reported it, or `None` if the host added it.
    pub(super) source: Option<NodeId>,
    /// A prefix length and a time. At that time, the view contained every neighbour of this peer
    /// that shares that many bits with it.
    pub(super) known_neighbourhood: Option<(u8, Instant)>,
}

impl Contact {
    /// Creates a contact outside the view, which is queried for a key regardless of distance.
    pub(crate) fn from_source(peer: Peer, now: Instant) -> Self {
        Self { known_neighbourhood: Some((0, now)), ..Self::new(peer, None, now) }
    }

    pub(super) fn new(peer: Peer, source: Option<NodeId>, now: Instant) -> Self {
        Self {
            id: *peer.id(),
            peer,
            status: PeerStatus::Unverified,
            since: now,
            failure_count: 0,
            first_failure: None,
            is_client: false,
            verified_at: None,
            replaced_at: None,
            source,
            known_neighbourhood: None,
        }
    }

    /// Whether this peer has recently confirmed that the view contains all peers around `key`.
    pub(crate) fn has_known_neighbourhood(&self, key: &Key, now: Instant) -> bool {
        self.known_neighbourhood.is_some_and(|(depth, at)| {
            now < at + NEIGHBOURHOOD_TTL && key.shared_bits(&self.id) >= usize::from(depth)
        })
    }

    /// Whether the peer has been verified at its address or was added by the host.
    pub(crate) fn is_confirmed(&self) -> bool {
        self.verified_at.is_some() || self.source.is_none()
    }

    /// The node that reported this peer, if no request to the peer has ended yet.
    pub(crate) fn get_source_if_uncontacted(&self) -> Option<NodeId> {
        self.source.filter(|_| self.verified_at.is_none() && self.failure_count == 0)
    }

    pub(crate) fn is_alive(&self) -> bool {
        self.status == PeerStatus::Alive
    }
}
