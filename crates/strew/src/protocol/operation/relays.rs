//! Selects the peers that relay a key to its subscribers.
//!
//! The subscribers of a key must agree on a few relays, since each takes one copy from a holder. If those
//! were the closest nodes, a node in a sparse range with many keys would serve several times the mean load.
//! So they are drawn from a wider range, by a hash of the key and the id.

use std::time::Duration;

use rand::RngExt;
use strew_wire::{Key, message::Subscribe};

use super::interface::Context;
use crate::protocol::view::{Contact, PeerStatus, View};

/// The mean number of nodes in the range around a key that its relays are drawn from.
pub(super) const RANGE_SIZE: u16 = 24;

/// The number of relays of a key.
const RELAY_COUNT: usize = 7;

/// Added at random to the round trip of each relay, so that the subscribers of a region spread over its relays.
const RTT_JITTER: Duration = Duration::from_millis(100);

/// A relay with fewer keys to deliver is never regarded as overloaded.
const MIN_LOAD_LIMIT: usize = 48;

/// A prefix has up to [`RANGE_SIZE`] nodes. With shorter ranges and one connection in each, all subscribers
/// would connect to a node that is alone in its range, and prefer it as a relay.
const CONNECTIONS_PER_PREFIX: usize = 4;

/// The connections that a subscriber keeps open to relays.
#[derive(Clone, Copy)]
pub(super) struct RelayCoverage {
    pub(super) prefix_bits: u32,
    /// The limit on the connections in one prefix.
    pub(super) max_connection_count: usize,
}

impl RelayCoverage {
    pub(super) fn new(context: &Context, network_size: usize) -> Self {
        // The other half of the session cache is for the peers that do the same.
        let max_count = (context.settings.connections / 2).max(1);
        let range = compute_range(network_size, RANGE_SIZE.into());
        let prefix_bits = (range.leading_zeros() + 1).min(max_count.ilog2());
        let max_connection_count = (2 * CONNECTIONS_PER_PREFIX).min(max_count >> prefix_bits);
        Self { prefix_bits, max_connection_count }
    }

    /// The mean number of connections in each prefix.
    pub(super) fn count_connections(self) -> usize {
        CONNECTIONS_PER_PREFIX.min(self.max_connection_count)
    }

    /// Whether the network is too large for a choice among connected relays. A subscriber then does not
    /// learn of all nodes, and uses any connected one in the prefix of a key.
    pub(super) fn is_sparse(self) -> bool {
        self.max_connection_count < CONNECTIONS_PER_PREFIX
    }
}

/// Lists the known relays of `key` in the order in which to ask them. Connected ones come first, the
/// nearest of them before the others.
pub(super) fn list_relays(context: &mut Context, key: &Key, network_size: usize) -> Vec<Contact> {
    let (view, coverage) = (&*context.view, RelayCoverage::new(context, network_size));
    let prefix_range = u64::MAX >> coverage.prefix_bits;
    let max_distance = compute_range(network_size, 2 * usize::from(RANGE_SIZE)).max(prefix_range);
    let closest = view.iter_closest(key).take(RANGE_SIZE.into());
    let in_range = closest.take_while(|contact| get_distance(key, contact) <= max_distance);
    let mut relays = Vec::from_iter(in_range.filter(|contact| is_usable_relay(view, contact)));
    relays.sort_by_key(|contact| {
        let distance = get_distance(key, contact);
        (coverage.is_sparse() && distance > prefix_range, hash_distance(distance))
    });
    let count = if coverage.is_sparse() { 0 } else { RELAY_COUNT.min(relays.len()) };
    relays[..count].sort_by_cached_key(|contact| {
        let rtt = context.link.get_base_rtt(&contact.id).unwrap_or_default();
        rtt + RTT_JITTER.mul_f32(context.rng.random())
    });
    relays.sort_by_key(|contact| !context.link.is_open(&contact.id));
    let now = context.now.monotonic;
    relays.into_iter().map(|contact| Contact::from_source(contact.peer.clone(), now)).collect()
}

/// The load from which the first relay is to decline a subscriber of `key_count` keys. If all nodes
/// subscribe alike, it is twice the mean.
pub(super) fn compute_max_load(key_count: usize) -> u16 {
    (2 * key_count).max(MIN_LOAD_LIMIT).try_into().unwrap_or(u16::MAX)
}

/// Returns a random point near `key`, at which a node that knows no relay looks for one.
pub(super) fn select_lookup_target(rng: &mut impl RngExt, key: &Key, network_size: usize) -> Key {
    let distance = rng.random_range(0..=compute_range(network_size, RELAY_COUNT));
    let mut target = *key;
    target.0.iter_mut().zip(distance.to_be_bytes()).for_each(|(byte, mask)| *byte ^= mask);
    target
}

/// The distance, in its first 64 bits, within which there are `node_count` nodes on average.
fn compute_range(network_size: usize, node_count: usize) -> u64 {
    (u64::MAX / network_size.max(1) as u64).saturating_mul(node_count as u64)
}

fn get_distance(key: &Key, contact: &Contact) -> u64 {
    u64::from_be_bytes(*key.distance(&contact.id).first_chunk().expect("32 bytes"))
}

/// Fibonacci hashing.
fn hash_distance(distance: u64) -> u64 {
    distance.wrapping_mul(0x9e37_79b9_7f4a_7c15)
}

pub(super) fn is_usable_relay(view: &View, contact: &Contact) -> bool {
    contact.peer.can_forward(Subscribe::VERSION)
        && contact.status != PeerStatus::Dead
        && contact.id != *view.get_local_id()
}
