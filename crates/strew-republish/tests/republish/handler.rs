use std::{net::Ipv4Addr, sync::Arc};

use rand::{SeedableRng, rngs::StdRng};
use strew_republish::{Coverage, Handler, Limits};
use strew_sim::generate_key;
use strew_wire::{
    Key, Peer, Refusal,
    message::{
        Request,
        provider::{BatchStore, Token},
    },
    packet::Reason,
};

use crate::harness::*;

struct Holder(Peer, Token);

fn generate_peer(seed: u64, host: u8) -> Peer {
    let key = generate_key(&mut StdRng::seed_from_u64(seed));
    Peer::from_enr(
        enr::Enr::builder().ip4(Ipv4Addr::new(127, 0, host, 1)).udp4(1).build(&key).unwrap(),
    )
}

impl Holder {
    fn create_proven(handler: &mut Handler, seed: u64, host: u8) -> Self {
        let peer = generate_peer(seed, host);
        let token =
            handler.issue_token(&peer, to_time(0), &mut StdRng::seed_from_u64(seed)).unwrap();
        handler.on_proven(peer.clone(), token, to_time(0));
        Self(peer, token)
    }

    fn build_batch(&self, keys: &[Key]) -> BatchStore {
        let entries: Vec<_> = keys.iter().map(|key| (*key, Coverage::whole())).collect();
        BatchStore::new(*self.0.id(), self.1, &entries)
    }

    fn store_batch(
        &self,
        handler: &mut Handler,
        keys: &[Key],
        second: u64,
    ) -> Result<Vec<bool>, Refusal> {
        handler.admit_request(self.0.id(), to_time(second))?;
        handler.store_batch(self.0.id(), &self.build_batch(keys), to_time(second))
    }

    fn store_and_count(&self, handler: &mut Handler, keys: &[Key], second: u64) -> usize {
        self.store_batch(handler, keys, second)
            .map_or(0, |bits| bits.iter().filter(|bit| **bit).count())
    }
}

fn create_handler(limits: Limits) -> Handler {
    Handler::new(limits, None)
}

fn list_holders(handler: &Handler, key: &Key, second: u64) -> Vec<Peer> {
    handler.get_providers(key, to_time(second)).into_iter().map(|provider| provider.peer).collect()
}

#[test]
fn store_requires_holder_to_be_the_proven_sender() {
    let (mut handler, keys) = (create_handler(Limits::default()), generate_keys(1));
    let (honest, other) =
        (Holder::create_proven(&mut handler, 1, 1), Holder::create_proven(&mut handler, 2, 2));
    let unproven = Err(Reason::Unproven.into());
    assert_eq!(Holder(honest.0.clone(), other.1).store_batch(&mut handler, &keys, 0), unproven);
    assert_eq!(
        handler.store_batch(other.0.id(), &honest.build_batch(&keys), to_time(0)),
        Err(Reason::Invalid.into())
    );
    let unproven_peer = generate_peer(3, 3);
    let token = handler.issue_token(&unproven_peer, to_time(0), &mut create_rng()).unwrap();
    assert_eq!(
        Holder(unproven_peer, token).store_batch(&mut handler, &keys, 0),
        unproven,
        "the peer has not responded to the grant"
    );
    assert_eq!(handler.count_records(), 0);
    handler.issue_token(&honest.0, to_time(0), &mut create_rng()).unwrap();
    assert_eq!(honest.store_batch(&mut handler, &keys, 0), Ok(vec![true]));
}

#[test]
fn record_expires_one_hour_after_latest_receipt() {
    let (mut handler, keys) = (create_handler(Limits::default()), generate_keys(2));
    let holder = Holder::create_proven(&mut handler, 1, 1);
    holder.store_and_count(&mut handler, &keys, 0);
    holder.store_and_count(&mut handler, &keys[..1], 1000);
    let count_live = |second| {
        keys.iter().map(|key| list_holders(&handler, key, second).len()).collect::<Vec<_>>()
    };
    assert_eq!(
        [count_live(HOUR - 1), count_live(HOUR), count_live(HOUR + 1000)],
        [[1, 1], [1, 0], [0, 0]]
    );
}

#[test]
fn batch_over_peer_rate_is_partially_admitted_in_order() {
    let (mut handler, keys) = (create_handler(Limits::default()), generate_keys(50));
    let holder = Holder::create_proven(&mut handler, 1, 1);
    assert_eq!(
        holder.store_batch(&mut handler, &keys, 1),
        Ok([vec![true; 40], vec![false; 10]].concat())
    );
    assert_eq!(
        handler.admit_request(holder.0.id(), to_time(1)),
        Err(Refusal::Busy(50)),
        "refused before decoding"
    );
    assert_eq!([2, 10].map(|second| holder.store_and_count(&mut handler, &keys, second)), [20, 40]);
}

