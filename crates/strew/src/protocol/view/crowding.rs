//! Detects ids that crowd a key, and selects peers that their owner cannot displace.
//!
//! Ids cost nothing, so one party can be all of the closest nodes to a key. Honest ids are uniform,
//! so a part of the keyspace with far more ids than the network's size predicts is *crowded*. Subnets
//! are scarce, so a crowded key also goes to one peer of each subnet in a range that has honest nodes.

use foldhash::HashSet;
use strew_wire::{AddressScope, Key};

use super::{
    cluster_depths::MIN_CROWD_SIZES,
    contact::{Contact, PeerStatus},
    table::View,
};

/// The selection continues this many subnets beyond the widest of those ranges.
const OUTER_PEER_COUNT: usize = 3;

/// The maximum number of selected peers, and of the peers that are examined for them.
const MAX_DIVERSE_PEERS: usize = 64;
const MAX_EXAMINED_PEERS: usize = 4096;

/// The test for crowded keys, in a view that may have a crowd.
#[derive(Clone, Copy)]
pub(crate) struct CrowdTest {
    /// The prefix length of a range that should have 1 or 2 nodes.
    prefix_bits: usize,
}

impl View {
    /// Returns `None` if no key is crowded.
    pub(crate) fn build_crowd_test(&self) -> Option<CrowdTest> {
        let node_count = self.estimate_size_by_density().max(self.contacts.len());
        let prefix_bits = node_count.next_power_of_two().ilog2().saturating_sub(1) as usize;
        let is_dense = |(level, depth): (usize, &usize)| *depth > 0 && depth + level >= prefix_bits;
        // With sparse tables the size of the network is underestimated.
        (self.cluster_depths.iter().enumerate().any(is_dense) && !self.has_sparse_tables())
            .then_some(CrowdTest { prefix_bits })
    }

    /// If `key` is crowded, selects the closest usable peer of each subnet around it.
    pub(crate) fn select_diverse_peers(&self, key: &Key, test: Option<CrowdTest>) -> Vec<&Contact> {
        let Some(CrowdTest { prefix_bits }) = test else { return Vec::new() };
        let iter_usable =
            || self.iter_closest(key).filter(|contact| contact.status != PeerStatus::Dead);
        let is_crowded = MIN_CROWD_SIZES.iter().enumerate().any(|(level, size)| {
            let is_within =
                |contact: &&Contact| key.shared_bits(&contact.id) + level >= prefix_bits;
            iter_usable().take_while(is_within).nth(size - 1).is_some()
        });
        if !is_crowded {
            return Vec::new();
        }
        let (mut subnets, mut outer_count) = (HashSet::default(), 0);
        let is_first_of_subnet = |contact: &&Contact| {
            let address = contact.peer.get_address(self.get_family());
            subnets.insert(address.map(|address| AddressScope::subnet(address.ip())))
        };
        let is_needed = |contact: &&Contact| {
            outer_count +=
                usize::from(key.shared_bits(&contact.id) + MIN_CROWD_SIZES.len() <= prefix_bits);
            outer_count <= OUTER_PEER_COUNT
        };
        let peers = iter_usable().take(MAX_EXAMINED_PEERS).filter(is_first_of_subnet);
        peers.take_while(is_needed).take(MAX_DIVERSE_PEERS).collect()
    }
}
