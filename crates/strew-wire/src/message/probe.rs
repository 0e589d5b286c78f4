//! PROBE, with which a node learns its address and has it tested.

use std::net::{IpAddr, SocketAddr};

use ssz_derive::{Decode, Encode};

use crate::id::NodeId;

/// PROBE: requests the sender's source address, and optionally the test of an address.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Probe {
    /// The node that should respond at `address`.
    pub node: NodeId,
    /// The address to test.
    pub address: Option<Address>,
    /// A participant that the responder should pass the test to.
    pub dialer: Option<NodeId>,
}

impl Probe {
    /// The oldest protocol version that serves this request.
    pub const VERSION: u8 = 3;
}

/// The response to PROBE.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Probed {
    /// The address from which the responder has received the request, if it knows that.
    pub source: Option<Address>,
    /// Whether the node has responded at the address, unless that was not tested.
    pub is_reached: Option<bool>,
}

/// A UDP address. An IPv4 address is mapped into IPv6.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Encode, Decode)]
pub struct Address {
    ip: [u8; 16],
    port: u16,
}

impl From<SocketAddr> for Address {
    fn from(address: SocketAddr) -> Self {
        let ip = match address.ip() {
            IpAddr::V4(ip) => ip.to_ipv6_mapped(),
            IpAddr::V6(ip) => ip,
        };
        Self { ip: ip.octets(), port: address.port() }
    }
}

impl From<Address> for SocketAddr {
    fn from(Address { ip, port }: Address) -> Self {
        Self::new(IpAddr::from(ip).to_canonical(), port)
    }
}
