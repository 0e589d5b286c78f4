//! A node's connection to the internet.

use std::time::{Duration, Instant};

use crate::geography::Region;

/// The IPv4 and UDP headers, which count towards a link's rate.
const HEADER_SIZE: usize = 28;

/// A node's connection to the internet. The default has no limit of any kind.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct AccessLink {
    /// If both ends of a path have a region, their delay replaces the network's latency.
    pub region: Option<Region>,
    /// The bits per second that the node can send.
    pub uplink_bps: Option<f64>,
    /// The bits per second that it can receive.
    pub downlink_bps: Option<f64>,
    /// Either direction drops a datagram that would wait longer than this.
    pub max_queue_delay: Duration,
    /// Whether it receives only from addresses that it has sent to in the last 30 s.
    pub has_nat: bool,
    /// Whether that NAT admits every port of such an address.
    pub nat_ignores_port: bool,
    /// Larger UDP payloads are dropped, in both directions.
    pub max_payload_size: Option<usize>,
    /// Whether it has discv5's packet filter on, with Lighthouse's limits.
    pub has_packet_filter: bool,
}

impl AccessLink {
    /// The name of its region, or `uniform`.
    pub fn get_region_name(&self) -> &'static str {
        self.region.map_or("uniform", Region::get_name)
    }
}

/// One direction of an access link.
#[derive(Debug, Default)]
pub(crate) struct DropTailQueue {
    busy_until: Option<Instant>,
}

impl DropTailQueue {
    /// Returns when the last bit of the datagram has left, or `None` if the queue is full.
    pub(crate) fn enqueue_datagram(
        &mut self,
        payload_size: usize,
        rate_bps: Option<f64>,
        max_delay: Duration,
        now: Instant,
    ) -> Option<Instant> {
        let Some(rate_bps) = rate_bps else { return Some(now) };
        let start = self.busy_until.map_or(now, |busy_until| busy_until.max(now));
        if start > now + max_delay {
            return None;
        }
        let bit_count = 8 * (payload_size + HEADER_SIZE);
        self.busy_until = Some(start + Duration::from_secs_f64(bit_count as f64 / rate_bps));
        self.busy_until
    }
}
