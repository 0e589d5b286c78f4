//! Builds the hints that list known peers in a request, and processes the completeness claims in
//! the response.

use std::time::Instant;

use strew_wire::{
    NodeId,
    message::{CloserNodes, Hints, MAX_KNOWN_PEERS, list},
};

use super::{contact::PeerStatus, neighbour_stats::ListedPeers, table::View};

impl View {
    /// Lists the known peers closest to `peer`, in at most `max_bytes`.
    pub(crate) fn build_hints(
        &self,
        peer: &NodeId,
        max_bytes: usize,
        neighbours: u8,
    ) -> (Hints, ListedPeers) {
        let (around, max_count) = (peer.key(), MAX_KNOWN_PEERS.min(max_bytes / Hints::PER_PEER));
        let others = self.iter_closest(&around).filter(|c| c.id != *peer && c.id != self.local);
        let mut known: Vec<_> =
            others.take(max_count + 1).map(|c| (around.shared_bits(&c.id), c)).collect();
        // The list must be complete within `scope`, or the responder would return the omitted
        // peers.
        let scope = known.get(max_count).map_or(0, |(shared, _)| shared + 1);
        known.retain(|(shared, _)| *shared >= scope);
        let hints = Hints {
            scope: scope.try_into().unwrap_or(Hints::NO_SCOPE),
            neighbours,
            known: list(known.iter().map(|(_, contact)| contact.peer.fingerprint())),
        };
        known.retain(|(_, contact)| contact.status != PeerStatus::Dead);
        (hints, ListedPeers(known.iter().map(|(shared, _)| *shared as u8).collect()))
    }

    /// Records the claims of a response whose ENRs have all been added to the view.
    pub(crate) fn on_claims(
        &mut self,
        from: &NodeId,
        listed: &ListedPeers,
        claims: &CloserNodes,
        now: Instant,
    ) {
        if claims.complete == Hints::NO_SCOPE {
            return;
        }
        self.neighbour_stats.record_response(listed, claims.depth, claims.familiar);
        if let Ok(index) = self.find_index(from) {
            self.contacts[index].known_neighbourhood = Some((claims.complete, now));
        }
    }

    /// Whether peers lack many neighbours in the ranges that they report as complete. A single
    /// response is then unreliable, and several must be combined.
    pub(crate) fn has_sparse_tables(&self) -> bool {
        self.neighbour_stats.is_sparse()
    }
}
