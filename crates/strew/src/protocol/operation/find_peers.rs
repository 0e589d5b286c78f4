//! The FIND query, which discovers the closest participants without transferring values.

use std::time::Instant;

use strew_wire::{
    Key, NodeId,
    message::{Answer, Find, Hints, Record, Request, list},
};

use super::interface::{Context, Operation, Step};
use crate::protocol::{
    job::JobResult,
    query::{
        KeyIndex, KeyTable, Outcome, ParsedResponse, PendingRequest, Query, QueryHandler,
        QueryKind, RequestKind, pack_keys,
    },
};

/// Runs successive FIND queries under one deadline.
pub(super) struct PeerSearch {
    pub(super) deadline: Option<Instant>,
    query: Option<Query<FindHandler>>,
}

impl PeerSearch {
    pub(super) fn new(deadline: Option<Instant>) -> Self {
        Self { deadline, query: None }
    }

    /// Adds the closest participants to each key to the view. A participant also sends them its own
    /// record.
    pub(super) fn find_peers(
        &mut self,
        context: &Context,
        mut keys: Vec<Key>,
        kind: QueryKind,
    ) -> Step {
        keys.sort_unstable();
        keys.dedup();
        let local = (!context.settings.client_only).then(|| context.link.get_local_peer());
        let record = local.and_then(|local| Record::new(local.record().to_vec()));
        let handler = FindHandler { record: record.unwrap_or_default() };
        self.query = Some(Query::new(kind, KeyTable::new(keys), handler, context.now.monotonic));
        Step::RunQuery(self.deadline)
    }

    /// Obtains a response from each of these peers, or else from the peer that is closest to it.
    pub(super) fn contact_peers(&mut self, context: &Context, ids: &[NodeId]) -> Step {
        self.find_peers(context, ids.iter().map(|id| id.key()).collect(), QueryKind::FindPeers(1))
    }

    pub(super) fn get_query(&mut self) -> Option<&mut Query> {
        Some(self.query.as_mut()?)
    }
}

/// Adds the closest nodes to keys to the view.
pub(crate) struct LocateOperation {
    keys: Vec<Key>,
    search: PeerSearch,
    kind: QueryKind,
    has_started: bool,
}

impl LocateOperation {
    pub(crate) fn new(keys: Vec<Key>, kind: QueryKind, deadline: Instant) -> Self {
        Self { keys, kind, search: PeerSearch::new(Some(deadline)), has_started: false }
    }
}

impl Operation for LocateOperation {
    fn advance(&mut self, context: &mut Context, _: Option<JobResult>) -> Step {
        if !std::mem::replace(&mut self.has_started, true) {
            Step::PrepareView(self.search.deadline)
        } else if !self.keys.is_empty() && context.view.has_usable_peer() {
            self.search.find_peers(context, std::mem::take(&mut self.keys), self.kind)
        } else {
            Step::Done
        }
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        self.search.get_query()
    }
}

struct FindHandler {
    /// The local record, or an empty one for a client.
    record: Record,
}

impl QueryHandler for FindHandler {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        true
    }

    fn pack_request(
        &self,
        _: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize) {
        pack_keys(Find::BASE + self.record.len(), key_indices.len(), max_bytes)
    }

    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request {
        let (record, keys) = (self.record.clone(), list(keys.iter_request_keys(request)));
        Request::Find(Find { among: request.among, record, hints, keys })
    }

    fn parse_response(&mut self, _: &PendingRequest, answer: Answer) -> Option<ParsedResponse> {
        let Answer::CloserNodes(closer) = answer else { return None };
        Some(ParsedResponse { outcomes: Vec::new(), default_outcome: Outcome::Settled, closer })
    }
}
