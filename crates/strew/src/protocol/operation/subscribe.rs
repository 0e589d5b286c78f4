//! The operation that subscribes to samples, at their holders or at relays.

use std::time::Instant;

use rand::RngExt;
use strew_wire::{
    Key, Kind,
    message::{Answer, Find, Hints, Record, Request, Subscribe, Subscribed, list, positions},
};

use super::{
    interface::{Context, Operation, QueryOperation, Step},
    relays::{RANGE_SIZE, compute_max_load, list_relays, select_lookup_target},
};
use crate::protocol::{
    job::JobResult,
    query::{
        KeyIndex, KeyTable, Outcome, ParsedResponse, PendingRequest, Query, QueryHandler,
        QueryKind, RequestKind, pack_keys,
    },
    view::Contact,
};

/// The closest nodes that are subscribed to as holders: those of the default number of replicas.
const HOLDER_COUNT: u8 = 3;

/// The peers that are asked to relay a key, until one accepts.
const MAX_RELAY_ATTEMPTS: usize = 8;

/// Whom a subscription is sent to.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Upstream {
    /// One peer near each key.
    Relay,
    /// The holders, of which one sends the value.
    Holders,
    /// The holders, which only announce it.
    Announcers,
}

pub(crate) struct SubscribeOperation(QueryOperation<SubscribeHandler>);

struct SubscribeHandler {
    upstream: Upstream,
    kind: Kind,
    record: Record,
    rank: u8,
    seconds: u8,
    /// The samples' keys. The query's own keys are where their relays are searched.
    keys: Vec<Key>,
    /// For each key, the relays to ask. Without any, one is looked up.
    relays: Vec<Vec<Contact>>,
    /// For each key, whether its first relay is much faster to ask than any other.
    has_single_relay: Vec<bool>,
    is_accepted: Vec<bool>,
}

impl SubscribeOperation {
    /// `keys` must be sorted and distinct.
    pub(crate) fn new(
        upstream: Upstream,
        kind: Kind,
        keys: &[Key],
        until: Instant,
        now: Instant,
    ) -> Self {
        let handler = SubscribeHandler {
            upstream,
            kind,
            record: Record::default(),
            rank: 0,
            seconds: (until - now).as_secs_f32().ceil() as u8,
            keys: keys.to_vec(),
            relays: Vec::new(),
            has_single_relay: Vec::new(),
            is_accepted: vec![false; keys.len()],
        };
        let kind = match upstream {
            Upstream::Relay => QueryKind::Get(MAX_RELAY_ATTEMPTS),
            _ => QueryKind::FindPeers(HOLDER_COUNT.into()),
        };
        let query = Query::new(kind, KeyTable::new(keys.iter().copied()), handler, now);
        Self(QueryOperation::from_query(query, Some(until)))
    }

    fn select_relays(&mut self, context: &mut Context) {
        let (handler, size) = (&mut self.0.query.handler, context.view.estimate_network_size());
        handler.relays = handler.keys.iter().map(|key| list_relays(context, key, size)).collect();
        let count_open = |relays: &[Contact]| {
            relays.iter().filter(|relay| context.link.is_open(&relay.id)).count()
        };
        let has_single_relay = |relays: &Vec<_>| relays.len() == 1 || count_open(relays) == 1;
        handler.has_single_relay = handler.relays.iter().map(has_single_relay).collect();
        let targets = handler.keys.iter().map(|key| select_lookup_target(context.rng, key, size));
        let targets = KeyTable::new(targets);
        self.0.query.replace_keys(targets);
    }

    /// The keys that no peer has accepted a subscription to.
    pub(crate) fn list_refused_keys(&self) -> Vec<Key> {
        let SubscribeHandler { keys, is_accepted, .. } = &self.0.query.handler;
        keys.iter()
            .zip(is_accepted)
            .filter_map(|(key, is_accepted)| (!is_accepted).then_some(*key))
            .collect()
    }
}

impl Operation for SubscribeOperation {
    fn advance(&mut self, context: &mut Context, job_result: Option<JobResult>) -> Step {
        let step = self.0.advance(context, job_result);
        if let Step::RunQuery(_) = step {
            let upstream = self.0.query.handler.upstream;
            if upstream == Upstream::Relay {
                self.select_relays(context);
            }
            let (handler, local) = (&mut self.0.query.handler, context.link.get_local_peer());
            handler.record = Record::new(local.record().to_vec()).unwrap_or_default();
            handler.rank = match upstream {
                Upstream::Relay => Subscribe::RELAY,
                Upstream::Holders => context.rng.random_range(0..HOLDER_COUNT),
                Upstream::Announcers => Subscribe::ANNOUNCE,
            };
        }
        step
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        self.0.get_query()
    }
}

impl QueryHandler for SubscribeHandler {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        true
    }

    fn hedges_early(&self) -> bool {
        true
    }

    fn get_sources(&self, key_index: KeyIndex) -> Option<&[Contact]> {
        let relays = self.relays.get(key_index as usize).map(Vec::as_slice);
        relays.filter(|relays| !relays.is_empty())
    }

    fn pack_request(
        &self,
        _: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize) {
        pack_keys(Subscribe::BASE + self.record.len(), key_indices.len(), max_bytes)
    }

    fn build_request(&self, request: &PendingRequest, table: &KeyTable, hints: Hints) -> Request {
        let keys = list(request.key_indices.iter().map(|index| self.keys[*index as usize]));
        let (among, is_supported) = match self.upstream {
            Upstream::Relay => {
                (RANGE_SIZE.max(request.among), request.peer.can_forward(Subscribe::VERSION))
            }
            _ => (request.among, request.peer.supports_version(Subscribe::VERSION)),
        };
        if !is_supported {
            return Request::Find(Find { among, hints, record: Record::default(), keys });
        }
        let must_accept = |index: &KeyIndex| {
            table[*index].count_outcomes(Outcome::Refused) > 0
                || self.has_single_relay[*index as usize]
        };
        let may_decline =
            self.upstream == Upstream::Relay && !request.key_indices.iter().any(must_accept);
        let max_load = if may_decline { compute_max_load(self.keys.len()) } else { 0 };
        let Self { kind, rank, seconds, ref record, .. } = *self;
        Request::Subscribe(Subscribe {
            kind,
            among,
            rank,
            seconds,
            max_load,
            hints,
            record: record.clone(),
            keys,
        })
    }

    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse> {
        let mut outcomes = Vec::new();
        let closer = match answer {
            Answer::Subscribed(Subscribed { accepted, closer }) => {
                for position in positions(&accepted) {
                    self.is_accepted[*request.key_indices.get(position)? as usize] = true;
                    outcomes.extend(
                        (self.upstream == Upstream::Relay).then_some((position, Outcome::Finished)),
                    );
                }
                closer
            }
            Answer::CloserNodes(closer) => closer,
            _ => return None,
        };
        // After a refusal only one more relay is asked, since each would send the value.
        let default_outcome =
            if self.upstream == Upstream::Relay { Outcome::Refused } else { Outcome::Settled };
        Some(ParsedResponse { outcomes, default_outcome, closer })
    }
}
