//! Discovers the closest nodes to a key.

use super::{
    decision::{Action, Decision},
    next_hop::{route_to_slow_peers, select_next_hop},
};
use crate::protocol::query::{
    candidates::{Candidate, KeyContext},
    key_table::KeyResult,
    request::RequestKind,
};

/// Obtains a response from every candidate.
pub(super) fn route_find_peers<'q>(key: &KeyContext<'_, 'q>) -> Decision<'q> {
    let peer_count = key.query.peer_count;
    let candidates = key.select_candidates(peer_count).candidates;
    if candidates.iter().all(Candidate::is_settled) {
        return Decision::Finish(KeyResult::Complete);
    }
    let Some(next_hop) = select_next_hop(key, &candidates) else {
        return route_to_slow_peers(key, &candidates);
    };
    let targets = candidates.iter().enumerate().filter(|(rank, candidate)| {
        !candidate.is_settled() && (next_hop.has_converged || *rank == next_hop.rank)
    });
    Decision::from_actions(targets.map(|(rank, candidate)| {
        // Only the next hop and the farthest candidate are queried for `peer_count` nodes. The
        // others return their own neighbours, and more would be duplicates.
        let is_end = rank == next_hop.rank || rank + 1 == candidates.len();
        let count = if is_end { peer_count } else { 1 };
        // The peer may not know that closer ones are slow, and must not decline because of them.
        let slow_count = candidates[..rank].iter().filter(|closer| closer.is_slow).count();
        Action::new(candidate, RequestKind::Keys, count + slow_count)
    }))
}

/// Queries the nearest and then the farthest candidate, unless their neighbourhoods are known from
/// a recent response.
pub(super) fn route_verify_closest<'q>(key: &KeyContext<'_, 'q>) -> Decision<'q> {
    let peer_count = key.query.peer_count;
    let candidates = key.select_candidates(peer_count).candidates;
    let mut responsive = candidates.iter().filter(|candidate| !candidate.is_slow);
    let nearest = responsive.next().map(|candidate| (candidate, key.state.key));
    let farthest = responsive.next_back().map(|candidate| (candidate, candidate.contact.id.key()));
    let unverified = nearest.into_iter().chain(farthest).find(|(candidate, around)| {
        !candidate.is_settled() && !candidate.contact.has_known_neighbourhood(around, key.query.now)
    });
    match unverified {
        Some((to, _)) => Decision::from_actions([Action::new(to, RequestKind::Keys, peer_count)]),
        None => Decision::Finish(KeyResult::Complete),
    }
}
