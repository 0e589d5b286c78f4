//! Classification of IP addresses by family, scope, host and subnet.

use std::{
    fmt,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
};

/// An address family.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub enum Family {
    /// IPv4.
    #[default]
    Ipv4,
    /// IPv6.
    Ipv6,
}

impl Family {
    /// Returns the family of `address`.
    pub fn of(address: SocketAddr) -> Self {
        if address.is_ipv6() { Self::Ipv6 } else { Self::Ipv4 }
    }

    /// Returns IPv6 for IPv4, and IPv4 for IPv6.
    pub fn get_other(self) -> Self {
        if self == Self::Ipv4 { Self::Ipv6 } else { Self::Ipv4 }
    }
}

impl fmt::Display for Family {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Ipv4 { "IPv4" } else { "IPv6" })
    }
}

/// The scope within which an address is routable.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum AddressScope {
    /// Not a unicast address: unspecified, multicast, broadcast or reserved.
    Unroutable,
    /// Routable within one machine.
    Loopback,
    /// Routable within one private network or link.
    Local,
    /// Globally routable.
    Public,
}

impl AddressScope {
    /// The prefix that identifies one host: the /32 of an IPv4 address or the /64 of an IPv6
    /// address.
    pub fn host(ip: IpAddr) -> IpAddr {
        mask_prefix(ip, 32, 64)
    }

    /// The prefix that typically identifies one site: the /24 for IPv4 or the /48 for IPv6.
    pub fn subnet(ip: IpAddr) -> IpAddr {
        mask_prefix(ip, 24, 48)
    }

    /// Returns the scope of `address`, which is unroutable with port 0.
    pub fn of_socket(address: SocketAddr) -> Self {
        if address.port() == 0 { Self::Unroutable } else { Self::of(address.ip()) }
    }

    /// Returns the scope of `ip`.
    pub fn of(ip: IpAddr) -> Self {
        match ip.to_canonical() {
            ip if ip.is_loopback() => Self::Loopback,
            ip if ip.is_unspecified() || ip.is_multicast() => Self::Unroutable,
            IpAddr::V4(ip) => match ip.octets() {
                [0 | 240.., ..] => Self::Unroutable,
                // Carrier-grade NAT, and the range for benchmarks.
                [100, 64..128, ..] | [198, 18 | 19, ..] => Self::Local,
                _ if ip.is_private() || ip.is_link_local() => Self::Local,
                _ => Self::Public,
            },
            IpAddr::V6(ip) => match ip.segments() {
                [0x2000..0x4000, ..] => Self::Public,
                _ => Self::Local,
            },
        }
    }
}

fn mask_prefix(ip: IpAddr, v4_prefix_len: u32, v6_prefix_len: u32) -> IpAddr {
    match ip.to_canonical() {
        IpAddr::V4(ip) => {
            Ipv4Addr::from_bits(ip.to_bits() & u32::MAX << (32 - v4_prefix_len)).into()
        }
        IpAddr::V6(ip) => {
            Ipv6Addr::from_bits(ip.to_bits() & u128::MAX << (128 - v6_prefix_len)).into()
        }
    }
}
