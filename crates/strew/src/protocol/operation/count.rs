//! The operation that asks the closest nodes which samples they hold.

use std::time::{Duration, Instant, SystemTime};

use smallvec::SmallVec;
use strew_wire::{
    Key, LinkError, NodeId,
    message::{Answer, Count, Get, Hints, Leases, Request, list},
};

use super::interface::QueryOperation;
use crate::{
    protocol::{
        environment::Time,
        query::{
            KeyIndex, KeyResult, KeyTable, Outcome, ParsedResponse, PendingRequest, Query,
            QueryHandler, QueryKind, RequestKind, pack_key_run,
        },
    },
    types::failure::{FailedPeers, PeerFailure},
};

/// The nodes that claim to hold a sample, each with the end of its lease if it has reported one.
pub(crate) type Holders = SmallVec<(NodeId, Option<SystemTime>), 2>;

pub(crate) type CountOperation = QueryOperation<CountHandler>;

pub(crate) struct CountHandler {
    holders: Vec<Holders>,
    /// No lease is reported relative to an earlier time.
    start_time: SystemTime,
    failed_peers: FailedPeers,
}

impl CountOperation {
    /// `keys` must be sorted and distinct.
    pub(crate) fn new(keys: &[Key], width: usize, deadline: Option<Instant>, now: Time) -> Self {
        let (holders, failed_peers) = (vec![Holders::new(); keys.len()], FailedPeers::default());
        let handler = CountHandler { holders, start_time: now.wall, failed_peers };
        let keys = KeyTable::new(keys.iter().copied());
        let query = Query::new(QueryKind::FindPeers(width as u16), keys, handler, now.monotonic);
        Self::from_query(query, deadline)
    }

    /// The holders of each key, or `None` if no peer or not all closest ones have responded.
    pub(crate) fn into_results(self) -> (Vec<Option<Holders>>, FailedPeers) {
        let (keys, handler) = self.query.into_parts();
        let is_complete = |index: KeyIndex| {
            keys[index].get_result() == Some(KeyResult::Complete)
                && keys[index].count_outcomes(Outcome::Settled) > 0
        };
        let results = handler.holders.into_iter().zip(0..);
        (
            results.map(|(holders, index)| is_complete(index).then_some(holders)).collect(),
            handler.failed_peers,
        )
    }
}

impl QueryHandler for CountHandler {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        true
    }

    fn pack_request(
        &self,
        _: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize) {
        pack_key_run(Get::BASE, key_indices.len(), max_bytes)
    }

    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request {
        let (among, keys) = (request.among, list(keys.iter_request_keys(request)));
        if request.peer.supports_version(Count::VERSION) {
            Request::Count(Count { among, hints, keys })
        } else {
            Request::Get(Get { among, limit: 0, hints, keys })
        }
    }

    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse> {
        let (leases, closer) = match answer {
            Answer::Leases(Leases { seconds, closer }) => (Vec::from(seconds), closer),
            Answer::Found(found) => (
                found
                    .held
                    .iter()
                    .map(|is_held| if is_held { Leases::UNKNOWN } else { 0 })
                    .collect(),
                found.closer,
            ),
            _ => return None,
        };
        (leases.len() == request.key_indices.len()).then_some(())?;
        for (index, seconds) in
            request.key_indices.iter().zip(leases).filter(|(_, seconds)| *seconds > 0)
        {
            let until = (seconds != Leases::UNKNOWN)
                .then(|| self.start_time + Duration::from_secs(seconds.into()));
            let holders = &mut self.holders[*index as usize];
            holders.retain(|(id, _)| id != request.peer.id());
            holders.push((*request.peer.id(), until));
        }
        Some(ParsedResponse { outcomes: Vec::new(), default_outcome: Outcome::Settled, closer })
    }

    fn on_error(&mut self, request: &PendingRequest, error: LinkError) {
        self.failed_peers.record_failure(*request.peer.id(), PeerFailure::Request(error));
    }
}
