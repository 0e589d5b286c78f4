//! The settings of `strew testnet slot`.

use std::time::Duration;

use clap::{Args, ValueEnum};

use crate::{
    error::Error,
    spec::{Spec, ValidatorCost},
};

const MAX_BLOBS: u16 = 1024;

/// Each gossipsub node takes about 6 MB of memory with 21 blobs.
const MAX_GOSSIP_NODES: usize = 3000;

pub(super) const SLOT_DURATION: Duration = Duration::from_secs(12);

/// The data of a slot, and how it is sampled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SlotWorkload {
    /// Blobs of 128 cells, of which a node samples 8 columns
    Peerdas,
    /// 262,144 cells of 560 B, of which a node samples 73
    Pandas,
}

/// How the data reaches the samplers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub enum SlotStrategy {
    /// strew's own put, and subscriptions
    Iterative,
    /// Each hop forwards the data, and the samplers poll
    Recursive,
    /// libp2p's gossipsub, on one subnet per column
    Gossipsub,
}

/// The mesh degree, the gossip and the heartbeat of gossipsub.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum)]
pub enum GossipSettings {
    /// Meshes of 5 peers, and a heartbeat of 1 s
    #[default]
    Lighthouse,
    /// Meshes of 8 peers, and a heartbeat of 0.7 s
    Spec,
}

/// One slot on one network.
#[derive(Clone, Debug, Args)]
#[command(
    mut_arg("nodes", |flag| flag.default_value("1000")),
    mut_arg("geography", |flag| flag.default_value("world")),
    mut_arg("validator", |flag| flag.default_value("kzg")),
    mut_arg("simulate", |flag| flag.hide(true)),
    mut_arg("loss", |flag| flag.default_value_if("workload", "pandas", "0.03")),
    mut_arg("uplink_mbps", |flag| flag.default_value("25").help("Uplink rate of each node, in Mbit/s")),
    mut_arg("downlink_mbps", |flag| flag.default_value("50").default_value_if("workload", "pandas", "25").help("Downlink rate of each node; 25 for pandas")),
    mut_arg("origin_uplink_mbps", |flag| flag.default_value("50").default_value_if("workload", "pandas", "10000").help("Uplink rate of the builder; 10000 for pandas")),
    mut_arg("origin_downlink_mbps", |flag| flag.default_value_if("workload", "pandas", "10000").help("Downlink rate of the builder [default: --downlink-mbps; 10000 for pandas]")),
)]
pub struct SlotRun {
    /// The data, and how it is sampled
    #[arg(long, value_enum, default_value_t = SlotWorkload::Peerdas)]
    pub workload: SlotWorkload,
    /// How the data reaches the samplers
    #[arg(long, value_enum, default_value_t = SlotStrategy::Iterative)]
    pub strategy: SlotStrategy,
    /// The parameters of gossipsub [default: lighthouse]
    #[arg(long, value_enum, value_name = "SETTINGS")]
    pub gossip: Option<GossipSettings>,
    /// The gossipsub builder sends each column once before it sends any twice
    #[arg(long)]
    pub batch_publish: bool,
    /// The blobs of a peerdas block
    #[arg(long, default_value_t = 21, value_name = "B")]
    pub blobs: u16,
    /// The nodes learn the block's commitments this long after the builder starts
    #[arg(long, default_value_t = 0, value_name = "MS")]
    pub header_delay_ms: u16,
    /// Share of the columns, or of the pandas cells, that the builder does not publish
    #[arg(long, default_value_t = 0.0, value_name = "P")]
    pub withhold: f64,
    /// The slots that run before the measured one
    #[arg(long, default_value_t = 1, value_name = "N")]
    pub earlier_slots: u8,
    /// Run real discv5 nodes through the relay, whose verification is free
    #[arg(long, conflicts_with_all = ["simulate", "validator"])]
    pub real: bool,
    /// The network.
    #[command(flatten)]
    pub network: Spec,
}

impl SlotRun {
    /// Returns the network to start, unless a setting is invalid.
    pub fn build_spec(&self) -> Result<Spec, Error> {
        let validator = if self.real { ValidatorCost::Hash } else { self.network.validator };
        let spec = Spec { simulate: !self.real, validator, ..self.network.clone() };
        spec.check_settings()?;
        if let Some(flag) = spec.find_post_put_flag().or((spec.sybils > 0).then_some("--sybils")) {
            return Err(Error::Settings(format!("{flag} does not apply to a slot")));
        }
        let is_gossip = self.strategy == SlotStrategy::Gossipsub;
        Error::check_conflicts(&[
            (
                !is_gossip && (self.gossip.is_some() || self.batch_publish),
                "--gossip and --batch-publish need --strategy gossipsub",
            ),
            (
                is_gossip && self.workload == SlotWorkload::Pandas,
                "gossipsub has subnets only for --workload peerdas",
            ),
            (is_gossip && spec.nodes > MAX_GOSSIP_NODES, "gossipsub takes at most 3000 --nodes"),
            (
                is_gossip
                    && (self.real
                        || spec.has_restricted_nodes()
                        || spec.count_honest() < spec.nodes),
                "gossipsub takes no --real, --nat, --low-mtu, --rate-limited, --dead, --plain or --liars",
            ),
            (
                self.strategy == SlotStrategy::Recursive && spec.liars > 0.0,
                "--liars speak only the iterative strategy",
            ),
            (!(1..=MAX_BLOBS).contains(&self.blobs), "--blobs must be from 1 to 1024"),
            (!(0.0..=1.0).contains(&self.withhold), "--withhold must be from 0 to 1"),
        ])?;
        Ok(spec)
    }
}
