//! The selection of a key's next hop, which all policies share.

use super::decision::{Action, Decision};
use crate::protocol::query::{
    candidates::{Candidate, KeyContext},
    request::RequestKind,
};

#[derive(Clone, Copy)]
pub(super) struct NextHop {
    pub(super) rank: usize,
    pub(super) has_converged: bool,
}

/// Returns `None` if every remote candidate is slow.
pub(super) fn select_next_hop(key: &KeyContext, candidates: &[Candidate]) -> Option<NextHop> {
    let rank = candidates.iter().position(|candidate| can_be_next_hop(key, candidate))?;
    let (candidate, query) = (&candidates[rank], key.query);
    let has_converged = candidate.get_outcome().is_some()
        || (candidate.contact.has_known_neighbourhood(&key.state.key, query.now)
            && !query.view.has_sparse_tables())
        || (candidate.has_responded
            && key.state.key.shared_bits(&candidate.contact.id) >= query.near_prefix_bits);
    Some(NextHop { rank, has_converged })
}

pub(super) fn can_be_next_hop(key: &KeyContext, candidate: &Candidate) -> bool {
    !candidate.is_slow && candidate.contact.id != *key.query.view.get_local_id()
}

/// Queues a key without a next hop at all slow candidates, so it is sent to the first that
/// recovers.
pub(super) fn route_to_slow_peers<'q>(
    key: &KeyContext,
    candidates: &[Candidate<'q>],
) -> Decision<'q> {
    let slow = candidates.iter().filter(|candidate| candidate.is_slow);
    Decision::from_actions(slow.map(|to| Action::new(to, RequestKind::Keys, key.query.peer_count)))
}

/// Selects the kind of the first request to a peer that may send or receive the value.
pub(super) fn select_first_kind(key: &KeyContext, next_hop: NextHop) -> RequestKind {
    match (key.query.handler.needs_keys_first(key.index), next_hop.has_converged) {
        (true, _) => RequestKind::Keys,
        (false, true) => RequestKind::Values,
        (false, false) => RequestKind::KeyProbe,
    }
}
