//! Decides which peers receive a key next. Each policy is a pure function of the key's state.
//!
//! Initially only the nearest responsive candidate is queried: the *next hop*. The key has
//! *converged* once the next hop returns no closer peer. The other candidates are queried then.

mod crowd;
mod decision;
mod find_peers;
mod get;
mod next_hop;
mod put;
#[cfg(test)]
mod tests;

pub(super) use decision::{Action, Decision};
pub(super) use put::find_misplaced_replicas;

use super::{candidates::KeyContext, context::QueryKind};

pub(super) fn decide_route<'q>(key: &KeyContext<'_, 'q>) -> Decision<'q> {
    let decision = match key.query.kind {
        QueryKind::Put(_, grouping) => put::route_put(key, grouping),
        QueryKind::Get(_) => get::route_get(key),
        QueryKind::FindPeers(_) => find_peers::route_find_peers(key),
        QueryKind::VerifyClosest(_) => find_peers::route_verify_closest(key),
    };
    crowd::extend_decision(key, decision)
}
