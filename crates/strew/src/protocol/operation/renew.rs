//! The operation that renews leases by key, and finds the samples that a closest node lacks.

use std::time::{Duration, Instant};

use strew_wire::{
    Key, Kind,
    message::{Answer, Directions, Hints, Keys, Request, Style, list, positions},
};

use super::{interface::QueryOperation, put_handler::convert_to_seconds};
use crate::{
    protocol::query::{
        KeyIndex, KeyResult, KeyTable, Outcome, ParsedResponse, PendingRequest, Query,
        QueryHandler, QueryKind, RequestKind, pack_key_run,
    },
    types::put::PutOptions,
};

pub(crate) type RenewOperation = QueryOperation<RenewHandler>;

pub(crate) struct RenewHandler {
    kind: Kind,
    lease_seconds: u32,
    min_lease_seconds: u32,
    shortest_lease_seconds: u32,
    needs_put: Vec<bool>,
}

impl RenewOperation {
    /// `keys` must be sorted and distinct. A holder that grants less than `min_lease` does not count.
    pub(crate) fn new(
        keys: &[Key],
        options: &PutOptions,
        min_lease: Duration,
        deadline: Option<Instant>,
        now: Instant,
    ) -> Self {
        let [lease_seconds, min_lease_seconds] = [options.lease, min_lease].map(convert_to_seconds);
        let handler = RenewHandler {
            kind: options.kind,
            lease_seconds,
            min_lease_seconds,
            shortest_lease_seconds: lease_seconds,
            needs_put: vec![false; keys.len()],
        };
        let kind = QueryKind::Put(options.replicas.get(), options.grouping);
        Self::from_query(
            Query::new(kind, KeyTable::new(keys.iter().copied()), handler, now),
            deadline,
        )
    }

    /// The keys that have too few renewed replicas, and the shortest lease of the others.
    pub(crate) fn into_results(self) -> (Vec<Key>, Duration) {
        let (keys, handler) = self.query.into_parts();
        let needs_put = |index: &KeyIndex| {
            handler.needs_put[*index as usize]
                || keys[*index].get_result() != Some(KeyResult::Complete)
        };
        let lacking = keys.iter_indices().filter(needs_put).map(|index| keys[index].key);
        (lacking.collect(), Duration::from_secs(handler.shortest_lease_seconds.into()))
    }
}

impl QueryHandler for RenewHandler {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        true
    }

    fn pack_request(
        &self,
        _: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize) {
        pack_key_run(Keys::BASE, key_indices.len(), max_bytes)
    }

    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request {
        let (kind, lease, keys) =
            (self.kind, self.lease_seconds, list(keys.iter_request_keys(request)));
        Request::Keys(Keys { kind, style: Style::Series, among: request.among, lease, hints, keys })
    }

    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse> {
        let mut outcomes = Vec::new();
        let closer = match answer {
            Answer::Directions(Directions { store, closer }) => {
                let is_granted = store.lease >= self.min_lease_seconds.max(1);
                let held = positions(&store.held).map(|bit| (bit, is_granted));
                for (bit, is_renewed) in
                    held.chain(positions(&store.wanted).map(|bit| (bit, false)))
                {
                    let index = usize::from(store.first) + bit;
                    self.needs_put[*request.key_indices.get(index)? as usize] |= !is_renewed;
                    if is_renewed {
                        self.shortest_lease_seconds = self.shortest_lease_seconds.min(store.lease);
                    }
                    outcomes.push((
                        index,
                        if is_renewed { Outcome::Settled } else { Outcome::Finished },
                    ));
                }
                closer
            }
            Answer::CloserNodes(closer) => closer,
            _ => return None,
        };
        Some(ParsedResponse { outcomes, default_outcome: Outcome::Declined, closer })
    }
}
