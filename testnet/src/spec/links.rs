//! Derives the paths and the access links of a network from its settings.

use std::time::Duration;

use rand::{RngExt, rngs::StdRng};
use strew_sim::{AccessLink, Conditions, Region};

use super::{Geography, ORIGINATOR, READER, RandomStream, Spec, Tables};

const DEFAULT_QUEUE_MS: u32 = 200;

/// The largest UDP payload on the path of a `--low-mtu` node.
const LOW_MTU_PAYLOAD_SIZE: usize = 1200;

impl Spec {
    pub(crate) fn get_conditions(&self) -> Conditions {
        Conditions {
            latency: Duration::from_millis(self.latency_ms.into()),
            jitter: Duration::from_millis(self.jitter_ms.into()),
            loss: self.loss,
            duplication: 0.0,
        }
    }

    /// Generates the access links of the initial nodes. The NAT, low-MTU and packet-filter shares
    /// are exact.
    pub(crate) fn generate_access_links(&self) -> Vec<AccessLink> {
        let mut region_rng = self.create_rng(RandomStream::Region);
        let mut links = Vec::from_iter(
            (0..self.nodes).map(|_| self.generate_unrestricted_link(&mut region_rng)),
        );
        links[ORIGINATOR].uplink_bps = self.get_origin_uplink_mbps().map(|mbps| mbps * 1e6);
        links[ORIGINATOR].downlink_bps = self.get_origin_downlink_mbps().map(|mbps| mbps * 1e6);
        // The last node is the bootnode of a joined network, which has to be reachable.
        let end = self.nodes - usize::from(self.tables == Tables::Joined);
        let select = |share, stream| self.select_share((READER + 1..end).collect(), share, stream);
        select(self.nat, RandomStream::Nat).into_iter().for_each(|i| links[i].has_nat = true);
        for index in select(self.low_mtu, RandomStream::LowMtu) {
            links[index].max_payload_size = Some(LOW_MTU_PAYLOAD_SIZE);
        }
        for index in select(self.rate_limited, RandomStream::RateLimit) {
            links[index].has_packet_filter = true;
        }
        links
    }

    /// The access link of a node that joins later.
    pub(crate) fn generate_access_link(&self, rng: &mut StdRng) -> AccessLink {
        AccessLink {
            has_nat: rng.random_bool(self.nat),
            max_payload_size: rng.random_bool(self.low_mtu).then_some(LOW_MTU_PAYLOAD_SIZE),
            has_packet_filter: rng.random_bool(self.rate_limited),
            ..self.generate_unrestricted_link(rng)
        }
    }

    /// An access link without NAT, MTU limit or packet filter.
    pub(crate) fn generate_unrestricted_link(&self, rng: &mut StdRng) -> AccessLink {
        AccessLink {
            region: (self.geography == Geography::World).then(|| Region::select_random(rng)),
            uplink_bps: self.uplink_mbps.map(|mbps| mbps * 1e6),
            downlink_bps: self.downlink_mbps.map(|mbps| mbps * 1e6),
            max_queue_delay: self.get_queue_delay(),
            ..AccessLink::default()
        }
    }

    /// Whether any setting concerns the link model.
    pub(crate) fn is_relayed(&self) -> bool {
        self.relay
            || self.geography == Geography::World
            || self.latency_ms.max(self.jitter_ms) > 0
            || self.loss > 0.0
            || self.has_link_rate()
            || self.has_restricted_nodes()
    }

    /// Whether some nodes are behind NAT, a low MTU or a packet filter.
    pub(crate) fn has_restricted_nodes(&self) -> bool {
        self.nat + self.low_mtu + self.rate_limited > 0.0
    }

    pub(crate) fn get_origin_uplink_mbps(&self) -> Option<f64> {
        self.origin_uplink_mbps.or(self.uplink_mbps)
    }

    fn get_origin_downlink_mbps(&self) -> Option<f64> {
        self.origin_downlink_mbps.or(self.downlink_mbps)
    }

    pub(super) fn has_link_rate(&self) -> bool {
        self.get_origin_uplink_mbps().or(self.get_origin_downlink_mbps()).is_some()
    }

    pub(crate) fn get_queue_delay(&self) -> Duration {
        Duration::from_millis(self.queue_ms.unwrap_or(DEFAULT_QUEUE_MS).into())
    }

    pub(crate) fn get_mean_latency(&self) -> Duration {
        match self.geography {
            Geography::Uniform => self.get_conditions().latency,
            Geography::World => Region::MEAN_DELAY,
        }
    }
}
