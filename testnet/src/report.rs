//! The metrics of one run. Scripts depend on the field names.

use serde::{Deserialize, Serialize};
use strew::NodeId;
use strew_sim::{AccessLink, NodeTraffic};

use crate::{meter::Cost, spec::Spec, statistics::compute_percentiles};

/// The metrics of one run.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Report {
    /// The commit that the program was built from, if known.
    pub commit: String,
    /// The settings of the network, with the seed.
    pub network: Spec,
    /// The settings of the workload.
    pub workload: serde_json::Value,
    /// The key of the file, if one was put.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<String>,
    /// The warm-up, which is not part of the put.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub warm: Option<WarmUpMetrics>,
    /// The first slot, or the only one.
    #[serde(flatten)]
    pub first: Slot,
    /// The slots after the first.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub later_slots: Vec<Slot>,
    /// The traffic that kept the samples alive under `--churn-hours`.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub repair: Option<RepairMetrics>,
    /// The error messages. Empty if every sample was stored and read back.
    pub errors: Vec<String>,
    /// The contents of the CSV files.
    #[serde(skip)]
    pub rows: Rows,
}

/// The metrics of one batch.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Slot {
    /// The put, without the traffic of samplers.
    pub put: PutMetrics,
    /// The get that reads the samples back.
    pub get: GetMetrics,
    /// The nodes that sampled during the put.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub samplers: Option<SamplerMetrics>,
}

/// All exchanges during churn, except those that find peers.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct RepairMetrics {
    /// Their UDP payload in both directions.
    pub bytes: u64,
    /// That, for each byte that the put stored and each hour.
    pub bytes_per_stored_byte_hour: f64,
}

/// The metrics of a warm-up.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct WarmUpMetrics {
    /// Its time and traffic.
    #[serde(flatten)]
    pub cost: Cost,
    /// The number of peers that the originator knew after the warm-up.
    pub known: usize,
    /// The number of peers that it had an open connection to.
    pub open: usize,
    /// The bytes that each node sends per hour to refresh its view and to serve other nodes'
    /// refreshes.
    pub maintenance_bytes_per_node_hour: Option<u64>,
}

/// The metrics of a put.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct PutMetrics {
    /// Its time, until the originator has confirmation of all copies, and its traffic.
    #[serde(flatten)]
    pub cost: Cost,
    /// The time of bare requests to the closest nodes, if all were acknowledged.
    pub floor_ms: Option<f64>,
    /// The number of samples that were put.
    pub samples: u64,
    /// The bytes of their values.
    pub payload_bytes: u64,
    /// The bytes that the originator sent.
    pub origin_sent_bytes: u64,
    /// The number of replicas that the originator reported.
    pub acked_copies: u64,
    /// The number of replicas found in the stores.
    pub stored_copies: u64,
    /// The bytes of their values.
    pub stored_bytes: u64,
    /// The share of the replicas that are on the closest reachable participants, by the global node
    /// list.
    pub on_closest: f64,
    /// The peak memory above that of the idle network, including the input and all stores. Not
    /// measured in a simulation, whose report depends only on the seed.
    pub memory_bytes: Option<u64>,
    /// Pairs of milliseconds since the start of the put and replicas stored by then.
    pub timeline: Vec<(f64, u64)>,
    /// The traffic per node, if datagrams were relayed or simulated.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub load: Option<Load>,
}

/// The metrics of a get.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct GetMetrics {
    /// Its time and traffic.
    #[serde(flatten)]
    pub cost: Cost,
    /// The number of samples that the reader requested.
    pub asked: u64,
    /// The number of samples that were returned with the expected value.
    pub found: u64,
    /// The bytes that the reader received, if datagrams were relayed or simulated.
    #[serde(default)]
    pub reader_received_bytes: u64,
}

/// The bytes that nodes have sent and received during a put.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Load {
    /// The bytes of the originator.
    pub originator: u64,
    /// The median of the other live participants.
    pub median: u64,
    /// The maximum of the other live participants.
    pub busiest: u64,
    /// Their percentiles 0 to 100.
    pub percentiles: Vec<f64>,
}

impl Load {
    pub(crate) fn new(originator: u64, others: Vec<u64>) -> Option<Self> {
        let percentiles =
            compute_percentiles(others.iter().map(|b| *b as f64).collect(), others.len());
        let (median, busiest) = (*percentiles.get(50)? as u64, *percentiles.last()? as u64);
        Some(Self { originator, median, busiest, percentiles })
    }
}

