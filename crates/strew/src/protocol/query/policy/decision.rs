//! The result of a policy.

use smallvec::SmallVec;

use crate::protocol::{
    query::{candidates::Candidate, key_table::KeyResult, request::RequestKind},
    view::Contact,
};

pub(in crate::protocol::query) enum Decision<'a> {
    Finish(KeyResult),
    /// Queue the key for these peers. With no action, the key waits for its pending requests.
    Send(SmallVec<Action<'a>, 4>),
}

/// Queues a key for one peer.
pub(in crate::protocol::query) struct Action<'a> {
    pub(in crate::protocol::query) to: &'a Contact,
    pub(in crate::protocol::query) kind: RequestKind,
    /// The request asks for, or is conditional on, this number of closest nodes.
    pub(in crate::protocol::query) among: usize,
    /// Whether the peer is outside the candidates that the key needs.
    pub(in crate::protocol::query) is_fallback: bool,
}

impl<'a> Decision<'a> {
    pub(super) fn from_actions(actions: impl IntoIterator<Item = Action<'a>>) -> Self {
        Self::Send(actions.into_iter().collect())
    }
}

impl<'a> Action<'a> {
    /// A request for `peer_count` usable nodes. The peer may not know which ones were skipped.
    pub(super) fn new(to: &Candidate<'a>, kind: RequestKind, peer_count: usize) -> Self {
        Self { to: to.contact, kind, among: peer_count + to.skipped_count, is_fallback: false }
    }
}
