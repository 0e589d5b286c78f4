//! Limits on the traffic that a node serves, and on the peers that it admits.

use strew_wire::rate::Rate;

const MIB: usize = 1 << 20;

/// Rate limits on the request and response bytes that a node serves. Above them it refuses requests
/// as busy. The bursts are large enough for a block or a file of 100 MB, even in a network of two
/// nodes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Budgets {
    /// For one sender. Default: 16 MiB/s, 256 MiB burst.
    pub sender: Rate,
    /// For one public address, or IPv6 /64. Default: 24 MiB/s, 320 MiB burst.
    pub address: Rate,
    /// For all senders. Default: 32 MiB/s, 768 MiB burst, of which half is reserved for low-rate
    /// senders.
    pub total: Rate,
}

impl Default for Budgets {
    fn default() -> Self {
        let rate = |per_second: usize, burst| Rate {
            per_second: (per_second * MIB) as f64,
            burst: burst * MIB,
        };
        Self { sender: rate(16, 256), address: rate(24, 320), total: rate(32, 768) }
    }
}

/// How many participants may share a public address, and a subnet. An IPv6 address counts by its
/// /64. A subnet is a /24, or a /48 of IPv6. Loopback and private addresses have no limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Crowding {
    /// Default: 4.
    pub per_address: usize,
    /// Default: 16.
    pub per_subnet: usize,
}

impl Default for Crowding {
    fn default() -> Self {
        Self { per_address: 4, per_subnet: 16 }
    }
}
