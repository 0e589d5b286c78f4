//! The requests of a get, and the verification of the returned values.

use std::collections::VecDeque;

use bytes::Bytes;
use strew_wire::{
    Key, Kind, LinkError, NodeId,
    budget::{MAX_VALUE, REQUEST_CHUNK, RESPONSE_CHUNK, RUN},
    message::{Answer, Found, Get, Hints, OFFSET, Request, list, positions},
};

use super::search_limits::Quorums;
use crate::{
    protocol::{
        job::{Job, JobResult, Sample, SampleJob},
        query::{
            KeyIndex, KeyTable, Outcome, ParsedResponse, PendingRequest, QueryHandler, RequestKind,
            pack_keys,
        },
        view::Contact,
    },
    types::{
        failure::{FailedPeers, PeerFailure},
        get::GetOptions,
    },
    validator::Validity,
};

/// The maximum number of keys in one request packet.
const MAX_KEYS_PER_PACKET: usize = REQUEST_CHUNK / size_of::<Key>();

pub(super) struct GetHandler {
    kind: Kind,
    /// The peers to query instead of the closest: one list per key, or one list for all keys.
    sources: Vec<Vec<Contact>>,
    size: Option<usize>,
    max_bytes: usize,
    /// The total size of the distinct valid values received so far.
    received_bytes: usize,
    received_count: usize,
    pub(super) values: Vec<Option<Bytes>>,
    pub(super) failed_peers: FailedPeers,
    pub(super) quorums: Quorums,
    /// The inspected values that await verification, and their senders.
    unverified: (Vec<Sample>, Vec<NodeId>),
    /// The key and the validity of each value that is verified but not yet parsed.
    keys: VecDeque<Key>,
    validities: VecDeque<Validity>,
}

impl GetHandler {
    pub(super) fn new(options: &GetOptions, key_count: usize, sources: Vec<Vec<Contact>>) -> Self {
        Self {
            kind: options.kind,
            sources,
            size: options.size,
            max_bytes: options.max_bytes,
            received_bytes: 0,
            received_count: 0,
            values: vec![None; key_count],
            failed_peers: FailedPeers::default(),
            quorums: Quorums::default(),
            keys: VecDeque::new(),
            unverified: Default::default(),
            validities: VecDeque::new(),
        }
    }

    /// Takes the validity of the next verified value, and keeps the value if it is valid.
    fn accept_value(&mut self, key_index: KeyIndex, value: Bytes) -> Outcome {
        let key = self.keys.pop_front();
        match self.validities.pop_front() {
            Some(Validity::Valid) => {
                key.inspect(|key| self.quorums.record_value(key));
                // Several holders may send the value, and only the first counts.
                if let first @ None = &mut self.values[key_index as usize] {
                    self.received_bytes += value.len();
                    self.received_count += 1;
                    *first = Some(value);
                }
                Outcome::Finished
            }
            // An invalid value counts as a miss at this peer.
            Some(Validity::Invalid) => Outcome::Settled,
            Some(Validity::Unknown) | None => Outcome::Refused,
        }
    }

    /// Estimates the number of bytes that one value adds to a response.
    fn estimate_value_size(&self) -> usize {
        let mean = || self.received_bytes.div_ceil(self.received_count.max(1));
        OFFSET + self.size.unwrap_or_else(mean).min(MAX_VALUE)
    }
}

impl QueryHandler for GetHandler {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        false
    }

    fn get_sources(&self, key_index: KeyIndex) -> Option<&[Contact]> {
        self.sources.get(key_index as usize).or(self.sources.first()).map(Vec::as_slice)
    }

    fn estimate_response_size(&self, kind: RequestKind, key_count: usize) -> usize {
        match kind {
            RequestKind::Keys | RequestKind::KeyProbe => 0,
            RequestKind::Values | RequestKind::ForcedValues => {
                Found::base(key_count) + key_count * self.estimate_value_size()
            }
        }
    }

    fn pack_request(
        &self,
        kind: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize) {
        let key_count = match kind {
            RequestKind::Keys | RequestKind::KeyProbe => key_indices.len(),
            RequestKind::Values | RequestKind::ForcedValues => {
                // On an open connection, one response spans up to `RUN` packets, as a put request
                // does.
                let packets = if max_bytes == REQUEST_CHUNK { RUN } else { 1 };
                let fitting = (packets * RESPONSE_CHUNK - Found::base(MAX_KEYS_PER_PACKET))
                    / self.estimate_value_size();
                fitting.clamp(1, key_indices.len())
            }
        };
        pack_keys(Get::BASE, key_count, max_bytes)
    }

    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request {
        let limit = self.estimate_response_size(request.kind, request.key_indices.len()) as u32;
        let keys = list(keys.iter_request_keys(request));
        Request::Get(Get { among: request.among, limit, hints, keys })
    }

    fn inspect_response(&mut self, request: &PendingRequest, keys: &KeyTable, answer: &Answer) {
        if let Answer::Found(found) = answer
            && is_well_formed(found, request)
        {
            self.unverified.extend(positions(&found.held).zip(&found.values).map(
                |(index, value)| {
                    (
                        (keys[request.key_indices[index]].key, Bytes::clone(value)),
                        *request.peer.id(),
                    )
                },
            ));
        }
    }

    fn poll_job(&mut self) -> Option<Job> {
        let (samples, senders) = std::mem::take(&mut self.unverified);
        let kind = self.kind;
        self.keys.extend(samples.iter().map(|(key, _)| *key));
        (!samples.is_empty()).then(|| SampleJob::VerifyValues { kind, samples, senders }.into())
    }

    fn handle_job_result(&mut self, result: JobResult) {
        if let JobResult::Validities(validities) = result {
            self.validities = validities.into();
        }
    }

    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse> {
        let Found { held, values, closer } = match answer {
            Answer::Found(found) if is_well_formed(&found, request) => found,
            _ => return None,
        };
        let (mut values, mut outcomes) = (values.into_iter(), Vec::new());
        for index in positions(&held) {
            let outcome = match values.next() {
                Some(value) => self.accept_value(request.key_indices[index], value.into()),
                // Each response must contain at least one value, or the requests could repeat
                // indefinitely.
                None if outcomes.is_empty() => break,
                None => Outcome::Wanted,
            };
            outcomes.push((index, outcome));
        }
        Some(ParsedResponse { outcomes, default_outcome: Outcome::Settled, closer })
    }

    fn on_error(&mut self, request: &PendingRequest, error: LinkError) {
        self.failed_peers.record_failure(*request.peer.id(), PeerFailure::Request(error));
    }

    fn on_stall(&mut self, request: &PendingRequest) {
        self.failed_peers.record_failure(*request.peer.id(), PeerFailure::NoProgress);
    }

    fn should_stop(&self) -> bool {
        self.received_bytes > self.max_bytes || self.quorums.are_reached()
    }
}

fn is_well_formed(found: &Found, request: &PendingRequest) -> bool {
    found.held.len() == request.key_indices.len() && found.values.len() <= found.held.num_set_bits()
}
