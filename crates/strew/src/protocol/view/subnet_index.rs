//! The peers of each public subnet.

use std::net::IpAddr;

use foldhash::HashMap;
use smallvec::SmallVec;
use strew_wire::{AddressScope, NodeId, Peer};

use crate::types::limits::Crowding;

pub(super) struct SubnetIndex {
    pub(super) limits: Crowding,
    /// Whether the local node or any verified peer has a public address.
    pub(super) is_public: bool,
    by_subnet: HashMap<IpAddr, SmallVec<NodeId, 1>>,
}

impl SubnetIndex {
    pub(super) fn new(limits: Crowding) -> Self {
        Self { limits, is_public: false, by_subnet: HashMap::default() }
    }

    /// The peers in the subnet of `ip`. Some may have since been removed or changed address.
    pub(super) fn get_peers(&self, ip: IpAddr) -> &[NodeId] {
        self.by_subnet.get(&AddressScope::subnet(ip)).map_or(&[], |ids| ids)
    }

    pub(super) fn insert_peer(&mut self, peer: &Peer) {
        for ip in peer.public_ips() {
            let ids = self.by_subnet.entry(AddressScope::subnet(ip)).or_default();
            if !ids.contains(peer.id()) {
                ids.push(*peer.id());
            }
        }
    }

    pub(super) fn replace_peers<'a>(&mut self, peers: impl Iterator<Item = &'a Peer>) {
        self.by_subnet.clear();
        peers.for_each(|peer| self.insert_peer(peer));
    }
}