/// The metrics of the samplers. Times are measured from the start of the put. An incomplete sampler
/// ranks as the slowest, and a percentile that falls on one is `None`.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct SamplerMetrics {
    /// The number of samplers.
    pub count: usize,
    /// The number of samplers that retrieved all their samples.
    pub complete: usize,
    /// The median completion time.
    pub median_ms: Option<f64>,
    /// The 95th percentile of the completion time.
    pub p95_ms: Option<f64>,
    /// The 99th percentile of the completion time.
    pub p99_ms: Option<f64>,
    /// The maximum completion time.
    pub slowest_ms: Option<f64>,
    /// Percentiles from 0 on, up to the last that falls on a complete sampler.
    pub percentiles_ms: Vec<f64>,
    /// The samplers' requests, responses and handshakes, until the last sampler has finished.
    #[serde(flatten)]
    pub cost: Cost,
}

impl SamplerMetrics {
    pub(crate) fn new(rows: &[SamplerRow], cost: Cost) -> Self {
        let times = Vec::from_iter(rows.iter().filter_map(|row| row.complete_ms));
        let (count, complete) = (rows.len(), times.len());
        let percentiles_ms = compute_percentiles(times, count);
        let [median_ms, p95_ms, p99_ms, slowest_ms] =
            [50, 95, 99, 100].map(|percent| percentiles_ms.get(percent).copied());
        Self { count, complete, median_ms, p95_ms, p99_ms, slowest_ms, percentiles_ms, cost }
    }
}

/// The rows of a run's CSV files.
#[derive(Clone, Debug, Default)]
pub struct Rows {
    /// One for each node that was started, if datagrams were relayed or simulated.
    pub nodes: Vec<NodeRow>,
    /// One for each distinct sample, if that file was requested.
    pub samples: Vec<SampleRow>,
    /// One for each sampler and slot.
    pub samplers: Vec<SamplerRow>,
}

/// One node. Bytes are UDP payload.
#[derive(Clone, Debug, Serialize)]
pub struct NodeRow {
    /// Its index. The originator has 0.
    pub node: usize,
    /// Its id.
    pub node_id: String,
    /// Its region, or `uniform`.
    pub region: &'static str,
    /// `originator`, `participant`, `plain`, `liar` or `sybil`.
    pub role: &'static str,
    /// Whether it is behind NAT.
    pub nat: bool,
    /// Whether its path has a low MTU.
    pub low_mtu: bool,
    /// Whether it has a packet filter.
    pub rate_limited: bool,
    /// Whether it was running at the end.
    pub running: bool,
    /// The bytes sent since it started.
    pub sent_bytes: u64,
    /// The bytes received since it started.
    pub received_bytes: u64,
    /// The bytes dropped by the full queues of its uplink and downlink.
    pub dropped_bytes: u64,
    /// The bytes sent during puts, without the traffic of samplers.
    pub put_sent_bytes: u64,
    /// The bytes received during puts, without the traffic of samplers.
    pub put_received_bytes: u64,
    /// The samples in its store at the end.
    pub stored_samples: u64,
    /// The bytes of their values.
    pub stored_bytes: u64,
}

impl NodeRow {
    /// A row with an empty store, and no traffic attributed to a put.
    pub(crate) fn new(
        node: usize,
        id: NodeId,
        role: &'static str,
        running: bool,
        link: &AccessLink,
        traffic: NodeTraffic,
    ) -> Self {
        Self {
            node,
            node_id: id.to_string(),
            region: link.get_region_name(),
            role,
            nat: link.has_nat,
            low_mtu: link.max_payload_size.is_some(),
            rate_limited: link.has_packet_filter,
            running,
            sent_bytes: traffic.sent_bytes,
            received_bytes: traffic.received_bytes,
            dropped_bytes: traffic.dropped_bytes,
            put_sent_bytes: 0,
            put_received_bytes: 0,
            stored_samples: 0,
            stored_bytes: 0,
        }
    }
}

/// One sample. Times are measured from the start of its put until a store has accepted the replica.
#[derive(Clone, Debug, Serialize)]
pub struct SampleRow {
    /// Its slot, from 0.
    pub slot: u16,
    /// Its key.
    pub key: String,
    /// The number of nodes that stored it.
    pub copies: usize,
    /// The time until the first replica was stored.
    pub first_copy_ms: Option<f64>,
    /// The time until `--replicas` replicas were stored.
    pub all_copies_ms: Option<f64>,
    /// The nodes on its route: those that redirected or forwarded it, and the first holder.
    pub hops: Option<u8>,
}

/// One sampler in one slot.
#[derive(Clone, Debug, Serialize)]
pub struct SamplerRow {
    /// Its slot, from 0.
    pub slot: u16,
    /// The index of its node.
    pub node: usize,
    /// Its region, or `uniform`.
    pub region: &'static str,
    /// The number of samples that it requested.
    pub asked: usize,
    /// The number of samples that it retrieved.
    pub found: usize,
    /// The time until it had all samples. `None` if it is incomplete.
    pub complete_ms: Option<f64>,
}
