//! The requests of a put: KEYS and SAMPLES.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use strew_wire::{
    Key, LinkError, NodeId, Refusal,
    budget::{REQUEST_CHUNK, RUN},
    message::{
        Answer, Confirm, Directions, Hints, Keys, MAX_KEYS, MAX_VALUES, OFFSET, Replicate, Request,
        Samples, Style, Value, Verdict, list, positions,
    },
    packet::Reason,
};

use super::batch::Batch;
use crate::{
    protocol::query::{
        KeyIndex, KeyResult, KeyTable, Outcome, ParsedResponse, PendingRequest, QueryHandler,
        RequestKind, pack_keys,
    },
    types::{
        failure::{FailedPeers, PeerFailure},
        put::{Grouping, KeysMode, PutOptions},
        report::{Lease, PutReport, Shortfall},
    },
};

/// A larger value is offered by key first, since the receiver may already hold it.
const LARGE_VALUE_BYTES: usize = 4 * REQUEST_CHUNK;

pub(super) struct PutHandler {
    options: PutOptions,
    /// The number of replicas that the holders are told to maintain.
    pub(super) maintained_replicas: u16,
    /// Receivers start their leases after this.
    start_time: SystemTime,
    /// A shorter lease does not count as a replica.
    min_lease_seconds: u32,
    /// The peers that have granted such a lease, and the longest such lease.
    short_lease_peers: foldhash::HashSet<NodeId>,
    longest_short_lease: u32,
    batch: Batch,
    forwardable_bytes: Option<usize>,
    failed_peers: FailedPeers,
    /// The reason for the latest refusal of each sample.
    refusals: foldhash::HashMap<KeyIndex, Shortfall>,
    /// A lease list before and after the last acknowledgement, cached so that samples with equal
    /// lists share one allocation.
    last_lease_update: (Arc<[Lease]>, Arc<[Lease]>),
}

impl PutHandler {
    pub(super) fn new(
        batch: Batch,
        options: PutOptions,
        min_lease: Duration,
        start_time: SystemTime,
    ) -> Self {
        // A confirmation needs a response that can report a held sample.
        let may_forward = options.keys == KeysMode::Auto
            && options.grouping == Grouping::Distance
            && options.answers != Style::Enrs
            && options.replicas.get() > 1;
        Self {
            forwardable_bytes: may_forward.then(|| batch.count_bytes()),
            failed_peers: FailedPeers::default(),
            maintained_replicas: options.replicas.get(),
            options,
            start_time,
            min_lease_seconds: convert_to_seconds(min_lease),
            short_lease_peers: Default::default(),
            longest_short_lease: 0,
            batch,
            refusals: Default::default(),
            last_lease_update: Default::default(),
        }
    }

    pub(super) fn into_report(mut self, keys: &KeyTable) -> PutReport {
        let short_lease = (!self.short_lease_peers.is_empty()).then_some(Shortfall::ShortLease {
            requested_seconds: self.min_lease_seconds,
            granted_seconds: self.longest_short_lease,
        });
        for key_index in keys.iter_indices() {
            let key = &keys[key_index];
            if let count @ 1.. = key.count_outcomes(Outcome::Declined) {
                self.batch.get_placement(key_index).redirect_count =
                    count.try_into().unwrap_or(u8::MAX);
            }
            let shortfall = match key.get_result() {
                Some(KeyResult::Complete) => continue,
                Some(KeyResult::Exhausted | KeyResult::Unavailable) => self
                    .refusals
                    .remove(&key_index)
                    .or(short_lease)
                    .unwrap_or(Shortfall::TooFewNodes),
                None if self.failed_peers.has_stall() => Shortfall::NoProgress,
                None => Shortfall::Deadline,
            };
            let placement = self.batch.get_placement(key_index);
            placement.shortfall = Some(shortfall);
            placement.is_retryable = key.get_result() == Some(KeyResult::Unavailable)
                && shortfall == Shortfall::TooFewNodes;
        }
        PutReport { failed_peers: self.failed_peers, ..self.batch.into_report() }
    }

    fn get_lease_seconds(&self) -> u32 {
        convert_to_seconds(self.options.lease)
    }

