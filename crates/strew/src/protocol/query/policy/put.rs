//! Stores a key on its closest nodes.

use std::cell::LazyCell;

use smallvec::SmallVec;
use strew_wire::budget::RUN;

use strew_wire::message::Replicate;

use super::{
    decision::{Action, Decision},
    next_hop::{NextHop, can_be_next_hop, route_to_slow_peers, select_first_kind, select_next_hop},
};
use crate::{
    protocol::{
        query::{
            candidates::{Candidate, CandidateSet, KeyContext},
            context::SEARCH_WIDTH,
            key_table::{KeyPeerState, KeyResult, Phase},
            peer_queue::Health,
            request::{Outcome, QueueIndex, RequestKind},
        },
        view::{BUCKET_SIZE, Contact, PeerStatus},
    },
    types::put::Grouping,
};

pub(super) fn route_put<'q>(key: &KeyContext<'_, 'q>, grouping: Grouping) -> Decision<'q> {
    let peer_count = key.query.peer_count;
    let settled_count = key.state.count_outcomes(Outcome::Settled);
    if settled_count >= peer_count {
        return Decision::Finish(KeyResult::Complete);
    }
    let sends_first_only =
        key.query.forwards_replicas && key.state.phase == Phase::First && settled_count == 0;
    if count_expected_replicas(key) >= if sends_first_only { 1 } else { peer_count } {
        return Decision::from_actions([]);
    }
    let CandidateSet { candidates, refusing_count, awaits_lagging, .. } =
        key.select_candidates(peer_count);
    let Some(next_hop) = select_next_hop(key, &candidates) else {
        return route_to_slow_peers(key, &candidates);
    };
    let nearest = &candidates[next_hop.rank];
    if grouping == Grouping::Bucket
        && !next_hop.has_converged
        && refusing_count == 0
        && let Some(to) = select_delegate(key).filter(|to| to.id != nearest.contact.id)
    {
        let action = Action::new(nearest, RequestKind::Keys, peer_count);
        return Decision::from_actions([Action { to, is_fallback: true, ..action }]);
    }
    // While all of the closest peers are slow, the next one is only on standby. A large value does not
    // wait for them, since subscribers may be waiting for it.
    let may_send =
        next_hop.rank < peer_count || (key.query.has_large_values() && nearest.has_responded);
    if sends_first_only && may_send && are_ranks_known(key, &candidates) {
        return route_first_replica(key, &candidates, next_hop);
    }
    route_to_candidates(key, &candidates, next_hop, count_possible_replicas(key, !awaits_lagging))
}

/// Offers the value to the least loaded candidate that can forward it, or else to the next hop.
fn route_first_replica<'q>(
    key: &KeyContext,
    candidates: &[Candidate<'q>],
    next_hop: NextHop,
) -> Decision<'q> {
    let peer_count = key.query.peer_count;
    let slow_count = candidates.iter().filter(|candidate| candidate.is_slow).count();
    let forwarders = candidates.iter().take(peer_count).enumerate().filter(|(rank, candidate)| {
        (next_hop.has_converged || *rank == next_hop.rank)
            && can_be_next_hop(key, candidate)
            && candidate.contact.peer.can_forward(Replicate::VERSION)
    });
    // A peer takes a round trip for each window of packets, so no peer should get many of them.
    let compute_cost = |(_, candidate): &(usize, &Candidate)| {
        let is_preferred = match slow_count {
            0 => candidate.peer_state.is_some_and(|state| {
                state.pending.is_some() || state.outcome == Some(Outcome::Wanted)
            }),
            _ => candidate.has_responded,
        };
        let queue = key.peers.find_queue(&candidate.contact.id).map(|index| &key.peers[index]);
        (
            !is_preferred,
            queue.map_or(0, |queue| queue.estimate_packets(key.query.mean_value_size) / RUN),
        )
    };
    let forwarder_rank = forwarders.min_by_key(compute_cost).map(|(rank, _)| rank);
    let rank = forwarder_rank.unwrap_or(next_hop.rank);
    let needs_lookup = forwarder_rank.is_none() && !next_hop.has_converged;
    let kind = if needs_lookup {
        RequestKind::Keys
    } else {
        select_offer_kind(key, &candidates[rank], next_hop)
    };
    // The other holders apply the same `among` to the forwarded value.
    let last = &candidates[peer_count.min(candidates.len()) - 1];
    let offer = match rank < peer_count {
        true => Action { to: candidates[rank].contact, ..Action::new(last, kind, peer_count) },
        false => Action {
            is_fallback: true,
            ..Action::new(&candidates[rank], kind, peer_count + slow_count)
        },
    };
    // After one timeout, the other candidates are tested together instead of one after another.
    let untested = candidates.iter().enumerate().filter(|(index, candidate)| {
        slow_count > 0
            && *index != rank
            && can_be_next_hop(key, candidate)
            && !candidate.has_responded
    });
    let tests = untested.map(|(index, candidate)| Action {
        is_fallback: index >= peer_count,
        ..Action::new(candidate, RequestKind::Keys, peer_count + slow_count)
    });
    Decision::from_actions([offer].into_iter().chain(tests))
}

