//! Opens a connection in each range of relays, so that a subscription takes no lookup and no handshake.

use std::time::{Duration, Instant};

use rand::{RngExt, seq::IndexedRandom};
use strew_wire::{
    Key,
    message::{Answer, Find, Hints, Record, Request, list},
};

use super::{
    interface::{Context, Operation, Step},
    relays::{RelayCoverage, is_usable_relay},
};
use crate::protocol::{
    job::JobResult,
    query::{
        KeyIndex, KeyTable, Outcome, ParsedResponse, PendingRequest, Query, QueryHandler,
        QueryKind, RequestKind, pack_keys,
    },
};

const TIMEOUT: Duration = Duration::from_secs(30);

/// Where a subscriber knows all nodes, it connects to this share of them. A fixed number per prefix would
/// favour the nodes of sparse prefixes.
const CONNECTED_SHARE: f32 = 0.4;

/// A round finds peers in the prefixes that have too few known ones, and the next connects to them.
const MAX_ROUNDS: u8 = 3;

pub(crate) struct RelayWarmUpOperation {
    deadline: Instant,
    query: Option<Query<PrefixHandler>>,
    round_count: u8,
}

/// Ends the lookup of a key at the first peer in its prefix.
struct PrefixHandler {
    keys: Vec<Key>,
    coverage: RelayCoverage,
}

impl RelayWarmUpOperation {
    pub(crate) fn new(now: Instant) -> Self {
        Self { deadline: now + TIMEOUT, query: None, round_count: 0 }
    }
}

impl Operation for RelayWarmUpOperation {
    fn advance(&mut self, context: &mut Context, _: Option<JobResult>) -> Step {
        let coverage = RelayCoverage::new(context, context.view.estimate_network_size());
        let prefixes = 0..1 << coverage.prefix_bits;
        let mut keys =
            Vec::from_iter(prefixes.flat_map(|prefix| select_targets(context, prefix, coverage)));
        self.round_count += 1;
        if keys.is_empty() || self.round_count > MAX_ROUNDS {
            return Step::Done;
        }
        keys.sort_unstable();
        let table = KeyTable::new(keys.iter().copied());
        let handler = PrefixHandler { keys, coverage };
        self.query =
            Some(Query::new(QueryKind::FindPeers(1), table, handler, context.now.monotonic));
        Step::RunQuery(Some(self.deadline))
    }

    fn get_query(&mut self) -> Option<&mut Query> {
        Some(self.query.as_mut()?)
    }
}

impl QueryHandler for PrefixHandler {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        true
    }

    fn pack_request(
        &self,
        _: RequestKind,
        key_indices: &[KeyIndex],
        max_bytes: usize,
    ) -> (usize, usize) {
        pack_keys(Find::BASE, key_indices.len(), max_bytes)
    }

    fn build_request(&self, request: &PendingRequest, keys: &KeyTable, hints: Hints) -> Request {
        // With hints, the peer would add its neighbours, until the view had the whole network.
        let hints = if self.coverage.is_sparse() { Hints::default() } else { hints };
        let among = request.among.max(self.coverage.count_connections() as u16);
        let keys = list(keys.iter_request_keys(request));
        Request::Find(Find { among, record: Record::default(), hints, keys })
    }

    fn parse_response(
        &mut self,
        request: &PendingRequest,
        answer: Answer,
    ) -> Option<ParsedResponse> {
        let Answer::CloserNodes(closer) = answer else { return None };
        let is_in_prefix = |(_, index): &(usize, &KeyIndex)| {
            self.keys[**index as usize].shared_bits(request.peer.id())
                >= self.coverage.prefix_bits as usize
        };
        let finished = request.key_indices.iter().enumerate().filter(is_in_prefix);
        let outcomes = finished.map(|(position, _)| (position, Outcome::Finished)).collect();
        Some(ParsedResponse { outcomes, default_outcome: Outcome::Settled, closer })
    }
}

/// Returns a key for each connection that this prefix lacks: that of a known relay, or else a random one.
fn select_targets(context: &mut Context, prefix: u64, coverage: RelayCoverage) -> Vec<Key> {
    let RelayCoverage { prefix_bits, max_connection_count: max_count } = coverage;
    let mut generate_key = || {
        let mut key = Key(context.rng.random());
        let head =
            prefix.unbounded_shl(64 - prefix_bits) | context.rng.random::<u64>() >> prefix_bits;
        key.0[..8].copy_from_slice(&head.to_be_bytes());
        key
    };
    let mut keys = Vec::from_iter(std::iter::repeat_with(&mut generate_key).take(max_count));
    let (view, first) = (&*context.view, keys[0]);
    let members = view
        .iter_closest(&first)
        .take_while(|contact| first.shared_bits(&contact.id) >= prefix_bits as usize);
    let (open, closed): (Vec<_>, Vec<_>) = members
        .filter(|contact| is_usable_relay(view, contact))
        .partition(|contact| context.link.is_open(&contact.id));
    let count = match open.len() + closed.len() {
        known_count @ 1.. if !coverage.is_sparse() => {
            ((known_count as f32 * CONNECTED_SHARE).round() as usize).clamp(1, max_count)
        }
        _ => coverage.count_connections(),
    };
    keys.truncate(count.saturating_sub(open.len()));
    for (key, contact) in keys.iter_mut().zip(closed.sample(context.rng, count)) {
        *key = contact.id.key();
    }
    keys
}
