//! The settings of a network.

mod links;
mod validation;

use std::time::Duration;

use clap::{Args, ValueEnum};
use rand::{SeedableRng, rngs::StdRng, seq::SliceRandom};
use serde::{Deserialize, Serialize};

const DEFAULT_GROW_WAIT_MINUTES: u16 = 15;

/// The indices of the host that puts and the host that reads. No share of nodes includes either.
pub(crate) const ORIGINATOR: usize = 0;
pub(crate) const READER: usize = 1;

/// How the nodes get their first peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Tables {
    /// Every node bootstraps from one bootnode
    Joined,
    /// Filled as Kademlia would leave them, with at most 16 peers per bucket
    Converged,
    /// Each node is given 150 random peers, up to the capacity of its buckets
    Sparse,
}

/// Where the nodes are.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Geography {
    /// Every path has --latency-ms
    #[default]
    Uniform,
    /// Eight regions with Ethereum's shares of nodes, and the delays between them
    World,
}

/// The CPU cost of verifying a sample on a simulated node.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum ValidatorCost {
    /// SHA-256 of the value
    #[default]
    Hash,
    /// Also one KZG proof for each 2,145 B of a sample, and at least one, by batch size
    Kzg,
}

/// The behaviour of a Byzantine node.
#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum ByzantineMode {
    /// Responds with STORE to every key, and acknowledges every sample
    Discard,
    /// Also claims a complete view of the network with no closer node
    Complete,
    /// Declines, and returns nodes that are far from the key
    Farther,
    /// Declines, and returns ENRs of close nodes with invalid signatures
    Forged,
    /// Declines, and returns outdated ENRs of close nodes
    Stale,
    /// Declines, and keeps returning new close nodes that do not exist
    Endless,
    /// Claims to hold every key, and sends other values
    WrongValues,
    /// Responds with more entries than the request has keys
    WrongCounts,
    /// Refuses every request as busy
    Busy,
    /// Responds just before discv5's request timeout
    Late,
}

/// A network.
#[derive(Clone, Debug, Args, Serialize, Deserialize)]
#[command(next_help_heading = "Network")]
pub struct Spec {
    /// How many nodes to start
    #[arg(long, default_value_t = 800, value_name = "N")]
    pub nodes: usize,
    /// Seed for node ids, tables, samples, regions, faults and losses
    #[arg(long, default_value_t = 1, value_name = "S")]
    pub seed: u64,
    /// How the nodes get their first peers
    #[arg(long, value_enum, ignore_case = true, default_value_t = Tables::Converged)]
    pub tables: Tables,
    /// Leave discv5's session cache and the socket buffers at their defaults
    #[arg(long)]
    pub untuned: bool,
    /// Run the nodes on virtual time, with a model of discv5 and one CPU core each
    #[arg(long)]
    pub simulate: bool,
    /// Multiplies the simulator's CPU costs; 0 makes all work free [default: 1]
    #[arg(long, value_name = "FACTOR")]
    pub cpu_scale: Option<f64>,
    /// The CPU cost of verifying a sample on a simulated node
    #[arg(long, value_enum, ignore_case = true, default_value_t)]
    pub validator: ValidatorCost,
    /// Relay datagrams even without delay or loss, which counts every one
    #[arg(long)]
    pub relay: bool,