#[test]
fn ip_rate_and_total_rate_are_enforced() {
    for (hosts, burst, rate) in [(1, 200, 100), (100, 2000, 1000)] {
        let (mut handler, keys) = (create_handler(Limits::default()), generate_keys(40));
        let holders: Vec<_> = (0..100)
            .map(|seed| Holder::create_proven(&mut handler, seed, (seed % hosts) as u8))
            .collect();
        let mut run_round = |second| {
            holders
                .iter()
                .map(|holder| holder.store_and_count(&mut handler, &keys, second))
                .sum::<usize>()
        };
        assert_eq!((run_round(10), run_round(11)), (burst, rate));
    }
}

#[test]
fn oldest_holder_is_evicted_above_50_per_key() {
    let (mut handler, key) = (create_handler(Limits::default()), generate_keys(1));
    let all: Vec<_> =
        (0..51).map(|seed| Holder::create_proven(&mut handler, seed, seed as u8)).collect();
    for (second, holder) in (0..).zip(all[..50].iter().chain([&all[0], &all[50]])) {
        assert_eq!(holder.store_and_count(&mut handler, &key, second), 1);
    }
    let listed = list_holders(&handler, &key[0], 60);
    assert!(listed.len() == 50 && listed.contains(&all[0].0) && !listed.contains(&all[1].0));
}

#[test]
fn holder_is_refused_above_20_000_records_until_they_expire() {
    let (mut handler, keys) = (create_handler(Limits::default()), generate_keys(20_040));
    let holder = Holder::create_proven(&mut handler, 1, 1);
    let accepted = (0..)
        .step_by(2)
        .zip(keys.chunks(40))
        .map(|(second, keys)| holder.store_and_count(&mut handler, keys, second));
    assert_eq!(accepted.sum::<usize>(), 20_000);
    assert_eq!(
        holder.store_and_count(&mut handler, &keys[80..120], 2000),
        40,
        "a refresh needs no free capacity"
    );
    assert_eq!(holder.store_and_count(&mut handler, &keys[20_000..], HOUR - 2), 0);
    assert_eq!(holder.store_and_count(&mut handler, &keys[20_000..], HOUR), 40);
}

#[test]
fn full_store_evicts_from_largest_holder_unless_records_have_expired() {
    assert_eq!(Limits::default().records, 1_000_000);
    let (mut handler, keys) = (
        create_handler(Limits { records: 30, records_per_holder: 30, ..Limits::default() }),
        generate_keys(60),
    );
    let [small_holder, large_holder, new_holder] =
        [1, 2, 3].map(|seed| Holder::create_proven(&mut handler, seed, seed as u8));
    small_holder.store_and_count(&mut handler, &keys[..5], 0);
    large_holder.store_and_count(&mut handler, &keys[5..30], 1);
    assert_eq!(new_holder.store_and_count(&mut handler, &keys[30..35], 100), 5);
    let is_held = |key: &Key| !list_holders(&handler, key, 100).is_empty();
    assert!(keys[..35].iter().map(is_held).eq((0..35).map(|index| !(5..10).contains(&index))));
    assert_eq!(
        (new_holder.store_and_count(&mut handler, &keys[35..], HOUR + 1), handler.count_records()),
        (25, 30)
    );
    assert!(keys[30..].iter().all(|key| list_holders(&handler, key, HOUR + 1).len() == 1));
}

#[test]
fn may_publish_predicate_denies_other_peers() {
    let staked = *generate_peer(1, 1).id();
    let mut handler =
        Handler::new(Limits::default(), Some(Arc::new(move |peer| *peer.id() == staked)));
    assert_eq!(
        Holder::create_proven(&mut handler, 1, 1).store_and_count(
            &mut handler,
            &generate_keys(1),
            0
        ),
        1
    );
    assert_eq!(
        handler.issue_token(&generate_peer(2, 2), to_time(0), &mut create_rng()),
        Err(Reason::Denied.into())
    );
}

#[test]
fn batch_of_257_is_refused_and_whole_coverage_adds_no_bytes() {
    let holder = Holder(generate_peer(1, 1), [0; 16]);
    let encode = |count| Request::BatchStore(holder.build_batch(&generate_keys(count))).encode();
    let mut bytes = encode(256);
    assert!(Request::decode(&bytes).is_ok() && bytes.len() == encode(0).len() + 256 * 32);
    // Append one hash, and adjust the offset of the empty list after the hashes.
    bytes.extend([0; 32]);
    let end = bytes.len() as u32 - 1;
    bytes[53..57].copy_from_slice(&end.to_le_bytes());
    assert_eq!(Request::decode(&bytes), Err(Reason::Invalid.into()));
    bytes.truncate(bytes.len() - 64);
    bytes[53..57].copy_from_slice(&(end - 64).to_le_bytes());
    assert_eq!(bytes, encode(255));
}
