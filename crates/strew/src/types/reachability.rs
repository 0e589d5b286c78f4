//! Whether other nodes can reach this node.

use std::{fmt, net::SocketAddr};

use strew_wire::Family;

/// When a node has its peers test its address.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum AddressCheck {
    /// Unless the ENR has a loopback address.
    #[default]
    Auto,
    /// Also on loopback, for an emulated network.
    Always,
    /// The node is a holder without a test, as it must be if discv5 has a custom protocol id.
    Never,
}

/// Whether nodes that this node has not contacted can reach it. It displays as a sentence that says
/// what to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Reachability {
    /// The first test has not ended.
    Checking,
    /// Peers have reached the node at this address. It stores samples.
    Reachable(SocketAddr),
    /// No peer has been able to test this address of the ENR. The node stores samples.
    Assumed(SocketAddr),
    /// Peers have failed to reach the node at this address. It is a client.
    Unreachable(SocketAddr),
    /// Only one peer has reported and reached this address, and it could be lying. The node is a
    /// client.
    Unconfirmed(SocketAddr),
    /// No peer has reported or tested an address. The node is a client.
    Unknown,
    /// The network's holders use this family, and the node has no socket of it. It is a client, and
    /// can contact only the holders that have both families.
    MissingFamily(Family),
    /// [`Config::client_only`](crate::Config::client_only) is set.
    ClientOnly,
}

impl Reachability {
    /// Whether the node stores samples for other nodes.
    pub fn is_holder(self) -> bool {
        matches!(self, Self::Reachable(_) | Self::Assumed(_))
    }

    /// The address that the status refers to.
    pub fn get_address(self) -> Option<SocketAddr> {
        match self {
            Self::Reachable(address)
            | Self::Assumed(address)
            | Self::Unreachable(address)
            | Self::Unconfirmed(address) => Some(address),
            Self::Checking | Self::Unknown | Self::MissingFamily(_) | Self::ClientOnly => None,
        }
    }

    /// The name of the variant in camel case, for RPC results and metric labels.
    pub fn get_name(self) -> &'static str {
        match self {
            Self::Checking => "checking",
            Self::Reachable(_) => "reachable",
            Self::Assumed(_) => "assumed",
            Self::Unreachable(_) => "unreachable",
            Self::Unconfirmed(_) => "unconfirmed",
            Self::Unknown => "unknown",
            Self::MissingFamily(_) => "missingFamily",
            Self::ClientOnly => "clientOnly",
        }
    }
}

impl fmt::Display for Reachability {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Checking => write!(f, "peers are testing this node's address"),
            Self::Reachable(address) => write!(f, "reachable at {address}"),
            Self::Assumed(address) => {
                write!(f, "assumed to be reachable at {address}; no peer has tested it")
            }
            Self::Unreachable(address) => write!(
                f,
                "not reachable at {address}, so this node stores nothing for others; forward that \
                 UDP port to it and open it in the firewall, or advertise another address"
            ),
            Self::Unconfirmed(address) => write!(
                f,
                "only one peer confirms the address {address}, so this node stores nothing for \
                 others; advertise that address, or wait for a second peer"
            ),
            Self::Unknown => write!(
                f,
                "no peer has reported or tested an address, so this node stores nothing for others; \
                 join through a bootnode, or advertise an address"
            ),
            Self::MissingFamily(family) => write!(
                f,
                "the network stores on {family} and this node has no {family} socket, so it stores \
                 nothing and reaches only some holders; listen on {family}"
            ),
            Self::ClientOnly => {
                write!(f, "this node is client-only, so it stores nothing for others")
            }
        }
    }
}