/// Offers the value to as many candidates as it lacks replicas. The others are on standby for slow
/// peers: they receive the key, but no value yet.
fn route_to_candidates<'q>(
    key: &KeyContext,
    candidates: &[Candidate<'q>],
    next_hop: NextHop,
    mut replica_count: usize,
) -> Decision<'q> {
    let (peer_count, are_ranks_known) = (key.query.peer_count, are_ranks_known(key, candidates));
    let (mut actions, mut slow_count) = (SmallVec::new(), 0);
    for (rank, candidate) in candidates.iter().enumerate() {
        let is_reached =
            next_hop.has_converged || rank == next_hop.rank || is_likely_holder(key, candidate);
        let is_idle =
            candidate.peer_state.is_none_or(|state| state.pending.is_none() && !state.is_settled());
        let (is_closest, needs_replica) = (rank < peer_count, replica_count < peer_count);
        let action = if !is_reached || !is_idle {
            None
        } else if is_closest && needs_replica && are_ranks_known {
            Some(Action::new(candidate, select_offer_kind(key, candidate, next_hop), peer_count))
        } else {
            // If all replicas are in flight, a keys request could only renew a surplus replica.
            let is_standby = candidate.get_outcome().is_none() && (!is_closest || needs_replica);
            is_standby.then(|| Action::new(candidate, RequestKind::Keys, peer_count + slow_count))
        };
        if let Some(action) = action {
            replica_count += usize::from(action.kind != RequestKind::Keys);
            actions.push(Action { is_fallback: !is_closest, ..action });
        }
        slow_count += usize::from(candidate.is_slow);
    }
    Decision::Send(actions)
}

/// Selects the next request to a candidate that should hold a replica.
fn select_offer_kind(key: &KeyContext, candidate: &Candidate, next_hop: NextHop) -> RequestKind {
    let among = key.query.peer_count + candidate.skipped_count;
    match candidate.peer_state {
        Some(KeyPeerState { outcome: Some(Outcome::Wanted), .. }) => RequestKind::Values,
        Some(KeyPeerState { outcome: Some(Outcome::Declined), declined_among, .. })
            if among <= declined_among.into() =>
        {
            RequestKind::ForcedValues
        }
        Some(state) if state.awaits_confirmation() => RequestKind::Keys,
        None if next_hop.has_converged && is_sent_early(key) => RequestKind::Values,
        _ => select_first_kind(key, next_hop),
    }
}

/// Whether the key's first replica is among those that are sent without an offer, however large.
fn is_sent_early(key: &KeyContext) -> bool {
    key.state.phase == Phase::First
        && f32::from(key.state.key.0[31]) < 256.0 * key.query.early_share
}

/// Counts the replicas that are stored, or in flight to a responsive peer.
fn count_expected_replicas(key: &KeyContext) -> usize {
    let is_expected = |state: &&KeyPeerState| {
        state.is_settled()
            || (matches!(state.pending, Some(RequestKind::Values | RequestKind::ForcedValues))
                && key.peers[state.queue].is_reliable())
    };
    key.state.peer_states.iter().filter(is_expected).count()
}

/// Counts the replicas that are stored or may still be, so that the total never exceeds the
/// requested number.
fn count_possible_replicas(key: &KeyContext, skips_lagging: bool) -> usize {
    let is_possible = |state: &&KeyPeerState| {
        let queue = &key.peers[state.queue];
        let is_skipped = (key.peers.skips_slow_peers && queue.health == Health::Slow)
            || (skips_lagging && queue.is_lagging);
        state.is_settled() || (state.has_value() && !is_skipped)
    };
    key.state.peer_states.iter().filter(is_possible).count()
}