    /// The lease that a response grants, unless it is too short. Such a peer gets no more keys.
    fn accept_lease(&mut self, request: &PendingRequest, seconds: u32) -> Option<Lease> {
        if seconds < self.min_lease_seconds.max(1) {
            self.short_lease_peers.insert(*request.peer.id());
            self.longest_short_lease = self.longest_short_lease.max(seconds);
            return None;
        }
        let until =
            self.start_time + Duration::from_secs(seconds.min(self.get_lease_seconds()).into());
        Some(Lease { node: *request.peer.id(), until })
    }

    fn on_stored(&mut self, key_index: KeyIndex, lease: Option<Lease>) -> Outcome {
        let Some(lease) = lease else { return Outcome::Refused };
        let (copies, (before, after)) =
            (&mut self.batch.get_placement(key_index).copies, &mut self.last_lease_update);
        if !Arc::ptr_eq(copies, before) || after.last() != Some(&lease) {
            if copies.iter().any(|copy| copy.node == lease.node) {
                return Outcome::Settled;
            }
            (*before, *after) = (copies.clone(), copies.iter().copied().chain([lease]).collect());
        }
        *copies = after.clone();
        Outcome::Settled
    }

    fn on_refused(&mut self, key_index: KeyIndex, shortfall: Shortfall) -> Outcome {
        self.refusals.insert(key_index, shortfall);
        Outcome::Refused
    }

    /// Selects the response style. `Style::Enrs` cannot report that a value is held, which is the
    /// reason for offering a large value by key.
    fn select_style(&self, request: &PendingRequest) -> Style {
        let has_large = || {
            request
                .key_indices
                .iter()
                .any(|key_index| self.batch.get_size(*key_index) > LARGE_VALUE_BYTES)
        };
        match self.options.answers {
            Style::Enrs if has_large() => Style::Series,
            style => style,
        }
    }
}

pub(super) fn convert_to_seconds(lease: Duration) -> u32 {
    lease.as_secs().try_into().unwrap_or(u32::MAX)
}

impl QueryHandler for PutHandler {
    fn rejects_peer(&self, peer: &NodeId) -> bool {
        self.short_lease_peers.contains(peer)
    }

    fn get_forwardable_bytes(&self) -> Option<usize> {
        self.forwardable_bytes
    }

    fn needs_keys_first(&self, key_index: KeyIndex) -> bool {
        self.options.keys == KeysMode::Always || self.batch.get_size(key_index) > LARGE_VALUE_BYTES
    }

