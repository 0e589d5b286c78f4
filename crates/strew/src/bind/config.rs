//! The settings of a node's own discv5 service.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, SocketAddr},
};

use strew_wire::{Family, Peer};

use super::error::BindError;

/// The addresses, identity and bootnodes for [`Node::bind`](crate::Node::bind).
///
/// ```
/// let bind = strew::BindConfig::new(["0.0.0.0:9010".parse()?, "[::]:9010".parse()?])
///     .with_advertised_addresses(["192.0.2.7:9010".parse()?])
///     .with_secret_key([7; 32]);
/// bind.check_settings()?;
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
#[derive(Clone)]
#[must_use]
pub struct BindConfig {
    pub(super) listen: Vec<SocketAddr>,
    pub(super) advertise: Vec<SocketAddr>,
    pub(super) bootnodes: Vec<Peer>,
    pub(super) secret_key: Option<[u8; 32]>,
    pub(super) sequence_number: Option<u64>,
    /// An address at which peers have reached the node, and the local port that it was mapped to.
    pub(super) last_address: Option<(SocketAddr, u16)>,
}

impl BindConfig {
    /// Listens on one IPv4 address, one IPv6 address, or one of each. Port 0 selects a free port.
    pub fn new(listen: impl IntoIterator<Item = SocketAddr>) -> Self {
        Self {
            listen: listen.into_iter().collect(),
            advertise: Vec::new(),
            bootnodes: Vec::new(),
            secret_key: None,
            sequence_number: None,
            last_address: None,
        }
    }

    /// Adds discv5 nodes to join through. They need not run strew, so a host can pass its own peers.
    pub fn with_bootnodes(mut self, bootnodes: impl IntoIterator<Item = Peer>) -> Self {
        self.bootnodes.extend(bootnodes);
        self
    }

    /// Fixes the addresses of the ENR. Port 0 stands for the bound port. By default the node learns
    /// its address from its peers.
    pub fn with_advertised_addresses(
        self,
        addresses: impl IntoIterator<Item = SocketAddr>,
    ) -> Self {
        Self { advertise: addresses.into_iter().collect(), ..self }
    }

    /// Sets the secp256k1 key, which a node with a persistent store needs to keep its id. It must
    /// differ from the key of the host's own discv5. Default: a new key.
    pub fn with_secret_key(self, secret_key: [u8; 32]) -> Self {
        Self { secret_key: Some(secret_key), ..self }
    }

    /// Sets the first sequence number of the ENR, which must exceed all that the key has signed.
    /// Default: the Unix time in milliseconds.
    pub fn with_sequence_number(self, sequence_number: u64) -> Self {
        Self { sequence_number: Some(sequence_number), ..self }
    }

    /// Starts with the `address` at which peers reached the node before a restart, if it binds
    /// `local_port` again and may be behind NAT.
    pub fn with_last_address(self, address: SocketAddr, local_port: u16) -> Self {
        Self { last_address: Some((address, local_port)), ..self }
    }

    /// Whether `peer` has an address of a family that the node listens on.
    pub fn can_reach(&self, peer: &Peer) -> bool {
        self.listen.iter().any(|listen| peer.get_address(Family::of(*listen)).is_some())
    }

    /// Validates the addresses and the bootnodes, without binding a socket.
    pub fn check_settings(&self) -> Result<(), BindError> {
        self.listen.first().ok_or(BindError::NoAddress)?;
        for (name, addresses) in [("advertise", &self.advertise), ("listen", &self.listen)] {
            let is_first = |address| find_address(addresses, Family::of(address)) == Some(address);
            if !addresses.iter().copied().all(is_first) {
                return Err(BindError::DuplicateFamily(name));
            }
        }
        for &address in &self.advertise {
            if !is_unicast(address.ip()) {
                return Err(BindError::NotUnicast(address));
            }
            find_address(&self.listen, Family::of(address)).ok_or(BindError::NoSocket(address))?;
        }
        match self.bootnodes.first() {
            Some(first) if !self.bootnodes.iter().any(|peer| self.can_reach(peer)) => {
                Err(BindError::UnreachableBootnode(*first.id()))
            }
            _ => Ok(()),
        }
    }

    /// discv5's `add_enr` ignores sequence numbers, so only the newest record of a peer may be passed.
    pub(super) fn list_newest_bootnodes(&self) -> impl Iterator<Item = &Peer> {
        let mut peers = Vec::from_iter(self.bootnodes.iter().filter(|peer| self.can_reach(peer)));
        peers.sort_by_key(|peer| (*peer.id(), u64::MAX - peer.seq()));
        peers.dedup_by_key(|peer| *peer.id());
        peers.into_iter()
    }
}

/// Omits the secret key.
impl fmt::Debug for BindConfig {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("BindConfig")
            .field("listen", &self.listen)
            .field("advertise", &self.advertise)
            .field("bootnodes", &self.bootnodes)
            .finish_non_exhaustive()
    }
}

pub(super) fn find_address(addresses: &[SocketAddr], family: Family) -> Option<SocketAddr> {
    addresses.iter().copied().find(|address| Family::of(*address) == family)
}

fn is_unicast(ip: IpAddr) -> bool {
    !ip.is_unspecified() && !ip.is_multicast() && ip != Ipv4Addr::BROADCAST
}
