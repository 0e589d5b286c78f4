//! The address family on which all holders of a network are reachable.
//!
//! With holders of both families in one keyspace, a node with one family could not ask the closest
//! nodes of most keys. So a network has one family, which a node takes from its first peers.

use strew_wire::{Entry, Family, Peer};

/// The family of a participant's network. `None` if it has both and does not state one.
pub(crate) fn get_network_family(peer: &Peer) -> Option<Family> {
    match (peer.entry()?, peer.udp4(), peer.udp6()) {
        (entry, ..) if entry.version >= Entry::FAMILY_VERSION => Some(entry.family),
        (_, Some(address), None) | (_, None, Some(address)) => Some(Family::of(address)),
        _ => None,
    }
}

/// Returns the family of most `peers`. If they do not decide, it is IPv4 if the node has that.
pub(crate) fn select_family<'a>(peers: impl Iterator<Item = &'a Peer>, has_ipv4: bool) -> Family {
    let get_vote = |family| if family == Family::Ipv4 { 1 } else { -1 };
    match peers.filter_map(get_network_family).map(get_vote).sum::<i64>() {
        1.. => Family::Ipv4,
        0 if has_ipv4 => Family::Ipv4,
        _ => Family::Ipv6,
    }
}