    fn pack_request(
        &self,
        kind: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize) {
        match kind {
            RequestKind::KeyProbe => pack_keys(Keys::BASE, key_indices.len(), max_bytes),
            RequestKind::Keys => {
                let count = key_indices.len().min(MAX_KEYS);
                (count, Keys::BASE + count * size_of::<Key>())
            }
            RequestKind::Values | RequestKind::ForcedValues => {
                // On an open connection, one request spans up to `RUN` packets. The packets are
                // full, and the values share one acknowledgement, one verification and one commit.
                let max_bytes =
                    if max_bytes == REQUEST_CHUNK { RUN * max_bytes } else { max_bytes };
                let sizes =
                    key_indices.iter().take(MAX_VALUES).scan(Samples::BASE, |size, key_index| {
                        *size += OFFSET + self.batch.get_size(*key_index);
                        Some(*size)
                    });
                let reserves_targets =
                    self.forwardable_bytes.is_some() && max_bytes > REQUEST_CHUNK;
                let get_reserve = |count| {
                    if reserves_targets { Replicate::compute_max_overhead(count) } else { 0 }
                };
                let fitting = (1..).zip(sizes).take_while(|(count, size)| {
                    *count == 1 || size + get_reserve(*count) <= max_bytes
                });
                fitting.last().unwrap_or_default()
            }
        }
    }

    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request {
        let (kind, among, lease) = (self.options.kind, request.among, self.get_lease_seconds());
        match request.kind {
            RequestKind::Keys | RequestKind::KeyProbe => {
                let (style, keys) =
                    (self.select_style(request), list(keys.iter_request_keys(request)));
                let keys = Keys { kind, style, among, lease, hints, keys };
                match request.max_delay.as_millis() as u16 {
                    0 => Request::Keys(keys),
                    max_delay_ms => Request::Confirm(Confirm { max_delay_ms, keys }),
                }
            }
            RequestKind::Values | RequestKind::ForcedValues => {
                let values =
                    list(request.key_indices.iter().filter_map(|key_index| {
                        Value::new(self.batch.get_value(*key_index).clone())
                    }));
                let samples = Samples { kind, among, lease, hints, values };
                let forwarding = request.forwarding.as_deref();
                let targets =
                    list(forwarding.into_iter().flat_map(|plan| plan.targets.iter().copied()));
                let masks =
                    list(forwarding.into_iter().flat_map(|plan| plan.masks.iter().copied()));
                Request::from_replicate(
                    Replicate { samples, targets, masks },
                    self.maintained_replicas,
                    &request.peer,
                )
            }
        }
    }

    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse> {
        let mut outcomes = Vec::with_capacity(request.key_indices.len());
        let (default_outcome, closer) = match (request.kind, answer) {
            (RequestKind::Values | RequestKind::ForcedValues, Answer::Ack(ack))
                if ack.verdicts().len() == request.key_indices.len() =>
            {
                let lease = self.accept_lease(request, ack.lease);
                for (index, (verdict, &key_index)) in
                    ack.verdicts().zip(&request.key_indices).enumerate()
                {
                    let outcome = match verdict {
                        Verdict::Stored => self.on_stored(key_index, lease),
                        Verdict::NotClosest => Outcome::Declined,
                        Verdict::Full => self.on_refused(key_index, Shortfall::Full),
                        Verdict::Invalid => self.on_refused(key_index, Shortfall::Invalid),
                        Verdict::Unverified => self.on_refused(key_index, Shortfall::Unverified),
                        Verdict::Denied => self.on_refused(key_index, Shortfall::Refused),
                    };
                    outcomes.push((index, outcome));
                }
                (Outcome::Refused, ack.closer)
            }
            (
                RequestKind::Keys | RequestKind::KeyProbe,
                Answer::Directions(Directions { store, closer }),
            ) => {
                let list_indices = |bits| positions(bits).map(|bit| usize::from(store.first) + bit);
                if list_indices(&store.held)
                    .chain(list_indices(&store.wanted))
                    .any(|index| index >= request.key_indices.len())
                {
                    return None;
                }
                let lease = self.accept_lease(request, store.lease);
                for index in list_indices(&store.held) {
                    outcomes.push((index, self.on_stored(request.key_indices[index], lease)));
                }
                outcomes.extend(list_indices(&store.wanted).map(|index| (index, Outcome::Wanted)));
                (Outcome::Declined, closer)
            }
            // A peer that is still among the closest after its ENRs are added receives the sample.
            (RequestKind::Keys | RequestKind::KeyProbe, Answer::CloserNodes(closer)) => (
                if self.select_style(request) == Style::Enrs {
                    Outcome::Wanted
                } else {
                    Outcome::Declined
                },
                closer,
            ),
            _ => return None,
        };
        Some(ParsedResponse { outcomes, default_outcome, closer })
    }

    fn on_stall(&mut self, request: &PendingRequest) {
        self.failed_peers.record_failure(*request.peer.id(), PeerFailure::NoProgress);
    }

    fn on_error(&mut self, request: &PendingRequest, error: LinkError) {
        self.failed_peers.record_failure(*request.peer.id(), PeerFailure::Request(error));
        let shortfall = match error {
            LinkError::Refused(Refusal::Other(Reason::Full)) => Shortfall::Full,
            LinkError::Refused(Refusal::Busy(_) | Refusal::Other(Reason::UnknownExchange)) => {
                return;
            }
            LinkError::Refused(_) if !error.is_peer_unavailable() => Shortfall::Refused,
            _ => return,
        };
        request.key_indices.iter().for_each(|key_index| _ = self.on_refused(*key_index, shortfall));
    }
}