    /// Where the nodes are
    #[arg(long, value_enum, ignore_case = true, default_value_t, help_heading = "Links")]
    pub geography: Geography,
    /// Delay of every datagram
    #[arg(long, default_value_t = 0, value_name = "ONE_WAY", help_heading = "Links")]
    pub latency_ms: u16,
    /// Up to this much is added to each delay, which reorders datagrams
    #[arg(long, default_value_t = 0, value_name = "MS", help_heading = "Links")]
    pub jitter_ms: u16,
    /// Share of datagrams that are lost
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Links")]
    pub loss: f64,
    /// Uplink rate of each node, in Mbit/s, with IP and UDP headers [default: no limit]
    #[arg(long, value_name = "MBITS", help_heading = "Links")]
    pub uplink_mbps: Option<f64>,
    /// Downlink rate of each node [default: no limit]
    #[arg(long, value_name = "MBITS", help_heading = "Links")]
    pub downlink_mbps: Option<f64>,
    /// Uplink rate of the originator [default: --uplink-mbps]
    #[arg(long, value_name = "MBITS", help_heading = "Links")]
    pub origin_uplink_mbps: Option<f64>,
    /// Downlink rate of the originator [default: --downlink-mbps]
    #[arg(long, value_name = "MBITS", help_heading = "Links")]
    pub origin_downlink_mbps: Option<f64>,
    /// A link with a rate drops a datagram that would wait longer than this [default: 200]
    #[arg(long, value_name = "MS", help_heading = "Links")]
    pub queue_ms: Option<u32>,
    /// Share of nodes that receive only from addresses that they have sent to in the last 30 s
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Links")]
    pub nat: f64,
    /// Share of nodes whose path drops UDP payloads over 1,200 B
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Links")]
    pub low_mtu: f64,
    /// Share of nodes with Lighthouse's packet filter, bans included
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Links")]
    pub rate_limited: f64,

    /// Share of nodes that stop after the tables are built
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Faults")]
    pub dead: f64,
    /// Share of nodes that run discv5 without strew
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Faults")]
    pub plain: f64,
    /// Share of nodes that turn Byzantine once the tables are built
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Faults")]
    pub liars: f64,
    /// The behaviour of the Byzantine nodes [default: cycle through all modes]
    #[arg(long, value_enum, ignore_case = true, help_heading = "Faults")]
    pub lie: Option<ByzantineMode>,
    /// Ids from 8 subnets that join next to one key before the put, and acknowledge and discard
    #[arg(long, default_value_t = 0, value_name = "N", help_heading = "Faults")]
    pub sybils: usize,
    /// Share of nodes that stop after the warm-up and before the put
    #[arg(long, default_value_t = 0.0, value_name = "P", help_heading = "Faults")]
    pub crash_before: f64,
    /// Share of nodes that stop after the put and before the read; the originator stops too
    #[arg(long, value_name = "P", help_heading = "Faults")]
    pub crash_after: Option<f64>,
    /// After the put the originator leaves, nodes are replaced for this long, and a new node reads
    #[arg(long, value_name = "H", requires = "session_hours", help_heading = "Faults")]
    pub churn_hours: Option<f64>,
    /// The mean of a node's exponentially distributed session
    #[arg(long, value_name = "S", requires = "churn_hours", help_heading = "Faults")]
    pub session_hours: Option<f64>,
    /// After the put the network grows by this factor, the first nodes leave, and a new node reads
    #[arg(long, value_name = "FACTOR", help_heading = "Faults")]
    pub grow: Option<f64>,
    /// How long the first nodes stay in the grown network [default: 15]
    #[arg(long, value_name = "MINUTES", requires = "grow", help_heading = "Faults")]
    pub grow_wait_minutes: Option<u16>,
}

/// The role of a node in the network.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Participant,
    StoppedAfterSetup,
    Plain,
    Byzantine,
}

/// Identifies an independent random stream, so that one setting does not change the random values
/// of another.
#[derive(Clone, Copy)]
pub(crate) enum RandomStream {
    Region = 1,
    Nat,
    LowMtu,
    RateLimit,
    CrashBefore,
    CrashAfter,
    Membership,
    Sybils,
}

impl Spec {
    /// A network of real discv5 services, with everything else at its default.
    pub fn real(nodes: usize, seed: u64) -> Self {
        Self {
            nodes,
            seed,
            tables: Tables::Converged,
            untuned: false,
            simulate: false,
            cpu_scale: None,
            validator: ValidatorCost::Hash,
            relay: false,
            geography: Geography::Uniform,
            latency_ms: 0,
            jitter_ms: 0,
            loss: 0.0,
            uplink_mbps: None,
            downlink_mbps: None,
            origin_uplink_mbps: None,
            origin_downlink_mbps: None,
            queue_ms: None,
            nat: 0.0,
            low_mtu: 0.0,
            rate_limited: 0.0,
            dead: 0.0,
            plain: 0.0,
            liars: 0.0,
            lie: None,
            sybils: 0,
            crash_before: 0.0,
            crash_after: None,
            churn_hours: None,
            session_hours: None,
            grow: None,
            grow_wait_minutes: None,
        }
    }

