//! The result of a slot.

use serde::{Deserialize, Serialize};
use strew_sim::NodeTraffic;

use crate::{
    report::{NodeRow, SamplerRow},
    spec::ORIGINATOR,
    statistics::compute_percentiles,
};

/// The result of a slot.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SlotReport {
    /// When the nodes have completed, from the time at which the builder has its cells.
    pub sampling: SlotSampling,
    /// Their percentiles from 0 on, up to the last that falls on a complete node.
    pub percentiles_ms: Vec<f64>,
    /// The UDP payload of the measured slot, or as much of the TCP segments of gossipsub.
    pub bytes: SlotBytes,
    /// When the builder has confirmation of all replicas, or `None` if its put has failed or it gossips.
    pub publish_ms: Option<f64>,
    /// The bytes that the mean node has sent in all earlier slots.
    pub earlier_slots_node_sent_mean: u64,
    /// The bytes that the mean node has sent in the builder's warm-up and one refresh of every node.
    pub maintenance_node_sent_mean: u64,
    /// The state of the gossipsub network.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub gossip: Option<GossipMetrics>,
    /// A row for each sampler.
    #[serde(skip)]
    pub samplers: Vec<SamplerRow>,
    /// A row for each node, whose `put_` columns cover the measured slot.
    #[serde(skip)]
    pub nodes: Vec<NodeRow>,
}

/// The completion times. One that falls on an incomplete node is `None`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SlotSampling {
    /// The live nodes other than the builder.
    pub nodes: usize,
    /// Those that have verified all of their cells.
    pub completed: usize,
    /// The median.
    pub p50_ms: Option<f64>,
    /// The 99th percentile.
    pub p99_ms: Option<f64>,
    /// The maximum.
    pub max_ms: Option<f64>,
}

/// The traffic of the builder and of the samplers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct SlotBytes {
    /// What the builder has sent.
    pub builder_sent: u64,
    /// What the mean sampler has received.
    pub node_received_mean: u64,
    /// What the mean sampler has sent.
    pub node_sent_mean: u64,
    /// What the busiest sampler has sent.
    pub node_sent_max: u64,
}

/// What shows whether gossipsub has run as it would on real hosts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct GossipMetrics {
    /// The mean number of a sampler's mesh peers in one subnet, before the slot.
    pub mean_mesh_size: f64,
    /// The messages that nodes have reported as dropped from their send queues.
    pub dropped_messages: usize,
    /// The real seconds per second of the network.
    pub time_scale: f64,
    /// The most by which the library's timers have run ahead of the network, for lack of CPU.
    pub max_clock_lag_ms: f64,
}

impl SlotReport {
    /// `traffic` is that of each of `nodes` in the measured slot.
    pub(super) fn new(
        samplers: Vec<SamplerRow>,
        mut nodes: Vec<NodeRow>,
        traffic: &[NodeTraffic],
    ) -> Self {
        for (row, traffic) in nodes.iter_mut().zip(traffic) {
            (row.put_sent_bytes, row.put_received_bytes) =
                (traffic.sent_bytes, traffic.received_bytes);
        }
        let times = Vec::from_iter(samplers.iter().filter_map(|row| row.complete_ms));
        let (completed, percentiles_ms) = (times.len(), compute_percentiles(times, samplers.len()));
        let [p50_ms, p99_ms, max_ms] =
            [50, 99, 100].map(|percent| percentiles_ms.get(percent).copied());
        Self {
            sampling: SlotSampling { nodes: samplers.len(), completed, p50_ms, p99_ms, max_ms },
            percentiles_ms,
            bytes: SlotBytes::new(traffic, samplers.iter().map(|row| row.node)),
            publish_ms: None,
            earlier_slots_node_sent_mean: 0,
            maintenance_node_sent_mean: 0,
            gossip: None,
            samplers,
            nodes,
        }
    }
}

impl SlotBytes {
    /// `samplers` are indices of `traffic`.
    pub(super) fn new(traffic: &[NodeTraffic], samplers: impl Iterator<Item = usize>) -> Self {
        let nodes = Vec::from_iter(samplers.map(|index| traffic[index]));
        let compute_mean = |read: fn(&NodeTraffic) -> u64| {
            nodes.iter().map(read).sum::<u64>() / nodes.len() as u64
        };
        Self {
            builder_sent: traffic[ORIGINATOR].sent_bytes,
            node_received_mean: compute_mean(|node| node.received_bytes),
            node_sent_mean: compute_mean(|node| node.sent_bytes),
            node_sent_max: nodes.iter().map(|node| node.sent_bytes).max().unwrap_or(0),
        }
    }
}
