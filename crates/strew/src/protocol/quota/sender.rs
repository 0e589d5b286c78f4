//! The identities that a request is charged to.

use std::net::{IpAddr, SocketAddr};

use strew_wire::{AddressScope, NodeId};

/// The maximum number of entries in the address cache and in the stored-bytes cache.
pub(super) const MAX_QUOTA_KEYS: usize = 16_384;

/// The sender of a request.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Sender {
    /// The id that the request claims.
    pub(crate) id: NodeId,
    /// The source address of the sender's session, if the host has reported it.
    pub(crate) ip: Option<IpAddr>,
    /// The source address and port of its last session in the network's family.
    pub(crate) source: Option<SocketAddr>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum QuotaKey {
    Sender(NodeId),
    /// `None` represents all senders whose address is not known.
    Address(Option<IpAddr>),
}

impl Sender {
    /// Senders on a local network are not counted by address, since many may share a machine.
    pub(super) fn iter_quota_keys(self) -> impl Iterator<Item = QuotaKey> {
        let is_counted = self.ip.is_none_or(|ip| AddressScope::of(ip) == AddressScope::Public);
        let address = is_counted.then(|| QuotaKey::Address(self.ip.map(AddressScope::host)));
        [QuotaKey::Sender(self.id)].into_iter().chain(address)
    }
}