/// A peer cannot compute its own rank beyond `BUCKET_SIZE`, so such ranks must be known locally.
fn are_ranks_known(key: &KeyContext, candidates: &[Candidate]) -> bool {
    let is_rank_known = |candidate: &Candidate| {
        !can_be_next_hop(key, candidate)
            || candidate.get_outcome().is_some()
            || candidate.contact.has_known_neighbourhood(&key.state.key, key.query.now)
    };
    candidates.last().is_none_or(|last| key.query.peer_count + last.skipped_count <= BUCKET_SIZE)
        || candidates.iter().all(is_rank_known)
}

/// Whether a peer is close enough to the key to be likely to remain a candidate. It is then queried
/// without waiting for the next hop.
fn is_likely_holder(key: &KeyContext, candidate: &Candidate) -> bool {
    let peer_count = key.query.peer_count;
    let min_prefix_bits = (key.query.near_prefix_bits + usize::from(peer_count > 1))
        .saturating_sub(peer_count.ilog2() as usize);
    can_be_next_hop(key, candidate)
        && key.state.key.shared_bits(&candidate.contact.id) >= min_prefix_bits
}

/// Selects the peer that receives all keys in this key's k-bucket. The bucket is relative to the
/// nearest node that has responded, or to the local node.
fn select_delegate<'q>(key: &KeyContext<'_, 'q>) -> Option<&'q Contact> {
    let (view, target) = (key.query.view, key.state.key);
    let responded = key.state.peer_states.iter().filter(|state| state.outcome.is_some());
    let anchors = responded.map(|state| key.peers[state.queue].peer.id());
    let anchor = anchors.chain([view.get_local_id()]).max_by_key(|id| target.shared_bits(id))?;
    let bucket = u8::try_from(target.shared_bits(anchor)).ok()?;
    let is_responsive = |queue| key.peers[queue].health == Health::Responsive;
    (view.iter_closest(&anchor.key().flip(bucket)))
        .take_while(|contact| target.shared_bits(&contact.id) > bucket.into())
        .filter(|contact| contact.status != PeerStatus::Dead)
        .find(|contact| key.peers.find_queue(&contact.id).is_none_or(is_responsive))
}

/// Finds the holders that the local view does not rank among the closest. Such a node misreported
/// its rank or knows few of its neighbours. With sparse tables, a replica is misplaced only if it
/// is so distant that a get might not reach it.
pub(in crate::protocol::query) fn find_misplaced_replicas(key: &KeyContext) -> Vec<QueueIndex> {
    let (view, peer_count, target) = (key.query.view, key.query.peer_count, key.state.key);
    if !view.select_diverse_peers(&target, key.query.crowd_test).is_empty() {
        return Vec::new();
    }
    let is_sparse = view.has_sparse_tables();
    // With one replica, almost every owner shares this many bits with its key, which avoids
    // computing the rank for most keys of a block.
    let trusted_prefix_bits =
        if peer_count == 1 && !is_sparse { key.query.near_prefix_bits } else { usize::MAX };
    let is_accepting = |contact: &&Contact| match key.peers.find_queue(&contact.id) {
        _ if contact.status == PeerStatus::Dead => false,
        None => is_sparse || contact.is_alive(),
        Some(queue) => {
            let outcome = key.state.find_peer_state(queue).and_then(|state| state.outcome);
            key.peers[queue].is_reliable() && outcome != Some(Outcome::Refused)
        }
    };
    let max_rank = peer_count - 1 + if is_sparse { SEARCH_WIDTH / 2 } else { 0 };
    let max_distance = LazyCell::new(|| {
        let farthest = view.iter_closest(&target).filter(is_accepting).nth(max_rank);
        farthest.map(|contact| target.distance(&contact.id))
    });
    let is_misplaced = |state: &&KeyPeerState| {
        let holder = key.peers[state.queue].peer.id();
        state.is_settled()
            && target.shared_bits(holder) < trusted_prefix_bits
            && max_distance.is_some_and(|max_distance| target.distance(holder) > max_distance)
    };
    key.state.peer_states.iter().filter(is_misplaced).map(|state| state.queue).collect()
}