    /// A simulated network with 50 ms each way and no CPU cost, so that times are whole round
    /// trips. It needs a paused tokio clock.
    pub fn simulated(nodes: usize, seed: u64) -> Self {
        Self { simulate: true, latency_ms: 50, cpu_scale: Some(0.0), ..Self::real(nodes, seed) }
    }

    /// The first flag in use that acts before or after a put.
    pub fn find_put_dependent_flag(&self) -> Option<&'static str> {
        let flags = [("--sybils", self.sybils > 0), ("--crash-before", self.crash_before > 0.0)];
        flags
            .into_iter()
            .find_map(|(flag, is_set)| is_set.then_some(flag))
            .or(self.find_post_put_flag())
    }

    /// The first flag in use that stops the originator after the put.
    pub(crate) fn find_post_put_flag(&self) -> Option<&'static str> {
        let flags = [
            ("--crash-after", self.crash_after),
            ("--churn-hours", self.churn_hours),
            ("--grow", self.grow),
        ];
        flags.into_iter().find_map(|(flag, value)| value.map(|_| flag))
    }

    /// Whether nodes refresh their views periodically, which is required if nodes join the network.
    pub(crate) fn has_refresh(&self) -> bool {
        self.tables == Tables::Joined || self.churn_hours.or(self.grow).is_some()
    }

    /// Ids are random, so roles can be assigned by index. The first two nodes are participants.
    pub(crate) fn get_role(&self, index: usize) -> Role {
        let plain_count = self.count_share(self.plain);
        match self.nodes - 1 - index {
            from_end if from_end < plain_count => Role::Plain,
            from_end if from_end < plain_count + self.count_share(self.dead) => {
                Role::StoppedAfterSetup
            }
            _ if index >= self.count_honest() => Role::Byzantine,
            _ => Role::Participant,
        }
    }

    /// Selects `share` of the network's size from `candidates`, or all of them if there are fewer.
    pub(crate) fn select_share(
        &self,
        mut candidates: Vec<usize>,
        share: f64,
        stream: RandomStream,
    ) -> Vec<usize> {
        candidates.shuffle(&mut self.create_rng(stream));
        candidates.truncate(self.count_share(share));
        candidates
    }

    pub(crate) fn create_rng(&self, stream: RandomStream) -> StdRng {
        StdRng::seed_from_u64(self.seed ^ (stream as u64) << 56)
    }

    pub(crate) fn get_cpu_scale(&self) -> f64 {
        if self.simulate { self.cpu_scale.unwrap_or(1.0) } else { 0.0 }
    }

    pub(crate) fn get_grow_wait(&self) -> Duration {
        Duration::from_mins(self.grow_wait_minutes.unwrap_or(DEFAULT_GROW_WAIT_MINUTES).into())
    }

    /// The number of participants after the setup. They have the lowest indices.
    pub(crate) fn count_honest(&self) -> usize {
        let others = [self.dead, self.plain, self.liars].map(|share| self.count_share(share));
        self.nodes.saturating_sub(others.iter().sum())
    }

    /// The maximum number of nodes that run at the same time.
    pub(crate) fn count_peak_nodes(&self) -> usize {
        self.count_share(self.grow.unwrap_or(1.0)) + self.sybils
    }

    /// The capacity of discv5's session cache, unless that is its default.
    pub(crate) fn get_session_capacity(&self) -> Option<usize> {
        (!self.untuned).then_some(self.count_peak_nodes() + 1000)
    }

    pub(crate) fn count_share(&self, share: f64) -> usize {
        (share * self.nodes as f64).round() as usize
    }
}
