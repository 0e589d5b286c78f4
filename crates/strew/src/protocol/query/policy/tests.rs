//! Table-driven tests of the policies. Peers are named by their rank for the key.

use std::{sync::Arc, time::Instant};

use strew_wire::{
    Key,
    message::{Answer, Hints, Request},
};

use super::{Decision, decide_route};
use crate::{
    protocol::{
        query::{
            context::{Context, QueryKind, SEARCH_WIDTH},
            handler::{ParsedResponse, QueryHandler},
            key_table::{KeyPeerState, KeyResult, KeyTable},
            peer_queue::Health,
            request::{
                KeyIndex, Outcome, PendingRequest,
                RequestKind::{self, *},
            },
            router::Router,
        },
        view::View,
    },
    tests::create_peer,
    types::put::Grouping,
};

const PEER_COUNT: u8 = 6;

/// What a query knows about one peer.
#[derive(Clone, Copy, Debug)]
enum Known {
    Responded(Outcome),
    Pending(RequestKind),
    /// A request of this kind is overdue.
    Slow(RequestKind),
    Unreachable,
}

/// The actions as (rank, kind, among), or the key's result.
type Expected = Result<&'static [(usize, RequestKind, usize)], KeyResult>;

struct RoutingOnly;

impl QueryHandler for RoutingOnly {
    fn needs_keys_first(&self, _: KeyIndex) -> bool {
        false
    }

    fn pack_request(&self, _: RequestKind, _: &[KeyIndex], _: usize) -> (usize, usize) {
        unreachable!("a policy builds no request")
    }

    fn build_request(&self, _: &PendingRequest, _: &KeyTable, _: Hints) -> Request {
        unreachable!("a policy builds no request")
    }

    fn parse_response(&mut self, _: &PendingRequest, _: Answer) -> Option<ParsedResponse> {
        unreachable!("a policy parses no response")
    }
}

/// Routes one key on a client, given the state of the closest peers in order of rank.
fn assert_decision(kind: QueryKind, known: &[Known], expected: Expected) {
    let (key, now) = (Key([0; 32]), Instant::now());
    let mut view = View::new(
        create_peer(100),
        false,
        crate::protocol::view::ViewConfig::new(Arc::new(|_| true)),
        now,
    );
    view.add_host_peers((1..=PEER_COUNT).map(|seed| (create_peer(seed), true)).collect(), now);
    let (ranked, mut router) =
        (Vec::from_iter(view.iter_closest(&key)), Router::new(KeyTable::new([key])));
    for (contact, known) in ranked.iter().zip(known) {
        let queue = router.peers.find_or_create_queue(&contact.peer);
        let (outcome, pending, health) = match *known {
            Known::Responded(outcome) => (Some(outcome), None, Health::Responsive),
            Known::Pending(kind) => (None, Some(kind), Health::Responsive),
            Known::Slow(kind) => (None, Some(kind), Health::Slow),
            Known::Unreachable => (None, None, Health::Unreachable),
        };
        router.peers.set_health(queue, health);
        let state = KeyPeerState {
            is_target: false,
            outcome,
            pending,
            among: 20,
            declined_among: 2,
            request_count: 1,
            queue,
        };
        router.keys[0].peer_states.push(state);
    }
    // No peer is as close as an owner is expected to be.
    let context =
        Context { near_prefix_bits: 200, ..Context::new(&view, &RoutingOnly, kind, now, now) };
    let get_rank = |id| ranked.iter().position(|contact| contact.id == id).unwrap();
    let actual = match decide_route(&router.build_key_context(&context, 0)) {
        Decision::Send(actions) => {
            Ok(Vec::from_iter(actions.iter().map(|a| (get_rank(a.to.id), a.kind, a.among))))
        }
        Decision::Finish(result) => Err(result),
    };
    assert_eq!(actual, expected.map(<[_]>::to_vec), "{kind:?} with {known:?}");
}

const SETTLED: Known = Known::Responded(Outcome::Settled);

#[test]
fn put_probes_next_hop_and_then_sends_one_value_per_replica() {
    let [wanted, declined, refused] =
        [Outcome::Wanted, Outcome::Declined, Outcome::Refused].map(Known::Responded);
    let cases: [(&[Known], Expected); _] = [
        (&[], Ok(&[(0, KeyProbe, 2)])),
        (&[wanted], Ok(&[(0, Values, 2), (1, Values, 2)])),
        (&[SETTLED, declined], Ok(&[(1, ForcedValues, 2)])),
        (&[SETTLED, refused], Ok(&[(2, Values, 3)])),
        (&[SETTLED, Known::Unreachable], Ok(&[(2, Values, 3)])),
        (&[SETTLED, Known::Pending(Values)], Ok(&[])),
        (&[SETTLED, Known::Slow(Values)], Ok(&[(2, Keys, 3)])),
        (&[SETTLED, SETTLED], Err(KeyResult::Complete)),
    ];
    for (known, expected) in cases {
        assert_decision(QueryKind::Put(2, Grouping::Distance), known, expected);
    }
}

#[test]
fn get_widens_by_three_peers_per_miss() {
    let [refused, dead] = [Known::Responded(Outcome::Refused), Known::Unreachable];
    let cases: [(&[Known], Expected); _] = [
        (&[], Ok(&[(0, KeyProbe, 1)])),
        // With so many peers stalled, the request is hedged.
        (&[dead], Ok(&[(1, KeyProbe, 2), (2, KeyProbe, 2)])),
        (&[Known::Responded(Outcome::Wanted)], Ok(&[(0, Values, 1)])),
        (&[SETTLED], Ok(&[(1, Keys, 20), (2, Keys, 20), (3, Keys, 20)])),
        (&[SETTLED; 6], Err(KeyResult::Complete)),
        (&[SETTLED, SETTLED, SETTLED, SETTLED, SETTLED, refused], Err(KeyResult::Exhausted)),
        (&[SETTLED, SETTLED, dead, dead, dead, dead], Err(KeyResult::Exhausted)),
    ];
    for (known, expected) in cases {
        assert_decision(QueryKind::Get(SEARCH_WIDTH), known, expected);
    }
}

#[test]
fn peer_searches_query_nearest_candidate_first() {
    let cases: [(QueryKind, &[Known], Expected); _] = [
        (QueryKind::FindPeers(3), &[], Ok(&[(0, Keys, 3)])),
        (QueryKind::FindPeers(3), &[SETTLED], Ok(&[(1, Keys, 1), (2, Keys, 3)])),
        (QueryKind::FindPeers(3), &[SETTLED; 3], Err(KeyResult::Complete)),
        (QueryKind::VerifyClosest(3), &[], Ok(&[(0, Keys, 3)])),
        (QueryKind::VerifyClosest(3), &[SETTLED], Ok(&[(2, Keys, 3)])),
    ];
    for (kind, known, expected) in cases {
        assert_decision(kind, known, expected);
    }
}
