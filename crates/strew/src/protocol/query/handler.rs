//! The part of a query that depends on its message types.

use strew_wire::{
    Key, LinkError, NodeId,
    budget::{REQUEST_CHUNK, RUN},
    message::{Answer, CloserNodes, Hints, Request},
};

use super::{
    key_table::KeyTable,
    request::{KeyIndex, Outcome, PendingRequest, RequestKind},
};
use crate::protocol::{
    job::{Job, JobResult},
    view::Contact,
};

/// Builds the requests of a query, and interprets their responses.
pub(crate) trait QueryHandler {
    /// Whether a keys request must precede the transfer of this key's value.
    fn needs_keys_first(&self, key_index: KeyIndex) -> bool;

    /// Whether the responses of `peer` have shown that it can accept no key of this query.
    fn rejects_peer(&self, _peer: &NodeId) -> bool {
        false
    }

    /// The total size of the values, if their holders may be asked to forward them.
    fn get_forwardable_bytes(&self) -> Option<usize> {
        None
    }

    /// Whether a peer counts as slow after one round trip, instead of after a retransmission.
    fn hedges_early(&self) -> bool {
        false
    }

    /// The peers to query for this key, or `None` to query the closest peers.
    fn get_sources(&self, _key_index: KeyIndex) -> Option<&[Contact]> {
        None
    }

    /// The expected size in bytes of the response to a request with `key_count` keys.
    fn estimate_response_size(&self, _kind: RequestKind, _key_count: usize) -> usize {
        0
    }

    /// Returns how many leading `key_indices` fit one request whose packet payload is `max_bytes`,
    /// and the size of that request without hints. The count is at least 1.
    fn pack_request(
        &self,
        kind: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize);

    /// Builds the wire message for `request`.
    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request;

    /// Collects the parts of a response that need verification before it is parsed.
    fn inspect_response(&mut self, _request: &PendingRequest, _keys: &KeyTable, _answer: &Answer) {}

    /// Returns the job that verifies the responses inspected since the last call, if any needs it.
    fn poll_job(&mut self) -> Option<Job> {
        None
    }

    fn handle_job_result(&mut self, _result: JobResult) {}

    /// Parses a response or one part of a series, in the order of inspection. Returns `None` if
    /// `answer` is not a valid response to `request`.
    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse>;

    /// Called when a request fails.
    fn on_error(&mut self, _request: &PendingRequest, _error: LinkError) {}

    /// Called for each pending request when the query ends for lack of progress.
    fn on_stall(&mut self, _request: &PendingRequest) {}

    /// Whether to stop before every key has a result.
    fn should_stop(&self) -> bool {
        false
    }
}

pub(crate) struct ParsedResponse {
    /// Pairs of a key's index in the request and its outcome.
    pub(crate) outcomes: Vec<(usize, Outcome)>,
    /// The outcome for all other keys, if this is the last part of the response.
    pub(crate) default_outcome: Outcome,
    pub(crate) closer: CloserNodes,
}

/// As [`pack_keys`], but on an open connection a request spans up to half a run of packets.
pub(crate) fn pack_key_run(base: usize, key_count: usize, max_bytes: usize) -> (usize, usize) {
    pack_keys(
        base,
        key_count,
        if max_bytes == REQUEST_CHUNK { RUN / 2 * max_bytes } else { max_bytes },
    )
}

/// Implements [`QueryHandler::pack_request`] for a single-packet request of `base` bytes plus keys.
/// Reserves `HINT_BYTES` for the hints of one neighbourhood.
pub(crate) fn pack_keys(base: usize, key_count: usize, max_bytes: usize) -> (usize, usize) {
    const HINT_BYTES: usize = 32 * Hints::PER_PEER;
    let count =
        (max_bytes.saturating_sub(base + HINT_BYTES) / size_of::<Key>()).clamp(1, key_count);
    (count, base + count * size_of::<Key>())
}
