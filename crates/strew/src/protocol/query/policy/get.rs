//! Queries the closest peer first, and more peers for each one that lacks the value.

use smallvec::SmallVec;

use super::{
    decision::{Action, Decision},
    next_hop::{route_to_slow_peers, select_first_kind, select_next_hop},
};
use crate::protocol::query::{
    candidates::{Candidate, CandidateSet, KeyContext},
    key_table::{KeyPeerState, KeyResult},
    request::{Outcome, RequestKind},
};

/// The number of further peers that are queried for each one that lacks the value.
const PEERS_PER_MISS: usize = 3;

/// A get sends hedged requests if more than 1 in `STALL_RATIO` peers is slow or unreachable.
const STALL_RATIO: usize = 16;

pub(super) fn route_get<'q>(key: &KeyContext<'_, 'q>) -> Decision<'q> {
    let peer_count = key.query.peer_count;
    // If many peers time out, querying a second peer immediately avoids waiting for the first.
    let hedge_count = usize::from(
        key.peers.get_pending_counts().stalled_peers * STALL_RATIO > key.peers.count_queues(),
    );
    let width = 1 + hedge_count + PEERS_PER_MISS * key.state.count_outcomes(Outcome::Settled);
    let set = key.select_candidates(peer_count.min(width));
    if set.candidates.iter().all(Candidate::is_settled) {
        return conclude_miss(key, &set);
    }
    let Some(next_hop) = select_next_hop(key, &set.candidates) else {
        return route_to_slow_peers(key, &set.candidates);
    };
    let (mut actions, mut miss_count, mut slow_count) = (SmallVec::new(), 0, 0);
    for (rank, candidate) in set.candidates.iter().enumerate() {
        let kind = match candidate.get_outcome() {
            _ if rank - slow_count > hedge_count + PEERS_PER_MISS * miss_count => None,
            Some(Outcome::Wanted) => Some(RequestKind::Values),
            Some(_) => None,
            None if miss_count == 0 => Some(select_first_kind(key, next_hop)),
            // If the closest peer lacks the value, a miss is more likely than a hit, and its
            // response is small.
            None => Some(RequestKind::Keys),
        };
        let among = if miss_count == 0 { 1 } else { peer_count + slow_count };
        actions.extend(kind.map(|kind| Action::new(candidate, kind, among)));
        // A miss does not widen the search while a closer peer has not responded.
        miss_count += usize::from(candidate.is_settled() && miss_count + slow_count == rank);
        slow_count += usize::from(candidate.is_slow);
    }
    Decision::Send(actions)
}

/// Decides for a key that every known candidate lacks.
fn conclude_miss<'q>(key: &KeyContext, set: &CandidateSet<'q>) -> Decision<'q> {
    let (peer_count, miss_count) = (key.query.peer_count, set.candidates.len());
    // Early requests had an `among` for the closest node only, so those peers may know more
    // candidates.
    let may_know_more = |state: KeyPeerState| {
        !key.peers[state.queue].health.is_failed()
            && (state.pending.is_some() || usize::from(state.among) < peer_count)
    };
    if miss_count < peer_count
        && let Some(to) = set.candidates.iter().find(|c| c.peer_state.is_some_and(may_know_more))
    {
        return Decision::from_actions([Action::new(to, RequestKind::Keys, peer_count)]);
    }
    // If most peers failed, the cause may be local, so the miss is not conclusive.
    let has_enough_responses = miss_count >= peer_count.min(set.failed_count.max(1));
    let is_conclusive = has_enough_responses && set.refusing_count == 0;
    Decision::Finish(if is_conclusive { KeyResult::Complete } else { KeyResult::Exhausted })
}
