//! Extends the other policies to the peers that a crowd of ids around a key cannot displace.

use super::decision::{Action, Decision};
use crate::protocol::query::{
    candidates::KeyContext,
    context::{QueryKind, SEARCH_WIDTH},
    request::{Outcome, RequestKind},
};

/// The most that a responder returns for one key. The crowd fills a smaller response.
const WIDE_AMONG: usize = 64;

/// If the key is crowded, delays its result until the diverse peers have responded too.
pub(super) fn extend_decision<'q>(
    key: &KeyContext<'_, 'q>,
    decision: Decision<'q>,
) -> Decision<'q> {
    let query = key.query;
    if query.crowd_test.is_none() {
        return decision;
    }
    let is_full_search = match query.kind {
        QueryKind::Put(..) | QueryKind::VerifyClosest(_) => true,
        QueryKind::Get(width) => width >= SEARCH_WIDTH,
        QueryKind::FindPeers(_) => false,
    };
    let is_ending = match &decision {
        Decision::Finish(_) => true,
        Decision::Send(actions) => {
            actions.is_empty() && key.state.peer_states.iter().all(|s| s.pending.is_none())
        }
    };
    if !is_full_search || !is_ending || query.handler.get_sources(key.index).is_some() {
        return decision;
    }
    let (mut actions, mut is_waiting) = (Vec::new(), false);
    for to in query.view.select_diverse_peers(&key.state.key, query.crowd_test) {
        let queue = key.peers.find_queue(&to.id);
        let state = queue.and_then(|queue| key.state.find_peer_state(queue));
        let is_skipped = queue.is_some_and(|queue| {
            let queue = &key.peers[queue];
            queue.health.is_failed()
                || (!queue.is_reliable() && (query.kind.is_put() || key.peers.skips_slow_peers))
        });
        if is_skipped || (to.id == *query.view.get_local_id() && !query.kind.is_put()) {
            continue;
        }
        let kind =
            match state.map(|state| (state.pending, state.outcome, state.has_requests_left())) {
                Some((Some(_), ..)) => {
                    is_waiting = true;
                    continue;
                }
                Some((_, Some(Outcome::Settled | Outcome::Refused), _) | (.., false)) => continue,
                Some((_, Some(_), _)) if query.kind.is_put() => RequestKind::ForcedValues,
                Some((_, Some(_), _)) => RequestKind::Values,
                None | Some((_, None, _)) => RequestKind::Keys,
            };
        actions.push(Action { to, kind, among: WIDE_AMONG, is_fallback: true });
    }
    if actions.is_empty() && !is_waiting { decision } else { Decision::from_actions(actions) }
}
